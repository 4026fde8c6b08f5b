"""Loop unswitching. It runs after scheduling, because it makes nests imperfect."""

from dataclasses import replace
from functools import partial

from polyopt.analysis.expr_properties import get_properties, is_unaffected_by
from polyopt.analysis.loop_info import is_collapsible_nest
from polyopt.ir import FALSE, TRUE, Alloc, Block, Const, Expr, For, If, LoopKind, Op, Stmt, While
from polyopt.ir.traversal import (
    collect_nodes,
    contains_statement,
    get_operands,
    map_blocks,
    substitute_block,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.transforms.simplify.context import SimplifyContext, count_block_nodes


def unswitch_loops(block: Block, context: SimplifyContext, *, keep_perfect_nest: bool = False) -> Block:
    """Unswitch the small innermost loops in `block` on loop-invariant conditions.

    If `keep_perfect_nest` is true, the top-level loops of `block` are not unswitched.
    """
    result: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, For) and not contains_statement(stmt.body, For, While):
            result.append(
                stmt if keep_perfect_nest or stmt.kind is LoopKind.UNROLLED else _unswitch_loop(stmt, context, 2)
            )
        elif isinstance(stmt, For) and stmt.kind is LoopKind.VECTOR:
            result.append(stmt)
        else:
            unswitch_in_block = partial(unswitch_loops, context=context, keep_perfect_nest=is_collapsible_nest(stmt))
            result.append(map_blocks(stmt, unswitch_in_block))
    return tuple(result)


def _unswitch_loop(loop: For, context: SimplifyContext, remaining_depth: int) -> Stmt:
    """Unswitch `loop` on at most `remaining_depth` nested conditions."""
    if (
        not remaining_depth
        or contains_statement(loop.body, Alloc)
        or count_block_nodes(loop.body) << (2 - remaining_depth) > tuning.MAX_UNSWITCHED_NODES
    ):
        return loop
    changed = context.aliases.find_modified_symbols(loop)
    for condition in _find_unswitch_conditions(loop.body):
        properties = get_properties(condition)
        testable = not (
            isinstance(condition, Const)
            or properties.has_loads
            or properties.has_vectors
            or properties.has_machine_constant
        )
        if testable and is_unaffected_by(condition, changed):
            context.record_rule("unswitch")
            copies = (replace(loop, body=substitute_block(loop.body, {condition: v})) for v in (TRUE, FALSE))
            then, otherwise = (_unswitch_loop(copy, context, remaining_depth - 1) for copy in copies)
            return If(condition, (then,), (otherwise,), location=loop.location)
    return loop


def _find_unswitch_conditions(body: Block) -> list[Expr]:
    """Return the conditions of the branches in `body`, and of the selects that are too expensive to blend."""
    conditions = []
    for stmt in walk_statements(body):
        if isinstance(stmt, If):
            conditions.append(stmt.condition)
        for node in collect_nodes(*get_operands(stmt)):
            if (
                isinstance(node, Op)
                and node.name == "select"
                and (get_properties(node).has_loads or get_properties(node).cost >= tuning.MIN_HOISTED_COST)
            ):
                conditions.append(node.args[0])
    return conditions
