"""Classify the loops around a reduction update as the dimensions of a contraction, from subscripts and strides."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from polyopt.analysis.alias import is_distinct_element
from polyopt.analysis.loop_parallelism import is_injective_access
from polyopt.ir.expr import ZERO, Const, Expr, Load, Op, Var, compute_element_step, to_terms
from polyopt.ir.gpu import Atomic
from polyopt.ir.reductions import ReductionUpdate, match_reduction_update
from polyopt.ir.stmt import Assign, Block, Declare, For, If, Stmt
from polyopt.ir.traversal import (
    collect_loads,
    collect_nodes,
    collect_variables,
    substitute_block,
    substitute_expr,
    walk_statements,
)
from polyopt.ir.types import BOOL, INT, Type

_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "abs", "fma", "min", "max", "minimum", "maximum"}
_BITWISE = {"and", "or", "xor", "not"}


@dataclass(frozen=True)
class ContractionDims:
    """Loops of `target[batch, rows, columns] op= f(left[batch, rows, reduction], right[batch, reduction, columns])`.

    Each dimension may consist of several loops. The last of `columns` is vectorized, and the last of `rows` indexes
    the rows of a register tile.
    """

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    reduction: tuple[Var, ...]


def classify_contraction_dims(
    updates: Sequence[ReductionUpdate],
    loops: Sequence[Var],
    free_loops: Sequence[Var],
    outputs: Sequence[Load],
    short_loops: Collection[Var] = (),
) -> ContractionDims | None:
    """Return the contraction dimensions of the `loops` around `updates`, or None if they do not form a contraction.

    Each point of `free_loops` has one result, which is stored to `outputs`. `short_loops` cannot fill a vector.
    """
    types = {update.target.type for update in updates}
    if len(types) != 1 or types & {BOOL, INT}:
        return None
    output_order = {var: index for index, var in enumerate(collect_variables(*outputs[:1]))}

    def get_vector_priority(var: Var) -> tuple[bool, int, int]:
        small_stride_count = sum(1 for output in outputs if has_small_stride(output, var))
        return var not in short_loops, small_stride_count, output_order.get(var, -1)

    free_loops = sorted(free_loops, key=get_vector_priority)
    reduction_loops = [var for var in loops if var not in free_loops]
    for vector_loop in reversed(free_loops):
        if dims := _classify_for_vector_loop(vector_loop, free_loops, reduction_loops, updates):
            return dims
    return None


def compute_access_stride(load: Load, var: Var) -> Expr | None:
    """Return the offset, in elements, that `load` advances per unit of `var`, or None if it is not linear in `var`."""
    is_nonlinear = any(
        atom is not var and uses_any_variable(atom, [var]) for index in load.index for atom in to_terms(index)
    )
    return None if is_nonlinear else compute_element_step(load, var)


def has_small_stride(value: Expr, var: Var) -> bool:
    """Return whether a load in `value` has a stride of 1 or 2 elements in `var`. Complex arrays have stride 2."""
    steps = (compute_access_stride(load, var) for load in collect_loads(value))
    return any(isinstance(step, Const) and step is not ZERO and abs(step.value) <= 2 for step in steps)


def _collect_leaves(value: Expr) -> Iterator[Expr]:
    """Yield the loads, scalars and integer subexpressions from which `value` is computed."""
    if isinstance(value, Op) and value.type != INT:
        for arg in value.args:
            yield from _collect_leaves(arg)
    else:
        yield value


def _classify_for_vector_loop(
    vector_loop: Var, free_loops: list[Var], reduction_loops: list[Var], updates: Sequence[ReductionUpdate]
) -> ContractionDims | None:
    """Return the contraction dimensions with `vector_loop` as the last column loop, or None if there are none."""
    leaves = [leaf for update in updates for leaf in _collect_leaves(update.operand)]
    column_leaves = [leaf for leaf in leaves if uses_any_variable(leaf, [vector_loop])]
    rows = [
        var
        for var in free_loops
        if var is not vector_loop and not any(uses_any_variable(leaf, [var]) for leaf in column_leaves)
    ]
    row_leaves = [leaf for leaf in leaves if uses_any_variable(leaf, rows)]
    columns = [
        var for var in free_loops if var not in rows and not any(uses_any_variable(leaf, [var]) for leaf in row_leaves)
    ]
    if not (column_leaves and row_leaves) or not (operands := split_operands(updates, rows, columns)):
        return None
    left, right = operands
    if not all(
        any(uses_any_variable(factor, loop_group) and uses_any_variable(factor, reduction_loops) for factor in factors)
        for loop_group, factors in ((rows, left), ([vector_loop], right))
    ):
        return None
    return ContractionDims(
        batch=tuple(var for var in free_loops if var not in rows and var not in columns),
        rows=tuple(rows),
        columns=(*(var for var in columns if var is not vector_loop), vector_loop),
        reduction=tuple(sorted(reduction_loops, key=lambda var: any(has_small_stride(factor, var) for factor in left))),
    )


def split_operands(
    updates: Sequence[ReductionUpdate], rows: Collection[Var], columns: Collection[Var]
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]] | None:
    """Return the maximal subexpressions of `updates` that are invariant in `columns`, and the other ones in `rows`.

    Return None unless a register tile can compute every operation that combines the two kinds.
    """
    values, accumulator_type = [update.operand for update in updates], updates[0].target.type
    combining_nodes = [
        node for node in collect_nodes(*values) if uses_any_variable(node, rows) and uses_any_variable(node, columns)
    ]
    if not all(_is_tile_operation(node, accumulator_type) for node in combining_nodes):
        return None
    subexpressions = dict.fromkeys([*values, *(child for node in combining_nodes for child in node.children)])
    operands = [operand for operand in subexpressions if operand not in combining_nodes]
    left = tuple(operand for operand in operands if not uses_any_variable(operand, columns))
    return left, tuple(operand for operand in operands if operand not in left)


def is_narrower_type(type_: Type, accumulator_type: Type) -> bool:
    """Return whether both types are floats or both are fixed-width integers, and `type_` has fewer bits."""
    kinds = {type_.kind, accumulator_type.kind}
    return type_.bits < accumulator_type.bits and (kinds == {"f"} or kinds <= {"i", "u"})


def _is_tile_operation(node: Expr, accumulator_type: Type) -> bool:
    """Return whether a register tile with `accumulator_type` can compute `node` on vectors.

    Masks have the lanes of the accumulator, so narrower values are neither compared nor selected. A vector `select`
    evaluates both arms, so they may load only elements that its condition loads.
    """
    match node:
        case Op("select", (condition, *arms)):
            has_nested_select = any(isinstance(part, Op) and part.name == "select" for part in collect_nodes(condition))
            return (
                node.type == accumulator_type
                and not has_nested_select
                and set(collect_loads(*arms)) <= set(collect_loads(condition))
            )
        case Op("eq" | "ne" | "lt" | "le", (operand, _)):
            return operand.type == accumulator_type
        case Op("cast", (operand,)):
            return node.type == accumulator_type and (
                operand.type == BOOL or is_narrower_type(operand.type, accumulator_type)
            )
        case Op(name):
            return name in _BITWISE or (name in _ARITHMETIC and node.type != BOOL)
    return False


def is_distinct_per_result(element: Load, free_loops: Sequence[Var], reduction_loops: Sequence[Var]) -> bool:
    """Return whether `element` is injective in `free_loops` and invariant in `reduction_loops`."""
    return (
        all(uses_any_variable(element, [var]) for var in free_loops)
        and is_injective_access(element, free_loops)
        and not uses_any_variable(element, reduction_loops)
    )


def uses_any_variable(value: Expr, candidates: Collection[Var]) -> bool:
    """Return whether `value` contains a variable in `candidates`."""
    return any(var in candidates for var in collect_variables(value))


def _inline_locals(block: Block) -> list[Stmt]:
    """Return `block` with each scalar that it declares replaced by its value."""
    definitions: dict[Var, Expr] = {}
    local_variables = {stmt.var for stmt in block if isinstance(stmt, Declare)}
    result: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, Assign) and isinstance(stmt.target, Var) and stmt.target in local_variables:
            definitions[stmt.target] = substitute_expr(stmt.value, definitions)
        elif not isinstance(stmt, Declare):
            result += substitute_block((stmt,), definitions)
    return result


def match_contraction_updates(body: Block) -> tuple[ReductionUpdate, ...]:
    """Return the updates of `body` if it consists of one, or of two that do not read each other's accumulator."""
    if not is_loop_free(body):
        return ()
    inlined = _inline_locals(body)
    updates = tuple(filter(None, map(match_reduction_update, inlined)))
    targets = {update.target for update in updates}
    are_independent = targets.isdisjoint(collect_nodes(*(update.operand for update in updates)))
    are_independent &= all(
        is_distinct_element(a, b) for a, b in combinations([t for t in targets if isinstance(t, Load)], 2)
    )
    return updates if are_independent and len(inlined) == len(updates) == len(targets) <= 2 else ()


def is_loop_free(block: Block) -> bool:
    """Return whether `block` consists only of assignments, declarations and branches."""
    return all(isinstance(stmt, Assign | Atomic | Declare | If) for stmt in walk_statements(block))


def is_filter_loop(loop: For) -> bool:
    """Return whether `loop` is one of several reduction loops of a convolution, which unrolling would obscure."""
    body = loop.body
    while len(body) == 1 and isinstance(body[0], If) and not match_reduction_update(body[0]):
        body = body[0].then
    updates = match_contraction_updates(body)
    if len(updates) != 1 or uses_any_variable(updates[0].target, [loop.var]):
        return False
    factors = [set(collect_variables(load)) for load in collect_loads(updates[0].operand)]
    return any(a - b and b - a and len(a & b) > 1 and loop.var in a & b for a, b in combinations(factors, 2))
