"""Shapes and views."""

from collections.abc import Callable
from dataclasses import replace

from polyopt.frontend.python.library.arguments import (
    parse_order,
    require_integers,
    resolve_array_and_axis,
    to_axes,
    to_axis,
    to_extents,
    to_int,
    to_shape,
)
from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import (
    advanced_indexing,
    arrays,
    basic_indexing,
    casts,
    memory_order,
    ufuncs,
    views,
)
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    BOOLEAN,
    INT64,
    Array,
    ArrayView,
    DType,
    Index,
    LazyArray,
    MaskSelection,
    NumericValue,
    Order,
    Scalar,
    Shape,
    Value,
    get_element_count,
    scalar_from_parts,
    to_python_int,
)
from polyopt.ir import INT, ONE, TRUE, ZERO, Expr, const
from polyopt.ir.builder import eq, fold_cast, le, logical_and, logical_not, lt, select
from polyopt.ir.expr import to_terms


def get_shape(cx: Builder, a: Value) -> Shape:
    """Return the shape of `a`. For a boolean-mask subscript, count the selected elements without copying them."""
    if isinstance(a, MaskSelection):
        return arrays.count_true_elements(cx, a.mask), *a.values.shape[len(a.mask.shape) :]
    return arrays.to_operand(cx, a).shape


@compiles("a.shape", "np.shape")
def shape(cx: Builder, a: Value) -> tuple[Scalar, ...]:
    return tuple(map(to_python_int, get_shape(cx, a)))


@compiles("a.size", "np.size")
def size(cx: Builder, a: Value) -> Scalar:
    total = get_element_count(get_shape(cx, a))
    if len(parts := to_terms(total)) == 1 and (atom := next(iter(parts))) is not ONE:
        cx.facts.set_range(atom, 0, min(cx.facts.compute_range(atom)[1], 2**56))
    return to_python_int(total)


@compiles("a.ndim", "np.ndim")
def ndim(cx: Builder, a: Value) -> Scalar:
    return to_python_int(
        len(a.values.shape) - len(a.mask.shape) + 1 if isinstance(a, MaskSelection) else len(get_shape(cx, a))
    )


@compiles("a.dtype")
def dtype(cx: Builder, a: NumericValue) -> DType:
    return a.dtype


@compiles("a.itemsize")
def itemsize(cx: Builder, a: NumericValue) -> Scalar:
    return to_python_int(a.dtype.itemsize)


@compiles("a.item()")
def item(cx: Builder, a: Value) -> Scalar:
    array = arrays.to_operand(cx, a)
    cx.emit_check(
        eq(get_element_count(array.shape), 1), ValueError, "can only convert an array of size 1 to a Python scalar"
    )
    return casts.to_python_scalar(cx, array.get_element([ZERO] * len(array.shape)))


def _unpack_varargs(values: tuple[Value, ...]) -> Value:
    """Normalize `values`, the arguments of a method that accepts either one tuple or its items."""
    return values[0] if len(values) == 1 else values


def _preserve_numpy_scalar(a: Value, result: ArrayView) -> Scalar | ArrayView:
    """Return `a` if it is a NumPy scalar and `result` is 0-D, and otherwise `result`."""
    return a if isinstance(a, Scalar) and not a.is_python and not result.shape else result


@compiles("np.transpose", "np.permute_dims")
def transpose(cx: Builder, a: Value, axes: Value = None) -> Scalar | ArrayView:
    view = arrays.to_view(cx, a)
    order = to_axes(cx, axes, len(view.shape))
    if axes is None:
        order = order[::-1]
    if len(order) != len(view.shape):
        cx.emit_raise(ValueError, "axes don't match array")
    return _preserve_numpy_scalar(a, views.transpose_view(view, order))


def reverse_axes(cx: Builder, array: Array) -> ArrayView:
    """Return `array.T`."""
    return arrays.to_view(cx, transpose(cx, array))


@compiles("a.transpose()", "a.T")
def transpose_method(cx: Builder, a: Value, *axes: Value) -> Value:
    return transpose(cx, a, _unpack_varargs(axes) if axes else None)


