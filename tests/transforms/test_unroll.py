"""Full unrolling, and unrolling by the period of a modulo subscript."""

import pytest
from support.small_ir import A, N, i, j, make_loop, x

from polyopt.analysis.alias import AliasAnalysis
from polyopt.ir import F64, ONE, ZERO, Assign, Break, Function, If, const, make_buffer, op
from polyopt.ir.traversal import collect_loop_variables, collect_stores
from polyopt.transforms.unroll import unroll_fully
from polyopt.transforms.unroll_modulo import unroll_modulo_indexed_loops


def unroll(loop):
    return unroll_fully(loop, AliasAnalysis(Function("f", (A,), (loop,))))


def test_iterations_follow_the_start_and_step():
    loop = make_loop(Assign(A[i], x), start=N, stop=N - 5, step=-2)
    assert unroll(loop) == tuple(Assign(A[N - offset], x) for offset in (0, 2, 4))


def test_loop_without_iterations_unrolls_to_nothing():
    assert unroll(make_loop(Assign(A[i], x), stop=ZERO)) == ()


@pytest.mark.parametrize(
    "loop",
    [
        make_loop(Assign(A[i], x)),
        make_loop(If(op("lt", A[i], 0), (Break(),)), stop=const(2)),
        make_loop(Assign(j, i), start=j, stop=j + 2),
    ],
    ids=["symbolic trip count", "break", "modified start"],
)
def test_loop_is_not_unrolled_if_that_is_illegal(loop):
    assert unroll(loop) is None


@pytest.mark.covers_pass("unroll_modulo")
def test_modulo_subscripts_become_constants():
    planes = make_buffer("planes", F64, (const(2), N))
    loop = make_loop(make_loop(Assign(planes[(i + 1) % 2, j], planes[i % 2, j]), var=j))
    (unrolled,) = unroll_modulo_indexed_loops(Function("f", (planes,), (loop,))).body
    assert [store.index[0] for store in collect_stores(unrolled.body)] == [ONE, ZERO]
    assert len(collect_loop_variables(unrolled.body)) == 2
