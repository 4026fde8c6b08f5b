"""Compute where an expression's value is invalid when a kernel treats block boundaries as array edges."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from polyopt.errors import Location
from polyopt.integrations.dask.axis_offsets import (
    END_RELATIVE,
    INDEX_RELATIVE,
    START_RELATIVE,
    AxisForm,
    compute_axis_form,
    find_piecewise_term,
)
from polyopt.ir import BOOL, FALSE, INT, TRUE, Buffer, Expr, Load, Op, Var, op
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables, substitute_expr
from polyopt.support.unpatched_modules import math

Edges = frozenset[str]
START_EDGE, END_EDGE, NO_EDGES = Edges(["start"]), Edges(["end"]), Edges()


class BlockDependenceError(Exception):
    """The blocks are not independent. The arguments are the source location and the reason."""


@dataclass(frozen=True)
class InvalidRegion:
    """Indices below `start`, and from `n - end` on, are invalid. A value read at `edges` is valid only there."""

    start: float = -math.inf
    end: float = -math.inf
    edges: Edges = NO_EDGES

    def __or__(self, other: InvalidRegion) -> InvalidRegion:
        return InvalidRegion(max(self.start, other.start), max(self.end, other.end), self.edges | other.edges)

    def shift_by_offsets(self, low: float, high: float) -> InvalidRegion:
        """Return the invalid region of an access that reads this value at offsets from `low` to `high`."""
        return replace(self, start=self.start - low, end=self.end + high)


@dataclass(eq=False)
class BufferState:
    axis: int | None
    """The buffer's axis that is divided into blocks, if it has one."""
    invalid: InvalidRegion = InvalidRegion()
    subscripts: set[Expr] = field(default_factory=set)
    """The subscripts used on `axis` in the current loop over it."""


class ConditionInfo(NamedTuple):
    invalid: InvalidRegion
    interior_value: bool | None = None
    """The condition's value away from the edges, or None if unknown."""
    edges: Edges = NO_EDGES
    """The edges at which it may have the opposite value."""


