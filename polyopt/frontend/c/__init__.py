"""The C front end: from the regions of a file to IR functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pycparser import c_ast

from polyopt.errors import Blocker, Error, Location, UnsupportedError
from polyopt.frontend.c import syntax
from polyopt.frontend.c.preprocess import Marked, Preprocessed, preprocess, region_offsets
from polyopt.frontend.c.spans import SourceFile, Span
from polyopt.frontend.c.tokens import words
from polyopt.frontend.c.translate import Region, translate
from polyopt.frontend.c.unit import unsupported
from polyopt.ir import MathMode
from polyopt.runtime.passes import cause_or_raise, compiling

__all__ = ["CFile", "Region", "fault", "read"]

_EXCLUSIVE = ("atomic", "critical")


@dataclass(frozen=True)
class CFile:
    source: SourceFile
    regions: tuple[Region, ...]
    blockers: tuple[Blocker, ...]
    """One for each region that could not be translated."""


@compiling
def read(
    path: str | Path, *, function: str | None = None, cflags: Sequence[str] = (), math: MathMode = "default"
) -> CFile:
    """The `#pragma scop` regions of a file, or of one function. A function without any gives its loops."""
    source = SourceFile.read(path)
    spans = source.pragma_spans()
    if function is not None:
        spans = [span for span in spans if source.function_around(span.start, function)]
    if spans or function is None:
        found = _translate(source, spans, cflags, math)
    else:
        found = _loops_of(source, function, cflags, math)
    if not found.regions and not found.blockers:
        advice = "put #pragma scop and #pragma endscop around the loops, or name a function with --function"
        raise Error(f"{path}: no regions; {advice}" if function is None else f"{path}: no loops in `{function}`")
    return found


def fault(error: Exception, where: Location) -> Blocker:
    """A fault in polyopt costs the user one region, and not their build."""
    cause = cause_or_raise(error)
    advice = "check that the file compiles; if it does, set POLYOPT_DEBUG=1 for a traceback to report"
    return Blocker(where, f"this region, on which polyopt failed ({cause})", advice)


def _loops_of(source: SourceFile, function: str, cflags: Sequence[str], math: MathMode) -> CFile:
    """All the loops of a function as one region if that can be done, else each loop by itself."""
    definitions = list(source.loop_spans(function))
    if not definitions:
        raise Error(f"{source.path}: no definition of a function `{function}`")
    whole = [Span(loops[0].start, loops[0].first, loops[-1].last, loops[-1].end) for loops in definitions if loops]
    found = _translate(source, whole, cflags, math)
    each = [span for loops in definitions for span in loops]
    return _translate(source, each, cflags, math) if found.blockers and each != whole else found


def _translate(source: SourceFile, spans: Sequence[Span], cflags: Sequence[str], math: MathMode) -> CFile:
    file = preprocess(source, spans, cflags)
    regions, blockers = list[Region](), list[Blocker]()
    for marked in file.regions:
        try:
            regions.append(translate(file, marked, placement_of(file, marked), math))
        except UnsupportedError as error:
            blockers += error.blockers
        except Exception as error:
            blockers.append(fault(error, source.locate(marked.span.start)))
    return CFile(source, tuple(regions), tuple(blockers))


def placement_of(file: Preprocessed, marked: Marked) -> syntax.Placement:
    offsets = region_offsets(file.unit, marked.number)
    declaration = offsets and file.unit.around(offsets[0])
    where = file.source.locate(marked.span.start)
    function = file.unit.parse(declaration)[0] if declaration else None
    if not isinstance(function, c_ast.FuncDef):
        raise unsupported(where, "a region outside any function", "put the pragmas inside the function")
    placement = syntax.place(function, marked.number)
    if placement is None or not file.source.is_balanced(marked.span):
        raise unsupported(where, "a region that does not end in the block it starts in", "put braces around it")
    _check_openmp(file.source, marked.span)
    return placement


def _check_openmp(source: SourceFile, span: Span) -> None:
    """A parallel loop means what the plain loop means. Other directives coordinate threads that we know nothing of."""
    inside = (token for token in source.tokens if token.kind == "directive" and span.first <= token.start < span.last)
    in_parallel_loop = False
    for token in inside:
        match words(token.text)[1:]:
            case ["pragma", "omp", "parallel", "for", *_]:
                in_parallel_loop = True
            case ["pragma", "omp", kind, *_] if kind != "simd" and not (in_parallel_loop and kind in _EXCLUSIVE):
                raise unsupported(source.locate(token.start), f"#pragma omp {kind}", "remove it: polyopt adds threads")
