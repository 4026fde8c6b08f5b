"""Run the C preprocessor, keeping size macros symbolic.

The rewritten file may be built with different `-D` options. A macro that expands to a number therefore remains an
identifier, and becomes an input of the region. The expansion of every other macro that a region uses is recorded, so
that the original code runs if the expansion differs at build time.
"""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from polyopt.errors import Error, ToolchainError
from polyopt.frontend.c.parse.lexer import NEWLINE, get_line_number, get_pragma_words, split_tokens, tokenize
from polyopt.frontend.c.parse.source_ranges import SourceFile, Span, decode_source, encode_source
from polyopt.frontend.c.parse.translation_unit import Declaration, TranslationUnit
from polyopt.toolchain import find_compiler

_DEFINE = re.compile(r"#(define|undef) ([\w$]+)(?:\(([^)]*)\))? ?(.*)", re.DOTALL)
_TARGET_CONSTANTS = frozenset({
    "CHAR_MIN", "CHAR_MAX", "WCHAR_MIN", "WCHAR_MAX", "RAND_MAX", "BUFSIZ", "MB_LEN_MAX", "FLT_EVAL_METHOD",
    "__BYTE_ORDER__", "__SIZEOF_POINTER__",
})  # fmt: skip
_Insertion = tuple[int, str]


