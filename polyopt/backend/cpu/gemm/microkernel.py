"""The BLIS microkernel: accumulate a register tile over one K block, then update the results."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property

from polyopt.analysis.contraction import uses_any_variable
from polyopt.analysis.linear_constraints import (
    build_loop_nest,
    conjoin_constraints,
    maximize_over_box,
    minimize_over_box,
    solve_for_bounds,
    tighten_range,
)
from polyopt.backend.cpu.gemm.block_sizes import GemmBlocking
from polyopt.backend.cpu.gemm.epilogue import TileEpilogue
from polyopt.backend.cpu.gemm.operand_vectors import get_lane_type, get_vector_offset, vectorize_operand
from polyopt.backend.cpu.gemm.packing import PackedPanels
from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.ir import (
    FALSE,
    INT,
    TRUE,
    ZERO,
    Alloc,
    Assign,
    Block,
    Buffer,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Op,
    Type,
    Var,
    all_of,
    cast,
    const,
    make_buffer,
    op,
)
from polyopt.ir.contraction import Constraints, ContractionUpdate, LoopBox, LoopRange
from polyopt.ir.expr import make_max, make_min
from polyopt.ir.names import NameGenerator
from polyopt.ir.stmt import guard_block
from polyopt.ir.traversal import substitute_expr
from polyopt.target import tuning


@dataclass(frozen=True)
class Microkernel:
    """Generates the code of one tile. The batch loops and the outer row and column loops are free variables in it."""

    blocking: GemmBlocking
    left: PackedPanels
    right: PackedPanels
    row_strip: Expr
    column_strip: Expr
    """This and `row_strip` are indices into the packed panels."""
    rows: LoopRange
    columns: LoopRange
    k_block: LoopBox
    scratch_elements: tuple[Load, ...]
    """The origin of the tile in each of the task's scratch buffers, used if there are no `partial_sum_elements`."""
    name_generator: NameGenerator

    def build_code(self) -> Block:
        """Return the code of the tile, guarded by a test that it intersects the domain."""
        contraction = self.blocking.contraction
        constraints = (
            contraction.domain.result_constraints
            if contraction.initial_values or contraction.epilogue
            else contraction.domain.constraints
        )
        intersects_domain = conjoin_constraints(
            maximize_over_box(constraint, {**self._tile_box, **self.k_block}) for constraint in constraints
        )
        allocations = tuple(map(Alloc, self._tile_buffers))
        return guard_block(
            intersects_domain,
            (*allocations, *self._build_unmasked_steps(), *self._build_masked_steps(), *self._epilogue.build_code()),
        )

    @cached_property
    def _type(self) -> Type:
        return self.blocking.contraction.accumulator_type

    @cached_property
    def _lane_count(self) -> Expr:
        return vector_ops.get_lane_count(self._type)

    @cached_property
    def _tile_box(self) -> LoopBox:
        return {self.left.strip_var: self.rows, self.right.strip_var: self.columns}

    @cached_property
    def _step_constraints(self) -> Constraints:
        """The constraints under which a K step contributes to a result and its loads are in bounds."""
        contraction = self.blocking.contraction
        return tuple(
            dict.fromkeys(
                [
                    *(
                        constraint
                        for constraint in contraction.domain.constraints
                        if constraint not in contraction.domain.result_constraints
                    ),
                    *self.left.constraints,
                ]
            )
        )

    @cached_property
    def _row(self) -> Var:
        return Var(self.name_generator("row"), INT)

    @cached_property
    def _vector(self) -> Var:
        return Var(self.name_generator("vector"), INT)

    @cached_property
    def _tile_buffers(self) -> list[Buffer]:
        shape = self.blocking.tile_height, self.blocking.tile_width
        return [make_buffer(self.name_generator("tile"), self._type, shape) for _ in self.blocking.contraction.updates]

    @cached_property
    def _epilogue(self) -> TileEpilogue:
        return TileEpilogue(self.blocking, self._tile_box, self.k_block, self._tile_buffers, self.scratch_elements)

    def _get_tile_vectors(self) -> list[Load]:
        return [
            vector_ops.load_vector(tile_buffer[self._row, self._vector * self._lane_count])
            for tile_buffer in self._tile_buffers
        ]

    def _unroll_vectors(self, vector_count: int, body: Block) -> Block:
        return (For(self._vector, ZERO, const(vector_count), body, kind=LoopKind.UNROLLED),)

    def _unroll_rows(self, body: Block) -> Block:
        return (For(self._row, ZERO, self.blocking.tile_height, body, kind=LoopKind.UNROLLED),)

    def _create_accumulators(self, vector_count: int) -> list[Load]:
        shape = self.blocking.tile_height, vector_count
        return [
            make_buffer(self.name_generator("accumulators"), self._type.to_vector(), shape)[self._row, self._vector]
            for _ in self._tile_buffers
        ]

    def _accumulate_in_registers(
        self, vector_count: int, accumulators: list[Load], initial_values: list[Expr], k_loops: Block
    ) -> Block:
        """Initialize `accumulators`, run `k_loops`, and spill the accumulators to the tile buffers."""
        initialization = self._unroll_rows(
            self._unroll_vectors(vector_count, tuple(map(Assign, accumulators, initial_values, strict=True)))
        )
        spill = self._unroll_rows(
            self._unroll_vectors(vector_count, tuple(map(Assign, self._get_tile_vectors(), accumulators, strict=True)))
        )
        return *(Alloc(register.buffer) for register in accumulators), *initialization, *k_loops, *spill

    def _build_unmasked_steps(self) -> Block:
        """Return the K steps that apply to the whole tile, with a variant for each vector count of a partial strip."""
        origin = {
            self.left.strip_var: self.rows[0] + self._row,
            self.right.strip_var: self.columns[0] + self._vector * self._lane_count,
        }
        initial_values = [vector_ops.broadcast_scalar(value) for value in self._epilogue.initial_accumulators]
        for index, element in enumerate(self.blocking.partial_sum_elements):
            initial_values[index] = vector_ops.attach_prefetch(
                initial_values[index], _substitute_indices(element, origin)
            )
        constraints = [minimize_over_box(constraint, self._tile_box) for constraint in self._step_constraints]

        def build_variant(vector_count: int, is_unpacked: bool = False) -> Block:
            accumulators = self._create_accumulators(vector_count)
            preloads, right = self._preload_right_vectors(vector_count, self._load_right_vectors(is_unpacked))
            step = (
                *preloads,
                *self._unroll_rows(self._unroll_vectors(vector_count, self._build_update(accumulators, right))),
            )
            return self._accumulate_in_registers(
                vector_count, accumulators, initial_values, build_loop_nest(self.k_block, constraints, step)
            )

        code = build_variant(1)
        for vector_count in range(2, tuning.GEMM_TILE_VECTOR_COUNT + 1):
            code = (
                If(
                    op("lt", self._lane_count * (vector_count - 1), self.columns[1] - self.columns[0]),
                    build_variant(vector_count),
                    code,
                ),
            )
        if (is_unpacked := self.blocking.build_unpacked_test(self.columns)) is not FALSE:
            code = (If(is_unpacked, build_variant(tuning.GEMM_TILE_VECTOR_COUNT, is_unpacked=True), code),)
        if not self._step_constraints:
            return code
        zero_fill = tuple(
            Assign(spilled, vector_ops.broadcast_scalar(const(0, self._type))) for spilled in self._get_tile_vectors()
        )
        is_narrow = op("le", self.columns[1] - self.columns[0], self._lane_count * (tuning.GEMM_TILE_VECTOR_COUNT - 1))
        return If(is_narrow, self._unroll_rows(self._unroll_vectors(tuning.GEMM_TILE_VECTOR_COUNT, zero_fill))), *code

    def _build_masked_steps(self) -> Block:
        """Return the K steps that apply to part of the tile. A branch skips rows, and a mask disables lanes."""
        if not self._step_constraints:
            return ()
        row, column = self.left.strip_var, self.right.strip_var
        row_constraints = [
            substitute_expr(constraint, {row: self._clamped_row}) for constraint in self._step_constraints
        ]
        lane_indices = make_buffer(self.name_generator("lane_indices"), self._type, (self.blocking.tile_width,))
        lane = vector_ops.load_vector(lane_indices[self._vector * self._lane_count])

        def clamp_to_lanes(value: Expr) -> Expr:
            return vector_ops.broadcast_scalar(
                cast(make_min([make_max([value - self.columns[0], ZERO]), self.blocking.tile_width]), self._type)
            )

        starts, stops = solve_for_bounds(column, row_constraints)
        mask = all_of(
            *(op("le", clamp_to_lanes(start), lane) for start in starts),
            *(op("lt", lane, clamp_to_lanes(stop)) for stop in stops),
        )
        accumulators = self._create_accumulators(tuning.GEMM_TILE_VECTOR_COUNT)
        step = self._build_update(accumulators, self._load_right_vectors(), mask)
        steps = self._unroll_rows(
            guard_block(
                conjoin_constraints(
                    constraint for constraint in row_constraints if not uses_any_variable(constraint, [column])
                ),
                self._unroll_vectors(tuning.GEMM_TILE_VECTOR_COUNT, step),
            )
        )
        code = self._accumulate_in_registers(
            tuning.GEMM_TILE_VECTOR_COUNT,
            accumulators,
            list(self._get_tile_vectors()),
            self._build_boundary_loops(steps),
        )
        if mask is not TRUE:
            lane_index = Var(self.name_generator("lane"), INT)
            fill = For(
                lane_index,
                ZERO,
                self.blocking.tile_width,
                (Assign(lane_indices[lane_index], cast(lane_index, self._type)),),
                kind=LoopKind.VECTOR,
            )
            code = Alloc(lane_indices), fill, *code
        is_inside_domain = conjoin_constraints(
            minimize_over_box(constraint, {**self._tile_box, **self.k_block}) for constraint in self._step_constraints
        )
        return (If(op("not", is_inside_domain), code),)

    def _build_boundary_loops(self, body: Block) -> Block:
        """Loop over the K block, except for the unmasked steps, which are one subrange of the innermost loop."""
        *outer, last = self.k_block
        any_point_constraints = [maximize_over_box(constraint, self._tile_box) for constraint in self._step_constraints]
        all_point_constraints = [minimize_over_box(constraint, self._tile_box) for constraint in self._step_constraints]
        start, stop = tighten_range(last, self.k_block[last], any_point_constraints)
        inner_start, inner_stop = tighten_range(last, self.k_block[last], all_point_constraints)
        has_interior = all_of(
            op("lt", inner_start, inner_stop),
            conjoin_constraints(
                constraint for constraint in all_point_constraints if not uses_any_variable(constraint, [last])
            ),
        )
        side = Var(self.name_generator("boundary"), INT)
        is_prologue = op("eq", side, 0)
        boundary_loop = For(
            last,
            op("select", is_prologue, start, op("select", has_interior, inner_stop, stop)),
            op("select", all_of(is_prologue, has_interior), inner_start, stop),
            body,
        )
        outer_constraints = [
            constraint for constraint in any_point_constraints if not uses_any_variable(constraint, [last])
        ]
        return build_loop_nest(
            {var: self.k_block[var] for var in outer}, outer_constraints, (For(side, ZERO, const(2), (boundary_loop,)),)
        )

    @cached_property
    def _clamped_row(self) -> Expr:
        """The row index, clamped to the last row. The sums of the excess rows are discarded."""
        return make_min([self.rows[0] + self._row, self.rows[1] - 1])

    def _load_right_vectors(self, is_unpacked: bool = False) -> dict[Expr, Expr]:
        """Map each right operand to a load of its current vector."""
        vectors: dict[Expr, Expr] = {}
        for value in self.blocking.contraction.right:
            offset = get_vector_offset(self._vector, get_lane_type(value.type, self._type), self._type)
            if is_unpacked and isinstance(value, Load):
                current, prefetched = (
                    _substitute_indices(
                        value, {self.right.strip_var: self.columns[0] + offset + self.blocking.tile_width * n}
                    )
                    for n in (0, tuning.GEMM_PREFETCH_DISTANCE)
                )
                vectors[value] = vector_ops.attach_prefetch(vector_ops.load_vector(current), prefetched)
            else:
                vectors[value] = vector_ops.load_vector(
                    self.right.get_element(value, self.column_strip, offset, self.k_block)
                )
        return vectors

    def _preload_right_vectors(
        self, vector_count: int, right: Mapping[Expr, Expr]
    ) -> tuple[Block, Mapping[Expr, Expr]]:
        """Load the vectors in `right` once for all rows. Only a single FMA per step leaves enough free registers."""
        contraction = self.blocking.contraction
        if (
            len(contraction.updates) > 1
            or len(right) > 1
            or not _is_single_fma(contraction.updates[0], {*contraction.left, *right})
        ):
            return (), right
        ((value, vector),) = right.items()
        registers = make_buffer(self.name_generator("right_vectors"), self._type.to_vector(), (vector_count,))
        register = registers[self._vector]
        # With no free register, GCC may spill an accumulator, which costs far more than reloading one vector.
        pinned = op(
            "select",
            op("lt", self._vector, tuning.GEMM_TILE_VECTOR_COUNT - 1),
            vector_ops.pin_to_register(vector),
            vector,
        )
        preloads = self._unroll_vectors(vector_count, (Assign(register, pinned),))
        return (Alloc(register.buffer), *preloads), {value: register}

    def _build_update(self, accumulators: list[Load], right: Mapping[Expr, Expr], mask: Expr = TRUE) -> Block:
        """Return one K step for the current row and vector of `accumulators`, in the lanes of `mask`."""
        contraction, row = self.blocking.contraction, self._clamped_row
        vector_values = dict(right)
        for value in contraction.left:
            is_packed = value in self.left.buffers
            scalar = (
                self.left.get_element(value, self.row_strip, row - self.rows[0], self.k_block) if is_packed else value
            )
            vector_values[value] = vector_ops.broadcast_scalar(
                cast(substitute_expr(scalar, {self.left.strip_var: row}), get_lane_type(value.type, self._type))
            )
        code = []
        for update, register in zip(contraction.updates, accumulators, strict=True):
            total = _accumulate_operand(
                update.operator, register, vectorize_operand(update.operand, vector_values, self._vector, self._type)
            )
            code.append(Assign(register, total if mask is TRUE else op("select", mask, total, register)))
        return tuple(code)


