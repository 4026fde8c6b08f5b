"""D2Q9 BGK lattice Boltzmann, periodic, with bounce-back on a boolean obstacle mask (array style)."""

import numpy as np

CX = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
CY = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
W = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)
OPPOSITE = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])


def compute_equilibrium(rho, ux, uy):
    cu = 3.0 * (CX[:, None, None] * ux + CY[:, None, None] * uy)
    return W[:, None, None] * rho * (1.0 + cu + 0.5 * cu**2 - 1.5 * (ux**2 + uy**2))


def kernel(f, solid, step_count, omega=1.2):
    for _ in range(step_count):
        rho = f.sum(axis=0)
        ux = (f[1] + f[5] + f[8] - f[3] - f[6] - f[7]) / rho
        uy = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) / rho
        post_collision = f - omega * (f - compute_equilibrium(rho, ux, uy))
        for q in range(9):
            post_collision[q, solid] = f[OPPOSITE[q], solid]
        for q in range(9):
            f[q] = np.roll(post_collision[q], (CY[q], CX[q]), axis=(0, 1))
    return f


def _make_inputs(rng, ny, nx, step_count):
    y, x = np.ogrid[:ny, :nx]
    solid = (y - ny // 2) ** 2 + (x - nx // 4) ** 2 < (ny // 7) ** 2
    return (
        compute_equilibrium(rng.uniform(0.99, 1.01, (ny, nx)), np.full((ny, nx), 0.05), np.zeros((ny, nx))),
        solid,
        step_count,
    )


def small(rng):
    return _make_inputs(rng, 29, 47, 11)


def large(rng):
    return _make_inputs(rng, 400, 1000, 40)


def peers():
    import numba as nb

    @nb.njit(parallel=True, fastmath=True, error_model="numpy")
    def advance_step(f, g, solid, omega):
        _, ny, nx = f.shape
        for yy in nb.prange(ny):
            y = np.int64(yy)
            rho, ux, uy = np.empty(nx), np.empty(nx), np.empty(nx)
            row = np.empty(nx + 2)
            for x in range(nx):
                r = (
                    f[0, y, x]
                    + f[1, y, x]
                    + f[2, y, x]
                    + f[3, y, x]
                    + f[4, y, x]
                    + f[5, y, x]
                    + f[6, y, x]
                    + f[7, y, x]
                    + f[8, y, x]
                )
                rho[x] = r
                ux[x] = (f[1, y, x] + f[5, y, x] + f[8, y, x] - f[3, y, x] - f[6, y, x] - f[7, y, x]) / r
                uy[x] = (f[2, y, x] + f[5, y, x] + f[6, y, x] - f[4, y, x] - f[7, y, x] - f[8, y, x]) / r
            for q in range(9):
                a, b, s = f[q, y], f[OPPOSITE[q], y], solid[y]
                cx, cy, w = 3.0 * CX[q], 3.0 * CY[q], W[q]
                for x in range(nx):
                    cu = cx * ux[x] + cy * uy[x]
                    eq = w * rho[x] * (1.0 + cu + 0.5 * cu * cu - 1.5 * (ux[x] * ux[x] + uy[x] * uy[x]))
                    p, o = a[x] - omega * (a[x] - eq), b[x]
                    row[x + 1] = o if s[x] else p
                row[0], row[nx + 1] = row[nx], row[1]
                dst, src = g[q, (y + CY[q]) % ny], row[1 - CX[q] :]
                for x in range(nx):
                    dst[x] = src[x]

    def run_tuned(f, solid, step_count, omega=1.2):
        a, b = f, np.empty_like(f)
        for _ in range(step_count):
            advance_step(a, b, solid, omega)
            a, b = b, a
        if a is not f:
            f[:] = a
        return f

    # no "numba" peer: njit does not support np.roll(axis=)
    return {"numpy": kernel, "numba-tuned": run_tuned}
