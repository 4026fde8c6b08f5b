"""Callees as static C functions: parameters, results, recursion and the propagation of failed checks."""

from dataclasses import replace

import numpy as np
import pytest
from support.call_programs import INDEX, SOURCE, TARGET, A, B, K, M, N, X, Y, make_caller
from support.run_ir import IRKernel
from support.standalone import COMPILERS, CheckFailedError, StandaloneLibrary

from polyopt.analysis.call_graph import remove_unreachable_functions, summarize_calls
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.ir import F64, ZERO, Alloc, Assign, Call, For, Function, LoopKind, Return, make_buffer
from polyopt.ir.traversal import collect_calls


def build_library(compiler, *body, callees=()):
    caller = remove_unreachable_functions(make_caller(*body, callees=callees))
    return StandaloneLibrary(summarize_calls(replace(caller, params=(N, A, B))), compiler)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_callees_take_scalars_and_arrays_and_return_several_results(compiler):
    scratch = make_buffer("scratch", F64, (M,))
    body = Alloc(scratch), Call("copy", (SOURCE, scratch)), Call("copy", (scratch, TARGET)), Return((X * 2, M))
    relay = Function("relay */ é", (SOURCE, X, TARGET), body)
    library = build_library(
        compiler,
        Call(relay.name, (A, A[1], B), (Y, K)),
        Call("square", (Y,), (Y,)),
        Assign(B[K - 1], Y),
        callees=[relay],
    )
    actual = np.zeros(3)
    library(3, np.array([1.0, 2.0, 3.0]), actual)
    assert actual.tolist() == [1, 2, 16]


@pytest.mark.parametrize("kind", [LoopKind.SERIAL, LoopKind.PARALLEL])
@pytest.mark.parametrize("is_nested", [False, True], ids=["in_entry", "in_callee"])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_failed_check_propagates_through_recursion_and_threads(kind, is_nested, compiler):
    loop = For(INDEX, ZERO, N, (Call("sum_suffix", (A, INDEX), (Y,)), Assign(B[INDEX], Y)), kind=kind)
    sum_suffixes = Function("sum_suffixes", (A, B), (loop,))
    library = build_library(compiler, Call(sum_suffixes.name, (A, B)) if is_nested else loop, callees=[sum_suffixes])
    values, actual = np.arange(1.0, 5), np.zeros(4)
    library(4, values, actual)
    assert actual.tolist() == [10, 9, 7, 4]
    values[2], actual[:] = -7, 0
    with pytest.raises(CheckFailedError, match="-7"):
        library(4, values, actual)
    assert not actual[:3].any()


def test_recursive_call_passes_through_the_whole_pipeline():
    double = For(INDEX, ZERO, N, (Assign(B[INDEX], A[INDEX] * 2),))
    caller = make_caller(double, Call("sum_suffix", (B, ZERO), (Y,)), Return((Y,), ("python", "float")), hints={N: 4})
    optimized = pipelines.optimize_function(caller, Target())
    assert [call.callee for call in collect_calls(optimized.body)] == ["sum_suffix"]
    kernel = IRKernel(optimized)
    assert kernel(np.arange(1.0, 5), np.zeros(4)) == 20
    with pytest.raises(ValueError, match=r"-1\.0 is not positive"):
        kernel(np.array([1, -0.5]), np.zeros(2))
