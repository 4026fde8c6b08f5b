"""Shorten the live ranges that the summaries of `ir.effects` overestimate, so that more scalars are private."""

from polyopt.analysis.liveness import collect_killed_at_exits
from polyopt.analysis.loop_info import make_entry_condition
from polyopt.ir import Assign, Block, For, Stmt, const
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.traversal import has_loop_break, map_statements
from polyopt.transforms.pass_context import LoweringContext


def kill_overwritten_scalars(block: Block, context: LoweringContext) -> Block:
    """Zero the scalars that a loop with a `Break` in `block` always overwrites, so that their old values are dead.

    This applies only to loops that are known to have at least one iteration.
    """

    def insert_initializers(stmt: Stmt) -> Block:
        if not isinstance(stmt, For) or not has_loop_break(stmt.body):
            return (stmt,)
        entry_condition = make_entry_condition(stmt)
        is_unmodified = collect_symbols(entry_condition).isdisjoint(get_effects(*block).writes)
        is_guarded = entry_condition in context.function.guards and is_unmodified
        if not is_guarded and not evaluate_expr(entry_condition, {}):
            return (stmt,)
        overwritten = frozenset.intersection(*collect_killed_at_exits(stmt.body)) - get_effects(stmt).upward_exposed
        return *(Assign(var, const(0, var.type)) for var in sorted(overwritten, key=lambda var: var.name)), stmt

    return map_statements(block, insert_initializers)
