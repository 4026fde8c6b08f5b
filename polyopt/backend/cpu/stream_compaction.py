"""Parallelize stream compaction, as in `x[mask]`, with a blocked prefix sum. Empty blocks are skipped.

for i in range(n):            for block: ends[block + 1] = <sum of mask[i] over the block>  # parallel
    out[k] = x[i]             <prefix sum of ends>
    k += mask[i]              for block:  # parallel
                                  cursor = k + ends[block]
                                  for i in <block>, until cursor == k + ends[block + 1]: <original body>

The next block would overwrite the stores of the skipped iterations. The last block therefore skips none.
"""

from collections.abc import Set
from dataclasses import replace

from polyopt.ir import (
    BOOL,
    INT,
    ZERO,
    Alloc,
    Assign,
    Block,
    Break,
    Buffer,
    Const,
    Declare,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Op,
    Var,
    all_of,
    make_buffer,
    op,
)
from polyopt.ir.effects import collect_symbols, get_effects, is_invariant
from polyopt.ir.expr import ceil_divide
from polyopt.ir.traversal import collect_loads, collect_operands, collect_stores, substitute_block
from polyopt.target import tuning
from polyopt.transforms.pass_context import LoweringContext


def parallelize_compaction(loop: For, live: Set[Var], context: LoweringContext) -> tuple[Expr, Block] | None:
    """Return a profitability condition and parallel loops equivalent to `loop`, or None if it is not a compaction."""
    increments = _find_cursors(loop)
    if len(set(increments.values())) != 1 or not _is_pure_compaction(loop, increments.keys(), live, context):
        return None
    block = context.create_variable("block")
    block_count = ceil_divide(loop.stop - loop.start, tuning.COMPACTION_BLOCK_SIZE)
    count = context.create_variable("count")
    prefix_sums = make_buffer(context.name_generator("prefix_sums"), INT, (block_count + 1,))
    start = loop.start + block * tuning.COMPACTION_BLOCK_SIZE
    block_loop = replace(loop, start=start, stop=op("min", start + tuning.COMPACTION_BLOCK_SIZE, loop.stop))

    first_cursor = next(iter(increments))
    scalar_statements = (
        s for s in loop.body if not isinstance(s, Assign) or not (s.target.children or s.target in increments)
    )
    count_loop = replace(
        block_loop, body=(*scalar_statements, Assign(count, count + increments[first_cursor])), kind=LoopKind.VECTOR
    )
    count_body = (Assign(count, ZERO), count_loop, Assign(prefix_sums[block + 1], count))

    private = {cursor: context.create_variable(cursor.name) for cursor in increments}
    is_block_done = all_of(
        op("eq", private[first_cursor], first_cursor + prefix_sums[block + 1]), op("lt", block + 1, block_count)
    )
    pack_loop = replace(block_loop, body=(If(is_block_done, (Break(),)), *substitute_block(loop.body, private)))
    pack_body = (*(Assign(private[cursor], cursor + prefix_sums[block]) for cursor in increments), pack_loop)
    return op("le", tuning.COMPACTION_MIN_BLOCK_COUNT, block_count), (
        Alloc(prefix_sums),
        Assign(prefix_sums[0], ZERO),
        For(block, ZERO, block_count, count_body, kind=LoopKind.PARALLEL, location=loop.location),
        For(block, ZERO, block_count, (Assign(prefix_sums[block + 1], prefix_sums[block + 1] + prefix_sums[block]),)),
        For(block, ZERO, block_count, pack_body, kind=LoopKind.PARALLEL, location=loop.location),
        *(Assign(cursor, cursor + prefix_sums[block_count]) for cursor in increments),
    )


def _find_cursors(loop: For) -> dict[Var, Expr]:
    """Map each integer that `loop` increments by a boolean to that increment."""
    increments: dict[Var, Expr] = {}
    for stmt in loop.body:
        match stmt:
            case Assign(Var() as var, value) if var.type == INT:
                increment = value - var
                if isinstance(increment, Op) and increment.name == "cast" and increment.args[0].type == BOOL:
                    increments[var] = increment
    return increments


def _is_pure_compaction(loop: For, cursors: Set[Var], live: Set[Var], context: LoweringContext) -> bool:
    """Return whether `loop` stores only at `cursors`, before their increment, and has no other carried dependence."""
    if loop.step != 1 or not all(isinstance(stmt, Assign | Declare) for stmt in loop.body):
        return False
    assignments = [stmt for stmt in loop.body if isinstance(stmt, Assign)]
    if len({stmt.target for stmt in assignments}) < len(assignments):
        return False
    body_effects, pending_cursors = get_effects(*loop.body), set[Expr](cursors)
    written_buffers = {name for name in body_effects.writes if isinstance(name, Buffer)}
    read_buffers = {element.buffer for element in collect_loads(*collect_operands(loop.body))}
    if (body_effects.upward_exposed | live) & body_effects.writes - cursors or not all(
        is_invariant(e, loop) for e in (loop.start, loop.stop)
    ):
        return False
    if not written_buffers.isdisjoint(read_buffers) or any(
        context.aliases.is_aliased_in(buffer, *loop.body) for buffer in written_buffers
    ):
        return False
    for stmt in assignments:
        target = stmt.target
        if not cursors.isdisjoint(collect_symbols(stmt.value - target if target in cursors else stmt.value)):
            return False
        has_constant_inner_subscripts = all(isinstance(i, Const) for i in target.children[1:])
        is_at_cursor = set(target.children[:1]) & pending_cursors and has_constant_inner_subscripts
        if isinstance(target, Load) and not is_at_cursor:
            return False
        pending_cursors.discard(target)
    store_locations = {(store.buffer, store.index[0]) for store in collect_stores(loop.body)}
    has_one_store_per_buffer = len(store_locations) == len(written_buffers) > 0
    return has_one_store_per_buffer and written_buffers.isdisjoint(context.aliases.may_alias_parameters)
