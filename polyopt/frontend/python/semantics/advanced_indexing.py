"""Loads and stores of `a[key]`, including NumPy's advanced indexing with index arrays and masks."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from polyopt.frontend.python.semantics import arrays, basic_indexing, casts, memory_order, unions, views
from polyopt.frontend.python.semantics.basic_indexing import ParsedSubscript
from polyopt.frontend.python.semantics.python_numbers import call_at_compile_time
from polyopt.frontend.python.semantics.union_dispatch import apply_by_case
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    INT64,
    Array,
    ArrayView,
    Index,
    LazyArray,
    MaskSelection,
    NumberUnion,
    NumericValue,
    Operand,
    Order,
    Scalar,
    Shape,
    Value,
)
from polyopt.ir import INT, ONE, const
from polyopt.ir.builder import eq, fold_cast, logical_and, lt, select
from polyopt.ir.traversal import collect_loads
from polyopt.support.unpatched_modules import np


def compute_nonzero_indices(cx: Builder, mask: Array, *, interleaved: bool = False) -> tuple[ArrayView, ...]:
    """Return `np.nonzero(mask)`: one index array for each axis."""

    def create_index_array(axis: int) -> LazyArray:
        return LazyArray(INT64, mask.shape, lambda index: Scalar(index[axis], INT64))

    components = [create_index_array(axis) for axis in range(len(mask.shape))]
    if interleaved and len(components) > 1:
        block = arrays.pack_selection(cx, MaskSelection(interleave(components), mask, None), "_where")
        return split_last_axis(block, len(components))
    return tuple(arrays.pack_selection(cx, MaskSelection(component, mask, None), "_where") for component in components)


def interleave(components: Sequence[Array]) -> LazyArray:
    """`np.stack(components, axis=-1)`, for `INT64` arrays of one shape."""

    def get_element(index: Index) -> Scalar:
        result, *others = (component.get_element(index[:-1]).real for component in components)
        for position, value in enumerate(others, 1):
            result = select(eq(index[-1], position), value, result)
        return Scalar(result, INT64)

    return LazyArray(INT64, (*components[0].shape, const(len(components))), get_element)


def split_last_axis(block: ArrayView, count: int) -> tuple[ArrayView, ...]:
    """The views `block[..., k]` for `k` below `count`."""
    rows = views.transpose_view(block, (len(block.shape) - 1, *range(len(block.shape) - 1)))
    return tuple(arrays.get_row(rows, const(position)) for position in range(count))


def _check_mask_shape(cx: Builder, view: ArrayView, axis: int, mask: Array) -> None:
    masked_shape = view.shape[axis : axis + len(mask.shape)]
    arrays.check_same_shape(cx, masked_shape, mask.shape, "boolean index did not match the indexed array", IndexError)


def _find_single_mask(cx: Builder, subscript: ParsedSubscript) -> Array | None:
    """Return the mask of `subscript` if it is the only index array and its axes are not moved, or else None."""
    if len(subscript.index_arrays) > 1 or subscript.index_arrays[0].dtype.kind != "b" or not subscript.is_adjacent:
        return None
    _check_mask_shape(cx, subscript.view, subscript.axes[0], subscript.index_arrays[0])
    return subscript.index_arrays[0]


@dataclass(frozen=True)
class IndexedElements:
    """The elements that index arrays select. `map_index` maps an index of the result to an index of `view`."""

    view: ArrayView
    shape: Shape
    map_index: Callable[[Index], Index]
    emit_bounds_checks: Callable[[], None] = lambda: None
    """Checks every index, as NumPy does before it accesses any element. It must be called before any access."""
    compute_order: Callable[[], Order] | None = None
    """Computes the memory order of an array of the selected elements."""

    def to_lazy_array(self) -> LazyArray:
        return LazyArray(
            self.view.dtype, self.shape, lambda index: self.view.get_element(self.map_index(index)), self.compute_order
        )


def may_read_from(cx: Builder, source: Operand, target: ArrayView) -> bool:
    """Return whether the elements of `source` may read the buffer of `target`."""
    with cx.emit_into([]), cx.emit_loop_nest(source.shape) as index:
        return any(
            cx.buffers.may_alias(load.buffer, target.buffer) for load in collect_loads(*source.get_element(index).parts)
        )


def resolve_index_arrays(cx: Builder, subscript: ParsedSubscript, *, is_store: bool = False) -> IndexedElements:
    """Return the elements that `subscript` selects. With `is_store`, index arrays that may alias them are copied."""
    view, index_arrays = subscript.view, dict[int, Array]()
    for axis, array in zip(subscript.axes, subscript.index_arrays, strict=True):
        if array.dtype.kind == "b":
            _check_mask_shape(cx, view, axis, array)
            index_arrays.update(enumerate(compute_nonzero_indices(cx, array), axis))
        else:
            index_arrays[axis] = arrays.copy_values(cx, array) if is_store and may_read_from(cx, array, view) else array
    index_shape = arrays.broadcast_shapes(cx, *(array.shape for array in index_arrays.values()), error=IndexError)
    is_nonnegative: dict[int, bool | None] = dict.fromkeys(index_arrays)
    broadcast_arrays = {axis: arrays.broadcast_operand(cx, array, index_shape) for axis, array in index_arrays.items()}
    other_extents = [extent for axis, extent in enumerate(view.shape) if axis not in index_arrays]
    first_axis = min(index_arrays) if subscript.is_adjacent else 0

    def emit_bounds_checks() -> None:
        for axis, array in index_arrays.items():
            with (
                cx.emit_if(logical_and(*(lt(0, n) for n in index_shape if n not in array.shape))),
                cx.emit_loop_nest(array.shape) as index,
            ):
                is_nonnegative[axis] = basic_indexing.check_bounds(
                    cx, fold_cast(array.get_element(index).real, INT), view.shape[axis], axis
                )

    def map_index(index: Index) -> Index:
        array_index, other_indices = (
            index[first_axis : first_axis + len(index_shape)],
            iter((*index[:first_axis], *index[first_axis + len(index_shape) :])),
        )
        return [
            basic_indexing.wrap_negative_index(
                fold_cast(broadcast_arrays[axis].get_element(array_index).real, INT), extent, is_nonnegative[axis]
            )
            if axis in broadcast_arrays
            else next(other_indices)
            for axis, extent in enumerate(view.shape)
        ]

    def compute_order() -> Order:
        """Make the index arrays' axes outermost. They are in C order unless each index selects one element."""
        subspace = memory_order.map_axes(view, [axis for axis in range(len(view.shape)) if axis not in index_arrays])
        index_order = memory_order.compute_iterator_order(cx, broadcast_arrays.values(), len(index_shape))
        if not memory_order.is_c_order(index_shape, index_order):
            is_single = memory_order.resolve_condition(cx, logical_and(*(eq(extent, 1) for extent in other_extents)))
            index_order = tuple(select(is_single, depth, const(axis)) for axis, depth in enumerate(index_order))
        order = memory_order.nest_orders(index_order, memory_order.compute_copy_order(cx, subspace))
        index_depths, other_depths = order[: len(index_shape)], order[len(index_shape) :]
        return *other_depths[:first_axis], *index_depths, *other_depths[first_axis:]

    return IndexedElements(
        view,
        (*other_extents[:first_axis], *index_shape, *other_extents[first_axis:]),
        map_index,
        emit_bounds_checks,
        compute_order,
    )


