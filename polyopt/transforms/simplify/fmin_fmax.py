"""Rewrite `x = fmax(x, y)` as the reduction `x = max(x, y)`, and likewise `fmin`. They differ only if `x` is NaN."""

from dataclasses import replace

from polyopt.ir import Assign, Const, Expr, Function, Op, Stmt, Var, op
from polyopt.ir.traversal import map_statements, walk_statements
from polyopt.support.unpatched_modules import math


def convert_fmin_fmax_reductions(function: Function) -> Function:
    """Rewrite the updates of each scalar in `function` whose other assignments are non-NaN constants.

    A guard checks that each such parameter is not NaN on entry.
    """
    assignments = [stmt for stmt in walk_statements(function.body) if isinstance(stmt, Assign)]
    updated = dict.fromkeys(stmt.target for stmt in assignments if _match_min_max_update(stmt))
    other_assignments = (stmt for stmt in assignments if not _match_min_max_update(stmt))
    possibly_nan = {
        stmt.target for stmt in other_assignments if not isinstance(stmt.value, Const) or math.isnan(stmt.value.value)
    }
    accumulators = [var for var in updated if var not in possibly_nan]

    def rewrite_statement(stmt: Stmt) -> tuple[Stmt]:
        if isinstance(stmt, Assign) and stmt.target in accumulators and (value := _match_min_max_update(stmt)):
            return (replace(stmt, value=value),)
        return (stmt,)

    guards = (op("not", op("isnan", var)) for var in accumulators if var in function.params)
    return replace(function, body=map_statements(function.body, rewrite_statement), guards=(*function.guards, *guards))


def _match_min_max_update(stmt: Assign) -> Expr | None:
    match stmt:
        case Assign(Var() as var, Op("fmin" | "fmax" as name, (a, b))) if var in (a, b):
            return op(name[1:], var, b if a is var else a)
    return None
