"""Statistics."""

from polyopt.frontend.python.library import creation, elementwise, linalg_products, reductions, reshape
from polyopt.frontend.python.library.arguments import parse_dtype, to_flag, to_number, write_output
from polyopt.frontend.python.library.reductions import (
    ArrayReduction,
    ReductionAccumulator,
    create_constant,
    create_reduction,
)
from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import arrays, casts, ufunc_scalar, ufuncs, views
from polyopt.frontend.python.semantics.basic_indexing import to_index
from polyopt.frontend.python.semantics.sequences import unpack_items
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    FLOAT64,
    INT64,
    Array,
    ArrayView,
    DType,
    Index,
    LazyArray,
    Operand,
    Scalar,
    Value,
    get_element_type,
    get_real_dtype,
    scalar_from_constant,
    scalar_from_parts,
    to_python_int,
)
from polyopt.ir import F64, INT, TRUE, Expr, const
from polyopt.ir.builder import eq, fold_cast, fold_op, le, logical_and, lt, ne, select
from polyopt.support.unpatched_modules import math, np

_ZERO = scalar_from_constant(0)


def _resolve_inexact_dtype(cx: Builder, dtype: DType, requested_dtype: Value = None) -> DType:
    """Return `requested_dtype`, which must be float or complex. It defaults to `dtype`, or float64 for integers."""
    if (result_dtype := parse_dtype(cx, requested_dtype, dtype if dtype.kind in "fc" else FLOAT64)).kind not in "fc":
        raise LoweringError(f"a mean in {result_dtype}", "omit `dtype`, and convert the result")
    return result_dtype


def _divide_by_count(cx: Builder, total: Scalar | ArrayView, count: Expr) -> Scalar | LazyArray:
    divisor = cx.capture_value(fold_cast(count, get_element_type(total.dtype)), "_count")
    return arrays.apply_elementwise(
        cx, (total,), total.dtype, lambda x: scalar_from_parts([fold_op("div", p, divisor) for p in x.parts], x.dtype)
    )


def _compute_mean(cx: Builder, reduction: ArrayReduction, dtype: DType, count: Expr) -> Scalar | LazyArray:
    return _divide_by_count(cx, reduction.emit_loops(cx, "add", create_constant(0, dtype)), count)


def _compute_squared_magnitude(value: Scalar) -> Scalar:
    first, *others = (part * part for part in value.parts)
    return Scalar(sum(others, first), get_real_dtype(value.dtype))


def _resolve_mean_dtype(cx: Builder, input_dtype: DType, dtype: Value, out: Value) -> DType:
    """Return the dtype of the sum in a mean. Integers are summed as float64."""
    if dtype is None and input_dtype.kind in "biu":
        dtype = FLOAT64
    total = reductions.resolve_accumulator_dtype(cx, np.add, input_dtype, dtype, out)
    return _resolve_inexact_dtype(cx, input_dtype, total)


@compiles("np.mean", "a.mean()")
def mean(
    cx: Builder,
    a: Value,
    axis: Value | int = None,
    dtype: Value = None,
    out: Value = None,
    keepdims: Value | bool = False,
) -> Operand:
    reduction = create_reduction(cx, a, axis)
    result = _compute_mean(
        cx, reduction, _resolve_mean_dtype(cx, reduction.array.dtype, dtype, out), reduction.count_elements(cx)
    )
    return reduction.finalize_result(cx, result, keepdims, out)


@compiles("np.var", "a.var()")
def var(
    cx: Builder, a: Value, axis: Value | int = None, dtype: Value = None, out: Value = None, ddof: Value = _ZERO,
    keepdims: Value | bool = False,
) -> Operand:  # fmt: skip
    if to_number(cx, ddof, real=False).dtype.kind == "c":
        raise LoweringError("a complex ddof", "pass a real number")
    reduction = create_reduction(cx, a, axis).materialize_input(cx)
    input_dtype, count = reduction.array.dtype, reduction.count_elements(cx)
    mean_dtype = _resolve_mean_dtype(cx, input_dtype, dtype, None)
    deviation_dtype = np.result_type(input_dtype, mean_dtype)
    if deviation_dtype.kind == "c" and input_dtype.kind != "c":
        raise LoweringError("a complex variance of real values", "omit `dtype`, and convert the result")
    total_dtype = _resolve_mean_dtype(cx, get_real_dtype(deviation_dtype), dtype, out)
    center = arrays.materialize_value(cx, _compute_mean(cx, reduction, mean_dtype, count), "_mean")

    def compute_squared_deviation(index: Index) -> Scalar:
        pair = [
            casts.cast_scalar(x, deviation_dtype)
            for x in (reduction.array.get_element(index), center.get_element(reduction.drop_reduced_axes(index)))
        ]
        return _compute_squared_magnitude(ufunc_scalar.compute_element(cx, "subtract", pair, deviation_dtype))

    degrees_of_freedom = (
        count
        if ddof is _ZERO
        else fold_op("max", fold_cast(count, F64) - casts.cast_scalar(to_number(cx, ddof), FLOAT64).real, 0)
    )
    squares = reduction.emit_loops(cx, "add", create_constant(0, total_dtype), compute_squared_deviation)
    return reduction.finalize_result(cx, _divide_by_count(cx, squares, degrees_of_freedom), keepdims, out)


