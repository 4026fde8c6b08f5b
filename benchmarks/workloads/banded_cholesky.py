"""Cholesky of an SPD band matrix in LAPACK lower storage ab[i-j, j] (explicit loops, min/max bounds, raise)."""

import math


def kernel(ab):
    bandwidth = ab.shape[0] - 1
    n = ab.shape[1]
    L = ab.copy()
    for j in range(n):
        for i in range(j, min(n, j + bandwidth + 1)):
            s = L[i - j, j]
            for k in range(max(0, i - bandwidth), j):
                s -= L[i - k, k] * L[j - k, k]
            if i == j:
                if s <= 0.0:
                    raise ValueError("matrix is not positive definite")
                L[0, j] = math.sqrt(s)
            else:
                L[i - j, j] = s / L[0, j]
    return L


def _make_inputs(rng, n, bandwidth):
    ab = -rng.uniform(0.1, 1, (bandwidth + 1, n))
    ab[0] = 2 * bandwidth + 1 + rng.random(n)
    return (ab,)


def small(rng):
    return _make_inputs(rng, 157, 13)


def large(rng):
    return _make_inputs(rng, 30_000, 150)


def peers():
    import numba as nb
    from scipy.linalg import cholesky_banded

    def run_tuned(ab):
        return cholesky_banded(ab, lower=True, check_finite=False)

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
