"""Lower C loops. A counted loop becomes a `For`, and any other loop a `While`.

Induction variable substitution assigns each induction variable its closed form at the top of the body. The increments
are lowered unchanged, and dead code elimination removes those that are unused.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pycparser import c_ast

from polyopt.analysis.loop_info import compute_loop_extent, count_steps
from polyopt.analysis.loop_scope import LoopScope
from polyopt.frontend.c.arithmetic import Number, build_range_conditions
from polyopt.frontend.c.context import Context, StaticValues
from polyopt.frontend.c.expressions import lower_condition, lower_expression, lower_number
from polyopt.frontend.c.induction_variables import (
    Induction,
    Values,
    find_induction_variables,
    find_periodic_values,
    is_countable,
    select_final_phase,
)
from polyopt.frontend.c.operators import convert_for_comparison
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.statements import enter_scope, lower_statements
from polyopt.frontend.c.symbols import Address, Variable, iter_variables
from polyopt.frontend.c.types import Scalar
from polyopt.ir import INT, TRUE, ZERO, Block, Break, Const, Expr, For, If, Stmt, Var, While, all_of, op
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.expr import make_extremum
from polyopt.ir.traversal import collect_variables, substitute_expr

_SWAPPED_COMPARISONS = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "!=": "!="}

Assignments = dict[Variable, list[c_ast.Node]]
"""The assignments to each variable in a loop."""


@dataclass(frozen=True)
class _Loop:
    """The normal form `while (test) { body; steps } epilogue;`, in which `continue` jumps to `steps`."""

    test: c_ast.Node | None
    body: tuple[c_ast.Node, ...]
    steps: tuple[c_ast.Node, ...] = ()
    epilogue: tuple[c_ast.Node, ...] = ()
    is_do_while: bool = False

    @classmethod
    def from_node(cls, node: c_ast.Node) -> _Loop:
        """Return the normal form of the loop `node`."""
        test = node.cond
        body = ast_queries.get_items(node.stmt)
        steps = ast_queries.get_items(getattr(node, "next", None))
        if isinstance(node, c_ast.DoWhile):
            return cls(test, tuple(body), is_do_while=True)
        if isinstance(test, c_ast.ID | c_ast.UnaryOp):
            test = c_ast.BinaryOp("!=", test, c_ast.Constant("int", "0", test.coord), test.coord)
        left = getattr(test, "left", None)
        counts_down = isinstance(left, c_ast.UnaryOp) and left.op == "p--" and isinstance(left.expr, c_ast.ID)
        if left and counts_down and test.op in _SWAPPED_COMPARISONS and not cls(test, tuple(body)).has_early_exit:
            return cls(c_ast.BinaryOp(test.op, left.expr, test.right, test.coord), (left, *body), tuple(steps), (left,))
        return cls(test, tuple(body), tuple(steps))

    @property
    def has_early_exit(self) -> bool:
        """Whether a `break` or `return` leaves the loop."""
        return any(
            ast_queries.has_escaping_jump(statement, kind)
            for statement in self.body
            for kind in (c_ast.Break, c_ast.Return)
        )

    def iter_unconditional_expressions(self) -> Iterator[c_ast.Node]:
        """Yield the expressions that every complete iteration evaluates exactly once."""
        for statement in self.body:
            if ast_queries.has_escaping_jump(statement, c_ast.Continue):
                break
            yield from ast_queries.get_items(statement) if isinstance(statement, c_ast.ExprList) else [statement]
        yield from self.steps


def lower_loop(context: Context, node: c_ast.Node) -> None:
    """Lower the `for`, `while` or `do` loop `node`."""
    with enter_scope(context):
        lower_statements(context, ast_queries.get_items(getattr(node, "init", None)))
        loop = _Loop.from_node(node)
        if loop.is_do_while and not loop.has_early_exit and getattr(loop.test, "value", None) == "0":
            return _lower_body(context, loop)
        assignments = _collect_assignments(context, loop.test, *loop.body, *loop.steps)
        for variable, writes in assignments.items():
            is_counter_candidate = (
                len(writes) == 1
                and writes[0] in loop.iter_unconditional_expressions()
                and ast_queries.uses_name(variable.name, loop.test)
            )
            if is_counter_candidate and _try_counted_loop(context, loop, variable, assignments):
                break
        else:
            _lower_while_loop(context, loop, assignments)
        return lower_statements(context, loop.epilogue)


def _collect_assignments(context: Context, *roots: c_ast.Node | None) -> Assignments:
    """Return the assignments to each tracked variable in `roots` and in the functions that they call."""
    assignments: Assignments = {}
    for write, in_helper in context.resolver.iter_assignments(*roots):
        if isinstance(target := ast_queries.get_assignment_target(write), c_ast.ID):
            lvalue = (
                context.resolver.resolve_global_name(target) if in_helper else context.resolver.resolve_name(target)
            )
            for variable in (variable for variable in iter_variables(lvalue) if variable.is_tracked):
                assignments.setdefault(variable, []).append(write)
    return assignments


def _lower_body(context: Context, loop: _Loop) -> None:
    with enter_scope(context, jump_context=replace(context.jump_context, in_loop=True)):
        lower_statements(context, loop.body)
    lower_statements(context, loop.steps)


def _lower_while_loop(context: Context, loop: _Loop, assignments: Assignments) -> None:
    context.static_values |= dict.fromkeys(assignments)
    exit_values, location = dict(context.static_values), context.location
    with context.capture_block() as body:
        if loop.is_do_while:
            _lower_body(context, loop)
        test = lower_condition(context, loop.test) if loop.test else TRUE
        if body:
            context.emit_statement(If(op("not", test), (Break(location=location),)))
            test = TRUE
        if not loop.is_do_while:
            _lower_body(context, loop)
    context.static_values = exit_values
    context.emit_statement(While(test, tuple(body)))


def _try_counted_loop(context: Context, loop: _Loop, counter: Variable, assignments: Assignments) -> bool:
    """Lower `loop` to a `For` over `counter` and return True, or restore `context` and return False."""
    if loop.is_do_while or loop.test is None or any(context.resolver.iter_assignments(loop.test)):
        return False
    saved_values, guard_count = dict(context.static_values), len(context.guards)
    with context.capture_block() as block:
        is_counted = _lower_counted_loop(context, loop, counter, assignments)
    if is_counted:
        context.block += block
    else:
        context.static_values = saved_values
        del context.guards[guard_count:]
    return is_counted


def _lower_counted_loop(context: Context, loop: _Loop, counter: Variable, assignments: Assignments) -> bool:
    initial_values = {variable: context.get_value(variable) for variable in assignments}
    context.static_values |= dict.fromkeys(assignments)
    initial_value, increment = initial_values.pop(counter), _compute_increment(context, loop, assignments[counter][0])
    if not isinstance(initial_value, Address | Number) or increment is None or not is_countable(initial_value):
        return False
    start = initial_value.offset if isinstance(initial_value, Address) else context.to_loop_bound(initial_value)
    primary = Induction(initial_value, context.copy_to_temporary(start, "start"), increment)
    header = _build_loop_header(context, loop, counter, primary)
    if header is None:
        return False
    trip_count = count_steps(compute_loop_extent(header), abs(header.step))
    iteration_index = (header.var - header.start) * (1 if header.step > 0 else -1) // abs(header.step)
    is_loop_variable = header.start is primary.start and increment is ZERO + header.step
    entry_values = {
        counter: primary.get_value_at(header.var)
        if is_loop_variable
        else primary.get_value_after(iteration_index, may_wrap=False)
    }
    additive = {variable for variable in initial_values if all(map(ast_queries.match_increment, assignments[variable]))}

    def simulate_iteration(values: Values) -> StaticValues:
        guard_count, saved_values = len(context.guards), dict(context.static_values)
        _lower_iteration(context, loop, context.scope.enter_loop(header), values)
        del context.guards[guard_count:]
        exit_values, context.static_values = context.static_values, saved_values
        return exit_values

    secondary = find_induction_variables(
        context,
        {variable: initial_values[variable] for variable in initial_values if variable in additive},
        lambda values: simulate_iteration(entry_values | values),
    )
    entry_values |= {variable: induction.get_value_after(iteration_index) for variable, induction in secondary.items()}
    periodic_candidates = (
        {}
        if loop.has_early_exit or not context.is_static(trip_count)
        else {variable: initial_values[variable] for variable in initial_values if variable not in additive}
    )
    phases = find_periodic_values(periodic_candidates, lambda values: simulate_iteration(entry_values | values))
    saved_values = dict(context.static_values)
    if len(phases) == 1:
        result = replace(
            header, body=_lower_iteration(context, loop, context.scope.enter_loop(header), entry_values | phases[0])
        )
    else:
        result = _unroll_periodic_loop(context, loop, header.var, trip_count, {counter: primary} | secondary, phases)
    context.static_values = saved_values
    if not get_effects(*result.body).writes.isdisjoint(collect_symbols(header.stop)):
        return False
    context.emit_statement(result)
    if not loop.has_early_exit:
        trip_count = (
            trip_count if secondary and context.try_assume(op("le", 0, trip_count)) else op("max", trip_count, 0)
        )
        final_values = {
            variable: induction.get_value_after(trip_count, may_wrap=variable is not counter)
            for variable, induction in ({counter: primary} | secondary).items()
        }
        for variable, value in (final_values | select_final_phase(phases, trip_count)).items():
            context.assign_variable(variable, value)
    return True


def _unroll_periodic_loop(
    context: Context,
    loop: _Loop,
    var: Var,
    trip_count: Expr,
    induction_variables: dict[Variable, Induction],
    phases: list[Values],
) -> For:
    """Unroll `loop` by the period of `phases`, such as 2 for a loop that swaps two pointers."""
    header = For(var, ZERO, (trip_count + len(phases) - 1) // len(phases), ())
    saved_values = dict(context.static_values)
    body: list[Stmt] = []
    for phase_index, phase in enumerate(phases):
        context.static_values, iteration_index = dict(saved_values), var * len(phases) + phase_index
        entry_values = {
            variable: induction.get_value_after(iteration_index) for variable, induction in induction_variables.items()
        }
        is_in_range = op("lt", iteration_index, trip_count)
        block = _lower_iteration(
            context, loop, context.scope.enter_loop(header).add_condition(is_in_range), entry_values | phase
        )
        body += [If(is_in_range, block, location=context.location)] if phase_index else block
    return replace(header, body=tuple(body))


def _lower_iteration(context: Context, loop: _Loop, scope: LoopScope, entry_values: Values) -> Block:
    """Return the body of `loop`, lowered with `entry_values` assigned at its start."""
    context.loop_counters.add(scope.loop_variables[-1])
    with context.capture_block(scope) as body:
        for variable, value in entry_values.items():
            context.assign_variable(variable, value)
        _lower_body(context, loop)
    context.loop_counters.remove(scope.loop_variables[-1])
    return tuple(body)


def _compute_increment(context: Context, loop: _Loop, write: c_ast.Node) -> Expr | None:
    """Return the amount that `write` adds to its variable, or None unless it is loop-invariant and nonzero."""
    update = ast_queries.match_increment(write)
    if update is None or any(context.resolver.iter_assignments(update[1])):
        return None
    if update[1] is None:
        return ZERO + update[0]
    if any(
        ast_queries.uses_name(statement.name, update[1]) for statement in loop.body if isinstance(statement, c_ast.Decl)
    ):
        return None
    with context.capture_block():
        number = lower_expression(context, update[1])
    increment = (
        context.to_exact_index(context.specialize_constant(number))
        if isinstance(number, Number) and context.is_static(number.index)
        else None
    )
    return increment * update[0] if increment and increment is not ZERO else None


def _build_loop_header(context: Context, loop: _Loop, counter: Variable, induction: Induction) -> For | None:
    """Return a `For` with an empty body over the range of `counter`, or None if the range is unknown.

    If the start or the step is not affine, the `For` counts iterations from 0 instead.
    """
    var = Var(context.resolver.generate_name(counter.name), INT)
    start, increment = induction.start, induction.increment
    step = int(increment.value) if isinstance(increment, Const) else 0
    sign = 1 if step > 0 or (not step and context.try_assume(op("lt", 0, increment))) else -1
    if not step and sign < 0 and not context.try_assume(op("lt", increment, 0)):
        return None
    context.loop_counters.add(var)
    context.static_values[counter] = induction.get_value_at(var)
    bounds = [
        _compute_loop_bound(context, test, counter, var, induction, sign)
        for test in ast_queries.split_conjuncts(loop.test)
    ]
    context.static_values[counter] = None
    context.loop_counters.remove(var)
    if not all(bounds):
        return None
    stops, preconditions = zip(*filter(None, bounds), strict=True)
    stop = make_extremum("min" if sign > 0 else "max", stops)
    header, precondition = For(var, start, stop, (), step or sign), all_of(*preconditions)
    ctype = counter.ctype
    range_conditions = (
        build_range_conditions(var, ctype)
        if isinstance(ctype, Scalar) and (ctype.is_unsigned or ctype.type.bits < 32)
        else ()
    )
    # An unsigned counter with step 1 cannot wrap while it is less than a bound of the same type.
    if (
        step == 1
        and not context.is_static(stop)
        and precondition is TRUE
        and _has_bound_of_counter_type(context, loop, counter)
    ):
        range_conditions = ()
    body_scope = context.scope.enter_loop(header).add_condition(all_of(precondition, *range_conditions))
    next_conditions = (
        substitute_expr(condition, {var: var + increment}) for condition in (precondition, *range_conditions)
    )
    if not context.try_assume(substitute_expr(precondition, {var: start})):
        return None
    if not context.try_assume(*next_conditions, scope=body_scope):
        return None
    if step and context.is_static(start) and not context.ranges.is_affine(start, context.scope):
        return For(var, ZERO, count_steps(compute_loop_extent(header), abs(step)), ())
    return header if step else For(var, ZERO, ((stop - start + increment) * sign - 1) // (increment * sign), ())


def _has_bound_of_counter_type(context: Context, loop: _Loop, counter: Variable) -> bool:
    test = loop.test
    if not isinstance(test, c_ast.BinaryOp) or test.op != "<" or ast_queries.get_identifier(test.left) != counter.name:
        return False
    with context.capture_block():
        bound_type = lower_number(context, test.right).ctype
    return (
        isinstance(counter.ctype, Scalar) and context.target.get_common_type(bound_type, counter.ctype) == counter.ctype
    )


def _compute_loop_bound(
    context: Context, test: c_ast.Node, counter: Variable, var: Var, induction: Induction, sign: int
) -> tuple[Expr, Expr] | None:
    """Return the exclusive bound that `test` puts on `var` and the condition under which it is exact, or None."""
    if not isinstance(test, c_ast.BinaryOp) or test.op not in _SWAPPED_COMPARISONS:
        return None
    operator, sides = test.op, [test.left, test.right]
    if not ast_queries.uses_name(counter.name, test.left):
        operator, sides = _SWAPPED_COMPARISONS[operator], sides[::-1]
    with context.capture_block() as side_effects:
        counter_side, bound_side = convert_for_comparison(
            context, lower_expression(context, sides[0]), lower_expression(context, sides[1]), test
        )
    if counter_side.index is None or bound_side.ctype.type.is_float or ast_queries.uses_name(counter.name, sides[1]):
        return None
    shift = counter_side.index - var
    if var in collect_variables(shift) or operator not in (("<", "<=", "!=") if sign > 0 else (">", ">=", "!=")):
        return None
    stop = context.to_loop_bound(bound_side) - shift + (sign if operator in ("<=", ">=") else 0)
    if side_effects and not context.is_static(stop):
        return None
    is_bound_reachable = op("le", 0, (stop - induction.start) * sign)
    if operator == "!=" and (induction.increment is not ZERO + sign or not context.try_assume(is_bound_reachable)):
        return None
    return stop, all_of(*counter_side.exactness_conditions)
