"""Plan several time steps of a stencil as one 2.5-D streaming pass, plane by plane along the first axis.

Each sweep defines a new time level of the arrays that it writes, which lags the levels that it reads by a few planes.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from polyopt.backend.gpu.stencil.detect import GridBox, Stencil, StencilOffset, StencilSweep
from polyopt.ir import Assign, Buffer


@dataclass(eq=False)
class TimeLevel:
    """The contents of `array` initially or after one sweep, and the buffering that its readers need."""

    array: Buffer
    lag: int
    """The number of planes by which its computation trails the streaming loop."""
    warmup_planes: int
    """The number of planes that the loop processes before this level is valid."""
    halos: tuple[tuple[int, int], ...]
    """For each axis of a plane, the number of invalid points at the low and high end of a tile."""
    register_depth: int = 0
    """The maximum age, in planes, at which a point reads its own values."""
    shared_depth: int = 0
    """The maximum age, in planes, at which neighboring points read them."""
    radius: int = 0
    """The maximum in-plane distance of those neighbors."""


@dataclass(frozen=True)
class StreamingStage:
    """One `sweep` in one time `step`, with the time levels that it reads and defines."""

    step: int
    sweep: StencilSweep
    inputs: Mapping[Buffer, TimeLevel]
    outputs: tuple[TimeLevel, ...]


def _get_read_delay(offset: StencilOffset) -> int:
    """Return the lag that a read at `offset` requires. An in-plane neighbor's value is available one plane later."""
    return offset[0] + 1 if any(offset[1:]) else offset[0]


class StreamingPlan:
    """The stages and time levels for `step_count` steps of `stencil`."""

    def __init__(self, stencil: Stencil, step_count: int) -> None:
        self.stencil, self.step_count = stencil, step_count
        self.stages: list[StreamingStage] = []
        self.initial_levels: dict[Buffer, TimeLevel] = {}
        self.latest_levels: dict[Buffer, TimeLevel] = {}
        self.dead_boxes: dict[Buffer, GridBox] = {}
        """The region of each array that the first step overwrites without reading it."""
        for step in range(step_count):
            for sweep in stencil.sweeps:
                self._add_stage(step, sweep)
        self.levels = [*self.initial_levels.values(), *(level for stage in self.stages for level in stage.outputs)]
        halos_by_axis = zip(*(level.halos for level in self.latest_levels.values()), strict=True)
        self.halos = [(max(low for low, _ in axis), max(high for _, high in axis)) for axis in halos_by_axis]

    def _add_stage(self, step: int, sweep: StencilSweep) -> None:
        zero_offset = (0,) * len(sweep.box)
        uses = [*sweep.reads.values(), *((array, zero_offset) for array in sweep.writes)]
        lag = max(
            (
                self.latest_levels[array].lag + _get_read_delay(offset)
                for array, offset in uses
                if array in self.latest_levels
            ),
            default=0,
        )
        for array in dict.fromkeys(array for array, _ in uses if array not in self.latest_levels):
            initial_lag = lag - max(_get_read_delay(offset) for other, offset in uses if other is array)
            self.initial_levels[array] = self.latest_levels[array] = TimeLevel(
                array, initial_lag, 0, ((0, 0),) * len(zero_offset[1:])
            )
            if self._is_write_only(sweep, array):
                self.dead_boxes[array] = sweep.box
        warmup_planes, halos = 0, ((0, 0),) * len(zero_offset[1:])
        for array, (plane_offset, *in_plane_offset) in uses:
            input_level = self.latest_levels[array]
            age = lag - plane_offset - input_level.lag
            warmup_planes = max(warmup_planes, input_level.warmup_planes + age)
            per_axis = zip(halos, input_level.halos, in_plane_offset, strict=True)
            halos = tuple(
                (max(low, input_low - distance), max(high, input_high + distance))
                for (low, high), (input_low, input_high), distance in per_axis
            )
            if any(in_plane_offset):
                input_level.shared_depth = max(input_level.shared_depth, age)
                input_level.radius = max(input_level.radius, *map(abs, in_plane_offset))
            else:
                input_level.register_depth = max(input_level.register_depth, age)
        outputs = tuple(TimeLevel(array, lag, warmup_planes, halos) for array in sweep.writes)
        self.stages.append(StreamingStage(step, sweep, dict(self.latest_levels), outputs))
        self.latest_levels |= {level.array: level for level in outputs}

    def _is_write_only(self, sweep: StencilSweep, array: Buffer) -> bool:
        """Return whether `sweep` stores to `array` unconditionally and never reads it."""
        element = self.stencil.get_element(array, self.stencil.point)
        is_stored = any(isinstance(stmt, Assign) and stmt.target is element for stmt in sweep.body)
        return is_stored and all(other is not array for other, _ in sweep.reads.values())
