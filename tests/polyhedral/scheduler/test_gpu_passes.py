"""The schedule tree before and after each scop pass of the GPU pipeline."""

import numpy as np
import pytest
from support.passes import get_loop_names, run_through_scop_pass
from support.scheduled import extract_single_scop

from polyopt.ir import LoopKind
from polyopt.polyhedral.schedule_tree import iter_loops
from polyopt.polyhedral.scheduler.gpu import annotate_gpu_loops, hoist_parallel_loops, permute_or_skew

MATRIX = np.ones((50, 50))


def accumulate_columns(a):
    for i in range(1, a.shape[0]):
        for j in range(a.shape[1]):
            a[i, j] += a[i - 1, j]


def accumulate_diagonals(a):
    for i in range(1, a.shape[0]):
        for j in range(1, a.shape[1]):
            a[i, j] += a[i - 1, j - 1]


def accumulate_paths(a):
    for i in range(1, a.shape[0]):
        for j in range(1, a.shape[1]):
            a[i, j] += min(a[i - 1, j], a[i, j - 1])


def count_contractions(scop):
    return len([loop for loop in iter_loops(scop.tree) if loop.contraction])


def get_loop_kinds(scop):
    return [loop.kind for loop in iter_loops(scop.tree)]


@pytest.mark.covers_pass("isolate_contractions")
@pytest.mark.parametrize(("func", "expected_count"), [(lambda a: a @ a, 1), (lambda a: a @ a[0], 0)])
def test_only_a_matrix_product_is_marked_as_a_contraction(func, expected_count):
    before, after = run_through_scop_pass("isolate_contractions", func, MATRIX, name="cuda")
    assert (count_contractions(before), count_contractions(after)) == (0, expected_count)


@pytest.mark.covers_pass("permute_or_skew")
def test_nest_without_a_parallel_loop_is_skewed():
    scop = permute_or_skew(extract_single_scop(accumulate_paths, MATRIX))
    assert get_loop_kinds(scop)[:2] == [LoopKind.SERIAL, LoopKind.PARALLEL]
    assert [remark.topic for remark in scop.remarks] == ["wavefront"]


def test_nest_with_a_parallel_loop_is_not_skewed():
    assert sorted(get_loop_names(permute_or_skew(extract_single_scop(accumulate_columns, MATRIX)))) == ["i", "j"]


@pytest.mark.covers_pass("hoist_parallel_loops")
@pytest.mark.parametrize(("func", "expected"), [(accumulate_columns, ["j", "i"]), (accumulate_diagonals, ["i", "j"])])
def test_parallel_loop_is_hoisted_only_if_it_stays_parallel(func, expected):
    assert get_loop_names(hoist_parallel_loops(extract_single_scop(func, MATRIX))) == expected


@pytest.mark.covers_pass("annotate_gpu_loops")
@pytest.mark.parametrize(
    ("func", "expected_kinds"),
    [
        (lambda a: a + 1, [LoopKind.PARALLEL, LoopKind.PARALLEL]),
        (accumulate_columns, [LoopKind.SERIAL, LoopKind.PARALLEL]),
        (accumulate_paths, [LoopKind.SERIAL, LoopKind.SERIAL]),
    ],
)
def test_every_loop_without_a_carried_dependence_is_parallel(func, expected_kinds):
    assert get_loop_kinds(annotate_gpu_loops(extract_single_scop(func, MATRIX))) == expected_kinds
