"""Inline the calls of non-recursive functions, so that later passes see their loops and expressions.

y = square(a[i])                x = a[i]
def square(x):          ->      y = x * x
    return x * x
"""

from collections.abc import Iterator
from dataclasses import replace

from polyopt.analysis.call_graph import bind_arguments, is_recursive, remove_unreachable_functions, summarize_calls
from polyopt.ir import (
    BOOL,
    FALSE,
    TRUE,
    Assign,
    Block,
    Break,
    Buffer,
    Call,
    Expr,
    For,
    Function,
    If,
    Module,
    Return,
    Stmt,
    Var,
    While,
    op,
)
from polyopt.ir.effects import get_effects
from polyopt.ir.gpu import Launch
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import (
    contains_statement,
    map_blocks,
    map_statements,
)
from polyopt.transforms.clone import clone_buffer, rename_symbols


def inline_calls(function: Function, name_generator: NameGenerator | None = None) -> Function:
    """Inline the calls in `function` and its module, and summarize those that remain.

    A call remains if it is a launch, or if its callee is recursive or has another math mode than its caller.
    Pass `name_generator` if names outside `function` are reserved.
    """
    module = function.module
    if not module.functions:
        return function
    recursive_names = {callee.name for callee in module.functions if is_recursive(callee, module)}

    def inline_into(caller: Function, names: NameGenerator) -> Function:
        def expand_statement(stmt: Stmt) -> Block:
            if not isinstance(stmt, Call) or isinstance(stmt, Launch) or stmt.callee in recursive_names:
                return (stmt,)
            callee = module.functions_by_name[stmt.callee]
            if callee.math != caller.math:
                return (stmt,)
            return map_statements(_instantiate_callee(callee, stmt, names), expand_statement)

        return replace(caller, body=map_statements(caller.body, expand_statement))

    function = remove_unreachable_functions(
        inline_into(function, name_generator or NameGenerator.from_function(function))
    )
    callees = tuple(inline_into(callee, NameGenerator.from_function(callee)) for callee in function.module.functions)
    return summarize_calls(remove_unreachable_functions(replace(function, module=Module(callees))))


def _instantiate_callee(callee: Function, call: Call, name_generator: NameGenerator) -> Block:
    """Return statements equivalent to `call`, with new local symbols. Those without a location get that of `call`."""
    bindings = bind_arguments(callee, call.arguments)
    symbols = {*bindings, *get_effects(*callee.body).symbols}
    ordered = sorted(symbols, key=lambda symbol: symbol.name)
    variables = {var: Var(name_generator(var.name), var.type) for var in ordered if isinstance(var, Var)}

    buffers = {
        buffer: argument
        if isinstance(argument := bindings.get(buffer), Buffer)
        else clone_buffer(buffer, variables, name_generator)
        for buffer in ordered
        if isinstance(buffer, Buffer)
    }

    def set_default_location(stmt: Stmt) -> Block:
        return (stmt if stmt.location.line else replace(stmt, location=call.location),)

    prologue = (
        Assign(variables[param], argument)
        for param, argument in bindings.items()
        if isinstance(param, Var) and isinstance(argument, Expr)
    )
    body = _eliminate_returns(rename_symbols(callee.body, variables, buffers), call.results, name_generator)
    return map_statements((*prologue, *body), set_default_location)


def _eliminate_returns(body: Block, results: tuple[Var, ...], name_generator: NameGenerator) -> Block:
    """Replace each `Return` in `body` with assignments to `results`. An early one sets a flag that skips the rest."""

    def assign_results(stmt: Return) -> Iterator[Stmt]:
        for result, value in zip(results, stmt.values, strict=True):
            assert isinstance(value, Expr)
            yield Assign(result, value, location=stmt.location)

    if not contains_statement(body, Return):
        return body
    if isinstance(final_return := body[-1], Return) and not contains_statement(body[:-1], Return):
        return *body[:-1], *assign_results(final_return)
    has_returned = Var(name_generator("returned"), BOOL)

    def rewrite_block(block: Block, in_loop: bool) -> Block:
        rewritten: list[Stmt] = []
        for index, stmt in enumerate(block):
            if isinstance(stmt, Return):
                return *rewritten, *assign_results(stmt), Assign(has_returned, TRUE), *([Break()] if in_loop else [])
            if not contains_statement([stmt], Return):
                rewritten.append(stmt)
            elif not in_loop:
                remainder = rewrite_block(block[index + 1 :], in_loop=False)
                epilogue = [If(op("not", has_returned), remainder)] if remainder else []
                return *rewritten, rewrite_children(stmt, in_loop=False), *epilogue
            else:
                rewritten.append(rewrite_children(stmt, in_loop=True))
                if isinstance(stmt, For | While):
                    rewritten.append(If(has_returned, (Break(),)))
        return tuple(rewritten)

    def rewrite_children(stmt: Stmt, in_loop: bool) -> Stmt:
        return map_blocks(stmt, lambda inner: rewrite_block(inner, in_loop or isinstance(stmt, For | While)))

    return Assign(has_returned, FALSE), *rewrite_block(body, in_loop=False)
