"""Ranges by interval arithmetic, and proofs of linear inequalities by a bounded Fourier-Motzkin elimination.

An inequality is a linear form that is `>= 0`. A proof repeatedly eliminates the most recently defined atom of its goal,
so innermost loops go first.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache

from polyopt.analysis import interval
from polyopt.analysis.expr_properties import get_flattened_operands, get_properties
from polyopt.analysis.interval import Interval
from polyopt.ir import BOOL, ONE, Const, Expr, Op, Var
from polyopt.ir.effects import Symbol, collect_symbols
from polyopt.ir.expr import LinearForm, is_linear_sum, make_linear_form, to_terms
from polyopt.target import tuning

_cached_repr = lru_cache(maxsize=1 << 12)(repr)


class RangeProver(ABC):
    """Derives ranges and inequalities from the facts that a subclass stores."""

    def __init__(self) -> None:
        self._definition_order: dict[Symbol, int] = {}
        """A number that is greater for symbols that were defined later. The default is 0."""
        self._range_cache: dict[Expr, Interval] = {}
        """The results of `compute_range`. A subclass resets it when a recorded range changes."""
        self._remaining_eliminations = 0

    @abstractmethod
    def get_recorded_range(self, node: Expr) -> Interval | None:
        """Return the range that was recorded for `node`, or None."""

    @abstractmethod
    def get_inequalities(self, atom: Expr) -> Iterable[LinearForm]:
        """Return the recorded inequalities in which `atom` has the largest elimination key, the most useful first."""

    def get_elimination_key(self, atom: Expr) -> tuple[int, int, str]:
        """Return a deterministic sort key that is largest for the most recently defined `atom`."""
        if isinstance(atom, Var):
            return self._definition_order.get(atom, 0), 1, atom.name
        return (
            max((self._definition_order.get(symbol, 0) for symbol in collect_symbols(atom)), default=0),
            get_properties(atom).node_count,
            _cached_repr(atom),
        )

    def compute_range(self, root: Expr) -> Interval:
        """Return the range of the integer or boolean expression `root`."""
        cache = self._range_cache
        if root in cache:
            return cache[root]
        if isinstance(root, Var):
            return self.get_recorded_range(root) or root.type.limits
        pending = [root]
        while root not in cache:
            node = pending[-1]
            operands = get_flattened_operands(node) if _has_range_rule(node) else ()
            if missing := [operand for operand in operands if operand not in cache]:
                pending += missing
                continue
            if isinstance(node, Const):
                bounds = int(node.value), int(node.value)
            elif is_linear_sum(node):
                bounds = interval.intersect_intervals(self.compute_form_range(to_terms(node)), interval.INT_RANGE)
            elif isinstance(node, Op) and _has_range_rule(node):
                bounds = interval.compute_result_interval(node, [cache[operand] for operand in operands])
            else:
                bounds = node.type.limits
            cache[pending.pop()] = interval.intersect_intervals(self.get_recorded_range(node) or bounds, bounds)
        return cache[root]

    def compute_form_range(self, linear_form: LinearForm) -> Interval:
        """Return the range of `linear_form`, by interval arithmetic on its atoms."""
        low = high = 0
        for atom, scale in linear_form.items():
            atom_low, atom_high = (1, 1) if atom is ONE else self.compute_range(atom)
            low += scale * (atom_low if scale > 0 else atom_high)
            high += scale * (atom_high if scale > 0 else atom_low)
        return low, high

    def is_lossless_cast(self, conversion: Op) -> bool:
        """Return whether `conversion`, a cast to an integer type, has an integer operand and cannot wrap."""
        source = conversion.args[0]
        return source.type.is_integer and interval.is_subinterval(self.compute_range(source), conversion.type.limits)

    def can_prove_nonnegative(self, goal: LinearForm) -> bool:
        """Return whether the facts imply `goal >= 0`."""
        self._remaining_eliminations = tuning.MAX_PROOF_ELIMINATIONS
        return self._prove_by_elimination(goal)

    def _prove_by_elimination(self, goal: LinearForm) -> bool:
        low, high = self.compute_form_range(goal)
        self._remaining_eliminations -= 1
        if low >= 0 or high < 0 or self._remaining_eliminations < 0:
            return low >= 0
        atom = max((atom for atom in goal if atom is not ONE), key=self.get_elimination_key)
        scale = goal[atom]
        for fact in self._generate_inequalities(atom):
            if fact.get(atom, 0) * scale > 0:
                # The goal is an integer, so proving `goal > -1` is sufficient.
                factor = abs(fact[atom])
                if self._prove_by_elimination(
                    make_linear_form((goal, factor), (fact, -abs(scale)), constant=factor - 1)
                ):
                    return True
        if isinstance(atom, Op) and atom.name in ("select", "min" if scale > 0 else "max"):
            return all(self._prove_by_elimination(substitute_atom(goal, atom, operand)) for operand in atom.args[-2:])
        atom_low, atom_high = self.compute_range(atom)
        atom_bound = atom_high if scale < 0 else atom_low
        return abs(atom_bound) < 2**62 and self._prove_by_elimination(
            make_linear_form((goal, 1), ({atom: 1}, -scale), constant=scale * atom_bound)
        )

    def _generate_inequalities(self, atom: Expr) -> Iterator[LinearForm]:
        """Yield the recorded inequalities on `atom`, then those implied by its operation."""
        yield from self.get_inequalities(atom)
        match atom:
            case Op("min" | "max" as name, operands):
                sign = 1 if name == "min" else -1
                yield from (make_linear_form((operand, sign), (atom, -sign)) for operand in operands)
            case Op("floordiv" | "truncdiv" as name, (a, Const(int(divisor)))) if divisor > 0:
                rounding_error = 0 if name == "floordiv" or self.compute_range(a)[0] >= 0 else divisor - 1
                yield make_linear_form((a, 1), (atom, -divisor), constant=rounding_error)
                yield make_linear_form((atom, divisor), (a, -1), constant=divisor - 1)
            case Op("mod", (_, divisor)) if self.compute_range(divisor)[0] > 0:
                yield make_linear_form((divisor, 1), (atom, -1), constant=-1)
            case Op("cast", (a,)) if self.is_lossless_cast(atom):
                yield from (make_linear_form((a, sign), (atom, -sign)) for sign in (1, -1))

    def can_prove_inequality(self, test: str, a: Expr, b: Expr) -> bool:
        """Return whether the facts imply `a < b` (`test` is "lt") or `a <= b` ("le")."""
        return self.can_prove_nonnegative(make_linear_form((b, 1), (a, -1), constant=-1 if test == "lt" else 0))


def substitute_atom(linear_form: LinearForm, atom: Expr, value: Expr) -> LinearForm:
    """Return `linear_form` with `value` instead of `atom`."""
    return make_linear_form((linear_form, 1), ({atom: 1}, -linear_form[atom]), (value, linear_form[atom]))


def _has_range_rule(node: Expr) -> bool:
    if not isinstance(node, Op) or node.name not in interval.TRANSFER_FUNCTIONS or node.type == BOOL:
        return False
    return node.name == "lanes" or not any(operand.type.is_float for operand in node.args)
