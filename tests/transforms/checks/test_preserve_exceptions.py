"""A data-dependent exception has the same arguments and preceding stores as in the interpreter.

The kernels' `assert` statements must keep their own messages: PYTEST_DONT_REWRITE
"""

import math

import numpy as np
import pytest
from support import assert_matches_interpreter, copy_arguments_deeply
from support.scheduled import lower_to_ir

import polyopt
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.ir import Alloc, For, LoopKind
from polyopt.ir.traversal import walk_statements
from polyopt.target.cpu import Machine

LENGTH = 60_000
"""Above the threshold for threading."""


def withdraw(balances, amounts):
    for i in range(len(balances)):
        assert amounts[i] >= 0 and amounts[i] <= balances[i] + 9
        balances[i] -= amounts[i]


def store_then_raise(out, x):
    for i in range(len(x)):
        out[i] += x[i]
        if out[i] < 0:
            raise IndexError(f"out[{i}] is {out[i]:.2f}")


def take_logarithms(out, x):
    for i in range(len(x)):
        out[i] = math.log(math.exp(x[i]) - 1)


def divide_python_floats(out, x):
    for i in range(len(x)):
        out[i] = 1 / float(x[i] + 5)


def overflow_exponential(out, x):
    for i in range(len(x)):
        out[i] = math.exp(-200 * x[i])


def iterate_newton(out, x):
    for i in range(len(x)):
        root, steps = 1.0, 0
        while abs(root * root - x[i]) > 1e-3:
            root, steps = (root + x[i] / root) / 2, steps + 1
            if steps > 20:
                raise ArithmeticError("no convergence", i, steps)
        out[i] = root


def accumulate_with_count(out, x):
    count = 0
    for i in range(len(x)):
        out[i] *= 2
        count += 1 if x[i] > 1 else 0
        assert out[i] * x[i] >= 0, f"after {i} elements"
    return count


def scatter(out, x):
    for i in range(len(x)):
        assert x[i] > 0
        out[int(x[i] * 4)] += 1


def rebind_output(out, x):
    for _ in range(3):
        for i in range(len(x)):
            out[i] = math.sqrt(x[i])
        out, x = x, out


def raise_first_of_several(out, x):
    for i in range(len(x)):
        if x[i] == -6:
            raise ValueError("second")
        if x[i] == -5:
            raise ValueError("first")


def update_local_array(out, x):
    local = x.copy()
    for _ in range(2):
        for i in range(len(x)):
            local[i] -= 0.125
            assert local[i] > 0, (i, local[i])
    return local


ONE_DIMENSIONAL_KERNELS = [
    withdraw, store_then_raise, take_logarithms, divide_python_floats, overflow_exponential, iterate_newton,
    accumulate_with_count, scatter, rebind_output, raise_first_of_several, update_local_array,
]  # fmt: skip


def assert_same_exception(kernel, *args):
    """Compare `kernel` with the interpreter, including the arguments of an exception that its source raises."""
    actual = assert_matches_interpreter(kernel, *args)
    assert isinstance(actual, Exception)
    if not isinstance(actual, OverflowError) and kernel.py_func not in (take_logarithms, rebind_output, factorize):
        with pytest.raises(type(actual)) as expected:
            kernel.py_func(*copy_arguments_deeply(args))
        assert repr(actual.args) == repr(expected.value.args)
    return actual


def check_one_dimensional_kernel(func, length, **options):
    kernel = polyopt.jit(func, allow_python=False, **options)
    out, x = np.ones(length), np.random.default_rng(0).uniform(0.5, 2, length)
    assert not isinstance(assert_matches_interpreter(kernel, out[:50], x[:50]), Exception)
    x[length // 8], x[length // 8 + 3], x[-2] = -5, -6, -6
    assert_same_exception(kernel, out, x)


@pytest.mark.parametrize("func", ONE_DIMENSIONAL_KERNELS)
def test_execution_stops_at_the_first_failure(func):
    check_one_dimensional_kernel(func, LENGTH, threads=3)


def factorize(a):
    for i in range(len(a)):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] /= a[j, j]
        for k in range(i):
            a[i, i] -= a[i, k] * a[i, k]
        a[i, i] = math.sqrt(a[i, i])


def test_in_place_factorization_is_rolled_back():
    kernel = polyopt.jit(factorize, allow_python=False)
    a = np.random.default_rng(0).random((30, 30)) + 30 * np.eye(30)
    assert_matches_interpreter(kernel, a)
    a[17, 17] = -1
    assert_same_exception(kernel, a)


