"""The BLIS macrokernel: the loops over tasks, batches and cache blocks around the microkernel."""

from collections.abc import Callable
from dataclasses import replace

from polyopt.backend.cpu.gemm.block_sizes import (
    GemmBlocking,
    ScalarCodeBuilder,
    StripPartition,
    StripRange,
    assign_strips,
    build_profitability_test,
    choose_blocking,
)
from polyopt.backend.cpu.gemm.microkernel import Microkernel
from polyopt.backend.cpu.gemm.packing import create_left_panels, create_right_panels, pack_left_strip, pack_right_strip
from polyopt.backend.cpu.gemm.remarks import emit_gemm_remarks
from polyopt.ir import (
    FALSE,
    ONE,
    ZERO,
    Alloc,
    Assign,
    Block,
    Buffer,
    Declare,
    Expr,
    For,
    If,
    LoopKind,
    Var,
    make_buffer,
    op,
)
from polyopt.ir.contraction import Contraction, LoopBox, LoopRange
from polyopt.ir.expr import ceil_divide, divide_nonnegative, make_min
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.ir.traversal import substitute_block, walk_statements
from polyopt.target.cpu import Machine


def generate_gemm(
    contraction: Contraction, machine: Machine, name_generator: NameGenerator, parallel: bool = True
) -> Block:
    """Return code for `contraction` that chooses its thread grid and block sizes from the run-time extents."""
    builder = ScalarCodeBuilder(name_generator)
    blocking = choose_blocking(contraction, machine, parallel, builder)
    emit_gemm_remarks(contraction.body, contraction.accumulator_type, blocking, machine, parallel)
    setup = builder.take_statements()
    task = builder.create_variable("task")
    batch_partitions, row_partitions, column_partitions = blocking.partition_counts
    body = _Macrokernel(blocking, name_generator).build_code(task)
    if parallel:
        task_count = batch_partitions * row_partitions * column_partitions
        body = (For(task, ZERO, task_count, _declare_scalars(body), kind=LoopKind.DYNAMIC),)
    tiled = _declare_scalars(setup) + body if parallel else _declare_scalars(setup + body)
    return (If(build_profitability_test(contraction), tiled, _build_fallback_nest(contraction, parallel)),)


def _build_fallback_nest(contraction: Contraction, parallel: bool) -> Block:
    """Return the untiled nest. It is threaded if possible, since a large batch of small products can use threads."""
    return tuple(
        replace(stmt, kind=LoopKind.PARALLEL)
        if parallel and isinstance(stmt, For) and stmt.var not in contraction.reduction
        else stmt
        for stmt in contraction.body
    )


def _declare_scalars(block: Block) -> Block:
    """Return `block` preceded by declarations of the undeclared scalars that it assigns."""
    declared = {stmt.var for stmt in walk_statements(block) if isinstance(stmt, Declare)}
    written = (s.target for s in walk_statements(block) if isinstance(s, Assign) and isinstance(s.target, Var))
    return *(Declare(var) for var in dict.fromkeys(written) if var not in declared), *block


