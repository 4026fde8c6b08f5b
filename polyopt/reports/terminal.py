"""Render programs in the terminal's own palette. User text is never parsed as markup."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from polyopt.reports import scop_view as views

_NON_TERMINAL_WIDTH = 1000


def highlight_code(text: str) -> Text:
    """Return `text` with Python syntax highlighting."""
    highlighted = Syntax("", "python", theme="ansi_light").highlight(text)
    highlighted.rstrip()
    return highlighted


def _render_section(title: str, *content: RenderableType) -> Group:
    return Group(Text(title, "bold underline"), *content, Text())


def _render_dependences(scops: Sequence[views.ScopView]) -> RenderableType:
    table = Table(*views.DependenceTable.HEADER, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in (row for scop in scops for row in scop.table):
        table.add_row(*map(Text, row.format_cells()))
    return table if table.row_count else Text("none")


def render_program(listing: str, scops: Sequence[views.ScopView]) -> Group:
    """Render `listing`, followed by the schedule trees and dependences of `scops`."""
    return Group(
        _render_section("Loops", highlight_code(listing)),
        _render_section("Schedule tree", *(highlight_code(scop.tree) for scop in scops)),
        _render_section("Dependences", _render_dependences(scops)),
    )


def print_optimization_report(program: RenderableType, optimized_listing: str, explanation: str) -> None:
    """Print `program`, followed by the listing and the `explain` report of its optimized form."""
    console = Console(width=None if sys.stdout.isatty() else _NON_TERMINAL_WIDTH, soft_wrap=True)
    decisions = Text(explanation)
    decisions.highlight_regex(r"(?m)^(\S+, )?line \d+", "bold")
    decisions.highlight_regex(r"(?m)^  .{11}", "cyan")
    console.print(program)
    console.print(
        _render_section("Optimized loops", highlight_code(optimized_listing)), _render_section("Decisions", decisions)
    )
