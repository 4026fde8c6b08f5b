"""Recognize linear induction variables and periodic variables, whose value in each iteration has a closed form.

Both are recognized by lowering the loop body speculatively and examining the values at its end.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from polyopt.frontend.c.arithmetic import Number, wrap_index
from polyopt.frontend.c.context import Context, StaticValues
from polyopt.frontend.c.symbols import Address, Value, Variable, select_value
from polyopt.ir import INT, Const, Expr, Var, op

Values = dict[Variable, Value]
IterationSimulator = Callable[[Values], StaticValues]
"""Maps the values of variables at the start of an iteration to the static values at its end."""

_MAX_PERIOD = 4


@dataclass(frozen=True)
class Induction:
    """A linear induction variable, whose value or pointer offset is `start + increment * iteration`."""

    initial_value: Number | Address
    start: Expr
    increment: Expr

    def get_value_at(self, offset: Expr, *, may_wrap: bool = False) -> Value:
        """Return the value of the variable when its integer value or pointer offset is `offset`."""
        if isinstance(self.initial_value, Address):
            return self.initial_value.with_offset(offset)
        return wrap_index(self.initial_value.ctype, offset, may_wrap=may_wrap and self.initial_value.ctype.is_unsigned)

    def get_value_after(self, trip_count: Expr, *, may_wrap: bool = True) -> Value:
        """Return the value of the variable after `trip_count` iterations."""
        return self.get_value_at(self.start + self.increment * trip_count, may_wrap=may_wrap)


def is_countable(value: Number | Address) -> bool:
    """Return whether `value` can be a loop counter, that is, whether it is a pointer or an integer."""
    return isinstance(value, Address) or value.ctype.type.is_integer


def _get_offset(value: Value | None) -> Expr | None:
    if isinstance(value, Number):
        return value.index if not value.preconditions and value.ctype.type.bits >= 32 else None
    return value.offset if isinstance(value, Address) else None


def find_induction_variables(
    context: Context, initial_values: StaticValues, simulate_iteration: IterationSimulator
) -> dict[Variable, Induction]:
    """Return the variables of `initial_values` that have a loop-invariant increment.

    All their updates must be additions.
    """
    candidates: dict[Variable, Induction] = {}
    unknowns: dict[Variable, Var] = {}
    for variable, initial_value in initial_values.items():
        start = _get_offset(initial_value)
        if start and (
            isinstance(initial_value, Address) or (isinstance(initial_value, Number) and context.is_static(start))
        ):
            unknowns[variable] = Var(context.resolver.generate_name("unknown"), INT)
            candidates[variable] = Induction(initial_value, start, unknowns[variable])
    if not candidates:
        return {}
    context.loop_counters.update(unknowns.values())
    exit_values = simulate_iteration(
        {variable: candidates[variable].get_value_at(unknown, may_wrap=True) for variable, unknown in unknowns.items()}
    )
    context.loop_counters.difference_update(unknowns.values())
    increments = {
        variable: end - unknowns[variable] for variable in candidates if (end := _get_offset(exit_values[variable]))
    }
    return {
        variable: replace(candidates[variable], increment=increment)
        for variable, increment in increments.items()
        if context.is_static(increment)
    }


def find_periodic_values(initial_values: StaticValues, simulate_iteration: IterationSimulator) -> list[Values]:
    """Return one period (at least one phase) of the periodic pointers and constants in `initial_values`."""
    start: Values = {
        variable: initial_value
        for variable, initial_value in initial_values.items()
        if isinstance(initial_value, Address)
        or (isinstance(initial_value, Number) and isinstance(initial_value.index, Const))
    }
    while start:
        phases, periodic = [start], set[Variable]()
        for _ in range(_MAX_PERIOD):
            exit_values = simulate_iteration(phases[-1])
            phase = {
                variable: value
                for variable in start
                if _is_constant_or_address(value := exit_values[variable]) and value
            }
            if phase == start:
                return phases
            if len(phase) < len(start):
                periodic = set(phase)
                break
            periodic |= {variable for variable in start if phase[variable] == start[variable]}
            phases.append(phase)
        start = (
            {variable: value for variable, value in start.items() if variable in periodic}
            if len(periodic) < len(start)
            else {}
        )
    return [{}]


def _is_constant_or_address(value: Value | None) -> bool:
    return isinstance(value.index, Const) if isinstance(value, Number) else isinstance(value, Address)


def select_final_phase(phases: list[Values], trip_count: Expr) -> Values:
    """Return the values of the periodic variables after `trip_count` iterations."""
    values = phases[-1]
    for phase_index, phase in reversed(list(enumerate(phases[:-1]))):
        condition = op("eq", trip_count % len(phases), phase_index)
        values = {
            variable: selected
            for variable in values
            if (selected := select_value(condition, phase[variable], values[variable]))
        }
    return values
