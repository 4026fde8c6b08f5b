"""Reductions and scans."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from polyopt.frontend.python.library import elementwise
from polyopt.frontend.python.library.arguments import (
    OMITTED,
    resolve_array_and_axis,
    to_axes,
    to_axis,
    to_dtype,
    to_flag,
    to_int,
    to_number,
    unpack_output,
    write_output,
)
from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import arrays, casts, memory_order, ufunc_scalar, ufuncs, views
from polyopt.frontend.python.semantics.python_numbers import call_at_compile_time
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
    Operand,
    Order,
    Scalar,
    Shape,
    Value,
    get_element_count,
    get_element_type,
    scalar_from_constant,
    scalar_from_parts,
    to_python_bool,
)
from polyopt.ir import I64, ONE, TRUE, ZERO, Expr, Load, Var, const
from polyopt.ir.builder import eq, fold_cast, le, logical_and, logical_not, logical_or, lt, ne, select
from polyopt.support.unpatched_modules import math, np

_IDENTITIES = {
    "add": 0, "multiply": 1, "logical_and": 1, "logical_or": 0, "logical_xor": 0,
    "bitwise_and": -1, "bitwise_or": 0, "bitwise_xor": 0,
}  # fmt: skip
_EXTREMA = ("minimum", "maximum", "fmin", "fmax")


class ReductionAccumulator:
    """The storage of a reduction's result: a new array, or scalar variables if the result has no axes."""

    def __init__(
        self, cx: Builder, shape: Shape, start: Scalar, name: str, order: Callable[[], Order] | None = None
    ) -> None:
        self.cx, self.dtype = cx, start.dtype
        self.result: Scalar | ArrayView
        if shape:
            self.result = arrays.copy_array(cx, LazyArray(start.dtype, shape, start.get_element, order), name)
        else:
            self.result = scalar_from_parts(
                [cx.create_variable(name, get_element_type(start.dtype)) for _ in start.parts], start.dtype
            )
            arrays.store_element(cx, self.get_lvalues(()), start, self.dtype)

    def get_lvalues(self, index: Index) -> list[Var | Load]:
        """Return the assignment targets of the element at `index`: one, or two for a complex element."""
        return [part for part in self.result.get_element(index).parts if isinstance(part, Var | Load)]

    def emit_update(self, index: Index, ufunc: str, value: Scalar) -> None:
        """Emit `result[index] = ufunc(result[index], value)`."""
        total = ufunc_scalar.compute_element(
            self.cx, ufunc, (self.result.get_element(index), casts.cast_scalar(value, self.dtype)), self.dtype
        )
        has_coupled_parts = self.dtype.kind == "c" and ufunc != "add"
        total = (
            casts.capture_scalar(self.cx, scalar_from_parts(list(map(self.cx.emit_temporary, total.parts)), self.dtype))
            if has_coupled_parts
            else total
        )
        arrays.store_element(
            self.cx, self.get_lvalues(index), total, self.dtype, allow_reassociation=not has_coupled_parts
        )


