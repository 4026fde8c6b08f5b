"""Outer-loop vectorization, for nests whose inner loops are recurrences.

A group of outer iterations executes the inner loops together. Each sequence of loop-free statements becomes a vector
loop over the group. Scalars that are live across sequences are expanded to one element per lane, and a lane that has
exited a loop is masked off:

    for i in range(n):  # vector            for first in range(0, n, 32):
        z = c[i]                                for lane: z[lane] = c[first + lane]; running[lane] = True
        while z < 4:                            while True:
            z = z * z + 1                           for lane: running[lane] &= z[lane] < 4
        out[i] = z                                            if running[lane]: z[lane] = z[lane] * z[lane] + 1
                                                    if not any(running): break
                                                for lane: out[first + lane] = z[lane]
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from polyopt.analysis.cost_model import is_math_call
from polyopt.analysis.loop_info import compute_trip_count, is_innermost
from polyopt.analysis.loop_parallelism import find_carried_scalars
from polyopt.backend.cpu.vectorize import reductions
from polyopt.backend.cpu.vectorize.lane_arrays import LaneArrays, choose_lane_type
from polyopt.backend.cpu.vectorize.prepare import find_unsupported_statement
from polyopt.ir import (
    BOOL,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Assign,
    Block,
    Break,
    Buffer,
    Const,
    Declare,
    Expr,
    For,
    Function,
    If,
    Likelihood,
    Load,
    LoopKind,
    Op,
    Stmt,
    Var,
    While,
    all_of,
    cast,
    const,
    op,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects, is_invariant
from polyopt.ir.expr import ceil_divide, to_terms
from polyopt.ir.names import get_base_name
from polyopt.ir.ops import get_libm_name
from polyopt.ir.reductions import get_reduction_identity
from polyopt.ir.traversal import (
    collect_expressions,
    collect_loads,
    collect_nodes,
    contains_statement,
    get_operands,
    has_loop_break,
    map_blocks,
    map_statements,
    substitute_block,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.target.cpu import Machine
from polyopt.transforms import expand_math
from polyopt.transforms.licm import hoist_invariant_loads
from polyopt.transforms.pass_context import LoweringContext
from polyopt.transforms.promote_accumulators import build_reduction_update

_DIVISIONS = ("floordiv", "mod", "truncdiv", "truncmod")


@dataclass(frozen=True)
class _LaneBlock(Stmt):
    """Loop-free statements that are executed for every lane."""

    body: Block


@dataclass(frozen=True)
class _BreakIfNoActiveLane(Stmt):
    """Exits the enclosing loop if `running` is false in all lanes."""

    running: Var


def is_vectorizable_operation(node: Expr, context: LoweringContext) -> bool:
    """Return whether the target has an efficient vector implementation of `node`, excluding its operands."""
    if not isinstance(node, Op):
        return not node.type.vector
    last = node.args[-1] if node.args else None
    if node.name in _DIVISIONS and node.type.is_integer:
        has_positive_divisor = isinstance(last, Const) and last.type.is_integer and last.value > 0
        return (
            has_positive_divisor
            and isinstance(last, Const)
            and (last.type.bits < 64 or int(last.value).bit_count() == 1)
        )
    if node.name == "mul_overflows":
        return any(isinstance(arg, Const) for arg in node.args)
    if node.name != "fmod" and is_math_call(node.name):
        has_libm_variant = get_libm_name(node.name, node.type) in context.machine.vector_math
        return context.function.math != "strict" and (
            has_libm_variant or expand_math.has_approximation(node.name, node.type)
        )
    return not node.type.vector


def _is_uniform_or_contiguous(access: Load, var: Var, varying: Set[Symbol]) -> bool:
    """Return whether `access` has stride 0 or 1 in `var`, and depends on no other member of `varying`."""
    varying_axes = [
        (i, stride)
        for i, stride in zip(access.index, access.buffer.strides, strict=True)
        if collect_symbols(i) & varying
    ]
    return all(
        s is ONE and to_terms(i).get(var) == 1 and not collect_symbols(i - var) & varying for i, s in varying_axes
    )


def has_annotated_inner_loop(loop: For) -> bool:
    """Return whether `loop` contains a parallel or vector loop, which then supplies the lanes."""
    return any(
        isinstance(stmt, For) and stmt.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED)
        for stmt in walk_statements(loop.body)
    )


def find_outer_loop_rejection(loop: For, live: Set[Var], context: LoweringContext) -> str | None:
    """Return why the parallel `loop`, which has inner loops, must not be a vector loop, or None if it can be one.

    `live` holds the scalars that are live after `loop`.
    """
    if has_annotated_inner_loop(loop):
        return "an inner loop is parallel"
    if isinstance(trip_count := compute_trip_count(loop), Const) and trip_count.value < tuning.MIN_VECTOR_TRIP_COUNT:
        return f"the trip count of the outer loop is below {tuning.MIN_VECTOR_TRIP_COUNT}"
    if has_loop_break(loop.body):
        return "the outer loop has a break"
    return (
        find_unsupported_statement(loop.body, Assign, Declare, If, For, While, Break)
        or _find_carried_rejection(loop, live, context)
        or _find_divergence_rejection(loop, context)
    )


def _find_carried_rejection(loop: For, live: Set[Var], context: LoweringContext) -> str | None:
    """Describe a value that flows between or out of the iterations of `loop`, and that lanes cannot compute."""
    scalars = find_carried_scalars(loop, context.function.math)
    if scalars is None or scalars.arg_reductions or any(isinstance(symbol, Buffer) for symbol in loop.reduces):
        return "the outer loop carries a value that is not a reorderable scalar reduction"
    if any(var.type.is_float and operator in ("min", "max") for var, operator in scalars.reductions.items()):
        return "the outer loop carries a floating-point minimum or maximum"
    if live_out := (live & get_effects(loop).writes) - set(scalars.reductions):
        return f"{get_base_name(min(var.name for var in live_out))} is read after the outer loop"
    return None


def _find_divergence_rejection(loop: For, context: LoweringContext) -> str | None:
    """Describe a bound, access or operation in the inner loops of `loop` that is inefficient across its iterations."""
    inner_loops = [stmt for stmt in walk_statements(loop.body) if isinstance(stmt, For | While)]
    induction_variables = {stmt.var for stmt in inner_loops if isinstance(stmt, For)}
    varying = {loop.var, *get_effects(*loop.body).writes} - induction_variables
    for stmt in inner_loops:
        if isinstance(stmt, For) and any(collect_loads(e) or collect_symbols(e) & varying for e in get_operands(stmt)):
            return f"the bounds of {get_base_name(stmt.var.name)} may differ between lanes"
        values, modified = collect_expressions((stmt,)), get_effects(stmt).writes
        for access in collect_loads(*values):
            if not _is_uniform_or_contiguous(access, loop.var, varying) and collect_symbols(access) & modified:
                return f"{get_base_name(access.buffer.name)} is not contiguous along the outer loop"
        for node in collect_nodes(*values):
            if collect_symbols(node) & varying and not is_vectorizable_operation(node, context):
                return f"unsupported operation {node.name}" if isinstance(node, Op) else "the body has vector values"
    return None


def _privatize_reductions(loop: For, scalar_reductions: Mapping[Var, str], context: LoweringContext) -> For:
    """Accumulate the inner loops' updates of `scalar_reductions` privately, and merge them once per iteration."""
    nested_loops = (stmt for stmt in walk_statements(loop.body) if isinstance(stmt, For | While))
    written_in_loops = get_effects(*nested_loops).writes
    private = {var: context.create_variable(var.name, var.type) for var in scalar_reductions if var in written_in_loops}
    initializations = (
        Assign(private[var], get_reduction_identity(scalar_reductions[var], var.type)) for var in private
    )
    merges = (build_reduction_update(var, scalar_reductions[var], private[var]) for var in private)
    return replace(loop, body=(*initializations, *substitute_block(loop.body, private), *merges))


