"""Concatenation, padding and repetition."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from polyopt.analysis.expr_properties import has_load
from polyopt.frontend.python.library import numpy_compat, reshape
from polyopt.frontend.python.library.arguments import (
    OMITTED,
    parse_dtype,
    require_integers,
    resolve_array_and_axis,
    select_order,
    to_axes,
    to_axis,
    to_extents,
    to_int,
    to_number,
    to_shape,
    write_output,
)
from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import (
    advanced_indexing,
    arrays,
    basic_indexing,
    casts,
    memory_order,
    sequences,
    ufuncs,
    views,
)
from polyopt.frontend.python.semantics.python_numbers import apply_checked_operator
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    Array,
    ArrayView,
    Index,
    LazyArray,
    ListValue,
    MaskSelection,
    Scalar,
    Value,
    is_python_scalar,
    scalar_from_constant,
    scalar_from_parts,
    to_python_int,
)
from polyopt.ir import INT, ONE, ZERO, Const, Expr, Op
from polyopt.ir.builder import eq, fold_cast, fold_op, le, logical_and, logical_or, lt, select
from polyopt.support.unpatched_modules import np


def _replace_item(items: Sequence[Expr], axis: int, item: Expr) -> tuple[Expr, ...]:
    return *items[:axis], item, *items[axis + 1 :]


def _convert_operands(cx: Builder, values: Value) -> list[Array]:
    """Convert the nonempty sequence `values` to a list of arrays."""
    if not (parts := [arrays.to_array(cx, value) for value in sequences.unpack_items(cx, values)]):
        cx.emit_raise(ValueError, "need at least one array to concatenate")
    return parts


def _insert_axis(array: Array, axis: int) -> Array:
    """Return `array` with a new axis of length 1 at index `axis`. The result must only be read."""
    return memory_order.map_axes(array, [*range(axis), None, *range(axis, len(array.shape))])


def _promote_to_rank(array: Array, rank: int) -> Array:
    """Prepend axes of length 1 until `array` has at least `rank` axes."""
    return _promote_to_rank(_insert_axis(array, 0), rank) if len(array.shape) < rank else array


@compiles("np.concatenate", "np.concat")
def concatenate(
    cx: Builder, arrays_: Value, /, axis: Value | int = 0, out: Value = None, *, dtype: Value = None
) -> ArrayView:
    if axis is None and isinstance(arrays_, tuple) and any(is_python_scalar(part) for part in arrays_):
        raise LoweringError("a Python number among the arrays to concatenate", "use np.append, or np.full(1, x)")
    parts = [views.flatten_for_reading(cx, part) if axis is None else part for part in _convert_operands(cx, arrays_)]
    if not all(part.shape and len(part.shape) == len(parts[0].shape) for part in parts):
        cx.emit_raise(ValueError, "the arrays to concatenate must have the same number of dimensions, and at least one")
    axis_index, message = (
        to_axis(cx, axis or 0, len(parts[0].shape)),
        "all input array dimensions except for the concatenation axis must match",
    )
    for part in parts:
        arrays.check_same_shape(
            cx, _replace_item(parts[0].shape, axis_index, ONE), _replace_item(part.shape, axis_index, ONE), message
        )
    shape = _replace_item(parts[0].shape, axis_index, sum((part.shape[axis_index] for part in parts), ZERO))
    if out is not None and dtype is not None:
        cx.emit_raise(TypeError, "concatenate() only takes `out` or `dtype` as an argument, but both were provided.")
    out = None if out is None else ufuncs.to_output_view(cx, out)
    result_dtype = parse_dtype(cx, dtype, np.result_type(*(part.dtype for part in parts))) if out is None else out.dtype
    for part in parts:
        if not np.can_cast(part.dtype, result_dtype, "same_kind"):
            cx.emit_raise(TypeError, f"cannot cast {part.dtype} to {result_dtype} according to the rule 'same_kind'")
    if out is not None and any(advanced_indexing.may_read_from(cx, part, out) for part in parts):
        raise LoweringError("a concatenation whose output may overlap an operand", "assign the result instead")
    result, start = (
        memory_order.allocate_array(cx, shape, result_dtype, memory_order.compute_concatenation_order(cx, parts)),
        ZERO,
    )
    for part in parts:
        arrays.fill_array(cx, views.slice_axis(result, axis_index, start, part.shape[axis_index]), part)
        start += part.shape[axis_index]
    return write_output(cx, result, out)


@compiles("np.stack")
def stack(cx: Builder, arrays: Value, axis: Value | int = 0, out: Value = None, *, dtype: Value = None) -> ArrayView:
    parts = _convert_operands(cx, arrays)
    if len({len(part.shape) for part in parts}) > 1:
        cx.emit_raise(ValueError, "all input arrays must have the same shape")
    axis_index = to_axis(cx, axis, len(parts[0].shape) + 1)
    return concatenate(cx, tuple(_insert_axis(part, axis_index) for part in parts), axis_index, out, dtype=dtype)


@compiles("np.hstack")
def hstack(cx: Builder, tup: Value) -> ArrayView:
    parts = tuple(_promote_to_rank(part, 1) for part in _convert_operands(cx, tup))
    return concatenate(cx, parts, 1 if len(parts[0].shape) > 1 else 0)


@compiles("np.vstack")
def vstack(cx: Builder, tup: Value) -> ArrayView:
    return concatenate(cx, tuple(_promote_to_rank(part, 2) for part in _convert_operands(cx, tup)))


@compiles("np.column_stack")
def column_stack(cx: Builder, tup: Value) -> ArrayView:
    return concatenate(
        cx,
        tuple(p if len(p.shape) > 1 else _insert_axis(_promote_to_rank(p, 1), 1) for p in _convert_operands(cx, tup)),
        1,
    )


@compiles("np.dstack")
def dstack(cx: Builder, tup: Value) -> ArrayView:
    return concatenate(
        cx,
        tuple(p if len(p.shape) > 2 else _insert_axis(_promote_to_rank(p, 2), 2) for p in _convert_operands(cx, tup)),
        2,
    )


@compiles("np.append")
def append(cx: Builder, arr: Value, values: Value, axis: Value | int = None) -> ArrayView:
    return concatenate(cx, tuple(_convert_operands(cx, (arr, values))), axis)


@compiles("np.split")
def split(cx: Builder, ary: Value, indices_or_sections: Value, axis: Value | int = 0) -> ListValue:
    view = arrays.to_view(cx, ary)
    axis_index = to_axis(cx, axis, len(view.shape))
    if isinstance(indices_or_sections, Scalar):
        require_integers(indices_or_sections)
        count, extent = to_int(cx, indices_or_sections, "a number of sections"), view.shape[axis_index]
        if not 0 < count <= 64:
            raise LoweringError(f"a split into {count} sections", "use reshape")
        arrays.check_same_extent(cx, extent % count, ZERO, "array split does not result in an equal division")
        return ListValue(views.slice_axis(view, axis_index, extent // count * k, extent // count) for k in range(count))
    boundaries = [None, *sequences.unpack_items(cx, indices_or_sections), None]
    return ListValue(
        basic_indexing.apply_basic_indexing(cx, view, (*[slice(None)] * axis_index, slice(a, b))).view
        for a, b in zip(boundaries, boundaries[1:], strict=False)
    )


def _remap_indices(view: ArrayView, shape: Sequence[Expr], index_maps: Sequence[Callable[[Expr], Expr]]) -> LazyArray:
    """Return an array of `shape` that reads `view` through `index_maps`, which has one function per axis."""
    return LazyArray(
        view.dtype,
        tuple(shape),
        lambda index: view.get_element([index_map(i) for index_map, i in zip(index_maps, index, strict=True)]),
    )


def _create_roll_index_map(cx: Builder, shift: Expr, extent: Expr) -> Callable[[Expr], Expr]:
    """Return the source index function for a roll by `shift`, as a select between two affine expressions."""
    facts = cx.facts
    if shift is ZERO:
        return lambda i: i
    if facts.try_assume(logical_and(le(0, shift), le(shift, extent))):
        normalized_shift = shift
    elif facts.try_assume(logical_and(le(-extent, shift), le(shift, 0))):
        normalized_shift = shift + extent
    else:
        normalized_shift = cx.emit_temporary(fold_op("mod", shift, extent), "_shift")
        facts.add_condition(logical_and(le(0, normalized_shift), le(normalized_shift, extent)))
    return lambda i: select(lt(i, normalized_shift), i - normalized_shift + extent, i - normalized_shift)


@compiles("np.roll")
def roll(cx: Builder, a: Value, shift: Value, axis: Value = None) -> Array:
    require_integers(shift, axis)
    view = arrays.to_view(cx, a)
    if axis is None and len(view.shape) != 1:
        return views.reshape_array(cx, roll(cx, views.flatten_for_reading(cx, view), shift), view.shape)
    shifts, axis_shifts = to_extents(cx, shift), [ZERO] * len(view.shape)
    axes = (
        [0]
        if axis is None
        else [to_axis(cx, to_python_int(raw_axis), len(view.shape)) for raw_axis in to_extents(cx, axis)]
    )
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        cx.emit_raise(ValueError, "shape mismatch: shift and axis cannot be broadcast together")
    for k in range(max(len(shifts), len(axes))):
        axis_shifts[axes[k % len(axes)]] = cx.capture_value(
            apply_checked_operator(cx, "add", axis_shifts[axes[k % len(axes)]], shifts[k % len(shifts)])
        )
    rolled = _remap_indices(
        view, view.shape, [_create_roll_index_map(cx, *pair) for pair in zip(axis_shifts, view.shape, strict=True)]
    )
    return replace(rolled, compute_order=partial(memory_order.compute_copy_order, cx, view))


def _broadcast_pairs(cx: Builder, value: Value, rank: int) -> list[tuple[Value, ...]]:
    """Broadcast `value` (a number, a pair, or one pair per axis) to `rank` pairs."""
    value = value.get_element(()) if isinstance(value, ArrayView | LazyArray) and not value.shape else value
    items = (value,) if isinstance(value, Scalar) else sequences.unpack_items(cx, value)
    rows = (
        [items] if all(isinstance(row, Scalar) for row in items) else [sequences.unpack_items(cx, row) for row in items]
    )
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        cx.emit_raise(ValueError, "the widths or values of np.pad cannot be broadcast to a pair for each axis")
    pairs: list[tuple[Value, ...]] = [(row[0], row[-1]) for row in rows]
    return pairs if len(pairs) == rank else pairs * rank


def _parse_constant_values(cx: Builder, value: Value, rank: int) -> list[list[Scalar]]:
    """Return `value`, the `constant_values` of `np.pad`, as one pair of scalars per axis.

    NumPy converts all items to one dtype, and then to Python numbers only if each axis has a separate pair.
    """
    pairs = [[to_number(cx, item, real=False) for item in pair] for pair in _broadcast_pairs(cx, value, rank)]
    dtype = np.result_type(*(item.dtype for pair in pairs for item in pair), np.bool)
    pairs = [[casts.cast_scalar(item, dtype) for item in pair] for pair in pairs]
    with cx.emit_into([]):
        shape = arrays.to_operand(cx, value).shape
    if len(shape) < 2 or shape[0] is ONE:
        return pairs
    return [[casts.to_python_scalar(cx, item) for item in pair] for pair in pairs]


def _create_pad_index_map(cx: Builder, mode: str, extent: Expr, before: Expr, after: Expr) -> Callable[[Expr], Expr]:
    """Return the function that maps an index of a padded axis to its source index.

    If the pad width `before` or `after` exceeds `extent`, the function is periodic.
    """
    mirror_offset = 1 if mode == "symmetric" else 0
    if before is not ZERO or after is not ZERO:
        cx.emit_check(
            logical_or(lt(0, extent), le(before + after, 0)), ValueError, "cannot extend an empty axis in this mode"
        )
    max_width = extent - 1 if mode == "reflect" else extent
    is_single_period = mode == "edge" or cx.facts.try_assume(logical_and(le(before, max_width), le(after, max_width)))

    def map_index(i: Expr) -> Expr:
        offset = i - before
        if not is_single_period:
            period = extent if mode == "wrap" else fold_op("max", 2 * max_width, 1)
            return select(lt(offset % period, extent), offset % period, period - mirror_offset - offset % period)
        low, high = {"edge": (ZERO, extent - 1), "wrap": (offset + extent, offset - extent)}.get(
            mode, (-offset - mirror_offset, 2 * max_width - mirror_offset - offset)
        )
        interior = offset if after is ZERO else select(lt(offset, extent), offset, high)
        return interior if before is ZERO else select(lt(offset, 0), low, interior)

    return map_index


@compiles("np.pad")
def pad(
    cx: Builder, array: Value, pad_width: Value, mode: Value = "constant", *, constant_values: Value = OMITTED
) -> LazyArray:
    if not isinstance(mode, str) or mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise LoweringError("np.pad with this `mode`", "use 'constant', 'edge', 'wrap', 'reflect' or 'symmetric'")
    if mode != "constant" and constant_values is not OMITTED:
        cx.emit_raise(ValueError, f"unsupported keyword arguments for mode '{mode}': constant_values")
    source = arrays.to_array(cx, array)
    order = select_order(cx, "A", len(source.shape), source)
    widths = [to_shape(cx, pair) for pair in _broadcast_pairs(cx, pad_width, len(source.shape))]
    shape = tuple(extent + before + after for extent, (before, after) in zip(source.shape, widths, strict=True))
    if mode != "constant":
        index_maps = [
            _create_pad_index_map(cx, mode, extent, *pair) for extent, pair in zip(source.shape, widths, strict=True)
        ]
        return replace(_remap_indices(arrays.to_view(cx, source), shape, index_maps), compute_order=order)
    constant_pairs = _parse_constant_values(
        cx, scalar_from_constant(0) if constant_values is OMITTED else constant_values, len(shape)
    )
    fills = [
        [
            casts.to_stored_parts(casts.capture_scalar(cx, casts.convert_for_store(cx, v, source.dtype)), source.dtype)
            for v in pair
        ]
        for pair in constant_pairs
    ]

    def get_element(index: Index) -> Scalar:
        source_index = [i - before for i, (before, _) in zip(index, widths, strict=True)]
        parts = casts.to_stored_parts(source.get_element(source_index), source.dtype)
        for offset, extent, (before, after), (low, high) in zip(source_index, source.shape, widths, fills, strict=True):
            for width, is_in_bounds, fill in ((before, le(0, offset), low), (after, lt(offset, extent), high)):
                parts = (
                    parts
                    if width is ZERO
                    else tuple(map(_select_or_fill, [is_in_bounds] * len(parts), parts, fill, strict=True))
                )
        return scalar_from_parts(parts, source.dtype)

    return LazyArray(source.dtype, shape, get_element, order)


def _select_or_fill(condition: Expr, value: Expr, fill: Expr) -> Expr:
    """Return `value if condition else fill`. Merge the selects if `value` is a select with the same `fill`."""
    match value:
        case Op("select", (inner_condition, true_value, false_value)) if false_value is fill and not has_load(
            inner_condition
        ):
            return select(logical_and(condition, inner_condition), true_value, fill)
    return select(condition, value, fill)


@compiles("np.diff")
def diff(cx: Builder, a: Value, n: Value | int = 1, axis: Value | int = -1) -> Array:
    result, difference_order = arrays.to_array(cx, a), to_int(cx, n, "the `n` of np.diff")
    if difference_order < 0 or (difference_order and not result.shape):
        cx.emit_raise(ValueError, "diff requires n >= 0 and an input with at least one dimension")
    for _ in range(difference_order):
        view, axis_index = arrays.to_view(cx, result), to_axis(cx, axis, len(result.shape))
        length = cx.build_max(view.shape[axis_index] - 1, ZERO)
        upper, lower = (views.slice_axis(view, axis_index, start, length) for start in (ONE, ZERO))
        difference = ufuncs.apply_ufunc(cx, np.not_equal if view.dtype.kind == "b" else np.subtract, upper, lower)
        result = arrays.to_array(cx, difference)
    return result


@compiles("np.gradient")
def gradient(cx: Builder, f: Value, *spacing: Value, axis: Value | int = None) -> Value:
    array = arrays.to_array(cx, f)
    if array.dtype.kind == "b":
        raise LoweringError("np.gradient of bool values", "convert them with astype")
    view = arrays.to_view(cx, array if array.dtype.kind in "fc" else arrays.convert_array(cx, array, np.dtype(float)))
    axes = to_axes(cx, axis, len(view.shape))
    if not all(isinstance(step, Scalar) for step in spacing) or len(spacing) not in (0, 1, len(axes)):
        raise LoweringError("np.gradient with coordinates", "pass one spacing, or one for each axis")
    results = []
    for axis_index, step in zip(axes, (spacing or (scalar_from_constant(1.0),)) * len(axes), strict=False):
        n, result = (
            view.shape[axis_index],
            memory_order.allocate_array(cx, view.shape, view.dtype, memory_order.compute_copy_order(cx, array)),
        )
        cx.emit_check(le(2, n), ValueError, "Shape of array too small to calculate a numerical gradient")
        for target, first, distance, length in ((ONE, ZERO, 2, n - 2), (ZERO, ZERO, 1, ONE), (n - 1, n - 2, 1, ONE)):
            difference = ufuncs.apply_ufunc(
                cx, np.subtract, *(views.slice_axis(view, axis_index, first + k, length) for k in (distance, 0))
            )
            slope = ufuncs.apply_ufunc(
                cx,
                np.divide,
                difference,
                ufuncs.apply_operator(cx, "multiply", scalar_from_constant(float(distance)), step),
            )
            arrays.fill_array(cx, views.slice_axis(result, axis_index, target, length), arrays.to_operand(cx, slope))
        results.append(result)
    return results[0] if len(results) == 1 else tuple(results)


def _repeat_array(cx: Builder, array: Array, counts: Sequence[Expr], *, per_element: bool) -> Array:
    """Repeat each element of `array` by `counts` if `per_element` is true, and otherwise tile each axis.

    In the general case, each count becomes a separate axis, which a reshape merges with its source axis.
    """
    view = arrays.to_view(cx, array)
    shape = tuple(apply_checked_operator(cx, "multiply", *pair) for pair in zip(view.shape, counts, strict=True))
    if per_element and all(
        isinstance(count, Const) and count.value or extent is ONE
        for count, extent in zip(counts, view.shape, strict=True)
    ):
        index_maps = [
            lambda i, c=count, n=extent: ZERO if n is ONE else i // c
            for count, extent in zip(counts, view.shape, strict=True)
        ]
        return _remap_indices(view, shape, index_maps)
    axes = []
    for source_axis, count in zip(views.get_axes(view), counts, strict=True):
        repeat_axis = count, views.create_unit_axis(view)[1]
        axes += [source_axis, repeat_axis] if per_element else [repeat_axis, source_axis]
    return views.reshape_array(cx, arrays.copy_values(cx, views.derive_view(view, axes)), shape)


@compiles("np.repeat", "a.repeat()")
def repeat(cx: Builder, a: Value, repeats: Value, axis: Value | int = None) -> Value:
    array, axis_index = resolve_array_and_axis(cx, a, axis)
    require_integers(repeats)
    if isinstance(repeats, Scalar):
        (count,) = to_extents(cx, repeats)
        if numpy_compat.can_repeat_empty_axis_negatively() and not cx.facts.try_assume(le(0, count)):
            count = select(lt(0, array.shape[axis_index]), count, ZERO)
        repeat_counts = arrays.check_nonnegative_shape(cx, (cx.capture_value(count),))
        return _repeat_array(
            cx, array, _replace_item([ONE] * len(array.shape), axis_index, *repeat_counts), per_element=True
        )
    counts, source = arrays.to_view(cx, repeats), arrays.to_view(cx, array)
    if len(counts.shape) != 1 or counts.dtype.kind != "i":
        raise LoweringError("np.repeat with counts that are not a 1-D array of integers", "convert them with astype")
    if not numpy_compat.can_repeat_empty_axis_negatively():
        arrays.check_all_elements(
            cx, counts, lambda count: cx.emit_check(le(0, count.real), ValueError, "repeats must not be negative")
        )
    broadcast_counts, total = (
        arrays.broadcast_operand(cx, counts, (array.shape[axis_index],)),
        cx.create_variable("_n", INT),
    )
    cx.emit_assign(total, ZERO)
    with cx.emit_loop_nest(broadcast_counts.shape) as index:
        count = fold_cast(broadcast_counts.get_element(index).real, INT)
        cx.emit_check(
            logical_and(le(0, count), le(count, 2**48 - total)),
            ValueError,
            "repeats must be non-negative and sum to at most 2**48",
        )
        cx.emit_assign(total, total + count)
    cx.facts.set_range(total, 0, 2**48)
    result, cursor = (
        cx.allocate_array(_replace_item(array.shape, axis_index, total), array.dtype),
        cx.create_variable("_cursor", INT),
    )
    cx.emit_assign(cursor, ZERO)
    with cx.emit_loop_nest(broadcast_counts.shape) as index:
        count = cx.emit_temporary(fold_cast(broadcast_counts.get_element(index).real, INT))
        arrays.fill_array(
            cx,
            views.slice_axis(result, axis_index, cursor, count),
            views.slice_axis(source, axis_index, index[0], count, ZERO),
        )
        cx.emit_assign(cursor, cursor + count)
    return result


@compiles("np.tile")
def tile(cx: Builder, A: Value, reps: Value) -> Value:
    require_integers(reps)
    counts = to_shape(cx, reps)
    view = reshape.promote_to_rank(cx, A, len(counts))
    if len(view.shape) > 1 and isinstance(A, ArrayView | LazyArray | MaskSelection):
        copy_order = memory_order.compute_copy_order(cx, view)
        if not memory_order.is_c_order(view.shape, copy_order):  # NumPy preserves the order if all counts are 1.
            is_copy = cx.facts.decide_condition(logical_and(*(eq(count, 1) for count in counts)), required=True)
            if is_copy is None:
                raise LoweringError(
                    "np.tile of a transposed array by counts that depend on data", "copy the array first"
                )
            if is_copy:
                return memory_order.with_order(view, lambda: copy_order)
    return _repeat_array(cx, view, (ONE,) * (len(view.shape) - len(counts)) + counts, per_element=False)
