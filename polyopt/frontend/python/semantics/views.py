"""Array views: new shapes and index maps over existing memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations

from polyopt import ir
from polyopt.frontend.python.semantics import arrays, memory_order
from polyopt.frontend.python.semantics.python_numbers import apply_checked_operator
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    Array,
    ArrayView,
    DType,
    Index,
    Order,
    Shape,
    create_full_view,
    get_element_count,
    get_element_type,
    get_real_dtype,
)
from polyopt.ir import INT, ONE, TRUE, ZERO, Buffer, Const, Expr, const
from polyopt.ir.builder import divide_exactly, eq, fold_op, is_same_polynomial, le, logical_and, logical_or, lt, select

AxisStep = tuple[Expr, ...]


def derive_view(view: ArrayView, axes: Sequence[tuple[Expr, AxisStep]], origin: Index | None = None) -> ArrayView:
    """Return a view with the extents and steps in `axes`, starting at the element `origin` of `view`."""
    start = view.origin if origin is None else view.get_subscripts(origin)
    shape, steps = tuple(extent for extent, _ in axes), tuple(step for _, step in axes)
    return ArrayView(view.buffer, view.dtype, shape, start, steps, view.writable)


def get_axes(view: ArrayView) -> list[tuple[Expr, AxisStep]]:
    """Return the extent and step of each axis of `view`."""
    return list(zip(view.shape, view.steps, strict=True))


def create_unit_axis(view: ArrayView) -> tuple[Expr, AxisStep]:
    """Return the extent and step of a new axis of extent 1 for `view`."""
    return ONE, (ZERO,) * len(view.origin)


def scale_step(step: AxisStep, factor: Expr | int) -> AxisStep:
    """Return `step` multiplied by `factor`."""
    return tuple(entry if entry is ZERO else entry * factor for entry in step)


def transpose_view(view: ArrayView, order: Sequence[int]) -> ArrayView:
    """Return `view.transpose(order)`."""
    return derive_view(view, [get_axes(view)[axis] for axis in order])


def slice_axis(view: ArrayView, axis: int, start: Expr, extent: Expr, step: Expr = ONE) -> ArrayView:
    """Return `extent` elements of `view` along `axis`, from `start` by `step`. The indices must be in bounds."""
    axes = get_axes(view)
    axes[axis] = extent, scale_step(view.steps[axis], step)
    return derive_view(view, axes, [start if other == axis else ZERO for other in range(len(axes))])


def get_complex_component(view: ArrayView, part: int) -> ArrayView:
    """Return the real (`part` 0) or imaginary (`part` 1) component of the complex `view`."""
    steps = tuple((*step, ZERO) for step in view.steps)
    return ArrayView(
        view.buffer, get_real_dtype(view.dtype), view.shape, (*view.origin, const(part)), steps, view.writable
    )


def get_offset_and_strides(
    cx: Builder, view: ArrayView, *, allow_unaligned: bool = False
) -> tuple[Expr, tuple[Expr, ...]]:
    """Return the offset and strides of `view`, in the units of its buffer's strides.

    Raise `LoweringError` for an unaligned buffer unless `allow_unaligned` is true.
    """
    if view.buffer in cx.buffers.unaligned and not allow_unaligned:
        raise LoweringError("this use of a view of an unaligned array", "copy the array first")
    strides = tuple(memory_order.compute_offset(view.buffer, step) for step in view.steps)
    return memory_order.compute_offset(view.buffer, view.origin), strides


def compute_dense_strides(shape: Shape, dtype: DType) -> tuple[Expr, ...]:
    """Return the C-order strides for `shape`, in real components of `dtype`."""
    return ir.make_buffer("", INT, (*shape, 2) if dtype.kind == "c" else shape).strides[: len(shape)]


def create_strided_buffer(cx: Builder, name: str, dtype: DType, shape: Shape, strides: Sequence[Expr]) -> Buffer:
    """Return a new buffer with `shape` and `strides`, for use as the target of a `Bind`."""
    if dtype.kind == "c":
        shape, strides = (*shape, const(2)), (*strides, ONE)
    return Buffer(cx.name_generator(name), get_element_type(dtype), tuple(shape), tuple(strides))


def is_contiguous(cx: Builder, view: ArrayView, *, for_flags: bool = False) -> Expr:
    """Return the condition that `view` is dense in C order. An unaligned `view` is accepted only with `for_flags`."""
    unit = view.buffer.type.bytes if view.buffer in cx.buffers.unaligned else 1
    strides = get_offset_and_strides(cx, view, allow_unaligned=for_flags)[1]
    triples = zip(view.shape, strides, compute_dense_strides(view.shape, view.dtype), strict=True)
    return logical_and(
        *(logical_or(_build_equality(stride, dense * unit), le(extent, 1)) for extent, stride, dense in triples)
    )


def has_layout(cx: Builder, array: Array, *, is_fortran: bool) -> bool:
    """Return NumPy's F_CONTIGUOUS flag of `array` if `is_fortran`, or else its C_CONTIGUOUS flag."""
    axes = range(len(array.shape))[:: -1 if is_fortran else 1]
    if isinstance(array, ArrayView):
        condition = is_contiguous(cx, transpose_view(array, axes), for_flags=True)
    else:
        order = memory_order.get_lazy_order(array)
        condition = logical_and(
            *(
                logical_or(
                    memory_order.is_inner_axis(order, inner, outer),
                    le(array.shape[outer], 1),
                    le(array.shape[inner], 1),
                )
                for outer, inner in combinations(axes, 2)
            )
        )
    is_empty = logical_or(*(eq(extent, 0) for extent in array.shape))
    flag = cx.facts.can_prove(condition) or cx.facts.decide_condition(logical_or(condition, is_empty), required=True)
    if flag is None:
        raise LoweringError("a memory order that depends on array contents", "copy the array with order='C' first")
    return flag


