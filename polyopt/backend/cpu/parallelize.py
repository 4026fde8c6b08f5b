"""Partition a parallel loop into chunks. The chunk count is computed at run time.

for i in range(n):  # parallel              chunks = min(threads, n, 1 + work / thread_work)
    s += a[i]                               for chunk in range(chunks):  # parallel
                                                private = 0
                                                for i in range(<chunk bounds>): private += a[i]
                                                parts[chunk] = private
                                            for part in range(chunks): s += parts[part]
"""

from collections.abc import Callable, Set
from dataclasses import replace
from functools import reduce

from polyopt.analysis.cost_model import WorkEstimate
from polyopt.analysis.footprint import BoundingBox, compute_write_footprint
from polyopt.analysis.loop_info import compute_trip_count
from polyopt.analysis.loop_parallelism import find_carried_scalars
from polyopt.analysis.reductions import find_accumulators
from polyopt.backend.cpu.parallel_reduction import MAX_CHUNK_COUNT, ChunkPrivatizer
from polyopt.ir import (
    F64,
    INT,
    ONE,
    ZERO,
    Bind,
    Block,
    Buffer,
    Check,
    Const,
    Declare,
    Expr,
    For,
    LoopKind,
    Return,
    Stmt,
    Var,
    all_of,
    cast,
    const,
    op,
)
from polyopt.ir.effects import get_effects, is_invariant
from polyopt.ir.expr import ceil_divide, clamp_below, make_extremum
from polyopt.ir.names import get_base_name
from polyopt.ir.remarks import emit_block_remark
from polyopt.ir.stmt import TASK_KINDS, THREADED_KINDS
from polyopt.ir.traversal import (
    collect_loads,
    contains_statement,
    get_operands,
    has_loop_break,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.transforms.licm import hoist_allocations
from polyopt.transforms.pass_context import LoweringContext


def parallelize_loop(
    loop: For, live: Set[Var], context: LoweringContext, lower_body: Callable[[Block], Block]
) -> Block | None:
    """Return a threaded loop over chunks of `loop`, with its prologue and epilogue, or None if it must stay serial.

    `live` holds the scalars that are live after `loop`. `lower_body` lowers the body of a chunk.
    """
    reductions = find_carried_scalars(loop, context.function.math)
    body_effects = get_effects(*loop.body)
    array_reductions = _find_array_reductions(loop, context)
    if _prevents_outlining(loop):
        return _reject_loop(loop, "it has an early exit or rebinds an array")
    if reductions is None:
        return _reject_loop(loop, "a loop-carried scalar is not a reduction that may be reordered")
    if array_reductions is None:
        return _reject_loop(loop, "an array that it reduces into cannot be privatized")
    declared = {stmt.var for stmt in walk_statements(loop.body) if isinstance(stmt, Declare | For)}
    live_out = sorted((live & body_effects.writes) - declared - set(reductions.scalars), key=lambda var: var.name)
    if conditional := [var for var in live_out if var not in body_effects.killed]:
        name = get_base_name(conditional[0].name)
        return _reject_loop(loop, f"{name} is assigned conditionally and read after the loop")
    work, min_work = WorkEstimate(loop), context.machine.tuning.thread_work
    if isinstance(work.total, Const) and work.total.value < min_work:
        return _reject_loop(loop, f"its estimated work of {work.total.value:,.0f} additions is below {min_work:,}")

    prologue: list[Stmt] = []
    nest = _hoist_loop_start([loop] if live_out else _find_collapsible_nest(loop), prologue, context)
    loop_names = ", ".join(get_base_name(level.var.name) for level in nest)
    emit_block_remark(
        loop.body, "threads", f"over {loop_names}, if the estimated work is at least {min_work:,} additions"
    )
    trip_counts = [
        context.create_temporary(
            prologue, f"{get_base_name(level.var.name)}_count", clamp_below(compute_trip_count(level), 0)
        )
        for level in nest
    ]
    iteration_count = reduce(Expr.__mul__, trip_counts)
    boxes = {target: compute_write_footprint(loop, target) for target in array_reductions}
    is_imbalanced = work.is_imbalanced or loop.kind in TASK_KINDS
    is_dynamic = is_imbalanced and not array_reductions
    limits = [iteration_count, op("threads") * (tuning.CHUNKS_PER_THREAD if is_dynamic else 1)]
    if reductions.scalars:
        limits.append(const(MAX_CHUNK_COUNT))
    chunk_count = context.create_temporary(
        prologue, "chunk_count", _compute_chunk_count(work.total, limits, list(boxes.values()), is_dynamic, context)
    )
    chunk = context.create_variable("chunk")
    operators: list[tuple[Var | Buffer, str]] = [*reductions.reductions.items(), *array_reductions.items()]
    has_float_extremum = any(name.type.is_float and operator in ("min", "max") for name, operator in operators)
    has_ties = reductions.arg_reductions or has_float_extremum
    order_matters = has_ties or contains_statement(loop.body, Check)
    round_count = (
        tuning.CHUNKS_PER_THREAD if is_imbalanced and array_reductions and not order_matters and not live_out else 1
    )
    chunk_size = context.create_temporary(
        prologue, "chunk_size", _compute_chunk_size(iteration_count, chunk_count, round_count)
    )

    round_index, chunk_bounds = context.create_variable("round_index"), list[Stmt]()
    chunk_start = context.create_temporary(
        chunk_bounds, "chunk_start", (chunk + round_index * chunk_count if round_count > 1 else chunk) * chunk_size
    )
    chunk_stop = context.create_temporary(
        chunk_bounds, "chunk_stop", op("min", chunk_start + chunk_size, iteration_count)
    )
    allocations, body = hoist_allocations(
        (_slice_nest(nest, trip_counts, chunk_start, chunk_stop),), get_effects(loop).writes, context
    )
    body = (*chunk_bounds, *body)
    if round_count > 1:
        body = (For(round_index, ZERO, op("select", op("eq", chunk_count, 1), ONE, round_count), body),)

    privatizer = ChunkPrivatizer(context, chunk, chunk_count)
    body = privatizer.privatize_scalars(body, reductions)
    body = privatizer.privatize_live_out_scalars(
        body,
        live_out,
        all_of(op("lt", chunk_start, chunk_stop), op("eq", chunk_stop, iteration_count)),
        op("lt", 0, iteration_count),
    )
    for target, operator in array_reductions.items():
        body = privatizer.privatize_array(body, target, operator, boxes[target])
    task = (*privatizer.chunk_prologue, *allocations, *lower_body(body), *privatizer.chunk_epilogue)
    kind = LoopKind.DYNAMIC if is_dynamic else LoopKind.PARALLEL
    return (
        *prologue,
        *privatizer.loop_prologue,
        For(chunk, ZERO, chunk_count, task, kind=kind, location=loop.location),
        *privatizer.loop_epilogue,
    )


def _reject_loop(loop: For, reason: str) -> Block | None:
    emit_block_remark(loop.body, "threads", f"{get_base_name(loop.var.name)} is not parallelized: {reason}")
    return None


def _prevents_outlining(loop: For) -> bool:
    """Return whether `loop` exits early or rebinds a buffer, so that its iterations cannot become tasks."""
    return has_loop_break(loop.body) or contains_statement(loop.body, Return, Bind)


def _find_array_reductions(loop: For, context: LoweringContext) -> dict[Buffer, str] | None:
    """Map each array that `loop` reduces into to its operator. Return None if one cannot be privatized."""
    reduced_buffers = {name for name in loop.reduces if isinstance(name, Buffer)}
    unsupported = context.function.unaligned | context.aliases.may_alias_parameters
    operators = {
        name: updates[0].operator
        for name, updates in (find_accumulators(loop.body) if reduced_buffers else {}).items()
        if isinstance(name, Buffer) and name in reduced_buffers - unsupported
        if all(update.may_reorder(context.function.math) for update in updates)
    }
    return operators if len(operators) == len(reduced_buffers) else None


def _find_collapsible_nest(loop: For) -> list[For]:
    """Return `loop` and the parallel loops that form a rectangular nest with it. Short loops are left for unrolling."""
    nest = [loop]
    while len(nest) < tuning.MAX_COLLAPSE_DEPTH:
        match nest[-1].body:
            case (For() as inner,) if inner.kind in THREADED_KINDS and inner.reduces <= loop.reduces:
                trip_count = compute_trip_count(inner)
                has_invariant_bounds = all(
                    is_invariant(bound, loop) and not collect_loads(bound) for bound in get_operands(inner)
                )
                if (
                    has_invariant_bounds
                    and not (isinstance(trip_count, Const) and trip_count.value <= tuning.MAX_SHORT_PARALLEL_TRIP_COUNT)
                    and not _prevents_outlining(inner)
                ):
                    nest.append(inner)
                    continue
        break
    return nest


def _hoist_loop_start(nest: list[For], prologue: list[Stmt], context: LoweringContext) -> list[For]:
    """Return `nest` with a loop-invariant start, evaluated in `prologue` if necessary."""
    loop = nest[0]
    if is_invariant(loop.start, loop):
        return nest
    return [
        replace(loop, start=context.create_temporary(prologue, f"{get_base_name(loop.var.name)}_start", loop.start)),
        *nest[1:],
    ]


def _compute_chunk_count(
    work: Expr, limits: list[Expr], boxes: list[BoundingBox], is_dynamic: bool, context: LoweringContext
) -> Expr:
    """Return a chunk count, at most each of `limits`, for which `work` amortizes threads and the merging of `boxes`."""
    min_work = context.machine.tuning.thread_work
    profitable_count = work * const((tuning.CHUNKS_PER_THREAD / 4 if is_dynamic else 1) / max(min_work, 1), F64) + 1
    if boxes:
        element_cost = const(max(min_work, 1) / tuning.MERGED_ELEMENTS_PER_THREAD_START, F64)
        merge_cost = sum((cast(box.size, F64) for box in boxes), const(1, F64)) * element_cost
        profitable_count = op("min", profitable_count, op("sqrt", op("div", work, merge_cost)) * 2)
    count = make_extremum("min", [cast(op("min", profitable_count, 1e9), INT), *limits])
    return op("select", op("lt", work, float(min_work)), ONE, op("max", count, 1))


def _compute_chunk_size(iteration_count: Expr, chunk_count: Expr, round_count: int) -> Expr:
    """Return the iterations per chunk and round. Large chunks are rounded up to a cache-line boundary."""
    total_chunk_count = chunk_count * round_count
    unaligned_size = ceil_divide(iteration_count, total_chunk_count)
    aligned_size = op(
        "select",
        op("lt", unaligned_size, tuning.CHUNK_ALIGNMENT * tuning.MAX_SHORT_PARALLEL_TRIP_COUNT),
        unaligned_size,
        (unaligned_size + (tuning.CHUNK_ALIGNMENT - 1)) // tuning.CHUNK_ALIGNMENT * tuning.CHUNK_ALIGNMENT,
    )
    return op("select", op("eq", chunk_count, 1), iteration_count, aligned_size)


def _slice_nest(nest: list[For], trip_counts: list[Expr], first: Expr, last: Expr) -> For:
    """Return the iterations of the rectangular `nest` whose row-major indices are in `range(first, last)`."""
    loop, stride = nest[0], reduce(Expr.__mul__, trip_counts[1:], ONE)
    if len(nest) == 1:
        return replace(loop, start=loop.start + first * loop.step, stop=loop.start + last * loop.step)
    row_offset = (loop.var - loop.start) * (1 if loop.step > 0 else -1) // abs(loop.step) * stride
    inner = _slice_nest(
        nest[1:], trip_counts[1:], op("max", first - row_offset, 0), op("min", last - row_offset, stride)
    )
    start = op("select", op("eq", first, 0), ZERO, op("truncdiv", first, stride))
    stop = op("select", op("eq", last, trip_counts[0] * stride), trip_counts[0], ceil_divide(last, stride))
    bounds = loop.start + start * loop.step, loop.start + stop * loop.step
    return replace(loop, start=bounds[0], stop=bounds[1], body=(inner,), kind=LoopKind.SERIAL)
