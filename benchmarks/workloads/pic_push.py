"""Periodic 2-D particle-in-cell steps: bilinear field gather, Boris push, charge deposit (explicit loops, scatter)."""

import math

import numpy as np


def kernel(position, velocity, Ex, Ey, step_count, Bz=0.6, dt=0.1, charge=-1.0):
    ny, nx = Ex.shape
    density = np.zeros((step_count, ny, nx))
    kinetic_energy = np.zeros(step_count)
    half_step = 0.5 * charge * dt
    t = half_step * Bz
    s = 2 * t / (1 + t * t)
    for step in range(step_count):
        for p in range(len(position)):
            x, y = position[p, 0], position[p, 1]
            j, i = math.floor(x), math.floor(y)
            fx, fy = x - j, y - i
            j0, j1, i0, i1 = j % nx, (j + 1) % nx, i % ny, (i + 1) % ny
            w00, w01, w10, w11 = (1 - fy) * (1 - fx), (1 - fy) * fx, fy * (1 - fx), fy * fx

            density[step, i0, j0] += charge * w00
            density[step, i0, j1] += charge * w01
            density[step, i1, j0] += charge * w10
            density[step, i1, j1] += charge * w11
            ex = w00 * Ex[i0, j0] + w01 * Ex[i0, j1] + w10 * Ex[i1, j0] + w11 * Ex[i1, j1]
            ey = w00 * Ey[i0, j0] + w01 * Ey[i0, j1] + w10 * Ey[i1, j0] + w11 * Ey[i1, j1]

            # Half acceleration, magnetic rotation, half acceleration.
            vx = velocity[p, 0] + half_step * ex
            vy = velocity[p, 1] + half_step * ey
            ux, uy = vx + t * vy, vy - t * vx
            vx += s * uy + half_step * ex
            vy += -s * ux + half_step * ey

            velocity[p, 0], velocity[p, 1] = vx, vy
            position[p, 0] = (x + dt * vx) % nx
            position[p, 1] = (y + dt * vy) % ny
            kinetic_energy[step] += 0.5 * (vx * vx + vy * vy)
    return density, kinetic_energy


def _make_inputs(rng, particle_count, ny, nx, step_count):
    return (
        rng.random((particle_count, 2)) * (nx, ny),
        2 * rng.standard_normal((particle_count, 2)),
        rng.standard_normal((ny, nx)),
        rng.standard_normal((ny, nx)),
        step_count,
    )


def small(rng):
    return _make_inputs(rng, 1237, 11, 17, 3)


def large(rng):
    return _make_inputs(rng, 2_000_000, 72, 120, 8)


