"""The reductions of a loop body: accumulators such as `s += x`, and argmin or argmax with their associated scalars."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product

from polyopt.ir import BOOL, Assign, Block, Call, Const, Expr, If, Load, Op, Stmt, Var
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.reductions import ReductionUpdate, match_reduction_update
from polyopt.ir.traversal import (
    collect_nodes,
    get_defined_symbol,
    get_operands,
    map_blocks,
    substitute_block,
    substitute_expr,
    walk_statements,
)
from polyopt.support.unpatched_modules import math

_COMPARISON_OPERATIONS = ("lt", "le", "eq", "ne", "isnan", "and", "or", "xor", "not", "select")


def find_accumulators(block: Block) -> dict[Symbol, list[ReductionUpdate]]:
    """Map each symbol that `block` accesses only through reduction updates with one operator to those updates."""
    updates_by_symbol: dict[Symbol, list[ReductionUpdate]] = {}
    other_uses: set[Symbol] = set()
    matched_ids: set[int] = set()
    for stmt in walk_statements(block):
        if id(stmt) in matched_ids:
            continue
        if update := match_reduction_update(stmt):
            updates_by_symbol.setdefault(update.symbol, []).append(update)
            other_uses.update(*map(collect_symbols, (update.operand, *update.target.children)))
            if isinstance(stmt, If):
                matched_ids.add(id(stmt.then[0]))
        elif isinstance(stmt, Call):
            other_uses |= get_effects(stmt).symbols
        else:
            other_uses.update(
                *map(collect_symbols, (stmt.target, stmt.value) if isinstance(stmt, Assign) else get_operands(stmt))
            )
    return {
        symbol: updates
        for symbol, updates in updates_by_symbol.items()
        if symbol not in other_uses and len({update.operator for update in updates}) == 1
    }


@dataclass(frozen=True)
class ArgReduction:
    """A branch that assigns `candidate` to `key` if it compares better, and updates other scalars with it."""

    stmt: If
    key: Var
    candidate: Expr
    operator: str
    """The minimum or maximum operation that computes the resulting key."""

    @property
    def scalars(self) -> tuple[Var, ...]:
        """The scalars that the branch assigns, including `key`."""
        return tuple(var for stmt in self.stmt.then if isinstance(var := get_defined_symbol(stmt), Var))

    def compare_keys(self, candidate: Expr, current: Expr) -> Expr:
        """Return the condition under which the key `candidate` replaces the key `current`."""
        return substitute_expr(self.stmt.condition, {self.candidate: candidate, self.key: current})


_STRICT_ORDERS: dict[str, Callable[[float, float], bool]] = {
    "max": lambda new, old: new > old,
    "min": lambda new, old: new < old,
    "maximum": lambda new, old: not new <= old and old == old,
    "minimum": lambda new, old: not new >= old and old == old,
}


def _classify_order(condition: Expr, candidate: Expr, key: Var) -> str | None:
    """Return the name of the strict order that `condition` imposes on `candidate` and `key`, or None.

    A condition that consists only of comparisons of the two is determined by its values on 0, 1 and NaN.
    """
    candidate_var = Var(f"{key.name}.new", key.type)
    test = substitute_expr(condition, {candidate: candidate_var})
    if not all(n in (candidate_var, key) or (n.type == BOOL and _is_comparison_node(n)) for n in collect_nodes(test)):
        return None
    pairs = list(product((0, 1, math.nan) if key.type.is_float else (0, 1), repeat=2))
    truth_table = [evaluate_expr(test, {candidate_var: a, key: b}) for a, b in pairs]
    return next(
        (name for name, order in _STRICT_ORDERS.items() if truth_table == [order(a, b) for a, b in pairs]), None
    )


def _is_comparison_node(node: Expr) -> bool:
    return isinstance(node, Const) or (isinstance(node, Op) and node.name in _COMPARISON_OPERATIONS)


def match_arg_reduction(stmt: Stmt) -> ArgReduction | None:
    """Return `stmt` as the update of an argmin or argmax, or None if it is not one."""
    if not isinstance(stmt, If) or stmt.otherwise or len(stmt.then) < 2:
        return None
    values = {s.target: s.value for s in stmt.then if isinstance(s, Assign) and isinstance(s.target, Var)}
    if len(values) < len(stmt.then) or not get_effects(*stmt.then).reads.isdisjoint(values):
        return None
    orders = ((key, value, _classify_order(stmt.condition, value, key)) for key, value in values.items())
    return next((ArgReduction(stmt, key, value, order) for key, value, order in orders if order), None)


def find_arg_reduction_key(stmt: Stmt, elements: Iterable[Load]) -> Expr | None:
    """Return the key of `stmt` if it is an argmin or argmax when the array `elements` count as scalars, or None."""
    if not isinstance(stmt, If):
        return None
    scalars: dict[Expr, Expr] = {element: Var(f"element.{n}.key", element.type) for n, element in enumerate(elements)}
    if (reduction := match_arg_reduction(*substitute_block((stmt,), scalars))) is None:
        return None
    return next((element for element, var in scalars.items() if var is reduction.key), reduction.key)


def remove_statement(block: Block, target: Stmt) -> Block:
    """Return `block` without the statement object `target`, at any depth."""
    return tuple(
        map_blocks(stmt, lambda inner: remove_statement(inner, target)) for stmt in block if stmt is not target
    )


def find_arg_reductions(body: Block) -> tuple[ArgReduction, ...]:
    """Return the argmin and argmax reductions in `body` whose scalars no other statement of `body` accesses."""
    matches = filter(None, map(match_arg_reduction, walk_statements(body)))
    return tuple(s for s in matches if get_effects(*remove_statement(body, s.stmt)).symbols.isdisjoint(s.scalars))
