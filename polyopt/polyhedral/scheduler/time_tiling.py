"""Time tiling: run several time steps of a stencil on a part of the grid while that part is in cache.

Diamond tiling of time and the slowest axis gives concurrent start. If a time step reads its own results, as in
Gauss-Seidel, diamonds are illegal, and parallelogram tiles run in wavefronts instead.
"""

from dataclasses import replace

from polyopt.errors import IllegalTransformError
from polyopt.ir import Buffer
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import drop_reductions
from polyopt.polyhedral.legality import find_subtree_violation
from polyopt.polyhedral.primitives.inline_contract import contract_private_copies
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleTree, replace_node
from polyopt.polyhedral.scheduler.skewing import (
    Hyperplane,
    PartialSchedule,
    build_tile_wavefront,
    find_hyperplane,
    get_direction_name,
    get_grid_position,
    tile_schedule,
    transform_unpinned_loops,
)
from polyopt.polyhedral.scheduler.stride_model import get_grid_subscripts
from polyopt.polyhedral.scop import Scop
from polyopt.target import tuning
from polyopt.target.cpu import Machine


def apply_time_tiling(scop: Scop, machine: Machine, parallel: bool) -> Scop:
    """Tile each unpinned time loop of a stencil in `scop`."""
    return transform_unpinned_loops(scop, lambda current, loop: _tile_time_loop(current, loop, machine, parallel))


def _tile_time_loop(scop: Scop, time_loop: ScheduleLoop, machine: Machine, parallel: bool) -> Scop | None:
    members = [scop.statements[name] for name in time_loop.statements]
    stores = [
        (statement, axes)
        for statement in members
        for access in statement.accesses
        if access.writes and (axes := get_grid_subscripts(scop, access))
    ]
    rank = max((len(axes) for _, axes in stores), default=0)
    if time_loop.is_innermost or not rank or any(statement.has_loops for statement in members):
        return None
    if any(
        set(collect_variables(time_loop.schedule[s.name])) & set(collect_variables(*axes))
        for s, axes in stores
        if len(axes) == rank
    ):
        return None
    positions = {statement.name: get_grid_position(scop, statement, rank) for statement in members}
    grid_schedules: list[PartialSchedule] = [
        {name: grid_position[axis] for name, grid_position in positions.items()} for axis in range(rank)
    ]
    dependences = scop.get_uncarried_dependences(time_loop)
    has_spatial_dependence = any(dep.find_carried(grid_schedules[0]) for dep in drop_reductions(dependences))
    if not has_spatial_dependence or not find_hyperplane(time_loop.schedule, grid_schedules[0], dependences):
        return None
    try:
        scop, time_loop, private_arrays = _contract_cross_tile_temporaries(scop, time_loop, grid_schedules)
    except IllegalTransformError:
        return None
    dependences = scop.get_uncarried_dependences(time_loop)
    forward_plane = find_hyperplane(time_loop.schedule, grid_schedules[0], dependences, private_arrays, 1)
    if forward_plane is None:
        return None
    backward = {name: -value for name, value in grid_schedules[0].items()}
    backward_plane = find_hyperplane(time_loop.schedule, backward, dependences, private_arrays, forward_plane.slope)
    point_bytes = sum(
        a.type.bytes
        for a in {a.array for s in members for a in s.accesses if len(get_grid_subscripts(scop, a)) == rank}
    )
    body: ScheduleTree = (replace(time_loop, pinned=True),)
    name = get_direction_name(scop, grid_schedules[0])
    if backward_plane:
        slope = backward_plane.slope
        symmetric_plane = find_hyperplane(time_loop.schedule, grid_schedules[0], dependences, private_arrays, slope)
        forward_plane = symmetric_plane or forward_plane
        width, strip_width = _choose_tile_sizes(machine, rank, point_bytes, forward_plane.slope)
        if rank > 1 and (skewed := find_hyperplane(time_loop.schedule, grid_schedules[1], dependences, private_arrays)):
            body = (
                ScheduleLoop(
                    f"{get_direction_name(scop, grid_schedules[1])}_tile",
                    tile_schedule(skewed.schedule, strip_width),
                    body,
                    pinned=True,
                ),
            )
        nest = build_tile_wavefront(
            tile_schedule(forward_plane.schedule, width),
            tile_schedule(backward_plane.schedule, width),
            name,
            body,
            parallel,
        )
        shape = f"diamonds of width {width}"
        if body[0] is not time_loop and rank > 1:
            shape += f", in strips of {strip_width}"
    elif rank > 1:
        nest = _build_parallelogram_tiles(time_loop, forward_plane, name, body, machine, parallel)
        shape = "parallelograms"
    else:
        return None
    if find_subtree_violation(scop, (nest,), dependences):
        return None
    return scop.replace_tree(replace_node(scop.tree, time_loop, (nest,))).add_remark(
        nest, "time tiles", f"{time_loop.name} is tiled into {shape}"
    )


