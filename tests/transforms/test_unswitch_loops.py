"""Loop unswitching."""

from collections import Counter

from support.small_ir import A, i, make_loop, x, y

from polyopt.ir import FALSE, TRUE, Assign, Function, If, op
from polyopt.transforms.simplify.context import SimplifyContext
from polyopt.transforms.unswitch_loops import unswitch_loops


def unswitch(loop):
    return unswitch_loops((loop,), SimplifyContext(Function("f", (A,), (loop,)), Counter(), late=True))


def test_invariant_branch_moves_outside_the_loop():
    condition, stores = op("lt", x, 0), (Assign(A[i], y),)
    expected = If(condition, (make_loop(If(TRUE, stores)),), (make_loop(If(FALSE, stores)),))
    assert unswitch(make_loop(If(condition, stores))) == (expected,)


def test_branch_on_a_modified_scalar_stays_in_the_loop():
    loop = make_loop(If(op("lt", x, 0), (Assign(x, A[i]),)))
    assert unswitch(loop) == (loop,)
