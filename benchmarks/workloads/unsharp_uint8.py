"""Unsharp mask of an HxWx3 uint8 photo: edge pad, separable 5-tap blur, threshold, clip (exact in float32)."""

import numpy as np

TAPS = np.array([1, 4, 6, 4, 1], dtype=np.float32) / 16


def blur_image(x):
    h, w = x.shape[:2]
    p = np.pad(x, ((2, 2), (2, 2), (0, 0)), mode="edge")
    vertical_blur = np.zeros((h, w + 4, 3), dtype=np.float32)
    for i, t in enumerate(TAPS):
        vertical_blur += t * p[i : i + h]
    out = np.zeros_like(x)
    for i, t in enumerate(TAPS):
        out += t * vertical_blur[:, i : i + w]
    return out


def kernel(image, amount=1.5, threshold=4):
    x = image.astype(np.float32)
    detail = x - blur_image(x)
    sharp = np.where(np.abs(detail) < threshold, x, x + amount * detail)
    return np.clip(np.rint(sharp), 0, 255).astype(np.uint8)


def small(rng):
    return (rng.integers(0, 256, (45, 71, 3), dtype=np.uint8),)


def large(rng):
    return (rng.integers(0, 256, (6000, 8000, 3), dtype=np.uint8),)


def peers():
    import numba as nb

    f32 = np.float32

    @nb.njit(parallel=True, fastmath=True)
    def sharpen_rows(image, out, amount, threshold):
        h, n = image.shape
        for ii in nb.prange(h):
            i = np.int64(ii)
            t = np.empty(n + 12, np.float32)
            a, b, c, d, e = (
                image[max(i - 2, 0)],
                image[max(i - 1, 0)],
                image[i],
                image[min(i + 1, h - 1)],
                image[min(i + 2, h - 1)],
            )
            for j in range(n):
                t[j + 6] = f32(a[j]) + f32(e[j]) + f32(4) * (f32(b[j]) + f32(d[j])) + f32(6) * f32(c[j])
            for j in range(6):
                t[j] = t[6 + j % 3]
                t[n + 6 + j] = t[n + 3 + j % 3]
            o = out[i]
            for j in range(n):
                x = f32(c[j])
                detail = x - (t[j] + t[j + 12] + f32(4) * (t[j + 3] + t[j + 9]) + f32(6) * t[j + 6]) * f32(1 / 256)
                s = x if abs(detail) < threshold else x + amount * detail
                o[j] = np.uint8(np.int32(min(max(np.rint(s), f32(0)), f32(255))))

    def run_tuned(image, amount=1.5, threshold=4):
        out = np.empty_like(image)
        sharpen_rows(image.reshape(len(image), -1), out.reshape(len(image), -1), f32(amount), f32(threshold))
        return out

    # no "numba" peer: njit does not support np.pad
    return {"numpy": kernel, "numba-tuned": run_tuned}
