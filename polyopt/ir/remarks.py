"""Optimization remarks: the pass that makes a decision emits one, and `explain` prints it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from polyopt.errors import Location
from polyopt.ir.stmt import Assign, Block
from polyopt.ir.traversal import walk_statements


class Remark(NamedTuple):
    """A decision about the code at `location`. `topic` is its label in `explain`, such as "threads" or "vectors"."""

    location: Location
    topic: str
    text: str
    pass_name: str = ""
    """The pass that emitted the remark. The pass manager sets it."""


_collected_remarks = ContextVar[list[Remark] | None]("collected_remarks", default=None)


@contextmanager
def collect_remarks() -> Iterator[list[Remark]]:
    """Yield a list that receives the remarks emitted in the block. Enclosing collectors do not receive them.

    Use this around a trial transformation, and pass the list to `emit_remarks` if its result is kept.
    """
    remarks: list[Remark] = []
    token = _collected_remarks.set(remarks)
    try:
        yield remarks
    finally:
        _collected_remarks.reset(token)


def emit_remarks(*remarks: Remark) -> None:
    """Send `remarks` to the innermost `collect_remarks` block, if there is one."""
    if (collected := _collected_remarks.get()) is not None:
        collected.extend(remarks)


def emit_block_remark(block: Block, topic: str, text: str) -> None:
    """Emit a remark for the source location of each assignment in `block`, such as the body of a vectorized loop."""
    locations = dict.fromkeys(stmt.location for stmt in walk_statements(block) if isinstance(stmt, Assign))
    emit_remarks(*(Remark(location, topic, text) for location in locations if location.line))
