"""Compute the range of elements that a region accesses in each array, for the run-time overlap test.

Affine subscripts have closed-form bounds. An inspector computes the bounds of others, such as `x[column[k]]`, at run
time.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

from polyopt.analysis.isl_conversion import NotAffineError
from polyopt.analysis.loop_scope import collect_access_scopes
from polyopt.analysis.symbolic_bounds import SymbolicBounds
from polyopt.frontend.c.arithmetic import Number
from polyopt.frontend.c.inspector import Inspector
from polyopt.frontend.c.parse.translation_unit import create_unsupported_error
from polyopt.frontend.c.symbols import ExternalArray, Interface, Variable
from polyopt.frontend.c.types import Scalar, may_alias
from polyopt.ir import (
    INT,
    ZERO,
    Assign,
    Bind,
    Block,
    Buffer,
    Const,
    Expr,
    Function,
    Load,
    Stmt,
    Var,
    const,
    op,
)
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.expr import make_max, make_min
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.ir.traversal import substitute_block

_UNKNOWN_SIZE = 2**60
"""The size assumed for an array with unknown subscripts. It is too large for privatization to be profitable."""

MemoryObject = ExternalArray | Variable


@dataclass(frozen=True)
class Footprint:
    """The accessed ranges of a region's arrays, and the overlap tests that use them."""

    setup: Block
    """Statements that assign the variables of `offset_bounds`, and the extent of each pointer's first axis."""
    offset_bounds: dict[Buffer, tuple[Var, Var]]
    """The minimum and maximum offset of the accessed elements of each buffer."""
    conditions: tuple[Expr, ...]
    """Conditions that the subscripts are in range, which the IR assumes."""
    overlap_pairs: tuple[tuple[MemoryObject, MemoryObject], ...]
    """The pairs that must not overlap."""
    row_tables: dict[Buffer, tuple[Expr, Expr, Expr]]
    """For each array of row pointers: whether any row is accessed, and the first and last accessed row."""

    @property
    def checked_objects(self) -> list[MemoryObject]:
        """The arrays and scalars that occur in `overlap_pairs`."""
        return list(dict.fromkeys(memory_object for pair in self.overlap_pairs for memory_object in pair))


def compute_footprint(function: Function, interface: Interface) -> Footprint:
    """Return the footprint of `function` on the arrays and escaping scalars of `interface`."""
    analysis = _FootprintAnalysis(function, interface)
    arrays = [array for array in interface.arrays.values() if array.buffer in function.params]
    scalars = [variable for variable in interface.variables if variable.may_escape and _is_used(variable, function)]
    memory_objects: list[MemoryObject] = [*arrays, *scalars]
    affine = [array for array in arrays if analysis.has_affine_subscripts(array)]
    overlap_pairs = [
        (a, b)
        for a, b in combinations(memory_objects, 2)
        if _may_overlap(a, b, affine) and analysis.is_any_written(a, b)
    ]
    for array in arrays:
        analysis.compute_bounds(array, needs_bounds=any(array in pair for pair in overlap_pairs))
    return Footprint(
        tuple(analysis.setup),
        analysis.offset_bounds,
        tuple(dict.fromkeys(analysis.conditions)),
        tuple(overlap_pairs),
        analysis.row_tables,
    )


def _is_used(variable: Variable, function: Function) -> bool:
    input_var = variable.initial.index if isinstance(variable.initial, Number) else None
    return any(var in (*function.params, *function.live_out) for var in (variable.var, input_var) if var)


def _may_overlap(a: MemoryObject, b: MemoryObject, affine: Sequence[ExternalArray]) -> bool:
    """Return whether `a` and `b` need an overlap test.

    Arrays of incompatible types overlap in an in-place conversion, so they are tested if both are in `affine`.
    """
    assert a.origin and b.origin and isinstance(a.ctype, Scalar) and isinstance(b.ctype, Scalar)
    if a.origin.text == b.origin.text:
        return a.name == b.name
    return (may_alias(a.ctype, b.ctype) or (a in affine and b in affine)) and not a.origin.is_disjoint_from(b.origin)


