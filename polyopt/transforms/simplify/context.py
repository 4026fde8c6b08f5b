"""Per-function state and helpers that the statement-level rules share."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.expr_properties import get_properties
from polyopt.ir import Alloc, Assign, Buffer, Call, Check, Expr, Function, If, Stmt, Type, Var
from polyopt.ir.effects import Symbol
from polyopt.ir.names import NameGenerator
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.traversal import collect_variables, get_operands, walk_statements


class SimplifyContext:
    """Analyses of `function` for one round of the simplifier.

    They remain valid for the round, because rules only remove buffers and bindings, or add ones without aliases.
    """

    def __init__(self, function: Function, rule_counts: Counter[str], *, late: bool) -> None:
        self.function, self.rule_counts, self.late = function, rule_counts, late
        all_statements = list(walk_statements(function.body))
        self.allocations = Counter(stmt.buffer for stmt in all_statements if isinstance(stmt, Alloc))
        self.assigned = {s.target for s in all_statements if isinstance(s, Assign) and isinstance(s.target, Var)}
        calls = [stmt for stmt in all_statements if isinstance(stmt, Call)]
        self.assigned.update(*(call.results for call in calls))
        self._call_arguments = {buffer for call in calls for buffer in call.buffers}
        self.parameters = {param for param in function.params if isinstance(param, Buffer)}
        self.aliases = AliasAnalysis(function)
        buffers = {*self.parameters, *self.allocations, *self.aliases.aliased_buffers}
        self.layout_variables = set(
            collect_variables(*(e for buffer in buffers for e in (*buffer.shape, *buffer.strides)))
        )

    @cached_property
    def _name_generator(self) -> NameGenerator:
        return NameGenerator.from_function(self.function)

    def create_variable(self, name_hint: str, type_: Type) -> Var:
        """Return a new variable of `type_` with a unique name based on `name_hint`."""
        return Var(self._name_generator(name_hint), type_)

    def record_rule(self, rule: str) -> None:
        """Count one application of `rule`."""
        self.rule_counts[rule] += 1

    def is_private(self, symbol: Symbol) -> bool:
        """Return whether `symbol` is an allocated buffer that has no aliases, and that no callee accesses."""
        return (
            symbol in self.allocations
            and symbol not in self.aliases.aliased_buffers
            and symbol not in self._call_arguments
        )


def count_block_nodes(block: Iterable[Stmt]) -> int:
    """Return the number of statements and expression nodes in `block`."""
    return sum(
        1 + sum(get_properties(operand).node_count for operand in get_operands(stmt)) for stmt in walk_statements(block)
    )


def reuse_if_equal[S: Stmt](old: S, new: S) -> S:
    """Return `old`, with its cached analyses, if it equals `new`, and otherwise `new`.

    Clear `allow_reassociation` if `new` is no longer a reduction update.
    """
    if new == old:
        return old
    if isinstance(new, Assign) and new.allow_reassociation and match_reduction_update(new) is None:
        return replace(new, allow_reassociation=False)
    return new


def get_once_evaluated_operands(stmt: Stmt) -> tuple[Expr, ...]:
    """Return the operands that `stmt` evaluates exactly once, or none if any of them is volatile."""
    if not isinstance(stmt, Check | Assign | If):
        return ()
    roots = (stmt.condition,) if isinstance(stmt, Check) else get_operands(stmt)
    return () if any(get_properties(root).is_volatile for root in roots) else roots
