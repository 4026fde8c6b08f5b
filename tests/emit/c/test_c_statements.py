"""Scopes, memory management, failed checks and threads in generated C."""

import numpy as np
import pytest
from support.standalone import COMPILERS, CheckFailedError, StandaloneLibrary, StandalonePrinter

from polyopt.emit.c.identifiers import to_comment, to_identifier, to_string_literal
from polyopt.errors import Location
from polyopt.ir import (
    F64,
    I32,
    I64,
    INT,
    ONE,
    ZERO,
    Alloc,
    Assign,
    Bind,
    Break,
    Check,
    For,
    Function,
    If,
    LoopKind,
    Return,
    Var,
    While,
    cast,
    const,
    make_buffer,
    op,
)
from polyopt.target.cpu import Machine

n, i, j = (Var(name, INT) for name in "nij")
s, t = Var("s", F64), Var("t", F64)
a, b = make_buffer("a", F64, (n,)), make_buffer("b", F64, (n,))


class NonOutliningPrinter(StandalonePrinter):
    outlines_tasks = False


def emit_source(*body, params=(n, a, b)):
    return StandalonePrinter(Function("f", params, body), Machine()).generate_source()


def test_select_loads_only_in_the_selected_arm():
    out_of_bounds = a[i * 2**40]
    shared = op("sqrt", out_of_bounds + out_of_bounds)
    value = op("select", op("eq", i, 0), shared * shared + shared, const(-1, F64))
    out = np.zeros(3)
    StandaloneLibrary(Function("f", (n, a, b), (For(i, ZERO, n, (Assign(b[i], value),)),)), flags=["-O0"])(
        3, np.full(3, 2.0), out
    )
    assert out.tolist() == [6, -1, -1]


def test_shared_operands_are_printed_once():
    value = a[0]
    for _ in range(60):
        value = op("select", op("lt", b[0], 1.0), value * value, value + value)
    assert len(emit_source(Assign(b[0], value))) < 20_000


def test_a_long_chain_needs_no_recursion():
    value = a[0]
    for k in range(3000):
        value = value * a[1] + k
    assert max(map(len, emit_source(Assign(b[0], value)).splitlines())) < 250


def test_scalars_are_declared_in_the_narrowest_scope():
    loops = [For(v, ZERO, n, (Assign(t, a[v]), Assign(s, s + t))) for v in (i, j)]
    text = emit_source(Assign(s, const(0, F64)), *loops, Return((s,)))
    assert text.count("        double t = ") == 2
    assert text.count("double s = ") == 1


@pytest.mark.parametrize("compiler", COMPILERS)
def test_bounds_are_read_once_and_conditions_every_time(compiler):
    m, root = Var("m", INT), op("sqrt", s)
    body = (
        Assign(m, n),
        Assign(s, const(0, F64)),
        For(i, ZERO, m, (Assign(m, m - 1), Assign(s, s + 1), Assign(t, s))),
        While(op("lt", root * root + root, 20.0), (Assign(s, s + 1),)),
        For(i, n, ZERO, (Assign(s, s + cast(i, F64)),), step=-4),
        Return((s,)),
    )
    assert StandaloneLibrary(Function("f", (n,), body), compiler)(10) == 16 + 10 + 6 + 2


