"""Each strategy applies to several source forms and is bitwise exact, at sizes that give partial tiles."""

import numpy as np
import pytest
from support.scheduled import assert_matches_with_small_tiles, run_scheduler

CASES = {}


def register_case(topic, make_inputs):
    def register_function(func):
        CASES[func.__name__] = func, topic, make_inputs
        return func

    return register_function


def create_grid_factory(array_count, rank, steps=None):
    def make_inputs(rng, n):
        arrays = [rng.random([n + 3 * axis for axis in range(rank)]) for _ in range(array_count)]
        return *arrays, *([n // 2 + steps] if steps is not None else [])

    return make_inputs


@register_case("time tiles", create_grid_factory(2, 1, steps=9))
def line_in_loops(a, b, steps):
    for _ in range(steps):
        for i in range(2, len(a) - 2):
            b[i] = (a[i - 2] + a[i] + a[i + 1]) / 3
        for i in range(2, len(a) - 2):
            a[i] = (b[i - 1] + b[i] + b[i + 2]) / 3


@register_case("time tiles", create_grid_factory(2, 2, steps=0))
def plane_with_swaps(a, b, steps):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])
        a, b = b, a
    return a


@register_case("time tiles", create_grid_factory(3, 2, steps=1))
def staggered_fields(ex, ey, hz, steps):
    for t in range(steps):
        ey[0, :] = t
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@register_case("time tiles", create_grid_factory(1, 3, steps=0))
def cube_in_place(u, steps):
    for _ in range(steps):
        flux = u[1:] - u[:-1]
        u[1:-1, 1:] += 0.1 * (flux[1:, 1:] - flux[:-1, :-1])


@register_case("time tiles", create_grid_factory(1, 2, steps=0))
def gauss_seidel(a, steps):
    for _ in range(steps):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                a[i, j] = (a[i - 1, j + 1] + a[i, j - 1] + a[i, j + 1] + a[i + 1, j]) / 4


@register_case("wavefront", create_grid_factory(2, 1))
def warping(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost[i, j] = abs(a[i - 1] - b[j - 1]) + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost


@register_case("wavefront", lambda rng, n: (rng.integers(0, 4, 2 * n), rng.integers(0, 4, n + 20)))
def common_subsequence(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    for i in range(len(a) - 1, -1, -1):
        for j in range(len(b) - 1, -1, -1):
            table[i, j] = table[i + 1, j + 1] + 1 if a[i] == b[j] else max(table[i + 1, j], table[i, j + 1])
    return table


@register_case("pivot", lambda rng, n: (rng.random((n, n)) - 0.02,))
def shortest_paths(d):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                d[i, j] = min(d[i, j], d[i, k] + d[k, j])


@register_case("pipeline", create_grid_factory(1, 2))
def edges(image):
    smooth = np.sqrt(image[:-2] + 2 * image[1:-1] + image[2:])
    slope = np.sqrt(abs(smooth[2:, 1:] - smooth[:-2, :-1]))
    return slope[:-2] * slope[1:-1] + slope[2:], slope[1:] - smooth[3:, 1:]


@register_case("pipeline", lambda rng, n: (rng.integers(0, 99, (n + 9, n)), rng.integers(0, 9, 5)))
def windowed(image, weights):
    rows = np.zeros((image.shape[0], image.shape[1] - len(weights) + 1), np.int64)
    for k in range(len(weights)):
        rows += weights[k] * image[:, k : k + rows.shape[1]]
    out = np.zeros((image.shape[0] - len(weights) + 1, rows.shape[1]), np.int64)
    for k in range(len(weights)):
        out += weights[k] * rows[k : k + len(out)]
    return out


@pytest.mark.parametrize("name", CASES)
def test_strategy_applies_and_is_bitwise_exact(name):
    func, topic, make_inputs = CASES[name]
    rng = np.random.default_rng(7)
    result = run_scheduler(func, *make_inputs(rng, 20))
    assert topic in result.topics and result.parallel_loop_names
    assert_matches_with_small_tiles(func, *(make_inputs(rng, n) for n in (20, 33, 16, 7)))


def test_stencil_pipeline_folds_storage_of_each_stage():
    *rows, first, second = run_scheduler(edges, np.ones((20, 23))).get_allocation_sizes(1000)
    assert rows and max(rows) <= 8 * 1000 < min(first, second)


def test_table_is_initialized_only_at_its_border():
    assert any("initializes only" in remark.text for remark in run_scheduler(warping, np.ones(20), np.ones(23)).remarks)


def wrapping(a, b, steps):
    for _ in range(steps):
        for i in range(len(a)):
            b[i] = a[i - 1] + a[len(a) - 1 - i]
        for i in range(len(a)):
            a[i] = b[i] / 2


def test_long_dependences_prevent_time_tiling():
    args = create_grid_factory(2, 1, steps=0)(np.random.default_rng(0), 30)
    assert "time tiles" not in run_scheduler(wrapping, *args).topics
    assert_matches_with_small_tiles(wrapping, args)
