"""`Target`: what a pipeline compiles for, and the options of its passes."""

from dataclasses import dataclass, replace

from polyopt.options import Options, TargetName
from polyopt.polyhedral.astgen.generate_loops import InstrumentationHook, keep_block
from polyopt.target.cpu import Machine
from polyopt.target.tuning import GpuLimits
from polyopt.toolchain import compile_c

DEFAULT_GPU_LIMITS = GpuLimits()
_OPENCL_TILE_BYTES = 31 << 10
"""OpenCL guarantees 32 KiB of local memory, part of which is used by alignment padding and the driver."""


@dataclass(frozen=True)
class Target:
    """The second argument of every pass. `name` selects the pipeline."""

    cpu: Machine | None = None
    """None selects the host, which is probed only if a pass reads `machine`."""
    name: TargetName = "cpu"
    parallel: bool = True
    """Whether CPU code may use threads."""
    standalone: bool = False
    """Whether the code runs without polyopt's runtime, as the output of `polyopt export` and `polyopt opt` does."""
    tile: bool = True
    """Whether the CPU scheduler may tile loops and apply its strategies."""
    isl_tile_size: int | None = None
    """If set, isl's scheduler replaces the strategies, with tiles of this size."""
    disabled_passes: frozenset[str] = frozenset()
    """The names of optional passes to skip."""
    instrument: InstrumentationHook = keep_block
    """Rewrites the loops that are generated for each schedule node."""

    @classmethod
    def from_options(cls, options: Options) -> Target:
        """Return the target that `jit` uses with `options`."""
        return cls(name=options.target, parallel=options.threads != 1)

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def machine(self) -> Machine:
        return self.cpu or compile_c.get_host_machine()

    @property
    def gpu_limits(self) -> GpuLimits:
        if self.name == "opencl":
            return replace(DEFAULT_GPU_LIMITS, tile_bytes=_OPENCL_TILE_BYTES)
        return DEFAULT_GPU_LIMITS
