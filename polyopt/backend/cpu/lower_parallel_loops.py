"""Decide how each parallel or vector loop runs: as tasks on threads, in vector lanes, or serially.

The decisions are made in one top-down traversal, because each depends on those for the enclosing loops: tasks do not
nest, a nest that is vectorized as a whole keeps its inner loops serial, and accumulators are promoted in the private
arrays of a task.

Afterward, each iteration of a threaded loop is one task, and no threaded loop carries a reduction. Each vector loop
has no checks, and is legal for `vectorize_reductions` if it is innermost, and otherwise for `vectorize_outer_loops`.
"""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import partial

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.cost_model import estimate_block_cost
from polyopt.analysis.liveness import compute_live_after, compute_live_after_body
from polyopt.analysis.loop_info import compute_trip_count, is_innermost
from polyopt.analysis.loop_parallelism import is_irregular_parallel_loop
from polyopt.backend.cpu import parallelize, stream_compaction
from polyopt.backend.cpu.vectorize import outer_loop, reductions
from polyopt.ir import Assign, Block, Check, Const, Expr, For, Function, If, LoopKind, Stmt, Var, op
from polyopt.ir.effects import get_effects
from polyopt.ir.remarks import emit_block_remark
from polyopt.ir.stmt import THREADED_KINDS
from polyopt.ir.traversal import collect_nodes, map_blocks, map_statements, walk_statements
from polyopt.target import tuning
from polyopt.target.cpu import Machine
from polyopt.transforms.checks.vector_loops import defer_vector_checks
from polyopt.transforms.pass_context import LoweringContext
from polyopt.transforms.promote_accumulators import promote_accumulators
from polyopt.transforms.unroll import unroll_fully


def lower_parallel_loops(function: Function, machine: Machine, *, parallel: bool = True) -> Function:
    """Return `function` with its annotated loops lowered for `machine`. Threads require `parallel`."""
    lowering = _LoopLowering(LoweringContext.from_function(function, machine), _find_thread_count_values(function.body))
    return replace(function, body=lowering.lower_block(function.body, function.live_out, may_thread=parallel))


def _find_thread_count_values(body: Block) -> frozenset[Expr]:
    """Return the thread count expression, and the scalars in `body` that are computed from it."""
    values: set[Expr] = {op("threads")}
    for stmt in walk_statements(body):
        if (
            isinstance(stmt, Assign)
            and isinstance(stmt.target, Var)
            and not values.isdisjoint(collect_nodes(stmt.value))
        ):
            values.add(stmt.target)
    return frozenset(values)


@dataclass(frozen=True)
class _LoopLowering:
    context: LoweringContext
    thread_count_values: Set[Expr]

    def lower_block(self, block: Block, live: frozenset[Var], *, may_thread: bool) -> Block:
        """Lower the loops in `block`. `live` holds the scalars that are live after it."""
        lowered: list[Stmt] = []
        for stmt, live_after in zip(block, compute_live_after(block, live), strict=True):
            lowered += self._lower_statement(stmt, compute_live_after_body(stmt, live_after), may_thread)
        return tuple(lowered)

    def _lower_children(self, stmt: Stmt, live: frozenset[Var], may_thread: bool) -> Stmt:
        return map_blocks(stmt, lambda inner: self.lower_block(inner, live, may_thread=may_thread))

    def _lower_statement(self, stmt: Stmt, live: frozenset[Var], may_thread: bool) -> Block:
        if isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL:
            if compaction := stream_compaction.parallelize_compaction(stmt, live, self.context):
                is_profitable, blocked_loops = compaction
                return (
                    If(
                        is_profitable,
                        self.lower_block(blocked_loops, live, may_thread=may_thread),
                        (stmt,),
                        location=stmt.location,
                    ),
                )
            ignores_thread_count = self.thread_count_values.isdisjoint(collect_nodes(stmt.stop))
            math_mode = self.context.function.math
            if ignores_thread_count and is_irregular_parallel_loop(stmt, math_mode, self.context.aliases):
                stmt = replace(stmt, kind=LoopKind.PARALLEL)
        if not isinstance(stmt, For) or stmt.kind in (LoopKind.SERIAL, LoopKind.UNROLLED):
            return (self._lower_children(stmt, live, may_thread),)
        if (
            stmt.kind in THREADED_KINDS
            and not stmt.reduces
            and self.thread_count_values & set(collect_nodes(stmt.stop))
        ):
            return (self._lower_children(stmt if may_thread else replace(stmt, kind=LoopKind.SERIAL), live, False),)
        stmt = replace(stmt, body=map_statements(stmt.body, partial(_unroll_short_loop, aliases=self.context.aliases)))
        prologue, loop, epilogue = promote_accumulators(
            stmt, self.context.function.math, self.context.aliases, self.context.name_generator
        )
        return (
            *prologue,
            *self._lower_annotated_loop(loop, live | get_effects(*epilogue).upward_exposed, may_thread),
            *epilogue,
        )

    def _lower_annotated_loop(self, loop: For, live: frozenset[Var], may_thread: bool) -> Block:
        """Make `loop` a loop over tasks, or else a vector loop, or else a serial loop."""
        if loop.kind in THREADED_KINDS and may_thread:
            tasks = parallelize.parallelize_loop(
                loop, live, self.context, lambda body: self.lower_block(body, live, may_thread=False)
            )
            if tasks is not None:
                return tasks
        prologue, deferred_loop, epilogue = defer_vector_checks(replace(loop, kind=LoopKind.VECTOR), self.context)
        if is_innermost(loop):
            rejection = reductions.find_inner_loop_rejection(deferred_loop, self.context)
        else:
            rejection = outer_loop.find_outer_loop_rejection(deferred_loop, live, self.context)
        if rejection is None:
            return *prologue, deferred_loop, *epilogue
        if not outer_loop.has_annotated_inner_loop(loop):
            emit_block_remark(loop.body, "vectors", f"none: {rejection}")
        if is_innermost(loop):
            return (replace(loop, kind=LoopKind.SERIAL, reduces=frozenset()),)
        return (self._lower_children(replace(loop, kind=LoopKind.SERIAL, reduces=frozenset()), live, may_thread),)


def _unroll_short_loop(stmt: Stmt, aliases: AliasAnalysis) -> Block:
    """Fully unroll `stmt` if it is a loop with a low trip count, so that the enclosing loop can be vectorized."""
    if (
        not isinstance(stmt, For)
        or not isinstance(trip_count := compute_trip_count(stmt), Const)
        or not is_innermost(stmt)
    ):
        return (stmt,)
    is_unrollable = all(isinstance(inner, Assign | If | Check) for inner in walk_statements(stmt.body))
    max_trip_count = (
        tuning.MAX_ANNOTATED_UNROLL_TRIP_COUNT if stmt.kind is LoopKind.UNROLLED else tuning.MAX_UNROLL_TRIP_COUNT
    )
    if (
        not is_unrollable
        or trip_count.value > max_trip_count
        or trip_count.value * estimate_block_cost(stmt.body) > tuning.MAX_UNROLLED_COST
    ):
        return (stmt,)
    unrolled = unroll_fully(stmt, aliases)
    return (stmt,) if unrolled is None else unrolled
