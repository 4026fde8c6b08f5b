"""Differential tests of every library entry against NumPy. The expressions use the names in `lowering.SAMPLES`."""

import cmath
from pathlib import Path

import numpy as np
import pytest
from support.lowering import assert_lowering_matches, create_kernel_from_source, wrap_in_function

from polyopt.frontend.python.library import reference
from polyopt.frontend.python.library.elementwise import SCIPY_SPECIAL_UFUNCS
from polyopt.frontend.python.semantics import ufunc_scalar

VALID_EXPRESSIONS = [
    "np.uint8(h), np.float32(point), np.float64(s), np.bool(point), np.copy(h), h.copy(), np.kron(h, s), np.tri(k, n)",
    "np.bitwise_count(q), np.bitwise_count(I), np.bitwise_count(m), np.bitwise_count(b.astype(np.int8))",
    "np.ix_(j, i[::-2]), A[np.ix_(j, np.arange(n))]",
    "point.sum(keepdims=True), np.argmin(h, keepdims=True), np.pad(v, h, constant_values=point), np.transpose(h), "
    "np.squeeze(s), np.reshape(h, ()), np.flip(point), np.transpose(x), np.append(j, 300), "
    "s.view(), point.squeeze(0)",
    # Elementwise functions
    "v + i, f * 2.5, f * x, f * s, f + h, b + 1, b * i, m + m, m * 2, "
    "I // 4, I % -3, q + b, q + i, z * f, Z + x, -I, ~m",
    "v < x, b < 300, b == -1, q > i, q == -1, q < 2**63 + 1, i != 0, f == 0.3, z == z, m == True, i < big, b >= k",
    "v**2, w**0.5, w**-1, w**x, i**2, i**3, f**3, 2**w, z**2, z**-3, z**x, z**z, w**n, m**2, v[0] ** 2, w[0] ** 0.5",
    "b << 1, i >> 1, i & 6, b | i, i ^ j[0], m & (v > 0), m | ~m, m ^ m, 1 << j, h << 3, np.invert(b)",
    "np.where(m, v, 0), np.where(m, 1, 2.5), np.where(M, v, A), np.where(i, f, x), "
    "np.where(m, z, 1), np.where(True, 1, 2)",
    "np.where(M), np.nonzero(i), np.flatnonzero(M), (v > 0).nonzero()",
    "np.clip(v, -0.5, 0.5), np.clip(i, 0, None), b.clip(-5, 300), np.clip(A, v, w), np.clip(odd, 0, 1), v.clip(max=x)",
    "v.astype(np.int32), i.astype('f4'), v.astype(bool), m.astype(float), i.astype(np.uint8), v.astype(complex)",
    "z.real, z.imag, v.real, v.imag, (z * 2).imag, z.conj(), v.conj(), np.angle(z), np.real(c), c.imag, x.real, n.imag",
    "np.round(v, 2), np.round(v * 100, -1), v.round(), np.round(i), np.round(z), np.divmod(i, 3), divmod(x, y)",
    "np.isclose(v, v + 1e-9), np.isclose(odd, odd), np.allclose(v, w), "
    "np.nan_to_num(odd), np.sinc(v), np.array_equal(v, v)",
    "np.add.outer(v, u), np.multiply.outer(A, j), np.maximum.outer(i, i), np.add(i, i, dtype=np.float32)",
    "np.exp(z), np.log(z), np.sqrt(z), np.sin(z), np.cos(z), np.sinh(z), np.cosh(z), abs(z), 1 / z, np.abs(Z), Z / Z.T",
    "np.add(v, 1, out=w), np.multiply(A, A, A), np.negative(u[::-1], out=u), np.sqrt(f, out=f, where=f > 0)",
    "np.add.at(v, i, 1.5), np.add.at(A, (j, j), u[:5]), np.maximum.at(w, i, v), "
    "np.negative.at(u, j), np.add.at(b, j, 100)",
    "np.copyto(v, w), np.copyto(A, 0, where=M), u.fill(2)",
    "np.sqrt(x), np.abs(k), np.maximum(n, x), np.exp(s), np.add(n, 1), np.sqrt(point), point + 1, np.floor(n)",
    # Reductions and scans
    "A.sum(), A.sum(0), A.sum(axis=-1), T.sum((0, 2)), T.sum(axis=(), keepdims=True), "
    "np.sum(T, 1, keepdims=True), np.sum(x)",
    "b.sum(), m.sum(), I.prod(0), z.sum(), z.prod(), Z.prod(1), i.sum(dtype=np.int8), "
    "v.sum(initial=2), empty.sum(0), sum(v), sum(b)",
    "A.max(), A.min(1), odd.max(), b.min(), m.max(), np.ptp(A, 0), empty.max(initial=1), "
    "empty.max(1), np.nanmax(odd), np.nansum(odd[:1])",
    "A.argmax(), A.argmin(0), I.argmax(1), odd.argmin(), m.argmin(), "
    "T.argmax(1, keepdims=True), F.argmin(), (A * odd).argmax(1)",
    "M.any(), M.all(0), v.all(), empty.any(), np.count_nonzero(i), "
    "np.count_nonzero(I, axis=1), any(m), all(m), max(v), min(odd)",
    "np.add.reduce(A), np.maximum.reduce(A, 1), np.logical_xor.reduce(m), "
    "np.bitwise_or.reduce(b), np.bitwise_and.reduce(i)",
    "v.cumsum(), A.cumsum(), A.cumsum(0), b.cumsum(), z.cumprod(), "
    "np.maximum.accumulate(A, 1), empty.cumsum(0), m.cumsum()",
    "A.mean(), I.mean(1), f.mean(), z.mean(), A.var(0), A.std(ddof=1), z.var(), "
    "T.std((1, 2), keepdims=True), (A * 2).var(), m.mean()",
    "np.average(v), np.average(v, weights=w), np.average(A, 1, w), np.cov(A), "
    "np.cov(A, rowvar=False, bias=True), np.cov(v), np.corrcoef(A)",
    "np.linalg.norm(A), np.linalg.norm(z), np.linalg.norm(A, axis=1, keepdims=True), "
    "np.linalg.norm(i, 1), np.linalg.norm(v, np.inf)",
    "np.linalg.norm(v, 3), np.linalg.norm(v, 0), np.linalg.norm(A, 'fro'), "
    "np.linalg.norm(f, -np.inf), np.linalg.norm(T, axis=(1, 2))",
    "np.bincount(j), np.bincount(j, u[:5], 8), np.bincount(b[:0]), np.histogram(A, n), "
    "np.histogram(v, 4, (-1, 1), weights=w), np.histogram(i)",
    "point.sum(0), v[0].argmin(-1), np.repeat(x, n, 0), np.cumsum(x, 0), np.max(x, -1)",
    # Products
    "A @ B, A @ v, v @ B, v @ w, T @ B, S[:2, :5] @ T, T @ T.mT, I @ i, "
    "M @ m, Z @ z, F @ B, R @ B, f @ v, T[:1] @ T.mT",
    "np.dot(A, B), A.dot(v), np.dot(x, v), np.dot(T, T.mT), np.inner(A, T), "
    "np.vdot(z, z), np.vdot(A, B[:, :5]), np.outer(A, j)",
    "np.tensordot(T, A), np.tensordot(A, B, 1), np.tensordot(T, B, ([2], [0])), "
    "np.tensordot(v, w, 0), np.tensordot(v, w, 1)",
    "np.einsum('ij,jk', A, B), np.einsum('ii', S), np.einsum('ii->i', S), "
    "np.einsum('ij->ji', A), np.einsum('...j,j', T, v)",
    "np.einsum('ij,jk,kl,l->i', A, B, S, S[0], optimize=True), "
    "np.einsum('i,j->ij', v, j), np.einsum('ij,ij->i', A, A[:1])",
    "np.trace(S), A.trace(1), T.trace(0, 1, 2), np.cross(P, P[::-1]), "
    "np.cross(P[0], P), np.kron(P, S[:2, :2]), np.kron(v, j)",
    *(f"np.convolve(u, v[:4], {m!r}), np.convolve(j[:4], v, {m!r}), np.correlate(u, z[:4], {m!r}), "
      f"np.correlate(z[:4], u, {m!r}), np.correlate(j, u, {m!r})"
      for m in ("full", "same", "valid")),
    # New arrays
    "np.zeros(n), np.ones((n, 2), int), np.full([2, n], x), np.full(7, v), "
    "np.zeros_like(I), np.ones_like(v, dtype=bool), np.zeros(())",
    "np.full_like(i, 2.7), np.empty((0, n)), np.empty_like(empty), np.zeros(j[1], np.complex64), "
    "np.zeros(A.shape + (2,)), np.zeros(j[:2])",
    "np.array([1, 2.5]), np.array([[n, 2], [3, k]], 'f4'), np.array([v, w]), np.array(v), "
    "np.asarray(v), np.array(x), np.array([]), np.array(range(n))",
    "A.copy(), np.copy(F), np.ascontiguousarray(A), np.ascontiguousarray(F), "
    "np.asarray(i, float), np.array([s, s]), np.array([True, m[0]])",
    "np.arange(n), np.arange(k, 9, n), np.arange(5, 0, k), np.arange(0, 1, 0.1), "
    "np.arange(x), np.arange(n, dtype='f4'), np.arange(k)",
    "np.linspace(0, 1), np.linspace(y, x, n), np.linspace(0, 1, 4, False), np.linspace(1, 2, 1), "
    "np.linspace(0, 9, 4, dtype=int), np.linspace(s, 1, 3)",
    "np.eye(n), np.eye(n, 4, 1, int), np.identity(2), np.tri(n), np.meshgrid(v, j), "
    "np.meshgrid(v, j, u, indexing='ij', sparse=True)",
    "np.mgrid[0:n, k:2], np.mgrid[:n], np.mgrid[0:1:5j, 0:2], np.ogrid[:n, :2], np.indices((2, n))",
    "np.float32(x), np.int8(n), np.uint8(h), np.int32(x), np.bool_(y), np.complex64(c), "
    "np.float64(i), v.dtype.type(1), np.int64()",
    "np.finfo(f.dtype).eps, np.iinfo(np.int32).max, v.dtype == np.float64, "
    "f.dtype.itemsize, np.zeros(1, np.result_type(f, x))",
    # Shapes and views
    "A.shape, A.size, A.ndim, np.shape(x), len(A), v[m].shape, len(A[M]), "
    "A[M].size, A.itemsize, point.item(), b[:1].item()",
    "A.T, T.transpose(1, 0, 2), T.transpose((2, 0, 1)), np.transpose(T), "
    "T.swapaxes(0, -1), np.moveaxis(T, 0, -1), A.view()",
    "u.reshape(3, 4), u.reshape(n, -1), u.reshape(-1, 2, 2), A.reshape(-1), "
    "T.reshape(10, 7), A.reshape(7, 5), A.reshape(5, 1, 7)",
    "F.reshape(-1), R.reshape(7, 5), u[::2].reshape(2, 3), T[:, :, ::2].reshape(10, -1), "
    "T[:, :2].reshape(4, 7), (A + 1).reshape(35), empty.reshape(3, 0)",
    "A.ravel(), F.ravel(), u[::2].ravel(), A.flatten(), z[:6].reshape(2, 3), "
    "Z.ravel(), point.ravel(), v[:1].reshape(())",
    "A[:1].squeeze(), A[:, :1].squeeze(1), np.expand_dims(A, (0, 2)), np.atleast_2d(v), "
    "np.atleast_1d(x), np.broadcast_to(v, (n, 7))",
    "np.flip(A), np.flip(T, (0, 2)), np.flipud(A), np.fliplr(A), np.diag(S), np.diag(A, k), "
    "np.diag(v, 1), T.diagonal(n, 1, 2), np.diag(A, 9)",
    "np.triu(A), np.tril(A, k), np.triu(T, 1), np.tril(v), np.triu(Z), np.fill_diagonal(S, 0)",
    "np.lib.stride_tricks.sliding_window_view(u, n), np.lib.stride_tricks.sliding_window_view(A, (2, 3)).sum((2, 3))",
    "np.take(v, i), A.take(j, 1), np.take(A, 8), np.take(A, 1, 0), np.take_along_axis(A, A.argmax(1)[:, None], 1)",
    # Joining, shifting and repeating
    "np.concatenate([v, j]), np.concatenate((A, F), 1), np.concatenate([A, v], None), "
    "np.concatenate(([0], v)), np.append(v, x)",
    "np.stack([v, w]), np.stack((A, F), -1), np.hstack([v, x]), np.hstack([A, P]), "
    "np.vstack([A, v]), np.column_stack([j, P]), np.dstack([v, w])",
    "np.split(u, 3), np.split(A, [2, n], 1), np.diff(v), np.diff(A, 2, 0), np.diff(m), "
    "np.diff(v[:0]), np.gradient(v, x), np.gradient(I)",
    "np.roll(v, 1), np.roll(v, k), np.roll(v, 30), np.roll(A, 4), np.roll(A, (1, -1), (0, 1)), "
    "np.roll(A, i[1], 1), np.roll(empty, 1, 0)",
    "np.pad(v, 2), np.pad(A, ((1, 0), (n, 2)), constant_values=((1, 2), (3, 4))), "
    "np.pad(I, (1, 2)), np.pad(z, 1, constant_values=1j)",
    *(f"np.pad(A, (2, n), {mode!r}), np.pad(j, (11, 13), {mode!r}), np.pad(v[:1], 2, {mode!r})"
      for mode in ("edge", "wrap", "reflect", "symmetric")),
    "np.repeat(v, 2), A.repeat(n, 0), A.repeat(n), np.repeat(A, j, 0), "
    "np.repeat(v, 0), np.tile(v, 2), np.tile(A, (n, 1, 2))",
    # Searching and interpolation
    "np.searchsorted(w.cumsum(), A * 5), np.searchsorted(np.arange(9), i, 'right'), w.cumsum().searchsorted(odd)",
    "np.interp(A, w.cumsum() - 3, v), np.interp(odd, np.arange(7), v, k, n), np.interp(x, [0, 2], [1, 3]), "
    "np.interp(odd, [1], [2]), np.interp(np.arange(8), np.arange(7), odd), np.searchsorted(w[:0], x)",
    "np.argwhere(M), np.unravel_index(T.argmax(), T.shape), np.unravel_index(j, (2, n)), A[np.ix_(j, i)]",
    "np.trapezoid(v), np.trapezoid(A, w), np.trapezoid(B, w, axis=0), np.trapezoid(A, dx=x), np.polyval(v, A)",
    "np.rot90(A), np.rot90(T, n), np.vecdot(Z, z), math.factorial(n), math.comb(5, n), sum(v * v for v in v)",
    # Subscripts
    "A[1], A[-1, k], A[..., n], A[None, 1:, None], A[::-1, ::k], A[k:n], A[9:], "
    "v[h], T[1][2][3], point[()], point[...], v[np.s_[1:]]",
    "v[i], A[j], A[:, i], A[j, j], A[j[:, None], i], T[1, :, j], T[:, j, j], "
    "T[[0, 1], :, [2, 3]], v[I % 7], v[[]], A[j, 1:3], T[1, j, None, j]",
    "v[m], A[M], A[:, m], T[:, M], B[m], B[m, 1], B[m, j[:4]], v[v > 9], "
    "(v * 2)[m] + w[m], v[m] * w[~m].sum(), A[M][1:]",
    "v[m].sum(), A[M].mean(), B[m].mean(0), B[m].sum(1), B[m].max(0, keepdims=True), "
    "A[M].std(), v[m].argmax(), v[m] @ w[m], A[M].min(keepdims=True)",
    "v[i] = w; A[j, j] = 0; A[:, i[:2]] = P[:, 1:]; T[1, :, j] = A[:, :5]; u[j] += 1; w[[0, 1]] = w[[1, 0]]; i[i] = 0",
    "v[m] = 0; A[M] = F[M] * 2; B[m] = B[0]; T[:, M] = 1; w[m] = u[:4]; S[S > 0] *= -1; "
    "u[u[::-1] > 0] = 5; z[m] = z[m] ** 2; f[m] = f[::-1][m]",
    "v[:] = 1, 2, 3, 4, 5, 6, 7; A[0] = T[:1, 0]; i[:] = w; b[0] = x; z.real = w; "
    "z.imag[1:] = 0; point[...] = 1; m[:] = i; Z[0] = z",
    # Python's numbers
    "n + k, n * k, n // k, n % k, n / k, n**2, n**k, 2**n, -n, abs(k), ~n, n << 2, k >> 1, "
    "n & k, n | 4, n ^ 1, True + True, n < x, big == float(big)",
    "x + n, x // y, x % y, x**y, y**x, y**n, abs(c), c * c, c / x, c**2, c + s, -c, c == x, n + s, "
    "h + n, h / 2, h * x, c.conjugate(), big + 1 > float(big)",
    "int(x), int(y), int(v[0]), float(n), bool(y), complex(x, n), round(x), round(2.5), "
    "round(v[0], 1), pow(n, 2), float('inf'), int(m[0])",
    "min(n, k), max(n, x, y), max(v[0], 0), int(min(b[4], 300)), int(max(-1, b[0])), max((n, k)), "
    "min(odd[0], 1.0), min(1.0, odd[0]), float(max(f[0] - 9, 0.1))",
    "math.sqrt(x), math.exp(y), math.log(x), math.log(8, 2), math.sin(n), math.atan2(x, y), "
    "math.hypot(x, y), math.floor(y), math.ceil(x)",
    "math.pow(x, y), math.fabs(k), math.erf(x), math.gamma(x), math.lgamma(y), "
    "math.fmod(x, y), math.isnan(odd[0]), math.radians(n), math.pi",
    "math.isqrt(big - 1), math.gcd(n * 4, k), math.prod(A.shape), math.acosh(x), "
    "cmath.exp(c), cmath.sqrt(c), cmath.phase(c)",
    "isinstance(x, float), isinstance(v, (int, np.ndarray)), np.isscalar(n), "
    "np.iscomplexobj(z), n in (1, 3), k not in range(n), v is None",
    "tuple(range(3)), [2 * e for e in (n, k)], (n, k)[::-1], (1, 2.5)[j[0]], (n,) * 2 + (x,), "
    "A.shape == (5, 7), len(range(k, n)), 1 < n <= 3",
    "sum(e * e for e in v if e > 0), sum([n, x]), any(e > 1 for e in w), "
    "all(p < r for p, r in zip(v, w)), n and x, zero or k, not x",
]  # fmt: skip

