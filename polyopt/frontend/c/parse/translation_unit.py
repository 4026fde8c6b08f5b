"""A preprocessed translation unit whose declarations are parsed on demand.

System headers use many extensions that pycparser rejects, and parsing them is slow.
"""

import os
import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from pycparser import CParser, c_ast
from pycparser.c_lexer import CLexer
from pycparser.c_parser import ParseError

from polyopt.errors import Location, UnsupportedConstruct, UnsupportedError
from polyopt.frontend.c.parse.extensions import UNKNOWN_TYPE, standardize_tokens
from polyopt.frontend.c.parse.lexer import (
    NEWLINE,
    Token,
    escape_universal_names,
    find_function_body,
    find_line_start,
    iter_outermost_tokens,
    skip_brackets,
    skip_statement,
    split_declarations,
    tokenize,
)
from polyopt.frontend.c.parse.source_ranges import SourceFile, decode_source

_C17_VERSION = 201710
_MARKER = re.compile(r'#\s*(?:line\s+)?(\d+) "((?:\\.|[^"\\])*)"([ \d]*)')
_SPECIFIERS = re.compile(r"typedef|void|char|short|int|long|float|double|(un)?signed|const|volatile|restrict|_[A-Z]\w+")


def create_unsupported_error(
    location: Location, construct: str, rewrite: str = "move it out of the region"
) -> UnsupportedError:
    """Return the error for the unsupported `construct` at `location`, with the suggested `rewrite`."""
    return UnsupportedError(UnsupportedConstruct(location, construct, rewrite))


@dataclass(frozen=True, eq=False)
class Declaration:
    """A file-scope declaration or function definition, without compiler extensions."""

    tokens: Sequence[Token]
    location: Location
    last_line: int
    is_system: bool

    @cached_property
    def names(self) -> frozenset[str]:
        """The identifiers and keywords in the declaration."""
        return frozenset(token.text for token in self.tokens if token.kind == "name")

    @property
    def start(self) -> int:
        """The offset of the first token."""
        return self.tokens[0].start


class _Lexer(CLexer):  # type: ignore[misc]
    """A lexer that records its position, which some of pycparser's errors omit."""

    last_position = (2, 1)

    def token(self) -> Any:
        token = super().token()
        self.last_position = (token.lineno, token.column) if token else self.last_position
        return token


