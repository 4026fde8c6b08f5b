"""Overlapped tiling of stencil pipelines: each tile of output rows recomputes the temporary rows that it reads.

Tiles are independent, so they are threaded. The stages in a tile are later fused by rows, and storage folding reduces
each temporary to a circular buffer of a few rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from polyopt.errors import IllegalTransformError
from polyopt.ir import Buffer, Const, Expr, LoopKind
from polyopt.ir.expr import to_terms
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import drop_reductions
from polyopt.polyhedral.legality import find_subtree_violation
from polyopt.polyhedral.primitives.overlapped_tiling import TILE_ITERATOR, create_overlapped_tiles
from polyopt.polyhedral.schedule_tree import (
    WAVEFRONT_LOOP_NAME,
    ScheduleLoop,
    ScheduleTree,
    get_common_loops,
    get_leaves,
    is_pinned,
    map_tree,
    replace_node,
    restrict_tree,
)
from polyopt.polyhedral.scheduler.stride_model import get_grid_subscripts
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.support.graph import find_sccs
from polyopt.target import tuning
from polyopt.target.cpu import Machine


def apply_stencil_fusion(scop: Scop, machine: Machine, parallel: bool) -> Scop:
    """Apply overlapped tiling to each group of temporaries in `scop` whose readers need a halo."""
    row_offsets = {array: offsets for array in scop.temporaries if (offsets := _compute_row_offsets(scop, array))}
    edges = [(a.name, b.name) for array in row_offsets for a in scop.users[array] for b in scop.users[array]]
    groups = [
        [array for array in row_offsets if scop.users[array][0].name in names]
        for names in find_sccs(list(scop.statements), edges)
    ]
    for arrays in groups:
        if _needs_halo(scop, arrays, row_offsets):
            scop = _tile_pipeline(scop, arrays, machine, parallel) or scop
    return scop


def _get_written_row(scop: Scop, statement: ScopStatement) -> Expr | None:
    """Return the row subscript of the store in `statement`, or None if it has none that depends on an iterator."""
    axes = [get_grid_subscripts(scop, access) for access in statement.accesses if access.writes and access.is_exact]
    row = _select_row_subscript(axes[0]) if axes and axes[0] else None
    return row if row and set(collect_variables(row)) & set(statement.iterators) else None


def _select_row_subscript(axes: Sequence[Expr]) -> Expr:
    """Return the second fastest of `axes`, or the only one.

    Tiles thus span the planes of a 3-D grid, so that the live parts of a few planes fit in cache.
    """
    return axes[-2:][0]


def _compute_row_offsets(scop: Scop, array: Buffer) -> list[tuple[str, int]] | None:
    """Return the offset of each access to `array` from the row that its statement writes.

    Return None if an offset is neither a small constant nor a window iterator, or if a user cannot be tiled.
    """
    offsets = []
    for user in scop.users[array]:
        row = _get_written_row(scop, user)
        if row is None or user.has_loops or any(loop.contraction for loop in scop.enclosing_loops[user.name]):
            return None
        for access in user.arrays[array]:
            axes = get_grid_subscripts(scop, access)
            if not axes:
                return None
            row_offset = _select_row_subscript(axes) - row
            if isinstance(row_offset, Const) and abs(row_offset.value) <= tuning.MAX_FUSED_HALO:
                offsets.append((user.name, int(row_offset.value)))
            elif _is_window_offset(user, row_offset):
                offsets += [(user.name, 0), (user.name, tuning.MAX_FUSED_HALO)]
            else:
                return None
    return offsets


def _is_window_offset(user: ScopStatement, row_offset: Expr) -> bool:
    """Return whether `row_offset` is a reduction iterator of `user`. The work then grows with the halo width."""
    stored = collect_variables(*(subscript for access in user.accesses if access.writes for subscript in access.index))
    iterators = [var for var in collect_variables(row_offset) if var in user.iterators]
    return len(iterators) == 1 and iterators[0] not in stored and abs(to_terms(row_offset).get(iterators[0], 0)) == 1


def _needs_halo(scop: Scop, arrays: Sequence[Buffer], row_offsets: dict[Buffer, list[tuple[str, int]]]) -> bool:
    """Return whether one of `arrays` is read at two row offsets. Otherwise plain fusion loses no parallelism."""
    writers = {array: {writer.name for writer in scop.get_writers(array)} for array in arrays}
    return any(
        len({row_offset for name, row_offset in row_offsets[array] if name not in writers[array]}) > 1
        for array in arrays
    )


def _find_initializers(scop: Scop, user: ScopStatement) -> list[ScopStatement]:
    """Return the statements outside the reduction loops of `user` that initialize its accumulators row by row."""
    stores = [access for access in user.accesses if access.operator and isinstance(access.array, Buffer)]
    return [
        initializer
        for store in stores
        for initializer in scop.get_writers(store.array)
        if len(initializer.accesses) == 1
        and _get_written_row(scop, initializer)
        and len(initializer.iterators) < len(user.iterators)
        if initializer.accesses[0].relation.range().is_subset(store.relation.range())
    ]


def _tile_pipeline(scop: Scop, arrays: Sequence[Buffer], machine: Machine, parallel: bool) -> Scop | None:
    users = {user.name: user for array in arrays for user in scop.users[array]}
    writers = {writer.name for array in arrays for writer in scop.get_writers(array)}
    users |= {
        initializer.name: initializer
        for user in users.values()
        if user.name not in writers
        for initializer in _find_initializers(scop, user)
    }
    rank = max(len(array.shape) - scop.temporaries[array] for array in arrays)
    size = {1: machine.tuning.strip_bytes // 2, 2: 2 * machine.tuning.square_tile}.get(rank, machine.tuning.square_tile)
    rows = {name: row for name, user in users.items() if name not in writers and (row := _get_written_row(scop, user))}
    common_loops = get_common_loops(*(scop.enclosing_loops[name] for name in users))
    if any(loop.name == WAVEFRONT_LOOP_NAME for loop in common_loops):
        return None
    try:
        scop = create_overlapped_tiles(scop, arrays, {name: row // size for name, row in rows.items()})
    except IllegalTransformError:
        return None
    common_loops = get_common_loops(*(scop.enclosing_loops[name] for name in users))
    siblings = common_loops[-1].body if common_loops else scop.tree
    user_indices = [k for k, node in enumerate(siblings) if not users.keys().isdisjoint(get_leaves([node]))]
    span = siblings[user_indices[0] : user_indices[-1] + 1]
    dependences = scop.get_uncarried_dependences(*span)
    edges = [(dep.source.name, dep.sink.name) for dep in drop_reductions(dependences)]
    order = find_sccs(get_leaves(span), [*edges, *((a, b) for a in users for b in users)])
    component_index = next(
        k for k, names in enumerate(order) if names[0] in users or not users.keys().isdisjoint(names)
    )
    if len(order[component_index]) > len(users) or any(map(is_pinned, restrict_tree(span, users))):
        return None
    body = map_tree(
        restrict_tree(span, users),
        lambda n: n.body if isinstance(n, ScheduleLoop) and TILE_ITERATOR in n.schedule.values() else (n,),
    )
    kind = LoopKind.PARALLEL if parallel else LoopKind.SERIAL
    nest = ScheduleLoop("block", dict.fromkeys(users, TILE_ITERATOR), body, kind, pinned=True)
    before, after = (
        {name for names in part for name in names} for part in (order[:component_index], order[component_index + 1 :])
    )
    new: ScheduleTree = (*restrict_tree(span, before), nest, *restrict_tree(span, after))
    if find_subtree_violation(scop, new, dependences):
        return None
    new = (*siblings[: user_indices[0]], *new, *siblings[user_indices[-1] + 1 :])
    tree = replace_node(scop.tree, common_loops[-1], (replace(common_loops[-1], body=new),)) if common_loops else new
    names = ", ".join(dict.fromkeys(get_base_name(array.name) for array in arrays))
    return scop.replace_tree(tree).add_remark(
        nest, "pipeline", f"overlapped tiles of {size} rows each compute their footprint of {names}"
    )
