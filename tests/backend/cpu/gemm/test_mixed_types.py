"""Contractions whose operands are narrower than their accumulator: structure, exact values and accuracy."""

import platform

import numpy as np
import pytest
from support import assert_matches_interpreter
from support.gpu_devices import require_target, small_limits  # noqa: F401
from support.scheduled import assert_matches_with_small_tiles, lower_to_ir, run_scheduler
from support.standalone import COMPILERS, StandaloneLibrary

import polyopt
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.ir import Alloc, Assign, For, Function, Var, cast, make_buffer
from polyopt.ir.expr import ZERO
from polyopt.ir.gpu import SharedAlloc
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import walk_statements
from polyopt.ir.types import I8, I32, INT, TYPE_BY_DTYPE
from polyopt.polyhedral.detect_scops import find_scops
from polyopt.target.cpu import Machine

SHAPES = [(37, 29, 103), (9, 70, 17), (2, 3, 4)]
"""Rows, reduction length and columns: several strips with a remainder, a partial strip, and the fallback loops."""


def multiply_then_widen(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]


def widen_then_multiply(a, b, c):
    c += a.astype(c.dtype) @ b.astype(c.dtype)


def subtract_triangular_distances(a, b, c):
    for i in range(a.shape[0]):
        for k in range(min(i + 1, a.shape[1])):
            c[i] -= np.maximum(np.abs(a[i, k] - b[k]), b[k])


def make_operands(operand_dtype, accumulator_dtype, shape=SHAPES[0]):
    """Integers cover the whole range of `operand_dtype`, so that most products wrap."""
    rng, (rows, depth, columns) = np.random.default_rng(0), shape

    def make_matrix(*size):
        if np.dtype(operand_dtype).kind == "f":
            return rng.uniform(-1, 1, size).astype(operand_dtype)
        limits = np.iinfo(operand_dtype)
        return rng.integers(limits.min, limits.max, size, operand_dtype, endpoint=True)

    return make_matrix(rows, depth), make_matrix(depth, columns), make_matrix(rows, columns).astype(accumulator_dtype)


def collect_allocations(function, kind):
    statements = (stmt for member in (function, *function.module.functions) for stmt in walk_statements(member.body))
    return {(get_base_name(stmt.buffer.name), stmt.buffer.type.dtype) for stmt in statements if isinstance(stmt, kind)}


TYPE_PAIRS = [("f4", "f8"), ("i1", "i4"), ("u1", "i4"), ("i2", "i4"), ("i2", "i8")]
CASES = [
    *((func, *pair) for func in (multiply_then_widen, widen_then_multiply) for pair in TYPE_PAIRS),
    (multiply_then_widen, "i1", "i2"),
    (multiply_then_widen, "u4", "i8"),
    (subtract_triangular_distances, "i1", "i8"),
    (subtract_triangular_distances, "u1", "u4"),
]


@pytest.mark.parametrize(("func", "operand_dtype", "accumulator_dtype"), CASES)
def test_mixed_product_is_tiled_and_matches_interpreter(func, operand_dtype, accumulator_dtype):
    """The tolerance for floats is that of float64, so a float32 product must be rounded as in the interpreter."""
    calls = [make_operands(operand_dtype, accumulator_dtype, shape) for shape in SHAPES]
    (contraction,) = run_scheduler(func, *calls[0]).contractions
    assert set(contraction.operand_types) == {TYPE_BY_DTYPE[np.dtype(operand_dtype)]}
    assert contraction.accumulator_type.dtype == accumulator_dtype
    assert_matches_with_small_tiles(func, *calls, exact=operand_dtype != "f4")


@pytest.mark.parametrize(
    ("func", "operand_dtype", "accumulator_dtype", "packed_dtype"),
    [
        (multiply_then_widen, "f4", "f8", "f4"),
        (multiply_then_widen, "u1", "i4", "u2"),
        (widen_then_multiply, "i1", "i4", "i4"),
    ],
)
def test_panels_have_the_lane_type_and_tiles_the_accumulator_type(func, operand_dtype, accumulator_dtype, packed_dtype):
    function = lower_to_ir(func, *make_operands(operand_dtype, accumulator_dtype))
    lowered = pipelines.optimize_function(function, Target(Machine()), stop="eliminate_redundant_loads")
    expected = {("packed_right", np.dtype(packed_dtype)), ("tile", np.dtype(accumulator_dtype))}
    assert expected <= collect_allocations(lowered, Alloc)


def test_float32_product_overflows_before_it_is_widened():
    a, b, c = make_operands("f4", "f8")
    a[3, 5] = b[5, 50] = 1e30
    assert_matches_interpreter(multiply_then_widen, a, b, c)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_wrapping_product_is_exact_with_narrow_vectors(compiler):
    a, b, c = make_operands("i1", "i4")
    m, n, depth, i, j, k = (Var(name, INT) for name in "MNKijk")
    left, right, result = (
        make_buffer("a", I8, (m, depth)),
        make_buffer("b", I8, (depth, n)),
        make_buffer("c", I32, (m, n)),
    )
    body = (Assign(result[i, j], result[i, j] + cast(left[i, k] * right[k, j], I32)),)
    for var, stop in ((k, depth), (j, n), (i, m)):
        body = (For(var, ZERO, stop, body),)
    scop_function = find_scops(Function("f", (m, n, depth, left, right, result), body))
    tiled = pipelines.run_pipeline(
        scop_function, Target(Machine()), start="normalize", stop="eliminate_redundant_loads"
    )
    expected = c + (a[:, :, None] * b).sum(1)
    flags = ["-march=x86-64"] if platform.machine() == "x86_64" else []
    StandaloneLibrary(tiled, compiler=compiler, flags=flags)(*c.shape, len(b), a, b, c)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("func", [multiply_then_widen, widen_then_multiply])
@pytest.mark.parametrize(("operand_dtype", "accumulator_dtype"), TYPE_PAIRS)
def test_mixed_product_uses_shared_tiles_on_a_gpu(func, operand_dtype, accumulator_dtype):
    function = lower_to_ir(func, *make_operands(operand_dtype, accumulator_dtype))
    mapped = pipelines.optimize_function(function, Target(name="cuda"))
    staged_dtype = operand_dtype if func is multiply_then_widen else accumulator_dtype
    assert ("shared_tile", np.dtype(staged_dtype)) in collect_allocations(mapped, SharedAlloc)
    assert ("accumulators", np.dtype(accumulator_dtype)) in collect_allocations(mapped, Alloc)


@pytest.mark.parametrize("target", ["cuda", "opencl"])
@pytest.mark.parametrize(
    ("func", "operand_dtype", "accumulator_dtype"),
    [(multiply_then_widen, "f4", "f8"), (multiply_then_widen, "i1", "i4"), (widen_then_multiply, "u1", "i4")],
)
def test_mixed_product_matches_interpreter_on_a_gpu(func, operand_dtype, accumulator_dtype, target):
    kernel = polyopt.jit(func, target=require_target(target), allow_python=False)
    assert_matches_interpreter(kernel, *make_operands(operand_dtype, accumulator_dtype))
