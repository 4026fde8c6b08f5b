"""Errors from `math` and from Python's operators: the first in source order is raised, with CPython's text."""

import math

import numpy as np
import pytest

import polyopt
from polyopt.frontend.python.interpreter import branches


def assert_same_error(kernel, *args):
    with pytest.raises((ValueError, ArithmeticError, IndexError)) as expected:
        kernel.py_func(*args)
    with pytest.raises(expected.type) as actual:
        kernel(*args)
    if expected.type is not IndexError:
        assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize(
    ("expression", "invalid"),
    [
        ("math.sqrt(x)", -1e16),
        ("math.sin(x)", -math.inf),
        ("math.log(x)", -2.5),
        ("math.log10(int(x) + 1)", -2.5),
        ("math.log1p(x)", -1.0),
        ("math.acos(x)", 2.0),
        ("math.acosh(x + 1)", -1.0),
        ("math.atanh(x)", 1.0),
        ("math.gamma(x)", -3.0),
        ("math.exp(x)", 1e3),
        ("math.fma(x, 9.0, 1.0)", 1e308),
        ("x**-1", 0.0),
        ("10.0**x", 400.0),
    ],
)
def test_message_matches_cpython(expression, invalid):
    source = f"def f(a):\n out = np.empty(len(a))\n for i in range(len(a)):\n  x = float(a[i])\n  out[i] = {expression}"
    kernel = polyopt.from_source(source + "\n return out", allow_python=False)
    values = np.full(100, 0.5)
    values[70], values[90] = invalid, 2 * invalid
    assert_same_error(kernel, values)


def test_vector_loop_with_while_reports_the_failing_value():
    @polyopt.jit(allow_python=False)
    def count_roots(a):
        counts = np.empty(len(a), np.int64)
        for i in range(len(a)):
            x, count = a[i], 0
            while abs(x) > 1.5:
                x = math.sqrt(x)
                count += 1
            counts[i] = count
        return counts

    values = np.linspace(2, 99, 100)
    assert np.array_equal(count_roots(values), count_roots.py_func(values))
    values[41], values[42] = -7.0, -9.0
    assert_same_error(count_roots, values)


def test_first_error_in_a_deep_nest_with_a_long_loop():
    @polyopt.jit(allow_python=False)
    def invert(a):
        out = np.empty(a.shape)
        for i, j, k, m, n in np.ndindex(a.shape):
            x = float(a[i, j, k, m, n])
            out[i, j, k, m, n] = 1 / x + math.exp(x)
        return out

    for first, second in [(0, 1e3), (1e3, 0)]:
        values = np.ones((2, 2, 2, 2, 5000))
        values[1, 0, 0, 0, 4000], values[1, 0, 0, 0, 4500] = first, second
        assert_same_error(invert, values)


def test_first_error_in_a_loop_with_bounds_from_data():
    @polyopt.jit(allow_python=False)
    def sum_segments(starts, a):
        out = np.zeros(len(starts) - 1)
        for i in range(len(out)):
            for k in range(starts[i], starts[i + 1]):
                out[i] += 1 / float(a[k]) + math.exp(a[k])
        return out

    for first, second in [(0, 1e3), (1e3, 0)]:
        values = np.ones(100)
        values[60], values[70] = first, second
        assert_same_error(sum_segments, np.array([0, 50, 100]), values)


def test_recursion_error_in_the_front_end_raises_in_debug_mode(monkeypatch):
    def overflow_stack(*_):
        raise RecursionError

    monkeypatch.setattr(branches, "split_by_type", overflow_stack)
    with pytest.raises(RecursionError):
        polyopt.jit(lambda a: a + 12345)(np.ones(3))
