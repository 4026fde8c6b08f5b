"""Lennard-Jones forces and energy with minimum image, cutoff and Newton's third law (explicit loops)."""

import numpy as np


def wrap(d, box):
    return d - box * round(d / box)


def kernel(pos, box, rcut=2.5, eps=1.0, sigma=1.0):
    n = pos.shape[0]
    force = np.zeros_like(pos)
    energy = 0.0
    for i in range(n - 1):
        for j in range(i + 1, n):
            dx = wrap(pos[i, 0] - pos[j, 0], box)
            dy = wrap(pos[i, 1] - pos[j, 1], box)
            dz = wrap(pos[i, 2] - pos[j, 2], box)
            r2 = dx * dx + dy * dy + dz * dz
            if r2 > rcut**2:
                continue
            s6 = (sigma**2 / r2) ** 3
            energy += 4 * eps * s6 * (s6 - 1)
            f = 24 * eps * s6 * (2 * s6 - 1) / r2
            force[i, 0] += f * dx
            force[i, 1] += f * dy
            force[i, 2] += f * dz
            force[j, 0] -= f * dx
            force[j, 1] -= f * dy
            force[j, 2] -= f * dz
    return force, energy


def _make_inputs(rng, c):
    grid = np.indices((c, c, c)).reshape(3, -1).T * 1.15
    return np.ascontiguousarray(grid + rng.uniform(-0.08, 0.08, grid.shape)), c * 1.15


def small(rng):
    return _make_inputs(rng, 5)


def large(rng):
    return _make_inputs(rng, 23)


def peers():
    import numba as nb
    from numba.extending import register_jitable

    register_jitable(wrap)

    @nb.njit(parallel=True, fastmath=True, error_model="numpy")
    def run_tuned(pos, box, rcut=2.5, eps=1.0, sigma=1.0):
        # same O(n^2) algorithm (no cell list): SoA, all pairs, branch-free
        n = len(pos)
        x, y, z = pos[:, 0].copy(), pos[:, 1].copy(), pos[:, 2].copy()
        force = np.empty((n, 3))
        energy, inv, rc2, s2 = 0.0, 1.0 / box, rcut * rcut, sigma * sigma
        for i in nb.prange(n):
            fx = fy = fz = e = 0.0
            xi, yi, zi = x[i], y[i], z[i]
            for j in range(n):
                dx, dy, dz = xi - x[j], yi - y[j], zi - z[j]
                dx -= box * np.rint(dx * inv)
                dy -= box * np.rint(dy * inv)
                dz -= box * np.rint(dz * inv)
                r2 = dx * dx + dy * dy + dz * dz
                q = 1.0 / r2 if (r2 <= rc2) & (r2 > 0.0) else 0.0
                s6 = (s2 * q) ** 3
                e += s6 * (s6 - 1)
                f = s6 * (2 * s6 - 1) * q
                fx += f * dx
                fy += f * dy
                fz += f * dz
            force[i, 0], force[i, 1], force[i, 2] = 24 * eps * fx, 24 * eps * fy, 24 * eps * fz
            energy += 2 * eps * e
        return force, energy

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