def load_subscript(cx: Builder, subscript: ParsedSubscript) -> NumericValue:
    """Return the element, view, selection or gathered array that `subscript` denotes."""
    if not subscript.index_arrays:
        return subscript.view.get_element(()) if subscript.is_element else subscript.view
    if subscript.axes[0] == 0 and (mask := _find_single_mask(cx, subscript)) is not None:
        return MaskSelection(subscript.view, mask, arrays.get_mask_key(cx, mask))
    elements = resolve_index_arrays(cx, subscript)
    elements.emit_bounds_checks()
    return elements.to_lazy_array()


def store_subscript(cx: Builder, subscript: ParsedSubscript, value: Value) -> None:
    """Emit the assignment of `value` to the elements that `subscript` selects."""
    view = subscript.view
    if isinstance(value, NumberUnion) or not subscript.index_arrays:
        convert = partial(casts.convert_for_store, cx, dtype=view.dtype, is_advanced_index=bool(subscript.index_arrays))
        value = unions.map_unions(value, partial(apply_by_case, cx, convert))
    if not subscript.index_arrays:
        if subscript.is_element and not isinstance(value, Scalar):
            _check_element_store(cx, view, value)
        return arrays.store_array(cx, view, value)
    mask = _find_single_mask(cx, subscript)
    has_same_mask = isinstance(value, MaskSelection) and mask is not None and value.key == arrays.get_mask_key(cx, mask)
    unpacked = value.values if isinstance(value, MaskSelection) and has_same_mask else None
    arrays.begin_write(cx, view)
    if isinstance(value, Scalar):
        value = casts.capture_scalar(cx, casts.convert_for_store(cx, value, view.dtype, is_advanced_index=True))
    if mask is not None and isinstance(value, Scalar):
        return store_masked(cx, view, value, _broadcast_mask(mask, subscript.axes[0], view.shape))
    if mask is not None and unpacked and subscript.axes[0] == 0 and len(unpacked.shape) == len(view.shape):
        return store_masked(
            cx, view, arrays.broadcast_operand(cx, unpacked, view.shape), _broadcast_mask(mask, 0, view.shape)
        )
    target = resolve_index_arrays(cx, subscript, is_store=True)
    source = prepare_scatter_source(cx, target, value)
    target.emit_bounds_checks()
    with cx.emit_loop_nest(target.shape) as index:
        arrays.store_element(cx, view.get_lvalues(target.map_index(index)), source.get_element(index), view.dtype)
    return None