RAISING_EXPRESSIONS = [
    "v + u", "A @ A", "v[7]", "A[0, 0, 0]", "v[x]", "v[i * 2]", "A[m]", "v[j, j]", "A[j, i]", "v[::zero]", "A.sum(2)",
    "empty.max(0)", "empty.argmin()", "v[v > 9].max()", "u.reshape(5, -1)", "u.reshape(n, n)", "np.zeros(k)",
    "np.zeros(x)", "b + 300", "b[0] = k", "i[0] = odd[0]", "I[0] = 1e9", "v[0] = c", "v[0] = w", "v[:] = u",
    "v[m] = w", "i += x", "i[j] += x", "m - m", "v & v", "i**k", "i**i", "np.concatenate([A, B])",
    "np.broadcast_to(v, (2, 7))[0] = 1", "bool(v)", "len(x)", "p, r = v", "n // zero", "x / zero", "x % 0.0",
    "zero**k", "n << k", "int(odd[0])", "int(odd[1])", "math.sqrt(y)", "math.log(zero)", "math.exp(1e3 * x)",
    "(x * 1e200) ** 2", "x & 1", "c < c", "np.bincount(i)", "np.einsum('ij,jk', A, A)", "x.shape", "A.squeeze(0)",
    "(n, k)[n]", "range(1, 5, zero)", "max(v[:0])",
    "v[np.arange(n) + 7]", "np.where(m, b, k)", "math.trunc(s)", "round(point)", "i ** np.full(7, -1)",
]  # fmt: skip


