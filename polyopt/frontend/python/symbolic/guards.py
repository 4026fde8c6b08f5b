"""The guards of a variant: conditions on the arguments that the first call satisfies, and that proofs may assume."""

from collections.abc import Container, Sequence
from contextlib import suppress
from typing import override

from polyopt.analysis.expr_properties import get_leaves, has_load
from polyopt.analysis.interval import INT_RANGE, Interval, is_subinterval
from polyopt.analysis.isl_conversion import IslQuotaExceededError, limit_isl_operations
from polyopt.analysis.overflow import MAX_SAFE_MAGNITUDE
from polyopt.analysis.symbolic_bounds import (
    InvariantBounds,
    build_exact_guard,
    compute_magnitude_bound,
    minimize_over_loops,
)
from polyopt.analysis.value_range.path_facts import PathFacts, find_related_conditions
from polyopt.ir import ONE, Const, Expr, Var
from polyopt.ir.builder import (
    le,
    logical_and,
    logical_not,
    lt,
    make_nonnegative_test,
    normalize_comparison,
    to_nonnegative_form,
)
from polyopt.ir.evaluate import Number, evaluate_expr
from polyopt.ir.expr import split_conjuncts, to_terms
from polyopt.ir.traversal import substitute_expr
from polyopt.target import tuning

MAX_EXTENT = MAX_SAFE_MAGNITUDE
"""The maximum extent of an axis. Integer arguments are guarded to this bound unless the first call exceeds it."""
_SAFE_MAGNITUDE = 2**59


