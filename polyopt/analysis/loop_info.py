"""Bounds, trip counts and nesting of `For` loops."""

from collections.abc import Sequence

from polyopt.ir.expr import ZERO, Const, Expr, Var, const, op
from polyopt.ir.stmt import THREADED_KINDS, Block, For, LoopKind, Stmt, While
from polyopt.ir.traversal import contains_statement, get_child_blocks


def get_ordered_bounds(loop: For) -> tuple[Expr, Expr]:
    """Return the start and stop of `loop`, ordered so that the first is smaller if the loop has an iteration."""
    return (loop.start, loop.stop) if loop.step > 0 else (loop.stop, loop.start)


def make_entry_condition(loop: For | While) -> Expr:
    """Return the condition under which `loop` has at least one iteration."""
    return loop.condition if isinstance(loop, While) else op("lt", *get_ordered_bounds(loop))


def compute_loop_extent(loop: For) -> Expr:
    """Return the distance from the start to the stop of `loop`, in the direction of its step."""
    low, high = get_ordered_bounds(loop)
    return high - low


def compute_trip_count(loop: For) -> Expr:
    """Return the number of iterations of `loop`. If there are none, the result may be negative."""
    return count_steps(compute_loop_extent(loop), abs(loop.step))


def count_steps(distance: Expr, step: int) -> Expr:
    """Return the trip count of a loop with the extent `distance` and a positive `step`."""
    if isinstance(distance, Const):
        return const(len(range(0, int(distance.value), step)))
    return (distance + (step - 1)) // step


def is_innermost(loop: For) -> bool:
    """Return whether `loop` contains no other loop."""
    return not contains_statement(loop.body, For, While)


def compute_nest_depth(block: Block) -> int:
    """Return the maximum nesting depth of the `For` loops in `block`."""
    max_depth = 0
    for stmt in block:
        for inner in get_child_blocks(stmt):
            inner_depth = compute_nest_depth(inner)
            max_depth = max(max_depth, inner_depth + 1 if isinstance(stmt, For) else inner_depth)
    return max_depth


def build_loop_nest(
    loop_variables: Sequence[Var], shape: Sequence[Expr], stmt: Stmt, innermost_kind: LoopKind = LoopKind.SERIAL
) -> Stmt:
    """Return `stmt` inside zero-based loops of `loop_variables` over `shape`, with the source location of `stmt`."""
    kind = innermost_kind
    for var, size in reversed(list(zip(loop_variables, shape, strict=True))):
        stmt, kind = For(var, ZERO, size, (stmt,), kind=kind, location=stmt.location), LoopKind.SERIAL
    return stmt


def is_collapsible_nest(stmt: Stmt) -> bool:
    """Return whether `stmt` is a perfect nest of two parallel loops, which must stay perfect to be collapsed."""
    match stmt:
        case For(body=(For(kind=inner),), kind=outer):
            return outer in THREADED_KINDS and inner in THREADED_KINDS
    return False
