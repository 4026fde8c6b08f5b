"""The tuning parameters and heuristic thresholds of the optimizer. Costs are in additions, as in `analysis.cost_model`.

A constant that correctness or a data layout depends on, such as an overflow bound, is defined where it is used.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuTuning:
    """The parameters that may differ between compilations for a CPU."""

    thread_work: int = 250_000
    """The minimum work, in additions, that amortizes starting threads."""
    accumulators: int = 4
    """The number of independent vector accumulators of a reduction, which hide the latency of each update."""
    sum_block: int = 16
    """The number of terms that a library sum accumulates in float32 before it adds them to a float64 accumulator."""
    stack_bytes: int = 4096
    """The size of the largest array that is allocated on the stack."""
    strip_bytes: int = 2048
    """The row length of a tile, for a loop that should be innermost for locality but is also needed outermost."""
    square_tile: int = 32
    """The tile size for nests that traverse arrays along both axes, such as a transpose."""
    row_block: int = 1024
    """The number of rows of a contraction's result that are materialized at a time, if they are only reduced."""
    panel_bytes: int = 192
    """The panel width of a blocked factorization or triangular solve."""
    interleave: int = 16
    """The number of interleaved rows of a recurrence, which hide the latency of each."""


TUNABLE_PARAMETERS = (
    "thread_work",
    "accumulators",
    "strip_bytes",
    "square_tile",
    "row_block",
    "panel_bytes",
    "interleave",
)
"""The fields of `CpuTuning` that `tune` searches. The others affect accuracy and stack usage."""
TUNABLE_CACHE_SIZES = ("l1", "l2", "l3")
"""The fields of `Machine` that `tune` searches. Scaling a cache size scales the blocks that are sized to fit in it."""


@dataclass(frozen=True)
class GpuLimits:
    """Size thresholds at which generated code selects a different kernel."""

    min_row_length: int = 24
    """The minimum amount of parallel work for which a row is assigned its own thread block."""
    row_shapes: tuple[tuple[int, int], ...] = ((32, 8), (128, 8), (256, 16))
    """(threads per block, elements per thread) for blocks that keep their row in registers."""
    saturating_thread_count: int = 1 << 16
    """The number of threads that saturates a device."""
    max_single_block_work: int = 8192
    """The maximum parallel work per iteration for which a serial loop runs inside one block, in a single launch."""
    shared_bytes: int = 16 << 10
    """Shared memory for the arrays that are private to a block."""
    tile_bytes: int = 44 << 10
    """Shared memory for the tiles of a contraction or a stencil. CUDA provides 48 KiB per block."""
    scratch_bytes: int = 1 << 29
    """Global memory for private arrays. Fewer blocks are launched if they need more."""
    min_contraction_size: int = 1 << 14
    """The minimum number of output elements for which a contraction uses register tiles."""
    min_large_contraction_size: int = 1 << 21
    """The minimum number of output elements that saturates a device with the largest tiles."""
    min_stencil_points: int = 1 << 10
    """The minimum number of grid points for which a stencil uses temporal blocking."""


# Trip counts up to which a loop is too short for an optimization. They differ because the overheads do.
MAX_UNROLL_TRIP_COUNT = 4
"""A loop with a constant trip count of at most this is fully unrolled."""
MAX_UNTILED_TRIP_COUNT = 4
"""A loop with at most this many iterations does not fill a vector or a register tile."""
MIN_VECTOR_TRIP_COUNT = 8
"""A reduction or an outer loop with a smaller constant trip count is not vectorized."""
GPU_MAX_SHORT_TRIP_COUNT = 8
"""A loop with a constant trip count of at most this is unprofitable to distribute over GPU threads."""
MAX_SHORT_OUTER_TRIP_COUNT = 16
"""An outer loop is short if its hinted trip count is at most this, and the inner one's is this many times larger."""
MIN_PARTITION_TRIP_COUNT = 16
"""A loop with a smaller constant trip count is not split into prologue, steady state and epilogue."""
MAX_SHORT_SUM_LENGTH = 32
"""An innermost sum of at most this many terms needs no wider accumulator."""
MAX_SHORT_PARALLEL_TRIP_COUNT = 64
"""A parallel loop, or a chunk in cache lines, of at most this length has too few iterations to balance by itself."""
MAX_UNPOLLED_TRIP_COUNT = 64
"""A loop with a constant extent of at most this does not decrement the poll counter."""

