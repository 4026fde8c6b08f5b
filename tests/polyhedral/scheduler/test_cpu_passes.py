"""The schedule tree before and after each scop pass of the CPU pipeline."""

import numpy as np
import pytest
from support.passes import get_loop_names, run_through_scop_pass

from polyopt.ir import LoopKind
from polyopt.polyhedral.schedule_tree import iter_loops

VECTORS, MATRICES = (np.ones(50), np.ones(50)), (np.ones((50, 50)), np.ones((50, 50)))


def scale_through_temporary(a, b):
    scaled = 2 * a
    b[1:] = scaled[:-1]


def scale_columns(a, b):
    for j in range(a.shape[1]):
        for i in range(a.shape[0]):
            b[i, j] = 2 * a[i, j]


def accumulate_rows(a, b):
    for i in range(a.shape[0]):
        for j in range(1, a.shape[1]):
            b[i, j] = b[i, j - 1] + a[i, j]


def accumulate_columns(a, b):
    for i in range(1, a.shape[0]):
        for j in range(1, a.shape[1]):
            b[i, j] = b[i - 1, j - 1] + b[i - 1, j] + a[i, j]


def scale_then_add(a, b):
    for i in range(len(a)):
        a[i] *= 2
    for i in range(len(a)):
        b[i] += a[i]


def smooth_repeatedly(a, b):
    for _ in range(len(a)):
        b[1:-1] = a[:-2] + a[2:]
        a[1:-1] = b[:-2] + b[2:]


def blur_twice(a, b):
    rows = np.sqrt(a[:-2] + a[1:-1] + a[2:])
    b[2:-2] = rows[:-2] + rows[1:-1] + rows[2:]


def relax_paths(d, _):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                d[i, j] = min(d[i, j], d[i, k] + d[k, j])


def fill_path_costs(a, _):
    cost = np.zeros(a.shape)
    for i in range(1, a.shape[0]):
        for j in range(1, a.shape[1]):
            cost[i, j] = a[i, j] + min(cost[i - 1, j], cost[i, j - 1])
    return cost


def multiply(a, b):
    return a @ b


def count_loops(scop):
    return len(get_loop_names(scop))


def count_pinned_loops(scop):
    return sum(loop.pinned for loop in iter_loops(scop.tree))


@pytest.mark.covers_pass("normalize")
def test_normalization_inlines_a_cheap_temporary():
    before, after = run_through_scop_pass("normalize", scale_through_temporary, *VECTORS)
    assert before.temporaries and not after.temporaries and len(after.statements) == 1


@pytest.mark.covers_pass("isl_schedule")
def test_isl_scheduler_pins_only_its_tile_loops():
    before, after = run_through_scop_pass("isl_schedule", scale_columns, *MATRICES, isl_tile_size=8)
    assert count_loops(before) == 2 and [loop.pinned for loop in iter_loops(after.tree)] == [True, True, False, False]


@pytest.mark.covers_pass("normalize_isl_schedule")
def test_normalization_keeps_the_tiles_of_the_isl_scheduler():
    before, after = run_through_scop_pass("normalize_isl_schedule", scale_columns, *MATRICES, isl_tile_size=8)
    assert count_loops(after) == 4 and get_loop_names(after) == get_loop_names(before)


@pytest.mark.covers_pass("contractions")
def test_matrix_product_is_marked_as_a_contraction():
    before, after = run_through_scop_pass("contractions", multiply, *MATRICES)
    assert [any(loop.contraction for loop in iter_loops(scop.tree)) for scop in (before, after)] == [False, True]


@pytest.mark.covers_pass("time_tiling")
def test_time_tiling_puts_a_threaded_tile_loop_around_the_time_loop():
    before, after = run_through_scop_pass("time_tiling", smooth_repeatedly, *VECTORS)
    assert {len(loops) for loops in before.enclosing_loops.values()} == {2}
    assert all(any(loop.is_threaded for loop in loops[:-2]) for loops in after.enclosing_loops.values())


@pytest.mark.covers_pass("stencil_fusion")
def test_stencil_fusion_puts_both_stages_in_one_threaded_loop():
    before, after = run_through_scop_pass("stencil_fusion", blur_twice, *MATRICES)
    assert len(before.tree) == 2 and [loop.is_threaded for loop in after.tree] == [True]


@pytest.mark.covers_pass("index_set_splitting")
def test_index_set_splitting_separates_the_pivot():
    before, after = run_through_scop_pass("index_set_splitting", relax_paths, *MATRICES)
    assert len(before.statements) == 1 and len(after.statements) >= 3


@pytest.mark.covers_pass("wavefront_tiling")
def test_wavefront_tiling_threads_tiles_inside_a_serial_loop():
    before, after = run_through_scop_pass("wavefront_tiling", fill_path_costs, *MATRICES)
    wavefront = after.tree[-1]
    assert not count_pinned_loops(before) and wavefront.pinned and not wavefront.is_threaded
    assert any(loop.is_threaded for loop in iter_loops(wavefront.body))


@pytest.mark.covers_pass("dead_store_elimination")
def test_dead_store_elimination_splits_the_fill_into_its_borders():
    before, after = run_through_scop_pass("dead_store_elimination", fill_path_costs, *MATRICES)
    assert len(before.statements.keys() - after.statements.keys()) == 1
    assert len(after.statements.keys() - before.statements.keys()) == 2


@pytest.mark.parametrize(
    "pass_name",
    [
        "contractions",
        "time_tiling",
        "stencil_fusion",
        "index_set_splitting",
        "wavefront_tiling",
        "dead_store_elimination",
    ],
)
def test_strategy_ignores_independent_row_recurrences(pass_name):
    before, after = run_through_scop_pass(pass_name, accumulate_rows, *MATRICES)
    assert after is before


@pytest.mark.covers_pass("fuse_and_permute")
def test_unit_stride_loop_is_permuted_inward():
    before, after = run_through_scop_pass("fuse_and_permute", scale_columns, *MATRICES)
    assert (get_loop_names(before), get_loop_names(after)) == (["j", "i"], ["i", "j"])


def test_nests_that_share_an_array_are_fused():
    before, after = run_through_scop_pass("fuse_and_permute", scale_then_add, *VECTORS)
    assert (count_loops(before), count_loops(after)) == (2, 1)


@pytest.mark.covers_pass("annotate_loops")
@pytest.mark.parametrize(
    ("func", "parallel", "expected_kinds"),
    [
        (scale_columns, True, [LoopKind.PARALLEL, LoopKind.VECTOR]),
        (scale_columns, False, [LoopKind.SERIAL, LoopKind.VECTOR]),
        (accumulate_columns, True, [LoopKind.SERIAL, LoopKind.PARALLEL]),
    ],
)
def test_only_loops_without_a_carried_dependence_are_annotated(func, parallel, expected_kinds):
    before, after = run_through_scop_pass("annotate_loops", func, *MATRICES, parallel=parallel)
    assert {loop.kind for loop in iter_loops(before.tree)} == {LoopKind.SERIAL}
    assert [loop.kind for loop in iter_loops(after.tree)] == expected_kinds
