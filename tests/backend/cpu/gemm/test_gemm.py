"""Compare generated GEMM code with the original loops. Inputs are small integers, so sums are exact in any order."""

import platform
from dataclasses import replace

import numpy as np
import pytest
from support.scheduled import collect_contractions
from support.standalone import COMPILERS, StandaloneLibrary

from polyopt.backend.cpu.gemm.lower_contractions import lower_contractions
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.ir import (
    BOOL,
    F32,
    F64,
    I8,
    I32,
    INT,
    Alloc,
    Assign,
    For,
    Function,
    If,
    LoopKind,
    Var,
    all_of,
    cast,
    const,
    make_buffer,
    op,
    to_expr,
)
from polyopt.ir.effects import get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.names import get_base_name
from polyopt.ir.stmt import THREADED_KINDS
from polyopt.ir.traversal import walk_statements
from polyopt.ir.verifier import verify_function
from polyopt.polyhedral.astgen.generate_loops import generate_function_loops
from polyopt.polyhedral.detect_scops import find_scops
from polyopt.target.cpu import Machine
from polyopt.target.tuning import CpuTuning

SMALL_CACHE_MACHINE = Machine(l1=2048, l2=8192, l3=8192, tuning=CpuTuning(thread_work=2000))
"""Caches small enough that the test sizes need several blocks of every loop."""
M, N, K, i, j, k, b, d = (Var(name, INT) for name in "MNKijkbd")
TILED = Var("tiled", BOOL)
SIZES = [
    (0, 9, 9),
    (9, 9, 0),
    (1, 1, 1),
    (3, 4, 5),
    (1, 130, 40),
    (70, 1, 40),
    (8, 24, 16),
    (9, 800, 170),
    (131, 101, 67),
]


def build_nest(ranges, *body):
    for var, *span in reversed(ranges):
        body = (For(var, to_expr(span[0] if len(span) > 1 else 0), to_expr(span[-1]), body),)
    return body[0]


def build_update(target, value):
    return Assign(target, target + value)


def create_matrices(type_=F64):
    return make_buffer("A", type_, (M, K)), make_buffer("B", type_, (K, N)), make_buffer("C", type_, (M, N))


A, B, C = create_matrices()
At = make_buffer("A", F64, (K, M))
Bt = make_buffer("B", F64, (N, K))
Ct = make_buffer("C", F64, (N, M))
BOX = (i, M), (j, N), (k, K)
PRODUCT = build_nest(BOX, build_update(C[i, j], A[i, k] * B[k, j]))


