"""Elementwise functions."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from polyopt.frontend.python.library import creation, numpy_compat
from polyopt.frontend.python.library.arguments import (
    OMITTED,
    parse_dtype,
    parse_order,
    select_order,
    to_dtype,
    to_flag,
    to_int,
    to_number,
    unpack_output,
    write_output,
)
from polyopt.frontend.python.library.registry import LibraryFunction, compiles
from polyopt.frontend.python.semantics import (
    advanced_indexing,
    arrays,
    basic_indexing,
    casts,
    memory_order,
    python_numbers,
    sequences,
    ufunc_scalar,
    ufuncs,
    views,
)
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    BOOLEAN,
    FLOAT64,
    Array,
    ArrayView,
    LazyArray,
    MaskSelection,
    NumericValue,
    Operand,
    Order,
    Scalar,
    Shape,
    Value,
    get_element_type,
    get_real_dtype,
    is_python_scalar,
    scalar_from_constant,
    scalar_from_parts,
    to_python_int,
)
from polyopt.ir import const
from polyopt.ir.builder import eq, fold_cast, fold_op, le, logical_and, logical_or, select
from polyopt.support.unpatched_modules import np

SCIPY_SPECIAL_UFUNCS = ("erf", "erfc", "gamma", "gammaln", "expit", "ndtr")
"""The ufuncs of `scipy.special` that compile."""


def _create_ufunc_lowering(ufunc: np.ufunc) -> Callable[..., Value]:
    def lower_call(
        cx: Builder, *x: Value, out: Value = OMITTED, where: Value | bool = True, dtype: Value = None
    ) -> Value:
        if not ufunc.nin <= len(x) <= ufunc.nin + (1 if out is OMITTED else 0):
            cx.emit_raise(TypeError, f"{ufunc.__name__}() takes {ufunc.nin} operands and an output")
        operands, positional_outputs = list(x[: ufunc.nin]), x[ufunc.nin :]
        out = next(iter(positional_outputs), None) if out is OMITTED else unpack_output(out)
        loop_dtype = None if dtype is None else to_dtype(cx, dtype)
        if isinstance(where, bool):
            return write_output(cx, ufuncs.apply_ufunc(cx, ufunc, *operands, dtype=loop_dtype), out, broadcasts=True)
        if out is None:
            raise LoweringError("where= without out=", "use np.where")
        mask = _to_mask(cx, where)
        if ufunc is np.power:
            operands[1] = _mask_exponents(cx, operands[1], mask)
        return _write_where(cx, ufuncs.apply_ufunc(cx, ufunc, *operands, dtype=loop_dtype), out, mask)

    return lower_call


def _to_mask(cx: Builder, value: Value) -> Operand:
    """Convert `value`, the argument `where`, to an operand. NumPy casts numbers and lists to bool, but not arrays."""
    if isinstance(value, ArrayView | LazyArray | MaskSelection) and value.dtype != BOOLEAN:
        cx.emit_raise(TypeError, f"cannot cast where= from {value.dtype} to bool according to the rule 'safe'")
    return arrays.to_operand(cx, value)


def _mask_exponents(cx: Builder, exponents: Value, mask: Operand) -> Value:
    """Return `exponents` with 0 where `mask` is false, since a masked-out negative integer must not raise."""
    operand = arrays.to_operand(cx, exponents)
    if operand.dtype.kind != "i" or (isinstance(operand, Scalar) and cx.facts.try_assume(le(0, operand.real))):
        return operand
    if isinstance(operand, Scalar) and operand.is_python:
        raise LoweringError("np.power with where= and an int exponent that may be negative", "pass a float exponent")
    return select_elements(cx, mask, operand, scalar_from_constant(0))


def _write_where(cx: Builder, result: Value, out: Value, mask: Operand) -> ArrayView:
    """Store `result` in the elements of `out` where `mask` is true, and return `out`."""
    target = ufuncs.to_output_view(cx, out)
    source, mask = (
        arrays.broadcast_operand(cx, arrays.to_operand(cx, value), target.shape) for value in (result, mask)
    )
    arrays.begin_write(cx, target)
    ufuncs.check_output_cast(cx, source.dtype, target.dtype)
    advanced_indexing.store_masked(cx, target, source, mask)
    return target


for _name in sorted(set(ufunc_scalar.NAMES) - set(SCIPY_SPECIAL_UFUNCS)):
    compiles(f"np.{_name}")(_create_ufunc_lowering(getattr(np, _name)))


@cache
def find_scipy_special_function(ufunc: np.ufunc) -> LibraryFunction | None:
    """Return the lowering of `ufunc` if it is a supported ufunc of `scipy.special`, or None."""
    is_supported = (
        ufunc.__name__ in SCIPY_SPECIAL_UFUNCS
        and getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc
    )
    return LibraryFunction(f"scipy.special.{ufunc.__name__}", _create_ufunc_lowering(ufunc)) if is_supported else None


@compiles("ufunc.outer")
def outer(cx: Builder, ufunc: np.ufunc, a: Value, b: Value, /, *, out: Value = None) -> Value:
    out = unpack_output(out)
    if numpy_compat.has_weak_scalars_in_outer() and (isinstance(a, Scalar) or isinstance(b, Scalar)):
        return write_output(cx, ufuncs.apply_ufunc(cx, ufunc, a, b), out, broadcasts=True)
    left, right = arrays.to_view(cx, a), arrays.to_array(cx, b)
    expanded = views.derive_view(left, [*views.get_axes(left), *[views.create_unit_axis(left)] * len(right.shape)])
    return write_output(cx, ufuncs.apply_ufunc(cx, ufunc, expanded, right), out, broadcasts=True)


@compiles("ufunc.at")
def at(cx: Builder, ufunc: np.ufunc, a: Value, indices: Value, b: Value = None, /) -> None:
    if (b is None) != (ufunc.nin == 1):
        raise LoweringError(f"np.{ufunc.__name__}.at with the wrong number of operands", "pass one for each input")
    subscript = basic_indexing.apply_basic_indexing(cx, ufuncs.to_output_view(cx, a), indices)
    is_weak = isinstance(b, Scalar) and b.is_python and numpy_compat.has_weak_scalars_in_at()
    view, others = subscript.view, [] if b is None or is_weak else [arrays.to_array(cx, b)]
    arrays.begin_write(cx, view)
    target = (
        advanced_indexing.resolve_index_arrays(cx, subscript, is_store=True)
        if subscript.index_arrays
        else advanced_indexing.IndexedElements(view, view.shape, tuple)
    )
    sources = (
        [casts.capture_scalar(cx, b)]
        if isinstance(b, Scalar) and is_weak
        else [advanced_indexing.prepare_scatter_source(cx, target, other) for other in others]
    )
    target.emit_bounds_checks()
    result = ufuncs.apply_ufunc(cx, ufunc, target.to_lazy_array(), *sources)
    with cx.emit_loop_nest(target.shape) as index:
        arrays.store_element(cx, view.get_lvalues(target.map_index(index)), result.get_element(index), view.dtype)


def _convert_operands(cx: Builder, *values: Value) -> list[NumericValue]:
    return [value if isinstance(value, MaskSelection) else arrays.to_operand(cx, value) for value in values]


@compiles("np.where")
def where(cx: Builder, condition: Value, x: Value = OMITTED, y: Value = OMITTED, /) -> Value:
    if x is OMITTED:
        return nonzero(cx, condition)
    if y is OMITTED:
        cx.emit_raise(ValueError, "either both or neither of x and y should be given")
    return select_elements(cx, condition, x, y)


def select_elements(cx: Builder, condition: Value, x: Value, y: Value) -> Array | MaskSelection:
    """Return `np.where(condition, x, y)`."""
    condition, x, y = _convert_operands(cx, condition, x, y)
    dtype = casts.get_common_dtype(x, y)
    x, y = (casts.convert_operand(cx, arm, dtype) if isinstance(arm, Scalar) else arm for arm in (x, y))

    def select_element(test: Scalar, a: Scalar, b: Scalar) -> Scalar:
        arms = [casts.cast_scalar(arm, dtype).parts for arm in (a, b)]
        if arms[0][0].type != arms[1][0].type:
            arms = [casts.to_stored_parts(arm, dtype) for arm in (a, b)]
        return scalar_from_parts(
            [select(casts.get_truth_value(test), *pair) for pair in zip(*arms, strict=True)], dtype
        )

    result = arrays.apply_elementwise(cx, (condition, x, y), dtype, select_element)
    return arrays.to_array(cx, result) if isinstance(result, Scalar) else result


@compiles("np.nonzero", "a.nonzero()")
def nonzero(cx: Builder, a: Value) -> tuple[ArrayView, ...]:
    array = arrays.to_array(cx, a)
    if not array.shape:
        cx.emit_raise(ValueError, "Calling nonzero on 0d arrays is not allowed")
    return advanced_indexing.compute_nonzero_indices(cx, arrays.convert_array(cx, array, BOOLEAN), interleaved=True)


@compiles("np.flatnonzero")
def flatnonzero(cx: Builder, a: Value) -> ArrayView:
    return nonzero(cx, views.flatten_for_reading(cx, arrays.to_array(cx, a)))[0]


@compiles("np.clip")
def clip(
    cx: Builder, a: Value, a_min: Value = OMITTED, a_max: Value = OMITTED, out: Value = None, *,
    min: Value = OMITTED, max: Value = OMITTED,
) -> Value:  # fmt: skip
    if a_min is OMITTED and a_max is OMITTED:
        return clip_method(cx, a, None if min is OMITTED else min, None if max is OMITTED else max, out)
    if a_min is OMITTED or a_max is OMITTED:
        cx.emit_raise(
            TypeError, f"clip() missing 1 required positional argument: '{'a_min' if a_min is OMITTED else 'a_max'}'"
        )
    if min is not OMITTED or max is not OMITTED:
        cx.emit_raise(
            ValueError, "Passing `min` or `max` keyword argument when `a_min` and `a_max` are provided is forbidden."
        )
    return clip_method(cx, a, a_min, a_max, out)


@compiles("a.clip()")
def clip_method(cx: Builder, a: Value, min: Value = None, max: Value = None, out: Value = None) -> Value:
    (source,) = _convert_operands(cx, a)
    if out is not None and isinstance(source, Scalar):
        raise LoweringError("np.clip of a number with out=", "assign the result instead")
    result = casts.cast_scalar(source, source.dtype) if isinstance(source, Scalar) else source
    limits = [
        (ufunc, _convert_operands(cx, limit)[0])
        for ufunc, limit in ((np.maximum, min), (np.minimum, max))
        if limit is not None
    ]
    operands = [result, *(limit for _, limit in limits)]
    dtype, input_dtype = casts.get_common_dtype(*operands), result.dtype
    for ufunc, limit in limits:
        if input_dtype.kind in "iu" and isinstance(limit, Scalar) and limit.type is int:
            type_min, type_max = get_element_type(input_dtype).limits
            clamped = (
                fold_op("max", limit.real, type_min) if ufunc is np.maximum else fold_op("min", limit.real, type_max)
            )
            limit = to_python_int(clamped) if type_max < 2**63 or ufunc is np.maximum else limit
        result = ufuncs.apply_ufunc(cx, ufunc, result, limit, dtype=dtype)
    if not limits:
        result = ufuncs.apply_ufunc(cx, np.positive, result)
    elif isinstance(result, LazyArray):
        result = replace(result, compute_order=partial(_compute_ufunc_order, cx, operands, result.shape))
    return write_output(cx, result, unpack_output(out), broadcasts=True)


def _compute_ufunc_order(cx: Builder, operands: Sequence[Value], shape: Shape) -> Order:
    """Return the memory order of the result of a single ufunc call on `operands`, which broadcast to `shape`."""
    array_operands = [arrays.to_operand(cx, operand) for operand in operands if not isinstance(operand, Scalar)]
    return memory_order.compute_iterator_order(
        cx, [arrays.broadcast_operand(cx, operand, shape) for operand in array_operands], len(shape)
    )


@compiles("np.astype")
def astype_function(cx: Builder, x: Value, dtype: Value, /, *, copy: Value | bool = True) -> Value:
    if not isinstance(x, ArrayView | LazyArray | MaskSelection | Scalar) or is_python_scalar(x):
        raise LoweringError("np.astype of anything but an array or a NumPy scalar", "use np.array")
    return astype(cx, x, dtype, copy=copy)


@compiles("a.astype()")
def astype(cx: Builder, a: Value, dtype: Value, order: Value = "K", *, copy: Value | bool = True) -> Value:
    target_dtype, letter, must_copy = parse_dtype(cx, dtype, FLOAT64), parse_order(order, "K"), to_flag(cx, copy)
    if isinstance(a, Scalar) or (isinstance(a, MaskSelection) and len(a.values.shape) == len(a.mask.shape)):
        return map_elements(cx, a, target_dtype, lambda value: casts.cast_scalar(value, target_dtype))
    source = arrays.to_array(cx, a)
    if letter == "A" and not must_copy:
        must_copy = not any(views.has_layout(cx, source, is_fortran=flag) for flag in (False, True))
    return creation.convert_array(cx, source, target_dtype, letter, must_copy or None)


def map_elements(
    cx: Builder, a: Value, dtype: np.dtype[np.generic], compute_element: Callable[[Scalar], Scalar]
) -> NumericValue:
    """Apply `compute_element` to each element of `a`. Unlike a ufunc, return a 0-D array for a 0-D array."""
    result = arrays.apply_elementwise(cx, (a,), dtype, compute_element)
    if not isinstance(a, ArrayView | LazyArray):
        return result
    return memory_order.with_order(arrays.to_array(cx, result), partial(memory_order.compute_copy_order, cx, a))


def _get_complex_part(cx: Builder, a: Value, part: int) -> NumericValue:
    """Return the real part of `a` if `part` is 0, and the imaginary part if it is 1."""
    (a,) = _convert_operands(cx, a)
    if isinstance(a, Scalar) and a.is_python:
        number = a if a.dtype.kind != "b" else python_numbers.apply_python_operator(cx, "positive", a)
        return Scalar((*number.parts, const(0, number.real.type))[part], get_real_dtype(number.dtype), is_python=True)
    dtype = get_real_dtype(a.dtype)
    if a.dtype.kind != "c":
        return _create_zero_imaginary_part(cx, a) if part else a
    if isinstance(a, ArrayView):
        return views.get_complex_component(a, part)
    result = map_elements(cx, a, dtype, lambda z: Scalar(z.parts[part], dtype))
    return replace(result, is_component=True) if isinstance(result, LazyArray) else result


def _create_zero_imaginary_part(cx: Builder, a: NumericValue) -> Scalar | ArrayView:
    """Return the imaginary part of the real operand `a`. An array result is read-only."""
    zero = Scalar(const(0, get_element_type(a.dtype)), a.dtype)
    if isinstance(a, Scalar):
        return zero
    array = arrays.to_array(cx, a)
    zeros = LazyArray(a.dtype, array.shape, zero.get_element, select_order(cx, "A", len(array.shape), array))
    return replace(arrays.copy_array(cx, zeros), writable=False)


@compiles("np.real", "a.real")
def real(cx: Builder, val: Value) -> NumericValue:
    return _get_complex_part(cx, val, 0)


@compiles("np.imag", "a.imag")
def imag(cx: Builder, val: Value) -> NumericValue:
    return _get_complex_part(cx, val, 1)


@compiles("a.conj()", "a.conjugate()")
def conjugate(cx: Builder, a: NumericValue) -> NumericValue:
    if a.dtype.kind != "c":
        return a
    result = ufuncs.apply_ufunc(cx, np.conjugate, a)
    return replace(result, is_python=True) if isinstance(result, Scalar) and is_python_scalar(a) else result


@compiles("np.angle")
def angle(cx: Builder, z: Value) -> Value:
    z = arrays.materialize_value(cx, arrays.to_operand(cx, z))
    if z.dtype.kind != "c":
        return ufuncs.apply_ufunc(cx, np.arctan2, scalar_from_constant(0), z)
    return ufuncs.apply_ufunc(cx, np.arctan2, imag(cx, z), real(cx, z))


@compiles("np.round", "np.around", "a.round()")
def round_(cx: Builder, a: Value, decimals: Value | int = 0, out: Value = None) -> Value:
    (a,), digit_count = _convert_operands(cx, a), to_int(cx, decimals, "a number of decimals")
    if out is not None and not (isinstance(out, ArrayView | LazyArray) and out.dtype == a.dtype and _has_axes(a)):
        raise LoweringError(
            "np.round of a number with out=, or with an output of another dtype", "assign the result instead"
        )
    if a.dtype.kind in "iu" and digit_count >= 0:
        return write_output(
            cx,
            map_elements(cx, a, a.dtype, lambda x: casts.cast_scalar(x, a.dtype))
            if _has_axes(a)
            else ufuncs.apply_ufunc(cx, np.positive, a),
            out,
            broadcasts=True,
        )
    if not digit_count:
        result = ufuncs.apply_ufunc(cx, np.rint, a)
    elif a.dtype.kind != "f" or abs(digit_count) > 22:
        raise LoweringError(
            f"rounding {a.dtype} values to {digit_count} decimals", "scale, use np.rint, and scale back"
        )
    else:
        scale_ufunc, unscale_ufunc = (np.multiply, np.divide) if digit_count > 0 else (np.divide, np.multiply)
        scale = scalar_from_constant(10.0 ** abs(digit_count))
        result = ufuncs.apply_ufunc(
            cx, unscale_ufunc, ufuncs.apply_ufunc(cx, np.rint, ufuncs.apply_ufunc(cx, scale_ufunc, a, scale)), scale
        )
    if isinstance(result, LazyArray) and isinstance(a, Array) and (digit_count or a.dtype.kind == "c"):
        result = replace(result, compute_order=select_order(cx, "K" if a.dtype.kind == "c" else "A", len(a.shape), a))
    return write_output(cx, result, out, broadcasts=True)


def _has_axes(a: NumericValue) -> bool:
    return isinstance(a, MaskSelection) or bool(a.shape)


@compiles("divmod")
def divmod_(cx: Builder, x: Value, y: Value, /) -> tuple[Value, Value]:
    x, y = arrays.materialize_value(cx, (x, y))
    return ufuncs.apply_operator(cx, "floor_divide", x, y), ufuncs.apply_operator(cx, "remainder", x, y)


@compiles("np.divmod")
def apply_divmod(cx: Builder, x1: Value, x2: Value, /) -> tuple[Value, Value]:
    x1, x2 = arrays.materialize_value(cx, (x1, x2))
    return ufuncs.apply_ufunc(cx, np.floor_divide, x1, x2), ufuncs.apply_ufunc(cx, np.remainder, x1, x2)


@compiles("np.isclose")
def isclose(cx: Builder, a: Value, b: Value, rtol: Value | float = 1e-5, atol: Value | float = 1e-8) -> NumericValue:
    a, b, rtol, atol = _convert_operands(
        cx, a, b, *(scalar_from_constant(x) if isinstance(x, int | float) else x for x in (rtol, atol))
    )
    if "c" in (rtol.dtype.kind, atol.dtype.kind):
        raise LoweringError("np.isclose with a complex tolerance", "pass real numbers for rtol and atol")
    inexact_key = b.type(0) * 1.0 if isinstance(b, Scalar) and b.is_python else np.result_type(b.dtype, 1.0)
    dtype = np.result_type(casts.get_promotion_key(a), inexact_key)
    magnitude_dtype = get_real_dtype(dtype)

    def compare_elements(x: Scalar, y: Scalar, relative: Scalar, absolute: Scalar) -> Scalar:
        pair = casts.cast_scalar(x, dtype), casts.cast_scalar(y, dtype)
        distance, scale = (
            ufunc_scalar.compute_element(cx, "absolute", [z], magnitude_dtype).real
            for z in (ufunc_scalar.compute_element(cx, "subtract", pair, dtype), pair[1])
        )
        is_within_tolerance = le(
            distance, fold_cast(absolute.real, distance.type) + fold_cast(relative.real, distance.type) * scale
        )
        return Scalar(
            logical_or(
                logical_and(is_within_tolerance, fold_op("isfinite", scale)),
                logical_and(*map(eq, pair[0].parts, pair[1].parts, strict=True)),
            ),
            BOOLEAN,
        )

    return arrays.apply_elementwise(cx, (a, b, rtol, atol), BOOLEAN, compare_elements)


@compiles("np.nan_to_num")
def nan_to_num(cx: Builder, x: Value, *, nan: Value = scalar_from_constant(0.0)) -> Value:  # noqa: B008
    (x,) = _convert_operands(cx, x)
    x = x if isinstance(x, MaskSelection) or x.shape else x.get_element(())
    if x.dtype.kind not in "fc":
        return map_elements(cx, x, x.dtype, lambda value: casts.cast_scalar(value, x.dtype))
    largest, (fill, *_) = (
        float(np.finfo(x.dtype).max),
        casts.to_stored_parts(casts.capture_scalar(cx, to_number(cx, nan)), x.dtype),
    )

    def replace_nonfinite(value: Scalar) -> Scalar:
        parts = [
            select(fold_op("isnan", p), fill, fold_op("max", fold_op("min", p, largest), -largest)) for p in value.parts
        ]
        return scalar_from_parts(parts, x.dtype)

    return map_elements(cx, x, x.dtype, replace_nonfinite)


@compiles("np.sinc")
def sinc(cx: Builder, x: Value) -> Value:
    y = arrays.materialize_value(cx, ufuncs.apply_ufunc(cx, np.multiply, scalar_from_constant(np.pi), x))
    y = arrays.materialize_value(cx, select_elements(cx, y, y, scalar_from_constant(np.finfo(y.dtype).eps)))
    return ufuncs.apply_ufunc(cx, np.divide, ufuncs.apply_ufunc(cx, np.sin, y), y)


@compiles("np.polyval")
def polyval(cx: Builder, p: Value, x: Value) -> Value:
    coefficients, x = sequences.unpack_items(cx, arrays.to_view(cx, p)), arrays.to_view(cx, x)
    result = map_elements(cx, x, x.dtype, lambda _: casts.cast_scalar(scalar_from_constant(0), x.dtype))
    for coefficient in coefficients:
        result = ufuncs.apply_ufunc(cx, np.add, ufuncs.apply_ufunc(cx, np.multiply, result, x), coefficient)
    return result


@compiles("np.copyto")
def copyto(cx: Builder, dst: Value, src: Value, *, where: Value | bool = True) -> None:
    if not isinstance(dst, ArrayView | LazyArray):
        cx.emit_raise(TypeError, "copyto() argument 1 must be a numpy.ndarray")
    if isinstance(src, Scalar) and src.is_python and np.result_type(src.type(0), dst.dtype) == dst.dtype:
        src = casts.convert_operand(cx, src, dst.dtype)
    target, source = arrays.to_view(cx, dst), arrays.to_operand(cx, src)
    arrays.begin_write(cx, target)
    if not np.can_cast(source.dtype, target.dtype, "same_kind"):
        cx.emit_raise(TypeError, f"cannot cast {source.dtype} to {target.dtype} according to the rule 'same_kind'")
    if isinstance(where, bool):
        arrays.store_array(cx, target, source)
    else:
        _write_where(cx, arrays.broadcast_source(cx, source, target.shape), target, _to_mask(cx, where))
