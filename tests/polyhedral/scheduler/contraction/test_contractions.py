"""Contractions are detected in every source form, including factorizations, and match the interpreter."""

import inspect
import math

import numpy as np
import pytest
from support import assert_matches_interpreter

import polyopt
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.frontend.python import lower_python_function
from polyopt.ir import Alloc, Const
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables, walk_statements
from polyopt.target.cpu import Machine

KERNELS, EXPECTED = {}, {}


def register_kernel(make_inputs, tile_count=1, temporary_count=0):
    """Register a kernel with `tile_count` register tiles and `temporary_count` arrays neither returned nor packed."""

    def register_function(func):
        KERNELS[func.__name__], EXPECTED[func.__name__] = (func, make_inputs), (tile_count, temporary_count)
        return func

    return register_function


def make_gemm_inputs(rng, n):
    return rng.random((n, n + 3)), rng.random((n + 3, n + 7)), rng.random((n, n + 7))


def make_linear_system(rng, n):
    a = rng.random((n, n))
    return a + a.T + 2 * n * np.eye(n), rng.random((n, n + 7))


@register_kernel(make_gemm_inputs)
def scaled_first(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            C[i, j] *= 0.5
        for k in range(A.shape[1]):
            a = 1.5 * A[i, k]
            for j in range(B.shape[1]):
                C[i, j] += a * B[k, j]


@register_kernel(make_gemm_inputs)
def dense_layer(A, B, C):
    return np.maximum(A @ B - C[0], 3.0)


@register_kernel(make_gemm_inputs)
def blended(A, B, C):
    C[:] = 2.0 * A @ B + 0.5 * C


@register_kernel(make_gemm_inputs)
def outer_products(A, B, C):
    for k in range(A.shape[1]):
        C += np.outer(A[:, k], B[k])


@register_kernel(lambda rng, n: tuple(x + 1j * x[::-1] for x in make_gemm_inputs(rng, n)[:2]), tile_count=2)
def complex_product(A, B):
    return A @ B


@register_kernel(make_gemm_inputs)
def tiled_by_hand(A, B, C):
    for top in range(0, C.shape[0], 16):
        for block in range((C.shape[1] + 7) // 8):
            for first in range(0, len(B), 32):
                for i in range(top, min(top + 16, C.shape[0])):
                    for k in range(first, min(first + 32, len(B))):
                        for j in range(8 * block, min(8 * block + 8, C.shape[1])):
                            C[i, j] += A[i, k] * B[k, j]


@register_kernel(make_gemm_inputs)
def cosine_transform(A, _, C):
    for row in range(len(A)):
        for f in range(C.shape[1]):
            for t in range(A.shape[1]):
                C[row, f] += A[row, t] * np.cos(0.01 * (t + 0.5) * f)


@register_kernel(make_gemm_inputs, tile_count=2, temporary_count=1)
def chained(A, B, C):
    return (A @ B) @ C.T


@register_kernel(lambda rng, n: (rng.random((n, 9)), rng.random((n // 2 + 1, 9))))
def nearest(points, centers):
    labels = np.zeros(len(points), np.int64)
    for p in range(len(points)):
        best = math.inf
        for c in range(len(centers)):
            distance = 0.0
            for d in range(points.shape[1]):
                distance += (points[p, d] - centers[c, d]) ** 2
            if distance < best:
                best, labels[p] = distance, c
    return labels


@register_kernel(lambda rng, n: (rng.random((n + 2, n)),))
def mirrored(X):
    G = np.empty((X.shape[1], X.shape[1]))
    for i in range(X.shape[1]):
        G[i:, i] = G[i, i:] = X[:, i] @ X[:, i:] / 3
    return G


@register_kernel(lambda rng, n: (rng.random((2, 3, 6, n)), rng.random((9, 3, 3, 3))))
def padded_convolution(images, weights):
    out = np.zeros((images.shape[0], weights.shape[0], images.shape[2], images.shape[3]))
    for b in range(images.shape[0]):
        for f in range(weights.shape[0]):
            for y in range(images.shape[2]):
                for x in range(images.shape[3]):
                    for c in range(images.shape[1]):
                        for dy in range(3):
                            for dx in range(3):
                                if 0 <= y + dy - 1 < images.shape[2] and 0 <= x + dx - 1 < images.shape[3]:
                                    out[b, f, y, x] += images[b, c, y + dy - 1, x + dx - 1] * weights[f, c, dy, dx]
    return out


@register_kernel(lambda rng, n: tuple(rng.random((3, n, 10)) for _ in range(3)), tile_count=2, temporary_count=None)
def attention(Q, K, V):
    out = np.empty_like(V)
    for head in range(len(Q)):
        weights = np.exp(Q[head] @ K[head].T)
        out[head] = (weights / weights.sum(axis=1, keepdims=True)) @ V[head]
    return out


@register_kernel(lambda rng, n: (rng.random((n * 40, 6)), rng.random((n, 6))), temporary_count=None)
def softmin(X, Y):
    weights = np.exp(-((X[:, None] - Y) ** 2).sum(axis=2))
    return weights.max(axis=1) / weights.sum(axis=1)


@register_kernel(lambda rng, n: make_linear_system(rng, n * 4), tile_count=0, temporary_count=None)
def solve_both_ways(A, B):
    x = B[:, 0].copy()
    for i in range(len(A)):
        x[i] = (x[i] - A[i, :i] @ x[:i]) / A[i, i]
    for j in range(len(A) - 1, -1, -1):
        x[j] /= A[j, j]
        x[:j] -= A[:j, j] * x[j]
    return x


@register_kernel(make_linear_system, tile_count=2)
def lu_by_pivots(A, _):
    for p in range(len(A)):
        A[p + 1 :, p] /= A[p, p]
        A[p + 1 :, p + 1 :] -= np.outer(A[p + 1 :, p], A[p, p + 1 :])


@register_kernel(make_linear_system, tile_count=2, temporary_count=None)
def lu_by_dots(A, _):
    for i in range(len(A)):
        for j in range(i):
            A[i, j] = (A[i, j] - A[i, :j] @ A[:j, j]) / A[j, j]
        for j in range(i, len(A)):
            A[i, j] -= A[i, :i] @ A[:i, j]


@register_kernel(make_linear_system, temporary_count=None)
def cholesky_by_columns(A, _):
    for j in range(len(A)):
        A[j, j] = math.sqrt(A[j, j] - A[j, :j] @ A[j, :j])
        A[j + 1 :, j] = (A[j + 1 :, j] - A[j + 1 :, :j] @ A[j, :j]) / A[j, j]


@register_kernel(make_linear_system)
def back_substitution(U, B):
    for r in range(len(U) - 1, -1, -1):
        for p in range(r + 1, len(U)):
            B[r] -= U[r, p] * B[p]
        B[r] /= U[r, r]


@register_kernel(make_linear_system)
def triangular_in_place(A, B):
    for i in range(B.shape[0]):
        for j in range(B.shape[1]):
            for k in range(i + 1, B.shape[0]):
                B[i, j] += A[k, i] * B[k, j]
            B[i, j] *= 1.5


@register_kernel(lambda rng, n: (rng.integers(1, 50, n + 1),), temporary_count=None)
def matrix_chain(sizes):
    n = len(sizes) - 1
    cost = np.zeros((n, n), np.int64)
    for length in range(1, n):
        for i in range(n - length):
            j = i + length
            cost[i, j] = 2**40
            for k in range(i, j):
                cost[i, j] = min(cost[i, j], cost[i, k] + cost[k + 1, j] + sizes[i] * sizes[k + 1] * sizes[j + 1])
    return cost


@register_kernel(lambda rng, n: (rng.random((n, n)),))
def best_splits(score):
    for i in range(len(score) - 1, -1, -1):
        for j in range(i + 1, len(score)):
            score[i, j] = max(score[i, j], score[i + 1, j - 1] + 0.25)
            for k in range(i + 1, j):
                score[i, j] = max(score[i, j], score[i, k] + score[k, j] - 0.9)


@register_kernel(lambda rng, n: (rng.random((n + 9, n)),), tile_count=0, temporary_count=None)
def orthogonalize(A):
    for k in range(A.shape[1]):
        A[:, k] /= math.sqrt(A[:, k] @ A[:, k])
        for j in range(k + 1, A.shape[1]):
            A[:, j] -= (A[:, k] @ A[:, j]) * A[:, k]


@register_kernel(lambda rng, n: (rng.random((n, n)) / n,), tile_count=0)
def reads_earlier_results(A):
    for i in range(len(A)):
        for j in range(len(A)):
            for k in range(len(A)):
                A[i, j] += A[i, k] * A[k, j]


def optimize_kernel(name):
    func, make_inputs = KERNELS[name]
    args = inspect.signature(func).bind(*make_inputs(np.random.default_rng(0), 30)).arguments
    return pipelines.optimize_function(lower_python_function(func, args, math="default").function, Target(Machine()))


@pytest.mark.parametrize("name", KERNELS)
def test_contraction_matches_interpreter(name):
    func, make_inputs = KERNELS[name]
    compiled = polyopt.jit(func, allow_python=False)
    for n in (59, 24, 2):
        assert_matches_interpreter(compiled, *make_inputs(np.random.default_rng(n), n))


@pytest.mark.parametrize("name", KERNELS)
def test_contraction_has_expected_tiles_and_temporaries(name):
    arrays = [s.buffer for s in walk_statements(optimize_kernel(name).body) if isinstance(s, Alloc)]
    tile_count, temporary_count = EXPECTED[name]
    assert sum(get_base_name(array.name) == "tile" for array in arrays) == tile_count
    gemm_buffer_names = ("tile", "accumulators", "packed_left", "packed_right", "partial", "lane_indices")
    others = {
        a
        for a in arrays
        if get_base_name(a.name) not in gemm_buffer_names and not all(isinstance(e, Const) for e in a.shape)
    }
    result_count = 1 if "return" in inspect.getsource(KERNELS[name][0]) else 0
    assert temporary_count is None or len(others) == temporary_count + result_count


def test_library_cholesky_matches_numpy():
    compiled = polyopt.jit(lambda a: np.linalg.cholesky(a), allow_python=False)
    a = make_linear_system(np.random.default_rng(0), 131)[0]
    for matrix in (a, np.tril(a) + np.triu(a + np.nan, 1), -a, a * 0, np.ones((3, 3)), a[:0, :0].copy(), a[1:].copy()):
        assert_matches_interpreter(compiled, matrix)
    assert_matches_interpreter(compiled, a.astype(np.float32))


def test_row_block_does_not_exceed_row_count():
    rows = [
        s.buffer.shape[0]
        for s in walk_statements(optimize_kernel("softmin").body)
        if isinstance(s, Alloc) and len(s.buffer.shape) == 2
    ]
    sizes = {
        evaluate_expr(extent, {var: n if "_n" in var.name else 0 for var in collect_variables(extent)})
        for extent in rows
        for n in (3, 10**6)
    }
    assert {3, Machine().tuning.row_block} <= sizes and 10**6 not in sizes


def test_power_stride_is_computed_once():
    def outer_sums(a, base, exponent):
        out = np.empty((len(a), base**exponent))
        for i in range(len(a)):
            out[i] = a[i] + np.arange(base**exponent)
        return out

    args = {"a": np.arange(5.0), "base": 3, "exponent": 4}
    assert_matches_interpreter(outer_sums, *args.values())
    body = pipelines.optimize_function(
        lower_python_function(outer_sums, args, math="default").function, Target(Machine())
    ).body
    assert not any(
        stride.children for s in walk_statements(body) if isinstance(s, Alloc) for stride in s.buffer.strides
    )


def gram_matrices(A, Z):
    return A @ A.T, np.dot(A.T, A), np.einsum("ik,jk->ij", A[1:], A[:-1]), Z @ Z.T, Z @ Z.conj().T


def test_a_gram_matrix_computes_one_triangle():
    A, Z = np.random.default_rng(0).random((2, 37, 45))
    assert_matches_interpreter(gram_matrices, A, Z + 1j * A)
    assert_matches_interpreter(lambda A: A @ A.T, A[:, :0])
    kernel = polyopt.jit(lambda A: A @ A.T)
    assert "range(_i + 1)" in str(kernel.program(A))
    assert "range(_i + 1)" not in str(kernel.program(np.ones((400, 9))))
