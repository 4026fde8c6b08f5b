"""The syntactic tests for loop-carried dependences."""

import pytest
from support.small_ir import A, B, C, N, i, j, make_loop, x, y

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.loop_parallelism import (
    find_carried_scalars,
    is_injective_access,
    is_irregular_parallel_loop,
    is_pointwise_nest,
)
from polyopt.ir import Assign, Break, Function, If, While, op

COUNT_HALVINGS = (Assign(x, A[i]), While(op("lt", 1, x), (Assign(x, x * 0.5),)))


def is_parallel(*body, overlapping=False):
    loop = make_loop(*body)
    aliases = AliasAnalysis(Function("f", (A, B), (loop,), overlapping=overlapping))
    return is_irregular_parallel_loop(loop, "default", aliases)


def test_loop_with_an_inner_while_and_disjoint_stores_is_parallel():
    assert is_parallel(*COUNT_HALVINGS, Assign(B[i], x))


@pytest.mark.parametrize(
    "statement",
    [Assign(B[0], x), Assign(A[i + 1], x), Assign(y, y * y + x), If(op("lt", x, 0), (Break(),))],
    ids=["shared element", "carried element", "carried scalar", "early exit"],
)
def test_carried_dependence_keeps_a_loop_serial(statement):
    assert not is_parallel(*COUNT_HALVINGS, statement)


def test_overlapping_parameters_keep_a_loop_serial():
    assert not is_parallel(*COUNT_HALVINGS, Assign(B[i], x), overlapping=True)


def test_float_sum_is_a_carried_reduction_unless_math_is_strict():
    loop = make_loop(Assign(y, A[i]), Assign(x, x + y))
    assert find_carried_scalars(loop, "default").reductions == {x: "add"}
    assert find_carried_scalars(loop, "strict") is None


def test_access_is_injective_if_each_subscript_has_one_loop_variable():
    assert is_injective_access(A[2 * i + N], [i, j]) and not is_injective_access(A[i + j], [i, j])


def test_nest_is_pointwise_if_it_reads_only_the_element_that_it_writes():
    assert is_pointwise_nest(make_loop(Assign(B[i], A[i] + C[0])), A, B)
    assert not is_pointwise_nest(make_loop(Assign(B[i], A[i + 1])), A, B)
