"""A reordered `max` reduction keeps the first of two tied signed zeros."""

import numpy as np
import pytest
from support.scheduled import assert_matches_with_small_tiles, run_scheduler

random = np.random.default_rng(0).random


def greatest_by_columns(a):
    best = -1.0
    for j in range(a.shape[1]):
        for i in range(a.shape[0]):
            best = max(best, a[i, j])
    return best


def largest_by_columns(a):
    best = -1.0
    for j in range(a.shape[1]):
        for i in range(a.shape[0]):
            best = max(best, abs(a[i, j]))
    return best


@pytest.mark.parametrize("math", ["default", "strict"])
def test_max_reduction_keeps_first_signed_zero(math):
    a = np.full((20, 20), -0.5)
    a[7, 2], a[1, 9] = 0.0, -0.0
    assert_matches_with_small_tiles(greatest_by_columns, (a,), (a.T.copy(),), math=math)


def test_max_of_absolute_values_is_interchanged():
    assert run_scheduler(largest_by_columns, random((9, 9))).get_loop_names() == ["i", "j"]


def widest_from_the_diagonal(A, B, C):
    for i in range(len(C)):
        for j in range(len(C)):
            for k in range(i, len(C)):
                C[i, j] = max(C[i, j], min(A[i, k], B[k, j]))


def widest_over_two_axes(A, B, C):
    for i in range(len(C)):
        for j in range(len(C)):
            for k in range(10):
                for m in range(7):
                    C[i, j] = max(C[i, j], min(A[i, k] * A[i, m + 10], B[k + m, j]))


def widest_up_to_the_diagonal(A, B, C):
    for i in range(len(C)):
        for j in range(len(C)):
            for k in range(j):
                C[i, j] = max(C[i, j], min(A[i, k], B[k, j]))


def widest_in_place(A, B, C):
    for i in range(len(C)):
        for k in range(i):
            for j in range(len(C)):
                B[i, j] = max(B[i, j], min(A[i, k], B[k, j]))


def widest_paths(A, B, C):
    for k in range(len(C)):
        for i in range(len(C)):
            for j in range(len(C)):
                A[i, j] = max(A[i, j], min(A[i, k], A[k, j]))


@pytest.mark.parametrize(
    "func", [widest_from_the_diagonal, widest_up_to_the_diagonal, widest_over_two_axes, widest_in_place, widest_paths]
)
def test_contractions_keep_first_signed_zero(func):
    A, B = np.random.default_rng(0).choice([0.0, -0.0, -1.0], (2, 70, 70), p=[0.1, 0.1, 0.8])
    assert_matches_with_small_tiles(func, (A, B, np.full(A.shape, -2.0)))