class _Macrokernel:
    """Generates the code of one task. Each task packs its own operands, so tasks never synchronize."""

    def __init__(self, blocking: GemmBlocking, name_generator: NameGenerator) -> None:
        self.blocking, self.name_generator = blocking, name_generator
        self.left = create_left_panels(blocking, name_generator)
        self.right = create_right_panels(blocking, name_generator)
        self.scratch_buffers: list[Buffer] = []

    def build_code(self, task: Expr) -> Block:
        builder, blocking = ScalarCodeBuilder(self.name_generator), self.blocking
        strip_ranges = []
        for strip_count, partition_count in zip(blocking.strip_counts, blocking.partition_counts, strict=True):
            partition_index = (
                ZERO if partition_count is ONE else builder.bind_value("part", op("truncmod", task, partition_count))
            )
            strip_ranges.append(
                assign_strips(
                    strip_count,
                    partition_index,
                    partition_count,
                    bool(blocking.contraction.domain.constraints),
                    builder,
                )
            )
            task = divide_nonnegative(task, partition_count)
        batch, rows, columns = strip_ranges
        contraction = blocking.contraction
        shape = rows.count, columns.count, blocking.tile_height, blocking.tile_width
        self.scratch_buffers = (
            []
            if self.blocking.partial_sum_elements
            else [
                make_buffer(self.name_generator("partial"), contraction.accumulator_type, shape)
                for _ in contraction.updates
            ]
        )
        body = self._build_k_block_loops(rows, columns)
        if blocking.contraction.batch:
            body = self._build_strip_loop(blocking.strips[0], batch, (ZERO, batch.count), lambda *_: body)
        panels = (*self.left.buffers.values(), *self.right.buffers.values(), *self.scratch_buffers)
        return *builder.take_statements(), *map(Alloc, panels), *body

    def _build_block_loop(
        self, name: str, full_range: LoopRange, block_size: Expr, build_body: Callable[[LoopRange], Block]
    ) -> Block:
        builder = ScalarCodeBuilder(self.name_generator)
        block_index = builder.create_variable(f"{name}_block")
        start = builder.bind_value(f"{name}_start", full_range[0] + block_index * block_size)
        stop = builder.bind_value(f"{name}_stop", make_min([start + block_size, full_range[1]]))
        return (
            For(
                block_index,
                ZERO,
                ceil_divide(full_range[1] - full_range[0], block_size),
                (*builder.take_statements(), *build_body((start, stop))),
            ),
        )

    def _build_strip_loop(
        self,
        strips: StripPartition,
        strip_range: StripRange,
        block: LoopRange,
        build_body: Callable[[Expr, LoopRange], Block],
    ) -> Block:
        """Loop over the strips in `block`. `build_body` receives a strip's index in the block, and its range."""
        builder = ScalarCodeBuilder(self.name_generator)
        strip_index = builder.create_variable("strip")
        point, span = strips.locate_strip(strip_range[strip_index], builder)
        if strips.width is not ONE:
            del point[list(strips.box)[-1]]
        return (
            For(
                strip_index,
                *block,
                (*builder.take_statements(), *substitute_block(build_body(strip_index - block[0], span), point)),
            ),
        )

    def _build_k_block_loops(self, rows: StripRange, columns: StripRange, k_block: LoopBox | None = None) -> Block:
        blocking, outer = self.blocking, k_block or {}
        if var := next((var for var in blocking.k_block_sizes if var not in outer), None):

            def build_inner_loops(span: LoopRange) -> Block:
                return self._build_k_block_loops(rows, columns, {**outer, var: span})

            return self._build_block_loop(
                get_base_name(var.name), blocking.box[var], blocking.k_block_sizes[var], build_inner_loops
            )
        if not self.left.buffers:
            return self._build_column_block_loop(rows, (ZERO, rows.count), columns, outer)

        def build_row_block(row_block: LoopRange) -> Block:
            def pack_row_strip(strip: Expr, span: LoopRange) -> Block:
                return pack_left_strip(self.left, strip, span, outer, blocking.tile_height)

            packing_loop = self._build_strip_loop(blocking.strips[1], rows, row_block, pack_row_strip)
            return packing_loop + self._build_column_block_loop(rows, row_block, columns, outer)

        return self._build_block_loop("rows", (ZERO, rows.count), blocking.row_block_size, build_row_block)

    def _build_column_block_loop(
        self, rows: StripRange, row_block: LoopRange, columns: StripRange, k_block: LoopBox
    ) -> Block:
        blocking = self.blocking
        _, row_strips, column_strips = blocking.strips

        def pack_column_strip(strip: Expr, span: LoopRange) -> Block:
            copy = pack_right_strip(self.right, strip, span, k_block, blocking, self.name_generator)
            is_unpacked = blocking.build_unpacked_test(span)
            return copy if is_unpacked is FALSE else (If(op("not", is_unpacked), copy),)

        def build_column_block(column_block: LoopRange) -> Block:
            def build_tile_row(row_strip: Expr, row_span: LoopRange) -> Block:
                def build_tile(strip: Expr, span: LoopRange) -> Block:
                    origin = row_block[0] + row_strip, column_block[0] + strip, ZERO, ZERO
                    scratch_elements = tuple(scratch[origin] for scratch in self.scratch_buffers)
                    spans = row_span, span, k_block
                    return Microkernel(
                        blocking, self.left, self.right, row_strip, strip, *spans, scratch_elements, self.name_generator
                    ).build_code()

                return self._build_strip_loop(column_strips, columns, column_block, build_tile)

            packing = self._build_strip_loop(column_strips, columns, column_block, pack_column_strip)
            return packing + self._build_strip_loop(row_strips, rows, row_block, build_tile_row)

        return self._build_block_loop("columns", (ZERO, columns.count), blocking.column_block_size, build_column_block)
