"""Load the macros, types and functions that generated C uses from the headers in `csrc/include`.

A generated file embeds only the definitions that it uses. `template.h` describes the format of the headers.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache

from polyopt.include import HEADER_DIRECTORY
from polyopt.ir import I64, INT, Type
from polyopt.ir.ops import get_libm_name
from polyopt.ir.types import ELEMENT_TYPES

_MARKER = re.compile(r"^/// (\w+)(?: for (.+))?\n", re.MULTILINE)
_TYPE_SUFFIX = re.compile(r"(?<=_)[TSIFB](?=v?(?:_|$))")
_OLDEST_VECTOR_LIBM = ("exp", "log", "pow", "sin", "cos")


def format_scalar_type(type_: Type) -> str:
    """Return the C name of the scalar `type_`."""
    if type_.is_float:
        return "float" if type_.bits == 32 else "double"
    if type_.kind == "b":
        return "bool"
    return f"uint{type_.bits}_t" if type_.kind == "u" else f"int{type_.bits}_t"


def format_type_suffix(type_: Type) -> str:
    """Return the suffix that identifies `type_` in the names of helpers, such as `f32` or `i64v`."""
    return repr(I64.to_vector(type_.vector) if type_.kind == INT.kind else type_)


def format_vector_libm_test(operation: str) -> str:
    """Return the preprocessor condition under which glibc has vector variants of `operation`."""
    min_version = 222 if operation in _OLDEST_VECTOR_LIBM else 235
    return f"defined(__x86_64__) && defined(__GLIBC__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= {min_version}"


@cache
def _get_placeholders(lane: Type, stored: Type) -> dict[str, str]:
    """Return the value of each placeholder of `template.h`, for lanes of type `lane` and elements of type `stored`."""
    is_single, is_unsigned, bits = lane.bits == 32, lane.kind == "u", lane.bits
    is_byte, unsigned_type = stored.bits == 8, f"uint{max(bits, 32)}_t"
    low_byte_indices = [index * 4 + byte for index in range(4) for byte in range(stored.bytes)]
    return {
        "T": format_scalar_type(lane),
        "BITS": str(bits),
        "BYTES": str(lane.bytes),
        "SIGNED_T": f"int{bits}_t",
        "UNSIGNED_T": unsigned_type,
        "WRAPPING_T": format_scalar_type(lane) if lane.is_float else unsigned_type,
        "FLOAT_T": "float" if is_single else "double",
        "BUILTIN_T": "int" if is_single else "long long",
        "BIT_MASK_T": "unsigned short" if is_single else "unsigned char",
        "LIBM_SUFFIX": "f" if is_single else "",
        "EXACT_QUOTIENT_LIMIT": "0x1p23f" if is_single else "0x1p52",
        "LANE_INDICES": ", ".join(map(str, range(512 // bits))),
        "INDEX_PARAMETERS": "po_i64v low_indices, po_i64v high_indices" if is_single else "po_i64v low_indices",
        "INDEX_VECTORS": "low_indices, high_indices" if is_single else "low_indices",
        "X86_PACKED": "ps" if is_single else "pd",
        "X86_PERMUTE": "__builtin_ia32_permvarsf512" if is_single else "__builtin_ia32_permvardf512",
        "X86_INTEGER": "d" if is_single else "q",
        "X86_UNSIGNED_PREFIX": "u" if is_unsigned else "",
        "X86_SIGNEDNESS": "u" if is_unsigned else "s",
        "STORED_T": format_scalar_type(stored),
        "STORED_BYTES": str(stored.bytes),
        "PACKED_T": "char" if is_byte else "short",
        "X86_STORED": "b" if is_byte else "w",
        "X86_LOAD": "qi128" if is_byte else "hi256",
        "X86_EXTEND": "s" if stored.kind == "i" else "z",
        "LOW_BYTE_INDICES": ", ".join(map(str, low_byte_indices * (32 // len(low_byte_indices)))),
    }


@cache
def _get_suffixes(lane: Type, stored: Type) -> dict[str, str]:
    return {"T": str(lane), "S": str(stored), "I": f"i{lane.bits}", "F": f"f{lane.bits}", "B": f"b{lane.bits}"}


def _substitute_placeholders(text: str, values: Mapping[str, str]) -> str:
    """Replace the uppercase identifiers that are keys of `values`. The replacements are not scanned again."""
    return re.sub(r"\b[A-Z][A-Z0-9_]*\b", lambda match: values.get(match[0], match[0]), text)


def instantiate_template(text: str, lane: Type, stored: Type | None = None) -> str:
    """Return the C in `text` for lanes of type `lane`. The type in memory, `stored`, defaults to `lane`."""
    lane = I64 if lane == INT else lane
    suffixes = _get_suffixes(lane, stored or lane)
    text = re.sub(r"\bpo_\w+", lambda name: _TYPE_SUFFIX.sub(lambda letter: suffixes[letter[0]], name[0]), text)
    text = _substitute_placeholders(text, _get_placeholders(lane, stored or lane))
    return re.sub(r"\bPASTE\(([^()]*)\)", lambda match: match[1].replace(", ", ""), text)


@cache
def _load_definitions() -> dict[str, tuple[str, Type | None]]:
    """Map the name of each definition and template instance to its text, and to its element type if it has one."""
    definitions: dict[str, tuple[str, Type | None]] = {}
    for header in HEADER_DIRECTORY.glob("*.h"):
        parts = _MARKER.split(header.read_text(encoding="utf-8"))
        for name, patterns, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            if patterns is None:
                definitions[name] = text.strip(), None
                continue
            start, end = _TYPE_SUFFIX.split(name)
            letter = name[len(start)]
            for type_ in _match_types(patterns):
                definitions[start + _get_suffixes(type_, type_)[letter] + end] = text.strip(), type_
    return definitions


@cache
def _match_types(patterns: str) -> list[Type]:
    return [type_ for type_ in ELEMENT_TYPES if any(fnmatchcase(str(type_), pattern) for pattern in patterns.split())]


def get_definition(name: str, lane: Type | None = None, /, **values: str) -> str:
    """Return the definition `name`, without its dependencies, with the placeholders in `values` replaced.

    `lane` is the lane type of a memory access, if that differs from the element type in `name`.
    """
    text, element = _load_definitions()[name]
    if element is not None:
        text = instantiate_template(text, lane or element, element)
    return _substitute_placeholders(text, values) if values else text


class HelperLibrary:
    """The definitions that precede the code of one file, in dependency order."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    @staticmethod
    def has_definition(name: str) -> bool:
        """Return whether a header defines `name`."""
        return name in _load_definitions()

    @staticmethod
    def is_complete(name: str) -> bool:
        """Return whether a header defines `name` for all targets, with no `PORTABLE_BODY` left to generate."""
        return HelperLibrary.has_definition(name) and "PORTABLE_BODY" not in _load_definitions()[name][0]

    def __contains__(self, name: str) -> bool:
        return name in self._texts

    def use_definition(self, name: str, lane: Type | None = None) -> str:
        """Add the header definition `name` and its dependencies. `lane` is as in `get_definition`."""
        if name not in self._texts:
            self.define_with_dependencies(name, get_definition(name, lane))
        return name

    def use_with_body(self, name: str, portable_body: str) -> str:
        """Add the header definition `name`, with the lines of `portable_body` in place of its `PORTABLE_BODY`."""
        return self.define_with_dependencies(
            name, re.sub(r" *PORTABLE_BODY\(.*\);", lambda _: portable_body, get_definition(name))
        )

    def define_with_dependencies(self, name: str, text: str) -> str:
        """Add `text` as the definition `name`, after the header definitions to which it refers."""
        for other in re.findall(r"\b(?:po|PO)_\w+", text):
            if other != name and self.has_definition(other):
                self.use_definition(other)
        return self.add_definition(name, text)

    def add_definition(self, name: str, text: str) -> str:
        """Add `text`, whose dependencies are already defined, unless `name` has a definition."""
        self._texts.setdefault(name, text.strip())
        return name

    def declare_vector_libm(self, operation: str, type_: Type, arity: int) -> str:
        """Declare an alias of a libm function, so that the compiler may call its vector variants."""
        function = get_libm_name(operation, type_)
        ctype = format_scalar_type(type_)
        text = get_definition(
            "vector_libm_declaration",
            T=ctype,
            HAS_VECTOR_LIBM=format_vector_libm_test(operation),
            LIBM_ALIAS=f"po_{function}",
            LIBM_FUNCTION=function,
            LIBM_PARAMETERS=", ".join([ctype] * arity),
            LIBM_SYMBOL=f'"{function}"',
        )
        return self.add_definition(f"po_{function}", text)

    def to_source(self) -> str:
        """Return the standard includes, followed by all added definitions."""
        return "\n".join(text + "\n" for text in [get_definition("standard_includes"), *self._texts.values()])