def _is_single_fma(update: ContractionUpdate, factors: Set[Expr]) -> bool:
    """Return whether `update` is one fused multiply-add of members of `factors`."""
    match update.operator, [term for _, term in _iterate_summands(update.operand, False)]:
        case "add", [Op("mul", args, type_)]:
            return type_.is_float and factors >= set(args)
    return False


def _substitute_indices(load: Load, point: Mapping[Var, Expr]) -> Load:
    return load.buffer[tuple(substitute_expr(index, point) for index in load.index)]


def _accumulate_operand(operator: str, total: Expr, operand: Expr) -> Expr:
    """Combine `total` and `operand` with `operator`, using fused multiply-adds for floating-point sums."""
    if operator != "add" or not total.type.is_float:
        return op(operator, total, operand)
    for is_negated, term in _iterate_summands(operand, False):
        match term:
            case Op("mul", (a, b)):
                total = vector_ops.subtract_product(total, a, b) if is_negated else op("muladd", a, b, total)
            case _:
                total = total - term if is_negated else total + term
    return total


def _iterate_summands(value: Expr, negative: bool) -> Iterator[tuple[bool, Expr]]:
    """Yield each term of `value`, preceded by whether it is negated.

    Only products are split off a sum: a difference of nearly equal values must be computed before it is accumulated.
    """
    match value:
        case Op("neg", (a,)):
            yield from _iterate_summands(a, not negative)
        case Op("add" | "sub" as name, (a, Op("mul") as b)):
            yield from _iterate_summands(a, negative)
            yield negative != (name == "sub"), b
        case _:
            yield negative, value