# The cost model, and the sizes that are assumed where they are unknown.
ASSUMED_TRIP_COUNT = 64
"""The trip count in a work estimate, for a loop whose bounds are not known before the enclosing nest runs."""
VECTOR_SPEEDUP = 4
"""The factor by which vectorization reduces the estimated work of an innermost loop."""
ASSUMED_EXTENT = 1000
"""The length of a symbolic axis, for ordering the axes of an array by stride."""
MIN_TYPICAL_SIZE = 16
"""A guard is unprofitable if it holds only when a size of unknown value is less than this."""

# The simplifier.
MAX_SIMPLIFIER_ROUNDS = 16
"""The maximum number of iterations toward a fixed point."""
MAX_REWRITE_DEPTH = 24
"""The maximum nesting depth of rule applications."""
MAX_UNROLLED_NODES = 640
"""The maximum number of expression nodes in a fully unrolled loop."""
MAX_UNROLLED_STATEMENTS = 32
"""The maximum number of statements in a fully unrolled loop, unless unrolling enables scalar replacement."""
MAX_SCALARIZED_ELEMENTS = 16
"""The maximum number of elements of an array that is replaced by scalars."""
MAX_CONCATENATED_STORES = 3
"""The maximum number of parts of a concatenation that is forwarded to its loads."""
MAX_FORWARDED_FILL_COST = 3
"""The maximum cost of the value of a fill or a range that is forwarded to its loads."""
MAX_SELECT_NODES = 200
"""The maximum number of expression nodes in the selects that replace a branch."""
MAX_DUPLICATED_SELECT_COST = 64
"""The cost limit for a group of selects, which duplicate the condition and the common work of their arms."""
MAX_MERGED_NODES = 400
"""The maximum size of an expression after forward substitution, which keeps that pass linear."""
MAX_CLOSED_FORM_DEGREE = 3
"""The maximum degree of a polynomial whose sum is replaced by a closed form."""
MAX_SYMPY_OPERATIONS = 40
"""The maximum number of operations in an expression that is passed to SymPy."""
MAX_PRODUCT_CANDIDATES = 32
"""The number of recent products that fast math tries to reuse as a factor."""
MAX_PROOF_ELIMINATIONS = 40
"""The maximum number of elimination steps in one proof."""

# Target-independent transforms.
MIN_HOISTED_COST = 8
"""The C compiler hoists cheaper arithmetic itself, and has a better estimate of register pressure."""
MAX_UNSWITCHED_NODES = 400
"""The maximum number of expression nodes in all versions of an unswitched loop."""
UNROLLED_MODULO_PERIODS = (2, 3, 4)
"""The values of `n` for which a loop that indexes by `t % n` is unrolled."""
MAX_STRIDE_CANDIDATES = 6
"""The maximum number of stride combinations that delinearization tries."""
MAX_NEIGHBOR_DISTANCE = 4
"""The maximum distance, in elements, between two accesses that count as neighbors."""
SPECULATION_ASSUMED_TRIP_COUNT = 16
"""The trip count or axis length that is assumed in the choice between validation and speculation."""
SPECULATION_COPY_COST = 16
"""The cost of saving one element for a rollback."""
SPECULATION_MIN_ITERATIONS = 16
"""A nest with fewer iterations runs its original loops instead of speculating."""
SPECULATION_MAX_COPIES_PER_ITERATION = 8
"""The maximum number of elements of one array that speculation saves per iteration of the nest."""

