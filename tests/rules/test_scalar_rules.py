"""Every scalar rule is sound, and well-known unsound rules are never applied."""

import itertools
import math
import random
from collections import Counter

import pytest
from rule_checker import TYPES, find_counterexample_by_sampling, find_counterexample_with_z3, list_edge_values

from polyopt.analysis.value_range.flow_facts import FlowFacts
from polyopt.ir import BOOL, F32, F64, I8, I64, INT, U8, Op, Var, cast, const, op
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.traversal import collect_nodes
from polyopt.rules.patterns import Rule, instantiate_pattern, parse_pattern
from polyopt.rules.scalars import FLOATS, INTEGERS, RULES, WRAPPING
from polyopt.transforms.simplify.rewriter import ExprRewriter


def parse_expression(text, type_):
    names = {name: Var(name, BOOL if name == "p" else type_) for name in "xyzp"}
    return instantiate_pattern(parse_pattern(text), names, type_, lambda node: node)


def rewrite_expression(value, *assumptions, late=False):
    facts = FlowFacts()
    for condition in assumptions:
        facts.assume_condition(condition)
    return ExprRewriter(Counter(), late=late, math="default")(value, facts)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_rule_is_sound(rule):
    assert find_counterexample_with_z3(rule) is None
    assert find_counterexample_by_sampling(rule) is None


@pytest.mark.parametrize(
    ("find_counterexample", "rule"),
    [
        (find_counterexample_by_sampling, Rule("", FLOATS, "x + 0", "x")),
        (find_counterexample_by_sampling, Rule("", FLOATS, "x * 0", "0")),
        (find_counterexample_by_sampling, Rule("", FLOATS, "min(x, y)", "min(y, x)")),
        (find_counterexample_by_sampling, Rule("", FLOATS, "x / c", "x * (1 / c)")),
        (find_counterexample_by_sampling, Rule("", FLOATS, "x ** 0.5", "sqrt(x)", math="default")),
        (find_counterexample_with_z3, Rule("", WRAPPING, "x < x + 1", "True")),
        (find_counterexample_with_z3, Rule("", WRAPPING, "x * 2 // 2", "x")),
        (find_counterexample_with_z3, Rule("", INTEGERS, "x // y", "truncdiv(x, y)", "0 < y")),
        (find_counterexample_with_z3, Rule("", INTEGERS, "x ^ y", "x | y", "x != y")),
    ],
    ids=lambda value: getattr(value, "before", ""),
)
def test_unsound_rule_has_counterexample(find_counterexample, rule):
    assert find_counterexample(rule) is not None


@pytest.mark.parametrize("type_", [F32, F64])
@pytest.mark.parametrize(
    "text", ["x + 0", "x * 0", "0 / x", "x - x", "x / x", "x == x", "x <= x", "(x + y) - y", "not x < y", "x / 3"]
)
def test_unsound_float_rule_does_not_fire(text, type_):
    assert rewrite_expression(parse_expression(text, type_)) is parse_expression(text, type_)


@pytest.mark.parametrize("type_", [I8, U8, I64])
@pytest.mark.parametrize("text", ["x < x + 1", "x * 2 // 2", "x + 1 <= y + 1", "x - y < x"])
def test_wrapping_is_not_assumed_away(text, type_):
    assert rewrite_expression(parse_expression(text, type_)) is parse_expression(text, type_)


@pytest.mark.parametrize(
    ("before", "assumption", "after", "late"),
    [
        ("x < z", "x + 2 <= y and y <= z", "True", False),
        ("x + y if x < 0 else x", "1 <= x", "x", False),
        ("min(x + 32, y) <= y", "True", "True", False),
        ("x < y", "x < min(z, y)", "True", False),
        ("32 * (x // 32) <= x", "True", "True", False),
        ("(x * y + z) // y", "0 <= z < y", "x", False),
        ("(x * y + z) % y", "0 <= z < y", "z", False),
        ("(4 * x + 3) % 2", "True", "1", False),
        ("x % 2", "x % 4 == 3", "1", False),
        ("2 * x == 2 * y + 1", "True", "False", False),
        ("(x + y - 1) % y", "0 <= x < y", "x + y - 1 if x - 1 < 0 else x - 1", False),
        ("add_overflows(x, 1)", "x < y", "False", False),
        ("x // 8", "True", "x >> 3", True),
        ("x // 3", "0 <= x", "truncdiv(x, 3)", True),
        ("x // 3", "True", "x // 3", True),
    ],
)
def test_assumptions_enable_rewrites(before, assumption, after, late):
    result = rewrite_expression(parse_expression(before, INT), parse_expression(assumption, INT), late=late)
    assert result is rewrite_expression(parse_expression(after, INT), late=late)


