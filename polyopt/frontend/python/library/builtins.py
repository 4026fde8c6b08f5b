"""Python's builtins."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Union, get_args

from polyopt.frontend.python import objects
from polyopt.frontend.python.library import elementwise, reductions, reshape
from polyopt.frontend.python.library.arguments import to_flag, to_int, to_number, to_shape
from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import (
    arrays,
    basic_indexing,
    casts,
    compensated_sum,
    number_kinds,
    phi_variables,
    python_numbers,
    sequences,
    ufunc_scalar,
    ufuncs,
    unions,
)
from polyopt.frontend.python.semantics.union_dispatch import apply_by_case
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    COMPLEX128,
    FLOAT64,
    ArrayView,
    CartesianProduct,
    CountedSequence,
    ExternalObject,
    IteratorValue,
    LazyArray,
    ListValue,
    MaskSelection,
    NumberUnion,
    Scalar,
    ScalarKind,
    Value,
    describe_value,
    scalar_from_constant,
    scalar_from_parts,
    to_python_bool,
    to_python_int,
)
from polyopt.ir import INT, ZERO, Const, Expr, const
from polyopt.ir.builder import eq, fold_cast, fold_op, le, logical_and, logical_not, logical_or, lt
from polyopt.runtime.class_inspection import iterate_user_attributes
from polyopt.support.unpatched_modules import np


@compiles("range")
def range_(cx: Builder, start: Value, stop: Value = None, step: Value = None, /) -> CountedSequence:
    return basic_indexing.create_range(cx, [bound for bound in (start, stop, step) if bound is not None])


@compiles("len")
def len_(cx: Builder, x: Value, /) -> Scalar:
    if isinstance(x, tuple | str):
        return to_python_int(len(x))
    if isinstance(x, CountedSequence) and not x.is_iterator:
        return to_python_int(arrays.get_sequence_length(cx, x))
    if not (shape := reshape.get_shape(cx, x)):
        cx.emit_raise(TypeError, "len() of unsized object")
    return to_python_int(shape[0])


@compiles("enumerate")
def enumerate_(cx: Builder, iterable: Value, start: Value = None) -> Value:
    items, first = (
        sequences.to_sequence(cx, iterable),
        ZERO if start is None else cx.capture_value(basic_indexing.to_index(cx, start)),
    )

    def get_count(position: Expr) -> Scalar:
        return to_python_int(python_numbers.apply_checked_operator(cx, "add", first, position))

    if isinstance(items, tuple):
        return IteratorValue((get_count(const(position)), item) for position, item in enumerate(items))
    return CountedSequence(
        ZERO, items.span, 1, lambda i: (get_count(i), items.get_item(i)), items.sources, is_iterator=True
    )


@compiles("zip")
def zip_(cx: Builder, *iterables: Value, strict: Value | bool = False) -> Value:
    all_items = [sequences.to_sequence(cx, iterable) for iterable in iterables]
    lengths = [
        const(len(items)) if isinstance(items, tuple) else arrays.get_sequence_length(cx, items) for items in all_items
    ]
    for length in lengths if to_flag(cx, strict) else ():
        if not cx.facts.try_assume(eq(length, lengths[0]), required=True):
            raise LoweringError(
                "zip(strict=True) of sequences that may differ in length", "assert that the lengths are equal"
            )
    count = reduce(cx.build_min, lengths) if lengths else ZERO
    sources = tuple(items.sources if isinstance(items, CountedSequence) else items for items in all_items)

    def get_item(position: Expr) -> Value:
        index = to_python_int(position)
        return tuple(
            s.get_item(position) if isinstance(s, CountedSequence) else sequences.get_tuple_item(cx, s, index)
            for s in all_items
        )

    return CountedSequence(ZERO, count, 1, get_item, sources, is_iterator=True)


@compiles("itertools.product")
def product(cx: Builder, *iterables: Value, repeat: Value | int = 1) -> CartesianProduct:
    factors = [sequences.to_sequence(cx, iterable) for iterable in iterables]
    if any(isinstance(factor, CountedSequence) and factor.sources for factor in factors):
        raise LoweringError("itertools.product of arrays", "write nested loops")
    return CartesianProduct(tuple(factors * to_int(cx, repeat, "a number of repetitions")))


@compiles("np.ndindex")
def ndindex(cx: Builder, *shape: Value) -> CartesianProduct:
    extents = to_shape(cx, shape[0] if len(shape) == 1 else shape)
    return CartesianProduct(tuple(range_(cx, to_python_int(extent)) for extent in extents))


@compiles("reversed")
def reversed_(cx: Builder, sequence: Value, /) -> Value:
    items = sequences.to_sequence(cx, sequence)
    if isinstance(items, tuple):
        return IteratorValue(items[::-1])
    if items.is_iterator:
        cx.emit_raise(TypeError, "the object is not reversible")
    last = items.start + (items.span - 1) * items.step
    return replace(
        items, start=last, stop=items.start - (1 if items.step > 0 else -1), step=-items.step, is_iterator=True
    )


@compiles("tuple")
def tuple_(cx: Builder, iterable: Value = (), /) -> tuple[Value, ...]:
    return tuple(sequences.unpack_items(cx, iterable))


@compiles("list")
def list_(cx: Builder, iterable: Value = (), /) -> ListValue:
    return ListValue(sequences.unpack_items(cx, iterable))


@compiles("slice")
def slice_(cx: Builder, *bounds: Value) -> slice:
    result: slice = python_numbers.call_at_compile_time(cx, slice, *bounds)
    return result


@compiles("np.s_", subscripted=True)
def index_expression(cx: Builder, key: Value) -> Value:
    return key


def round_to_int(cx: Builder, x: Scalar, rounding: str = "trunc") -> Scalar:
    """Convert `x` to a Python int. `rounding` names the IR operation that rounds a float."""
    if not x.real.type.is_float:
        return to_python_int(
            x.real if isinstance(x.real, Const) and x.real.type == INT else casts.to_exact_int(cx, x.real)
        )
    value = cx.capture_value(x.real if rounding == "trunc" else fold_op(rounding, x.real))
    casts.check_integer_conversion(cx, value, INT)
    return to_python_int(fold_cast(value, INT))


@compiles("int")
def int_(cx: Builder, x: Value = scalar_from_constant(0), /) -> Scalar:  # noqa: B008
    return round_to_int(cx, to_number(cx, x))


@compiles("float")
def float_(cx: Builder, x: Value = scalar_from_constant(0.0), /) -> Scalar:  # noqa: B008
    if isinstance(x, str):
        return scalar_from_constant(python_numbers.call_at_compile_time(cx, float, x))
    return replace(casts.cast_scalar(to_number(cx, x), FLOAT64), is_python=True)


@compiles("bool")
def bool_(cx: Builder, x: Value, /) -> Scalar:
    return (
        scalar_from_constant(bool(x))
        if x is None or isinstance(x, tuple | str)
        else to_python_bool(casts.get_truth_value(reshape.item(cx, x)))
    )


@compiles("complex")
def complex_(cx: Builder, real: Value = scalar_from_constant(0.0), imag: Value = None) -> Scalar:  # noqa: B008
    first = to_number(cx, real, real=imag is not None)
    if imag is None:
        return replace(casts.cast_scalar(first, COMPLEX128), is_python=True)
    if "c" in (first.dtype.kind, to_number(cx, imag).dtype.kind):
        raise LoweringError("complex() of two complex numbers", "write a + 1j * b")
    return scalar_from_parts([float_(cx, part).real for part in (real, imag)], COMPLEX128, is_python=True)


@compiles("abs")
def abs_(cx: Builder, x: Value, /) -> Value:
    return ufuncs.apply_operator(cx, "absolute", x)


@compiles("pow")
def pow_(cx: Builder, base: Value, exp: Value) -> Value:
    return ufuncs.apply_operator(cx, "power", base, exp)


@compiles("round")
def round_(cx: Builder, number: Value, ndigits: Value = None) -> Value:
    if isinstance(number, ArrayView | LazyArray):
        cx.emit_raise(TypeError, "type numpy.ndarray doesn't define __round__ method")
    x = to_number(cx, number)
    if ndigits is None:
        return round_to_int(cx, x, "rint")
    if (
        x.is_python
        and x.constant_value is not None
        and isinstance(ndigits, Scalar)
        and ndigits.constant_value is not None
    ):
        return scalar_from_constant(
            python_numbers.call_at_compile_time(cx, round, x.constant_value, ndigits.constant_value)
        )
    if x.is_python:
        raise LoweringError("round() of a Python number with ndigits", "use np.round")
    return elementwise.round_(cx, x, ndigits)


def _lower_min_max(cx: Builder, name: str, a: AnyNumber, b: AnyNumber) -> AnyNumber:
    """Lower `min(a, b)` or `max(a, b)`, as `name` specifies. The result keeps the type of the selected operand."""
    if (
        isinstance(a, Scalar)
        and isinstance(b, Scalar)
        and a.constant_value is not None
        and b.constant_value is not None
    ):
        return scalar_from_constant(
            python_numbers.call_at_compile_time(cx, min if name == "min" else max, a.constant_value, b.constant_value)
        )
    kind = number_kinds.get_common_kind(number_kinds.get_merged_kind(cx, a, b))
    ufunc_scalar.check_supported("minimum", [kind.dtype])
    x, y = (unions.convert_number(number, kind).real for number in (a, b))
    selects_second = common_comparison = lt(y, x) if name == "min" else lt(x, y)
    if not unions.get_comparison_kind(cx, a, b):
        selects_second = unions.get_common_value(
            ufuncs.apply_operator(cx, "less" if name == "min" else "greater", b, a)
        ).real
    if x.type == INT and (cx.facts.can_prove(selects_second) or cx.facts.can_prove(logical_not(selects_second))):
        return b if cx.facts.can_prove(selects_second) else a
    result = unions.select_number(cx, selects_second, b, a)
    if selects_second is not common_comparison or kind.dtype.kind == "b" or isinstance(selects_second, Const):
        return result
    extremum = Scalar(fold_op(name, x, y), kind.dtype, kind.is_python)
    return unions.replace_common(result, extremum) if unions.get_common_value(result).type is kind.type else result


def _reduce_sequence(
    cx: Builder, items: CountedSequence, start: Scalar, combine: Callable[[Scalar, Scalar], Value]
) -> Scalar:
    """Emit a loop that reduces `items` from left to right with `combine`. The result has the type of `start`."""
    kind = replace(
        ScalarKind(start.dtype, start.is_python),
        bounds=INT.limits if start.is_python and start.dtype.kind == "i" else None,
    )
    total: Scalar = phi_variables.create_phi(cx, kind, "_total")
    phi_variables.assign_phi(cx, kind, total, start)
    with cx.emit_loop(items.start, items.stop, "_i", items.step) as position:
        phi_variables.assign_phi(
            cx, kind, total, combine(total, to_number(cx, items.get_element(position), real=False))
        )
    return total


def _create_min_max_lowering(name: str) -> Callable[..., Value]:
    def lower_call(cx: Builder, first: Value, /, *others: Value) -> Value:
        items = (first, *others) if others else sequences.to_sequence(cx, first)
        count = const(len(items)) if isinstance(items, tuple) else items.span
        cx.emit_check(lt(0, count), ValueError, f"{name}() arg is an empty sequence")
        if isinstance(items, tuple):
            operands = (item if isinstance(item, NumberUnion) else to_number(cx, item) for item in items)
            return reduce(partial(_lower_min_max, cx, name), operands)
        return _reduce_sequence(cx, items, to_number(cx, items.get_item(ZERO)), partial(_lower_min_max, cx, name))

    return lower_call


compiles("min")(_create_min_max_lowering("min"))
compiles("max")(_create_min_max_lowering("max"))


@compiles("sum")
def sum_(cx: Builder, iterable: Value, /, start: Value = scalar_from_constant(0)) -> Value:  # noqa: B008
    items, add = sequences.to_sequence(cx, iterable), partial(ufuncs.apply_operator, cx, "add")
    if isinstance(items, tuple):
        compensation: Value = scalar_from_constant(0.0)
        for item in items:
            start, compensation = apply_by_case(
                cx, partial(compensated_sum.add_compensated, cx), start, compensation, item
            )
            start, compensation = (
                arrays.materialize_value(cx, (start, compensation))
                if isinstance(start, Scalar | NumberUnion)
                else (start, compensation)
            )
        return apply_by_case(cx, partial(compensated_sum.apply_compensation, cx), start, compensation)
    start = arrays.to_operand(cx, start) if isinstance(start, NumberUnion) else start
    sample = items.get_item(ZERO) if items.is_range or not items.is_iterator else None
    if not (isinstance(sample, Scalar) and isinstance(start, Scalar)):
        raise LoweringError("sum() over the rows of an array", "use a.sum(axis=0)")
    zero = replace(casts.cast_scalar(scalar_from_constant(0), sample.dtype), is_python=sample.is_python)
    total = _reduce_sequence(cx, items, to_number(cx, add(start, zero), real=False), add)
    result = unions.select_number(cx, le(items.span, 0), start, total)
    if start.real is ZERO and unions.get_common_value(result).type is total.type:
        return unions.replace_common(result, total)
    return result


def _create_any_all_lowering(ufunc: np.ufunc) -> Callable[..., Value]:
    def lower_call(cx: Builder, iterable: Value, /) -> Scalar:
        if not isinstance(iterable, tuple) and reshape.ndim(cx, iterable).constant_value != 1:
            raise LoweringError("any() or all() over the rows of an array", "use a.any() or a.all()")
        if isinstance(iterable, tuple):
            combine = logical_or if ufunc is np.logical_or else logical_and
            return to_python_bool(combine(*(bool_(cx, item).real for item in iterable)))
        return to_python_bool(to_number(cx, reductions.reduce(cx, ufunc, iterable)).real)

    return lower_call


compiles("any")(_create_any_all_lowering(np.logical_or))
compiles("all")(_create_any_all_lowering(np.logical_and))


def _get_python_type(value: Value) -> type:
    """Return the type that `value` has in the interpreter."""
    match value:
        case Scalar():
            return value.type
        case ArrayView() | LazyArray() | MaskSelection():
            return np.ndarray
        case ExternalObject(instance) if "__class__" not in dict(iterate_user_attributes(type(instance))):
            return type(instance)
        case None | str() | slice() if not isinstance(value, enum.Enum):
            return type(value)
        case tuple() if not isinstance(value, IteratorValue):
            return list if isinstance(value, ListValue) else tuple
    raise LoweringError(f"the type of {describe_value(value)}")


def flatten_classes(classes: Value) -> Iterator[type | ExternalObject]:
    """Yield the classes in `classes`, the second argument of `isinstance`."""
    if type(classes) in (tuple, Union):
        for item in classes if isinstance(classes, tuple) else get_args(classes):
            yield from flatten_classes(item)
    elif isinstance(classes, type) or (isinstance(classes, ExternalObject) and isinstance(classes.value, type)):
        yield classes
    else:
        raise LoweringError(f"isinstance with {describe_value(classes)}", "pass a class, or a tuple of classes")


@compiles("isinstance")
def isinstance_(cx: Builder, value: Value, classes: Value, /) -> Scalar:
    class_tuple = tuple(cls.value if isinstance(cls, ExternalObject) else cls for cls in flatten_classes(classes))
    for cls in class_tuple:
        has_standard_check = type(cls) in (type, enum.EnumType) or objects.is_standard_abstract_class(cls)
        if cls is np.memmap or not (has_standard_check or objects.is_library_definition(cls)):
            raise LoweringError(
                f"isinstance of {describe_value(value)} with {cls.__name__}", "pass the result as an argument"
            )
    return scalar_from_constant(
        python_numbers.call_at_compile_time(cx, issubclass, _get_python_type(value), class_tuple)
    )


@compiles("np.isscalar")
def isscalar(cx: Builder, element: Value) -> Scalar:
    if isinstance(element, ExternalObject | enum.Enum):
        raise LoweringError(f"np.isscalar of {describe_value(element)}", "use isinstance")
    return scalar_from_constant(isinstance(element, Scalar | str))


@compiles("np.iscomplexobj")
def iscomplexobj(cx: Builder, x: Value) -> Scalar:
    return scalar_from_constant(arrays.to_operand(cx, x).dtype.kind == "c")
