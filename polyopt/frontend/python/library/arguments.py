"""Parse the arguments that many NumPy functions share: `dtype`, `axis`, `shape`, `order` and `out`."""

from collections.abc import Callable
from functools import partial

from polyopt.frontend.python.semantics import arrays, basic_indexing, memory_order, sequences, ufuncs, views
from polyopt.frontend.python.semantics import casts as casts_module
from polyopt.frontend.python.semantics.python_numbers import call_at_compile_time
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    Array,
    ArrayView,
    DType,
    LazyArray,
    NumberUnion,
    NumericValue,
    Order,
    Scalar,
    Shape,
    Value,
    describe_value,
    get_element_type,
)
from polyopt.ir import Expr
from polyopt.support.unpatched_modules import np

OMITTED: Value = sentinel("OMITTED")
"""The default of a parameter for which NumPy distinguishes None from no argument."""


def to_dtype(cx: Builder, value: Value) -> DType:
    """Convert `value`, which must be a dtype, a type or a string, to a dtype."""
    if not isinstance(value, np.dtype | type | str):
        raise LoweringError(f"{describe_value(value)} as a dtype", "write the dtype as np.float64, or as a.dtype")
    dtype: DType = call_at_compile_time(cx, np.dtype, value)
    return dtype


def parse_dtype(cx: Builder, value: Value, default: DType) -> DType:
    """Return the dtype that `value` names, or `default` if `value` is None. Reject dtypes that the IR lacks."""
    get_element_type(dtype := default if value is None else to_dtype(cx, value))
    return dtype


def to_number(cx: Builder, x: Value, *, real: bool = True) -> Scalar:
    """Convert `x`, a number or a 0-D array, to a scalar. If `real` is true, a Python complex raises TypeError."""
    x = arrays.to_operand(cx, x) if isinstance(x, NumberUnion) else x
    if isinstance(x, ArrayView | LazyArray) and not x.shape:
        x = x.get_element(())
    if not isinstance(x, Scalar):
        raise LoweringError(
            f"{describe_value(x)} where a scalar is required", "index one element, or use the NumPy function"
        )
    if real and x.type is complex:
        cx.emit_raise(TypeError, "must be a real number, not complex")
    return x


def to_int(cx: Builder, value: Value | int, description: str) -> int:
    """Return `value` as a compile-time integer. `description` names the argument in diagnostics."""
    return value if isinstance(value, int) else cx.resolve_constant(basic_indexing.to_index(cx, value), description)


def to_flag(cx: Builder, value: Value | bool) -> bool:
    """Return the truth value of `value`, which must be decidable at compile time."""
    if isinstance(value, bool):
        return value
    if value is None:
        raise LoweringError("None for a boolean parameter", "pass False")
    if (
        not isinstance(value, Scalar)
        or (flag := cx.facts.decide_condition(casts_module.get_truth_value(value), required=True)) is None
    ):
        raise LoweringError("a boolean parameter that is computed at run time", "make it a constant or an argument")
    return flag


def to_extents(cx: Builder, value: Value) -> list[Expr]:
    """Convert `value`, an integer or a sequence of integers, to a list of index expressions."""
    is_scalar = isinstance(value, Scalar) or (isinstance(value, ArrayView | LazyArray) and not value.shape)
    return [
        basic_indexing.to_index(cx, item) for item in ((value,) if is_scalar else sequences.unpack_items(cx, value))
    ]


def require_integers(*values: Value) -> None:
    """Reject non-integer `values` as unsupported, for parameters that NumPy converts instead of raising an error."""
    for value in values:
        if isinstance(value, tuple) and value:
            require_integers(*value)
        elif value is not None and not (isinstance(value, Scalar | ArrayView | LazyArray) and value.dtype.kind in "iu"):
            raise LoweringError(f"{describe_value(value)} where integers are expected", "convert it with int()")


def to_shape(cx: Builder, value: Value) -> Shape:
    """Convert `value` to a shape, and check that its extents are nonnegative."""
    return arrays.check_nonnegative_shape(cx, to_extents(cx, value))


def to_axis(cx: Builder, value: Value | int, rank: int) -> int:
    """Return `value` as a nonnegative axis index of an array with `rank` axes."""
    axis: int = call_at_compile_time(cx, np.lib.array_utils.normalize_axis_index, to_int(cx, value, "an axis"), rank)
    return axis


def resolve_array_and_axis(cx: Builder, a: Value, axis: Value | int) -> tuple[Array, int]:
    """Return `a` as an array and `axis` as its axis index. Flatten `a` if it is 0-D or `axis` is None."""
    array = arrays.to_array(cx, a)
    array = array if array.shape and axis is not None else views.flatten_for_reading(cx, array)
    return array, 0 if axis is None else to_axis(cx, axis, len(array.shape))


def to_axes(cx: Builder, value: Value | int, rank: int) -> tuple[int, ...]:
    """Return the distinct axis indices in `value`, in argument order. None selects all `rank` axes."""
    if value is None:
        return tuple(range(rank))
    raw_axes = (
        [value] if isinstance(value, int) else [cx.resolve_constant(axis, "an axis") for axis in to_extents(cx, value)]
    )
    axes: tuple[int, ...] = call_at_compile_time(cx, np.lib.array_utils.normalize_axis_tuple, raw_axes, rank)
    return axes


def parse_order(order: Value, default: str, allowed: str = "CFAK") -> str:
    """Return `order` as an uppercase letter, which must be in `allowed`. Return `default` if `order` is None."""
    if order is None:
        return default
    if not isinstance(order, str) or order.upper() not in list(allowed):
        raise LoweringError(f"order={order!r}", f"use one of {', '.join(map(repr, allowed))}")
    return order.upper()


def select_order(cx: Builder, letter: str, rank: int, prototype: Array | None = None) -> Callable[[], Order]:
    """Return a callback that computes the memory order of a new array with `rank` axes.

    The values "A" and "K" of `letter` refer to the memory order of `prototype`.
    """
    if letter in "CF":
        return partial(memory_order.get_fortran_order if letter == "F" else memory_order.get_c_order, rank)
    assert prototype is not None
    return partial(views.compute_any_order if letter == "A" else memory_order.compute_copy_order, cx, prototype)


def unpack_output(out: Value) -> Value:
    """Return the array in the ufunc argument `out`, which may be a one-item tuple."""
    return out[0] if type(out) is tuple and len(out) == 1 else out


def write_output[Result: NumericValue](
    cx: Builder, result: Result, out: Value, *, broadcasts: bool = False, casts: bool = False
) -> Result | ArrayView:
    """Store `result` in `out` and return `out`. Return `result` if `out` is None.

    `broadcasts` lets `result` broadcast to the shape of `out`, which only elementwise functions allow.
    `casts` allows conversions that violate the "same_kind" casting rule.
    """
    if out is None:
        return result
    target = ufuncs.to_output_view(cx, out)
    if not broadcasts:
        arrays.check_same_shape(cx, arrays.to_operand(cx, result).shape, target.shape, "the output has the wrong shape")
    source = arrays.convert_array(cx, arrays.to_array(cx, result), target.dtype) if casts else result
    return ufuncs.store_output(cx, source, target)
