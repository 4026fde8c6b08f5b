"""In debug mode, generated loops that do not enumerate a statement's domain exactly are an error."""

from dataclasses import replace

import numpy as np
import pytest
from support.scheduled import run_scheduler

from polyopt.analysis.isl_conversion import IslParameters
from polyopt.ir import TRUE
from polyopt.polyhedral.astgen import generate_loops
from polyopt.polyhedral.astgen.loop_bounds import LoopBounds


def multiply_and_shift(a, x, y, z):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            y[i] += a[i, j] * x[j]
    for i in range(0, len(z), 3):
        if i != 6:
            z[i] += 1


def schedule_kernel():
    return run_scheduler(multiply_and_shift, np.ones((9, 8)), np.ones(8), np.ones(9), np.ones(20))


def test_correct_loops_pass():
    assert {loop.step for loop in schedule_kernel().nests} >= {4, 3}


def test_a_short_loop_is_detected(monkeypatch):
    monkeypatch.setattr(LoopBounds, "exclusive_upper", LoopBounds.maximum)
    with pytest.raises(AssertionError, match="skip S0"):
        schedule_kernel()


def test_a_missing_guard_is_detected(monkeypatch):
    monkeypatch.setattr(IslParameters, "to_condition", lambda *args: TRUE)
    with pytest.raises(AssertionError, match="outside its domain"):
        schedule_kernel()


@pytest.mark.parametrize(("offset", "message"), [(1, "skip S0"), (-1, "run S0 twice")])
def test_a_wrong_remainder_loop_is_detected(offset, message, monkeypatch):
    unroll_and_jam = generate_loops.unroll_and_jam

    def shift_remainder(*args):
        main, remainder = unroll_and_jam(*args)
        return main, replace(remainder, start=remainder.start + offset)

    monkeypatch.setattr(generate_loops, "unroll_and_jam", shift_remainder)
    with pytest.raises(AssertionError, match=message):
        schedule_kernel()
