"""Expand the accumulators of a vector loop, so that the C compiler never has to reassociate arithmetic.

Each accumulator becomes a small array with one element per lane, which C compilers keep in registers:

    for i in range(n):  # vector          for block in range(n // 32):
        s += a[i]                             for group in range(4):  # unrolled
                                                  for lane in range(8):  # vector
                                                      lanes[8 * group + lane] += a[32 * block + 8 * group + lane]
                                          <the same for single vectors>
                                          s += sum(lanes)
                                          <remainder loop>
"""

from dataclasses import replace

from polyopt.analysis.access_pattern import find_scatter_add_buffers
from polyopt.analysis.cost_model import estimate_block_cost, get_operation_cost
from polyopt.analysis.loop_info import compute_trip_count, is_innermost
from polyopt.analysis.loop_parallelism import CarriedScalars, find_carried_scalars
from polyopt.analysis.taint import find_data_dependent_scalars
from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.backend.cpu.vectorize.inner_loops import can_vectorize_masked
from polyopt.backend.cpu.vectorize.lane_arrays import LaneArrays, choose_lane_type, collect_lane_types, is_widened_sum
from polyopt.backend.cpu.vectorize.prepare import find_unsupported_statement, is_latency_bound
from polyopt.ir import (
    TRUE,
    ZERO,
    Assign,
    Block,
    Buffer,
    Const,
    Declare,
    Expr,
    For,
    Function,
    If,
    LoopKind,
    Op,
    Stmt,
    Type,
    Var,
    const,
    op,
)
from polyopt.ir.effects import collect_symbols
from polyopt.ir.expr import compute_element_step
from polyopt.ir.names import get_base_name
from polyopt.ir.stmt import guard_block
from polyopt.ir.traversal import (
    collect_expressions,
    collect_loads,
    collect_nodes,
    collect_variables,
    map_statements,
    substitute_block,
)
from polyopt.target import tuning
from polyopt.target.cpu import Machine
from polyopt.transforms.pass_context import LoweringContext
from polyopt.transforms.promote_accumulators import (
    iterate_reduction_updates,
)


def vectorize_reductions(function: Function, machine: Machine) -> Function:
    """Expand the accumulators of the innermost vector loops in `function`. Call after `lower_parallel_loops`."""
    context = LoweringContext.from_function(function, machine)

    def visit_statement(stmt: Stmt) -> Block:
        if isinstance(stmt, For) and stmt.kind is LoopKind.VECTOR and is_innermost(stmt):
            return expand_carried_scalars(stmt, context)
        return (stmt,)

    return replace(function, body=map_statements(function.body, visit_statement))


def expand_carried_scalars(loop: For, context: LoweringContext) -> Block:
    """Return the innermost vector `loop`, which must be vectorizable, as loops without loop-carried scalars."""
    scalars = find_carried_scalars(loop, context.function.math)
    assert scalars is not None
    loop = replace(loop, reduces=frozenset(symbol for symbol in loop.reduces if isinstance(symbol, Buffer)))
    return _expand_accumulators(replace(loop, kind=LoopKind.SERIAL), scalars, context) if scalars.scalars else (loop,)


def find_inner_loop_rejection(loop: For, context: LoweringContext) -> str | None:
    """Return why the innermost parallel `loop` must not be a vector loop, or None if it can be one."""
    if rejection := find_unsupported_statement(loop.body, Assign, If, Declare):
        return rejection
    if _is_gather_bound(loop):
        return "gathers would cost more than the arithmetic"
    reduced_buffers = {symbol for symbol in loop.reduces if isinstance(symbol, Buffer)}
    if not reduced_buffers <= find_scatter_add_buffers(loop, context.function.math):
        return "an array reduction is not a profitable scatter-add"
    if reduced_buffers and context.machine.vector_bytes < 32:
        return "a scatter-add needs vectors of at least 32 bytes"
    scalars = find_carried_scalars(loop, context.function.math)
    if scalars is None:
        return f'a loop-carried scalar is not a reduction that math="{context.function.math}" may reorder'
    if not scalars.scalars:
        return None
    if isinstance(trip_count := compute_trip_count(loop), Const) and trip_count.value < tuning.MIN_VECTOR_TRIP_COUNT:
        return f"the trip count of the reduction is below {tuning.MIN_VECTOR_TRIP_COUNT}"
    if any(type_.vector for type_ in collect_lane_types(loop.body)):
        return "the body already has vector operations"
    return None


def _is_gather_bound(loop: For) -> bool:
    """Return whether `loop` has too little floating-point arithmetic to amortize the cost of its gathers."""
    loaded_scalars = find_data_dependent_scalars(loop.body)
    indices = [access.index for access in collect_loads(*collect_expressions(loop.body))]
    gather_count = sum(
        1
        for index in indices
        if any(loop.var in collect_variables(*collect_loads(i)) or collect_symbols(i) & loaded_scalars for i in index)
    )
    float_operations = [
        node
        for node in collect_nodes(*collect_expressions(loop.body))
        if isinstance(node, Op) and _is_float_operation(node)
    ]
    return sum(get_operation_cost(node.name) for node in float_operations) < tuning.GATHER_COST * gather_count


def _is_float_operation(node: Op) -> bool:
    return any(value.type.is_float for value in (node, *node.args))


