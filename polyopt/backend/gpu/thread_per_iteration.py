"""Map each iteration of a band to a thread.

A block processes a tile whose extents are powers of two, which the host computes from the trip counts. Adjacent threads
run adjacent iterations of the innermost loop, and compute their indices with shifts and masks only.
"""

from collections.abc import Sequence

from polyopt.analysis.contraction import is_loop_free
from polyopt.analysis.cost_model import estimate_block_cost
from polyopt.backend.gpu.bands import (
    ParallelBand,
    assign_induction_variables,
    find_scalar_reductions,
    get_iteration_count,
    make_updates_atomic,
    unravel_index,
)
from polyopt.backend.gpu.kernel_builder import KernelBuilder
from polyopt.backend.gpu.thread_coarsening import coarsen_iterations, is_memory_bound
from polyopt.ir import I32, INT, ONE, TRUE, ZERO, Assign, Block, Expr, For, If, Var, all_of, cast, const, op
from polyopt.ir.effects import collect_symbols
from polyopt.ir.expr import ceil_divide
from polyopt.ir.gpu import THREAD_INDEX
from polyopt.ir.traversal import collect_loads, collect_operands, substitute_expr
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning

THREAD_COUNT = 256


def map_iterations_to_threads(band: ParallelBand, builder: KernelBuilder, live: frozenset[Var]) -> Block:
    """Return host code that distributes the iterations of `band` over threads. `live` holds the scalars read later."""
    context = builder.context
    reductions = find_scalar_reductions(band, live)
    body = builder.serialize_for_thread(make_updates_atomic(band.body, band.reduction_arrays))
    band = _strip_mine_for_reuse(ParallelBand(band.loops, body), builder) or ParallelBand(band.loops, body)
    body, should_coarsen = band.body, is_memory_bound(band.body)
    coarsening_factor = tuning.GPU_COARSENING_FACTOR if should_coarsen else 1
    sizes = [builder.compute_on_host(f"{loop.var.name}_count", get_iteration_count(loop)) for loop in band.loops]
    loops = [
        For(loop.var, builder.compute_on_host("start", loop.start), loop.stop, (), loop.step) for loop in band.loops
    ]
    log2_extents = _compute_log2_tile_extents(
        sizes, (builder.thread_count * coarsening_factor).bit_length() - 1, builder
    )
    tile_extents = [builder.compute_on_host("tile_extent", op("shl", 1, log2_extent)) for log2_extent in log2_extents]
    tile_counts = [
        builder.compute_on_host("tile_count", ceil_divide(size, extent))
        for size, extent in zip(sizes, tile_extents, strict=True)
    ]
    task_count = builder.compute_on_host("task_count", math.prod(tile_counts, start=ONE))

    task, coarsening_index = context.create_variable("tile"), context.create_variable("coarsening_index")
    origins = [context.create_variable("tile_origin") for _ in loops]
    flat_index = THREAD_INDEX + coarsening_index * builder.thread_count
    indices = []
    for axis, origin in enumerate(origins):
        shift, mask = (
            builder.compute_on_host("log2_extent", cast(value, I32))
            for value in (sum(log2_extents[axis + 1 :], ZERO), tile_extents[axis] - 1)
        )
        tile_offset = cast(op("and", op("shr", cast(flat_index, I32), shift), mask), INT)
        indices.append(origin + (tile_offset if len(origins) > 1 else flat_index))
    iteration_body = (*assign_induction_variables(loops, indices), *body)
    in_bounds = all_of(*(op("lt", index, size) for index, size in zip(indices, sizes, strict=True)))
    tile_body: Block = (For(coarsening_index, ZERO, const(coarsening_factor), (If(in_bounds, iteration_body),)),)
    if should_coarsen:
        is_full_tile = all_of(
            *(op("le", c + extent, size) for c, extent, size in zip(origins, tile_extents, sizes, strict=True))
        )
        values = {loop.var: loop.start + index * loop.step for loop, index in zip(loops, indices, strict=True)}
        iterations = [
            (TRUE, {var: substitute_expr(v, {coarsening_index: const(n)}) for var, v in values.items()})
            for n in range(coarsening_factor)
        ]
        tile_body = (If(is_full_tile, coarsen_iterations(body, iterations, context, band.reduction_arrays), tile_body),)
    origin_assignments = (
        Assign(c, index * extent)
        for c, index, extent in zip(origins, unravel_index(task, tile_counts), tile_extents, strict=True)
    )
    return builder.build_task_launch(task, task_count, (*origin_assignments, *tile_body), reductions)