@pytest.mark.parametrize("text", VALID_EXPRESSIONS, ids=lambda text: text[:40])
def test_valid_expression_matches_numpy(text):
    (result,) = assert_lowering_matches(wrap_in_function(text), namespace={"cmath": cmath})
    assert not isinstance(result, Exception)


@pytest.mark.parametrize("text", RAISING_EXPRESSIONS)
def test_invalid_expression_raises_like_numpy(text):
    (result,) = assert_lowering_matches(wrap_in_function(text))
    assert isinstance(result, Exception)


def _generate_ufunc_calls(operands):
    for name in sorted(set(ufunc_scalar.NAMES) - set(SCIPY_SPECIAL_UFUNCS)):
        ufunc = getattr(np, name)
        try:
            dtypes = ufunc.resolve_dtypes((*(operand.dtype for operand in operands[: ufunc.nin]), None))
        except TypeError:
            continue
        if np.float16 not in dtypes and (dtypes[0].kind == "f" or name not in ("power", "reciprocal")):
            yield f"np.{name}({', '.join('ab'[: ufunc.nin])})"


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u1", "?"])
def test_every_ufunc_matches_numpy_on_edge_values(dtype):
    corners = [np.nan, np.inf, -np.inf, 0.5, -2.5, 1e-30] if dtype[0] == "f" else [-128, 127, 64]
    values = np.array([0, 1, -1, 2, 7, *corners]).astype(dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    assert_lowering_matches(f"def every(a, b): return {', '.join(_generate_ufunc_calls((a, b)))}", (a, b))


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[3] / "docs/numpy.md").read_text() == reference.render_reference_page()


