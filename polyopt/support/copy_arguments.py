"""Run a function without modifying the caller's data."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from numpy.lib.array_utils import byte_bounds  # noqa: TID251
from numpy.typing import NDArray  # noqa: TID251

from polyopt.support.resolve_global import resolve_global
from polyopt.support.unpatched_modules import np

_ALIGNMENT = 64


def iterate_members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the items or instance attributes of `value`, each with its access expression starting from `name`."""
    if isinstance(value, tuple | list | dict | frozendict):
        items = value.items() if isinstance(value, dict | frozendict) else enumerate(value)
        yield from ((f"{name}[{key!r}]", item) for key, item in items)
    elif not isinstance(value, ModuleType | np.ndarray) and not callable(value):
        yield from ((f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items())


def iterate_reachable(name: str, value: Any, visited_ids: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield `value` and its transitive members once each, with their access expressions. Skip `visited_ids`."""
    visited_ids = set() if visited_ids is None else visited_ids
    if id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    yield name, value
    for member in iterate_members(name, value):
        yield from iterate_reachable(*member, visited_ids)


def copy_preserving_layout[T](value: T) -> T:
    """Return a deep copy of `value` whose arrays have the same strides, alignment, flags and overlaps."""
    objects = [member for _, member in iterate_reachable("", value)]
    arrays = [a for a in objects if type(a) in (np.ndarray, np.memmap) and a.size and not a.dtype.hasobject]
    spans: list[list[int]] = []
    for low, high in sorted(map(byte_bounds, arrays)):
        if spans and low < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], high)
        else:
            spans.append([low, high])
    memory = {low: np.empty(high - low + _ALIGNMENT, np.uint8) for low, high in spans}

    def copy_array(array: NDArray[Any]) -> NDArray[Any]:
        low = max(low for low in memory if low <= array.ctypes.data)
        offset = array.ctypes.data - low + (low - memory[low].ctypes.data) % _ALIGNMENT
        array_copy: NDArray[Any] = np.ndarray(array.shape, array.dtype, memory[low], offset, array.strides)
        array_copy[...] = array
        array_copy.flags.writeable = array.flags.writeable
        return array_copy

    shared_objects = {id(member): member for member in objects if isinstance(member, ModuleType) or callable(member)}
    return copy.deepcopy(value, shared_objects | {id(array): copy_array(array) for array in arrays})


def find_external_arrays(func: Callable[..., Any]) -> dict[str, NDArray[Any]]:
    """Return, by access expression, the writable non-argument arrays that `func` or its callees may access."""
    arrays: dict[str, NDArray[Any]] = {}
    pending, visited_ids = [func], {id(func)}
    while pending:
        for name, value in _iterate_external_values(pending.pop()):
            for path, member in iterate_reachable(name, value, visited_ids):
                callee = getattr(member, "py_func", member) if callable(member) else None
                if isinstance(callee, FunctionType):
                    pending.append(callee)
                elif isinstance(member, np.ndarray) and member.flags.writeable:
                    arrays[f"{path}'" if path in arrays else path] = member
    return arrays


def _iterate_external_values(func: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each global, module attribute, closure variable and default that `func` may use."""

    def collect_names(code: CodeType) -> set[str]:
        return set(code.co_names).union(
            *(collect_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
        )

    referenced_names = sorted(collect_names(func.__code__))
    for name in filter(func.__globals__.__contains__, referenced_names):
        with suppress(ImportError):  # the call may never need this lazy import
            yield name, (value := resolve_global(func, name))
            if isinstance(value, ModuleType) and not value.__name__.startswith("numpy"):
                yield from ((f"{name}.{key}", getattr(value, key)) for key in referenced_names if key in vars(value))
    for name, cell in zip(func.__code__.co_freevars, func.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell.cell_contents
    yield "__defaults__", func.__defaults__
    yield "__kwdefaults__", func.__kwdefaults__


@contextmanager
def preserve_external_arrays(func: Callable[..., Any]) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield the result of `find_external_arrays(func)`, and restore the contents of those arrays on exit."""
    arrays = find_external_arrays(func)
    saved = {name: array.copy() for name, array in arrays.items()}
    try:
        yield arrays
    finally:
        for name, array in arrays.items():
            array[...] = saved[name]


def time_call(func: Callable[..., Any], call: Callable[..., Any], args: Any, kwargs: Any) -> float:
    """Return the seconds that `call`, an implementation of `func`, takes on copies of `args` and `kwargs`."""
    args, kwargs = copy_preserving_layout((args, kwargs))
    with preserve_external_arrays(func):
        start = time.perf_counter()
        call(*args, **kwargs)
        return time.perf_counter() - start