@compiles("a.swapaxes()")
def swap_axes_method(cx: Builder, a: Value, axis1: Value | int, axis2: Value | int, /) -> ArrayView:
    return swapaxes(cx, a, axis1, axis2)


@compiles("np.swapaxes")
def swapaxes(cx: Builder, a: Value, axis1: Value | int, axis2: Value | int) -> ArrayView:
    view = arrays.to_view(cx, a)
    first, second = (to_axis(cx, axis, len(view.shape)) for axis in (axis1, axis2))
    return views.transpose_view(
        view, [{first: second, second: first}.get(axis, axis) for axis in range(len(view.shape))]
    )


@compiles("a.mT", "np.matrix_transpose")
def matrix_transpose(cx: Builder, x: Value, /) -> ArrayView:
    return swapaxes(cx, x, -1, -2)


@compiles("np.moveaxis")
def moveaxis(cx: Builder, a: Value, source: Value, destination: Value) -> ArrayView:
    if source is None or destination is None:
        cx.emit_raise(TypeError, "'NoneType' object is not iterable")
    view = arrays.to_view(cx, a)
    source_axes, destination_axes = (to_axes(cx, axes, len(view.shape)) for axes in (source, destination))
    if len(source_axes) != len(destination_axes):
        cx.emit_raise(ValueError, "`source` and `destination` arguments must have the same number of elements")
    remaining_axes = (axis for axis in range(len(view.shape)) if axis not in source_axes)
    return views.transpose_view(
        view,
        [
            source_axes[destination_axes.index(axis)] if axis in destination_axes else next(remaining_axes)
            for axis in range(len(view.shape))
        ],
    )


def _is_fortran_traversal(cx: Builder, array: Array, letter: str) -> bool:
    """Return whether the order `letter` traverses `array` with the first index varying fastest."""
    if letter != "A":
        return letter == "F"
    return not views.has_layout(cx, array, is_fortran=False) and views.has_layout(cx, array, is_fortran=True)


@compiles("np.reshape")
def reshape(cx: Builder, a: Value, /, shape: Value, order: Value = "C") -> Value:
    letter, array = parse_order(order, "C", "CFA"), arrays.to_array(cx, a)
    extents = views.infer_shape(cx, array.shape, to_extents(cx, shape))
    if not _is_fortran_traversal(cx, array, letter):
        return _preserve_numpy_scalar(a, views.reshape_array(cx, array, extents))
    return _preserve_numpy_scalar(a, reverse_axes(cx, views.reshape_array(cx, reverse_axes(cx, array), extents[::-1])))


@compiles("a.reshape()")
def reshape_method(cx: Builder, a: Value, *shape: Value, order: Value = "C") -> Value:
    if not shape:
        cx.emit_raise(TypeError, "reshape() takes exactly 1 argument (0 given)")
    return reshape(cx, a, _unpack_varargs(shape), order)


def _arrange_for_traversal(cx: Builder, array: Array, order: Value) -> Array:
    """Permute the axes of `array` so that a C-order traversal visits its elements in `order`."""
    letter = parse_order(order, "C")
    if letter != "K":
        return reverse_axes(cx, array) if _is_fortran_traversal(cx, array, letter) else array
    permutation = memory_order.get_permutation(array.shape, memory_order.get_storage_order(cx, array))
    if permutation is None:
        raise LoweringError("order='K' for an array whose memory order depends on array contents", "use order='C'")
    return memory_order.map_axes(array, permutation)


@compiles("np.ravel", "a.ravel()")
def ravel(cx: Builder, a: Value, order: Value = "C") -> ArrayView:
    return views.ravel_array(cx, _arrange_for_traversal(cx, arrays.to_array(cx, a), order))


@compiles("a.flatten()")
def flatten(cx: Builder, a: Value, order: Value = "C") -> ArrayView:
    return views.ravel_array(cx, arrays.copy_values(cx, _arrange_for_traversal(cx, arrays.to_array(cx, a), order)))


