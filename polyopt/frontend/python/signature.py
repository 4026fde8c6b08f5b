"""The inputs that a lowered function reads, and its assumptions about them. This module does not import isl."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from types import FunctionType
from typing import Any, Literal, NamedTuple

from polyopt.ir import Function
from polyopt.support.resolve_global import resolve_global
from polyopt.support.unpatched_modules import np


class AccessStep(NamedTuple):
    """One step of an access path, from an object to another.

    "argument"   the argument named `key`; only as the first step
    "module"     the module named `key`; only as the first step
    "global"     from a function to its global `key`, or else the builtin
    "cell"       from a function to its closure variable `key`
    "default"    from a function to the default of its parameter `key`
    "attribute"  `getattr(object, key)`
    "field"      `vars(object)[key]`, where a missing entry would make `getattr` run user code
    "method"     the function of `getattr(object, key)`, which must be a method that is bound to the object
    "isinstance" `isinstance(object, cls)`, where `key` is the path of `cls`
    "item"       `object[key]`, in a tuple, list or dict
    """

    kind: Literal[
        "argument", "module", "global", "cell", "default", "attribute", "field", "method", "isinstance", "item"
    ]
    key: Any


AccessPath = tuple[AccessStep, ...]
"""The steps from the compiled function to an object. A path has the same meaning in another process."""


@dataclass(frozen=True)
class ExpectedScalar:
    """A number of exactly this type (`int`, `np.float32`, ...), whose value is passed at each call."""

    type: type


@dataclass(frozen=True)
class ExpectedArray:
    """A plain `ndarray` in native byte order. Its buffer in `Function.params` gives the rank and layout."""

    dtype: np.dtype[Any]
    writable: bool | None
    """The required WRITEABLE flag, or None if the code accepts both values."""


@dataclass(frozen=True)
class ExpectedInstance:
    """An object of exactly this type. Each item or attribute that was read from it is a separate input."""

    type: type
    length: int | None = None


@dataclass(frozen=True, eq=False)
class ExpectedConstant:
    """The identical object (a function, module or type), or an equal one of the same type (a number, string or dtype).

    For a Python function, its code is part of the assumption.
    """

    value: Any


InputAssumption = ExpectedScalar | ExpectedArray | ExpectedInstance | ExpectedConstant


@dataclass(frozen=True)
class ParameterOrigin:
    """The input that supplies one of `Function.params`. A complex scalar supplies two: "real", then "imag"."""

    path: AccessPath
    part: Literal["real", "imag"] | None = None


@dataclass(frozen=True)
class LoweredFunction:
    """The result of the front end: an IR function, the origins of its parameters, and its input assumptions."""

    function: Function
    parameters: tuple[ParameterOrigin, ...]
    """One origin for each of `function.params`."""
    inputs: Mapping[AccessPath, InputAssumption]
    """The assumption for every argument and every other external value. Each path follows its prefixes."""


def resolve_path(path: AccessPath, func: Callable[..., Any], args: Mapping[str, object]) -> Any:
    """Return the object at `path`. Raise `LookupError`, `AttributeError` or `ValueError` if it no longer exists."""
    value: Any = func
    for step in path:
        match step.kind:
            case "argument":
                value = args[step.key]
            case "isinstance":
                value = isinstance(value, resolve_path(step.key, func, args))
            case _:
                value = resolve_step(value, step)
    return value


def get_call_signature(func: Any) -> inspect.Signature:
    """Return the signature of the code object of `func`, without annotations, whose evaluation may fail."""
    undecorated = FunctionType(func.__code__, {}, None, func.__defaults__, func.__closure__, func.__kwdefaults__)
    return inspect.signature(undecorated)


def resolve_step(owner: Any, step: AccessStep) -> Any:
    """Return the object that `step` reaches from `owner`. This triggers the import of a lazily imported global."""
    match step.kind:
        case "global":
            return resolve_global(owner, step.key)
        case "cell":
            return owner.__closure__[owner.__code__.co_freevars.index(step.key)].cell_contents
        case "default":
            return get_call_signature(owner).parameters[step.key].default
        case "attribute":
            return getattr(owner, step.key)
        case "field":
            return vars(owner)[step.key]
        case "method":
            return getattr(owner, step.key).__func__
        case "module":
            return import_module(step.key)
    return owner[step.key]
