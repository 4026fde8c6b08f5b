"""Alias analysis: whether two buffers may share memory, and whether two accesses to one buffer may coincide."""

from collections.abc import Iterable

from polyopt.ir import ZERO, Const, Load, Stmt
from polyopt.ir.effects import Symbol, get_effects
from polyopt.ir.expr import Buffer
from polyopt.ir.stmt import Bind, Function
from polyopt.ir.traversal import walk_statements
from polyopt.support.graph import find_reachable


class AliasAnalysis:
    """Flow-insensitive may-alias analysis of the buffers of one function."""

    def __init__(self, function: Function) -> None:
        self._sources: dict[Buffer, set[Buffer]] = {}
        for stmt in walk_statements(function.body):
            if isinstance(stmt, Bind):
                self._sources.setdefault(stmt.buffer, set()).add(stmt.source)
        self._params = frozenset(function.params)
        self.may_alias_parameters = frozenset(
            p for p in function.params if isinstance(p, Buffer) and function.overlapping
        )
        self.aliased_buffers = self.may_alias_parameters.union(self._sources, *self._sources.values())
        """The buffers whose memory may be accessed through another buffer."""
        self._aliases: dict[Buffer, set[Buffer]] = {}

    def find_underlying_buffers(self, buffer: Buffer) -> set[Buffer]:
        """Return `buffer` and every buffer whose memory it may be bound to."""
        return find_reachable([buffer], lambda bound: self._sources.get(bound, ()))

    def is_argument(self, buffer: Buffer) -> bool:
        """Return whether `buffer` may alias an argument, whose contents the caller can observe after an exception."""
        return not self._params.isdisjoint(self.find_underlying_buffers(buffer))

    def may_overlap(self, a: Buffer, b: Buffer) -> bool:
        """Return whether the buffers `a` and `b` may share memory."""
        if not self._sources and not self.may_alias_parameters:
            return a is b
        left, right = self.find_underlying_buffers(a), self.find_underlying_buffers(b)
        return bool(left & right or (left & self.may_alias_parameters and right & self.may_alias_parameters))

    def expand_aliases(self, symbols: Iterable[Symbol]) -> set[Symbol]:
        """Return `symbols` and every buffer that may share memory with one of them."""
        expanded = set(symbols)
        for buffer in self.aliased_buffers.intersection(expanded):
            if buffer not in self._aliases:
                self._aliases[buffer] = {other for other in self.aliased_buffers if self.may_overlap(other, buffer)}
            expanded |= self._aliases[buffer]
        return expanded

    def find_modified_symbols(self, *block: Stmt) -> set[Symbol]:
        """Return every symbol whose value `block` may modify, including through aliases."""
        return self.expand_aliases(get_effects(*block).writes)

    def may_conflict(self, first: Iterable[Symbol], second: Iterable[Symbol]) -> bool:
        """Return whether `first` and `second` have a symbol in common, or contain buffers that may share memory."""
        return not self.expand_aliases(first).isdisjoint(second)

    def is_aliased_in(self, symbol: Symbol, *block: Stmt) -> bool:
        """Return whether `block` may access the memory of `symbol` through another buffer."""
        return self.may_conflict([symbol], get_effects(*block).symbols - {symbol})


def has_distinct_subscript(a: Load, b: Load) -> bool:
    """Return whether some subscript of `a` differs from that of `b` by a nonzero constant.

    The accesses then differ within one iteration of an enclosing loop, but may coincide across iterations.
    """
    distances = (i - j for i, j in zip(a.index, b.index, strict=True))
    return any(isinstance(distance, Const) and distance is not ZERO for distance in distances)


def is_distinct_element(a: Load, b: Load) -> bool:
    """Return whether `a` and `b` have different buffers, or different constants as one subscript.

    Unless the buffers alias, the accesses then differ across all iterations of the enclosing loops.
    """
    mismatches = (
        isinstance(x, Const) and isinstance(y, Const) and x is not y for x, y in zip(a.index, b.index, strict=False)
    )
    return a.buffer is not b.buffer or any(mismatches)