class GuardContext(PathFacts):
    """The facts that hold at the current insertion point, and the guards of the variant that is being lowered."""

    def __init__(self, is_general: bool = False) -> None:
        super().__init__(uses_isl=not is_general)
        self.is_general = is_general
        """Whether to add only the guards that are required to compile at all."""
        self.arguments: set[Expr] = set()
        """The variables that are bound by the call."""
        self.sizes: set[Expr] = set()
        self.hints: dict[Var, Number] = {}
        """The argument values of the first call. Empty when lowering from type strings."""
        self.guards: list[Expr] = []
        self.definitions: dict[Expr, Expr] = {}
        """The definitions of the variables that depend only on the arguments."""
        self.speculative_assumptions: list[Expr] = []
        """Likely, data-dependent inequalities. A loop is versioned on those that can be tested before it."""
        self._declared_ranges: dict[Expr, Interval] = {}
        self._permanent_guards: list[Expr] = []

    @override
    def get_premises(self) -> tuple[Expr, ...]:
        return (*self.conditions, *self.guards)

    def declare_argument(self, var: Var, hint: Number | None, bounds: Interval | None = None) -> None:
        """Declare `var` as bound by the call, with the first call's value `hint` and the range `bounds`."""
        self.arguments.add(var)
        if hint is not None:
            self.hints[var] = hint
        if bounds:
            self._declared_ranges[var] = bounds
            self.set_range(var, *bounds)

    def add_permanent_guard(self, condition: Expr) -> None:
        """Add `condition` as a guard that belongs to a declaration, and is therefore preserved by `restore_state`."""
        self._permanent_guards.append(condition)
        self.add_guard(condition)

    def is_call_invariant(self, value: Expr) -> bool:
        """Return whether `value` depends only on the variables in `arguments`."""
        return get_leaves(value) <= self.arguments

    def is_data_independent(self, value: Expr) -> bool:
        """Return whether `value` uses only arguments and loop variables with data-independent bounds."""
        return all(
            leaf in self.arguments
            or (leaf in self.loop_bounds and all(map(self.is_data_independent, self.loop_bounds[leaf])))
            for leaf in get_leaves(value)
        )

    def inline_definitions(self, value: Expr) -> Expr:
        """Return `value` with each variable in `definitions` replaced by its definition."""
        return (
            value if self.definitions.keys().isdisjoint(get_leaves(value)) else substitute_expr(value, self.definitions)
        )

    def evaluate_hint(self, value: Expr) -> Number | None:
        """Return the result of `value` for the first call, or None if `hints` does not determine it."""
        return evaluate_expr(self.inline_definitions(value), self.hints)

    def add_guard(self, condition: Expr) -> None:
        """Add the conjuncts of `condition` as guards, and remove the guards that they subsume."""
        for conjunct in split_conjuncts(condition):
            if conjunct in self.guards:
                continue
            if (linear_form := to_nonnegative_form(conjunct)) is not None:
                self.guards = [
                    guard for guard in self.guards if not self._is_implied(to_nonnegative_form(guard), linear_form)
                ]
                self._narrow_range(linear_form)
            self.guards.append(conjunct)

    def _narrow_range(self, linear_form: Expr) -> None:
        """Narrow the range of the atom in `linear_form >= 0`, if it has only one."""
        coefficients = dict(to_terms(linear_form))
        offset = coefficients.pop(ONE, 0)
        if len(coefficients) == 1:
            ((atom, scale),) = coefficients.items()
            low, high = self.compute_range(atom)
            if scale > 0:
                self.set_range(atom, max(low, -(offset // scale)), high)
            else:
                self.set_range(atom, low, min(high, offset // -scale))

    @staticmethod
    def _is_implied(linear_form: Expr | None, premise: Expr | None) -> bool:
        """Return whether `premise >= 0` implies `linear_form >= 0` because they differ by a constant."""
        if linear_form is None or premise is None or get_leaves(linear_form) != get_leaves(premise):
            return False
        return isinstance(difference := linear_form - premise, Const) and difference.value >= 0

    def try_assume(self, condition: Expr, *, required: bool = False) -> bool:
        """Add the guards under which `condition` holds at the current point, and return whether that succeeded.

        The first call must satisfy the guards. A general variant adds them only if `required` is true.
        """
        new_guards = []
        for conjunct in split_conjuncts(condition):
            if not self.can_prove(conjunct):
                if (self.is_general and not required) or (guard := self._find_sufficient_guard(conjunct)) is None:
                    return False
                new_guards.append(guard)
        self.add_guard(logical_and(*new_guards))
        return True

    def decide_condition(self, condition: Expr, *, required: bool = False) -> bool | None:
        """Return the constant value of `condition`, adding guards if necessary, or None if it may vary.

        True is tried first, so `condition` should be the likely case. `required` is as in `try_assume`.
        """
        if self.can_prove(condition):
            return True
        if self.can_prove(logical_not(condition)):
            return False
        if self.try_assume(condition, required=required):
            return True
        return False if self.try_assume(logical_not(condition), required=required) else None

    def add_speculative_assumption(self, condition: Expr) -> None:
        """Record the unproven, data-dependent conjuncts of `condition` as candidates for loop versioning."""
        for conjunct in split_conjuncts(condition) if not self.is_general else ():
            if not has_load(conjunct) and not self.is_data_independent(conjunct) and not self.can_prove(conjunct):
                self.speculative_assumptions.append(conjunct)

    def compute_versioning_condition(self, assumption: Expr, modified_variables: Container[object]) -> Expr | None:
        """Return a loop-invariant condition that implies `assumption` in every iteration.

        Return None if `assumption` uses a member of `modified_variables` that has no known bounds.
        """
        if (linear_form := to_nonnegative_form(assumption)) is None:
            return None
        modified_bounds = {var: bounds for var, bounds in self.loop_bounds.items() if var in modified_variables}
        minimum = minimize_over_loops(linear_form, modified_bounds)
        is_variant = any(leaf in modified_variables for leaf in get_leaves(minimum))
        return None if is_variant else make_nonnegative_test(minimum)

    def guard_check_failure(self, condition: Expr) -> None:
        """If the first call may violate `condition`, exclude the calls that always satisfy it from this variant.

        Those calls then get a variant without the run-time check.
        """
        linear_form = to_nonnegative_form(condition)
        if (
            not self.is_general
            and linear_form is not None
            and self.is_data_independent(linear_form)
            and (lower_bound := self.compute_symbolic_bound(linear_form, upper=False)) is not None
        ):
            failure_condition = make_nonnegative_test(-lower_bound - 1)
            if self.evaluate_hint(failure_condition):
                self.add_guard(failure_condition)

    def _find_sufficient_guard(self, conjunct: Expr) -> Expr | None:
        """Return a condition on the arguments that implies `conjunct` and holds for the first call, or None."""
        if self.is_call_invariant(inlined := normalize_comparison(self.inline_definitions(conjunct))):
            return inlined if self._is_plausible(inlined) else None
        if not self.is_data_independent(conjunct):
            return None
        counterexamples = self.compute_counterexamples(conjunct)
        if counterexamples is None:
            return None
        linear_form = to_nonnegative_form(conjunct)
        lower_bound = None if linear_form is None else self.compute_symbolic_bound(linear_form, upper=False)
        if (
            lower_bound is not None
            and self._is_plausible(simple_guard := make_nonnegative_test(lower_bound))
            and self._is_reachable_under(conjunct, simple_guard)
        ):
            return simple_guard
        with suppress(IslQuotaExceededError), limit_isl_operations(tuning.ISL_QUERY_LIMIT):
            guarded_set = self.intersect_conditions(find_related_conditions(conjunct, self.guards))
            exact_guard = build_exact_guard(counterexamples, guarded_set, self.parameters, self.is_call_invariant)
            if self._is_plausible(exact_guard) and self._is_reachable_under(conjunct, exact_guard):
                return exact_guard
        return None

    def _is_plausible(self, guard: Expr) -> bool:
        """Return whether the first call satisfies `guard` or, without hints, whether a typical call could."""
        if (hint := self.evaluate_hint(guard)) is not None:
            return bool(hint)
        if get_leaves(guard) <= self.hints.keys():
            return False
        return self.to_isl_set(guard) is None or self._is_typically_satisfiable(guard, self.guards)

    def _is_reachable_under(self, conjunct: Expr, guard: Expr) -> bool:
        """Return whether the current point is reachable under `guard`, so that `conjunct` does not hold vacuously."""
        return self._is_typically_satisfiable(
            guard, find_related_conditions(conjunct, self.conditions), use_typical_sizes=False
        )

    def _is_typically_satisfiable(
        self, guard: Expr, context: Sequence[Expr], *, use_typical_sizes: bool = True
    ) -> bool:
        """Return whether `guard` is satisfiable in `context`.

        With `use_typical_sizes`, arguments without a hint are constrained to typical values.
        """
        unhinted_arguments = [var for var in self._declared_ranges if var not in self.hints and use_typical_sizes]
        size_constraints = [le(tuning.MIN_TYPICAL_SIZE if var in self.sizes else 2, var) for var in unhinted_arguments]
        with suppress(IslQuotaExceededError), limit_isl_operations(tuning.ISL_QUERY_LIMIT):
            return not self.intersect_conditions(
                [guard, *find_related_conditions(guard, [*context, *size_constraints])]
            ).is_empty()
        return False

    def compute_symbolic_bound(self, value: Expr, *, upper: bool) -> Expr | None:
        """Return a bound on `value` in terms of the arguments, or None. `upper` selects the upper or lower bound."""
        bounds = InvariantBounds(self.loop_bounds, self.is_call_invariant, self.can_prove, self.try_assume)
        return bounds.compute_bound(value, upper=upper)

    def try_assume_no_overflow(self, value: Expr, bounds: Interval | None = None) -> bool:
        """Return whether the `INT` expression `value` fits in 64 bits, adding a guard if necessary.

        `bounds`, if given, contains the mathematical result of `value`.
        """
        if is_subinterval(bounds or self.compute_exact_range(value), INT_RANGE):
            return True
        if not self.try_guard_magnitude(compute_magnitude_bound(value, self, self.arguments), _SAFE_MAGNITUDE):
            return False
        if len(coefficients := to_terms(value)) == 1:
            low, high = self.compute_range(atom := next(iter(coefficients)))
            self.set_range(atom, max(low, -_SAFE_MAGNITUDE), min(high, _SAFE_MAGNITUDE))
        return True

    def try_guard_magnitude(self, magnitude: Expr | None, limit: int) -> bool:
        """Add the guard `magnitude < limit` unless the first call violates it, and return whether it was added."""
        if self.is_general or magnitude is None:
            return False
        condition = lt(magnitude, limit)
        hint = self.evaluate_hint(condition)
        if hint is not False:
            self.add_guard(condition)
        return hint is not False

    def save_state(self) -> tuple[list[Expr], list[Expr], dict[Expr, Interval]]:
        """Return a snapshot of the guards, conditions and ranges for `restore_state`."""
        return list(self.guards), list(self.conditions), dict(self._recorded_ranges)

    def restore_state(self, state: tuple[list[Expr], list[Expr], dict[Expr, Interval]]) -> None:
        """Roll back to `state`, a result of `save_state`. Declarations and permanent guards are preserved."""
        self.guards, self.conditions = list(state[0]), list(state[1])
        self._reset_ranges(self._declared_ranges | state[2])
        self.add_guard(logical_and(*self._permanent_guards))
