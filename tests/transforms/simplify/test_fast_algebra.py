"""Algebraic rewrites reduce the operation count under `math="fast"`, and are disabled in other modes."""

import ast
import random
from collections import Counter

import numpy as np
import pytest
from support.ir_interpreter import interpret_ir

from polyopt.ir import F64, INT, ZERO, Assign, For, Function, Return, Var, const, make_buffer, op
from polyopt.ir.printer import format_block
from polyopt.ir.verifier import verify_function
from polyopt.transforms.simplify.simplifier import simplify_function

n, i, j = (Var(name, INT) for name in "nij")
p, q, r, s, t = (Var(name, F64) for name in "pqrst")
a, b = make_buffer("a", F64, (n,)), make_buffer("b", F64, (n,))
x, zero = a[i], const(0, F64)


def make_loop(var, *body):
    return For(var, ZERO, n, body)


def make_division(numerator, denominator):
    return op("div", numerator, denominator)


CASES = {
    "cancel": ("refactor", [make_loop(i, Assign(b[i], make_division(x * p * q, p)))], "b[i] = a[i] * q"),
    "factor": ("refactor", [make_loop(i, Assign(b[i], p * x - q * x))], "b[i] = a[i] * (p - q)"),
    "horner": (
        "refactor",
        [make_loop(i, Assign(b[i], p * x * x * x + q * x * x + r * x + 1))],
        "b[i] = 1.0 + a[i] * (r + a[i] * (q + p * a[i]))",
    ),
    "reuse": (
        "reuse-product",
        [make_loop(i, Assign(t, x * p), Assign(b[i], t + op("exp", make_division(x * q * p, r))))],
        "a[i] * p * q / r",
    ),
    "invariant factor": (
        "split-sum",
        [Assign(s, r), make_loop(i, Assign(s, s + p * x * b[i])), Return((s,))],
        "s = r + p * sum",
    ),
    "product of sums": (
        "split-sum",
        [Assign(s, r), make_loop(i, make_loop(j, Assign(s, s + x * b[j]))), Return((s,))],
        "s = r + sum * sum.1",
    ),
    "nested sums": (
        "merge-sums",
        [
            Assign(s, r),
            make_loop(i, Assign(t, zero), make_loop(j, Assign(t, t + (x - b[j]))), Assign(s, s + t)),
            Return((s,)),
        ],
        "s += a[i] - b[j]",
    ),
    "reciprocal": ("reciprocal", [make_loop(i, Assign(b[i], make_division(x, p)))], "invariant = 1.0 / p"),
}


def run_simplifier(body, math):
    function, rule_counts = Function("f", (a, b, p, q, r), tuple(body), math=math), Counter()
    result = simplify_function(simplify_function(function, rule_counts=rule_counts), rule_counts=rule_counts, late=True)
    verify_function(result)
    return function, result, rule_counts


def compute_outputs(function, size):
    args = np.linspace(0.5, 2, size), np.linspace(3, 1, size), 1.25, 0.3, 2.1
    returned, arrays = ast.literal_eval(interpret_ir(function, *args))
    return [*returned, *arrays[0], *arrays[1]]


@pytest.mark.parametrize("name", CASES)
def test_fast_math_applies_rule(name):
    rule, body, expected = CASES[name]
    function, result, rule_counts = run_simplifier(body, "fast")
    assert rule_counts[rule]
    text = "\n".join(format_block(simplify_function(function).body + result.body))
    assert expected in text
    for size in (0, 5):
        np.testing.assert_allclose(compute_outputs(result, size), compute_outputs(function, size), rtol=1e-13)


@pytest.mark.parametrize("name", CASES)
def test_default_math_is_bit_exact(name):
    rule, body, _ = CASES[name]
    function, result, rule_counts = run_simplifier(body, "default")
    assert not rule_counts[rule]
    assert compute_outputs(result, 5) == compute_outputs(function, 5)


def test_cheapest_expression_is_not_refactored():
    *_, rule_counts = run_simplifier([make_loop(i, Assign(b[i], (x - p) * (x - p) + x * q))], "fast")
    assert not rule_counts["refactor"]


def test_random_expressions_keep_their_real_values():
    rng, refactored_count = random.Random(0), 0

    def generate_expression(depth):
        if not depth:
            return rng.choice([x, x, p, q, const(2, F64), const(3, F64)])
        left, right = generate_expression(depth - 1), generate_expression(rng.randrange(depth))
        return rng.choice(
            [left + right, left - right, left * right, right * left, left + left, make_division(left, right + 50)]
        )

    for _ in range(150):
        function, result, rule_counts = run_simplifier(
            [make_loop(i, Assign(t, generate_expression(3)), Assign(b[i], t - generate_expression(3)))], "fast"
        )
        if rule_counts["refactor"]:
            refactored_count += 1
        np.testing.assert_allclose(compute_outputs(result, 2), compute_outputs(function, 2), rtol=1e-9, atol=1e-9)
    assert refactored_count > 20
