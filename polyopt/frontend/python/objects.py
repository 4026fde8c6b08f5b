"""Determine which objects have only the behavior that the front end models, and how their attributes are resolved.

Each result depends only on an object's class and instance dictionary. The class fingerprint covers what is inspected.
"""

import enum
import inspect
from abc import ABCMeta
from types import FunctionType, MemberDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, Literal, Protocol, Union, get_args

from polyopt._dispatch import Dispatcher
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.runtime.class_inspection import (
    MISSING,
    FieldDescriptor,
    find_class_attribute,
    is_descriptor,
    iterate_user_attributes,
)
from polyopt.support.unpatched_modules import get_original_name, np

LIBRARY_PACKAGES = ("numpy", "math", "cmath", "scipy", "builtins", "operator", "itertools")
_PURE_DESCRIPTORS = (FunctionType, staticmethod, classmethod, MemberDescriptorType, FieldDescriptor, Dispatcher)
_PROTOCOL_METHODS = frozenset(
    f"__{name}__"
    for name in (
        "getitem", "iter", "reversed", "len", "contains", "bool", "getattribute", "class", "buffer", "index", "int",
        "float", "complex", "round", "floor", "ceil", "trunc", "eq", "ne", "lt", "le", "gt", "ge",
    )
)  # fmt: skip
_OPERATOR_METHODS = frozenset(
    f"__{prefix}{name}__"
    for prefix in ("", "r", "i")
    for name in (
        "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow", "lshift", "rshift", "and", "or",
        "xor", "neg", "pos", "abs", "invert",
    )
)  # fmt: skip


def is_library_module(value: object) -> bool:
    """Return whether `value` is a module of one of `LIBRARY_PACKAGES`."""
    return type(value) is ModuleType and value.__name__.partition(".")[0] in LIBRARY_PACKAGES


def is_library_definition(value: object) -> bool:
    """Return whether `value` is a function or class of `LIBRARY_PACKAGES`. Such functions are never inlined."""
    return (get_original_name(value) or "").partition(".")[0] in LIBRARY_PACKAGES


def is_plain_constant(value: object) -> bool:
    """Return whether `value` can be compared and truth-tested at compile time."""
    cls = type(value)
    if issubclass(cls, enum.Enum):
        return not overrides_protocols(cls)
    if cls is Union:  # type: ignore[comparison-overlap]
        return all(map(is_library_definition, get_args(value)))
    return value is None or value is Ellipsis or cls in (str, sentinel) or issubclass(cls, np.dtype)


def is_named_tuple(value: object) -> bool:
    """Return whether `value` is a named tuple that iterates, compares and converts to an array like a tuple."""
    cls = type(value)
    return (
        issubclass(cls, tuple) and find_class_attribute(cls, "_fields") is not MISSING and not overrides_protocols(cls)
    )


def get_constructor_fields(cls: Any) -> tuple[str, ...] | None:
    """Return the fields of `cls` if it is a named tuple class whose constructor only stores them, or else None."""
    if type(cls) is not type or not issubclass(cls, tuple) or overrides_protocols(cls):
        return None
    constructor = getattr(find_class_attribute(cls, "__new__"), "__func__", None)
    is_generated = (get_original_name(constructor) or "").startswith("namedtuple_")
    if constructor is None or not is_generated or find_class_attribute(cls, "__init__") is not vars(object)["__init__"]:
        return None
    fields: tuple[str, ...] = constructor.__code__.co_varnames[1 : constructor.__code__.co_argcount]
    return fields


def overrides_protocols(cls: type) -> bool:
    """Return whether user code in `cls` overrides a sequence, number, comparison or array protocol.

    `ndarray` method names count too: `np.sum(x)` calls `x.sum()` if that method exists.
    """
    return any(
        name in _PROTOCOL_METHODS
        or name.startswith("__array")
        or (not name.startswith("_") and callable(value) and hasattr(np.ndarray, name))
        for name, value in iterate_user_attributes(cls)
    )


def overloads_operators(cls: type) -> bool:
    """Return whether user code in `cls` defines an arithmetic or bitwise operator."""
    return any(name in _OPERATOR_METHODS for name, _ in iterate_user_attributes(cls))


def has_pure_instance_check(cls: type) -> bool:
    """Return whether `isinstance(x, cls)` runs no user code."""
    check = find_class_attribute(type(cls), "__instancecheck__")
    return any(check is vars(metaclass)["__instancecheck__"] for metaclass in (type, ABCMeta, type(Protocol)))


def is_standard_abstract_class(cls: type) -> bool:
    """Return whether `cls` is a standard ABC, whose relation to numbers, arrays and tuples is fixed."""
    return cls.__module__ in ("numbers", "collections.abc")


def classify_attribute(owner: Any, name: str) -> Literal["attribute", "field"]:
    """Return the kind of `AccessStep` that reads `owner.name` without running user code, or raise `LoweringError`.

    Compiled code reads an attribute once per call, so a stateful property would give different values.
    """
    cls, rewrite = type(owner), "pass its value as an argument"
    if not isinstance(find_class_attribute(cls, "__getattribute__"), WrapperDescriptorType):
        raise LoweringError(f"the attribute `{name}` of a class that defines __getattribute__", rewrite)
    has_fallback = find_class_attribute(cls, "__getattr__") is not MISSING
    stored = inspect.getattr_static(owner, name, MISSING)
    if stored is MISSING and not has_fallback:
        raise AttributeError(name)
    if stored is MISSING or (has_fallback and isinstance(stored, MemberDescriptorType)):
        raise LoweringError(f"the attribute `{name}` of a class that defines __getattr__", rewrite)
    inherited = find_class_attribute(cls, name)
    is_class = issubclass(cls, type)
    if stored is not inherited and not is_class:
        return "field" if has_fallback or _is_computed(inherited) else "attribute"
    is_enum_member = isinstance(owner, enum.EnumType) and name in owner.__members__
    if _is_computed(inherited) or (_is_computed(stored) and not is_enum_member):
        raise LoweringError(f"the property {name}", rewrite)
    return "attribute"


def _is_computed(class_attribute: object) -> bool:
    return is_descriptor(class_attribute) and not isinstance(class_attribute, _PURE_DESCRIPTORS)
