"""A product of floats overflows or underflows only where the interpreter's does."""

import math

import numpy as np
import pytest
from support import assert_matches_interpreter

import polyopt

FACTORS = np.tile([2.0**600, 2.0**-600], 40_000)
MATRIX = FACTORS.reshape(200, 400)


def multiply_in_loop(a):
    product = 1.0
    for i in range(len(a)):
        if a[i] > 0:
            product *= a[i]
    return product


def multiply_in_pairs(a):
    product = a[1]
    for i in range(0, len(a) - 2, 2):
        product = product * a[i] * a[i + 2] * a[i + 1] * a[i + 1]
    return product


def multiply_by_label(a):
    products = np.ones(2)
    for i in range(len(a)):
        products[int(a[i] < 0)] *= a[i]
    return products


def multiply_over_contraction(a):
    products = np.ones((len(a), len(a)))
    for i in range(len(a)):
        for j in range(len(a)):
            for k in range(a.shape[1]):
                products[i, j] *= a[i, k] + a[j, k]
    return products


CASES = {
    "np.prod": (lambda a: np.prod(a), FACTORS),
    "float32": (lambda a: a.prod(), np.tile(np.float32([2.0**100, 2.0**-100]), 500)),
    "complex": (lambda a: a.prod(), FACTORS * 1j),
    "axis": (lambda a: (a.prod(axis=1), a.T.prod(axis=0), np.multiply.reduce(a, 1)), MATRIX),
    "fortran": (lambda a: (a.prod(), (a * 1.0).prod(), a[:, ::-1].prod()), MATRIX.T),
    "transposed": (lambda a: (a.T.prod(), a.T[None].prod(axis=(1, 2)), a[a > 0].prod()), MATRIX),
    "cumprod": (lambda a: (np.cumprod(a), math.prod((a[0], a[1], a[2]))), FACTORS),
    "loop": (multiply_in_loop, FACTORS),
    "pairs": (multiply_in_pairs, FACTORS),
    "scatter": (multiply_by_label, FACTORS),
    "contraction": (multiply_over_contraction, MATRIX[:12, :300].copy()),
}


@pytest.mark.parametrize("name", CASES)
def test_products_keep_the_source_order(name):
    func, factors = CASES[name]
    result = assert_matches_interpreter(func, factors, exact=True, math="fast")
    assert all(np.isfinite(part).all() for part in (result if isinstance(result, tuple) else (result,)))


def test_independent_products_stay_parallel():
    assert "omp parallel" in polyopt.jit(lambda a: a.prod(axis=1)).program(MATRIX).optimize().source()
