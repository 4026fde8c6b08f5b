"""Build the inspector of the inspector-executor method: a program slice that computes the range of accessed offsets.

It reads only elements that the region reads, and may overestimate the range. For `y[k] += x[column[k]]` in a loop over
`k`, it runs `first = min(first, column[k])` and `last = max(last, column[k])` in that loop.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace

from polyopt.analysis.loop_scope import LoopScope, walk_accesses
from polyopt.ir import Alloc, Assign, Block, Expr, For, If, Load, Op, Stmt, Var, While, op
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import (
    collect_loads,
    get_operands,
    has_loop_break,
    map_statements,
    substitute_block,
    walk_statements,
)
from polyopt.transforms.simplify.dead_code import eliminate_dead_scalars


@dataclass(frozen=True)
class Inspector:
    """Computes the minimum and maximum of `offsets` in `first` and `last`. `written` is the region's write set."""

    offsets: Mapping[Load, Expr]
    first: Var
    last: Var
    written: Set[Symbol]

    def slice_block(self, block: Block) -> Block:
        """Return the slice of `block` that computes `first` and `last`."""
        return self._eliminate_dead_code(map_statements(block, self._slice_statement))

    def _eliminate_dead_code(self, block: Block) -> Block:
        return eliminate_dead_scalars(block, {self.first, self.last})

    def _is_bound_update(self, stmt: Stmt) -> bool:
        return isinstance(stmt, Assign) and stmt.target in (self.first, self.last)

    def _build_bound_updates(self, stmt: Stmt) -> Iterator[Stmt]:
        for load, scope in walk_accesses(stmt, LoopScope()):
            if offset := self.offsets.get(load):
                bounds = ((self.first, "min"), (self.last, "max"))
                block: Block = tuple(Assign(bound, op(name, bound, offset)) for bound, name in bounds)
                for condition in reversed(scope.conditions):
                    block = self._slice_branch(If(condition, block))
                yield from block

    def _slice_statement(self, stmt: Stmt) -> Iterator[Stmt]:
        yield from self._build_bound_updates(stmt)
        match stmt:
            case If():
                yield from self._slice_branch(stmt)
            case For():
                yield from self._slice_loop(stmt)
            case While():
                yield from self._slice_loop(replace(stmt, body=(*stmt.body, *self._build_bound_updates(stmt))))
            case Alloc() | Assign(Load()):
                pass
            case _:
                yield stmt

    def _remove_bound_updates(self, stmt: Stmt) -> Block:
        return map_statements((stmt,), lambda inner: () if self._is_bound_update(inner) else (inner,))

    def _slice_branch(self, branch: If) -> Block:
        """Remove the condition of `branch` if it depends on the region's results and both arms can be speculated."""
        arms = (*self._eliminate_dead_code(branch.then), *self._eliminate_dead_code(branch.otherwise))
        if collect_symbols(branch.condition).isdisjoint(self.written) or not all(map(self._is_bound_update, arms)):
            return (branch,)
        unconditional_loads = {load for load, scope in walk_accesses(branch, LoopScope()) if not scope.conditions}
        if not unconditional_loads.issuperset(
            collect_loads(*(value for update in arms for value in get_operands(update)))
        ):
            return (branch,)
        return *arms, *self._remove_bound_updates(branch)

    def _slice_loop(self, loop: For | While) -> Block:
        """Reduce `loop` to one iteration if the offsets are loop-invariant, or to its first and last if they are
        linear.
        """
        body, loop_effects = self._eliminate_dead_code(loop.body), get_effects(loop)
        slice_effects, bounds = get_effects(*body), {self.first, self.last}
        counter = {loop.var} if isinstance(loop, For) else set()
        carried = (slice_effects.upward_exposed & loop_effects.writes - counter) | (
            slice_effects.writes & loop_effects.upward_exposed
        )
        if carried - bounds or has_loop_break(loop.body) or not any(map(self._is_bound_update, walk_statements(body))):
            return (loop,)
        if isinstance(loop, While):
            return If(loop.condition, body), *self._remove_bound_updates(loop)
        last_value = loop.stop - 1 if loop.step > 0 else loop.stop + 1
        is_nonempty = op("le", loop.start, last_value) if loop.step > 0 else op("le", last_value, loop.start)
        if loop.var not in slice_effects.reads:
            return If(is_nonempty, body), *self._remove_bound_updates(loop)
        if not all(self._is_bound_update(stmt) and _is_linear(stmt, loop.var) for stmt in body):
            return (loop,)
        endpoint_updates = tuple(
            update for value in (loop.start, last_value) for update in substitute_block(body, {loop.var: value})
        )
        return If(is_nonempty, endpoint_updates), *self._remove_bound_updates(loop)


def _is_linear(update: Stmt, var: Var) -> bool:
    assert isinstance(update, Assign) and isinstance(update.value, Op)
    return all(atom is var or var not in collect_symbols(atom) for atom in to_terms(update.value.args[1]))
