"""Parallel bands: perfectly nested parallel loops over a box, whose iterations may be assigned to threads freely."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from polyopt.analysis.cost_model import add_midpoint_estimates, estimate_trip_count
from polyopt.analysis.loop_info import compute_trip_count
from polyopt.analysis.reductions import find_accumulators
from polyopt.ir import ONE, ZERO, Assign, Block, Buffer, Const, Declare, Expr, For, If, Load, LoopKind, Stmt, Var, op
from polyopt.ir.effects import Symbol, get_effects, is_invariant
from polyopt.ir.expr import ceil_divide, clamp_below, make_max
from polyopt.ir.gpu import Atomic, GpuMappingError
from polyopt.ir.names import get_base_name
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.stmt import TASK_KINDS, THREADED_KINDS
from polyopt.ir.traversal import (
    collect_loads,
    get_child_blocks,
    get_operands,
    map_statements,
    walk_statements,
)
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning
from polyopt.transforms.pass_context import PassContext
from polyopt.transforms.promote_accumulators import (
    build_reduction_update,
    iterate_reduction_updates,
    promote_accumulators,
)

_PARALLEL_KINDS = (*THREADED_KINDS, LoopKind.VECTOR)


def is_short_loop(loop: For) -> bool:
    """Return whether the trip count of `loop` is a constant of at most `tuning.GPU_MAX_SHORT_TRIP_COUNT`."""
    return (
        isinstance(trip_count := compute_trip_count(loop), Const)
        and trip_count.value <= tuning.GPU_MAX_SHORT_TRIP_COUNT
    )


def is_parallel_loop(stmt: Stmt) -> bool:
    """Return whether `stmt` is a loop to distribute over threads. A short one must contain a long parallel loop."""
    return (
        isinstance(stmt, For)
        and stmt.kind in _PARALLEL_KINDS
        and (not is_short_loop(stmt) or has_parallel_loop(stmt.body))
    )


def has_parallel_loop(block: Sequence[Stmt]) -> bool:
    """Return whether `block` contains, at any depth, a parallel loop that is not short."""
    return any(
        isinstance(s, For) and s.kind in _PARALLEL_KINDS and not is_short_loop(s) for s in walk_statements(block)
    )


def filter_buffers(names: frozenset[Symbol]) -> frozenset[Buffer]:
    """Return the members of `names` that are arrays."""
    return frozenset(name for name in names if isinstance(name, Buffer))


@dataclass(frozen=True)
class ParallelBand:
    """Perfectly nested parallel loops, and the body of the innermost one."""

    loops: tuple[For, ...]
    """Outermost first. Their `body` fields are ignored."""
    body: Block

    @property
    def reduction_arrays(self) -> frozenset[Buffer]:
        """The arrays in which several iterations update the same element."""
        written = get_effects(*self.body).writes
        return frozenset().union(*(filter_buffers(loop.reduces & written) for loop in self.loops))

    @property
    def iteration_count(self) -> Expr:
        return math.prod(map(get_iteration_count, self.loops), start=ONE)


def get_iteration_count(loop: For) -> Expr:
    """Return the trip count of `loop`, clamped to be nonnegative."""
    return clamp_below(compute_trip_count(loop), 0)


def find_band(loop: For) -> ParallelBand:
    """Return the deepest band whose outermost loop is `loop`. Declarations and guards are sunk into its body.

    The band ends before a loop that reduces into one element, which is faster with an accumulator in a register.
    """
    loops, body = [loop], loop.body
    while True:
        declarations = [stmt for stmt in body if isinstance(stmt, Declare)]
        inner_body, guards = tuple(stmt for stmt in body if not isinstance(stmt, Declare)), []
        while len(inner_body) == 1 and isinstance(guard := inner_body[0], If) and not guard.otherwise:
            guards.append(guard)
            inner_body = guard.then
        if (
            len(inner_body) != 1
            or not isinstance(inner_loop := inner_body[0], For)
            or not _can_extend_band(loop, inner_loop, guards)
        ):
            return ParallelBand(tuple(loops), body)
        loops.append(inner_loop)
        body = (
            *declarations,
            *reduce(lambda guarded_body, guard: (replace(guard, then=guarded_body),), guards[::-1], inner_loop.body),
        )


def _can_extend_band(outer: For, loop: For, guards: Sequence[If]) -> bool:
    """Return whether `loop`, nested under `guards`, can join the band that starts at `outer`."""
    if not is_parallel_loop(loop) or (outer.kind in TASK_KINDS and loop.kind not in TASK_KINDS):
        return False
    if collect_loads(*get_operands(loop)) or not all(is_invariant(bound, outer) for bound in get_operands(loop)):
        return False
    reduction_targets = [
        update.target for update in iterate_reduction_updates(loop.body) if update.symbol in loop.reduces
    ]
    reduces_to_one_element = any(
        not is_invariant_target(target, outer) and is_invariant_target(target, loop)
        for target in reduction_targets
        if isinstance(target, Load)
    )
    return not reduces_to_one_element and all(is_invariant(guard.condition, loop) for guard in guards)


def is_invariant_target(target: Load, loop: For) -> bool:
    """Return whether `target` is the same element in every iteration of `loop`."""
    return all(is_invariant(index, loop) for index in target.index)


def find_scalar_reductions(band: ParallelBand, live: frozenset[Var]) -> dict[Var, str]:
    """Return the operator of each scalar reduction variable of `band`.

    Raise `GpuMappingError` if any other scalar that the band writes is loop-carried or in `live`.
    """
    body_effects = get_effects(*band.body)
    operators = {
        name: reduction_updates[0].operator
        for name, reduction_updates in find_accumulators(band.body).items()
        if name in body_effects.upward_exposed
    }
    for name in body_effects.writes & (body_effects.upward_exposed | live) - operators.keys():
        raise GpuMappingError(f"the scalar {get_base_name(name.name)} is loop-carried or live after the loop")
    return {name: operator for name, operator in operators.items() if isinstance(name, Var)}


def sink_reduction_loops(
    band: ParallelBand, chunk_index: Var | None, chunk_count: Expr, context: PassContext
) -> ParallelBand | None:
    """Move the array reduction loops of `band` innermost, so that each thread accumulates in a register.

    With a `chunk_index`, split the first of them into `chunk_count` chunks, which form the new outermost loop.
    Return None if the band has no reduction loop, no other loop, or no accumulator to promote.
    """
    reduction_loops = [loop for loop in band.loops if filter_buffers(loop.reduces) & band.reduction_arrays]
    parallel_loops = [loop for loop in band.loops if loop not in reduction_loops]
    if not reduction_loops or not parallel_loops:
        return None
    if chunk_index:
        first_loop = reduction_loops[0]
        chunk_size = ceil_divide(get_iteration_count(first_loop), chunk_count)
        stop = op("min", (chunk_index + 1) * chunk_size, get_iteration_count(first_loop))
        reduction_loops[0] = replace(
            first_loop,
            start=first_loop.start + chunk_index * chunk_size * first_loop.step,
            stop=first_loop.start + stop * first_loop.step,
        )
    (nest,) = reduce(
        lambda body, loop: (replace(loop, body=body, kind=LoopKind.SERIAL),), reduction_loops[::-1], band.body
    )
    assert isinstance(nest, For)
    prologue, nest, epilogue = promote_accumulators(
        replace(nest, reduces=band.reduction_arrays), context.function.math, context.aliases, context.name_generator
    )
    if not epilogue:
        return None
    chunk_loops = [For(chunk_index, ZERO, chunk_count, (), kind=LoopKind.PARALLEL)] if chunk_index else []
    return ParallelBand(
        tuple(replace(loop, reduces=band.reduction_arrays) for loop in (*chunk_loops, *parallel_loops)),
        (*prologue, nest, *epilogue),
    )


def make_updates_atomic(block: Block, arrays: frozenset[Buffer]) -> Block:
    """Return `block` with every update of `arrays` made atomic.

    Raise `GpuMappingError` if one of `arrays` is also read, or has elements of fewer than 32 bits.
    """

    def convert_to_atomic(stmt: Stmt) -> Block:
        target = stmt.target if isinstance(stmt, Assign | Atomic) else None
        for load in collect_loads(*get_operands(stmt)):
            if load.buffer in arrays and load is not target:
                raise GpuMappingError(f"it reads {get_base_name(load.buffer.name)} during a reduction into it")
        if not isinstance(stmt, Assign) or not isinstance(target, Load) or target.buffer not in arrays:
            return (stmt,)
        if target.type.bits < 32:
            raise GpuMappingError(
                f"atomic updates of {get_base_name(target.buffer.name)} are unsupported for type {target.type}"
            )
        return (Atomic(target, stmt.value, location=stmt.location),)

    def canonicalize_update(stmt: Stmt) -> Block:
        """Keep a condition that does not read the element, since it may be what keeps the subscripts in range."""
        update = match_reduction_update(stmt)
        if not update or update.symbol not in arrays or update.target not in collect_loads(*get_operands(stmt)):
            return (stmt,)
        return (
            replace(build_reduction_update(update.target, update.operator, update.operand), location=stmt.location),
        )

    return map_statements(map_statements(block, canonicalize_update), convert_to_atomic)


def unravel_index(flat_index: Expr, sizes: Sequence[Expr]) -> list[Expr]:
    """Return the C-order coordinates of `flat_index`, which must be less than the product of `sizes`."""
    indices = []
    for size in reversed(sizes[1:]):
        quotient = op("truncdiv", flat_index, size)
        indices.append(flat_index - quotient * size)
        flat_index = quotient
    return [flat_index, *reversed(indices)][: len(sizes)]


def assign_induction_variables(loops: Sequence[For], iteration_indices: Sequence[Expr]) -> Block:
    """Return assignments that set the variable of each of `loops` from its zero-based `iteration_indices` entry."""
    return tuple(
        Assign(loop.var, loop.start + index * loop.step) for loop, index in zip(loops, iteration_indices, strict=True)
    )


def iterate_outermost_parallel_loops(
    block: Block, estimates: Mapping[Var, Expr]
) -> Iterator[tuple[For, Mapping[Var, Expr]]]:
    """Yield each outermost parallel loop of `block`, with `estimates` extended for its enclosing serial loops."""
    for stmt in block:
        if isinstance(stmt, For) and is_parallel_loop(stmt):
            yield stmt, estimates
        else:
            for child_block in get_child_blocks(stmt):
                yield from iterate_outermost_parallel_loops(
                    child_block, add_midpoint_estimates([stmt], estimates) if isinstance(stmt, For) else estimates
                )


def estimate_parallelism(block: Block, estimates: Mapping[Var, Expr], modified_names: frozenset[Symbol]) -> Expr | None:
    """Estimate the maximum number of concurrent iterations in `block`.

    Ignore trip counts that depend on array elements or on `modified_names`, and return None if no other remains.
    """
    iteration_counts = []
    for loop, outer_estimates in iterate_outermost_parallel_loops(block, estimates):
        if trip_count := estimate_trip_count(loop, outer_estimates, modified_names):
            iteration_counts.append(
                clamp_below(trip_count, 0)
                * (
                    estimate_parallelism(loop.body, add_midpoint_estimates([loop], outer_estimates), modified_names)
                    or ONE
                )
            )
    return make_max(iteration_counts) if iteration_counts else None