# Limits on the compile time of isl.
ISL_OPERATION_LIMIT = 3_000_000
"""The maximum number of isl operations per pass, which takes about one second."""
ISL_SCOP_OPERATION_LIMIT = 2_000_000
"""The maximum number of isl operations to build one scop."""
ISL_QUERY_LIMIT = 60_000
"""The maximum number of isl operations in one proof."""
ISL_VERIFIER_OPERATION_LIMIT = 500_000
"""The maximum number of isl operations to verify the loops of one scop. Beyond it, they stay unverified."""
ISL_MAX_SCHEDULE_COEFFICIENT = 8
"""With unbounded schedule coefficients, isl's scheduler can run for a minute within its operation limit."""
MAX_SCOP_SIZE = 72
"""Dependence analysis is quadratic in the number of statements, so longer code is split into several scops."""
MAX_ACCESS_CONDITION_DEPTH = 3
"""The maximum number of enclosing selects whose conditions restrict an access relation."""
MAX_CONTEXT_PIECEWISE_OPERATIONS = 2
"""The maximum number of piecewise operations in a condition that loop generation uses to simplify bounds."""

# The scheduler: storage.
MAX_CHEAP_INLINE_COST = 2
"""A temporary whose value costs at most this is about as cheap to recompute as to load."""
MAX_INLINED_OPERATIONS = 400
"""The maximum number of operations in a statement after inlining."""
MAX_DOUBLE_BUFFER_COPIES = 24
"""The maximum number of copy statements that double buffering may add."""
MAX_DOUBLE_BUFFER_BORDER = 32
"""The maximum width of the region that double buffering may copy in every iteration."""
MAX_INITIALIZATION_PARTS = 6
"""The maximum number of convex parts of an initialization after dead store elimination."""
MAX_FOLD_FACTOR = 32
"""An axis of a temporary is folded into a circular buffer only if fewer elements than this are live."""

# The scheduler: loop order. These costs only rank the candidates for the innermost loop; a unit stride costs 1.
MAX_SMALL_STRIDE = 4
"""A constant stride or axis length of at most this still counts as contiguous."""
NON_UNIT_STRIDE_COST = 8
"""The cost of an access with any other nonzero stride."""
WINDOW_LOOP_COST = 4
"""The penalty for a loop over a sliding window, which is usually short."""
STORE_COST_FACTOR = 1.25
"""The cost of a store relative to a load."""
INTERLEAVED_STORE_COST_FACTOR = 4
"""The cost of a store to an array with a small fastest axis, relative to a load."""
RECURRENCE_COST = 100
"""The penalty for a loop that carries a dependence."""

# The scheduler: fusion, skewing, tiling and unroll-and-jam.
MAX_FUSION_SHIFT = 1024
"""A shift by n adds n partially idle iterations to the fused loop."""
MAX_FUSED_HALO = 16
"""The maximum row offset of an access in a fused chain of stencils."""
MAX_HYPERPLANE_SLOPE = 16
"""The maximum slope of a tiling hyperplane."""
MIN_TILE_TIME_STEPS = 4
"""The minimum average number of time steps that a tile applies to its data."""
MIN_INTERLEAVE_LATENCY = 6
"""The minimum latency of a recurrence, in cycles per iteration, for which its rows are interleaved."""
JAM_FACTOR = 4
"""The default unroll-and-jam factor."""
MAX_FULL_JAM_TRIP_COUNT = 9
"""A loop with a constant trip count of at most this is jammed completely."""
MAX_JAM_BODY_COST = 24
"""A loop whose body costs more is not jammed."""

