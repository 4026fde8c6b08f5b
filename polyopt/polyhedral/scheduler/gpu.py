"""Automatic scheduling for GPUs, which maximizes parallelism and prefers extra loads to extra kernel launches."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from polyopt.ir import Buffer, LoopKind, Op
from polyopt.ir.expr import to_terms
from polyopt.polyhedral.dependences import Dependence, filter_by_statements, filter_not_carried
from polyopt.polyhedral.legality import find_carried_dependence, find_carried_reductions, find_subtree_violation
from polyopt.polyhedral.schedule_tree import (
    ScheduleLoop,
    ScheduleNode,
    ScheduleTree,
    create_wavefront_loop,
    is_pinned,
    iter_loops,
    replace_node,
)
from polyopt.polyhedral.scheduler.fuse_permute import fuse_and_permute_loops
from polyopt.polyhedral.scheduler.inlining import InliningCandidate, inline_temporaries
from polyopt.polyhedral.scop import Scop
from polyopt.target import tuning


def may_be_stencil(scop: Scop) -> bool:
    """Return whether `scop` may be a 2-D or 3-D stencil for temporal blocking, where copies between sweeps are free."""
    accesses = [access for statement in scop.statements.values() for access in statement.accesses]
    is_linear = all(
        not isinstance(atom, Op) for access in accesses for index in access.index for atom in to_terms(index)
    )
    ranks = (len(a.index) - scop.temporaries.get(a.array, 0) for a in accesses if isinstance(a.array, Buffer))
    return is_linear and max(ranks, default=0) in (2, 3)


def annotate_gpu_loops(scop: Scop) -> Scop:
    """Annotate every serial loop of `scop` as parallel where that is legal."""

    def annotate_node(node: ScheduleNode, dependences: list[Dependence]) -> ScheduleNode:
        if not isinstance(node, ScheduleLoop):
            return node
        dependences = filter_by_statements(dependences, node.statements)
        is_parallel = node.kind is LoopKind.SERIAL and not find_carried_dependence(scop, node, dependences)
        inner_dependences = filter_not_carried(dependences, node.schedule)
        body = tuple(annotate_node(inner, inner_dependences) for inner in node.body)
        return replace(node, kind=LoopKind.PARALLEL if is_parallel else node.kind, body=body)

    return scop.replace_tree(tuple(annotate_node(node, scop.dependences) for node in scop.tree))


def inline_producers(scop: Scop) -> Scop:
    """Inline the cheap temporaries whose reads are injective, so that a pipeline becomes one kernel."""
    return inline_temporaries(scop, list(reversed(scop.users)), _is_cheaper_than_a_launch)


def _is_cheaper_than_a_launch(scop: Scop, candidate: InliningCandidate) -> bool:
    outermost_loops = (loop for user in scop.users[candidate.array] for loop in scop.enclosing_loops[user.name][:1])
    return (
        bool(candidate.array.shape)
        and not any(map(is_pinned, outermost_loops))
        and candidate.recomputation_count * candidate.writer.cost <= tuning.GPU_MAX_RECOMPUTE_COST
        and candidate.operation_count <= tuning.GPU_MAX_INLINED_OPERATIONS
        and candidate.has_injective_reads
    )


def _is_fully_parallel(scop: Scop, loop: ScheduleLoop, dependences: list[Dependence]) -> bool:
    return not find_carried_dependence(scop, loop, dependences) and not find_carried_reductions(
        loop, filter_by_statements(dependences, loop.statements)
    )


def permute_or_skew(scop: Scop) -> Scop:
    """Fuse and permute the loops of `scop`, and skew into wavefronts the nests that no permutation makes parallel."""
    permuted = fuse_and_permute_loops(scop)
    serial_statements = _find_serial_statements(permuted)
    if not serial_statements or not _find_serial_statements(scop):
        return scop if serial_statements else permuted
    for start in (scop, permuted):
        skewed = start
        for band in _find_bands(start.tree, serial_statements):
            skewed = next(filter(None, (_skew_band(skewed, band[first:]) for first in range(len(band) - 1))), skewed)
        if skewed is not start:
            return fuse_and_permute_loops(skewed)
    return permuted


def _find_serial_statements(scop: Scop) -> set[str]:
    deep = {name: path for name, path in scop.enclosing_loops.items() if len(path) > 1}
    return {name for name, path in deep.items() if not any(_has_useful_parallelism(scop, loop) for loop in path)}


def _has_useful_parallelism(scop: Scop, loop: ScheduleLoop) -> bool:
    """Return whether `loop` is parallel and is not a reduction inside two loops, which is too short to fill a GPU."""
    dependences = scop.get_uncarried_dependences(loop)
    return not find_carried_dependence(scop, loop, dependences) and (
        len(scop.get_outer_loops(loop)) < 2 or not find_carried_reductions(loop, dependences)
    )


def _find_bands(tree: ScheduleTree, names: set[str]) -> Iterator[list[ScheduleLoop]]:
    """Yield the outermost unpinned perfect nests around any of `names`, each limited to its three inner loops."""
    for node in tree:
        if isinstance(node, ScheduleLoop) and not names.isdisjoint(node.statements) and not node.contraction:
            band = [node]
            while len(band[-1].body) == 1 and isinstance(inner := band[-1].body[0], ScheduleLoop):
                band.append(inner)
            if len(band) > 1 and not is_pinned(node):
                yield band[-3:]
            else:
                yield from _find_bands(band[-1].body, names)


def _skew_band(scop: Scop, band: list[ScheduleLoop]) -> Scop | None:
    """Skew `band` by Lamport's hyperplane method, or return None if no slope is legal.

    In each hyperplane the outer loops are parallel, and they determine the innermost iterator.
    """
    if band[0] not in iter_loops(scop.tree):
        return None
    names, dependences = band[0].statements, scop.get_uncarried_dependences(band[0])
    if any(
        expanded_rank and set(names) & {user.name for user in scop.users[array]} and array.shape[expanded_rank:]
        for array, expanded_rank in scop.temporaries.items()
    ):
        return None
    for slopes in sorted(itertools.product(tuning.GPU_WAVEFRONT_SLOPES, repeat=len(band) - 1), key=sum):
        terms = [(loop.schedule, slope) for loop, slope in zip(band, (*slopes, 1), strict=True)]
        body = (replace(band[-1], pinned=True),)
        for loop in reversed(band[:-1]):
            body = (replace(loop, body=body, kind=LoopKind.PARALLEL, pinned=True),)
        wave = create_wavefront_loop(terms, body)
        if not find_subtree_violation(scop, (wave,), dependences):
            text = f"{', '.join(loop.name for loop in band)} run in wavefronts"
            return scop.replace_tree(replace_node(scop.tree, band[0], (wave,))).add_remark(wave, "wavefront", text)
    return None


def hoist_parallel_loops(scop: Scop) -> Scop:
    """Interchange serial loops with their parallel children where legal, so that one launch runs all iterations."""

    def visit_node(node: ScheduleNode, dependences: list[Dependence]) -> ScheduleNode:
        if not isinstance(node, ScheduleLoop) or node.contraction:
            return node
        dependences = filter_by_statements(dependences, node.statements)
        inner = [child for child in node.body if isinstance(child, ScheduleLoop)]
        if len(inner) == len(node.body) and not is_pinned(node) and find_carried_dependence(scop, node, dependences):
            schedule = {name: child.schedule[name] for child in inner for name in child.statements}
            serial_loop = replace(node, body=tuple(grandchild for child in inner for grandchild in child.body))
            swapped = ScheduleLoop(inner[0].name, schedule, (serial_loop,))
            if _is_fully_parallel(scop, swapped, dependences) and not find_subtree_violation(
                scop, (swapped,), dependences
            ):
                node = swapped
        inner_dependences = filter_not_carried(dependences, node.schedule)
        return replace(node, body=tuple(visit_node(child, inner_dependences) for child in node.body))

    return scop.replace_tree(tuple(visit_node(node, scop.dependences) for node in scop.tree))
