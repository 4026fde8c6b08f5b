"""Each statement-level rule applies where expected, and produces the expected, equivalent code."""

import re
from collections import Counter
from pathlib import Path

import pytest
from random_ir import POINTER, SMALL, TEMPORARY, TRIPLE, A, B, K, N, generate_arguments
from support.ir_interpreter import interpret_ir

from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.ir import (
    F64,
    I64,
    INT,
    ONE,
    ZERO,
    Alloc,
    Assign,
    Bind,
    Break,
    Check,
    Declare,
    For,
    Function,
    If,
    LoopKind,
    Return,
    ReturnedView,
    Var,
    While,
    cast,
    const,
    op,
)  # fmt: skip
from polyopt.ir.printer import format_block
from polyopt.ir.verifier import verify_function
from polyopt.rules import catalog
from polyopt.transforms.simplify import simplifier
from polyopt.transforms.simplify.simplifier import simplify_function

i, j, u = (Var(name, INT) for name in "iju")
x, y = Var("x", F64), Var("y", F64)
wide = Var("wide", I64)
zero, one = const(0, F64), const(1, F64)
negative = op("lt", A[i], 0)


def make_loop(*body, var=i, start=ZERO, stop=N, **options):
    return For(var, start, stop, body, **options)


def make_check(condition):
    return Check(condition, "IndexError", "")


def format_inline(block):
    return "; ".join(line.partition("  #")[0].strip() for line in format_block(block))


