"""Inspect classes without running any of their code."""

from collections import namedtuple
from collections.abc import Iterator
from typing import Any

from polyopt.support.unpatched_modules import is_immutable_class

MISSING = sentinel("MISSING")
FieldDescriptor: Any = type(vars(namedtuple("Sample", "field"))["field"])


def find_class_attribute(cls: type, name: str) -> Any:
    """Return the attribute `name` of `cls` or its bases without invoking descriptors, or `MISSING`."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def iterate_user_attributes(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each attribute that Python code outside `enum` defines in `cls` and its bases."""
    for base in cls.__mro__:
        if not is_immutable_class(base) and base.__module__ != "enum":
            yield from tuple(vars(base).items())


def is_descriptor(value: object) -> bool:
    """Return whether the type of `value` defines `__get__`."""
    return find_class_attribute(type(value), "__get__") is not MISSING


def get_field_index(descriptor: object) -> int | None:
    """Return the index that the named tuple field `descriptor` reads, or None if it is not such a field."""
    return int(descriptor.__reduce__()[1][0]) if type(descriptor) is FieldDescriptor else None
