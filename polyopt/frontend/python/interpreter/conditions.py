"""Lower truth tests, comparisons and short-circuit operators."""

import ast
import enum
from collections.abc import Callable, Sequence
from functools import partial

from polyopt.analysis.expr_properties import has_load
from polyopt.frontend.python.interpreter import branches
from polyopt.frontend.python.interpreter.frame import Frame
from polyopt.frontend.python.library.arguments import to_dtype
from polyopt.frontend.python.semantics import arrays, casts, number_kinds, sequences, ufuncs, unions
from polyopt.frontend.python.semantics.union_dispatch import apply_by_case
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    CountedSequence,
    ExternalObject,
    LazyArray,
    ListValue,
    MaskSelection,
    NumberUnion,
    Scalar,
    Value,
    describe_value,
    get_element_count,
    is_full_view,
    is_python_scalar,
    to_python_bool,
)
from polyopt.ir import FALSE, TRUE, ZERO, Const, Expr, Op
from polyopt.ir.builder import eq, le, logical_and, logical_not, logical_or, lt, select
from polyopt.support.unpatched_modules import np

_COMPARISON_UFUNCS = {
    ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
    ast.Eq: "equal", ast.NotEq: "not_equal",
}  # fmt: skip
_NUMERIC = (Scalar, NumberUnion, ArrayView, LazyArray, MaskSelection)


def _to_constant_condition(flag: object) -> Expr:
    return TRUE if flag else FALSE


def lower_truth_test(cx: Builder, value: Value) -> Expr:
    """Return the IR condition for `bool(value)`."""
    match value:
        case Scalar():
            return casts.get_truth_value(value)
        case NumberUnion(common) if number_kinds.is_lossless(number_kinds.get_kind(cx, value)):
            return casts.get_truth_value(common)
        case NumberUnion():
            return lower_truth_test(
                cx, apply_by_case(cx, lambda number: to_python_bool(casts.get_truth_value(number)), value)
            )
        case ArrayView() | LazyArray() | MaskSelection():
            array = arrays.to_array(cx, value)
            message = "The truth value of an array whose size is not 1 is ambiguous. Use a.any() or a.all()"
            cx.emit_check(eq(get_element_count(array.shape), 1), ValueError, message)
            return casts.get_truth_value(array.get_element([ZERO] * len(array.shape)))
        case CountedSequence(is_iterator=False):
            return lt(0, value.span)
        case ExternalObject(external_value) if hasattr(external_value, "__bool__") or hasattr(
            external_value, "__len__"
        ):
            raise LoweringError(f"the truth of {describe_value(value)}", "compare it with None, or pass a bool")
    return _to_constant_condition(value)


def lower_condition(frame: Frame, node: ast.expr) -> Expr:
    """Return the IR condition for `node` in a boolean context."""
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            return logical_not(lower_condition(frame, operand))
        case ast.BoolOp(operator, [first, *remaining]) if remaining:
            others = ast.BoolOp(operator, remaining) if remaining[1:] else remaining[0]
            return lower_short_circuit(
                frame,
                lower_condition(frame, first),
                lambda: lower_condition(frame, others),
                isinstance(operator, ast.And),
            )
    return lower_truth_test(frame.cx, frame.evaluate_expression(node))


def lower_short_circuit(frame: Frame, first: Expr, second: Callable[[], Expr], conjunction: bool) -> Expr:
    """Return `first and second()` if `conjunction`, or else `first or second()`."""
    arms = (lambda: to_python_bool(second()), lambda: to_python_bool(_to_constant_condition(not conjunction)))
    then, otherwise = arms if conjunction else arms[::-1]
    return flatten_select(unions.get_common_value(branches.lower_conditional(frame, first, then, otherwise, None)).real)


def flatten_select(result: Expr) -> Expr:
    """Convert the short-circuit select `result` to a logical operator if its second operand is safe to speculate."""
    match result:
        case Op("select", (a, b, Const(False))) if not has_load(b):
            return logical_and(a, b)
        case Op("select", (a, Const(True), b)) if not has_load(b):
            return logical_or(a, b)
    return result


def lower_boolean_operator(frame: Frame, operands: Sequence[ast.expr], conjunction: bool) -> Value:
    """Return the value of `a and b and ...` if `conjunction`, or else of `a or b or ...`."""
    value = frame.evaluate_expression(operands[0])
    if len(operands) == 1:
        return value
    value = value if isinstance(value, Scalar | NumberUnion) else arrays.materialize_value(frame.cx, value)
    arms = (lambda: lower_boolean_operator(frame, operands[1:], conjunction), lambda: value)
    then, otherwise = arms if conjunction else arms[::-1]
    return branches.lower_conditional(frame, lower_truth_test(frame.cx, value), then, otherwise, None)


