"""A Python int that overflows 64 bits reruns the call in the interpreter, unless a side effect precedes it."""

import numpy as np
import pytest
from support import assert_matches_interpreter

import polyopt


def factorial(n):
    product = 1
    for k in range(2, n + 1):
        product *= k
    return product


def fill_local_table(n):
    table, product = np.zeros(n), 1
    for k in range(n):
        product *= k + 1
        table[k] = product % 1009
    return table


def store_after_overflow(counts, n):
    product = factorial(n)
    counts[0] += product % 1009


def fill_output(out, values):
    for k in range(len(values)):
        out[k] = int(values[k]) ** 3 % 1009


def truncate(values):
    return int(values[0]), round(values[0])


def convert_unsigned(values):
    return int(values[0]) + 1


@pytest.mark.parametrize(
    ("func", "args"),
    [
        (factorial, (30,)),
        (fill_local_table, (30,)),
        (store_after_overflow, (np.ones(1), 30)),
        (fill_output, (np.zeros(3), np.array([2, 2**40, 3]))),
        (truncate, (np.array([1e30]),)),
        (convert_unsigned, (np.array([2**64 - 1], np.uint64),)),
    ],
)
def test_overflow_before_any_effect_reruns_the_call(func, args):
    assert_matches_interpreter(func, *args, allow_python=True, exact=True)
    with pytest.raises(OverflowError, match="overflowed 64 bits"):
        polyopt.jit(func, allow_python=False)(*args)


def update_before_overflow(counts, n):
    counts[0] += 1
    return factorial(n)


def update_in_the_loop(counts, n):
    product = 1
    for k in range(2, n + 1):
        product *= k
        counts[0] += k == 2
    return product


@pytest.mark.parametrize("func", [update_before_overflow, update_in_the_loop])
def test_overflow_after_an_effect_raises_and_repeats_no_store(func):
    counts = np.zeros(1, np.int64)
    with pytest.raises(OverflowError, match="overflowed 64 bits"):
        polyopt.jit(func)(counts, 30)
    assert counts[0] == 1


def test_overflow_errors_of_the_interpreter_remain():
    def store_too_large(out, n):
        out[0] = factorial(n)

    for dtype, n in (np.uint8, 6), (np.int64, 30):
        assert isinstance(
            assert_matches_interpreter(store_too_large, np.zeros(1, dtype), n, allow_python=True), OverflowError
        )
    assert isinstance(assert_matches_interpreter(truncate, np.array([np.inf]), allow_python=True), OverflowError)


def test_a_rerun_repeats_no_interpreted_statement(capsys):
    @polyopt.jit
    def print_and_multiply(n):
        print("start")
        product = 1
        for k in range(2, n + 1):
            product *= k
        return product

    assert print_and_multiply(30) == factorial(30)
    assert capsys.readouterr().out == "start\n"
