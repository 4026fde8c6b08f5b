"""Loop order, fusion and annotations depend on accesses and dependences, not on the nesting in the source."""

import numpy as np
from support.scheduled import assert_matches_with_small_tiles, run_scheduler

from polyopt.ir import For, LoopKind
from polyopt.ir.traversal import walk_statements

VECTOR = LoopKind.VECTOR


def make_random_array(*shape):
    return np.random.default_rng(sum(shape)).random(shape)


def by_columns(a, b):
    for j in range(a.shape[1]):
        for i in range(a.shape[0]):
            b[i, j] = 2 * a[i, j]


def test_unit_stride_loop_is_innermost():
    a, b = make_random_array(9, 11), make_random_array(9, 11)
    assert run_scheduler(by_columns, a, b).get_loop_names() == ["i", "j"]
    assert run_scheduler(by_columns, np.asfortranarray(a), np.asfortranarray(b)).get_loop_names() == ["j", "i"]


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def test_row_statistics_are_fused_and_store_one_row():
    result = run_scheduler(softmax, make_random_array(9, 11))
    assert len(result.nests) == 1 and result.nests[0].kind is LoopKind.PARALLEL
    assert result.get_allocation_sizes(100) == [100, 100 * 100]
    assert_matches_with_small_tiles(softmax, [make_random_array(9, 11)], [make_random_array(1, 40)], exact=False)


def normal_equations(a, x):
    return (a @ x) @ a


def test_two_products_with_one_matrix_read_it_once():
    result = run_scheduler(normal_equations, make_random_array(9, 11), make_random_array(11))
    rows = [nest for nest in result.nests if nest.reduces]
    assert len(rows) == 1 and rows[0].step == 4
    assert_matches_with_small_tiles(
        normal_equations, *([make_random_array(n, 11), make_random_array(11)] for n in (9, 3, 8)), exact=False
    )


def filtered(x, y):
    for i in range(x.shape[0]):
        previous = 0.0
        for j in range(x.shape[1]):
            previous = x[i, j] + previous / 3.0
            y[i, j] = previous


def test_independent_recurrences_get_outer_loop_vectorization():
    result = run_scheduler(filtered, make_random_array(9, 11), make_random_array(9, 11))
    assert result.parallel_loop_names == ["i_tile"] and result.get_loop_names()[-2:] == ["j", "i"]
    assert result.get_allocation_sizes(1000) == [16]
    assert_matches_with_small_tiles(
        filtered, *([make_random_array(n, 11), make_random_array(n, 11)] for n in (19, 8, 5))
    )


def total(a):
    s = 0.0
    for i in range(len(a)):
        s += a[i]
    return s


def test_explicit_sum_is_reassociated_unless_math_is_strict():
    assert run_scheduler(total, make_random_array(50)).parallel_loop_names == ["i"]
    assert run_scheduler(total, make_random_array(50), math="strict").get_loop_names(LoopKind.SERIAL) == ["i"]


def kahan(a):
    s = c = 0.0
    for x in a:
        y = x - c
        t = s + y
        c = (t - s) - y
        s = t
    return s


def test_kahan_summation_is_not_a_reduction():
    assert not run_scheduler(kahan, make_random_array(50)).get_loop_names(LoopKind.PARALLEL, VECTOR)
    assert_matches_with_small_tiles(kahan, [make_random_array(500)])


def symmetric(a):
    return a + a.T


def test_a_transposition_runs_in_square_tiles():
    assert [name.endswith("_tile") for name in run_scheduler(symmetric, make_random_array(9, 9)).get_loop_names()] == [
        True,
        True,
        False,
        False,
    ]
    assert_matches_with_small_tiles(symmetric, [make_random_array(9, 9)], [make_random_array(16, 16)])


def fir(x, h, y):
    for i in range(len(y)):
        for k in range(len(h)):
            y[i] += h[k] * x[i + k]


def test_filter_tap_loop_is_not_vectorized():
    assert set(
        run_scheduler(fir, make_random_array(60), make_random_array(7), make_random_array(50)).get_loop_names(VECTOR)
    ) == {"i"}
    assert_matches_with_small_tiles(
        fir, [make_random_array(60), make_random_array(7), make_random_array(50)], exact=False
    )


def strided(a, n):
    for i in range(n - 1, 2, -3):
        for j in range(1 + i % 2, i, 2):
            a[i, j] = a[i, j - 1] + i


def test_loop_steps_and_directions_are_preserved():
    assert_matches_with_small_tiles(strided, *([make_random_array(23, 23), n] for n in (23, 22, 21, 4, 3)))


def sparse_rows(starts, values, y):
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k]


def test_bounds_from_an_array_leave_the_outer_loop_parallel():
    args = np.arange(0, 33, 3), make_random_array(30), make_random_array(10)
    assert "i" in run_scheduler(sparse_rows, *args).parallel_loop_names
    assert_matches_with_small_tiles(sparse_rows, args, exact=False)


def standardized(x, y):
    z = x + y
    return (z - z.mean(axis=-1, keepdims=True)) / z.std(axis=-1, keepdims=True)


def test_row_statistics_of_a_batch_keep_one_row():
    x = make_random_array(3, 9, 11)
    assert run_scheduler(standardized, x, x + 1).get_allocation_sizes(100) == [100, 100**3]
    assert_matches_with_small_tiles(standardized, [x, x + 1], [x[..., :0], x[..., :0]], exact=False)


def eroded(image, out):
    for i in range(2, image.shape[0] - 2):
        for j in range(2, image.shape[1] - 2):
            least = 255
            for a in range(-2, 3):
                for b in range(-2, 3):
                    least = min(least, image[i + a, j + b])
            out[i, j] = least


def test_short_window_is_fully_unrolled_and_jammed():
    image = (make_random_array(9, 70) * 255).astype(np.uint8)
    body = run_scheduler(eroded, image, image.copy()).function.body
    assert 5 in [stmt.step for stmt in walk_statements(body) if isinstance(stmt, For)]
    assert_matches_with_small_tiles(eroded, [image, image.copy()])


def medians(x):
    out, window = np.zeros_like(x), np.empty(5)
    for i in range(len(x) - 4):
        for k in range(5):
            window[k] = x[i + k]
        for p in range(3):
            for q in range(p + 1, 5):
                window[p], window[q] = min(window[p], window[q]), max(window[p], window[q])
        out[i] = window[2]
    return out


def test_small_scratch_array_is_scalarized():
    result = run_scheduler(medians, make_random_array(40))
    assert result.get_allocation_sizes(100) == [100] and not {"k", "p", "q"} & set(result.get_loop_names())
    assert_matches_with_small_tiles(medians, [make_random_array(40)], [make_random_array(3)])
