"""Thomas algorithm for a batch of tridiagonal systems, reusing one scratch row (explicit loops, row views)."""

import numpy as np


def thomas(a, b, c, d, x, w):
    n = len(d)
    w[0] = c[0] / b[0]
    x[0] = d[0] / b[0]
    for i in range(1, n):
        m = 1.0 / (b[i] - a[i] * w[i - 1])
        w[i] = c[i] * m
        x[i] = (d[i] - a[i] * x[i - 1]) * m
    for i in range(n - 2, -1, -1):
        x[i] -= w[i] * x[i + 1]


def kernel(lower, diag, upper, rhs):
    nsys, n = rhs.shape
    x = np.empty_like(rhs)
    scratch = np.empty(n)
    for s in range(nsys):
        thomas(lower[s], diag[s], upper[s], rhs[s], x[s], scratch)
    return x


def _make_inputs(rng, *s):
    return -rng.random(s), 2.5 + rng.random(s), -rng.random(s), 0.5 + rng.random(s)


def small(rng):
    return _make_inputs(rng, 53, 67)


def large(rng):
    return _make_inputs(rng, 50_000, 300)


def peers():
    import numba as nb
    from numba.extending import register_jitable

    register_jitable(thomas)
    solve = nb.njit(fastmath=True, error_model="numpy")(thomas)

    @nb.njit(parallel=True, fastmath=True)
    def solve_batch(lower, diag, upper, rhs, x):
        nsys, n = rhs.shape
        for b in nb.prange(16):
            w = np.empty(n)
            for s in range(b * nsys // 16, (b + 1) * nsys // 16):
                solve(lower[s], diag[s], upper[s], rhs[s], x[s], w)
        return x

    def run_tuned(lower, diag, upper, rhs):
        return solve_batch(lower, diag, upper, rhs, np.empty_like(rhs))

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