def peers():
    import numba as nb
    from llvmlite import ir
    from numba.extending import intrinsic

    block_size = 256

    @intrinsic
    def gather_and_deposit(typing_context, nodes, sums, node, row_stride, fx, fy, field, particle):
        """Add bilinear weights to two node pairs of `sums`, and store the interpolated (Ex, Ey) pair in `field`."""

        def generate_code(context, builder, signature, args):
            pair, quad = (ir.VectorType(ir.DoubleType(), n) for n in (2, 4))
            nodes, sums, field = (
                context.make_array(signature.args[i])(context, builder, args[i]).data for i in (0, 1, 6)
            )
            fast = {"flags": ["contract"]}

            def select_lanes(value, lanes):
                return builder.shuffle_vector(value, value, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

            def broadcast_scalar(value, lane_count):
                return select_lanes(builder.insert_element(pair(None), value, ir.IntType(32)(0)), [0] * lane_count)

            def get_pointer(base, index, unit, vector):
                return builder.bitcast(
                    builder.gep(builder.bitcast(base, unit.as_pointer()), [index]), vector.as_pointer()
                )

            lower, upper = args[2], builder.add(args[2], args[3])
            a, b = (builder.load(get_pointer(nodes, index, pair, quad), align=8) for index in (lower, upper))
            column = builder.fadd(a, builder.fmul(broadcast_scalar(args[5], 4), builder.fsub(b, a), **fast), **fast)
            a, b, fx = select_lanes(column, [0, 1]), select_lanes(column, [2, 3]), broadcast_scalar(args[4], 2)
            builder.store(
                builder.fadd(a, builder.fmul(fx, builder.fsub(b, a), **fast), **fast),
                get_pointer(field, args[7], pair, pair),
                align=8,
            )
            wx = builder.fadd(pair([1.0, 0.0]), builder.fmul(fx, pair([-1.0, 1.0]), **fast), **fast)
            upper_weights = builder.fmul(wx, broadcast_scalar(args[5], 2))
            for index, weights in ((lower, builder.fsub(wx, upper_weights)), (upper, upper_weights)):
                pointer = get_pointer(sums, index, ir.DoubleType(), pair)
                builder.store(builder.fadd(builder.load(pointer, align=8), weights), pointer, align=8)
            return context.get_dummy_value()

        return nb.void(nodes, sums, nb.int64, nb.int64, nb.float64, nb.float64, field, nb.int64), generate_code

    @nb.njit(fastmath=True, error_model="numpy")
    def push_particles(position, velocity, nodes, sums, t, dt):
        # One SoA block of particles stays in L1 for all steps; `nodes` holds the field multiplied by half_step.
        step_count, ny, nx = sums.shape[0], sums.shape[1] - 2, sums.shape[2] - 2
        s = 2 * t / (1 + t * t)
        energy = np.zeros(step_count)
        state, field, indices = np.empty(6 * block_size), np.empty(2 * block_size), np.empty(block_size, np.int32)
        x, y, vx, vy, fx, fy = 0, block_size, 2 * block_size, 3 * block_size, 4 * block_size, 5 * block_size
        for first in range(0, len(position), 2 * block_size):
            r, v = position[first : first + 2 * block_size], velocity[first : first + 2 * block_size]
            count = min(len(r) // 2, block_size)
            for p in range(count):
                state[x + p], state[y + p], state[vx + p], state[vy + p] = (
                    r[2 * p],
                    r[2 * p + 1],
                    v[2 * p],
                    v[2 * p + 1],
                )
            for step in range(step_count):
                grid = sums[step]
                for p in range(count):
                    j, i = np.floor(state[x + p]), np.floor(state[y + p])
                    state[fx + p], state[fy + p] = state[x + p] - j, state[y + p] - i
                    indices[p] = np.int32(i * (nx + 2) + j)
                for p in range(count):
                    gather_and_deposit(nodes, grid, indices[p], nx + 2, state[fx + p], state[fy + p], field, p)
                total = 0.0
                for p in range(count):
                    ex, ey = field[2 * p], field[2 * p + 1]
                    a, b = state[vx + p] + ex, state[vy + p] + ey
                    a, b = a + s * (b - t * a) + ex, b - s * (a + t * b) + ey
                    state[vx + p], state[vy + p] = a, b
                    total += a * a + b * b
                    a, b = state[x + p] + dt * a, state[y + p] + dt * b
                    state[x + p] = max(a - nx * np.floor(a * (1 / nx)), 0.0)
                    state[y + p] = max(b - ny * np.floor(b * (1 / ny)), 0.0)
                energy[step] += 0.5 * total
            for p in range(count):
                r[2 * p], r[2 * p + 1] = state[x + p], state[y + p]
            for p in range(count):
                v[2 * p], v[2 * p + 1] = state[vx + p], state[vy + p]
        return energy

    @nb.njit(parallel=True, fastmath=True)
    def push_chunks(position, velocity, nodes, sums, energies, t, dt):
        particle_count, chunk_count = len(position) // 2, len(sums)
        for chunk in nb.prange(chunk_count):
            start = 2 * (np.int64(chunk) * particle_count // chunk_count)
            stop = 2 * ((np.int64(chunk) + 1) * particle_count // chunk_count)
            energies[chunk] = push_particles(position[start:stop], velocity[start:stop], nodes, sums[chunk], t, dt)

    def run_tuned(position, velocity, Ex, Ey, step_count, Bz=0.6, dt=0.1, charge=-1.0):
        ny, nx = Ex.shape
        half_step = 0.5 * charge * dt
        nodes = np.pad(half_step * np.stack([Ex, Ey], axis=-1), ((0, 2), (0, 2), (0, 0)), mode="wrap")
        sums, energies = np.zeros((2, step_count, ny + 2, nx + 2)), np.empty((2, step_count))
        push_chunks(position.reshape(-1), velocity.reshape(-1), nodes, sums, energies, half_step * Bz, dt)
        total = sums.sum(axis=0)
        total[:, :2] += total[:, ny:]
        total[:, :, :2] += total[:, :, nx:]
        return charge * total[:, :ny, :nx], energies.sum(axis=0)

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