def lower_comparison(cx: Builder, operator: ast.cmpop, a: Value, b: Value) -> Value:
    """Return the value of `a operator b`, including identity and membership tests."""
    is_ordering = type(operator) in _COMPARISON_UFUNCS and isinstance(a, _NUMERIC) and isinstance(b, _NUMERIC)
    if not is_ordering and any(unions.find_unions((a, b))):
        return apply_by_case(cx, partial(lower_comparison, cx, operator), a, b)
    if isinstance(operator, ast.Is | ast.IsNot | ast.In | ast.NotIn):
        condition = (
            _lower_identity_test(cx, a, b)
            if isinstance(operator, ast.Is | ast.IsNot)
            else _lower_membership_test(cx, b, a)
        )
        return to_python_bool(condition if isinstance(operator, ast.Is | ast.In) else logical_not(condition))
    numeric = [isinstance(value, _NUMERIC) for value in (a, b)]
    broadcasts = any(
        isinstance(x, _NUMERIC) and not is_python_scalar(x) and isinstance(y, tuple) for x, y in ((a, b), (b, a))
    )
    if all(numeric) or broadcasts:
        return ufuncs.apply_operator(cx, _COMPARISON_UFUNCS[type(operator)], a, b)
    if not isinstance(operator, ast.Eq | ast.NotEq):
        raise LoweringError(f"ordering {describe_value(a)} and {describe_value(b)}", "compare numbers")
    return to_python_bool(
        _lower_equality(cx, a, b) if isinstance(operator, ast.Eq) else logical_not(_lower_equality(cx, a, b))
    )


def _lower_equality(cx: Builder, a: Value, b: Value) -> Expr:
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return lower_truth_test(cx, ufuncs.apply_operator(cx, "equal", a, b))
    if isinstance(a, tuple) and isinstance(b, tuple):
        is_comparable = len(a) == len(b) and isinstance(a, ListValue) == isinstance(b, ListValue)
        return logical_and(*(_lower_equality(cx, *pair) for pair in zip(a, b, strict=True))) if is_comparable else FALSE
    if isinstance(a, np.dtype) or isinstance(b, np.dtype):
        return _to_constant_condition(a is not None and b is not None and to_dtype(cx, a) == to_dtype(cx, b))
    if all(value is None or isinstance(value, Scalar | tuple | str | type | enum.Enum) for value in (a, b)):
        if isinstance(a, Scalar) != isinstance(b, Scalar) and any(isinstance(value, int) for value in (a, b)):
            raise LoweringError("comparing a number with an IntEnum", "use its value")
        return _to_constant_condition(a == b)
    raise LoweringError(
        f"comparing {describe_value(a)} with {describe_value(b)}", "compare numbers, strings or tuples of them"
    )


def _lower_identity_test(cx: Builder, a: Value, b: Value) -> Expr:
    if isinstance(a, ArrayView) and isinstance(b, ArrayView):
        return _lower_array_identity_test(cx, a, b)
    if isinstance(a, Scalar) and isinstance(b, Scalar) and bool in (a.type, b.type):
        return eq(a.real, b.real) if a.type is b.type else FALSE
    if (
        a is None
        or b is None
        or isinstance(a, LazyArray | sentinel)
        or isinstance(b, LazyArray | sentinel)
        or all(isinstance(value, type | enum.Enum | np.ufunc) for value in (a, b))
    ):
        return _to_constant_condition(a is b)
    raise LoweringError(f"`is` between {describe_value(a)} and {describe_value(b)}", "use ==")


def _lower_array_identity_test(cx: Builder, a: ArrayView, b: ArrayView) -> Expr:
    for selected, other in ((a, b), (b, a)):
        if selected.cases and a.identity is not b.identity:
            result = FALSE
            for condition, view in reversed(selected.cases):
                result = select(condition, _lower_array_identity_test(cx, view, other), result)
            return result
    if a.identity is b.identity:
        return TRUE
    if {a.buffer, b.buffer} & (cx.buffers.bind_targets.keys() - cx.buffers.roots.keys()):
        raise LoweringError("`is` between arrays that are selected at run time", "keep a flag instead")
    are_external = (
        a.buffer is not b.buffer and a.buffer not in cx.buffers.allocated and b.buffer not in cx.buffers.allocated
    )
    if are_external and is_full_view(a) and is_full_view(b) and (a.dtype, len(a.shape)) == (b.dtype, len(b.shape)):
        are_disjoint = not cx.decisions.arguments_may_overlap and {a.buffer, b.buffer} & cx.buffers.written
        if not (are_disjoint and cx.facts.try_assume(logical_and(*(lt(0, extent) for extent in a.shape)))):
            raise LoweringError("`is` between two array arguments", "pass a flag instead")
    return FALSE


def _lower_membership_test(cx: Builder, container: Value, item: Value) -> Expr:
    if (
        isinstance(container, CountedSequence)
        and container.is_range
        and isinstance(item, Scalar)
        and item.dtype.kind == "i"
    ):
        position, step = casts.to_exact_int(cx, item.real), container.step
        bounds = (le(container.start, position), lt(position, container.stop))
        bounds = bounds if step > 0 else (le(position, container.start), lt(container.stop, position))
        return logical_and(*bounds, eq((position - container.start) % abs(step), 0) if abs(step) > 1 else TRUE)
    if isinstance(container, str) and isinstance(item, str):
        return _to_constant_condition(item in container)
    if not isinstance(container, tuple):
        raise LoweringError(f"`in` on {describe_value(container)}", "write (a == x).any()")
    return logical_or(*(_lower_equality(cx, item, other) for other in sequences.unpack_items(cx, container)))