def compute_any_order(cx: Builder, array: Array) -> Order:
    """Return the order that `order="A"` selects: Fortran order if `array` is F_CONTIGUOUS, and otherwise C order."""
    rank = len(array.shape)
    if memory_order.is_c_order(array.shape, memory_order.compute_copy_order(cx, array)):
        return memory_order.get_c_order(rank)
    return (
        memory_order.get_fortran_order(rank)
        if has_layout(cx, array, is_fortran=True)
        else memory_order.get_c_order(rank)
    )


def _build_equality(a: Expr, b: Expr) -> Expr:
    return TRUE if is_same_polynomial(a, b) else eq(a, b)


def _compute_trailing_sizes(shape: Sequence[Expr]) -> list[Expr]:
    """Return, for each axis of `shape`, the product of the extents after it."""
    return [get_element_count(shape[axis + 1 :]) for axis in range(len(shape))]


def _can_restride(old_shape: Sequence[Expr], strides: Sequence[Expr], new_shape: Sequence[Expr]) -> Expr:
    """Return the condition that a reshape from `old_shape` with `strides` to `new_shape` needs no copy.

    Each old axis must be contiguous with the next one of extent above 1, or end at the boundary of a new axis.
    """
    conditions, span = [], strides[-1] * old_shape[-1]
    for extent, stride, trailing_size in reversed(
        list(zip(old_shape, strides, _compute_trailing_sizes(old_shape), strict=True))[:-1]
    ):
        conditions.append(
            logical_or(
                _build_equality(stride, span),
                le(extent, 1),
                *(_build_equality(trailing_size, other) for other in _compute_trailing_sizes(new_shape)),
            )
        )
        span = stride * extent if is_same_polynomial(stride, span) else select(le(extent, 1), span, stride * extent)
    return logical_and(*conditions)


def _compute_reshaped_strides(
    cx: Builder, old_shape: Sequence[Expr], strides: Sequence[Expr], new_shape: Sequence[Expr]
) -> list[Expr]:
    """Return the strides after a reshape without a copy.

    Each is derived from the outermost old axis that a unit step along the new axis advances.
    """
    is_uniformly_strided = all(
        is_same_polynomial(stride, strides[-1] * trailing_size)
        for stride, trailing_size in zip(strides, _compute_trailing_sizes(old_shape), strict=True)
    )
    old_axes = list(zip(old_shape, strides, _compute_trailing_sizes(old_shape), strict=True))
    outer_axes = [] if is_uniformly_strided else old_axes[:-1]
    result = []
    for new_trailing_size in _compute_trailing_sizes(new_shape):
        new_stride = strides[-1] * new_trailing_size
        for extent, stride, trailing_size in reversed(outer_axes):
            advances_axis = logical_and(lt(1, extent), le(trailing_size, new_trailing_size))
            decision = cx.facts.decide_condition(advances_axis)
            candidate = stride * (
                divide_exactly(new_trailing_size, trailing_size)
                or fold_op("floordiv", new_trailing_size, trailing_size)
            )
            if decision is None:
                new_stride = select(advances_axis, candidate, new_stride)
            elif decision:
                new_stride = candidate
        result.append(cx.capture_value(new_stride, "_stride"))
    return result


