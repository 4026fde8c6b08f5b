"""Build a kernel, together with the host statements before and after its launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from polyopt.analysis.call_graph import compute_summary
from polyopt.backend.gpu.bands import filter_buffers
from polyopt.ir import (
    ZERO,
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Call,
    Check,
    Const,
    Expr,
    For,
    If,
    LoopKind,
    Return,
    Stmt,
    Type,
    Var,
    While,
    const,
    make_buffer,
    op,
)
from polyopt.ir.effects import Symbol, get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.gpu import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    INDEX_VARIABLES,
    THREAD_INDEX,
    WARP_SIZE,
    Barrier,
    GpuKernel,
    GpuMappingError,
    IfShufflesSupported,
    Launch,
    OnHost,
    SharedAlloc,
    Shuffle,
)
from polyopt.ir.names import get_base_name
from polyopt.ir.reductions import get_reduction_identity
from polyopt.ir.traversal import collect_loads, contains_statement, has_loop_break, map_statements, walk_statements
from polyopt.target import tuning
from polyopt.target.tuning import GpuLimits
from polyopt.transforms.form_fma import form_fma
from polyopt.transforms.pass_context import PassContext
from polyopt.transforms.promote_accumulators import build_reduction_update
from polyopt.transforms.redirect_accesses import redirect_accesses

IS_FIRST_THREAD = op("eq", THREAD_INDEX, 0)

_MAX_BLOCK_COUNT = 1 << 30
_MAX_PARTIAL_RESULTS = 1024
_TREE_WIDTH = 8


def make_unrolled_loop(var: Var, trip_count: int, *body: Stmt) -> For:
    """Return a loop of `var` from 0 to `trip_count` that the device compiler unrolls."""
    return For(var, ZERO, const(trip_count), body, kind=LoopKind.UNROLLED)


@dataclass
class KernelBuilder:
    """Builds the kernel that replaces the statement `source`. Raises `GpuMappingError` if it cannot run on a device."""

    context: PassContext
    limits: GpuLimits
    source: Stmt
    thread_count: int
    kernels: list[GpuKernel]
    """The kernels of the module, to which `build_kernel` appends."""
    min_resident_blocks: int = 2
    host_prologue: list[Stmt] = field(default_factory=list)
    host_epilogue: list[Stmt] = field(default_factory=list)
    shared_allocations: list[Stmt] = field(default_factory=list)

    def __post_init__(self) -> None:
        function, names = self.context.function, get_effects(self.source).symbols
        if has_loop_break([self.source]) or contains_statement([self.source], Check, Return, Bind):
            raise GpuMappingError("it has an early exit or rebinds an array")
        if contains_statement([self.source], Call):
            raise GpuMappingError("it calls a function that is not inlined")
        origins = {
            origin for array in filter_buffers(names) for origin in self.context.aliases.find_underlying_buffers(array)
        }
        if origins & function.unaligned:
            raise GpuMappingError("an array is not aligned")
        if len({array.type for array in self.context.aliases.may_alias_parameters & origins}) > 1:
            raise GpuMappingError("arrays of different types may overlap")
        self.block_count = self.context.create_variable("block_count")
        self._max_block_count: Expr = const(_MAX_BLOCK_COUNT)
        self._scratch_arrays: list[Buffer] = []
        self._scratch_bytes: Expr = ZERO
        self._reduction_buffers: dict[Type, tuple[Buffer, Buffer]] = {}

    def compute_on_host(self, name_hint: str, value: Expr) -> Expr:
        """Append the computation of `value` to `host_prologue`, and return its result."""
        constant = evaluate_expr(value, {})
        return self.context.create_temporary(
            self.host_prologue, name_hint, value if constant is None else const(constant, value.type)
        )

    def create_array(self, name_hint: str, type_: Type, *shape: Expr | int) -> Buffer:
        """Return an array with a unique name based on `name_hint`. The caller allocates it."""
        return make_buffer(self.context.name_generator(name_hint), type_, shape)

    def allocate_shared(self, name_hint: str, type_: Type, *shape: int) -> Buffer:
        """Return a new shared-memory array of the constant `shape`."""
        array = self.create_array(name_hint, type_, *shape)
        self.shared_allocations.append(SharedAlloc(array, int(evaluate_expr(array.size, {}) or 1)))
        return array

    def get_host_shape(self, array: Buffer) -> tuple[Expr, ...]:
        """Return the shape of the private `array`. Raise `GpuMappingError` if the host cannot evaluate it."""
        if collect_loads(*array.shape) or not get_effects(Alloc(array)).reads.isdisjoint(
            get_effects(self.source).writes
        ):
            raise GpuMappingError(f"the size of {get_base_name(array.name)} is not loop-invariant")
        return tuple(size if isinstance(size, Const) else op("max", size, 0) for size in array.shape)

    def spill_array(self, block: Block, array: Buffer, *, per_thread: bool) -> Block:
        """Return `block` with the private `array` in global memory: one copy per block, or one `per_thread`.

        The copies of adjacent threads are interleaved, so that their accesses coalesce.
        """
        extents = self.get_host_shape(array)
        copy_count = self.thread_count if per_thread else 1
        self._scratch_bytes += make_buffer("", array.type, extents).size * (array.type.bytes * copy_count)
        self._scratch_arrays.append(
            scratch_array := self.create_array(array.name, array.type, self.block_count, *extents, copy_count)
        )
        return redirect_accesses(
            block, {array: lambda index: scratch_array[(BLOCK_INDEX, *index, THREAD_INDEX if per_thread else ZERO)]}
        )

    def serialize_for_thread(self, block: Block) -> Block:
        """Return `block` as code for one thread: its loops are serial, and its large arrays are spilled."""
        large_arrays = []

        def serialize_statement(stmt: Stmt) -> Block:
            if isinstance(stmt, Alloc):
                size = evaluate_expr(stmt.buffer.size, {})
                if size is None or size * stmt.buffer.type.bytes > tuning.GPU_MAX_PRIVATE_BYTES:
                    large_arrays.append(stmt.buffer)
                    return ()
            needs_serializing = isinstance(stmt, For) and stmt.kind is not LoopKind.UNROLLED
            return (replace(stmt, kind=LoopKind.SERIAL) if isinstance(stmt, For) and needs_serializing else stmt,)

        block = map_statements(block, serialize_statement)
        for array in dict.fromkeys(large_arrays):
            block = self.spill_array(block, array, per_thread=True)
        return block

    def build_block_reduction(self, var: Var, operator: str) -> Block:
        """Return code that reduces `var` across the block in a fixed order, and broadcasts the result.

        Two reductions need no barrier between them: each shared array is rewritten only after a barrier that follows
        its reads.
        """
        if var.type not in self._reduction_buffers:
            self._reduction_buffers[var.type] = (
                self.allocate_shared("lanes", var.type, self.thread_count),
                self.allocate_shared("sums", var.type, WARP_SIZE),
            )
        thread_values, partial_results = self._reduction_buffers[var.type]
        n = self.context.create_variable("n")
        gather = make_unrolled_loop(
            n,
            self.thread_count // _TREE_WIDTH - 1,
            build_reduction_update(var, operator, thread_values[THREAD_INDEX + (n + 1) * _TREE_WIDTH]),
        )
        tree = (
            Assign(thread_values[THREAD_INDEX], var),
            Barrier(),
            If(op("lt", THREAD_INDEX, _TREE_WIDTH), (gather, Assign(partial_results[THREAD_INDEX], var))),
            Barrier(),
            Assign(var, partial_results[0]),
            make_unrolled_loop(n, _TREE_WIDTH - 1, build_reduction_update(var, operator, partial_results[n + 1])),
        )
        other, shuffles = self.context.create_variable("shuffled", var.type), []
        for bit in range(WARP_SIZE.bit_length() - 1):
            shuffles += [
                Assign(other, var),
                Shuffle(other, other, 1 << bit),
                build_reduction_update(var, operator, other),
            ]
        across_warps = (
            Barrier(),
            If(op("eq", THREAD_INDEX % WARP_SIZE, 0), (Assign(partial_results[THREAD_INDEX // WARP_SIZE], var),)),
            Barrier(),
            Assign(var, partial_results[0]),
            make_unrolled_loop(
                n, self.thread_count // WARP_SIZE - 1, build_reduction_update(var, operator, partial_results[n + 1])
            ),
        )
        return (IfShufflesSupported((*shuffles, *across_warps), tree),)

    def add_grid_reductions(self, body: Block, reductions: Mapping[Var, str]) -> Block:
        """Return `body` with the scalar `reductions` completed across the grid.

        Each thread accumulates privately, each block stores a partial result, and the host combines those in order.
        """
        block_index = self.context.create_variable("block_index")
        for var, operator in reductions.items():
            partial_results = self.create_array(f"{get_base_name(var.name)}_partials", var.type, _MAX_PARTIAL_RESULTS)
            self._max_block_count = const(_MAX_PARTIAL_RESULTS)
            self._scratch_arrays.append(partial_results)
            self.host_epilogue.append(
                OnHost(
                    (
                        For(
                            block_index,
                            ZERO,
                            self.block_count,
                            (build_reduction_update(var, operator, partial_results[block_index]),),
                        ),
                    ),
                )
            )
            store = If(IS_FIRST_THREAD, (Assign(partial_results[BLOCK_INDEX], var),))
            body = (
                Assign(var, get_reduction_identity(operator, var.type)),
                *body,
                *self.build_block_reduction(var, operator),
                store,
            )
        return body

    def build_grid_stride_loop(self, task: Var, task_count: Expr, *body: Stmt) -> Block:
        """Return a loop that assigns `task_count` tasks to blocks cyclically, so that any grid size covers them."""
        return Assign(task, BLOCK_INDEX), While(op("lt", task, task_count), (*body, Assign(task, task + BLOCK_COUNT)))

    def build_kernel(self, body: Block) -> GpuKernel:
        """Add to `kernels`, and return, a kernel that runs `body`. Its parameters are the free symbols of `body`."""
        body = (
            *self.shared_allocations,
            *(map_statements(body, _form_fma) if self.context.function.math == "fast" else body),
        )
        local_arrays = {stmt.buffer for stmt in walk_statements(body) if isinstance(stmt, Alloc | SharedAlloc)}
        body_effects = get_effects(*body)
        names: set[Symbol] = {
            *(filter_buffers(body_effects.symbols) - local_arrays),
            *(body_effects.upward_exposed - set(INDEX_VARIABLES)),
        }
        params = sorted(names, key=lambda name: (isinstance(name, Var), name.name))
        kernel = GpuKernel(
            f"{self.context.function.name}.kernel{len(self.kernels)}",
            tuple(params),
            body,
            math=self.context.function.math,
            location=self.source.location,
            threads_per_block=self.thread_count,
            min_resident_blocks=self.min_resident_blocks,
        )
        self.kernels.append(kernel)
        return kernel

    def build_launch_statement(self, kernel: GpuKernel, replacements: Mapping[Symbol, Buffer] | None = None) -> Launch:
        """Return a launch of `kernel`. `replacements` maps parameters to other arrays of the same layout."""
        arguments = tuple((replacements or {}).get(param, param) for param in kernel.params)
        return Launch(
            kernel.name, arguments, (), compute_summary(kernel), block_count=self.block_count, location=kernel.location
        )

    def build_host_code(self, task_count: Expr, *launches: Stmt) -> Block:
        """Return `launches` with the host prologue and epilogue. No kernel starts unless `task_count` is positive."""
        block_count = op("min", task_count, self._max_block_count)
        if self._scratch_bytes is not ZERO:
            scratch_block_limit = op("truncdiv", self.limits.scratch_bytes, op("max", self._scratch_bytes, 1))
            block_count = op("min", block_count, op("max", scratch_block_limit, 1))
        body = (*map(Alloc, self._scratch_arrays), *launches, *self.host_epilogue)
        return *self.host_prologue, Assign(self.block_count, block_count), If(op("lt", 0, self.block_count), body)

    def build_task_launch(self, task: Var, task_count: Expr, body: Block, reductions: Mapping[Var, str]) -> Block:
        """Return host code that runs `body` for each value of `task` below `task_count`.

        Use one block per task unless there are `reductions` or spills, since a grid-stride loop costs registers.
        """
        if reductions or self._scratch_arrays:
            return self.build_launch(
                self.add_grid_reductions(self.build_grid_stride_loop(task, task_count, *body), reductions), task_count
            )
        first_task = self.context.create_variable("first_task")
        launch = self.build_launch_statement(self.build_kernel((Assign(task, first_task + BLOCK_INDEX), *body)))
        count_assignment = Assign(self.block_count, op("min", task_count - first_task, _MAX_BLOCK_COUNT))
        return *self.host_prologue, For(first_task, ZERO, task_count, (count_assignment, launch), _MAX_BLOCK_COUNT)

    def build_launch(self, body: Block, task_count: Expr) -> Block:
        """Return host code that launches `body` on at most `task_count` blocks."""
        return self.build_host_code(task_count, self.build_launch_statement(self.build_kernel(body)))


def _form_fma(stmt: Stmt) -> Block:
    return form_fma((stmt,), "fast") if isinstance(stmt, Assign) else (stmt,)
