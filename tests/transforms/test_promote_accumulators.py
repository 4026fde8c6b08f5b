"""Long float32 library sums accumulate in float64."""

import numpy as np
import pytest
from support.passes import find_loops, run_through_pass

from polyopt.analysis.reductions import find_accumulators
from polyopt.ir import F32, F64


def get_accumulator_types(function):
    return {accumulator.type for loop in find_loops(function) for accumulator in find_accumulators(loop.body)}


@pytest.mark.covers_pass("widen_sums")
def test_library_sum_is_widened():
    result = run_through_pass("widen_sums", lambda x: x.sum(), np.ones(99, np.float32))
    assert (get_accumulator_types(result.before), get_accumulator_types(result.after)) == ({F32}, {F64})


def test_explicit_sum_keeps_its_type():
    def sum_in_loop(x):
        total = np.float32(0)
        for value in x:
            total += value
        return total

    assert get_accumulator_types(run_through_pass("widen_sums", sum_in_loop, np.ones(99, np.float32)).after) == {F32}
