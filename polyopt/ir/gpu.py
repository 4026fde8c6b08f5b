"""IR nodes for GPU kernels and their launches."""

from dataclasses import dataclass, field

from polyopt.ir.expr import Buffer, Expr, Load, Var
from polyopt.ir.stmt import Block, Call, Function, Stmt
from polyopt.ir.types import INT

THREAD_INDEX, BLOCK_INDEX, BLOCK_COUNT = (Var(f"{name}.device", INT) for name in ("lane", "group", "groups"))
"""The index of a thread within its block, the index of the block, and the number of blocks."""
INDEX_VARIABLES = (THREAD_INDEX, BLOCK_INDEX, BLOCK_COUNT)
WARP_SIZE = 32


class GpuMappingError(Exception):
    """A statement cannot be mapped to a given kind of kernel. The message gives the reason."""


@dataclass(frozen=True, kw_only=True)
class GpuKernel(Function):
    """A function of the module that every thread of a grid executes. Only a `Launch` may call it."""

    threads_per_block: int
    min_resident_blocks: int
    """The number of blocks that must fit on one multiprocessor, which limits the registers per block."""


@dataclass(frozen=True)
class Launch(Call):
    """Call the kernel `callee` on a grid of `block_count` thread blocks."""

    block_count: Expr = field(kw_only=True)


@dataclass(frozen=True)
class Discard(Stmt):
    """Make the contents of `buffer` undefined, so that they need no transfer before they are overwritten."""

    buffer: Buffer


@dataclass(frozen=True)
class OnHost(Stmt):
    """Run `body` on the host, after the arrays that it accesses have been transferred there."""

    body: Block


@dataclass(frozen=True)
class Barrier(Stmt):
    """Synchronize the threads of a block, and make their earlier writes visible to each other."""


@dataclass(frozen=True)
class Atomic(Stmt):
    """Evaluate `value`, which may read `target`, and store it to `target`, atomically with respect to other threads."""

    target: Load
    value: Expr


@dataclass(frozen=True)
class Shuffle(Stmt):
    """Assign to `target` the `value` of thread `THREAD_INDEX ^ distance`, for one bit `distance < WARP_SIZE`."""

    target: Var
    value: Expr
    distance: int


@dataclass(frozen=True)
class IfShufflesSupported(Stmt):
    """Run `then` if the target language has warp shuffles, and `otherwise` if it does not."""

    then: Block
    otherwise: Block


@dataclass(frozen=True)
class SharedAlloc(Stmt):
    """Allocate `capacity` elements of shared memory for `buffer`, which all threads of a block can access."""

    buffer: Buffer
    capacity: int
