"""Scalar replacement of aggregates: an array that has only constant subscripts becomes one scalar per element."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from polyopt.ir import Alloc, Block, Buffer, Const, Expr, Load, Stmt, Var
from polyopt.ir.traversal import (
    collect_loads,
    collect_operands,
    collect_stores,
    map_expressions,
    map_statements,
    substitute_expr,
)


def find_constant_elements(block: Block, buffers: Iterable[Buffer]) -> dict[Buffer, list[Load]]:
    """Return the elements that `block` accesses, for each of `buffers` that has only constant, scalar accesses."""
    elements: dict[Buffer, list[Load]] = {buffer: [] for buffer in buffers}
    for element in dict.fromkeys((*collect_stores(block), *collect_loads(*collect_operands(block)))):
        if element.buffer in elements:
            elements[element.buffer].append(element)
    return {buffer: accesses for buffer, accesses in elements.items() if all(map(_is_constant_element, accesses))}


def _is_constant_element(element: Load) -> bool:
    return not element.type.vector and all(isinstance(index, Const) for index in element.index)


def replace_with_scalars(block: Block, scalars: Mapping[Load, Var], define: Callable[[Var], Stmt]) -> Block:
    """Replace each key of `scalars` in `block` with its value. The keys include every accessed element of their arrays.

    The allocation of such an array becomes the statement that `define` returns for each of its scalars.
    """

    def rewrite_allocation(stmt: Stmt) -> Block:
        if not isinstance(stmt, Alloc):
            return (stmt,)
        variables = [var for element, var in scalars.items() if element.buffer is stmt.buffer]
        return tuple(replace(define(var), location=stmt.location) for var in variables) or (stmt,)

    replacements = dict[Expr, Expr](scalars.items())
    return map_statements(
        map_expressions(block, lambda value: substitute_expr(value, replacements)), rewrite_allocation
    )
