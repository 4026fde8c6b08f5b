"""The kernels of the stored scripts in `api/schedule_scripts`. Changing a kernel invalidates its scripts."""

import numpy as np


def alignment(A, B):
    n = len(A)
    score = np.zeros((n + 1, n + 1))
    gap = np.zeros((n + 1, n + 1))
    for i in range(1, n + 1):
        for j in range(1, n + 1):
            gap[i, j] = max(gap[i, j - 1] - 1, score[i, j - 1] - 2)
            score[i, j] = max(score[i - 1, j - 1] + A[i - 1, j - 1], score[i - 1, j] - 1, gap[i, j])
    return score


def path_cost(A, B):
    n = len(A)
    cost = np.ones((n + 1, n + 1))
    for i in range(1, n + 1):
        for j in range(1, n + 1):
            cost[i, j] = A[i - 1, j - 1] + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost[n, n]


def diffusion(A, B):
    for _ in range(len(B)):
        A[1:-1, 1:-1] = 0.25 * (A[:-2, 1:-1] + A[2:, 1:-1] + A[1:-1, :-2] + A[1:-1, 2:])


def blur(A, B):
    rows = np.sqrt(A[:, :-2] + A[:, 1:-1] + A[:, 2:])
    B[1:-1, 1:-1] = rows[:-2] + rows[1:-1] + rows[2:]


def mirror_rows(A, B):
    for i in range(1, len(A)):
        for j in range(len(A)):
            B[0, j] = A[i, j] * 2
        for j in range(len(A)):
            A[i, j] = B[0, j] + B[0, len(A) - 1 - j]


def shortest_paths(A, B):
    for k in range(len(A)):
        for i in range(len(A)):
            for j in range(len(A)):
                A[i, j] = min(A[i, j], A[i, k] + A[k, j])


def substitution(A, B):
    for i in range(len(A)):
        for j in range(len(A)):
            for k in range(i):
                B[i, j] -= A[i, k] * B[k, j]
            B[i, j] /= A[i, i] + 9