def generate_contraction_nests():
    yield "product", PRODUCT
    yield "transposed", build_nest(BOX[::-1], build_update(Ct[j, i], -(At[k, i] * Bt[j, k])))
    a, bb, c = create_matrices(F32)
    yield "distances", build_nest(BOX, build_update(c[i, j], (a[i, k] * 2 - bb[k, j]) * (a[i, k] * 2 - bb[k, j])))
    yield "min-plus", build_nest(BOX, If(op("lt", A[i, k] + B[k, j], C[i, j]), (Assign(C[i, j], A[i, k] + B[k, j]),)))
    (a, bb, _), c = create_matrices(I8), create_matrices(I32)[2]
    yield "widened integers", build_nest(BOX, build_update(c[i, j], cast(a[i, k], I32) * cast(bb[k, j], I32)))
    yield (
        "matches",
        build_nest(BOX, build_update(C[i, j], cast(op("and", op("lt", 0, A[i, k]), op("eq", A[i, k], B[k, j])), F64))),
    )
    P, Q = make_buffer("P", F64, (M, K)), make_buffer("Q", F64, (K, N))
    two = A[i, k] * 3 * B[k, j] + P[i, k] * Q[k, j]
    yield "lower triangle", build_nest([(i, M), (k, K), (j, op("min", i + 1, N))], build_update(C[i, j], two))
    yield "triangular left", build_nest([(i, M), (j, N), (k, i + 1, K)], build_update(C[i, j], At[k, i] * B[k, j]))
    yield (
        "triangular right",
        build_nest([(i, M), (j, N), (k, op("min", j, K))], build_update(C[i, j], A[i, k] * B[k, j])),
    )
    between = If(all_of(op("lt", i, k * 2), op("le", k + i, j + 20)), (build_update(C[i, j], A[i, k] * B[k, j]),))
    yield "wedge", build_nest(BOX, between)
    a, bb, c = (make_buffer(x.name, F64, (4, *x.shape)) for x in (A, B, C))
    yield "batch", build_nest([(b, 4), *BOX], build_update(c[b, i, j], a[b, i, k] * bb[b, k, j]))
    image = make_buffer("X", F32, (2, K, N))
    weights = make_buffer("W", F32, (M, K, 3))
    out = make_buffer("Y", F32, (2, M, N))
    tap = build_update(out[b, i, j], image[b, k, j + d - 1] * weights[i, k, d])
    in_bounds = all_of(op("le", 1, j + d), op("le", j + d, N))
    yield "padded convolution", build_nest([(b, 2), *BOX, (d, 3)], If(in_bounds, (tap,)))
    image = make_buffer("X", F32, (2, M, K))
    weights = make_buffer("W", F32, (3, K, N))
    out = make_buffer("Y", F32, (2, M, N))
    tap = build_update(out[b, i, j], image[b, i + d - 1, k] * weights[d, k, j])
    in_bounds = all_of(op("le", 1, i + d), op("le", i + d, M))
    yield "channels last", build_nest([(b, 2), (d, 3), *BOX], If(in_bounds, (tap,)))
    a, bb, c = (make_buffer(x.name, F64, (*x.shape, 2)) for x in (A, B, C))
    real = build_update(c[i, j, 0], a[i, k, 0] * bb[k, j, 0] - a[i, k, 1] * bb[k, j, 1])
    yield (
        "complex",
        build_nest(BOX, real, build_update(c[i, j, 1], a[i, k, 0] * bb[k, j, 1] + a[i, k, 1] * bb[k, j, 0])),
    )
    total, depth = Var("total", F64), [(k, K)]
    finish = Assign(C[i, j], op("max", C[i, j] + 1, 0))
    yield "scaled and clipped", build_nest(BOX[:2], Assign(C[i, j], C[i, j] * 2), PRODUCT.body[0].body[0], finish)
    yield "cleared", build_nest(BOX[:2], Assign(C[i, j], const(0, F64)), PRODUCT.body[0].body[0])
    dot = Assign(total, const(1, F64)), build_nest(depth, build_update(total, A[i, k] * B[k, j]))
    yield "scalar, stored", build_nest(BOX[:2], *dot, Assign(C[i, j], total * total))
    yield "scalar, blended", build_nest(BOX[:2], *dot, Assign(C[i, j], total * 3 + C[i, j]))
    G, square = make_buffer("G", F64, (M, M)), [(i, M), (j, M)]
    yield (
        "symmetric",
        build_nest(square, Assign(G[i, j], const(0, F64)), build_nest(depth, build_update(G[i, j], A[i, k] * A[j, k]))),
    )
    gram = Assign(total, const(0, F64)), build_nest(depth, build_update(total, A[i, k] * A[j, k]))
    yield "symmetric, blended", build_nest(square, *gram, Assign(G[i, j], total * cast(i, F64) + G[i, j]))
    yield "symmetric, stored", build_nest(square, *gram, Assign(G[i, j], total * cast(i, F64)))
    dot = Assign(total, C[i, j]), build_nest([(k, j + 3, op("min", i, K))], build_update(total, A[i, k] * B[k, j]))
    yield "results without updates", build_nest(BOX[:2], *dot, Assign(C[i, j], total * 3))


NESTS = dict(generate_contraction_nests())


def collect_buffers(nest):
    return sorted((name for name in get_effects(nest).symbols if not isinstance(name, Var)), key=lambda x: x.name)


def schedule_nest(nest, math="default"):
    """Return a function with the scheduled loops of `nest`, in which contractions are not yet lowered."""
    function = Function("f", (TILED, M, N, K, *collect_buffers(nest)), (nest,), math=math)
    scheduled = generate_function_loops(pipelines.schedule_scops(find_scops(function), Target(Machine())))
    verify_function(scheduled)
    return scheduled


