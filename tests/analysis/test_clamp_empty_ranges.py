"""The extent of an empty loop is clamped where it could overflow."""

from dataclasses import replace

import pytest
from support.small_ir import A, N, i, j, make_loop, x

from polyopt.analysis.overflow import clamp_empty_ranges
from polyopt.ir import I64, INT, Assign, Function, cast, make_buffer, op

LOOP = make_loop(Assign(A[i], x), start=j)


@pytest.mark.covers_pass("clamp_empty_ranges")
@pytest.mark.parametrize(("start", "expected_stop"), [(2**62, op("max", j, N)), (3, N)])
def test_stop_is_clamped_only_if_the_start_may_be_large(start, expected_stop):
    function = Function("f", (N, j, x, A), (LOOP,), hints={j: start})
    assert clamp_empty_ranges(function).body == (replace(LOOP, stop=expected_stop),)


@pytest.mark.covers_pass("clamp_generated_ranges")
def test_loaded_bounds_are_clamped_only_after_scheduling():
    offsets = make_buffer("offsets", I64, (N,))
    start, stop = cast(offsets[0], INT), cast(offsets[1], INT)
    function = Function("f", (N, x, A, offsets), (replace(LOOP, start=start, stop=stop),))
    assert clamp_empty_ranges(function) == function
    assert clamp_empty_ranges(function, late=True).body[0].stop is op("max", start, stop)
