"""The remarks for a contraction that is lowered to a microkernel."""

from polyopt.backend.cpu.gemm.block_sizes import GemmBlocking
from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.ir import Block, Type, const
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.remarks import emit_block_remark
from polyopt.ir.traversal import substitute_expr
from polyopt.target.cpu import Machine


def emit_gemm_remarks(
    loops: Block, accumulator_type: Type, blocking: GemmBlocking, machine: Machine, parallel: bool
) -> None:
    """Report the threads, lanes and register tile that `blocking` has on `machine`, at the source lines of `loops`."""
    lane_count = accumulator_type.to_vector().count_lanes(machine.vector_bytes)
    properties = {
        vector_ops.get_lane_count(accumulator_type): const(lane_count),
        vector_ops.get_register_count(): const(machine.vector_registers),
    }
    height, width = (
        evaluate_expr(substitute_expr(size, properties), {}) for size in (blocking.tile_height, blocking.tile_width)
    )
    if parallel:
        emit_block_remark(loops, "threads", "over blocks of the contraction, whose count grows with its size")
    emit_block_remark(loops, "vectors", f"{lane_count} lanes")
    emit_block_remark(loops, "registers", f"tiles of {height} by {width} on packed operands, except at small sizes")
