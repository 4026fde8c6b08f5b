"""Loop-invariant code motion of values, allocations and strides."""

from collections import Counter

import pytest
from support.small_ir import A, B, C, N, i, make_loop, x

from polyopt.ir import F64, Alloc, Assign, Break, Function, If, LoopKind, While, const, make_buffer, op
from polyopt.target.cpu import Machine
from polyopt.transforms.licm import hoist_allocations, hoist_invariant_loads, hoist_loop_invariants, hoist_strides
from polyopt.transforms.pass_context import LoweringContext
from polyopt.transforms.simplify.context import SimplifyContext


def hoist(loop, **options):
    context = SimplifyContext(Function("f", (A, B), (loop,), **options), Counter(), late=True)
    return hoist_loop_invariants((loop,), context)


def create_context(loop):
    return LoweringContext.from_function(Function("f", (A, B), (loop,)), Machine())


def test_invariant_load_is_hoisted_under_a_zero_trip_guard():
    preheader, loop = hoist(make_loop(Assign(B[i], A[0])))
    assert preheader.value is op("select", op("lt", 0, N), A[0], const(0, F64))
    assert loop == make_loop(Assign(B[i], preheader.target))


def test_load_that_may_alias_a_store_is_not_hoisted():
    loop = make_loop(Assign(B[i], A[0]))
    assert hoist(loop, overlapping=True) == (loop,)


def test_load_after_an_exit_is_not_hoisted():
    loop = make_loop(If(op("lt", B[i], 0), (Break(),)), Assign(B[i], A[0]))
    assert hoist(loop) == (loop,)


def test_while_loop_hoists_only_its_unconditional_loads():
    condition, branch = op("lt", 1, x), If(op("lt", 9, x), (Assign(x, B[i]),))
    loop = While(condition, (Assign(x, x * A[i]), branch))
    preheader, hoisted = hoist_invariant_loads(loop, create_context(loop))
    assert preheader.value is op("select", condition, A[i], const(0, F64))
    assert hoisted.body == (Assign(x, x * preheader.target), branch)


def test_only_allocations_of_invariant_size_are_hoisted():
    varying = Alloc(make_buffer("row", F64, (i,)))
    loop = make_loop(Alloc(C), varying, kind=LoopKind.PARALLEL)
    assert hoist_allocations((loop,), {i}, create_context(loop)) == ((Alloc(C),), (make_loop(varying),))


@pytest.mark.covers_pass("hoist_strides")
def test_stride_with_an_integer_power_is_computed_at_the_allocation():
    width = op("pow", const(2), N)
    table = make_buffer("table", F64, (N, width))
    stride, allocation, loop = hoist_strides(
        Function("f", (A,), (Alloc(table), make_loop(Assign(table[i, 0], x))))
    ).body
    assert stride.value is width and allocation.buffer.strides[0] is stride.target
    assert loop.body[0].target.buffer is allocation.buffer
