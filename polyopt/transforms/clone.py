"""Copy statements with fresh symbols, so that the copy can be in the same function as the original."""

from collections.abc import Mapping
from dataclasses import replace

from polyopt.ir import Alloc, Block, Buffer, Declare, For, Stmt, Var
from polyopt.ir.effects import Symbol
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import (
    map_expressions,
    map_statements,
    replace_buffers,
    substitute_block,
    substitute_expr,
    walk_statements,
)


def clone_block(block: Block, name_generator: NameGenerator, *, keep_loop_variables: bool = False) -> Block:
    """Return `block` with fresh names for its declared scalars, its allocated arrays and its loop variables.

    Copies of a loop that are to be fused need `keep_loop_variables`.
    """
    scalars = {
        stmt.var: Var(name_generator(stmt.var.name), stmt.var.type)
        for stmt in walk_statements(block)
        if isinstance(stmt, Declare)
    }
    allocated = dict.fromkeys(stmt.buffer for stmt in walk_statements(block) if isinstance(stmt, Alloc))
    arrays = {array: clone_buffer(array, scalars, name_generator) for array in allocated}

    def rename_loop_variable(stmt: Stmt) -> tuple[Stmt]:
        if not isinstance(stmt, For):
            return (stmt,)
        var = Var(name_generator(stmt.var.name), stmt.var.type)
        return (replace(stmt, var=var, body=substitute_block(stmt.body, {stmt.var: var})),)

    block = rename_symbols(block, scalars, arrays) if scalars or arrays else block
    return block if keep_loop_variables else map_statements(block, rename_loop_variable)


def clone_buffer(buffer: Buffer, scalars: Mapping[Var, Var], name_generator: NameGenerator) -> Buffer:
    """Return `buffer` with a fresh name, and with the variables of its layout renamed by `scalars`."""
    shape, strides = (tuple(substitute_expr(e, scalars) for e in axes) for axes in (buffer.shape, buffer.strides))
    return Buffer(name_generator(buffer.name), buffer.type, shape, strides)


def rename_symbols(block: Block, scalars: Mapping[Var, Var], arrays: Mapping[Buffer, Buffer]) -> Block:
    """Replace the keys of `scalars` and `arrays` simultaneously in `block`, in definitions as well as in uses."""
    # An earlier substitution may have changed the layout of an array in `For.reduces`, so only its name identifies it.
    symbols_by_name: dict[str, Symbol] = {old.name: new for old, new in scalars.items()}
    symbols_by_name |= {old.name: new for old, new in arrays.items()}

    def rename_definition(stmt: Stmt) -> tuple[Stmt]:
        if isinstance(stmt, For):
            reduces = frozenset(symbols_by_name.get(symbol.name, symbol) for symbol in stmt.reduces)
            return (replace(stmt, var=scalars.get(stmt.var, stmt.var), reduces=reduces),)
        return (replace(stmt, var=scalars.get(stmt.var, stmt.var)) if isinstance(stmt, Declare) else stmt,)

    block = map_expressions(block, lambda value: substitute_expr(value, scalars)) if scalars else block
    return map_statements(replace_buffers(block, arrays), rename_definition)