class CompilationError(Error):
    """The compiler rejected a file."""

    def __init__(self, location: str, reason: str) -> None:
        super().__init__(f"{location}: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Macro:
    """A macro definition. `parameters` is None for an object-like macro."""

    parameters: str | None
    body: str
    is_system: bool

    @property
    def is_number(self) -> bool:
        """Whether the body is a numeric literal, or parenthesized arithmetic on literals."""
        pattern = "".join("0" if re.match(r"\.?\d", word) else word for word in split_tokens(self.body))
        is_parenthesized = re.fullmatch(r"\([-+*/<0()]*0[)]*\)", pattern) and not re.fullmatch(r"\([^(]*\).+", pattern)
        return self.parameters is None and not self.is_system and bool(is_parenthesized or pattern in ("0", "-0"))


@dataclass(frozen=True)
class MarkedRegion:
    """A region that conditional compilation did not remove."""

    span: Span
    region_index: int
    expansions: Mapping[str, str]
    """The expansion of each macro use, such as `IDX(i, j)`, at the start of the region."""
    target_constants: Mapping[str, str]
    """The target-dependent system macros that the region uses, such as `CHAR_MAX`, and their values."""


@dataclass(frozen=True)
class PreprocessedFile:
    """A source file with its translation unit, macros and active regions."""

    source: SourceFile
    unit: TranslationUnit
    macros: Mapping[str, Macro]
    symbolic_macros: frozenset[str]
    """The macros that are left unexpanded in regions and in the functions that they call."""
    regions: tuple[MarkedRegion, ...]


def preprocess_file(source: SourceFile, spans: Sequence[Span], cflags: Sequence[str]) -> PreprocessedFile:
    """Preprocess `source` with `cflags`, with marker pragmas around each of `spans`."""
    markers = [(span.first, f"#pragma polyopt begin {region_index}") for region_index, span in enumerate(spans)]
    markers += [(span.last, f"#pragma polyopt end {region_index}") for region_index, span in enumerate(spans)]
    expanded_unit = TranslationUnit(run_preprocessor(source, markers, cflags))
    macros, never_redefined = _collect_macros(expanded_unit)
    offsets = {
        region_index: offset_pair
        for region_index in range(len(spans))
        if (offset_pair := find_region_offsets(expanded_unit, region_index))
    }
    helpers = {
        region_index: find_helpers(expanded_unit, split_tokens(expanded_unit.text[start:end]))
        for region_index, (start, end) in offsets.items()
    }
    dependencies = {
        region_index: _find_macro_dependencies(source, spans[region_index], helpers[region_index], macros)
        for region_index in offsets
    }
    tested = {name for _, conditions in dependencies.values() for name in conditions}
    referenced = {name for names, _ in dependencies.values() for name in names}
    symbolic = {name for name in (referenced & never_redefined) - tested if macros[name].is_number}
    symbolic -= {name for group in helpers.values() for name in _find_header_macros(source, group, macros)}
    symbolic = {name for name in symbolic if _find_definition_offset(expanded_unit, name) < min(offsets.values())[0]}
    probes = {
        region_index: sorted(_format_macro_use(name, macros) for name in names | conditions)
        for region_index, (names, conditions) in dependencies.items()
    }
    extents = [(spans[region_index].first, spans[region_index].last) for region_index in offsets]
    extents += {
        _find_function_range(source, helper)
        for group in helpers.values()
        for helper in group
        if helper.location.file == source.path
    }
    for unexpanded in (symbolic, set()):
        push_directives = "\n".join(f'#pragma push_macro("{name}")\n#undef {name}' for name in sorted(unexpanded))
        pop_directives = "\n".join(f'#pragma pop_macro("{name}")' for name in sorted(unexpanded))
        probed_uses = {
            region_index: [use for use in probes[region_index] if use not in unexpanded] for region_index in offsets
        }
        insertions = [(first, push_directives) for first, _ in extents] + [
            (spans[region_index].first, _format_probes(region_index, probed_uses[region_index]))
            for region_index in offsets
        ]
        text, expansions = _extract_probe_results(
            run_preprocessor(source, insertions + markers + [(last, pop_directives) for _, last in extents], cflags)
        )
        unit = TranslationUnit(text)
        unexpanded_bodies = {name: macros[name].body for name in unexpanded}
        if _expand_user_tokens(unit, unexpanded_bodies) == _expand_user_tokens(expanded_unit, {}):
            break
    regions = (
        _create_marked_region(
            spans[region_index],
            region_index,
            dict(zip(probed_uses[region_index], expansions.get(region_index, []), strict=True)),
        )
        for region_index in offsets
    )
    return PreprocessedFile(source, unit, macros, frozenset(unexpanded), tuple(regions))


def _create_marked_region(span: Span, region_index: int, expansions: Mapping[str, str]) -> MarkedRegion:
    """Create the region for `span`.

    System constants are compared by value, since gcc and clang expand them differently.
    """
    constants = {name: text[1:-1] for name, text in expansions.items() if name in _TARGET_CONSTANTS}
    constants = {name: text for name, text in constants.items() if text != name}
    return MarkedRegion(
        span, region_index, {use: text for use, text in expansions.items() if use not in constants}, constants
    )


def preprocess_headers(headers: str) -> tuple[TranslationUnit, Mapping[str, Macro]]:
    """Return the declarations and macros that the `#include` lines in `headers` provide."""
    unit = TranslationUnit(run_preprocessor(SourceFile("headers.c", headers), [], ()))
    return unit, _collect_macros(unit)[0]


def find_region_offsets(unit: TranslationUnit, region_index: int) -> tuple[int, int] | None:
    """Return the offsets of the markers of region `region_index` in `unit`, or None if the region is inactive."""
    markers = (f"#pragma polyopt begin {region_index}", f"#pragma polyopt end {region_index}")
    offsets = [token.start for token in unit.directives if token.text.rstrip() in markers]
    return (offsets[0], offsets[-1]) if offsets else None


def run_preprocessor(source: SourceFile, insertions: list[_Insertion], cflags: Sequence[str]) -> str:
    """Return the preprocessed text of `source` with `insertions`, including its macro definitions."""
    return run_compiler(source, insertions, ["-E", "-dD", *cflags])


def run_compiler(source: SourceFile, insertions: list[_Insertion], flags: Sequence[str]) -> str:
    """Run the compiler with `flags` on a temporary copy of `source` with `insertions`, and return its standard output.

    `#line` directives preserve the original file name and line numbers.
    """
    name = "".join(
        f"\\{byte:03o}" if byte in b'"\\' or byte > 126 else chr(byte) for byte in encode_source(source.path)
    )
    fragments, copied_offset = [f'#line 1 "{name}"\n'], 1 if source.text.startswith("\ufeff") else 0
    for offset, lines in sorted(insertions, key=lambda insertion: insertion[0]):
        fragments += [source.text[copied_offset:offset], f"\n{lines}\n#line {get_line_number(source.text, offset)}\n"]
        copied_offset = offset
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "polyopt-input.c")
        input_path.write_bytes(encode_source("".join(fragments) + source.text[copied_offset:]))
        flags = list(_remove_dependency_flags(flags))
        command = [
            *find_compiler.get_compiler_command(),
            "-w",
            "-iquote",
            str(Path(source.path).parent),
            *flags,
            str(input_path),
        ]
        try:
            process = subprocess.run(command, capture_output=True, check=False)
        except OSError as error:
            raise ToolchainError(f"cannot run the C compiler {command[0]}: {error.strerror}") from error
    if process.returncode:
        raise _parse_compiler_error(source, decode_source(process.stderr))
    return decode_source(process.stdout)


