"""Small loop nests that cover every kind of dependence, and arguments of size `n` for them."""

import numpy as np


def matmul(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def gemm(A, B, C):
    for i in range(len(C)):
        for j in range(len(C)):
            C[i, j] *= 0.5
        for k in range(len(C)):
            for j in range(len(C)):
                C[i, j] += A[i, k] * B[k, j]


def relax(A):
    for i in range(1, len(A)):
        for j in range(1, len(A) - 1):
            A[i, j] = (A[i - 1, j + 1] + A[i, j - 1]) / 2


def seidel(A):
    for t in range(len(A)):
        for i in range(1, len(A) - 1):
            for j in range(1, len(A) - 1):
                A[i, j] = (A[i - 1, j + 1] + A[i, j - 1] + A[i + 1, j - 1] + A[i, j + 1] + t) / 4


def jacobi(x, y):
    for t in range(len(x)):
        for i in range(1, len(x) - 1):
            y[i] = (x[i - 1] + x[i] + x[i + 1] + t) / 3
        for i in range(1, len(x) - 1):
            x[i] = (y[i - 1] + y[i] + y[i + 1]) / 3


def matvec(A, x, y):
    for i in range(len(A)):
        s = 0.0
        for j in range(len(A)):
            s += A[i, j] * x[j]
        y[i] = s


def back_substitution(A, x):
    for i in range(len(x) - 1, -1, -1):
        for j in range(i + 1, len(x)):
            x[i] -= A[i, j] * x[j] / 8
        x[i] /= A[i, i] + 1


def scratch(A, B, x):
    for i in range(len(A)):
        for j in range(len(A)):
            x[j] = A[i, j] * 2
        for j in range(len(A)):
            B[i, j] = x[j] + x[len(A) - 1 - j]


def blur(A, B):
    n = len(A)
    rows = np.empty((n, n))
    for i in range(n):
        for j in range(1, n - 1):
            rows[i, j] = np.sqrt(A[i, j - 1] + A[i, j] + A[i, j + 1])
    for i in range(1, n - 1):
        for j in range(1, n - 1):
            B[i, j] = rows[i - 1, j] + rows[i, j] + rows[i + 1, j]


def crossed(x, y):
    for i in range(1, len(x)):
        x[i] = y[i - 1] + 1
        y[i] = y[i] * 0.5


def strided(A, x):
    total = 0.0
    for i in range(0, len(A), 2):
        for j in range(i):
            if A[i, j] > 0.5:
                x[j] += A[j, i]
            total += A[i, j]
    return total


def lu(A):
    for k in range(len(A)):
        for i in range(k + 1, len(A)):
            A[i, k] /= A[k, k] + 20
        for i in range(k + 1, len(A)):
            for j in range(k + 1, len(A)):
                A[i, j] -= A[i, k] * A[k, j]


def shortest_paths(A):
    for k in range(len(A)):
        for i in range(len(A)):
            for j in range(len(A)):
                A[i, j] = min(A[i, j], A[i, k] + A[k, j])


KERNELS = [
    matmul, gemm, relax, seidel, jacobi, matvec, back_substitution, scratch, blur, crossed, strided, lu, shortest_paths
]  # fmt: skip


def create_kernel_arguments(func, n):
    """Return random arguments of size `n` for `func`: matrices for uppercase parameters, vectors for lowercase ones."""
    random = np.random.default_rng(n).random
    return [random((n, n) if name.isupper() else n) for name in get_parameter_names(func)]


def get_parameter_names(func):
    return func.__code__.co_varnames[: func.__code__.co_argcount]


def create_kernel_program(func, **options):
    import polyopt

    types = ("f64[N,N]" if name.isupper() else "f64[N]" for name in get_parameter_names(func))
    return polyopt.jit(func, allow_python=False, **options).program(*types)


def replay_schedule_script(program, script):
    scope = {}
    exec(script, scope)
    return scope["schedule"](program)
