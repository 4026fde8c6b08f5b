"""Verify the IR of a `ScopFunction`. `legality` verifies its schedules."""

from dataclasses import replace

from polyopt.ir import Block, Stmt
from polyopt.ir.effects import Symbol, get_effects
from polyopt.ir.traversal import map_statements
from polyopt.ir.verifier import verify_function
from polyopt.polyhedral.detect_scops import ScopFunction, ScopRef


def verify_scop_function(scop_function: ScopFunction) -> None:
    """Raise an `AssertionError` that names the first invalid statement of `scop_function`, inside or outside a scop."""
    predefined: set[Symbol] = set()

    def inline_statements(stmt: Stmt) -> Block:
        if not isinstance(stmt, ScopRef):
            return (stmt,)
        scop = scop_function.scops[stmt.scop_index]
        predefined.update(scop.temporaries, *(statement.iterators for statement in scop.statements.values()))
        return tuple(inner for statement in scop.statements.values() for inner in statement.body)

    body = map_statements(scop_function.function.body, inline_statements)
    if scop_function.is_fragment:
        predefined |= get_effects(*body).symbols
    verify_function(replace(scop_function.function, body=body), predefined)
