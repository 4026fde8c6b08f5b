"""The source ranges of the regions in a C file before preprocessing."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from polyopt.errors import Error, Location
from polyopt.frontend.c.parse.lexer import (
    NEWLINE,
    Token,
    find_line_start,
    get_line_number,
    get_pragma_words,
    skip_brackets,
    skip_statement,
    split_tokens,
    tokenize,
)

ENCODING = {"encoding": "utf-8", "errors": "surrogateescape"}
"""These options round-trip arbitrary bytes, so comments may use any encoding."""
_LOOP_PRAGMA = re.compile(
    r"(omp ((parallel|masked|master) )*(for|simd|loop|taskloop|distribute|teams|target(?! (enter|exit|update))|atomic)"
    r"|omp (unroll|tile)|acc (parallel|kernels|serial|loop)|GCC (ivdep|unroll|novector)|clang loop"
    r"|(no)?unroll(_and_jam)?|ivdep|(no)?vector|simd|loop_count)\b"
)
"""Pragmas that cannot be separated from the next statement by a block."""


def decode_source(data: bytes) -> str:
    """Decode `data` as UTF-8, preserving invalid bytes."""
    return data.decode(**ENCODING)


def encode_source(text: str) -> bytes:
    """Encode `text`; the inverse of `decode_source`."""
    return text.encode(**ENCODING)


@dataclass(frozen=True)
class Span:
    """The offsets of a region. `start` and `end` include its pragmas; `first` and `last` exclude them.

    `pragma_start` is the offset of the preceding pragmas that apply to the region's first loop, or else `start`.
    """

    pragma_start: int
    start: int
    first: int
    last: int
    end: int


@dataclass(frozen=True)
class SourceFile:
    """The path and the text of a C file."""

    path: str
    text: str

    @classmethod
    def from_path(cls, path: str | Path) -> SourceFile:
        """Read the file at `path`. Raise `Error` if it is unreadable or contains NUL bytes."""
        try:
            text = decode_source(Path(path).read_bytes())
        except OSError as error:
            raise Error(f"{path}: {error.strerror}") from error
        if "\0" in text:
            raise Error(f"{path}: contains NUL bytes, so it may be UTF-16; save it as UTF-8")
        return cls(str(path), text)

    @cached_property
    def tokens(self) -> list[Token]:
        """All tokens of the file, including directives."""
        return tokenize(self.text)

    @cached_property
    def code_tokens(self) -> list[Token]:
        """The tokens other than directives."""
        return [token for token in self.tokens if token.kind != "directive"]

    @cached_property
    def newline(self) -> str:
        """The file's first line terminator, or LF if it has none."""
        match = NEWLINE.search(self.text)
        return match[0] if match else "\n"

    def get_location(self, offset: int) -> Location:
        """Return the path, line and column of `offset`."""
        return Location(self.path, get_line_number(self.text, offset), offset - find_line_start(self.text, offset) + 1)

    def find_pragma_spans(self) -> list[Span]:
        """Return the spans between `#pragma scop` and `#pragma endscop`."""
        spans, opening_pragma = [], None
        for token in self.tokens:
            match split_tokens(token.text) if token.kind == "directive" else []:
                case ["#", "pragma", "scop"] if opening_pragma is None:
                    opening_pragma = token
                case ["#", "pragma", "scop"]:
                    raise self._create_pragma_error(token, "#pragma scop inside another region")
                case ["#", "pragma", "endscop"] if opening_pragma is not None:
                    spans.append(
                        Span(
                            self._find_pragma_start(opening_pragma.start),
                            opening_pragma.start,
                            opening_pragma.end,
                            token.start,
                            token.end,
                        )
                    )
                    opening_pragma = None
                case ["#", "pragma", "endscop"]:
                    raise self._create_pragma_error(token, "#pragma endscop without #pragma scop")
        if opening_pragma is not None:
            raise self._create_pragma_error(opening_pragma, "#pragma scop without #pragma endscop")
        return spans

    def _create_pragma_error(self, token: Token, message: str) -> Error:
        location = self.get_location(token.start)
        return Error(f"{location}:{location.column}: {message}")

    def find_loop_spans(self, function: str) -> Iterator[list[Span]]:
        """Yield, for each definition of `function`, the spans of its top-level statements that contain loops."""
        for body in (braced[1:-1] for braced in self._iter_function_bodies(function)):
            spans, start = [], 0
            while start < len(body):
                end = skip_statement(body, start)
                if any(token.text in ("for", "while") for token in body[start:end]):
                    first, last = body[start].start, body[end - 1].end
                    spans.append(Span(self._find_pragma_start(first), first, first, last, last))
                start = end
            yield spans

    def is_inside_function(self, offset: int, name: str) -> bool:
        """Return whether `offset` is in the body of a function called `name`."""
        return any(body[0].start <= offset < body[-1].end for body in self._iter_function_bodies(name))

    def is_balanced(self, span: Span) -> bool:
        """Return whether the same conditional directives are open at the start and at the end of `span`."""
        return self._find_open_conditionals(span.pragma_start) == self._find_open_conditionals(span.end)

    def _iter_function_bodies(self, name: str) -> Iterator[Sequence[Token]]:
        """Yield the tokens of the body of each definition of the function `name`, including the braces."""
        for index, token in enumerate(self.code_tokens[:-1]):
            if token.text == name and self.code_tokens[index + 1].text == "(":
                opening = skip_brackets(self.code_tokens, index + 1)
                if opening < len(self.code_tokens) and self.code_tokens[opening].text == "{":
                    yield self.code_tokens[opening : skip_brackets(self.code_tokens, opening)]

    def get_preceding_directives(self, offset: int) -> Iterator[int]:
        """Yield the token indices of the directives and `_Pragma` operators directly before `offset`, last first."""
        index = bisect_left(self.tokens, offset, key=lambda token: token.start)
        while index:
            if self.tokens[index - 1].kind == "directive":
                index -= 1
            elif index >= 4 and self.tokens[index - 4].text == "_Pragma":
                index -= 4
            else:
                return
            yield index

    def _find_pragma_start(self, offset: int) -> int:
        """Return the offset of the loop pragmas before `offset`, including the conditional directives around them."""
        pragma_start, is_pending = offset, False
        for index in self.get_preceding_directives(offset):
            start = self.tokens[index].start
            if _LOOP_PRAGMA.match(" ".join(get_pragma_words(self.tokens, index))):
                pragma_start, is_pending = start, True
            if is_pending and self._find_open_conditionals(start) == self._find_open_conditionals(offset):
                pragma_start, is_pending = start, False
        return pragma_start

    def find_insertion_offset(self, function: str, line: int, region_offset: int) -> int:
        """Return a file-scope offset before `function`, which starts on `line`, that is active whenever `region_offset`
        is.
        """
        line_starts = [0, *(match.end() for match in NEWLINE.finditer(self.text))]
        following = [
            token_index
            for token_index, token in enumerate(self.tokens)
            if line_starts[line - 1] <= token.start < region_offset
        ]
        index = next(
            (token_index for token_index in following if self.tokens[token_index].text == function), following[0]
        )
        while index and not _is_declaration_end(self.tokens[index - 1]):
            index -= 1
        while _get_directive_keyword(self.tokens[index]) not in ("", "pragma"):
            index += 1
        open_at_function = self._find_open_conditionals(self.tokens[index].start)
        open_at_region = self._find_open_conditionals(region_offset)
        closed = [token for token in open_at_function if open_at_function[token] != open_at_region.get(token)]
        index = self.tokens.index(closed[0]) if closed else index
        if index == 0:
            return 1 if self.text.startswith("\ufeff") else 0
        previous = self.tokens[index - 1].end
        rest_of_line = re.compile(r"[ \t]*(?://[^\r\n\\]*|/\*[^\r\n*]*\*/[ \t]*)?(?:\r\n|\r|\n)").match(
            self.text, previous
        )
        return rest_of_line.end() if rest_of_line else previous

    def _find_open_conditionals(self, offset: int) -> dict[Token, list[Token]]:
        """Map the `#if` of each conditional that is open at `offset` to its earlier `#elif` and `#else` directives."""
        conditionals: dict[Token, list[Token]] = {}
        for token in self.tokens:
            keyword = _get_directive_keyword(token) if token.start < offset else ""
            if keyword.startswith("if"):
                conditionals[token] = []
            elif keyword.startswith("el") and conditionals:
                conditionals[next(reversed(conditionals))].append(token)
            elif keyword == "endif" and conditionals:
                conditionals.popitem()
        return conditionals

    def find_tested_macros(self, start: int, end: int) -> set[str]:
        """Return the names that the conditional directives around and between `start` and `end` test."""
        enclosing = [
            token
            for first, alternatives in self._find_open_conditionals(start).items()
            for token in (first, *alternatives)
        ]
        between = [
            token
            for token in self.tokens
            if start <= token.start < end and _get_directive_keyword(token).startswith(("if", "el"))
        ]
        return {
            word for token in enclosing + between for word in split_tokens(token.text)[2:] if word.isidentifier()
        } - {"defined"}


def _is_declaration_end(token: Token) -> bool:
    return token.text in (";", "{", "}") or _get_directive_keyword(token) == "include"


def _get_directive_keyword(token: Token) -> str:
    return "".join(split_tokens(token.text)[1:2]) if token.kind == "directive" else ""