def _build_parallelogram_tiles(
    time_loop: ScheduleLoop, forward_plane: Hyperplane, name: str, body: ScheduleTree, machine: Machine, parallel: bool
) -> ScheduleLoop:
    return build_tile_wavefront(
        tile_schedule(forward_plane.schedule, 2 * machine.tuning.interleave),
        tile_schedule(time_loop.schedule, tuning.MIN_TILE_TIME_STEPS),
        name,
        body,
        parallel,
    )


def _contract_cross_tile_temporaries(
    scop: Scop, time_loop: ScheduleLoop, grid_schedules: list[PartialSchedule]
) -> tuple[Scop, ScheduleLoop, list[Buffer]]:
    """Contract each temporary whose values cross tiles to one array for all time steps.

    Return the new scop, its time loop, and the temporaries that stay private to a tile.
    """
    dependences = scop.get_uncarried_dependences(time_loop)
    depth = len(scop.get_outer_loops(time_loop))
    first = time_loop.statements[0]
    directions = [*grid_schedules[:2], {name: -value for name, value in grid_schedules[0].items()}]
    directions = [schedule for schedule in directions if find_hyperplane(time_loop.schedule, schedule, dependences)]
    private = [array for array in dict.fromkeys(dep.array for dep in dependences) if isinstance(array, Buffer)]
    private_arrays: list[Buffer] = []
    for array in sorted((a for a in private if scop.temporaries.get(a, 0) > depth), key=lambda a: -scop.temporaries[a]):
        if all(
            find_hyperplane(time_loop.schedule, schedule, dependences, [*private_arrays, array])
            for schedule in directions
        ):
            private_arrays.append(array)
        else:
            scop = contract_private_copies(scop, array)
    return scop, scop.enclosing_loops[first][depth], private_arrays


def _choose_tile_sizes(machine: Machine, rank: int, point_bytes: int, slope: int) -> tuple[int, int]:
    """Return the diamond width and the tile size of the second axis. Further axes are not tiled."""

    def round_down_to_power_of_two(limit: float) -> int:
        return 1 << max(int(limit), 2).bit_length() - 1

    min_width = 2 * tuning.MIN_TILE_TIME_STEPS * slope if machine.l2 >= 1 << 16 else 2
    if rank == 1:
        return max(round_down_to_power_of_two(machine.l1 / point_bytes), min_width), 0
    row_length = 2 * machine.tuning.strip_bytes // 8
    if rank == 2:
        width = max(
            min(round_down_to_power_of_two(machine.l2 / 2 / point_bytes / row_length), 2 * machine.tuning.square_tile),
            min_width,
        )
        return width, max(round_down_to_power_of_two(machine.l2 / 2 / point_bytes / width), row_length)
    width = max(machine.tuning.square_tile, min_width)
    return width, max(
        round_down_to_power_of_two(machine.l2 / point_bytes / (row_length / 2) / width), min_width // 4, 2
    )
