"""The loops and conditions that enclose each statement and array access."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt.ir import Block, Expr, For, If, Load, Op, Stmt, Var, op
from polyopt.ir.traversal import get_child_blocks, get_operands


@dataclass(frozen=True)
class LoopScope:
    """The loops that enclose a program point, and the conditions that hold there."""

    loops: tuple[For, ...] = ()
    conditions: tuple[Expr, ...] = ()

    @property
    def loop_variables(self) -> tuple[Var, ...]:
        return tuple(loop.var for loop in self.loops)

    def enter_loop(self, loop: For) -> LoopScope:
        """Return the scope of the body of `loop`."""
        return LoopScope((*self.loops, For(loop.var, loop.start, loop.stop, (), loop.step)), self.conditions)

    def add_condition(self, condition: Expr) -> LoopScope:
        """Return this scope with `condition` assumed."""
        return LoopScope(self.loops, (*self.conditions, condition))


def walk_with_scopes(block: Block, scope: LoopScope) -> Iterator[tuple[Stmt, LoopScope]]:
    """Yield every statement of `block` at any depth with its scope. `scope` is the scope of `block`."""
    for stmt in block:
        yield stmt, scope
        for inner, inner_scope in zip(get_child_blocks(stmt), get_child_scopes(stmt, scope), strict=False):
            yield from walk_with_scopes(inner, inner_scope)


def get_child_scopes(stmt: Stmt, scope: LoopScope) -> tuple[LoopScope, ...]:
    """Return the scopes of the child blocks of `stmt`, whose own scope is `scope`."""
    if isinstance(stmt, If):
        return scope.add_condition(stmt.condition), scope.add_condition(op("not", stmt.condition))
    return (scope.enter_loop(stmt) if isinstance(stmt, For) else scope,)


def walk_accesses(stmt: Stmt, scope: LoopScope) -> Iterator[tuple[Load, LoopScope]]:
    """Yield each element that `stmt` itself accesses, with `scope` extended by any enclosing `select` conditions."""
    target = getattr(stmt, "target", None)
    pending = [(node, scope) for node in (*get_operands(stmt), *([target] if target else []))]
    seen = set()
    while pending:
        node, scope = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if isinstance(node, Load):
            yield node, scope
        if isinstance(node, Op) and node.name == "select":
            test, a, b = node.args
            pending += [(test, scope), (a, scope.add_condition(test)), (b, scope.add_condition(op("not", test)))]
        else:
            pending += [(child, scope) for child in node.children]


def collect_access_scopes(block: Block) -> dict[Load, list[LoopScope]]:
    """Map each element that `block` reads or writes to the scopes in which it is accessed."""
    scopes_by_access: dict[Load, list[LoopScope]] = {}
    for stmt, outer in walk_with_scopes(block, LoopScope()):
        for load, scope in walk_accesses(stmt, outer):
            scopes_by_access.setdefault(load, []).append(scope)
    return scopes_by_access