# Contractions on the CPU.
MAX_FACTORIZATION_STATEMENTS = 10
"""The maximum number of statements in a dependence cycle that is blocked around its contractions."""
EXPANSION_TILE_ROWS = 96
"""If the source stores one result or one row at a time, expansion is limited to a tile of this many rows."""
EXPANSION_TILE_COLUMNS = 576
"""The number of columns of that tile."""
PANEL_CONTIGUOUS_TILE_SIZE = 64
"""The number of lines per tile of a panel, if the lines are adjacent in memory."""
PANEL_STRIDED_TILE_SIZE = 32
"""The number of lines per tile of any other panel."""
GEMV_PANEL_FACTOR = 4
"""A matrix-vector product does much less work per row, so its panels are wider by this factor."""
GEMM_TILE_VECTOR_COUNT = 3
"""The width of a register tile, in vectors. Its accumulators occupy three quarters of the registers."""
GEMM_MIN_UPDATE_COUNT = 400
"""With fewer updates, the original loops are faster than the setup of the tiled code."""
GEMM_MIN_OPERAND_ELEMENTS = 9
"""The original loops are also used if the smaller operand has fewer elements than this."""
GEMM_TILE_STEP_WORK = 100
"""The cost of one K step of a whole tile, in the units of `CpuTuning.thread_work`."""
GEMM_L1_BYTES_PER_STEP = 96
"""The L1 cache size divided by this is the maximum K block size."""
GEMM_MAX_STREAMING_K_BLOCK = 64
"""The maximum K block size if the right operand has little reuse, and is streamed from memory in long rows."""
GEMM_MIN_STREAMING_COLUMN_STRIPS = 8
"""The row length, in strips, from which `GEMM_MAX_STREAMING_K_BLOCK` applies."""
GEMM_MAX_UNPACKED_ROW_STRIPS = 2
"""With at most this many row strips, the right operand is read without packing."""
GEMM_PACKING_COST = 3
"""Packing a strip takes about as long as computing this many tiles with it."""
GEMM_PREFETCH_DISTANCE = 3
"""The prefetch distance, in strips, for an operand that is read without packing."""

# Loops and threads on the CPU.
MAX_ANNOTATED_UNROLL_TRIP_COUNT = 16
"""The maximum constant trip count of a loop that is fully unrolled because its schedule requests it."""
MAX_UNROLLED_COST = 400
"""The maximum cost of a loop that the back end unrolls fully."""
MAX_PROLOGUE_TRIP_COUNT = 32
"""The maximum constant length of the prologue of a partitioned loop with symbolic bounds."""
MAX_FAST_PATH_STATEMENTS = 24
"""The maximum number of statements in a loop whose bounds checks get a fast path."""
MIN_LAZY_FILL_BYTES = 1 << 20
"""An array of zeros that is smaller than this is filled even if its pages are fresh."""
CHUNKS_PER_THREAD = 16
"""The oversubscription factor that balances the load when iterations differ in cost."""
MAX_COLLAPSE_DEPTH = 3
"""The maximum number of nested parallel loops that are collapsed into one."""
CHUNK_ALIGNMENT = 16
"""Long chunks are a multiple of this many iterations, so that they end on cache lines."""
MERGED_ELEMENTS_PER_THREAD_START = 31_250
"""Serially merging this many elements of private arrays costs as much as `CpuTuning.thread_work`."""
COMPACTION_BLOCK_SIZE = 256
"""The number of iterations per block of a stream compaction."""
COMPACTION_MIN_BLOCK_COUNT = 16
"""A stream compaction with fewer blocks runs its original loop."""

# Vectorization on the CPU.
STRIDED_ACCESS_COST = 10
"""The cost of one strided vector access, which the rest of the loop body must amortize."""
GATHER_COST = 5
"""The cost of one gather in a reduction, which its floating-point arithmetic must amortize."""
MIN_SKIPPED_BRANCH_COST = 45
"""A branch that costs more than this is skipped when no lane takes it."""
HIGH_LATENCY_COST = 8
"""An operation that costs at least this has a high latency."""
MIN_LATENCY_BOUND_COST = 40
"""A loop body is latency-bound if its high-latency operations cost at least this in total."""
MAX_INTERLEAVED_BODY_COST = 400
"""A latency-bound body is interleaved only if it costs less than this."""
MAX_INTERLEAVED_REDUCTION_COST = 14
"""A body that costs more per accumulator hides the latency of its updates without interleaving."""
DOT_PRODUCT_BLOCK_FACTOR = 4
"""Dot products use longer blocks: NumPy uses pairwise summation for sums, but BLAS does not for dot products."""

