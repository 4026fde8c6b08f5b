"""Calls and GPU statements in the effects, the traversals, the printer and the verifier."""

import re
from dataclasses import replace

import pytest
from support.call_programs import INDEX, SOURCE, TARGET, A, B, K, M, N, X, Y, make_caller

from polyopt.ir import (
    F64,
    ONE,
    ZERO,
    Alloc,
    Assign,
    Bind,
    Call,
    Check,
    For,
    Function,
    If,
    Module,
    Return,
    ReturnedView,
    const,
    make_buffer,
)
from polyopt.ir.effects import get_effects
from polyopt.ir.gpu import (
    THREAD_INDEX,
    Atomic,
    Barrier,
    Discard,
    GpuKernel,
    IfShufflesSupported,
    Launch,
    OnHost,
    SharedAlloc,
    Shuffle,
)
from polyopt.ir.printer import format_function
from polyopt.ir.stmt import EffectSummary
from polyopt.ir.traversal import collect_stores, contains_statement, replace_buffers, substitute_block
from polyopt.ir.verifier import verify_function

TILE = make_buffer("tile", F64, (32,))
KERNEL = GpuKernel(
    "total",
    (SOURCE, TARGET, M),
    (
        SharedAlloc(TILE, 32),
        Assign(TILE[THREAD_INDEX], SOURCE[THREAD_INDEX]),
        Barrier(),
        IfShufflesSupported((Shuffle(X, TILE[0], 1),), (Assign(X, TILE[1]),)),
        Atomic(TARGET[0], TARGET[0] + X),
    ),
    threads_per_block=32,
    min_resident_blocks=1,
)
LAUNCH = Launch("total", (A, B, N), (), EffectSummary(frozenset([0, 1]), frozenset([1])), block_count=N + 1)
HOST = Function("host", (A, B), (Discard(B), LAUNCH, OnHost((Assign(A[0], B[0]),))), module=Module((KERNEL,)))


def test_dump_of_a_host_program_shows_its_kernels():
    verify_function(HOST)
    assert format_function(HOST, base_names=True).splitlines() == [
        "def host(a, b):",
        "    discard(b)",
        "    total[n + 1](a, b, n)",
        "    with host:",
        "        a[0] = b[0]",
        "",
        "@kernel(threads_per_block=32)",
        "def total(source, target, m):",
        f"    tile = shared([32], {F64}, capacity=32)",
        "    tile[lane] = source[lane]",
        "    barrier()",
        "    if shuffles_supported:",
        "        x = shuffle_xor(tile[0], 1)",
        "    else:",
        "        x = tile[1]",
        "    target[0] = target[0] + x  # atomic",
    ]


def test_dump_shows_the_results_of_a_call():
    assert "    y = square(a[0])" in format_function(make_caller(Call("square", (A[0],), (Y,)))).splitlines()


def test_gpu_statements_are_not_instances_of_host_statements():
    assert not contains_statement((*HOST.body, *KERNEL.body), Check, If, Alloc)
    assert not any(issubclass(node_type, Assign) for node_type in (Atomic, Shuffle))


def test_gpu_statements_declare_effects():
    assert (get_effects(LAUNCH).reads, get_effects(LAUNCH).writes) == ({A, B, N}, {B})
    assert get_effects(*HOST.body).writes == {A, B}
    effects = get_effects(*KERNEL.body)
    assert (effects.writes, effects.upward_exposed) == ({TILE, X, TARGET}, {THREAD_INDEX, M})
    assert collect_stores(KERNEL.body) == [TILE[THREAD_INDEX], TARGET[0]]


def test_substitution_reaches_calls_and_gpu_statements():
    assert substitute_block((LAUNCH,), {N: K}) == (replace(LAUNCH, arguments=(A, B, K), block_count=K + 1),)
    assert substitute_block((Call("square", (X,), (X,)),), {X: Y}) == (Call("square", (Y,), (Y,)),)
    assert X not in get_effects(*substitute_block(KERNEL.body, {X: Y})).symbols
    assert B not in get_effects(*replace_buffers(HOST.body, {B: TARGET})).symbols


INVALID_STATEMENTS = {
    "missing is not in the module": Call("missing", ()),
    "1 arguments for 2 parameters": Call("copy", (A,)),
    "the argument for x has type int": Call("square", (N,), (Y,)),
    "the argument for target has type": Call("copy", (A, A[0])),
    "the results do not match": Call("square", (A[0],), (K,)),
    "the summary omits the read of source": Call("copy", (A, B), (), EffectSummary(writes=frozenset([1]))),
    "the summary omits the write to target": Call("copy", (A, B), (), EffectSummary(reads=frozenset([0]))),
    "the summary omits an exception": Call("require_positive", (A[0],), (), EffectSummary()),
    "tile is undefined": Call("copy", (A, TILE)),
    "a loop variable receives a result": For(INDEX, ZERO, N, (Call("find_negative", (A,), (INDEX,)),)),
    "if and only if the call is a launch": Call("total", (A, B, N)),
    "block count has type": replace(LAUNCH, block_count=const(1, F64)),
    "invalid outside a kernel": Barrier(),
}
INVALID_CALLEES = {
    "binds its parameter target": Function("f", (SOURCE, TARGET), (Bind(TARGET, SOURCE, ZERO),)),
    "returns an array": Function("f", (SOURCE,), (Return((ReturnedView(SOURCE, ZERO, (M,), (ONE,)),)),)),
    "y is undefined": Function("f", (X,), (Return((Y,)),)),
    "invalid in a kernel": replace(KERNEL, body=(Discard(TARGET),)),
    "have the same name": Function("square", (), ()),
}


@pytest.mark.parametrize("message", INVALID_STATEMENTS)
def test_verifier_rejects_invalid_statement(message):
    with pytest.raises(AssertionError, match=re.escape(message)):
        verify_function(make_caller(INVALID_STATEMENTS[message], callees=[KERNEL]))


@pytest.mark.parametrize("message", INVALID_CALLEES)
def test_verifier_rejects_invalid_callee(message):
    with pytest.raises(AssertionError, match=re.escape(message)):
        verify_function(make_caller(callees=[INVALID_CALLEES[message]]))
