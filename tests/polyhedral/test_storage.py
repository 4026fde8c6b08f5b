"""Temporaries are inlined, privatized and contracted, and only where the dataflow allows it."""

import numpy as np
import pytest
from support.scheduled import assert_matches_with_small_tiles, extract_single_scop, run_scheduler

from polyopt import IllegalTransformError
from polyopt.ir.names import get_base_name
from polyopt.polyhedral.primitives.inline_contract import inline_temporary
from polyopt.polyhedral.primitives.privatize_expand import privatize_in_source_loop


def make_random_array(*shape):
    return np.random.default_rng(sum(shape)).random(shape)


def find_array(scop, name):
    return next(array for array in scop.users if get_base_name(array.name) == name)


def chain(a):
    b = np.exp(a)
    c = b * b + 1
    c += b
    return np.sqrt(c) - b


def test_an_elementwise_chain_allocates_only_its_result():
    result = run_scheduler(chain, make_random_array(9, 11))
    assert result.get_allocation_sizes(100) == [100 * 100] and len(result.nests) == 1


def overwritten(a):
    old = a * 2
    a[1:] = a[:-1] + 1
    return old + a


def test_nothing_is_inlined_past_a_write_to_its_input():
    scop = extract_single_scop(overwritten, make_random_array(20))
    with pytest.raises(IllegalTransformError, match="overwrites a"):
        inline_temporary(scop, find_array(scop, "old"))
    assert_matches_with_small_tiles(overwritten, [make_random_array(20)])


def with_scratch(a, scratch):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            scratch[j] = a[i, j] * 2
        for j in range(a.shape[1]):
            a[i, j] = scratch[a.shape[1] - 1 - j]


def test_a_scratch_argument_is_private_and_ends_with_its_last_values():
    assert "i" in run_scheduler(with_scratch, make_random_array(9, 11), make_random_array(11)).parallel_loop_names
    assert_matches_with_small_tiles(
        with_scratch, *([make_random_array(n, 11), make_random_array(11)] for n in (9, 1, 0))
    )


def carried_scratch(a, scratch):
    for i in range(a.shape[0]):
        for j in range(1, a.shape[1]):
            scratch[j] = a[i, j]
        for j in range(a.shape[1]):
            a[i, j] = scratch[j]
        scratch[0] = a[i, 1]


def test_scratch_that_carries_a_value_is_not_private():
    scop = extract_single_scop(carried_scratch, make_random_array(9, 11), make_random_array(11))
    with pytest.raises(IllegalTransformError, match="outside its iteration"):
        privatize_in_source_loop(scop, find_array(scop, "scratch"), scop.tree[0])
    assert_matches_with_small_tiles(carried_scratch, [make_random_array(9, 11), make_random_array(11)])


def read_between(a, scratch, out):
    for t in range(len(out)):
        for i in range(a.shape[0]):
            for j in range(a.shape[1]):
                scratch[j] = a[i, j] + t
            for j in range(a.shape[1]):
                a[i, j] = scratch[a.shape[1] - 1 - j]
        out[t] = scratch[2]


def test_a_private_value_is_copied_back_whenever_it_is_read_outside():
    scop = extract_single_scop(read_between, make_random_array(9, 11), make_random_array(11), make_random_array(7))
    private = privatize_in_source_loop(scop, find_array(scop, "scratch"), scop.tree[0].body[0])
    (copy_out,) = (private.statements[name] for name in private.statements.keys() - scop.statements.keys())
    assert copy_out.domain.dim_min_val(0).to_python() == 0
    assert_matches_with_small_tiles(
        read_between, [make_random_array(9, 11), make_random_array(11), make_random_array(7)]
    )


def last_value(a):
    x = -1.0
    for i in range(len(a)):
        x = a[i] * 2
        a[i] = x + 1
    return x


def test_a_scalar_that_outlives_a_parallel_loop_has_its_last_value():
    assert run_scheduler(last_value, make_random_array(40)).parallel_loop_names
    assert_matches_with_small_tiles(last_value, [make_random_array(40)], [make_random_array(1)], [make_random_array(0)])


def forced(u, steps):
    for t in range(steps):
        force = np.sin(np.arange(len(u)) * 1.0 * t)
        u += force * force[::-1]


def test_a_time_loop_keeps_one_copy_of_its_temporaries():
    assert max(run_scheduler(forced, make_random_array(30), 9).get_allocation_sizes(1000)) <= 2 * 1000


def periodic(u, steps):
    for _ in range(steps):
        u += 0.25 * (np.roll(u, 1, axis=0) + np.roll(u, -1, axis=1))


def bordered(u, steps):
    for t in range(steps, 0, -1):
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2])
        u[0, :] = u[1, :] + t


@pytest.mark.parametrize("func", [periodic, bordered])
def test_in_place_update_is_double_buffered(func):
    assert any("double-buffered" in remark.text for remark in run_scheduler(func, make_random_array(9, 11), 5).remarks)
    assert_matches_with_small_tiles(
        func, *([make_random_array(n, 11), steps] for n, steps in [(19, 5), (19, 6), (9, 1), (9, 0)])
    )
