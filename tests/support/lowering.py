"""Utilities for testing the front end alone: its IR is verified and compiled without the optimizer."""

import ast
import inspect
import textwrap
from contextlib import contextmanager
from unittest import mock

import numpy as np

import polyopt
from polyopt.driver import specialize
from polyopt.frontend import python
from polyopt.ir.traversal import walk_statements
from polyopt.ir.verifier import verify_function
from support import assert_matches_interpreter

_rng = np.random.default_rng(7)
SAMPLES = {
    "v": _rng.normal(size=7),
    "w": _rng.random(7) + 0.5,
    "u": _rng.normal(size=12),
    "A": _rng.normal(size=(5, 7)),
    "B": _rng.normal(size=(7, 6)),
    "S": _rng.normal(size=(6, 6)),
    "F": np.asfortranarray(_rng.normal(size=(5, 7))),
    "R": _rng.normal(size=(10, 21))[::-2, ::3],
    "T": _rng.normal(size=(2, 5, 7)),
    "P": _rng.normal(size=(5, 3)),
    "f": _rng.normal(size=7).astype(np.float32),
    "z": _rng.normal(size=7) + 1j * _rng.normal(size=7),
    "Z": (_rng.normal(size=(7, 7)) + 1j * _rng.normal(size=(7, 7))).astype(np.complex64),
    "i": np.array([3, -7, 0, 6, -1, 3, 2]),
    "j": np.array([1, 4, 4, 0, 2], np.int32),
    "I": _rng.integers(-9, 9, (5, 7)).astype(np.int16),
    "b": np.array([0, 1, 127, 128, 200, 255, 9], np.uint8),
    "q": np.array([0, 1, 2**63, 2**64 - 1, 5, 6, 7], np.uint64),
    "m": np.array([True, False, True, True, False, False, True]),
    "M": _rng.random((5, 7)) < 0.5,
    "odd": np.array([np.nan, -np.inf, -0.0, 0.0, np.inf, -2.5, 1.0]),
    "empty": np.zeros((0, 3)),
    "point": np.array(2.5),
    "n": 3,
    "k": -2,
    "zero": 0,
    "big": 2**62,
    "x": 1.75,
    "y": -0.5,
    "c": 1.5 - 2j,
    "s": np.float32(0.3),
    "h": np.int64(2),
}


@contextmanager
def disable_optimizer():
    def verify_only(function, *_, **__):
        verify_function(function)
        return function

    with mock.patch.object(specialize, "optimize_function", verify_only):
        yield


def create_kernel_from_source(text, namespace=None):
    return polyopt.from_source(text, namespace, allow_python=False)


def assert_lowering_matches(text, *calls, namespace=None, **options):
    """Compare the function `text` with the interpreter on each of `calls`, by default on its parameters' `SAMPLES`."""
    kernel = create_kernel_from_source(text, namespace)
    calls = calls or [[SAMPLES[name] for name in inspect.signature(kernel.py_func).parameters]]
    with disable_optimizer():
        return [assert_matches_interpreter(kernel, *args, **options) for args in calls]


def wrap_in_function(body):
    """Return the source of a function with `body`, whose parameters are the `SAMPLES` that `body` mentions."""
    tree = ast.parse(textwrap.dedent(body))
    names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & SAMPLES.keys())
    if isinstance(tree.body[-1], ast.Expr):
        tree.body[-1] = ast.Return(tree.body[-1].value)
    return f"def kernel({', '.join(names)}):\n{textwrap.indent(ast.unparse(tree), '    ')}"


def lower_and_verify(func, *args, **options):
    func = create_kernel_from_source(func).py_func if isinstance(func, str) else func
    bound = inspect.signature(func).bind(*args)
    bound.apply_defaults()
    result = python.lower_python_function(func, bound.arguments, math="default", **options)
    verify_function(result.function)
    return result


def count_statements_of_type(function, kind):
    return sum(isinstance(stmt, kind) for stmt in walk_statements(function.body))
