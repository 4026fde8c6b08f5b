"""Convert the iteration domain of a contraction from isl sets to a bounding box and linear constraints."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import islpy as isl

from polyopt.analysis.contraction import ContractionDims, uses_any_variable
from polyopt.analysis.isl_conversion import PARAM, SET, IslParameters, IterationSpace, NotAffineError
from polyopt.analysis.linear_constraints import solve_for_bounds
from polyopt.ir import Expr, Var
from polyopt.ir.contraction import Constraints, ContractionDomain, LoopBox
from polyopt.ir.expr import make_linear_sum, make_max, make_min, to_terms


def remove_implied_divisions(points: isl.Set) -> isl.Set:
    """Return `points` without the divisions that equal a variable, as `i // 8` does in the tile loop over it."""
    has_divisions = any(piece.dim(isl.dim_type.div) for piece in points.get_basic_sets())
    return points.detect_equalities() if has_divisions else points


@dataclass(frozen=True)
class Polyhedron:
    """A convex set whose dimensions are `outer_loops`, which act as parameters, and then `loops`.

    Every method raises `NotAffineError` if its result is unbounded, or needs an integer division.
    """

    points: isl.BasicSet
    parameters: IslParameters
    loops: Sequence[Var]
    outer_loops: Sequence[Var] = ()

    @classmethod
    def from_set(
        cls, points: isl.Set, parameters: IslParameters, loops: Sequence[Var], outer_loops: Sequence[Var] = ()
    ) -> Polyhedron:
        """Return `points` as a polyhedron. Raise `NotAffineError` if it is empty or not convex."""
        pieces = remove_implied_divisions(points).coalesce().get_basic_sets()
        if len(pieces) != 1:
            raise NotAffineError(points)
        return cls(pieces[0], parameters, loops, outer_loops)

    @classmethod
    def from_condition(cls, loops: Sequence[Var], condition: Expr) -> Polyhedron:
        """Return the points of `loops` at which `condition` holds."""
        parameters = IslParameters(lambda _: True)
        return cls.from_set(IterationSpace(parameters, loops).to_set(condition), parameters, loops)

    @cached_property
    def box(self) -> LoopBox:
        """The bounding box of `loops`."""
        box = {}
        for var in self.loops:
            starts, stops = solve_for_bounds(var, self.project_out([v for v in self.loops if v is not var]))
            if not starts or not stops:
                raise NotAffineError(self.points)
            box[var] = make_max(starts), make_min(stops)
        return box

    def project_out(self, eliminated: Collection[Var]) -> Constraints:
        """Return the constraints that remain without the loops `eliminated`."""
        variables, points = [*self.outer_loops, *self.loops], self.points
        for var in eliminated:
            points = points.eliminate(SET, variables.index(var), 1)
        points = points.remove_redundancies()
        if points.dim(isl.dim_type.div):
            raise NotAffineError(points)
        names = points.get_var_names(PARAM)
        atoms = [(PARAM, index, self.parameters.values[name]) for index, name in enumerate(names) if name]
        atoms += [(SET, index, var) for index, var in enumerate(variables)]
        inequalities: list[Expr] = []
        for row in points.get_constraints():
            linear_terms = [(atom, row.get_coefficient_val(kind, index).to_python()) for kind, index, atom in atoms]
            constraint = make_linear_sum(*linear_terms, (row.get_constant_val().to_python(), 1))
            inequalities += [constraint, -constraint] if row.is_equality() else [constraint]
        return tuple(inequalities)


def build_contraction_domain(
    updates: Polyhedron, results: Polyhedron | None, dims: ContractionDims
) -> ContractionDomain:
    """Return the domain of a contraction whose update runs at the points `updates`. May raise `NotAffineError`.

    `results` has the points of its initialization and epilogue, or is None if it has neither.
    """
    box = {**updates.box, **(results.box if results else {})}
    enlarged_loops = [var for var in box if box[var] != updates.box[var]]

    def find_constraints(points: Polyhedron, eliminated: Collection[Var], loops: Collection[Var]) -> Constraints:
        """Return the constraints that `box` does not imply: those on two loops, or on one of `loops`."""
        return tuple(
            constraint
            for constraint in points.project_out(eliminated)
            if len(box.keys() & to_terms(constraint).keys()) > 1 or uses_any_variable(constraint, loops)
        )

    constraints = find_constraints(updates, (), enlarged_loops)

    def project_updates(eliminated: Collection[Var]) -> Constraints:
        return find_constraints(updates, eliminated, enlarged_loops) if constraints else ()

    return ContractionDomain(
        ranges=tuple(box.items()),
        parameter_constraints=updates.project_out(updates.loops),
        constraints=constraints,
        result_constraints=find_constraints(results, (), ()) if results else project_updates(dims.reduction),
        left_constraints=project_updates(dims.columns),
        right_constraints=project_updates(dims.rows),
    )
