"""Per-lane arrays that replace the loop-carried scalars of a vector loop, for inner- and outer-loop vectorization."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from polyopt.analysis.reductions import ArgReduction
from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.backend.cpu.vectorize.prepare import choose_lane_bits
from polyopt.ir import (
    BOOL,
    F32,
    F64,
    I64,
    INT,
    ZERO,
    Alloc,
    Assign,
    Block,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Op,
    Stmt,
    Type,
    Var,
    cast,
    const,
    make_buffer,
    op,
)
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.names import get_base_name
from polyopt.ir.reductions import ReductionUpdate, get_reduction_identity, match_reduction_update
from polyopt.ir.traversal import (
    collect_expressions,
    collect_nodes,
    map_blocks,
    substitute_block,
    substitute_expr,
)
from polyopt.target.cpu import Machine
from polyopt.transforms import form_fma
from polyopt.transforms.pass_context import LoweringContext
from polyopt.transforms.promote_accumulators import (
    build_reduction_update,
    iterate_reduction_updates,
    map_reduction_updates,
)

_BOOLEAN_OPERATORS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


def collect_lane_types(body: Block) -> set[Type]:
    """Return the types in `body` that occupy vector registers. Booleans are masks, unless they are in memory."""
    all_nodes = collect_nodes(*collect_expressions(body))
    return {node.type for node in all_nodes if node.type != BOOL or isinstance(node, Load)}


def choose_lane_type(body: Block, machine: Machine) -> Type:
    """Return an integer type as wide as the narrowest values in `body`, which determine the vectorization factor."""
    return Type("i", choose_lane_bits(collect_lane_types(body), machine))


@dataclass
class LaneArrays:
    """The per-lane arrays that replace loop-carried scalars, with their setup and epilogue code."""

    context: LoweringContext
    lane_type: Type
    interleave_count: int
    slot: Var
    """A placeholder for the index into the arrays."""
    private_elements: dict[Var, Load] = field(default_factory=dict)
    allocations: list[Stmt] = field(default_factory=list)
    setup: list[Stmt] = field(default_factory=list)
    epilogue: list[Stmt] = field(default_factory=list)

    @property
    def size(self) -> Expr:
        return vector_ops.get_lane_count(self.lane_type) * self.interleave_count

    @cached_property
    def vector_index(self) -> Var:
        """A placeholder for the index of the current vector iteration."""
        return self.context.create_variable("vector_index")

    def build_slot_loop(self, body: Block) -> For:
        """Return a loop nest that runs `body` for every slot."""
        group = self.context.create_variable("group")
        lane = self.context.create_variable("lane")
        width = vector_ops.get_lane_count(self.lane_type)
        lane_loop = For(
            lane, ZERO, width, substitute_block(body, {self.slot: group * width + lane}), kind=LoopKind.VECTOR
        )
        return For(group, ZERO, const(self.interleave_count), (lane_loop,), kind=LoopKind.UNROLLED)

    def allocate_array(self, name: str, initial_value: Expr) -> Load:
        """Allocate a per-lane array filled with `initial_value`, and return its element at `slot`.

        Booleans, small integers and Python integers are stored as fixed-width integers that fill a lane.
        """
        type_ = (
            self.lane_type
            if initial_value.type.bits < self.lane_type.bits or initial_value.type == BOOL
            else initial_value.type
        )
        type_ = I64 if type_ == INT else type_
        array = make_buffer(self.context.name_generator(f"{get_base_name(name)}_lanes"), type_, (self.size,))
        self.allocations.append(Alloc(array))
        self.setup.append(Assign(array[self.slot], cast(initial_value, type_)))
        return array[self.slot]

    def reduce_lanes(self, element: Load, operator: str) -> Expr:
        """Return the horizontal reduction, with `operator`, of the array that contains `element`."""
        count = self.interleave_count * element.type.bits // self.lane_type.bits
        parts: list[Expr] = [
            vector_ops.load_vector(element.buffer[vector_ops.get_lane_count(element.type) * n]) for n in range(count)
        ]
        while len(parts) > 1:
            parts = [*parts[2:], op(operator, parts[0], parts[1])]
        return vector_ops.reduce_lanes(operator, parts[0])

    def privatize_scalar(self, var: Var, initial_value: Expr) -> Var:
        """Return a scalar that holds the current lane's copy of `var` during one iteration."""
        private = self.context.create_variable(var.name, initial_value.type)
        self.private_elements[private] = self.allocate_array(var.name, initial_value)
        return private

    def add_reloads_and_spills(self, body: Block) -> Block:
        """Return `body` with the private scalars loaded from their arrays before it, and stored after it."""
        reloads = (Assign(private, cast(element, private.type)) for private, element in self.private_elements.items())
        return (
            *reloads,
            *body,
            *(Assign(element, cast(private, element.type)) for private, element in self.private_elements.items()),
        )

    def expand_reduction(self, body: Block, var: Var, operator: str) -> Block:
        """Return `body` with the updates of `var` redirected to a per-lane accumulator.

        The float32 terms of a reassociable float64 sum are accumulated in float32, one short block at a time.
        """
        is_single_precision = is_widened_sum(body, var)
        if is_single_precision:
            type_ = F32
        elif var.type == BOOL:
            type_ = self.lane_type
        else:
            type_ = var.type
        private = self.privatize_scalar(
            var,
            cast(get_reduction_identity(operator, BOOL), type_)
            if var.type == BOOL
            else get_reduction_identity(operator, type_),
        )
        lane_operator = _BOOLEAN_OPERATORS.get(operator, operator) if var.type == BOOL else operator
        self.epilogue.append(
            build_reduction_update(
                var, operator, cast(self.reduce_lanes(self.private_elements[private], lane_operator), var.type)
            )
        )

        def redirect_update(update: ReductionUpdate) -> Assign | None:
            if update.target is not var:
                return None
            operand = update.operand.children[0] if is_single_precision else cast(update.operand, type_)
            uses_fma = operator == "add" and type_.is_float and self.context.machine.fma
            return (
                Assign(private, form_fma.build_fused_add(private, operand))
                if uses_fma
                else build_reduction_update(private, lane_operator, operand)
            )

        return map_reduction_updates(body, redirect_update)

    def expand_float_extremum(self, body: Block, var: Var, operator: str) -> Block:
        """Expand a float `min` or `max` reduction into `var`. Ties keep the first value, which matters for -0.0."""
        private = self.privatize_scalar(var, var)
        update_index = self._create_update_index(var)
        best = self.context.create_variable("best", var.type)
        slot, search_block = self._find_earliest_slot(
            self.private_elements[update_index], op("eq", self.private_elements[private], 0)
        )
        self.epilogue += [
            Assign(best, self.reduce_lanes(self.private_elements[private], operator)),
            If(op("eq", best, 0), (*search_block, *self._extract_slot({best: private}, slot))),
            build_reduction_update(var, operator, best),
        ]

        def visit_statement(stmt: Stmt) -> Block:
            update = match_reduction_update(stmt)
            if update is None or update.target is not var:
                return (map_blocks(stmt, lambda inner: tuple(new for old in inner for new in visit_statement(old))),)
            value = self.context.create_variable("value", var.type)
            is_better = op("lt", private, value) if operator == "max" else op("lt", value, private)
            index_update = Assign(
                update_index, op("select", is_better, cast(self.vector_index, update_index.type), update_index)
            )
            return (
                Assign(value, update.operand, location=stmt.location),
                index_update,
                build_reduction_update(private, operator, value),
            )

        return tuple(new for stmt in body for new in visit_statement(stmt))

    def _create_update_index(self, key: Var) -> Var:
        """Return a per-lane scalar for the vector iteration that last updated `key`. Its initial value is -1."""
        return self.privatize_scalar(Var("vector_index", INT), const(-1, Type("i", max(key.type.bits, 32))))

    def _find_earliest_slot(self, update_indices: Load, condition: Expr) -> tuple[Var, Block]:
        """Find the slot that satisfies `condition` and was updated first, encoded as `update_index * size + slot`."""
        earliest = self.context.create_variable("earliest_position")
        lanes = LaneArrays(self.context, self.lane_type, self.interleave_count, self.slot)
        order = cast(update_indices, I64) * cast(self.size, I64) + cast(self.slot, I64)
        orders = lanes.allocate_array("position", op("select", condition, order, 2**63 - 1))
        return earliest, (
            *lanes.allocations,
            lanes.build_slot_loop(tuple(lanes.setup)),
            Assign(earliest, cast(lanes.reduce_lanes(orders, "min"), INT)),
        )

    def _extract_slot(self, sources: Mapping[Var, Var], position: Var) -> Block:
        """Assign each key of `sources` the value of its private scalar in the slot that `position` encodes.

        The values are read from copies, since an array with a variable index cannot stay in registers.
        """
        lanes = LaneArrays(self.context, self.lane_type, self.interleave_count, self.slot)
        copies = {
            var: lanes.allocate_array(var.name, self.private_elements[private]).buffer
            for var, private in sources.items()
        }
        reads = (Assign(var, cast(copy[op("and", position, self.size - 1)], var.type)) for var, copy in copies.items())
        return *lanes.allocations, lanes.build_slot_loop(tuple(lanes.setup)), *reads

    def expand_arg_reduction(self, body: Block, arg_reduction: ArgReduction, loop: For) -> Block:
        """Expand `arg_reduction` per lane. Results that depend only on the best iteration are computed afterward."""
        key, context = arg_reduction.key, self.context
        values = {
            s.target: s.value for s in arg_reduction.stmt.then if isinstance(s, Assign) and isinstance(s.target, Var)
        }
        modified = get_effects(*loop.body).writes
        recomputed = {var: value for var, value in values.items() if collect_symbols(value).isdisjoint(modified)}
        private = {var: self.privatize_scalar(var, var) for var in values if var is key or var not in recomputed}
        update_index = self._create_update_index(key)
        is_better = context.create_variable("is_better", BOOL)
        candidate = context.create_variable("value", key.type)
        new_values = {private[var]: values[var] for var in private} | {
            private[key]: candidate,
            update_index: cast(self.vector_index, update_index.type),
        }
        replacement = (
            Assign(candidate, arg_reduction.candidate, location=arg_reduction.stmt.location),
            Assign(is_better, arg_reduction.compare_keys(candidate, private[key])),
            *(Assign(var, op("select", is_better, value, var)) for var, value in new_values.items()),
        )
        best, keys = context.create_variable("best", key.type), self.private_elements[private[key]]
        earliest, search_block = self._find_earliest_slot(
            self.private_elements[update_index], op("not", arg_reduction.compare_keys(best, cast(keys, key.type)))
        )
        width = vector_ops.get_lane_count(self.lane_type)
        best_iteration = (
            loop.start + (op("truncdiv", earliest, self.size) * width + op("and", earliest, width - 1)) * loop.step
        )
        extraction = self._extract_slot({var: private[var] for var in private if var not in recomputed}, earliest)
        result_update = (
            *search_block,
            *(extraction if len(recomputed) < len(values) else ()),
            *(Assign(var, substitute_expr(value, {loop.var: best_iteration})) for var, value in recomputed.items()),
        )
        self.epilogue += [
            Assign(best, cast(self.reduce_lanes(keys, arg_reduction.operator), key.type)),
            If(arg_reduction.compare_keys(best, key), result_update),
        ]

        def replace_reduction(block: Block) -> Block:
            return tuple(
                new_values
                for s in block
                for new_values in (replacement if s is arg_reduction.stmt else (map_blocks(s, replace_reduction),))
            )

        return replace_reduction(body)


def is_widened_sum(body: Block, var: Var) -> bool:
    """Return whether `body` updates the float64 `var` only by reassociable additions of float32 values."""
    return var.type == F64 and all(
        update.allow_reassociation
        and update.operator == "add"
        and isinstance(update.operand, Op)
        and update.operand.name == "cast"
        and update.operand.args[0].type == F32
        for update in iterate_reduction_updates(body)
        if update.target is var
    )
