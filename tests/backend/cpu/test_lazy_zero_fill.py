"""The zero fill of a new array is skipped where the allocator maps zero pages."""

import pytest
from support.passes import find_statements
from support.small_ir import A, B, N, i, make_loop

from polyopt.backend.cpu.lazy_zero_fill import guard_zero_fills
from polyopt.ir import F64, Alloc, Assign, Function, const, op
from polyopt.ir.effects import get_effects
from polyopt.ir.printer import format_function
from polyopt.ir.stmt import MapZeroPages
from polyopt.ir.verifier import verify_function
from polyopt.target.cpu import Machine

ZERO_STORE, ONE_STORE = Assign(B[i], const(0.0, F64)), Assign(A[i], const(1.0, F64))


def guard_fills(*body):
    function = guard_zero_fills(Function("f", (N, A), (Alloc(B), *body)), Machine())
    verify_function(function)
    return function


@pytest.mark.covers_pass("guard_zero_fills")
def test_fill_runs_only_if_no_zero_pages_are_mapped():
    function = guard_fills(make_loop(ZERO_STORE))
    (request,), branch = find_statements(function, MapZeroPages), function.body[-1]
    assert get_effects(request).writes == {request.result, B}
    assert (branch.condition, branch.then, branch.otherwise) == (
        op("not", request.result),
        (make_loop(ZERO_STORE),),
        (),
    )
    assert "is_zeroed = zero_pages(b)" in format_function(function)


def test_other_stores_of_the_fill_loop_always_run():
    assert guard_fills(make_loop(ZERO_STORE, ONE_STORE)).body[-1].otherwise == (make_loop(ONE_STORE),)


@pytest.mark.parametrize(
    "body",
    [(make_loop(Assign(B[i], const(-0.0, F64))),), (make_loop(Assign(B[i], A[i])), make_loop(ZERO_STORE))],
    ids=["negative_zero", "accessed_before_the_fill"],
)
def test_other_fills_are_unchanged(body):
    assert guard_fills(*body).body[1:] == body