def infer_shape(cx: Builder, old_shape: Shape, requested_shape: Sequence[Expr]) -> Shape:
    """Return `requested_shape` with a negative extent inferred, and check that its size equals that of `old_shape`."""
    shape = [cx.capture_value(extent, "_n") for extent in requested_shape]
    inferred_axes = [
        axis for axis, extent in enumerate(shape) if cx.facts.decide_condition(le(0, extent), required=True) is False
    ]
    if len(inferred_axes) > 1:
        cx.emit_raise(ValueError, "can only specify one unknown dimension")
    explicit_extents = arrays.check_nonnegative_shape(
        cx, [extent for axis, extent in enumerate(shape) if axis not in inferred_axes]
    )
    size, new_size = get_element_count(old_shape), get_element_count(explicit_extents)
    if divide_exactly(size, new_size) is None:
        new_size = reduce(partial(apply_checked_operator, cx, "multiply"), explicit_extents, ONE)
    for axis in inferred_axes:
        cx.emit_check(
            logical_and(*(lt(0, n) for n in explicit_extents)),
            ValueError,
            "cannot reshape: the -1 dimension is ambiguous because another dimension is 0",
        )
        shape[axis] = divide_exactly(size, new_size) or fold_op("floordiv", size, new_size)
        new_size = new_size * shape[axis]
    arrays.check_same_extent(cx, size, new_size, "cannot reshape: the new shape has a different number of elements")
    return tuple(shape)


AxisGroups = list[tuple[list[int], list[int]]]


def _group_axes(cx: Builder, old_shape: Shape, new_shape: Shape) -> AxisGroups:
    """Pair consecutive axes of `old_shape` and `new_shape` that have equal sizes. Axes of extent 1 are omitted."""
    old_axes, new_axes = (
        [axis for axis, extent in enumerate(shape) if extent is not ONE] for shape in (old_shape, new_shape)
    )

    def has_equal_size(a: list[int], b: list[int]) -> bool:
        x, y = get_element_count([old_shape[axis] for axis in a]), get_element_count([new_shape[axis] for axis in b])
        return is_same_polynomial(x, y) or (
            cx.facts.evaluate_hint(x - y) == 0 and cx.facts.try_assume(eq(x, y), required=True)
        )

    groups = []
    while old_axes or new_axes:
        splits = sorted(((m, n) for m in range(1, len(old_axes)) for n in range(1, len(new_axes))), key=sum)
        m, n = next(
            ((m, n) for m, n in splits if has_equal_size(old_axes[:m], new_axes[:n])), (len(old_axes), len(new_axes))
        )
        if (m, n) == (1, 1):
            cx.facts.try_assume(eq(old_shape[old_axes[0]], new_shape[new_axes[0]]))
        groups.append((old_axes[:m], new_axes[:n]))
        old_axes, new_axes = old_axes[m:], new_axes[n:]
    return groups


def _can_preserve_axes(shape: Shape, groups: AxisGroups) -> bool:
    """Return whether the reshape to `shape` merges no axes, and splits axes only by constant factors."""
    return all(
        len(old_axes) < 2 and all(isinstance(shape[axis], Const) for axis in new_axes[1:])
        for old_axes, new_axes in groups
    )


def _copy_unaligned(cx: Builder, view: ArrayView) -> ArrayView:
    """Return a copy of the unaligned `view`, which cannot be the source of a `Bind`, and freeze its buffer."""
    if view.buffer in cx.buffers.written or cx.decisions.arguments_may_overlap:
        raise LoweringError("a reshape of an unaligned array that may be written", "copy the array first")
    cx.buffers.frozen.add(view.buffer)
    return arrays.copy_values(cx, view)


