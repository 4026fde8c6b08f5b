"""Operators and ufuncs on numbers and arrays. NumPy's `resolve_dtypes` selects the inner loop and its dtypes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, overload

from polyopt.analysis.interval import is_subinterval
from polyopt.frontend.python.semantics import arrays, casts, python_numbers, ufunc_scalar, unions
from polyopt.frontend.python.semantics.union_dispatch import apply_by_case
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import (
    LoweringError,
    TypeSplitRequired,
    UnreachableCode,
    create_casting_error,
)
from polyopt.frontend.python.symbolic.values import (
    BOOLEAN,
    INT64,
    ArrayView,
    CountedSequence,
    DType,
    LazyArray,
    MaskSelection,
    NumberUnion,
    NumericValue,
    Operand,
    Scalar,
    Value,
    describe_value,
    get_element_type,
    is_python_scalar,
    reject_overloaded_operators,
    scalar_from_parts,
    to_python_bool,
)
from polyopt.ir import INT, U64, Const, Var
from polyopt.ir.builder import fold_cast, le, logical_and
from polyopt.support.unpatched_modules import np

_MODULAR_OPERATORS = ("add", "subtract", "multiply", "negative", "invert", "bitwise_and", "bitwise_or", "bitwise_xor")
"""The operators that commute with casts between integer types."""


@overload
def apply_operator(cx: Builder, name: str, *values: AnyNumber) -> AnyNumber: ...
@overload
def apply_operator(cx: Builder, name: str, *values: Value) -> NumericValue | NumberUnion: ...
def apply_operator(cx: Builder, name: str, *values: Value) -> NumericValue | NumberUnion:
    """Apply the Python operator that corresponds to the ufunc `name` to `values`."""
    reject_overloaded_operators(*values)
    if any(isinstance(value, NumberUnion) for value in values):
        return _apply_operator_to_unions(cx, name, unions.resolve_unions(cx, values))
    if all(isinstance(value, tuple | CountedSequence) or is_python_scalar(value) for value in values) and not all(
        isinstance(value, Scalar) for value in values
    ):
        cx.emit_raise(TypeError, f"unsupported operands for {name}: {' and '.join(map(describe_value, values))}")
    scalars = [value for value in values if isinstance(value, Scalar)]
    if all(map(is_python_scalar, values)):
        return python_numbers.apply_python_operator(cx, name, *scalars)
    if [scalar.type for scalar in scalars] == [complex, np.float64] and not name.startswith(("less", "greater")):
        # np.float64 is a subclass of float, so the Python complex handles the operator.
        return python_numbers.apply_python_operator(cx, name, scalars[0], casts.to_python_scalar(cx, scalars[1]))
    if name == "power" and not isinstance(values[0], Scalar) and _is_python_int_constant(values[1], 2):
        name, values = "square", values[:1]
    elif name == "power" and all(isinstance(value, Scalar) for value in values):
        return apply_ufunc(cx, np.power, *values, use_power_shortcuts=False)
    return apply_ufunc(cx, getattr(np, name), *values)


def _apply_operator_to_unions(cx: Builder, name: str, values: Sequence[Value]) -> NumericValue | NumberUnion:
    if any(isinstance(value, ArrayView | LazyArray | MaskSelection) for value in values):
        return apply_operator(cx, name, *unify_operands(cx, getattr(np, name), values))
    numbers = [value for value in values if isinstance(value, AnyNumber)]
    if (
        len(numbers) == len(values)
        and name in ufunc_scalar.COMPARISONS
        and (kind := unions.get_comparison_kind(cx, *numbers))
    ):
        result = ufunc_scalar.COMPARISONS[name](*(unions.convert_number(number, kind).real for number in numbers))
        is_python = logical_and(*map(unions.get_python_condition, numbers))
        return unions.select_number(cx, is_python, to_python_bool(result), Scalar(result, BOOLEAN))
    merged = apply_by_case(cx, partial(apply_operator, cx, name), *values, modular=name in _MODULAR_OPERATORS)
    assert isinstance(merged, NumericValue | NumberUnion)
    return merged


def unify_operands(cx: Builder, ufunc: np.ufunc, values: Sequence[Value]) -> Sequence[Value]:
    """Convert each `NumberUnion` in `values` to one type.

    Raise `TypeSplitRequired` unless all its cases select the same inner loop of `ufunc`.
    """
    union_operands = [value for value in values if isinstance(value, NumberUnion)]
    if not union_operands:
        return values
    numeric_values = [value for value in values if isinstance(value, NumericValue | NumberUnion)]
    if len(numeric_values) < len(values):
        raise TypeSplitRequired(union_operands[0].cases[0].condition)
    samples = [
        value if isinstance(value, Scalar | NumberUnion) else _create_placeholder_element(value.dtype)
        for value in numeric_values
    ]
    if ufunc.__name__ in ufunc_scalar.COMPARISONS and (kind := unions.get_comparison_kind(cx, *samples)):
        return [unions.convert_number(value, kind) if isinstance(value, NumberUnion) else value for value in values]
    options = [
        [unions.get_case_value(sample, case) for case in sample.cases] if isinstance(sample, NumberUnion) else [sample]
        for sample in samples
    ]
    loops = {_find_loop_types(cx, ufunc, operands) for operands in product(*options)}
    compares_integers = ufunc.__name__ in ufunc_scalar.COMPARISONS and all(t and t[0].kind in "iu" for t in loops)
    if len(loops) > 1 or (dtypes := loops.pop()) is None or compares_integers:
        raise TypeSplitRequired(union_operands[0].cases[0].condition)
    return [
        apply_by_case(cx, partial(casts.convert_operand, cx, dtype=dtype), value)
        if isinstance(value, NumberUnion)
        else value
        for value, dtype in zip(values, dtypes, strict=False)
    ]


def _create_placeholder_element(dtype: DType) -> Scalar:
    """Return a symbolic scalar that represents any element of an array of `dtype`."""
    return scalar_from_parts([Var("@element", get_element_type(dtype))] * (2 if dtype.kind == "c" else 1), dtype)


def _find_loop_types(cx: Builder, ufunc: np.ufunc, operands: Sequence[Scalar]) -> tuple[DType, ...] | None:
    """Return the dtypes of the inner loop of `ufunc` for `operands`, or None if there is no such loop."""
    with cx.emit_into([]), suppress(UnreachableCode, LoweringError):
        return resolve_loop_dtypes(cx, ufunc, list(map(_get_type_key, operands)))
    return None


def _is_python_int_constant(value: Value, number: int) -> bool:
    return isinstance(value, Scalar) and type(value.constant_value) is int and value.constant_value == number


def _get_type_key(value: NumericValue) -> Any:
    return value.type if isinstance(value, Scalar) and value.is_python and value.dtype.kind != "b" else value.dtype


def resolve_loop_dtypes(
    cx: Builder, ufunc: np.ufunc, keys: Sequence[Any], dtype: DType | None = None
) -> tuple[DType, ...]:
    """Return the input and output dtypes of the inner loop of `ufunc` for the operand types `keys`."""
    if dtype is None and all(isinstance(key, type) for key in keys):
        keys = [np.dtype(key) for key in keys]
    signature = {"signature": (*[None] * ufunc.nin, dtype)} if dtype else {}
    dtypes: tuple[DType, ...] = python_numbers.call_at_compile_time(
        cx, ufunc.resolve_dtypes, (*keys, None), **signature
    )
    ufunc_scalar.check_supported(ufunc.__name__, dtypes)
    return dtypes


@overload
def apply_ufunc(
    cx: Builder, ufunc: np.ufunc, *values: Operand, dtype: DType | None = ..., use_power_shortcuts: bool = ...
) -> Scalar | LazyArray: ...
@overload
def apply_ufunc(
    cx: Builder, ufunc: np.ufunc, *values: Value, dtype: DType | None = ..., use_power_shortcuts: bool = ...
) -> Scalar | LazyArray | MaskSelection: ...
def apply_ufunc(
    cx: Builder, ufunc: np.ufunc, *values: Value, dtype: DType | None = None, use_power_shortcuts: bool = True
) -> Scalar | LazyArray | MaskSelection:
    """Return `ufunc(*values, dtype=dtype)`. `use_power_shortcuts` enables the fast paths for a scalar exponent."""
    name = ufunc.__name__
    operands = [value if isinstance(value, MaskSelection) else arrays.to_operand(cx, value) for value in values]
    if dtype is not None and len(operands) == 1 and isinstance(operands[0], Scalar):
        # A Python number is not weakly typed if it is the only operand.
        operands = [casts.cast_scalar(operands[0], operands[0].dtype)]
    *inputs, result = resolve_loop_dtypes(cx, ufunc, [_get_type_key(operand) for operand in operands], dtype)
    if name in ufunc_scalar.COMPARISONS and all(operand.dtype.kind in "iu" for operand in operands):
        return _compare_integers(cx, name, operands, inputs)
    pairs = zip(operands, inputs, strict=True)
    operands = [
        casts.convert_operand(cx, value, type_) if isinstance(value, Scalar) else value for value, type_ in pairs
    ]
    if name == "power" and operands[1].dtype.kind == "i" and result.kind == "i":
        message = "Integers to negative integer powers are not allowed."
        arrays.check_all_elements(
            cx, operands[1], lambda exponent: cx.emit_check(le(0, exponent.real), ValueError, message)
        )
    has_scalar_exponent = name == "power" and result.kind == "f" and isinstance(operands[1], Scalar)

    def compute_element(*args: Scalar) -> Scalar:
        args = tuple(map(casts.cast_scalar, args, inputs, strict=True))
        if has_scalar_exponent and (use_power_shortcuts or args[1].constant_value == 2):
            return Scalar(ufunc_scalar.compute_scalar_power(args[0].real, args[1].real), result)
        return ufunc_scalar.compute_element(cx, name, args, result)

    return arrays.apply_elementwise(cx, operands, result, compute_element)


def _compare_integers(
    cx: Builder, name: str, operands: Sequence[NumericValue], inputs: Sequence[DType]
) -> Scalar | LazyArray | MaskSelection:
    """Compare integer `operands`. A Python int is compared by value, even if the other dtype cannot represent it."""

    def prepare_operand(value: NumericValue, dtype: DType) -> tuple[NumericValue, DType]:
        if not (isinstance(value, Scalar) and value.is_python):
            return value, dtype
        if is_subinterval(cx.facts.compute_range(value.real), get_element_type(dtype).limits):
            return value, dtype
        if isinstance(value.real, Const) and 0 <= value.real.value < 2**64:
            return Scalar(fold_cast(value.real, U64), U64.dtype), U64.dtype
        return Scalar(fold_cast(casts.reject_big_integer(value.real), INT), INT64), INT64

    prepared = list(map(prepare_operand, operands, inputs, strict=True))
    values, types = [value for value, _ in prepared], [dtype for _, dtype in prepared]

    def compare_elements(*args: Scalar) -> Scalar:
        return ufunc_scalar.compute_element(cx, name, list(map(casts.cast_scalar, args, types, strict=True)), BOOLEAN)

    return arrays.apply_elementwise(cx, values, BOOLEAN, compare_elements)


def check_output_cast(cx: Builder, result: DType, target: DType) -> None:
    """Emit a raise unless `result` can be cast to `target` under the "same_kind" rule."""
    if not np.can_cast(result, target, "same_kind"):
        cx.emit_raise_from_factory(create_casting_error, f"{result} {target}")


def to_output_view(cx: Builder, out: Value) -> ArrayView:
    """Return the `out=` argument `out` as an array in memory."""
    if not isinstance(out, ArrayView | LazyArray | MaskSelection):
        raise LoweringError("an output that is not an array", "assign the result instead")
    return arrays.to_view(cx, out)


def store_output(cx: Builder, result: Value, out: Value) -> ArrayView:
    """Store `result` into `out` with the semantics of `out=` and the in-place operators, and return the target."""
    target, source = to_output_view(cx, out), arrays.to_array(cx, result)
    arrays.begin_write(cx, target)
    check_output_cast(cx, source.dtype, target.dtype)
    if len(source.shape) > len(target.shape):
        cx.emit_raise(ValueError, "the output has fewer axes than the result")
    arrays.store_array(cx, target, source)
    return target
