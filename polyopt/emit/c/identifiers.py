"""Escape user-supplied names and text for use in C source."""

import re
from collections.abc import Iterable

from polyopt.ir.effects import Symbol
from polyopt.ir.names import get_base_name
from polyopt.ir.ops import OPERATIONS

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const consteval
    constexpr constinit const_cast continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator
    or or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename typeof
    typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
_LIBRARY_NAMES = """
    NULL NAN INFINITY EOF BUFSIZ MAXFLOAT linux unix i386 errno stdin stdout stderr math_errhandling
    isnan fabs fabsf fma fmaf malloc free memcpy snprintf
"""
_LIBM_NAMES = (name + suffix for name, operation in OPERATIONS.items() if operation.is_libm for suffix in ("", "f"))
_RESERVED_WORDS = frozenset([*_KEYWORDS.split(), *_LIBRARY_NAMES.split(), *_LIBM_NAMES])
_RESERVED_PREFIX = re.compile(r"_|\d|po_|PO_|omp_|$")
_MACRO_PATTERN = re.compile(r"(M|FP|HUGE|MATH|EXIT|MB)_\w+|[A-Z0-9_]+_(MIN|MAX|WIDTH|ENDIAN|SETSIZE)|W[A-Z]{5,}|\w+_t")


def to_identifier(name: str) -> str:
    """Return `name`, changed as little as possible to avoid C, C++, standard library and generated identifiers."""
    text = re.sub(r"[^A-Za-z0-9_]", lambda match: "_" if match[0].isascii() else f"u{ord(match[0]):04x}", name)
    if _RESERVED_PREFIX.match(text):
        text = f"v{text}"
    if _MACRO_PATTERN.fullmatch(text):
        return f"v{text}_"
    return f"{text}_" if text in _RESERVED_WORDS else text


def to_string_literal(text: str) -> str:
    """Return a C literal of the UTF-8 bytes of `text`. Question marks are escaped, since they could form trigraphs."""
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in encoded) + '"'


def to_comment(text: str) -> str:
    """Return a one-line C comment that contains `text`, escaped so that it cannot end or extend the comment."""
    printable = "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in " ".join(text.split()))
    return "/* " + re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable) + " */"


class IdentifierTable:
    """Assigns a unique C identifier to each variable, buffer and generated temporary."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._used_names = set(reserved)
        self._assigned: dict[Symbol, str] = {}
        self._last_suffix: dict[str, int] = {}

    def create_unique(self, name_hint: str) -> str:
        """Reserve and return an unused identifier based on `name_hint`."""
        name = base = to_identifier(name_hint)
        while name in self._used_names:
            self._last_suffix[base] = self._last_suffix.get(base, 0) + 1
            name = to_identifier(f"{base}_{self._last_suffix[base]}")
        self._used_names.add(name)
        return name

    def __getitem__(self, name: Symbol) -> str:
        if name not in self._assigned:
            self._assigned[name] = self.create_unique(get_base_name(name.name))
        return self._assigned[name]
