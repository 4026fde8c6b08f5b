"""Fingerprint compile-time constants as strings that are stable across processes."""

import os
import sys
from collections import defaultdict
from enum import Enum
from functools import reduce
from itertools import count
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Union, get_args
from weakref import WeakKeyDictionary

from polyopt.runtime.class_inspection import get_field_index, is_descriptor, iterate_user_attributes
from polyopt.runtime.code_fingerprint import get_code_fingerprint
from polyopt.support.cache import make_key
from polyopt.support.unpatched_modules import get_original_name, np

_LITERAL_TYPES = (NoneType, EllipsisType, bool, int, float, complex, str, bytes, range)
_PROCESS_LOCAL_PREFIX = "only in this process: "
_ENUM_ORDINALS: WeakKeyDictionary[type, int] = WeakKeyDictionary()
_ENUM_COUNTERS: defaultdict[str, count[int]] = defaultdict(count)


def compute_fingerprint(value: object) -> str:
    """Return a string that is equal for values that generated code cannot distinguish from `value`.

    The fingerprint of a function is that of its code object.
    """
    match value:
        case _ if type(value) in _LITERAL_TYPES:
            return f"{type(value).__name__} {hex(value) if type(value) is int else repr(value)}"
        case np.generic():
            return f"{value.dtype!r} {value.tobytes().hex()}"
        case np.dtype():
            return repr(value)
        case FunctionType():
            return compute_fingerprint(value.__code__)
        case CodeType():
            return f"code {value.co_name} {make_key(get_code_fingerprint(value))}"
        case ModuleType():
            return f"module {value.__name__}"
        case type():
            return _describe_class(value)
        case np.ufunc():
            return f"ufunc {value.__name__} {value.types} {get_original_name(value)}"
        case Enum():
            enum_class = f"{compute_fingerprint(type(value))} {_get_enum_ordinal(type(value))}"
            return f"{enum_class} {value.name} {compute_fingerprint(value.value)}"
        case slice():
            return f"slice {compute_fingerprint((value.start, value.stop, value.step))}"
        case tuple():
            return f"{compute_fingerprint(type(value))} {list(map(compute_fingerprint, value))}"
        case _ if type(value) is Union:  # type: ignore[comparison-overlap]
            return f"union {compute_fingerprint(get_args(value))}"
    if name := get_original_name(value) or _find_importable_name(value):
        return f"{type(value).__name__} {name}"
    return f"{_PROCESS_LOCAL_PREFIX}{os.getpid()} {id(value)}"


def is_portable(fingerprint: str) -> bool:
    """Return whether `fingerprint` is valid in other processes, so that it may be written to disk."""
    return _PROCESS_LOCAL_PREFIX not in fingerprint


def _describe_class(cls: type) -> str:
    """Describe the bases of `cls`, and whatever affects attribute and operator lookup on its instances."""
    bases = " ".join(f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    attributes = [
        _describe_attribute(name, value)
        for name, value in iterate_user_attributes(cls)
        if callable(value) or is_descriptor(value) or value is None or not _is_metadata(str(name))
    ]
    return f"class {bases} {type(cls).__name__} {make_key(sorted(attributes))}" if attributes else f"class {bases}"


def _describe_attribute(name: str, value: object) -> str:
    """Omit the code of a method, which is a separate input, except for `__new__`: the front end never inlines that."""
    if name == "__new__" and isinstance(value, staticmethod) and isinstance(value.__func__, FunctionType):
        return f"{name} {compute_fingerprint(value.__func__)}"
    return f"{name} {type(value).__name__} {get_field_index(value)}" if is_descriptor(value) else str(name)


def _is_metadata(name: str) -> bool:
    """Return whether Python may add the class attribute `name` on demand, as for `__annotations__` and pickling."""
    return name.startswith("__") and not name.startswith("__array")


def _get_enum_ordinal(cls: type) -> int:
    """Return an index that distinguishes `cls` from earlier enums of its name, whose members compare unequal."""
    if cls not in _ENUM_ORDINALS:
        _ENUM_ORDINALS.setdefault(cls, next(_ENUM_COUNTERS[f"{cls.__module__}.{cls.__qualname__}"]))
    return _ENUM_ORDINALS[cls]


def _find_importable_name(value: object) -> str | None:
    """Return "module:name" if `value` is a sentinel or another object that its module binds to its name, or None."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    name = value.__name__ if isinstance(value, sentinel) else name
    if isinstance(module, str) and isinstance(name, str):
        owner: object = sys.modules.get(module)
        if reduce(lambda parent, attribute: getattr(parent, attribute, None), name.split("."), owner) is value:
            return f"{module}:{name}"
    return None