def _check_element_store(cx: Builder, target: ArrayView, value: Value) -> None:
    """Check a store of the array `value` into one element. Whether NumPy allows it depends on version and dtype."""
    if isinstance(value, tuple):
        raise LoweringError("a tuple or list that is stored as one element", "store a number")
    sample = np.zeros((1,) * len(arrays.to_array(cx, value).shape))
    arrays.begin_write(cx, target)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        call_at_compile_time(cx, np.zeros(1, target.dtype).__setitem__, 0, sample)


def prepare_scatter_source(cx: Builder, target: IndexedElements, value: Value) -> Operand:
    """Return `value` broadcast to the shape of `target`, copied first if the scatter may overwrite it."""
    source = arrays.to_operand(cx, value)
    if not isinstance(source, Scalar) and may_read_from(cx, source, target.view):
        source = arrays.copy_values(cx, source)
    return arrays.broadcast_source(cx, source, target.shape)


def _broadcast_mask(mask: Array, axis: int, shape: Shape) -> LazyArray:
    """Broadcast `mask` to `shape`, with its first axis at `axis`."""
    return LazyArray(mask.dtype, shape, lambda index: mask.get_element(index[axis : axis + len(mask.shape)]))


def store_masked(cx: Builder, target: ArrayView, source: Operand, mask: Operand) -> None:
    """Store `source` into `target` where `mask` is true. All three have the same shape."""
    if any(extent is not ONE for extent in target.shape):
        source, mask = (
            arrays.copy_values(cx, operand) if arrays.may_interfere(cx, target, operand) else operand
            for operand in (source, mask)
        )
    with cx.emit_loop_nest(target.shape) as index, cx.emit_if(casts.get_truth_value(mask.get_element(index))):
        arrays.store_element(cx, target.get_lvalues(index), source.get_element(index), target.dtype)
