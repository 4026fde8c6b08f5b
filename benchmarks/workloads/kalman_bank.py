"""A bank of Kalman filters with runtime state size and sequential scalar updates (explicit loops, small matrices)."""

import numpy as np


def kernel(observations, F, H, process_noise, sensor_variance):
    track_count, step_count, m = observations.shape
    n = F.shape[0]
    states = np.zeros((track_count, n))
    covariances = np.zeros((track_count, n, n))
    chi_square = np.zeros(track_count)
    predicted = np.empty(n)
    FP = np.empty((n, n))
    PH = np.empty(n)
    for track in range(track_count):
        x = states[track]
        P = covariances[track]
        for i in range(n):
            P[i, i] = 10.0
        for t in range(step_count):
            # Predict: x = F x, P = F P F' + Q.
            for i in range(n):
                predicted[i] = 0.0
                for k in range(n):
                    predicted[i] += F[i, k] * x[k]
            x[:] = predicted
            for i in range(n):
                for j in range(n):
                    total = 0.0
                    for k in range(n):
                        total += F[i, k] * P[k, j]
                    FP[i, j] = total
            for i in range(n):
                for j in range(n):
                    total = 0.0
                    for k in range(n):
                        total += FP[i, k] * F[j, k]
                    P[i, j] = total
                P[i, i] += process_noise[track]

            # Update with one independent sensor at a time.
            for sensor in range(m):
                innovation = observations[track, t, sensor]
                variance = sensor_variance[sensor]
                for i in range(n):
                    total = 0.0
                    for k in range(n):
                        total += P[i, k] * H[sensor, k]
                    PH[i] = total
                    innovation -= H[sensor, i] * x[i]
                    variance += H[sensor, i] * total
                for i in range(n):
                    gain = PH[i] / variance
                    x[i] += gain * innovation
                    for j in range(n):
                        P[i, j] -= gain * PH[j]
                chi_square[track] += innovation * innovation / variance
    return states, covariances, chi_square


def _make_inputs(rng, track_count, step_count, n, m):
    F = np.ascontiguousarray(0.97 * np.linalg.qr(rng.standard_normal((n, n)))[0])
    return (
        rng.standard_normal((track_count, step_count, m)),
        F,
        rng.standard_normal((m, n)),
        rng.uniform(0.01, 0.2, track_count),
        rng.uniform(0.5, 1.5, m),
    )


def small(rng):
    return _make_inputs(rng, 7, 19, 5, 3)


def large(rng):
    return _make_inputs(rng, 10_000, 200, 6, 3)


def peers():
    from functools import cache

    import numba as nb
    from llvmlite import ir
    from numba.extending import intrinsic

    @cache
    def compile_filter(n, m):
        # One SIMD lane per track. `state` rows: x, P (upper triangle used), chi-square, process noise, observations.
        chi_row, noise_row, observation_row = n + n * n, n + n * n + 1, n + n * n + 2

        @intrinsic
        def advance_tracks(typing_context, state, model):
            def generate_code(context, builder, signature, args):
                vector = ir.VectorType(ir.DoubleType(), 4)
                state, model = (
                    builder.bitcast(context.make_array(t)(context, builder, a).data, vector.as_pointer())
                    for t, a in zip(signature.args, args, strict=True)
                )
                fast = {"flags": ["contract", "nsz"]}

                def load_row(base, row):
                    return builder.load(builder.gep(base, [ir.IntType(64)(row)]), align=8)

                def store_row(row, value):
                    builder.store(value, builder.gep(state, [ir.IntType(64)(row)]), align=8)

                def add_products(total, left, right):
                    for a, b in zip(left, right, strict=True):
                        total = builder.fadd(total, builder.fmul(a, b, **fast), **fast)
                    return total

                def load_model_row(i):
                    return [load_row(model, i * n + k) for k in range(n)]

                def load_covariance_row(i):
                    return [load_row(state, n + min(i, k) * n + max(i, k)) for k in range(n)]

                zero = vector(None)
                x = [load_row(state, i) for i in range(n)]
                x = [add_products(zero, load_model_row(i), x) for i in range(n)]
                FP = [
                    [add_products(zero, load_model_row(i), load_covariance_row(j)) for j in range(n)] for i in range(n)
                ]
                for i in range(n):
                    store_row(i, x[i])
                    for j in range(i, n):
                        store_row(
                            n + i * n + j,
                            add_products(load_row(state, noise_row) if i == j else zero, FP[i], load_model_row(j)),
                        )
                for sensor in range(m):
                    h, x = load_model_row(n + sensor), [load_row(state, i) for i in range(n)]
                    PH = [add_products(zero, load_covariance_row(i), h) for i in range(n)]
                    inverse = builder.fdiv(
                        vector([1.0] * 4), add_products(load_row(model, (n + m) * n + sensor), h, PH)
                    )
                    innovation = builder.fsub(load_row(state, observation_row + sensor), add_products(zero, h, x))
                    scaled = builder.fmul(innovation, inverse)
                    store_row(chi_row, add_products(load_row(state, chi_row), [scaled], [innovation]))
                    for i in range(n):
                        store_row(i, add_products(x[i], [PH[i]], [scaled]))
                        negative_gain = builder.fneg(builder.fmul(PH[i], inverse))
                        for j in range(i, n):
                            store_row(
                                n + i * n + j, add_products(load_row(state, n + i * n + j), [negative_gain], [PH[j]])
                            )
                return context.get_dummy_value()

            return nb.void(state, model), generate_code

        @nb.njit(parallel=True, fastmath=True)
        def filter_tracks(observations, model, process_noise, states, covariances, chi_square):
            track_count, step_count, _ = observations.shape
            for block in nb.prange((track_count + 7) // 8):
                # Two groups of four tracks alternate, which overlaps their dependency chains.
                first = np.int64(block) * 8
                state = np.zeros((2, observation_row + m, 4))
                for lane in range(8):
                    state[lane // 4, noise_row, lane % 4] = process_noise[min(first + lane, track_count - 1)]
                    for i in range(n):
                        state[lane // 4, n + i * n + i, lane % 4] = 10.0
                for t in range(step_count):
                    for lane in range(8):
                        track = np.uint64(min(first + lane, track_count - 1))
                        for sensor in range(m):
                            state[lane // 4, observation_row + sensor, lane % 4] = observations[track, t, sensor]
                    for group in range(2):
                        advance_tracks(state[group], model)
                for lane in range(min(8, track_count - first)):
                    chi_square[first + lane] = state[lane // 4, chi_row, lane % 4]
                    for i in range(n):
                        states[first + lane, i] = state[lane // 4, i, lane % 4]
                        for j in range(n):
                            covariances[first + lane, i, j] = state[lane // 4, n + min(i, j) * n + max(i, j), lane % 4]

        return filter_tracks

    def run_tuned(observations, F, H, process_noise, sensor_variance):
        track_count, (m, n) = len(observations), H.shape
        model = np.repeat(np.concatenate([F.ravel(), H.ravel(), sensor_variance]), 4)
        results = np.empty((track_count, n)), np.empty((track_count, n, n)), np.empty(track_count)
        compile_filter(n, m)(observations, model, process_noise, *results)
        return results

    run_tuned(*_make_inputs(np.random.default_rng(0), 1, 1, 6, 3))  # compiles the specialization that `large` uses
    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
