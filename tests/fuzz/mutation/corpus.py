"""The kernels that get mutated: the benchmarks, `tests/cases` and the examples in the documentation."""

import ast
import inspect
import itertools
import math
import signal
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from unittest import mock

import numpy as np
from cases.test_cases import CASES
from support import copy_arguments_deeply
from test_docs import BLOCK, PAGES

from benchmarks.cases import list_loop_cases, list_workload_cases

_MAX_EXTENT = 24
_INTERPRETER_TIMEOUT = 2
"""CPU seconds. A mutation may make a `while` loop infinite."""
_MAX_CASE_SIZE = 1000
"""Smaller arrays of `tests/cases` are kept as they are, because some of them overlap."""
_EXPENSIVE = ("acoustic_wave3d", "convolution", "kalman_bank", "lbm_d2q9", "spectral_element", "wavelet_2d")


@dataclass(frozen=True, eq=False)
class CorpusKernel:
    name: str
    source: str
    """Function definitions, of which the last is the entry point."""
    namespace: dict
    args: tuple
    weight: float
    """The relative probability of being selected."""

    def interpret(self, source, poison_byte=0x7F):
        """Run `source`, which is text or a syntax tree. Return its result and the arguments after the call.

        Uninitialized arrays are filled with `poison_byte`, which exposes reads of them.
        """
        tree = ast.parse(source) if isinstance(source, str) else ast.fix_missing_locations(source)
        namespace, args = {**self.namespace, "np": np, "math": math}, copy_arguments_deeply(self.args)
        exec(compile(tree, self.name, "exec"), namespace)
        allocators = {name: _poison_allocator(getattr(np, name), poison_byte) for name in ("empty", "empty_like")}
        previous_handler = signal.signal(signal.SIGVTALRM, _raise_timeout)
        signal.setitimer(signal.ITIMER_VIRTUAL, _INTERPRETER_TIMEOUT)
        try:
            with warnings.catch_warnings(action="ignore"), mock.patch.multiple(np, **allocators):
                return namespace[tree.body[-1].name](*args), args
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous_handler)


def _raise_timeout(*_):
    raise TimeoutError(f"the interpreter ran for more than {_INTERPRETER_TIMEOUT} s")


def _poison_allocator(allocate, poison_byte):
    def allocate_poisoned(*args, **kwargs):
        array = allocate(*args, **kwargs)
        if array.dtype == bool:
            array.fill(poison_byte % 2)
        elif array.dtype.kind in "iufc":
            array[...] = np.frombuffer(bytes([poison_byte]) * array.itemsize, array.dtype)[0]
        return array

    return allocate_poisoned


@cache
def load_corpus():
    """Return the kernels, each with the first of its candidate argument tuples for which it does not raise."""
    originals = []
    for name, source, namespace, candidates, weight in _list_kernels():
        for args in candidates:
            original = CorpusKernel(name, source, namespace, args, weight)
            with suppress(ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError):
                original.interpret(source)
                originals.append(original)
                break
    return originals


def _list_kernels():
    for case in (*list_loop_cases(), *list_workload_cases()):
        args = case.small(np.random.default_rng(0))
        weight = 1 if case.name in _EXPENSIVE else {"loops": 10, "workloads": 5}[case.group]
        candidates = [tuple(map(_shrink_argument, args)), args]
        yield f"{case.group}.{case.name}", _read_source(case.kernel), case.kernel.__globals__, candidates, weight
    for name, func in CASES.items():
        if func.__qualname__ != func.__name__:  # a closure, whose source does not stand alone
            continue
        args = func.builders[0](np.random.default_rng(0))
        is_large = any(isinstance(arg, np.ndarray) and arg.size > _MAX_CASE_SIZE for arg in args)
        candidates = [tuple(map(_shrink_argument, args)) if is_large else args]
        yield name, _read_source(func), func.__globals__, candidates, 5 if name.startswith("dependences") else 2
    for page in PAGES:
        functions = _find_functions("\n".join(BLOCK.findall(page.read_text())))
        for name, function in functions.items():
            yield f"docs.{name}", _join_with_helpers(name, functions), {}, _guess_arguments(function), 2


def _shrink_argument(value):
    """Return a small version of `value`. Equal extents stay equal, and most are not multiples of the vector width."""
    if isinstance(value, np.ndarray):
        return value[tuple(slice(n if n <= _MAX_EXTENT else 16 + n % 8) for n in value.shape)].copy(order="K")
    return min(value, 5) if type(value) is int else value


def _guess_arguments(function):
    rng = np.random.default_rng(0)
    required_count = len(function.args.args) - len(function.args.defaults)
    return itertools.product(*([rng.random(19), rng.random((19, 19)), 3] for _ in range(required_count)))


def _read_source(func):
    return _join_with_helpers(func.__name__, _find_functions(inspect.getsource(inspect.getmodule(func))))


@cache
def _find_functions(text):
    functions = {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}
    for function in functions.values():
        function.decorator_list = []
        if ast.get_docstring(function) and len(function.body) > 1:
            del function.body[0]
    return functions


def _join_with_helpers(name, functions):
    names = [name]
    for caller in names:
        callees = (node.id for node in ast.walk(functions[caller]) if isinstance(node, ast.Name))
        names += [callee for callee in dict.fromkeys(callees) if callee in functions and callee not in names]
    return "\n\n".join(ast.unparse(functions[function_name]) for function_name in reversed(names))