@compiles("a.view()")
def view_method(cx: Builder, a: Value) -> Value:
    view = arrays.to_view(cx, a)
    return _preserve_numpy_scalar(a, views.derive_view(view, views.get_axes(view)))


@compiles("np.squeeze", "a.squeeze()")
def squeeze(cx: Builder, a: Value, axis: Value | int = None) -> Scalar | ArrayView:
    view = arrays.to_view(cx, a)
    if not view.shape and isinstance(axis, Scalar) and axis.constant_value in (0, -1):
        axis = None
    dropped = to_axes(cx, axis, len(view.shape))
    if axis is None:
        is_non_unit = [cx.facts.decide_condition(logical_not(eq(extent, 1)), required=True) for extent in view.shape]
        if None in is_non_unit:
            raise LoweringError("squeeze of an array whose shape is computed at run time", "pass `axis`")
        dropped = tuple(axis for axis in dropped if not is_non_unit[axis])
    cx.emit_check(
        logical_and(*(eq(view.shape[axis], 1) for axis in dropped)),
        ValueError,
        "cannot squeeze an axis whose length is not 1",
    )
    remaining_axes = [pair for axis, pair in enumerate(views.get_axes(view)) if axis not in dropped]
    return _preserve_numpy_scalar(a, views.derive_view(view, remaining_axes))


@compiles("np.expand_dims")
def expand_dims(cx: Builder, a: Value, axis: Value | int) -> ArrayView:
    view = arrays.to_view(cx, a)
    rank, source_axes = (
        len(view.shape) + len(to_extents(cx, axis) if not isinstance(axis, int) else [axis]),
        iter(views.get_axes(view)),
    )
    new_axes = to_axes(cx, axis, rank)
    return views.derive_view(
        view, [views.create_unit_axis(view) if axis in new_axes else next(source_axes) for axis in range(rank)]
    )


def promote_to_rank(cx: Builder, a: Value, rank: int) -> ArrayView:
    """Return a view of `a` with axes of length 1 prepended until it has at least `rank` axes."""
    view = arrays.to_view(cx, a)
    missing = rank - len(view.shape)
    return (
        views.derive_view(view, [*[views.create_unit_axis(view)] * missing, *views.get_axes(view)])
        if missing > 0
        else view
    )


@compiles("np.atleast_1d")
def atleast_1d(cx: Builder, a: Value, /) -> ArrayView:
    return promote_to_rank(cx, a, 1)


@compiles("np.atleast_2d")
def atleast_2d(cx: Builder, a: Value, /) -> ArrayView:
    return promote_to_rank(cx, a, 2)


@compiles("np.broadcast_to")
def broadcast_to(cx: Builder, array: Value, shape: Value) -> ArrayView:
    view = arrays.to_view(cx, arrays.broadcast_operand(cx, arrays.to_view(cx, array), to_shape(cx, shape)))
    return replace(views.derive_view(view, views.get_axes(view)), writable=False)


@compiles("np.flip")
def flip(cx: Builder, m: Value, axis: Value | int = None) -> Scalar | ArrayView:
    view = arrays.to_view(cx, view_method(cx, m))
    for axis_index in to_axes(cx, axis, len(view.shape)):
        view = views.slice_axis(view, axis_index, view.shape[axis_index] - 1, view.shape[axis_index], const(-1))
    return view if view.shape else view.get_element(())


@compiles("np.flipud")
def flipud(cx: Builder, m: Value) -> Value:
    return flip(cx, m, 0)


@compiles("np.fliplr")
def fliplr(cx: Builder, m: Value) -> Value:
    return flip(cx, m, 1)


@compiles("np.rot90")
def rot90(cx: Builder, m: Value, k: Value | int = 1) -> ArrayView:
    view = arrays.to_view(cx, view_method(cx, m))
    if len(view.shape) < 2:
        cx.emit_raise(ValueError, f"Axes=(0, 1) out of range for array of ndim={len(view.shape)}.")
    for _ in range(to_int(cx, k, "the `k` of np.rot90") % 4):
        view = swapaxes(cx, flip(cx, view, 1), 0, 1)
    return view


