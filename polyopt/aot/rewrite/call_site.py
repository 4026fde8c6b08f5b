"""Emit the call that replaces a region, with the original text as its fallback."""

import re
import textwrap

from polyopt.aot.rewrite.macro_hygiene import hide_macros
from polyopt.emit.c.prelude import HelperLibrary
from polyopt.emit.c.signatures import indent_lines, wrap_list
from polyopt.frontend.c import Region
from polyopt.frontend.c.parse.lexer import find_line_start, unescape_universal_names
from polyopt.frontend.c.translate import LiveOutPointer
from polyopt.ir import Buffer, Var

TextEdit = tuple[int, int, str]
"""A start offset, an end offset, and the replacement for the text between them."""


def create_call_site_edits(region: Region, helpers: HelperLibrary, name: str) -> list[TextEdit]:
    """Return the edits that make `region` call the outlined function `name`."""
    source, span = region.file.source, region.marked_region.span
    code_offset = next((token.start for token in source.code_tokens if token.start >= span.first), span.first)
    indent = re.sub(r"[^\t]", " ", source.text[find_line_start(source.text, code_offset) : code_offset])
    opening, closing = (
        textwrap.indent(unescape_universal_names("\n".join(lines)), indent, lambda line: not line.startswith("#"))
        for lines in _emit_wrapper_lines(region, helpers, name)
    )

    def include_indentation(offset: int) -> int:
        start = find_line_start(source.text, offset)
        return start if source.text[start:offset].isspace() else offset

    has_pragmas = span.start != span.first
    last_edit = (
        (include_indentation(span.last), span.end, closing) if has_pragmas else (span.end, span.end, f"\n{closing}")
    )
    if has_pragmas and span.pragma_start == span.start:
        return [(include_indentation(span.start), span.first, opening), last_edit]
    if source.text[find_line_start(source.text, span.pragma_start) : span.pragma_start].strip():
        first_edit = (span.pragma_start, span.pragma_start, f"\n{opening}\n{indent}")
    else:
        first_edit = (include_indentation(span.pragma_start), include_indentation(span.pragma_start), f"{opening}\n")
    return [first_edit, (span.start, span.first, ""), last_edit]


def _emit_wrapper_lines(region: Region, helpers: HelperLibrary, name: str) -> tuple[list[str], list[str]]:
    """Return the lines before and after `region`. Its live-out declarations are repeated outside the new block."""
    declared, registers = region.declared_scalars, [v for v in region.scalars_by_address if v.is_register]
    opening = [f"{v.type_name} {v.name} = 0;" for v in declared]
    opening.append("{ /* polyopt: the original code runs if arrays overlap, or if a type or a macro has changed. */")
    opening += [f"{v.type_name} *const po_{v.name}_address = &{v.name};" for v in declared]
    opening += [f"{v.type_name} po_{v.name}_copy = 0;" for v in registers]
    opening += _emit_environment_checks(region, helpers)
    params, interface = region.function.params, region.interface
    arguments = [interface.arguments.get(p) or region.scalars[p].name for p in params if isinstance(p, Var)]
    arrays = (region.arrays[p] for p in params if isinstance(p, Buffer))
    arguments += [array.origin.text if array.origin.is_table else f"&{array.name}" for array in arrays]
    arguments += [f"&po_{v.name}_copy" if v.is_register else f"&{v.name}" for v in region.scalars_by_address]
    opening.append(wrap_list(f"if (!po_unchanged || !{name}(", arguments, ")) {"))
    closing = [f"*po_{v.name}_address = {v.name};" for v in declared]
    pointer_targets = {pointer.variable.name: _format_pointer_target(pointer) for pointer in region.pointers}
    restores = [f"__typeof__({name}) po_{name}_now = {target};" for name, target in pointer_targets.items()]
    restores += [f"{name} = po_{name}_now;" for name in pointer_targets]
    restores += [f"{v.name} = po_{v.name}_copy;" for v in registers if v in region.interface.variables]
    return opening, [*closing, *(["} else {", *indent_lines(restores)] if restores else []), "} }"]


def _format_pointer_target(pointer: LiveOutPointer) -> str:
    base_index, offset = (f"po_{variable.name}_copy" for variable in (pointer.base_index, pointer.offset))
    tests = [f"{base_index} == {index} ? {start} + {offset} : " for index, start in enumerate(pointer.bases[:-1])]
    return f"{''.join(tests)}{pointer.bases[-1]} + {offset}"


def _emit_environment_checks(region: Region, helpers: HelperLibrary) -> list[str]:
    """Return the lines that define `po_unchanged`. Only null-pointer checks are evaluated at run time."""
    types = [f"PO_HAS_TYPE({text}, {type_name})" for text, type_name in region.interface.types.items()]
    macros = [f"PO_EXPANDS_TO({text}, {use})" for use, text in region.marked_region.expansions.items()]
    for macro, tests in (("PO_HAS_TYPE", types), ("PO_EXPANDS_TO", macros)):
        if tests:
            helpers.use_definition(macro)
    hidden_macros = sorted(region.file.symbolic_macros.intersection(re.findall(r"\w+", " ".join(macros))))
    lines = (
        [hide_macros(hidden_macros, wrap_list("const int po_macros = ", macros, ";", separator=" &&"))]
        if hidden_macros
        else []
    )
    constants = [f"({name}) == ({value})" for name, value in region.marked_region.target_constants.items()]
    conditions = [*types, *(["po_macros"] if hidden_macros else macros), *constants, *region.interface.entry_conditions]
    return [*lines, wrap_list("const int po_unchanged = ", conditions or ["1"], ";", separator=" &&")]
