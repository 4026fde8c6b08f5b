"""The structure that each pass between loop generation and inner-loop vectorization produces."""

from dataclasses import replace

import pytest

from polyopt.backend.cpu.insert_interrupt_polls import insert_interrupt_polls
from polyopt.backend.cpu.lower_parallel_loops import lower_parallel_loops
from polyopt.backend.cpu.partition_loops import partition_loops
from polyopt.backend.cpu.vectorize.outer_loop import vectorize_outer_loops
from polyopt.backend.cpu.vectorize.reductions import vectorize_reductions
from polyopt.errors import Location
from polyopt.ir import (
    F64,
    I64,
    INT,
    ZERO,
    Assign,
    Check,
    For,
    Function,
    LoopKind,
    Var,
    While,
    cast,
    const,
    make_buffer,
    op,
)
from polyopt.ir.effects import get_effects
from polyopt.ir.remarks import collect_remarks
from polyopt.ir.stmt import THREADED_KINDS
from polyopt.ir.traversal import contains_statement, walk_statements
from polyopt.ir.verifier import verify_function
from polyopt.target.cpu import Machine
from polyopt.transforms.pass_context import LoweringContext

n, i, j, x = Var("n", INT), Var("i", INT), Var("j", INT), Var("x", F64)
a, b, indices = make_buffer("a", F64, (n,)), make_buffer("b", F64, (n,)), make_buffer("indices", I64, (n,))
LOCATION = Location("kernel.py", 3)
SUM = For(i, ZERO, n, (Assign(x, x + a[i], location=LOCATION),), kind=LoopKind.PARALLEL, reduces=frozenset([x]))
RECURRENCES = For(
    i,
    ZERO,
    n,
    (Assign(x, a[i]), While(op("lt", x, 4), (Assign(x, x * x + 1),)), Assign(b[i], x, location=LOCATION)),
    kind=LoopKind.VECTOR,
)


def build_function(loop, **fields):
    return Function("f", (n, x, a, b, indices), (loop,), **fields)


def find_loops(function, *kinds):
    verify_function(function)
    return [stmt for stmt in walk_statements(function.body) if isinstance(stmt, For) and stmt.kind in kinds]


@pytest.mark.covers_pass("lower_parallel_loops")
def test_parallel_reduction_becomes_tasks_around_a_vector_loop():
    lowered = lower_parallel_loops(build_function(SUM), Machine())
    (tasks,) = find_loops(lowered, *THREADED_KINDS)
    (vector_loop,) = find_loops(lowered, LoopKind.VECTOR)
    assert not tasks.reduces and vector_loop in walk_statements(tasks.body)


def test_parallel_loop_becomes_a_vector_loop_without_threads():
    lowered = lower_parallel_loops(build_function(SUM), Machine(), parallel=False)
    assert lowered.body == (replace(SUM, kind=LoopKind.VECTOR),)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (build_function(SUM, math="strict"), 'a loop-carried scalar is not a reduction that math="strict" may reorder'),
        (build_function(replace(SUM, stop=const(5))), "the trip count of the reduction is below 8"),
        (
            build_function(replace(SUM, body=(Assign(x, x + a[cast(indices[i], INT)], location=LOCATION),))),
            "gathers would cost more than the arithmetic",
        ),
        (build_function(RECURRENCES, live_out=frozenset([x])), "x is read after the outer loop"),
    ],
)
def test_unvectorizable_loop_becomes_serial_with_a_remark(function, reason):
    with collect_remarks() as remarks:
        lowered = lower_parallel_loops(function, Machine(), parallel=False)
    assert not find_loops(lowered, LoopKind.VECTOR)
    assert [remark.text for remark in remarks if remark.topic == "vectors"] == [f"none: {reason}"]


@pytest.mark.covers_pass("vectorize_reductions")
def test_vector_loops_carry_no_scalar_after_vectorize_reductions():
    function = vectorize_reductions(build_function(replace(SUM, kind=LoopKind.VECTOR)), Machine())
    effects = [get_effects(*loop.body) for loop in find_loops(function, LoopKind.VECTOR)]
    assert effects and all(summary.upward_exposed.isdisjoint(summary.writes) for summary in effects)


@pytest.mark.covers_pass("vectorize_outer_loops")
def test_outer_loop_vectorization_moves_the_lanes_inside_the_recurrence():
    function = build_function(RECURRENCES)
    assert lower_parallel_loops(function, Machine()) == function == vectorize_reductions(function, Machine())
    function = vectorize_outer_loops(function, Machine())
    (recurrence,) = (stmt for stmt in walk_statements(function.body) if isinstance(stmt, While))
    vector_loops = find_loops(function, LoopKind.VECTOR)
    assert any(loop in walk_statements(recurrence.body) for loop in vector_loops)
    assert not any(contains_statement(loop.body, For, While) for loop in vector_loops)


@pytest.mark.covers_pass("partition_loops")
def test_partitioning_removes_the_clamp_from_the_steady_state():
    function = build_function(For(i, ZERO, n, (Assign(b[i], a[op("max", i - 1, 0)]),), kind=LoopKind.VECTOR))
    body = partition_loops(function.body, LoweringContext.from_function(function, Machine()))
    (steady_state,) = find_loops(replace(function, body=body), LoopKind.VECTOR)
    assert steady_state.body == (Assign(b[i], a[i - 1]),)


@pytest.mark.covers_pass("insert_interrupt_polls")
def test_unbounded_loop_polls_between_strips():
    count = Var("count", INT)
    loop = For(i, ZERO, count, (Assign(x, x * x),))
    outer, inner = find_loops(insert_interrupt_polls(Function("f", (count, x), (loop,))), LoopKind.SERIAL)
    assert contains_statement(outer.body, Check) and inner.body == loop.body


def test_loop_bounded_by_an_array_does_not_poll():
    function = insert_interrupt_polls(build_function(For(i, ZERO, n, (Assign(b[i], a[i]),))))
    assert not contains_statement(function.body, Check)
