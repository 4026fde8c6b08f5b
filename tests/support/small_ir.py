"""Symbols and constructors for unit tests of passes and analyses on handwritten IR."""

from polyopt.ir import F64, INT, ZERO, For, Var, make_buffer

N, i, j = (Var(name, INT) for name in "nij")
x, y, z = (Var(name, F64) for name in "xyz")
A, B, C = (make_buffer(name, F64, (N,)) for name in "abc")


def make_loop(*body, var=i, start=ZERO, stop=N, **options):
    return For(var, start, stop, body, **options)
