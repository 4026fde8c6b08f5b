"""Red-black SOR for 2-D Poisson, in place, until the largest update is below tol (explicit loops, while)."""

import numpy as np


def kernel(u, f, h, max_sweeps, omega=1.7, tol=1e-12):
    n, m = u.shape
    sweeps = 0
    change = np.inf
    while sweeps < max_sweeps and change > tol:
        change = 0.0
        for colour in range(2):
            for i in range(1, n - 1):
                for j in range(1 + (i + colour) % 2, m - 1, 2):
                    gs = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + h * h * f[i, j])
                    d = omega * (gs - u[i, j])
                    u[i, j] += d
                    change = max(change, abs(d))
        sweeps += 1
    return sweeps, change


def small(rng):
    return rng.uniform(1, 2, (35, 47)), rng.random((35, 47)), 1 / 34, 13


def large(rng):
    return rng.uniform(1, 2, (1500, 1500)), rng.random((1500, 1500)), 1 / 1499, 50


def peers():
    import numba as nb

    @nb.njit(parallel=True, fastmath=True)
    def run_tuned(u, f, h, max_sweeps, omega=1.7, tol=1e-12):
        n, m = u.shape
        sweeps, change = 0, 1e300
        while sweeps < max_sweeps and change > tol:
            change = 0.0
            for colour in range(2):
                for ii in nb.prange(n - 2):
                    i = np.int64(ii) + 1
                    o = (i + colour) % 2
                    a, b, c, s = u[i - 1, o:], u[i, o:], u[i + 1, o:], f[i, o:]
                    big = 0.0
                    for k in range((m - 1 - o) // 2):
                        j = np.uint64(2 * k + 1)
                        d = omega * (
                            0.25 * (a[j] + c[j] + b[j - np.uint64(1)] + b[j + np.uint64(1)] + h * h * s[j]) - b[j]
                        )
                        b[j] += d
                        big = max(big, abs(d))
                    change = max(change, big)
            sweeps += 1
        return sweeps, change

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