def assert_gemm_matches_loops(nest, *, parallel=True, special_values=(), **options):
    scheduled, buffers = schedule_nest(nest), collect_buffers(nest)
    assert len(collect_contractions(scheduled)) == 1
    tiled = lower_contractions(scheduled, SMALL_CACHE_MACHINE, parallel=parallel)
    assert not collect_contractions(tiled)
    compiled = StandaloneLibrary(
        replace(tiled, body=(If(TILED, tiled.body, (nest,)),)), machine=SMALL_CACHE_MACHINE, **options
    )
    rng = np.random.default_rng(0)
    for sizes in SIZES + rng.integers(1, 90, (20, 3)).tolist():
        bindings = dict(zip((M, N, K), sizes, strict=True))
        expected_arrays = [
            rng.integers(-4, 5, [evaluate_expr(e, bindings) for e in x.shape]).astype(x.type.dtype) for x in buffers
        ]
        for array in expected_arrays:
            if array.size and array.dtype.kind == "f":
                array.flat[rng.integers(array.size, size=len(special_values))] = special_values
        actual_arrays = [array.copy() for array in expected_arrays]
        compiled(False, *sizes, *expected_arrays)
        compiled(True, *sizes, *actual_arrays)
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            np.testing.assert_array_equal(actual, expected, err_msg=str(sizes))


@pytest.mark.parametrize("name", NESTS)
def test_gemm_matches_reference_loops(name):
    """An infinity or NaN must propagate to exactly the same elements, so masking cannot multiply by zero."""
    assert_gemm_matches_loops(NESTS[name], special_values=[np.inf, np.nan])


@pytest.mark.parametrize("compiler", COMPILERS)
def test_serial_gemm_with_narrow_vectors_matches_reference_loops(compiler):
    flags = ["-march=x86-64"] if platform.machine() == "x86_64" else []
    assert_gemm_matches_loops(NESTS["wedge"], parallel=False, compiler=compiler, flags=flags)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("transposed", ["", "j", "i", "k"]),
        ("batch", ["b", "i", "j", "k"]),
        ("padded convolution", ["", "i", "bj", "kd"]),
    ],
)
def test_dimensions_are_classified_by_subscripts_and_strides(name, expected):
    (contraction,) = collect_contractions(schedule_nest(NESTS[name]))
    groups = contraction.batch, contraction.rows, contraction.columns, contraction.reduction
    assert ["".join(get_base_name(var.name) for var in group) for group in groups] == expected


@pytest.mark.covers_pass("lower_contractions")
def test_gemm_inside_a_threaded_loop_is_serial():
    function = schedule_nest(PRODUCT)
    threaded = replace(function, body=(For(b, const(0), const(1), function.body, kind=LoopKind.PARALLEL),))
    (outer_loop,) = lower_contractions(threaded, Machine()).body
    assert not any(isinstance(s, For) and s.kind in THREADED_KINDS for s in walk_statements(outer_loop.body))


def test_row_major_left_operand_is_not_packed():
    def get_packed_operands(loops):
        code = lower_contractions(schedule_nest(loops), Machine()).body
        assert sum(isinstance(s, For) and s.kind is LoopKind.DYNAMIC for s in walk_statements(code)) == 1
        return {s.buffer.name for s in walk_statements(code) if isinstance(s, Alloc)} & {"packed_left", "packed_right"}

    assert get_packed_operands(PRODUCT) == {"packed_right"}
    assert get_packed_operands(NESTS["triangular left"]) == {"packed_left", "packed_right"}


def generate_unsupported_nests():
    x, W = make_buffer("x", F64, (K,)), make_buffer("W", F64, (M, N))
    yield build_nest(BOX, build_update(C[i, j], A[i, k] * x[k]))  # no operand depends on j
    yield build_nest(BOX, build_update(C[i, j], A[i, k] * B[k, j] * W[i, j]))
    yield build_nest(BOX, build_update(x[i + j], A[i, k] * B[k, j]))  # the target is not injective
    yield build_nest(BOX, build_update(C[i, j], op("exp", A[i, k] * B[k, j])))
    yield build_nest(BOX, Assign(C[i, j], op("max", A[i, k] + B[k, j], C[i, j])))  # does not propagate NaN
    yield build_nest(BOX, If(op("ne", i, k), (build_update(C[i, j], A[i, k] * B[k, j]),)))
    guarded = op("select", op("lt", k, 5), A[i, k] * B[k + 9, j], const(0, F64))  # may be out of bounds
    yield build_nest(BOX, build_update(C[i, j], guarded))
    yield replace(PRODUCT, step=2)


@pytest.mark.parametrize("loops", list(generate_unsupported_nests()))
def test_unsupported_nests_are_not_recognized(loops):
    assert not collect_contractions(schedule_nest(loops))


def test_strict_mode_reorders_only_library_sums():
    assert not collect_contractions(schedule_nest(PRODUCT, "strict"))
    library_sum = build_nest(BOX, replace(build_update(C[i, j], A[i, k] * B[k, j]), allow_reassociation=True))
    assert collect_contractions(schedule_nest(library_sum, "strict"))
