"""Format a program's history as a Python schedule script.

The automatic scheduler builds whole trees, so it is expanded into storage primitives with `reschedule` between them.
"""

import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from polyopt.api.schedule_methods import HistoryEntry
from polyopt.polyhedral.isl_schedule import IslNameMapping
from polyopt.polyhedral.name_resolution import (
    LoopRef,
    get_array_label,
    get_iterator_names,
    get_loop_label,
    get_loop_ref,
)
from polyopt.polyhedral.schedule_syntax import format_schedule_expr, format_schedule_tree
from polyopt.polyhedral.scop import Scop

Scops = Sequence[Scop]


def _translate_split(_: Scops, scop: Scop, name: str, parts: Sequence[Any]) -> tuple[Any, ...]:
    statement = scop.statements[name]
    return (
        "split",
        name,
        *(str(IslNameMapping(scop).export_instances(statement, part.gist(statement.domain))) for part in parts),
    )


def _translate_overlap(scops: Scops, scop: Scop, arrays: Sequence[Any], blocks: dict[str, Any]) -> tuple[Any, ...]:
    values = {name: format_schedule_expr(scop, scop.statements[name], value) for name, value in blocks.items()}
    return "overlap", [get_array_label(scops, scop, array) for array in arrays], values


def _translate_copy_lines(
    scops: Scops, scop: Scop, names: Sequence[str], depth: int, lines: dict[str, Any]
) -> tuple[Any, ...]:
    iterator_by_statement = {
        name: get_iterator_names(scop.statements[name])[lines[name]] for name in names if name in lines
    }
    return "copy_lines", get_loop_label(scops, scop, LoopRef(names[0], depth - 1)), iterator_by_statement


def _create_array_translator(name: str) -> Callable[..., tuple[Any, ...]]:
    return lambda scops, scop, array: (name, get_array_label(scops, scop, array))


PRIMITIVE_TRANSLATORS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "inline_temporary": _create_array_translator("inline"),
    "contract_private_copies": _create_array_translator("contract"),
    "merge_complex_stores": _create_array_translator("join_halves"),
    "privatize_in_source_loop": lambda scops, scop, array, loop: (
        "privatize",
        get_array_label(scops, scop, array, loop.statements),
        get_loop_label(scops, scop, get_loop_ref(scop, loop)),
    ),
    "double_buffer_array": lambda scops, scop, array, name, loop: (
        "double_buffer",
        get_array_label(scops, scop, array, loop.statements),
        name,
        get_loop_label(scops, scop, get_loop_ref(scop, loop)),
    ),
    "remove_dead_instances": lambda _, scop, name: ("trim", name),
    "remove_dead_statements": lambda _, scop: ("simplify", next(iter(scop.statements))),
    "remove_source_tiling": lambda _, scop: ("untile", next(iter(scop.statements))),
    "rebase_iterators": lambda _, scop, name: ("rebase", name),
    "stage_panel_lines": _translate_copy_lines,
    "split_statement": _translate_split,
    "create_overlapped_tiles": _translate_overlap,
}
"""For each `record_transform` function, a callable that returns the name and arguments of the public primitive."""


def format_script(history: Sequence[HistoryEntry]) -> str:
    """Return the script for `history`. It calls `optimize` if an automatic transformation has no public primitive."""
    lines = [line for entry in history for line in _format_history_entry(entry)]
    if None in lines:
        lines = [_format_call(entry.name, *entry.args, **entry.kwargs) for entry in history]
    return "def schedule(p):\n" + textwrap.indent("".join(f"p = p.{line}\n" for line in lines) + "return p", "    ")


def _format_history_entry(entry: HistoryEntry) -> list[str | None]:
    if entry.name != "optimize":
        return [_format_call(entry.name, *entry.args, **entry.kwargs)]
    scops = list(entry.before.scops)
    return [
        line
        for scop_index, after in enumerate(entry.after.scops)
        for line in _format_automatic_schedule(scops, scop_index, after)
    ]


def _format_automatic_schedule(scops: list[Scop], scop_index: int, final_scop: Scop) -> Iterator[str | None]:
    """Yield the calls that transform `scops[scop_index]` into `final_scop`, updating `scops` in place.

    Yield None for a transformation that has no public primitive.
    """

    def reschedule_to(target: Scop) -> Iterator[str | None]:
        if scops[scop_index].statements != target.statements:
            yield None
        elif format_schedule_tree(scops[scop_index]) != (text := format_schedule_tree(target)):
            yield _format_call("reschedule", text + "\n")
        scops[scop_index] = target

    for transformation in final_scop.history[len(scops[scop_index].history) :]:
        yield from reschedule_to(transformation.before)
        translator = PRIMITIVE_TRANSLATORS.get(transformation.name)
        yield _format_call(*translator(scops, transformation.before, *transformation.args)) if translator else None
        scops[scop_index] = transformation.after
    yield from reschedule_to(final_scop)


def _format_call(name: str, /, *args: Any, **kwargs: Any) -> str:
    keywords = [f"{key}={_format_literal(value)}" for key, value in kwargs.items()]
    return f"{name}({', '.join([*map(_format_literal, args), *keywords])})"


def _format_literal(value: Any) -> str:
    if isinstance(value, str) and "\n" in value and "{" not in value and not set(value) & set('"\\'):
        return f'"""\n{textwrap.indent(textwrap.dedent(value).strip(), "    ")}\n"""'
    return repr(value) if value is None else json.dumps(value, ensure_ascii=False)
