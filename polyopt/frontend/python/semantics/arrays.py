"""Broadcasting, materialization of array values in temporaries, and stores into existing arrays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import overload

from polyopt.frontend.python.semantics import casts, memory_order, unions
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError, RestartLowering, TypeSplitRequired
from polyopt.frontend.python.symbolic.guards import MAX_EXTENT
from polyopt.frontend.python.symbolic.values import (
    INT64,
    Array,
    ArrayView,
    BoundMethod,
    CountedSequence,
    DType,
    IteratorValue,
    LazyArray,
    ListValue,
    MaskSelection,
    NamedTupleValue,
    NumberUnion,
    NumericValue,
    Operand,
    Scalar,
    Shape,
    Value,
    describe_value,
    get_element_count,
)
from polyopt.ir import INT, ONE, TRUE, ZERO, Const, Expr, Load, Var, const
from polyopt.ir.builder import eq, fold_cast, is_same_polynomial, le, logical_and, logical_or, ne, select
from polyopt.ir.traversal import collect_loads
from polyopt.support.unpatched_modules import np


def store_element(
    cx: Builder, lvalues: Sequence[Var | Load], value: Scalar, dtype: DType, *, allow_reassociation: bool = False
) -> None:
    """Store `value` into `lvalues`. Both components of a complex `value` see memory as it was before the store."""
    parts = casts.to_stored_parts(value, dtype)
    if len(parts) == 2 and isinstance(real_lvalue := lvalues[0], Load) and not allow_reassociation:
        imag_loads = [load for load in collect_loads(parts[1]) if load is not lvalues[1]]
        if real_lvalue.buffer in cx.buffers.written and any(
            cx.buffers.may_alias(real_lvalue.buffer, load.buffer) for load in imag_loads
        ):
            parts = tuple(map(cx.emit_temporary, parts))
    for lvalue, part in zip(lvalues, parts, strict=True):
        cx.emit_assign(lvalue, part, allow_reassociation=allow_reassociation)


def fill_array(cx: Builder, target: ArrayView, source: Operand) -> None:
    """Store `source`, a scalar or an array of the same shape, into `target`. They must not overlap."""
    with cx.emit_loop_nest(target.shape) as index:
        store_element(cx, target.get_lvalues(index), source.get_element(index), target.dtype)


def copy_array(cx: Builder, source: Operand, name: str = "_t") -> ArrayView:
    """Copy `source` into a new array with the same memory order."""
    target = memory_order.allocate_array(
        cx, source.shape, source.dtype, memory_order.get_storage_order(cx, source), name
    )
    fill_array(cx, target, source)
    return target


def copy_values(cx: Builder, source: Operand) -> ArrayView:
    """Copy `source` into a new array in C order, for a use that does not depend on its memory order."""
    return copy_array(cx, LazyArray(source.dtype, source.shape, source.get_element))


def to_operand(cx: Builder, value: Value) -> Operand:
    """Convert the array-like `value` to a scalar or an array."""
    match value:
        case Scalar() | ArrayView() | LazyArray():
            return value
        case NumberUnion():
            if isinstance(resolved := unions.resolve_unions(cx, value), Scalar):
                return resolved
            raise TypeSplitRequired(resolved.cases[0].condition)
        case MaskSelection(site=site) if site is not None:
            cx.decisions.packed_sites.add(site)
            raise RestartLowering
        case MaskSelection():
            return pack_selection(cx, value)
        case tuple() if not isinstance(value, IteratorValue):
            return array_from_items(cx, value)
        case CountedSequence(is_iterator=False, sources=()):
            return LazyArray(
                INT64,
                (get_sequence_length(cx, value),),
                lambda index: _get_range_element(value, index[0]),
            )
    raise LoweringError(f"{describe_value(value)} where an array or a number is needed", "pass an array or a number")


def _get_range_element(sequence: CountedSequence, index: Expr) -> Scalar:
    item = sequence.get_item(index)
    assert isinstance(item, Scalar)
    return casts.cast_scalar(item, INT64)


def to_array(cx: Builder, value: Value) -> Array:
    """Convert `value` as `to_operand` does, but return a number as a 0-D array."""
    operand = to_operand(cx, value)
    if not isinstance(operand, Scalar):
        return operand
    element = casts.capture_scalar(cx, casts.convert_operand(cx, operand, operand.dtype))
    return LazyArray(element.dtype, (), element.get_element)


def to_view(cx: Builder, value: Value, name: str = "_t") -> ArrayView:
    """Convert `value` to an array in memory. If necessary, it is materialized in a temporary called `name`."""
    array = to_array(cx, value)
    return array if isinstance(array, ArrayView) else _store_lazy(cx, array, name)


def _store_lazy(cx: Builder, array: LazyArray, name: str) -> ArrayView:
    """Store `array` with NumPy's strides. The other component of a complex array is not computed."""
    if not array.is_component:
        return copy_array(cx, array, name)
    order = memory_order.nest_orders(memory_order.get_storage_order(cx, array), (ZERO,))
    pairs = memory_order.allocate_array(cx, (*array.shape, const(2)), array.dtype, order, name)
    target = replace(pairs, shape=array.shape, steps=pairs.steps[:-1])
    fill_array(cx, target, array)
    return target


