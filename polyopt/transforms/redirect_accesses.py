"""Redirect the reads and writes of scalars and arrays to other storage."""

from collections.abc import Callable, Mapping

from polyopt.ir import Block, Buffer, Expr, Load, Var
from polyopt.ir.effects import get_effects
from polyopt.ir.traversal import map_expressions, transform_expr


def redirect_accesses(block: Block, replacements: Mapping[Var | Buffer, Callable[[tuple[Expr, ...]], Expr]]) -> Block:
    """Replace the accesses in `block`. For a scalar or array, `replacements` maps subscripts to the new expression."""

    def replace_access(node: Expr) -> Expr:
        array = node.buffer if isinstance(node, Load) else node if isinstance(node, Var) else None
        return replacements[array](node.children) if array and array in replacements else node

    if get_effects(*block).symbols.isdisjoint(replacements):
        return block
    return map_expressions(block, lambda value: transform_expr(value, replace_access))
