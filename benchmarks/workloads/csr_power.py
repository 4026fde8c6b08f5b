"""Power iteration on a CSR matrix: data-dependent row bounds and a gather (mixed: loops plus np.linalg.norm)."""

import numpy as np


def spmv(indptr, indices, data, x):
    y = np.zeros(len(indptr) - 1)
    for i in range(len(y)):
        for k in range(indptr[i], indptr[i + 1]):
            y[i] += data[k] * x[indices[k]]
    return y


def kernel(indptr, indices, data, iters=20):
    x = np.ones(len(indptr) - 1)
    lam = 0.0
    for _ in range(iters):
        y = spmv(indptr, indices, data, x)
        lam = np.linalg.norm(y)
        x = y / lam
    return lam, x


def _make_inputs(rng, n):
    counts = rng.integers(3, 30, n)
    indptr = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    cols = (np.repeat(np.arange(n), counts) + rng.integers(-2000, 2001, indptr[-1])) % n
    return indptr, cols.astype(np.int32), rng.uniform(0.1, 1, indptr[-1])


def small(rng):
    return _make_inputs(rng, 211)


def large(rng):
    return _make_inputs(rng, 400_000)


def peers():
    import numba as nb
    from numba.extending import register_jitable

    register_jitable(spmv)

    @nb.njit(parallel=True, fastmath=True)
    def run_tuned(indptr, indices, data, iters=20):
        n = len(indptr) - 1
        x, y = np.ones(n), np.empty(n)
        lam = 0.0
        for _ in range(iters):
            ss = 0.0
            for i in nb.prange(n):
                s = 0.0
                for k in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
                    s += data[k] * x[np.uint32(indices[k])]
                y[i] = s
                ss += s * s
            lam = np.sqrt(ss)
            for i in nb.prange(n):
                x[i] = y[i] / lam
        return lam, x

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