class TranslationUnit:
    """The tokens, directives and file-scope declarations of a preprocessor's output."""

    def __init__(self, text: str) -> None:
        self.text = escape_universal_names(text)
        all_tokens = tokenize(self.text)
        self.directives = [token for token in all_tokens if token.kind == "directive"]
        self._markers = [(token, match) for token in self.directives if (match := _MARKER.match(token.text))]
        self._line_ends = [newline.start() for newline in re.finditer("\n", self.text)]
        version = re.search(r"^#define __STDC_VERSION__ (\d+)", self.text, re.MULTILINE)
        code, self.attributes = standardize_tokens(
            [token for token in all_tokens if token.kind != "directive"],
            is_c23=version is not None and int(version[1]) > _C17_VERSION,
        )
        self.declarations = [self._create_declaration(tokens) for tokens in split_declarations(code)]
        self.typedefs: dict[str, Declaration] = {}
        for declaration in self.declarations:
            if any(token.text == "typedef" for token in declaration.tokens[:4]):
                self.typedefs |= dict.fromkeys(list(self._iter_typedef_names(declaration.tokens)), declaration)
        self._parsed: dict[Declaration, list[c_ast.Node]] = {}

    def find_origin(self, offset: int) -> tuple[Location, bool]:
        """Return the source location of the text at `offset`, and whether it is in a system header."""
        token, marker = self._markers[bisect(self._markers, offset, key=lambda pair: pair[0].start) - 1]
        line = int(marker[1]) + bisect(self._line_ends, offset) - bisect(self._line_ends, token.start) - 1
        file = _unescape_path(marker[2])
        return Location(file, line, 1), "3" in marker[3].split() or file == "<built-in>"

    @cached_property
    def input_paths(self) -> set[str]:
        """The paths of the file and of every header that it includes."""
        return {_unescape_path(marker[2]) for _, marker in self._markers}

    def get_attributes(self, node: c_ast.Node) -> set[str]:
        """Return the recorded attributes of the declarations that contain `node`."""
        offset = self.get_offset(node) if node.coord else -1
        return {attribute.name for attribute in self.attributes if attribute.start <= offset < attribute.end}

    def get_symbol_attributes(self, name: str) -> set[str]:
        """Return the recorded attributes of the file-scope declarations of `name` outside system headers."""
        declarations = (
            declaration for declaration in self.declarations if not declaration.is_system and name in declaration.names
        )
        offsets = [
            token.start
            for declaration in declarations
            for token in iter_outermost_tokens(declaration.tokens)
            if token.text == name
        ]
        return {
            attribute.name
            for attribute in self.attributes
            if any(attribute.start <= offset < attribute.end for offset in offsets)
        }

    def _create_declaration(self, tokens: Sequence[Token]) -> Declaration:
        location, is_system = self.find_origin(tokens[-1].start)
        return Declaration(tokens, self.find_origin(tokens[0].start)[0], location.line, is_system)

    def _iter_typedef_names(self, tokens: Sequence[Token]) -> Iterator[str]:
        index = 0
        while index < len(tokens) - 1:
            token, previous_text = tokens[index], tokens[index - 1].text
            if token.text in ("{", "[") or (token.text == "(" and tokens[index + 1].text != "*"):
                index = skip_brackets(tokens, index)
                continue
            tag_keywords = {token.text, previous_text} & {"struct", "union", "enum"}
            is_type_specifier = (
                token.text in self.typedefs or token.text == UNKNOWN_TYPE or _SPECIFIERS.fullmatch(token.text)
            )
            if token.kind == "name" and not tag_keywords and not is_type_specifier:
                yield token.text
            index += 1

    def find_enclosing_declaration(self, offset: int) -> Declaration | None:
        """Return the file-scope declaration that contains `offset`, or None."""
        return next(
            (
                declaration
                for declaration in self.declarations
                if declaration.start <= offset < declaration.tokens[-1].end
            ),
            None,
        )

    def find_function_definition(self, name: str) -> Declaration | None:
        """Return the definition of the function `name` outside system headers, or None."""
        candidates = (
            declaration for declaration in self.declarations if not declaration.is_system and name in declaration.names
        )
        return next(
            (declaration for declaration in candidates if find_function_body(declaration.tokens, name) is not None),
            None,
        )

    def iter_declarations_with_name(self, name: str) -> Iterator[Declaration]:
        """Yield the declarations that contain `name`, last first, excluding function definitions."""
        return (
            declaration
            for declaration in reversed(self.declarations)
            if declaration.tokens[-1].text == ";" and name in declaration.names
        )

    def parse_declaration(self, declaration: Declaration) -> list[c_ast.Node]:
        """Return the cached AST nodes of `declaration`. Raise `UnsupportedError` on a syntax error."""
        if declaration not in self._parsed:
            names = [name for name in declaration.names if self.typedefs.get(name, declaration) is not declaration]
            prelude = f"typedef int {', '.join([UNKNOWN_TYPE, *names])};"
            parser = CParser(lexer=_Lexer)
            try:
                tree = parser.parse(f"{prelude}\n{self._render_declaration(declaration)}")
            except ParseError as error:
                match = re.match(r"0:(\d+):(\d+)", str(error))
                location = self._map_to_source(
                    *(map(int, match.groups()) if match else cast(_Lexer, parser.clex).last_position)
                )
                raise create_unsupported_error(
                    location, "syntax that is not standard C", "correct it, or use standard C"
                ) from error
            self._parsed[declaration] = tree.ext[1 + len(names) :]
        return self._parsed[declaration]

    def _render_declaration(self, declaration: Declaration) -> str:
        """Return the parser input for `declaration`, laid out so that pycparser's coordinates map back to offsets."""
        start, end = declaration.start, declaration.tokens[-1].end
        pragmas = [
            declaration
            for declaration in self.directives
            if start < declaration.start < end and declaration.text.startswith("#pragma polyopt")
        ]
        offset = find_line_start(self.text, start)
        fragments = [f'# {bisect(self._line_ends, start) + 1} "0"\n']
        unbraced_marker_ends = {
            marker.end
            for pair in zip(pragmas[::2], pragmas[1::2], strict=False)
            for marker in _get_unbraced_markers(declaration, *pair)
        }
        for token in sorted([*declaration.tokens, *pragmas], key=lambda token: token.start):
            whitespace = re.sub(r"[^\n]", " ", self.text[offset : token.start])
            if offset in unbraced_marker_ends and "end" in fragments[-2]:
                whitespace = whitespace.replace("\n", "\n}", 1)
            follows_label = token.kind == "directive" and fragments[-2:-1] == [":"]
            separator = ";" if follows_label else ""
            fragments += [
                "{" if token.end in unbraced_marker_ends and "begin" in token.text else separator,
                whitespace,
                token.text,
            ]
            fragments.append(self._pad_token(token))
            offset = token.end
        return "".join(fragments)

    def _pad_token(self, token: Token) -> str:
        """Return the text that restores the line and column after `token`, whose text may have been replaced."""
        if len(token.text) <= token.end - token.start:
            return " " * (token.end - token.start - len(token.text))
        column = token.end - find_line_start(self.text, token.start)
        return f'\n# {bisect(self._line_ends, token.start) + 1} "0"\n{" " * column}'

    def get_location(self, node: c_ast.Node) -> Location:
        """Return the source file and line of `node`."""
        return self.find_origin(self.get_offset(node))[0] if node.coord else Location()

    def get_offset(self, node: c_ast.Node) -> int:
        """Return the offset of `node` in the preprocessed text."""
        return self._compute_offset(node.coord.line, node.coord.column or 1)

    def _compute_offset(self, line: int, column: int) -> int:
        return self._line_ends[line - 2] + column

    def get_exact_location(self, node: c_ast.Node) -> Location:
        """Return the source file, line and column of `node`."""
        return self._map_to_source(node.coord.line, node.coord.column or 1) if node.coord else Location()

    def _map_to_source(self, line: int, column: int) -> Location:
        """Map `line` and `column` of the preprocessed text, in which whitespace is collapsed, to a source location."""
        offset = self._compute_offset(line, column)
        location = self.find_origin(offset)[0]
        if not Path(location.file).is_file():
            return location
        lines = NEWLINE.split(SourceFile.from_path(location.file).text)
        source_tokens = tokenize(lines[location.line - 1]) if location.line <= len(lines) else []
        start = find_line_start(self.text, offset)
        expanded = [token.text for token in tokenize(self.text[start : offset + 80]) if token.start <= offset - start]
        matches = [token for token in source_tokens if token.text in expanded[-1:]][expanded.count(expanded[-1]) - 1 :]
        return location._replace(column=(matches or source_tokens)[0].start + 1) if source_tokens else location


def _get_unbraced_markers(function: Declaration, begin: Token, end: Token) -> tuple[Token, ...]:
    """Return `begin` and `end` if the region is the unbraced body of an `if` or a loop, and so needs braces."""
    first, last = (bisect(function.tokens, marker.start, key=lambda token: token.start) for marker in (begin, end))
    is_body = function.tokens[first - 1].text in (")", "else", "do")
    return (begin, end) if is_body and skip_statement(function.tokens, first) == last else ()


def _unescape_path(name: str) -> str:
    return decode_source(os.fsencode(name).decode("unicode_escape").encode("latin-1")) if "\\" in name else name
