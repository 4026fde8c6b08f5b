"""Map a contraction to a GEMM kernel with shared-memory tiling, register tiling and double buffering.

A block stages tiles of both operands in shared memory, and each thread holds a square tile of accumulators in
registers. The next operand tiles are prefetched into registers while the current ones are multiplied.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from polyopt.analysis.contraction import has_small_stride, uses_any_variable
from polyopt.analysis.linear_constraints import conjoin_constraints, maximize_over_box
from polyopt.backend.gpu.bands import unravel_index
from polyopt.backend.gpu.kernel_builder import KernelBuilder, make_unrolled_loop
from polyopt.ir import (
    F32,
    ONE,
    TRUE,
    ZERO,
    Alloc,
    Assign,
    Block,
    Buffer,
    Expr,
    For,
    If,
    Stmt,
    Var,
    all_of,
    const,
    op,
)
from polyopt.ir.contraction import Contraction, ContractionUpdate
from polyopt.ir.expr import ceil_divide
from polyopt.ir.gpu import THREAD_INDEX, Barrier, GpuMappingError
from polyopt.ir.reductions import get_reduction_identity
from polyopt.ir.stmt import guard_block
from polyopt.ir.traversal import collect_loads, substitute_expr
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning
from polyopt.target.tuning import GpuLimits
from polyopt.transforms.form_fma import form_fma
from polyopt.transforms.promote_accumulators import build_reduction_update

_THREADS_PER_AXIS = 16
THREAD_COUNT = _THREADS_PER_AXIS * _THREADS_PER_AXIS


def iterate_tile_candidates(contraction: Contraction, limits: GpuLimits) -> Iterator[tuple[int, Expr]]:
    """Yield each register tile size for `contraction`, smallest first, with its run-time profitability condition."""
    batch_count, row_count, column_count = (
        _count_iterations(contraction, dims) for dims in (contraction.batch, contraction.rows, contraction.columns)
    )
    is_nonempty = all_of(
        conjoin_constraints(contraction.domain.parameter_constraints),
        *(op("le", 1, contraction.domain.get_extent(var)) for var in contraction.domain.box),
    )

    def build_profitability_condition(min_extent: int, min_result_count: int) -> Expr:
        is_wide_enough = op("le", min(min_extent, min_result_count), op("min", row_count, column_count))
        return all_of(is_nonempty, is_wide_enough, op("le", min_result_count, batch_count * row_count * column_count))

    yield 4, build_profitability_condition(tuning.GPU_GEMM_MIN_EXTENT, limits.min_contraction_size)
    if contraction.accumulator_type.bytes <= 4 and len(contraction.updates) == 1:
        yield 8, build_profitability_condition(4 * _THREADS_PER_AXIS + 1, limits.min_large_contraction_size)


def _count_iterations(contraction: Contraction, dims: Sequence[Var]) -> Expr:
    return math.prod(map(contraction.domain.get_extent, dims), start=ONE)


def _unravel_iteration(contraction: Contraction, dims: Sequence[Var], flat_index: Expr) -> dict[Var, Expr]:
    """Return the values of the induction variables `dims` in their iteration number `flat_index`."""
    indices = unravel_index(flat_index, [contraction.domain.get_extent(var) for var in dims])
    return {var: contraction.domain.box[var][0] + index for var, index in zip(dims, indices, strict=True)}


def _build_assignments(values: Mapping[Var, Expr]) -> Block:
    return tuple(Assign(var, value) for var, value in values.items())


@dataclass(frozen=True)
class _StagedOperand:
    """An operand that is invariant along either the rows or the columns, and the buffers that it is copied through."""

    value: Expr
    prefetch_registers: Buffer
    shared_tile: Buffer
    fragment: Buffer


class _TileAxis:
    """The row or column axis of a block's tile, with the operands that vary along it."""

    def __init__(
        self, contraction: Contraction, builder: KernelBuilder, is_row_axis: bool, register_tile_size: int, depth: int
    ) -> None:
        self.contraction = contraction
        self.builder = builder
        self.register_tile_size = register_tile_size
        self.depth = depth
        self.dims = contraction.rows if is_row_axis else contraction.columns
        self.constraints = contraction.domain.left_constraints if is_row_axis else contraction.domain.right_constraints
        self.thread_index = THREAD_INDEX // _THREADS_PER_AXIS if is_row_axis else THREAD_INDEX % _THREADS_PER_AXIS
        self.length = register_tile_size * _THREADS_PER_AXIS
        self.vector_length = min(register_tile_size, 16 // contraction.accumulator_type.bytes)
        self.tile_origin, self.index, self.copy_index = (
            builder.context.create_variable(name) for name in ("tile_origin", "r", "copy_index")
        )
        self.copy_count = -(-self.length * depth // THREAD_COUNT)
        self.operands = [
            _StagedOperand(
                value,
                builder.create_array("prefetched", value.type, self.copy_count),
                builder.allocate_shared("shared_tile", value.type, 2, depth, self.length + self.vector_length),
                builder.create_array("fragment", value.type, register_tile_size),
            )
            for value in _filter_staged_operands(contraction, contraction.left if is_row_axis else contraction.right)
        ]

    @property
    def offset(self) -> Expr:
        """The tile offset of a thread's element `index`. Elements form 16-byte vectors, each one shared-memory load."""
        return (
            self.index // self.vector_length * (self.vector_length * _THREADS_PER_AXIS)
            + self.thread_index * self.vector_length
            + self.index % self.vector_length
        )

    def _get_copy_coordinates(self, value: Expr) -> tuple[Expr, Expr]:
        """Return the K index and tile offset of the element of `value` that a thread copies. Loads are coalesced."""
        if has_small_stride(value, self.contraction.reduction[-1]) and not has_small_stride(value, self.dims[-1]):
            return self._distribute_copies(self.depth, min(self.depth, 8))
        return self._distribute_copies(self.length, max(32, THREAD_COUNT // self.depth))[::-1]

    def _distribute_copies(self, extent: int, threads_per_line: int) -> tuple[Expr, Expr]:
        """Return a copy's offset in a line of `extent` elements, and that line's index.

        Successive copies advance along the line first, so that they share one base pointer.
        """
        copies_per_line = extent // threads_per_line
        return (
            THREAD_INDEX % threads_per_line + self.copy_index % copies_per_line * threads_per_line,
            THREAD_INDEX // threads_per_line + self.copy_index // copies_per_line * (THREAD_COUNT // threads_per_line),
        )

    def prefetch_tile(self, start: Expr, *, is_full_tile: bool = False) -> Block:
        """Load the operand tiles at K index `start` into registers. `is_full_tile` omits the bounds checks."""
        contraction, loops = self.contraction, []
        for operand in self.operands:
            k, offset = self._get_copy_coordinates(operand.value)
            tile_values = _unravel_iteration(contraction, self.dims, self.tile_origin + offset)
            values = tile_values | _unravel_iteration(contraction, contraction.reduction, start + k)
            in_bounds = op("lt", self.tile_origin + offset, _count_iterations(contraction, self.dims))
            in_bounds = all_of(in_bounds, op("lt", start + k, _count_iterations(contraction, contraction.reduction)))
            target = operand.prefetch_registers[self.copy_index]
            load = guard_block(
                conjoin_constraints(self.constraints),
                (Assign(target, operand.value),),
            )
            clear = Assign(target, const(0, target.type))
            loops.append(
                make_unrolled_loop(
                    self.copy_index,
                    self.copy_count,
                    clear,
                    *guard_block(TRUE if is_full_tile else in_bounds, (*_build_assignments(values), *load)),
                )
            )
        return tuple(loops)

    def store_shared_tile(self, buffer_index: Expr) -> Block:
        """Store the prefetched elements into the shared-memory buffer `buffer_index`."""
        stores = (
            Assign(
                o.shared_tile[(buffer_index, *self._get_copy_coordinates(o.value))],
                o.prefetch_registers[self.copy_index],
            )
            for o in self.operands
        )
        return (make_unrolled_loop(self.copy_index, self.copy_count, *stores),)

    def load_fragments(self, buffer_index: Expr, k: Expr) -> Stmt:
        """Load the thread's operand elements at `k` from the shared-memory buffer `buffer_index` into registers."""
        return self.build_unrolled_loop(
            *(Assign(o.fragment[self.index], o.shared_tile[buffer_index, k, self.offset]) for o in self.operands)
        )

    def build_unrolled_loop(self, *body: Stmt) -> Stmt:
        """Return `body` unrolled over the thread's elements on this axis."""
        return make_unrolled_loop(self.index, self.register_tile_size, *body)

    def get_induction_values(self) -> dict[Var, Expr]:
        """Return the values of `dims` at the thread's element `index`."""
        return _unravel_iteration(self.contraction, self.dims, self.tile_origin + self.offset)

    def build_bounds_condition(self) -> Expr:
        """Return the condition that the thread's element `index` is inside the iteration space."""
        return op("lt", self.tile_origin + self.offset, _count_iterations(self.contraction, self.dims))


def _filter_staged_operands(contraction: Contraction, operands: Sequence[Expr]) -> list[Expr]:
    return [
        operand for operand in operands if collect_loads(operand) or uses_any_variable(operand, contraction.domain.box)
    ]


def _build_nonempty_tile_condition(contraction: Contraction, axes: Sequence[_TileAxis]) -> Expr:
    """Return a condition that is false for a tile outside the written region of a triangular result."""
    box = {var: bounds for var, bounds in contraction.domain.box.items() if var not in contraction.batch}
    for axis in axes:
        if len(axis.dims) == 1:
            first = box[axis.dims[0]][0] + axis.tile_origin
            box[axis.dims[0]] = first, first + axis.length
    return conjoin_constraints(
        maximize_over_box(constraint, box) for constraint in contraction.domain.result_constraints
    )


def _select_reduction_operator(update: ContractionUpdate) -> str:
    """Use the single-instruction `fmin` or `fmax` if ties may resolve either way.

    This is exact because an accumulator that starts from the identity is never NaN.
    """
    is_native = update.operator in ("min", "max") and update.target.type == F32 and not update.is_ordered
    return f"f{update.operator}" if is_native else update.operator


def build_gemm_kernel(contraction: Contraction, builder: KernelBuilder, register_tile_size: int) -> Block:
    """Return host code that launches `contraction` with `register_tile_size` squared accumulators per thread.

    Raise `GpuMappingError` if the operand tiles do not fit in shared memory.
    """
    context, mode = builder.context, builder.context.function.math
    bytes_per_k = (
        sum(part.type.bytes for part in _filter_staged_operands(contraction, (*contraction.left, *contraction.right)))
        * 2
        * (register_tile_size * _THREADS_PER_AXIS + 16)
    )
    depth = min(tuning.GPU_GEMM_MAX_TILE_DEPTH, 1 << (builder.limits.tile_bytes // bytes_per_k).bit_length() >> 1)
    if depth * register_tile_size * _THREADS_PER_AXIS < THREAD_COUNT:
        raise GpuMappingError("its operand tiles do not fit in shared memory")
    rows, columns = axes = [
        _TileAxis(contraction, builder, is_rows, register_tile_size, depth) for is_rows in (True, False)
    ]
    accumulator_arrays = [
        builder.create_array("accumulators", contraction.accumulator_type, register_tile_size, register_tile_size)
        for _ in contraction.updates
    ]
    pairs = [
        (update, array[rows.index, columns.index])
        for update, array in zip(contraction.updates, accumulator_arrays, strict=True)
    ]
    task, start, k = context.create_variable("tile"), context.create_variable("start"), context.create_variable("k")
    reduction_length = _count_iterations(contraction, contraction.reduction)

    def unroll_register_tile(*body: Stmt) -> Stmt:
        return rows.build_unrolled_loop(columns.build_unrolled_loop(*body))

    fragments = {operand.value: operand.fragment[axis.index] for axis in axes for operand in axis.operands}
    mask = conjoin_constraints(
        constraint
        for constraint in contraction.domain.constraints
        if constraint not in contraction.domain.result_constraints
    )
    mask = substitute_expr(
        mask,
        rows.get_induction_values()
        | columns.get_induction_values()
        | _unravel_iteration(contraction, contraction.reduction, start + k),
    )
    outer_product = guard_block(
        mask,
        tuple(
            build_reduction_update(
                accumulator,
                _select_reduction_operator(u),
                substitute_expr(u.operand, fragments),
                u.allow_reassociation,
            )
            for u, accumulator in pairs
        ),
    )
    buffer_index = start // depth % 2
    k_body = (
        rows.load_fragments(buffer_index, k),
        columns.load_fragments(buffer_index, k),
        unroll_register_tile(*outer_product),
    )

    def build_pipelined_loop(first: Expr, stop: Expr, *, is_full_tile: bool) -> For:
        """Iterations alternate between two shared-memory buffers, so each needs only one barrier."""
        multiply = (
            make_unrolled_loop(k, depth, *k_body)
            if is_full_tile
            else For(k, ZERO, op("min", reduction_length - start, depth), k_body)
        )
        shared_stores = (stmt for axis in axes for stmt in axis.store_shared_tile(buffer_index))
        prefetches = (stmt for axis in axes for stmt in axis.prefetch_tile(start + depth, is_full_tile=is_full_tile))
        return For(start, first, stop, (*shared_stores, Barrier(), *prefetches, *form_fma((multiply,), mode)), depth)

    k_stop, steady_state_stop = context.create_variable("k_stop"), context.create_variable("k_steady_stop")
    is_interior_tile = all_of(
        *(op("le", axis.tile_origin + axis.length, _count_iterations(contraction, axis.dims)) for axis in axes)
    )
    initial = contraction.initial_values or [update.target for update in contraction.updates]
    stores = (
        Assign(u.target, op(u.operator, first, accumulator))
        for (u, accumulator), first in zip(pairs, initial, strict=True)
    )
    write_back = (
        *_build_assignments(rows.get_induction_values() | columns.get_induction_values()),
        *guard_block(conjoin_constraints(contraction.domain.result_constraints), (*stores, *contraction.epilogue)),
    )

    tile_counts = [
        builder.compute_on_host("tile_count", ceil_divide(_count_iterations(contraction, axis.dims), axis.length))
        for axis in axes
    ]
    batch, *tile_indices = unravel_index(task, [_count_iterations(contraction, contraction.batch), *tile_counts])
    task_count = builder.compute_on_host(
        "tasks", math.prod(tile_counts, start=_count_iterations(contraction, contraction.batch))
    )
    registers = (
        array for axis in axes for operand in axis.operands for array in (operand.prefetch_registers, operand.fragment)
    )
    body = (
        *map(Alloc, (*accumulator_arrays, *registers)),
        *_build_assignments(_unravel_iteration(contraction, contraction.batch, batch)),
        *(
            Assign(axis.tile_origin, tile_index * axis.length)
            for axis, tile_index in zip(axes, tile_indices, strict=True)
        ),
        unroll_register_tile(
            *(
                Assign(accumulator, get_reduction_identity(update.operator, contraction.accumulator_type))
                for update, accumulator in pairs
            )
        ),
        *rows.prefetch_tile(ZERO),
        *columns.prefetch_tile(ZERO),
        Assign(k_stop, op("select", _build_nonempty_tile_condition(contraction, axes), reduction_length, 0)),
        Assign(steady_state_stop, op("select", is_interior_tile, op("max", k_stop // depth - 1, 0) * depth, 0)),
        build_pipelined_loop(ZERO, steady_state_stop, is_full_tile=True),
        build_pipelined_loop(steady_state_stop, k_stop, is_full_tile=False),
        unroll_register_tile(If(all_of(rows.build_bounds_condition(), columns.build_bounds_condition()), write_back)),
    )
    return builder.build_task_launch(task, task_count, body, {})
