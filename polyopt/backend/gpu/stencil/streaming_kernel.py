"""Build the 2.5-D streaming kernel of a `StreamingPlan`: a block tiles a plane, and streams along the first axis.

A thread holds the recent values of its points in register queues, and passes them to neighboring threads through ring
buffers in shared memory. Inputs are prefetched several planes ahead, and only the last time level is stored.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import mul

from polyopt.backend.gpu.bands import unravel_index
from polyopt.backend.gpu.kernel_builder import KernelBuilder
from polyopt.backend.gpu.stencil.detect import GridBox, StencilOffset
from polyopt.backend.gpu.stencil.streaming_plan import StreamingPlan, StreamingStage, TimeLevel
from polyopt.backend.gpu.thread_coarsening import hoist_loads
from polyopt.ir import (
    I32,
    INT,
    TRUE,
    U32,
    ZERO,
    Assign,
    Block,
    Buffer,
    Expr,
    For,
    If,
    Load,
    Stmt,
    Type,
    Var,
    all_of,
    any_of,
    cast,
    const,
    op,
)
from polyopt.ir.gpu import THREAD_INDEX, Barrier
from polyopt.ir.traversal import collect_loads, collect_operands, substitute_block

_MAX_DISTANCE = 1 << 20
"""An upper bound on the number of planes that a block processes."""


@dataclass(frozen=True)
class StreamingTile:
    """The tuning parameters of a streaming kernel."""

    thread_shape: tuple[int, ...]
    """The number of threads along each axis of a plane."""
    coarsening_factor: int
    """The number of adjacent points (cells) per thread along the first of those axes."""
    prefetch_distance: int
    """The number of planes by which a load precedes its use: a power of two."""
    max_sweep_count: int
    """The largest profitable number of sweeps per launch."""
    min_resident_blocks: int
    """The number of blocks that should fit on a multiprocessor."""
    has_extra_slot: bool
    """Whether a ring buffer has a slot to write while the others are read, which saves a barrier."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.thread_shape[0] * self.coarsening_factor, *self.thread_shape[1:]

    def get_valid_shape(self, plan: StreamingPlan) -> list[int]:
        """Return the tile shape without the halos of `plan`: the region with valid results."""
        return [extent - low - high for extent, (low, high) in zip(self.shape, plan.halos, strict=True)]

    def get_ring_shape(self, level: TimeLevel) -> tuple[int, ...]:
        """Return the ring buffer shape for `level`: a power-of-two slot count (0 if unused), then the padded tile."""
        min_slot_count = level.shared_depth + 1 if self.has_extra_slot else level.shared_depth
        slot_count = 1 << (min_slot_count - 1).bit_length() if level.shared_depth else 0
        return slot_count, *(extent + 2 * level.radius for extent in self.shape)

    def get_unroll_factor(self, plan: StreamingPlan) -> int:
        """Return the number of planes per loop iteration, after which every ring buffer is at its first slot again."""
        return max(self.prefetch_distance, *(self.get_ring_shape(level)[0] for level in plan.levels))


@dataclass(frozen=True)
class LaunchTimeSteps:
    """The kernel parameters that differ between launches."""

    time_values: Sequence[Mapping[Expr, Expr]]
    """The value of the time loop's variable in each step."""
    count: Var
    """The number of steps to run: at least one."""
    is_final_launch: Var
    """False if another launch follows. It overwrites the plan's `dead_boxes`, so their stores are skipped."""


def _mask_load(condition: Expr, load: Expr) -> Expr:
    return op("select", condition, load, const(0, load.type))


