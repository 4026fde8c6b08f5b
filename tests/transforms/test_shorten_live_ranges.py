"""A scalar that every exit of a loop overwrites is dead before the loop."""

import pytest
from support.small_ir import A, N, i, make_loop, x

from polyopt.ir import Assign, Break, Function, If, const, op
from polyopt.target.cpu import Machine
from polyopt.transforms.pass_context import LoweringContext
from polyopt.transforms.shorten_live_ranges import kill_overwritten_scalars

EXIT = If(op("lt", A[i], 0), (Break(),))


def kill_scalars(loop):
    return kill_overwritten_scalars(
        (loop,), LoweringContext.from_function(Function("f", (N, A, x), (loop,)), Machine())
    )


@pytest.mark.covers_pass("kill_overwritten_scalars")
def test_scalar_is_zeroed_before_a_loop_that_always_overwrites_it():
    loop = make_loop(Assign(x, A[i]), EXIT, stop=const(9))
    assert kill_scalars(loop) == (Assign(x, const(0, x.type)), loop)


@pytest.mark.parametrize(
    "loop",
    [
        make_loop(Assign(x, A[i]), EXIT),
        make_loop(EXIT, Assign(x, A[i]), stop=const(9)),
        make_loop(Assign(x, x + A[i]), EXIT, stop=const(9)),
    ],
    ids=["possibly_empty", "exit_before_the_assignment", "read_before_the_assignment"],
)
def test_scalar_whose_old_value_may_be_read_is_kept(loop):
    assert kill_scalars(loop) == (loop,)