def _parse_diagonal_offset(cx: Builder, k: Value | int) -> Expr:
    require_integers(None if isinstance(k, int) else k)
    return const(k) if isinstance(k, int) else cx.capture_value(basic_indexing.to_index(cx, k))


def _get_diagonal_view(cx: Builder, view: ArrayView, offset: Expr, row_axis: int, column_axis: int) -> ArrayView:
    column_start = cx.build_max(offset, ZERO)
    start = {row_axis: column_start - offset, column_axis: column_start}
    length = cx.build_max(cx.build_min(*(view.shape[axis] - start[axis] for axis in start)), ZERO)
    step = tuple(a + b for a, b in zip(view.steps[row_axis], view.steps[column_axis], strict=True))
    others = [pair for axis, pair in enumerate(views.get_axes(view)) if axis not in start]
    return views.derive_view(
        view, [*others, (length, step)], [start.get(axis, ZERO) for axis in range(len(view.shape))]
    )


@compiles("np.diagonal", "a.diagonal()")
def diagonal(
    cx: Builder, a: Value, offset: Value | int = 0, axis1: Value | int = 0, axis2: Value | int = 1
) -> ArrayView:
    view = arrays.to_view(cx, a)
    if len(view.shape) < 2:
        cx.emit_raise(ValueError, "diag requires an array of at least two dimensions")
    axes = to_axes(cx, tuple(to_python_int(to_int(cx, axis, "an axis")) for axis in (axis1, axis2)), len(view.shape))
    return replace(_get_diagonal_view(cx, view, _parse_diagonal_offset(cx, offset), *axes), writable=False)


@compiles("np.diag")
def diag(cx: Builder, v: Value, k: Value | int = 0) -> ArrayView:
    array = arrays.to_array(cx, v)
    if len(array.shape) == 2:
        return diagonal(cx, array, k)
    if len(array.shape) != 1:
        cx.emit_raise(ValueError, "Input must be 1- or 2-d.")
    offset = _parse_diagonal_offset(cx, k)
    extent = array.shape[0] + cx.build_max(offset, -offset)
    result = arrays.copy_array(
        cx, LazyArray(array.dtype, (extent, extent), casts.cast_scalar(to_python_int(0), array.dtype).get_element)
    )
    arrays.fill_array(cx, replace(_get_diagonal_view(cx, result, offset, 0, 1), shape=array.shape), array)
    return result


@compiles("np.fill_diagonal")
def fill_diagonal(cx: Builder, a: Value, val: Value) -> None:
    view = ufuncs.to_output_view(cx, a)
    if len(view.shape) != 2 or not isinstance(val, Scalar):
        raise LoweringError("np.fill_diagonal of anything but a matrix with a number", "write a loop over a[i, i]")
    arrays.store_array(cx, _get_diagonal_view(cx, view, ZERO, 0, 1), val)


def _create_triangle_lowering(is_in_triangle: Callable[[Expr, Expr], Expr]) -> Callable[..., Value]:
    """Return a lowering that zeroes the elements for which `is_in_triangle(row + k, column)` is false."""

    def lower_call(cx: Builder, m: Value, k: Value | int = 0) -> LazyArray:
        array, offset = arrays.to_array(cx, m), _parse_diagonal_offset(cx, k)
        if not array.shape:
            cx.emit_raise(TypeError, "np.triu and np.tril require at least one dimension")
        if len(array.shape) < 2:
            array = arrays.to_array(cx, arrays.broadcast_operand(cx, array, array.shape * 2))

        def get_element(index: Index) -> Scalar:
            condition = is_in_triangle(index[-2] + offset, index[-1])
            return scalar_from_parts(
                [select(condition, part, const(0, part.type)) for part in array.get_element(index).parts], array.dtype
            )

        def compute_order() -> Order:
            """Match NumPy, which calls `np.where` with a C-ordered mask over the last two axes."""
            rank = len(array.shape)
            mask = LazyArray(BOOLEAN, array.shape[-2:], Scalar(TRUE, BOOLEAN).get_element)
            return memory_order.compute_iterator_order(
                cx, [memory_order.map_axes(mask, [*[None] * (rank - 2), 0, 1]), array], rank
            )

        return LazyArray(array.dtype, array.shape, get_element, compute_order)

    return lower_call


