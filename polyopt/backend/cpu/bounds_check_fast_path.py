"""Add a fast path to bounds checks in scalar loops, for the likely case of a nonnegative index.

One unsigned comparison replaces both signed comparisons and the wraparound of negative indices:

    if -n <= k < n: s += x[k + n if k < 0 else k]        if u64(k) < n: s += x[k]
    else: <record the failure>                           else: <original statement>
"""

from dataclasses import replace

from polyopt.analysis.loop_info import is_innermost
from polyopt.ir import INT, U64, Block, Const, Expr, For, If, Likelihood, LoopKind, Op, Stmt, cast, op
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.traversal import map_expressions, map_statements, transform_expr, walk_statements
from polyopt.target import tuning
from polyopt.transforms.pass_context import LoweringContext


def add_bounds_check_fast_paths(block: Block, context: LoweringContext) -> Block:
    """Return `block` with fast paths for the bounds checks in its small, serial, innermost loops."""

    def visit_statement(stmt: Stmt) -> Block:
        if not isinstance(stmt, For) or stmt.kind is not LoopKind.SERIAL or not is_innermost(stmt):
            return (stmt,)
        if len(list(walk_statements(stmt.body))) > tuning.MAX_FAST_PATH_STATEMENTS:
            return (stmt,)
        return (replace(stmt, body=tuple(map(_add_fast_path, stmt.body))),)

    return block if context.function.overlapping else map_statements(block, visit_statement)


def _add_fast_path(stmt: Stmt) -> Stmt:
    """Return `stmt` behind a fast path if it is a bounds check. Nested checks are rewritten too."""
    if not isinstance(stmt, If) or stmt.likelihood is not Likelihood.LIKELY:
        return stmt
    match stmt:
        case If(Op("and", (Op("lt", (index, extent)), Op("le", (low, lower_checked_index)))), then) if (
            index.type == INT and lower_checked_index is index and low is -extent
        ):
            fast_path = map_expressions(
                then, lambda value: transform_expr(value, lambda node: _remove_wraparound(node, index))
            )
            if fast_path != then and get_effects(*then).writes.isdisjoint(collect_symbols(index)):
                in_bounds = op("lt", cast(index, U64), cast(op("max", extent, 0), U64))
                return replace(stmt, condition=in_bounds, then=tuple(map(_add_fast_path, fast_path)), otherwise=(stmt,))
    return replace(stmt, then=tuple(map(_add_fast_path, stmt.then)))


def _remove_wraparound(node: Expr, index: Expr) -> Expr:
    """Simplify `node`, if it selects on `index < 0`, for a nonnegative `index`."""
    match node:
        case Op("select", (Op("lt", (tested_index, Const(0))), _, nonnegative_index)) if tested_index is index:
            return nonnegative_index
    return node
