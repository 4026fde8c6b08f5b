"""Parse argument type strings: `f64` for a scalar, `f32[N,3]` for a C-contiguous array."""

import re
from collections.abc import Mapping
from typing import Any

from polyopt.frontend.python.import_arguments import DeclaredType
from polyopt.support.unpatched_modules import np

_DTYPE_BY_SHORT_NAME = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind, sizes in
          {"i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (4, 8), "c": (8, 16)}.items() for size in sizes}  # fmt: skip
_DTYPES = {
    "bool": np.dtype(bool),
    **_DTYPE_BY_SHORT_NAME,
    **{dtype.name: dtype for dtype in _DTYPE_BY_SHORT_NAME.values()},
}
_PYTHON_TYPE_ALIASES = {"int": "i64", "float": "f64", "complex": "c128"}
_WEAK_TYPE_NAMES = ("bool", *_PYTHON_TYPE_ALIASES, *_PYTHON_TYPE_ALIASES.values())
"""Scalars of these types are Python numbers (weakly typed in NumPy's promotion), which is what most callers pass."""
_ARRAY_TYPE_PATTERN = re.compile(r"\s*(bool|int|float|complex|[a-z]+\d+)\s*\[.*", re.DOTALL)
_TYPE_PATTERN = re.compile(
    rf"\s*(bool|int|float|complex|(f|i|u|c|float|u?int|complex)\d+)\s*|{_ARRAY_TYPE_PATTERN.pattern}", re.DOTALL
)


def parse_type_string(text: str) -> DeclaredType:
    """Return the type that `text` declares. Raise `ValueError` if `text` is malformed."""
    match = re.fullmatch(r"\s*(\w+)\s*(?:\[([^\[\]]*)\])?\s*", text)
    if not match:
        raise ValueError(f"{text!r} is not a type; write an array as 'f64[N,K]' and a number as 'f64'")
    name, axes = match.groups()
    if (dtype := _DTYPES.get(_PYTHON_TYPE_ALIASES.get(name, name))) is None:
        raise ValueError(
            f"unknown element type {name!r} in {text!r}; use one of bool, {', '.join(_DTYPE_BY_SHORT_NAME)}"
        )
    if axes and axes.count(",") >= 64:
        raise ValueError(f"too many axes in {text!r}; NumPy allows 64")
    if axes is None:
        return DeclaredType(dtype, is_python_number=name in _WEAK_TYPE_NAMES)
    return DeclaredType(
        dtype, tuple(_parse_extent(axis.strip(), text) for axis in axes.split(",")) if axes.strip() else ()
    )


def parse_type_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with type strings such as `"f64[N,K]"` parsed. Other strings remain values."""
    return {
        name: parse_type_string(value) if isinstance(value, str) and _TYPE_PATTERN.fullmatch(value) else value
        for name, value in arguments.items()
    }


def require_value_arguments(method: str, arguments: Mapping[str, Any]) -> None:
    """Raise `TypeError` if `arguments` contains an array type string. `method` names the caller."""
    if type_arguments := [
        value for value in arguments.values() if isinstance(value, str) and _ARRAY_TYPE_PATTERN.fullmatch(value)
    ]:
        raise TypeError(f"{method} calls the function, so it needs an array instead of the type {type_arguments[0]!r}")


def _parse_extent(axis: str, text: str) -> int | str:
    if axis.isidentifier():
        return axis
    if axis.isascii() and axis.isdigit() and len(axis) < 20 and int(axis) <= 2**48:
        return int(axis)
    raise ValueError(f"invalid axis {axis!r} in {text!r}; give each axis a name or a length, as in 'f64[N,3]'")
