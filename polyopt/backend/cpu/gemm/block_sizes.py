"""Generate the run-time decisions of a GEMM: profitability, the thread grid and the cache block sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from polyopt.analysis.alias import is_distinct_element
from polyopt.analysis.contraction import compute_access_stride, is_distinct_per_result, uses_any_variable
from polyopt.analysis.linear_constraints import conjoin_constraints
from polyopt.backend.cpu.gemm.operand_vectors import get_lane_type
from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.ir import (
    F64,
    FALSE,
    INT,
    ONE,
    ZERO,
    Assign,
    Block,
    Expr,
    For,
    If,
    Load,
    Stmt,
    Var,
    all_of,
    cast,
    const,
    op,
)
from polyopt.ir.contraction import Contraction, ContractionDomain, LoopBox, LoopRange
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.expr import ceil_divide, divide_nonnegative, make_max, make_min, to_terms
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning
from polyopt.target.cpu import Machine


class ScalarCodeBuilder:
    """Accumulates straight-line code that assigns integers to variables."""

    def __init__(self, name_generator: NameGenerator) -> None:
        self.name_generator = name_generator
        self.statements: list[Stmt] = []

    def create_variable(self, name: str) -> Var:
        return Var(self.name_generator(name), INT)

    def bind_value(self, name: str, value: Expr) -> Expr:
        """Assign `value` to a new variable and return that. A constant or variable is returned unchanged."""
        if not value.children:
            return value
        var = self.create_variable(name)
        self.statements.append(Assign(var, value))
        return var

    def take_statements(self) -> Block:
        """Return the accumulated statements, and clear the list."""
        block, self.statements = tuple(self.statements), []
        return block


def multiply_all(values: Sequence[Expr]) -> Expr:
    """Return the product of `values`, or 1 if there are none."""
    return math.prod(values, start=ONE)


def balance_block_size(extent: Expr, limit: Expr) -> Expr:
    """Return a block size, at most `limit`, that divides `extent` into nearly equal blocks."""
    return ceil_divide(extent, ceil_divide(extent, make_max([limit, ONE])))


@dataclass(frozen=True)
class StripPartition:
    """The points of `box`, partitioned along its last loop into numbered strips of at most `width` points."""

    box: LoopBox
    width: Expr

    @property
    def counts(self) -> list[Expr]:
        extents = [stop - start for start, stop in self.box.values()]
        return [*extents[:-1], ceil_divide(extents[-1], self.width)] if extents and self.width is not ONE else extents

    def locate_strip(self, strip_index: Expr, builder: ScalarCodeBuilder) -> tuple[dict[Var, Expr], LoopRange]:
        """Return the first point of the strip at `strip_index`, and its range along the last loop."""
        point: dict[Var, Expr] = {}
        span = ZERO, ZERO
        axes = list(enumerate(zip(self.box.items(), self.counts, strict=True)))
        for axis, ((var, (start, stop)), count) in reversed(axes):
            outer_index = builder.bind_value("outer_index", divide_nonnegative(strip_index, count)) if axis else ZERO
            index = strip_index - outer_index * count if axis else strip_index
            strip_index = outer_index
            point[var] = builder.bind_value(var.name, start + (index if point else index * self.width))
            if len(point) == 1 and self.width is not ONE:
                span = (
                    point[var],
                    builder.bind_value(f"{get_base_name(var.name)}_end", make_min([point[var] + self.width, stop])),
                )
        return point, span


@dataclass(frozen=True)
class StripRange:
    """The `count` strip indices of one task: `first`, `first + step`, and so on."""

    first: Expr
    step: Expr
    count: Expr

    def __getitem__(self, position: Expr) -> Expr:
        return self.first + position * self.step


def assign_strips(
    strip_count: Expr, partition_index: Expr, partition_count: Expr, is_cyclic: bool, builder: ScalarCodeBuilder
) -> StripRange:
    """Return the strips of one partition: contiguous, or round-robin if `is_cyclic`, to balance a triangular domain."""
    if partition_count is ONE:
        return StripRange(ZERO, ONE, strip_count)
    if is_cyclic:
        return StripRange(
            partition_index,
            partition_count,
            builder.bind_value("count", ceil_divide(strip_count - partition_index, partition_count)),
        )
    first = builder.bind_value("first_strip", divide_nonnegative(strip_count * partition_index, partition_count))
    return StripRange(
        first,
        ONE,
        builder.bind_value("count", divide_nonnegative(strip_count * (partition_index + 1), partition_count) - first),
    )


@dataclass(frozen=True)
class GemmBlocking:
    """The partitioning and block sizes of one contraction. Triples are ordered batch, rows, columns."""

    contraction: Contraction
    box: LoopBox
    strips: tuple[StripPartition, StripPartition, StripPartition]
    strip_counts: tuple[Expr, ...]
    partition_counts: tuple[Expr, ...]
    """The shape of the thread grid."""
    k_block_sizes: dict[Var, Expr]
    """The block size of each reduction loop."""
    row_block_size: Expr
    column_block_size: Expr
    """This and `row_block_size` are in strips."""
    skips_right_packing: Expr
    """Whether full strips of the right operand are read without packing."""

    @cached_property
    def partial_sum_elements(self) -> tuple[Load, ...]:
        """The elements that can hold each accumulator between two K blocks. Empty if there are none."""
        targets = tuple(update.target for update in self.contraction.updates if isinstance(update.target, Load))
        return targets or _find_scratch_elements(self.contraction)

    @property
    def tile_height(self) -> Expr:
        return self.strips[1].width

    @property
    def tile_width(self) -> Expr:
        return self.strips[2].width

    def build_unpacked_test(self, columns: LoopRange) -> Expr:
        """Return the condition under which the strip over `columns` is read without packing."""
        return (
            FALSE
            if self.skips_right_packing is FALSE
            else all_of(self.skips_right_packing, op("eq", columns[1] - columns[0], self.tile_width))
        )


def _find_scratch_elements(contraction: Contraction) -> tuple[Load, ...]:
    """Return one element per update that the epilogue overwrites and `contraction` never reads, or an empty tuple."""
    epilogue, update_count = contraction.epilogue, len(contraction.updates)
    free_loops = (*contraction.batch, *contraction.rows, *contraction.columns)
    stored = dict.fromkeys(s.target for s in epilogue if isinstance(s, Assign) and isinstance(s.target, Load))
    written, read = get_effects(*epilogue).writes, get_effects(contraction).reads
    candidates = [
        element
        for element in stored
        if element.buffer not in read and element.type == contraction.accumulator_type
        if is_distinct_per_result(element, free_loops, contraction.reduction)
        and all(written.isdisjoint(collect_symbols(index)) for index in element.index)
    ][:update_count]
    are_distinct = all(is_distinct_element(*pair) for pair in combinations(candidates, 2))
    return tuple(candidates) if are_distinct and len(candidates) == update_count else ()


def build_profitability_test(contraction: Contraction) -> Expr:
    """Return the condition that `contraction` is large enough to tile, and is not a narrow band in a sparse box."""
    domain = contraction.domain

    def count_points(loops: Sequence[Var]) -> Expr:
        return math.prod(
            (cast(domain.get_extent(var), F64) for var in loops[1:]), start=cast(domain.get_extent(loops[0]), F64)
        )

    area = count_points([*contraction.rows, *contraction.columns])
    reduction_size = count_points(contraction.reduction)
    smaller_operand_size = (
        make_min([count_points(contraction.rows), count_points(contraction.columns)]) * reduction_size
    )
    tests = [
        op("le", 4, area),
        op("le", tuning.GEMM_MIN_OPERAND_ELEMENTS, smaller_operand_size),
        op("le", tuning.GEMM_MIN_UPDATE_COUNT, area * reduction_size),
    ]
    is_nonempty = conjoin_constraints(
        [*domain.parameter_constraints, *(domain.get_extent(var) - 1 for var in domain.box)]
    )
    return all_of(is_nonempty, *tests, *_build_band_width_tests(domain))


def _build_band_width_tests(domain: ContractionDomain) -> list[Expr]:
    """Return tests that each pair of opposite constraints of `domain` is at least 1/8 of the box extent apart."""
    return [
        op("le", make_max(domain.get_extent(var) for var in domain.box if var in to_terms(a)), (a + b) * 8)
        for a, b in combinations(domain.constraints, 2)
        if not uses_any_variable(a + b, domain.box)
    ]


def choose_blocking(
    contraction: Contraction, machine: Machine, parallel: bool, builder: ScalarCodeBuilder
) -> GemmBlocking:
    """Return the blocking of `contraction` for `machine`, and append the code that computes it to `builder`."""
    type_ = contraction.accumulator_type
    box = {
        var: (builder.bind_value("start", a), builder.bind_value("stop", b))
        for var, (a, b) in contraction.domain.box.items()
    }
    height = divide_nonnegative(
        vector_ops.get_register_count(), (tuning.GEMM_TILE_VECTOR_COUNT + 1) * len(contraction.updates)
    )
    width = vector_ops.get_lane_count(type_) * tuning.GEMM_TILE_VECTOR_COUNT
    batch, rows, columns = (
        StripPartition({var: box[var] for var in group}, size)
        for group, size in ((contraction.batch, ONE), (contraction.rows, height), (contraction.columns, width))
    )
    strip_counts = tuple(
        builder.bind_value("strip_count", multiply_all(strips.counts)) for strips in (batch, rows, columns)
    )
    extents = {var: box[var][1] - box[var][0] for var in contraction.reduction}
    partition_counts = (
        _choose_thread_grid(strip_counts, multiply_all(list(extents.values())), machine, builder)
        if parallel
        else (ONE, ONE, ONE)
    )

    max_k_block: Expr = const(machine.l1 // tuning.GEMM_L1_BYTES_PER_STEP)
    cache_bytes: Expr = const(machine.l2 * 9 // 16 // len(contraction.right))
    skips_right_packing = (
        op("le", strip_counts[1], tuning.GEMM_MAX_UNPACKED_ROW_STRIPS) if _can_stream(contraction) else FALSE
    )
    if skips_right_packing is not FALSE:
        has_long_rows = all_of(skips_right_packing, op("le", tuning.GEMM_MIN_STREAMING_COLUMN_STRIPS, strip_counts[2]))
        max_k_block = op("select", has_long_rows, tuning.GEMM_MAX_STREAMING_K_BLOCK, max_k_block)
        cache_bytes = op("select", skips_right_packing, 0, cache_bytes)
    k_block_sizes: dict[Var, Expr] = {}
    for var in reversed(contraction.reduction):
        k_block_sizes = {
            var: builder.bind_value(
                "step",
                balance_block_size(
                    extents[var], divide_nonnegative(max_k_block, multiply_all(list(k_block_sizes.values())))
                ),
            ),
            **k_block_sizes,
        }
    line_bytes = builder.bind_value("line_bytes", multiply_all(list(k_block_sizes.values())) * type_.bytes)

    def choose_block_size(axis: int, cache_bytes: Expr, strip_width: Expr) -> Expr:
        strips_per_task = (
            strip_counts[axis]
            if partition_counts[axis] is ONE
            else ceil_divide(strip_counts[axis], partition_counts[axis])
        )
        return builder.bind_value(
            "block", balance_block_size(strips_per_task, divide_nonnegative(cache_bytes, line_bytes * strip_width))
        )

    row_block_size = choose_block_size(1, const(machine.l3 // 4 // len(contraction.left)), height)
    column_block_size = choose_block_size(2, cache_bytes, width)
    return GemmBlocking(
        contraction,
        box,
        (batch, rows, columns),
        strip_counts,
        partition_counts,
        k_block_sizes,
        row_block_size,
        column_block_size,
        skips_right_packing,
    )


def _can_stream(contraction: Contraction) -> bool:
    """Return whether the right operand of `contraction` can be loaded as contiguous vectors without packing."""
    is_contiguous = all(
        isinstance(v, Load)
        and v.type == get_lane_type(v.type, contraction.accumulator_type)
        and compute_access_stride(v, contraction.columns[-1]) is ONE
        for v in contraction.right
    )
    return (
        is_contiguous
        and set(contraction.domain.constraints) <= set(contraction.domain.result_constraints)
        and not contraction.domain.right_constraints
    )


def _choose_thread_grid(
    strip_counts: Sequence[Expr], reduction_size: Expr, machine: Machine, builder: ScalarCodeBuilder
) -> tuple[Expr, Expr, Expr]:
    """Partition only the batch if that is balanced. Otherwise search for the grid that minimizes the largest task."""
    batch, rows, columns = strip_counts
    threads_per_step: Expr = const(tuning.GEMM_TILE_STEP_WORK / machine.tuning.thread_work, F64)
    work = math.prod((cast(factor, F64) for factor in (*strip_counts, reduction_size)), start=threads_per_step)
    threads = builder.bind_value("threads", make_max([cast(make_min([work, cast(op("threads"), F64)]), INT), ONE]))
    batch_partitions, grid_threads = ONE, threads
    if batch is not ONE:
        is_balanced = op("or", op("eq", op("truncmod", batch, threads), 0), op("le", threads * 8, batch))
        batch_partitions = builder.bind_value(
            "batch_parts", op("select", is_balanced, threads, make_min([batch, threads]))
        )
        grid_threads = builder.bind_value("grid_threads", op("select", is_balanced, ONE, threads))
    row_partitions = builder.create_variable("row_parts")
    best_cost = builder.create_variable("best_cost")
    candidate = builder.create_variable("candidate")
    builder.statements += [Assign(row_partitions, ONE), Assign(best_cost, const(2**62))]
    loop_builder = ScalarCodeBuilder(builder.name_generator)
    rows_per_task = loop_builder.bind_value("rows_per_task", ceil_divide(rows, candidate))
    cost = loop_builder.bind_value(
        "cost",
        (rows_per_task + tuning.GEMM_PACKING_COST)
        * ceil_divide(columns, divide_nonnegative(grid_threads, candidate))
        * 4
        + rows_per_task,
    )
    best_update = If(op("lt", cost, best_cost), (Assign(best_cost, cost), Assign(row_partitions, candidate)))
    builder.statements.append(
        For(candidate, ONE, make_min([grid_threads, rows]) + 1, (*loop_builder.take_statements(), best_update))
    )
    return (
        batch_partitions,
        row_partitions,
        builder.bind_value("column_parts", make_min([divide_nonnegative(grid_threads, row_partitions), columns])),
    )
