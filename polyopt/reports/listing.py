"""Format a program's loops as Python-like text, with loop annotations and statement names as comments."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from polyopt.errors import Location
from polyopt.ir import Block, Declare, For, Function, If, LoopKind, Stmt, While
from polyopt.ir.names import get_base_name
from polyopt.ir.printer import format_statement
from polyopt.ir.traversal import (
    collect_loop_variables,
    get_child_blocks,
    get_defined_symbol,
    map_statements,
    replace_contractions_with_loops,
    walk_statements,
)
from polyopt.polyhedral.astgen.generate_loops import generate_function_loops
from polyopt.polyhedral.detect_scops import ScopFunction, ScopRef
from polyopt.polyhedral.legality import find_carried_reductions
from polyopt.polyhedral.name_resolution import make_unique_name
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleNode, ScheduleTree
from polyopt.polyhedral.scop import Scop

_IDENTIFIER_PATTERN = re.compile(r"\b[^\W\d]\w*(\.\w+)*")
_COMMENT_COLUMN = -1
"""A sentinel: a location with this column holds a comment in its `file` field."""


@dataclass(frozen=True)
class _FallbackPlaceholder(Stmt):
    """Replaces the unoptimized version of a scop, which runs when its guard fails."""


def describe_loop_annotations(scop: Scop, loop: ScheduleLoop) -> list[str]:
    """Return a label for each annotation of `loop`, such as "parallel" or "reduction"."""
    kind = {LoopKind.SERIAL: [], LoopKind.DYNAMIC: ["parallel tasks"]}.get(loop.kind, [loop.kind.value])
    unrolled = f"unrolled{'' if loop.is_innermost else ' and jammed'} by {loop.jam}"
    optional_annotations = {
        "reduction": bool(find_carried_reductions(loop, scop.get_uncarried_dependences(loop))),
        unrolled: loop.jam > 1,
        "contraction": loop.contraction is not None,
    }
    return [*kind, *(text for text, applies in optional_annotations.items() if applies)]


def format_listing(scop_function: ScopFunction) -> str:
    """Return the listing of `scop_function`. Unrolling and register tiling appear as comments, unexpanded."""
    comments: dict[ScheduleNode, str] = {}

    def remove_unrolling(scop: Scop, tree: ScheduleTree) -> Iterator[ScheduleNode]:
        for node in tree:
            if isinstance(node, ScheduleLoop):
                rolled_loop = replace(node, body=tuple(remove_unrolling(scop, node.body)), jam=1)
                comments[rolled_loop] = ", ".join(describe_loop_annotations(scop, node))
                node = rolled_loop
            yield node

    def attach_comments(block: Block, node: ScheduleNode) -> Block:
        def attach_comment(stmt: Stmt) -> Block:
            belongs_to_node = (
                isinstance(stmt, For) if isinstance(node, ScheduleLoop) else not isinstance(stmt, If | Declare)
            )
            if not belongs_to_node or stmt.location.column == _COMMENT_COLUMN:
                return (stmt,)
            return (
                replace(stmt, location=Location(comments.get(node, str(node)), stmt.location.line, _COMMENT_COLUMN)),
            )

        return map_statements(block, attach_comment)

    scops = tuple(scop.replace_tree(tuple(remove_unrolling(scop, scop.tree))) for scop in scop_function.scops)
    abbreviated = replace(scop_function.function, body=map_statements(scop_function.function.body, _elide_fallback))
    function = generate_function_loops(
        replace(scop_function, function=abbreviated, scops=scops), instrument=attach_comments
    )
    function = replace(function, body=replace_contractions_with_loops(function.body))
    names = _assign_display_names(function)
    header = f"def {function.name}({', '.join(names[param.name] for param in function.params)}):"
    return "\n".join([header, *_format_block(function.body, "    ", "", names)])


def _assign_display_names(function: Function) -> dict[str, str]:
    """Map IR names to source names, numbering duplicates. A loop variable need differ only from enclosing ones."""
    names: dict[str, str] = {}
    induction_variables = collect_loop_variables(function.body)
    for name in (*function.params, *map(get_defined_symbol, walk_statements(function.body))):
        if name and name not in induction_variables and name.name not in names:
            names[name.name] = make_unique_name(get_base_name(name.name), names.values())

    def name_loop_variables(block: Block, enclosing_names: tuple[str, ...]) -> None:
        for stmt in block:
            if isinstance(stmt, For):
                names[stmt.var.name] = make_unique_name(get_base_name(stmt.var.name), enclosing_names)
            for inner in get_child_blocks(stmt):
                name_loop_variables(
                    inner, (*enclosing_names, names[stmt.var.name]) if isinstance(stmt, For) else enclosing_names
                )

    name_loop_variables(function.body, ())
    return names


def _elide_fallback(stmt: Stmt) -> Block:
    match stmt:
        case If(_, (ScopRef(), *_), (For() as first, *_)) if first.location == stmt.location:
            return (replace(stmt, otherwise=(_FallbackPlaceholder(),)),)
    return (stmt,)


def _format_block(block: Block, indent: str, previous_comment: str, names: Mapping[str, str]) -> Iterator[str]:
    """Yield the lines of `block`. A statement that spans several lines does not repeat `previous_comment`."""
    if not block:
        yield f"{indent}pass"
    for stmt in block:
        if isinstance(stmt, _FallbackPlaceholder):
            yield f"{indent}...  # fallback: the unoptimized loops, with all checks"
            continue
        code, _, comment = format_statement(stmt).partition("  # ")
        code = _IDENTIFIER_PATTERN.sub(lambda name: names.get(name[0], get_base_name(name[0])), code)
        if stmt.location.column == _COMMENT_COLUMN:
            attached_comment = stmt.location.file
            comment, previous_comment = (
                ("", previous_comment)
                if attached_comment == previous_comment and attached_comment.startswith("S")
                else (attached_comment or comment, attached_comment)
            )
        yield f"{indent}{code}  # {comment}" if comment else indent + code
        if isinstance(stmt, For | While):
            yield from _format_block(stmt.body, indent + "    ", previous_comment, names)
        elif isinstance(stmt, If):
            yield from _format_block(stmt.then, indent + "    ", previous_comment, names)
            if stmt.otherwise:
                yield f"{indent}else:"
                yield from _format_block(stmt.otherwise, indent + "    ", previous_comment, names)
