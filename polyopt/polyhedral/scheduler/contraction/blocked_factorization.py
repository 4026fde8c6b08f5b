"""Block a contraction that updates its own operands, as in LU, Cholesky or a triangular solve, into panels.

Each instance is assigned an elimination step: the row or column whose elimination it belongs to. A panel is a range of
steps, and a line is a row or column of the off-diagonal block.

    for each panel:
        the updates whose reduction index is outside the panel     # nearly all the work; an ordinary contraction
        all other instances in the diagonal block
        all other instances in the off-diagonal block              # independent lines

The splits are derived heuristically from the domains, and the legality check accepts or rejects them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import islpy as isl

from polyopt.analysis.contraction import ContractionDims, uses_any_variable
from polyopt.errors import IllegalTransformError
from polyopt.ir import TRUE, ZERO, Expr, LoopKind, Var, op
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dataflow import has_live_instances
from polyopt.polyhedral.dependences import Dependence, drop_reductions, filter_by_statements, filter_not_carried
from polyopt.polyhedral.legality import find_subtree_violation
from polyopt.polyhedral.primitives.inline_contract import commit_schedule
from polyopt.polyhedral.primitives.stage_memory import stage_accesses
from polyopt.polyhedral.schedule_tree import (
    ScheduleLoop,
    ScheduleNode,
    ScheduleTree,
    create_tile_loop,
    get_leaves,
    iter_loops,
    map_tree,
    replace_node,
    restrict_tree,
    sink_loop,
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
from polyopt.polyhedral.scheduler.stride_model import UNIT_STRIDE, classify_stride
from polyopt.polyhedral.scop import Scop, record_transform
from polyopt.polyhedral.statement import MemoryAccess, ScopStatement
from polyopt.support.graph import find_sccs
from polyopt.target import tuning
from polyopt.target.cpu import Machine


def block_factorization(
    scop: Scop,
    loop: ScheduleLoop,
    cycle: Collection[str],
    contractions: Mapping[str, ContractionDims],
    machine: Machine,
) -> tuple[Scop, list[str]] | None:
    """Schedule the statements of `cycle`, a dependence cycle in `loop`, by panels.

    Return the new scop and the names of the updates that became acyclic contractions, or None if no blocking is legal.
    """
    level = len(scop.get_outer_loops(loop))
    limits = {name: list(_find_bounding_iterators(scop.statements[name], dims)) for name, dims in contractions.items()}
    limits = {name: result for name, result in limits.items() if result}
    if not limits:
        return None
    first, dims = next(iter(contractions.items()))
    width = compute_panel_width(scop.statements[first], machine) * (1 if dims.columns else tuning.GEMV_PANEL_FACTOR)

    # Split an update whose reduction is bounded by min(row, column) into one update per bound.
    pieces = {
        name: _split_by_bound(scop.statements[name], contractions[name].reduction[0], result)
        for name, result in limits.items()
    }
    split_scop, names = split_statements(scop, {name: parts for name, parts in pieces.items() if len(parts) > 1})
    reduction_iterators = {new: contractions[name].reduction[0] for name in limits for new in names.get(name, [name])}
    bound_iterators = {
        new: var for name in limits for new, var in zip(names.get(name, [name]), limits[name], strict=True)
    }
    members = [new for name in loop.statements if name in cycle for new in names.get(name, [name])]
    dependences = filter_by_statements(
        drop_reductions(split_scop.get_uncarried_dependences(split_scop.enclosing_loops[members[0]][level])), members
    )
    # If updates cannot be deferred, as in Gram-Schmidt, panels still keep a block of columns in cache.
    for step_iterators, deferred in ((bound_iterators, reduction_iterators), (reduction_iterators, {})):
        steps = find_elimination_steps(
            split_scop, members, {name: [var] for name, var in step_iterators.items()}, dependences, {}
        )
        if steps and (result := _build_panel_schedule(split_scop, level, steps, deferred, width)):
            return result
    return None


def _find_bounding_iterators(update: ScopStatement, dims: ContractionDims) -> Iterator[Var]:
    """Yield the row and column iterators of `update` that bound its reduction iterator most tightly."""
    reduction_iterator, free = dims.reduction[0], (*dims.rows, *dims.columns)
    sides = {
        sign: [var for var in free if is_always_at_least(update, var * sign, reduction_iterator * sign)]
        for sign in (1, -1)
    }
    for sign, bounding in sides.items():
        if not sides[-sign]:
            yield from (
                a
                for a in bounding
                if not any(is_always_at_least(update, a * sign, b * sign) for b in bounding if b is not a)
            )


def _split_by_bound(update: ScopStatement, reduction_iterator: Var, limits: Sequence[Var]) -> list[isl.Set]:
    """Partition the domain of `update` by which of `limits` is the tightest bound on `reduction_iterator`."""
    if len(limits) == 1:
        return [update.domain]
    sign = 1 if is_always_at_least(update, limits[0], reduction_iterator) else -1
    parts, remainder = [], update.domain
    for position, limit in enumerate(limits):
        parts.append(remainder)
        for other in limits[position + 1 :]:
            parts[-1] &= update.space.to_set(op("le", limit * sign, other * sign))
        remainder = remainder.subtract(parts[-1]).coalesce()
    return parts


def _build_panel_schedule(
    scop: Scop, level: int, steps: EliminationSteps, reduction_iterators: Mapping[str, Var], width: int
) -> tuple[Scop, list[str]] | None:
    """Replace the loop at depth `level` by a loop over panels of `width` steps. Return None if that is illegal.

    `reduction_iterators` has an entry for each update whose instances outside the panel are to become a contraction.
    """
    enclosing = scop.enclosing_loops[next(iter(steps))]
    line_by_statement = {
        name: _find_line_iterator(scop, name, enclosing[:level], step, reduction_iterators.get(name))
        for name, step in steps.items()
    }
    triangular = {
        n: v
        for n, v in line_by_statement.items()
        if v and is_always_at_least(scop.statements[n], v * get_step_direction(steps[n]), steps[n])
    }
    line_by_statement = {name: triangular.get(name) for name in line_by_statement} if triangular else line_by_statement
    parts = {
        name: _partition_domain(
            scop.statements[name], steps[name], reduction_iterators.get(name), line_by_statement[name], width
        )
        for name in steps
    }
    scop, names = split_statements(scop, {name: list(named_parts.values()) for name, named_parts in parts.items()})
    kinds = {new: kind for name in parts for new, kind in zip(names[name], parts[name], strict=True)}
    line_iterators = {new: var for name in parts for new in names[name] if (var := line_by_statement[name])}
    loop = scop.enclosing_loops[next(iter(kinds))][level]
    schedule = {new: step // width for name, step in steps.items() for new in names[name]}
    dependences = scop.get_uncarried_dependences(loop)
    panel_dependences = filter_not_carried(filter_by_statements(dependences, kinds), schedule)

    def get_statements(kind: str) -> list[str]:
        return [name for name in loop.statements if kinds.get(name) == kind]

    def distribute_statements(kind: str) -> ScheduleTree:
        return tuple(node for name in get_statements(kind) for node in restrict_tree((loop,), [name]))

    diagonal_nests = _schedule_diagonal_block(
        scop,
        restrict_tree((loop,), get_statements("diagonal")),
        line_iterators,
        filter_by_statements(panel_dependences, get_statements("diagonal")),
    )
    edges = [
        (dep.source.name, dep.sink.name)
        for dep in drop_reductions(filter_by_statements(panel_dependences, get_statements("off_diagonal")))
    ]
    groups = find_sccs(get_statements("off_diagonal"), [*edges, *((b, a) for a, b in edges)])
    off_diagonal_nests = [
        _schedule_off_diagonal_block(scop, restrict_tree((loop,), group), line_iterators) for group in groups
    ]
    panels = ScheduleLoop(
        "panel",
        schedule,
        (*distribute_statements("earlier"), *diagonal_nests, *off_diagonal_nests, *distribute_statements("later")),
        pinned=True,
    )
    tree = insert_nest((loop,), panels, dependences)
    trailing_updates = [*get_statements("earlier"), *get_statements("later")]
    if not (off_diagonal_nests or trailing_updates) or find_subtree_violation(scop, tree, dependences):
        return None
    reason = "most of the work is a contraction" if trailing_updates else "each block stays in cache for a whole panel"
    result = scop.replace_tree(replace_node(scop.tree, loop, tree))
    for nest in off_diagonal_nests:
        if not trailing_updates or not _is_contiguous(scop, nest.statements, line_iterators):
            result = stage_panel_lines(result, nest.statements, level + 2, line_iterators)
    return result.add_remark(
        panels, "panels", f"is blocked into panels of width {width}, so that {reason}"
    ), trailing_updates


def _find_line_iterator(
    scop: Scop, name: str, enclosing: Sequence[ScheduleLoop], step: Expr, reduction_iterator: Var | None
) -> Var | None:
    """Return the iterator that indexes the off-diagonal lines: one that starts at `step`, or else a free one."""
    statement, sign = scop.statements[name], get_step_direction(step)
    excluded = {reduction_iterator, *collect_variables(step, *(loop.schedule[name] for loop in enclosing))}
    candidates = [var for var in statement.iterators if var not in excluded]
    triangular = (var for var in candidates if is_always_at_least(statement, var * sign, step))
    written = collect_variables(*(index for access in statement.accesses if access.writes for index in access.index))
    return next(triangular, None) or next((var for var in reversed(written) if var in candidates), None)


def _partition_domain(
    statement: ScopStatement, step: Expr, reduction_iterator: Var | None, line_iterator: Var | None, width: int
) -> dict[str, isl.Set]:
    """Partition the domain of `statement`, and omit the empty parts.

    The parts `"earlier"` and `"later"` have their reduction index in another panel. The other instances are
    `"diagonal"` or `"off_diagonal"`.
    """
    space, remainder, parts = statement.space, statement.domain, {}
    sign = get_step_direction(step)
    start = step // width * width
    if reduction_iterator is not None:
        before = is_always_at_least(statement, step, reduction_iterator * sign)
        outside = (
            op("lt", reduction_iterator * sign, start) if before else op("le", start + width, reduction_iterator * sign)
        )
        parts["earlier" if before else "later"] = remainder & space.to_set(outside)
        remainder &= space.to_set(op("not", outside))
    if line_iterator is not None:
        off_diagonal = (
            op("le", start + width, line_iterator * sign)
            if is_always_at_least(statement, line_iterator * sign, step)
            else TRUE
        )
        parts["off_diagonal"] = remainder & space.to_set(off_diagonal)
        remainder &= space.to_set(op("not", off_diagonal))
    return {kind: part for kind, part in {**parts, "diagonal": remainder}.items() if not part.is_empty()}


def _is_line_loop(scop: Scop, loop: ScheduleLoop, line_iterators: Mapping[str, Var]) -> bool:
    """Return whether the line iterator is the only iterator that `loop` adds to its enclosing loops."""

    def get_new_iterators(name: str) -> set[Var]:
        values = [outer.schedule[name] for outer in scop.enclosing_loops[name]]
        outer_values = values[: values.index(loop.schedule[name])]
        return set(collect_variables(loop.schedule[name])) - set(collect_variables(*outer_values))

    return all(get_new_iterators(name) == {line_iterators.get(name)} for name in loop.statements)


def _is_contiguous(scop: Scop, names: Iterable[str], line_iterators: Mapping[str, Var]) -> bool:
    return all(
        classify_stride(scop, access, line_iterators[name]) <= UNIT_STRIDE
        for name in names
        for access in scop.statements[name].accesses
    )


def _schedule_diagonal_block(
    scop: Scop, tree: ScheduleTree, line_iterators: Mapping[str, Var], dependences: list[Dependence]
) -> ScheduleTree:
    """Run `tree` on one thread in source order, but move loops over contiguous lines innermost if that is legal."""

    def sink_line_loop(node: ScheduleNode) -> ScheduleTree:
        if not isinstance(node, ScheduleLoop):
            return (node,)
        if _is_line_loop(scop, node, line_iterators) and _is_contiguous(scop, node.statements, line_iterators):
            return sink_loop(replace(node, body=()), node.body)
        return (node,)

    sunk = map_tree(tree, sink_line_loop)
    body = pin_innermost_loops(tree if find_subtree_violation(scop, sunk, dependences) else sunk)
    return (
        (ScheduleLoop("diagonal", dict.fromkeys(get_leaves(tree), ZERO), body, LoopKind.PARALLEL, pinned=True),)
        if tree
        else ()
    )


def _schedule_off_diagonal_block(scop: Scop, tree: ScheduleTree, line_iterators: Mapping[str, Var]) -> ScheduleLoop:
    """Tile `tree` by its independent lines, so that threads get tiles and vector lanes get lines."""
    names = get_leaves(tree)
    line = ScheduleLoop(
        get_base_name(line_iterators[names[0]].name),
        {name: line_iterators[name] for name in names},
        tree,
        LoopKind.VECTOR,
    )
    body = map_tree(
        tree,
        lambda node: (
            node.body if isinstance(node, ScheduleLoop) and _is_line_loop(scop, node, line_iterators) else (node,)
        ),
    )

    def jam_reduction_loop(node: ScheduleNode) -> ScheduleTree:
        """Unroll and jam a reduction loop, so that several updates share one load and store of the accumulators."""
        if isinstance(node, str) or len(list(iter_loops([node]))) != 2 or len(node.statements) > 1:
            return (node,)
        (name,) = node.statements
        accumulators = [access.reference for access in scop.statements[name].accesses if access.operator]
        return (
            replace(node, jam=tuning.JAM_FACTOR)
            if accumulators and not uses_any_variable(accumulators[0], collect_variables(node.schedule[name]))
            else node,
        )

    tile_size = (
        tuning.PANEL_CONTIGUOUS_TILE_SIZE
        if _is_contiguous(scop, names, line_iterators)
        else tuning.PANEL_STRIDED_TILE_SIZE
    )
    return replace(
        create_tile_loop(line, tile_size, pin_innermost_loops(map_tree(sink_loop(line, body), jam_reduction_loop))),
        pinned=True,
    )


@record_transform
def stage_panel_lines(scop: Scop, names: Sequence[str], depth: int, line_iterators: Mapping[str, Var]) -> Scop:
    """Stage the lines that the statements `names` write, inside their `depth` outer loops.

    Code generation then stores the lines of a tile contiguously, which also avoids false sharing between threads.
    """

    def is_on_line(user: ScopStatement, access: MemoryAccess) -> bool:
        return user.name in line_iterators and uses_any_variable(access.reference, [line_iterators[user.name]])

    for array in dict.fromkeys(a.array for name in names for a in scop.statements[name].accesses if a.writes):
        with suppress(IllegalTransformError):
            before = commit_schedule(scop)
            scop = stage_accesses(before, array, before.enclosing_loops[names[0]][:depth], "accumulate", is_on_line)
            *_, copy_out = (statement for name, statement in scop.statements.items() if name not in before.statements)
            if array in scop.temporaries and not has_live_instances(scop, copy_out):
                scop = scop.remove_statements([copy_out.name])
    return scop
