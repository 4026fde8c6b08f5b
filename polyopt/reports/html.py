"""Render a program as HTML. Colors are mixed with the page's text color, so they work in any theme."""

from collections.abc import Iterable, Sequence
from html import escape

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from polyopt.reports.scop_view import DependenceTable, ScopView

_STYLE = """<style>
.polyopt { display: flex; flex-wrap: wrap; gap: 1em 2.5em; align-items: flex-start; font-size: 13px }
.polyopt section { max-width: 100%; overflow-x: auto }
.polyopt h6 { margin: 0 0 .4em; font: 600 11px sans-serif; text-transform: uppercase; opacity: .7 }
.polyopt pre { margin: 0 0 1em; padding: .6em .9em; border-radius: 4px; line-height: 1.45; white-space: pre;
    color: inherit; background: color-mix(in srgb, currentColor 6%, transparent) }
.polyopt table { border-collapse: collapse; margin: 0 0 1em; color: inherit; font: 12px sans-serif }
.polyopt th, .polyopt td { padding: .3em .8em; text-align: left; white-space: nowrap;
    border-bottom: 1px solid color-mix(in srgb, currentColor 18%, transparent) }
.polyopt .po-k, .polyopt .po-ow { color: color-mix(in srgb, #a855f7 70%, currentColor); font-weight: 600 }
.polyopt .po-nb, .polyopt .po-nf { color: color-mix(in srgb, #3b82f6 70%, currentColor) }
.polyopt .po-mi, .polyopt .po-mf { color: color-mix(in srgb, #ea580c 70%, currentColor) }
.polyopt .po-c1 { color: color-mix(in srgb, #16a34a 70%, currentColor) }
</style>"""


def render_html(listing: str, scops: Sequence[ScopView]) -> str:
    """Render `listing` beside the schedule trees and dependences of `scops`."""
    panes = [("Loops", _render_code(listing))]
    if scops:
        panes.append(("Schedule tree", "".join(_render_code(scop.tree) for scop in scops)))
        panes.append(("Dependences", "".join(_render_table(scop.table) for scop in scops if scop.table) or "none"))
    sections = "".join(f"<section><h6>{title}</h6>{content}</section>" for title, content in panes)
    return f'{_STYLE}<div class="polyopt">{sections}</div>'


def _render_code(text: str) -> str:
    return f"<pre>{highlight(text, PythonLexer(), HtmlFormatter(nowrap=True, classprefix='po-'))}</pre>"


def _render_table(rows: DependenceTable) -> str:
    def render_row(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return (
        f"<table>{render_row('th', rows.HEADER)}{''.join(render_row('td', row.format_cells()) for row in rows)}</table>"
    )
