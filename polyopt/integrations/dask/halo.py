"""Compute the halo of a kernel along one axis, by abstract interpretation.

On a block, the kernel treats block boundaries as array edges, so nearby values are invalid. Each access at an offset
extends the invalid region inward. The halo depth is its final width. If that is unbounded, the blocks are dependent.
"""

from collections import Counter
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import NamedTuple

from polyopt import ir
from polyopt.integrations.dask.axis_offsets import (
    END_RELATIVE,
    INDEX_RELATIVE,
    START_RELATIVE,
    AxisForm,
    find_piecewise_term,
)
from polyopt.integrations.dask.invalid_region import (
    END_EDGE,
    NO_EDGES,
    START_EDGE,
    BufferState,
    ExpressionAnalyzer,
    InvalidRegion,
)
from polyopt.ir import Block, Buffer, Expr, For, Load, ReturnedView, Var
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables, get_operands, has_loop_break, substitute_expr, walk_statements
from polyopt.support.unpatched_modules import math

_MAX_ITERATIONS = 4096
_MAX_FIXED_POINT_ITERATIONS = 16


class Halo(NamedTuple):
    depth: int
    min_block_length: int
    axis: int
    """The corresponding axis of the result."""
    length_delta: int
    """The length of the result minus the length of the arguments."""


def compute_halo(function: ir.Function, lengths: Set[Var]) -> Halo:
    """Return the halo of `function` along the axis whose sizes are `lengths`, or raise `BlockDependenceError`.

    Other integers have their hinted values.
    """
    analyzer = _HaloAnalyzer(function, lengths)
    view = analyzer.visit_block(function.body)
    state = analyzer.buffers[view.buffer] if view else BufferState(None)
    if view is None or state.axis is None:
        raise analyzer.create_error("the result does not have that axis")
    extent, depth = analyzer.resolve_form(view.shape[state.axis]), max(state.invalid.start, state.invalid.end, 0)
    assert extent is not None
    return Halo(int(depth), int(max(analyzer.min_block_length, depth)), state.axis, int(extent.low))


def _is_whole_buffer(view: ReturnedView) -> bool:
    rank = len(view.shape)
    return (view.offset, view.shape, view.strides) == (ir.ZERO, view.buffer.shape[:rank], view.buffer.strides[:rank])


