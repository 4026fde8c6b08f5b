"""Temporal blocking with overlapped tiles: several time steps of a 2-D or 3-D stencil in one launch.

Blocks recompute their halos from the input arrays, so results go to separate output arrays. Launches come in pairs,
and the second swaps inputs and outputs.
"""

from dataclasses import replace

from polyopt.analysis.cost_model import estimate_block_cost
from polyopt.backend.gpu.bands import get_iteration_count, unravel_index
from polyopt.backend.gpu.kernel_builder import KernelBuilder
from polyopt.backend.gpu.stencil.detect import Stencil, detect_stencil
from polyopt.backend.gpu.stencil.streaming_kernel import LaunchTimeSteps, StreamingKernelBuilder, StreamingTile
from polyopt.backend.gpu.stencil.streaming_plan import StreamingPlan
from polyopt.ir import (
    BOOL,
    I32,
    INT,
    ONE,
    ZERO,
    Alloc,
    Assign,
    Block,
    Buffer,
    Expr,
    For,
    Var,
    all_of,
    any_of,
    cast,
    const,
    op,
)
from polyopt.ir.effects import Symbol
from polyopt.ir.expr import ceil_divide, make_max
from polyopt.ir.gpu import BLOCK_INDEX, GpuMappingError
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning

_TILES_BY_RANK = {
    2: StreamingTile(
        thread_shape=(128,),
        coarsening_factor=1,
        prefetch_distance=4,
        max_sweep_count=8,
        min_resident_blocks=6,
        has_extra_slot=True,
    ),
    3: StreamingTile(
        thread_shape=(8, 32),
        coarsening_factor=4,
        prefetch_distance=1,
        max_sweep_count=4,
        min_resident_blocks=2,
        has_extra_slot=False,
    ),
}


def _is_within_limits(plan: StreamingPlan, tile: StreamingTile, shared_bytes: int) -> bool:
    """Return whether `plan` meets the limits on redundant work, registers, `shared_bytes`, code size and latency."""
    queue_depths = [(v, v.register_depth) for v in plan.levels] + [
        (v, tile.prefetch_distance) for v in plan.initial_levels.values()
    ]
    valid_shape = tile.get_valid_shape(plan)
    return (
        min(valid_shape) > 0
        and 2 * math.prod(valid_shape) >= math.prod(tile.shape)
        and sum(plane_count * tile.coarsening_factor * v.array.type.bytes for v, plane_count in queue_depths)
        <= tuning.GPU_STENCIL_MAX_REGISTER_BYTES
        and sum(math.prod(tile.get_ring_shape(v)) * v.array.type.bytes for v in plan.levels) <= shared_bytes
        and sum(estimate_block_cost(stage.sweep.body) for stage in plan.stages) <= tuning.GPU_STENCIL_MAX_COST
        and max(abs(v.lag) + v.warmup_planes for v in plan.levels) <= tuning.GPU_STENCIL_MAX_PIPELINE_DEPTH
        and tile.get_unroll_factor(plan) <= tuning.GPU_STENCIL_MAX_UNROLL_FACTOR
    )


