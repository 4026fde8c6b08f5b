"""Partition a function with annotated loops between host and device, as a host program that launches kernels.

Where the best mapping depends on the array sizes, the host program has several kernels and selects one at run time.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.call_graph import remove_unreachable_functions
from polyopt.analysis.contraction import has_small_stride
from polyopt.analysis.cost_model import add_midpoint_estimates
from polyopt.analysis.liveness import compute_live_after, compute_live_after_body
from polyopt.backend.gpu import block_per_iteration, gemm, thread_per_iteration
from polyopt.backend.gpu.bands import (
    ParallelBand,
    estimate_parallelism,
    filter_buffers,
    find_band,
    get_iteration_count,
    has_parallel_loop,
    is_parallel_loop,
    is_short_loop,
    iterate_outermost_parallel_loops,
    sink_reduction_loops,
)
from polyopt.backend.gpu.elide_transfers import build_discards
from polyopt.backend.gpu.kernel_builder import KernelBuilder
from polyopt.backend.gpu.register_caching import cache_row_in_registers
from polyopt.backend.gpu.stencil import temporal_blocking
from polyopt.ir import TRUE, Assign, Block, Expr, For, Function, If, LoopKind, Module, Stmt, Var, While, all_of, op
from polyopt.ir.contraction import Contraction
from polyopt.ir.effects import get_effects
from polyopt.ir.gpu import GpuKernel, GpuMappingError, OnHost
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.ir.remarks import Remark, emit_remarks
from polyopt.ir.stmt import TASK_KINDS
from polyopt.ir.traversal import (
    collect_loads,
    get_child_blocks,
    get_operands,
    map_blocks,
    map_statements,
    replace_contractions_with_loops,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.target.tuning import GpuLimits
from polyopt.transforms.pass_context import PassContext
from polyopt.transforms.promote_accumulators import promote_accumulators, widen_sum_accumulators


def map_to_device(function: Function, limits: GpuLimits) -> Function:
    """Return the host program for `function`. `limits` holds the size thresholds."""

    context = PassContext(function, NameGenerator.from_function(function), AliasAnalysis(function))
    contractions = {
        loop.var: stmt
        for stmt in walk_statements(function.body)
        if isinstance(stmt, Contraction)
        for loop in stmt.body
        if isinstance(loop, For)
    }
    mapper = _DeviceMapper(context, limits, contractions)
    body = widen_sum_accumulators(
        replace_contractions_with_loops(function.body), context.aliases, context.name_generator
    )
    host_body = mapper.map_block(body, function.live_out, in_launch_loop=False)
    emit_remarks(*dict.fromkeys(mapper.remarks))
    module = Module((*function.module.functions, *mapper.kernels))
    return remove_unreachable_functions(replace(function, body=host_body, module=module))


def _build_conditional(condition: Expr, then: Block, otherwise: Block) -> Block:
    return then if condition is TRUE else (If(condition, then, otherwise),)


def _clear_annotations(stmt: Stmt) -> Block:
    return (replace(stmt, kind=LoopKind.SERIAL, reduces=frozenset()) if isinstance(stmt, For) else stmt,)


def _is_long_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, While) or (isinstance(stmt, For) and not is_short_loop(stmt))


def _get_nest_depth(block: Sequence[Stmt]) -> int:
    """Return the maximum nesting depth of long loops in `block`."""
    depth = 0
    for stmt in block:
        for child_block in get_child_blocks(stmt):
            child_depth = _get_nest_depth(child_block)
            depth = max(depth, child_depth + 1 if _is_long_loop(stmt) else child_depth)
    return depth


def _get_parallel_and_serial_depths(block: Block) -> tuple[int, int]:
    """Return the depths of the deepest nest of `block` with a parallel loop, and of the deepest without one."""
    parallel_depth, serial_depth = 0, 0
    for stmt in block:
        if is_parallel_loop(stmt):
            parallel_depth = max(parallel_depth, _get_nest_depth([stmt]))
        elif not has_parallel_loop([stmt]):
            serial_depth = max(serial_depth, _get_nest_depth([stmt]))
        else:
            added_depth = 1 if _is_long_loop(stmt) else 0
            for child_block in get_child_blocks(stmt):
                child_parallel_depth, child_serial_depth = _get_parallel_and_serial_depths(child_block)
                parallel_depth = max(parallel_depth, child_parallel_depth + added_depth)
                if child_serial_depth:
                    serial_depth = max(serial_depth, child_serial_depth + added_depth)
    return parallel_depth, serial_depth


def _format_loop_names(loops: Sequence[For | While]) -> str:
    names = (get_base_name(loop.var.name) if isinstance(loop, For) else "the while loop" for loop in loops)
    return ", ".join(dict.fromkeys(names))


def _is_coalesced(band: ParallelBand) -> bool:
    """Return whether consecutive iterations of the innermost loop of `band` access adjacent elements."""
    all_statements = list(walk_statements(band.body))
    targets = [stmt.target for stmt in all_statements if isinstance(stmt, Assign)]
    accesses = collect_loads(*targets, *(value for stmt in all_statements for value in get_operands(stmt)))
    max_rank = max((len(access.index) for access in accesses), default=0)
    return all(has_small_stride(access, band.loops[-1].var) for access in accesses if len(access.index) == max_rank)


@dataclass
class _DeviceMapper:
    """Maps statements to host code and kernel launches.

    In every method, `live` holds the scalars read after the statement, and `in_launch_loop` is true inside a host loop
    that launches kernels.
    """

    context: PassContext
    limits: GpuLimits
    contractions: Mapping[Var, Contraction]
    """Each contraction, by the variable of its outermost loop. Its loops are mapped too, for small sizes."""
    kernels: list[GpuKernel] = field(default_factory=list)
    """Every kernel built so far, including those of mappings that were then rejected."""
    remarks: list[Remark] = field(default_factory=list)
    may_serialize_band: bool = True

    def map_block(self, block: Block, live: frozenset[Var], in_launch_loop: bool) -> Block:
        """Return the host code for `block`."""
        pairs = zip(block, compute_live_after(block, live), strict=True)
        return tuple(
            mapped for stmt, live_out in pairs for mapped in self._map_statement(stmt, live_out, in_launch_loop)
        )

    def _create_builder(self, source: Stmt, thread_count: int) -> KernelBuilder:
        return KernelBuilder(self.context, self.limits, source, thread_count, self.kernels)

    def _add_remark(self, stmt: Stmt, category: str, text: str) -> None:
        self.remarks.append(Remark(stmt.location, category, text))

    def _map_statement(self, stmt: Stmt, live: frozenset[Var], in_launch_loop: bool) -> Block:
        if isinstance(stmt, If) and _get_nest_depth([stmt]):
            return (map_blocks(stmt, lambda child_block: self.map_block(child_block, live, in_launch_loop)),)
        if not isinstance(stmt, For | While) or not has_parallel_loop([stmt]):
            return self._map_serial_statement(stmt, live, in_launch_loop)
        if isinstance(stmt, For) and is_parallel_loop(stmt):
            try:
                discards = build_discards(stmt, self.context.function)
                return *discards, *self._map_parallel_loop(stmt, live, in_launch_loop)
            except GpuMappingError as reason:
                self._add_remark(stmt, "host", f"{_format_loop_names([stmt])} runs on the host: {reason}")
            stmt = replace(stmt, kind=LoopKind.SERIAL, reduces=frozenset())
        return self._map_serial_loop(stmt, live, in_launch_loop)

    def _map_serial_statement(self, stmt: Stmt, live: frozenset[Var], in_launch_loop: bool) -> Block:
        """In a launch loop, run `stmt` in one device thread, because its arrays are already on the device."""
        stmt_effects, nest_depth = get_effects(stmt), _get_nest_depth([stmt])
        reads, writes = filter_buffers(stmt_effects.reads), filter_buffers(stmt_effects.writes)
        uses_arrays = filter_buffers(stmt_effects.symbols) if nest_depth else reads and writes
        if in_launch_loop and uses_arrays:
            with suppress(GpuMappingError):
                return block_per_iteration.map_to_single_block(self._create_builder(stmt, 1), live)
        if not nest_depth:
            return map_statements((stmt,), _clear_annotations)
        return self._map_to_host(stmt, "none of its loops is parallel")

    def _map_to_host(self, loop: Stmt, reason: str) -> Block:
        assert isinstance(loop, For | While)
        self._add_remark(loop, "host", f"{_format_loop_names([loop])} runs on the host: {reason}")
        return (OnHost(map_statements((loop,), _clear_annotations), location=loop.location),)

    def _map_serial_loop(self, loop: For | While, live: frozenset[Var], in_launch_loop: bool) -> Block:
        """Map a serial `loop` that contains parallel loops."""
        parallel_depth, serial_depth = _get_parallel_and_serial_depths(loop.body)
        if not parallel_depth:
            return self._map_serial_statement(loop, live, in_launch_loop)
        if serial_depth >= parallel_depth and not in_launch_loop:
            return self._map_to_host(loop, "its serial loops are nested at least as deeply as its parallel loops")
        launch_loop = replace(
            loop, body=self.map_block(loop.body, compute_live_after_body(loop, live), in_launch_loop=True)
        )
        self._add_remark(
            loop,
            "device",
            f"{_format_loop_names([loop])} is serial: the host launches each iteration, and data stays on the device",
        )
        if (
            isinstance(loop, For)
            and not collect_loads(*get_operands(loop))
            and get_effects(loop).writes.isdisjoint(live)
        ):
            with suppress(GpuMappingError):
                remainder_start = self.context.create_variable(loop.var.name)
                blocked_launches, sweep_count = temporal_blocking.apply_temporal_blocking(
                    loop, self._create_builder(loop, thread_per_iteration.THREAD_COUNT), remainder_start
                )
                self._add_remark(loop, "device", f"temporal blocking: up to {sweep_count} sweeps per launch")
                return (
                    Assign(remainder_start, loop.start),
                    *blocked_launches,
                    replace(loop, start=remainder_start, body=launch_loop.body),
                )
        estimate = estimate_parallelism((loop,), {}, get_effects(loop).writes)
        max_work = self.limits.max_single_block_work
        if estimate and parallel_depth == 1 and max_work:
            with suppress(GpuMappingError):
                single_block_launch = block_per_iteration.map_to_single_block(
                    self._create_builder(loop, thread_per_iteration.THREAD_COUNT), live
                )
                self._add_remark(
                    loop, "device", f"runs in one block if the estimated parallelism is at most {max_work}"
                )
                return _build_conditional(op("le", estimate, max_work), single_block_launch, (launch_loop,))
        return (launch_loop,)

    def _map_parallel_loop(self, nest: For, live: frozenset[Var], in_launch_loop: bool) -> Block:
        context = self.context
        prologue, loop, epilogue = promote_accumulators(
            nest, context.function.math, context.aliases, context.name_generator
        )
        result = (
            *prologue,
            *self._map_band(loop, live | get_effects(*epilogue).upward_exposed),
            *self.map_block(epilogue, live, in_launch_loop),
        )
        if contraction := self.contractions.get(nest.var):
            with suppress(GpuMappingError):
                for register_tile_size, is_profitable in gemm.iterate_tile_candidates(contraction, self.limits):
                    tiled = gemm.build_gemm_kernel(
                        contraction, self._create_builder(nest, gemm.THREAD_COUNT), register_tile_size
                    )
                    result = _build_conditional(is_profitable, tiled, result)
                    self._add_remark(nest, "device", "a large contraction uses shared-memory tiles and register tiles")
        return result

    def _map_band(self, loop: For, live: frozenset[Var]) -> Block:
        """Map the band that starts at `loop` to threads, to blocks, or to a run-time selection of those."""
        band, limits = find_band(loop), self.limits
        names = _format_loop_names(band.loops)

        def apply_mapping(
            mapping: Callable[[ParallelBand, KernelBuilder, frozenset[Var]], Block], thread_count: int
        ) -> Block:
            return mapping(band, self._create_builder(loop, thread_count), live)

        if band.reduction_arrays:
            array_names = ", ".join(sorted(get_base_name(array.name) for array in band.reduction_arrays))
            self._add_remark(loop, "device", f"{names}: updates of {array_names} are atomic")
        if loop.kind in TASK_KINDS:
            self._add_remark(loop, "device", f"{names}: one block for each iteration")
            return apply_mapping(block_per_iteration.map_iterations_to_blocks, block_per_iteration.THREAD_COUNT)
        inner_parallelism = estimate_parallelism(
            band.body, add_midpoint_estimates(band.loops, {}), get_effects(loop).writes
        )
        result = self._map_outer_reduction(loop, band, live) if inner_parallelism is None else None
        result = result or apply_mapping(
            thread_per_iteration.map_iterations_to_threads, thread_per_iteration.THREAD_COUNT
        )
        if inner_parallelism is None:
            self._add_remark(loop, "device", f"{names}: one thread for each iteration")
            return result
        with suppress(GpuMappingError):
            has_long_rows = op("le", limits.min_row_length, inner_parallelism)
            has_few_rows = op("lt", band.iteration_count, limits.saturating_thread_count // 8)
            result = _build_conditional(
                all_of(has_long_rows, has_few_rows) if _is_coalesced(band) else has_long_rows,
                self._map_band_to_blocks(loop, band, live),
                result,
            )
            inner_names = _format_loop_names(
                [inner_loop for inner_loop, _ in iterate_outermost_parallel_loops(band.body, {})]
            )
            self._add_remark(
                loop, "device", f"{names}: one block for each iteration, with {inner_names} across its threads"
            )
        if (
            self.may_serialize_band
            and loop.var not in self.contractions
            and not _get_parallel_and_serial_depths(band.body)[1]
        ):
            has_few_long_rows = all_of(
                op("lt", band.iteration_count, tuning.GPU_MIN_CHUNK_SIZE),
                op("le", band.iteration_count * limits.saturating_thread_count // 4, inner_parallelism),
            )
            result = _build_conditional(has_few_long_rows, self._serialize_band(band, live), result)
        return result

    def _map_band_to_blocks(self, loop: For, band: ParallelBand, live: frozenset[Var]) -> Block:
        result = block_per_iteration.map_iterations_to_blocks(
            band, self._create_builder(loop, block_per_iteration.THREAD_COUNT), live
        )
        for thread_count, coarsening_factor in reversed(self.limits.row_shapes):
            if cached_row := cache_row_in_registers(band, loop, self.context, coarsening_factor):
                cached_launch = block_per_iteration.map_iterations_to_blocks(
                    band, self._create_builder(loop, thread_count), live, cached_row
                )
                result = _build_conditional(
                    op("le", cached_row.length, thread_count * coarsening_factor), cached_launch, result
                )
                self._add_remark(loop, "device", "a short row is cached in registers across the loops over it")
        return result

    def _serialize_band(self, band: ParallelBand, live: frozenset[Var]) -> Block:
        """Run the loops of `band` on the host, so that each of its few long rows uses the whole device."""
        inner_mapper = _DeviceMapper(
            self.context,
            replace(self.limits, max_single_block_work=0),
            self.contractions,
            self.kernels,
            may_serialize_band=False,
        )
        body = inner_mapper.map_block(band.body, live | get_effects(*band.body).upward_exposed, in_launch_loop=True)
        for loop in reversed(band.loops):
            body = _clear_annotations(replace(loop, body=body))
        return body

    def _map_outer_reduction(self, loop: For, band: ParallelBand, live: frozenset[Var]) -> Block | None:
        """Map a reduction along outer loops, split into enough chunks to saturate the device. Return None otherwise."""
        builder = self._create_builder(loop, thread_per_iteration.THREAD_COUNT)
        chunk_count = self.context.create_variable("chunk_count")
        chunked_band = sink_reduction_loops(band, self.context.create_variable("chunk"), chunk_count, self.context)
        if chunked_band is None or collect_loads(*get_operands(loop)):
            return None
        split_loop = next(
            band_loop
            for band_loop in band.loops
            if band_loop.var not in [remaining_loop.var for remaining_loop in chunked_band.loops]
        )
        saturating_chunk_count = op(
            "truncdiv",
            self.limits.saturating_thread_count * 4,
            op("max", ParallelBand(chunked_band.loops[1:], ()).iteration_count, 1),
        )
        builder.host_prologue.append(
            Assign(
                chunk_count,
                op(
                    "max",
                    op("min", saturating_chunk_count, get_iteration_count(split_loop) // tuning.GPU_MIN_CHUNK_SIZE),
                    1,
                ),
            )
        )
        return thread_per_iteration.map_iterations_to_threads(chunked_band, builder, live)