class _FootprintAnalysis:
    def __init__(self, function: Function, interface: Interface) -> None:
        self.function, self.interface, self.generate_name = function, interface, NameGenerator.from_function(function)
        self.ranges = SymbolicBounds(lambda value: collect_symbols(value) <= interface.arguments.keys(), {})
        self.uses = collect_access_scopes(function.body)
        self.views = {stmt.buffer: stmt for stmt in function.body if isinstance(stmt, Bind)}
        stores = get_effects(*(stmt for stmt in function.body if not isinstance(stmt, Bind))).writes
        self.written = stores | {bind.source for view, bind in self.views.items() if view in stores}
        self._affine_cache: dict[Load, bool] = {}
        self.setup: list[Stmt] = []
        self.offset_bounds: dict[Buffer, tuple[Var, Var]] = {}
        self.conditions: list[Expr] = []
        self.row_tables: dict[Buffer, tuple[Expr, Expr, Expr]] = {}

    def is_any_written(self, *memory_objects: MemoryObject) -> bool:
        """Return whether the region writes any of `memory_objects`."""
        return any(
            (memory_object.buffer if isinstance(memory_object, ExternalArray) else memory_object.var) in self.written
            for memory_object in memory_objects
        )

    def _get_view_offset(self, view: Buffer) -> Expr:
        return self.views[view].offset if view in self.views else ZERO

    def _get_views(self, buffer: Buffer) -> list[Buffer]:
        return [buffer, *(view for view, bind in self.views.items() if bind.source is buffer)]

    def has_affine_subscripts(self, array: ExternalArray) -> bool:
        """Return whether all accesses to `array` and its views are affine."""
        views = self._get_views(array.buffer)
        return all(self._is_affine(load) for load in self.uses if load.buffer in views)

    def compute_bounds(self, array: ExternalArray, *, needs_bounds: bool) -> None:
        """Add the setup code for the offset bounds of `array`. An inspector is built only if `needs_bounds`."""
        buffer, views = array.buffer, self._get_views(array.buffer)
        first, last = (Var(self.generate_name(f"{get_base_name(buffer.name)}_{end}"), INT) for end in ("first", "last"))
        lows, highs, non_affine_loads = [], [], []
        for view in views:
            loads = [load for load in self.uses if load.buffer is view]
            affine_loads = [load for load in loads if self._is_affine(load)]
            non_affine_loads += [load for load in loads if load not in affine_loads]
            if affine_loads:
                low, high = self._compute_bounding_box(view, affine_loads)
                lows.append(low)
                highs.append(high)
        if array.origin.is_table:
            self._record_row_table(array, non_affine_loads or views[1:])
        row_count = buffer.shape[0] if isinstance(buffer.shape[0], Var) else None
        row_count = row_count if row_count not in self.interface.arguments else None
        if non_affine_loads and not row_count:
            lows, highs, non_affine_loads = [ZERO], [buffer.shape[0] * buffer.strides[0] - 1], []
        if non_affine_loads and not needs_bounds:
            assert row_count is not None
            self.setup.append(Assign(row_count, const(_UNKNOWN_SIZE) // buffer.strides[0]))
            return
        self.setup.append(Assign(first, make_min(lows or [const(_UNKNOWN_SIZE)])))
        self.setup.append(Assign(last, make_max(highs or [const(-1)])))
        self.setup += self._build_inspector(array, non_affine_loads, first, last) if non_affine_loads else ()
        self.conditions += [op("le", 0, first)] if non_affine_loads else ()
        self.offset_bounds[buffer] = first, last
        if row_count:
            self.setup.append(Assign(row_count, op("max", last // buffer.strides[0] + 1, 0)))

    def _record_row_table(self, array: ExternalArray, unsupported_accesses: Sequence[object]) -> None:
        if unsupported_accesses:
            construct = f"subscripts of `{array.origin.text}`, an array of pointers, that are not affine"
            raise create_unsupported_error(
                self.function.location, construct, "use one block of memory, as in `double (*a)[n]`"
            )
        rows = [(use.index[0], scope) for use in self.uses if use.buffer is array.buffer for scope in self.uses[use]]
        self.row_tables[array.buffer] = self.ranges.build_execution_condition(rows), *self.ranges.compute_min_max(rows)

    def _is_affine(self, load: Load) -> bool:
        if load not in self._affine_cache:
            self._affine_cache[load] = False
            with suppress(NotAffineError):
                values = (
                    self.ranges.compute_value_set(index, scope) for index in load.index for scope in self.uses[load]
                )
                self._affine_cache[load] = all(value is not None for value in values)
        return self._affine_cache[load]

    def _compute_bounding_box(self, view: Buffer, loads: list[Load]) -> tuple[Expr, Expr]:
        low = high = self._get_view_offset(view)
        for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            minimum, maximum = self.ranges.compute_min_max(
                (load.index[axis], scope) for load in loads for scope in self.uses[load]
            )
            low, high = low + minimum * stride, high + maximum * stride
            if view not in self.views:
                margins = (minimum, extent - maximum - 1) if axis else (minimum,)
                self.conditions += [
                    op("le", 0, margin) for margin in margins if not isinstance(margin, Const) or margin.value < 0
                ]
        return low, high

    def _build_inspector(self, array: ExternalArray, loads: list[Load], first: Var, last: Var) -> Block:
        offsets = {
            load: sum(
                (index * stride for index, stride in zip(load.index, load.buffer.strides, strict=True)),
                self._get_view_offset(load.buffer),
            )
            for load in loads
        }
        block = Inspector(offsets, first, last, self.written).slice_block(self.function.body)
        block_effects = get_effects(*(stmt for stmt in block if not isinstance(stmt, Bind)))
        reads = block_effects.reads | {self.views[view].source for view in block_effects.reads if view in self.views}
        if {name for name in reads if isinstance(name, Buffer)} & self.written:
            construct = f"subscripts of `{array.origin.text}` that depend on what the region computes"
            raise create_unsupported_error(
                self.function.location, construct, "declare its pointers restrict, if they do not overlap"
            )
        assigned = [var for var in self.function.params if isinstance(var, Var) and var in block_effects.writes]
        copies = {var: Var(self.generate_name(var.name), var.type) for var in assigned}
        return *(Assign(copy, var) for var, copy in copies.items()), *substitute_block(block, copies)