class ExpressionAnalyzer:
    def __init__(self, forms: dict[Expr, AxisForm], location: Location) -> None:
        self.forms, self.location = forms, location
        self.scalars: dict[Var, InvalidRegion] = {}
        self.buffers: dict[Buffer, BufferState] = {}
        self.min_block_length = 1.0
        """The minimum block length at which the invalid region of one edge does not affect the other."""
        self.active_edges = NO_EDGES
        """The edge to which the enclosing conditions restrict the index."""
        self.sweep_bounds: tuple[float, float] | None = None
        """Inside a loop over the axis, the index is within `range(sweep_bounds[0], n + sweep_bounds[1])`."""
        self._cache: dict[tuple[Expr, Edges], InvalidRegion] = {}

    def create_error(self, reason: str) -> BlockDependenceError:
        """Return an error for `reason` at the current location."""
        return BlockDependenceError(self.location, reason)

    def analyze_expressions(self, *roots: Expr) -> InvalidRegion:
        """Return the union of the invalid regions of `roots`."""
        self._cache.clear()
        return self._merge_regions(*roots)

    def resolve_form(self, value: Expr) -> AxisForm | None:
        """Return the form of `value` in a sufficiently long block, or None."""
        while not (axis_form := compute_axis_form(value, self.forms)) and (piecewise := find_piecewise_term(value)):
            atom, condition, a, b = piecewise
            condition_info = self.analyze_condition(condition)
            if condition_info.interior_value is None or condition_info.edges:
                return None
            value = substitute_expr(value, {atom: a if condition_info.interior_value else b})
        return axis_form

    @contextmanager
    def enter_branch(self, condition_info: ConditionInfo, outcome: bool) -> Iterator[bool]:
        """Enter the branch in which the condition equals `outcome`. Yield whether it is reachable."""
        outer_edges, is_boundary_branch = self.active_edges, condition_info.interior_value == (not outcome)
        self.active_edges = (
            condition_info.edges if is_boundary_branch and len(condition_info.edges) == 1 else outer_edges
        )
        yield not is_boundary_branch or bool(condition_info.edges)
        self.active_edges = outer_edges

    def analyze_condition(self, condition: Expr) -> ConditionInfo:
        """Return the invalid region of `condition` and its value away from the edges."""
        match condition:
            case Op("not", (a,)):
                return _negate_condition(self.analyze_condition(a))
            case Op("and", (a, b)):
                return self._analyze_conjunction(a, b)
            case Op("select", (a, b, c)) if c is FALSE:
                return self._analyze_conjunction(a, b)
            case Op("or", (a, b)):
                return _negate_condition(self._analyze_conjunction(op("not", a), op("not", b)))
            case Op("select", (a, c, b)) if c is TRUE:
                return _negate_condition(self._analyze_conjunction(op("not", a), op("not", b)))
            case Op("lt" | "le" | "eq" | "ne" as name, (a, b)) if a.type == INT and (
                difference := self.resolve_form(a - b)
            ):
                return self._analyze_comparison(name, difference)
        return ConditionInfo(self._analyze_node(condition))

    def _analyze_conjunction(self, a: Expr, b: Expr) -> ConditionInfo:
        first, second = self.analyze_condition(a), ConditionInfo(InvalidRegion(), False)
        with self.enter_branch(first, True) as is_reachable:
            second = self.analyze_condition(b) if is_reachable else second
        invalid = first.invalid | second.invalid
        if False in (first.interior_value, second.interior_value):
            return ConditionInfo(invalid, False, (first if first.interior_value is False else second).edges)
        return ConditionInfo(invalid, first.interior_value and second.interior_value, first.edges | second.edges)

    def _analyze_comparison(self, name: str, difference: AxisForm) -> ConditionInfo:
        """Analyze the comparison `name` of `difference` with zero. Away from the edges, its sign is constant."""
        if difference.coefficients == START_RELATIVE:
            if difference.high < 0:
                signs = {-1}
            elif difference.low > 0:
                signs = {1}
            elif difference.low == difference.high:
                signs = {0}
            else:
                signs = {-1, 0, 1}
            outcomes = {_evaluate_comparison(name, sign) for sign in signs}
            return ConditionInfo(InvalidRegion(), outcomes.pop() if len(outcomes) == 1 else None)
        sign = 1 if (difference.length_coefficient or difference.index_coefficient) > 0 else -1
        positive_form = difference if sign > 0 else difference.negate_terms()
        interior_value = _evaluate_comparison(name, sign)
        boundary_value = -1 if _evaluate_comparison(name, 0) == interior_value else 0
        coefficient = positive_form.length_coefficient or positive_form.index_coefficient
        threshold = (boundary_value - positive_form.low) / coefficient
        if math.isinf(threshold) or (
            positive_form.index_coefficient
            and positive_form.length_coefficient
            and positive_form.index_coefficient != -positive_form.length_coefficient
        ):
            raise self.create_error("a condition depends on the index along that axis")
        if not positive_form.index_coefficient:
            self.min_block_length = max(self.min_block_length, threshold // 1 + 1)
            return ConditionInfo(InvalidRegion(), interior_value)
        return (
            ConditionInfo(InvalidRegion(end=threshold // 1), interior_value, END_EDGE)
            if positive_form.length_coefficient
            else ConditionInfo(InvalidRegion(threshold // 1 + 1), interior_value, START_EDGE)
        )

    def _merge_regions(self, *values: Expr) -> InvalidRegion:
        return reduce(or_, map(self._analyze_value, values), InvalidRegion())

    def _analyze_value(self, value: Expr) -> InvalidRegion:
        if (value, self.active_edges) not in self._cache:
            invalid = self.analyze_condition(value).invalid if value.type == BOOL else self._analyze_node(value)
            self._cache[value, self.active_edges] = replace(invalid, edges=invalid.edges - self.active_edges)
        return self._cache[value, self.active_edges]

    def _analyze_node(self, value: Expr) -> InvalidRegion:
        if value.type == INT and (axis_form := compute_axis_form(value, self.forms)):
            if axis_form.coefficients != START_RELATIVE:
                cause = "the index along that axis" if axis_form.index_coefficient else "the axis length"
                raise self.create_error(f"a value depends on {cause}")
            return InvalidRegion()
        match value:
            case Var() if value not in self.scalars:
                raise self.create_error(f"{get_base_name(value.name)} has a loop-carried dependence along that axis")
            case Var():
                return self.scalars[value]
            case Op("select", (condition, a, b)):
                return self._analyze_select(condition, a, b)
            case Load():
                return self._analyze_load(value)
        return self._merge_regions(*value.children)

    def _analyze_select(self, condition: Expr, a: Expr, b: Expr) -> InvalidRegion:
        condition_info = self.analyze_condition(condition)
        invalid = condition_info.invalid
        for outcome, arm in (True, a), (False, b):
            with self.enter_branch(condition_info, outcome) as is_reachable:
                invalid |= self._analyze_value(arm) if is_reachable else invalid
        return invalid

    def _analyze_load(self, load: Load) -> InvalidRegion:
        state = self.buffers[load.buffer]
        index_invalid = self._merge_regions(*(index for axis, index in enumerate(load.index) if axis != state.axis))
        if state.axis is None:
            return index_invalid | state.invalid
        subscript = load.index[state.axis]
        if not self.resolve_form(subscript) and (piecewise := find_piecewise_term(subscript)):
            atom, condition, a, b = piecewise
            return self._analyze_select(condition, substitute_expr(load, {atom: a}), substitute_expr(load, {atom: b}))
        offset = self.classify_access(load)
        if offset.coefficients == INDEX_RELATIVE:
            return index_invalid | state.invalid.shift_by_offsets(offset.low, offset.high)
        edge = START_EDGE if offset.coefficients == START_RELATIVE else END_EDGE
        required_length = (
            offset.high + 1 + max(state.invalid.end, 0)
            if edge == START_EDGE
            else max(state.invalid.start, 0) - offset.low
        )
        self.min_block_length = max(self.min_block_length, required_length)
        return index_invalid | InvalidRegion(edges=edge)

    def classify_access(self, access: Load) -> AxisForm:
        """Return the form of the subscript of `access`, which must be relative to the index, the start or the end."""
        state = self.buffers[access.buffer]
        assert state.axis is not None
        subscript = access.index[state.axis]
        state.subscripts.add(subscript)
        axis_form = self.resolve_form(subscript)
        if (
            axis_form and self.sweep_bounds and (axis_form.coefficients, self.active_edges) == ((-1, 0), START_EDGE)
        ):  # a reflection at an edge
            return AxisForm(0, 0, 0, axis_form.high - self.sweep_bounds[0])
        if axis_form and self.sweep_bounds and (axis_form.coefficients, self.active_edges) == ((-1, 2), END_EDGE):
            return AxisForm(0, 1, axis_form.low - self.sweep_bounds[1] + 1, 0)
        if (
            not axis_form
            or axis_form.coefficients not in (INDEX_RELATIVE, START_RELATIVE, END_RELATIVE)
            or math.isinf(axis_form.high - axis_form.low)
        ):
            names = ", ".join(get_base_name(var.name) for var in collect_variables(subscript))
            raise self.create_error(
                f"{get_base_name(access.buffer.name)} is indexed by {names or 'data'} at an unbounded offset"
            )
        return axis_form


def _evaluate_comparison(name: str, sign: int) -> bool:
    return {"lt": sign < 0, "le": sign <= 0, "eq": sign == 0, "ne": sign != 0}[name]


def _negate_condition(condition_info: ConditionInfo) -> ConditionInfo:
    return condition_info._replace(
        interior_value=None if condition_info.interior_value is None else not condition_info.interior_value
    )
