"""The registry of library functions. Each entry lowers calls of one function and is listed in `docs/numpy.md`."""

import builtins
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import Value
from polyopt.support.unpatched_modules import get_original_name, load_extension_copy, np


@dataclass(frozen=True)
class LibraryFunction:
    """A library function, method or attribute, and its lowering."""

    name: str
    """The name in user code: `np.sum`, `math.exp`, `len`, or `a.sum` for a method."""
    lower: Callable[..., Value]
    """Takes the builder, then the call's arguments. Its signature defines the supported parameters."""
    subscripted: bool = False

    @cached_property
    def signature(self) -> inspect.Signature:
        full_signature = inspect.signature(self.lower)
        parameters = [p.replace(annotation=p.empty) for p in list(full_signature.parameters.values())[1:]]
        return full_signature.replace(parameters=parameters, return_annotation=full_signature.empty)

    def __call__(self, cx: Builder, /, *args: Value, **keywords: Value) -> Value:
        try:
            self.signature.bind(*args, **keywords)
        except TypeError as error:
            raise LoweringError(f"this call of {self.name} ({error})", f"use {self.name}{self.signature}") from None
        return self.lower(cx, *args, **keywords)


FUNCTIONS: dict[str, LibraryFunction] = {}
"""Keyed by `get_original_name` of the function, so that a monkeypatched replacement never matches."""
METHODS: dict[str, LibraryFunction] = {}
ATTRIBUTES: dict[str, LibraryFunction] = {}
UFUNC_METHODS: dict[str, LibraryFunction] = {}
LIBRARY_FUNCTIONS: list[LibraryFunction] = []


def resolve_qualified_name(name: str) -> Any:
    """Return the object that `name`, such as `np.linalg.norm`, refers to."""
    first, *attributes = name.split(".") if "." in name else ("builtins", name)
    value: Any = np if first == "np" else builtins if first == "builtins" else load_extension_copy(first)
    for attribute in attributes:
        value = getattr(value, attribute)
    return value


def _find_key(name: str) -> str | None:
    """Return the key of `name` in `FUNCTIONS`, or None if the function was patched before its original was saved."""
    if "." not in name:
        return f"builtins.{name}"
    key, attribute = get_original_name(resolve_qualified_name(name)) or "", name.rpartition(".")[2]
    is_original = key.startswith("numpy.") and key.endswith(f".{attribute}")
    is_alias = name == f"np.{attribute}" and attribute in sys.modules["numpy._core"].__all__
    return key if is_original or is_alias or not name.startswith("np.") else None


def compiles[Lowering: Callable[..., Value]](*names: str, subscripted: bool = False) -> Callable[[Lowering], Lowering]:
    """Return a decorator that registers a lowering under `names`.

    `a.name()` is an array method, `a.name` an array attribute, and `ufunc.name` a ufunc method. If `subscripted` is
    true, the object is indexed instead of called, like `np.mgrid`.
    """

    def register_lowering(lower: Lowering) -> Lowering:
        for name in names:
            LIBRARY_FUNCTIONS.append(entry := LibraryFunction(name.removesuffix("()"), lower, subscripted))
            owner, _, member = entry.name.partition(".")
            if owner == "a":
                (METHODS if name.endswith("()") else ATTRIBUTES)[member] = entry
            elif owner == "ufunc":
                UFUNC_METHODS[member] = entry
            elif key := _find_key(name):
                FUNCTIONS[key] = entry
        return lower

    return register_lowering
