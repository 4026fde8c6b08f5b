"""Indirect accesses: loaded offsets, loop-invariant checks, the gather fast path and stream compaction."""

import numpy as np
import pytest
from support import assert_matches_interpreter
from support.scheduled import assert_matches_with_small_tiles, lower_to_ir, run_scheduler

import polyopt
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.ir import Assign, For, LoopKind
from polyopt.ir.traversal import collect_loads, collect_operands, walk_statements
from polyopt.target.cpu import Machine

rng = np.random.default_rng(0)


def delayed(x, delay, n):
    out = np.zeros(n)
    for c in range(len(delay)):
        for t in range(n):
            out[t] += x[c, t + delay[c]]
    return out


def delayed_by_ints(x, delay, n):
    out = np.zeros(n)
    for c in range(len(delay)):
        d = int(delay[c])
        for t in range(n):
            out[t] += x[c, t - d]
    return out


def diagonals(x, delay, n):
    out = np.zeros(n)
    for c in range(len(delay)):
        for t in range(n):
            j = t + delay[c]
            if 0 <= j < n:
                out[t] += x[c, j]
    return out


def knapsack(x, delay, n):
    best = np.zeros((len(delay) + 1, n))
    for c in range(len(delay)):
        for t in range(n):
            if delay[c] <= t:
                best[c + 1, t] = max(best[c, t], best[c, t - delay[c]] + x[c, 0])
            else:
                best[c + 1, t] = best[c, t]
    return best


def mirrored(x, delay, n):
    out = np.zeros(n)
    for c in range(len(delay)):
        for t in range(n):
            out[t] += x[delay[c] % 5, delay[c] - t]
    return out


OFFSET_KERNELS = [delayed, delayed_by_ints, diagonals, knapsack, mirrored]


@pytest.mark.parametrize("func", OFFSET_KERNELS)
def test_loaded_offset_is_hoisted_out_of_the_vector_loop(func):
    function = pipelines.optimize_function(
        lower_to_ir(func, rng.random((5, 90)), np.arange(5), 70), Target(Machine()), stop="vectorize_inner_loops"
    )
    vector_loops = [
        stmt for stmt in walk_statements(function.body) if isinstance(stmt, For) and stmt.kind is LoopKind.VECTOR
    ]
    branch_free_loops = [loop for loop in vector_loops if all(isinstance(stmt, Assign) for stmt in loop.body)]
    read_buffers = [
        [access.buffer.name for access in collect_loads(*collect_operands(loop.body))] for loop in branch_free_loops
    ]
    assert any(names and "delay" not in names for names in read_buffers)


@pytest.mark.parametrize("dtype", [np.int64, np.int8])
@pytest.mark.parametrize("func", OFFSET_KERNELS)
def test_wrapping_and_out_of_bounds_offsets_match_interpreter(func, dtype):
    x, limits = rng.random((5, 150)), np.iinfo(dtype)
    delays = [[0, 3, 20, 7, 1], [-3, 0, -60, 5, 2], [1, 2, 3, 4, 100], [0, limits.max, 1, 2, 3], [limits.min] * 5]
    calls = [(x, np.array(delay, dtype), n) for delay in delays for n in (70, 0)]
    if func is delayed_by_ints and dtype is np.int64:
        del calls[-2]  # the difference overflows int64
    assert_matches_with_small_tiles(func, *calls, exact=False)


def scores(a, b, table):
    H = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    for i in range(len(a)):
        for j in range(len(b)):
            H[i + 1, j + 1] = max(H[i, j] + table[a[i], b[j]], H[i, j + 1] - 1, H[i + 1, j] - 1)
    return H


def shuffled_rows(x, seed):
    order = np.empty(len(x), np.int64)
    for i in range(len(x)):
        order[i] = i * seed
    for i in range(len(x)):
        for j in range(x.shape[1]):
            x[i, j] += seed * order[order[i]]


def picked_rows(x, seed):
    order = np.empty(len(x), np.int64)
    for i in range(len(x)):
        order[i] = i * seed
    out = np.empty_like(x)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            out[i, j] = x[order[i], j]
    return out


def test_loop_invariant_check_is_hoisted():
    a = rng.integers(-4, 4, 40)
    b = rng.integers(0, 4, 50)
    table = rng.integers(-3, 3, (4, 4), np.int32)
    assert any("initializes only" in note.text for note in run_scheduler(scores, a, b, table).remarks)
    assert_matches_with_small_tiles(scores, (a, b, table), (a, b + 1, table), (a - 1, b, table), (a - 1, b[:0], table))