def _remove_dependency_flags(flags: Sequence[str]) -> Iterator[str]:
    """Yield `flags` without options such as `-MMD -MF FILE`, which would overwrite the build's dependency files."""
    remaining = iter(flags)
    for flag in remaining:
        if flag in ("-MF", "-MT", "-MQ"):
            next(remaining, None)
        elif not flag.startswith(("-M", "-Wp,-M")):
            yield flag


def _parse_compiler_error(source: SourceFile, stderr: str) -> CompilationError:
    match = re.search(r"^(?:(.*:\d+(?::\d+)?): )?.*?error: (.*)", stderr, re.MULTILINE)
    if match is None:
        return CompilationError(source.path, "the C compiler failed")
    missing = re.match(r"(.*): No such file|'(.*)' file not found", match[2])
    reason = f"cannot find {missing[1] or missing[2]}; pass its directory with -I" if missing else match[2]
    return CompilationError(match[1] or source.path, reason)


def _collect_macros(unit: TranslationUnit) -> tuple[dict[str, Macro], set[str]]:
    """Return the last definition of each macro in `unit`, and the names that are never redefined or undefined."""
    macros, directive_counts = {}, Counter[str]()
    for token in unit.directives:
        if match := _DEFINE.match(token.text):
            if match[1] == "define" or match[2] in macros:
                directive_counts[match[2]] += 1
            if match[1] == "define":
                macros[match[2]] = Macro(match[3], match[4].strip(), unit.find_origin(token.start)[1])
    return macros, {name for name, count in directive_counts.items() if count == 1}


def _find_definition_offset(unit: TranslationUnit, name: str) -> int:
    return next(token.start for token in unit.directives if token.text.startswith(f"#define {name} "))


def find_helpers(unit: TranslationUnit, names: Iterable[str]) -> set[Declaration]:
    """Return the user-defined functions among `names`, and those that they call transitively."""
    helpers: set[Declaration] = set()
    pending = set(names)
    while pending:
        helper = unit.find_function_definition(pending.pop())
        if helper and helper not in helpers:
            helpers.add(helper)
            pending |= helper.names
    return helpers


def _find_function_range(source: SourceFile, helper: Declaration) -> tuple[int, int]:
    """Return the start and end offsets of the tokens on the lines of `helper`."""
    line_starts = [0, *(match.end() for match in NEWLINE.finditer(source.text)), len(source.text)]
    low, high = (line_starts[min(line, len(line_starts) - 1)] for line in (helper.location.line - 1, helper.last_line))
    tokens = [token for token in source.code_tokens if low <= token.start < high]
    return (tokens[0].start, tokens[-1].end) if tokens else (low, low)


