"""Symbolic bounds of integer expressions inside loops, and synthesis of loop-invariant guards for conditions.

`InvariantBounds` replaces loop variables by their extreme values, which is cheap. `SymbolicBounds` uses isl, and is
exact for affine expressions.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import islpy as isl

from polyopt.analysis.expr_properties import has_load
from polyopt.analysis.isl_conversion import IN, PARAM, IslParameters, IterationSpace, NotAffineError, to_isl_val
from polyopt.analysis.loop_scope import LoopScope
from polyopt.analysis.value_range.path_facts import PathFacts
from polyopt.ir import F64, INT, ONE, TRUE, ZERO, Expr, For, Op, Var, all_of, const, op
from polyopt.ir.builder import fold_cast, fold_constants, fold_op, le, logical_and, lt
from polyopt.ir.effects import is_invariant
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.expr import make_extremum, split_conjuncts, to_terms
from polyopt.ir.polynomial import Polynomial
from polyopt.target import tuning

type LoopBounds = Mapping[Expr, tuple[Expr, Expr]]
"""The inclusive lower and upper bound of each loop variable, outer loops first."""


def minimize_over_loops(value: Expr, loop_bounds: LoopBounds) -> Expr:
    """Replace each variable of `loop_bounds` that is a term of `value` by the bound that minimizes `value`."""
    for var, (low, high) in reversed(list(loop_bounds.items())):
        if coefficient := to_terms(value).get(var):
            value += ((low if coefficient > 0 else high) - var) * coefficient
    return value


@dataclass(frozen=True)
class InvariantBounds:
    """Bounds expressions in terms of those that `is_invariant` accepts, by substituting `loop_bounds`.

    `can_prove` returns whether a sign condition holds. So does `try_assume`, which may add a guard to make it hold.
    """

    loop_bounds: LoopBounds
    is_invariant: Callable[[Expr], bool]
    can_prove: Callable[[Expr], bool]
    try_assume: Callable[[Expr], bool]

    def compute_bound(self, value: Expr, *, upper: bool) -> Expr | None:
        """Return an invariant upper (if `upper`) or lower bound of the `INT` expression `value`, or None."""
        depths = {var: depth for depth, var in enumerate(self.loop_bounds)}
        while variant_atoms := [atom for atom in to_terms(value) if not self.is_invariant(atom)]:
            # Other atoms go before loop variables. They may have changed since a loop evaluated its bounds, so they
            # must not cancel against a term of a bound.
            atom = max(variant_atoms, key=lambda atom: depths.get(atom, len(depths)))
            coefficient = to_terms(value)[atom]
            if (atom_bound := self._compute_atom_bound(atom, upper == (coefficient > 0))) is None:
                return None
            value += (atom_bound - atom) * coefficient
        return value

    def _compute_atom_bound(self, atom: Expr, upper: bool) -> Expr | None:
        match atom:
            case Var() if atom in self.loop_bounds:
                low, high = self.loop_bounds[atom]
                return high if upper else low
            case Op("min" | "max" as name, operands):
                bounds = [bound for operand in operands if (bound := self.compute_bound(operand, upper=upper))]
                required_count = 1 if upper == (name == "min") else len(operands)
                return fold_constants(make_extremum(name, bounds)) if len(bounds) >= required_count else None
            case Op("mul", (a, b)) if self.try_assume(logical_and(le(0, a), le(0, b))):
                x, y = self.compute_bound(a, upper=upper), self.compute_bound(b, upper=upper)
                if upper:
                    return x * y if x and y else None
                return x * y if x and y and self.can_prove(logical_and(le(0, x), le(0, y))) else ZERO
            case Op("floordiv", (a, b)) if self.is_invariant(b) and self.try_assume(lt(0, b)):
                dividend = self.compute_bound(a, upper=upper)
                return dividend and fold_op("floordiv", dividend, b)
            case Op("mod", (_, b)) if self.is_invariant(b) and self.try_assume(lt(0, b)):
                return b - 1 if upper else ZERO
        return None


def compute_bound_before_loop(
    value: Expr, enclosing_loops: Mapping[Expr, For], outer: For, *, upper: bool
) -> Expr | None:
    """Return an upper (if `upper`) or lower bound of `value` that is computable before `outer`, or None.

    `enclosing_loops` maps the loop variables that are in scope to their loops, outer loops first.
    """
    loop_bounds = {
        var: (loop.start, loop.stop - 1) if loop.step > 0 else (loop.stop + 1, loop.start)
        for var, loop in enclosing_loops.items()
    }

    def is_computable(atom: Expr) -> bool:
        return is_invariant(atom, outer) and not has_load(atom)

    def is_true(condition: Expr) -> bool:
        return condition is TRUE

    bounds = InvariantBounds(loop_bounds, is_computable, is_true, is_true)
    return bounds.compute_bound(value, upper=upper)


def compute_magnitude_bound(value: Expr, facts: PathFacts, arguments: Container[Expr]) -> Expr | None:
    """Return a float expression of `arguments` that is at least `abs(value)`, or None."""
    total: Expr = const(0, F64)
    for atom, scale in to_terms(value).items():
        if (magnitude := _compute_atom_magnitude(atom, facts, arguments)) is None:
            return None
        magnitude = magnitude if abs(scale) == 1 else fold_op("mul", magnitude, abs(scale))
        total = magnitude if total is const(0, F64) else fold_op("add", total, magnitude)
    return total


def _compute_atom_magnitude(atom: Expr, facts: PathFacts, arguments: Container[Expr]) -> Expr | None:
    low, high = facts.compute_range(atom)
    operands: tuple[Expr, ...]
    match atom:
        case Var() if atom in arguments:
            return fold_cast(atom, F64) if low >= 0 else op("abs", fold_cast(atom, F64))
        case Var() if atom in facts.loop_bounds:
            name, operands = "max", facts.loop_bounds[atom]
        case Op("mul" | "min" | "max" | "select" | "abs" | "floordiv" | "mod" as name, operands):
            if name == "floordiv":
                operands = operands[:1]
            elif name in ("select", "mod"):
                operands = operands[1:]
        case _:
            return const(max(-low, high), F64) if max(-low, high) <= 2**32 else None
    magnitudes = [
        magnitude
        for operand in operands
        if (magnitude := compute_magnitude_bound(operand, facts, arguments)) is not None
    ]
    if len(magnitudes) < len(operands):
        return None
    return fold_op("mul" if name == "mul" else "max", *magnitudes) if len(magnitudes) == 2 else magnitudes[0]


def build_exact_guard(
    counterexamples: isl.Set, context: isl.Set, parameters: IslParameters, is_invariant: Callable[[Expr], bool]
) -> Expr:
    """Return the weakest invariant condition that excludes the parameter set `counterexamples`, given `context`."""

    def project_onto_invariants(values: isl.Set) -> isl.Set:
        for position, atom in parameters.get_dimensions(values):
            if not is_invariant(atom):
                values = values.project_out(PARAM, position, 1)
        return values

    return parameters.to_condition(
        project_onto_invariants(counterexamples).complement(), project_onto_invariants(context)
    )


class SymbolicBounds:
    """Computes exact bounds, and guards, in terms of the expressions that `is_invariant` accepts.

    `likely_values` holds the expected values of some variables, and is used to reject unlikely guards.
    """

    def __init__(self, is_invariant: Callable[[Expr], bool], likely_values: Mapping[Var, int]) -> None:
        self.parameters = IslParameters(is_invariant)
        self.is_invariant = is_invariant
        self.likely_values = likely_values
        self._domains: dict[LoopScope, tuple[IterationSpace, isl.Set]] = {}

    def _get_domain(self, scope: LoopScope) -> tuple[IterationSpace, isl.Set]:
        """Return the space of `scope` and a superset of its iteration domain: non-affine constraints are omitted."""
        if scope not in self._domains:
            space = IterationSpace(self.parameters, scope.loop_variables)
            domain = space.universe
            for loop in scope.loops:
                with suppress(NotAffineError):
                    domain = domain.intersect(space.to_loop_domain(loop))
            for condition in split_conjuncts(all_of(*scope.conditions)):
                with suppress(NotAffineError):
                    domain = domain.intersect(space.to_set(condition))
            self._domains[scope] = space, domain.coalesce()
        return self._domains[scope]

    def is_affine(self, value: Expr, scope: LoopScope) -> bool:
        """Return whether `value` is quasi-affine in the loop variables of `scope`."""
        with suppress(NotAffineError):
            return self._get_domain(scope)[0].to_pw_aff(value) is not None
        return False

    def compute_value_set(self, value: Expr, scope: LoopScope) -> isl.Set:
        """Return the values of `value` in `scope`. Raise `NotAffineError` if they are non-affine or unbounded."""
        space, domain = self._get_domain(scope)
        graph = isl.Map.from_pw_aff(space.to_pw_aff(value)).intersect_domain(domain)
        value_set = graph.project_out(IN, 0, len(scope.loops)).range().remove_divs().coalesce()
        if not value_set.is_bounded():
            raise NotAffineError(value)
        return value_set

    def _union_value_sets(self, uses: Iterable[tuple[Expr, LoopScope]]) -> isl.Set:
        return reduce(isl.Set.union, (self.compute_value_set(*use) for use in dict.fromkeys(uses))).coalesce()

    def build_execution_condition(self, uses: Iterable[tuple[Expr, LoopScope]]) -> Expr:
        """Return the condition under which any of the affine `uses` is evaluated, ignoring non-affine conditions."""
        return self.parameters.to_condition(self._union_value_sets(uses).params())

    def compute_min_max(self, uses: Iterable[tuple[Expr, LoopScope]]) -> tuple[Expr, Expr]:
        """Return the minimum and maximum of the affine `uses`. They are unspecified if no use is evaluated."""
        value_set = self._union_value_sets(uses)
        if value_set.is_empty():
            return ZERO, ZERO
        return self.parameters.to_expr(value_set.dim_min(0)), self.parameters.to_expr(value_set.dim_max(0))

    def _compute_upper_bound(self, value: Expr, scope: LoopScope) -> tuple[Expr, list[Expr]]:
        """Return an upper bound of a sum `value` such as `i * n + j`, and the factors that must be nonnegative."""
        sums_by_factor: dict[Polynomial, Expr] = {}
        total = Polynomial()
        for atom, scale in Polynomial.from_expr(value).collect_coefficients(self.is_invariant).items():
            if atom is ONE:
                total += scale
            else:
                sums_by_factor[scale.primitive] = sums_by_factor.get(scale.primitive, ZERO) + atom * scale.content
        for factor, affine_sum in sums_by_factor.items():
            total += Polynomial.from_expr(self.compute_min_max([(affine_sum, scope)])[1]) * factor
        return total.expr, [factor.expr for factor in sums_by_factor if factor.growth_order[0]]

    def synthesize_guard(self, condition: Expr, scope: LoopScope) -> Expr | None:
        """Return an invariant test that implies `condition` throughout `scope`, or None if none is likely to pass."""
        guards = [self._synthesize_conjunct_guard(conjunct, scope) for conjunct in split_conjuncts(condition)]
        return all_of(*filter(None, guards)) if all(guards) else None

    def _synthesize_conjunct_guard(self, condition: Expr, scope: LoopScope) -> Expr | None:
        space, domain = self._get_domain(scope)
        try:
            failing = domain.subtract(space.to_set(condition)).params()
        except NotAffineError:
            return self._synthesize_polynomial_guard(condition, scope)
        if failing.is_empty():
            return TRUE
        executed = domain.params()
        if not self._is_likely(executed.subtract(failing)):
            return None
        return build_exact_guard(failing, executed, self.parameters, self.is_invariant)

    def _synthesize_polynomial_guard(self, condition: Expr, scope: LoopScope) -> Expr | None:
        if not isinstance(condition, Op) or condition.name not in ("lt", "le") or condition.args[0].type != INT:
            return None
        try:
            upper_bound, factors = self._compute_upper_bound(condition.args[0] - condition.args[1], scope)
        except NotAffineError:
            return None
        tests = [op(condition.name, upper_bound, 0), *(op("le", 0, factor) for factor in factors)]
        if any(evaluate_expr(test, self.likely_values) is False for test in tests):
            return None
        return all_of(*(test for test in tests if evaluate_expr(test, {}) is None))

    def _is_likely(self, parameter_set: isl.Set) -> bool:
        """Return whether `parameter_set` contains the likely values, given typical sizes for unknown parameters."""
        for index, parameter in self.parameters.get_dimensions(parameter_set):
            if (likely_value := evaluate_expr(parameter, self.likely_values)) is None:
                parameter_set = parameter_set.lower_bound_val(PARAM, index, to_isl_val(tuning.MIN_TYPICAL_SIZE))
            else:
                parameter_set = parameter_set.fix_val(PARAM, index, to_isl_val(int(likely_value)))
        return not parameter_set.is_empty()
