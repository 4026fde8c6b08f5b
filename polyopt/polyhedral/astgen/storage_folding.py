"""Array contraction and storage folding: give each temporary the least memory that the final schedule allows.

A temporary is allocated inside all loops that carry none of its flow dependences, so it is thread-private. It covers
only the footprint of one iteration: a tile, a circular buffer of rows, or one element, which becomes a scalar.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

import islpy as isl

from polyopt.analysis.isl_conversion import OUT, SET, IterationSpace, NotAffineError
from polyopt.ir import (
    INT,
    ONE,
    ZERO,
    Alloc,
    Buffer,
    Const,
    Declare,
    Expr,
    Load,
    LoopKind,
    Stmt,
    Var,
    const,
    make_buffer,
    op,
)
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.ir.traversal import collect_variables, substitute_expr
from polyopt.polyhedral.astgen.loop_bounds import LoopBounds, compute_bounds
from polyopt.polyhedral.dependences import compute_minimum, filter_not_carried
from polyopt.polyhedral.schedule_tree import ScheduleLoop, get_common_loops
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import MemoryAccess, ScopStatement
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning

_ELEMENT = Var("element'", INT)


@dataclass(frozen=True)
class LoopNestState:
    """The state at a point in the generated loops, whose induction variables are isl parameters."""

    domains: Mapping[str, isl.Set]
    """The instances of each statement that run at this point."""
    iterator_values: Mapping[str, Mapping[Var, Expr]]
    """For each statement, the iterators that the enclosing loops determine."""
    context: isl.Set


@dataclass(frozen=True)
class StorageAxis:
    """An allocated axis, indexed by subscript `source_axis` minus `offset`, modulo `extent` if `is_folded`."""

    source_axis: int
    offset: Expr
    extent: Expr
    is_folded: bool = False


@dataclass(frozen=True)
class StorageMapping:
    """Maps the subscripts of a temporary to an element of `array`, or to `array` itself if it is a scalar."""

    array: Var | Buffer
    axes: tuple[StorageAxis, ...] = ()

    def __call__(self, index: tuple[Expr, ...]) -> Var | Load:
        if isinstance(self.array, Var):
            return self.array
        shifted = ((axis, index[axis.source_axis] - axis.offset) for axis in self.axes)
        return self.array[tuple(value % axis.extent if axis.is_folded else value for axis, value in shifted)]

    @property
    def declaration(self) -> Stmt:
        return Declare(self.array) if isinstance(self.array, Var) else Alloc(self.array)

    def __str__(self) -> str:
        if isinstance(self.array, Var):
            return f"{get_base_name(self.array.name)} is a scalar"
        suffix = ", a circular buffer" if any(axis.is_folded for axis in self.axes) else ""
        return f"{get_base_name(self.array.name)} is stored as {list(self.array.shape)}{suffix}"


def find_allocation_scope(scop: Scop, array: Buffer) -> tuple[tuple[ScheduleLoop, ...], ScheduleLoop | None]:
    """Return the loops around all uses of `array` that carry no flow dependence on it, and the first that does."""
    common_loops = get_common_loops(*(scop.enclosing_loops[user.name] for user in scop.users[array]))
    flow = [dep for dep in scop.dependences if dep.array is array and dep.kind == "flow"]
    for depth, loop in enumerate(common_loops):
        if any(dep.find_carried(loop.schedule) for dep in flow):
            return common_loops[:depth], loop
        flow = filter_not_carried(flow, loop.schedule)
    return common_loops, None


def compute_storage_mapping(
    scop: Scop, array: Buffer, state: LoopNestState, carrying_loop: ScheduleLoop | None, name_generator: NameGenerator
) -> StorageMapping:
    """Choose the extents, folding and axis order of `array`, which is allocated at `state`, around `carrying_loop`."""
    uses = [(user, access) for user in scop.users[array] for access in user.arrays[array]]
    all_axes = [_compute_storage_axis(scop, array, axis_index, uses, state) for axis_index in range(len(array.shape))]
    axes = [axis for axis in all_axes if axis.extent is not ONE]
    if not axes:
        return StorageMapping(Var(name_generator(array.name), array.type))
    if (
        carrying_loop
        and len(axes) > 1
        and carrying_loop.kind is LoopKind.SERIAL
        and carrying_loop.jam == 1
        and not carrying_loop.contraction
    ):
        axes = _fold_axis(axes, uses, carrying_loop)
    if not any(loop.contraction for user, _ in uses for loop in scop.enclosing_loops[user.name]):
        axes.sort(
            key=lambda axis: sum(_compute_axis_weight(scop, user, access, axis.source_axis) for user, access in uses)
        )
    elif isinstance(axes[0].extent, Const) and not axes[0].is_folded and not isinstance(axes[-1].extent, Const):
        # Clamp a constant row block to the row count: the matrix may have few rows, each very long.
        rows = _compute_subscript_bounds(
            scop, axes[0].source_axis, uses, {user.name: user.domain for user, _ in uses}, scop.context
        )
        axes[0] = replace(
            axes[0], extent=op("min", axes[0].extent, op("max", rows.exclusive_upper - axes[0].offset, 0))
        )
    return StorageMapping(
        make_buffer(name_generator(array.name), array.type, tuple(axis.extent for axis in axes)), tuple(axes)
    )


ArrayUses = list[tuple[ScopStatement, MemoryAccess]]


def _compute_storage_axis(
    scop: Scop, array: Buffer, axis_index: int, uses: ArrayUses, state: LoopNestState
) -> StorageAxis:
    """Return the offset and extent that cover the subscripts of `uses` on axis `axis_index`."""
    subscripts = {substitute_expr(access.index[axis_index], state.iterator_values[user.name]) for user, access in uses}
    iterators = {var for user, _ in uses for var in user.iterators}
    subscript, *others = subscripts
    if not others and scop.parameters.is_invariant(subscript) and iterators.isdisjoint(collect_variables(subscript)):
        return StorageAxis(axis_index, subscript, ONE)
    declared = array.shape[axis_index]
    has_declared_extent = axis_index >= scop.temporaries[array] and scop.parameters.is_invariant(declared)
    # A temporary derived from a C pointer has only an upper bound as its shape, so its accesses determine its size.
    is_extent_exact = has_declared_extent and (
        array.name in scop.used_names or (isinstance(declared, Const) and declared.value <= 4)
    )
    if is_extent_exact and all(state.domains[user.name] is user.domain for user, _ in uses):
        return StorageAxis(axis_index, ZERO, declared)
    try:
        footprint = _compute_subscript_bounds(scop, axis_index, uses, state.domains, state.context)
    except NotAffineError:
        footprint = LoopBounds((), ())
    constant_range = footprint.find_constant_range()
    if constant_range and not (
        has_declared_extent and isinstance(declared, Const) and declared.value <= constant_range[1]
    ):
        return StorageAxis(axis_index, constant_range[0], const(max(constant_range[1], 1)))
    for low, high in product(footprint.lower, footprint.upper):
        if not constant_range and _is_loop_variant(scop, low) and not _is_loop_variant(scop, high - low):
            return StorageAxis(axis_index, low, op("max", high - low + 1, 0))
    if is_extent_exact:
        return StorageAxis(axis_index, ZERO, declared)
    total_footprint = _compute_subscript_bounds(
        scop, axis_index, uses, {user.name: user.domain for user, _ in uses}, scop.context
    )
    return StorageAxis(
        axis_index, total_footprint.minimum, op("max", total_footprint.exclusive_upper - total_footprint.minimum, 0)
    )


def _is_loop_variant(scop: Scop, value: Expr) -> bool:
    """Return whether `value` depends on an induction variable of the generated loops."""
    return any(var.name not in scop.used_names for var in collect_variables(value))


def _compute_subscript_bounds(
    scop: Scop, axis_index: int, uses: ArrayUses, domains: Mapping[str, isl.Set], context: isl.Set
) -> LoopBounds:
    subscript = Var("subscript'", INT)
    is_element = IterationSpace(scop.parameters, [subscript]).to_set(op("eq", subscript, _ELEMENT))
    footprints = []
    for user, access in uses:
        relation = access.relation.project_out(OUT, axis_index + 1, len(access.index) - axis_index - 1).project_out(
            OUT, 0, axis_index
        )
        footprints.append(
            (domains[user.name].apply(relation).reset_tuple_id() & is_element).project_out(SET, 0, 1).params()
        )
    footprints = [points for points in footprints if not points.is_empty()]
    return (
        compute_bounds(_ELEMENT, footprints, context, scop.parameters) if footprints else LoopBounds((ZERO,), (ZERO,))
    )


def _fold_axis(axes: list[StorageAxis], uses: ArrayUses, carrying_loop: ScheduleLoop) -> list[StorageAxis]:
    """Fold an axis whose subscripts stay within a constant distance of the schedule of `carrying_loop`.

    Rows that differ by the fold factor are never live at the same time.
    """
    for position, axis in enumerate(axes):
        for sign in (1, -1):
            offsets = [
                (user, access.index[axis.source_axis] * sign - carrying_loop.schedule[user.name])
                for user, access in uses
            ]
            try:
                low = min(compute_minimum(user.domain, user.space.to_pw_aff(offset)) for user, offset in offsets)
                high = -min(compute_minimum(user.domain, user.space.to_pw_aff(-offset)) for user, offset in offsets)
            except NotAffineError:
                continue
            limit = min(tuning.MAX_FOLD_FACTOR, axis.extent.value if isinstance(axis.extent, Const) else math.inf)
            if 0 < high - low + 1 < limit:
                folded = [StorageAxis(axis.source_axis, ZERO, const(high - low + 1), True)] if high > low else []
                return [*folded, *axes[:position], *axes[position + 1 :]]
    return axes


def _compute_axis_weight(scop: Scop, user: ScopStatement, access: MemoryAccess, axis: int) -> int:
    """Return the weight of `access` if the innermost loop of `user` indexes `axis`, and 0 otherwise."""
    enclosing = scop.enclosing_loops[user.name]
    if not enclosing:
        return 0
    innermost_variables = set(collect_variables(enclosing[-1].schedule[user.name]))
    if innermost_variables.isdisjoint(collect_variables(access.index[axis])):
        return 0
    return 1 << (3 * len(user.iterators))
