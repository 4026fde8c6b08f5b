"""Min-plus (tropical) matrix product of two cost tables with inf for missing edges (explicit loops)."""

import numpy as np


def kernel(A, B):
    n, p = A.shape
    m = B.shape[1]
    assert B.shape[0] == p, "inner dimensions differ"
    C = np.empty((n, m), dtype=A.dtype)
    for i in range(n):
        for j in range(m):
            best = np.inf
            for k in range(p):
                d = A[i, k] + B[k, j]
                if d < best:
                    best = d
            C[i, j] = best
    return C


def _make_costs(rng, n, m):
    return np.where(rng.random((n, m)) < 0.2, np.inf, rng.uniform(1, 100, (n, m)))


def small(rng):
    return _make_costs(rng, 37, 43), _make_costs(rng, 43, 29)


def large(rng):
    return _make_costs(rng, 1100, 1000), _make_costs(rng, 1000, 1200)


def peers():
    import numba as nb

    @nb.njit(parallel=True, fastmath={"nnan", "nsz", "reassoc"})  # not True: the data holds inf
    def run_tuned(A, B):
        n, p = A.shape
        m = B.shape[1]
        C = np.full((n, m), np.inf)
        for b in nb.prange((n + 31) // 32):
            lo = np.int64(b) * 32
            for k in range(0, p, 4):
                k1, k2, k3 = min(k + 1, p - 1), min(k + 2, p - 1), min(k + 3, p - 1)
                b0, b1, b2, b3 = B[k], B[k1], B[k2], B[k3]
                for i in range(lo, min(lo + 32, n)):
                    a0, a1, a2, a3, c = A[i, k], A[i, k1], A[i, k2], A[i, k3], C[i]
                    for j in range(m):
                        c[j] = min(c[j], min(min(a0 + b0[j], a1 + b1[j]), min(a2 + b2[j], a3 + b3[j])))
        return C

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