@dataclass(frozen=True)
class ArrayReduction:
    """A reduction over `axes` of `array`.

    If `mask` is set, only the elements that it selects are reduced. It covers leading axes, which are all in `axes`.
    """

    array: Array
    axes: frozenset[int]
    mask: Array | None = None
    is_c_ordered: bool = False
    """Whether the result is in C order. Otherwise its axes have the memory order of `array`."""

    def drop_reduced_axes(self, items: Index) -> tuple[Expr, ...]:
        """Return `items`, an index or a shape, without the entries of the reduced axes."""
        return tuple(item for axis, item in enumerate(items) if axis not in self.axes)

    def count_elements(self, cx: Builder) -> Expr:
        """Return the number of input elements per result element."""
        mask_rank = len(self.mask.shape) if self.mask else 0
        extents = [self.array.shape[axis] for axis in sorted(self.axes) if axis >= mask_rank]
        return get_element_count([arrays.count_true_elements(cx, self.mask), *extents] if self.mask else extents)

    def require_nonempty(self, cx: Builder, message: str) -> None:
        """Emit a check that raises ValueError with `message` if the reduction is over zero elements."""
        extents = [self.count_elements(cx)] if self.mask else [self.array.shape[axis] for axis in sorted(self.axes)]
        cx.emit_check(logical_and(*(lt(0, extent) for extent in extents)), ValueError, message)

    def emit_loops(
        self, cx: Builder, ufunc: str, start: Scalar, compute_term: Callable[[Index], Scalar] | None = None
    ) -> Scalar | ArrayView:
        """Emit the loop nest that reduces with `ufunc` from the initial value `start`, and return the result.

        `compute_term` maps an index to the value to reduce. The default is the element of `array`.
        """

        def compute_order() -> Order:
            return self.drop_reduced_axes(memory_order.compute_iterator_order(cx, [self.array], len(self.array.shape)))

        shape, name = self.drop_reduced_axes(self.array.shape), f"_{'sum' if ufunc == 'add' else ufunc}"
        accumulator = ReductionAccumulator(
            cx, shape, start, name, None if self.is_c_ordered or len(shape) < 2 else compute_order
        )
        axes = self._order_loops(cx, ufunc, start.dtype)
        with cx.emit_loop_nest([self.array.shape[axis] for axis in axes]) as loop_vars:
            index = tuple(loop_vars[axes.index(axis)] for axis in range(len(axes)))
            with cx.emit_if(self._get_mask_condition(index)):
                accumulator.emit_update(
                    self.drop_reduced_axes(index), ufunc, (compute_term or self.array.get_element)(index)
                )
        return accumulator.result

    def _order_loops(self, cx: Builder, ufunc: str, dtype: DType) -> tuple[int, ...]:
        """Return the axes from outermost to innermost. NumPy multiplies in memory order, which affects overflow."""
        shape = self.array.shape
        if ufunc != "multiply" or dtype.kind not in "fc" or len(self.axes) < 2 or self.mask:
            return tuple(range(len(shape)))
        axes = memory_order.get_permutation(shape, memory_order.compute_iterator_order(cx, [self.array], len(shape)))
        if axes is None:
            raise LoweringError("a product over axes whose strides depend on data", "multiply along one axis at a time")
        return axes

    def _get_mask_condition(self, index: Index) -> Expr:
        return self.mask.get_element(index[: len(self.mask.shape)]).real if self.mask else TRUE

    def materialize_input(self, cx: Builder) -> ArrayReduction:
        """Return this reduction with `array` stored in memory, so that two passes do not recompute it."""
        return replace(self, array=arrays.to_view(cx, self.array))

    def finalize_result(self, cx: Builder, result: Operand, keepdims: Value | bool, out: Value = None) -> Operand:
        """Apply the arguments `keepdims` and `out` to `result`."""
        if out is not None and not self.array.shape:
            raise LoweringError("a reduction of a number with out=", "assign the number instead")
        if to_flag(cx, keepdims) and self.array.shape:
            merged = range(1, len(self.mask.shape)) if self.mask else ()
            shape = [ONE if a in self.axes else n for a, n in enumerate(self.array.shape) if a not in merged]
            result = views.reshape_array(cx, arrays.to_array(cx, result), tuple(shape))
        return write_output(cx, result, out, casts=True)


def create_reduction(cx: Builder, a: Value, axis: Value | int) -> ArrayReduction:
    """Return the reduction of `a` over `axis`. A boolean-mask subscript whose axis is reduced is not compacted."""
    if axis is not None and type(axis) is not tuple and not isinstance(axis, int):
        axis = to_int(cx, axis, "an axis")
    if isinstance(a, MaskSelection):
        extra_mask_rank = len(a.mask.shape) - 1
        if 0 in (axes := to_axes(cx, axis, len(a.values.shape) - extra_mask_rank)):
            return ArrayReduction(
                a.values, frozenset([*range(extra_mask_rank), *(axis + extra_mask_rank for axis in axes)]), a.mask
            )
    array = arrays.to_array(cx, a)
    return ArrayReduction(array, frozenset(to_axes(cx, axis, len(array.shape))))


def _drop_scalar_axis(cx: Builder, a: Value, axis: Value | int) -> Value | int:
    """Return None if `a` is 0-D and `axis` is 0 or -1, which NumPy accepts. Return `axis` for other operands."""
    if getattr(a, "shape", None) == () and isinstance(axis, int | Scalar):
        to_axis(cx, axis, 1)
        return None
    return axis


def create_constant(number: complex, dtype: DType) -> Scalar:
    """Return `number` as a scalar of `dtype`."""
    return casts.cast_scalar(scalar_from_constant(number), dtype)


