"""Harris corner response: Sobel gradients, 3x3 structure tensor (float32, slice style with helpers)."""

import numpy as np


def box3(a):
    rows = a[:-2] + a[1:-1] + a[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]


def sobel(im):
    gx = (im[:-2, 2:] + 2 * im[1:-1, 2:] + im[2:, 2:] - im[:-2, :-2] - 2 * im[1:-1, :-2] - im[2:, :-2]) / 8
    gy = (im[2:, :-2] + 2 * im[2:, 1:-1] + im[2:, 2:] - im[:-2, :-2] - 2 * im[:-2, 1:-1] - im[:-2, 2:]) / 8
    return gx, gy


def kernel(img, k=0.04):
    gx, gy = sobel(img)
    sxx, syy, sxy = box3(gx * gx), box3(gy * gy), box3(gx * gy)
    return sxx * syy - sxy**2 - k * (sxx + syy) ** 2


def small(rng):
    return (rng.random((67, 91), dtype=np.float32),)


def large(rng):
    return (rng.random((6000, 8000), dtype=np.float32),)


def peers():
    import numba as nb
    from numba.extending import register_jitable

    register_jitable(box3), register_jitable(sobel)
    two, eighth = np.float32(2), np.float32(0.125)

    @nb.njit(parallel=True, fastmath=True)
    def process_strips(im, out, k):
        n, m = out.shape
        for b in nb.prange((n + 63) // 64):
            lo = np.int64(b) * 64
            gx, gy = np.empty((3, m + 2), np.float32), np.empty((3, m + 2), np.float32)
            xx, yy, xy = np.empty(m + 2, np.float32), np.empty(m + 2, np.float32), np.empty(m + 2, np.float32)
            for i in range(lo, min(lo + 64, n) + 2):
                p, q, r, ox, oy = im[i], im[i + 1], im[i + 2], gx[i % 3], gy[i % 3]
                for j in range(m + 2):
                    ox[j] = (p[j + 2] + two * q[j + 2] + r[j + 2] - p[j] - two * q[j] - r[j]) * eighth
                    oy[j] = (r[j] + two * r[j + 1] + r[j + 2] - p[j] - two * p[j + 1] - p[j + 2]) * eighth
                if i >= lo + 2:
                    for j in range(m + 2):
                        x0, x1, x2, y0, y1, y2 = gx[0, j], gx[1, j], gx[2, j], gy[0, j], gy[1, j], gy[2, j]
                        xx[j] = x0 * x0 + x1 * x1 + x2 * x2
                        yy[j] = y0 * y0 + y1 * y1 + y2 * y2
                        xy[j] = x0 * y0 + x1 * y1 + x2 * y2
                    o = out[i - 2]
                    for j in range(m):
                        a = xx[j] + xx[j + 1] + xx[j + 2]
                        c = yy[j] + yy[j + 1] + yy[j + 2]
                        d = xy[j] + xy[j + 1] + xy[j + 2]
                        o[j] = a * c - d * d - k * (a + c) * (a + c)

    def run_tuned(img, k=0.04):
        out = np.empty((img.shape[0] - 4, img.shape[1] - 4), np.float32)
        process_strips(img, out, np.float32(k))
        return out

    return {"numpy": kernel, "numba": nb.njit(kernel), "numba-tuned": run_tuned}
