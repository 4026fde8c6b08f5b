"""The entry points of the simplifier, and what distinguishes its early run from its late run."""

import pytest
from support.passes import find_loops
from support.small_ir import A, B, C, N, i, make_loop, x

from polyopt.ir import Assign, Function, LoopKind, op
from polyopt.ir.traversal import collect_loads, collect_nodes, collect_operands
from polyopt.transforms.simplify.simplifier import prepare_for_vectorization, simplify_function


def build_function(*body, **options):
    return Function("f", (N, x, A, B, C), (make_loop(*body, **options),))


def count_statements_that_load(function, element):
    return sum(element in collect_loads(*collect_operands([stmt])) for stmt in find_loops(function)[0].body)


@pytest.mark.covers_pass("simplify")
def test_early_run_propagates_copies_and_keeps_invariants_in_the_loop():
    function = build_function(Assign(B[i], A[i]), Assign(C[i], C[i]), Assign(A[i], op("exp", x)))
    assert simplify_function(function) == build_function(Assign(B[i], A[i]), Assign(A[i], op("exp", x)))


@pytest.mark.covers_pass("simplify_late")
def test_late_run_hoists_invariants():
    function = simplify_function(build_function(Assign(B[i], A[i] * op("exp", x))), late=True)
    (loop,) = find_loops(function)
    assert op("exp", x) in collect_nodes(*collect_operands(function.body))
    assert op("exp", x) not in collect_nodes(*collect_operands(loop.body))


@pytest.mark.covers_pass("eliminate_redundant_loads")
def test_repeated_load_is_eliminated():
    function = build_function(Assign(B[i], A[i] * x), Assign(C[i], A[i] + x), kind=LoopKind.VECTOR)
    assert count_statements_that_load(prepare_for_vectorization(function), A[i]) == 1


def test_load_after_a_possibly_aliasing_store_is_kept():
    function = build_function(Assign(B[i], A[i] * x), Assign(A[N - 1], x), Assign(C[i], A[i] + x))
    assert count_statements_that_load(prepare_for_vectorization(function), A[i]) == 2
