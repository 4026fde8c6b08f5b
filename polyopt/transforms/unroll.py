"""Loop unrolling. The callers decide where it is profitable."""

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.expr_properties import is_unaffected_by
from polyopt.analysis.loop_info import compute_trip_count
from polyopt.ir import Block, Const, Declare, Expr, For
from polyopt.ir.traversal import contains_statement, has_loop_break, substitute_block


def copy_iterations(loop: For, first: Expr, count: int) -> list[Block]:
    """Return the bodies of `count` consecutive iterations of `loop`, starting where its variable is `first`."""
    return [substitute_block(loop.body, {loop.var: first + index * loop.step}) for index in range(count)]


def unroll_fully(loop: For, aliases: AliasAnalysis) -> Block | None:
    """Return the iterations of `loop` in sequence, or None if that is illegal or the trip count is not a constant."""
    trip_count = compute_trip_count(loop)
    if (
        not isinstance(trip_count, Const)
        or has_loop_break(loop.body)
        or contains_statement(loop.body, Declare)
        or not is_unaffected_by(loop.start, aliases.find_modified_symbols(loop))
    ):
        return None
    return tuple(stmt for body in copy_iterations(loop, loop.start, int(trip_count.value)) for stmt in body)
