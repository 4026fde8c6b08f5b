"""Canonicalize an argmin or argmax that the source expresses with conditional expressions.

    index = i if x[i] > best else index      ->      if x[i] > best:
    best = max(best, x[i])                               index = i; best = x[i]

The branch is the only form that `analysis.reductions` recognizes, and the simplifier does not if-convert it.
"""

from dataclasses import replace

from polyopt.analysis.reductions import match_arg_reduction
from polyopt.ir import Assign, Block, Expr, Function, If, Op, Stmt, Var, op
from polyopt.ir.effects import get_effects
from polyopt.ir.traversal import collect_nodes, map_blocks


def form_arg_reductions(function: Function) -> Function:
    """Return `function` with each run of conditional assignments that is an argmin or argmax as one `If`."""
    body = _form_in_block(function.body)
    return function if body == function.body else replace(function, body=body)


def _match_conditional_assign(stmt: Stmt) -> tuple[Expr, Assign] | None:
    """If `stmt` conditionally updates a scalar, return the condition and the unconditional assignment."""
    match stmt:
        case Assign(Var() as var, Op("select", (condition, value, previous))) if previous is var:
            return condition, Assign(var, value, location=stmt.location)
        case Assign(Var() as var, Op("min" | "max" as name, (previous, value))) if previous is var:
            return op("lt", *((value, var) if name == "min" else (var, value))), Assign(
                var, value, location=stmt.location
            )
    return None


def _form_in_block(block: Block) -> Block:
    result: list[Stmt] = []
    for stmt in block:
        result.append(map_blocks(stmt, _form_in_block))
        if (last := _match_conditional_assign(stmt)) is None:
            continue
        condition, group = last[0], [last[1]]
        while (
            len(group) < len(result)
            and (other := _match_conditional_assign(result[-1 - len(group)]))
            and other[0] is condition
        ):
            group.insert(0, other[1])
        branch = If(condition, tuple(group), location=stmt.location)
        if get_effects(*group[:-1]).writes.isdisjoint(collect_nodes(condition)) and match_arg_reduction(branch):
            result[-len(group) :] = [branch]
    return tuple(result)