EARLY_CASES = {
    "substitute": (
        [make_loop(Assign(u, i - 1), Assign(B[u], A[u + 1]), start=ONE)],
        "for i in range(1, n):; b[i - 1] = a[i]",
    ),
    "single-use": (
        [make_loop(Assign(x, op("exp", A[i])), Assign(B[i], x + 1))],
        "for i in range(n):; b[i] = exp(a[i]) + 1.0",
    ),
    "merge-stores": ([make_loop(Assign(B[i], A[i]), Assign(B[i], B[i] + 1))], "for i in range(n):; b[i] = a[i] + 1.0"),
    "self-assignment": ([make_loop(Assign(B[i], B[i] * 1))], "pass"),
    "dead-binding": (
        [Assign(x, zero), make_loop(Assign(x, x + A[i]), Assign(B[i], one))],
        "for i in range(n):; b[i] = 1.0",
    ),
    "known-condition": (
        [make_loop(make_check(negative), If(negative, (Assign(B[i], one),)))],
        "for i in range(n):; check(a[i] < 0.0, IndexError); b[i] = 1.0",
    ),
    "passed-check": ([make_loop(make_check(op("lt", i - 1, N)), make_check(op("le", 0, i)))], "pass"),
    "constant-branch": ([If(op("le", 0, N), (Return((N,)),), (Return((K,)),))], "return n"),
    "unreachable": ([Return((N,)), make_loop(Assign(B[i], one))], "return n"),
    "common-arms": (
        [make_loop(If(op("lt", i, K), (Assign(A[i], one), Assign(B[i], one)), (Assign(B[i], one),)))],
        "for i in range(n):; if i < k:; a[i] = 1.0; b[i] = 1.0",
    ),
    "swap-arms": (
        [make_loop(If(op("lt", i, K), (), (Assign(B[i], one),)))],
        "for i in range(n):; if k <= i:; b[i] = 1.0",
    ),
    "branch-to-check": ([If(op("lt", K, 0), (make_check(op("lt", N, 0)),))], "check(0 <= k, IndexError)"),
    "branch-to-select": (
        [
            Assign(x, one),
            Assign(u, ZERO),
            make_loop(If(op("lt", A[i], x), (Assign(x, B[i]), Assign(u, i)))),
            Return((x, u)),
        ],
        "x = 1.0; u = 0; for i in range(n):; u = i if a[i] < x else u; x = b[i] if a[i] < x else x; return x, u",
    ),
    "empty-block": ([make_loop(If(negative, ()))], "pass"),
    "zero-trip": ([make_loop(make_loop(Assign(B[i], one), var=j, start=N, stop=i))], "pass"),
    "one-trip": (
        [make_loop(make_loop(Assign(B[j], one), var=j, start=i, stop=i + 1))],
        "for i in range(n):; b[i] = 1.0",
    ),
    "unroll": (
        [make_loop(make_loop(Assign(B[i], B[i] + A[i - j]), var=j, stop=const(3)), start=const(2))],
        "for i in range(2, n):; b[i] = b[i] + a[i] + a[i - 1] + a[i - 2]",
    ),
    "invariant-loop": (
        [make_loop(make_loop(Assign(B[i], A[i])), var=j, stop=K)],
        "if 0 < k:; for i in range(n):; b[i] = a[i]",
    ),
    "closed-form": (
        [Assign(u, ZERO), make_loop(Assign(B[u], one), Assign(u, u + 2), stop=N // 2), Return((u,))],
        "for i in range(n // 2):; b[2 * i] = 1.0; return 2 * (n // 2)",
    ),
    "forward-copy": (
        [Alloc(TEMPORARY), make_loop(Assign(TEMPORARY[i], A[i])), make_loop(Assign(B[i], TEMPORARY[N - 1 - i]))],
        "for i in range(n):; b[i] = a[n - i - 1]",
    ),
    "overwritten": (
        [make_loop(Assign(B[i], zero)), make_loop(Assign(B[j], A[j]), var=j)],
        "for j in range(n):; b[j] = a[j]",
    ),
    "array-to-scalars": (
        [Alloc(TRIPLE), Assign(TRIPLE[0], zero), make_loop(Assign(TRIPLE[0], TRIPLE[0] + A[i])), Return((TRIPLE[0],))],
        "triple_0 = 0.0; for i in range(n):; triple_0 += a[i]; return triple_0",
    ),
    "dead-array": ([Alloc(TEMPORARY), make_loop(Assign(TEMPORARY[i], TEMPORARY[i] + A[i]))], "pass"),
}
LATE_CASES = {
    "common-value": (
        [make_loop(Assign(B[i], op("exp", A[i]) * op("exp", A[i])))],
        "for i in range(n):; common = exp(a[i]); b[i] = common * common",
    ),
    "unswitch": (
        [make_loop(If(op("lt", K, 0), (Assign(A[i], one),), (Assign(B[i], one),)))],
        "if k < 0:; for i in range(n):; a[i] = 1.0; else:; for i in range(n):; b[i] = 1.0",
    ),
    "hoist": (
        [make_loop(Assign(B[i], B[i] * A[0]))],
        "invariant = a[0] if 0 < n else 0.0; for i in range(n):; b[i] *= invariant",
    ),
}


def make_function(body, **options):
    return Function("f", (A, B, SMALL, K), tuple(body), **options)


def simplify_and_verify(body, late=False, **options):
    function, rule_counts = make_function(body, **options), Counter()
    result = simplify_function(function, rule_counts=rule_counts, late=late)
    verify_function(result)
    for args in map(generate_arguments, range(8)):
        assert interpret_ir(result, *args) == interpret_ir(function, *args)
    return format_inline(result.body), rule_counts


@pytest.mark.parametrize("rule", [*EARLY_CASES, *LATE_CASES])
def test_rule_produces_expected_code(rule):
    body, expected = {**EARLY_CASES, **LATE_CASES}[rule]
    text, rule_counts = simplify_and_verify(body, late=rule in LATE_CASES)
    assert rule_counts[rule]
    assert text == expected


def test_copy_of_uninitialized_array_is_removed():
    assert simplify_function(make_function([Alloc(TEMPORARY), make_loop(Assign(B[i], TEMPORARY[i]))])).body == ()


@pytest.mark.parametrize("summand", [i, i * i, (i + 1) * (i - 2) * i])
def test_a_polynomial_sum_needs_no_loop(summand):
    body = [
        Assign(wide, const(5, I64)),
        make_loop(Assign(wide, wide + cast(summand, I64)), start=ONE, step=2),
        Return((wide,)),
    ]
    text, _ = simplify_and_verify(body, guards=(op("lt", N, 1000),))
    assert "for" not in text


UNCHANGED_CASES = {
    "store observable after an exception": [
        make_loop(Assign(B[i], zero)), make_check(op("lt", K, 2)), make_loop(Assign(B[i], A[i])),
    ],
    "partially overwritten fill": [make_loop(Assign(B[i], zero)), make_loop(Assign(B[i], A[i]), start=ONE)],
    "copy with a modified source": [
        Alloc(TEMPORARY), make_loop(Assign(TEMPORARY[i], A[i])), make_loop(Assign(A[i], TEMPORARY[N - 1 - i])),
    ],
    "returned copy": [
        Alloc(TEMPORARY), make_loop(Assign(TEMPORARY[i], A[i])), Return((ReturnedView(TEMPORARY, ZERO, (N,), (ONE,)),)),
    ],
    "load overwritten through an alias": [
        Bind(POINTER, A, ZERO), make_loop(Assign(x, A[i]), Assign(POINTER[i], one), Assign(B[i], x)),
    ],
    "store in only one arm": [make_loop(If(negative, (Assign(B[i], one),)))],
    "check with a dead value": [make_check(op("lt", K, N))],
    "possibly infinite loop": [While(op("lt", K, -9), ())],
    "short loop with a break": [make_loop(If(op("lt", K, i), (Break(),)), make_check(op("lt", i, N)), stop=const(3))],
    "invariant in a perfect nest": [make_loop(make_loop(Assign(B[j], B[j] + op("exp", A[i])), var=j))],
}  # fmt: skip


@pytest.mark.parametrize("name", UNCHANGED_CASES)
def test_early_run_leaves_code_unchanged(name):
    assert simplify_and_verify(UNCHANGED_CASES[name])[0] == format_inline(UNCHANGED_CASES[name])


def test_overlapping_arguments_see_each_others_stores():
    body = (make_loop(Assign(x, A[i]), Assign(B[i], one), Assign(A[i], x)),)
    assert simplify_function(make_function(body, overlapping=True)).body == body
    assert format_inline(simplify_function(make_function(body)).body) == "for i in range(n):; b[i] = 1.0"


def test_live_scalars_keep_their_last_values():
    body = (Assign(x, zero), make_loop(Assign(x, A[i])))
    assert simplify_function(make_function(body, live_out=frozenset([x]))).body == body


def test_only_library_updates_keep_allow_reassociation():
    def get_reassociation_flags(*body):
        (_, loop, _) = simplify_function(make_function([Assign(x, zero), make_loop(*body), Return((x,))])).body
        return [stmt.allow_reassociation for stmt in loop.body]

    assert get_reassociation_flags(Assign(y, A[i] * B[i]), Assign(x, x + y, allow_reassociation=True)) == [True]
    assert get_reassociation_flags(Assign(x, x + A[i]), Assign(x, x + B[i], allow_reassociation=True)) == [False]


def test_nested_threaded_loops_stay_perfectly_nested():
    inner = make_loop(Assign(B[j], op("exp", A[i])), var=j, kind=LoopKind.PARALLEL)
    body = (make_loop(inner, kind=LoopKind.PARALLEL),)
    assert simplify_function(make_function(body), late=True).body == body


def test_prefetches_and_declarations_are_preserved():
    prefetched = vector_ops.attach_prefetch(A[i], A[N + 8])
    body = (
        make_loop(Declare(x), Assign(x, prefetched * prefetched), Assign(B[i], x), If(op("interrupted"), (Break(),))),
    )
    assert simplify_function(make_function(body), late=True).body == body


def test_unreachable_definitions_leave_a_valid_function():
    unreachable = If(op("lt", N, 0), (Assign(x, one), Bind(POINTER, A, ZERO)))
    result = simplify_function(
        make_function([unreachable, If(op("lt", K, -9), (make_loop(Assign(POINTER[i], x)), Return((POINTER[0],))))])
    )
    verify_function(result)
    assert "n < 0" not in format_inline(result.body)


def test_the_catalog_names_every_rule():
    source = "".join(
        path.read_text() for path in Path(simplifier.__file__).parents[1].rglob("*.py") if path.stem != "catalog"
    )
    recorded_rules = {
        name
        for call in re.findall(r"record_rule\((.*)|_rule_counts\[(.*)", source)
        for name in re.findall(r'"([\w-]+)"', "".join(call))
    }
    assert recorded_rules == {name for category in catalog.STATEMENT_RULES.values() for name in category}


def test_the_docs_list_the_rules():
    assert (Path(__file__).parents[3] / "docs/rules.md").read_text().endswith(catalog.format_rule_reference())