class _HaloAnalyzer(ExpressionAnalyzer):
    def __init__(self, function: ir.Function, lengths: Set[Var]) -> None:
        forms: dict[Expr, AxisForm] = {
            var: AxisForm(0, 0, n, n) for var, n in function.hints.items() if var.type == ir.INT
        }
        super().__init__(forms | dict.fromkeys(lengths, AxisForm(0, 1, 0, 0)), function.location)
        self.lengths = lengths
        self.assignment_counts = Counter(s.target for s in walk_statements(function.body) if isinstance(s, ir.Assign))
        self.definitions: dict[Expr, Expr] = {}
        """Single-assignment scalars that depend only on indices and sizes."""
        self.control_invalid = InvalidRegion()
        """The invalid region of the conditions on which the current statement is control-dependent."""
        self.break_invalid = InvalidRegion()
        self.is_unconditional = True
        """Whether the current statement executes once for each time it is visited."""
        self.scalars = {param: InvalidRegion() for param in function.params if isinstance(param, Var)}
        self.buffers = {
            param: self._create_buffer_state(param) for param in function.params if isinstance(param, Buffer)
        }

    def visit_block(self, block: Block) -> ReturnedView | None:
        """Analyze `block`, and return the array that it returns, if any."""
        return next(filter(None, map(self._visit_statement, block)), None)

    def _visit_statement(self, stmt: ir.Stmt) -> ReturnedView | None:
        self.location = stmt.location if stmt.location.line else self.location
        match stmt:
            case ir.Assign(Var() as var, value):
                value = self._inline_definitions(value)
                if (
                    self.assignment_counts[var] == 1
                    and var.type in (ir.INT, ir.BOOL)
                    and collect_symbols(value) <= set(self.forms)
                ):
                    self.definitions[var] = value
                else:
                    self.scalars[var] = self.analyze_expressions(value) | self.control_invalid
            case ir.Assign(Load(buffer, index), value):
                self._visit_store(
                    buffer[tuple(map(self._inline_definitions, index))],
                    self.analyze_expressions(self._inline_definitions(value)) | self.control_invalid,
                )
            case ir.Alloc(buffer):
                self.buffers[buffer] = self._create_buffer_state(buffer)
            case ir.Bind(buffer, source, offset):
                if (
                    not self.is_unconditional
                    or offset is not ir.ZERO
                    or self._resolve_extents(buffer) != self._resolve_extents(source)
                ):
                    raise self.create_error(
                        f"{get_base_name(buffer.name)} is rebound conditionally or to a different shape"
                    )
                self.buffers[buffer] = self.buffers[source]
            case ir.If():
                return self._visit_if(stmt)
            case For():
                self._visit_for(stmt)
            case ir.While(condition, body):
                self._iterate_to_fixed_point(body, (condition,), math.inf, exact=False)
            case ir.Break():
                self.break_invalid |= self.control_invalid
            case ir.Check(condition) if not collect_symbols(self._inline_definitions(condition)) <= set(self.forms):
                invalid = self.analyze_expressions(self._inline_definitions(condition))
                (first, last) = self.sweep_bounds or (0, 0)
                if invalid.edges or invalid.start > first or invalid.end > -last:
                    raise self.create_error("a runtime check could fail at a block boundary")
            case ir.Return((ReturnedView() as view,), ("array", *_)) if self.is_unconditional and _is_whole_buffer(
                view
            ):
                return view
            case ir.Return():
                raise self.create_error("the result is not one new array")
        return None

    def _inline_definitions(self, value: Expr) -> Expr:
        return substitute_expr(value, self.definitions)

    def _resolve_extents(self, buffer: Buffer) -> list[AxisForm | None]:
        return [self.resolve_form(self._inline_definitions(extent)) for extent in buffer.shape]

    def _create_buffer_state(self, buffer: Buffer) -> BufferState:
        axes = [
            axis
            for axis, n in enumerate(buffer.shape)
            if not self.lengths.isdisjoint(collect_variables(self._inline_definitions(n)))
        ]
        if not axes:
            return BufferState(None, self.analyze_expressions(*map(self._inline_definitions, buffer.shape)))
        extent = self._resolve_extents(buffer)[axes[0]]
        if len(axes) > 1 or not extent or extent.coefficients != END_RELATIVE or extent.low != extent.high:
            raise self.create_error(
                f"the shape of {get_base_name(buffer.name)} does not contain that axis exactly once"
            )
        return BufferState(axes[0], InvalidRegion(0, -extent.low))

    def _visit_store(self, target: Load, invalid: InvalidRegion) -> None:
        state = self.buffers[target.buffer]
        invalid |= self.analyze_expressions(*(index for axis, index in enumerate(target.index) if axis != state.axis))
        if state.axis is None:
            state.invalid |= invalid
            return
        offset = self.classify_access(target)
        edge = {START_RELATIVE: START_EDGE, END_RELATIVE: END_EDGE}.get(offset.coefficients, NO_EDGES)
        if (
            not invalid.edges <= edge
            or bool(edge) == bool(self.sweep_bounds)
            or (not edge and offset.low != offset.high)
        ):
            raise self.create_error(
                f"{get_base_name(target.buffer.name)} is assigned a value from an unbounded distance"
            )
        if edge == START_EDGE:
            state.invalid |= InvalidRegion(start=offset.high + 1)
        elif edge == END_EDGE:
            state.invalid |= InvalidRegion(end=-offset.low)
        else:
            state.invalid |= invalid.shift_by_offsets(-offset.low, -offset.low)

    @contextmanager
    def _enter_control_region(self, invalid: InvalidRegion, is_unconditional: bool) -> Iterator[None]:
        """Add `invalid` to `control_invalid`. Unless `is_unconditional`, scalars also keep their earlier regions."""
        outer_invalid, was_unconditional, scalars = self.control_invalid, self.is_unconditional, dict(self.scalars)
        self.control_invalid, self.is_unconditional = outer_invalid | invalid, was_unconditional and is_unconditional
        yield
        self.control_invalid, self.is_unconditional = outer_invalid, was_unconditional
        if not is_unconditional:
            self.scalars |= {var: old | self.scalars[var] for var, old in scalars.items() if var in self.scalars}

    def _visit_if(self, stmt: ir.If) -> ReturnedView | None:
        self.analyze_expressions()
        condition_info, returned_view = self.analyze_condition(self._inline_definitions(stmt.condition)), None
        for outcome, block in (True, stmt.then), (False, stmt.otherwise):
            with (
                self.enter_branch(condition_info, outcome) as is_reachable,
                self._enter_control_region(
                    condition_info.invalid, condition_info.interior_value is not None and not condition_info.edges
                ),
            ):
                returned_view = returned_view or (self.visit_block(block) if is_reachable else None)
        return returned_view

    def _visit_for(self, loop: For) -> None:
        (start, start_invalid), (stop, stop_invalid) = (
            self._analyze_bound(self._inline_definitions(bound)) for bound in get_operands(loop)
        )
        if start is None or stop is None:
            self.forms[loop.var] = AxisForm(0, 0, -math.inf, math.inf)
            self._iterate_to_fixed_point(loop.body, get_operands(loop), math.inf, exact=False)
        elif start.coefficients == stop.coefficients:
            low, high = (start.low, stop.high - 1) if loop.step > 0 else (stop.low + 1, start.high)
            self.forms[loop.var] = start._replace(low=low, high=high)
            exact = start.low == start.high and stop.low == stop.high
            with self._enter_control_region(start_invalid | stop_invalid, exact):
                self._iterate_to_fixed_point(
                    loop.body, (), (high - low) // abs(loop.step) + 1 if high - low < math.inf else math.inf, exact
                )
        elif (start.coefficients, stop.coefficients, loop.step) == (START_RELATIVE, END_RELATIVE, 1):
            self._visit_axis_loop(loop, start, stop)
        else:
            raise self.create_error(
                f"the loop over {get_base_name(loop.var.name)} is not a simple unit-stride loop over that axis"
            )
        del self.forms[loop.var]

    def _analyze_bound(self, value: Expr) -> tuple[AxisForm | None, InvalidRegion]:
        """Return the interior form of a bound such as `max(i - 1, 0)`, and the region in which it is clamped."""
        if (
            not self.resolve_form(value)
            and (piecewise := find_piecewise_term(value))
            and (condition_info := self.analyze_condition(piecewise[1])).interior_value is not None
        ):
            axis_form, invalid = self._analyze_bound(
                substitute_expr(value, {piecewise[0]: piecewise[2] if condition_info.interior_value else piecewise[3]})
            )
            return axis_form, invalid | condition_info.invalid
        return self.resolve_form(value), InvalidRegion()

    def _iterate_to_fixed_point(
        self, body: Block, conditions: tuple[Expr, ...], trip_count: float, exact: bool
    ) -> None:
        """Visit `body` `trip_count` times, or until the state stops changing."""
        outer_invalid, self.break_invalid = self.break_invalid, InvalidRegion()
        for iteration in range(_MAX_FIXED_POINT_ITERATIONS if math.isinf(trip_count) else _MAX_ITERATIONS):
            before = self._capture_state()
            if iteration < trip_count:
                with self._enter_control_region(
                    self.analyze_expressions(*map(self._inline_definitions, conditions)) | self.break_invalid,
                    exact and not has_loop_break(body),
                ):
                    self.visit_block(body)
            if before == self._capture_state():
                self.break_invalid = outer_invalid
                return
        raise self.create_error("a loop propagates values an unbounded distance along that axis")

    def _capture_state(self) -> object:
        return dict(self.scalars), {buffer: state.invalid for buffer, state in self.buffers.items()}, self.break_invalid

    def _visit_axis_loop(self, loop: For, start: AxisForm, stop: AxisForm) -> None:
        """Visit `loop` over the blocked axis. It may carry no dependence; iterations outside the block are invalid."""
        body_effects, outer_states = get_effects(*loop.body), set(self.buffers.values())
        private = {stmt.buffer for stmt in walk_statements(loop.body) if isinstance(stmt, ir.Alloc)}
        if self.sweep_bounds or has_loop_break(loop.body) or math.isinf(start.high - stop.low):
            raise self.create_error(
                f"the loop over {get_base_name(loop.var.name)} is not a simple unit-stride loop over that axis"
            )
        for state in outer_states:
            state.subscripts.clear()
        self.sweep_bounds, self.forms[loop.var] = (start.low, stop.high), AxisForm(*INDEX_RELATIVE, 0, 0)
        self.scalars = {var: invalid for var, invalid in self.scalars.items() if var not in body_effects.writes}
        self.definitions = {var: value for var, value in self.definitions.items() if var not in body_effects.writes}
        with self._enter_control_region(InvalidRegion(start.high, -stop.low), is_unconditional=False):
            self.visit_block(loop.body)
        self.sweep_bounds = None
        for name in body_effects.writes - private:
            if isinstance(name, Var):
                self.scalars.pop(name, None)
                self.definitions.pop(name, None)
            carried = (
                name in body_effects.upward_exposed
                if isinstance(name, Var)
                else len(self.buffers[name].subscripts) != 1
            )
            if carried:
                raise self.create_error(f"{get_base_name(name.name)} has a loop-carried dependence along that axis")
