"""Linear forms, polynomials and constant folding preserve the values of expressions."""

import math
import random

import pytest
from support.integer_expressions import M, N, evaluate_at_points, generate_constant, generate_expression

from polyopt.ir import BOOL, F64, FALSE, I32, ONE, TRUE, Const, Var, const, op
from polyopt.ir.builder import fold_node, fold_op
from polyopt.ir.expr import from_terms, make_linear_form, to_terms
from polyopt.ir.polynomial import Polynomial
from polyopt.ir.traversal import substitute_expr, transform_expr


@pytest.mark.parametrize("seed", range(3))
def test_canonical_forms_and_folding_preserve_values(seed):
    rng = random.Random(seed)
    for _ in range(150):
        node, point = generate_expression(rng, [N, M], 3), {N: generate_constant(rng), M: generate_constant(rng)}
        for equivalent in from_terms(to_terms(node)), Polynomial.from_expr(node).expr, transform_expr(node, fold_node):
            assert all(a == b for a, b in evaluate_at_points([point], node, equivalent)), (node, equivalent)


def test_linear_form_is_cached_and_immutable():
    value = N * 2 - M + 3
    assert to_terms(value) == {N: 2, M: -1, ONE: 3}
    assert to_terms(value) is to_terms(value)
    with pytest.raises(TypeError):
        to_terms(value)[N] = 0


def test_make_linear_form_cancels_terms():
    assert make_linear_form((N + M, 2), (to_terms(M + 1), -2), constant=2) == {N: 2}


def test_wrapping_sum_is_one_atom():
    total = Var("x", I32) + 1
    assert make_linear_form((total, 3)) == {total: 3}


def test_polynomial_coefficients_are_exact_above_53_bits():
    scale = 2**62 + 1
    polynomial = Polynomial.from_expr(N * -scale)
    assert polynomial.content == -scale
    assert [part.expr for part in divmod(polynomial, Polynomial.from_expr(N))] == [const(-scale), const(0)]


def test_fold_node_removes_constant_conditions():
    condition = Var("condition", BOOL)
    assert fold_node(op("and", condition, TRUE)) is condition
    assert fold_node(op("or", TRUE, condition)) is TRUE
    assert fold_node(op("select", FALSE, N, M)) is M
    assert transform_expr(substitute_expr(op("min", N // 2, 9), {N: const(7)}), fold_node) is const(3)


def test_library_functions_fold_as_libm_does():
    for index in range(1, 200):
        assert fold_op("exp", const(index / 7, F64)).value == math.exp(index / 7)
    assert fold_op("log", const(0, F64)) is const(-math.inf, F64)
    assert not isinstance(fold_op("lgamma", const(3, F64)), Const)
