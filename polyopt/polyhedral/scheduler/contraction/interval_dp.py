"""Tile dynamic programming over intervals, as in RNA folding, CYK parsing or matrix-chain ordering.

    T[i, j] = best(T[i, j], T[i, k] + T[k + 1, j])  for i <= k < j

Tiles of the table run in wavefronts. Within one tile:

    the split points k outside the tile's rows and columns       # nearly all the work; an ordinary contraction
    for each row:
        the split points among the tile's rows, vectorized over columns
        for each column: all other statements, then this column's split point for the later columns
"""

from collections.abc import Collection, Mapping

import islpy as isl

from polyopt.analysis.contraction import ContractionDims
from polyopt.ir import Expr, Var, op
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import drop_reductions, filter_by_statements
from polyopt.polyhedral.legality import find_subtree_violation
from polyopt.polyhedral.schedule_tree import (
    ScheduleLoop,
    ScheduleNode,
    ScheduleTree,
    map_tree,
    replace_node,
    restrict_tree,
)
from polyopt.polyhedral.scheduler.contraction.elimination_steps import (
    EliminationSteps,
    compute_panel_width,
    find_elimination_steps,
    get_step_direction,
    insert_nest,
    is_always_at_least,
    pin_innermost_loops,
    split_statements,
)
from polyopt.polyhedral.scheduler.skewing import build_tile_wavefront, tile_schedule
from polyopt.polyhedral.scop import Scop
from polyopt.target.cpu import Machine


def tile_interval_recurrence(
    scop: Scop,
    loop: ScheduleLoop,
    cycle: Collection[str],
    contractions: Mapping[str, ContractionDims],
    machine: Machine,
    parallel: bool,
) -> tuple[Scop, list[str]] | None:
    """Tile the statements of `cycle`, a dependence cycle in `loop`.

    Return the new scop and the name of the update that became an acyclic contraction, or None if tiling does not apply.
    """
    (name, dims), *others = contractions.items()
    if others or dims.batch or len(dims.rows) + len(dims.columns) != 2:
        return None
    update, (row,), (column,), (split_iterator,) = scop.statements[name], dims.rows, dims.columns, dims.reduction
    members = [member for member in loop.statements if member in cycle]
    dependences = filter_by_statements(drop_reductions(scop.get_uncarried_dependences(loop)), members)
    row_steps = find_elimination_steps(scop, members, {name: [row]}, dependences, {})
    if not row_steps:
        return None
    unused = {
        n: [var for var in scop.statements[n].iterators if var not in collect_variables(row_steps[n])] for n in members
    }
    column_steps = find_elimination_steps(scop, members, unused | {name: [column]}, dependences, {})
    if not column_steps or get_step_direction(row_steps[name]) == get_step_direction(column_steps[name]):
        return None
    if not all(
        is_always_at_least(update, step, split_iterator * get_step_direction(step))
        for step in (row_steps[name], column_steps[name])
    ):
        return None
    width = compute_panel_width(update, machine)

    def get_instances_outside_tile(step: Expr) -> isl.Set:
        return update.space.to_set(op("lt", split_iterator * get_step_direction(step), step // width * width))

    outside_columns = get_instances_outside_tile(column_steps[name])
    outside_rows = get_instances_outside_tile(row_steps[name])
    regions = outside_columns & outside_rows, outside_columns.subtract(outside_rows), outside_columns.complement()
    parts = [update.domain & region for region in regions]
    if any(part.is_empty() for part in parts):
        return None
    level = len(scop.get_outer_loops(loop))
    scop, names = split_statements(scop, {name: parts})
    row_steps, column_steps = (
        {new: step for n, step in side.items() for new in names.get(n, [n])} for side in (row_steps, column_steps)
    )
    inter_tile, by_rows, by_columns = names[name]
    loop = scop.enclosing_loops[inter_tile][level]
    other_nodes = _drop_determined_loops(
        restrict_tree((loop,), row_steps.keys() - set(names[name])), row_steps, column_steps
    )

    def create_column_loop(part: str) -> ScheduleLoop:
        return ScheduleLoop(get_base_name(column.name), {part: column}, (part,))

    splits = ScheduleLoop(get_base_name(split_iterator.name), {by_rows: split_iterator}, (create_column_loop(by_rows),))
    columns = ScheduleLoop(
        get_base_name(column.name),
        column_steps | {by_columns: split_iterator * get_step_direction(column_steps[inter_tile])},
        (*other_nodes, create_column_loop(by_columns)),
    )
    body = (
        *restrict_tree((loop,), [inter_tile]),
        *pin_innermost_loops((ScheduleLoop(get_base_name(row.name), row_steps, (splits, columns)),)),
    )
    use_threads = parallel and not any(outer.is_threaded for outer in scop.get_outer_loops(loop))
    nest = build_tile_wavefront(
        tile_schedule(row_steps, width), tile_schedule(column_steps, width), get_base_name(row.name), body, use_threads
    )
    tree = insert_nest((loop,), nest, scop.get_uncarried_dependences(loop))
    if find_subtree_violation(scop, tree, scop.get_uncarried_dependences(loop)):
        return None
    text = f"is tiled {width} by {width}, so that most of the work is a contraction"
    return scop.replace_tree(replace_node(scop.tree, loop, tree)).add_remark(inter_tile, "intervals", text), [
        inter_tile
    ]


def _drop_determined_loops(
    tree: ScheduleTree, row_steps: EliminationSteps, column_steps: EliminationSteps
) -> ScheduleTree:
    """Return `tree` without the loops whose schedule is a function of `row_steps` and `column_steps`."""

    def is_determined(loop: ScheduleLoop, name: str) -> bool:
        fixed: list[Var] = collect_variables(row_steps[name], column_steps[name])
        return all(var in fixed for var in collect_variables(loop.schedule[name]))

    def drop_loop(node: ScheduleNode) -> ScheduleTree:
        return (
            node.body
            if isinstance(node, ScheduleLoop) and all(is_determined(node, n) for n in node.statements)
            else (node,)
        )

    return map_tree(tree, drop_loop)
