"""Operation counts and memory footprints, as SymPy formulas in the size parameters.

A count is a nested sum over the bounds of a set. For a piecewise count, the piece for the hinted sizes is used.
Integer divisions are treated as exact, so a count that involves them is correct only in its leading terms.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce

import islpy as isl
import sympy

from polyopt.analysis.isl_conversion import IN, OUT, PARAM, SET, IslQuotaExceededError, limit_isl_operations, to_isl_val
from polyopt.ir import Buffer, Expr, Var
from polyopt.ir.evaluate import evaluate_expr
from polyopt.polyhedral.legality import build_schedule_map
from polyopt.polyhedral.name_resolution import get_size_names
from polyopt.polyhedral.schedule_tree import ScheduleLoop
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.target import tuning

_TYPICAL_SIZE = 1000
_UNCOUNTED_OPS = ("cast", "select")


class OperationCounter:
    """Counts for the statements of one scop. A result is None if it depends on data or isl's limit is exceeded."""

    def __init__(self, scop: Scop, hints: Mapping[Var, int]) -> None:
        self.scop, self.hints = scop, hints
        self.symbols = {size: sympy.Symbol(name) for size, name in get_size_names(scop).items()}

    def count_operations(self, names: Iterable[str]) -> sympy.Expr | None:
        """Return the number of arithmetic operations in the statements `names`.

        Parts of a split statement are counted together, because their boundaries often involve integer division.
        """
        statements_by_body: dict[object, list[ScopStatement]] = {}
        for statement in (self.scop.statements[name] for name in names):
            if statement.has_loops:
                return None
            statements_by_body.setdefault((statement.body, statement.iterators), []).append(statement)
        return self._sum_weighted_sets(
            (sum(n for name, n in group[0].operations.items() if name not in _UNCOUNTED_OPS), [s.domain for s in group])
            for group in statements_by_body.values()
        )

    def compute_footprint(self, names: Iterable[str]) -> sympy.Expr | None:
        """Return the number of bytes that the statements `names` access, excluding temporaries."""
        accessed_sets: dict[Buffer, list[isl.Set]] = {}
        for access in (access for name in names for access in self.scop.statements[name].accesses):
            if isinstance(access.array, Buffer) and access.array not in self.scop.temporaries:
                accessed_sets.setdefault(access.array, []).append(access.relation.range())
        return self._sum_weighted_sets((array.type.bytes, sets) for array, sets in accessed_sets.items())

    def count_iterations(self, names: Iterable[str], loops: Sequence[ScheduleLoop]) -> float | None:
        """Return the number of iterations of `loops` that execute any of the statements `names`."""
        members = (self.scop.statements[name] for name in names)
        return self.evaluate_formula(
            self._sum_weighted_sets(
                [(1, [member.domain.apply(build_schedule_map(member, loops)) for member in members])]
            )
        )

    def evaluate_formula(self, formula: sympy.Expr | None) -> float | None:
        """Evaluate `formula` at the hinted sizes. Return None if it uses a size that has no hint."""
        size_values = {symbol: evaluate_expr(size, self.hints) for size, symbol in self.symbols.items()}
        result = formula.subs({k: v for k, v in size_values.items() if v is not None}) if formula is not None else None
        return float(result) if result is not None and result.is_number else None

    def _sum_weighted_sets(self, weighted_sets: Iterable[tuple[int, Sequence[isl.Set]]]) -> sympy.Expr | None:
        total = sympy.Integer(0)
        try:
            with limit_isl_operations(tuning.ISL_OPERATION_LIMIT):
                for weight, sets in weighted_sets:
                    points = reduce(isl.Set.union, sets).coalesce()
                    if not points.is_bounded():
                        return None
                    total += sum(
                        self._sum_over_set(part, sympy.Integer(weight)) for part in _split_into_convex_sets(points)
                    )
        except IslQuotaExceededError:
            return None
        return sympy.factor(sympy.expand(total))

    def _sum_over_set(self, points: isl.Set, term: sympy.Expr) -> sympy.Expr:
        """Return the sum of the polynomial `term` over the convex set `points`."""
        if self._fix_parameters(points).is_empty():
            return sympy.Integer(0)
        last_dim = points.dim(SET) - 1
        if last_dim < 0:
            return term
        iterator, stride = sympy.Symbol(f"'{last_dim}"), points.get_stride(last_dim).to_python()
        innermost_map = isl.Map.from_range(points.remove_divs()).move_dims(IN, 0, OUT, 0, last_dim)
        outer = points.project_out(SET, last_dim, 1).affine_hull()
        lower_bounds, upper_bounds = (
            bound.get_pw_aff(0).get_pieces()
            for bound in (innermost_map.lexmin_pw_multi_aff(), innermost_map.lexmax_pw_multi_aff())
        )
        total = sympy.Integer(0)
        for lower_domain, lower in lower_bounds:
            for upper_domain, upper in upper_bounds:
                inner_sum = (
                    sympy.summation(sympy.expand(term), (iterator, self._to_sympy(lower), self._to_sympy(upper)))
                    / stride
                )
                total += sum(
                    self._sum_over_set(part, inner_sum)
                    for part in _split_into_convex_sets(lower_domain & upper_domain & outer)
                )
        return total

    def _get_size(self, name: str | None) -> Expr:
        return self.scop.parameters.values[str(name)]

    def _fix_parameters(self, points: isl.Set) -> isl.Set:
        """Fix each parameter of `points` to its hint, or to `_TYPICAL_SIZE`."""
        for name, (_, index) in points.get_var_dict(PARAM).items():
            hint = evaluate_expr(self._get_size(name), self.hints)
            points = points.fix_val(PARAM, index, to_isl_val(_TYPICAL_SIZE if hint is None else int(hint)))
        return points

    def _to_sympy(self, value: isl.Aff) -> sympy.Expr:
        def iter_coefficients(kind: isl.dim_type) -> Iterator[tuple[int, sympy.Rational]]:
            coefficients = (sympy.Rational(str(value.get_coefficient_val(kind, k))) for k in range(value.dim(kind)))
            return ((k, coefficient) for k, coefficient in enumerate(coefficients) if coefficient)

        return sympy.Add(
            sympy.Rational(str(value.get_constant_val())),
            *(
                coefficient * self.symbols[self._get_size(value.get_dim_name(PARAM, k))]
                for k, coefficient in iter_coefficients(PARAM)
            ),
            *(coefficient * sympy.Symbol(f"'{k}") for k, coefficient in iter_coefficients(IN)),
            *(coefficient * self._to_sympy(value.get_div(k)) for k, coefficient in iter_coefficients(isl.dim_type.div)),
        )


def _split_into_convex_sets(points: isl.Set) -> Iterator[isl.Set]:
    return map(isl.Set.from_basic_set, points.compute_divs().make_disjoint().get_basic_sets())
