"""Trace a call to record which parts of it are compiled and which are interpreted."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from types import FunctionType
from typing import Any

from polyopt.driver.variant_cache import VariantCache
from polyopt.errors import UnsupportedConstruct, UnsupportedError
from polyopt.fallback import driver
from polyopt.frontend import python
from polyopt.frontend.python.signature import LoweredFunction
from polyopt.options import Options
from polyopt.support.compile_lock import compile_lock

KernelSelector = Callable[[VariantCache, LoweredFunction, dict[str, Any]], VariantCache]
"""Takes a kernel, its lowered function and the arguments of its first call, and returns the kernel to run."""


@dataclass(frozen=True)
class FallbackTrace:
    """The compiled functions and unsupported constructs that a traced call encounters."""

    options: Options
    compiled_functions: list[LoweredFunction] = field(default_factory=list)
    """The compiled functions in order of first call, each lowered for the arguments of that call."""
    blockers: list[UnsupportedConstruct] = field(default_factory=list)
    """The unsupported constructs that cause the other statements to be interpreted."""
    select_kernel: KernelSelector = lambda kernel, lowered, arguments: kernel  # noqa: E731


def trace_call(kernel: VariantCache, /, *args: Any, **kwargs: Any) -> FallbackTrace:
    """Call `kernel` and return its trace. The arguments of outlined functions are known only at run time."""
    trace = FallbackTrace(kernel.options)
    create_traced_function(kernel.py_func, trace)(*args, **kwargs)
    return trace


def create_traced_function(func: FunctionType, trace: FallbackTrace) -> Callable[..., Any]:
    """Return a function equivalent to `func` whose calls are recorded in `trace`."""
    kernel = VariantCache(func, trace.options)
    implementations: list[Callable[..., Any]] = []

    def create_implementation(arguments: dict[str, Any]) -> Callable[..., Any]:
        try:
            with compile_lock:
                math, separate = trace.options.math, trace.options.separates_kernels
                trace.compiled_functions.append(
                    python.lower_python_function(func, arguments, math=math, separate_kernels=separate)
                )
        except UnsupportedError as error:
            if not trace.options.allow_python:
                raise
            reported_locations = {blocker.location for blocker in trace.blockers}
            trace.blockers.extend(blocker for blocker in error.blockers if blocker.location not in reported_locations)
            blocked = driver.plan_fallback(func, (), error.blockers).blocked
            return driver.create_driver(func, blocked, lru_cache(64)(lambda part: create_traced_function(part, trace)))
        selected = trace.select_kernel(kernel, trace.compiled_functions[-1], arguments)
        return lambda *values: selected.dispatch_call(values)

    def call_traced(*args: Any, **kwargs: Any) -> Any:
        arguments = kernel.get_named_arguments(*args, **kwargs)
        if not implementations:
            implementations.append(create_implementation(arguments))
        return implementations[0](*arguments.values())

    return call_traced
