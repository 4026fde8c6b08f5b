"""All-pairs dynamic time warping within a Sakoe-Chiba band, in skewed storage cost[i, j - i] (explicit loops)."""

import math

import numpy as np


def compute_distance(a, b, window):
    n = len(a)
    # Cell (i, j) of the full table is stored in cost[i, j - i + window + 1].
    cost = np.full((n + 1, 2 * window + 3), np.inf)
    cost[0, window + 1] = 0.0
    for i in range(1, n + 1):
        for j in range(max(1, i - window), min(n, i + window) + 1):
            k = j - i + window + 1
            difference = a[i - 1] - b[j - 1]
            cost[i, k] = difference * difference + min(cost[i - 1, k], cost[i - 1, k + 1], cost[i, k - 1])
    return math.sqrt(cost[n, window + 1])


def kernel(queries, references, window):
    distances = np.empty((len(queries), len(references)))
    for q in range(len(queries)):
        for r in range(len(references)):
            distances[q, r] = compute_distance(queries[q], references[r], window)
    return distances


def _make_inputs(rng, query_count, reference_count, length, window):
    return (
        rng.standard_normal((query_count, length)).cumsum(axis=1),
        rng.standard_normal((reference_count, length)).cumsum(axis=1),
        window,
    )


def small(rng):
    return _make_inputs(rng, 3, 19, 41, 5)


def large(rng):
    return _make_inputs(rng, 80, 500, 300, 30)


def peers():
    import numba as nb
    from llvmlite import ir
    from numba.core import cgutils
    from numba.extending import intrinsic, register_jitable

    register_jitable(compute_distance)
    lane_count = 16

    @intrinsic
    def update_row(typing_context, cost, first_cell, block, first_sample, cell_count, value):
        """Update cell_count cells of a band row in place, with one reference per SIMD lane."""

        def generate_code(context, builder, signature, args):
            vector, one = ir.VectorType(ir.DoubleType(), lane_count), ir.IntType(64)(1)
            cost, block = (
                builder.gep(
                    builder.bitcast(
                        context.make_array(signature.args[i])(context, builder, args[i]).data, vector.as_pointer()
                    ),
                    [args[i + 1]],
                )
                for i in (0, 2)
            )
            lane = builder.insert_element(vector(None), args[5], ir.IntType(32)(0))
            value = builder.shuffle_vector(lane, lane, ir.VectorType(ir.IntType(32), lane_count)(None))
            left = cgutils.alloca_once_value(builder, vector([math.inf] * lane_count))
            diagonal = cgutils.alloca_once_value(builder, builder.load(cost, align=8))

            def select_minimum(a, b):
                return builder.select(builder.fcmp_ordered("<", a, b), a, b)

            with cgutils.for_range(builder, args[4]) as loop:
                above = builder.load(builder.gep(cost, [builder.add(loop.index, one)]), align=8)
                difference = builder.fsub(value, builder.load(builder.gep(block, [loop.index]), align=8))
                best = select_minimum(select_minimum(builder.load(diagonal), above), builder.load(left))
                total = builder.fadd(builder.fmul(difference, difference, flags=["contract"]), best, flags=["contract"])
                builder.store(total, builder.gep(cost, [loop.index]), align=8)
                builder.store(total, left)
                builder.store(above, diagonal)
            return context.get_dummy_value()

        return nb.void(cost, nb.int64, block, nb.int64, nb.int64, nb.float64), generate_code

    @nb.njit(parallel=True, fastmath={"contract"})
    def run_tuned(queries, references, window):
        reference_count, n = references.shape
        distances = np.empty((len(queries), reference_count))
        for block_index in nb.prange((reference_count + lane_count - 1) // lane_count):
            first = np.int64(block_index) * lane_count
            block, cost = np.empty((n, lane_count)), np.empty((2 * window + 2, lane_count))
            for lane in range(lane_count):
                for j in range(n):
                    block[j, lane] = references[min(first + lane, reference_count - 1), j]
            for q in range(len(queries)):
                for k in range(2 * window + 2):
                    for lane in range(lane_count):
                        cost[k, lane] = 0.0 if k == window else np.inf
                for i in range(n):
                    start, stop = max(0, i - window), min(n, i + window + 1)
                    update_row(cost, start - i + window, block, start, stop - start, queries[q, i])
                for lane in range(min(lane_count, reference_count - first)):
                    distances[q, first + lane] = math.sqrt(cost[window, lane])
        return distances

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
