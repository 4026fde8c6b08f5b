"""The hardware properties of a CPU. The defaults are for an unknown processor."""

from dataclasses import dataclass

from polyopt.target.tuning import CpuTuning


@dataclass(frozen=True)
class Machine:
    """A processor, and the tuning parameters to use for it. Cache sizes are in bytes."""

    vector_bytes: int = 64
    vector_registers: int = 32
    l1: int = 32 << 10
    l2: int = 1 << 20
    l3: int = 32 << 20
    fma: bool = True
    """Whether a fused multiply-add is one instruction."""
    vector_math: frozenset[str] = frozenset()
    """The libm functions (`exp`, `expf`, ...) that have vector variants to link against."""
    tuning: CpuTuning = CpuTuning()
