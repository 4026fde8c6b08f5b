"""Taint analysis: which scalars and checks depend on array contents, through data flow or enclosing control flow."""

from collections.abc import Iterator, Set

from polyopt.ir import Block, Check, Stmt, Var
from polyopt.ir.effects import Symbol, collect_symbols
from polyopt.ir.traversal import get_child_blocks, get_defined_symbol, get_operands


def find_data_dependent_scalars(block: Block) -> set[Var]:
    """Return the scalars that `block` computes from array elements. The analysis is flow-insensitive."""
    definitions = [
        (var, inputs) for stmt, inputs in _walk_with_inputs(block) if isinstance(var := get_defined_symbol(stmt), Var)
    ]
    tainted: set[Var] = set()
    while new := {var for var, inputs in definitions if var not in tainted and _is_tainted(inputs, tainted)}:
        tainted |= new
    return tainted


def are_checks_data_dependent(block: Block) -> bool:
    """Return whether every check in `block` depends on array contents."""
    tainted = find_data_dependent_scalars(block)
    return all(_is_tainted(inputs, tainted) for stmt, inputs in _walk_with_inputs(block) if isinstance(stmt, Check))


def _walk_with_inputs(
    block: Block, control_inputs: frozenset[Symbol] = frozenset()
) -> Iterator[tuple[Stmt, frozenset[Symbol]]]:
    """Yield each statement of `block` with the symbols in its own operands and in those of the enclosing statements."""
    for stmt in block:
        inputs = control_inputs.union(*map(collect_symbols, get_operands(stmt)))
        yield stmt, inputs
        for inner in get_child_blocks(stmt):
            yield from _walk_with_inputs(inner, inputs)


def _is_tainted(inputs: Set[Symbol], tainted: Set[Var]) -> bool:
    return any(not isinstance(symbol, Var) or symbol in tainted for symbol in inputs)
