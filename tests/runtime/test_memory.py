"""The pages that a kernel commits, and the allocations that tracemalloc reports."""

import mmap
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import polyopt
from polyopt._dispatch import trim_heap
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.emit.c.jit_entry import emit_jit_module
from polyopt.frontend import python
from polyopt.target.cpu import Machine

KEYS = np.arange(100)


def count_keys(keys, size):
    counts = np.zeros(size, np.int64)
    for key in keys:
        counts[key] += 1
    return counts


def count_pairs(keys, size):
    counts = np.zeros((size // 1000, 1000), np.float32)
    for key in keys:
        counts[key % 3, key] += 1
    return counts


def fill_two_tables(keys, size):
    totals, flags = np.zeros(size, np.complex64), np.zeros(size, np.bool_)
    totals[keys] = 1j
    flags[keys] = True
    return totals, flags


def fill_prefix(keys, size):
    padded = np.zeros(size)
    padded[: len(keys)] = keys
    return padded


def fill_prefix_in_loop(keys, size):
    padded = np.zeros(size)
    for i in range(len(keys)):
        padded[i] = keys[i]
    return padded


def fill_first_row(keys, size):
    table = np.zeros((size // len(keys), len(keys)))
    table[0] = keys
    return table


def allocate_zeros(keys, size):
    return np.zeros(size)


def fill_with_other_constants(keys, size):
    zeros, ones, negative_zeros = np.zeros(size), np.ones(size), np.full(size, -0.0)
    zeros[keys] = 2
    return zeros, ones, np.signbit(negative_zeros), negative_zeros


def refill_in_loop(keys, size):
    table = np.empty(size)
    for key in keys[:3]:
        table[:] = 0
        table[key] += 1
    return table


SPARSE_KERNELS = (
    count_keys,
    count_pairs,
    fill_two_tables,
    fill_prefix,
    fill_prefix_in_loop,
    fill_first_row,
    allocate_zeros,
)


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def to_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
@pytest.mark.parametrize("func", SPARSE_KERNELS)
def test_zeros_commits_only_the_pages_that_are_used(func):
    kernel = polyopt.jit(func, allow_python=False)
    kernel(KEYS, 400_000)
    trim_heap()
    resident_bytes = get_resident_bytes()
    for _ in range(3):  # later calls take their blocks from the pool
        result = kernel(KEYS, 30_000_000)
        assert get_resident_bytes() - resident_bytes < 20 << 20
        del result
    trim_heap()


@pytest.mark.parametrize("func", [*SPARSE_KERNELS, fill_with_other_constants, refill_in_loop])
def test_reused_blocks_are_zeroed(func):
    kernel, size = polyopt.jit(func, allow_python=False), 1_100_003
    trim_heap()
    for dirty_step in 500_000, 1, 1:  # first a block that is mostly unmapped, then a resident one
        for actual, expected in zip(to_tuple(kernel(KEYS, size)), to_tuple(func(KEYS, size)), strict=True):
            assert actual.tobytes() == expected.tobytes()
            actual.reshape(-1)[::dirty_step] = actual.reshape(-1)[-1] = 1
        del actual


def test_a_fill_that_fuses_with_its_consumer_is_unchanged():
    def sum_rows(a):
        totals = np.zeros(len(a))
        for i in range(len(a)):
            for j in range(a.shape[1]):
                totals[i] += a[i, j]
        return totals

    function = pipelines.optimize_function(
        python.lower_python_function(sum_rows, {"a": np.ones((9, 9))}).function, Target(Machine())
    )
    assert "->zero_pages" not in emit_jit_module(function, Machine()).source


@pytest.mark.parametrize("result", ["a + 1", "(a + 1)[::2]"])
def test_tracemalloc_sees_results(result):
    kernel, a = polyopt.from_source(f"def increment(a):\n    return {result}", allow_python=False), np.ones(100_000)
    kernel(a)

    def get_traced_bytes():
        snapshot = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
        return sum(trace.size for trace in snapshot.traces)

    tracemalloc.start()
    try:
        array = kernel(a)
        assert get_traced_bytes() == (array if array.base is None else array.base).nbytes
        del array
        assert get_traced_bytes() == 0
    finally:
        tracemalloc.stop()
