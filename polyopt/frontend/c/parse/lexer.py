"""A minimal C lexer, for finding pragmas, functions and statements without parsing."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

NEWLINE = re.compile(r"\r\n|\r|\n")
_SPLICE = r"\\[ \t]*(?:\r\n|\r|\n)"
_COMMENT = rf"/\*.*?\*/|//(?:{_SPLICE}|[^\r\n])*"
_QUOTED = r""""(?:\\\r\n|\\.|[^"\\\r\n])*"|'(?:\\.|[^'\\\r\n])*'"""
_TOKEN = re.compile(
    rf"(?P<blank>{_COMMENT}|{_SPLICE}|[\s\ufeff]+)"
    rf"|(?P<directive>\#(?:{_SPLICE}|{_COMMENT}|{_QUOTED}|[^\r\n])*)"
    rf"|(?P<literal>{_QUOTED}|\.?\d(?:[eEpP][+-]|[\w.]|'(?=\w))*)"
    r"|(?P<name>[\w$]+)"
    r"|(?P<symbol>.)",
    re.DOTALL,
)
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    """A token and its offsets. `kind` is `name`, `literal`, `symbol` or `directive`."""

    kind: str
    text: str
    start: int
    end: int


def tokenize(text: str) -> list[Token]:
    """Return the identifiers, literals, punctuation characters and whole directives of `text`, without comments."""
    matches = _TOKEN.finditer(text)
    return [
        Token(token_match.lastgroup or "", token_match[0], token_match.start(), token_match.end())
        for token_match in matches
        if token_match.lastgroup != "blank"
    ]


def split_tokens(text: str) -> list[str]:
    """Return the text of each token of `text`, including the tokens inside directives."""
    return [
        word
        for token in tokenize(text)
        for word in (("#", *split_tokens(token.text[1:])) if token.kind == "directive" else (token.text,))
    ]


def get_pragma_words(tokens: Sequence[Token], index: int) -> list[str]:
    """Return the operands of the `#pragma` or `_Pragma("...")` at `tokens[index]`; empty for any other token."""
    if tokens[index].text == "_Pragma" and index + 2 < len(tokens):
        return split_tokens(tokens[index + 2].text[1:-1])
    directive = split_tokens(tokens[index].text) if tokens[index].kind == "directive" else []
    return directive[2:] if directive[:2] == ["#", "pragma"] else []


def escape_universal_names(text: str) -> str:
    """Replace the backslash of each universal character name in `text` with `$`, which pycparser accepts."""
    return text.replace("\\U", "$U")


def unescape_universal_names(text: str) -> str:
    """Replace each escaped universal character name in `text` with its character."""
    return re.sub(r"\$U([\da-fA-F]{8})", lambda match: chr(int(match[1], 16)), text)


def get_line_number(text: str, offset: int) -> int:
    """Return the 1-based number of the line of `text` that contains `offset`."""
    return len(NEWLINE.findall(text, 0, offset)) + 1


def find_line_start(text: str, offset: int) -> int:
    """Return the start offset of the line of `text` that contains `offset`."""
    return max(text.rfind("\n", 0, offset), text.rfind("\r", 0, offset)) + 1


def skip_brackets(tokens: Sequence[Token], opening_index: int) -> int:
    """Return the index after the bracket that closes `tokens[opening_index]`."""
    opening_bracket, depth = tokens[opening_index].text, 0
    for index in range(opening_index, len(tokens)):
        if tokens[index].text == opening_bracket:
            depth += 1
        elif tokens[index].text == _CLOSING_BRACKETS.get(opening_bracket):
            depth -= 1
        if depth == 0:
            return index + 1
    return len(tokens)


def skip_statement(tokens: Sequence[Token], start: int) -> int:
    """Return the index after the statement that begins at `start`. `tokens` must contain no directives."""
    if start + 1 >= len(tokens):
        return len(tokens)
    match tokens[start].text:
        case "{":
            return skip_brackets(tokens, start)
        case "for" | "while" | "switch" | "_Pragma":
            return skip_statement(tokens, skip_brackets(tokens, start + 1))
        case "if":
            end = skip_statement(tokens, skip_brackets(tokens, start + 1))
            return skip_statement(tokens, end + 1) if end < len(tokens) and tokens[end].text == "else" else end
        case "do":
            start = skip_statement(tokens, start + 1)
        case _ if tokens[start + 1].text == "for":  # a macro, such as one that expands to a pragma
            return skip_statement(tokens, start + 1)
    while start < len(tokens) and tokens[start].text != ";":
        start = skip_brackets(tokens, start) if tokens[start].text in _CLOSING_BRACKETS else start + 1
    return min(start + 1, len(tokens))


def split_declarations(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Yield the file-scope declarations and function definitions in `tokens`, which must contain no directives."""
    start = index = 0
    while index < len(tokens):
        text = tokens[index].text
        is_body = text == "{" and index > start and tokens[index - 1].text in (")", ";")
        is_body = is_body and not any(
            token.text in ("=", "typedef") for token in iter_outermost_tokens(tokens[start:index])
        )
        index = skip_brackets(tokens, index) if text in _CLOSING_BRACKETS else index + 1
        if text == ";" or is_body:
            yield tokens[start:index]
            start = index


def iter_outermost_tokens(tokens: Sequence[Token]) -> Iterator[Token]:
    """Yield the members of `tokens` that are outside all brackets, and the opening bracket of each group."""
    index = 0
    while index < len(tokens):
        yield tokens[index]
        index = skip_brackets(tokens, index) if tokens[index].text in _CLOSING_BRACKETS else index + 1


def find_function_body(declaration: Sequence[Token], name: str) -> Sequence[Token] | None:
    """Return the tokens between the braces if `declaration` defines the function `name`, or else None."""
    outer_tokens = list(iter_outermost_tokens(declaration))
    pairs = [(a.text, b.text) for a, b in zip(outer_tokens, outer_tokens[1:], strict=False)]
    if outer_tokens[-1].text != "{" or (name, "(") not in pairs:
        return None
    return declaration[declaration.index(outer_tokens[-1]) + 1 : -1]
