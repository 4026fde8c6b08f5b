"""Compute the C scope of each scalar."""

from collections.abc import Set

from polyopt.ir import (
    Block,
    For,
    Var,
)
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.traversal import (
    get_direct_writes,
    get_operands,
)


def compute_declaration_points(block: Block, declared: Set[Var]) -> list[list[Var]]:
    """Return, for each statement of `block`, the scalars outside `declared` to declare immediately before it.

    A scalar is declared in nested blocks instead if no statement of `block` accesses it directly, and no nested
    block can read it before writing it. No value then flows between the nested blocks.
    """
    needed: set[Var] = set()
    for stmt in block:
        needed |= {name for value in get_operands(stmt) for name in collect_symbols(value) if isinstance(name, Var)}
        needed |= get_effects(stmt).upward_exposed
        if not isinstance(stmt, For):
            needed.update(symbol for symbol in get_direct_writes(stmt) if isinstance(symbol, Var))
    needed -= declared
    declarations = []
    for stmt in block:
        declarations.append(sorted(needed & get_effects(stmt).symbols, key=lambda var: var.name) if needed else [])
        needed.difference_update(declarations[-1])
    return declarations
