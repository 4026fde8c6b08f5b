"""Functions for the export tests."""

import numpy as np

WEIGHTS = np.array([1.0, 2.0, 1.0]) / 4
STATE = np.zeros(3)


def matmul(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def several(x, picks, double):
    """Names that C reserves, */ a table, and results of every kind."""
    y = np.zeros(x.shape[0] - 2)
    total = 0.0
    for i in range(y.shape[0]):
        for k in range(3):
            y[i] += WEIGHTS[k] * x[i + k]
        total += x[picks[i]] * double
    return y, total, y[::-2], x


def rotate(z, w):
    return z * w, w * w


def normal(A, x):
    M = np.exp(A) + A.T
    return M @ (M.T @ x)


def positive(x):
    return x[x > 0]


def remember(x):
    STATE[0] = x[0]


def printing(x):
    print(x)
