"""Loop bounds and conditions near the 64-bit limits."""

import sys

import numpy as np
import pytest
from support.scheduled import assert_matches_with_small_tiles, run_scheduler

MOST = sys.maxsize
random = np.random.default_rng(0).random


def band(a, low, high):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            if low <= i - j <= high:
                a[i, j] += 1


def band_from_array(a, limits):
    band(a, int(limits[0]), int(limits[1]))


def open_band(a):
    band(a, -MOST, MOST)


def warp(a, window):
    n = len(a)
    table = np.full((n + 1, n + 1), np.inf)
    table[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(max(1, i - window), min(n, i + window) + 1):
            table[i, j] = abs(a[i - 1] - a[n - j]) + min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
    return table


def bright_span(a):
    first, last = MOST, -MOST
    for i in range(len(a)):
        if a[i] > 5:
            first, last = min(first, i), max(last, i)
    count = 0
    for i in range(first, last + 1):
        a[i] += 1
    for _ in range(last, first, -3):
        count += 2
    return count


def segment_sums(starts, stops, a):
    out = np.zeros(len(starts))
    for k in range(len(starts)):
        for i in range(starts[k], stops[k]):
            out[k] += a[i]
    return out


def span_length(ends):
    count = 0
    for _ in range(ends[0], ends[1]):
        count += 1
    for position, _ in enumerate(range(ends[0], ends[1])):
        count += position
    return count, len(range(ends[0], ends[1]))


def every(a, step):
    for i in range(0, len(a), step):
        a[i] += 1
    return a[::step], a[::-step]


def make_segment_arguments(start, stop):
    return np.array([1, start]), np.array([30, stop]), np.arange(40.0)


@pytest.mark.parametrize(
    ("func", "calls"),
    [
        (band, [(random((40, 40)), *limits) for limits in [(-2, 5), (-MOST, MOST), (-MOST - 1, 0), (MOST, MOST)]]),
        (band_from_array, [(random((40, 40)), np.array(limits)) for limits in [(-2, 5), (-MOST - 1, MOST)]]),
        (open_band, [(random((40, 40)),)]),
        (warp, [(random(30), 5), (random(30), MOST - 30)]),
        (
            segment_sums,
            [
                make_segment_arguments(3, 9),
                make_segment_arguments(MOST, 60 - MOST),
                make_segment_arguments(3, 2**60),
                make_segment_arguments(-(2**60), 3),
            ],
        ),
        (span_length, [(np.array([2, 9]),), (np.array([MOST, -MOST]),)]),
        (every, [(random(9), 2), (random(9), MOST)]),
        (bright_span, [(random(50) * 10,), (random(50),)]),
    ],
)
def test_bounds_near_int64_limits_match_interpreter(func, calls):
    assert_matches_with_small_tiles(func, *calls)


def test_band_with_bounds_in_safe_range_is_threaded():
    assert run_scheduler(band, random((9, 9)), -2, 5).parallel_loop_names == ["i"]
    assert run_scheduler(band_from_array, random((9, 9)), np.array([-2, 5])).parallel_loop_names == ["i"]
