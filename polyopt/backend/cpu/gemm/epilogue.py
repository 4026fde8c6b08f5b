"""Merge a finished tile into the results, with the initial value in the first K block and the epilogue in the last."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from polyopt.analysis.linear_constraints import build_loop_nest, conjoin_constraints, minimize_over_box
from polyopt.backend.cpu.gemm.block_sizes import GemmBlocking
from polyopt.ir import Assign, Block, Buffer, Const, Expr, If, Load, LoopKind, Var, all_of, op
from polyopt.ir.contraction import LoopBox
from polyopt.ir.reductions import get_reduction_identity


@dataclass(frozen=True)
class TileEpilogue:
    """Generates the code that follows the K loop of one register tile."""

    blocking: GemmBlocking
    tile_box: LoopBox
    """The row and column ranges of the tile."""
    k_block: LoopBox
    tile_buffers: Sequence[Buffer]
    scratch_elements: Sequence[Load]

    @cached_property
    def initial_accumulators(self) -> list[Expr]:
        """The initial values of the accumulator registers. A constant initial value is folded in at no cost."""
        contraction = self.blocking.contraction
        identities = [
            get_reduction_identity(update.operator, contraction.accumulator_type) for update in contraction.updates
        ]
        if not self._initializes_registers:
            return identities
        return [
            op("select", self._build_boundary_test(0), value, other)
            for value, other in zip(contraction.initial_values, identities, strict=True)
        ]

    @cached_property
    def _initializes_registers(self) -> bool:
        initial = self.blocking.contraction.initial_values
        return bool(initial) and all(isinstance(value, Const) for value in initial)

    def _build_boundary_test(self, bound_index: int) -> Expr:
        """Return the condition that this is the first (`bound_index` 0) or the last (1) K block."""
        return all_of(
            *(op("eq", span[bound_index], self.blocking.box[var][bound_index]) for var, span in self.k_block.items())
        )

    def build_code(self) -> Block:
        """Return the loops that merge `tile_buffers` into the results or the partial sums."""
        contraction = self.blocking.contraction
        row, column = (var - span[0] for var, span in self.tile_box.items())
        sums = [tile_buffer[row, column] for tile_buffer in self.tile_buffers]
        partial_sums = self.blocking.partial_sum_elements or [
            first.buffer[(*first.index[:-2], row, column)] for first in self.scratch_elements
        ]
        targets = [update.target for update in contraction.updates]

        def build_updates(destinations: Sequence[Var | Load], old_values: Sequence[Expr]) -> Block:
            parts = zip(contraction.updates, destinations, old_values, sums, strict=True)
            return tuple(Assign(destination, op(update.operator, old, new)) for update, destination, old, new in parts)

        if not contraction.initial_values and not contraction.epilogue:
            return self._build_tile_loops(build_updates(partial_sums, partial_sums), hot=True)
        if not contraction.epilogue:
            first_block_code = (
                tuple(map(Assign, partial_sums, sums, strict=True))
                if self._initializes_registers
                else build_updates(partial_sums, contraction.initial_values)
            )
            return (
                If(
                    self._build_boundary_test(0),
                    self._build_tile_loops(first_block_code, hot=True),
                    self._build_tile_loops(build_updates(partial_sums, partial_sums)),
                ),
            )
        accumulation = self._build_tile_loops(build_updates(sums, partial_sums), hot=not contraction.initial_values)
        if contraction.initial_values:
            first_block_code = (
                ()
                if self._initializes_registers
                else self._build_tile_loops(build_updates(sums, contraction.initial_values), hot=True)
            )
            accumulation = (If(op("not", self._build_boundary_test(0)), accumulation, first_block_code),)
        last_block_code = self._build_tile_loops(
            (*map(Assign, targets, sums, strict=True), *contraction.epilogue), hot=True
        )
        return *accumulation, If(
            self._build_boundary_test(1),
            last_block_code,
            self._build_tile_loops(tuple(map(Assign, partial_sums, sums, strict=True))),
        )

    def _build_tile_loops(self, body: Block, hot: bool = False) -> Block:
        """Return loops that run `body` for each result of the tile.

        A `hot` loop runs even if K is small, so it gets a version with a constant trip count for full tiles.
        """
        constraints, width = self.blocking.contraction.domain.result_constraints, self.blocking.tile_width
        general = build_loop_nest(self.tile_box, constraints, body, LoopKind.VECTOR)
        if not hot:
            return general
        column, (start, stop) = list(self.tile_box.items())[-1]
        is_full_tile = all_of(
            op("eq", stop - start, width),
            conjoin_constraints(minimize_over_box(constraint, self.tile_box) for constraint in constraints),
        )
        return (
            If(
                is_full_tile,
                build_loop_nest({**self.tile_box, column: (start, start + width)}, (), body, LoopKind.VECTOR),
                general,
            ),
        )
