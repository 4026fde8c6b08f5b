"""Comparisons of booleans are vectorized as operations on lane masks."""

import numpy as np
import pytest
from support import assert_matches_interpreter
from support.passes import parse_kernel, run_through_pass

import polyopt


def compare_conditions(x, y):
    return (x > 0) < (y > 0), (x > 0) <= (y > 0), (x > 0) == (y > 0)


def test_comparisons_of_conditions_are_vectorized_and_match_interpreter():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=203), rng.normal(size=203).astype(np.float32)
    remarks = run_through_pass("vectorize_inner_loops", compare_conditions, x, y).remarks
    assert remarks and all(remark.text.endswith("lanes") for remark in remarks)
    assert_matches_interpreter(compare_conditions, x, y)


@pytest.mark.parametrize("dtype", [np.float64, np.int8, bool])
def test_argmax_and_argmin_of_a_mask_return_the_first_match(dtype):
    func = parse_kernel("def find_first(x):\n    return np.argmax(x > 0), np.argmin(x == 0), np.argmax(x)")
    kernel = polyopt.jit(func, allow_python=False)
    for size in (1, 70, 1000, 600_001):
        for matches in ([], [0], [-1], [size // 2, -1], slice(size // 3, None)):
            x = np.zeros(size, dtype)
            x[matches] = 1
            assert_matches_interpreter(kernel, x)
