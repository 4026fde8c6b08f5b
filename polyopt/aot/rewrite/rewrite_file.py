"""Splice optimized regions into their C file.

Each region is outlined to a static function, in one block before the first function that contains a region. The
region itself becomes a call, with its original text as the fallback:

    if (!po_unchanged || !po_gemm(n, &A[0][0], ...)) { original }

`po_unchanged` is true if types and macros are unchanged since the file was rewritten. `po_gemm` returns 0, with no side
effects, if its arrays overlap or a guard fails.
"""

import linecache
from collections.abc import Sequence
from itertools import count

from polyopt.aot.rewrite.call_site import create_call_site_edits
from polyopt.aot.rewrite.macro_hygiene import isolate_generated_code
from polyopt.aot.rewrite.outlined_function import emit_region_functions
from polyopt.aot.rewrite.verification import RewriteVerifier
from polyopt.driver.pipelines import optimize_function
from polyopt.driver.target import Target
from polyopt.emit.c.identifiers import to_identifier
from polyopt.emit.c.prelude import HelperLibrary
from polyopt.errors import UnsupportedConstruct
from polyopt.frontend.c import CFile, Region, create_internal_error_blocker
from polyopt.frontend.c.parse.lexer import NEWLINE, find_line_start, split_tokens
from polyopt.frontend.c.parse.preprocess import CompilationError
from polyopt.frontend.c.parse.source_ranges import encode_source
from polyopt.ir import Function
from polyopt.support.compile_lock import compile_lock
from polyopt.support.pass_timer import time_pass
from polyopt.target.cpu import Machine


@compile_lock
def rewrite_c_file(
    file: CFile, machine: Machine, *, parallel: bool = True, tile: bool = True
) -> tuple[bytes, list[UnsupportedConstruct]]:
    """Return the content of `file` with its regions optimized, and the reasons why any are unchanged."""
    optimized_regions, blockers = [], list(file.blockers)
    for region in file.regions:
        try:
            optimized_regions.append(
                (
                    region,
                    optimize_function(region.function, Target(machine, parallel=parallel, tile=tile, standalone=True)),
                )
            )
        except Exception as error:
            blockers.append(create_internal_error_blocker(error, region.function.location))
    verifier = RewriteVerifier(file.source, file.cflags)
    content = splice_regions(optimized_regions, machine) if optimized_regions else encode_source(file.source.text)
    try:
        if optimized_regions and verifier.find_new_error(content):
            spliced = _splice_valid_regions(optimized_regions, machine, verifier, blockers)
            content = spliced or encode_source(file.source.text)
    except CompilationError:
        if not blockers:  # Otherwise a blocker may name the error in the input, and the exit status is 1 already.
            raise
    return content, sorted(blockers)


def _splice_valid_regions(
    regions: Sequence[tuple[Region, Function]],
    machine: Machine,
    verifier: RewriteVerifier,
    blockers: list[UnsupportedConstruct],
) -> bytes | None:
    """Add one region at a time, and append to `blockers` those with which the file no longer compiles."""
    valid: list[tuple[Region, Function]] = []
    content = None
    for region, function in regions:
        candidate = splice_regions([*valid, (region, function)], machine)
        if reason := verifier.find_new_error(candidate):
            construct = f"this region, because the C compiler rejects its replacement ({reason})"
            suggestion = "check the directives around the region, and rename anything that starts with po_ or PO_"
            blockers.append(UnsupportedConstruct(region.function.location, construct, suggestion))
        else:
            valid.append((region, function))
            content = candidate
    return content


@time_pass("print_c")
def splice_regions(regions: Sequence[tuple[Region, Function]], machine: Machine) -> bytes:
    """Return the file that contains `regions`, with each region replaced by its already optimized function."""
    file = regions[0][0].file
    source, helpers, used_names = file.source, HelperLibrary(), set(split_tokens(file.source.text))
    linecache.cache[source.path] = len(source.text), None, NEWLINE.split(source.text), source.path
    text_edits, functions = [], []
    for region, function in regions:
        names = (f"po_{to_identifier(function.name)}_region{number}" for number in count(1))
        name = next(name for name in names if name not in used_names)
        used_names.add(name)
        functions.append(emit_region_functions(region, function, machine, helpers, name))
        text_edits += create_call_site_edits(region, helpers, name)
    first, *_ = ordered = sorted((region for region, _ in regions), key=lambda region: region.marked_region.span.start)
    insertion_offset = source.find_insertion_offset(
        first.function.name, first.function_start_line, ordered[-1].marked_region.span.start
    )
    strict = any(function.math == "strict" for _, function in regions)
    generated = isolate_generated_code("\n".join([helpers.to_source(), *functions]), file, strict)
    line_prefix = source.text[find_line_start(source.text, insertion_offset) : insertion_offset].strip("\ufeff")
    if line_prefix:
        generated = f"\n{generated}"
    text_edits.append((insertion_offset, insertion_offset, generated))
    fragments, offset = [], 0
    for start, end, text in sorted(text_edits, key=lambda text_edit: text_edit[:2]):
        fragments += [source.text[offset:start], text.replace("\n", source.newline)]
        offset = end
    return encode_source("".join(fragments) + source.text[offset:])
