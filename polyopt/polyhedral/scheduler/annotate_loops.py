"""Choose the loops to thread, to vectorize, and to unroll and jam."""

from dataclasses import replace

from polyopt.analysis.cost_model import is_math_call
from polyopt.analysis.isl_conversion import SET
from polyopt.ir import Buffer, LoopKind
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import Dependence, compute_minimum, filter_by_statements, filter_not_carried
from polyopt.polyhedral.legality import find_carried_dependence, find_carried_reductions, find_subtree_violation
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleNode, ScheduleTree, iter_loops
from polyopt.polyhedral.scheduler.stride_model import (
    NON_UNIT_STRIDE,
    UNIT_STRIDE,
    ZERO_STRIDE,
    collect_stride_pairs,
    get_grid_subscripts,
    get_innermost_iterator,
    is_tile_loop,
)
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.target import tuning


def annotate_cpu_loops(scop: Scop, *, parallel: bool = True) -> Scop:
    """Thread the outermost parallel loops if `parallel` is set, and vectorize the innermost ones.

    Existing annotations are kept.
    """

    def annotate_block(tree: ScheduleTree, dependences: list[Dependence], may_thread: bool) -> ScheduleTree:
        return tuple(annotate_node(node, dependences, may_thread) for node in tree)

    def annotate_node(loop: ScheduleNode, dependences: list[Dependence], may_thread: bool) -> ScheduleNode:
        if not isinstance(loop, ScheduleLoop) or loop.contraction:
            return loop
        dependences = filter_by_statements(dependences, loop.statements)
        kind = loop.kind
        if (
            kind is LoopKind.SERIAL
            and not loop.serial
            and (may_thread or loop.is_innermost)
            and not find_carried_dependence(scop, loop, dependences)
        ):
            if may_thread and not any(inner.is_threaded for inner in iter_loops(loop.body)):
                kind = LoopKind.PARALLEL
            elif loop.is_innermost and _is_vectorization_profitable(scop, loop):
                kind = LoopKind.VECTOR
        loop = replace(loop, kind=kind)
        inner_dependences = filter_not_carried(dependences, loop.schedule)
        may_thread = may_thread and (
            not loop.is_threaded or (not loop.pinned and _should_collapse(scop, loop, inner_dependences))
        )
        loop = replace(loop, body=annotate_block(loop.body, inner_dependences, may_thread))
        if loop.jam == 1 and not loop.pinned and _is_jam_profitable(scop, loop):
            jammed = replace(loop, jam=_choose_jam_factor(scop, loop))
            return loop if find_subtree_violation(scop, (jammed,), dependences) else jammed
        return loop

    return scop.replace_tree(annotate_block(scop.tree, scop.dependences, parallel))


def _is_vectorization_profitable(scop: Scop, loop: ScheduleLoop) -> bool:
    """Return whether to vectorize `loop`. In a skewed nest, gathers cost more than cheap vector arithmetic saves."""
    members = [scop.statements[name] for name in loop.statements]
    first, parent_loops = members[0], scop.enclosing_loops[members[0].name][-2:-1]
    skewed = any(len(to_terms(outer.schedule[first.name]).keys() & set(first.iterators)) > 1 for outer in parent_loops)
    is_expensive = any(is_math_call(name) for statement in members for name in statement.operations)
    return not any(statement.has_loops for statement in members) and (is_expensive or not skewed)


def _should_collapse(scop: Scop, loop: ScheduleLoop, dependences: list[Dependence]) -> bool:
    """Return whether to thread the only child of `loop` too, in case `loop` has a small trip count."""
    inner = loop.body[0]
    if len(loop.body) > 1 or not isinstance(inner, ScheduleLoop) or inner.is_innermost or is_tile_loop(scop, loop):
        return False
    return (
        not find_carried_dependence(scop, inner, dependences)
        and not find_carried_reductions(inner, dependences)
        and not _is_jam_profitable(scop, inner)
    )


def _is_jam_profitable(scop: Scop, loop: ScheduleLoop) -> bool:
    """Return whether the inner loops reuse data across iterations of `loop`, as a matrix-vector product does."""
    inner = [node for node in loop.body if isinstance(node, ScheduleLoop)]
    members = [scop.statements[name] for name in loop.statements]
    if not inner or not all(node.is_innermost for node in inner) or any(statement.has_loops for statement in members):
        return False
    if sum(statement.cost for statement in members) > tuning.MAX_JAM_BODY_COST or is_tile_loop(scop, loop):
        return False
    pairs = [(scop.statements[name], node) for node in inner for name in node.statements]
    if not all(_is_rectangular(statement, loop, node) for statement, node in pairs):
        return False
    for statement, node in pairs:
        iterators = [
            get_innermost_iterator(statement, nest_loop.schedule[statement.name]) for nest_loop in (loop, node)
        ]
        strides = collect_stride_pairs(scop, statement, *iterators)
        if loop.is_threaded and node.kind is not LoopKind.VECTOR and (UNIT_STRIDE, NON_UNIT_STRIDE) in strides:
            return False  # outer-loop vectorization applies instead
        if statement.accumulators and any(a == ZERO_STRIDE != b for a, b in strides):
            return True
        if any(
            [var in collect_variables(*a.index) for var in iterators] == [False, True] for a in statement.accumulators
        ):
            return True  # an expanded accumulator, whose private axes have no stride class
        if len(loop.body) == 1 and node.kind is LoopKind.VECTOR and _has_row_reuse(scop, statement, loop):
            return True
    return False


def _choose_jam_factor(scop: Scop, loop: ScheduleLoop) -> int:
    """Return the unroll-and-jam factor of `loop`. A short loop is unrolled fully, so that it has no remainder."""
    statement = scop.statements[loop.statements[0]]
    value = statement.space.to_pw_aff(loop.schedule[statement.name])
    trip_count = 1 - compute_minimum(statement.domain, value.neg()) - compute_minimum(statement.domain, value)
    return int(trip_count) if tuning.JAM_FACTOR < trip_count <= tuning.MAX_FULL_JAM_TRIP_COUNT else tuning.JAM_FACTOR


def _has_row_reuse(scop: Scop, statement: ScopStatement, loop: ScheduleLoop) -> bool:
    """Return whether `statement` is a 2-D stencil that reads adjacent rows along `loop`.

    Jammed copies of a 2-D stencil share most of their loads. Those of a 3-D stencil share too few.
    """
    row = get_innermost_iterator(statement, loop.schedule[statement.name])
    for array, accesses in statement.arrays.items():
        planes = [
            axes for access in accesses if not access.writes and len(axes := get_grid_subscripts(scop, access)) == 2
        ]
        if len({axes[0] for axes in planes if row in to_terms(axes[0])}) > 2 and not (
            isinstance(array, Buffer) and scop.temporaries.get(array)
        ):
            return True
    return False


def _is_rectangular(statement: ScopStatement, outer: ScheduleLoop, inner: ScheduleLoop) -> bool:
    """Return whether no constraint of `statement.domain` couples the iterators of `outer` and `inner`."""
    iterators = [get_innermost_iterator(statement, loop.schedule[statement.name]) for loop in (outer, inner)]
    positions = [statement.iterators.index(var) for var in iterators if var]
    constraints = (c for piece in statement.domain.compute_divs().get_basic_sets() for c in piece.get_constraints())
    return len(positions) == 2 and not any(all(c.involves_dims(SET, p, 1) for p in positions) for c in constraints)
