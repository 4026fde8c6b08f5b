"""Convert GNU C and C23 tokens to the C11 that pycparser accepts, and record the removed attributes."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from polyopt.frontend.c.parse.lexer import Token, skip_brackets

UNKNOWN_TYPE = "__polyopt_unknown"
OPAQUE_CALL = "__polyopt_extension"

TYPE_ATTRIBUTES = frozenset({
    "address_space", "arm_sve_vector_bits", "copy", "ext_vector_type", "hardbool", "matrix_type", "may_alias", "mode",
    "neon_polyvector_type", "neon_vector_type", "overflow_behavior", "riscv_rvv_vector_bits", "scalar_storage_order",
    "vector_size",
})  # fmt: skip
"""Attributes that change the representation or the aliasing rules of the declared type."""
ALIAS_ATTRIBUTES = frozenset({"alias", "asm", "weakref"})
"""Attributes that give an object a second name. `asm` denotes an assembler label."""
HELPER_ATTRIBUTES = frozenset({"overloadable", "target_version", "weak"})
"""Attributes with which a call may not execute the function's visible definition."""
OPENMP_ATTRIBUTES = frozenset({"directive", "sequence"})
_RECORDED = TYPE_ATTRIBUTES | ALIAS_ATTRIBUTES | HELPER_ATTRIBUTES | OPENMP_ATTRIBUTES | {"cleanup", "packed"}

_GNU_KEYWORDS = {
    "__restrict": "restrict", "__restrict__": "restrict", "__inline": "inline", "__inline__": "inline",
    "__const": "const", "__const__": "const", "__signed": "signed", "__signed__": "signed", "__volatile": "volatile",
    "__volatile__": "volatile", "__extension__": "", "__thread": "", "_Nonnull": "", "_Nullable": "",
    "__alignof__": "_Alignof", "__complex__": "_Complex",
}  # fmt: skip
_C23_KEYWORDS = {
    "bool": "_Bool", "true": "1", "false": "0", "nullptr": "0", "constexpr": "const", "thread_local": "",
    "static_assert": "_Static_assert", "alignas": "_Alignas", "alignof": "_Alignof", "typeof_unqual": "typeof",
}  # fmt: skip
_EXTENSION_TYPES = re.compile(r"__builtin_va_list|_Float\d+x?|__u?int128(_t)?|__float128|__fp16|__bf16|__auto_type")
_TYPE_OPERATORS = ("typeof", "__typeof", "__typeof__", "__typeof_unqual__", "_BitInt")
_TYPE_KEYWORDS = re.compile("char|short|int|long|float|double|(un)?signed|struct|enum")
_TAG_KEYWORDS = ("struct", "union", "enum")


class Attribute(NamedTuple):
    """An attribute that affects translation, and the offsets of the whole declaration that has it."""

    name: str
    start: int
    end: int


def standardize_tokens(tokens: Sequence[Token], *, is_c23: bool) -> tuple[list[Token], list[Attribute]]:
    """Return `tokens` with placeholders for constructs that C11 lacks and without attributes, and those attributes."""
    keywords = _GNU_KEYWORDS | _C23_KEYWORDS if is_c23 else _GNU_KEYWORDS
    output: list[Token] = []
    removed: list[tuple[str, int]] = []
    index = 0
    while index < len(tokens):
        token, end = tokens[index], index + 1
        text, next_text = keywords.get(token.text, token.text), tokens[end].text if end < len(tokens) else ""
        names: list[str] = []
        if token.kind == "literal" and re.match(r"[\d.]", text):
            text = OPAQUE_CALL if re.search(r"[ij][fl]?$", text, re.IGNORECASE) else text.replace("'", "")
        elif text in ("__attribute__", "__attribute") or text == next_text == "[":
            end = skip_brackets(tokens, index if text == "[" else end)
            text, names = "", list(_get_attribute_names(tokens[index:end]))
        elif text in ("__declspec", "_Alignas"):
            text, end = "", skip_brackets(tokens, end)
        elif text in ("asm", "__asm", "__asm__"):
            while end < len(tokens) - 1 and tokens[end].text != "(":
                end += 1
            end = skip_brackets(tokens, end)
            text, names = (OPAQUE_CALL, []) if _is_statement_start(output) else ("", ["asm"])
        elif text in _TYPE_OPERATORS:
            text, end = UNKNOWN_TYPE, skip_brackets(tokens, end)
            while output and output[-1].text in ("signed", "unsigned"):
                output.pop()
        elif text in ("__builtin_va_arg", "__builtin_types_compatible_p", "__builtin_offsetof"):
            text, end = OPAQUE_CALL, skip_brackets(tokens, end)
        elif (_EXTENSION_TYPES.fullmatch(text) and next_text != ";") or (
            is_c23 and text == "auto" and not _TYPE_KEYWORDS.fullmatch(next_text)
        ):
            text = UNKNOWN_TYPE
        removed += [(name, len(output)) for name in names if name in _RECORDED]
        if text:
            output.append(token if text == token.text else token._replace(text=text))
        index = end
    attributes = [
        Attribute(name, _find_declaration_start(output, index), _find_declaration_end(output, index))
        for name, index in removed
        if output
    ]
    return output, attributes


def _is_statement_start(preceding: Sequence[Token]) -> bool:
    """Return whether the token after `preceding` starts a statement, as opposed to following a declarator."""
    if not preceding or preceding[-1].text in (";", "{", "}", ":", "else", "do"):
        return True
    if preceding[-1].text != ")":
        return False
    return preceding[_find_group_start(preceding, len(preceding) - 1) - 1].text in ("if", "for", "while", "switch")


def _get_attribute_names(specifier: Sequence[Token]) -> Iterator[str]:
    """Yield the names in `specifier`, such as `[[gnu::a, __b__(1)]]`, without arguments and underscores."""
    index = 2 if specifier[0].text == "[" else 3
    while index < len(specifier):
        yield specifier[index].text.strip("_")
        index = skip_brackets(specifier, index) if specifier[index].text == "(" else index + 1


def _find_group_start(tokens: Sequence[Token], closing_index: int) -> int:
    depth = 0
    for index in range(closing_index, -1, -1):
        if tokens[index].text in (")", "}"):
            depth += 1
        elif tokens[index].text in ("(", "{"):
            depth -= 1
        if depth == 0:
            return index
    return 0


def _is_tag_body(tokens: Sequence[Token], brace_index: int) -> bool:
    return any(token.text in _TAG_KEYWORDS for token in tokens[max(brace_index - 2, 0) : brace_index])


def _find_declaration_start(tokens: Sequence[Token], index: int) -> int:
    """Return the start offset of the declaration, parameter list or type name around `tokens[index]`."""
    while index and tokens[index - 1].text not in (";", "{", "("):
        previous = index - 1
        if tokens[previous].text in (")", "}"):
            previous = _find_group_start(tokens, previous)
        if tokens[previous].text == "{" and not _is_tag_body(tokens, previous):
            break
        index = previous
    return tokens[index - 1].end if index else 0


def _find_declaration_end(tokens: Sequence[Token], index: int) -> int:
    """Return the end offset of the declaration around `tokens[index]`, excluding a function body."""
    while index < len(tokens) and tokens[index].text not in (";", ")", "}"):
        if tokens[index].text == "{" and tokens[index - 1].text == ")":
            break
        index = skip_brackets(tokens, index) if tokens[index].text in ("(", "{") else index + 1
    return tokens[index].start if index < len(tokens) else tokens[-1].end