@pytest.mark.parametrize("func", [shuffled_rows, picked_rows])
def test_subscripts_are_checked_after_they_are_computed(func):
    kernel = polyopt.jit(func, allow_python=False)
    for seed in (1, -1):
        assert_matches_interpreter(kernel, rng.random((9, 11)), seed)
    with pytest.raises(IndexError):
        kernel(rng.random((9, 11)), 2)


def gathered(x, index):
    total = 0.0
    for k in range(len(index)):
        total += x[index[k]]
    return total


def test_gather_has_a_fast_path_and_wraps_negative_indices():
    kernel, x = polyopt.jit(gathered, allow_python=False), rng.random(10)
    assert "(uint64_t)" in kernel.program(x, np.arange(9)).optimize().source()
    for index in (np.arange(10), np.arange(-10, 10), np.arange(11), np.arange(-11, 0)):
        assert_matches_interpreter(kernel, x, index)


def interpolated(table, at):
    out = np.empty(len(at))
    for i in range(len(at)):
        k = int(at[i])
        part = np.sqrt(at[i] - k + 1)
        out[i] = (1 - part) * table[k] + part * table[k + 1]
    return out


@pytest.mark.parametrize("outlier", [-3.5, 9.5, 2.0**40, 2.0**60, np.nan])
def test_check_failing_in_one_lane_matches_interpreter(outlier):
    kernel = polyopt.jit(interpolated, allow_python=False)
    table = rng.random(10)
    positions = rng.random(50) * 9
    assert_matches_interpreter(kernel, table, positions, exact=True)
    positions[21] = outlier
    assert_matches_interpreter(kernel, table, positions, exact=True)


def pair_distances(x, bins):
    counts = np.zeros(bins, np.int64)
    for i in range(len(x)):
        for j in range(i + 1, len(x)):
            counts[int(abs(x[i] - x[j]) * bins)] += 1
    return counts


def test_repeated_scatter_is_not_time_tiled():
    outcome = run_scheduler(pair_distances, rng.random(40), 8)
    assert "time tiles" not in outcome.topics and "i" in outcome.parallel_loop_names
    assert_matches_with_small_tiles(pair_distances, (rng.random(40), 8))


def chosen(x, z, level):
    keep = x > level
    return x[keep], z[keep], np.nonzero(keep)


def packed_by_hand(x, z, level):
    out, k = np.zeros(len(x) + 1), 0
    for i in range(len(x)):
        out[k] = x[i]
        k += int(x[i] > level)
    return out, k


@pytest.mark.parametrize("func", [chosen, packed_by_hand])
def test_blocked_stream_compaction_matches_interpreter(func):
    calls = [(rng.random(n), rng.random(n) * 1j, level) for n in (9, 4096, 5003) for level in (-1.0, 0.5, 0.999, 2.0)]
    assert_matches_with_small_tiles(func, *calls)


def test_stream_compaction_is_threaded():
    function = pipelines.optimize_function(lower_to_ir(lambda x: x[x > 0.5], rng.random(9)), Target(Machine()))
    assert sum(isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL for stmt in walk_statements(function.body)) == 3


def marked_until(x, flags, stop):
    for i in range(stop):
        if flags[i % 3] > 0:
            x[i] = 1.0


def test_conditional_index_error_ends_a_long_loop():
    kernel = polyopt.jit(marked_until, allow_python=False)
    assert_matches_interpreter(kernel, np.zeros(9), np.ones(3), 9)
    assert_matches_interpreter(kernel, np.zeros(9), np.zeros(3), 2**21)
    assert isinstance(assert_matches_interpreter(kernel, np.zeros(9), np.ones(3), 2**44), IndexError)


@pytest.mark.parametrize("offset", [2, 40])
def test_an_oversized_uint64_subscript_stops_the_loop_in_source_order(offset):
    def add_shifted(a, offsets):
        for row in range(len(a)):
            for column in range(30):
                a[row, column] += a[row, offsets[row] - column]

    offsets = np.full(60, 35, np.uint64)
    offsets[20] = offset
    result = assert_matches_interpreter(add_shifted, rng.random((60, 50)), offsets)
    assert isinstance(result, OverflowError) == (offset == 2)
