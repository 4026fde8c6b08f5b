"""The inliner, and the treatment of the remaining calls by the other passes."""

import numpy as np
import pytest
from support.call_programs import INDEX, SOURCE, A, B, K, M, N, X, Y, make_caller
from support.ir_interpreter import interpret_ir

from polyopt.analysis.call_graph import summarize_calls
from polyopt.driver import pipelines
from polyopt.errors import Location
from polyopt.ir import F64, INT, ZERO, Alloc, Assign, Call, For, Function, If, Return, Var, const, make_buffer, op
from polyopt.ir.printer import format_function
from polyopt.ir.traversal import collect_calls, collect_stores, walk_statements
from polyopt.ir.verifier import verify_function
from polyopt.transforms.inline_calls import inline_calls
from polyopt.transforms.simplify.simplifier import simplify_function

ONE = const(1, F64)


def assert_inlining_preserves_semantics(function, values):
    inlined, args = inline_calls(function), (np.array(values, float), np.zeros(len(values)))
    verify_function(inlined)
    assert interpret_ir(inlined, *args) == interpret_ir(function, *args)
    return inlined


def test_inlined_loop_is_in_a_scop():
    loop = For(INDEX, ZERO, N, (Call("square", (A[INDEX],), (Y,)), Assign(B[INDEX], Y)))
    scop_function = pipelines.extract_scops(make_caller(loop))
    assert len(scop_function.scops) == 1
    assert not scop_function.function.module.functions


def test_locals_of_the_callee_do_not_capture_those_of_the_caller():
    body = Assign(X, const(3, F64)), Call("square", (X + ONE,), (Y,)), Call("square", (Y,), (Y,)), Return((X, Y))
    inlined = assert_inlining_preserves_semantics(make_caller(*body), [])
    assert format_function(simplify_function(inlined)).endswith("return 3.0, 256.0")


@pytest.mark.covers_pass("inline_calls")
def test_array_parameters_become_the_arguments():
    inlined = assert_inlining_preserves_semantics(make_caller(Call("copy", (A, B))), [1, 2])
    assert format_function(simplify_function(inlined), base_names=True).splitlines()[1:] == [
        "    for i in range(n):",
        "        b[i] = a[i]",
    ]


@pytest.mark.parametrize("values", [[], [1, 2], [1, -2, -3], [-1, 2]])
def test_early_return_exits_only_the_loops_of_the_callee(values):
    column = Var("j", INT)
    test = If(op("lt", SOURCE[INDEX] + SOURCE[column], 0), (Return((INDEX * 10 + column,)),))
    find_pair = Function("find_pair", (SOURCE,), (For(INDEX, ZERO, M, (For(column, ZERO, M, (test,)),)), Return((M,))))
    loop = For(INDEX, ZERO, N, (Call("find_pair", (A,), (K,)), Assign(B[INDEX], ONE)))
    caller = make_caller(Assign(K, ZERO), loop, Return((K,)), callees=[find_pair])
    assert not collect_calls(assert_inlining_preserves_semantics(caller, values).body)


def test_recursive_call_remains_with_its_callees_inlined():
    inlined = assert_inlining_preserves_semantics(
        make_caller(Call("sum_suffix", (A, ZERO), (Y,)), Return((Y,))), [1, 2]
    )
    assert list(inlined.module.functions_by_name) == ["sum_suffix"]
    assert inlined.body[0].summary.may_raise


def test_callee_with_another_math_mode_is_not_inlined():
    assert collect_calls(inline_calls(make_caller(Call("square", (ONE,), (Y,)), math="fast")).body)


def test_statements_without_a_location_get_that_of_the_call():
    location = Location("kernel.c", 7)
    inlined = inline_calls(make_caller(Call("copy", (A, B), location=location)))
    assert {stmt.location for stmt in walk_statements(inlined.body)} == {location}


def test_loop_with_a_remaining_call_is_not_in_a_scop():
    loop = For(INDEX, ZERO, N, (Call("sum_suffix", (A, INDEX), (Y,)), Assign(B[INDEX], Y)))
    scop_function = pipelines.extract_scops(make_caller(loop))
    assert not scop_function.scops
    assert "i is not in a scop: it calls a function that is not inlined" in [r.text for r in scop_function.remarks]


@pytest.mark.parametrize(
    ("call", "store_count"),
    [(Call("square", (ONE,), (Y,)), 1), (Call("require_positive", (B[0],)), 2), (Call("copy", (A, B)), 2)],
    ids=["pure", "raises", "reads"],
)
def test_store_is_dead_only_if_the_call_cannot_observe_it(call, store_count):
    function = summarize_calls(make_caller(Assign(A[0], ONE), call, Assign(A[0], ONE + ONE)))
    assert len(collect_stores(simplify_function(function).body)) == store_count


def test_temporary_that_a_callee_writes_is_not_scalarized():
    temporary = make_buffer("t", F64, (1,))
    fill = Function("fill", (temporary,), (Assign(temporary[0], ONE),))
    body = Alloc(temporary), Call("fill", (temporary,)), Assign(B[0], temporary[0])
    function = summarize_calls(make_caller(*body, callees=[fill]))
    assert simplify_function(function).body == function.body
