"""Rules for `If` statements: canonicalization and if-conversion."""

from collections.abc import Set
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from polyopt.analysis.expr_properties import get_properties, is_unaffected_by, walk_unconditional_nodes
from polyopt.analysis.reductions import match_arg_reduction
from polyopt.ir import TRUE, Alloc, Assign, Block, Check, Declare, Expr, If, Likelihood, Load, Op, Stmt, Var, op
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.traversal import map_statements, substitute_expr
from polyopt.target import tuning
from polyopt.transforms.simplify.context import SimplifyContext, reuse_if_equal


def canonicalize_branch(stmt: If, context: SimplifyContext) -> Block:
    """Move the common prefix and suffix of the arms out of `stmt`, and canonicalize the remaining branch."""
    condition, then, otherwise = stmt.condition, stmt.then, stmt.otherwise
    common_prefix: Block = ()
    common_suffix: Block = ()
    if then and otherwise and not any(isinstance(s, Alloc | Declare) for s in (*then, *otherwise)):
        while then and otherwise and then[-1] == otherwise[-1]:
            common_suffix, then, otherwise = (then[-1], *common_suffix), then[:-1], otherwise[:-1]
        while (
            then
            and otherwise
            and then[0] == otherwise[0]
            and is_unaffected_by(condition, context.aliases.find_modified_symbols(then[0]))
        ):
            common_prefix, then, otherwise = (*common_prefix, then[0]), then[1:], otherwise[1:]
        if common_prefix or common_suffix:
            context.record_rule("common-arms")
    if not then and not otherwise:
        return *common_prefix, *common_suffix
    branch = replace(stmt, then=then, otherwise=otherwise)
    if not then or (otherwise and isinstance(condition, Op) and condition.name == "not"):
        context.record_rule("swap-arms")
        branch = branch.swap_arms()
    match branch.then, branch.otherwise:
        case (Check(check_condition) as check,), ():
            context.record_rule("branch-to-check")
            return (
                *common_prefix,
                replace(check, condition=op("select", branch.condition, check_condition, TRUE)),
                *common_suffix,
            )
    return *common_prefix, reuse_if_equal(stmt, branch), *common_suffix


def convert_to_selects(stmt: If, live: Set[Symbol], context: SimplifyContext) -> Block | None:
    """If-convert the small data-dependent branch `stmt` to selects, or return None. `live` is its live-out set.

    An element that only one arm writes is stored back unchanged, which requires that the condition reads it.
    A branch with a likelihood remains a branch, and so does an argmin or argmax.
    """
    if stmt.likelihood is not Likelihood.UNKNOWN or match_arg_reduction(stmt):
        return None
    if not get_properties(stmt.condition).has_loads and context.assigned.isdisjoint(collect_symbols(stmt.condition)):
        return None
    arms = _summarize_arm(stmt.then, context), _summarize_arm(stmt.otherwise, context)
    if arms[0] is None or arms[1] is None or get_properties(stmt.condition).is_volatile:
        return None
    evaluated_nodes = set(walk_unconditional_nodes(stmt.condition))
    merged: list[Assign] = []
    for target, template in {**arms[0], **arms[1]}.items():
        if isinstance(target, Var) and target not in live:
            continue
        assignments = [arm[target] for arm in (arms[0], arms[1]) if target in arm]
        if isinstance(target, Load) and len(assignments) == 1 and target not in evaluated_nodes:
            return None
        values = (arm[target].value if target in arm else target for arm in (arms[0], arms[1]))
        allow_reassociation = all(assignment.allow_reassociation for assignment in assignments)
        merged.append(
            reuse_if_equal(
                template,
                replace(template, value=op("select", stmt.condition, *values), allow_reassociation=allow_reassociation),
            )
        )
    properties = [get_properties(assign.value) for assign in merged]
    if sum(t.node_count for t in properties) > tuning.MAX_SELECT_NODES or (
        len(properties) > 1 and sum(t.cost for t in properties) > tuning.MAX_DUPLICATED_SELECT_COST
    ):
        return None
    ordered = _serialize_assignments(merged, context)
    if ordered is not None:
        context.record_rule("branch-to-select")
    return ordered


def _summarize_arm(arm: Block, context: SimplifyContext) -> dict[Var | Load, Assign] | None:
    """Return the final assignment to each target of `arm` in terms of the values before it, or None on failure."""
    assignments: dict[Var | Load, Assign] = {}
    scalars: dict[Expr, Expr] = {}
    stored: set[Symbol] = set()
    for stmt in arm:
        if not isinstance(stmt, Assign) or stmt.target in context.layout_variables:
            return None
        if (
            not stored.isdisjoint(get_effects(stmt).symbols)
            or get_properties(stmt.value).node_count > tuning.MAX_SELECT_NODES
        ):
            return None
        target, value = stmt.target, substitute_expr(stmt.value, scalars)
        allow_reassociation = stmt.allow_reassociation and target not in scalars
        if isinstance(target, Load):
            target = Load(target.buffer, tuple(substitute_expr(i, scalars) for i in target.index), target.type)
            stored |= context.aliases.find_modified_symbols(stmt)
        else:
            scalars[target] = value
        assignments[target] = replace(stmt, target=target, value=value, allow_reassociation=allow_reassociation)
    return assignments


def _serialize_assignments(simultaneous: list[Assign], context: SimplifyContext) -> Block | None:
    """Order the `simultaneous` assignments so that none reads the result of an earlier one, or return None."""
    order: TopologicalSorter[int] = TopologicalSorter()
    for index, writer in enumerate(simultaneous):
        modified = context.aliases.find_modified_symbols(writer)
        readers = (k for k, other in enumerate(simultaneous) if not modified.isdisjoint(get_effects(other).symbols))
        order.add(index, *(k for k in readers if k != index))
    try:
        return tuple(simultaneous[index] for index in order.static_order())
    except CycleError:
        return None


def fold_constant_branches(block: Block) -> Block:
    """Replace each branch in `block` whose condition contains only constants with the arm that it takes."""

    def fold_statement(stmt: Stmt) -> Block:
        if isinstance(stmt, If) and (truth := evaluate_expr(stmt.condition, {})) is not None:
            return stmt.then if truth else stmt.otherwise
        return (stmt,)

    return map_statements(block, fold_statement)