def test_scipy_special_functions_match_scipy():
    special = pytest.importorskip("scipy.special")
    assert_lowering_matches(
        wrap_in_function(", ".join(f"special.{name}({arg})" for name in SCIPY_SPECIAL_UFUNCS for arg in "vf")),
        namespace={"special": special},
    )


def test_negative_repeat_count_raises():
    calls = [(np.ones(shape), count) for count in (2, -1) for shape in ((0, 3), (2, 3), (2, 0))]
    results = assert_lowering_matches("def f(a, count): return np.repeat(a, count, 0)", *calls)
    assert all(isinstance(result, ValueError) for result in results[4:])


@pytest.mark.parametrize(
    "text",
    [
        "np.repeat(empty, -1)", "empty.repeat(int(i[1]), 0)", "np.repeat(empty, i[1:2], 0)",
        "np.add.outer(x, f), np.add.outer(b, n), np.add.outer(n, x)", "np.add.outer(b, k)",
        "np.add.at(q, j, 1), np.add.at(f, j, x)", "np.add.at(b, j, k)", "np.linspace(odd[4], odd[4], n)",
    ],
)  # fmt: skip
def test_version_dependent_behavior_matches_installed_numpy(text):
    assert_lowering_matches(wrap_in_function(text))


@pytest.mark.parametrize(
    "text",
    [
        "np.take(empty, i + 9, 1), np.take(empty, 7, 1), np.take(A[: j[3]], [9], 1)", "np.take(A[: j[0]], [9], 1)",
        "np.take(empty.T, [7], 0)", "np.clip(v, 1)", "np.clip(v, 0, 1, max=2)", "np.pad(b, 1, constant_values=-1)",
        "np.divmod(n, zero)", "np.power(i, i, out=i, where=i >= 0)", "np.add(v, 1, out=v, where=i)",
        "np.var(w + 1e8, dtype=np.float32), np.var(z, dtype=float)", "np.bincount(j, z[:5])",
        "np.einsum('i,j->i', b, b, out=i)", "np.concatenate((v, v), dtype=int)", "np.array(v, 'f4', copy=False)",
        "c = F.astype(float, order='C', copy=False); c[0, 0] = 7; F", "np.sum(empty, initial=None)", "v.imag[0] = 1",
        "np.ceil(300, dtype=np.int8), np.fmod(zero, n, dtype=np.uint64), np.einsum('i,i', v, w, optimize=True)",
    ],
)  # fmt: skip
def test_keywords_and_invalid_calls_match_numpy(text):
    assert_lowering_matches(wrap_in_function(text))