def _choose_interleave_count(loop: For, scalars: CarriedScalars, lane_type: Type, context: LoweringContext) -> int:
    """Return the number of accumulator vectors per reduction: a power of two that hides the update latency."""
    float_accumulators = [
        var for var in (*scalars.reductions, *(s.key for s in scalars.arg_reductions)) if var.type.is_float
    ]
    chain_count = sum(
        1 if is_widened_sum(loop.body, var) else max(1, var.type.bits // lane_type.bits) for var in float_accumulators
    )
    trip_count = compute_trip_count(loop)
    if not all(
        isinstance(compute_element_step(access, loop.var), Const)
        for access in collect_loads(*collect_expressions(loop.body))
    ):
        return 1
    if (
        not float_accumulators
        or estimate_block_cost(loop.body) > tuning.MAX_INTERLEAVED_REDUCTION_COST * len(float_accumulators)
        or (isinstance(trip_count, Const) and trip_count.value < 64)
    ):
        return 1
    return 1 << (max(1, context.machine.tuning.accumulators // chain_count).bit_length() - 1)


def _expand_accumulators(loop: For, scalars: CarriedScalars, context: LoweringContext) -> Block:
    """Return vector loops with per-lane accumulators for `scalars`, followed by a masked or scalar remainder."""
    prologue: list[Stmt] = []
    start, stop = (
        context.create_temporary(prologue, f"{get_base_name(loop.var.name)}_{n}", getattr(loop, n))
        for n in ("start", "stop")
    )
    loop, lane_type = replace(loop, start=start, stop=stop), choose_lane_type(loop.body, context.machine)
    interleave_count = _choose_interleave_count(loop, scalars, lane_type, context)
    width = vector_ops.get_lane_count(lane_type)
    tracks_order = scalars.arg_reductions or {"min", "max"} & {
        operator for var, operator in scalars.reductions.items() if var.type.is_float
    }
    width_factor = 2 if interleave_count == 1 and not tracks_order and is_latency_bound(loop.body) else 1
    width *= width_factor
    lanes = LaneArrays(context, lane_type, interleave_count * width_factor, context.create_variable("slot"))
    body = loop.body
    for arg_reduction in scalars.arg_reductions:
        body = lanes.expand_arg_reduction(body, arg_reduction, loop)
    for var, operator in scalars.reductions.items():
        has_signed_zero_ties = (
            var.type.is_float and operator in ("min", "max") and not _excludes_negative_zero(loop.body, var)
        )
        body = (lanes.expand_float_extremum if has_signed_zero_ties else lanes.expand_reduction)(body, var, operator)
    trip_count = context.create_temporary(prologue, "trip_count", compute_trip_count(loop))
    vector_count = context.create_temporary(prologue, "vector_count", op("truncdiv", trip_count, width))
    block = context.create_variable("block")
    group = context.create_variable("group")
    lane = context.create_variable("lane")

    def build_lane_loop(vector_index: Expr, position: Expr = ZERO, is_valid_lane: Expr = TRUE) -> For:
        lane_body = lanes.add_reloads_and_spills(guard_block(is_valid_lane, body))
        index = start + (vector_index * width + lane) * loop.step
        lane_body = substitute_block(
            lane_body, {loop.var: index, lanes.slot: position * width + lane, lanes.vector_index: vector_index}
        )
        return For(lane, ZERO, width, lane_body, kind=LoopKind.VECTOR, reduces=loop.reduces, location=loop.location)

    def reduce_range(first: Expr, last: Expr, *tail: Stmt) -> Block:
        remainder_start = last - (last - first) % interleave_count if interleave_count > 1 else first
        unrolled = For(
            group, ZERO, const(interleave_count), (build_lane_loop(block + group, group),), kind=LoopKind.UNROLLED
        )
        main_loops = (
            [For(block, first, remainder_start, (unrolled,), step=interleave_count)] if interleave_count > 1 else []
        )
        remainder_loop = For(block, remainder_start, last, (build_lane_loop(block),))
        return (
            *lanes.allocations,
            lanes.build_slot_loop(tuple(lanes.setup)),
            *main_loops,
            remainder_loop,
            *tail,
            *lanes.epilogue,
        )

    has_masked_tail = context.machine.vector_bytes == 64 and can_vectorize_masked(build_lane_loop(block), context)
    remainder = trip_count - vector_count * width
    tail = (
        [If(op("lt", 0, remainder), (build_lane_loop(vector_count, ZERO, op("lt", lane, remainder)),))]
        if has_masked_tail
        else []
    )
    is_nonempty = op("lt", 0, trip_count if has_masked_tail else vector_count)
    if any(is_widened_sum(loop.body, var) for var in scalars.reductions):
        is_dot_product = all(
            getattr(update.operand.children[0], "name", "") == "mul"
            for update in iterate_reduction_updates(loop.body)
            if update.operand.children
        )
        first = context.create_variable("block_start")
        block_size = (
            context.machine.tuning.sum_block
            * interleave_count
            * (tuning.DOT_PRODUCT_BLOCK_FACTOR if is_dot_product else 1)
        )
        last_block_tail = [If(op("lt", vector_count, first + block_size), tuple(tail))] if has_masked_tail else []
        block_body = reduce_range(first, op("min", first + block_size, vector_count), *last_block_tail)
        vector_stop = vector_count + 1 if has_masked_tail else vector_count
        vector_code: Block = (For(first, ZERO, vector_stop, block_body, step=block_size),)
    else:
        vector_code = reduce_range(ZERO, vector_count, *tail)
    if has_masked_tail:
        return *prologue, If(is_nonempty, vector_code)
    scalar_tail = replace(loop, start=start + op("max", vector_count, 0) * width * loop.step)
    return *prologue, If(is_nonempty, vector_code), scalar_tail


def _excludes_negative_zero(body: Block, var: Var) -> bool:
    operands = [update.operand for update in iterate_reduction_updates(body) if update.target is var]
    return all(isinstance(operand, Op) and operand.name in ("abs", "exp", "hypot") for operand in operands)
