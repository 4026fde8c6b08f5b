"""The loops that scop extraction models, and those that it leaves as ordinary control flow."""

import numpy as np
import pytest
from support.passes import find_loops, run_through_pass


def scale_then_add(a, b):
    for i in range(len(a)):
        a[i] *= 2
    for i in range(len(a)):
        b[i] += a[i]


def scale_until_negative(a):
    for i in range(len(a)):
        if a[i] < 0:
            break
        a[i] *= 2


@pytest.mark.covers_pass("extract_scops")
def test_adjacent_affine_nests_form_one_scop():
    result = run_through_pass("extract_scops", scale_then_add, np.ones(9), np.ones(9))
    (scop,) = result.after.scops
    assert len(find_loops(result.before)) == len(scop.tree) == 2 and not find_loops(result.after.function)


def test_loop_with_a_break_is_in_no_scop():
    result = run_through_pass("extract_scops", scale_until_negative, np.ones(9))
    assert not result.after.scops and find_loops(result.after.function) == find_loops(result.before)
