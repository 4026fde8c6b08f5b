"""Loop alignment: find common loops for statements by aligning the subscripts of the arrays that they share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from polyopt.ir import Const, Expr, const
from polyopt.ir.effects import Symbol
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import Dependence, compute_minimum, drop_reductions
from polyopt.polyhedral.schedule_tree import ScheduleLoop
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning


@dataclass(frozen=True)
class CandidateDimension:
    """A schedule dimension that can enclose some statements without violating their dependences."""

    name: str
    schedule: Mapping[str, Expr]
    source_loops: Mapping[str, ScheduleLoop]
    """For each statement, the loop that this dimension replaces."""
    is_parallel: bool = True
    """The dimension carries only reduction dependences."""
    has_reduction: bool = False
    tile_size: int = 0
    """If nonzero, this is a tile loop, and the source loops remain to be scheduled as point loops."""


def classify_dimension(dimension: CandidateDimension, dependences: Iterable[Dependence]) -> CandidateDimension | None:
    """Update `is_parallel` and `has_reduction` of `dimension` for `dependences`. Return None if it reverses one."""
    is_parallel, has_reduction = dimension.is_parallel, dimension.has_reduction
    for dep in dependences:
        if dep.is_ordered and dep.find_reversed(dimension.schedule):
            return None
        if dep.is_reduction:
            has_reduction = has_reduction or bool(dep.find_carried(dimension.schedule))
        else:
            is_parallel = is_parallel and not dep.find_carried(dimension.schedule)
    return replace(dimension, is_parallel=is_parallel, has_reduction=has_reduction)


def create_dimension(
    loop: ScheduleLoop, names: Sequence[str], dependences: Iterable[Dependence]
) -> CandidateDimension | None:
    """Return `loop` as a dimension for the statements `names`, or None if it reverses one of `dependences`."""
    return classify_dimension(
        CandidateDimension(loop.name, {name: loop.schedule[name] for name in names}, dict.fromkeys(names, loop)),
        dependences,
    )


@lru_cache(maxsize=1 << 12)
def _find_aligned_subscripts(statement: ScopStatement, value: Expr) -> dict[tuple[Symbol, int, int], Expr]:
    """Map `(array, axis, sign)` to `sign * subscript - value`, for each subscript where that is loop-invariant."""
    offsets = {}
    for access in sorted(statement.accesses, key=lambda access: access.writes):
        for position, subscript in enumerate(access.index):
            for sign in (1, -1):
                offset = subscript * sign - value
                has_iterators = any(var in statement.iterators for var in collect_variables(subscript))
                if (
                    has_iterators
                    and statement.space.parameters.is_invariant(offset)
                    and _is_iteration_invariant(offset, statement)
                ):
                    offsets[access.array, position, sign] = offset
    return offsets


def _is_iteration_invariant(value: Expr, statement: ScopStatement) -> bool:
    return not any(var in statement.iterators for var in collect_variables(value))


def _find_alignment_shifts(scop: Scop, first: CandidateDimension, second: CandidateDimension) -> list[Expr]:
    """Return the shifts of `second` that align its accesses with those of `first`, written arrays first.

    All constant shifts give the same locality, so they are replaced by the one that aligns the lower bounds.
    """
    first_offsets = {
        key: offset
        for name, value in first.schedule.items()
        for key, offset in _find_aligned_subscripts(scop.statements[name], value).items()
    }
    candidates = [
        (not scop.get_writers(key[0]), offset - first_offsets[key])
        for name, value in second.schedule.items()
        for key, offset in _find_aligned_subscripts(scop.statements[name], value).items()
        if key in first_offsets
    ]
    offsets = [offset for _, offset in sorted(candidates, key=lambda pair: pair[0])]
    if any(isinstance(offset, Const) for offset in offsets):
        start_shift = _compute_lower_bound(scop, first) - _compute_lower_bound(scop, second)
        offsets = [
            const(start_shift if math.isfinite(start_shift) else 0) if isinstance(o, Const) else o for o in offsets
        ]
    return list(dict.fromkeys(offsets))


def _compute_lower_bound(scop: Scop, dimension: CandidateDimension) -> float:
    name = max(dimension.schedule, key=lambda name: len(scop.statements[name].iterators))
    return compute_minimum(
        scop.statements[name].domain, scop.statements[name].space.to_pw_aff(dimension.schedule[name])
    )


def fuse_dimensions(
    scop: Scop, first: CandidateDimension, second: CandidateDimension, cross_dependences: Sequence[Dependence]
) -> CandidateDimension | None:
    """Fuse `first` and `second`, shifting `second` as little as `cross_dependences` allow. Return None on failure."""
    for offset in _find_alignment_shifts(scop, first, second)[:2]:
        schedule = {**first.schedule, **{name: value + offset for name, value in second.schedule.items()}}
        distances = (
            dep.compute_min_distance(dep.get_distance(schedule))
            for dep in drop_reductions(cross_dependences)
            if dep.sink.name in second.schedule
        )
        min_distance = min(distances, default=0) if first.is_parallel and second.is_parallel else min([0, *distances])
        if abs(min_distance) <= tuning.MAX_FUSION_SHIFT:
            schedule |= {name: schedule[name] - int(min_distance) for name in second.schedule}
            tile_size = min(filter(None, (first.tile_size, second.tile_size)), default=0)
            is_parallel = first.is_parallel and second.is_parallel
            has_reduction = first.has_reduction or second.has_reduction
            if dimension := classify_dimension(
                CandidateDimension(
                    first.name,
                    schedule,
                    {**first.source_loops, **second.source_loops},
                    is_parallel,
                    has_reduction,
                    tile_size,
                ),
                cross_dependences,
            ):
                return dimension
    return None


def filter_cross_dependences(
    dependences: Iterable[Dependence], first: Iterable[str], second: Iterable[str]
) -> list[Dependence]:
    """Return the `dependences` with one endpoint in `first` and the other in `second`."""
    side = {**dict.fromkeys(first, 1), **dict.fromkeys(second, 2)}
    return [dep for dep in dependences if {side.get(dep.source.name), side.get(dep.sink.name)} == {1, 2}]
