"""The structure and the remarks of `vectorize_inner_loops`."""

from dataclasses import replace

import pytest

from polyopt.backend.cpu.vectorize.inner_loops import can_vectorize_masked, vectorize_inner_loops
from polyopt.backend.cpu.vectorize.vector_ops import get_lane_count
from polyopt.errors import Location
from polyopt.ir import (
    F32,
    F64,
    I8,
    I64,
    INT,
    ZERO,
    Assign,
    Check,
    For,
    Function,
    If,
    LoopKind,
    Op,
    Var,
    VectorStore,
    While,
    cast,
    make_buffer,
    op,
)
from polyopt.ir.printer import format_function
from polyopt.ir.remarks import collect_remarks
from polyopt.ir.traversal import collect_nodes, collect_operands, walk_statements
from polyopt.ir.verifier import verify_function
from polyopt.target.cpu import Machine
from polyopt.transforms.pass_context import LoweringContext

AVX512, AVX2 = Machine(vector_bytes=64), Machine(vector_bytes=32, vector_registers=16)
n, i, x = Var("n", INT), Var("i", INT), Var("x", F64)
a, b = make_buffer("a", F64, (n,)), make_buffer("b", F64, (n,))
singles, indices, octets = (make_buffer(name, type_, (n,)) for name, type_ in (("s", F32), ("k", I64), ("u", I8)))
COPY = Assign(b[i], a[i])


def build_function(*body, stop=n, **loop_fields):
    located = tuple(replace(stmt, location=Location("kernel.py", 3)) for stmt in body)
    loop = For(i, ZERO, stop, located, kind=LoopKind.VECTOR, **loop_fields)
    return Function("f", (n, x, a, b, singles, indices, octets), (loop,))


def run_vectorizer(function, machine=AVX512):
    """Return the verified result, and the texts of its remarks."""
    with collect_remarks() as remarks:
        result = vectorize_inner_loops(function, machine)
    verify_function(result)
    return result, [remark.text for remark in remarks]


def collect_operation_names(function):
    stores = {stmt.operation for stmt in walk_statements(function.body) if isinstance(stmt, VectorStore)}
    return stores | {node.name for node in collect_nodes(*collect_operands(function.body)) if isinstance(node, Op)}


@pytest.mark.covers_pass("vectorize_inner_loops")
def test_remainder_is_one_masked_iteration_with_mask_registers():
    result, remarks = run_vectorizer(build_function(COPY))
    assert format_function(result, base_names=True).splitlines()[1:] == [
        "    i = 0",
        "    while i <= n - lanes(i64):",
        "        vector(b[i]) = vector(a[i])",
        "        i += lanes(i64)",
        "    if i < n:",
        "        mask: b64v",
        "        mask = prefix_mask(n - i)",
        "        masked_store(mask, b[i], masked_load(mask, a[i]))",
    ]
    assert remarks == ["8 lanes"]


def test_remainder_is_a_scalar_loop_without_mask_registers():
    result, remarks = run_vectorizer(build_function(COPY), AVX2)
    initialization, main_loop, remainder = result.body
    assert isinstance(main_loop, While)
    assert (remainder.kind, remainder.start, remainder.body) == (LoopKind.SCALAR, initialization.target, (COPY,))
    assert remarks == ["4 lanes"]


def test_latency_bound_loop_has_only_an_interleaved_masked_body():
    result, _ = run_vectorizer(build_function(Assign(b[i], op("exp", op("log", a[i])))))
    _, loop = result.body
    assert sum(isinstance(stmt, VectorStore) for stmt in loop.body) == 4


def test_loop_of_exactly_one_vector_becomes_straight_line_code():
    result, _ = run_vectorizer(build_function(COPY, stop=get_lane_count(I64)))
    assert [type(stmt) for stmt in result.body] == [Assign]


def test_narrowest_type_determines_the_lane_count():
    result, remarks = run_vectorizer(build_function(Assign(b[i], cast(singles[i], F64))))
    assert remarks == ["16 lanes"] and "widen" in collect_operation_names(result)


@pytest.mark.parametrize(
    ("stmt", "operation"),
    [
        (If(op("lt", a[i], 0), (COPY,)), "masked_store"),
        (Assign(b[i], op("sqrt", a[2 * i])), "strided_load"),
        (Assign(b[2 * i], op("sqrt", a[i])), "strided_store"),
        (Assign(b[i], a[cast(indices[i], INT)]), "gather"),
        (Assign(b[i], cast(i, F64)), "iota"),
    ],
)
def test_access_pattern_selects_the_vector_operation(stmt, operation):
    assert operation in collect_operation_names(run_vectorizer(build_function(stmt), AVX2)[0])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (build_function(COPY, step=2), "the loop step is 2"),
        (build_function(Check(op("lt", a[i], 0), "ValueError", ""), COPY), "the body contains a check that may raise"),
        (build_function(Assign(x, x + a[i])), "x is carried between iterations"),
        (replace(build_function(Assign(x, a[i])), live_out=frozenset([x])), "x is read after the loop"),
        (replace(build_function(COPY), overlapping=True), "the array arguments may overlap"),
        (replace(build_function(COPY), unaligned=frozenset([a])), "a is unaligned"),
        (build_function(Assign(b[i], op("tgamma", a[i]))), "unsupported operation tgamma on f64"),
        (build_function(Assign(octets[i], octets[i] + 1)), "the loop needs 8-bit lanes"),
        (build_function(Assign(b[cast(indices[i], INT)], a[i])), "the scatter to b is unsupported"),
        (build_function(Assign(b[2 * i], a[i])), "strided accesses would cost more than the rest of the body"),
    ],
)
def test_rejected_loop_is_unchanged_and_the_remark_gives_the_reason(function, reason):
    assert run_vectorizer(function) == (function, [f"left to the C compiler: {reason}"])


def test_legality_query_emits_no_remark_and_reserves_no_name():
    for stmt, expected in ((COPY, True), (Assign(b[i], op("tgamma", a[i])), False)):
        function = build_function(stmt)
        context = LoweringContext.from_function(function, AVX512)
        names = set(context.name_generator.used_names)
        with collect_remarks() as remarks:
            assert can_vectorize_masked(function.body[0], context) == expected
        assert not remarks and context.name_generator.used_names == names
