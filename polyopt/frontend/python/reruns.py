"""Determine which failed checks may rerun the call in the interpreter: those that no visible side effect can precede.

A visible side effect is a store to a parameter's memory. A store that the rerun repeats is exempt: its buffer is
never read, and its execution and subscripts do not depend on a value that the failed check would have rejected.
"""

from dataclasses import replace

from polyopt.analysis.alias import AliasAnalysis
from polyopt.ir import Assign, Block, Buffer, Check, Expr, For, Function, If, Load, Return, Stmt, While
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.traversal import (
    collect_loads,
    collect_loop_variables,
    collect_operands,
    get_child_blocks,
    get_operands,
    has_loop_break,
    map_blocks,
    walk_statements,
)


def restrict_reruns(function: Function) -> Function:
    """Clear `Check.reruns_in_interpreter` wherever a visible side effect may precede the check in `function`."""
    if not any(isinstance(stmt, Check) and stmt.reruns_in_interpreter for stmt in walk_statements(function.body)):
        return function
    return replace(function, body=_EffectAnalysis(function).restrict_block(function.body, False))


def _may_exit_early(body: Block) -> bool:
    """Return whether the source may exit the loop `body` before iterations whose stores compiled code has executed."""
    exits = (
        s for s in walk_statements(body) if isinstance(s, Return) or (isinstance(s, Check) and s.arguments is not None)
    )
    return has_loop_break(body) or any(exits)


class _EffectAnalysis:
    def __init__(self, function: Function) -> None:
        self._aliases = AliasAnalysis(function)
        self._parameters = {param for param in function.params if isinstance(param, Buffer)}
        self._read_buffers = {load.buffer for load in collect_loads(*collect_operands(function.body))}

    def restrict_block(self, block: Block, after_effect: bool) -> Block:
        """Rewrite the checks in `block`. `after_effect` is whether a visible side effect may precede `block`."""
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, For | While):
                after_effect = after_effect or self._has_effect(
                    stmt, get_effects(stmt).writes - collect_loop_variables([stmt]), True
                )
            if isinstance(stmt, Check):
                result.append(
                    replace(stmt, reruns_in_interpreter=False) if after_effect and stmt.reruns_in_interpreter else stmt
                )
            else:
                result.append(self._restrict_children(stmt, after_effect))
            after_effect = after_effect or self._has_effect(stmt, frozenset(), True)
        return tuple(result)

    def _restrict_children(self, stmt: Stmt, after_effect: bool) -> Stmt:
        return map_blocks(stmt, lambda block: self.restrict_block(block, after_effect))

    def _has_effect(self, stmt: Stmt, tainted: frozenset[Symbol], repeatable: bool) -> bool:
        """Return whether `stmt` has a store that a rerun may not repeat. `tainted` symbols may hold invalid values."""

        def are_untainted(values: tuple[Expr, ...]) -> bool:
            return all(tainted.isdisjoint(collect_symbols(value)) for value in values)

        match stmt:
            case Assign(Load(buffer, index)) if self._aliases.find_underlying_buffers(buffer) & self._parameters:
                is_read = self._aliases.may_conflict([buffer], self._read_buffers)
                return is_read or buffer in tainted - self._parameters or not (repeatable and are_untainted(index))
            case For() | While() | If():
                may_exit = not isinstance(stmt, If) and bool(tainted) and _may_exit_early(stmt.body)
                repeatable = repeatable and are_untainted(get_operands(stmt)) and not may_exit
        return any(self._has_effect(inner, tainted, repeatable) for block in get_child_blocks(stmt) for inner in block)
