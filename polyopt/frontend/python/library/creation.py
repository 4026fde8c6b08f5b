"""Array creation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from polyopt.frontend.python.library import numpy_compat
from polyopt.frontend.python.library.arguments import (
    OMITTED,
    parse_dtype,
    parse_order,
    require_integers,
    select_order,
    to_dtype,
    to_extents,
    to_flag,
    to_number,
    to_shape,
)
from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import arrays, basic_indexing, casts, memory_order, ufuncs, views
from polyopt.frontend.python.semantics.python_numbers import call_at_compile_time
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    BOOLEAN,
    FLOAT64,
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
    describe_value,
    get_element_type,
    scalar_from_constant,
    to_python_int,
)
from polyopt.ir import F64, FALSE, INT, ONE, ZERO, Expr, const
from polyopt.ir.builder import eq, fold_cast, fold_op, le, logical_and, lt, select
from polyopt.ir.types import ELEMENT_TYPES
from polyopt.support.unpatched_modules import np

_MAIN_DIAGONAL = scalar_from_constant(0)


def _create_filled_array(
    cx: Builder, shape: Shape, dtype: DType, value: Value, order: Callable[[], Order]
) -> LazyArray | ArrayView:
    """Return an array of `shape` filled with `value`. If `value` is `OMITTED`, the elements are uninitialized."""
    if value is OMITTED:
        return memory_order.allocate_array(cx, shape, dtype, order())
    source = arrays.to_operand(cx, value)
    if isinstance(source, Scalar):
        source = casts.capture_scalar(cx, casts.convert_operand(cx, source, dtype))
    broadcast_source = arrays.broadcast_source(cx, source, shape)
    return LazyArray(dtype, shape, lambda index: casts.cast_scalar(broadcast_source.get_element(index), dtype), order)


def _create_array(cx: Builder, shape: Value, value: Value, dtype: DType, order: Value) -> LazyArray | ArrayView:
    extents = to_shape(cx, shape)
    return _create_filled_array(
        cx, extents, dtype, value, select_order(cx, parse_order(order, "C", "CF"), len(extents))
    )


def _create_constructor_lowering(value: Value) -> Callable[..., Value]:
    def lower_call(cx: Builder, shape: Value, dtype: Value = None, order: Value = "C") -> Value:
        return _create_array(cx, shape, value, parse_dtype(cx, dtype, FLOAT64), order)

    return lower_call


def _create_like_lowering(value: Value) -> Callable[..., Value]:
    def lower_call(cx: Builder, a: Value, dtype: Value = None, order: Value = "K", *, shape: Value = None) -> Value:
        return full_like(cx, a, value, dtype, order, shape=shape)

    return lower_call


compiles("np.empty")(_create_constructor_lowering(OMITTED))
for _name, _value in {"zeros": scalar_from_constant(0), "ones": scalar_from_constant(1)}.items():
    compiles(f"np.{_name}")(_create_constructor_lowering(_value))
    compiles(f"np.{_name}_like")(_create_like_lowering(_value))


@compiles("np.ndarray")
def create_ndarray(cx: Builder, shape: Value, dtype: Value = None, *, order: Value = None) -> Value:
    return _create_array(cx, shape, OMITTED, parse_dtype(cx, dtype, FLOAT64), order)


@compiles("np.empty_like")
def empty_like(
    cx: Builder, prototype: Value, /, dtype: Value = None, order: Value = "K", *, shape: Value = None
) -> Value:
    return full_like(cx, prototype, OMITTED, dtype, order, shape=shape)


@compiles("np.full")
def full(cx: Builder, shape: Value, fill_value: Value, dtype: Value = None, order: Value = "C") -> Value:
    value = arrays.to_operand(cx, fill_value)
    return _create_array(cx, shape, value, parse_dtype(cx, dtype, value.dtype), order)


@compiles("np.full_like")
def full_like(
    cx: Builder, a: Value, fill_value: Value, dtype: Value = None, order: Value = "K", *, shape: Value = None
) -> Array:
    prototype, letter = arrays.to_array(cx, a), parse_order(order, "K")
    extents = prototype.shape if shape is None else to_shape(cx, shape)
    if shape is not None:
        letter = _adapt_order_to_shape(cx, letter, prototype, extents)
    result_dtype = parse_dtype(cx, dtype, prototype.dtype)
    return _create_filled_array(
        cx, extents, result_dtype, fill_value, select_order(cx, letter, len(extents), prototype)
    )


def _adapt_order_to_shape(cx: Builder, letter: str, prototype: Array, shape: Shape) -> str:
    """Return the order letter for an array like `prototype` with an explicit `shape`.

    Axes of length 1 in `prototype` may be longer in `shape`, so their strides become significant.
    """
    if letter in "CF":
        return letter
    if len(shape) < 2 or (letter == "K" and len(shape) != len(prototype.shape)):
        return "C"
    if views.has_layout(cx, prototype, is_fortran=False):
        return "C"
    if views.has_layout(cx, prototype, is_fortran=True):
        return "F"
    if letter == "A":
        return "C"
    if not cx.facts.try_assume(logical_and(*(lt(1, extent) for extent in prototype.shape)), required=True):
        raise LoweringError("shape= with a strided prototype that has an axis of length 1", "pass order='C'")
    return "K"


@compiles("a.fill()")
def fill(cx: Builder, a: Value, value: Value, /) -> None:
    arrays.store_array(cx, arrays.to_view(cx, a), to_number(cx, value, real=False))


def convert_array(cx: Builder, a: Value, dtype: Value, letter: str, must_copy: bool | None) -> Array:
    """Lower `np.array(a, dtype, order=letter, copy=must_copy)`."""
    if isinstance(a, tuple):
        source: Array = arrays.array_from_items(cx, a, None if dtype is None else parse_dtype(cx, dtype, FLOAT64))
    elif isinstance(a, Scalar) and a.is_python:
        source = arrays.to_array(cx, casts.convert_for_store(cx, a, parse_dtype(cx, dtype, a.dtype)))
    else:
        source = arrays.to_array(cx, a)
    target_dtype, is_array = parse_dtype(cx, dtype, source.dtype), isinstance(a, ArrayView | LazyArray | MaskSelection)
    may_reuse = not must_copy if is_array else must_copy is not False
    if may_reuse and target_dtype == source.dtype and _has_order(cx, source, letter):
        return source
    if must_copy is False:
        cx.emit_raise(ValueError, "Unable to avoid copy while creating an array as requested.")
    converted = arrays.convert_array(cx, source, target_dtype)
    return memory_order.with_order(converted, select_order(cx, letter, len(source.shape), source))


def _has_order(cx: Builder, source: Array, letter: str) -> bool:
    """Return whether `np.asarray(source, order=letter)` needs no copy."""
    return letter in "AK" or views.has_layout(cx, source, is_fortran=letter == "F")


@compiles("np.copy")
def copy(cx: Builder, a: Value, order: Value = "K") -> Value:
    letter = parse_order(order, "K")
    if isinstance(a, MaskSelection) and len(a.values.shape) == len(a.mask.shape):
        return arrays.apply_elementwise(cx, (a,), a.dtype, lambda value: value)
    return convert_array(cx, a, None, letter, must_copy=True)


@compiles("a.copy()")
def copy_method(cx: Builder, a: Value, order: Value = "C") -> Value:
    letter = parse_order(order, "C")
    return a if isinstance(a, Scalar) else copy(cx, a, letter)


@compiles("np.asarray", "np.asanyarray")
def asarray(cx: Builder, a: Value, dtype: Value = None, order: Value = None, *, copy: Value = None) -> Value:
    return array(cx, a, dtype, copy=copy, order=order)


@compiles("np.array")
def array(cx: Builder, object: Value, dtype: Value = None, *, copy: Value | bool = True, order: Value = "K") -> Value:
    return convert_array(cx, object, dtype, parse_order(order, "K"), None if copy is None else to_flag(cx, copy))


def _create_contiguous_lowering(letter: str) -> Callable[..., Value]:
    def lower_call(cx: Builder, a: Value, dtype: Value = None) -> Value:
        result = convert_array(cx, a, dtype, letter, must_copy=None)
        return result if result.shape else views.reshape_array(cx, result, (ONE,))

    return lower_call


compiles("np.ascontiguousarray")(_create_contiguous_lowering("C"))
compiles("np.asfortranarray")(_create_contiguous_lowering("F"))


@compiles("np.arange")
def arange(
    cx: Builder, start_or_stop: Value = OMITTED, /, stop: Value = None, step: Value = None, dtype: Value = None, *,
    start: Value = OMITTED,
) -> LazyArray:  # fmt: skip
    if start is not OMITTED and (start_or_stop is not OMITTED or stop is None):
        raise LoweringError("np.arange with start= but without stop=", "pass the bounds by position")
    if start is OMITTED:
        start = None if start_or_stop is OMITTED else start_or_stop
    start, stop = (None, start) if stop is None else (start, stop)
    bounds = (to_python_int(0) if start is None else start, stop, to_python_int(1) if step is None else step)
    limits = [bound for bound in bounds if isinstance(bound, Scalar) and bound.dtype.kind in "iuf"]
    if len(limits) < len(bounds):
        raise LoweringError("np.arange of anything but real numbers", "pass integers or floats")
    inferred_dtype = np.result_type(INT64, *(limit.dtype for limit in limits))
    result_dtype = parse_dtype(cx, dtype, inferred_dtype)
    if result_dtype.kind == "b":
        raise LoweringError("np.arange into bool", "convert the result with astype")
    cx.emit_check(casts.get_truth_value(limits[2]), ZeroDivisionError, "division by zero")
    if inferred_dtype == INT64:
        count = arrays.get_sequence_length(cx, basic_indexing.create_range(cx, limits))
        first, stride = (cx.capture_value(basic_indexing.to_index(cx, limit)) for limit in limits[::2])
        for position in (0, 1) if result_dtype.kind in "iu" and result_dtype != INT64 else ():
            # NumPy range-checks the first two elements as Python ints. The others wrap around.
            with cx.emit_if(lt(position, count)):
                casts.check_integer_conversion(cx, first + stride * position, get_element_type(result_dtype))
        return LazyArray(
            result_dtype,
            (count,),
            lambda index: casts.cast_scalar(to_python_int(first + index[0] * stride), result_dtype),
        )
    if result_dtype.kind != "f":
        raise LoweringError(f"np.arange of floats into {result_dtype}", "convert the result with astype")
    steps = ufuncs.apply_operator(cx, "divide", ufuncs.apply_operator(cx, "subtract", limits[1], limits[0]), limits[2])
    length = cx.capture_value(fold_op("ceil", fold_cast(to_number(cx, steps).real, F64)))
    cx.emit_check(lt(fold_op("abs", length), 2.0**48), ValueError, "arange: cannot compute length")
    count = cx.emit_temporary(fold_op("max", fold_cast(length, INT), 0), "_n")
    first, second = (
        cx.capture_value(casts.cast_scalar(x, result_dtype).real)
        for x in (limits[0], to_number(cx, ufuncs.apply_operator(cx, "add", *limits[::2])))
    )
    delta = cx.capture_value(second - first)
    return LazyArray(
        result_dtype, (count,), lambda index: Scalar(first + fold_cast(index[0], delta.type) * delta, result_dtype)
    )


@compiles("np.linspace")
def linspace(
    cx: Builder, start: Value, stop: Value, num: Value | int = 50, endpoint: Value | bool = True, *, dtype: Value = None
) -> LazyArray:
    if not (isinstance(start, Scalar) and isinstance(stop, Scalar)) or "c" in (start.dtype.kind, stop.dtype.kind):
        raise LoweringError("np.linspace between arrays or complex numbers", "scale np.linspace(0, 1, n)")
    compute_dtype = np.result_type(casts.get_common_dtype(start, stop), 1.0)
    (count,) = to_shape(cx, (to_python_int(num) if isinstance(num, int) else num,))
    includes_endpoint, result_dtype = to_flag(cx, endpoint), parse_dtype(cx, dtype, compute_dtype)
    first, last = (cx.capture_value(casts.cast_scalar(end, compute_dtype).real) for end in (start, stop))
    has_equal_ends = eq(first, last) if numpy_compat.can_linspace_equal_infinities() else FALSE
    span = cx.capture_value(select(has_equal_ends, const(0, first.type), last - first))
    interval_count = fold_cast(fold_op("max", count - 1 if includes_endpoint else count, 1), first.type)
    step = cx.capture_value(fold_op("div", span, interval_count), "_step")

    def get_element(index: Index) -> Scalar:
        position = fold_cast(index[0], first.type)
        value = select(eq(step, 0), fold_op("div", position, interval_count) * span, position * step) + first
        value = select(logical_and(eq(index[0], count - 1), lt(1, count)), last, value) if includes_endpoint else value
        return casts.cast_scalar(
            Scalar(fold_op("floor", value) if result_dtype.kind in "iu" else value, compute_dtype), result_dtype
        )

    return LazyArray(result_dtype, (count,), get_element)


def _create_band_lowering(compare: Callable[[Expr, Expr], Expr], *, clamps: bool = False) -> Callable[..., LazyArray]:
    """Return a lowering that creates the matrix of `compare(column, row + k)`.

    If `clamps` is true, a negative extent is clamped to zero.
    """

    def lower_call(cx: Builder, N: Value, M: Value = None, k: Value = _MAIN_DIAGONAL, dtype: Value = None) -> LazyArray:
        require_integers(N, M, k)
        extents, type_ = to_extents(cx, (N, N if M is None else M)), parse_dtype(cx, dtype, FLOAT64)
        shape = arrays.check_nonnegative_shape(
            cx, [cx.build_max(extent, ZERO) if clamps else extent for extent in extents]
        )
        offset = cx.capture_value(basic_indexing.to_index(cx, k))
        return LazyArray(
            type_, shape, lambda index: casts.cast_scalar(Scalar(compare(index[1], index[0] + offset), BOOLEAN), type_)
        )

    return lower_call


@compiles("np.eye")
def eye(
    cx: Builder, N: Value, M: Value = None, k: Value = _MAIN_DIAGONAL, dtype: Value = None, order: Value = "C"
) -> Value:
    return replace(
        _create_band_lowering(eq)(cx, N, M, k, dtype), compute_order=select_order(cx, parse_order(order, "C", "CF"), 2)
    )


compiles("np.tri")(_create_band_lowering(le, clamps=True))


@compiles("np.identity")
def identity(cx: Builder, n: Value, dtype: Value = None) -> Value:
    return eye(cx, n, dtype=dtype)


def _create_grids(cx: Builder, coordinates: Sequence[Value], sparse: bool) -> list[LazyArray]:
    """Return one grid per 1-D array in `coordinates`, each varying along a different axis."""
    vectors = [views.flatten_for_reading(cx, arrays.to_array(cx, coordinate)) for coordinate in coordinates]
    vectors = [v if sparse or v.dtype == INT64 else arrays.to_view(cx, v) for v in vectors]

    def create_grid(axis: int) -> LazyArray:
        shape = tuple(v.shape[0] if not sparse or other == axis else ONE for other, v in enumerate(vectors))
        return LazyArray(vectors[axis].dtype, shape, lambda index: vectors[axis].get_element([index[axis]]))

    return list(map(create_grid, range(len(vectors))))


@compiles("np.meshgrid")
def meshgrid(cx: Builder, *xi: Value, indexing: Value = "xy", sparse: Value | bool = False) -> tuple[LazyArray, ...]:
    if indexing not in ("xy", "ij"):
        cx.emit_raise(ValueError, "Valid values for `indexing` are 'xy' and 'ij'.")
    order = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = _create_grids(cx, [xi[axis] for axis in order], to_flag(cx, sparse))
    return tuple(grids[axis] for axis in order)


@compiles("np.ix_")
def ix(cx: Builder, *args: Value) -> tuple[ArrayView, ...]:
    vectors = [arrays.to_view(cx, vector) for vector in args]
    if any(len(vector.shape) != 1 or vector.dtype.kind not in "iu" for vector in vectors):
        raise LoweringError("np.ix_ of anything but 1-D integer arrays", "convert a mask with np.flatnonzero")
    axes = range(len(vectors))
    return tuple(
        views.reshape_array(cx, vector, tuple(vector.shape[0] if axis == vector_axis else ONE for axis in axes))
        for vector_axis, vector in enumerate(vectors)
    )


def _check_grid_bound(bound: Value) -> NumericValue | None:
    """Return `bound`, the start, stop or step of a grid slice. It must be None or have a single dtype."""
    if bound is None or isinstance(bound, NumericValue):
        return bound
    raise LoweringError(f"{describe_value(bound)} in a slice of np.mgrid or np.ogrid", "convert it with int()")


def _parse_grid_slices(cx: Builder, key: Value) -> list[Array]:
    """Convert `key`, the subscript of `np.mgrid` or `np.ogrid`, to coordinate vectors of a common dtype."""
    coordinates = []
    for part in key if isinstance(key, tuple) and key else (key,):
        bounds = (part.start, part.stop, part.step) if isinstance(part, slice) else (None, None, None)
        limits = list(map(_check_grid_bound, bounds))
        if isinstance(limits[2], Scalar) and isinstance(limits[2].constant_value, complex):
            coordinates.append(
                linspace(cx, limits[0] or to_python_int(0), limits[1], int(abs(limits[2].constant_value)))
            )
        elif limits[1] is not None and all(limit is None or limit.dtype.kind == "i" for limit in limits):
            coordinates.append(arange(cx, *limits))
        else:
            raise LoweringError("a grid with a fractional step", "use np.meshgrid with np.linspace")
    dtype = np.result_type(*(coordinate.dtype for coordinate in coordinates))
    return [arrays.convert_array(cx, coordinate, dtype) for coordinate in coordinates]


@compiles("np.mgrid", subscripted=True)
def mgrid(cx: Builder, key: Value) -> Value:
    grids = _create_grids(cx, _parse_grid_slices(cx, key), sparse=False)
    return arrays.array_from_items(cx, grids) if isinstance(key, tuple) else grids[0]


@compiles("np.ogrid", subscripted=True)
def ogrid(cx: Builder, key: Value) -> Value:
    grids = _create_grids(cx, _parse_grid_slices(cx, key), sparse=True)
    return tuple(grids) if isinstance(key, tuple) else grids[0]


@compiles("np.indices")
def indices(cx: Builder, dimensions: Value, dtype: Value = int) -> Value:
    if isinstance(dimensions, Scalar):
        cx.emit_raise(TypeError, "the dimensions of np.indices must be a sequence")
    coordinates = [arange(cx, to_python_int(extent)) for extent in to_shape(cx, dimensions)]
    return arrays.array_from_items(cx, _create_grids(cx, coordinates, sparse=False), parse_dtype(cx, dtype, FLOAT64))


def _create_scalar_type_lowering(dtype: DType) -> Callable[..., Value]:
    def lower_call(cx: Builder, x: Value = scalar_from_constant(0), /) -> Value:  # noqa: B008
        x = x.get_element(()) if isinstance(x, ArrayView | LazyArray) and not x.shape else x
        return (
            casts.convert_for_store(cx, x, dtype, is_advanced_index=True)
            if isinstance(x, Scalar)
            else asarray(cx, x, dtype)
        )

    return lower_call


for _dtype in (*(type_.dtype for type_ in ELEMENT_TYPES), np.dtype(np.complex64), np.dtype(np.complex128)):
    compiles(f"np.{_dtype.name}")(_create_scalar_type_lowering(_dtype))


@compiles("np.dtype")
def dtype_(cx: Builder, dtype: Value) -> DType:
    return to_dtype(cx, dtype)


@compiles("np.result_type")
def result_type(cx: Builder, *values: Value) -> DType:
    numeric = (Scalar, ArrayView, LazyArray, MaskSelection)
    keys = [casts.get_promotion_key(v) if isinstance(v, numeric) else to_dtype(cx, v) for v in values]
    result: DType = call_at_compile_time(cx, np.result_type, *keys)
    return result


@compiles("np.promote_types")
def promote_types(cx: Builder, type1: Value, type2: Value, /) -> DType:
    return result_type(cx, to_dtype(cx, type1), to_dtype(cx, type2))


@compiles("np.finfo")
def finfo(cx: Builder, dtype: Value) -> Value:
    limits: np.finfo[Any] = call_at_compile_time(cx, np.finfo, to_dtype(cx, dtype))
    return limits


@compiles("np.iinfo")
def iinfo(cx: Builder, int_type: Value) -> Value:
    limits: np.iinfo[Any] = call_at_compile_time(cx, np.iinfo, to_dtype(cx, int_type))
    return limits
