"""Plain loop kernels, written from their mathematics. `INPUTS` builds each one's arguments for a size."""

import math

import numpy as np

INPUTS = {}


def register_inputs(small, large, build):
    def register_kernel(kernel):
        INPUTS[kernel] = small, large, build
        return kernel

    return register_kernel


def create_dominant_matrix(rng, n):
    """A symmetric, diagonally dominant matrix: safe to factor without pivoting."""
    a = rng.random((n, n))
    return a + a.T + 2 * n * np.eye(n)


@register_inputs(37, 701, lambda rng, n: (rng.random((n, n + 2)), rng.random((n + 2, n + 5)), np.zeros((n, n + 5))))
def matmul(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


@register_inputs(31, 800, lambda rng, n: (rng.random((n + 100, n)),))
def gram(X):
    samples, n = X.shape
    G = np.zeros((n, n))
    for a in range(n):
        for b in range(a + 1):
            for s in range(samples):
                G[a, b] += X[s, a] * X[s, b]
    return G


@register_inputs(33, 1000, lambda rng, n: (create_dominant_matrix(rng, n),))
def lu(A):
    n = A.shape[0]
    for p in range(n):
        for r in range(p + 1, n):
            A[r, p] /= A[p, p]
            for c in range(p + 1, n):
                A[r, c] -= A[r, p] * A[p, c]


@register_inputs(33, 1200, lambda rng, n: (create_dominant_matrix(rng, n),))
def cholesky(A):
    n = A.shape[0]
    L = np.zeros((n, n))
    for r in range(n):
        for c in range(r + 1):
            s = A[r, c]
            for p in range(c):
                s -= L[r, p] * L[c, p]
            L[r, c] = math.sqrt(s) if r == c else s / L[c, c]
    return L


@register_inputs(29, 700, lambda rng, n: (create_dominant_matrix(rng, n), rng.random((n, n + 50))))
def forward_substitution(L, B):
    for r in range(B.shape[0]):
        for c in range(B.shape[1]):
            for p in range(r):
                B[r, c] -= L[r, p] * B[p, c]
            B[r, c] /= L[r, r]


@register_inputs(19, 2000, lambda rng, n: (rng.random((n, 48)), rng.random((n + 7, 48))))
def distances(X, Y):
    D = np.empty((X.shape[0], Y.shape[0]))
    for i in range(X.shape[0]):
        for j in range(Y.shape[0]):
            total = 0.0
            for d in range(X.shape[1]):
                total += (X[i, d] - Y[j, d]) ** 2
            D[i, j] = math.sqrt(total)
    return D


@register_inputs(7, 58, lambda rng, n: (rng.random((2, n, n, n), np.float32), rng.random((n + 6, n, 3, 3), np.float32)))
def convolution(images, weights):
    batch, channels, height, width = images.shape
    filters, _, rows, columns = weights.shape
    out = np.zeros((batch, filters, height - rows + 1, width - columns + 1), np.float32)
    for b in range(batch):
        for f in range(filters):
            for y in range(height - rows + 1):
                for x in range(width - columns + 1):
                    for c in range(channels):
                        for dy in range(rows):
                            for dx in range(columns):
                                out[b, f, y, x] += images[b, c, y + dy, x + dx] * weights[f, c, dy, dx]
    return out


@register_inputs(41, 5000, lambda rng, n: (rng.random((n, n + 9)), rng.random(n + 9)))
def normal_equations(A, x):
    y = np.zeros(A.shape[1])
    for i in range(A.shape[0]):
        t = 0.0
        for j in range(A.shape[1]):
            t += A[i, j] * x[j]
        for j in range(A.shape[1]):
            y[j] += A[i, j] * t
    return y


@register_inputs(23, 1000, lambda rng, n: (rng.random((n, n)), rng.random((n, n)), n // 20))
def jacobi(u, v, steps):
    rows, columns = u.shape
    for _ in range(steps):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                u[i, j] = 0.25 * (v[i - 1, j] + v[i + 1, j] + v[i, j - 1] + v[i, j + 1])


@register_inputs(11, 160, lambda rng, n: (rng.random((n, n, n)), n // 4))
def diffusion3d(u, steps):
    v = u.copy()
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                    v[i, j, k] = 0.4 * u[i, j, k] + 0.1 * (around + u[i, j, k - 1] + u[i, j, k + 1])
        u, v = v, u
    return u


@register_inputs(23, 1000, lambda rng, n: (rng.random((n, n)), rng.random((n, n)), n // 50 + 2))
def gauss_seidel(u, f, sweeps):
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j])


@register_inputs(43, 4000, lambda rng, n: (rng.integers(0, 4, n), rng.integers(0, 4, n + 13)))
def edit_distance(a, b):
    D = np.empty((len(a) + 1, len(b) + 1), np.int32)
    for j in range(len(b) + 1):
        D[0, j] = j
    for i in range(1, len(a) + 1):
        D[i, 0] = i
        for j in range(1, len(b) + 1):
            D[i, j] = min(D[i - 1, j] + 1, D[i, j - 1] + 1, D[i - 1, j - 1] + (a[i - 1] != b[j - 1]))
    return D[len(a), len(b)]


@register_inputs(23, 700, lambda rng, n: (rng.uniform(1, 100, (n, n)),))
def shortest_paths(D):
    n = D.shape[0]
    for via in range(n):
        for i in range(n):
            for j in range(n):
                D[i, j] = min(D[i, j], D[i, via] + D[via, j])


@register_inputs(31, 3000, lambda rng, n: (rng.random((n, n + 5)), 0.3))
def smoothing(x, rate):
    for series in range(x.shape[0]):
        for t in range(1, x.shape[1]):
            x[series, t] = rate * x[series, t] + (1 - rate) * x[series, t - 1]


@register_inputs(31, 3000, lambda rng, n: (rng.random((n + 500, n)),))
def column_variances(X):
    samples, n = X.shape
    variances = np.empty(n)
    for j in range(n):
        mean = 0.0
        for i in range(samples):
            mean += X[i, j]
        mean /= samples
        spread = 0.0
        for i in range(samples):
            spread += (X[i, j] - mean) ** 2
        variances[j] = spread / samples
    return variances


@register_inputs(53, 4000, lambda rng, n: (rng.random(n), rng.random(n + 3), 0.1))
def kernel_density(points, samples, width):
    density = np.zeros(len(points))
    for i in range(len(points)):
        for s in range(len(samples)):
            density[i] += math.exp(-0.5 * ((points[i] - samples[s]) / width) ** 2)
    return density
