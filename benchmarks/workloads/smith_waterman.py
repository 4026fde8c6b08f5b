"""Smith-Waterman local alignment score with affine gaps and a substitution table (explicit loops, int32)."""

import numpy as np


def kernel(a, b, subst, gap_open=5, gap_extend=1):
    n, m = len(a), len(b)
    H = np.zeros((n + 1, m + 1), dtype=np.int32)
    E = np.zeros((n + 1, m + 1), dtype=np.int32)
    F = np.zeros((n + 1, m + 1), dtype=np.int32)
    best = 0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            E[i, j] = max(E[i, j - 1] - gap_extend, H[i, j - 1] - gap_open)
            F[i, j] = max(F[i - 1, j] - gap_extend, H[i - 1, j] - gap_open)
            H[i, j] = max(0, H[i - 1, j - 1] + subst[a[i - 1], b[j - 1]], E[i, j], F[i, j])
            if H[i, j] > best:
                best = H[i, j]
    return best, H


def _make_inputs(rng, n, m):
    subst = (5 * np.eye(4) - 3).astype(np.int32)
    return rng.integers(0, 4, n, dtype=np.uint8), rng.integers(0, 4, m, dtype=np.uint8), subst


def small(rng):
    return _make_inputs(rng, 83, 109)


def large(rng):
    return _make_inputs(rng, 6000, 7000)


def peers():
    import numba as nb

    i32 = np.int32

    @nb.njit(fastmath=True)
    def fill_table(a, profile, H, go, ge):
        # rolling F, query profile; the vertical/diagonal part vectorizes, the horizontal gap is a scan
        m = profile.shape[1]
        F, T = np.zeros(m, np.int32), np.empty(m, np.int32)
        best = i32(0)
        for i in range(len(a)):
            up, cur, s = H[i], H[i + 1], profile[a[i]]
            for j in range(m):
                f = max(i32(F[j] - ge), i32(up[j + 1] - go))
                F[j] = f
                t = max(max(i32(up[j] + s[j]), f), i32(0))
                T[j] = t
                best = max(best, t)
            e, left, g = i32(0), i32(0), min(go, ge)
            for j in range(m):
                e = max(i32(e - g), i32(left - go))
                left = T[j]
                cur[j + 1] = max(left, e)
        return best

    def run_tuned(a, b, subst, gap_open=5, gap_extend=1):
        H = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int32)
        return fill_table(a, np.ascontiguousarray(subst[:, b]), H, i32(gap_open), i32(gap_extend)), H

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
