"""Lower branches and forward jumps to structured control flow.

`continue` and an inlined `return` emit no statement. The code that follows them is placed in the other arm instead.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, overload

from polyopt import ir
from polyopt.analysis.expr_properties import get_leaves
from polyopt.frontend.python.interpreter.frame import RESULT, Env, Frame, IncomingPath, JoinPoint
from polyopt.frontend.python.interpreter.join_points import BranchPoint, join_paths, restart_with_guards
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.symbolic.builder import Builder, InsertionPoint, finalize_block
from polyopt.frontend.python.symbolic.exceptions import RestartLowering, TypeSplitRequired, UnreachableCode
from polyopt.frontend.python.symbolic.values import Value
from polyopt.ir import BOOL, FALSE, TRUE, Expr, Stmt, Var
from polyopt.ir.builder import logical_not

Action = Callable[[], bool]
"""A callable that emits statements, and returns whether control falls through their end."""


def run_action(action: Action) -> bool:
    """Run `action`, and return whether control falls through. `UnreachableCode` gives False."""
    try:
        return action()
    except UnreachableCode:
        return False


def create_checkpoint(frame: Frame) -> Callable[[], None]:
    """Return a function that rolls the lowering state of `frame` back to this point."""
    cx = frame.cx
    block, saved_facts, location = cx.block, cx.facts.save_state(), cx.location
    env, escaped_buffers = dict(frame.env), set(cx.buffers.bind_sources)
    exits = frame.return_target.incoming_paths if frame.return_target else []
    append_only_lists: list[list[Any]] = [
        block,
        exits,
        frame.blockers,
        frame.jumps,
        cx.buffers.write_log,
        cx.facts.speculative_assumptions,
        cx.guarded_counter_sums,
    ]
    lengths = [len(items) for items in append_only_lists]

    def restore_checkpoint() -> None:
        cx.block, frame.env, cx.buffers.bind_sources, cx.location = block, dict(env), escaped_buffers, location
        cx.facts.restore_state(saved_facts)
        for items, length in zip(append_only_lists, lengths, strict=True):
            del items[length:]

    return restore_checkpoint


@dataclass(frozen=True)
class _Arm:
    body: list[Stmt]
    end: IncomingPath | None
    jumps: list[JoinPoint]
    conditions: list[Expr]


def _lower_arm(frame: Frame, condition: Expr, env: Env, action: Action) -> _Arm:
    cx, jump_count = frame.cx, len(frame.jumps)
    frame.env = dict(env)
    with cx.emit_into([]) as body:
        cx.facts.add_condition(condition)
        end = IncomingPath(cx.block, frame.env) if run_action(action) else None
        return _Arm(body, end, frame.jumps[jump_count:], list(cx.facts.conditions))


def lower_branch(
    frame: Frame,
    condition: Expr,
    then: Action,
    otherwise: Action,
    live: Iterable[str],
    site: object,
    likelihood: ir.Likelihood = ir.Likelihood.UNKNOWN,
) -> bool:
    """Lower `if condition` with the arms `then` and `otherwise`. Return whether control falls through.

    `live` names the variables that are live after the join. `site` identifies the branch across lowering attempts, so
    that a later attempt can replace it with a guard; None disables that.
    """
    cx, facts, location = frame.cx, frame.cx.facts, frame.cx.location
    if (
        site in cx.decisions.guarded_branches
        and (outcome := facts.decide_condition(condition, required=True)) is not None
    ):
        return (then if outcome else otherwise)()
    if facts.can_prove(condition) or facts.can_prove(logical_not(condition)):
        return (then if facts.can_prove(condition) else otherwise)()
    expected = facts.evaluate_hint(condition) if site and site not in cx.decisions.guarded_branches else None
    guardable_sites = [site] if expected is not None else []
    env, arms, allocation_count = frame.env, [], len(cx.buffers.allocated)
    for truth, action in ((True, then), (False, otherwise)):
        blocker_count = len(frame.blockers)
        arms.append(_lower_arm(frame, condition if truth else logical_not(condition), env, action))
        if len(frame.blockers) > blocker_count and expected is (not truth):
            restart_with_guards(cx, guardable_sites)
    cx.location = location
    for join_point in (*arms[0].jumps, *arms[1].jumps):
        join_point.branch_sites += guardable_sites
    if (falls_through := _emit_one_sided(frame, condition, arms, likelihood)) is not None:
        return falls_through
    ends = [arm.end for arm in arms if arm.end]
    cx.block.append(start := InsertionPoint())
    has_jumps = bool(arms[0].jumps or arms[1].jumps)
    has_empty_arms = not has_jumps and not any(finalize_block(arm.body) for arm in arms)
    branch_point = BranchPoint(
        start.body,
        allocation_count,
        guardable_sites,
        condition if has_empty_arms else None,
        test=None if has_jumps else (condition, env),
    )
    frame.env = join_paths(frame, ends, live, branch_point)
    if not has_empty_arms or any(finalize_block(arm.body) for arm in arms):
        start.body.append(_build_if(cx, condition, arms[0].body, arms[1].body, likelihood))
    if has_jumps:
        _guard_continuation(cx, start.body, ends)
    return True


def split_by_type(frame: Frame, action: Action, live: Iterable[str], site: object) -> bool:
    """Lower the statement `action`. If it depends on the runtime type of a number, lower it in both arms of a test."""
    cx = frame.cx
    if site not in cx.decisions.split_statements:
        try:
            return action()
        except TypeSplitRequired:
            cx.decisions.split_statements.add(site)
            raise RestartLowering from None
    restore_checkpoint, earlier_names = create_checkpoint(frame), set(cx.name_generator.used_names)
    try:
        return action()
    except TypeSplitRequired as request:
        condition = request.condition
        restore_checkpoint()
        is_available = all(isinstance(leaf, Var) and leaf.name in earlier_names for leaf in get_leaves(condition))
        if not is_available and site not in cx.decisions.split_calls:
            cx.decisions.split_calls.add(site)
            raise RestartLowering from None
        if not is_available or cx.facts.can_prove(condition) or cx.facts.can_prove(logical_not(condition)):
            raise
    cx.facts.decide_condition(logical_not(condition))
    arm = partial(split_by_type, frame, action, live, site)
    return lower_branch(frame, condition, arm, arm, live, (site, "type"))


def _build_if(
    cx: Builder,
    condition: Expr,
    then: list[Stmt],
    otherwise: list[Stmt],
    likelihood: ir.Likelihood = ir.Likelihood.UNKNOWN,
) -> Stmt:
    return ir.If(
        condition, (InsertionPoint(then),), (InsertionPoint(otherwise),), likelihood=likelihood, location=cx.location
    )


def _emit_one_sided(frame: Frame, condition: Expr, arms: Sequence[_Arm], likelihood: ir.Likelihood) -> bool | None:
    """Emit a branch in which at most one of `arms` falls through, and continue lowering in that arm.

    Return whether an arm falls through, or None without emitting anything if both do.
    """
    cx = frame.cx
    continuing, other = arms if arms[0].end else reversed(arms)
    if other.end:
        return None
    if continuing.end and not other.jumps:
        continue_condition = condition if continuing is arms[0] else logical_not(condition)
        match finalize_block(other.body):
            case (ir.Check(ir.Const(False)) as failure,):
                if not cx.facts.try_assume(continue_condition):
                    cx.block.append(replace(failure, condition=continue_condition))
            case _:
                cx.block.append(_build_if(cx, logical_not(continue_condition), other.body, []))
        cx.block.append(InsertionPoint(continuing.body))
        if continuing.end.block is continuing.body:
            continuing = replace(continuing, end=replace(continuing.end, block=cx.block))
    else:
        cx.block.append(_build_if(cx, condition, arms[0].body, arms[1].body, likelihood))
    if continuing.end:
        cx.block, frame.env, cx.facts.conditions = continuing.end.block, continuing.end.env, continuing.conditions
    return continuing.end is not None


def _guard_continuation(cx: Builder, before: list[Stmt], ends: Sequence[IncomingPath]) -> None:
    """Predicate the following code on a flag that only the paths in `ends` set. The other paths jumped past it."""
    flag = cx.create_variable("_may_continue", BOOL)
    before.insert(0, ir.Assign(flag, FALSE, location=cx.location))
    for end in ends:
        end.block.append(ir.Assign(flag, TRUE, location=cx.location))
    cx.emit_statement(ir.If, flag, (continuation := InsertionPoint(),))
    cx.block = continuation.body


def emit_jump(frame: Frame, join_point: JoinPoint, env: Env) -> None:
    """Record a forward jump to `join_point`, with the variables `env`."""
    join_point.incoming_paths.append(IncomingPath(frame.cx.block, env))
    frame.jumps.append(join_point)


def lower_region(frame: Frame, join_point: JoinPoint, action: Action, live: Iterable[str]) -> bool:
    """Run `action`, and merge its jumps to `join_point` at its end. Return whether any path reaches the end."""
    cx, jump_count = frame.cx, len(frame.jumps)
    before, body, entry_conditions = cx.create_insertion_point(), cx.create_insertion_point(), list(cx.facts.conditions)
    outer, cx.block, allocation_count = cx.block, body, len(cx.buffers.allocated)
    reaches_end = run_action(action)
    ends = list(join_point.incoming_paths)
    if reaches_end:
        ends.append(IncomingPath(cx.block, frame.env))
    frame.jumps[jump_count:] = outer_jumps = [other for other in frame.jumps[jump_count:] if other is not join_point]
    if len(ends) == 1 and not join_point.flag:
        cx.block, frame.env = outer if ends[0].block is body else ends[0].block, ends[0].env
        if not reaches_end and cx.block is not outer:
            cx.facts.conditions = [condition for condition in cx.facts.conditions if condition in entry_conditions]
        return True
    cx.block = outer
    cx.facts.conditions = [condition for condition in cx.facts.conditions if condition in entry_conditions]
    if not ends:
        return False
    if join_point.flag:
        before.append(ir.Assign(join_point.flag, FALSE, location=cx.location))
    condition = _find_select_condition(body, ends) if not outer_jumps and not join_point.flag else None
    branch_point = BranchPoint(before, allocation_count, join_point.branch_sites, condition, nested=bool(outer_jumps))
    frame.env = join_paths(frame, ends, live, None if join_point.flag else branch_point)
    if outer_jumps:
        _guard_continuation(cx, before, ends)
    return True


def _find_select_condition(body: list[Stmt], ends: Sequence[IncomingPath]) -> Expr | None:
    """Return the condition of the first of two `ends` if they are the empty arms of a final `if` in `body`."""
    last = body[-1] if body else None
    while isinstance(last, InsertionPoint) and last.body:
        last = last.body[-1]
    match last:
        case ir.If(condition, (InsertionPoint(then),), (InsertionPoint(otherwise),)):
            if len(ends) == 2 and not finalize_block(then + otherwise) and ends[0].block is then:
                return condition
    return None


@overload
def lower_conditional(
    frame: Frame, condition: Expr, then: Callable[[], AnyNumber], otherwise: Callable[[], AnyNumber], site: object
) -> AnyNumber: ...
@overload
def lower_conditional(
    frame: Frame, condition: Expr, then: Callable[[], Value], otherwise: Callable[[], Value], site: object
) -> Value: ...
def lower_conditional(
    frame: Frame, condition: Expr, then: Callable[[], Value], otherwise: Callable[[], Value], site: object
) -> Value:
    """Lower `then() if condition else otherwise()`, and return its value. `site` is as in `lower_branch`."""

    def create_arm(compute: Callable[[], Value]) -> Action:
        def assign_result() -> bool:
            value = compute()
            frame.env[RESULT] = value
            return True

        return assign_result

    if not lower_branch(
        frame, condition, create_arm(then), create_arm(otherwise), [*frame.env, *frame.code.locals, RESULT], site
    ):
        raise UnreachableCode
    return frame.env.pop(RESULT)