compiles("np.triu")(_create_triangle_lowering(le))
compiles("np.tril")(_create_triangle_lowering(lambda edge, column: le(column, edge)))


@compiles("np.lib.stride_tricks.sliding_window_view")
def sliding_window_view(cx: Builder, x: Value, window_shape: Value, axis: Value = None) -> ArrayView:
    view, widths = arrays.to_view(cx, x), to_shape(cx, window_shape)
    rank, axes = len(view.shape), views.get_axes(view)
    window_axes = (
        range(rank)
        if axis is None
        else [to_axis(cx, to_python_int(raw_axis), rank) for raw_axis in to_extents(cx, axis)]
    )
    if len(window_axes) != len(widths):
        cx.emit_raise(ValueError, "window_shape must have one length for each axis")
    for window_axis, width in zip(window_axes, widths, strict=True):
        extent, step = axes[window_axis]
        cx.emit_check(le(width, extent), ValueError, "window shape cannot be larger than input array shape")
        axes[window_axis] = extent - width + 1, step
        axes.append((width, step))
    return replace(views.derive_view(view, axes), writable=False)


@compiles("np.take", "a.take()")
def take(cx: Builder, a: Value, indices: Value, axis: Value | int = None) -> Value:
    """Unlike a subscript, return C order, and skip the bounds checks if an axis before `axis` is empty."""
    array, axis_index = resolve_array_and_axis(cx, a, axis)
    positions = arrays.to_operand(cx, indices)
    if positions.dtype.kind not in "iu":
        raise LoweringError(f"np.take with {positions.dtype} indices", "convert them to integers")
    view, has_rows = arrays.to_view(cx, array), logical_and(*(lt(0, extent) for extent in array.shape[:axis_index]))
    if cx.facts.try_assume(has_rows):
        result = advanced_indexing.load_subscript(
            cx, basic_indexing.apply_basic_indexing(cx, view, (*[slice(None)] * axis_index, positions))
        )
        return memory_order.with_order(result, None) if isinstance(result, Array) else result
    extent, last = view.shape[axis_index], axis_index + len(positions.shape)
    with cx.emit_if(has_rows):
        arrays.check_all_elements(
            cx,
            positions,
            lambda position: basic_indexing.check_bounds(cx, fold_cast(position.real, INT), extent, axis_index),
        )

    def get_element(index: Index) -> Scalar:
        position = basic_indexing.wrap_negative_index(
            fold_cast(positions.get_element(index[axis_index:last]).real, INT), extent, None
        )
        return view.get_element([*index[:axis_index], position, *index[last:]])

    return LazyArray(
        view.dtype, (*view.shape[:axis_index], *positions.shape, *view.shape[axis_index + 1 :]), get_element
    )


@compiles("np.take_along_axis")
def take_along_axis(cx: Builder, arr: Value, indices: Value, axis: Value | int = -1) -> Value:
    view, positions = arrays.to_view(cx, arr), arrays.to_array(cx, indices)
    rank, axis_index = len(view.shape), to_axis(cx, axis, len(view.shape))
    if len(positions.shape) != rank or positions.dtype.kind not in "iu":
        raise LoweringError(
            "np.take_along_axis with indices of another rank or type",
            "pass integers with one axis for each of the array's",
        )

    def create_index_array(index_axis: int) -> LazyArray:
        extents = tuple(view.shape[index_axis] if other == index_axis else ONE for other in range(rank))
        return LazyArray(INT64, extents, lambda index: Scalar(index[index_axis], INT64))

    return advanced_indexing.load_subscript(
        cx,
        basic_indexing.apply_basic_indexing(
            cx, view, tuple(positions if k == axis_index else create_index_array(k) for k in range(rank))
        ),
    )
