"""Lower `for` and `while` loops.

The loop-carried state is known only after the body has been lowered. The body is therefore lowered under an
optimistic `LoopPlan`, which is revised until the state at the end of an iteration matches that at its start.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from polyopt import ir
from polyopt.frontend.python.interpreter import branches
from polyopt.frontend.python.interpreter.conditions import lower_condition
from polyopt.frontend.python.interpreter.desugar import build_nested_loops
from polyopt.frontend.python.interpreter.frame import Frame, JoinPoint, LoopTargets
from polyopt.frontend.python.interpreter.loop_carried import (
    MAX_UNROLLED_TRIP_COUNT,
    LoopCarriedState,
    LoopNode,
    LoopPlan,
    LoopPlanChanged,
)
from polyopt.frontend.python.interpreter.type_tags import remove_dead_tags
from polyopt.frontend.python.semantics import sequences
from polyopt.frontend.python.symbolic.builder import InsertionPoint, finalize_block
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    CartesianProduct,
    CountedSequence,
    LazyArray,
    NumberUnion,
    Scalar,
    Value,
    to_python_int,
)
from polyopt.ir.builder import floor_divide, le, logical_and, logical_not, lt
from polyopt.ir.effects import get_effects
from polyopt.ir.traversal import walk_statements

_MAX_VERSIONED_STATEMENTS = 30
_MAX_ATTEMPTS = 64


def lower_for(frame: Frame, node: ast.For) -> bool:
    """Lower the `for` loop `node`. Return whether control falls through."""
    iterable = frame.evaluate_expression(node.iter)
    if isinstance(iterable, CartesianProduct):
        nest, names = build_nested_loops(node, len(iterable.factors), frame.code.liveness)
        frame.env |= dict(zip(names, iterable.factors, strict=True))
        return lower_for(frame, nest)
    sequence = sequences.to_sequence(frame.cx, iterable)
    with frame.keep_alive(sequence):
        if isinstance(sequence, tuple):
            elements = [partial(sequence.__getitem__, position) for position in range(len(sequence))]
        elif frame.get_site(node) in frame.cx.decisions.unrolled_loops or le(sequence.span, 1) is ir.TRUE:
            count = frame.cx.resolve_constant(sequence.span, "a trip count")
            elements = [partial(sequence.get_item, ir.const(position)) for position in range(count)]
        else:
            return _lower_versioned_loop(frame, node, sequence)
        return _lower_unrolled(frame, node, elements, lambda: frame.execute_block(node.orelse))


def _lower_versioned_loop(frame: Frame, node: ast.For, sequence: CountedSequence) -> bool:
    """Lower `node`, with loop versioning if one test before the loop eliminates its bounds checks.

    An example is `for k in range(ptr[i], ptr[i + 1])`.
    """
    cx, facts = frame.cx, frame.cx.facts
    restore_checkpoint = branches.create_checkpoint(frame)
    assumption_count, blocker_count = len(facts.speculative_assumptions), len(frame.blockers)
    block, position = cx.block, len(cx.block)
    falls_through = _lower_loop(frame, node, sequence, 0)
    if (
        len(facts.speculative_assumptions) == assumption_count
        or cx.loops.is_slow_path
        or len(frame.blockers) > blocker_count
    ):
        return falls_through
    emitted = finalize_block(block[position:])
    tests = {
        facts.compute_versioning_condition(assumption, get_effects(*emitted).writes)
        for assumption in facts.speculative_assumptions[assumption_count:]
    } - {None}
    fast_path_condition = logical_and(
        *sorted((test for test in tests if test and not facts.is_data_independent(test)), key=repr)
    )
    if (
        fast_path_condition is ir.TRUE
        or sum(1 for _ in walk_statements(remove_dead_tags(emitted, cx.type_tags))) > _MAX_VERSIONED_STATEMENTS
    ):
        return falls_through
    restore_checkpoint()
    facts.add_speculative_assumption(fast_path_condition)

    def lower_version(is_slow_path: bool) -> bool:
        outer, cx.loops.is_slow_path = cx.loops.is_slow_path, is_slow_path
        try:
            return _lower_loop(frame, node, sequence, 0)
        finally:
            cx.loops.is_slow_path = outer

    live = frame.code.liveness.after[node]
    return branches.lower_branch(
        frame,
        fast_path_condition,
        lambda: lower_version(False),
        lambda: lower_version(True),
        live,
        None,
        ir.Likelihood.LIKELY,
    )


def lower_while(frame: Frame, node: ast.While) -> bool:
    """Lower the `while` loop `node`. Return whether control falls through."""
    return _lower_loop(frame, node, None, 0)


def lower_iteration(
    frame: Frame, node: LoopNode, element: Callable[[], Value] | None, emit_break: Callable[[], None], unrolled: bool
) -> bool:
    """Lower one copy of the body of `node`, with its target bound to `element()`. Return whether it falls through."""
    loop = LoopTargets(JoinPoint(), emit_break, unrolled)

    def lower_body() -> bool:
        if isinstance(node, ast.For) and element:
            frame.assign_target(node.target, element())
        return frame.execute_block(node.body)

    frame.loops.append(loop)
    outer, frame.cx.loops.iteration_token = frame.cx.loops.iteration_token, object()
    try:
        return branches.lower_region(frame, loop.continue_target, lower_body, frame.code.liveness.head[node])
    finally:
        frame.loops.pop()
        frame.cx.loops.iteration_token = outer


def _lower_unrolled(
    frame: Frame, node: LoopNode, elements: Sequence[Callable[[], Value] | None], lower_remainder: branches.Action
) -> bool:
    """Lower one straight-line iteration for each of `elements`, then run `lower_remainder`. `break` skips both."""
    end = JoinPoint()

    def emit_break() -> None:
        branches.emit_jump(frame, end, frame.env)

    def lower_iterations() -> bool:
        return (
            all(lower_iteration(frame, node, element, emit_break, unrolled=True) for element in elements)
            and lower_remainder()
        )

    return branches.lower_region(frame, end, lower_iterations, frame.code.liveness.after[node])


def _peel_first_iteration(frame: Frame, node: LoopNode, sequence: CountedSequence | None, peeled_count: int) -> bool:
    """Peel the first iteration of `node`, for variables whose type or buffer changes in that iteration."""
    cx = frame.cx
    if sequence is None:
        assert isinstance(node, ast.While)
        is_nonempty, first, others = lower_condition(frame, node.test), None, None
    else:
        is_nonempty, others = lt(0, sequence.span), replace(sequence, start=sequence.start + sequence.step)
        first = partial(sequence.get_element, sequence.start)
    cx.facts.decide_condition(is_nonempty, required=True)

    def lower_nonempty_loop() -> bool:
        return _lower_unrolled(frame, node, [first], lambda: _lower_loop(frame, node, others, peeled_count + 1))

    live = frame.code.liveness.after[node]
    return branches.lower_branch(
        frame, is_nonempty, lower_nonempty_loop, lambda: frame.execute_block(node.orelse), live, frame.get_site(node)
    )


def _summarize_type(value: Value) -> object:
    """Return a hashable summary of the type of `value`, which is part of the key of a `LoopPlan`."""
    if isinstance(value, Scalar):
        return value.type
    if isinstance(value, NumberUnion):
        return frozenset(case.kind.type for case in value.cases)
    if isinstance(value, ArrayView | LazyArray):
        return value.dtype, len(value.shape)
    return tuple(map(_summarize_type, value)) if isinstance(value, tuple) else type(value)


def _lower_loop(frame: Frame, node: LoopNode, sequence: CountedSequence | None, peeled_count: int) -> bool:
    cx = frame.cx
    types = tuple((name, _summarize_type(frame.env.get(name))) for name in sorted(frame.code.liveness.head[node]))
    plan = cx.decisions.loop_plans.setdefault((frame.get_site(node), peeled_count, types), LoopPlan())
    for _ in range(_MAX_ATTEMPTS):
        if plan.peel:
            return _peel_first_iteration(frame, node, sequence, peeled_count)
        restore_checkpoint = branches.create_checkpoint(frame)
        state = LoopCarriedState(frame, node, sequence, plan, peeled_count)
        try:
            finishes, returned = _emit_loop(frame, node, state)
        except LoopPlanChanged:
            restore_checkpoint()
        else:
            return _lower_loop_continuation(frame, node, state, finishes, returned)
    raise LoweringError("a loop whose variables keep changing their types", "give each one type before the loop")


def _emit_loop(frame: Frame, node: LoopNode, state: LoopCarriedState) -> tuple[bool, bool]:
    """Emit the IR loop for `node`. Return whether it has an exit, and whether it contains an inlined `return`."""
    cx, location = frame.cx, frame.cx.location
    returns = len(frame.return_target.incoming_paths) if frame.return_target else 0
    with state.enter_loop() as loop, cx.emit_into(loop):
        if isinstance(node, ast.While):
            _emit_while(frame, node, state)
        elif state.sequence:
            _emit_for(frame, node, state, state.sequence)
    cx.location = location
    returned = frame.return_target is not None and len(frame.return_target.incoming_paths) > returns
    return state.finish_loop(returned), returned


def _lower_loop_continuation(
    frame: Frame, node: LoopNode, state: LoopCarriedState, finishes: bool, returned: bool
) -> bool:
    """Lower the propagation of an inlined `return`, and the `else` block of `node`.

    Both belong to the enclosing loop: a `break` in the `else` block may change that loop's plan.
    """
    live = frame.code.liveness.exit[node]
    if frame.return_target and frame.return_target.flag and returned:
        finishes = branches.lower_branch(
            frame, frame.return_target.flag, lambda: _propagate_return(frame), lambda: finishes, live, None
        )
    if finishes and node.orelse:
        live = frame.code.liveness.after[node]
        return branches.lower_branch(
            frame, logical_not(state.break_flag), lambda: frame.execute_block(node.orelse), lambda: True, live, None
        )
    return finishes


def is_in_runtime_loop(frame: Frame) -> bool:
    """Return whether `frame` is inside a loop that is not unrolled."""
    return not all(loop.unrolled for loop in frame.loops)


def _propagate_return(frame: Frame) -> bool:
    """Propagate an inlined `return` out of the next enclosing loop, or else to the end of its function."""
    assert frame.return_target
    if is_in_runtime_loop(frame):
        frame.cx.emit_statement(ir.Break)
    else:
        frame.jumps.append(frame.return_target)
    return False


def _emit_for(frame: Frame, node: ast.For, state: LoopCarriedState, sequence: CountedSequence) -> None:
    """Emit a counted loop, unrolled by the plan's period. Each phase after the first tests the trip count."""
    cx, period, location, span = frame.cx, state.plan.period, frame.cx.location, sequence.span
    name = node.target.id if isinstance(node.target, ast.Name) and sequence.is_range else "_i"
    outer_range = (
        CountedSequence(ir.ZERO, floor_divide(span + period - 1, period), 1, to_python_int) if period > 1 else sequence
    )
    with cx.emit_loop(outer_range.start, outer_range.stop, name, outer_range.step) as var:
        if (
            period == 1
            and cx.facts.is_call_invariant(span)
            and (cx.facts.evaluate_hint(span) or 0) <= MAX_UNROLLED_TRIP_COUNT
        ):
            cx.loops.unrollable[var] = frame.get_site(node)
        state.begin_body()
        for phase in range(period):
            if phase and not cx.facts.can_prove(is_in_range := lt(var * period + phase, span)):
                cx.emit_statement(ir.If, is_in_range, (guarded_block := InsertionPoint(),))
                cx.block = guarded_block.body
                cx.facts.add_condition(is_in_range)
            element = (
                partial(sequence.get_item, var * period + phase) if period > 1 else partial(sequence.get_element, var)
            )
            falls_through = lower_iteration(frame, node, element, state.emit_break, unrolled=False)
            cx.location = location
            if not falls_through:
                break
            state.end_iteration(phase)


def _emit_while(frame: Frame, node: ast.While, state: LoopCarriedState) -> None:
    cx, location = frame.cx, frame.cx.location

    def emit_exit() -> bool:
        state.emit_break(finished=True)
        return False

    def lower_phase(phase: int) -> bool:
        live = frame.code.liveness.head[node]
        continues = branches.lower_branch(frame, lower_condition(frame, node.test), lambda: True, emit_exit, live, None)
        if continues and lower_iteration(frame, node, None, state.emit_break, unrolled=False):
            cx.location = location
            state.end_iteration(phase)
            return True
        return False

    with cx.emit_into([]) as body, cx.push_trip_count(None):
        state.begin_body()
        branches.run_action(lambda: all(map(lower_phase, range(state.plan.period))))
    cx.location = location
    cx.emit_statement(ir.While, ir.TRUE, (InsertionPoint(body),))
