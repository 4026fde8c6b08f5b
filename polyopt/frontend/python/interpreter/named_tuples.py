"""Named tuples: their construction, attributes and overloaded operators."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from types import FunctionType

from polyopt.frontend.python import objects
from polyopt.frontend.python.interpreter.frame import Env, Frame
from polyopt.frontend.python.semantics import arrays
from polyopt.frontend.python.signature import AccessStep
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import BoundMethod, ExternalObject, NamedTupleValue, Scalar, Value
from polyopt.runtime.class_inspection import MISSING, find_class_attribute, get_field_index, is_descriptor

_METHOD_STEMS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.MatMult: "matmul", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
}  # fmt: skip


def is_constructor(callee: Value) -> bool:
    """Return whether `callee` is a named tuple class whose constructor only stores its arguments."""
    return isinstance(callee, ExternalObject) and objects.get_constructor_fields(callee.value) is not None


def construct_record(frame: Frame, cls: ExternalObject, args: Sequence[Value], keywords: Env) -> NamedTupleValue:
    """Lower `cls(*args, **keywords)`. `is_constructor(cls)` must hold."""
    fields = objects.get_constructor_fields(cls.value) or ()
    if len(args) > len(fields) or keywords.keys() != set(fields[len(args) :]):
        raise LoweringError(f"this call of {cls.value.__name__}", "pass one value for each field")
    items = [*args, *(keywords[name] for name in fields[len(args) :])]
    if not all(isinstance(item, Scalar) for item in items):
        raise LoweringError(f"a new {cls.value.__name__} of anything but numbers", "use a plain tuple")
    record = NamedTupleValue(arrays.materialize_value(frame.cx, item) for item in items)
    record.cls, record.source, record.is_constructed = cls.value, cls, True
    record.overloads_operators = objects.overloads_operators(cls.value)
    return record


def read_attribute(frame: Frame, record: NamedTupleValue, name: str) -> Value:
    """Return the attribute `name` of `record`. Propagate the exceptions of `InputImporter.follow_step`."""
    stored = find_class_attribute(record.cls, name)
    if (index := get_field_index(stored)) is not None and index < len(record):
        return record[index]
    if record.is_constructed and type(stored) is not FunctionType and (stored is MISSING or is_descriptor(stored)):
        raise LoweringError(f"`.{name}` of a new {record.cls.__name__}", "use its fields and plain methods")
    value = frame.inputs.follow_step(record.source, AccessStep("attribute", name))
    if record.is_constructed:
        return BoundMethod(record, value) if type(stored) is FunctionType else value
    return replace(value, owner=record) if isinstance(value, BoundMethod) and value.owner is record.source else value


def find_overload(
    frame: Frame, operator: ast.operator | ast.unaryop, operands: Sequence[Value]
) -> tuple[Value, Sequence[Value]] | None:
    """Return the method that Python would call for `operator` and its arguments, or None if that is not certain."""
    stem, (left, *others) = _METHOD_STEMS[type(operator)], operands
    right, reflected = others[0] if others else None, f"__r{stem}__"
    if isinstance(left, NamedTupleValue):
        # The reflected method of a subclass has priority.
        if isinstance(right, NamedTupleValue) and right.cls is not left.cls and _defines_method(right, reflected):
            return None
        if _defines_method(left, f"__{stem}__"):
            return read_attribute(frame, left, f"__{stem}__"), others
    elif (
        isinstance(left, Scalar)
        and left.is_python
        and isinstance(right, NamedTupleValue)
        and _defines_method(right, reflected)
    ):
        return read_attribute(frame, right, reflected), (left,)
    return None


def _defines_method(record: NamedTupleValue, name: str) -> bool:
    return type(find_class_attribute(record.cls, name)) is FunctionType
