"""Translate the body of an innermost loop to explicit vector code, for `vectorize_inner_loops`.

One vector iteration executes as many scalar iterations, starting at `loop.var`, as fill a vector of the narrowest
type. Wider values occupy two vectors, called parts. Branches are if-converted to masks, and inactive lanes access no
memory. Three kinds of loop are left to the C compiler: those on 8-bit or 16-bit integers only, those with scatters
other than scatter-add, and those dominated by strided accesses.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from polyopt.analysis.access_pattern import (
    collect_unconditional_nodes,
    compute_element_distance,
    find_scatter_add_buffers,
    is_affine_in,
    is_neighbor_access,
)
from polyopt.analysis.cost_model import estimate_block_cost, get_operation_cost
from polyopt.analysis.expr_properties import find_evaluated_nodes
from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.backend.cpu.vectorize.masks import LaneMask, combine_masks, intersect_masks, resize_lanes
from polyopt.backend.cpu.vectorize.prepare import choose_lane_bits, get_likely_arm, merge_unlikely_branches
from polyopt.ir import (
    BOOL,
    F64,
    FALSE,
    I32,
    I64,
    INT,
    ONE,
    TRUE,
    U64,
    ZERO,
    Assign,
    Block,
    Buffer,
    Const,
    Declare,
    Expr,
    For,
    If,
    Likelihood,
    Load,
    Op,
    Stmt,
    Type,
    Var,
    VectorStore,
    cast,
    const,
    op,
)
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.expansions import build_mul_overflow_test, find_exact_expansion
from polyopt.ir.expr import compute_element_step, to_terms
from polyopt.ir.names import get_base_name
from polyopt.ir.ops import OPERATIONS, get_libm_name
from polyopt.ir.printer import format_expr
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.traversal import collect_expressions, collect_loads, collect_nodes, collect_operands
from polyopt.ir.types import make_mask_type
from polyopt.target import tuning
from polyopt.transforms import expand_math
from polyopt.transforms.pass_context import LoweringContext

_NATIVE_OPERATIONS = frozenset(
    ["add", "sub", "mul", "div", "neg", "min", "max", "and", "or", "xor", "not", "lt", "le", "eq", "ne"]
)
_NATIVE_FLOAT_OPERATIONS = frozenset(["muladd", "fmod", "sqrt", "floor", "ceil", "trunc", "rint"])
_RANGE_PRESERVING_OPERATIONS = ("min", "max", "and", "or", "xor", "shr")
_ALL_LANES = const(1024)


class NotVectorizableError(Exception):
    """Vectorization is illegal, unsupported or unprofitable. The message gives the reason, for a remark."""


def _describe_unsupported(node: Expr) -> NotVectorizableError:
    """Return the error for an operation without a vector form, or for a scalar that is read before it is assigned."""
    if isinstance(node, Op) and node.args:
        return NotVectorizableError(f"unsupported operation {node.name} on {node.args[-1].type}")
    return NotVectorizableError(f"{format_expr(node, base_names=True)} has no vector value")


def get_constant_vector_count(loop: For) -> int | None:
    """Return the trip count of `loop` in vectors if that is exactly 1, 2 or 4, and otherwise None."""
    match list(to_terms(loop.stop).items()):
        case [(Op("lanes"), count)] if loop.start is ZERO and count in (1, 2, 4):
            return count
    return None


def _to_vector_type(type_: Type) -> Type:
    """Return the vector type for `type_`. Small integers are extended to 32-bit lanes, and kept in their range."""
    if type_ == INT:
        return I64.to_vector()
    return (I32 if type_.bits < 32 else type_).to_vector()


def _wrap_to_type(parts: Sequence[Expr], type_: Type) -> Sequence[Expr]:
    """Sign-extend or zero-extend the lanes of `parts` from `type_`, if it is narrower than 32 bits."""
    padding_bits = 32 - type_.bits
    if padding_bits <= 0 or type_ == BOOL:
        return parts
    if type_.kind == "u":
        return [op("and", part, type_.limits[1]) for part in parts]
    return [op("shr", op("shl", part, padding_bits), padding_bits) for part in parts]


class BodyVectorizer:
    """Translates a scalar loop body to vector code. An `active_mask` of None means that all lanes are active."""

    def __init__(self, loop: For, context: LoweringContext, interleave_count: int) -> None:
        function, machine, body = context.function, context.machine, loop.body
        self.context = context
        self.var, self.body, self.machine = loop.var, body, machine
        self.approximate = function.math != "strict"
        self.varying = {loop.var, *(name for name in get_effects(*body).writes if isinstance(name, Var))}
        values = collect_expressions(body)
        types = {
            n.type for n in collect_nodes(*values) if (n.type != BOOL or isinstance(n, Load)) and not self.is_uniform(n)
        }
        types |= {atom.args[0].type for atom in to_terms(loop.stop) if isinstance(atom, Op) and atom.name == "lanes"}
        self.lane_bits = choose_lane_bits(types, machine)
        if self.lane_bits < 32:
            raise NotVectorizableError(f"the loop needs {self.lane_bits}-bit lanes")
        if any(node.type.vector for node in collect_nodes(*values)):
            raise NotVectorizableError("the body already has vector operations")
        self.interleave_count, self.is_single_iteration = interleave_count, get_constant_vector_count(loop) is not None
        self.pending: list[Stmt] = []
        self.unconditional = collect_unconditional_nodes(body)
        self.scatter_add_buffers = find_scatter_add_buffers(loop, function.math)
        if any(isinstance(name, Buffer) and name not in self.scatter_add_buffers for name in loop.reduces):
            raise NotVectorizableError("an array reduction is not a scatter-add")
        self.read_accesses = collect_loads(*collect_operands(body))
        self.vector_variables: dict[Var, tuple[Var, ...]] = {}
        self.declared: list[Var] = []
        self.strided: set[Load] = set()
        self.tail_mask: LaneMask | None = None
        self.cache: dict[tuple[Expr, LaneMask | None], object] = {}

    @property
    def width(self) -> Expr:
        """The number of scalar iterations per vector iteration."""
        return vector_ops.get_lane_count(Type("i", self.lane_bits)) * self.interleave_count

    @property
    def lane_count(self) -> int:
        """The number of lanes in a vector of the narrowest type, on the machine."""
        return make_mask_type(self.lane_bits).count_lanes(self.machine.vector_bytes)

    def vectorize_body(self, *, remaining: Expr | None = None) -> Block:
        """Return one vector iteration. If `remaining` is given, only that many lanes are active."""
        self.vector_variables, self.declared, self.tail_mask = {}, [], None
        prologue: list[Stmt] = []
        if remaining is not None:
            self.tail_mask = self.materialize_mask(self.build_prefix_mask(remaining), prologue)
        body = self.vectorize_block(self.body, self.tail_mask)
        strided_access_cost = tuning.STRIDED_ACCESS_COST * len(self.strided)
        if not self.is_single_iteration and estimate_block_cost(self.body) < strided_access_cost:
            raise NotVectorizableError("strided accesses would cost more than the rest of the body")
        return *map(Declare, self.declared), *prologue, *body

    def is_uniform(self, node: Expr) -> bool:
        """Return whether `node` has the same value in all lanes."""
        return collect_symbols(node).isdisjoint(self.varying)

    def count_parts(self, bits: int) -> int:
        """Return the number of vectors that hold a value of width `bits`."""
        return bits // self.lane_bits * self.interleave_count

    def get_part_offsets(self, bits: int) -> list[Expr]:
        """Return the iteration offset of the first lane of each part of a value of width `bits`."""
        return [vector_ops.get_lane_count(Type("i", bits)) * part for part in range(self.count_parts(bits))]

    def declare_parts(self, name: str, type_: Type) -> tuple[Var, ...]:
        parts = tuple(self.context.create_variable(name, type_) for _ in range(self.count_parts(type_.bits)))
        self.declared += parts
        return parts

    def materialize_mask(self, mask: LaneMask, output: list[Stmt]) -> LaneMask:
        """Append assignments of `mask` to new variables to `output`, and return the mask of those variables."""
        parts = self.declare_parts("mask", make_mask_type(mask.bits))
        output += self.prepend_pending(map(Assign, parts, mask.parts, strict=True))
        return LaneMask(parts, mask.bits)

    def prepend_pending(self, block: Iterable[Stmt]) -> Block:
        """Return `block` after the pending high-latency operations, whose parts are adjacent so that they overlap."""
        pending, self.pending = self.pending, []
        return *pending, *block

    def vectorize_block(self, block: Block, active_mask: LaneMask | None) -> Block:
        result: list[Stmt] = []
        for stmt in merge_unlikely_branches(block):
            self.cache = {}
            match stmt:
                case If(condition, then, otherwise) if self.is_uniform(condition):
                    result.append(
                        If(
                            self.guard_uniform_value(condition, active_mask),
                            self.vectorize_block(then, active_mask),
                            self.vectorize_block(otherwise, active_mask),
                            likelihood=stmt.likelihood,
                        )
                    )
                case If() if active_mask is None and self.machine.vector_bytes < 64 and get_likely_arm(stmt):
                    self.declared.append(passed := self.context.create_variable("checks_passed", BOOL))
                    fast_path = self.vectorize_checked_fast_path((stmt,), get_effects(stmt).upward_exposed, passed)
                    result += Assign(passed, FALSE), *fast_path, If(op("not", passed), self.predicate_if(stmt, None))
                case If():
                    result += self.predicate_if(stmt, active_mask)
                case Assign(
                    Var() as first,
                    Op("min", (previous, Op("select", (Op("or" | "eq") as is_match, match_index, Const(sentinel))))),
                ) if previous is first and first.type == I64 and sentinel == I64.limits[1]:  # a find-first reduction
                    match_mask = self.materialize_mask(
                        intersect_masks(active_mask, self.vectorize_condition(is_match, active_mask)), result
                    )
                    update_block = self.vectorize_block(
                        (Assign(first, op("min", first, match_index), location=stmt.location),), match_mask
                    )
                    result.append(If(match_mask.any_lane, update_block, likelihood=Likelihood.UNLIKELY))
                case Assign(target, value):
                    cached_value = self.cache_operands(value, active_mask)
                    assignments = self.vectorize_assignment(target, cached_value, active_mask)
                    result += (replace(s, location=stmt.location) for s in self.prepend_pending(assignments))
        return tuple(result)

    def predicate_if(self, stmt: If, active_mask: LaneMask | None) -> Block:
        """If-convert `stmt`: execute both branches under complementary masks."""
        result: list[Stmt] = []
        self.cache = {}
        condition_mask = self.materialize_mask(
            self.vectorize_condition(self.cache_operands(stmt.condition, active_mask), active_mask), result
        )
        for branch, likelihood, branch_mask in (
            (stmt.then, stmt.likelihood, condition_mask),
            (stmt.otherwise, stmt.likelihood.negate(), combine_masks("not", condition_mask)),
        ):
            result += self.predicate_branch(branch, likelihood, branch_mask, active_mask, result) if branch else ()
        return tuple(result)

    def vectorize_checked_fast_path(self, block: Block, inputs: Set[Var], passed: Var) -> Block:
        """Vectorize nested checks and their body without masks, and set `passed` if all lanes pass all checks.

        Before the last check, only scalars other than `inputs` are assigned, so the slow path can restart `block`.
        """
        *leading, last = block
        is_idempotent = all(
            isinstance(s, Assign) and isinstance(s.target, Var) and s.target not in inputs for s in leading
        )
        if not is_idempotent or not (check := get_likely_arm(last)):
            return *self.vectorize_block(block, None), Assign(passed, TRUE)
        result = list(self.vectorize_block(tuple(leading), None))
        self.cache = {}
        failure_mask = self.materialize_mask(
            combine_masks("not", self.vectorize_condition(self.cache_operands(check[0], None), None)), result
        )
        return *result, If(
            op("not", failure_mask.any_lane),
            self.vectorize_checked_fast_path(check[1], inputs, passed),
            likelihood=Likelihood.LIKELY,
        )

    def predicate_branch(
        self,
        block: Block,
        likelihood: Likelihood,
        branch_mask: LaneMask,
        active_mask: LaneMask | None,
        output: list[Stmt],
    ) -> Block:
        combined_mask = self.materialize_mask(intersect_masks(active_mask, branch_mask), output)
        body = self.vectorize_block(block, combined_mask)
        if likelihood is Likelihood.UNLIKELY:
            return (If(combined_mask.any_lane, body, likelihood=likelihood),)
        return (
            (If(combined_mask.any_lane, body),)
            if self.estimate_branch_cost(block) > tuning.MIN_SKIPPED_BRANCH_COST
            else body
        )

    def estimate_branch_cost(self, block: Block) -> int:
        varying_accesses = (
            access for access in collect_loads(*collect_expressions(block)) if not self.is_uniform(access)
        )
        strided_count = sum(1 for access in varying_accesses if compute_element_step(access, self.var) is not ONE)
        return estimate_block_cost(block) + tuning.STRIDED_ACCESS_COST * strided_count

    def cache_operands(self, root: Expr, active_mask: LaneMask | None) -> Expr:
        """Vectorize the operands of a large `root` bottom-up, to avoid deep recursion, and return `root`."""
        if len(order := collect_nodes(root)) > 100:
            needed = find_evaluated_nodes(root)
            for node in order:
                if node in needed and node.type.is_float:
                    self.vectorize_value(node, active_mask)
        return root

    def vectorize_assignment(self, target: Var | Load, value: Expr, active_mask: LaneMask | None) -> Sequence[Stmt]:
        if isinstance(target, Load) and not is_affine_in(target, self.var, self.varying):
            return self.vectorize_scatter_add(target, value, active_mask)
        if isinstance(target, Load):
            return self.vectorize_store(
                target,
                self.vectorize_value(cast(value, I32) if value.type == BOOL else value, active_mask),
                active_mask,
            )
        preserves_inactive_lanes = (
            target in self.vector_variables and active_mask is not self.tail_mask and active_mask is not None
        )
        if target.type == BOOL:
            mask = self.vectorize_condition(value, active_mask)
            if target not in self.vector_variables:
                self.vector_variables[target] = self.declare_parts(target.name, make_mask_type(mask.bits))
            old_mask = self.vectorize_condition(target, active_mask)
            new_mask = active_mask.blend_masks(mask, old_mask) if preserves_inactive_lanes and active_mask else mask
            parts = new_mask.to_lane_bits(old_mask.bits).parts
        else:
            parts = self.vectorize_value(value, active_mask)
            if target not in self.vector_variables:
                self.vector_variables[target] = self.declare_parts(target.name, _to_vector_type(target.type))
            if preserves_inactive_lanes and active_mask:
                parts = active_mask.blend_values(parts, self.vector_variables[target])
        return list(map(Assign, self.vector_variables[target], parts, strict=True))

    def analyze_access(self, access: Load) -> tuple[list[Load], Expr | None]:
        """Return the base element of each part of `access`, and the stride between lanes, or None for a gather."""
        coefficients = [to_terms(index).get(self.var, 0) for index in access.index]
        if self.is_uniform(access):
            raise NotVectorizableError(f"all iterations store to one element of {get_base_name(access.buffer.name)}")
        offsets = self.get_part_offsets(_to_vector_type(access.type).bits)
        if not is_affine_in(access, self.var, self.varying):
            return [access.buffer[(ZERO,) * len(coefficients)]] * len(offsets), None
        stride = compute_element_step(access, self.var)
        is_contiguous = stride is ONE or (stride is -ONE and self.machine.vector_bytes == 64)
        if not is_contiguous and access in self.unconditional:
            self.strided.add(access)
        shifted = (
            tuple(i + offset * coefficient for i, coefficient in zip(access.index, coefficients, strict=True))
            for offset in offsets
        )
        return [access.buffer[index] for index in shifted], stride

    def vectorize_load(self, access: Load, active_mask: LaneMask | None) -> list[Expr]:
        (base_elements, stride), type_ = self.analyze_access(access), _to_vector_type(access.type)
        if active_mask is None and stride is ONE and access.type.bits >= 32:
            return [Load(first.buffer, first.index, type_) for first in base_elements]
        masks = (active_mask or self.build_prefix_mask(_ALL_LANES)).to_lane_bits(type_.bits).parts
        if stride is None:
            extra_operands = self.vectorize_indices(access, active_mask)
        else:
            extra_operands = [() if stride is ONE else (stride, *self.get_interleave_group_span(access))] * len(masks)
        if stride is None:
            name = "gather"
        elif stride is ONE:
            name = "masked_load"
        else:
            name = "strided_load"
        return [
            Op(name, (mask, first, *operands), type_)
            for mask, first, operands in zip(masks, base_elements, extra_operands, strict=True)
        ]

    def vectorize_indices(self, access: Load, active_mask: LaneMask | None) -> list[tuple[Expr, ...]]:
        """Return, for each part of `access`, the vectors that hold the linearized element indices."""
        flat_index = sum((i * stride for i, stride in zip(access.index, access.buffer.strides, strict=True)), ZERO)
        index_vectors = self.vectorize_value(flat_index, active_mask)
        vectors_per_part = 64 // _to_vector_type(access.type).bits
        return [index_vectors[n : n + vectors_per_part] for n in range(0, len(index_vectors), vectors_per_part)]

    def vectorize_scatter_add(self, target: Load, value: Expr, active_mask: LaneMask | None) -> list[Stmt]:
        """Add to the indirectly indexed `target` one lane at a time, since lanes may have equal indices."""
        update = match_reduction_update(Assign(target, value))
        if (
            update is None
            or update.operator != "add"
            or target.buffer not in self.scatter_add_buffers
            or target.type.bits < 32
        ):
            raise NotVectorizableError(f"the scatter to {get_base_name(target.buffer.name)} is unsupported")
        first = target.buffer[(ZERO,) * len(target.index)]
        parts = self.vectorize_value(update.operand, active_mask)
        masks = (active_mask or self.build_prefix_mask(_ALL_LANES)).to_lane_bits(target.type.bits).parts
        operands = zip(masks, parts, self.vectorize_indices(target, active_mask), strict=True)
        return [VectorStore("scatter_add", mask, first, part, indices) for mask, part, indices in operands]

    def get_interleave_group_span(self, access: Load) -> tuple[Expr, Expr]:
        """Return how many elements before and after `access` are read unconditionally, so that loads can be shared."""
        others = (other for other in self.read_accesses if other in self.unconditional and access in self.unconditional)
        gaps = [
            0,
            *(
                gap
                for other in others
                if (gap := compute_element_distance(other, access)) is not None
                and abs(gap) <= tuning.MAX_NEIGHBOR_DISTANCE
            ),
        ]
        return const(-min(gaps)), const(max(gaps))

    def vectorize_store(self, access: Load, parts: Sequence[Expr], active_mask: LaneMask | None) -> list[Stmt]:
        base_elements, stride = self.analyze_access(access)
        if stride is None:
            raise NotVectorizableError(f"the scatter to {get_base_name(access.buffer.name)} is unsupported")
        type_ = parts[0].type
        if active_mask is None and stride is ONE and access.type.bits >= 32:
            targets = (Load(first.buffer, first.index, type_) for first in base_elements)
            return list(map(Assign, targets, parts, strict=True))
        if stride is ONE:
            operation = "masked_store"
        elif any(other is not access and is_neighbor_access(other, access) for other in self.read_accesses):
            operation = (
                "scalarized_store"  # A masked store would stall the next iteration's loads of adjacent elements.
            )
        else:
            operation = "strided_store"
        masks = (active_mask or self.build_prefix_mask(_ALL_LANES)).to_lane_bits(type_.bits).parts
        return [
            VectorStore(operation, mask, first, part, () if stride is ONE else (stride,))
            for mask, first, part in zip(masks, base_elements, parts, strict=True)
        ]

    def guard_uniform_value(self, value: Expr, active_mask: LaneMask | None) -> Expr:
        """Guard the uniform `value`, so that its loads execute only if some lane of `active_mask` is set."""
        if active_mask is None or active_mask is self.tail_mask or self.unconditional.issuperset(collect_loads(value)):
            return value
        return op("select", active_mask.any_lane, value, const(0, value.type))

    def vectorize_value(self, node: Expr, active_mask: LaneMask | None) -> tuple[Expr, ...]:
        """Return the parts of the non-boolean `node`."""
        active_mask = self.tail_mask if node in self.unconditional else active_mask
        cached = self.cache.get((node, active_mask))
        if not isinstance(cached, tuple):
            cached = self.cache[node, active_mask] = tuple(self._vectorize_value_uncached(node, active_mask))
        return cached

    def _vectorize_value_uncached(self, node: Expr, active_mask: LaneMask | None) -> Sequence[Expr]:
        type_ = _to_vector_type(node.type)
        if node.type == BOOL:
            raise NotVectorizableError("arithmetic on booleans is unsupported")
        offsets = self.get_part_offsets(type_.bits)
        match node:
            case Const(number):
                return [const(number, type_) for _ in offsets]
            case _ if self.is_uniform(node):
                return [
                    vector_ops.broadcast_scalar(
                        cast(self.guard_uniform_value(node, active_mask), type_.to_vector(False))
                    )
                    for _ in offsets
                ]
            case _ if node.type == INT and self.is_uniform(node - self.var):
                return self.build_ramp(node, type_)
            case Var() if node in self.vector_variables:
                return self.vector_variables[node]
            case Load():
                return self.vectorize_load(node, active_mask)
            case Op("select", (condition, a, b)):
                condition_mask = self.vectorize_condition(condition, active_mask)
                return condition_mask.blend_values(
                    self.vectorize_value(a, self.get_arm_mask(a, active_mask, condition_mask)),
                    self.vectorize_value(b, self.get_arm_mask(b, active_mask, combine_masks("not", condition_mask))),
                )
            case Op("cast", (source,)):
                return _wrap_to_type(self.vectorize_cast(source, type_, active_mask), node.type)
            case Op("ratio", (a, b)):
                return self.vectorize_ratio(a, b, active_mask)
            case Op("floordiv" | "mod" as name, (a, Const(int(divisor)))) if (
                node.type.is_integer and divisor > 0 and divisor.bit_count() == 1
            ):
                return self.vectorize_value(
                    op("and", a, divisor - 1) if name == "mod" else op("shr", a, divisor.bit_length() - 1), active_mask
                )
            case Op(name, args) if (
                (name, type_.bits) in expand_math.EXPANDED_IN_DOUBLE and type_.is_float and self.approximate
            ):
                return self.vectorize_value(expand_math.APPROXIMATE_EXPANSIONS[name, type_.bits](*args), active_mask)
            case Op():
                parts = self.vectorize_operation(node, active_mask)
                return parts if node.name in _RANGE_PRESERVING_OPERATIONS else _wrap_to_type(parts, node.type)
        raise _describe_unsupported(node)

    def vectorize_ratio(self, a: Expr, b: Expr, active_mask: LaneMask | None) -> list[Expr]:
        """Divide the integers `a` and `b` as floats, with an exact slow path if some lane exceeds float64 precision."""
        exceeds_float_precision = op("le", 2**54, op("or", *(cast(operand, U64) + 2**53 for operand in (a, b))))
        inexact_lanes = self.vectorize_condition(exceeds_float_precision, active_mask)
        needs_exact_division = intersect_masks(active_mask, inexact_lanes).unlikely_any_lane
        parts = zip(
            *(self.vectorize_value(x, active_mask) for x in (a, b, op("div", cast(a, F64), cast(b, F64)))), strict=True
        )
        return [
            op("select", needs_exact_division, Op("ratio", (x, y), float_quotient.type), float_quotient)
            for x, y, float_quotient in parts
        ]

    def build_ramp(self, value: Expr, type_: Type) -> list[Expr]:
        """Return the parts of an integer that is `value` in the first lane and increases by 1 per lane."""
        bases = (cast(value + offset, type_.to_vector(False)) for offset in self.get_part_offsets(type_.bits))
        return [vector_ops.broadcast_scalar(first) + Op("iota", (), type_) for first in bases]

    def get_arm_mask(self, arm: Expr, active_mask: LaneMask | None, condition_mask: LaneMask) -> LaneMask | None:
        """Return the active lanes for `arm` of a select. Without calls or conditional loads, it is speculated."""
        has_call = any(isinstance(node, Op) and self.is_vector_libm_call(node) for node in collect_nodes(arm))
        return (
            intersect_masks(active_mask, condition_mask)
            if has_call or not self.unconditional.issuperset(collect_loads(arm))
            else active_mask
        )

    def is_vector_libm_call(self, node: Op) -> bool:
        if not self.approximate or not node.type.is_float or expand_math.has_approximation(node.name, node.type):
            return False
        return get_libm_name(node.name, node.type) in self.machine.vector_math

    def vectorize_operation(self, node: Op, active_mask: LaneMask | None) -> list[Expr]:
        type_, last = _to_vector_type(node.args[0].type), node.args[-1]
        is_constant_shift = node.name in ("shl", "shr") and isinstance(last, Const) and 0 <= last.value < node.type.bits
        is_native = (
            is_constant_shift
            or node.name in _NATIVE_OPERATIONS
            or (type_.is_float and node.name in _NATIVE_FLOAT_OPERATIONS)
        )
        if not (
            is_native
            or find_exact_expansion(node.name, type_)
            or (self.approximate and expand_math.has_approximation(node.name, type_))
            or self.is_vector_libm_call(node)
        ):
            raise _describe_unsupported(node)
        args = [self.vectorize_value(arg, active_mask) for arg in node.args]
        if active_mask and self.is_vector_libm_call(node):  # libm is slow on zeros and other edge cases
            args = [active_mask.blend_values(arg, [const(1, type_)] * len(arg)) for arg in args]
        results = [op(node.name, *parts) for parts in zip(*args, strict=True)]
        if len(results) == 1 or get_operation_cost(node.name) < tuning.HIGH_LATENCY_COST:
            return results
        temporaries = self.declare_parts(f"{node.name}_value", type_)
        self.pending += map(Assign, temporaries, results, strict=True)
        return list(temporaries)

    def vectorize_cast(self, source: Expr, target: Type, active_mask: LaneMask | None) -> Sequence[Expr]:
        count = self.count_parts(target.bits)
        if source.type == BOOL:
            return self.vectorize_condition(source, active_mask).blend_values(
                [const(1, target)] * count, [const(0, target)] * count
            )
        if source.type == INT and target.bits == 32 and target.is_integer and self.is_uniform(source - self.var):
            return self.build_ramp(source, target)
        parts = self.vectorize_value(source, active_mask)
        if len(parts) == count:
            return [cast(part, target) for part in parts]
        return resize_lanes(parts, parts[0].type.bits, target)

    def vectorize_condition(self, node: Expr, active_mask: LaneMask | None) -> LaneMask:
        """Return the mask of the boolean `node`."""
        active_mask = self.tail_mask if node in self.unconditional else active_mask
        cached = self.cache.get((node, active_mask))
        if not isinstance(cached, LaneMask):
            cached = self.cache[node, active_mask] = self._vectorize_condition_uncached(node, active_mask)
        return cached

    def _vectorize_condition_uncached(self, node: Expr, active_mask: LaneMask | None) -> LaneMask:
        match node:
            case _ if self.is_uniform(node):
                return self.build_prefix_mask(op("select", self.guard_uniform_value(node, active_mask), _ALL_LANES, 0))
            case Var() if node in self.vector_variables:
                return LaneMask(self.vector_variables[node], self.vector_variables[node][0].type.bits)
            case Op("and" | "or" | "xor" | "not" | "ne" as name, args) if args[0].type == BOOL:
                return combine_masks(
                    "xor" if name == "ne" else name, *(self.vectorize_condition(arg, active_mask) for arg in args)
                )
            case Op("lt" | "le" | "eq" as name, (a, b)) if a.type == BOOL:
                left, right = (self.vectorize_condition(arg, active_mask) for arg in (a, b))
                return combine_masks({"lt": "and", "le": "or", "eq": "xor"}[name], combine_masks("not", left), right)
            case Op("select", (condition, a, b)):
                condition_mask = self.vectorize_condition(condition, active_mask)
                arms = (
                    self.vectorize_condition(a, self.get_arm_mask(a, active_mask, condition_mask)),
                    self.vectorize_condition(
                        b, self.get_arm_mask(b, active_mask, combine_masks("not", condition_mask))
                    ),
                )
                return (
                    intersect_masks(condition_mask, arms[0])
                    if b is const(False, BOOL)
                    else condition_mask.blend_masks(*arms)
                )
            case Load():
                return LaneMask(tuple(op("ne", part, 0) for part in self.vectorize_load(node, active_mask)), 32)
            case Op("cast", (source,)):
                return self.vectorize_condition(op("ne", source, 0), active_mask)
            case Op("lt" | "le" as name, (a, b)) if (
                a.type == INT and not collect_loads(node) and self.is_uniform(b - a + self.var)
            ):
                return self.build_prefix_mask(b - a + 1 if name == "le" else b - a)
            case Op("lt" | "le" as name, (a, b)) if (
                a.type == INT and not collect_loads(node) and self.is_uniform(a - b + self.var)
            ):
                return combine_masks("not", self.build_prefix_mask(a - b + 1 if name == "lt" else a - b))
            case Op("mul_overflows", (a, Const(int(factor))) | (Const(int(factor)), a)) if factor > 0:
                return self.vectorize_condition(build_mul_overflow_test(a, factor), active_mask)
            case Op(name, args) if OPERATIONS[name].is_predicate and args and args[0].type != BOOL:
                return LaneMask(tuple(self.vectorize_operation(node, active_mask)), _to_vector_type(args[0].type).bits)
        raise _describe_unsupported(node)

    def build_prefix_mask(self, count: Expr) -> LaneMask:
        """Return the mask in which the first `count` lanes are set."""
        type_ = make_mask_type(self.lane_bits)
        return LaneMask(
            tuple(Op("prefix_mask", (count - offset,), type_) for offset in self.get_part_offsets(self.lane_bits)),
            self.lane_bits,
        )