def vectorize_outer_loops(function: Function, machine: Machine) -> Function:
    """Vectorize the vector loops in `function` that have inner loops. Call after `lower_parallel_loops`."""
    context = LoweringContext.from_function(function, machine)

    def visit_statement(stmt: Stmt) -> Block:
        if isinstance(stmt, For) and stmt.kind is LoopKind.VECTOR and not is_innermost(stmt):
            return _vectorize_outer_loop(stmt, context)
        return (stmt,)

    return replace(function, body=map_statements(function.body, visit_statement))


def _vectorize_outer_loop(loop: For, context: LoweringContext) -> Block:
    carried_scalars = find_carried_scalars(loop, context.function.math)
    assert carried_scalars is not None
    loop = replace(
        loop,
        body=map_statements(
            loop.body, lambda stmt: hoist_invariant_loads(stmt, context) if isinstance(stmt, While) else (stmt,)
        ),
    )
    privatized_loop = _privatize_reductions(loop, carried_scalars.reductions, context)
    return _OuterLoopVectorizer(privatized_loop, set(carried_scalars.reductions), context).build_loop()


class _OuterLoopVectorizer:
    def __init__(self, loop: For, reduction_variables: Set[Var], context: LoweringContext) -> None:
        self.loop, self.reduction_variables, self.context = loop, reduction_variables, context
        self.group_start = context.create_variable("group_start")
        self.lane = context.create_variable("lane")
        self.valid_lane_count = context.create_variable("valid_lane_count")
        self.is_valid_lane = context.create_variable("is_valid_lane", BOOL)
        inner = tuple(stmt for stmt in walk_statements(loop.body) if isinstance(stmt, For | While))
        self.lane_arrays = LaneArrays(
            context, choose_lane_type(inner, context.machine), context.machine.tuning.accumulators, self.lane
        )

    def build_loop(self) -> Block:
        """Return the loop over groups of iterations, preceded by its setup code."""
        loop, context, lane_arrays = self.loop, self.context, self.lane_arrays
        predicated = self._predicate_block(loop.body, [], None)
        block_effects = [
            get_effects(*stmt.body) for stmt in walk_statements(predicated) if isinstance(stmt, _LaneBlock)
        ]
        exposed = {var for summary in block_effects for var in summary.upward_exposed}
        written = {name for summary in block_effects for name in summary.writes if isinstance(name, Var)}
        masks = {stmt.running for stmt in walk_statements(predicated) if isinstance(stmt, _BreakIfNoActiveLane)}
        expanded = sorted((exposed | masks) & written - self.reduction_variables, key=lambda var: var.name)
        self.arrays = {var: lane_arrays.allocate_array(var.name, const(0, var.type)) for var in expanded}

        prologue: list[Stmt] = []
        self.start = (
            loop.start if is_invariant(loop.start, loop) else context.create_temporary(prologue, "start", loop.start)
        )
        count = context.create_temporary(prologue, "count", compute_trip_count(loop))
        block = context.create_variable("block")
        body = (
            Assign(self.group_start, block * lane_arrays.size),
            Assign(self.valid_lane_count, op("min", count - self.group_start, lane_arrays.size)),
            lane_arrays.build_slot_loop(tuple(lane_arrays.setup)),
            *self._expand_block(predicated, 0),
        )
        groups = For(block, ZERO, ceil_divide(count, lane_arrays.size), body, location=loop.location)
        return *prologue, *lane_arrays.allocations, groups

    def _predicate_block(self, block: Block, masks: list[Expr], running: Var | None) -> Block:
        """Convert `block` to uniform control flow. A lane is active where all `masks` hold."""
        result: list[Stmt] = []
        for stmt in block:
            result += self._predicate_statement(stmt, masks, running)
        return self._merge_lane_blocks(result)

    def _merge_lane_blocks(self, block: list[Stmt]) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if result and isinstance(stmt, _LaneBlock) and isinstance(result[-1], _LaneBlock):
                result[-1] = _LaneBlock((*result[-1].body, *stmt.body))
            else:
                result.append(stmt)
        return tuple(result)

    def _predicate_statement(
        self, stmt: Stmt, masks: list[Expr], running: Var | None, likelihood: Likelihood = Likelihood.UNKNOWN
    ) -> list[Stmt]:
        """Return `stmt` for the lanes in which all `masks` are true. `likelihood` is that of the last mask."""
        active = all_of(*masks)
        match stmt:
            case Declare():
                return []
            case Break():
                assert running is not None
                return [_LaneBlock((Assign(running, op("and", running, op("not", active))),))]
            case For() if not masks and not has_loop_break(stmt.body):
                return [replace(stmt, body=self._predicate_block(stmt.body, [], None), kind=LoopKind.SERIAL)]
            case For() | While():
                loop_mask = self.context.create_variable("loop_mask", BOOL)
                predicated = [
                    new_stmt
                    for inner in stmt.body
                    for new_stmt in self._predicate_statement(inner, [loop_mask], loop_mask)
                ]
                if isinstance(stmt, While):
                    still_running = op("select", loop_mask, stmt.condition, FALSE)
                    predicated.insert(0, _LaneBlock((Assign(loop_mask, still_running),)))
                body = self._merge_lane_blocks([*predicated, _BreakIfNoActiveLane(loop_mask)])
                loop = While(TRUE, body) if isinstance(stmt, While) else replace(stmt, body=body, kind=LoopKind.SERIAL)
                return [_LaneBlock((Assign(loop_mask, op("select", self.is_valid_lane, active, FALSE)),)), loop]
            case If(condition, then, otherwise) if contains_statement([stmt], For, While, Break):
                branch_mask = self.context.create_variable("branch_mask", BOOL)
                mask_value = op("select", active, condition, FALSE) if masks else condition
                predicated = [_LaneBlock((Assign(branch_mask, mask_value),))]
                for inner in then:
                    predicated += self._predicate_statement(inner, [*masks, branch_mask], running, stmt.likelihood)
                else_masks = [*masks, op("not", branch_mask)]
                for inner in otherwise:
                    predicated += self._predicate_statement(inner, else_masks, running, stmt.likelihood.negate())
                return predicated
            case _ if likelihood is Likelihood.UNLIKELY:
                return [_LaneBlock((If(active, (stmt,), likelihood=likelihood),))]
            case Assign(Var() as var, value) if masks and var not in self.reduction_variables:
                return [_LaneBlock((replace(stmt, value=op("select", active, value, var)),))]
        return [_LaneBlock((If(active, (stmt,)) if masks else stmt,))]

    def _expand_block(self, block: Block, depth: int) -> Block:
        """Replace the `_LaneBlock` and `_BreakIfNoActiveLane` statements in `block` with loops over lanes."""
        result: list[Stmt] = []
        for stmt in block:
            match stmt:
                case _LaneBlock(body):
                    result += self._expand_lane_block(body, depth)
                case _BreakIfNoActiveLane(running):
                    result.append(
                        If(op("eq", self.lane_arrays.reduce_lanes(self.arrays[running], "or"), 0), (Break(),))
                    )
                case _:
                    result.append(map_blocks(stmt, lambda inner: self._expand_block(inner, depth + 1)))
        return tuple(result)

    def _expand_lane_block(self, body: Block, depth: int) -> Block:
        """Return a vector loop for `body`. Lanes past the trip count run it only if it has no per-lane access."""
        body_effects, loop = get_effects(*body), self.loop
        private = {v: self.context.create_variable(v.name, v.type) for v in self.arrays if v in body_effects.symbols}
        reloads = (
            Assign(private[v], cast(self.arrays[v], v.type))
            for v in private
            if v in body_effects.upward_exposed or v not in body_effects.killed
        )
        spills = (
            Assign(self.arrays[v], cast(private[v], self.arrays[v].type)) for v in private if v in body_effects.writes
        )
        index = self.start + (self.group_start + self.lane) * loop.step
        renamed = substitute_block(
            body, {**private, loop.var: index, self.is_valid_lane: op("lt", self.lane, self.valid_lane_count)}
        )
        lane_body = (*reloads, *renamed, *spills)
        varying = {loop.var, *body_effects.writes, *self.arrays}
        values = collect_expressions(body)
        has_select = any(getattr(node, "name", "") == "select" for node in collect_nodes(*values))
        has_branches = has_select or any(isinstance(stmt, If) for stmt in body)
        has_lane_accesses = any(has_branches or collect_symbols(access) & varying for access in collect_loads(*values))
        if not has_lane_accesses and body_effects.writes.isdisjoint(self.reduction_variables):
            return (self.lane_arrays.build_slot_loop(lane_body),)
        lane_loop = For(self.lane, ZERO, self.valid_lane_count, lane_body, kind=LoopKind.VECTOR)
        if reductions.find_inner_loop_rejection(lane_loop, self.context):
            tail: Block = (replace(lane_loop, kind=LoopKind.SERIAL),)
        else:
            tail = reductions.expand_carried_scalars(lane_loop, self.context)
        if not depth:
            return tail
        return (
            If(
                op("eq", self.valid_lane_count, self.lane_arrays.size),
                (self.lane_arrays.build_slot_loop(lane_body),),
                tail,
            ),
        )
