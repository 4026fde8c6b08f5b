"""Compute the bounds and the stride of an isl parameter as IR expressions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import islpy as isl

from polyopt.analysis.isl_conversion import PARAM, SET, IslParameters, IterationSpace, NotAffineError
from polyopt.ir import ONE, ZERO, Const, Expr, Var, op
from polyopt.ir.expr import from_terms, make_extremum, to_terms

DIV = isl.dim_type.div


@dataclass(frozen=True)
class LoopBounds:
    """Inclusive bounds of a variable: `max(lower) <= variable <= min(upper)`."""

    lower: tuple[Expr, ...]
    upper: tuple[Expr, ...]

    @property
    def minimum(self) -> Expr:
        return make_extremum("max", self.lower)

    @property
    def maximum(self) -> Expr:
        return make_extremum("min", self.upper)

    @property
    def exclusive_upper(self) -> Expr:
        return make_extremum("min", [bound + 1 for bound in self.upper])

    def find_constant_range(self) -> tuple[Expr, int] | None:
        """Return the lower bound and the width of the narrowest range of constant width, or None if there is none."""
        widths = [(low, high - low + 1) for low in self.lower for high in self.upper]
        constant_widths = [(low, int(width.value)) for low, width in widths if isinstance(width, Const)]
        return min(constant_widths, key=lambda pair: pair[1], default=None)


def compute_bounds(var: Var, sets: Sequence[isl.Set], context: isl.Set, parameters: IslParameters) -> LoopBounds:
    """Return bounds on the parameter `var` that hold in all `sets`. Raise `NotAffineError` if it is unbounded."""
    name = parameters.get_name(var)
    pieces = [piece for points in sets for piece in _remove_divisions(points, name).get_basic_sets()]
    union = reduce(isl.Set.union, map(isl.Set.from_basic_set, pieces))
    hull = union.simple_hull() if len(pieces) > 1 else pieces[0].remove_redundancies()
    context = context.remove_divs()
    hull_bounds = _extract_bounds(hull, name, context, parameters)
    if hull_bounds.lower and hull_bounds.upper:
        return hull_bounds
    piece_bounds = [_extract_bounds(piece, name, context, parameters) for piece in pieces if not piece.is_empty()]
    if not all(piece.lower and piece.upper for piece in piece_bounds):
        raise NotAffineError(var)
    return LoopBounds(
        hull_bounds.lower or (make_extremum("min", (piece.minimum for piece in piece_bounds)),),
        hull_bounds.upper or (make_extremum("max", (piece.maximum for piece in piece_bounds)),),
    )


def _has_divisions(points: isl.Set) -> bool:
    return any(piece.dim(DIV) for piece in points.get_basic_sets())


def _remove_divisions(points: isl.Set, name: str) -> isl.Set:
    """Return a superset of `points` in which no integer division involves the parameter `name`.

    A division that equals a tile index is replaced by that index.
    """
    if not _has_divisions(points):
        return points
    points = points.detect_equalities().remove_unknown_divs()
    position = points.find_dim_by_name(PARAM, name)
    return points.remove_divs_involving_dims(PARAM, position, 1) if position >= 0 else points


def _extract_bounds(piece: isl.BasicSet, name: str, context: isl.Set, parameters: IslParameters) -> LoopBounds:
    """Return the bounds that the constraints of `piece` put on the parameter `name`, simplified under `context`."""
    simplified = _remove_divisions(isl.Set.from_basic_set(piece).gist_params(context), name).simple_hull()
    names = [str(simplified.get_dim_name(PARAM, position)) for position in range(simplified.dim(PARAM))]
    lower: list[Expr] = []
    upper: list[Expr] = []
    for constraint in simplified.get_constraints():
        coefficients = {
            key: constraint.get_coefficient_val(PARAM, position).to_python() for position, key in enumerate(names)
        }
        if not (scale := coefficients.pop(name, 0)):
            continue
        remainder = from_terms({ONE: constraint.get_constant_val().to_python()})
        remainder = sum((parameters.values[key] * factor for key, factor in coefficients.items() if factor), remainder)
        for position in range(simplified.dim(DIV)):
            if factor := constraint.get_coefficient_val(DIV, position).to_python():
                remainder += parameters.to_expr(isl.PwAff.from_aff(constraint.get_div(position).floor())) * factor
        limit = -remainder if scale > 0 else remainder
        if scale > 0 or constraint.is_equality():
            lower.append(_floor_divide(limit + abs(scale) - 1, abs(scale)))
        if scale < 0 or constraint.is_equality():
            upper.append(_floor_divide(limit, abs(scale)))
    return LoopBounds(tuple(sorted(lower, key=repr)), tuple(sorted(upper, key=repr)))


def _floor_divide(value: Expr, divisor: int) -> Expr:
    """Return `value // divisor`, with the terms that are multiples of `divisor` divided exactly."""
    parts = to_terms(value)
    quotient = from_terms({atom: scale // divisor for atom, scale in parts.items() if scale % divisor == 0})
    remainder = from_terms({atom: scale for atom, scale in parts.items() if scale % divisor})
    return quotient + (int(remainder.value) // divisor if isinstance(remainder, Const) else remainder // divisor)


def compute_stride(var: Var, sets: Sequence[isl.Set], parameters: IslParameters) -> tuple[int, Expr]:
    """Return a stride and a residue such that `var` is congruent to the residue modulo the stride in all `sets`."""
    if not all(map(_has_divisions, sets)):
        return 1, ZERO
    union = reduce(isl.Set.union, sets)
    position = union.find_dim_by_name(PARAM, parameters.get_name(var))
    info = union.from_params().move_dims(SET, 0, PARAM, position, 1).get_stride_info(0)
    step = info.get_stride().to_python()
    if step == 1:
        return 1, ZERO
    return step, parameters.to_expr(isl.PwAff.from_aff(info.get_offset().project_domain_on_params()))


def align_start(first: Expr, step: int, residue: Expr, context: isl.Set, root_space: IterationSpace) -> Expr:
    """Round `first` in the direction of `step` to a value that is congruent to `residue` modulo `step`."""
    if abs(step) == 1:
        return first
    distance = (residue - first if step > 0 else first - residue) % abs(step)
    if context.is_subset(root_space.to_set(op("eq", distance, 0)).params()):
        return first
    return first + distance if step > 0 else first - distance
