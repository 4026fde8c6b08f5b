"""Find tiling hyperplanes: skewed schedule dimensions along which all dependence distances are nonnegative."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from polyopt.ir import ZERO, Expr, LoopKind
from polyopt.ir.effects import Symbol
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import Dependence
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleTree, create_wavefront_loop, is_pinned, iter_loops
from polyopt.polyhedral.scheduler.stride_model import get_grid_subscripts
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning

PartialSchedule = Mapping[str, Expr]


@dataclass(frozen=True)
class Hyperplane:
    """The schedule dimension `slope * outer + direction`, with a constant shift for each statement."""

    slope: int
    schedule: PartialSchedule


def get_grid_position(scop: Scop, statement: ScopStatement, rank: int) -> list[Expr]:
    """Return the subscripts of `statement` on a grid of rank `rank`: those of its store, or else those of a load."""
    for access in sorted(statement.accesses, key=lambda access: not access.writes):
        if access.is_exact and len(axes := get_grid_subscripts(scop, access)) == rank:
            return axes
    return [ZERO] * rank


def find_hyperplane(
    outer: PartialSchedule,
    direction: PartialSchedule,
    dependences: Sequence[Dependence],
    private_arrays: Collection[Symbol] = (),
    min_slope: int = 0,
) -> Hyperplane | None:
    """Return the hyperplane with the smallest legal slope from `min_slope` and the smallest shifts, or None.

    Flow dependences on `private_arrays` must have distance zero.
    """
    for slope in range(min_slope, tuning.MAX_HYPERPLANE_SLOPE + 1):
        schedule = {name: value + outer[name] * slope for name, value in direction.items()}
        edges = [
            (dep.source.name, dep.sink.name, -dep.compute_min_distance(dep.get_distance(schedule)))
            for dep in dependences
        ]
        private_flows = (dep for dep in dependences if dep.array in private_arrays and dep.kind == "flow")
        edges += [
            (dep.sink.name, dep.source.name, -dep.compute_min_distance(-dep.get_distance(schedule)))
            for dep in private_flows
        ]
        if any(math.isinf(min_shift) for _, _, min_shift in edges):
            if slope > min_slope:
                return None
        elif shifts := _solve_shifts(list(schedule), edges):
            return Hyperplane(slope, {name: value + shifts[name] for name, value in schedule.items()})
    return None


def _solve_shifts(names: Sequence[str], edges: Sequence[tuple[str, str, float]]) -> dict[str, int] | None:
    """Return the smallest shifts with `sink >= source + min_shift` on all `edges` (Bellman-Ford), or None."""
    shifts = dict.fromkeys(names, 0)
    for _ in range(len(names) + 1):
        previous = dict(shifts)
        for source, sink, min_shift in edges:
            shifts[sink] = max(shifts[sink], shifts[source] + int(min_shift))
        if shifts == previous:
            return shifts
    return None


def tile_schedule(schedule: PartialSchedule, size: int) -> PartialSchedule:
    """Return the index of the tile of `size` iterations that contains each value of `schedule`."""
    return {name: value // size for name, value in schedule.items()}


def build_tile_wavefront(
    first: PartialSchedule, second: PartialSchedule, name: str, body: ScheduleTree, parallel: bool
) -> ScheduleLoop:
    """Return loops that run `body` by anti-diagonals of the tile indices `first` and `second`.

    If no dependence decreases either index, the tiles of one anti-diagonal are independent.
    """
    tile_loop = ScheduleLoop(
        f"{name}_tile", first, body, LoopKind.DYNAMIC if parallel else LoopKind.SERIAL, pinned=True
    )
    return create_wavefront_loop([(first, 1), (second, 1)], (tile_loop,))


def get_direction_name(scop: Scop, direction: PartialSchedule) -> str:
    """Return the name of a source loop that scans an iterator of `direction`."""
    iterators = ((name, var) for name, value in direction.items() for var in collect_variables(value))
    loop_names = (
        loop.name
        for name, var in iterators
        for loop in scop.enclosing_loops[name]
        if var in collect_variables(loop.schedule[name])
    )
    return next(loop_names, "x")


def transform_unpinned_loops(scop: Scop, transform: Callable[[Scop, ScheduleLoop], Scop | None]) -> Scop:
    """Apply `transform` in preorder to each loop of `scop` that contains no pinned loop. It returns None to decline."""
    visited: set[tuple[str, ...]] = set()

    def get_loop_key(loop: ScheduleLoop) -> tuple[str, ...]:
        return (loop.name, *loop.statements)

    def is_candidate(loop: ScheduleLoop) -> bool:
        return (
            get_loop_key(loop) not in visited
            and not is_pinned(loop)
            and not any(outer.contraction for outer in scop.get_outer_loops(loop))
        )

    while loop := next(filter(is_candidate, iter_loops(scop.tree)), None):
        visited.add(get_loop_key(loop))
        scop = transform(scop, loop) or scop
    return scop
