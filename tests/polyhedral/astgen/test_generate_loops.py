"""Each loop of a schedule tree becomes one `For`."""

import numpy as np
import pytest
from support import assert_matches_interpreter
from support.passes import find_loops, run_through_pass

from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.schedule_tree import iter_loops


def scale_lower_triangle(a):
    for i in range(len(a)):
        for j in range(len(a)):
            if j <= i:
                a[i, j] *= 2


@pytest.mark.covers_pass("generate_loops")
def test_loops_keep_their_annotations_and_an_affine_condition_becomes_a_bound():
    result = run_through_pass("generate_loops", scale_lower_triangle, np.ones((9, 9)))
    outer, inner = find_loops(result.after)
    assert [outer.kind, inner.kind] == [loop.kind for loop in iter_loops(result.before.scops[0].tree)]
    assert outer.var in collect_variables(inner.stop) and outer.body == (inner,)


def copy_empty_difference(a, n):
    rows = a[:-2] + a[2:]
    difference = rows[2:, 2:] - rows[1:-1, :-2]
    for i in range(max(n - 4, 0)):
        for j in range(max(a.shape[1] - 3, 0)):
            a[i, j] = difference[i, j + 1] * rows[i + 2, j + 2]


def test_a_temporary_that_no_statement_writes_is_still_defined():
    assert_matches_interpreter(copy_empty_difference, np.ones((3, 2)), 3)
