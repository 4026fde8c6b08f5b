"""Linear forms of integer expressions, relative to the axis that is divided into blocks."""

from collections.abc import Mapping
from typing import NamedTuple

from polyopt.ir import ONE, ZERO, Expr, Op, op
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import collect_nodes, collect_variables
from polyopt.support.unpatched_modules import math


class AxisForm(NamedTuple):
    """The value `index_coefficient * i + length_coefficient * n + u`, where `low <= u <= high`.

    `i` is the index along the axis and `n` is its length. Both differ between blocks; `u` does not.
    """

    index_coefficient: int
    length_coefficient: int
    low: float
    high: float

    @property
    def coefficients(self) -> tuple[int, int]:
        return self.index_coefficient, self.length_coefficient

    def negate_terms(self) -> AxisForm:
        return AxisForm(-self.index_coefficient, -self.length_coefficient, -self.high, -self.low)


INDEX_RELATIVE = (1, 0)
"""The coefficients of a bounded offset from the current index."""
START_RELATIVE = (0, 0)
"""The coefficients of a block-invariant value. As a subscript, it is an offset from the start."""
END_RELATIVE = (0, 1)


def compute_axis_form(value: Expr, forms: Mapping[Expr, AxisForm]) -> AxisForm | None:
    """Return the form of `value`, or None unless it is linear in the keys of `forms` plus block-invariant terms."""
    index_coefficient = length_coefficient = 0
    low = high = 0.0
    for atom, scale in to_terms(value).items():
        term_form = AxisForm(0, 0, 1, 1) if atom is ONE else forms.get(atom) or _compute_nonlinear_form(atom, forms)
        if term_form is None:
            return None
        index_coefficient += scale * term_form.index_coefficient
        length_coefficient += scale * term_form.length_coefficient
        low += min(scale * term_form.low, scale * term_form.high)
        high += max(scale * term_form.low, scale * term_form.high)
    return AxisForm(index_coefficient, length_coefficient, low, high)


def _compute_nonlinear_form(atom: Expr, forms: Mapping[Expr, AxisForm]) -> AxisForm | None:
    variable_forms = {var: forms.get(var) for var in collect_variables(atom)}
    if not isinstance(atom, Op) or any(
        variable_form is None or variable_form.coefficients != START_RELATIVE
        for variable_form in variable_forms.values()
    ):
        return None
    value = evaluate_expr(atom, {var: int(p.low) for var, p in variable_forms.items() if p and p.low == p.high})
    if value is not None:
        return AxisForm(0, 0, value, value)
    return (
        AxisForm(0, 0, -math.inf, math.inf)
        if all(not hasattr(node, "buffer") for node in collect_nodes(atom))
        else None
    )


def find_piecewise_term(value: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """Return the first piecewise term of the sum `value`, with its condition and its two branches, or None."""
    for atom in to_terms(value):
        match atom:
            case Op("select", (condition, a, b)):
                return atom, condition, a, b
            case Op("min", (a, b)):
                return atom, op("lt", b, a), b, a
            case Op("max", (a, b)):
                return atom, op("lt", a, b), b, a
            case Op("abs", (a,)):
                return atom, op("lt", a, ZERO), -a, a
    return None
