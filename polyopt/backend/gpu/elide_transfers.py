"""Elide the host-to-device transfer of arrays that a loop nest overwrites completely."""

from collections.abc import Iterator, Mapping

from polyopt.ir import ZERO, Assign, Block, Expr, For, Function, If, Load, Stmt, all_of, op
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.gpu import Discard
from polyopt.ir.traversal import collect_loads, get_operands, has_loop_break, walk_statements


def build_discards(nest: For, function: Function) -> Block:
    """Return a guarded `Discard` for each array parameter of `function` that `nest` may overwrite completely."""
    if function.overlapping:
        return ()
    discards: list[Stmt] = []
    for target, loops, prior_reads in _iterate_unconditional_stores((nest,), {}, frozenset()):
        array = target.buffer
        axis_loops = [loops.get(index) for index in target.index]
        if array not in function.params or array in prior_reads or len(set(target.index)) != len(loops):
            continue
        extent_conditions = [
            op("eq", loop.stop, size) for loop, size in zip(axis_loops, array.shape, strict=True) if loop
        ]
        has_variant_bounds = any(
            collect_loads(condition) or not get_effects(nest).writes.isdisjoint(collect_symbols(condition))
            for condition in extent_conditions
        )
        reads = {
            load
            for stmt in walk_statements((nest,))
            for load in collect_loads(*get_operands(stmt))
            if load.buffer is array
        }
        if len(extent_conditions) == len(axis_loops) and not has_variant_bounds and reads <= {target}:
            discards.append(If(all_of(*extent_conditions), (Discard(array),)))
    return tuple(discards)


def _iterate_unconditional_stores(
    block: Block, loops: Mapping[Expr, For], prior_reads: frozenset[Symbol]
) -> Iterator[tuple[Load, Mapping[Expr, For], frozenset[Symbol]]]:
    """Yield each store that always runs, its enclosing zero-based unit-step loops, and the names read before it."""
    for stmt in block:
        if isinstance(stmt, For) and stmt.start is ZERO and stmt.step == 1 and not has_loop_break(stmt.body):
            yield from _iterate_unconditional_stores(stmt.body, {**loops, stmt.var: stmt}, prior_reads)
        prior_reads |= get_effects(stmt).reads
        if isinstance(stmt, Assign) and isinstance(stmt.target, Load):
            yield stmt.target, loops, prior_reads
