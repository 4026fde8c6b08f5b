"""Lower `return` and `raise`, the two exits of a compiled function."""

import ast
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

from polyopt import ir
from polyopt.frontend.python.import_arguments import InputImporter
from polyopt.frontend.python.interpreter import exception_arguments
from polyopt.frontend.python.interpreter.frame import Frame
from polyopt.frontend.python.semantics import arrays, casts, number_kinds, unions, views
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError, UnreachableCode, get_error_name
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    ExternalObject,
    LazyArray,
    ListValue,
    MaskSelection,
    NamedTupleValue,
    NumberUnion,
    Scalar,
    Value,
    describe_value,
    get_element_type,
    iter_lists,
    reject_iterator,
)
from polyopt.ir import TRUE, Expr
from polyopt.ir.builder import fold_cast, logical_not

_MAX_VERSIONS = 256


def emit_return(inputs: InputImporter, value: Value) -> None:
    """Emit a return of `value`. If it is one of several known objects, each gets a `Return` to preserve identity."""
    lists = [list_value.identity for list_value in iter_lists(value)]
    if None in lists or len(set(lists)) < len(lists):
        raise LoweringError("returning a list that may be aliased", "return a copy of it, or a tuple")

    def emit_version(version: Value) -> None:
        values: list[Expr | ir.ReturnedView] = []
        form = _encode_result(inputs, version, values, [])
        inputs.cx.emit_statement(ir.Return, tuple(values), form)

    value = unions.map_unions(_materialize_result(inputs, value), partial(_simplify_union, inputs.cx))
    _emit_versions(inputs, value, _MAX_VERSIONS, emit_version)


def _simplify_union(cx: Builder, union: NumberUnion) -> Value:
    """Convert the returned `union` to its common type if that is lossless. A real number never becomes complex."""
    is_lossless = number_kinds.is_lossless(number_kinds.get_kind(cx, union))
    is_complex = {case.kind.dtype.kind == "c" for case in union.cases}
    if is_lossless and len(is_complex) == 1 and not cx.decisions.exact_results:
        return union.common
    return unions.restrict_cases(cx, union, lambda condition: cx.facts.try_assume(logical_not(condition)))


def _materialize_result(inputs: InputImporter, value: Value) -> Value:
    if isinstance(value, tuple) and not isinstance(value, NamedTupleValue):
        return type(value)(_materialize_result(inputs, item) for item in value)
    return arrays.to_view(inputs.cx, value, "result") if isinstance(value, LazyArray | MaskSelection) else value


def _flatten_tuples(value: Value) -> list[Value]:
    return [leaf for item in value for leaf in _flatten_tuples(item)] if isinstance(value, tuple) else [value]


def _replace_item(value: Value, old: Value, new: Value) -> Value:
    if isinstance(value, tuple) and not isinstance(value, NamedTupleValue):
        return type(value)(_replace_item(item, old, new) for item in value)
    return new if value is old else value


def _get_alternatives(value: Value) -> Sequence[tuple[Expr, Value]]:
    if isinstance(value, NumberUnion):
        *others, last = ((case.condition, unions.get_case_value(value, case)) for case in value.cases)
        return *others, (TRUE, last[1])
    return value.cases if isinstance(value, ArrayView) else ()


def _emit_versions(inputs: InputImporter, value: Value, max_version_count: int, emit: Callable[[Value], None]) -> None:
    """Call `emit` in a separate branch for each combination of alternatives in `value`, up to `max_version_count`."""
    cx = inputs.cx
    variant_item = next(
        (leaf for leaf in _flatten_tuples(value) if 0 < len(_get_alternatives(leaf)) <= max_version_count), None
    )
    if variant_item is None:
        return emit(value)
    for condition, version in _get_alternatives(variant_item):
        if cx.facts.can_prove(condition):
            return _emit_versions(inputs, _replace_item(value, variant_item, version), max_version_count, emit)
        if not cx.facts.can_prove(logical_not(condition)):
            with cx.emit_if(condition):
                _emit_versions(
                    inputs,
                    _replace_item(value, variant_item, version),
                    max_version_count // len(_get_alternatives(variant_item)),
                    emit,
                )
            cx.facts.add_condition(logical_not(condition))
    return None