def resolve_accumulator_dtype(cx: Builder, ufunc: np.ufunc, input_dtype: DType, dtype: Value, out: Value) -> DType:
    """Return the dtype in which NumPy reduces `input_dtype` with `ufunc`, for the arguments `dtype` and `out`.

    NumPy casts partial results to the dtype of `out` whenever its buffer is full. That cast is unsupported unless it
    is safe or only rounds.
    """
    if ufunc.__name__ not in (*_IDENTITIES, *_EXTREMA):
        raise LoweringError(f"a reduction by np.{ufunc.__name__}", "write it as a loop")
    if out is not None and not isinstance(out, ArrayView | LazyArray):
        raise LoweringError("an output that is not an array", "assign the result instead")
    signature = (None if dtype is None else to_dtype(cx, dtype), None, None)
    operand_dtypes = (None if out is None else out.dtype, input_dtype, None)
    accumulator_dtype: DType = call_at_compile_time(
        cx, ufunc.resolve_dtypes, operand_dtypes, signature=signature, reduction=True, casting="unsafe"
    )[0]
    ufunc_scalar.check_supported(ufunc.__name__, [accumulator_dtype])
    if out is not None and not (
        np.can_cast(accumulator_dtype, out.dtype) or accumulator_dtype.kind == out.dtype.kind in "fc"
    ):
        raise LoweringError(
            f"a reduction in {accumulator_dtype} with an output of {out.dtype}", "assign the result instead"
        )
    return accumulator_dtype


def _get_identity(name: str, dtype: DType) -> Scalar:
    """Return the identity element of the ufunc `name` in `dtype`."""
    if name in _IDENTITIES:
        return create_constant(_IDENTITIES[name], dtype)
    if dtype.kind == "f":
        return create_constant({"minimum": math.inf, "maximum": -math.inf}.get(name, math.nan), dtype)
    element_type = get_element_type(dtype)
    type_min, type_max = element_type.limits
    return Scalar(const(type_max if "min" in name else type_min, element_type), dtype)


@compiles("ufunc.reduce")
def reduce(
    cx: Builder, ufunc: np.ufunc, array: Value, /, axis: Value | int = 0, dtype: Value = None, out: Value = None,
    keepdims: Value | bool = False, initial: Value = OMITTED,
) -> Operand:  # fmt: skip
    name, reduction = ufunc.__name__, create_reduction(cx, array, _drop_scalar_axis(cx, array, axis))
    out = unpack_output(out)
    accumulator_dtype = resolve_accumulator_dtype(cx, ufunc, reduction.array.dtype, dtype, out)
    if initial is None or (initial is OMITTED and name in _EXTREMA):
        reduction.require_nonempty(cx, f"zero-size array to reduction operation {name} which has no identity")
    start = (
        _get_identity(name, accumulator_dtype)
        if initial is None or initial is OMITTED
        else casts.capture_scalar(
            cx, casts.convert_for_store(cx, to_number(cx, initial, real=False), accumulator_dtype)
        )
    )
    return reduction.finalize_result(cx, reduction.emit_loops(cx, name, start), keepdims, out)


def _create_arithmetic_lowering(ufunc: np.ufunc) -> Callable[..., Operand]:
    def lower_call(
        cx: Builder, a: Value, axis: Value | int = None, dtype: Value = None, out: Value = None,
        keepdims: Value | bool = False, initial: Value = OMITTED,
    ) -> Operand:  # fmt: skip
        return reduce(cx, ufunc, a, axis, dtype, out, keepdims, initial)

    return lower_call


def _create_extremum_lowering(ufunc: np.ufunc) -> Callable[..., Operand]:
    def lower_call(
        cx: Builder,
        a: Value,
        axis: Value | int = None,
        out: Value = None,
        keepdims: Value | bool = False,
        initial: Value = OMITTED,
    ) -> Operand:
        return reduce(cx, ufunc, a, axis, None, out, keepdims, initial)

    return lower_call


def _create_logical_lowering(ufunc: np.ufunc) -> Callable[..., Operand]:
    def lower_call(
        cx: Builder, a: Value, axis: Value | int = None, out: Value = None, keepdims: Value | bool = False
    ) -> Operand:
        return reduce(cx, ufunc, a, axis, BOOLEAN, out, keepdims)

    return lower_call


lower_sum = compiles("np.sum", "a.sum()")(_create_arithmetic_lowering(np.add))
compiles("np.prod", "a.prod()")(_create_arithmetic_lowering(np.multiply))
lower_min = compiles("np.min", "np.amin", "a.min()")(_create_extremum_lowering(np.minimum))
lower_max = compiles("np.max", "np.amax", "a.max()")(_create_extremum_lowering(np.maximum))
compiles("np.nanmin")(_create_extremum_lowering(np.fmin))
compiles("np.nanmax")(_create_extremum_lowering(np.fmax))
compiles("np.any", "a.any()")(_create_logical_lowering(np.logical_or))
lower_all = compiles("np.all", "a.all()")(_create_logical_lowering(np.logical_and))


