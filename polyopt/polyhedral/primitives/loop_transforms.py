"""Primitives that only reorder instances. Each pins the loops that it changes; the caller checks legality."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyopt.errors import IllegalTransformError
from polyopt.ir import ZERO, Expr, LoopKind, op
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import collect_variables, substitute_expr
from polyopt.polyhedral.legality import find_violation
from polyopt.polyhedral.name_resolution import LoopRef, make_unique_name
from polyopt.polyhedral.primitives.inline_contract import split_statement
from polyopt.polyhedral.schedule_syntax import parse_schedule_expr
from polyopt.polyhedral.schedule_tree import (
    WAVEFRONT_LOOP_NAME,
    ScheduleLoop,
    ScheduleNode,
    ScheduleTree,
    create_tile_loop,
    create_wavefront_loop,
    get_leaves,
    iter_loops,
    map_tree,
    replace_node,
    restrict_tree,
)
from polyopt.polyhedral.scop import Scop

_MAX_WAVEFRONT_WEIGHT = 4


def pin_loop(loop: ScheduleLoop, **changes: Any) -> ScheduleLoop:
    """Return `loop`, pinned and with the fields in `changes` replaced."""
    return replace(loop, **{"pinned": True, **changes})


def replace_loop(scop: Scop, old: ScheduleLoop, new: Iterable[ScheduleNode]) -> Scop:
    """Replace the loop `old` by the nodes `new`.

    An affected contraction loses its annotation, because the contraction generator would reorder its loops.
    """
    affected = set(old.statements)

    def clear_contraction(node: ScheduleNode) -> ScheduleTree:
        changed = isinstance(node, ScheduleLoop) and node.contraction and not affected.isdisjoint(node.statements)
        return (pin_loop(node, contraction=None) if isinstance(node, ScheduleLoop) and changed else node,)

    return scop.replace_tree(map_tree(replace_node(scop.tree, old, tuple(new)), clear_contraction))


def annotate_loop(scop: Scop, loop_ref: LoopRef, **changes: Any) -> Scop:
    """Pin the loop at `loop_ref` and replace the fields in `changes`."""
    loop = loop_ref.get_loop(scop)
    return replace_loop(scop, loop, [pin_loop(loop, **changes)])


def _map_loop_schedule(scop: Scop, loop_ref: LoopRef, transform: Callable[[str, Expr], Expr], **changes: Any) -> Scop:
    loop = loop_ref.get_loop(scop)
    return annotate_loop(
        scop, loop_ref, schedule={name: transform(name, loop.schedule[name]) for name in loop.statements}, **changes
    )


def _transform_band(
    scop: Scop, loop_refs: Sequence[LoopRef], transform: Callable[[list[ScheduleLoop]], list[ScheduleLoop]]
) -> Scop:
    """Apply `transform` to the loops from the outermost to the innermost of `loop_refs`, as a perfect nest.

    Statements outside the innermost loop are distributed into copies of their loops, before or after that nest.
    """
    innermost = max(loop_refs, key=lambda loop_ref: loop_ref.depth)
    outermost_depth = min(loop_ref.depth for loop_ref in loop_refs)
    band = list(innermost.get_path(scop)[outermost_depth:])
    order, inner = band[0].statements, band[-1].statements
    before, after = order[: order.index(inner[0])], order[order.index(inner[-1]) + 1 :]
    nest = band[-1].body
    for loop in reversed(transform(band)):
        nest = (pin_loop(loop, schedule={name: loop.schedule[name] for name in inner}, body=nest),)
    return replace_loop(scop, band[0], (*restrict_tree((band[0],), before), *nest, *restrict_tree((band[0],), after)))


def interchange_loops(scop: Scop, a: LoopRef, b: LoopRef) -> Scop:
    """Interchange the nested loops `a` and `b`."""
    return _transform_band(scop, (a, b), lambda band: [band[-1], *band[1:-1], band[0]])


def tile_loops(scop: Scop, sizes: Mapping[LoopRef, int]) -> Scop:
    """Tile the nested loops in `sizes`. If the outermost loop is threaded, the outermost tile loop takes its kind."""
    by_loop = {loop_ref.get_loop(scop): size for loop_ref, size in sizes.items()}
    first = min(sizes, key=lambda loop_ref: loop_ref.depth)
    used_names = [loop.name for loop in (*first.get_path(scop), *iter_loops([first.get_loop(scop)]))]

    def tile_band(band: list[ScheduleLoop]) -> list[ScheduleLoop]:
        outer: list[ScheduleLoop] = []
        for loop in filter(by_loop.__contains__, band):
            tile_loop = create_tile_loop(loop, by_loop[loop], ())
            outer.append(
                replace(
                    tile_loop, name=make_unique_name(tile_loop.name, (*used_names, *(other.name for other in outer)))
                )
            )
        if band[0].is_threaded:
            return [replace(outer[0], kind=band[0].kind), *outer[1:], replace(band[0], kind=LoopKind.SERIAL), *band[1:]]
        return [*outer, *band]

    return _transform_band(scop, list(sizes), tile_band)


def skew_loop(scop: Scop, loop_ref: LoopRef, by: LoopRef, factor: int) -> Scop:
    """Add `factor` times the schedule of the loop `by` to the schedule of `loop_ref`."""
    loop, other = loop_ref.get_loop(scop), by.get_loop(scop)
    schedule = {
        name: loop.schedule[name] + other.schedule[name] * factor
        for name in loop.statements
        if name in other.statements
    }
    if by.depth < loop_ref.depth:
        return annotate_loop(scop, loop_ref, schedule=schedule)
    return _transform_band(scop, (loop_ref, by), lambda band: [replace(band[0], schedule=schedule), *band[1:]])


def shift_loop(scop: Scop, loop_ref: LoopRef, by: int, only: Collection[str] | None = None) -> Scop:
    """Delay the statements `only`, or all statements, by `by` iterations of `loop_ref`."""
    loop = loop_ref.get_loop(scop)
    if outside := [name for name in only or () if name not in loop.statements]:
        raise IllegalTransformError(
            f"{outside[0]} is not inside {loop.name}, which contains {', '.join(loop.statements)}"
        )
    return _map_loop_schedule(scop, loop_ref, lambda name, value: value + by if only is None or name in only else value)


def reverse_loop(scop: Scop, loop_ref: LoopRef) -> Scop:
    """Reverse the iteration order of `loop_ref`."""
    return _map_loop_schedule(scop, loop_ref, lambda _, value: -value)


def skew_to_wavefront(scop: Scop, loop_refs: Sequence[LoopRef]) -> Scop:
    """Replace the outermost of `loop_refs` by a weighted sum of all of them, and parallelize the next one.

    The outermost loop gets the smallest weight that is legal, and the others get weight 1.
    """
    first, *others = (loop_ref.get_loop(scop) for loop_ref in sorted(loop_refs, key=lambda loop_ref: loop_ref.depth))
    name = make_unique_name(
        WAVEFRONT_LOOP_NAME, (loop.name for loop in (*scop.get_outer_loops(first), *iter_loops([first])))
    )

    def apply_weight(weight: int) -> Scop:
        def skew_band(band: list[ScheduleLoop]) -> list[ScheduleLoop]:
            terms = [(first.schedule, weight), *((loop.schedule, 1) for loop in others)]
            wavefront = create_wavefront_loop(terms, band[-1].body)
            inner_loops = (replace(loop, kind=LoopKind.PARALLEL) if loop is others[0] else loop for loop in band[1:])
            return [replace(wavefront, name=name), *inner_loops]

        return _transform_band(scop, loop_refs, skew_band)

    trials = map(apply_weight, range(1, _MAX_WAVEFRONT_WEIGHT + 1))
    return next((trial for trial in trials if not find_violation(trial)), None) or apply_weight(1)


def fuse_loops(scop: Scop, loop_refs: Sequence[LoopRef]) -> Scop:
    """Fuse the sibling loops `loop_refs`. Nodes between them follow the result if that is legal, or else precede it."""
    enclosing = loop_refs[0].get_path(scop)[:-1]
    siblings = enclosing[-1].body if enclosing else scop.tree
    selected = [loop_ref.get_loop(scop) for loop_ref in loop_refs]
    members = [node for node in siblings if isinstance(node, ScheduleLoop) and node in selected]
    schedule = {name: loop.schedule[name] for loop in members for name in loop.statements}
    kind = members[0].kind if all(loop.kind is members[0].kind for loop in members) else LoopKind.SERIAL
    fused = ScheduleLoop(
        selected[0].name, schedule, tuple(node for loop in members for node in loop.body), kind, pinned=True
    )

    def fuse_at(anchor: ScheduleLoop) -> Scop:
        new = tuple(fused if node is anchor else node for node in siblings if node is anchor or node not in members)
        return (
            replace_loop(scop, enclosing[-1], [replace(enclosing[-1], body=new)])
            if enclosing
            else scop.replace_tree(new)
        )

    early, late = fuse_at(members[0]), fuse_at(members[-1])
    return late if find_violation(early) and not find_violation(late) else early


def distribute_loop(scop: Scop, loop_ref: LoopRef, groups: Sequence[Sequence[str]] = ()) -> Scop:
    """Distribute `loop_ref` over `groups` of statement names; by default, over the nodes of its body."""
    loop = loop_ref.get_loop(scop)
    groups = groups or [get_leaves([node]) for node in loop.body]
    if sorted(name for group in groups for name in group) != sorted(loop.statements):
        raise IllegalTransformError(f"the groups must name each of {', '.join(loop.statements)} once")
    if len(groups) < 2:
        suggestion = "; distribute its inner loop first, or pass the groups" if len(loop.statements) > 1 else ""
        raise IllegalTransformError(f"cannot distribute {loop.name}: its body has only one node{suggestion}")
    return replace_loop(scop, loop, (node for group in groups for node in restrict_tree((pin_loop(loop),), group)))


def get_loop_direction(scop: Scop, loop: ScheduleLoop) -> int:
    """Return -1 if `loop` is printed as counting down, so that its variable is its negated schedule; else 1."""
    return -1 if all(scop.statements[name].is_decreasing(loop.schedule[name]) for name in loop.statements) else 1


def split_loop_range(scop: Scop, loop_ref: LoopRef, at: str) -> Scop:
    """Move the iterations of `loop_ref` from `at` onward to a second loop. `at` may use sizes and outer loops."""
    *enclosing, loop = loop_ref.get_path(scop)
    sign, later = get_loop_direction(scop, loop), []
    signs = {outer_loop: get_loop_direction(scop, outer_loop) for outer_loop in enclosing}
    for name in loop.statements:
        statement = scop.statements[name]
        outer = {outer_loop.name: outer_loop.schedule[name] * signs[outer_loop] for outer_loop in enclosing}
        split_point = parse_schedule_expr(scop, statement, at, outer)
        outer_atoms = dict.fromkeys(
            (atom for value in outer.values() for atom in to_terms(value) if collect_variables(atom)), ZERO
        )
        if not set(collect_variables(substitute_expr(split_point, outer_atoms))).isdisjoint(statement.iterators):
            raise IllegalTransformError(
                f"cannot split {loop.name} at {at}: the split point may use only sizes and enclosing loops"
            )
        scop, new = split_statement(
            scop, name, [statement.space.to_set(op("le", split_point * sign, loop.schedule[name]))]
        )
        later += new
    combined = scop.enclosing_loops[later[0]][loop_ref.depth] if later else None
    if combined is None or len(later) == len(combined.statements):
        raise IllegalTransformError(
            f"cannot split {loop.name} at {at}: all its iterations are on one side of the split point"
        )
    return distribute_loop(
        scop, LoopRef(later[0], loop_ref.depth), [[s for s in combined.statements if s not in later], later]
    )


def unroll_loop(scop: Scop, loop_ref: LoopRef, factor: int) -> Scop:
    """Unroll `loop_ref` by `factor`.

    An outer loop is strip-mined and the C compiler unrolls the point loop, so that inner loops are not jammed.
    """
    loop = loop_ref.get_loop(scop)
    if loop.is_innermost:
        return annotate_loop(scop, loop_ref, jam=factor)
    tiled = tile_loops(scop, {loop_ref: factor})
    return annotate_loop(tiled, loop_ref._replace(depth=loop_ref.depth + 1), kind=LoopKind.UNROLLED, jam=1)


def mark_vector_loop(scop: Scop, loop_ref: LoopRef) -> Scop:
    """Annotate `loop_ref` as a vector loop. A threaded innermost loop keeps its kind, since it is vectorized too."""
    loop = loop_ref.get_loop(scop)
    return annotate_loop(scop, loop_ref, kind=loop.kind if loop.is_threaded and loop.is_innermost else LoopKind.VECTOR)
