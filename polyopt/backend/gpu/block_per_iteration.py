"""Map each iteration of a band to a thread block, and distribute the inner parallel loops over its threads.

Control flow between those loops is uniform: all threads compute each scalar, and only the first executes each store.
A barrier precedes every statement that has a read-after-write, write-after-write or write-after-read hazard with an
array access since the previous barrier.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from polyopt.analysis.liveness import compute_live_after, compute_live_after_body
from polyopt.backend.gpu.bands import (
    ParallelBand,
    assign_induction_variables,
    filter_buffers,
    find_band,
    find_scalar_reductions,
    get_iteration_count,
    has_parallel_loop,
    is_parallel_loop,
    make_updates_atomic,
    sink_reduction_loops,
    unravel_index,
)
from polyopt.backend.gpu.kernel_builder import IS_FIRST_THREAD, KernelBuilder
from polyopt.backend.gpu.register_caching import CachedRow
from polyopt.backend.gpu.thread_coarsening import coarsen_iterations, is_memory_bound
from polyopt.ir import (
    BOOL,
    I32,
    ONE,
    Alloc,
    Assign,
    Block,
    Buffer,
    Const,
    Declare,
    Expr,
    For,
    If,
    LoopKind,
    Stmt,
    Var,
    While,
    all_of,
    cast,
    const,
    op,
)
from polyopt.ir.effects import get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.gpu import THREAD_INDEX, Atomic, Barrier, GpuMappingError, SharedAlloc
from polyopt.ir.reductions import get_reduction_identity
from polyopt.ir.traversal import contains_statement, has_loop_break, walk_statements
from polyopt.target import tuning
from polyopt.transforms.promote_accumulators import build_reduction_update, promote_accumulators

THREAD_COUNT = 128


def map_iterations_to_blocks(
    band: ParallelBand, builder: KernelBuilder, live: frozenset[Var], cached_row: CachedRow | None = None
) -> Block:
    """Return host code that runs each iteration of `band` in one thread block.

    `live` holds the scalars read after the band. With a `cached_row`, its body replaces that of `band`.
    """
    reductions, registers = find_scalar_reductions(band, live), cached_row.registers if cached_row else ()
    mapper = _ThreadBlockMapper(builder, frozenset(reductions), band.reduction_arrays | set(registers), cached_row)
    body = *map(Alloc, registers), *mapper.map_block(cached_row.body if cached_row else band.body, frozenset())
    body = make_updates_atomic((*body, *mapper.synchronize_before((), mapper.block_arrays)), band.reduction_arrays)
    sizes = [builder.compute_on_host(f"{loop.var.name}_count", get_iteration_count(loop)) for loop in band.loops]
    loops = [replace(loop, start=builder.compute_on_host("start", loop.start)) for loop in band.loops]
    task = builder.context.create_variable("task")
    task_count = builder.compute_on_host("task_count", band.iteration_count)
    body = *assign_induction_variables(loops, unravel_index(task, sizes)), *body
    if not mapper.block_arrays:
        return builder.build_task_launch(task, task_count, body, reductions)
    return mapper.build_launch(
        builder.add_grid_reductions(builder.build_grid_stride_loop(task, task_count, *body), reductions), task_count
    )


def map_to_single_block(builder: KernelBuilder, live: frozenset[Var]) -> Block:
    """Return host code that runs `builder.source` in one block. Scalars in `live` reach the host through memory."""
    outputs = sorted((var for var in live if var in get_effects(builder.source).writes), key=lambda var: var.name)
    output_buffers = [builder.create_array(var.name, var.type) for var in outputs]
    builder.host_prologue += map(Alloc, output_buffers)
    builder.host_epilogue += [
        Assign(var, output_buffer[()]) for var, output_buffer in zip(outputs, output_buffers, strict=True)
    ]
    body = (
        builder.source,
        *(Assign(output_buffer[()], var) for var, output_buffer in zip(outputs, output_buffers, strict=True)),
    )
    if builder.thread_count == 1:
        return builder.build_launch(builder.serialize_for_thread(body), ONE)
    mapper = _ThreadBlockMapper(builder, frozenset(), frozenset())
    return mapper.build_launch(mapper.map_block(body, frozenset()), ONE)


@dataclass
class _ThreadBlockMapper:
    """Rewrites statements for one thread block, and tracks the array accesses since the last barrier."""

    builder: KernelBuilder
    reduction_variables: frozenset[Var]
    """Scalars of which each thread holds a partial result until the kernel ends."""
    unsynchronized_arrays: frozenset[Buffer]
    """Arrays that need no barrier, because they are only updated atomically or are thread-private."""
    cached_row: CachedRow | None = None
    block_arrays: list[Buffer] = field(default_factory=list)
    """Arrays that are private to the block."""
    pending_reads: frozenset[Buffer] = frozenset()
    pending_writes: frozenset[Buffer] = frozenset()

    def build_launch(self, body: Block, task_count: Expr) -> Block:
        """Return host code that launches `body`, with `block_arrays` in shared memory if they fit.

        If their sizes are not constant, the host selects between two kernels at run time.
        """
        builder, free_bytes, dynamic_arrays = self.builder, self.builder.limits.shared_bytes, []
        atomic_arrays = {stmt.target.buffer for stmt in walk_statements(body) if isinstance(stmt, Atomic)}
        for array in dict.fromkeys(self.block_arrays):
            size = evaluate_expr(array.size, {})
            if array in atomic_arrays or (size is not None and size * array.type.bytes > free_bytes):
                body = builder.spill_array(body, array, per_thread=False)
            elif size is None:
                dynamic_arrays.append(array)
            else:
                free_bytes -= int(size) * array.type.bytes
                builder.shared_allocations.append(SharedAlloc(array, max(int(size), 1)))
        if not dynamic_arrays:
            return builder.build_launch(body, task_count)
        capacity = max(free_bytes // sum(array.type.bytes for array in dynamic_arrays), 1)
        shared_launch = builder.build_launch(
            (*(SharedAlloc(array, capacity) for array in dynamic_arrays), *body), task_count
        )
        for array in dynamic_arrays:
            body = builder.spill_array(body, array, per_thread=False)
        fit_condition = all_of(*(op("le", array.size, capacity) for array in dynamic_arrays))
        return (If(fit_condition, shared_launch, builder.build_launch(body, task_count)),)

    def synchronize_before(self, reads: Iterable[Buffer], writes: Iterable[Buffer]) -> Block:
        """Return a barrier if `reads` or `writes` conflict with a pending access, or else an empty block."""
        may_conflict = self.builder.context.aliases.may_conflict
        if not (
            may_conflict(reads, self.pending_writes) or may_conflict(writes, self.pending_reads | self.pending_writes)
        ):
            return ()
        self.pending_reads = self.pending_writes = frozenset()
        return (Barrier(),)

    def _prepend_barrier(self, *block: Stmt) -> Block:
        """Return `block`, after a barrier if it needs one, and record its accesses as pending."""
        block_effects = get_effects(*block)
        reads = filter_buffers(block_effects.reads) - self.unsynchronized_arrays
        writes = filter_buffers(block_effects.writes) - self.unsynchronized_arrays
        barrier = self.synchronize_before(reads, writes)
        self.pending_reads, self.pending_writes = self.pending_reads | reads, self.pending_writes | writes
        return *barrier, *block

    def map_block(self, block: Block, live: frozenset[Var]) -> Block:
        """Return `block` as code for all threads of a thread block. `live` holds the scalars read after it."""
        pairs = zip(block, compute_live_after(block, live), strict=True)
        return tuple(mapped for stmt, live_out in pairs for mapped in self._map_statement(stmt, live_out))

    def _map_statement(self, stmt: Stmt, live: frozenset[Var]) -> Block:
        if isinstance(stmt, Declare):
            return (stmt,)
        if isinstance(stmt, Alloc):
            self.block_arrays.append(stmt.buffer)
            return ()
        if not has_parallel_loop([stmt]):
            return self._map_serial_statement(stmt, live)
        if isinstance(stmt, If):
            return self._map_conditional(stmt, live)
        assert isinstance(stmt, For | While)
        if has_loop_break(stmt.body):
            raise GpuMappingError("a loop that contains a parallel loop has an early exit")
        return (
            self._distribute_over_threads(stmt, live)
            if isinstance(stmt, For) and is_parallel_loop(stmt)
            else self._map_serial_loop(stmt, live)
        )

    def _map_serial_statement(self, stmt: Stmt, live: frozenset[Var]) -> Block:
        """If `stmt` stores or reduces, run it in the first thread and broadcast the `live` scalars that it writes."""
        writes, body = get_effects(stmt).writes, self.builder.serialize_for_thread((stmt,))
        if not filter_buffers(writes) and writes.isdisjoint(self.reduction_variables):
            return self._prepend_barrier(*body)
        outputs = sorted((var for var in live - self.reduction_variables if var in writes), key=lambda var: var.name)
        shared_elements = {var: self.builder.allocate_shared(var.name, var.type)[()] for var in outputs}
        first_thread_code = self._prepend_barrier(
            If(IS_FIRST_THREAD, (*body, *(Assign(element, var) for var, element in shared_elements.items())))
        )
        return *first_thread_code, *self._prepend_barrier(
            *(Assign(var, element) for var, element in shared_elements.items())
        )

    def _bind_value(self, name_hint: str, value: Expr, output: list[Stmt]) -> Expr:
        """Return `value` if it is constant, or else a new variable whose assignment is appended to `output`."""
        if isinstance(value, Const):
            return value
        var = self.builder.context.create_variable(name_hint, value.type)
        output += self._prepend_barrier(Assign(var, value))
        return var

    def _map_conditional(self, stmt: If, live: frozenset[Var]) -> Block:
        prologue: list[Stmt] = []
        condition = self._bind_value("condition", stmt.condition, prologue)
        entry_state = self.pending_reads, self.pending_writes
        then = self._map_branch(stmt.then, live)
        then_state = self.pending_reads, self.pending_writes
        self.pending_reads, self.pending_writes = entry_state
        otherwise = self._map_branch(stmt.otherwise, live)
        self._merge_pending_accesses(then_state)
        return *prologue, If(condition, then, otherwise, location=stmt.location)

    def _map_branch(self, block: Block, live: frozenset[Var]) -> Block:
        """Map one branch. PoCL miscompiles a branch that contains barriers unless it also begins and ends with one."""
        body = self.map_block(block, live)
        if not contains_statement(body, Barrier):
            return body
        self.pending_reads = self.pending_writes = frozenset()
        return Barrier(), *body, Barrier()

    def _merge_pending_accesses(self, state: tuple[frozenset[Buffer], frozenset[Buffer]]) -> None:
        self.pending_reads, self.pending_writes = self.pending_reads | state[0], self.pending_writes | state[1]

    def _map_serial_loop(self, loop: For | While, live: frozenset[Var]) -> Block:
        prologue: list[Stmt] = []
        loop_effects = get_effects(loop)
        if isinstance(loop, For):
            start, stop = self._bind_value("start", loop.start, prologue), self._bind_value("stop", loop.stop, prologue)
            loop = replace(loop, start=start, stop=stop, kind=LoopKind.SERIAL)
        else:
            condition = self.builder.context.create_variable("loop_condition", BOOL)
            prologue += self._prepend_barrier(condition_update := Assign(condition, loop.condition))
            loop = replace(loop, condition=condition, body=(*loop.body, condition_update))
        prologue += self.synchronize_before(filter_buffers(loop_effects.reads), filter_buffers(loop_effects.writes))
        entry_state = self.pending_reads, self.pending_writes
        body = self.map_block(loop.body, compute_live_after_body(loop, live))
        body += self.synchronize_before(filter_buffers(loop_effects.reads), filter_buffers(loop_effects.writes))
        self._merge_pending_accesses(entry_state)
        return *prologue, replace(loop, body=body)

    def _distribute_over_threads(self, loop: For, live: frozenset[Var]) -> Block:
        """Distribute the band that starts at `loop` cyclically over the threads, and combine its scalar reductions."""
        context = self.builder.context
        prologue, loop, epilogue = promote_accumulators(
            loop, context.function.math, context.aliases, context.name_generator
        )
        result = list(self.map_block(prologue, live | get_effects(loop).upward_exposed))
        band = find_band(loop)
        band = sink_reduction_loops(band, None, ONE, context) or band
        reductions = {
            var: operator
            for var, operator in find_scalar_reductions(band, live).items()
            if var not in self.reduction_variables
        }
        sizes = [self._bind_value("count", get_iteration_count(band_loop), result) for band_loop in band.loops]
        loops = [
            replace(band_loop, start=self._bind_value("start", band_loop.start, result)) for band_loop in band.loops
        ]
        iteration_count, flat_index = sizes[0], context.create_variable("flat_index")
        for size in sizes[1:]:
            iteration_count *= size
        body = self.builder.serialize_for_thread(make_updates_atomic(band.body, band.reduction_arrays))
        initial = {var: context.create_variable(var.name, var.type) for var in reductions}
        for var, operator in reductions.items():
            result += [Assign(initial[var], var), Assign(var, get_reduction_identity(operator, var.type))]
        thread_count = self.builder.thread_count
        excluded_arrays = self.unsynchronized_arrays | band.reduction_arrays
        cached_row = self.cached_row
        if cached_row and loop.var is cached_row.element_index:
            result += self._prepend_barrier(
                *self._coarsen_loop(
                    loops[0], body, THREAD_INDEX, iteration_count, cached_row.coarsening_factor, excluded_arrays
                )
            )
        elif len(loops) == 1 and is_memory_bound(body):
            coarsened_body = self._coarsen_loop(
                loops[0], body, flat_index, iteration_count, tuning.GPU_COARSENING_FACTOR, excluded_arrays
            )
            result += self._prepend_barrier(
                For(
                    flat_index,
                    THREAD_INDEX,
                    iteration_count,
                    coarsened_body,
                    thread_count * tuning.GPU_COARSENING_FACTOR,
                    location=loop.location,
                )
            )
        else:
            iteration_body = (*assign_induction_variables(loops, unravel_index(flat_index, sizes)), *body)
            result += self._prepend_barrier(
                For(flat_index, THREAD_INDEX, iteration_count, iteration_body, thread_count, location=loop.location)
            )
        for var, operator in reductions.items():
            result += [
                *self.builder.build_block_reduction(var, operator),
                build_reduction_update(initial[var], operator, var),
                Assign(var, initial[var]),
            ]
            self.pending_reads = self.pending_writes = frozenset()
        return *result, *self.map_block(epilogue, live)

    def _coarsen_loop(
        self,
        loop: For,
        body: Block,
        first_index: Expr,
        iteration_count: Expr,
        factor: int,
        excluded_arrays: frozenset[Buffer],
    ) -> Block:
        """Return a thread's next `factor` iterations from `first_index` on, each guarded by one 32-bit comparison."""
        context, thread_count, iterations = self.builder.context, self.builder.thread_count, []
        remaining_count = context.create_variable("remaining_count", I32)
        for coarsening_index in range(factor):
            values = {loop.var: loop.start + (first_index + coarsening_index * thread_count) * loop.step}
            values |= {self.cached_row.coarsening_index: const(coarsening_index)} if self.cached_row else {}
            iterations.append((op("lt", coarsening_index * thread_count, remaining_count), values))
        count_assignment = Assign(
            remaining_count, cast(op("min", iteration_count - first_index, factor * thread_count), I32)
        )
        return count_assignment, *coarsen_iterations(body, iterations, context, excluded_arrays)
