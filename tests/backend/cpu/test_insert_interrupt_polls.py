"""The placement of interrupt polls. test_processes.py tests them with real signals."""

import numpy as np
import pytest
from support import assert_matches_interpreter

from polyopt.backend.cpu import insert_interrupt_polls
from polyopt.frontend import python
from polyopt.ir import Check, For, While
from polyopt.ir.traversal import get_child_blocks
from polyopt.target import tuning


def row_sums(a, starts, n):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            a[i, 0] += a[i, j]


def segments(a, starts, n):
    for i in range(len(starts) - 1):
        for k in range(starts[i], starts[i + 1]):
            a[i, 0] += a[k, 1]


def all_pairs(a, starts, n):
    for i in range(a.shape[0]):
        for j in range(i, a.shape[0]):
            a[0, 0] += a[j, 1]


def steps(a, starts, n):
    for _ in range(n):
        row_sums(a, starts, n)


def counting(a, starts, n):
    for i in range(n, -n, -3):
        a[0, 0] = a[0, 0] / 2 + i


def conditional_store(a, starts, n):
    for i in range(n):
        a[0, 0] = a[0, 0] / 2 + 1
        if i >= n - 3:
            a[1, i - n + 3] = a[0, 0]


def conditional_rows(a, starts, n):
    x = 0.3
    for i in range(n):
        x = 3.9 * x * (1 - x)
        if i >= n - 3:
            for j in range(a.shape[1]):
                a[i - n + 3, j] = x


def clamped_index(a, starts, n):
    for i in range(n):
        a[0, i if i < 3 else 0] += 1


def ring_buffer(a, starts, n):
    head = 0
    for i in range(n):
        if i - head == 3:
            head = i
        a[0, i - head] += 1


def variable_stride(a, starts, n):
    for i in range(len(starts)):
        stride = starts[i]
        for j in range(n):
            a[0, min(j * stride, 3)] += 1


def short_loops(a, starts, n):
    for _i in range(60):
        for _j in range(60):
            for _k in range(60):
                for _m in range(60):
                    a[0, 0] = a[0, 0] / 2 + 1


def repeated_sweeps(a, starts, n):
    for _ in range(60):
        for j in range(a.shape[1]):
            a[0, j] = a[0, j] / 2 + 1


def collect_poll_depths(block, depth=0):
    depths = [depth for stmt in block if isinstance(stmt, Check) and stmt.error == "KeyboardInterrupt"]
    for stmt in block:
        child_depth = depth + 1 if isinstance(stmt, For | While) else depth
        for child_block in get_child_blocks(stmt):
            depths += collect_poll_depths(child_block, child_depth)
    return depths


@pytest.mark.parametrize(
    ("func", "depths"),
    [
        (row_sums, []),
        (segments, [1]),
        (all_pairs, [1]),
        (steps, [1]),
        (counting, [1]),
        (conditional_store, [1]),
        (conditional_rows, [1]),
        (clamped_index, [1]),
        (ring_buffer, [1]),
        (variable_stride, [1, 3]),
        (short_loops, [1]),
        (repeated_sweeps, [1]),
    ],
)
def test_only_loops_that_outlast_a_sweep_of_memory_poll(func, depths):
    function = python.lower_python_function(func, {"a": np.ones((9, 9)), "starts": np.arange(5), "n": 9}).function
    assert collect_poll_depths(insert_interrupt_polls.insert_interrupt_polls(function).body) == depths


def test_strip_mining_preserves_the_iteration_range(monkeypatch):
    monkeypatch.setattr(tuning, "POLL_STRIP_SIZE", 4)
    for n in 0, 5, 6, 7, 12, 50:
        assert_matches_interpreter(counting, np.ones((9, 9)), np.arange(5), n, exact=True)


def test_a_loop_over_a_broadcast_array_polls():
    def sum_elements(a):
        total = 0.0
        for i in range(len(a)):
            total += a[i]
        return total

    function = python.lower_python_function(sum_elements, {"a": np.broadcast_to(1.0, 9)}).function
    assert collect_poll_depths(insert_interrupt_polls.insert_interrupt_polls(function).body) == [1]


def test_strips_of_rows_cover_their_loop_exactly(monkeypatch):
    monkeypatch.setattr(tuning, "POLL_ASSUMED_TRIP_COUNT", 2)
    for row_count in 2, 3, 4, 7:
        assert_matches_interpreter(segments, np.ones((9, 9)), np.arange(row_count + 1), 0, exact=True)
