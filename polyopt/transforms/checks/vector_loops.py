"""Defer the checks of a vector loop that is not in a scop.

Such a loop is annotated only if the stores of the iterations that follow a failure are harmless. If the exception needs
a value from the failing iteration, the loop is re-executed serially to raise it.
"""

from dataclasses import replace

from polyopt.analysis.taint import find_data_dependent_scalars
from polyopt.ir import Alloc, Block, Buffer, Check, CheckKind, For, If, Likelihood, LoopKind, Stmt, Var, While
from polyopt.ir.effects import get_effects, is_scalar_invariant
from polyopt.ir.traversal import collect_expressions, collect_loads, get_operands, map_statements, walk_statements
from polyopt.transforms.checks.defer import (
    bound_trip_counts,
    collect_checks,
    defer_checks,
    get_assigned_symbols,
    has_distinct_exceptions,
)
from polyopt.transforms.pass_context import LoweringContext


def defer_vector_checks(loop: For, context: LoweringContext) -> tuple[Block, For, Block]:
    """Return the flag initialization, `loop` without checks, and the checks to run after it.

    If the checks must remain, return `loop` between two empty blocks.
    """
    unchanged = (), loop, ()
    if not (checks := collect_checks(loop)):
        return unchanged
    without_values = replace(loop, body=map_statements(loop.body, _drop_values))
    if not _may_defer(without_values):
        return unchanged
    # Ordering the failures of inner loops would need a guard on their trip counts.
    trip_counts = bound_trip_counts(loop)
    can_order = len(trip_counts) == 1 and None not in trip_counts.values()
    needs_order = has_distinct_exceptions(checks)
    needs_reexecution = any(check.values for check in checks) or (needs_order and not can_order)
    if needs_reexecution and not _is_repeatable(loop, context):
        return unchanged
    written = (symbol for symbol in get_effects(loop).writes if isinstance(symbol, Buffer))
    deferred = defer_checks(
        without_values,
        context.name_generator,
        protected=frozenset(filter(context.aliases.is_argument, written)),
        ordered=needs_order and not needs_reexecution,
    )
    if deferred is None:
        return unchanged
    after = deferred.final_checks
    if needs_reexecution:
        serial = map_statements((loop,), _make_serial)
        after = (If(deferred.has_failed, serial, likelihood=Likelihood.UNLIKELY, location=loop.location), *after)
    return (deferred.initializer,), replace(deferred.nest, reduces=loop.reduces | {deferred.flag}), after


def _drop_values(stmt: Stmt) -> Block:
    """If `stmt` is a check, put "..." in place of the run-time values that its built-in message needs."""
    if isinstance(stmt, Check) and stmt.arguments is None and stmt.has_exact_message:
        return (replace(stmt, message=stmt.message.replace("{}", "..."), values=()),)
    return (stmt,)


def _may_defer(loop: For) -> bool:
    """Return whether `loop` can safely continue after any of its checks fails."""
    all_statements, assigned = list(walk_statements(loop.body)), get_assigned_symbols(loop)
    controls = [index for access in collect_loads(*collect_expressions(loop.body)) for index in access.index]
    controls += [bound for stmt in all_statements if isinstance(stmt, For) for bound in get_operands(stmt)]
    if not all(is_scalar_invariant(value, assigned) for value in controls):
        return False
    while_loops = (stmt for stmt in all_statements if isinstance(stmt, While))
    data_dependent = find_data_dependent_scalars(loop.body) | get_effects(*while_loops).writes
    has_stores = any(isinstance(symbol, Buffer) for symbol in assigned)
    return all(
        not check.values
        and check.kind is not CheckKind.BOUNDS
        and (not is_scalar_invariant(check.condition, data_dependent) or not (has_stores or _is_integer_check(check)))
        for check in collect_checks(loop)
    )


def _is_integer_check(check: Check) -> bool:
    """Return whether `check` has no floating-point operand, in which case it may compare extents or subscripts."""
    return not any(child.type.is_float for child in check.condition.children)


def _is_repeatable(loop: For, context: LoweringContext) -> bool:
    """Return whether re-executing `loop` computes the same values, except for its reductions."""
    body_effects = get_effects(*loop.body)
    private = {stmt.buffer for stmt in walk_statements(loop.body) if isinstance(stmt, Alloc)}
    read = (symbol for symbol in body_effects.reads - private if isinstance(symbol, Buffer))
    carried = {name for name in body_effects.upward_exposed & body_effects.writes if isinstance(name, Var)}
    return carried <= loop.reduces and not context.aliases.may_conflict(read, body_effects.writes - private)


def _make_serial(stmt: Stmt) -> Block:
    return (replace(stmt, kind=LoopKind.SERIAL, reduces=frozenset()) if isinstance(stmt, For) else stmt,)
