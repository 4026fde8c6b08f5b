"""Plain-text formatting for reports."""

import linecache
from collections.abc import Iterable, Sequence

from polyopt.errors import Location


class DisplayText(str):
    """A string whose `repr` is the text itself, so that a REPL displays it unquoted."""

    def __repr__(self) -> str:
        return str.__str__(self)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Sequence[str] = ()) -> str:
    """Format `header` and `rows` in aligned columns. `right_aligned` holds the titles of the numeric columns."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pad_functions = [str.rjust if title in right_aligned else str.ljust for title in header]
    cells = (zip(line, pad_functions, widths, strict=True) for line in lines)
    return "\n".join("  ".join(justify(cell, width) for cell, justify, width in line).rstrip() for line in cells)


def get_source_line(location: Location, max_length: int = 100) -> str:
    """Return the printable source text at `location`, truncated to `max_length` characters."""
    text = "".join(c if c.isprintable() else " " for c in linecache.getline(location.file, location.line)).strip()
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."