def get_sequence_length(cx: Builder, sequence: CountedSequence) -> Expr:
    """Return the number of elements of `sequence`."""
    return cx.build_max(sequence.span, ZERO)


def array_from_items(cx: Builder, items: Sequence[Value], dtype: DType | None = None) -> ArrayView:
    """Return `np.array(items, dtype)` for a tuple or list."""
    rows = [array_from_items(cx, item, dtype) if isinstance(item, tuple) else to_operand(cx, item) for item in items]
    shape = rows[0].shape if rows else ()
    for row in rows:
        check_same_shape(cx, shape, row.shape, "setting an array element with a sequence of another shape")
    if dtype is None:
        dtype = np.result_type(*(row.dtype for row in rows)) if rows else np.dtype(float)
    target = cx.allocate_array((const(len(rows)), *shape), dtype)
    for index, row in enumerate(rows):
        fill_array(
            cx,
            get_row(target, const(index)),
            casts.convert_for_store(cx, row, dtype) if isinstance(row, Scalar) else row,
        )
    return target


def get_row(view: ArrayView, index: Expr) -> ArrayView:
    """Return `view[index]` without a bounds check."""
    origin = view.get_subscripts((index, *[ZERO] * (len(view.shape) - 1)))
    return ArrayView(view.buffer, view.dtype, view.shape[1:], origin, view.steps[1:], view.writable)


def count_true_elements(cx: Builder, mask: Array) -> Expr:
    """Return the number of true elements of `mask`. A cached count is reused while its condition is in scope."""
    key = get_mask_key(cx, mask)
    if key not in cx.mask_counts or le(0, cx.mask_counts[key]) not in cx.facts.conditions:
        count = cx.mask_counts[key] = cx.create_variable("_count", INT)
        cx.emit_assign(count, ZERO)
        with cx.emit_loop_nest(mask.shape) as index:
            cx.emit_assign(count, count + select(mask.get_element(index).real, ONE, ZERO), allow_reassociation=True)
        cx.facts.set_range(count, 0, min(cx.facts.compute_range(get_element_count(mask.shape))[1], MAX_EXTENT))
        cx.facts.add_condition(le(0, count))
    return cx.mask_counts[key]


def pack_selection(cx: Builder, selection: MaskSelection, name: str = "_t") -> ArrayView:
    """Compact `selection` into a new array.

    Scalar elements are stored unconditionally and overwritten unless selected, which avoids branch mispredictions.
    """
    values, mask = selection.values, selection.mask
    count, row_shape = count_true_elements(cx, mask), values.shape[len(mask.shape) :]
    row_axes = range(len(mask.shape), len(values.shape))
    order = memory_order.nest_orders(
        (ZERO,), memory_order.compute_copy_order(cx, memory_order.map_axes(values, row_axes))
    )
    capacity = count if row_shape else count + 1
    target = memory_order.allocate_array(cx, (capacity, *row_shape), values.dtype, order, name)
    cursor = cx.create_variable("_cursor", INT)
    cx.emit_assign(cursor, ZERO)
    with cx.emit_loop_nest(mask.shape) as index:
        is_selected = cx.emit_temporary(mask.get_element(index).real, "_is_selected")
        with cx.emit_if(is_selected if row_shape else TRUE):
            fill_array(
                cx,
                get_row(target, cursor),
                LazyArray(values.dtype, row_shape, lambda inner: values.get_element((*index, *inner))),
            )
        cx.emit_assign(cursor, cursor + fold_cast(is_selected, INT))
    return replace(target, shape=(count, *row_shape))


