"""The pass that replaces each `Contraction` with packed, register-tiled loops."""

from dataclasses import replace

from polyopt.backend.cpu.gemm.macrokernel import generate_gemm
from polyopt.ir import Block, For, Function, Stmt
from polyopt.ir.contraction import Contraction
from polyopt.ir.names import NameGenerator
from polyopt.ir.stmt import THREADED_KINDS
from polyopt.ir.traversal import contains_statement, map_blocks
from polyopt.target.cpu import Machine


def lower_contractions(function: Function, machine: Machine, *, parallel: bool = True) -> Function:
    """Lower the contractions of `function`. If `parallel` is set, those outside threaded loops use threads."""
    if not contains_statement(function.body, Contraction):
        return function
    name_generator = NameGenerator.from_function(function)

    def lower_block(block: Block, may_thread: bool) -> Block:
        return tuple(lowered for stmt in block for lowered in lower_statement(stmt, may_thread))

    def lower_statement(stmt: Stmt, may_thread: bool) -> Block:
        if isinstance(stmt, Contraction):
            return generate_gemm(stmt, machine, name_generator, may_thread)
        is_threaded = isinstance(stmt, For) and stmt.kind in THREADED_KINDS
        return (map_blocks(stmt, lambda inner: lower_block(inner, may_thread and not is_threaded)),)

    return replace(function, body=lower_block(function.body, parallel))
