"""Interprocedural analysis: the call graph of a module, effect summaries, and aliasing between arguments."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from polyopt.analysis.alias import AliasAnalysis
from polyopt.ir import Alloc, Block, Buffer, Call, Expr, Function, Module, Stmt, Var
from polyopt.ir.effects import Symbol, collect_loaded_buffers, get_effects, may_raise
from polyopt.ir.stmt import EffectSummary
from polyopt.ir.traversal import collect_calls, contains_statement, map_statements


def find_reachable_functions(block: Block, module: Module) -> tuple[Function, ...]:
    """Return the functions of `module` that `block` calls directly or indirectly, in breadth-first order."""
    reachable: dict[str, Function] = {}
    blocks = [block]
    for caller_block in blocks:
        for call in collect_calls(caller_block):
            if call.callee not in reachable:
                reachable[call.callee] = module.functions_by_name[call.callee]
                blocks.append(reachable[call.callee].body)
    return tuple(reachable.values())


def is_recursive(function: Function, module: Module) -> bool:
    """Return whether `function`, a member of `module`, may call itself directly or indirectly."""
    return any(callee.name == function.name for callee in find_reachable_functions(function.body, module))


def remove_unreachable_functions(function: Function) -> Function:
    """Return `function` with only the functions that it can reach in its module."""
    return replace(function, module=Module(find_reachable_functions(function.body, function.module)))


def bind_arguments(callee: Function, arguments: tuple[Expr | Buffer, ...]) -> dict[Symbol, Expr | Buffer]:
    """Map each parameter of `callee`, and then each other variable in a parameter's layout, to its argument."""
    bindings = dict(zip(callee.params, arguments, strict=True))
    for param, argument in zip(callee.params, arguments, strict=True):
        if isinstance(param, Buffer) and isinstance(argument, Buffer):
            for entry, value in zip((*param.shape, *param.strides), (*argument.shape, *argument.strides), strict=True):
                if isinstance(entry, Var):
                    bindings.setdefault(entry, value)
    return bindings


def compute_summary(function: Function) -> EffectSummary:
    """Return the effects of `function`, given the summaries of its calls. An allocation may raise `MemoryError`."""
    aliases = AliasAnalysis(function)

    def find_parameter_indices(symbols: Iterable[Symbol]) -> frozenset[int]:
        buffers = (symbol for symbol in symbols if isinstance(symbol, Buffer))
        origins = set[Buffer]().union(*map(aliases.find_underlying_buffers, buffers))
        return frozenset(index for index, param in enumerate(function.params) if param in origins)

    return EffectSummary(
        find_parameter_indices(collect_loaded_buffers(function.body)),
        find_parameter_indices(get_effects(*function.body).writes),
        may_raise(function.body) or contains_statement(function.body, Alloc),
    )


def summarize_calls(function: Function) -> Function:
    """Set the summary of every call in `function` and its module, and `overlapping` on the callees that need it.

    Summaries start empty and only grow, so with recursion the iteration reaches the least fixed point.
    """
    callees = function.module.functions
    summaries = {callee.name: EffectSummary() for callee in callees}
    while True:
        callees = tuple(_attach_summaries(callee, summaries) for callee in callees)
        previous, summaries = summaries, {callee.name: compute_summary(callee) for callee in callees}
        if summaries == previous:
            return _mark_overlapping_callees(_attach_summaries(replace(function, module=Module(callees)), summaries))


def _attach_summaries(function: Function, summaries: Mapping[str, EffectSummary]) -> Function:
    def attach_summary(stmt: Stmt) -> Block:
        return (replace(stmt, summary=summaries[stmt.callee]) if isinstance(stmt, Call) else stmt,)

    return replace(function, body=map_statements(function.body, attach_summary))


def _mark_overlapping_callees(function: Function) -> Function:
    callees = dict(function.module.functions_by_name)
    pending = [function, *callees.values()]
    while pending:
        caller = pending.pop()
        aliases = AliasAnalysis(caller)
        for call in collect_calls(caller.body):
            if not callees[call.callee].overlapping and _may_write_aliased_argument(call, aliases):
                callees[call.callee] = replace(callees[call.callee], overlapping=True)
                pending.append(callees[call.callee])
    return replace(function, module=Module(tuple(callees.values())))


def _may_write_aliased_argument(call: Call, aliases: AliasAnalysis) -> bool:
    """Return whether `call` may write an array that overlaps another of its arguments, or itself."""
    arrays = [argument for argument in call.arguments if isinstance(argument, Buffer)]
    return any(
        len([array for array in arrays if aliases.may_overlap(written, array)]) > 1
        or not aliases.may_alias_parameters.isdisjoint(aliases.find_underlying_buffers(written))
        for written in call.written_buffers
    )
