"""Every range and proof of the value range analysis agrees with brute-force evaluation, near the 64-bit limits too."""

import random
from itertools import product

import pytest
from support.integer_expressions import I, J, M, N, RandomNest, evaluate_at_points, generate_expression

from polyopt.analysis.interval import TRANSFER_FUNCTIONS, compute_result_interval
from polyopt.analysis.value_range.flow_facts import FlowFacts
from polyopt.analysis.value_range.path_facts import PathFacts
from polyopt.ir import I8, I64, INT, U8, U64, ZERO, For, Var, op
from polyopt.ir.ops import OPERATIONS

SEEDS = range(3)
ARITHMETIC = [name for name in TRANSFER_FUNCTIONS if OPERATIONS[name].evaluator and name not in ("select", "cast")]


def create_flow_facts(nest):
    facts = FlowFacts()
    for var, bounds in nest.argument_ranges.items():
        facts.restrict_range(var, bounds)
    for loop in nest.loops:
        facts.enter_loop(loop, loop.start, loop.stop)
    facts.assume_condition(nest.condition)
    return facts


@pytest.mark.parametrize("name", ARITHMETIC)
def test_transfer_function_contains_every_result(name):
    rng = random.Random(name)
    for type_ in (I8, U8, I64, U64, INT) * 30:
        low, high = type_.limits
        operands = [Var(f"x{index}", type_) for index in range(OPERATIONS[name].arity)]
        candidates = [x for x in (low, low + 1, -9, -2, -1, 0, 1, 2, 3, 7, 8, 63, 64, high - 1, high) if low <= x]
        ranges = [tuple(sorted(rng.choices(candidates, k=2))) for _ in operands]
        node = op(name, *operands)
        minimum, maximum = compute_result_interval(node, ranges)
        samples = product(*([x for x in candidates if a <= x <= b] for a, b in ranges))
        for (value,) in evaluate_at_points((dict(zip(operands, sample, strict=True)) for sample in samples), node):
            assert minimum <= value <= maximum, (type_, ranges)


@pytest.mark.parametrize("seed", SEEDS)
def test_ranges_and_alignments_contain_every_value(seed):
    rng = random.Random(seed)
    for _ in range(40):
        nest = RandomNest(rng)
        flow_facts, path_facts = create_flow_facts(nest), nest.declare_in(PathFacts())
        for node in (generate_expression(rng, [N, M, I, J], 2) for _ in range(5)):
            ranges = (
                flow_facts.compute_range(node),
                path_facts.compute_range(node),
                path_facts.compute_exact_range(node),
            )
            modulus, remainder = flow_facts.compute_alignment(node)
            for (value,) in evaluate_at_points(nest.points, node):
                assert all(low <= value <= high for low, high in ranges), (node, nest.loops, nest.condition)
                assert (value % modulus if modulus else value) == remainder, node


@pytest.mark.parametrize("seed", SEEDS)
def test_no_proof_has_a_counterexample(seed):
    rng, proof_count = random.Random(seed), 0
    for _ in range(40):
        nest = RandomNest(rng)
        flow_facts, path_facts = create_flow_facts(nest), nest.declare_in(PathFacts())
        for _ in range(4):
            a, b = (generate_expression(rng, [N, M, I, J], depth) for depth in (2, 1))
            if not (differences := [x - y for x, y in evaluate_at_points(nest.points, a, b)]):
                continue
            # The tightest false claims are the most likely to be proved by an off-by-one error.
            low, high = a - b - min(differences), a - b - max(differences)
            for name, left, right in (("lt", ZERO, low), ("lt", high, ZERO), ("ne", low, ZERO)):
                context = (name, left, right, nest.loops, nest.condition, nest.argument_ranges)
                if any(x == y for x, y in evaluate_at_points(nest.points, left, right)):
                    assert not path_facts.can_prove(op(name, left, right)), context
                    assert flow_facts.decide_comparison(name, left, right) is not True, context
            proof_count += sum(1 for facts in (flow_facts, path_facts) if facts.can_prove_inequality("le", ZERO, low))
    assert proof_count > 20


@pytest.mark.parametrize("create_facts", [FlowFacts, PathFacts])
def test_linear_tier_eliminates_triangular_loops(create_facts):
    facts = create_facts()
    for loop in For(I, ZERO, N, ()), For(J, ZERO, I, ()):
        if isinstance(facts, FlowFacts):
            facts.enter_loop(loop, loop.start, loop.stop)
        else:
            facts.add_loop(loop.var, loop.start, loop.stop)
    assert facts.can_prove_inequality("lt", J + 1, N)
    assert facts.can_prove_inequality("lt", (I + J) // 2, N)
    assert not facts.can_prove_inequality("lt", J + 2, N)


@pytest.mark.parametrize("uses_isl", [False, True])
def test_only_isl_proves_a_consequence_of_a_stride(uses_isl):
    facts = PathFacts(uses_isl=uses_isl)
    facts.add_loop(I, ZERO, N * 2, 2)
    assert facts.can_prove(op("lt", I + 1, N * 2)) == uses_isl


def test_assignment_invalidates_conditions():
    flow_facts, path_facts = FlowFacts(), PathFacts()
    flow_facts.assume_condition(op("lt", I, N))
    path_facts.add_condition(op("lt", I, N))
    assert all(facts.can_prove_inequality("le", I, N) for facts in (flow_facts, path_facts))
    flow_facts.invalidate_symbols([N])
    path_facts.invalidate_conditions(N)
    assert not any(facts.can_prove_inequality("le", I, N) for facts in (flow_facts, path_facts))


def test_setting_a_range_updates_derived_ranges():
    facts = PathFacts()
    facts.set_range(N, 0, 100)
    assert facts.compute_range(N // 2 + 1) == (1, 51)
    facts.set_range(N, 0, 10)
    assert facts.compute_range(N // 2 + 1) == (1, 6)


def test_exact_range_may_exceed_64_bits():
    assert PathFacts().compute_exact_range(N + 1) == (1 - 2**63, 2**63)
    assert PathFacts().compute_range(N + 1) == (1 - 2**63, 2**63 - 1)