def _strip_mine_for_reuse(band: ParallelBand, builder: KernelBuilder) -> ParallelBand | None:
    """Strip-mine the outer loop of `band` with the most load reuse, one strip per thread, or return None."""
    accesses = set(collect_loads(*collect_operands(band.body)))

    def count_reused_loads(loop: For) -> int:
        shifted_loads = (
            substitute_expr(load, {loop.var: loop.var + distance * loop.step})
            for load in accesses
            for distance in (1, 2)
        )
        return sum(1 for load in shifted_loads if load in accesses and loop.var in collect_symbols(load))

    loop = max(band.loops[:-1], key=count_reused_loads, default=None)
    if (
        not loop
        or not count_reused_loads(loop)
        or not is_loop_free(band.body)
        or estimate_block_cost(band.body) > tuning.GPU_MAX_STRIP_COST
    ):
        return None
    context = builder.context
    start = builder.compute_on_host("start", loop.start)
    trip_count = builder.compute_on_host("count", get_iteration_count(loop))
    strip_index = context.create_variable("strip")
    first, stop = start + strip_index * (tuning.GPU_STRIP_LENGTH * loop.step), start + trip_count * loop.step
    full_strip = coarsen_iterations(
        band.body,
        [(TRUE, {loop.var: first + n * loop.step}) for n in range(tuning.GPU_STRIP_LENGTH)],
        context,
        band.reduction_arrays,
    )
    body = If(
        op("le", (strip_index + 1) * tuning.GPU_STRIP_LENGTH, trip_count),
        full_strip,
        (For(loop.var, first, stop, band.body, loop.step),),
    )
    strip_loop = For(strip_index, ZERO, ceil_divide(trip_count, tuning.GPU_STRIP_LENGTH), ())
    return ParallelBand(tuple(strip_loop if band_loop is loop else band_loop for band_loop in band.loops), (body,))


def _compute_log2_tile_extents(sizes: Sequence[Expr], log2_tile_size: int, builder: KernelBuilder) -> list[Expr]:
    """Return the base-2 logarithms of the tile extents for the trip counts `sizes`. They sum to `log2_tile_size`.

    Inner loops get as many bits as they can use, and the outermost loop gets the remainder.
    """
    log2_extents: list[Expr] = []
    log2_sizes = (
        [builder.compute_on_host("log2_extent", _build_ceil_log2(size, log2_tile_size)) for size in sizes]
        if len(sizes) > 1
        else []
    )
    for axis in range(len(sizes) - 1, 0, -1):
        remaining_bits = (
            log2_tile_size - sum(log2_extents, ZERO)
            if log2_extents
            else op("max", tuning.GPU_LOG2_ROW_LENGTH, log2_tile_size - sum(log2_sizes[:-1], ZERO))
        )
        log2_extents.insert(0, builder.compute_on_host("log2_extent", op("min", log2_sizes[axis], remaining_bits)))
    return [log2_tile_size - sum(log2_extents, ZERO), *log2_extents]


def _build_ceil_log2(size: Expr, maximum: int) -> Expr:
    """Return an expression for the base-2 logarithm of `size`, rounded up and limited to `maximum`."""
    return sum((cast(op("lt", 1 << power, size), INT) for power in range(maximum)), ZERO)
