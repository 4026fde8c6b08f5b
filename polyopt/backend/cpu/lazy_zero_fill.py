"""Leave the pages of a large zero-filled array unmapped until first access, as NumPy's `calloc` does.

    counts = alloc(n)                     counts = alloc(n)
    for i in range(n): counts[i] = 0      is_zeroed = False
                                          if n is large: is_zeroed = zero_pages(counts)
                                          if not is_zeroed:
                                              for i in range(n): counts[i] = 0

`zero_pages` returns false for a pooled block that is already resident, for which the loop is faster than page faults.
A fill loop that is fused with other accesses to its array is unchanged.
"""

from collections.abc import Set
from dataclasses import replace
from functools import partial

from polyopt.analysis.allocation import AllocationInfo
from polyopt.analysis.liveness import compute_live_after, compute_live_after_body
from polyopt.ir import (
    BOOL,
    FALSE,
    Alloc,
    Assign,
    Block,
    Buffer,
    Const,
    Declare,
    For,
    Function,
    If,
    Likelihood,
    Load,
    Stmt,
    Var,
    op,
)
from polyopt.ir.effects import get_effects
from polyopt.ir.expr import Expr, make_extremum
from polyopt.ir.names import NameGenerator
from polyopt.ir.stmt import MapZeroPages
from polyopt.ir.traversal import (
    collect_loads,
    collect_operands,
    collect_stores,
    map_blocks,
    map_statements,
    walk_statements,
)
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning
from polyopt.target.cpu import Machine


def guard_zero_fills(function: Function, machine: Machine) -> Function:
    """Return `function`, whose loops must already be lowered, with large zero fills guarded by `MapZeroPages`."""
    allocation_info, name_generator = AllocationInfo(function, machine), NameGenerator.from_function(function)

    def guard_fills(block: Block, unused: Set[Buffer], live: frozenset[Var]) -> Block:
        """`unused` holds the buffers not accessed since their `Alloc`, and `live` the scalars live after `block`."""
        result: list[Stmt] = []
        for stmt, live_after in zip(block, compute_live_after(block, live), strict=True):
            live_scalars = compute_live_after_body(stmt, live_after)
            if isinstance(stmt, For) and (buffers := _find_zeroed_buffers(stmt, unused)):
                result += _guard_fill(stmt, buffers, live_scalars, Var(name_generator("is_zeroed"), BOOL))
            else:
                inherited = unused if isinstance(stmt, If) else frozenset()
                result.append(map_blocks(stmt, partial(guard_fills, unused=inherited, live=live_scalars)))
            if unused:
                names = get_effects(stmt).symbols
                unused = {buffer for buffer in unused if buffer not in names}
            if (
                isinstance(stmt, Alloc)
                and not allocation_info.get_stack_element_count(stmt.buffer)
                and not _is_small(stmt.buffer)
            ):
                unused = {*unused, stmt.buffer}
        return tuple(result)

    return replace(function, body=guard_fills(function.body, frozenset(), function.live_out))


def _guard_fill(loop: For, buffers: tuple[Buffer, ...], live: Set[Var], is_zeroed: Var) -> Block:
    """Return statements that run `loop` without its stores to `buffers` if the allocator maps zero pages for them."""
    is_large = op("le", tuning.MIN_LAZY_FILL_BYTES, make_extremum("max", list(map(_count_bytes, buffers))))
    remainder = _remove_stores(loop, buffers, live)
    return (
        Assign(is_zeroed, FALSE),
        If(is_large, (MapZeroPages(is_zeroed, buffers),), likelihood=Likelihood.UNLIKELY),
        If(op("not", is_zeroed), (loop,), remainder, likelihood=Likelihood.LIKELY, location=loop.location),
    )


def _find_zeroed_buffers(loop: For, unused: Set[Buffer]) -> tuple[Buffer, ...]:
    """Return the `unused` buffers into which `loop` stores only zeros, provided that it stores only constants."""
    candidates = {buffer for buffer in unused if buffer in get_effects(loop).writes}
    if not candidates or not all(isinstance(stmt, Assign | Declare | For | If) for stmt in walk_statements(loop.body)):
        return ()
    for stmt in walk_statements(loop.body):
        if isinstance(stmt, Assign) and isinstance(stmt.target, Load):
            if not isinstance(stmt.value, Const):
                return ()
            if stmt.value.value != 0 or math.copysign(1, stmt.value.value) < 0:
                candidates.discard(stmt.target.buffer)
    candidates -= {load.buffer for load in collect_loads(*collect_operands((loop,)))}
    return tuple(sorted(candidates, key=lambda buffer: buffer.name))


def _remove_stores(loop: For, buffers: tuple[Buffer, ...], live: Set[Var]) -> Block:
    """Return `loop` without its stores to `buffers`, or an empty block if it then has no effect."""

    def should_keep(stmt: Stmt) -> bool:
        return not (isinstance(stmt, Assign) and isinstance(stmt.target, Load) and stmt.target.buffer in buffers)

    remainder = map_statements((loop,), lambda stmt: (stmt,) if should_keep(stmt) else ())
    return remainder if collect_stores(remainder) or not live.isdisjoint(get_effects(loop).writes) else ()


def _count_bytes(buffer: Buffer) -> Expr:
    return buffer.size * buffer.type.bytes


def _is_small(buffer: Buffer) -> bool:
    byte_count = _count_bytes(buffer)
    return buffer.type.vector or (isinstance(byte_count, Const) and byte_count.value < tuning.MIN_LAZY_FILL_BYTES)