class StreamingKernelBuilder:
    """Builds the code with which one block computes `output_box` and stores it into `output_arrays`.

    In every method, `phase` is the plane's index within the unrolled loop body, and `cell` is the index of one of the
    thread's points.
    """

    def __init__(
        self,
        plan: StreamingPlan,
        tile: StreamingTile,
        builder: KernelBuilder,
        steps: LaunchTimeSteps,
        output_box: GridBox,
        output_arrays: Mapping[Buffer, Buffer],
    ) -> None:
        self.plan, self.tile, self.builder, self.steps = plan, tile, builder, steps
        self.output_box, self.output_arrays = output_box, output_arrays
        self.cells, self.unroll_factor = range(tile.coarsening_factor), tile.get_unroll_factor(plan)
        self.prologue: list[Stmt] = []
        self._invariants: dict[Expr, Expr] = {}
        self.base_plane = builder.context.create_variable("base_plane", INT)
        first, *others = unravel_index(THREAD_INDEX, [const(extent) for extent in tile.thread_shape])
        self.thread_origin = [
            self._hoist_invariant("position", value) for value in (first * tile.coarsening_factor, *others)
        ]
        halos = max(v.warmup_planes - v.lag for v in plan.latest_levels.values()), *(low for low, _ in plan.halos)
        self.tile_origin = [start - halo for (start, _), halo in zip(output_box, halos, strict=True)]
        self.offsets = {array: self._allocate_offset(array) for array in plan.latest_levels}
        self.register_queues = {v: self._allocate_register_queue(v.array, v.register_depth + 1) for v in plan.levels}
        self.prefetch_queues = {
            v: self._allocate_register_queue(v.array, tile.prefetch_distance) for v in plan.initial_levels.values()
        }
        self.ring_buffers = {
            v: builder.allocate_shared("ring_buffer", v.array.type, *tile.get_ring_shape(v))
            for v in plan.levels
            if v.shared_depth
        }

    def _hoist_invariant(self, name_hint: str, value: Expr) -> Expr:
        """Compute the loop-invariant `value` once in the prologue, and return its result."""
        if value not in self._invariants:
            self._invariants[value] = self.builder.context.create_temporary(self.prologue, name_hint, value)
        return self._invariants[value]

    def _allocate_register(self, name_hint: str, type_: Type) -> Var:
        var = self.builder.context.create_variable(name_hint, type_)
        self.prologue.append(Assign(var, const(0, type_)))
        return var

    def _allocate_register_queue(self, array: Buffer, plane_count: int) -> list[list[Var]]:
        return [[self._allocate_register(array.name, array.type) for _ in self.cells] for _ in range(plane_count)]

    def _get_tile_coordinates(self, cell: int) -> list[Expr]:
        return [self.thread_origin[0] + cell, *self.thread_origin[1:]]

    def _get_grid_point(self, plane: Expr, cell: int) -> list[Expr]:
        """Return the grid coordinates of `cell` in `plane`, which is relative to the block's first plane."""
        return [a + b for a, b in zip(self.tile_origin, (plane, *self._get_tile_coordinates(cell)), strict=True)]

    def _build_box_condition(self, box: GridBox, plane: Expr, cell: int) -> Expr:
        """Return the condition that `cell` of `plane` is in `box`, as one 32-bit comparison per plane.

        A point whose in-plane coordinates are outside `box` gets an empty range of planes.
        """

        def clamp_distance(distance: Expr) -> Expr:
            return self._hoist_invariant(
                "end", cast(op("min", op("max", distance, -_MAX_DISTANCE), _MAX_DISTANCE), I32)
            )

        (first, stop), *in_plane_bounds = (
            [clamp_distance(bound - coordinate) for bound in bounds]
            for bounds, coordinate in zip(box, self.tile_origin, strict=True)
        )
        pairs = zip(
            (cast(coordinate, I32) for coordinate in self._get_tile_coordinates(cell)), in_plane_bounds, strict=True
        )
        in_bounds = all_of(
            *(
                comparison
                for coordinate, (low, high) in pairs
                for comparison in (op("le", low, coordinate), op("lt", coordinate, high))
            )
        )
        plane_count = self._hoist_invariant("slices", cast(op("select", in_bounds, op("max", stop - first, 0), 0), U32))
        return op("lt", cast(cast(plane, I32) - first, U32), plane_count)

    def _allocate_offset(self, array: Buffer) -> Var:
        """Return a variable for the linear offset in `array` of the thread's first point in `base_plane`."""
        index = self.plan.stencil.get_element(array, self._get_grid_point(ZERO, 0)).index
        offset = self.builder.context.create_variable("offset")
        self.prologue.append(Assign(offset, sum(map(mul, index, array.strides, strict=True), ZERO)))
        return offset

    def _get_subscripts(self, array: Buffer, plane_offset: int, cell: int) -> tuple[Expr, ...]:
        """Return subscripts whose last one is a linear offset into `array`, so that an address costs one addition."""
        displacement = self.builder.compute_on_host(
            "further", array.strides[0] * plane_offset + array.strides[1] * cell
        )
        return *[ZERO] * len(self.thread_origin), self.offsets[array] + displacement

    def _build_live_in_condition(self, array: Buffer, plane: Expr, cell: int) -> Expr:
        """Return the condition that a launch reads the initial value of `array` at `cell` of `plane`."""
        return (
            op("not", self._build_box_condition(self.plan.dead_boxes[array], plane, cell))
            if array in self.plan.dead_boxes
            else TRUE
        )

    def _prefetch_plane(self, level: TimeLevel, base_plane: Expr, phase: int) -> Iterator[Stmt]:
        array, stencil, plane = level.array, self.plan.stencil, base_plane + phase - level.lag
        for cell, var in enumerate(self.prefetch_queues[level][phase % self.tile.prefetch_distance]):
            is_needed = all_of(
                self._build_box_condition(stencil.get_array_box(array), plane, cell),
                self._build_live_in_condition(array, plane, cell),
            )
            yield Assign(var, _mask_load(is_needed, array[self._get_subscripts(array, phase - level.lag, cell)]))

    def _get_ring_element(self, level: TimeLevel, phase: int, cell: int, in_plane_offset: Sequence[int]) -> Load:
        coordinates = (
            coordinate + distance + level.radius
            for coordinate, distance in zip(self._get_tile_coordinates(cell), in_plane_offset, strict=True)
        )
        return self.ring_buffers[level][(phase % self.tile.get_ring_shape(level)[0], *coordinates)]

    def _read_input(self, stage: StreamingStage, array: Buffer, offset: StencilOffset, phase: int, cell: int) -> Expr:
        """Return the value of `array` at `offset` before `stage`: a register if possible, or a ring buffer element."""
        input_level, (plane_offset, *in_plane_offset) = stage.inputs[array], offset
        age = stage.outputs[0].lag - plane_offset - input_level.lag
        if (
            not any(in_plane_offset[1:])
            and cell + in_plane_offset[0] in self.cells
            and age <= input_level.register_depth
        ):
            return self.register_queues[input_level][age][cell + in_plane_offset[0]]
        return self._get_ring_element(input_level, phase - age, cell, in_plane_offset)

    def _compute_point(self, stage: StreamingStage, phase: int, cell: int) -> Iterator[Stmt]:
        """Yield the code of `stage` for one point.

        Operations are total, so code without global loads also runs outside the sweep's box, which saves a branch.
        """
        stencil = self.plan.stencil
        context = self.builder.context
        plane = self.base_plane + phase - stage.outputs[0].lag
        is_step_enabled = op("lt", stage.step, self.steps.count) if stage.step else TRUE
        active = all_of(is_step_enabled, self._build_box_condition(stage.sweep.box, plane, cell))
        zero_offset = (0,) * len(stencil.point)
        previous_values = {
            self.register_queues[v][0][cell]: self._read_input(stage, v.array, zero_offset, phase, cell)
            for v in stage.outputs
        }
        replacements = {
            load: self._read_input(stage, *access, phase, cell) for load, access in stage.sweep.reads.items()
        }
        replacements |= {
            stencil.get_element(v.array, stencil.point): self.register_queues[v][0][cell] for v in stage.outputs
        }
        replacements |= self.steps.time_values[stage.step]
        replacements.update(zip(stencil.point, self._get_grid_point(plane, cell), strict=True))
        hoisted_loads, body = hoist_loads(substitute_block(stage.sweep.body, replacements), context, frozenset())
        ring_buffers = set(self.ring_buffers.values())
        yield from (
            Assign(var, load if load.buffer in ring_buffers else _mask_load(active, load))
            for load, var in hoisted_loads.items()
        )
        yield from (Assign(var, previous_value) for var, previous_value in previous_values.items())
        if any(load.buffer not in ring_buffers for load in collect_loads(*collect_operands(body))):
            yield If(active, body)
        else:
            yield from (
                *body,
                *(
                    Assign(var, op("select", active, var, previous_value))
                    for var, previous_value in previous_values.items()
                ),
            )

    def _store_point(self, level: TimeLevel, phase: int, cell: int) -> Stmt:
        array, stencil, plane = level.array, self.plan.stencil, self.base_plane + phase - level.lag
        pairs = zip(self.output_box, stencil.get_array_box(array), strict=True)
        box = tuple((op("max", a[0], b[0]), op("min", a[1], b[1])) for a, b in pairs)
        is_needed = (
            any_of(self.steps.is_final_launch, self._build_live_in_condition(array, plane, cell))
            if array in self.plan.dead_boxes
            else TRUE
        )
        target = self.output_arrays[array][self._get_subscripts(array, phase - level.lag, cell)]
        return If(
            all_of(self._build_box_condition(box, plane, cell), is_needed),
            (Assign(target, self.register_queues[level][0][cell]),),
        )

    def _process_plane(self, phase: int) -> Iterator[Stmt]:
        for level, prefetch_queue in self.prefetch_queues.items():
            yield from map(
                Assign, self.register_queues[level][0], prefetch_queue[phase % self.tile.prefetch_distance], strict=True
            )
            yield from self._prefetch_plane(level, self.base_plane, phase + self.tile.prefetch_distance)
        for stage in self.plan.stages:
            for cell in self.cells:
                yield from self._compute_point(stage, phase, cell)
        yield from (
            self._store_point(level, phase, cell) for level in self.plan.latest_levels.values() for cell in self.cells
        )
        if not self.tile.has_extra_slot:
            yield Barrier()
        for level, register_queue in self.register_queues.items():
            for cell in self.cells if level.shared_depth else ():
                yield Assign(
                    self._get_ring_element(level, phase, cell, [0] * len(self.thread_origin)), register_queue[0][cell]
                )
            for age in range(level.register_depth, 0, -1):
                yield from map(Assign, register_queue[age], register_queue[age - 1], strict=True)
        yield Barrier()

    def build_body(self) -> Block:
        """Return the prologue, the initial prefetches, and the unrolled loop over planes."""
        initial_prefetches = [
            s
            for v in self.prefetch_queues
            for phase in range(self.tile.prefetch_distance)
            for s in self._prefetch_plane(v, ZERO, phase)
        ]
        loop_body = tuple(stmt for phase in range(self.unroll_factor) for stmt in self._process_plane(phase))
        loop_body += tuple(
            Assign(offset, offset + array.strides[0] * self.unroll_factor) for array, offset in self.offsets.items()
        )
        plane_count = (
            self.output_box[0][1] + max(level.lag for level in self.plan.latest_levels.values()) - self.tile_origin[0]
        )
        return (
            *self.prologue,
            *initial_prefetches,
            For(self.base_plane, ZERO, plane_count, loop_body, self.unroll_factor),
        )