@compiles("np.std", "a.std()")
def std(
    cx: Builder, a: Value, axis: Value | int = None, dtype: Value = None, out: Value = None, ddof: Value = _ZERO,
    keepdims: Value | bool = False,
) -> Value:  # fmt: skip
    return write_output(cx, ufuncs.apply_ufunc(cx, np.sqrt, var(cx, a, axis, dtype, out, ddof, keepdims)), out)


@compiles("np.average")
def average(
    cx: Builder, a: Value, axis: Value | int = None, weights: Value = None, *, keepdims: Value | bool = False
) -> Value:
    if weights is None:
        return mean(cx, a, axis, keepdims=keepdims)
    a, weights = arrays.to_array(cx, a), arrays.to_view(cx, weights)
    if a.dtype.kind in "biu":
        dtype = np.result_type(a.dtype, weights.dtype, FLOAT64)
    else:
        dtype = np.result_type(a.dtype, weights.dtype)
    if len(weights.shape) != len(a.shape):
        if len(weights.shape) != 1 or len(axes := create_reduction(cx, a, axis).axes) != 1:
            raise LoweringError("np.average with weights of another rank", "broadcast the weights first")
        arrays.check_same_extent(
            cx,
            weights.shape[0],
            a.shape[min(axes)],
            "the length of weights must equal the length of the specified axis",
        )
        weights = views.derive_view(
            weights,
            [views.get_axes(weights)[0] if k in axes else views.create_unit_axis(weights) for k in range(len(a.shape))],
        )
    else:
        arrays.check_same_shape(
            cx,
            a.shape,
            weights.shape,
            "weights must have the same shape as the input array",
            TypeError if axis is None else ValueError,
        )
    scale = reductions.lower_sum(cx, weights, axis, dtype, keepdims=keepdims)
    arrays.check_all_elements(
        cx,
        scale,
        lambda s: cx.emit_check(
            casts.get_truth_value(s), ZeroDivisionError, "Weights sum to zero, can't be normalized"
        ),
    )
    weighted = reductions.lower_sum(
        cx, ufuncs.apply_ufunc(cx, np.multiply, a, weights, dtype=dtype), axis, keepdims=keepdims
    )
    return ufuncs.apply_ufunc(cx, np.divide, weighted, scale)


@compiles("np.linalg.norm")
def norm(cx: Builder, x: Value, ord: Value = None, axis: Value | int = None, keepdims: Value | bool = False) -> Value:
    array = arrays.to_array(cx, x)
    array = arrays.convert_array(cx, array, _resolve_inexact_dtype(cx, array.dtype))
    reduction, norm_dtype = create_reduction(cx, array, axis), get_real_dtype(array.dtype)
    if isinstance(ord, Scalar) and ord.constant_value is None:
        cx.specialize_value(ord.real)
    order, rank = ord.constant_value if isinstance(ord, Scalar) else ord, len(reduction.axes)
    if (ord is None and (axis is None or rank in (1, 2))) or (order, rank) in ((2, 1), ("fro", 2)):
        squares = reduction.emit_loops(
            cx,
            "add",
            create_constant(0, norm_dtype),
            lambda index: _compute_squared_magnitude(array.get_element(index)),
        )
        return reduction.finalize_result(cx, ufuncs.apply_ufunc(cx, np.sqrt, squares), keepdims)
    if rank != 1 or not isinstance(order, int | float):
        raise LoweringError("np.linalg.norm with this `ord`", "write it with np.abs, sum and max")
    magnitudes = ufuncs.apply_ufunc(cx, np.absolute, array)
    if math.isinf(order):
        return (
            reductions.lower_max(cx, magnitudes, axis, None, keepdims, scalar_from_constant(0))
            if order > 0
            else reductions.lower_min(cx, magnitudes, axis, None, keepdims)
        )
    terms = ufuncs.apply_ufunc(cx, np.power if order else np.not_equal, magnitudes, scalar_from_constant(order))
    summed = reductions.lower_sum(cx, terms, axis, norm_dtype, keepdims=keepdims)
    return ufuncs.apply_ufunc(cx, np.power, summed, scalar_from_constant(1 / order)) if order else summed


