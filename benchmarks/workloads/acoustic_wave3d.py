"""3-D acoustic wave, 8th order in space, point source, rotating buffers (float32, slice style)."""

import numpy as np

COEF = (-205.0 / 72.0, 8.0 / 5.0, -1.0 / 5.0, 8.0 / 315.0, -1.0 / 560.0)
R = 4


def laplacian(u):
    nz, ny, nx = u.shape
    lap = 3.0 * COEF[0] * u[R:-R, R:-R, R:-R]
    for r in range(1, R + 1):
        lap += COEF[r] * (
            u[R + r : nz - R + r, R:-R, R:-R]
            + u[R - r : nz - R - r, R:-R, R:-R]
            + u[R:-R, R + r : ny - R + r, R:-R]
            + u[R:-R, R - r : ny - R - r, R:-R]
            + u[R:-R, R:-R, R + r : nx - R + r]
            + u[R:-R, R:-R, R - r : nx - R - r]
        )
    return lap


def kernel(vel, wavelet, src, dt=1e-3, h=10.0):
    sz, sy, sx = src
    prev = np.zeros_like(vel)
    cur = np.zeros_like(vel)
    c2 = (vel[R:-R, R:-R, R:-R] * (dt / h)) ** 2
    for t in range(len(wavelet)):
        prev[R:-R, R:-R, R:-R] = 2.0 * cur[R:-R, R:-R, R:-R] - prev[R:-R, R:-R, R:-R] + c2 * laplacian(cur)
        prev[sz, sy, sx] += wavelet[t]
        prev, cur = cur, prev
    return cur


def _make_inputs(rng, shape, nt):
    a = (np.pi * 0.08 * (np.arange(nt) - 10.0)) ** 2
    return (
        rng.uniform(2000, 3000, shape).astype(np.float32),
        ((1 - 2 * a) * np.exp(-a)).astype(np.float32),
        tuple(n // 2 for n in shape),
    )


def small(rng):
    return _make_inputs(rng, (21, 23, 27), 13)


def large(rng):
    return _make_inputs(rng, (160, 160, 192), 24)


def peers():
    import numba as nb
    from numba.extending import register_jitable

    register_jitable(laplacian)
    c0, c1, c2, c3, c4 = (np.float32(c) for c in COEF)

    @nb.njit(parallel=True, fastmath=True)
    def advance_step(p, u, vel, s):
        nz, ny, nx = u.shape
        for zz in nb.prange(nz - 8):
            z = np.int64(zz) + 4
            for y in range(4, ny - 4):
                for i in range(nx - 8):
                    x = i + 4
                    lap = (
                        np.float32(3) * c0 * u[z, y, x]
                        + c1
                        * (
                            u[z + 1, y, x]
                            + u[z - 1, y, x]
                            + u[z, y + 1, x]
                            + u[z, y - 1, x]
                            + u[z, y, i + 5]
                            + u[z, y, i + 3]
                        )
                        + c2
                        * (
                            u[z + 2, y, x]
                            + u[z - 2, y, x]
                            + u[z, y + 2, x]
                            + u[z, y - 2, x]
                            + u[z, y, i + 6]
                            + u[z, y, i + 2]
                        )
                        + c3
                        * (
                            u[z + 3, y, x]
                            + u[z - 3, y, x]
                            + u[z, y + 3, x]
                            + u[z, y - 3, x]
                            + u[z, y, i + 7]
                            + u[z, y, i + 1]
                        )
                        + c4
                        * (
                            u[z + 4, y, x]
                            + u[z - 4, y, x]
                            + u[z, y + 4, x]
                            + u[z, y - 4, x]
                            + u[z, y, i + 8]
                            + u[z, y, i]
                        )
                    )
                    c = vel[z, y, x] * s
                    p[z, y, x] = np.float32(2) * u[z, y, x] - p[z, y, x] + c * c * lap

    def run_tuned(vel, wavelet, src, dt=1e-3, h=10.0):
        prev, cur = np.zeros_like(vel), np.zeros_like(vel)
        for w in wavelet:
            advance_step(prev, cur, vel, np.float32(dt / h))
            prev[src] += w
            prev, cur = cur, prev
        return cur

    return {"numpy": kernel, "numba": nb.njit(kernel), "numba-tuned": run_tuned}
