"""Forward substitution: merge a statement into the only statement that reads its result.

t = a[i] * 2                        b[i] = a[i] * 2 + 1
b[i] = t + 1
c[i] = x                    ->      c[i] = x + y
c[i] += y
"""

from collections.abc import Set
from dataclasses import replace

from polyopt.analysis.expr_properties import get_properties, is_inlinable
from polyopt.ir import Assign, Block, Break, Check, Expr, For, If, Load, Return, Stmt, Var
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.traversal import (
    collect_loads,
    contains_statement,
    get_child_blocks,
    get_operands,
    map_operands,
    substitute_expr,
)
from polyopt.target import tuning
from polyopt.transforms.simplify.context import SimplifyContext, reuse_if_equal


class SingleUseTracker:
    """Finds the single statement that reads each assigned scalar, during a backward traversal of a block.

    Statements are indexed from the end of the block.
    """

    def __init__(self) -> None:
        self.consumer: dict[int, int] = {}
        self._next_use: dict[Symbol, int] = {}

    def record_statement(self, stmt: Stmt, index: int, live_after: Set[Symbol], live_inside: Set[Symbol]) -> None:
        """Record the definitions and uses of `stmt`, which is at `index`.

        `live_after` holds the values that outlive `stmt`, and `live_inside` those that its blocks or jumps need.
        """
        if isinstance(stmt, Assign) and isinstance(stmt.target, Var) and stmt.target in self._next_use:
            self.consumer[index] = self._next_use[stmt.target]
        if isinstance(stmt, Break | Return) or (get_child_blocks(stmt) and contains_statement([stmt], Break, Return)):
            self._next_use.clear()
        for symbol in get_effects(stmt).symbols:
            self._next_use.pop(symbol, None)
        if isinstance(stmt, Assign | Check | Return | If | For):
            for symbol in set[Symbol]().union(*map(collect_symbols, get_operands(stmt))):
                if symbol not in live_after and symbol not in live_inside:
                    self._next_use[symbol] = index


def substitute_single_uses(reversed_block: list[Stmt], uses: SingleUseTracker, context: SimplifyContext) -> Block:
    """Return `reversed_block` in program order, with each producer in `uses` merged into its consumer."""
    result: dict[int, Stmt] = {}
    producers_by_consumer: dict[int, list[int]] = {}
    last_write: dict[Symbol, int] = {}
    for index in reversed(range(len(reversed_block))):
        stmt = reversed_block[index]
        producers: dict[int, Assign] = {}
        for producer_index in producers_by_consumer.pop(index, ()):
            producer = result[producer_index]
            assert isinstance(producer, Assign)
            if all(
                last_write.get(symbol, producer_index) >= producer_index for symbol in collect_symbols(producer.value)
            ):
                producers[producer_index] = producer
        if producers and (merged := _inline_producers(stmt, list(producers.values()))):
            stmt = merged
            for producer_index in producers:
                context.record_rule("single-use")
                del result[producer_index]
        if result and (merged := _merge_stores(result[previous := next(reversed(result))], stmt, context)):
            context.record_rule("merge-stores")
            stmt = merged
            del result[previous]
        result[index] = stmt
        last_write.update(dict.fromkeys(context.aliases.find_modified_symbols(stmt), index))
        can_inline = (
            isinstance(stmt, Assign) and stmt.target not in context.layout_variables and is_inlinable(stmt.value)
        )
        if can_inline and index in uses.consumer:
            producers_by_consumer.setdefault(uses.consumer[index], []).append(index)
    return tuple(result.values())


def _inline_producers(consumer: Stmt, producers: list[Assign]) -> Stmt | None:
    values: dict[Expr, Expr] = {producer.target: producer.value for producer in producers}
    merged = map_operands(consumer, lambda operand: substitute_expr(operand, values))
    if any(get_properties(operand).node_count > tuning.MAX_MERGED_NODES for operand in get_operands(merged)):
        return None
    if isinstance(merged, Assign) and merged.allow_reassociation:
        (symbol,) = get_effects(merged).writes
        merged = replace(
            merged,
            allow_reassociation=all(p.allow_reassociation or symbol not in get_effects(p).symbols for p in producers),
        )
    return reuse_if_equal(consumer, merged)


def _merge_stores(first: Stmt, second: Stmt, context: SimplifyContext) -> Stmt | None:
    """Merge two stores to one element if `second` depends on `first` only through that element, or return None."""
    if not (isinstance(first, Assign) and isinstance(second, Assign)):
        return None
    if first.target is not second.target or not isinstance(first.target, Load) or not is_inlinable(first.value):
        return None
    modified = context.aliases.find_modified_symbols(first)
    if any(load.buffer in modified and load is not first.target for load in collect_loads(*get_operands(second))):
        return None
    return _inline_producers(second, [first])
