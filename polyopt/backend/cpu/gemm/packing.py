"""Pack blocks of the operands into the order in which the microkernel reads them."""

from dataclasses import dataclass

from polyopt.analysis.contraction import has_small_stride, uses_any_variable
from polyopt.analysis.linear_constraints import build_loop_nest, conjoin_constraints, minimize_over_box
from polyopt.backend.cpu.gemm.block_sizes import GemmBlocking
from polyopt.backend.cpu.gemm.operand_vectors import get_lane_type, get_vector_offset
from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.ir import (
    ZERO,
    Assign,
    Block,
    Buffer,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Var,
    all_of,
    cast,
    const,
    make_buffer,
    op,
)
from polyopt.ir.contraction import Constraints, LoopBox, LoopRange
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import collect_loads
from polyopt.target import tuning


@dataclass(frozen=True)
class PackedPanels:
    """The packed left or right operands. `strip_var` iterates within a strip, and is the last axis if `interleaved`."""

    buffers: dict[Expr, Buffer]
    strip_var: Var
    interleaved: bool
    constraints: Constraints
    """The constraints under which the operands' loads are in bounds."""

    def get_element(self, value: Expr, strip: Expr, offset: Expr, k_block: LoopBox) -> Load:
        """Return the packed element of `value` at `offset` in `strip`, for the current step of `k_block`."""
        k_indices = [var - start for var, (start, _) in k_block.items()]
        return self.buffers[value][(strip, *k_indices, offset) if self.interleaved else (strip, offset, *k_indices)]

    def build_copies(self, strip: Expr, span: LoopRange, k_block: LoopBox) -> Block:
        """Return the assignments that pack the current element of each operand into `strip`."""
        offset = self.strip_var - span[0]
        return tuple(
            Assign(self.get_element(value, strip, offset, k_block), cast(value, packed.type))
            for value, packed in self.buffers.items()
        )


def create_left_panels(blocking: GemmBlocking, name_generator: NameGenerator) -> PackedPanels:
    """Return panels for the left operands, except constants and loads that are contiguous along K or row-invariant."""
    contraction = blocking.contraction
    row, k_var = contraction.rows[-1], contraction.reduction[-1]

    def can_skip_packing(value: Expr) -> bool:
        if isinstance(value, Load):
            return has_small_stride(value, k_var) or not uses_any_variable(value, [row])
        return not uses_any_variable(value, contraction.domain.box) and not collect_loads(value)

    values = [value for value in contraction.left if not can_skip_packing(value)]
    interleaved = not any(has_small_stride(value, k_var) for value in values)
    k_shape = tuple(blocking.k_block_sizes.values())
    shape = (
        blocking.row_block_size,
        *((*k_shape, blocking.tile_height) if interleaved else (blocking.tile_height, *k_shape)),
    )
    buffers = {
        value: make_buffer(
            name_generator("packed_left"), get_lane_type(value.type, contraction.accumulator_type), shape
        )
        for value in values
    }
    return PackedPanels(buffers, row, interleaved, contraction.domain.left_constraints)


def create_right_panels(blocking: GemmBlocking, name_generator: NameGenerator) -> PackedPanels:
    """Return panels for all right operands."""
    contraction = blocking.contraction
    shape = (blocking.column_block_size, *blocking.k_block_sizes.values(), blocking.tile_width)
    buffers = {
        value: make_buffer(
            name_generator("packed_right"), get_lane_type(value.type, contraction.accumulator_type), shape
        )
        for value in contraction.right
    }
    return PackedPanels(buffers, contraction.columns[-1], True, contraction.domain.right_constraints)


def pack_left_strip(panels: PackedPanels, strip: Expr, span: LoopRange, k_block: LoopBox, height: Expr) -> Block:
    """Return loops that pack the rows in `span` of `k_block` into `strip`."""
    copies = panels.build_copies(strip, span, k_block)
    if not panels.interleaved:
        return build_loop_nest({panels.strip_var: span, **k_block}, panels.constraints, copies, LoopKind.VECTOR)
    return _build_copy_loops(panels, span, k_block, height, copies, ())


def pack_right_strip(
    panels: PackedPanels,
    strip: Expr,
    span: LoopRange,
    k_block: LoopBox,
    blocking: GemmBlocking,
    name_generator: NameGenerator,
) -> Block:
    """Return loops that pack the columns in `span` of `k_block` into `strip`.

    Unused lanes are zeroed, since arithmetic on uninitialized bits, such as subnormals, can be slow.
    """
    width, accumulator_type = blocking.tile_width, blocking.contraction.accumulator_type
    vector = Var(name_generator("vector"), width.type)
    zero_stores = tuple(
        Assign(
            vector_ops.load_vector(
                panels.get_element(value, strip, get_vector_offset(vector, packed.type, accumulator_type), k_block)
            ),
            vector_ops.broadcast_scalar(const(0, packed.type)),
        )
        for value, packed in panels.buffers.items()
    )
    zero_fill = build_loop_nest(
        k_block, (), (For(vector, ZERO, const(tuning.GEMM_TILE_VECTOR_COUNT), zero_stores, kind=LoopKind.UNROLLED),)
    )
    return _build_copy_loops(panels, span, k_block, width, panels.build_copies(strip, span, k_block), zero_fill)


def _build_copy_loops(
    panels: PackedPanels, span: LoopRange, k_block: LoopBox, width: Expr, copies: Block, padding: Block
) -> Block:
    """Return loops around `copies`: with a constant trip count for a full strip, and otherwise after `padding`."""
    box = {**k_block, panels.strip_var: span}
    is_full_strip = all_of(
        op("eq", span[1] - span[0], width),
        conjoin_constraints(minimize_over_box(constraint, box) for constraint in panels.constraints),
    )
    full_strip_loops = build_loop_nest(
        {**k_block, panels.strip_var: (span[0], span[0] + width)}, (), copies, LoopKind.VECTOR
    )
    return (
        If(
            is_full_strip,
            full_strip_loops,
            (*padding, *build_loop_nest(box, panels.constraints, copies, LoopKind.VECTOR)),
        ),
    )