@compiles("np.cov")
def cov(
    cx: Builder, m: Value, *, rowvar: Value | bool = True, bias: Value | bool = False, ddof: Value = None
) -> Operand:
    if ddof is not None and not (isinstance(ddof, Scalar) and ddof.dtype == INT64):
        raise LoweringError("np.cov with a ddof that is not an int", "convert it with int()")
    data = arrays.to_view(cx, m)
    if len(data.shape) > 2:
        cx.emit_raise(ValueError, "m has more than 2 dimensions")
    is_transposed, data = len(data.shape) == 2 and not to_flag(cx, rowvar), reshape.atleast_2d(cx, data)
    data = reshape.reverse_axes(cx, data) if is_transposed else data
    if cx.facts.decide_condition(lt(0, data.shape[0]), required=True) is not True:
        raise LoweringError("np.cov with zero variables", "test for the empty array first")
    dtype = np.result_type(data.dtype, FLOAT64)
    centered = arrays.to_view(
        cx, ufuncs.apply_ufunc(cx, np.subtract, data, mean(cx, data, 1, dtype, keepdims=True), dtype=dtype)
    )
    correction = const(0 if to_flag(cx, bias) else 1) if ddof is None else to_index(cx, ddof)
    scale = Scalar(fold_op("div", 1, fold_cast(fold_op("max", data.shape[1] - correction, 0), F64)), FLOAT64)
    products = linalg_products.matmul(cx, centered, elementwise.conjugate(cx, reshape.transpose(cx, centered)))
    return reshape.squeeze(cx, ufuncs.apply_ufunc(cx, np.multiply, products, scale))


@compiles("np.corrcoef")
def corrcoef(cx: Builder, x: Value, *, rowvar: Value | bool = True) -> Value:
    covariance = cov(cx, x, rowvar=rowvar)
    if covariance.dtype.kind == "c" or not covariance.shape:
        raise LoweringError("np.corrcoef of one variable, or of complex ones", "use np.cov")
    deviations = arrays.to_view(cx, ufuncs.apply_ufunc(cx, np.sqrt, reshape.diagonal(cx, covariance)))
    scaled = ufuncs.apply_ufunc(
        cx, np.divide, ufuncs.apply_ufunc(cx, np.divide, covariance, reshape.expand_dims(cx, deviations, 1)), deviations
    )
    return elementwise.clip(cx, scaled, scalar_from_constant(-1), scalar_from_constant(1))


def _resolve_weights(cx: Builder, values: Array, weights: Value) -> Array:
    """Return `weights` as an array with the shape of `values`, or an array of ones if `weights` is None."""
    if weights is None:
        return LazyArray(INT64, values.shape, create_constant(1, INT64).get_element)
    weight_array = arrays.to_array(cx, weights)
    arrays.check_same_shape(cx, weight_array.shape, values.shape, "weights must have the same shape as the input array")
    return weight_array


@compiles("np.bincount")
def bincount(cx: Builder, x: Value, /, weights: Value = None, minlength: Value = _ZERO) -> Value:
    keys = arrays.to_view(cx, x)
    if len(keys.shape) != 1 or not np.can_cast(keys.dtype, INT64):
        raise LoweringError("np.bincount of anything but a 1-D array of integers", "use ravel and astype(np.int64)")
    weight_array = _resolve_weights(cx, keys, weights)
    (min_length,) = arrays.check_nonnegative_shape(cx, [to_index(cx, minlength)])
    if weight_array.dtype.kind == "c":
        cx.emit_raise(
            TypeError, f"cannot cast weights from {weight_array.dtype} to float64 according to the rule 'safe'"
        )
    wide_keys = arrays.convert_array(cx, keys, INT64)
    low, high = (
        to_number(cx, lower_extremum(cx, wide_keys, initial=scalar_from_constant(start))).real
        for lower_extremum, start in ((reductions.lower_min, 0), (reductions.lower_max, -1))
    )
    cx.emit_check(le(0, low), ValueError, "the values of np.bincount must not be negative")
    cx.emit_check(lt(high, 2**48), MemoryError, "too many bins")
    length = cx.emit_temporary(fold_op("max", fold_cast(high, INT) + 1, min_length), "_n")
    counts = ReductionAccumulator(cx, (length,), create_constant(0, INT64 if weights is None else FLOAT64), "_bins")
    with cx.emit_loop_nest(keys.shape) as index:
        counts.emit_update([fold_cast(keys.get_element(index).real, INT)], "add", weight_array.get_element(index))
    return counts.result