@pytest.mark.parametrize("compiler", COMPILERS)
def test_memory_is_released_after_its_last_use_and_on_every_exit(compiler):
    first, second, inner = (make_buffer(name, F64, (n,)) for name in ("first", "second", "inner"))
    step = (
        Alloc(inner),
        If(op("lt", a[i], 0.0), (Break(),)),
        Check(op("lt", a[i], 9.0), "ValueError", "big", (a[i],)),
        Assign(inner[i], a[i]),
        Assign(second[0], second[0] + inner[i]),
    )
    body = (
        *(Alloc(first), Assign(first[0], a[0]), Assign(s, first[0])),
        *(Alloc(second), Assign(second[0], s), For(i, ZERO, n, step), Return((second[0],))),
    )
    compiled = StandaloneLibrary(Function("f", (n, a), body), compiler)
    assert compiled(3, np.array([1.0, 2, 3])) == 7
    assert compiled(3, np.array([1.0, -2, 3])) == 2
    with pytest.raises(CheckFailedError, match="'big', 12"):
        compiled(3, np.array([1.0, 12, 3]))
    with pytest.raises(CheckFailedError, match="allocate"):
        compiled(2**62, np.ones(1))
    assert compiled.peak_block_count == 2


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_bound_buffer_keeps_its_memory_alive(compiler):
    state, new = make_buffer("state", F64, (n,)), make_buffer("new", F64, (n,))
    step = (Alloc(new), For(j, ZERO, n, (Assign(new[j], state[j] + state[j]),)), Bind(state, new, ZERO))
    body = (Bind(state, a, ZERO), For(i, ZERO, const(10), step), Return((state[1],)))
    compiled = StandaloneLibrary(Function("f", (n, a), body), compiler)
    assert compiled(2, np.array([1.0, 3])) == 3072
    assert compiled.peak_block_count == 2


def test_only_small_constant_arrays_are_on_the_stack():
    for size, heap in ((3, False), (10**6, True)):
        local = make_buffer("local", F64, (size,))
        assert ("PO_ALLOC" in emit_source(Alloc(local), Assign(local[0], a[0]), Assign(b[0], local[0]))) == heap


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("printer", [StandalonePrinter, NonOutliningPrinter])
@pytest.mark.parametrize("kind", [LoopKind.PARALLEL, LoopKind.DYNAMIC])
def test_threads_have_private_scalars_and_report_the_first_failure(kind, printer, compiler):
    local = make_buffer("local", F64, (n,))
    step = (
        Alloc(local),
        Assign(t, a[i] * s),
        Check(op("le", 0.0, t), "ValueError", "negative", (i,)),
        Assign(local[i], t),
        Assign(b[i], local[i]),
    )
    body = (Assign(t, a[0]), Assign(s, t + t), For(i, ZERO, n, step, kind=kind))
    compiled = StandaloneLibrary(Function("f", (n, a, b), body), compiler, printer=printer)
    x, out = np.arange(1.0, 501), np.zeros(500)
    compiled(500, x, out)
    assert (out == 2 * x).all()
    x[[160, 170, 400]] = -1
    with pytest.raises(CheckFailedError, match="160"):
        compiled(500, x, out)


def test_unaligned_and_type_punned_arguments_may_alias():
    words, unaligned = make_buffer("words", I32, (2,)), make_buffer("odd", I64, (2,), (const(9),))
    body = (Assign(words[0], const(1, I32)), Assign(unaligned[0], unaligned[ONE]), Return((words[0],)))
    memory = np.full(32, 1, np.uint8)
    function = Function("f", (words, unaligned), body, overlapping=True, unaligned=frozenset([unaligned]))
    assert StandaloneLibrary(function, flags=["-O2"])(memory.view(np.int32), memory.view(np.int64)) == 0x01010101


@pytest.mark.parametrize("compiler", COMPILERS)
def test_names_and_source_text_are_escaped(compiler, tmp_path):
    names = [
        "double",
        "double_",
        "exp",
        "NAN",
        "M_PI",
        "INT64_MAX",
        "_Bool",
        "po_exit",
        "int64_t",
        "α",
        "x",
        "x.1",
        "1",
    ]
    path = tmp_path / "a*.py"
    path.write_text("x = 1  # */ oops /* ??/ \u202e é \\\n", encoding="utf-8")
    body = [Assign(Var(name, F64), a[k], location=Location(str(path), 1)) for k, name in enumerate(names)]
    total = sum((Var(name, F64) for name in names), op("exp", a[0]))
    compiled = StandaloneLibrary(Function("f", (n, a), (*body, Return((total,)))), compiler)
    assert compiled(13, np.arange(13.0)) == 79
    assert "oops" in compiled.source
    assert compiled.source.isascii()


def test_identifiers_comments_and_string_literals_are_escaped():
    assert to_identifier("alpha") == "alpha"
    assert to_comment("a */*/ b") == "/* a * / * / b */"
    assert to_string_literal('é"\\1??/\n') == '"\\303\\251\\042\\1341\\077\\077/\\012"'
