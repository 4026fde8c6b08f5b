"""Multilevel periodic 2-D Daubechies wavelet transform with global 8-tap filter tables (float32, slice style)."""

import numpy as np

LOW_PASS = np.array(
    [
        0.23037781330890,
        0.71484657055292,
        0.63088076792986,
        -0.02798376941686,
        -0.18703481171909,
        0.03084138183556,
        0.03288301166689,
        -0.01059740178507,
    ],
    dtype=np.float32,
)
HIGH_PASS = LOW_PASS[::-1] * np.array([1, -1] * 4, dtype=np.float32)


def transform_rows(x):
    row_count, n = x.shape
    extended = np.concatenate((x, x[:, : len(LOW_PASS) - 2]), axis=1)
    approximation = np.zeros((row_count, n // 2), dtype=x.dtype)
    detail = np.zeros((row_count, n // 2), dtype=x.dtype)
    for k in range(len(LOW_PASS)):
        samples = extended[:, k : k + n - 1 : 2]
        approximation += LOW_PASS[k] * samples
        detail += HIGH_PASS[k] * samples
    return np.concatenate((approximation, detail), axis=1)


def transform_columns(x):
    n, column_count = x.shape
    extended = np.concatenate((x, x[: len(LOW_PASS) - 2]), axis=0)
    approximation = np.zeros((n // 2, column_count), dtype=x.dtype)
    detail = np.zeros((n // 2, column_count), dtype=x.dtype)
    for k in range(len(LOW_PASS)):
        samples = extended[k : k + n - 1 : 2]
        approximation += LOW_PASS[k] * samples
        detail += HIGH_PASS[k] * samples
    return np.concatenate((approximation, detail), axis=0)


def kernel(image, level_count):
    coefficients = image.copy()
    height, width = image.shape
    for _ in range(level_count):
        coefficients[:height, :width] = transform_columns(transform_rows(coefficients[:height, :width]))
        height //= 2
        width //= 2
    return coefficients


def small(rng):
    return rng.standard_normal((8 * 7, 8 * 13), dtype=np.float32), 3


def large(rng):
    return rng.standard_normal((5600, 7200), dtype=np.float32), 4


def peers():
    import numba as nb

    f32 = np.float32

    @nb.njit(fastmath=True)
    def filter_columns(source, i, low, high):
        height, width = source.shape
        r0, r1, r2, r3 = source[i], source[i + 1], source[(i + 2) % height], source[(i + 3) % height]
        r4, r5, r6, r7 = (
            source[(i + 4) % height],
            source[(i + 5) % height],
            source[(i + 6) % height],
            source[(i + 7) % height],
        )
        for j in range(width):
            samples = (r0[j], r1[j], r2[j], r3[j], r4[j], r5[j], r6[j], r7[j])
            a = d = f32(0)
            for k in range(8):
                a += LOW_PASS[k] * samples[k]
                d += HIGH_PASS[k] * samples[k]
            low[j], high[j] = a, d

    @nb.njit(fastmath=True)
    def filter_row(row, even, odd, low, high):
        half = len(row) // 2
        for j in range(half):
            even[j], odd[j] = row[2 * j], row[2 * j + 1]
        for j in range(3):
            even[half + j], odd[half + j] = even[j], odd[j]
        for j in range(half):
            a = d = f32(0)
            for k in range(4):
                a += LOW_PASS[2 * k] * even[j + k] + LOW_PASS[2 * k + 1] * odd[j + k]
                d += HIGH_PASS[2 * k] * even[j + k] + HIGH_PASS[2 * k + 1] * odd[j + k]
            low[j], high[j] = a, d

    @nb.njit(parallel=True, fastmath=True)
    def transform_level(source, approximation, out):
        # Both passes are fused per output row; the three detail bands go directly to `out`.
        half_height, half_width = source.shape[0] // 2, source.shape[1] // 2
        for chunk in nb.prange(8):
            low, high = np.empty(2 * half_width, f32), np.empty(2 * half_width, f32)
            even, odd = np.empty(half_width + 3, f32), np.empty(half_width + 3, f32)
            for i in range(np.int64(chunk) * half_height // 8, (np.int64(chunk) + 1) * half_height // 8):
                filter_columns(source, 2 * i, low, high)
                filter_row(low, even, odd, approximation[i], out[i][half_width:])
                filter_row(high, even, odd, out[half_height + i], out[half_height + i][half_width:])

    def run_tuned(image, level_count):
        out = np.empty_like(image)
        for level in range(level_count):
            approximation = (
                out if level == level_count - 1 else np.empty((image.shape[0] // 2, image.shape[1] // 2), f32)
            )
            transform_level(image, approximation, out)
            image = approximation
        return out

    from numba.extending import register_jitable

    register_jitable(transform_rows)
    register_jitable(transform_columns)
    return {"numpy": kernel, "numba": nb.njit(kernel), "numba-tuned": run_tuned}