def _encode_result(
    inputs: InputImporter, value: Value, values: list[Expr | ir.ReturnedView], seen: list[object]
) -> tuple[Any, ...]:
    """Return the result descriptor of `value`, and append its runtime parts to `values`."""
    reject_iterator(value)
    match value:
        case Scalar(is_python=True):
            values += map(casts.reject_big_integer, value.parts)
            return "python", value.type.__name__
        case Scalar(dtype=dtype):
            values += (fold_cast(part, get_element_type(dtype)) for part in value.parts)
            return "numpy", dtype.name
        case ArrayView(identity=identity) if identity in inputs.buffer_by_identity:
            return "argument", list(inputs.parameters).index(inputs.buffer_by_identity[identity])
        case ArrayView(identity=identity) if identity in seen:
            return "again", seen.index(identity)
        case ArrayView(writable=None):
            raise LoweringError(
                "returning an array that may be read-only, or is unaligned and reshaped", "return a copy"
            )
        case ArrayView():
            seen.append(value.identity)
            offset, strides = views.get_offset_and_strides(inputs.cx, value, allow_unaligned=True)
            values.append(ir.ReturnedView(value.buffer, offset, value.shape, strides))
            return "array", value.dtype.name, value.writable
        case tuple() if not isinstance(value, NamedTupleValue):
            return "list" if isinstance(value, ListValue) else "tuple", *(
                _encode_result(inputs, item, values, seen) for item in value
            )
        case None | str():
            return "constant", value
    raise LoweringError(f"returning {describe_value(value)}", "return numbers, arrays, or tuples of them")


def raise_exception(frame: Frame, node: ast.expr) -> NoReturn:
    """Lower `raise node`."""
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    error = frame.evaluate_expression(call.func)
    error = error.value if isinstance(error, ExternalObject) else error
    if not (isinstance(error, type) and issubclass(error, BaseException)):
        raise LoweringError(f"raising {describe_value(error)}", "raise an exception class with a message")
    module: object = sys.modules.get(error.__module__)
    if reduce(lambda owner, name: getattr(owner, name, None), error.__qualname__.split("."), module) is not error:
        raise LoweringError(f"raising the local class {error.__name__}", "define the exception at the top of a module")
    raise_error(frame, error, call.args, call.keywords)


def raise_error(
    frame: Frame, error: type[BaseException], args: Sequence[ast.expr], keywords: Sequence[ast.keyword] = ()
) -> NoReturn:
    """Emit a failing check that raises `error(*args, **keywords)`, then raise `UnreachableCode`."""
    arguments = exception_arguments.lower_arguments(frame, args, keywords)
    summary = exception_arguments.summarize_forms(arguments[0][:1])

    def emit_check(version: Value) -> None:
        values: list[Expr | ir.ReturnedView] = []
        encoded = _encode_numbers(frame.inputs, version, values)
        frame.cx.emit_statement(ir.Check, ir.FALSE, get_error_name(error), summary, tuple(values), arguments=encoded)

    _emit_versions(frame.inputs, arguments, _MAX_VERSIONS, emit_check)
    raise UnreachableCode


def _encode_numbers(inputs: InputImporter, value: Value, values: list[Expr | ir.ReturnedView]) -> Value:
    """Replace each number in the nested tuples `value` with its descriptor, and append it to `values`."""
    if isinstance(value, tuple):
        return tuple(_encode_numbers(inputs, item, values) for item in value)
    return _encode_result(inputs, value, values, []) if isinstance(value, Scalar | NumberUnion) else value
