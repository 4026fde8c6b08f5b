"""Cache a block's row in registers across consecutive loops over it, as in a softmax or a layer normalization.

If the row is short enough, each thread processes the same few elements in all those loops. A subexpression common to
two loops is then computed once, and a temporary array that is only accessed at the loop index needs no memory.
"""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from polyopt.analysis.contraction import is_loop_free
from polyopt.analysis.expr_properties import find_evaluated_nodes
from polyopt.backend.gpu.bands import ParallelBand, filter_buffers, get_iteration_count, is_parallel_loop
from polyopt.ir import INT, Alloc, Assign, Block, Buffer, Expr, For, Load, Stmt, Var, make_buffer
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.traversal import collect_expressions, collect_loads, collect_operands, get_operands, substitute_block
from polyopt.target import tuning
from polyopt.transforms.pass_context import PassContext


@dataclass(frozen=True)
class CachedRow:
    """The `body` of a band, in which the loops over `element_index` subscript `registers` by `coarsening_index`."""

    body: Block
    element_index: Var
    coarsening_index: Var
    coarsening_factor: int
    registers: tuple[Buffer, ...]
    length: Expr


def cache_row_in_registers(
    band: ParallelBand, nest: For, context: PassContext, coarsening_factor: int
) -> CachedRow | None:
    """Rewrite the body of `band`, which starts at `nest`, for `coarsening_factor` row elements per thread.

    Return None unless at least two inner loops have the same bounds, and the host can evaluate them.
    """
    modified_names = get_effects(nest).writes
    ranges = Counter(
        (stmt.start, stmt.stop)
        for stmt in band.body
        if _is_row_loop(stmt) and isinstance(stmt, For)
        if not collect_loads(*get_operands(stmt))
        and all(modified_names.isdisjoint(collect_symbols(bound)) for bound in get_operands(stmt))
    )
    if max(ranges.values(), default=0) < 2:
        return None
    ((bounds, _),) = ranges.most_common(1)
    element_index = context.create_variable("position")
    coarsening_index = context.create_variable("register_index")
    body = [
        replace(stmt, var=element_index, body=substitute_block(stmt.body, {stmt.var: element_index}))
        if isinstance(stmt, For) and _is_row_loop(stmt) and get_operands(stmt) == bounds
        else stmt
        for stmt in band.body
    ]
    row_loops = {index: stmt for index, stmt in enumerate(body) if isinstance(stmt, For) and stmt.var is element_index}
    registers: list[Buffer] = []

    def allocate_register(value: Expr, name_hint: str) -> Load | None:
        if sum(array.type.bytes for array in registers) + value.type.bytes > tuning.GPU_MAX_CACHED_BYTES_PER_ELEMENT:
            return None
        registers.append(make_buffer(context.name_generator(name_hint), value.type, (coarsening_factor,)))
        return registers[-1][coarsening_index]

    def substitute_in_later_loops(first_index: int, value: Expr, register: Load) -> None:
        for index in (index for index in row_loops if index >= first_index):
            loop = row_loops[index]
            body[index] = row_loops[index] = replace(loop, body=substitute_block(loop.body, {value: register}))

    for element in list(_iterate_promotable_elements(tuple(body), element_index)):
        if register := allocate_register(element, element.buffer.name):
            substitute_in_later_loops(0, element, register)
            body[body.index(Alloc(element.buffer))] = Alloc(register.buffer)
    for index in row_loops:
        later_operands = collect_operands(
            stmt for other_index, loop in row_loops.items() if other_index > index for stmt in loop.body
        )
        reusable_values = _find_reusable_values(row_loops[index], tuple(body[index:]), coarsening_index, context)
        for value in list(dict.fromkeys(_iterate_maximal_subexpressions(later_operands, reusable_values))):
            if register := allocate_register(value, "cached"):
                substitute_in_later_loops(index, value, register)
                body[index] = row_loops[index] = replace(
                    row_loops[index], body=(Assign(register, value), *row_loops[index].body)
                )
    new_body = tuple(stmt for stmt in body if not (isinstance(stmt, Alloc) and stmt.buffer in registers))
    return CachedRow(
        new_body,
        element_index,
        coarsening_index,
        coarsening_factor,
        tuple(registers),
        get_iteration_count(next(iter(row_loops.values()))),
    )


def _is_row_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and is_parallel_loop(stmt) and stmt.step == 1 and is_loop_free(stmt.body)


def _iterate_promotable_elements(body: Block, element_index: Var) -> Iterator[Load]:
    """Yield `array[element_index]` for each temporary of `body` that only row loops access, at only that index."""
    row_loops = [stmt for stmt in body if isinstance(stmt, For) and stmt.var is element_index]
    other_statements = (s for s in body if not isinstance(s, Alloc) and not any(s is loop for loop in row_loops))
    external_names = get_effects(*other_statements).symbols
    accesses = collect_loads(*collect_expressions(tuple(row_loops)))
    for array in (stmt.buffer for stmt in body if isinstance(stmt, Alloc) and stmt.buffer not in external_names):
        if [load.index for load in accesses if load.buffer is array] == [(element_index,)]:
            yield array[element_index]


def _find_reusable_values(
    loop: For, remaining_statements: Block, coarsening_index: Var, context: PassContext
) -> set[Expr]:
    """Return the values that every iteration of `loop` computes and that `remaining_statements` do not invalidate."""
    modified_names = get_effects(*remaining_statements).writes - {loop.var}

    def is_reusable(value: Expr) -> bool:
        names = collect_symbols(value)
        is_clobbered = context.aliases.may_conflict(filter_buffers(names), modified_names)
        return (
            not is_clobbered and modified_names.isdisjoint(names) and not names.isdisjoint({loop.var, coarsening_index})
        )

    unconditional_values = {
        node for stmt in loop.body for value in get_operands(stmt) for node in find_evaluated_nodes(value)
    }
    computed = (
        v
        for v in unconditional_values
        if v.type != INT and not (isinstance(v, Load) and v.index == (coarsening_index,))
    )
    return set(filter(is_reusable, computed))


def _iterate_maximal_subexpressions(roots: list[Expr], candidates: Set[Expr]) -> Iterator[Expr]:
    """Yield the `candidates` that are reachable from `roots` through no other candidate. This consumes `roots`."""
    visited: set[Expr] = set()
    while roots:
        if (node := roots.pop()) in candidates:
            yield node
        elif node not in visited:
            visited.add(node)
            roots += node.children