def _select_plan(stencil: Stencil, shared_bytes: int) -> tuple[StreamingPlan, StreamingTile]:
    """Return the plan with the most time steps that fit in `shared_bytes`, and its tile. It has at least two sweeps."""
    tile, sweep_count = _TILES_BY_RANK.get(len(stencil.point)), len(stencil.sweeps)
    if tile is None:
        raise GpuMappingError(f"temporal blocking does not support a grid of rank {len(stencil.point)}")
    min_step_count = 2 if sweep_count == 1 else 1
    max_step_count = max(tile.max_sweep_count // sweep_count, 1)
    for step_count in reversed(range(min_step_count, max_step_count + 1)):
        if _is_within_limits(plan := StreamingPlan(stencil, step_count), tile, shared_bytes):
            return plan, tile
    raise GpuMappingError("its time steps exceed the resource limits of temporal blocking")


def apply_temporal_blocking(loop: For, builder: KernelBuilder, remainder_start: Var) -> tuple[Block, int]:
    """Return host code for the leading iterations of the time `loop`, and the maximum number of sweeps per launch.

    The code advances `remainder_start` to the first iteration that it has not run.
    Raise `GpuMappingError` if `loop` is not a supported stencil.
    """
    context = builder.context
    plan, tile = _select_plan(detect_stencil(loop, context), builder.limits.tile_bytes)
    builder = replace(builder, thread_count=math.prod(tile.thread_shape), min_resident_blocks=tile.min_resident_blocks)
    boxes = [plan.stencil.get_array_box(array) for array in plan.latest_levels]
    sizes = [builder.compute_on_host("size", make_max(stop for _, stop in axis)) for axis in zip(*boxes, strict=True)]
    valid_shape, wave_size = tile.get_valid_shape(plan), tuning.GPU_MULTIPROCESSOR_COUNT * tile.min_resident_blocks
    tile_counts = [
        builder.compute_on_host("tile_count", ceil_divide(size, extent))
        for size, extent in zip(sizes[1:], valid_shape, strict=True)
    ]
    tiles_per_plane = math.prod(tile_counts, start=ONE)
    planes_per_block = _compute_planes_per_block(sizes[0], tiles_per_plane, wave_size, builder)
    task_count = builder.compute_on_host("task_count", ceil_divide(sizes[0], planes_per_block) * tiles_per_plane)

    output_arrays = {array: builder.create_array(array.name, array.type, *array.shape) for array in plan.latest_levels}
    time_values: list[dict[Expr, Expr]] = [
        {loop.var: remainder_start + step * loop.step} for step in range(plan.step_count)
    ]
    steps = LaunchTimeSteps(
        time_values, context.create_variable("step_count", I32), context.create_variable("is_last_launch", BOOL)
    )
    origins = [context.create_variable("tile_origin") for _ in sizes]
    tile_shape = [planes_per_block, *map(const, valid_shape)]
    tile_indices = unravel_index(BLOCK_INDEX, [ZERO, *tile_counts])
    origin_assignments = (
        Assign(origin, tile_index * extent)
        for origin, tile_index, extent in zip(origins, tile_indices, tile_shape, strict=True)
    )
    output_box = tuple((origin, origin + extent) for origin, extent in zip(origins, tile_shape, strict=True))
    kernel = builder.build_kernel(
        (
            *origin_assignments,
            *StreamingKernelBuilder(plan, tile, builder, steps, output_box, output_arrays).build_body(),
        )
    )

    trip_count = builder.compute_on_host("time_step_count", get_iteration_count(loop))
    round_index = context.create_variable("launch_index")
    round_count = builder.compute_on_host(
        "rounds", op("min", (trip_count - 1) // (2 * plan.step_count) + 1, trip_count // 2)
    )

    def build_launch(launch_index: Expr, replacements: dict[Symbol, Buffer]) -> Block:
        step_count = trip_count // (2 * round_count) + cast(op("lt", launch_index, trip_count % (2 * round_count)), INT)
        return (
            Assign(steps.count, cast(op("min", step_count, plan.step_count), I32)),
            Assign(steps.is_final_launch, op("eq", launch_index + 1, 2 * round_count)),
            builder.build_launch_statement(kernel, replacements),
            Assign(remainder_start, remainder_start + cast(steps.count, INT) * loop.step),
        )

    replacements: dict[Symbol, Buffer] = {a: b for pair in output_arrays.items() for a, b in (pair, pair[::-1])}
    launch_loop = For(
        round_index,
        ZERO,
        round_count,
        (*build_launch(2 * round_index, {}), *build_launch(2 * round_index + 1, replacements)),
    )
    point_count = math.prod(sizes, start=ONE)
    has_high_utilization = any_of(
        op("le", task_count, wave_size),
        op("le", task_count * planes_per_block * math.prod(valid_shape), 3 * point_count),
    )
    is_profitable = all_of(
        op("lt", 0, round_count), op("le", builder.limits.min_stencil_points, point_count), has_high_utilization
    )
    return builder.build_host_code(
        op("select", is_profitable, task_count, 0), *map(Alloc, output_arrays.values()), launch_loop
    ), len(plan.stages)


def _compute_planes_per_block(plane_count: Expr, tiles_per_plane: Expr, wave_size: int, builder: KernelBuilder) -> Expr:
    """Return a plane count per block for which the blocks fill whole waves of `wave_size` concurrent blocks."""
    wave_count = ceil_divide(
        ceil_divide(plane_count, tuning.GPU_STENCIL_PLANES_PER_BLOCK_RANGE[1]) * tiles_per_plane, wave_size
    )
    chunk_count = op("max", op("truncdiv", wave_count * wave_size, tiles_per_plane), 1)
    return builder.compute_on_host(
        "height", op("max", ceil_divide(plane_count, chunk_count), tuning.GPU_STENCIL_PLANES_PER_BLOCK_RANGE[0])
    )