def check_same_extent(cx: Builder, a: Expr, b: Expr, message: str, error: type[Exception] = ValueError) -> None:
    """Emit a check that raises `error` with `message` unless the extents `a` and `b` are equal."""
    if not is_same_polynomial(a, b):
        cx.emit_check(eq(a, b), error, message + " ({} and {})", a, b)


def check_same_shape(cx: Builder, a: Shape, b: Shape, message: str, error: type[Exception] = ValueError) -> None:
    """Emit checks that raise `error` with `message` unless the shapes `a` and `b` are equal."""
    if len(a) != len(b):
        cx.emit_raise(error, message)
    for x, y in zip(a, b, strict=True):
        check_same_extent(cx, x, y, message, error)


def _broadcast_extents(cx: Builder, a: Expr, b: Expr, error: type[Exception]) -> Expr:
    if b is ONE or a is ONE or is_same_polynomial(a, b):
        return b if a is ONE else a
    if cx.facts.try_assume(eq(a, b)):
        return b if isinstance(b, Const) else a
    if cx.facts.try_assume(eq(b, 1)):
        return a
    if cx.facts.try_assume(eq(a, 1)):
        return b
    message = "operands could not be broadcast together: an axis has lengths {} and {}"
    cx.emit_check(logical_or(eq(a, b), eq(a, 1), eq(b, 1)), error, message, a, b)
    return cx.capture_value(select(eq(a, 1), b, a))