def compute_all(cx: Builder, a: NumericValue) -> Expr:
    """Emit `np.all(a)`, and return it as a condition."""
    return to_number(cx, lower_all(cx, a)).real


@compiles("np.count_nonzero")
def count_nonzero(cx: Builder, a: Value, axis: Value | int = None, *, keepdims: Value | bool = False) -> Value:
    return lower_sum(cx, elementwise.astype(cx, a, BOOLEAN), axis, keepdims=keepdims)


@compiles("np.nansum")
def nansum(
    cx: Builder, a: Value, axis: Value | int = None, dtype: Value = None, *, keepdims: Value | bool = False
) -> Value:
    a = arrays.to_array(cx, a)
    if a.dtype.kind not in "fc":
        return lower_sum(cx, a, axis, dtype, keepdims=keepdims)
    cleaned = elementwise.select_elements(cx, ufuncs.apply_ufunc(cx, np.isnan, a), create_constant(0, a.dtype), a)
    cleaned = memory_order.with_order(arrays.to_array(cx, cleaned), partial(memory_order.compute_copy_order, cx, a))
    return lower_sum(cx, cleaned, axis, dtype, keepdims=keepdims)


@compiles("np.ptp")
def ptp(cx: Builder, a: Value, axis: Value | int = None, *, keepdims: Value | bool = False) -> Value:
    a = arrays.to_view(cx, a)
    return ufuncs.apply_ufunc(
        cx, np.subtract, *(lower_extremum(cx, a, axis, keepdims=keepdims) for lower_extremum in (lower_max, lower_min))
    )


@compiles("np.allclose")
def allclose(cx: Builder, a: Value, b: Value, rtol: Value | float = 1e-5, atol: Value | float = 1e-8) -> Value:
    return to_python_bool(compute_all(cx, elementwise.isclose(cx, a, b, rtol, atol)))


@compiles("np.array_equal")
def array_equal(cx: Builder, a1: Value, a2: Value) -> Value:
    a, b = arrays.to_view(cx, a1), arrays.to_view(cx, a2)
    shape_condition = (
        logical_and(*map(eq, a.shape, b.shape, strict=True)) if len(a.shape) == len(b.shape) else logical_not(TRUE)
    )
    if (has_same_shape := cx.facts.decide_condition(shape_condition, required=True)) is None:
        raise LoweringError(
            "np.array_equal of arrays whose shapes depend on data", "compare the shapes, then (a == b).all()"
        )
    return (
        to_python_bool(compute_all(cx, ufuncs.apply_ufunc(cx, np.equal, a, b)))
        if has_same_shape
        else scalar_from_constant(False)
    )


def _create_arg_extremum_lowering(ufunc: np.ufunc) -> Callable[..., Value]:
    def lower_call(
        cx: Builder, a: Value, axis: Value | int = None, out: Value = None, *, keepdims: Value | bool = False
    ) -> Value:
        if out is not None and not (isinstance(out, ArrayView | LazyArray) and out.dtype == INT64):
            raise LoweringError(
                f"np.arg{ufunc.__name__[:3]} with an output that is not int64", "assign the result instead"
            )
        array = arrays.to_array(cx, a)
        ufunc_scalar.check_supported(ufunc.__name__, [array.dtype])
        axis = _drop_scalar_axis(cx, array, axis)
        reduction = create_reduction(cx, array, None if axis is None else to_axis(cx, axis, len(array.shape)))
        reduction.require_nonempty(cx, f"attempt to get arg{ufunc.__name__[:3]} of an empty sequence")
        search = _find_arg_extremum_along_axis if reduction.drop_reduced_axes(array.shape) else _find_flat_arg_extremum
        return reduction.finalize_result(cx, search(cx, reduction, ufunc.__name__), keepdims, out)

    return lower_call


