"""Rules for `For` loops that preserve perfect nesting: full unrolling and induction variable substitution."""

from dataclasses import replace

from polyopt.analysis.contraction import is_filter_loop
from polyopt.analysis.expr_properties import get_properties, is_unaffected_by
from polyopt.analysis.loop_info import make_entry_condition
from polyopt.analysis.value_range.flow_facts import FlowFacts
from polyopt.ir import (
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Check,
    Const,
    Expr,
    For,
    If,
    LoopKind,
    Var,
    While,
    const,
    op,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.traversal import (
    collect_loads,
    collect_loop_variables,
    collect_operands,
    collect_stores,
    contains_statement,
    has_loop_break,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.transforms.simplify.closed_form_sums import compute_degree, compute_prefix_sums
from polyopt.transforms.simplify.context import SimplifyContext, count_block_nodes
from polyopt.transforms.unroll import unroll_fully


def unroll_short_loop(loop: For, context: SimplifyContext) -> Block | None:
    """Return `loop` fully unrolled if it has one iteration or, before scheduling, is a short innermost loop.

    Longer loops and nests are also unrolled if that enables scalar replacement of a small temporary array.
    Return None if `loop` is not unrolled.
    """
    length = loop.stop - loop.start
    if not isinstance(length, Const) or abs(length.value) > tuning.MAX_SCALARIZED_ELEMENTS * abs(loop.step):
        return None
    enables_scalarization = _can_scalarize_after_unrolling(loop, context)
    if abs(length.value) > tuning.MAX_UNROLL_TRIP_COUNT * abs(loop.step) and not enables_scalarization:
        return None
    trip_count = len(range(0, int(length.value), loop.step))
    if loop.var in context.layout_variables or (context.late and contains_statement(loop.body, Alloc)):
        return None
    if trip_count > 1:
        if context.late or loop.kind is not LoopKind.SERIAL or contains_statement(loop.body, While, Alloc, Bind):
            return None
        if contains_statement(loop.body, For) and not enables_scalarization:
            return None
        if trip_count * count_block_nodes(loop.body) > tuning.MAX_UNROLLED_NODES or is_filter_loop(loop):
            return None
        if (
            trip_count * len(list(walk_statements(loop.body))) > tuning.MAX_UNROLLED_STATEMENTS
            and not enables_scalarization
        ):
            return None
    unrolled = unroll_fully(loop, context.aliases)
    if unrolled is not None:
        context.record_rule("unroll" if trip_count > 1 else "one-trip")
    return unrolled


def _can_scalarize_after_unrolling(loop: For, context: SimplifyContext) -> bool:
    """Return whether the nest `loop` has constant bounds, and indexes a small temporary only by loop variables."""

    def is_scalarizable(buffer: Buffer) -> bool:
        return (
            context.is_private(buffer)
            and isinstance(buffer.size, Const)
            and buffer.size.value <= tuning.MAX_SCALARIZED_ELEMENTS
        )

    inner = list(walk_statements(loop.body))
    loop_variables = collect_loop_variables([loop])
    elements = (*collect_loads(*collect_operands(loop.body)), *collect_stores(loop.body))
    variant_accesses = [
        e for e in elements if is_scalarizable(e.buffer) and not loop_variables.isdisjoint(collect_symbols(e))
    ]
    bounds = [bound for stmt in inner if isinstance(stmt, For) for bound in (stmt.start, stmt.stop)]
    subscripts = (index for element in variant_accesses for index in element.index)
    return bool(variant_accesses) and all(collect_symbols(value) <= loop_variables for value in (*bounds, *subscripts))


def collapse_invariant_loop(loop: For, context: SimplifyContext) -> Block | None:
    """Return one guarded iteration of `loop` if all its iterations are identical and independent, or None."""
    body_effects = get_effects(*loop.body)
    if loop.var in body_effects.reads or has_loop_break(loop.body) or contains_statement(loop.body, Alloc, Bind):
        return None
    carried: set[Symbol] = {
        symbol for symbol in body_effects.reads if not isinstance(symbol, Var)
    } | body_effects.upward_exposed
    if not carried.isdisjoint(context.aliases.find_modified_symbols(*loop.body)):
        return None
    if any(get_properties(operand).is_volatile for operand in collect_operands(loop.body)):
        return None
    context.record_rule("invariant-loop")
    return (If(make_entry_condition(loop), loop.body, location=loop.location),)


def build_closed_form_guard(loop: For, facts: FlowFacts, context: SimplifyContext) -> Expr | None:
    """Return a condition under which the closed forms of the scalar sums in `loop` cannot overflow.

    Return None if `loop` accesses arrays or has no such sums, or if `facts` already decide the condition.
    """
    degrees = []
    for stmt in loop.body:
        if isinstance(stmt, Assign) and isinstance(stmt.target, Var) and (update := match_reduction_update(stmt)):
            degrees.append(compute_degree(update.operand, loop) or 0)
        if not isinstance(stmt, Assign | Check) or any(
            isinstance(symbol, Buffer) for symbol in get_effects(stmt).symbols
        ):
            return None
    if context.late or not any(degrees) or not isinstance(loop.start, Const) or loop.step < 0:
        return None
    bound = loop.stop, const(2 ** (60 // (max(degrees) + 1)))
    return op("le", *bound) if facts.decide_comparison("le", *bound) is None else None


def substitute_induction_variables(loop: For, facts: FlowFacts, context: SimplifyContext) -> Block:
    """Replace an integer that `loop` increments by a polynomial with a closed form in the loop variable.

    k = k0                              for i in range(n):
    for i in range(n):          ->          a[k0 + 2 * i] = 0
        a[k] = 0; k += 2                k = k0 + 2 * max(n, 0)
    """
    if context.late or loop.kind is not LoopKind.SERIAL:
        return (loop,)
    for index, stmt in enumerate(loop.body):
        if not (isinstance(stmt, Assign) and isinstance(var := stmt.target, Var) and var.type.is_integer):
            continue
        if (
            var not in get_effects(stmt).reads
            or get_properties(stmt.value).has_loads
            or var in context.layout_variables
        ):
            continue
        update, modified = match_reduction_update(stmt), context.aliases.find_modified_symbols(*loop.body)
        if update is None or update.operator != "add" or not is_unaffected_by(update.operand, modified):
            continue
        if var in get_effects(*loop.body[:index], *loop.body[index + 1 :]).writes:
            continue
        if not is_unaffected_by(make_entry_condition(loop), modified) or has_loop_break(loop.body):
            continue
        sums = compute_prefix_sums(update.operand, loop, facts)
        if sums is None:
            continue
        context.record_rule("closed-form")
        initial = context.create_variable(var.name, var.type)
        context.assigned.add(initial)
        partial_sum, total = (Assign(var, initial + increment, location=stmt.location) for increment in sums)
        return Assign(initial, var, location=stmt.location), replace(loop, body=(partial_sum, *loop.body)), total
    return (loop,)