@compiles("np.histogram")
def histogram(cx: Builder, a: Value, bins: Value | int = 10, range: Value = None, *, weights: Value = None) -> Value:
    """Support uniform bins only. Estimate each bin index, then correct it by comparing with the rounded edges."""
    values = arrays.to_view(cx, a)
    if not isinstance(bins, int | Scalar) or values.dtype.kind in "bc" or values.dtype == np.float32:
        raise LoweringError(
            "np.histogram with explicit bin edges, or of float32 values", "pass a number of bins, and float64 values"
        )
    count = cx.capture_value(const(bins) if isinstance(bins, int) else to_index(cx, bins), "_n")
    cx.emit_check(lt(0, count), ValueError, "`bins` must be positive, when an integer")
    weight_array, reals = _resolve_weights(cx, values, weights), arrays.convert_array(cx, values, FLOAT64)
    if weight_array.dtype.kind == "b":
        raise LoweringError("np.histogram with bool weights", "convert them with astype")
    first, last = _compute_histogram_range(cx, reals, range)
    edges = arrays.to_view(
        cx, creation.linspace(cx, Scalar(first, FLOAT64), Scalar(last, FLOAT64), to_python_int(count + 1))
    )

    def get_edge(position: Expr) -> Expr:
        return edges.get_element([position]).real

    with cx.emit_loop_nest((count,)) as (position,):
        cx.emit_check(lt(get_edge(position), get_edge(position + 1)), ValueError, "Too many bins for data range.")
    counts = ReductionAccumulator(cx, (count,), create_constant(0, weight_array.dtype), "_bins")
    prescale = cx.emit_temporary(select(lt(last - first, 1e-200), const(1e200, F64), const(1, F64)))
    scale = cx.emit_temporary(fold_op("div", fold_cast(count, F64), (last - first) * prescale), "_scale")
    with cx.emit_loop_nest(values.shape) as index:
        value = reals.get_element(index).real
        with cx.emit_if(TRUE if range is None else logical_and(le(first, value), le(value, last))):
            estimated_bin = cx.emit_temporary(
                fold_op("max", fold_op("min", fold_cast((value - first) * prescale * scale, INT), count - 1), 0), "_bin"
            )
            is_above = logical_and(le(get_edge(estimated_bin + 1), value), ne(estimated_bin, count - 1))
            counts.emit_update(
                [
                    cx.emit_temporary(
                        estimated_bin + fold_cast(is_above, INT) - fold_cast(lt(value, get_edge(estimated_bin)), INT),
                        "_bin",
                    )
                ],
                "add",
                weight_array.get_element(index),
            )
    return counts.result, edges


def _compute_histogram_range(cx: Builder, values: Array, requested_range: Value) -> tuple[Expr, Expr]:
    """Return the first and last bin edges, from `requested_range` or else from the extrema of `values`."""
    if requested_range is None:
        is_nonempty = logical_and(*(lt(0, extent) for extent in values.shape))
        ends = ((reductions.lower_min, math.inf, 0), (reductions.lower_max, -math.inf, 1))
        low, high = (
            select(
                is_nonempty, to_number(cx, end(cx, values, initial=scalar_from_constant(start))).real, const(empty, F64)
            )
            for end, start, empty in ends
        )
    else:
        low, high = (
            casts.cast_scalar(to_number(cx, end), FLOAT64).real for end in unpack_items(cx, requested_range, 2)
        )
    is_valid = logical_and(fold_op("isfinite", low), fold_op("isfinite", high), le(low, high))
    cx.emit_check(is_valid, ValueError, "the range of a histogram must be finite, with min <= max")
    margin = select(eq(low, high), const(0.5, F64), const(0, F64))
    return cx.emit_temporary(low - margin, "_first"), cx.emit_temporary(high + margin, "_last")
