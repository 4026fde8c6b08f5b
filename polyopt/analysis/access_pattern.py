"""The strides of a loop's array accesses, and the distances between accesses."""

from collections.abc import Set

from polyopt.analysis.expr_properties import find_evaluated_nodes
from polyopt.analysis.reductions import find_accumulators
from polyopt.ir import (
    ZERO,
    Assign,
    Block,
    Buffer,
    Const,
    Expr,
    For,
    Load,
    MathMode,
    Var,
)
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import collect_stores, get_operands
from polyopt.target import tuning


def compute_element_distance(a: Load, b: Load) -> int | None:
    """Return the offset of `a` from `b` in elements, or None if it is not a constant."""
    if a.buffer is not b.buffer:
        return None
    distance = sum(((i - j) * stride for i, j, stride in zip(a.index, b.index, a.buffer.strides, strict=True)), ZERO)
    return int(distance.value) if isinstance(distance, Const) else None


def is_neighbor_access(a: Load, b: Load) -> bool:
    """Return whether `a` and `b` are at most `tuning.MAX_NEIGHBOR_DISTANCE` elements apart in one buffer."""
    distance = compute_element_distance(a, b)
    return distance is not None and abs(distance) <= tuning.MAX_NEIGHBOR_DISTANCE


def collect_unconditional_nodes(body: Block) -> set[Expr]:
    """Return the expressions that every execution of `body` evaluates or assigns."""
    evaluated_nodes = {node for stmt in body for value in get_operands(stmt) for node in find_evaluated_nodes(value)}
    return evaluated_nodes | {stmt.target for stmt in body if isinstance(stmt, Assign)}


def is_affine_in(access: Load, var: Var, varying: Set[Var]) -> bool:
    """Return whether each subscript of `access` is a constant multiple of `var` plus terms not in `varying`."""
    return all(collect_symbols(index - var * to_terms(index).get(var, 0)).isdisjoint(varying) for index in access.index)


def find_scatter_add_buffers(loop: For, mode: MathMode) -> set[Buffer]:
    """Return the buffers that `loop` accesses only by indirect additions that `mode` allows to be reordered."""
    varying = {buffer for buffer in get_effects(loop).writes if isinstance(buffer, Var)}
    stores = collect_stores(loop.body)
    scattered = {store.buffer for store in stores if not is_affine_in(store, loop.var, varying)}
    scattered -= {store.buffer for store in stores if is_affine_in(store, loop.var, varying)}
    reductions = find_accumulators(loop.body) if scattered else {}
    return {
        buffer
        for buffer in scattered
        if buffer in reductions
        and all(update.operator == "add" and update.may_reorder(mode) for update in reductions[buffer])
    }
