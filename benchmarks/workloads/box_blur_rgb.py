"""Box blur of an HxWx3 uint8 image by running sums, with clamped edges and rounded division (explicit loops)."""

import numpy as np


def kernel(image, radius):
    height, width, channel_count = image.shape
    area = (2 * radius + 1) ** 2
    row_sums = np.empty((height, width, channel_count), dtype=np.int32)
    for y in range(height):
        for c in range(channel_count):
            total = 0
            for x in range(-radius, radius + 1):
                total += int(image[y, min(max(x, 0), width - 1), c])
            for x in range(width):
                row_sums[y, x, c] = total
                total += int(image[y, min(x + radius + 1, width - 1), c])
                total -= int(image[y, max(x - radius, 0), c])

    out = np.empty_like(image)
    window = np.zeros((width, channel_count), dtype=np.int32)
    for y in range(-radius, radius + 1):
        for x in range(width):
            for c in range(channel_count):
                window[x, c] += row_sums[min(max(y, 0), height - 1), x, c]
    for y in range(height):
        entering = min(y + radius + 1, height - 1)
        leaving = max(y - radius, 0)
        for x in range(width):
            for c in range(channel_count):
                out[y, x, c] = (window[x, c] + area // 2) // area
                window[x, c] += row_sums[entering, x, c] - row_sums[leaving, x, c]
    return out


def small(rng):
    return rng.integers(0, 256, (37, 53, 3), dtype=np.uint8), 5


def large(rng):
    return rng.integers(0, 256, (5000, 7500, 3), dtype=np.uint8), 12


def peers():
    import numba as nb

    i32, f32 = np.int32, np.float32

    @nb.njit
    def update_columns(sums, entering, leaving):
        for j in range(len(entering)):
            sums[j] += i32(entering[j]) - i32(leaving[j])

    @nb.njit
    def scan_row(sums, prefix, pixel_count):
        red = green = blue = 0
        for x in range(pixel_count):
            red += sums[3 * x]
            green += sums[3 * x + 1]
            blue += sums[3 * x + 2]
            prefix[3 * x + 3], prefix[3 * x + 4], prefix[3 * x + 5] = red, green, blue

    @nb.njit(fastmath=True)
    def divide_row(upper, lower, area, target):
        # The float32 quotient is exact for area < 8192, because the 0.5 offset exceeds its rounding error.
        scale, offset = f32(1 / area), f32((area // 2 + 0.5) / area)
        for j in range(len(target)):
            target[j] = i32(f32(i32(upper[j] - lower[j])) * scale + offset) & 255

    @nb.njit(parallel=True, fastmath=True)
    def blur_rows(image, radius, out):
        # The vertical pass runs first, so that no intermediate image is stored.
        height, row_length = image.shape
        margin = 3 * radius
        for chunk in nb.prange(4):
            start, stop = np.int64(chunk) * height // 4, (np.int64(chunk) + 1) * height // 4
            sums = np.zeros(row_length + 2 * margin, np.uint16)
            prefix = np.zeros(row_length + 2 * margin + 3, i32)
            zero_row = np.zeros(row_length, np.uint8)
            for y in range(start - radius, start + radius + 1):
                update_columns(sums[margin:], image[min(max(y, 0), height - 1)], zero_row)
            for y in range(start, stop):
                for j in range(margin):
                    sums[j] = sums[margin + j % 3]
                    sums[margin + row_length + j] = sums[margin + row_length - 3 + j % 3]
                scan_row(sums, prefix, len(sums) // 3)
                divide_row(prefix[2 * margin + 3 :], prefix, (2 * radius + 1) ** 2, out[y])
                update_columns(sums[margin:], image[min(y + radius + 1, height - 1)], image[max(y - radius, 0)])

    def run_tuned(image, radius):
        assert image.shape[2] == 3 and radius <= 44
        out = np.empty_like(image)
        blur_rows(image.reshape(len(image), -1), radius, out.reshape(len(image), -1))
        return out

    return {"numba": nb.njit(kernel), "numba-tuned": run_tuned}
