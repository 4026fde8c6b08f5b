"""Kernels for the outlined functions and helpers that interpreted code calls.

Each call of a function creates new function objects for its nested functions. Kernels are therefore cached by code
object, and reference a function's closure and defaults only during a call.
"""

from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

from polyopt._dispatch import Dispatcher
from polyopt.runtime import bind_arguments

MAX_CODE_OBJECTS = 256


class CodeCache[Value]:
    """A bounded cache keyed by the identity of code objects, which are slow to hash."""

    def __init__(self, create: Callable[[FunctionType], Value]) -> None:
        self._create = create
        self._entries: dict[tuple[int, int], tuple[Value, CodeType, dict[str, Any]]] = {}

    def get(self, func: FunctionType) -> Value:
        """Return the value shared by all functions with the code and globals of `func`, creating it on a cache miss."""
        key = id(func.__code__), id(func.__globals__)
        if (entry := self._entries.get(key)) is None:
            if len(self._entries) >= MAX_CODE_OBJECTS:
                self._entries = {}
            entry = self._entries[key] = self._create(func), func.__code__, func.__globals__
        return entry[0]


class OutlinedKernelCache:
    """Maps functions to callables that run them as kernels."""

    def __init__(self, create_kernel: Callable[[FunctionType], Dispatcher]) -> None:
        self._pools = CodeCache(lambda func: _KernelPool(func, create_kernel))

    def __call__(self, func: FunctionType) -> Callable[..., Any]:
        pool = self._pools.get(func)
        if not (func.__closure__ or func.__defaults__ or func.__kwdefaults__):
            return pool.stateless_kernel
        return partial(pool.call, func)


class _KernelPool:
    """The kernels of one code object. Each call acquires one exclusively, which supports threads and recursion."""

    def __init__(self, func: FunctionType, create_kernel: Callable[[FunctionType], Dispatcher]) -> None:
        empty_cells = tuple(CellType() for _ in func.__code__.co_freevars)
        self._placeholder = FunctionType(func.__code__, func.__globals__, func.__name__, None, empty_cells)
        self._placeholder.__qualname__ = func.__qualname__
        self._binder_code = bind_arguments.create_binder(func).__code__
        self._create_kernel = create_kernel
        self._idle_kernels: list[Dispatcher] = []
        self.stateless_kernel = create_kernel(self._placeholder)

    def call(self, func: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """Run `func` on an idle kernel, or on a new one if none is idle."""
        binder = FunctionType(self._binder_code, {}, None, func.__defaults__, None, func.__kwdefaults__)
        binder.__qualname__ = func.__qualname__
        values = binder(*args, **kwargs)
        try:
            kernel = self._idle_kernels.pop()
        except IndexError:
            kernel = self._create_kernel(self._placeholder)
        kernel.py_func = func
        try:
            return kernel.dispatch_call(values)
        finally:
            kernel.py_func = self._placeholder
            self._idle_kernels.append(kernel)
