"""Build the exception for a failed `ir.Check`."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any
lazy from pkgutil import resolve_name

from polyopt.support.unpatched_modules import np

type EncodedValue = tuple[Any, ...]
type EncodedArguments = tuple[tuple[EncodedValue, ...], tuple[tuple[str, EncodedValue], ...]]
"""The positional and keyword arguments of a call, in the encoding of `ir.Check.arguments`."""

_FUNCTIONS: dict[str, Callable[..., object]] = {
    "add": operator.add,
    "ascii": ascii,
    "dtype": np.dtype,
    "format": format,
    "join": lambda *parts: "".join(parts),
    "list": lambda *items: list(items),
    "mod": operator.mod,
    "repr": repr,
    "str": str,
    "str.format": str.format,
    "tuple": lambda *items: items,
}


def build_exception(
    error: str, message: str, arguments: EncodedArguments | None, values: Iterable[Any]
) -> BaseException:
    """Return the exception for a check with the fields `error`, `message` and `arguments`.

    `values` holds the check's run-time operands as NumPy scalars.
    """
    factory: Callable[..., BaseException] = resolve_name(error if ":" in error else f"builtins:{error}")
    if arguments is not None:
        return _call_with_encoded_arguments(factory, arguments, iter(values))
    values = tuple(values)
    return factory(message.format(*values) if values else message) if message else factory()


def _call_with_encoded_arguments[R](
    function: Callable[..., R], arguments: EncodedArguments, values: Iterator[Any]
) -> R:
    positional, keywords = arguments
    args = [_decode_value(encoded, values) for encoded in positional]
    return function(*args, **{name: _decode_value(encoded, values) for name, encoded in keywords})


def _decode_value(encoded: EncodedValue, values: Iterator[Any]) -> object:
    match encoded:
        case ("python" | "numpy" as kind, name):
            dtype = np.dtype(name)
            number = dtype.type(complex(next(values), next(values)) if dtype.kind == "c" else next(values))
            return number.item() if kind == "python" else number
        case ("call", name, arguments):
            return _call_with_encoded_arguments(_FUNCTIONS[name], arguments, values)
    return encoded[1]
