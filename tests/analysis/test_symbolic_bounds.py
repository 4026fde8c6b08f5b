"""Every symbolic bound and synthesized guard agrees with brute-force evaluation, near the 64-bit limits too."""

import random

import pytest
from support.integer_expressions import I, J, M, N, RandomNest, evaluate_at_points, generate_expression

from polyopt.analysis.expr_properties import get_leaves
from polyopt.analysis.loop_scope import LoopScope
from polyopt.analysis.symbolic_bounds import (
    SymbolicBounds,
    compute_bound_before_loop,
    compute_magnitude_bound,
    minimize_over_loops,
)
from polyopt.analysis.value_range.path_facts import PathFacts
from polyopt.frontend.python.symbolic.guards import GuardContext
from polyopt.ir import I64, INT, ZERO, Assign, For, Var, all_of, cast, const, make_buffer, op
from polyopt.ir.expr import split_extremum

SEEDS = range(4)


def is_argument_expression(value):
    return get_leaves(value) <= {N, M}


def generate_cases(seed, nest_count=30):
    """Yield random nests that have an iteration, each with several expressions."""
    rng = random.Random(seed)
    for _ in range(nest_count):
        if (nest := RandomNest(rng)).points:
            yield from ((nest, generate_expression(rng, [N, M, I, I, J, J], 2)) for _ in range(4))


def create_guard_context(nest):
    """Return the facts of `nest` for a first call that has the arguments of its first point."""
    facts = GuardContext()
    for var, bounds in nest.argument_ranges.items():
        facts.declare_argument(var, nest.points[0][var], bounds)
    return nest.declare_in(facts)


def nest_loops(outer, inner, *body):
    inner = For(inner.var, inner.start, inner.stop, body, inner.step)
    return For(outer.var, outer.start, outer.stop, (inner,), outer.step)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("upper", [False, True])
def test_invariant_bound_holds_in_every_iteration(seed, upper):
    bound_count = 0
    for nest, node in generate_cases(seed):
        facts = create_guard_context(nest)
        guarded_bound = facts.compute_symbolic_bound(node, upper=upper)
        loops = {loop.var: loop for loop in nest.loops}
        for bound, guard, points in (
            (guarded_bound, all_of(*facts.guards), nest.points),
            (compute_bound_before_loop(node, loops, nest_loops(*nest.loops), upper=upper), all_of(), nest.iterations),
        ):
            if bound is not None:
                bound_count += 1
                assert is_argument_expression(bound)
                for value, limit, is_guarded in evaluate_at_points(points, node, bound, guard):
                    assert not is_guarded or (value <= limit if upper else limit <= value), (node, bound, nest.loops)
    assert bound_count > 20


@pytest.mark.parametrize("seed", SEEDS)
def test_minimum_and_magnitude_hold_in_every_iteration(seed):
    for nest, node in generate_cases(seed):
        facts = nest.declare_in(PathFacts())
        minimum = minimize_over_loops(node, facts.loop_bounds)
        assert all(low <= value for value, low in evaluate_at_points(nest.points, node, minimum)), (node, nest.loops)
        if (magnitude := compute_magnitude_bound(node, facts, {N, M})) is not None:
            for value, limit in evaluate_at_points(nest.points, node, magnitude):
                assert abs(value) <= limit * (1 + 1e-12), (node, magnitude)


@pytest.mark.parametrize("seed", SEEDS)
def test_guard_implies_its_condition_in_both_front_ends(seed):
    guard_count = 0
    for nest, node in generate_cases(seed, 20):
        first_call = {var: nest.points[0][var] for var in (N, M)}
        first_points = [point for point in nest.points if first_call.items() <= point.items()]
        if not (values := evaluate_at_points(first_points, node)):
            continue
        condition = op("le", node, *max(values))
        scope = LoopScope(tuple(nest.loops), (nest.condition,))
        guards = [SymbolicBounds(is_argument_expression, first_call).synthesize_guard(condition, scope)]
        if (facts := create_guard_context(nest)).try_assume(condition):
            guards.append(all_of(*facts.guards))
        for guard in filter(None, guards):
            guard_count += 1
            assert is_argument_expression(guard)
            assert (True, False) not in evaluate_at_points(nest.points, guard, condition), (guard, condition, scope)
    assert guard_count > 10


@pytest.mark.parametrize("seed", SEEDS)
def test_isl_extremes_contain_every_value(seed):
    for nest, node in generate_cases(seed, 15):
        bounds, scope = SymbolicBounds(is_argument_expression, {}), LoopScope(tuple(nest.loops), (nest.condition,))
        if bounds.is_affine(node, scope):
            low, high = bounds.compute_min_max([(node, scope)])
            assert all(a <= value <= b for a, value, b in evaluate_at_points(nest.points, low, node, high)), node


def test_inner_loop_bound_cancels_against_the_outer_variable():
    outer, inner = For(I, ZERO, N, ()), For(J, I, I + 4, ())
    assert compute_bound_before_loop(J - I, {I: outer, J: inner}, nest_loops(outer, inner), upper=True) is const(3)


def test_modified_variable_does_not_cancel_against_a_loop_bound():
    start = Var("start", INT)
    loop = For(J, start, start + 4, (Assign(start, ZERO),))
    assert compute_bound_before_loop(J - start, {J: loop}, loop, upper=True) is None


def test_minimum_with_loaded_operand_has_only_an_upper_bound():
    loop = For(I, ZERO, N, ())
    value = op("min", cast(make_buffer("a", I64, (N,))[I], INT), I)
    assert compute_bound_before_loop(value, {I: loop}, loop, upper=True) is N - 1
    assert compute_bound_before_loop(value, {I: loop}, loop, upper=False) is None


def test_split_extremum_distributes_a_sum():
    assert split_extremum(op("min", I + 8, N) - I, "min") == [const(8), N - I]
    assert split_extremum(N - op("max", I, M), "min") == [N - I, N - M]