def get_optimized_statements(func):
    return list(
        walk_statements(
            pipelines.optimize_function(
                lower_to_ir(func, np.ones(99), np.ones(99)),
                Target(Machine(), standalone=True),
                stop="vectorize_inner_loops",
            ).body
        )
    )


@pytest.mark.parametrize(("func", "copies"), [(withdraw, False), (store_then_raise, True), (take_logarithms, True)])
def test_checked_loops_keep_threads_and_vectors(func, copies):
    body = get_optimized_statements(func)
    kinds = [stmt.kind for stmt in body if isinstance(stmt, For)]
    assert kinds.count(LoopKind.PARALLEL) == 2 and kinds.count(LoopKind.VECTOR) >= 2
    assert any(isinstance(stmt, Alloc) and "saved" in stmt.buffer.name for stmt in body) == copies


def gather_rows(out, x, index):
    for i in range(len(index)):
        total = 0.0
        for j in range(index.shape[1]):
            total += x[index[i, j]]
        out[i] = total


def gather_in_branch(out, x, index):
    for i in range(len(index)):
        value = 0.5
        if index[i, 0] >= 0:
            value = x[index[i, 1]]
        out[i] = value


def gather_running_sum(out, x, index):
    total = 0.0
    for i in range(len(index)):
        for j in range(index.shape[1]):
            total += x[index[i, j]]
        out[i] = total


@pytest.mark.parametrize("func", [gather_rows, gather_in_branch, gather_running_sum])
def test_no_store_depends_on_an_out_of_bounds_index(func):
    x, index = np.arange(1.0, 10), np.random.default_rng(0).integers(0, 9, (40, 12))
    expected, actual = np.zeros(40), np.zeros(40)
    func(expected, x, index)
    index[20, 1] = 9
    with pytest.raises(IndexError):
        polyopt.jit(func, allow_python=False)(actual, x, index)
    assert (actual[:20] == expected[:20]).all() and actual[20] == 0
    assert ((actual == expected) | (actual == 0)).all()


def mark_negative_sums(x):
    marks = np.zeros(len(x))
    k = 1
    while k < len(x):  # Ends the scop, so that `marks` holds values when the next one starts.
        marks[k] = 7
        k *= 2
    roots = np.empty(len(x))
    for i in range(len(x)):
        total = 0.0
        for j in range(x.shape[1]):
            total += x[i, j]
        if total < 0:
            marks[i] = 1
        roots[i] = math.sqrt(total)
    return marks, roots


def test_check_that_fails_only_in_a_reordered_sum_has_no_effect():
    x = np.zeros((20, 512))
    x[3, [0, 1, 257]] = -1, 1e17, -1e17  # The sum is 0 in source order, and -1 in vector lanes.
    marks, _ = assert_matches_interpreter(polyopt.jit(mark_negative_sums, allow_python=False), x)
    assert marks[3] == 0


def scale_ints(out, x):
    for i in range(len(x)):
        out[i] = int(x[i]) * 5 + 1


def sum_int_rows(out, x):
    for i in range(len(x)):
        total = 0
        for j in range(6):
            total += int(x[i]) + j
        out[i] = total


def accumulate_ints(out, x):
    total = 0
    for i in range(len(x)):
        total += 4 * int(x[i])
        out[i] = total


def multiply_until_large(out, x):
    for i in range(len(x)):
        value, steps = int(x[i]), 0
        while steps < x[0] + 2:
            value, steps = value * 3, steps + 1
        out[i] = value


def scale_and_find_maximum(out, x):
    best, best_index = -1, 0
    for i in range(len(x)):
        out[i] = int(x[i]) * 5
        if x[i] > best:
            best, best_index = x[i], i
    return best_index


@pytest.mark.parametrize(
    "func", [scale_ints, sum_int_rows, accumulate_ints, multiply_until_large, scale_and_find_maximum]
)
def test_overflowed_int_is_never_stored(func):
    x = np.arange(100)
    expected, actual = np.full(100, -1), np.full(100, -1)
    func(expected, x)
    x[42] = 2**62 + 1
    with pytest.raises(OverflowError):
        polyopt.jit(func, allow_python=False)(actual, x)
    assert (actual[:42] == expected[:42]).all() and actual[42] == -1
    assert ((actual == expected) | (actual == -1)).all()