# Interrupt polls.
POLL_INTERVAL = 1 << 16
"""The initial value of the poll counter. The code polls when the counter becomes negative."""
POLL_COST_PER_COUNT = 16
"""The estimated cost, in additions, that decrements the poll counter by 1."""
POLL_STRIP_SIZE = 1 << 20
"""The number of iterations between the polls of a strip-mined loop whose iterations each count 1."""
POLL_ASSUMED_TRIP_COUNT = 256
"""The counter decrement that is assumed for a loop with an unknown trip count."""
POLL_ASSUMED_LANE_COUNT = 16
"""The trip count that is assumed for a scalar loop over the lanes of a vector."""
MAX_UNPOLLED_SERIAL_SWEEP_COST = 512
"""The maximum cost per iteration of a serial loop that an array bounds, and that does not poll."""
MAX_UNPOLLED_VECTOR_SWEEP_COST = 4096
"""The same limit for a nest that has a vector loop or another annotation."""
MAX_UNPOLLED_COST = 1 << 22
"""A nest of short loops polls if it costs more than this."""
MAX_UNPOLLED_SWEEPS = 16
"""A nest of short loops polls if it starts more long loops than this."""
MAX_UNPOLLED_TILE_EXTENT = 4096
"""A loop whose extent has a constant upper bound of at most this counts as bounded by an array."""

# GPUs. `GpuLimits` has the thresholds that generated code tests at run time.
GPU_MAX_RECOMPUTE_COST = 128
"""The cost per element, in additions, up to which recomputation is cheaper than a store and a load."""
GPU_MAX_INLINED_OPERATIONS = 1200
"""The maximum number of operations in a statement after inlining."""
GPU_WAVEFRONT_SLOPES = (1, 2, 4)
"""The weights that a wavefront tries for each outer loop."""
GPU_COARSENING_FACTOR = 4
"""The number of iterations per thread of a memory-bound body, which multiplies the loads in flight."""
GPU_MAX_MEMORY_BOUND_COST = 80
"""A loop-free body that costs at most this is memory-bound."""
GPU_LOG2_ROW_LENGTH = 7
"""Limits a tile's innermost extent unless the other loops are short, so that a stencil's rows stay in the cache."""
GPU_STRIP_LENGTH = 8
"""The number of adjacent stencil points per thread, which share loads and common subexpressions."""
GPU_MAX_STRIP_COST = 600
"""The maximum cost of a stencil body for which a thread computes a strip of points."""
GPU_MAX_PRIVATE_BYTES = 512
"""A larger array that is private to a thread is spilled to global memory."""
GPU_MIN_CHUNK_SIZE = 64
"""The minimum number of reduction terms that amortize one atomic update."""
GPU_MAX_CACHED_BYTES_PER_ELEMENT = 16
"""The maximum size of the values that are cached in registers for one element of a row."""
GPU_GEMM_MAX_TILE_DEPTH = 16
"""The maximum number of K steps of a tile in shared memory."""
GPU_GEMM_MIN_EXTENT = 12
"""The minimum extent of a contraction's result for which it uses register tiles."""
GPU_STENCIL_MAX_COST = 600
"""The maximum cost of all stages of a temporally blocked stencil."""
GPU_STENCIL_MAX_REGISTER_BYTES = 400
"""The maximum size of the values that one thread of such a stencil keeps in registers."""
GPU_STENCIL_MAX_UNROLL_FACTOR = 8
"""The maximum unroll factor of its loop over planes."""
GPU_STENCIL_MAX_PIPELINE_DEPTH = 40
"""The maximum number of planes that it processes before its first result."""
GPU_STENCIL_PLANES_PER_BLOCK_RANGE = 8, 256
"""The minimum and the maximum number of planes per thread block."""
GPU_MULTIPROCESSOR_COUNT = 132
"""The number of multiprocessors that is assumed when a launch is rounded to whole waves of blocks."""
