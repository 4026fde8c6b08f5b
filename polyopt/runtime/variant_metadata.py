"""The metadata that the dispatcher needs for a variant, as plain data that the cache can store.

The enums in csrc/ repeat the values of these enums.
"""

import marshal
from enum import IntEnum
from typing import Any, NamedTuple

from polyopt.runtime.fingerprint import is_portable


class AccessKind(IntEnum):
    """How an input is reached from its parent: the function itself, or the kind of an `AccessStep`."""

    FUNCTION = 0
    ARGUMENT = 1
    GLOBAL = 2
    CELL = 3
    DEFAULT = 4
    ATTRIBUTE = 5
    ITEM = 6
    FIELD = 7
    METHOD = 8
    ISINSTANCE = 9
    MODULE = 10


class Expectation(IntEnum):
    """The kind of guard on an input."""

    ANY = 0
    ARRAY = 1
    INSTANCE = 2
    CONSTANT = 3


class PassingMode(IntEnum):
    """How an input is passed to compiled code: as an array, a number, or a part of a complex number."""

    READ = 0
    WRITTEN = 1
    NUMBER = 2
    REAL = 3
    IMAGINARY = 4


class OverlapMode(IntEnum):
    """Whether the calls that a variant accepts have a written array that may overlap another."""

    NEVER = 0
    ALWAYS = 1
    EITHER = 2


class ResultKind(IntEnum):
    """The kind of a node in the form of an `ir.Return`."""

    PYTHON = 0
    NUMPY = 1
    ARRAY = 2
    ARGUMENT = 3
    AGAIN = 4
    CONSTANT = 5
    TUPLE = 6
    LIST = 7


class Priority(IntEnum):
    """The order in which variants are tried. A `SCHEDULED` one was autotuned or scheduled by the user."""

    SCHEDULED = 0
    SPECIALIZED = 1
    GENERAL = 2
    INTERPRETED = 3


class VariantInput(NamedTuple):
    """One object that a variant depends on: how to access it, and the guard that it must satisfy."""

    access_kind: AccessKind
    parent: int = 0
    """The index of the input that the access is applied to."""
    key: Any = None
    operand: int = 0
    """An index into the arguments or the closure, or a distance from the end of the defaults (0 for keyword-only).

    For `ISINSTANCE`, the index of the input that is the class.
    """
    expectation: Expectation = Expectation.ANY
    fingerprint: str = ""
    """The fingerprint of a constant or of an instance's type, or the dtype name of an array."""
    length: int = -1
    """The length of an instance, or the rank of an array; -1 for any."""
    writable: int = -1
    layout: int = -1
    """The result of `_dispatch.classify_layout`, or -1 for any. It stops strided code from matching dense arrays."""


class VariantMetadata(NamedTuple):
    """A fully compiled variant."""

    library_key: str
    """The cache key of the compiled code."""
    inputs: tuple[VariantInput, ...]
    parameters: tuple[tuple[int, PassingMode], ...]
    """For each parameter of the code, the index of its input and how it is passed."""
    exits: tuple[tuple[Any, ...], ...]
    """Indexed by the return code: ("return", form), or ("raise", error, message, arguments, dtypes of values).

    "rerun" takes the same fields as "raise", and requests a rerun in the interpreter. A form is that of `ir.Return`,
    with the rank appended to each "array".
    """
    result_words: int
    overlap: OverlapMode
    priority: Priority
    is_cacheable: bool = True
    """Whether later processes may use the variant."""
    kernels: tuple[Any, ...] = ()
    """If the code is a host program, the fields of its `DeviceModule`."""
    compiler_identity: str = ""
    """The result of `get_compiler_identity` for the compiler that built the library."""


class FallbackMetadata(NamedTuple):
    """A variant that runs some statements in the interpreter."""

    inputs: tuple[VariantInput, ...]
    blocked: frozenset[int]
    """The statements that cannot be compiled, as indices into `fallback.partition.list_statements`."""
    is_cacheable: bool
    """False if a cached copy would cost performance after the cause of the fallback is removed."""
    priority: Priority = Priority.INTERPRETED


def serialize_metadata(metadata: VariantMetadata | FallbackMetadata) -> bytes | None:
    """Return `metadata` as bytes, or None if it is valid only in this process."""
    if not all(is_portable(entry.fingerprint) for entry in metadata.inputs) or not metadata.is_cacheable:
        return None
    try:
        return marshal.dumps({name: _encode_field(value) for name, value in metadata._asdict().items()}, 2)
    except ValueError:
        return None


def _encode_field(value: Any) -> Any:
    """Return `value` with this module's enums as ints and its inputs as tuples, since `marshal` rejects subclasses."""
    if type(value) in (tuple, VariantInput):
        return tuple(map(_encode_field, value))
    return int(value) if isinstance(value, AccessKind | Expectation | PassingMode | OverlapMode | Priority) else value


def deserialize_metadata(content: bytes) -> VariantMetadata | FallbackMetadata:
    """Return the metadata that `serialize_metadata` encoded as `content`."""
    fields = marshal.loads(content)
    fields["inputs"] = tuple(
        entry._replace(access_kind=AccessKind(entry.access_kind), expectation=Expectation(entry.expectation))
        for entry in map(VariantInput._make, fields["inputs"])
    )
    fields["priority"] = Priority(fields["priority"])
    if "blocked" in fields:
        return FallbackMetadata(**fields)
    fields["parameters"] = tuple((index, PassingMode(mode)) for index, mode in fields["parameters"])
    fields["overlap"] = OverlapMode(fields["overlap"])
    return VariantMetadata(**fields)
