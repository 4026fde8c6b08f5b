"""Reject regions that depend on pragmas, attributes or library state that generated code does not preserve."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from pycparser import c_ast

from polyopt.errors import Location
from polyopt.frontend.c.libc import can_set_errno
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.parse.extensions import HELPER_ATTRIBUTES, OPENMP_ATTRIBUTES
from polyopt.frontend.c.parse.lexer import Token, get_pragma_words, skip_brackets, split_tokens
from polyopt.frontend.c.parse.preprocess import MarkedRegion, PreprocessedFile, find_helpers
from polyopt.frontend.c.parse.translation_unit import Declaration, TranslationUnit, create_unsupported_error
from polyopt.ir import MathMode

_CALL_SITE_NAME = re.compile(r"po_(unchanged|macros|\w+_(address|copy|now))")
_MUTUAL_EXCLUSION_CONSTRUCTS = ("atomic", "critical")
_BLOCK_CONSTRUCTS = ("parallel", "single", "master", "masked", "critical", "task", "taskgroup", "ordered", "scope")
_FENV_FUNCTIONS = frozenset({"fetestexcept", "fegetexceptflag", "fesetround", "feenableexcept"})
_ERRNO_FUNCTIONS = ("__errno_location", "__error")
_STATEMENT_KEYWORDS = ("if", "for", "while", "switch", "return", "sizeof")


def check_environment(
    file: PreprocessedFile, marked_region: MarkedRegion, site: ast_queries.RegionSite, math: MathMode
) -> None:
    """Raise `UnsupportedError` if generated code would not preserve the semantics of `marked_region` in mode `math`."""
    unit, location = file.unit, file.source.get_location(marked_region.span.start)
    start, end = unit.get_offset(site.first), unit.get_offset(site.last)
    helpers = sorted(find_helpers(unit, split_tokens(unit.text[start:end])), key=lambda helper: helper.start)
    extents = [(start, end), *((helper.start, helper.tokens[-1].end) for helper in helpers)]
    _check_preceding_construct(file, marked_region, site)
    _check_openmp(list(_get_pragmas(file, marked_region, extents)), site, unit)
    for attribute in unit.attributes:
        if attribute.name in OPENMP_ATTRIBUTES and any(
            attribute.start < high and low < attribute.end for low, high in extents
        ):
            raise create_unsupported_error(
                location, "an OpenMP directive in attribute syntax", "write it as #pragma omp"
            )
    if name := next(filter(_CALL_SITE_NAME.fullmatch, split_tokens(unit.text[start:end])), None):
        raise create_unsupported_error(location, f"`{name}`, a name that the generated call declares too", "rename it")
    _check_byte_order(unit)
    _check_helpers(unit, helpers)
    if math != "fast":
        code = [token for declaration in unit.declarations if not declaration.is_system for token in declaration.tokens]
        region_code = [token for token in code if any(low <= token.start < high for low, high in extents)]
        _check_floating_point_environment(unit, code, location)
        if "__NO_MATH_ERRNO__" not in file.macros and any(can_set_errno(token.text) for token in region_code):
            _check_errno(code, end, site.function.decl.name, location)


def is_contraction_disabled(unit: TranslationUnit) -> bool:
    """Return whether a pragma in `unit` disables floating-point contraction."""
    pattern = r"#pragma.*(FP_CONTRACT\s+OFF|contract\s*\(\s*off|fp-contract=off|fp_contract\s*\(\s*off)"
    return any(re.match(pattern, token.text) for token in unit.directives)


def _get_pragmas(
    file: PreprocessedFile, marked_region: MarkedRegion, extents: Sequence[tuple[int, int]]
) -> Iterator[tuple[Location, list[str]]]:
    """Yield the pragmas of `marked_region` in the source, inactive ones included, then those in the preprocessed
    `extents`.
    """
    for index, token in enumerate(file.source.tokens):
        if marked_region.span.pragma_start <= token.start < marked_region.span.last:
            yield file.source.get_location(token.start), get_pragma_words(file.source.tokens, index)
    for index, token in enumerate(file.unit.directives):
        if any(start <= token.start < end for start, end in extents):
            yield file.unit.find_origin(token.start)[0], get_pragma_words(file.unit.directives, index)


def _check_preceding_construct(
    file: PreprocessedFile, marked_region: MarkedRegion, site: ast_queries.RegionSite
) -> None:
    """Reject a construct such as `omp single` on only the first statement, since the rewritten region is one block."""
    if len(site.statements) == 1:
        return
    for index in file.source.get_preceding_directives(marked_region.span.pragma_start):
        match get_pragma_words(file.source.tokens, index):
            case ["omp", kind, *_] if kind in _BLOCK_CONSTRUCTS:
                location = file.source.get_location(file.source.tokens[index].start)
                construct = f"#pragma omp {kind} on only the first statement of a region"
                raise create_unsupported_error(
                    location, construct, "put braces around the statements that it applies to"
                )


def _check_openmp(
    pragmas: Sequence[tuple[Location, list[str]]], site: ast_queries.RegionSite, unit: TranslationUnit
) -> None:
    """Accept the `pragmas` that preserve sequential semantics, and reject those that synchronize external threads."""
    in_parallel_loop = False
    for location, pragma in pragmas:
        match pragma:
            case ["omp", "parallel", "for", *clauses]:
                in_parallel_loop = True
                _check_private_variables(clauses, location, site, unit)
            case ["omp", "simd", *clauses]:
                _check_private_variables(clauses, location, site, unit)
            case ["omp", "declare" | "unroll" | "tile", *_]:
                pass
            case ["omp", kind, *_] if not (in_parallel_loop and kind in _MUTUAL_EXCLUSION_CONSTRUCTS):
                raise create_unsupported_error(location, f"#pragma omp {kind}", "remove it: polyopt adds threads")


def _check_private_variables(
    clauses: Sequence[str], location: Location, site: ast_queries.RegionSite, unit: TranslationUnit
) -> None:
    """Reject a private variable in `clauses` that is live after its loop, since a sequential loop overwrites it."""
    private = _get_clause_names(clauses, "private|firstprivate") - _get_clause_names(clauses, "lastprivate")
    assigned = {
        ast_queries.get_base_name(ast_queries.get_assignment_target(node))
        for node in ast_queries.walk_nodes(*site.statements)
    }
    uninitialized = {
        declaration.name
        for declaration in site.iter_visible_declarations()
        if isinstance(declaration, c_ast.Decl) and declaration.init is None
    }
    following = [node for node in site.statements if unit.get_location(node).line > location.line][1:]
    for name in sorted((private & assigned) - (uninitialized - site.modified_before)):
        if site.is_live_before(name, following):
            construct = f"the OpenMP private variable `{name}`, which is read after its loop"
            raise create_unsupported_error(location, construct, "declare a separate variable inside the loop")


def _get_clause_names(clauses: Sequence[str], clause_pattern: str) -> set[str]:
    return set(" ".join(re.findall(rf"\b(?:{clause_pattern}) \( (.*?) \)", " ".join(clauses))).split())


def _check_byte_order(unit: TranslationUnit) -> None:
    for token in unit.directives:
        if re.match(r"#pragma\s+scalar_storage_order\s+(?!default)", token.text):
            raise create_unsupported_error(
                unit.find_origin(token.start)[0], "#pragma scalar_storage_order", "convert bytes explicitly"
            )


def _check_helpers(unit: TranslationUnit, helpers: Sequence[Declaration]) -> None:
    weak_names = {
        split_tokens(token.text)[3] for token in unit.directives if re.match(r"#pragma\s+weak\s+\w", token.text)
    }
    for helper in helpers:
        function = unit.parse_declaration(helper)[0].decl
        attributes = unit.get_symbol_attributes(function.name) & HELPER_ATTRIBUTES
        if function.name in weak_names:
            attributes.add("weak")
        if attributes:
            construct = f"the call of `{function.name}`, which has the attribute `{min(attributes)}`"
            raise create_unsupported_error(helper.location, construct, "call a static function instead")


def _check_floating_point_environment(unit: TranslationUnit, code: Sequence[Token], location: Location) -> None:
    """Reject uses of exception flags and rounding modes: generated code uses other threads and speculates branches."""
    pragmas = (re.match(r"#pragma\s+STDC\s+(FENV_ACCESS\s+ON|FENV_ROUND)", token.text) for token in unit.directives)
    uses = [match[0] for match in pragmas if match] + [token.text for token in code if token.text in _FENV_FUNCTIONS]
    if uses:
        construct = f"a region in a file that uses the floating-point environment (`{uses[0]}`)"
        raise create_unsupported_error(
            location, construct, "if the region does not depend on it, pass --math fast or move the region"
        )


def _check_errno(code: Sequence[Token], region_end: int, function_name: str, location: Location) -> None:
    """Reject a read of `errno` after the region, since math functions in generated code do not set it."""
    starts = [skip_brackets(code, index + 1) for index, token in enumerate(code[:-1]) if token.text == function_name]
    starts.append(bisect_left(code, region_end, key=lambda token: token.start))
    if any(_reads_errno(code, start) for start in starts):
        construct = "a region that calls a math function, after which `errno` is read"
        raise create_unsupported_error(
            location, construct, "test the results with isfinite instead, or pass --cflags=-fno-math-errno"
        )


def _reads_errno(code: Sequence[Token], start: int) -> bool:
    """Return whether `code[start:]` reads `errno` before it assigns it or completes a call, which may set it."""
    index, end = start, len(code) - 1
    while index < end:
        text = code[index].text
        if text in _ERRNO_FUNCTIONS:  # `errno` expands to `(*__errno_location())`.
            operator = "".join(token.text for token in code[index + 4 : index + 6])
            return operator == "==" or not operator.startswith("=")
        if code[index].kind == "name" and code[index + 1].text == "(" and text not in _STATEMENT_KEYWORDS:
            end = min(end, skip_brackets(code, index + 1))
        index += 1
    return False
