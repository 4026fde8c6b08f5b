"""Decide whether a nest of a schedule tree is a contraction, and assign a role to each of its loops.

Loop generation turns every nest that has roles into a `Contraction`, so all conditions for that are checked here.
Statement bodies are compared in schedule space, which has one variable for each loop around the update.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from polyopt.analysis.contraction import (
    ContractionDims,
    classify_contraction_dims,
    is_distinct_per_result,
    is_loop_free,
    match_contraction_updates,
    uses_any_variable,
)
from polyopt.analysis.isl_conversion import SET, NotAffineError
from polyopt.ir import INT, ONE, Assign, Block, Const, Expr, Load, Var
from polyopt.ir.contraction import ContractionDomain
from polyopt.ir.effects import Symbol, get_effects
from polyopt.ir.expr import to_terms
from polyopt.ir.reductions import ReductionUpdate
from polyopt.ir.traversal import collect_loads, collect_nodes, collect_stores, substitute_block
from polyopt.polyhedral.contraction_domain import Polyhedron, build_contraction_domain
from polyopt.polyhedral.dependences import Dependence, filter_by_statements
from polyopt.polyhedral.legality import build_schedule_map
from polyopt.polyhedral.schedule_tree import (
    ContractionRoles,
    ScheduleLoop,
    get_leaves,
    iter_loops,
    replace_node,
)
from polyopt.polyhedral.scop import Scop
from polyopt.target import tuning


@dataclass(frozen=True)
class ContractionNest:
    """The parts of a nest of the form `loops: prologue; loops: update; epilogue`. Statements are given by name."""

    loops: tuple[ScheduleLoop, ...]
    """The loops around `update`, outermost first."""
    result_depth: int
    """The number of loops around `prologue` and `epilogue`, or 0 if both are empty."""
    prologue: tuple[str, ...]
    update: str
    epilogue: tuple[str, ...]


def split_contraction_nest(nest: ScheduleLoop) -> ContractionNest | None:
    """Return the parts of `nest`, or None if its tree has another form."""
    outer_loops = _get_perfect_nest(nest)
    body = outer_loops[-1].body
    children = [node for node in body if isinstance(node, ScheduleLoop)]
    if not children:
        return ContractionNest(outer_loops, 0, (), nest.statements[0], ()) if len(body) == 1 else None
    inner_loops = _get_perfect_nest(children[0])
    if len(children) > 1 or len(children[0].statements) > 1:
        return None
    index = body.index(children[0])
    prologue, epilogue = get_leaves(body[:index]), get_leaves(body[index + 1 :])
    return ContractionNest(outer_loops + inner_loops, len(outer_loops), prologue, children[0].statements[0], epilogue)


def _get_perfect_nest(loop: ScheduleLoop) -> tuple[ScheduleLoop, ...]:
    match loop.body:
        case (ScheduleLoop() as inner,):
            return loop, *_get_perfect_nest(inner)
    return (loop,)


def update_contraction_roles(scop: Scop) -> Scop:
    """Recompute the roles of each annotated nest of `scop`, and remove the annotation if it is not a contraction.

    Every change to the statements or the loops in or around such a nest must be followed by this.
    """
    for name, depth in [
        (loop.statements[0], len(scop.get_outer_loops(loop))) for loop in iter_loops(scop.tree) if loop.contraction
    ]:
        *outer_loops, nest = scop.enclosing_loops[name][: depth + 1]
        roles = find_contraction_roles(scop, nest, outer_loops, scop.get_uncarried_dependences(nest))
        if roles != nest.contraction:
            scop = scop.replace_tree(replace_node(scop.tree, nest, (replace(nest, contraction=roles),)))
        if roles is None:
            scop = scop.add_remark(nest, "loops", f"{nest.name} is not a supported contraction, so it is not packed")
    return scop


def find_contraction_roles(
    scop: Scop, nest: ScheduleLoop, outer_loops: Sequence[ScheduleLoop], dependences: list[Dependence]
) -> ContractionRoles | None:
    """Return the roles of the loops of `nest`, or None if it cannot become a `Contraction`.

    `dependences` excludes those that `outer_loops` carry. The legality check covers the reduction loops.
    """
    parts = split_contraction_nest(nest)
    if parts is None or any(loop.contraction for loop in outer_loops):
        return None
    if any(loop.jam > 1 for loop in (*outer_loops, *parts.loops)):
        return None
    try:
        roles = _NestMatcher(scop, parts, outer_loops).find_roles()
    except NotAffineError:
        return None
    if roles is None:
        return None
    free_loops = [parts.loops[depth] for depth in (*roles.batch, *roles.rows, *roles.columns)]
    dependences = filter_by_statements(dependences, nest.statements)
    return None if any(dep.find_carried(loop.schedule) for loop in free_loops for dep in dependences) else roles


class _NestMatcher:
    """Checks the statements and the domain of one nest. Its methods may raise `NotAffineError`."""

    def __init__(self, scop: Scop, parts: ContractionNest, outer_loops: Sequence[ScheduleLoop]) -> None:
        self.scop, self.parts = scop, parts
        self.path = (*outer_loops, *parts.loops)
        self.variables = [Var(f"dimension.{depth}.schedule", INT) for depth in range(len(self.path))]
        self.outer_variables = self.variables[: len(outer_loops)]
        self.nest_variables = self.variables[len(outer_loops) :]

    def find_roles(self) -> ContractionRoles | None:
        parts = self.parts
        update_body, epilogue = self._to_schedule_space([parts.update]), self._to_schedule_space(parts.epilogue)
        updates = match_contraction_updates(update_body)
        targets = [update.target for update in updates if isinstance(update.target, Load)]
        if not updates or len(targets) < len(updates) or not all(u.may_reorder(self.scop.math) for u in updates):
            return None
        if not get_effects(*update_body).symbols.isdisjoint(self.scop.statements[parts.update].iterators):
            return None
        is_local = self._is_local(targets[0].buffer)
        if any(self._is_local(target.buffer) != is_local for target in targets):
            return None
        if not self._has_valid_prologue(targets, is_local) or not self._has_valid_epilogue():
            return None

        update_points, result_points = self._build_polyhedra()
        box = {**update_points.box, **(result_points.box if result_points else {})}
        extents = {var: stop - start for var, (start, stop) in box.items()}
        loops = [var for var in self.nest_variables if extents[var] is not ONE]
        short_loops = [
            var
            for var, extent in extents.items()
            if isinstance(extent, Const) and extent.value <= tuning.MAX_UNTILED_TRIP_COUNT
        ]
        if result_points:
            free_loops = [var for var in loops if var in result_points.loops]
        else:
            free_loops = [var for var in loops if uses_any_variable(targets[0], [var])]
        outputs = (
            [store for store in collect_stores(epilogue) if not self._is_local(store.buffer)] if is_local else targets
        )
        dims = classify_contraction_dims(updates, loops, free_loops, outputs, short_loops)
        if dims is None or not all(is_distinct_per_result(target, free_loops, dims.reduction) for target in targets):
            return None
        if not self._can_tile_domain(build_contraction_domain(update_points, result_points, dims), updates, dims):
            return None
        groups = dims.batch, dims.rows, dims.columns, dims.reduction
        return ContractionRoles(*(tuple(map(self.nest_variables.index, group)) for group in groups))

    def _get_path(self, name: str) -> Sequence[ScheduleLoop]:
        """Return the loops around the statement `name`."""
        return (
            self.path if name == self.parts.update else self.path[: len(self.outer_variables) + self.parts.result_depth]
        )

    def _to_schedule_space(self, names: Sequence[str]) -> Block:
        """Return the bodies of the statements `names`. An iterator remains if no loop determines it directly."""
        block: Block = ()
        for statement in (self.scop.statements[name] for name in names):
            values: Mapping[Var, Expr] = {}
            for loop, var in zip(self._get_path(statement.name), self.variables, strict=False):
                values = statement.solve_for_iterator(loop.schedule[statement.name] - var, values)
            block += substitute_block(statement.body, values)
        return block

    def _is_local(self, array: Symbol) -> bool:
        """Return whether `array` is a temporary that only this nest accesses, so that it is stored in scalars."""
        members = self.parts.loops[0].statements
        return array in self.scop.temporaries and all(user.name in members for user in self.scop.users[array])

    def _has_valid_prologue(self, targets: Sequence[Load], is_local: bool) -> bool:
        """Return whether the prologue assigns exactly `targets`, independently. A local target needs a prologue."""
        prologue = self._to_schedule_space(self.parts.prologue)
        if not prologue:
            return not is_local
        stores = [stmt for stmt in prologue if isinstance(stmt, Assign)]
        if len(stores) < len(prologue) or [store.target for store in stores] != list(targets):
            return False
        return not any(
            target in collect_nodes(store.value) for store in stores for target in targets if target is not store.target
        )

    def _has_valid_epilogue(self) -> bool:
        """Return whether the epilogue has no loops, and indexes local temporaries only by affine subscripts."""
        statements = [self.scop.statements[name] for name in self.parts.epilogue]
        accesses = (access for statement in statements for access in statement.accesses)
        return all(is_loop_free(statement.body) for statement in statements) and not any(
            self._is_local(access.array) and collect_loads(*access.index) for access in accesses
        )

    def _compute_points(self, name: str) -> isl.Set:
        statement = self.scop.statements[name]
        return build_schedule_map(statement, self._get_path(name)).intersect_domain(statement.domain).range()

    def _build_polyhedra(self) -> tuple[Polyhedron, Polyhedron | None]:
        """Return the points of the update, and those of the other statements, which must be equal and cover them."""
        parts, parameters = self.parts, self.scop.parameters
        updates = self._compute_points(parts.update)
        update_points = Polyhedron.from_set(updates, parameters, self.nest_variables, self.outer_variables)
        if not parts.result_depth:
            return update_points, None
        results, *others = map(self._compute_points, (*parts.prologue, *parts.epilogue))
        reduction_depth = len(parts.loops) - parts.result_depth
        updated_results = updates.project_out(SET, len(self.path) - reduction_depth, reduction_depth)
        if not updated_results.is_subset(results) or not all(results.is_equal(other) for other in others):
            raise NotAffineError(results)
        result_loops = self.nest_variables[: parts.result_depth]
        return update_points, Polyhedron.from_set(results, parameters, result_loops, self.outer_variables)

    def _can_tile_domain(
        self, domain: ContractionDomain, updates: Sequence[ReductionUpdate], dims: ContractionDims
    ) -> bool:
        """Return whether tiles can mask the boundary of `domain`, and keep the order of `updates` where it matters.

        Tiling interleaves multiple reduction loops, and runs the unmasked steps of a tile before its masked steps.
        """
        if domain.constraints and updates[0].target.type.bits == 8:  # 8 bits cannot hold a tile's lane indices
            return False
        if not any(update.has_order_dependent_ties(self.scop.math) for update in updates):
            return True
        return len(dims.reduction) == 1 and all(
            to_terms(constraint).get(dims.reduction[0], 0) <= 0 for constraint in domain.constraints
        )
