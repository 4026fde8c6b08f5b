"""Wavefront scheduling of recurrences along both rows and columns, as in Gauss-Seidel and dynamic programming.

One row is a serial dependence chain. Interleaving several skewed rows gives instruction-level parallelism, and the
tiles of each anti-diagonal run on threads.
"""

from dataclasses import replace

from polyopt.ir import Op
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import drop_reductions, filter_by_statements
from polyopt.polyhedral.legality import find_subtree_violation
from polyopt.polyhedral.schedule_tree import WAVEFRONT_LOOP_NAME, ScheduleLoop, iter_loops, replace_node
from polyopt.polyhedral.scheduler.skewing import (
    PartialSchedule,
    build_tile_wavefront,
    find_hyperplane,
    tile_schedule,
    transform_unpinned_loops,
)
from polyopt.polyhedral.scop import Scop
from polyopt.support.graph import find_sccs
from polyopt.target import tuning
from polyopt.target.cpu import Machine


def apply_wavefront_tiling(scop: Scop, machine: Machine, parallel: bool) -> Scop:
    """Skew and tile each unpinned two-level nest of `scop` in which both loops carry dependences."""
    return transform_unpinned_loops(scop, lambda current, loop: _skew_nest(current, loop, machine, parallel))


def _skew_nest(scop: Scop, row_loop: ScheduleLoop, machine: Machine, parallel: bool) -> Scop | None:
    column_loops = [node for node in row_loop.body if isinstance(node, ScheduleLoop) and node.is_innermost]
    if len(column_loops) < len(row_loop.body) or any(scop.statements[name].has_loops for name in row_loop.statements):
        return None
    dependences = scop.get_uncarried_dependences(row_loop)
    ordered = drop_reductions(dependences)
    recurrence_loops = [loop for loop in column_loops if _has_recurrence(scop, loop)]
    if not recurrence_loops or not any(dep.find_carried(row_loop.schedule) for dep in ordered):
        return None
    column_schedule = {name: loop.schedule[name] for loop in column_loops for name in loop.statements}
    private_arrays = [
        array
        for array, expanded_rank in scop.temporaries.items()
        if expanded_rank > len(scop.get_outer_loops(row_loop)) + 1
    ]
    minimal = find_hyperplane(row_loop.schedule, column_schedule, ordered, private_arrays)
    skewed = minimal and find_hyperplane(row_loop.schedule, column_schedule, ordered, private_arrays, minimal.slope + 1)
    if not minimal or not skewed:
        return None
    point_loop = ScheduleLoop(row_loop.name, row_loop.schedule, row_loop.statements, pinned=True)
    diagonal = ScheduleLoop(recurrence_loops[0].name, skewed.schedule, (point_loop,), pinned=True)
    nest = ScheduleLoop(
        f"{row_loop.name}_band",
        tile_schedule(_get_skewed_row_schedule(scop, row_loop), machine.tuning.interleave),
        (diagonal,),
        pinned=True,
    )
    if _estimate_latency(scop, recurrence_loops) < tuning.MIN_INTERLEAVE_LATENCY:
        nest, skewed = replace(row_loop, pinned=True), minimal
    if parallel and not any(loop.is_threaded for loop in scop.get_outer_loops(row_loop)):
        height, width = machine.tuning.interleave * 8, machine.tuning.strip_bytes // 4
        tiled = build_tile_wavefront(
            tile_schedule(row_loop.schedule, height),
            tile_schedule(skewed.schedule, width),
            row_loop.name,
            (nest,),
            True,
        )
        nest = nest if find_subtree_violation(scop, (tiled,), dependences) else tiled
    if find_subtree_violation(scop, (nest,), dependences):
        return None
    row_name, column_name = row_loop.name, recurrence_loops[0].name
    descriptions = {
        WAVEFRONT_LOOP_NAME: f"tiles of {row_name} and {column_name} run in wavefronts",
        f"{row_name}_band": f"{machine.tuning.interleave} iterations of {row_name} are interleaved along {column_name}",
    }
    if not (text := "; ".join(descriptions[loop.name] for loop in iter_loops([nest]) if loop.name in descriptions)):
        return None
    return scop.replace_tree(replace_node(scop.tree, row_loop, (nest,))).add_remark(nest, "wavefront", text)


def _get_skewed_row_schedule(scop: Scop, row_loop: ScheduleLoop) -> PartialSchedule:
    """Return the schedule of `row_loop`, skewed like an enclosing tile loop, so that tiles truncate no row band."""
    name = row_loop.statements[0]
    for outer in scop.get_outer_loops(row_loop):
        outer_schedule = {key: outer.schedule[key] for key in row_loop.statements}
        if all(isinstance(value, Op) and value.name == "floordiv" for value in outer_schedule.values()):
            skewed = {key: value.children[0] for key, value in outer_schedule.items()}
            if set(collect_variables(row_loop.schedule[name])) <= set(collect_variables(skewed[name])):
                return skewed
    return row_loop.schedule


def _estimate_latency(scop: Scop, recurrence_loops: list[ScheduleLoop]) -> int:
    """Estimate the cycles per iteration of `recurrence_loops`.

    Integer operations take one cycle, and usually only some of them are on the critical path.
    """
    members = [scop.statements[name] for loop in recurrence_loops for name in loop.statements]
    return sum(
        s.cost * 3 if any(a.array.type.is_float for a in s.accesses if a.writes) else s.cost // 4 for s in members
    )


def _has_recurrence(scop: Scop, loop: ScheduleLoop) -> bool:
    """Return whether `loop` carries a cycle of flow dependences."""
    flows = [dep for dep in drop_reductions(scop.get_uncarried_dependences(loop)) if dep.kind == "flow"]
    cycles = find_sccs(loop.statements, {(dep.source.name, dep.sink.name) for dep in flows})
    return any(dep.find_carried(loop.schedule) for cycle in cycles for dep in filter_by_statements(flows, cycle))
