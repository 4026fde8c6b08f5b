"""Loop-invariant code motion of values, allocations and strides. It follows scheduling, which needs perfect nests."""

from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from functools import partial

from polyopt.analysis.expr_properties import (
    find_evaluated_nodes,
    get_properties,
    get_unconditional_operands,
    is_unaffected_by,
)
from polyopt.analysis.loop_info import compute_loop_extent, is_collapsible_nest, make_entry_condition
from polyopt.ir import (
    INT,
    Alloc,
    Assign,
    Bind,
    Block,
    Break,
    Buffer,
    Call,
    Check,
    Const,
    Expr,
    For,
    Function,
    If,
    Load,
    LoopKind,
    Op,
    Return,
    Stmt,
    Var,
    While,
    const,
    op,
)
from polyopt.ir.effects import Symbol, get_effects
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.ir.traversal import (
    collect_loads,
    collect_nodes,
    contains_statement,
    map_blocks,
    map_operands,
    map_statements,
    replace_buffers,
    substitute_block,
    substitute_expr,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.transforms.pass_context import LoweringContext
from polyopt.transforms.simplify.context import SimplifyContext, get_once_evaluated_operands


def hoist_loop_invariants(block: Block, context: SimplifyContext, *, keep_perfect_nest: bool = False) -> Block:
    """Hoist invariant loads and expensive expressions out of the loops in `block`.

    If `keep_perfect_nest` is true, nothing is hoisted out of the top-level loops of `block`.
    """
    result: list[Stmt] = []
    for stmt in block:
        if not isinstance(stmt, For) or stmt.kind is not LoopKind.VECTOR:
            hoist_in_block = partial(
                hoist_loop_invariants, context=context, keep_perfect_nest=is_collapsible_nest(stmt)
            )
            stmt = map_blocks(stmt, hoist_in_block)
        if isinstance(stmt, For) and stmt.kind is not LoopKind.UNROLLED and not keep_perfect_nest:
            result += _hoist_profitable_values(stmt, context)
        else:
            result.append(stmt)
    return tuple(result)


def _hoist_profitable_values(loop: For, context: SimplifyContext) -> Block:
    def create_variable(value: Expr) -> Var:
        context.record_rule("hoist")
        return context.create_variable("invariant", value.type)

    modified = context.aliases.find_modified_symbols(loop)
    return _hoist_values(loop, partial(_find_profitable_invariants, modified=modified), create_variable)


def hoist_invariant_loads(loop: While, context: LoweringContext) -> Block:
    """Return `loop` preceded by the invariant loads that each of its iterations executes. Arithmetic is not moved."""
    modified = context.aliases.find_modified_symbols(loop)

    def find_loads(roots: tuple[Expr, ...]) -> list[Load]:
        evaluated = {node for root in roots for node in find_evaluated_nodes(root)}
        return [load for load in collect_loads(*roots) if load in evaluated and is_unaffected_by(load, modified)]

    def create_variable(load: Load) -> Var:
        return context.create_variable(f"{get_base_name(load.buffer.name)}_value", load.type)

    return _hoist_values(loop, find_loads, create_variable)


def _hoist_values[Value: Expr](
    loop: For | While,
    find_invariants: Callable[[tuple[Expr, ...]], list[Value]],
    create_variable: Callable[[Value], Var],
) -> Block:
    """Return a preheader that assigns invariant values to new variables, followed by `loop` with those variables.

    `find_invariants` selects the values among the operands of each statement that precedes every exit of `loop`.
    """
    if get_properties(make_entry_condition(loop)).is_volatile:
        return (loop,)
    hoisted: dict[Expr, Expr] = {}
    preheader: list[Stmt] = []
    body: list[Stmt] = []
    is_always_executed = True
    for stmt in loop.body:
        if roots := get_once_evaluated_operands(stmt):
            for value in find_invariants(roots) if is_always_executed else ():
                if value not in hoisted:
                    hoisted[value] = var = create_variable(value)
                    preheader.append(Assign(var, _guard_zero_trip(loop, value), location=stmt.location))
            stmt = map_operands(stmt, lambda operand: substitute_expr(operand, hoisted)) if hoisted else stmt
            if hoisted and isinstance(stmt, If):
                stmt = map_blocks(stmt, lambda arm: substitute_block(arm, hoisted))
        body.append(stmt)
        is_always_executed = is_always_executed and not contains_statement([stmt], Call, Check, Break, Return)
    return *preheader, replace(loop, body=tuple(body)) if hoisted else loop


def _guard_zero_trip(loop: For | While, value: Expr) -> Expr:
    """Return `value`, guarded so that its loads execute only if `loop` has at least one iteration."""
    if not get_properties(value).has_loads:
        return value
    if isinstance(loop, For) and isinstance(extent := compute_loop_extent(loop), Const) and extent.value > 0:
        return value
    return op("select", make_entry_condition(loop), value, const(0, value.type))


def _find_profitable_invariants(roots: tuple[Expr, ...], modified: set[Symbol]) -> list[Expr]:
    """Return the maximal subexpressions of `roots` that are always evaluated, invariant and profitable to hoist.

    `modified` contains the symbols that the loop writes.
    """
    invariants, visited = [], set()
    worklist = list(reversed(roots))
    while worklist:
        node = worklist.pop()
        properties = get_properties(node)
        if node in visited or not (properties.has_loads or properties.cost >= tuning.MIN_HOISTED_COST):
            continue
        visited.add(node)
        if not properties.has_vectors and not properties.has_machine_constant and is_unaffected_by(node, modified):
            invariants.append(node)
        else:
            worklist += reversed(get_unconditional_operands(node))
    return invariants


def hoist_allocations(block: Block, varying: Set[Symbol], context: LoweringContext) -> tuple[Block, Block]:
    """Return the heap allocations in `block` whose sizes do not depend on `varying`, and `block` without them.

    Loop partitioning and unrolling copy an `Alloc`, so copies under a condition are removed along with the hoisted one.
    """

    def find_allocations(inner: Block) -> Iterator[Stmt]:
        for stmt in inner:
            if isinstance(stmt, For):
                yield from find_allocations(stmt.body)
            elif (
                isinstance(stmt, Alloc)
                and get_effects(stmt).reads.isdisjoint(varying)
                and not _is_stack_allocation(stmt, context)
            ):
                yield stmt

    def remove_allocations(inner: Block) -> Block:
        remaining: list[Stmt] = []
        for stmt in inner:
            if not any(isinstance(nested, Alloc) and nested in hoisted for nested in walk_statements([stmt])):
                remaining.append(stmt)
            elif isinstance(stmt, For):  # Its iterations now share the array.
                remaining.append(replace(stmt, body=remove_allocations(stmt.body), kind=LoopKind.SERIAL))
            elif not isinstance(stmt, Alloc):
                remaining.append(map_blocks(stmt, remove_allocations))
        return tuple(remaining)

    hoisted = tuple(dict.fromkeys(find_allocations(block)))
    return hoisted, remove_allocations(block)


def _is_stack_allocation(stmt: Alloc, context: LoweringContext) -> bool:
    size = stmt.buffer.size
    return isinstance(size, Const) and size.value * stmt.buffer.type.bytes <= context.machine.tuning.stack_bytes


def hoist_strides(function: Function) -> Function:
    """Assign each stride in `function` that contains an integer power to a variable.

    An integer power is a loop in C, which the C compiler does not hoist.
    """
    buffers = dict.fromkeys(stmt.buffer for stmt in walk_statements(function.body) if isinstance(stmt, Alloc | Bind))
    expensive_buffers = [array for array in buffers if any(map(_has_integer_power, array.strides))]
    if not expensive_buffers:
        return function
    name_generator = NameGenerator.from_function(function)
    stride_vars = {
        array: {stride: Var(name_generator("stride"), INT) for stride in array.strides if _has_integer_power(stride)}
        for array in expensive_buffers
    }

    def visit_statement(stmt: Stmt) -> Block:
        buffer_strides = stride_vars.get(stmt.buffer, {}) if isinstance(stmt, Alloc | Bind) else {}
        return *(Assign(var, stride, location=stmt.location) for stride, var in buffer_strides.items()), stmt

    replacements = {
        a: Buffer(a.name, a.type, a.shape, tuple(stride_vars[a].get(s, s) for s in a.strides))
        for a in expensive_buffers
    }
    return replace(function, body=replace_buffers(map_statements(function.body, visit_statement), replacements))


def _has_integer_power(stride: Expr) -> bool:
    return any(isinstance(node, Op) and node.name == "pow" for node in collect_nodes(stride))
