"""Thread coarsening: one thread runs several iterations of a parallel loop, with all their loads in flight at once.

A device compiler moves no load past a branch, or past a store that may alias it, so the loads are hoisted here.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from polyopt.analysis.contraction import is_loop_free
from polyopt.analysis.cost_model import estimate_block_cost
from polyopt.analysis.expr_properties import find_evaluated_nodes
from polyopt.ir import TRUE, Assign, Block, Buffer, Expr, If, Load, Stmt, Var, op
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.stmt import guard_block
from polyopt.ir.traversal import collect_loads, get_operands, map_operands, substitute_block, substitute_expr
from polyopt.target import tuning
from polyopt.transforms.pass_context import PassContext

GuardedIteration = tuple[Expr, Mapping[Var, Expr]]
"""The condition under which an iteration runs, and the values of its induction variables."""


def is_memory_bound(body: Block) -> bool:
    """Return whether `body` is loop-free and so cheap that memory latency dominates its run time."""
    return is_loop_free(body) and estimate_block_cost(body) <= tuning.GPU_MAX_MEMORY_BOUND_COST


def hoist_loads(body: Block, context: PassContext, excluded_arrays: frozenset[Buffer]) -> tuple[dict[Load, Var], Block]:
    """Replace by scalars the loads that `body` always executes before any store that may alias them.

    Return the scalar for each load, and the new body. Loads from `excluded_arrays` are not replaced.
    """
    hoisted: dict[Load, Var] = {}
    result: list[Stmt] = []
    written: frozenset[Symbol] = excluded_arrays
    for stmt in body:
        replacements: dict[Expr, Expr] = {}
        for value in get_operands(stmt):
            unconditional_values = find_evaluated_nodes(value)
            for load in collect_loads(value):
                is_clobbered = context.aliases.may_conflict([load.buffer], written)
                if is_clobbered or collect_loads(*load.index) or not written.isdisjoint(collect_symbols(load)):
                    continue
                if load in unconditional_values and load not in hoisted:
                    hoisted[load] = context.create_variable(load.buffer.name, load.type)
                if load in hoisted:
                    replacements[load] = hoisted[load]
        result.append(map_operands(stmt, partial(substitute_expr, replacements=replacements)))
        written |= get_effects(stmt).writes
    return hoisted, tuple(result)


def coarsen_iterations(
    body: Block, iterations: Sequence[GuardedIteration], context: PassContext, excluded_arrays: frozenset[Buffer]
) -> Block:
    """Return the independent `iterations` of the loop-free `body`, with their loads hoisted.

    The condition of each iteration must imply those of all earlier ones. An element that several of them read is
    loaded once. An inactive iteration loads the elements of the first. Loads from `excluded_arrays` are not hoisted.
    """
    hoisted_loads, body = hoist_loads(body, context, excluded_arrays)
    (first_condition, first_values), (last_condition, _) = iterations[0], iterations[-1]

    def merge_iterations(conditions: Sequence[Expr]) -> Block:
        loaded_elements: dict[Expr, Var] = {}
        computation: list[Stmt] = []
        for condition, (_, values) in zip(conditions, iterations, strict=True):
            replacements = dict(values)
            safe_values = (
                values
                if condition is TRUE
                else {var: op("select", condition, replacements[var], first_values[var]) for var in replacements}
            )
            for load, var in hoisted_loads.items():
                element = substitute_expr(load, safe_values)
                register = loaded_elements.get(element) or context.create_variable(var.name, var.type)
                replacements[var] = loaded_elements[element] = register
            computation += guard_block(condition, substitute_block(body, replacements))
        return *(Assign(var, element) for element, var in loaded_elements.items()), *computation

    full_body = merge_iterations([TRUE] * len(iterations))
    if last_condition is first_condition:
        return guard_block(last_condition, full_body)
    return (
        If(
            last_condition,
            full_body,
            guard_block(first_condition, merge_iterations([TRUE, *(condition for condition, _ in iterations[1:])])),
        ),
    )
