"""The path condition, loop bounds and ranges that hold where a front end is emitting IR."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import override

import islpy as isl

from polyopt.analysis.expr_properties import get_leaves, has_load
from polyopt.analysis.interval import Interval
from polyopt.analysis.isl_conversion import (
    PARAM,
    IslParameters,
    IslQuotaExceededError,
    IterationSpace,
    NotAffineError,
    limit_isl_operations,
    make_range_condition,
    to_isl_val,
)
from polyopt.analysis.value_range.prover import RangeProver
from polyopt.ir import FALSE, INT, ONE, Expr, Var
from polyopt.ir.builder import logical_not, to_nonnegative_form
from polyopt.ir.expr import LinearForm, make_linear_form, split_conjuncts, to_terms
from polyopt.ir.traversal import collect_nodes
from polyopt.target import tuning

_MAX_ISL_BOUND = 2**33
"""Range endpoints of at least this magnitude are not passed to isl."""

_to_cached_nonnegative_form = lru_cache(maxsize=1 << 12)(to_nonnegative_form)


@lru_cache(maxsize=16)
def _index_inequalities(premises: tuple[Expr, ...]) -> Mapping[Expr, Sequence[LinearForm]]:
    """Map each atom to the linear inequalities among `premises` that contain it, the last premise first."""
    inequalities: dict[Expr, list[LinearForm]] = {}
    for difference in filter(None, map(_to_cached_nonnegative_form, reversed(premises))):
        for atom in (inequality := to_terms(difference)):
            inequalities.setdefault(atom, []).append(inequality)
    return inequalities


class PathFacts(RangeProver):
    """The facts at an insertion point. Without `uses_isl`, `can_prove` stops after the linear tier.

    A recorded range holds wherever its expression is evaluated, and does not depend on `conditions`.
    """

    def __init__(self, *, uses_isl: bool = True) -> None:
        super().__init__()
        self.conditions: list[Expr] = []
        """The path condition: constraints from enclosing loops and branches, and from preceding checks."""
        self.loop_bounds: dict[Expr, tuple[Expr, Expr]] = {}
        """The inclusive lower and upper bound of each loop variable, outer loops first."""
        self.parameters = IslParameters(lambda _: True)
        self._uses_isl = uses_isl
        self._loop_numbers = count(1)
        self._loop_inequalities: dict[Expr, tuple[LinearForm, LinearForm]] = {}
        self._recorded_ranges: dict[Expr, Interval] = {}
        self._space = IterationSpace(self.parameters)
        self._set_cache: dict[Expr, isl.Set | None] = {}
        self._counterexample_cache: dict[tuple[Expr, ...], isl.Set | None] = {}

    def get_premises(self) -> tuple[Expr, ...]:
        """Return the conditions that proofs may assume."""
        return tuple(self.conditions)

    def add_condition(self, condition: Expr) -> None:
        """Add the conjuncts of `condition` that do not read memory to the path condition."""
        self.conditions += [conjunct for conjunct in split_conjuncts(condition) if not has_load(conjunct)]

    def invalidate_conditions(self, var: Expr) -> None:
        """Remove the conditions that use `var`."""
        self.conditions = [condition for condition in self.conditions if var not in get_leaves(condition)]

    def add_loop(self, var: Var, start: Expr, stop: Expr, step: int = 1) -> None:
        """Record that `var` is in `range(start, stop, step)`. The loop body must not modify `start` or `stop`."""
        low, high = (start, stop - 1) if step > 0 else (stop + 1, start)
        self.set_loop_bounds(var, low, high)
        minimum, maximum = self.compute_range(low)[0], self.compute_range(high)[1]
        self.set_range(var, minimum, max(minimum, maximum))
        self.add_condition(make_range_condition(var, start, stop, step))

    def set_loop_bounds(self, var: Var, low: Expr, high: Expr) -> None:
        """Record that `var` is the variable of the innermost loop, and that `low <= var <= high`."""
        self.loop_bounds.pop(var, None)
        self.loop_bounds[var] = low, high
        self._loop_inequalities[var] = make_linear_form((var, 1), (low, -1)), make_linear_form((high, 1), (var, -1))
        self._definition_order[var] = next(self._loop_numbers)

    def set_range(self, value: Expr, low: int, high: int) -> None:
        """Record that `low <= value <= high`, replacing the previous range of `value`."""
        self._recorded_ranges[value] = low, high
        self._range_cache = {}

    def _reset_ranges(self, ranges: dict[Expr, Interval]) -> None:
        """Replace all recorded ranges by `ranges`."""
        self._recorded_ranges, self._range_cache = ranges, {}
        self._counterexample_cache.clear()

    @override
    def get_recorded_range(self, node: Expr) -> Interval | None:
        return self._recorded_ranges.get(node)

    @override
    def get_inequalities(self, atom: Expr) -> Iterator[LinearForm]:
        candidates = (*self._loop_inequalities.get(atom, ()), *_index_inequalities(self.get_premises()).get(atom, ()))
        for index, inequality in enumerate(candidates):
            is_repeated = inequality in candidates[:index]
            if not is_repeated and atom is max(inequality.keys() - {ONE}, key=self.get_elimination_key):
                yield inequality

    @override
    def compute_range(self, root: Expr) -> Interval:
        """Return the range of `root`. A recorded range is returned unchanged, so that callers can recognize it."""
        return self._recorded_ranges.get(root) or super().compute_range(root)

    def compute_exact_range(self, value: Expr) -> Interval:
        """Return the range of the `INT` sum `value` without assuming that it fits in 64 bits. Its atoms must fit."""
        return self._recorded_ranges.get(value) or self.compute_form_range(to_terms(value))

    def can_prove(self, condition: Expr) -> bool:
        """Return whether the facts imply `condition`."""
        return all(self._can_prove_conjunct(conjunct) for conjunct in split_conjuncts(condition))

    def _can_prove_conjunct(self, conjunct: Expr) -> bool:
        if conjunct in self.get_premises():
            return True
        if (difference := _to_cached_nonnegative_form(conjunct)) and (
            self.compute_exact_range(difference)[0] >= 0 or self.can_prove_nonnegative(to_terms(difference))
        ):
            return True
        if conjunct is FALSE or not self._uses_isl:
            return False
        counterexamples = self.compute_counterexamples(conjunct)
        return counterexamples is not None and counterexamples.is_empty()

    def compute_counterexamples(self, conjunct: Expr) -> isl.Set | None:
        """Return the parameter set for which `conjunct` is false at the current point, or None if isl fails."""
        if not any(node.type == INT for node in collect_nodes(conjunct)):
            return None
        premises = [fact for fact in self.get_premises() if self._set_cache.get(fact, True) is not None]
        key = (logical_not(conjunct), *find_related_conditions(conjunct, premises))
        if key not in self._counterexample_cache:
            self._counterexample_cache[key] = None
            with suppress(IslQuotaExceededError), limit_isl_operations(tuning.ISL_QUERY_LIMIT):
                if self.to_isl_set(key[0]) is not None:
                    counterexamples = self.intersect_conditions(key)
                    self._counterexample_cache[key] = (
                        isl.Set.empty(counterexamples.get_space()) if counterexamples.is_empty() else counterexamples
                    )
        return self._counterexample_cache[key]

    def to_isl_set(self, condition: Expr) -> isl.Set | None:
        """Return the parameter set that satisfies `condition`, or None if `condition` is not affine."""
        if condition not in self._set_cache:
            try:
                self._set_cache[condition] = self._space.to_set(condition).params()
            except NotAffineError:
                self._set_cache[condition] = None
        return self._set_cache[condition]

    def intersect_conditions(self, conditions: Sequence[Expr]) -> isl.Set:
        """Return the parameter set that satisfies the affine members of `conditions`."""
        result = self._space.universe.params()
        for condition in conditions:
            if (values := self.to_isl_set(condition)) is not None:
                result = result.intersect(values)
        for position, atom in self.parameters.get_dimensions(result):
            low, high = self.compute_range(atom)
            if abs(low) < _MAX_ISL_BOUND and atom not in self.loop_bounds:
                result = result.lower_bound_val(PARAM, position, to_isl_val(low))
            if abs(high) < _MAX_ISL_BOUND and atom not in self.loop_bounds:
                result = result.upper_bound_val(PARAM, position, to_isl_val(high))
        return result


def find_related_conditions(conjunct: Expr, conditions: Sequence[Expr]) -> list[Expr]:
    """Return the members of `conditions` that transitively share variables with `conjunct`."""
    related_leaves, related = set(get_leaves(conjunct)), dict[Expr, None]()
    while newly_related := [
        fact for fact in conditions if fact not in related and not related_leaves.isdisjoint(get_leaves(fact))
    ]:
        related.update(dict.fromkeys(newly_related))
        related_leaves.update(*map(get_leaves, newly_related))
    return list(related)
