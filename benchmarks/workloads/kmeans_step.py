"""One Lloyd step: broadcast pairwise distances, argmin, masked means (array style)."""

import numpy as np


def sqdist(a, b):
    return ((a[:, None, :] - b[None, :, :]) ** 2).sum(axis=-1)


def kernel(X, centers):
    d = sqdist(X, centers)
    labels = np.argmin(d, axis=1)
    new = centers.copy()
    for c in range(len(centers)):
        members = labels == c
        if members.any():
            new[c] = X[members].mean(axis=0)
    return new, labels, d.min(axis=1).sum()


def small(rng):
    return rng.random((523, 7)), rng.random((11, 7))


def large(rng):
    return rng.random((300_000, 16)), rng.random((64, 16))


def peers():
    import numba as nb

    @nb.njit(parallel=True, fastmath=True)
    def run_tuned(X, centers):
        n, d = X.shape
        k = len(centers)
        ct = np.ascontiguousarray(centers.T)
        labels = np.empty(n, np.int64)
        sums, counts, cost = np.zeros((8, k, d)), np.zeros((8, k)), np.zeros(8)
        for b in nb.prange(8):
            dist = np.empty(k)
            tot = 0.0
            for i in range(b * n // 8, (b + 1) * n // 8):
                for c in range(k):
                    dist[c] = 0.0
                for j in range(d):
                    x = X[i, j]
                    for c in range(k):
                        dist[c] += (x - ct[j, c]) ** 2
                best, arg = dist[0], 0
                for c in range(1, k):
                    if dist[c] < best:
                        best, arg = dist[c], c
                labels[i] = arg
                tot += best
                counts[b, arg] += 1
                for j in range(d):
                    sums[b, arg, j] += X[i, j]
            cost[b] = tot
        new = centers.copy()
        s, m = sums.sum(axis=0), counts.sum(axis=0)
        for c in range(k):
            if m[c] > 0:
                for j in range(d):
                    new[c, j] = s[c, j] / m[c]
        return new, labels, cost.sum()

    # no "numba" peer: njit does not support mean(axis=)
    return {"numpy": kernel, "numba-tuned": run_tuned}
