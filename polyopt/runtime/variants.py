"""Create the extension module's `Variant` objects, for compiled code or for Python callables."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from polyopt._dispatch import Variant
from polyopt.errors import RerunRequest
from polyopt.runtime import loader
from polyopt.runtime.fingerprint import compute_fingerprint
from polyopt.runtime.variant_metadata import (
    Priority,
    ResultKind,
    VariantInput,
    VariantMetadata,
)
from polyopt.support.unpatched_modules import np
lazy from polyopt.runtime.exceptions import EncodedArguments, build_exception

BoundArguments = tuple[Any, ...]
"""One value for each parameter of a function, in the order of `get_parameter_names`."""


def create_compiled_variant(metadata: VariantMetadata, threads: int | None = None) -> Variant:
    """Return a variant for `metadata`. Its library is loaded by the first call whose inputs match."""
    return Variant(
        _encode_inputs(metadata.inputs),
        compute_fingerprint,
        metadata.priority,
        link=partial(_link_variant, metadata),
        parameters=metadata.parameters,
        result_words=metadata.result_words,
        overlap=metadata.overlap,
        threads=threads or 0,
    )


def create_delegating_variant(
    inputs: Iterable[VariantInput],
    priority: Priority,
    run: Callable[[Any, BoundArguments], object],
    guard: Callable[[Any, BoundArguments], bool] | None = None,
) -> Variant:
    """Return a variant that calls `run(func, args)` if `inputs` match and `guard(func, args)` is true."""
    return Variant(_encode_inputs(inputs), compute_fingerprint, priority, delegate=run, guard=guard)


def _encode_inputs(inputs: Iterable[VariantInput]) -> tuple[tuple[Any, ...], ...]:
    return tuple(entry._replace(key=_intern_key(entry.key)) for entry in inputs)


def _intern_key(key: object) -> object:
    """Intern a string `key`, so that dictionary lookups compare it by address."""
    return sys.intern(key) if type(key) is str else key


def _link_variant(metadata: VariantMetadata) -> tuple[object, int, int, tuple[object, ...]] | None:
    """Return the library, its two entry addresses and its exit table, or None if it was evicted from the cache."""
    library = loader.load_library(metadata.library_key)
    if library is None:
        return None
    exits = tuple(
        (_count_arrays(*details), _encode_result_form(*details))
        if kind == "return"
        else partial(_FAILURE_HANDLERS[kind], *details)
        for kind, *details in metadata.exits
    )
    return (
        library,
        loader.get_symbol_address(library, "polyopt_match"),
        loader.get_symbol_address(library, "polyopt_run"),
        exits,
    )


def _raise_check_error(
    error: str, message: str, arguments: EncodedArguments | None, dtypes: tuple[str, ...], words: bytes
) -> NoReturn:
    values = (np.frombuffer(words, dtype, 1, 8 * index)[0] for index, dtype in enumerate(dtypes))
    raise build_exception(error, message, arguments, values)


def _request_rerun(*details: Any) -> NoReturn:
    try:
        _raise_check_error(*details)
    except Exception as fallback:
        raise RerunRequest(fallback) from None


_FAILURE_HANDLERS = {"raise": _raise_check_error, "rerun": _request_rerun}


def _encode_result_form(result_form: tuple[Any, ...]) -> tuple[Any, ...]:
    kind, *details = result_form
    if kind in ("tuple", "list"):
        details = list(map(_encode_result_form, details))
    elif kind in ("python", "numpy", "array"):
        details[0] = np.dtype(details[0])
    return ResultKind[kind.upper()].value, *details


def _count_arrays(result_form: tuple[Any, ...]) -> int:
    kind, *details = result_form
    if kind in ("tuple", "list"):
        return sum(map(_count_arrays, details))
    return 1 if kind == "array" else 0
