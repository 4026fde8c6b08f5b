"""Unroll loops that select a buffer by the induction variable modulo a constant, making the selection constant.

for t in range(n):                          for t in range((n + 1) // 2):
    sweep(a[t % 2], a[(t + 1) % 2])   ->        sweep(a[0], a[1])
                                                if 2 * t + 1 < n: sweep(a[1], a[0])
"""

from dataclasses import replace

from polyopt.ir import ZERO, Alloc, Bind, Const, Expr, For, Function, If, Op, Stmt, const, op
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import (
    collect_loads,
    collect_nodes,
    contains_statement,
    get_operands,
    has_loop_break,
    map_statements,
    substitute_block,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.transforms.clone import clone_block
from polyopt.transforms.simplify.simplify_branches import fold_constant_branches


def unroll_modulo_indexed_loops(function: Function) -> Function:
    """Unroll each modulo-indexed loop in `function` by its period."""
    name_generator = NameGenerator.from_function(function)
    return replace(
        function, body=map_statements(function.body, lambda stmt: (_unroll_by_period(stmt, name_generator),))
    )


def _unroll_by_period(loop: Stmt, name_generator: NameGenerator) -> Stmt:
    if not isinstance(loop, For) or loop.step != 1 or not isinstance(loop.start, Const) or has_loop_break(loop.body):
        return loop
    remainders = _find_modulo_selectors(loop, int(loop.start.value))
    periods = set(remainders.values())
    defines_buffers = contains_statement(loop.body, Alloc, Bind)
    if len(periods) != 1 or defines_buffers or not collect_symbols(loop.stop).isdisjoint(get_effects(loop).writes):
        return loop
    (period,), trip_count = periods, loop.stop - loop.start
    body: list[Stmt] = []
    for phase in range(period):
        first = int(loop.start.value) + phase
        values: dict[Expr, Expr] = {node: const(evaluate_expr(node, {loop.var: first})) for node in remainders}
        iteration = substitute_block(loop.body, values | {loop.var: loop.var * period + first})
        block = fold_constant_branches(clone_block(iteration, name_generator))
        body += [If(op("lt", loop.var * period + phase, trip_count), block, location=loop.location)] if phase else block
    return replace(loop, start=ZERO, stop=(trip_count + period - 1) // period, body=tuple(body))


def _find_modulo_selectors(loop: For, first: int) -> dict[Expr, int]:
    """Return the period of each `(t + c) % period` in `loop` that indexes an outermost axis or guards a nest."""
    nests = [stmt for stmt in walk_statements(loop.body) if isinstance(stmt, For)]
    nested_statements = (stmt for nest in nests for stmt in walk_statements(nest.body))
    elements = collect_loads(
        *(e for stmt in nested_statements for e in (*get_operands(stmt), getattr(stmt, "target", ZERO)))
    )
    selectors = [element.index[0] for element in elements if len(element.index) > 1]
    selectors += [s.condition for s in loop.body if isinstance(s, If) and any(isinstance(n, For) for n in s.then)]
    periods: dict[Expr, int] = {}
    for node in collect_nodes(*selectors):
        match node:
            case Op("mod" | "truncmod" as name, (value, Const(int(period)))) if (
                period in tuning.UNROLLED_MODULO_PERIODS
            ):
                shift = value - loop.var
                if isinstance(shift, Const) and (name == "mod" or first + shift.value >= 0):
                    periods[node] = period
    return periods