def test_library_functions_fold():
    assert rewrite_expression(parse_expression("sqrt(exp(0) + 8) * 2", F64)) is const(6, F64)
    assert rewrite_expression(parse_expression("log(0)", F64)) is const(-math.inf, F64)
    for name, value in itertools.product(["exp", "log", "tanh", "asinh"], range(1, 60)):
        assert rewrite_expression(op(name, const(value / 7, F64))).value == getattr(math, name)(value / 7)


def test_small_operands_divide_in_32_bits():
    assumption = parse_expression("0 <= x < 1000 and 0 < y < 1000", INT)
    assert (
        repr(rewrite_expression(parse_expression("x // y", INT), assumption, late=True))
        == "int(truncdiv(u32(x), u32(y)))"
    )


def test_fixed_width_index_arithmetic_is_widened_only_where_it_cannot_wrap():
    x = Var("x", INT)
    index = cast(cast(x, I8) + 1, INT)
    assert rewrite_expression(index, parse_expression("0 <= x < 127", INT)) is x + 1
    assert rewrite_expression(index, parse_expression("0 <= x < 128", INT)) is index


def test_every_cast_chain_keeps_its_value():
    shortened_count = 0
    for first, middle, last in itertools.product(TYPES, repeat=3):
        x = Var("x", first)
        chain = cast(cast(x, middle), last)
        if (simplified := rewrite_expression(chain)) is not chain:
            shortened_count += 1
            for value in list_edge_values(first):
                expected = evaluate_expr(chain, {x: value.value})
                assert expected is None or repr(evaluate_expr(simplified, {x: value.value})) == repr(expected), (
                    chain,
                    value,
                )
    assert shortened_count > 100


@pytest.mark.parametrize("type_", [INT, I8, U8])
def test_random_expressions_keep_their_values_under_random_facts(type_):
    rng = random.Random(0)
    names = [Var(name, type_) for name in "xyz"]
    binary = ["add", "sub"] * 3 + [
        "mul",
        "min",
        "max",
        "floordiv",
        "mod",
        "truncdiv",
        "truncmod",
        "and",
        "or",
        "xor",
        "shr",
    ]

    def generate_integer(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(names) if rng.random() < 0.6 else const(rng.choice([-2, -1, 0, 1, 2, 3, 4, 8]), type_)
        if rng.random() < 0.15:
            return rng.choice(
                [
                    op("select", generate_comparison(0), generate_integer(1), generate_integer(1)),
                    cast(cast(generate_integer(1), I8), type_),
                ]
            )
        return op(rng.choice(binary), generate_integer(depth - 1), generate_integer(depth - 1))

    def generate_comparison(depth):
        return op(rng.choice(["lt", "le", "lt", "le", "eq", "ne"]), generate_integer(depth), generate_integer(depth))

    for _ in range(500):
        point = {var: const(rng.randint(-6, 12), type_).value for var in names}
        assumptions = [
            c if evaluate_expr(c, point) else op("not", c)
            for c in (generate_comparison(rng.randrange(3)) for _ in range(6))
        ]
        for value in (generate_integer(3), generate_comparison(2), generate_comparison(1)):
            result = rewrite_expression(value, *assumptions, late=rng.random() < 0.5)
            assert evaluate_expr(result, point) == evaluate_expr(value, point), (value, result, assumptions, point)


def test_cyclic_rules_terminate(monkeypatch):
    swap = Rule("swap", FLOATS, "hypot(x, y)", "hypot(y, x)")
    monkeypatch.setattr("polyopt.transforms.simplify.rewriter._select_rules", lambda *_: ([], [swap]))
    result = rewrite_expression(parse_expression("hypot(x, y)", F64))
    assert isinstance(result, Op) and len(collect_nodes(result)) == 3


def test_a_deep_expression_needs_no_recursion():
    x = value = Var("x", F64)
    for _ in range(5000):
        value = op("neg", value * 1)
    assert rewrite_expression(value) is x