def _find_flat_arg_extremum(cx: Builder, reduction: ArrayReduction, name: str) -> Scalar:
    """Emit one pass that finds the flat index of the first NaN, or else of the first extremum."""
    array = reduction.array
    best, best_index = (
        cx.create_variable("_best", get_element_type(array.dtype)),
        cx.create_variable("_best_index", I64),
    )
    cx.emit_assign(best, *casts.to_stored_parts(array.get_element([ZERO] * len(array.shape)), array.dtype))
    cx.emit_assign(best_index, const(0, I64))
    with cx.emit_loop_nest(array.shape) as index:
        (value,) = casts.to_stored_parts(array.get_element(index), array.dtype)
        no_better = le(value, best) if name == "maximum" else le(best, value)
        with cx.emit_if(logical_and(logical_not(no_better), eq(best, best) if best.type.is_float else TRUE)):
            cx.emit_assign(best, value)
            flat_index = sum(
                (i * stride for i, stride in zip(index, views.compute_dense_strides(array.shape, INT64), strict=True)),
                ZERO,
            )
            cx.emit_assign(best_index, fold_cast(flat_index, I64))
    return Scalar(best_index, INT64)


def _find_arg_extremum_along_axis(cx: Builder, reduction: ArrayReduction, name: str) -> Scalar | ArrayView:
    """Emit two reductions: the extremum, then the minimum index that holds it. NaN counts as the extremum."""
    reduction, (axis,) = reduction.materialize_input(cx), reduction.axes
    best = reduction.emit_loops(cx, name, _get_identity(name, reduction.array.dtype))
    no_index = _get_identity("minimum", INT64)

    def get_candidate_index(index: Index) -> Scalar:
        value, extremum = (
            reduction.array.get_element(index).real,
            best.get_element(reduction.drop_reduced_axes(index)).real,
        )
        is_match = logical_or(eq(value, extremum), ne(value, value)) if value.type.is_float else eq(value, extremum)
        return Scalar(select(is_match, fold_cast(index[axis], I64), no_index.real), INT64)

    return replace(reduction, is_c_ordered=True).emit_loops(cx, "minimum", no_index, get_candidate_index)


compiles("np.argmin", "a.argmin()")(_create_arg_extremum_lowering(np.minimum))
compiles("np.argmax", "a.argmax()")(_create_arg_extremum_lowering(np.maximum))


@compiles("ufunc.accumulate")
def accumulate(
    cx: Builder, ufunc: np.ufunc, array: Value, /, axis: Value | int = 0, dtype: Value = None, out: Value = None
) -> Value:
    source = arrays.to_array(cx, array)
    if not source.shape or (axis is None and len(source.shape) > 1):
        raise LoweringError("accumulate without exactly one axis", "pass an array and one of its axes")
    return _emit_scan(cx, ufunc, source, axis, dtype, unpack_output(out))


def _emit_scan(cx: Builder, ufunc: np.ufunc, a: Value, axis: Value | int, dtype: Value, out: Value) -> Value:
    """Emit the inclusive prefix scan of `a` with `ufunc` along `axis`."""
    array, axis_index = resolve_array_and_axis(cx, a, axis)
    accumulator_dtype = resolve_accumulator_dtype(cx, ufunc, array.dtype, dtype, out)
    order = memory_order.compute_iterator_order(cx, [array], len(array.shape))
    array, result = (
        arrays.convert_array(cx, array, accumulator_dtype),
        memory_order.allocate_array(cx, array.shape, accumulator_dtype, order, "_scan"),
    )
    cx.buffers.written.add(result.buffer)

    def shift_index(index: Index, offset: int) -> Index:
        return [*index[:axis_index], index[axis_index] + offset, *index[axis_index + 1 :]]

    def resize_scan_axis(length: Expr) -> Shape:
        return *array.shape[:axis_index], length, *array.shape[axis_index + 1 :]

    with cx.emit_loop_nest(resize_scan_axis(cx.build_min(ONE, array.shape[axis_index]))) as index:
        arrays.store_element(cx, result.get_lvalues(index), array.get_element(index), accumulator_dtype)
    with cx.emit_loop_nest(resize_scan_axis(array.shape[axis_index] - 1)) as index:
        value = ufunc_scalar.compute_element(
            cx, ufunc.__name__, (result.get_element(index), array.get_element(shift_index(index, 1))), accumulator_dtype
        )
        arrays.store_element(cx, result.get_lvalues(shift_index(index, 1)), value, accumulator_dtype)
    return write_output(cx, result, out, casts=True)


def _create_scan_lowering(ufunc: np.ufunc) -> Callable[..., Value]:
    def lower_call(cx: Builder, a: Value, axis: Value | int = None, dtype: Value = None, out: Value = None) -> Value:
        return _emit_scan(cx, ufunc, a, axis, dtype, out)

    return lower_call


compiles("np.cumsum", "a.cumsum()")(_create_scan_lowering(np.add))
compiles("np.cumprod", "a.cumprod()")(_create_scan_lowering(np.multiply))
