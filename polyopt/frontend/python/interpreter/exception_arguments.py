"""Lower the arguments of a raised exception. Compiled code passes only numbers; Python formats them when it raises."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from polyopt.frontend.python.interpreter.frame import Frame
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    ExternalObject,
    ListValue,
    NumberUnion,
    Scalar,
    Value,
    describe_value,
)
from polyopt.support.unpatched_modules import np

type Form = tuple[Any, ...] | Scalar | NumberUnion
"""As in `ir.Check.arguments`, except that numbers are still symbolic values."""
type Arguments = tuple[tuple[Form, ...], tuple[tuple[str, Form], ...]]

_CONVERSIONS = {ord("s"): "str", ord("r"): "repr", ord("a"): "ascii"}
_OPERATORS = {ast.Add: "add", ast.Mod: "mod"}


def lower_arguments(frame: Frame, args: Sequence[ast.expr], keywords: Sequence[ast.keyword] = ()) -> Arguments:
    """Return the forms of the positional `args` and of the `keywords`."""
    if any(keyword.arg is None for keyword in keywords):
        raise LoweringError("`**` in the arguments of an exception", "name each argument")
    positional = tuple(_lower_expression(frame, arg) for arg in args)
    return positional, tuple((str(keyword.arg), _lower_expression(frame, keyword.value)) for keyword in keywords)


def summarize_forms(forms: Iterable[Form]) -> str:
    """Return the constant text in `forms`, with an ellipsis for each other part."""
    return "".join(map(_summarize_form, forms))


def _summarize_form(form: Form) -> str:
    match form:
        case ("constant", text):
            return str(text)
        case ("call", "join" | "add", (parts, _)):
            return summarize_forms(parts)
        case ("call", "mod" | "str.format" | "format", (parts, _)):
            return summarize_forms(parts[:1])
    return "..."


def _build_call(function: str, *args: Form) -> Form:
    return "call", function, (args, ())


def _lower_expression(frame: Frame, node: ast.expr) -> Form:
    match node:
        case ast.JoinedStr(parts):
            return "call", "join", lower_arguments(frame, parts)
        case ast.FormattedValue(value, conversion, spec):
            field = _lower_expression(frame, value)
            if conversion in _CONVERSIONS:
                field = _build_call(_CONVERSIONS[conversion], field)
            return _build_call("format", field, _lower_expression(frame, spec or ast.Constant("")))
        case ast.BinOp(left, operator, right) if _is_string(frame, node):
            return "call", _OPERATORS[type(operator)], lower_arguments(frame, (left, right))
        case ast.Call(ast.Attribute(template, "format"), args, keywords) if _is_string(frame, node):
            return "call", "str.format", lower_arguments(frame, (template, *args), keywords)
        case ast.Call(function, args, keywords) if name := _get_conversion(frame, function):
            return "call", name, lower_arguments(frame, args, keywords)
    return _lower_value(frame.evaluate_expression(node))


def _is_string(frame: Frame, node: ast.expr) -> bool:
    """Return whether `node` is known to evaluate to a `str`. Only names are evaluated, which has no side effect."""
    match node:
        case ast.JoinedStr() | ast.Constant(str()):
            return True
        case ast.BinOp(left, ast.Add() | ast.Mod()) | ast.Call(ast.Attribute(left, "format")):
            return _is_string(frame, left)
        case ast.Call(function):
            return _get_conversion(frame, function) is not None
    return isinstance(node, ast.Name) and type(frame.evaluate_expression(node)) is str


def _get_conversion(frame: Frame, node: ast.expr) -> str | None:
    """Return the name of the builtin string conversion that `node` refers to, or None."""
    if not isinstance(node, ast.Name):
        return None
    function = frame.evaluate_expression(node)
    function = function.value if isinstance(function, ExternalObject) else function
    return next((builtin.__name__ for builtin in (str, repr, ascii, format) if function is builtin), None)


def _lower_value(value: Value) -> Form:
    if isinstance(value, Scalar | NumberUnion):
        return value
    if isinstance(value, tuple) and type(value) in (tuple, ListValue):
        return _build_call("list" if isinstance(value, ListValue) else "tuple", *map(_lower_value, value))
    if value is None or type(value) in (str, bytes):
        return "constant", value
    if isinstance(value, np.dtype) and value.kind in "biufc":
        return _build_call("dtype", ("constant", value.str))
    raise LoweringError(
        f"{describe_value(value)} in the message of an exception", "mention only numbers, shapes and strings"
    )