def _find_macro_dependencies(
    source: SourceFile, span: Span, helpers: set[Declaration], macros: Mapping[str, Macro]
) -> tuple[set[str], set[str]]:
    """Return the user macros that `span` and `helpers` expand, and the names that their conditional directives test."""
    ranges = [(source, span.first, span.last)]
    for helper in helpers:
        file = source if helper.location.file == source.path else SourceFile.from_path(helper.location.file)
        ranges.append((file, *_find_function_range(file, helper)))
    names = {word for file, start, end in ranges for word in split_tokens(file.text[start:end])}
    conditions = {name for file, start, end in ranges for name in file.find_tested_macros(start, end)}
    if any(get_pragma_words(source.tokens, index)[:1] == ["acc"] for index in range(len(source.tokens))):
        conditions.add("_OPENACC")  # With -fopenacc, the data may be on a device.
    return _compute_macro_closure(names, macros), conditions | _compute_macro_closure(conditions, macros)


def _find_header_macros(source: SourceFile, helpers: set[Declaration], macros: Mapping[str, Macro]) -> set[str]:
    """Return the macros that the `helpers` outside `source` use.

    Only `source` is copied, so these cannot be symbolic.
    """
    header_helpers = {helper for helper in helpers if helper.location.file != source.path}
    return _find_macro_dependencies(source, Span(0, 0, 0, 0, 0), header_helpers, macros)[0]


def _compute_macro_closure(names: set[str], macros: Mapping[str, Macro]) -> set[str]:
    closure: set[str] = set()
    while new_names := {
        candidate
        for candidate in names - closure
        if candidate in macros and (candidate in _TARGET_CONSTANTS or not macros[candidate].is_system)
    }:
        closure |= new_names
        names = {word for name in new_names - _TARGET_CONSTANTS for word in split_tokens(macros[name].body)}
    return closure


def _format_macro_use(name: str, macros: Mapping[str, Macro]) -> str:
    parameters = macros[name].parameters if name in macros else None
    if parameters is None:
        return name
    count = len(parameters.split(",")) if parameters else 0
    return f"{name}({', '.join(f'_{index + 1}' for index in range(count))})"


def _format_probes(region_index: int, uses: list[str]) -> str:
    lines = ["#define POLYOPT_QUOTE(...) #__VA_ARGS__", "#define POLYOPT_TEXT(...) POLYOPT_QUOTE(__VA_ARGS__)"]
    lines += [f"POLYOPT_PROBE {region_index} POLYOPT_TEXT({use})" for use in uses]
    return "\n".join([*lines, "#undef POLYOPT_QUOTE", "#undef POLYOPT_TEXT"])


def _extract_probe_results(text: str) -> tuple[str, dict[int, list[str]]]:
    """Return `text` without the probes, and their string literals by region index."""
    expansions: dict[int, list[str]] = {}
    if "POLYOPT_PROBE" not in text:
        return text, expansions

    def extract_probe(match: re.Match[str]) -> str:
        expansions.setdefault(int(match[1]), []).append(match[2])
        return re.sub(r"^[^#].*", "", match[0], flags=re.MULTILINE)

    return re.sub(
        r'POLYOPT_PROBE (\d+)(?:\s|^#.*\n)*("(?:\\.|[^"\\])*")', extract_probe, text, flags=re.MULTILINE
    ), expansions


def _expand_user_tokens(unit: TranslationUnit, macro_bodies: Mapping[str, str]) -> list[str]:
    """Return the non-string user tokens of `unit` with `macro_bodies` substituted, to detect pasting of a symbolic
    macro.
    """
    tokens = (
        token
        for declaration in unit.declarations
        if not declaration.is_system
        for token in declaration.tokens
        if token.text[0] != '"'
    )
    return [
        expanded_token.text
        for token in tokens
        for expanded_token in (tokenize(macro_bodies[token.text]) if token.text in macro_bodies else [token])
    ]