def broadcast_shapes(cx: Builder, *shapes: Shape, error: type[Exception] = ValueError) -> Shape:
    """Return the broadcast of `shapes`. The emitted code raises `error` if they are incompatible."""
    rank = max(map(len, shapes))
    padded = [(ONE,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(reduce(lambda a, b: _broadcast_extents(cx, a, b, error), axis) for axis in zip(*padded, strict=True))


def _compute_broadcast_step(cx: Builder, extent: Expr, target_extent: Expr) -> Expr:
    """Return 1 if `extent` equals `target_extent`, or 0 if the axis is broadcast. The result may be a variable."""
    if is_same_polynomial(extent, target_extent) or (
        extent is not ONE and cx.facts.try_assume(eq(extent, target_extent))
    ):
        return ONE
    if extent is ONE or cx.facts.try_assume(eq(extent, 1)):
        return ZERO
    message = "could not broadcast an axis of length {} to length {}"
    cx.emit_check(logical_or(eq(extent, target_extent), eq(extent, 1)), ValueError, message, extent, target_extent)
    cx.broadcast_steps.add(step := cx.emit_temporary(select(eq(extent, 1), ZERO, ONE), "_step"))
    return step


def broadcast_operand(cx: Builder, source: Operand, shape: Shape) -> Operand:
    """Broadcast `source` to `shape`. A value that would be recomputed for several elements is materialized first."""
    if isinstance(source, Scalar):
        return casts.capture_scalar(cx, source) if shape else source
    if source.shape == shape:
        return source
    new_axis_count = len(shape) - len(source.shape)
    if new_axis_count < 0:
        cx.emit_raise(ValueError, f"could not broadcast a {len(source.shape)}-D array to {len(shape)}-D")
    scales = [ZERO] * new_axis_count + [
        _compute_broadcast_step(cx, *pair) for pair in zip(source.shape, shape[new_axis_count:], strict=True)
    ]
    if isinstance(source, LazyArray) and all(
        s is ONE or extent is ONE for s, extent in zip(scales, shape, strict=True)
    ):
        return replace(
            memory_order.map_axes(source, [*[None] * new_axis_count, *range(len(source.shape))]), shape=shape
        )
    view = to_view(cx, source)
    steps = [(ZERO,) * len(view.origin)] * new_axis_count + list(view.steps)
    scaled_steps = tuple(tuple(entry * scale for entry in step) for step, scale in zip(steps, scales, strict=True))
    return ArrayView(view.buffer, view.dtype, shape, view.origin, scaled_steps, writable=False)


@overload
def apply_elementwise(
    cx: Builder, values: Sequence[Operand], dtype: DType, formula: Callable[..., Scalar]
) -> Scalar | LazyArray: ...
@overload
def apply_elementwise(
    cx: Builder, values: Sequence[Value], dtype: DType, formula: Callable[..., Scalar]
) -> Scalar | LazyArray | MaskSelection: ...
def apply_elementwise(
    cx: Builder, values: Sequence[Value], dtype: DType, formula: Callable[..., Scalar]
) -> Scalar | LazyArray | MaskSelection:
    """Apply `formula` elementwise to the broadcast `values`. Selections that share one mask stay unpacked."""
    if (first := find_common_selection(values)) is not None:
        inner = [value.values if isinstance(value, MaskSelection) else value for value in values]
        return MaskSelection(to_array(cx, apply_elementwise(cx, inner, dtype, formula)), first.mask, first.key)
    operands = [to_operand(cx, value) for value in values]
    shape = broadcast_shapes(cx, *(operand.shape for operand in operands))
    operands = [broadcast_operand(cx, operand, shape) for operand in operands]
    order = partial(memory_order.compute_iterator_order, cx, operands, len(shape))
    result = LazyArray(
        dtype, shape, lambda index: formula(*(operand.get_element(index) for operand in operands)), order
    )
    return result if shape else result.get_element(())


def find_common_selection(values: Sequence[Value]) -> MaskSelection | None:
    """Return the first array in `values` if all the arrays are selections with the same mask and shape, or None."""
    arrays = [value for value in values if not isinstance(value, Scalar)]
    first = arrays[0] if arrays else None
    if isinstance(first, MaskSelection) and all(
        isinstance(other, MaskSelection) and other.key == first.key and other.values.shape == first.values.shape
        for other in arrays
    ):
        return first
    return None


def check_all_elements(cx: Builder, value: Value, check: Callable[[Scalar], object]) -> None:
    """Emit a loop nest that calls `check` on every element of `value`."""
    operand = to_operand(cx, value)
    with cx.emit_loop_nest(operand.shape) as index:
        check(operand.get_element(index))


def begin_write(cx: Builder, target: ArrayView) -> None:
    """Check that `target` is writable, and record a write to its buffer."""
    if target.writable is None or target.buffer in cx.buffers.frozen:
        raise LoweringError(
            "a store into an array that may be read-only, or is unaligned and reshaped", "copy it first"
        )
    if not target.writable:
        cx.buffers.has_read_only_store = True
        cx.emit_raise(ValueError, "assignment destination is read-only")
    cx.buffers.write_log.append(target.buffer)
    cx.buffers.written.add(target.buffer)


def may_interfere(cx: Builder, target: ArrayView, *sources: Operand) -> bool:
    """Return whether a store to one element of `target` may change what `sources` read for another element."""
    with cx.emit_into([]), cx.emit_loop_nest(target.shape) as index:
        source_loads = collect_loads(*(part for source in sources for part in source.get_element(index).parts))
        target_lvalues = target.get_lvalues(index)
        aliasing_loads = [load for load in source_loads if cx.buffers.may_alias(load.buffer, target.buffer)]
        if cx.decisions.arguments_may_overlap and target.buffer not in cx.buffers.allocated:
            return bool(aliasing_loads)
        aliasing_loads = [load for load in aliasing_loads if load not in target_lvalues]
        if not aliasing_loads or any(load.buffer is not target.buffer for load in aliasing_loads):
            return bool(aliasing_loads)
        with cx.emit_loop_nest(target.shape) as other_index:
            written_subscripts = target.get_subscripts(other_index)
            is_same_iteration = logical_and(*map(eq, index, other_index, strict=True))
            disjointness_conditions = [
                logical_or(*(ne(a, b) for a, b in zip(load.index, written_subscripts, strict=False)))
                for load in aliasing_loads
            ]
            return not all(
                is_disjoint is TRUE or cx.facts.can_prove(logical_or(is_disjoint, is_same_iteration))
                for is_disjoint in disjointness_conditions
            )


def broadcast_source(cx: Builder, source: Operand, shape: Shape) -> Operand:
    """Broadcast `source`, the right side of an assignment, to `shape`. Extra leading axes of extent 1 are dropped."""
    while len(source.shape) > len(shape):
        check_same_extent(cx, source.shape[0], ONE, "could not broadcast the value into a target with fewer axes")
        source = _get_first_row(source)
    return broadcast_operand(cx, source, shape)


def _get_first_row(source: Operand) -> Operand:
    if isinstance(source, ArrayView):
        return get_row(source, ZERO)
    return LazyArray(source.dtype, source.shape[1:], lambda index: source.get_element((ZERO, *index)))


def store_array(cx: Builder, target: ArrayView, value: Value) -> None:
    """Emit `target[...] = value`, as if all of `value` were read before the first store."""
    begin_write(cx, target)
    source = array_from_items(cx, value, target.dtype) if isinstance(value, tuple) else to_operand(cx, value)
    if isinstance(source, Scalar):
        source = casts.convert_for_store(cx, source, target.dtype)
    broadcast_value = broadcast_source(cx, source, target.shape)
    if broadcast_value == replace(target, writable=getattr(broadcast_value, "writable", True)):
        return
    if target.shape and may_interfere(cx, target, broadcast_value):
        broadcast_value = broadcast_source(cx, copy_values(cx, source), target.shape)
    fill_array(cx, target, broadcast_value)


def convert_array(cx: Builder, array: Array, dtype: DType) -> Array:
    """Return a lazy `array.astype(dtype)`, or `array` itself if it already has `dtype`."""
    if array.dtype == dtype:
        return array
    order = partial(memory_order.compute_copy_order, cx, array)
    return LazyArray(dtype, array.shape, lambda index: casts.cast_scalar(array.get_element(index), dtype), order)


@overload
def materialize_value(cx: Builder, value: Operand, name: str = ..., site: object = ...) -> Scalar | ArrayView: ...
@overload
def materialize_value(cx: Builder, value: NumericValue, name: str = ..., site: object = ...) -> NumericValue: ...
@overload
def materialize_value(
    cx: Builder, value: tuple[Value, ...], name: str = ..., site: object = ...
) -> tuple[Value, ...]: ...
@overload
def materialize_value(cx: Builder, value: Value, name: str = ..., site: object = ...) -> Value: ...
def materialize_value(cx: Builder, value: Value, name: str = "_t", site: object = None) -> Value:
    """Return `value` in a form that later statements cannot change, so that a variable can hold it."""
    match value:
        case Scalar() | NumberUnion():
            return unions.capture_number(cx, value, name)
        case LazyArray():
            return _store_lazy(cx, value, name)
        case ArrayView(buffer) if (
            buffer in cx.buffers.allocated and buffer.name.startswith("_") and not name.startswith("_")
        ):
            cx.buffers.labels.setdefault(buffer, name)
        case MaskSelection(site=None) if site is None or site in cx.decisions.packed_sites:
            return pack_selection(cx, value, name)
        case MaskSelection(values, mask, key, None):
            return MaskSelection(
                copy_array(cx, values, name), copy_array(cx, memory_order.with_order(mask, None), "_mask"), key, site
            )
        case ListValue():
            return ListValue((materialize_value(cx, item, name) for item in value), value.identity)
        case tuple() if not isinstance(value, NamedTupleValue):
            return tuple(materialize_value(cx, item, name) for item in value)
        case BoundMethod(owner, function):
            return BoundMethod(materialize_value(cx, owner, name), function)
        case slice():
            return slice(*(materialize_value(cx, part, name) for part in (value.start, value.stop, value.step)))
    return value


def check_nonnegative_shape(cx: Builder, shape: Sequence[Expr]) -> Shape:
    """Emit a check that no extent in `shape` is negative, and return the captured extents."""
    extents = tuple(cx.capture_value(extent, "_n") for extent in shape)
    cx.emit_check(
        logical_and(*(le(0, extent) for extent in extents)), ValueError, "negative dimensions are not allowed"
    )
    return extents


def get_mask_key(cx: Builder, mask: Array) -> object:
    """Return a key for `mask`. Two masks have equal keys only if their elements are provably equal."""
    element = mask.get_element([Var(f"@{axis}", INT) for axis in range(len(mask.shape))]).real
    read_buffers = {load.buffer for load in collect_loads(element)}
    write_count = sum(
        buffer is None or any(cx.buffers.may_alias(buffer, other) for other in read_buffers)
        for buffer in cx.buffers.write_log
    )
    return element, mask.shape, write_count, cx.loops.iteration_token
