"""Keep a function well formed after unreachable code has been removed.

The removed code may have held the only definition of a symbol that other unreachable code still uses.
"""

from dataclasses import replace

from polyopt.ir import ZERO, Alloc, Assign, Bind, Buffer, Function, Stmt, Var, const, make_buffer
from polyopt.ir.effects import Symbol, get_effects
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import collect_variables, walk_statements


def repair_definitions(function: Function) -> Function:
    """Return `function` with a placeholder definition at its entry for each undefined symbol."""
    parameters: set[Symbol] = set(function.params)
    parameters.update(*(collect_variables(*p.shape, *p.strides) for p in function.params if isinstance(p, Buffer)))
    body_effects = get_effects(*function.body)
    defined_buffers = {stmt.buffer for stmt in walk_statements(function.body) if isinstance(stmt, Alloc | Bind)}
    undefined = (body_effects.upward_exposed - body_effects.writes) | {
        symbol for symbol in body_effects.symbols if isinstance(symbol, Buffer)
    } - defined_buffers
    name_generator = NameGenerator.from_function(function)
    definitions: list[Stmt] = []
    for symbol in sorted(undefined - parameters, key=lambda symbol: (isinstance(symbol, Buffer), symbol.name)):
        if isinstance(symbol, Var):
            definitions.append(Assign(symbol, const(0, symbol.type)))
        else:
            empty = make_buffer(name_generator(symbol.name), symbol.type, (0,))
            definitions += [Alloc(empty), Bind(symbol, empty, ZERO)]
    return replace(function, body=(*definitions, *function.body))
