"""End-to-end tests of the rewrite rules on Python functions."""

import inspect

import numpy as np
import pytest
from support import assert_matches_interpreter

import polyopt
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.frontend.python import lower_python_function
from polyopt.ir import Alloc, For
from polyopt.ir.traversal import walk_statements
from polyopt.target.cpu import Machine
from polyopt.transforms.simplify.simplifier import simplify_function


def lower_kernel(kernel, *args):
    named_arguments = inspect.signature(kernel.py_func).bind(*args).arguments
    return lower_python_function(kernel.py_func, named_arguments, math="default").function


def count_statements(kind, function):
    return sum(1 for stmt in walk_statements(function.body) if isinstance(stmt, kind))


@pytest.mark.parametrize(
    "array_expression",
    [
        "np.arange(len(a))",
        "np.full(len(a), 2.5)",
        "np.broadcast_to(a[:1], a.shape)",
        "a.copy()",
        "a[::-1][::-1][:]",
        "a.reshape(-1, 4).T.T.ravel()",
        "a.copy()[::-1].copy()",
        "np.roll(a, 1)",
        "np.roll(np.roll(a, 2)[::-1], 1)",
        "np.concatenate((a[2:], a[:2]))",
    ],
)
def test_load_from_constructed_array_needs_no_temporary(array_expression):
    kernel = polyopt.from_source(
        f"def f(a, out):\n t = {array_expression}\n for i in range(len(a)):\n  out[i] = t[i] * 2"
    )
    args = np.arange(12.0) ** 2, np.zeros(12)
    assert_matches_interpreter(kernel, *args, exact=True)
    assert count_statements(Alloc, pipelines.optimize_function(lower_kernel(kernel, *args), Target(Machine()))) == 0


def test_dead_array_operations_are_removed():
    @polyopt.jit(allow_python=False)
    def f(a, out):
        unused = np.zeros(len(a))
        unused += a
        out[:] = np.empty(len(out)).copy()
        out[:] = 0
        a[:] = a
        out[:] = a.copy() * np.array([1.0, 2.0, 3.0])[1]

    args = np.arange(5.0), np.ones(5)
    assert_matches_interpreter(f, *args, exact=True)
    result = simplify_function(lower_kernel(f, *args))
    assert (count_statements(Alloc, result), count_statements(For, result)) == (0, 1)


def test_a_dropped_store_still_needs_a_writable_array():
    @polyopt.jit(allow_python=False)
    def f(a):
        for i in range(len(a)):
            a[i] = a[i]

    assert_matches_interpreter(f, np.ones(3))
    assert isinstance(assert_matches_interpreter(f, np.broadcast_to(np.ones(3), 3)), ValueError)


def test_returned_copy_does_not_alias_argument():
    def f(a):
        b = a.copy()
        return b, b.copy(), a[:]

    assert_matches_interpreter(f, np.arange(4.0))


@pytest.mark.parametrize(
    ("line", "error"),
    [("y = 0 // x", ZeroDivisionError), ("y = x % x", ZeroDivisionError), ("y = a[x + 9]", IndexError)],
)
def test_dead_code_keeps_its_exception(line, error):
    kernel = polyopt.from_source(f"def f(a, n):\n for x in range(n, -1, -1):\n  {line}", allow_python=False)
    assert isinstance(assert_matches_interpreter(kernel, np.ones(3), 2), error)


def test_a_kahan_sum_keeps_its_correction():
    def f(a):
        total = lost = 0.0
        for x in a:
            y = x - lost
            t = total + y
            lost = (t - total) - y
            total = t
        return total

    assert assert_matches_interpreter(f, np.array([1.0] + [1e-16] * 1000), exact=True) > 1.0


def test_an_integer_sum_has_a_closed_form_and_still_overflows():
    @polyopt.jit(allow_python=False)
    def squares(n):
        total = 0
        for i in range(n):
            total += i * i
        return total

    for n in (10, 0, -3, 2**20, 2**20 + 1, 3_000_000):
        assert squares(n) == max((n - 1) * n * (2 * n - 1) // 6, 0)
    with pytest.raises(OverflowError):
        squares(4_000_000)
    closed = simplify_function(lower_kernel(squares, 10)).body[-2]
    assert not any(isinstance(stmt, For) for stmt in closed.then)
