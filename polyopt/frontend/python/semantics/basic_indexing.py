"""Indexing with integers and slices. Wraparound, clamping and bounds checks are resolved statically if possible."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType

from polyopt.analysis.expr_properties import get_leaves
from polyopt.analysis.interval import INT_RANGE, is_subinterval
from polyopt.frontend.python.semantics import arrays, casts, unions, views
from polyopt.frontend.python.semantics.python_numbers import apply_checked_operator
from polyopt.frontend.python.semantics.union_dispatch import apply_by_case
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.guards import MAX_EXTENT
from polyopt.frontend.python.symbolic.values import (
    Array,
    ArrayView,
    CountedSequence,
    LazyArray,
    MaskSelection,
    NamedTupleValue,
    NumberUnion,
    Operand,
    Scalar,
    Value,
    describe_value,
    to_python_int,
)
from polyopt.ir import I64, INT, ONE, U64, ZERO, Const, Expr, Op, const
from polyopt.ir.builder import floor_divide, fold_cast, fold_op, le, logical_and, lt, ne, select
from polyopt.ir.traversal import collect_nodes

_MAX_SPECIALIZED_FACTOR = 4


def to_index(cx: Builder, value: Value) -> Expr:
    """Return `operator.index(value)` as an `INT` expression."""
    if isinstance(value, NumberUnion):
        index = apply_by_case(cx, lambda number: to_python_int(to_index(cx, number)), value)
        return unions.get_common_value(index).real
    if isinstance(value, ArrayView | LazyArray) and not value.shape:
        value = value.get_element(())
    if isinstance(value, Scalar) and (value.dtype.kind in "iu" or value.type is bool):
        return casts.to_exact_int(cx, value.real)
    if isinstance(value, Scalar):
        cx.emit_raise(TypeError, f"'{value.type.__name__}' object cannot be interpreted as an integer")
    raise LoweringError(f"{describe_value(value)} where an integer is needed", "pass an integer")


def _to_subscript(cx: Builder, value: Scalar) -> Expr:
    """Return `value` as an `INT` subscript. NumPy itself raises OverflowError for a uint64 that no int64 holds."""
    if value.real.type != U64:
        return to_index(cx, value)
    casts.check_integer_conversion(cx, value.real, I64)
    return fold_cast(value.real, INT)


def convert_integer_unions(cx: Builder, value: Value) -> Value:
    """Return `value` with each union of integer types replaced by a Python int."""

    def convert_union(union: NumberUnion) -> Value:
        return (
            to_python_int(to_index(cx, union)) if all(case.kind.dtype.kind in "iu" for case in union.cases) else union
        )

    return unions.map_unions(value, convert_union)


def _specialize_factors(cx: Builder, index: Expr) -> None:
    """Specialize on the small integer arguments that multiply or divide a loop variable in `index`."""
    facts = cx.facts
    for node in collect_nodes(index) if not facts.is_general else ():
        if isinstance(node, Op) and node.name in ("mul", "floordiv", "mod") and not facts.is_call_invariant(node):
            for factor in node.args if node.name == "mul" else node.args[1:]:
                is_integer_argument = factor in facts.arguments and factor not in facts.sizes
                if is_integer_argument and 0 < abs(facts.evaluate_hint(factor) or 0) <= _MAX_SPECIALIZED_FACTOR:
                    cx.specialize_value(factor)


def check_bounds(cx: Builder, index: Expr, extent: Expr, axis: int) -> bool | None:
    """Emit the bounds check of `index` against `extent`.

    Return True if `index` is never negative, False if it is always negative, and otherwise None.
    """
    _specialize_factors(cx, index)
    cx.facts.add_speculative_assumption(logical_and(le(0, index), lt(index, extent)))
    is_nonnegative = cx.facts.decide_condition(le(0, index))
    if is_nonnegative is None:
        limits = [lt(index, extent), le(-extent, index)]
    else:
        limits = [lt(index, extent) if is_nonnegative else le(-extent, index)]
    message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
    cx.emit_check(logical_and(*limits), IndexError, message, index, extent)
    return is_nonnegative


def wrap_negative_index(index: Expr, extent: Expr, is_nonnegative: bool | None) -> Expr:
    """Return `index`, plus `extent` if it is negative. `is_nonnegative` is the result of `check_bounds`."""
    if is_nonnegative is None:
        return select(lt(index, 0), index + extent, index)
    return index if is_nonnegative else index + extent


def normalize_index(cx: Builder, index: Expr, extent: Expr, axis: int) -> Expr:
    """Check `index` against `extent`, and return the equivalent nonnegative index."""
    return wrap_negative_index(index, extent, check_bounds(cx, index, extent, axis))


def resolve_step(cx: Builder, step: Expr, construct: str) -> tuple[Expr, bool | None]:
    """Check the `step` of a range or slice, and specialize on it if it is an argument.

    Return the step and whether it is positive, or None for an unknown sign. `construct` is used in the error message.
    """
    step = cx.capture_value(step, "_step")
    cx.emit_check(ne(step, 0), ValueError, f"{construct} step cannot be zero")
    if not cx.facts.is_general and cx.facts.is_call_invariant(step) and not get_leaves(step) & cx.facts.sizes:
        cx.specialize_value(step)
    return step, cx.facts.decide_condition(le(0, step), required=True)


def _is_small_constant(step: Expr) -> bool:
    """Return whether `step` is a constant that can be added to an extent without overflow."""
    return isinstance(step, Const) and abs(step.value) <= MAX_EXTENT


def compute_slice_range(cx: Builder, slice_: slice, extent: Expr) -> tuple[Expr, Expr, Expr]:
    """Return the start index, element count and step of `slice_` on an axis of length `extent`."""
    step, is_forward = (ONE, True) if slice_.step is None else resolve_step(cx, to_index(cx, slice_.step), "slice")
    if is_forward is not None:
        return *_compute_directed_range(cx, slice_, extent, step, is_forward), step
    alternatives = zip(
        _compute_directed_range(cx, slice_, extent, step, True),
        _compute_directed_range(cx, slice_, extent, step, False),
        strict=True,
    )
    start, count = (
        cx.capture_value(select(lt(0, step), ascending, descending)) for ascending, descending in alternatives
    )
    return start, count, step


def _compute_directed_range(
    cx: Builder, slice_: slice, extent: Expr, step: Expr, is_forward: bool
) -> tuple[Expr, Expr]:
    """Return the start index and element count of `slice_`, given that `is_forward` is the sign of `step`."""
    low, high = (ZERO, extent) if is_forward else (const(-1), extent - 1)

    def clamp_bound(bound: Value, default: Expr) -> Expr:
        if bound is None:
            return default
        index = cx.capture_value(to_index(cx, bound))
        _specialize_factors(cx, index)
        is_nonnegative = cx.facts.decide_condition(le(0, index))
        if is_nonnegative is None:
            clamped = select(lt(index, 0), fold_op("max", index + extent, low), fold_op("min", index, high))
            return cx.capture_value(clamped)
        return cx.build_min(index, high) if is_nonnegative else cx.build_max(index + extent, low)

    start, stop = (
        clamp_bound(slice_.start, low if is_forward else high),
        clamp_bound(slice_.stop, high if is_forward else low),
    )
    distance, stride = (stop - start, step) if is_forward else (start - stop, -step)
    distance = cx.build_max(distance, ZERO)
    count = floor_divide(distance + stride - 1, stride) if _is_small_constant(step) else (distance - 1) // stride + 1
    return start, _capture_extent(cx, count, extent)


def _capture_extent(cx: Builder, count: Expr, limit: Expr) -> Expr:
    """Capture the slice length `count`. If it needs a variable, record that it is between 0 and `limit`."""
    count = cx.capture_value(count, "_n")
    if count in cx.assigned_values:
        cx.facts.set_range(count, 0, cx.facts.compute_range(limit)[1])
    return count


@dataclass(frozen=True)
class ParsedSubscript:
    """A subscript after basic indexing. `index_arrays[k]` remains to be applied to axis `axes[k]` of `view`."""

    view: ArrayView
    axes: tuple[int, ...] = ()
    index_arrays: tuple[Array, ...] = ()
    is_adjacent: bool = True
    """Whether the advanced indices are adjacent, so that their axes are not moved to the front."""
    is_element: bool = False


def _is_basic_item(item: Value) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


def _normalize_item(cx: Builder, item: Value) -> Operand | slice | EllipsisType | None:
    item = item if isinstance(item, tuple) else convert_integer_unions(cx, item)
    if isinstance(item, tuple | MaskSelection | CountedSequence | NumberUnion):
        item = arrays.array_from_items(cx, (), INT.dtype) if item == () else arrays.to_operand(cx, item)
    if isinstance(item, ArrayView | LazyArray) and not item.shape:
        item = item.get_element(())
    if isinstance(item, Scalar) and item.dtype.kind == "b":
        raise LoweringError("a single bool as a subscript", "convert it with int(), or use an if statement")
    if isinstance(item, Scalar | ArrayView | LazyArray) and item.dtype.kind not in "biu":
        cx.emit_raise(IndexError, "only integers, slices and integer or boolean arrays are valid indices")
    if not (item is None or isinstance(item, Operand | slice | EllipsisType)):
        raise LoweringError(f"{describe_value(item)} as a subscript", "index with integers, slices and arrays")
    return item


def _count_indexed_axes(item: Value) -> int:
    if item is None or item is Ellipsis:
        return 0
    return len(item.shape) if isinstance(item, ArrayView | LazyArray) and item.dtype.kind == "b" else 1


def apply_basic_indexing(cx: Builder, view: ArrayView, key: Value) -> ParsedSubscript:
    """Apply the integers, slices, new axes and ellipsis in `key` to `view`, and collect the index arrays."""
    items = [
        _normalize_item(cx, item)
        for item in (key if type(key) is tuple or isinstance(key, NamedTupleValue) else (key,))
    ]
    unindexed_count = len(view.shape) - sum(map(_count_indexed_axes, items))
    if unindexed_count < 0:
        cx.emit_raise(IndexError, f"too many indices for array: array is {len(view.shape)}-dimensional")
    if sum(item is Ellipsis for item in items) > 1:
        cx.emit_raise(IndexError, "an index can only have a single ellipsis ('...')")
    is_element = not unindexed_count and all(isinstance(item, Scalar) for item in items)
    advanced_positions = [item_position for item_position, item in enumerate(items) if not _is_basic_item(item)]
    old_axes, new_axes = views.get_axes(view), list[tuple[Expr, views.AxisStep]]()
    origin: list[Expr] = []
    index_arrays: list[tuple[int, Array]] = []
    for item in items if any(item is Ellipsis for item in items) else [*items, Ellipsis]:
        axis = len(origin)
        if item is None:
            new_axes.append(views.create_unit_axis(view))
        elif isinstance(item, Scalar):
            index = _to_subscript(cx, item)
            index = normalize_index(cx, index if is_element else cx.capture_value(index), old_axes[axis][0], axis)
            origin.append(index)
        elif isinstance(item, slice):
            start, count, step = compute_slice_range(cx, item, old_axes[axis][0])
            new_axes.append((count, views.scale_step(old_axes[axis][1], step)))
            origin.append(start)
        else:
            axis_count = unindexed_count if item is Ellipsis else _count_indexed_axes(item)
            if not isinstance(item, EllipsisType):
                index_arrays.append((len(new_axes), item))
            new_axes += old_axes[axis : axis + axis_count]
            origin += [ZERO] * axis_count
    is_adjacent = not advanced_positions or advanced_positions[-1] - advanced_positions[0] < len(advanced_positions)
    axes, indices = tuple(axis for axis, _ in index_arrays), tuple(array for _, array in index_arrays)
    return ParsedSubscript(views.derive_view(view, new_axes, origin), axes, indices, is_adjacent, is_element)


def create_range(cx: Builder, bounds: Sequence[Value]) -> CountedSequence:
    """Return `range(*bounds)`. A step that is not a small constant is applied in the element function."""
    limits = [cx.capture_value(to_index(cx, bound)) for bound in bounds]
    start, stop = (ZERO, limits[0]) if len(limits) == 1 else limits[:2]
    step, is_forward = resolve_step(cx, limits[2], "range") if len(limits) == 3 else (ONE, True)
    if isinstance(step, Const) and _is_small_constant(step):
        span_may_overflow = not is_subinterval(cx.facts.compute_exact_range(stop - start), INT_RANGE)
        return CountedSequence(
            start, stop, int(step.value), to_python_int, is_range=True, span_may_overflow=span_may_overflow
        )
    distance = apply_checked_operator(cx, "subtract", stop, start)
    count = cx.capture_value(-((-distance) // step), "_n")

    def get_element(index: Expr) -> Scalar:
        value = cx.emit_temporary(start + index * step, "_index")
        intervals = cx.facts.compute_range(start), cx.facts.compute_range(stop)
        cx.facts.set_range(value, min(intervals[0][0], intervals[1][0]), max(intervals[0][1], intervals[1][1]))
        if is_forward is not None:
            low, high = (start, stop - 1) if is_forward else (stop + 1, start)
            cx.facts.set_loop_bounds(value, low, high)
            cx.facts.add_condition(logical_and(le(low, value), le(value, high)))
        return to_python_int(value)

    return CountedSequence(ZERO, count, 1, get_element, sources=(to_python_int(step),))
