"""Conversion to isl preserves the values of integer expressions."""

import random

import islpy as isl
import pytest

from polyopt.analysis.isl_conversion import SET, IslParameters, IterationSpace, NotAffineError, to_isl_val
from polyopt.ir import INT, Var, const, op
from polyopt.ir.evaluate import evaluate_expr

X, Y = Var("x", INT), Var("y", INT)


def generate_expression(rng, depth):
    if not depth:
        return rng.choice([X, Y, const(rng.randint(-4, 4))])
    a, b = generate_expression(rng, depth - 1), generate_expression(rng, depth - 1)
    divisor = rng.choice([2, 3, 5])
    return rng.choice(
        [
            a + b,
            a - b * rng.randint(-3, 3),
            op(rng.choice(["floordiv", "mod"]), a, divisor * rng.choice([1, -1])),
            op(rng.choice(["truncdiv", "truncmod"]), a, divisor),
            op(rng.choice(["min", "max"]), a, b),
            op("abs", a),
            op("select", op(rng.choice(["lt", "le", "eq", "ne"]), a, X), a, b),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_conversion_is_exact(seed):
    rng = random.Random(seed)
    value, space = generate_expression(rng, 3), IterationSpace(IslParameters(lambda _: False), (X, Y))
    converted = space.to_pw_aff(value)
    for x, y in ((rng.randint(-9, 9), rng.randint(-9, 9)) for _ in range(12)):
        point = (
            isl.Point.zero(space.space)
            .set_coordinate_val(SET, 0, to_isl_val(x))
            .set_coordinate_val(SET, 1, to_isl_val(y))
        )
        assert converted.eval(point).to_python() == evaluate_expr(value, {X: x, Y: y})


def test_a_product_is_a_parameter_only_where_no_iteration_changes_it():
    parameters = IslParameters(lambda _: True)
    with pytest.raises(NotAffineError):
        IterationSpace(parameters, (X,)).to_pw_aff(X * Y)
    IterationSpace(parameters).to_pw_aff(X * Y)
    assert X * Y in parameters.names
