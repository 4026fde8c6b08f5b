"""The type tags of loop-carried numbers, and the elimination of dead tags.

Most tags are monotone: they only change to false, like that of the Python float in
`total = 0.0; for x in a: total += x`. Such a tag is updated as a reduction. If its update is loop-invariant, it has
a closed form after the loop: `len(a) <= 0`.
"""

from collections.abc import Set
from dataclasses import dataclass

from polyopt.analysis.liveness import find_required_symbols
from polyopt.frontend.python.semantics import unions
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.values import NumberUnion
from polyopt.ir import BOOL, FALSE, TRUE, Assign, Block, Expr, Stmt, Var
from polyopt.ir.builder import logical_and, logical_not, logical_or
from polyopt.ir.effects import Symbol, collect_symbols, get_effects, is_scalar_invariant
from polyopt.ir.expr import split_conjuncts
from polyopt.ir.traversal import get_child_blocks, get_operands, map_statements, walk_statements


@dataclass(frozen=True)
class _Update:
    block: list[Stmt]
    head: Var
    """The tag at the start of the iteration."""
    condition: Expr

    def get_residual(self) -> Expr | None:
        """Return `residual` such that the new tag is `head and residual`, or None if the update has another form."""
        if self.condition is not FALSE and self.head not in split_conjuncts(self.condition):
            return None
        return unions.remove_conjuncts(self.condition, [self.head])


class _Tag:
    """A flag for whether a variable has the type `type`. Its statements are emitted once all updates are known."""

    def __init__(self, cx: Builder, var: Var, type_: type, entry: Expr) -> None:
        self.var, self.type, self.entry, self.before = var, type_, entry, cx.create_insertion_point()
        self.heads: list[tuple[list[Stmt], Var]] = []
        self.updates: list[_Update] = []

    def is_monotone(self) -> bool:
        return all(update.get_residual() is not None for update in self.updates)

    def emit_statements(self, cx: Builder) -> None:
        """Emit the initialization and the updates of `var`.

        A monotone `var` starts as true and excludes `entry`, so that an outer loop's tag is a reduction too.
        """
        monotone = self.is_monotone()
        self.before.append(Assign(self.var, TRUE if monotone else self.entry, location=cx.location))
        for block, head in self.heads:
            block.append(
                Assign(head, logical_and(self.entry, self.var) if monotone else self.var, location=cx.location)
            )
        for update in self.updates:
            value = logical_and(self.var, update.get_residual() or TRUE) if monotone else update.condition
            if value is not self.var:
                update.block.append(Assign(self.var, value, location=cx.location))

    def get_final_condition(self, is_nonempty: Expr | None, written: Set[Symbol]) -> Expr:
        if not self.is_monotone():
            return self.var
        residual = self.updates[0].get_residual() if len(self.updates) == 1 else None
        if is_nonempty is not None and residual is not None and is_scalar_invariant(residual, written):
            return logical_and(self.entry, logical_or(logical_not(is_nonempty), residual))
        return logical_and(self.entry, self.var)


class CarriedTags:
    """The tags of one variable in one loop. The case conditions of `phi` are the variables that hold them."""

    def __init__(self, cx: Builder, phi: NumberUnion, entry: AnyNumber) -> None:
        self._cx, self._phi = cx, phi
        self._tags: list[_Tag] = []
        for case in phi.cases[:-1]:
            assert isinstance(case.condition, Var)
            self._tags.append(_Tag(cx, case.condition, case.kind.type, unions.get_condition(entry, case.kind.type)))

    def begin_iteration(self) -> AnyNumber:
        """Return the variable's value at the start of an iteration, with tags that the iteration does not modify."""
        cx = self._cx
        for tag in self._tags:
            tag.heads.append((cx.create_insertion_point(), head := cx.create_variable(tag.var.name, BOOL)))
            cx.type_tags.add(head)
            cx.loops.header_tags.append(head)
        return unions.replace_conditions(self._phi, [tag.heads[-1][1] for tag in self._tags])

    def record_update(self, value: AnyNumber) -> None:
        """Record that the variable holds `value` at the current insertion point, where control leaves the iteration."""
        for tag in self._tags:
            tag.updates.append(
                _Update(self._cx.create_insertion_point(), tag.heads[-1][1], unions.get_condition(value, tag.type))
            )

    def emit_statements(self) -> None:
        """Emit the statements of all tags. Call this after the last `record_update`."""
        for tag in self._tags:
            tag.emit_statements(self._cx)

    def get_transient_heads(self) -> set[Var]:
        """Return the per-iteration copies of the tags that the first iteration may clear permanently."""
        return {
            head
            for tag in self._tags
            if tag.is_monotone() and any(update.get_residual() is not TRUE for update in tag.updates)
            for _, head in tag.heads
        }

    def get_final_value(self, is_nonempty: Expr | None, written: Set[Symbol]) -> AnyNumber:
        """Return the variable's value after the loop, which writes the symbols `written`.

        `is_nonempty` is the condition that the loop runs at least once, or None if the loop has an early exit.
        """
        return unions.replace_conditions(
            self._phi, [tag.get_final_condition(is_nonempty, written) for tag in self._tags]
        )


def find_live_tags(block: Block, tags: Set[Var]) -> set[Symbol]:
    """Return the members of `tags` on which a statement of `block` depends, excluding assignments to tags."""
    compound_statements = (stmt for stmt in walk_statements(block) if get_child_blocks(stmt))
    conditions = (collect_symbols(value) for stmt in compound_statements for value in get_operands(stmt))
    return find_required_symbols(block, get_effects(*block).writes.difference(tags).union(*conditions)).intersection(
        tags
    )


def remove_dead_tags(block: Block, tags: Set[Var]) -> Block:
    """Remove from `block` the assignments to the members of `tags` that are not live."""
    if not tags:
        return block
    dead = tags - find_live_tags(block, tags)
    return map_statements(block, lambda stmt: () if isinstance(stmt, Assign) and stmt.target in dead else (stmt,))
