"""Detect the contractions in a scop, and schedule them for the register-tiled microkernel.

A contraction outside any dependence cycle is isolated whole. One that updates its own operands is first split into
panels or tiles, so that most of its instances are acyclic.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from polyopt.analysis.contraction import (
    ContractionDims,
    classify_contraction_dims,
    match_contraction_updates,
    uses_any_variable,
)
from polyopt.analysis.loop_parallelism import is_injective_access
from polyopt.ir import Buffer, Const, Load, Var
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import collect_loads
from polyopt.polyhedral.dependences import compute_minimum, drop_reductions, filter_not_carried
from polyopt.polyhedral.legality import find_subtree_violation
from polyopt.polyhedral.schedule_tree import (
    ScheduleLoop,
    create_tile_loop,
    get_leaves,
    iter_loops,
    replace_node,
    restrict_tree,
)
from polyopt.polyhedral.scheduler.contraction.blocked_factorization import block_factorization
from polyopt.polyhedral.scheduler.contraction.canonicalize import merge_complex_stores, rebase_iterators
from polyopt.polyhedral.scheduler.contraction.distribute import has_pinned_loop, is_polyhedron, isolate_contraction
from polyopt.polyhedral.scheduler.contraction.elimination_steps import (
    find_reachable_statements,
    insert_nest,
    is_always_at_least,
)
from polyopt.polyhedral.scheduler.contraction.fuse_consumers import fuse_contraction_consumers
from polyopt.polyhedral.scheduler.contraction.interval_dp import tile_interval_recurrence
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.target import tuning
from polyopt.target.cpu import Machine


def apply_contraction_tiling(scop: Scop, machine: Machine, parallel: bool = True) -> Scop:
    """Canonicalize and isolate each contraction in `scop`, then fuse contractions with their consumers."""
    for name in get_leaves(scop.tree):
        if name in scop.statements and (array := _find_accumulator(scop, name)):
            canonical = merge_complex_stores(scop, array)
            if name in canonical.statements:
                canonical = _rebase_nest(canonical, canonical.enclosing_loops[name][0])
                scop = _schedule_contraction(canonical, canonical.statements[name], machine, parallel) or scop
    return fuse_contraction_consumers(scop, machine)


def _find_accumulator(scop: Scop, name: str) -> Buffer | None:
    """Return the array that the statement `name` updates, if it may be a contraction and is not yet scheduled."""
    statement, path = scop.statements[name], scop.enclosing_loops[name]
    if len(path) < 2 or path[-1].pinned or any(loop.contraction for loop in path):
        return None
    updates = match_contraction_updates(statement.body)
    if updates and isinstance(updates[0].target, Load) and collect_loads(updates[0].operand):
        return updates[0].target.buffer
    return None


def _rebase_nest(scop: Scop, nest: ScheduleLoop) -> Scop:
    """Rebase the statements of `nest`, deepest first, because those determine how temporaries are indexed."""
    for name in sorted(nest.statements, key=lambda name: -len(scop.statements[name].iterators)):
        if not has_pinned_loop(scop.enclosing_loops[name]) and not scop.statements[name].has_loops:
            scop = rebase_iterators(scop, name)
    return scop


def isolate_acyclic_contractions(scop: Scop) -> Scop:
    """Isolate the contractions that need no panels and no temporary of higher rank than the arrays of their nest."""
    for name in get_leaves(scop.tree):
        path, update = scop.enclosing_loops[name], scop.statements[name]
        if has_pinned_loop(path) or not is_polyhedron(update.domain):
            continue
        for level, loop in enumerate(path):
            dims = find_tileable_dims(update, path[:level])
            if not dims or not (isolated := isolate_contraction(scop, update, loop, dims)):
                continue
            stores = (a for other in loop.statements for a in scop.statements[other].accesses if a.writes)
            rank = max((len(a.index) for a in stores if a.array not in scop.temporaries), default=0)
            result_rank = len((*dims.batch, *dims.rows, *dims.columns))
            if rank >= result_rank or not _is_temporary_expanded(scop, isolated, loop):
                scop = isolated
                break
    return scop


def find_tileable_dims(update: ScopStatement, enclosing: Sequence[ScheduleLoop]) -> ContractionDims | None:
    """Classify the iterators of `update` that the `enclosing` loops do not fix.

    Return None if `update` is not a contraction, or if a group of dimensions is known to be too short to tile.
    """
    updates = match_contraction_updates(update.body)
    if not updates or not isinstance(output := updates[0].target, Load) or not updates[0].may_reorder(update.math):
        return None
    fixed = {_get_loop_iterator(loop, update) for loop in enclosing}
    iterators = [var for var in update.iterators if var not in fixed]
    free = [var for var in iterators if uses_any_variable(output, [var])]
    if not is_injective_access(output, iterators) or not (
        dims := classify_contraction_dims(updates, iterators, free, [output])
    ):
        return None
    sizes = (
        reduce(float.__mul__, (_compute_extent(update, var) for var in group))
        for group in (dims.rows, dims.columns, dims.reduction)
    )
    return dims if all(size > tuning.MAX_UNTILED_TRIP_COUNT for size in sizes) else None


def _classify_triangular_gemv(update: ScopStatement, enclosing: Sequence[ScheduleLoop]) -> ContractionDims | None:
    """Return the dimensions of `update` if it is a triangular matrix-vector product, which has no column dimension."""
    (reduction,) = match_contraction_updates(update.body)[:1]
    outer_iterators = {_get_loop_iterator(loop, update) for loop in enclosing}
    iterators = [var for var in update.iterators if var not in outer_iterators]
    rows = tuple(var for var in iterators if uses_any_variable(reduction.target, [var]))
    reduction_dims = tuple(var for var in iterators if var not in rows)
    if enclosing or (len(rows), len(reduction_dims)) != (1, 1) or not reduction.may_reorder(update.math):
        return None
    (row,), (reduction_dim,) = rows, reduction_dims
    is_triangular = is_always_at_least(update, row, reduction_dim) or is_always_at_least(update, reduction_dim, row)
    return (
        ContractionDims((), rows, (), reduction_dims)
        if is_triangular and _compute_extent(update, *rows) > tuning.EXPANSION_TILE_ROWS
        else None
    )


def _get_loop_iterator(loop: ScheduleLoop, statement: ScopStatement) -> Var | None:
    """Return the iterator of `statement` that `loop` scans, or None if its schedule is not a function of just one."""
    atoms = [atom for atom in to_terms(loop.schedule[statement.name]) if not isinstance(atom, Const)]
    return atoms[0] if len(atoms) == 1 and isinstance(atoms[0], Var) else None


def _compute_extent(statement: ScopStatement, var: Var) -> float:
    return 1.0 - sum(compute_minimum(statement.domain, statement.space.to_pw_aff(value)) for value in (var, -var))


def _schedule_contraction(scop: Scop, update: ScopStatement, machine: Machine, parallel: bool) -> Scop | None:
    """Isolate or block `update` at the outermost enclosing loop that allows it. Return None if none does."""
    path = scop.enclosing_loops[update.name]
    for level, loop in enumerate(path):
        if any(inner.pinned for inner in path[level:]):
            continue
        dims = find_tileable_dims(update, path[:level])
        dims = dims or _classify_triangular_gemv(update, path[:level])
        if dims is None or not is_polyhedron(update.domain):
            continue
        dependences = drop_reductions(scop.get_uncarried_dependences(loop))
        successors = find_reachable_statements(dependences, update.name)
        predecessors = find_reachable_statements(dependences, update.name, backward=True)
        cycle = successors & predecessors
        if not cycle:
            return _isolate_with_bounded_memory(scop, update, loop, dims) if dims.columns else None
        contractions = {
            name: member_dims
            for name in loop.statements
            if name in cycle and (member_dims := find_tileable_dims(scop.statements[name], path[:level]))
        }
        contractions = contractions or {update.name: dims}
        has_multiple_reduction_dims = any(len(dims.reduction) > 1 for dims in contractions.values())
        if len(cycle) > tuning.MAX_FACTORIZATION_STATEMENTS or has_multiple_reduction_dims:
            continue
        if any(inner.pinned for inner in iter_loops([loop]) if not cycle.isdisjoint(inner.statements)):
            continue
        blocked = block_factorization(scop, loop, cycle, contractions, machine)
        if blocked := blocked or tile_interval_recurrence(scop, loop, cycle, contractions, machine, parallel):
            return reduce(_isolate_below_pinned_loops, blocked[1], blocked[0])
    return None


def _isolate_below_pinned_loops(scop: Scop, name: str) -> Scop:
    path = scop.enclosing_loops[name]
    level = max(position for position, loop in enumerate(path, 1) if loop.pinned)
    dims = find_tileable_dims(scop.statements[name], path[:level])
    return (dims and isolate_contraction(scop, scop.statements[name], path[level], dims)) or scop


def _isolate_with_bounded_memory(
    scop: Scop, update: ScopStatement, loop: ScheduleLoop, dims: ContractionDims
) -> Scop | None:
    """Isolate `update` at `loop` without unbounded array expansion.

    Distributing a loop expands its private arrays to one copy per iteration. In that case keep `loop`, or a tile loop
    for it, outside the contraction.
    """
    isolated = isolate_contraction(scop, update, loop, dims)
    if isolated is None or not _is_temporary_expanded(scop, isolated, loop):
        return isolated
    enclosing, var = (*scop.get_outer_loops(loop), loop), _get_loop_iterator(loop, update)
    inner_dims = find_tileable_dims(update, enclosing)
    if inner_dims and len(scop.enclosing_loops[update.name]) > len(enclosing):
        return _isolate_with_bounded_memory(scop, update, scop.enclosing_loops[update.name][len(enclosing)], inner_dims)
    if var in dims.reduction:
        return isolated
    rows = create_tile_loop(loop, tuning.EXPANSION_TILE_ROWS, (loop,))
    if (
        len(path := scop.enclosing_loops[update.name]) > len(enclosing)
        and _get_loop_iterator(path[len(enclosing)], update) not in dims.reduction
    ):
        inner = path[len(enclosing)]
        dependences = filter_not_carried(scop.get_uncarried_dependences(loop), rows.schedule)
        columns = replace(
            create_tile_loop(inner, tuning.EXPANSION_TILE_COLUMNS, restrict_tree((loop,), inner.statements)),
            serial=True,
        )
        body = insert_nest((loop,), columns, dependences)
        if _is_temporary_expanded(scop, isolated, inner) and not find_subtree_violation(scop, body, dependences):
            tiled = scop.replace_tree(replace_node(scop.tree, loop, (replace(rows, body=body),)))
            return isolate_contraction(tiled, update, tiled.enclosing_loops[update.name][len(enclosing) + 1], dims)
    return isolate_contraction(scop.replace_tree(replace_node(scop.tree, loop, (rows,))), update, loop, dims)


def _is_temporary_expanded(before: Scop, after: Scop, loop: ScheduleLoop) -> bool:
    """Return whether a temporary that is private to `loop` in `before` passes values between nests in `after`."""
    level = len(before.get_outer_loops(loop))
    for array, expanded_rank in before.temporaries.items():
        users = [user.name for user in before.users[array]]
        if (
            expanded_rank > level
            and set(users) <= set(loop.statements)
            and len({after.enclosing_loops[name][level] for name in users}) > 1
        ):
            return True
    return False
