"""Run a few kernels in the interpreter and compiled; print each one's speed-up and whether the results agree."""

import copy
import sys
import time

import numpy as np

import polyopt


@polyopt.jit
def matmul(A, B):
    C = np.zeros((A.shape[0], B.shape[1]))
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]
    return C


@polyopt.jit
def gauss_seidel(u, sweeps):
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


@polyopt.jit
def heat(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return u


@polyopt.jit
def distances(X, Y):
    return np.sqrt(((X[:, None, :] - Y[None, :, :]) ** 2).sum(axis=-1))


@polyopt.jit
def softmax(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def time_call(function, args):
    args = copy.deepcopy(args)
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def main():
    random = np.random.default_rng(0).random
    runs = [
        (matmul, "loops", (random((150, 160)), random((160, 170)))),
        (gauss_seidel, "loops", (random((400, 400)), 10)),
        (heat, "NumPy", (random((1000, 1000)), 50)),
        (distances, "NumPy", (random((1000, 32)), random((1200, 32)))),
        (softmax, "NumPy", (random((4000, 2000)),)),
    ]
    print(f"{'kernel':14}{'style':7}{'first call':>12}{'interpreted':>14}{'compiled':>12}{'speed-up':>11}  results")
    all_close = True
    for kernel, style, args in runs:
        first_call, actual = time_call(kernel, args)
        compiled = min(time_call(kernel, args)[0] for _ in range(5))
        interpreted, expected = time_call(kernel.py_func, args)
        is_close = np.allclose(actual, expected, rtol=1e-10, atol=0)
        all_close &= is_close
        times = (
            f"{first_call:10.2f} s{interpreted * 1e3:11.1f} ms{compiled * 1e3:9.2f} ms{interpreted / compiled:10.1f}x"
        )
        print(f"{kernel.py_func.__name__:14}{style:7}{times}  {'agree' if is_close else 'DIFFER'}", flush=True)
    return 0 if all_close else 1


if __name__ == "__main__":
    sys.exit(main())
