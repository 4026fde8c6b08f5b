"""Gray-Scott reaction-diffusion on a periodic grid with np.roll, updated in place (array style)."""

import numpy as np


def lap(a):
    return np.roll(a, 1, axis=0) + np.roll(a, -1, axis=0) + np.roll(a, 1, axis=1) + np.roll(a, -1, axis=1) - 4 * a


def kernel(u, v, steps, Du=0.16, Dv=0.08, F=0.035, k=0.06):
    for _ in range(steps):
        uvv = u * v**2
        u += Du * lap(u) - uvv + F * (1 - u)
        v += Dv * lap(v) + uvv - (F + k) * v
    return u, v


def small(rng):
    return rng.uniform(0.5, 1.0, (37, 53)), rng.uniform(0.1, 0.3, (37, 53)), 19


def large(rng):
    return rng.uniform(0.5, 1.0, (1000, 1000)), rng.uniform(0.1, 0.3, (1000, 1000)), 100


def peers():
    import numba as nb

    @nb.njit(inline="always")
    def update_cell(u, v, un, vn, i, im, ip, j, jm, jp, Du, Dv, F, k):
        a, b = u[i, j], v[i, j]
        r = a * b * b
        un[i, j] = a + Du * (u[im, j] + u[ip, j] + u[i, jm] + u[i, jp] - 4 * a) - r + F * (1 - a)
        vn[i, j] = b + Dv * (v[im, j] + v[ip, j] + v[i, jm] + v[i, jp] - 4 * b) + r - (F + k) * b

    @nb.njit(parallel=True, fastmath=True)
    def advance_step(u, v, un, vn, Du, Dv, F, k):
        n, m = u.shape
        for ii in nb.prange(n):
            i = np.int64(ii)
            im, ip = (i - 1) % n, (i + 1) % n
            update_cell(u, v, un, vn, i, im, ip, 0, m - 1, 1, Du, Dv, F, k)
            for j in range(m - 2):
                update_cell(u, v, un, vn, i, im, ip, j + 1, j, j + 2, Du, Dv, F, k)
            update_cell(u, v, un, vn, i, im, ip, m - 1, m - 2, 0, Du, Dv, F, k)

    def run_tuned(u, v, steps, Du=0.16, Dv=0.08, F=0.035, k=0.06):
        a, b, c, d = u, v, np.empty_like(u), np.empty_like(v)
        for _ in range(steps):
            advance_step(a, b, c, d, Du, Dv, F, k)
            a, b, c, d = c, d, a, b
        if a is not u:
            u[:], v[:] = a, b
        return u, v

    # no "numba" peer: njit does not support np.roll(axis=)
    return {"numpy": kernel, "numba-tuned": run_tuned}