def _get_group_layout(
    cx: Builder, view: ArrayView, shape: Shape, old_axes: list[int], new_axes: list[int]
) -> tuple[Shape, Shape, Shape]:
    """Return the old extents, old strides and new extents of one group of axes."""
    strides = get_offset_and_strides(cx, view)[1]
    return (
        tuple(view.shape[a] for a in old_axes),
        tuple(strides[a] for a in old_axes),
        tuple(shape[a] for a in new_axes),
    )


def reshape_array(cx: Builder, array: Array, shape: Shape, *, only_contiguous: bool = False) -> ArrayView:
    """Reshape `array` to `shape`, which has the same size. The result is a view if NumPy's is, and otherwise a copy.

    With `only_contiguous`, it is a view only if `array` is C-contiguous.
    """
    is_new_vector = not isinstance(array, ArrayView) and len(shape) < 2
    view = arrays.copy_values(cx, array) if is_new_vector else arrays.to_view(cx, array)
    groups = _group_axes(cx, view.shape, shape)
    if view.buffer in cx.buffers.unaligned and (only_contiguous or not _can_preserve_axes(shape, groups)):
        return replace(reshape_array(cx, _copy_unaligned(cx, view), shape), writable=None)
    merges = [
        _can_restride(*_get_group_layout(cx, view, shape, old_axes, new_axes))
        for old_axes, new_axes in groups
        if len(old_axes) > 1
    ]
    can_share_memory = is_contiguous(cx, view) if only_contiguous else logical_and(*merges)
    if (shares_memory := cx.facts.decide_condition(can_share_memory, required=True)) is not None:
        return _create_reshaped_view(cx, view if shares_memory else arrays.copy_values(cx, view), shape, groups)
    stride_variables = [cx.create_variable("_stride", INT) for _ in shape]
    buffer = create_strided_buffer(cx, "_t", view.dtype, shape, stride_variables)
    arms = []
    for shares_memory in (True, False):
        with cx.emit_into([]) as body:
            result = _create_reshaped_view(cx, view if shares_memory else arrays.copy_values(cx, view), shape, groups)
            offset, strides = get_offset_and_strides(cx, result)
            for var, stride in zip(stride_variables, strides, strict=True):
                cx.emit_assign(var, stride)
            cx.emit_bind(buffer, result.buffer, offset)
        arms.append(tuple(body))
    cx.emit_statement(ir.If, can_share_memory, *arms)
    return create_full_view(buffer, view.dtype, view.writable)


def _create_reshaped_view(cx: Builder, view: ArrayView, shape: Shape, groups: AxisGroups) -> ArrayView:
    """Return `view` with `shape`. A split by constants keeps the buffer; any other reshape binds a new buffer."""
    if _can_preserve_axes(shape, groups):
        axes = [(extent, create_unit_axis(view)[1]) for extent in shape]
        for old_axes, new_axes in groups:
            for group_index, axis in enumerate(new_axes if old_axes else ()):
                axes[axis] = (
                    shape[axis],
                    scale_step(
                        view.steps[old_axes[0]], get_element_count([shape[k] for k in new_axes[group_index + 1 :]])
                    ),
                )
        return derive_view(view, axes)
    strides = list(compute_dense_strides(shape, view.dtype))
    for old_axes, new_axes in groups if is_contiguous(cx, view) is not TRUE else ():
        for axis, stride in zip(
            new_axes,
            _compute_reshaped_strides(cx, *_get_group_layout(cx, view, shape, old_axes, new_axes)) if old_axes else (),
            strict=False,
        ):
            strides[axis] = stride
    buffer = create_strided_buffer(cx, view.buffer.name, view.dtype, shape, strides)
    cx.emit_bind(buffer, view.buffer, get_offset_and_strides(cx, view)[0])
    cx.buffers.roots[buffer] = cx.buffers.roots.get(view.buffer, view.buffer)
    return create_full_view(buffer, view.dtype, view.writable)


def ravel_array(cx: Builder, array: Array) -> ArrayView:
    """Return `array.ravel()`: a view if `array` is C-contiguous, and otherwise a copy."""
    return reshape_array(cx, array, (get_element_count(array.shape),), only_contiguous=True)


def flatten_for_reading(cx: Builder, array: Array) -> Array:
    """Return the elements of `array` in C order as a 1-D array, which must not be written."""
    return array if len(array.shape) == 1 else reshape_array(cx, array, (get_element_count(array.shape),))