def test_search_in_unsorted_points_matches_numpy():
    rng = np.random.default_rng(0)
    calls = []
    for point_count in (2, 3, 4, 5, 6, 12, 40) * 10:
        points = rng.integers(0, 30, point_count).astype(float)
        points[[0, -1]] = rng.choice([0, 0, 0, 9, np.nan]), rng.choice([30, 30, 30, 9, np.nan])
        positions = rng.choice([*np.arange(-1, 32, 0.5), np.nan], 50)
        calls.append((positions, np.sort(points) if rng.random() < 0.2 else points, rng.random(point_count)))
    assert_lowering_matches("def f(x, xp, fp): return np.interp(x, xp, fp, -1, -2), np.interp(x[0], xp, fp)", *calls)
    assert_lowering_matches(
        "def f(x, xp, fp): return np.searchsorted(xp, x), xp.searchsorted(x, 'right'), xp[:0].searchsorted(x)", *calls
    )


@pytest.mark.parametrize(("dtype", "overflowing"), [("c16", 710.6), ("c8", 89.6)])
def test_complex_functions_match_numpy_on_special_values(dtype, overflowing):
    parts = [0.0, 1.0, -2.0, 1.57, overflowing, -overflowing, 3000.0, np.inf, -np.inf, np.nan]
    z = np.array([complex(real, imag) for real in parts for imag in parts], dtype)
    names = ["exp", "log", "sqrt", "sin", "cos", "sinh", "cosh"]
    kernel = create_kernel_from_source(f"def apply(z): return {', '.join(f'np.{name}(z)' for name in names)}")
    with np.errstate(all="ignore"):
        expected_results = kernel.py_func(z)
    for name, actual, expected in zip(names, kernel(z), expected_results, strict=True):
        has_sign = ~np.isnan(expected)  # C leaves the sign of an infinite part beside a NaN unspecified.
        for get_part in (np.real, np.imag):
            actual_part, expected_part = (np.where(has_sign, get_part(x), abs(get_part(x))) for x in (actual, expected))
            np.testing.assert_allclose(actual_part, expected_part, rtol=1e-5, atol=1e-30, err_msg=name)
