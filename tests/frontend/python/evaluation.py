"""Differential testing by evaluating a function's IR, which is much cheaper than compiling it."""

import pkgutil
import warnings

import numpy as np
from numpy.lib.array_utils import byte_bounds
from support import assert_same_layouts, assert_same_value, copy_arguments_deeply, get_sharing_pattern
from support.ir_interpreter import FunctionExit, InterpreterState
from support.lowering import lower_and_verify

from polyopt import ir
from polyopt.frontend.python.signature import get_call_signature, resolve_path
from polyopt.ir.evaluate import evaluate_expr


class _ArrayState(InterpreterState):
    """Evaluates a lowered function on the memory of its aligned array arguments."""

    def __init__(self, variant, arguments):
        super().__init__()
        self.arguments, self.blocks = arguments, {}
        for param, argument, source in zip(variant.function.params, arguments, variant.parameters, strict=True):
            if isinstance(param, ir.Buffer):
                self._bind_array(param, argument)
            else:
                self.scalars[param] = getattr(np.asarray(argument), source.part or "real").item()
        self.scalars |= variant.function.hints

    def _bind_array(self, buffer, array):
        low, high = byte_bounds(array)
        start = array[(*(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides), ...)].real
        block = np.lib.stride_tricks.as_strided(start, [(high - low) // buffer.type.bytes], [buffer.type.bytes])
        cells = memoryview(block)
        self.blocks[id(cells)] = block
        self.memory[buffer] = cells, (array.ctypes.data - low) // buffer.type.bytes

    def execute_block(self, block):
        for stmt in block:
            if isinstance(stmt, ir.Return):
                raise FunctionExit(self._build_result(stmt.form, iter(stmt.values), []))
            if isinstance(stmt, ir.Check) and not self.evaluate_expression(stmt.condition):
                raise pkgutil.resolve_name(stmt.error if ":" in stmt.error else f"builtins:{stmt.error}")(stmt.message)
            super().execute_block([stmt])

    def _build_result(self, form, values, arrays):
        match form:
            case ("tuple" | "list" as kind, *items):
                return (tuple if kind == "tuple" else list)(self._build_result(item, values, arrays) for item in items)
            case ("python" | "numpy" as kind, name):
                number = self.evaluate_expression(next(values))
                number = (
                    complex(number, self.evaluate_expression(next(values))) if name.startswith("complex") else number
                )
                return number if kind == "python" else np.dtype(name).type(number)
            case ("array", name, is_writable):
                arrays.append(self._build_array(next(values), np.dtype(name), is_writable))
                return arrays[-1]
            case ("argument", index):
                return self.arguments[index]
            case ("again", index):
                return arrays[index]
        return form[1]

    def _build_array(self, view, dtype, is_writable):
        (cells, offset), unit = self.memory[view.buffer], view.buffer.type.bytes
        shape = [self.evaluate_expression(extent) for extent in view.shape]
        block = self.blocks.setdefault(id(cells), np.array(cells, view.buffer.type.dtype))
        strides = [self.evaluate_expression(stride) * unit for stride in view.strides]
        array = np.empty(shape, dtype)
        if array.size:
            array = np.ndarray(shape, dtype, block, (offset + self.evaluate_expression(view.offset)) * unit, strides)
        array.flags.writeable = is_writable
        return array


def _evaluate_call(variant, func, args):
    bound_arguments = dict(zip(get_call_signature(func).parameters, args, strict=True))
    state = _ArrayState(variant, [resolve_path(source.path, func, bound_arguments) for source in variant.parameters])
    assert all(evaluate_expr(guard, state.scalars) for guard in variant.function.guards), "the call fails its own guard"
    try:
        state.execute_block(variant.function.body)
    except FunctionExit as stop:
        return stop.args[0]
    raise AssertionError("the function did not return")


def get_outcome(func, *args):
    """Return `func(*args)`, or the exception that NumPy or a `Check` raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return func(*args)
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            return error


def compare_with_interpreter(func, *args, rtol=None, **options):
    """Assert that the lowered `func` matches the interpreter on `args`, and return the actual and expected outcome.

    Any two exceptions match. Raise `UnsupportedError` if the call does not compile.
    """
    expected_args, actual_args = copy_arguments_deeply(args), copy_arguments_deeply(args)
    variant = lower_and_verify(func, *actual_args, **options)
    expected, actual = get_outcome(func, *expected_args), get_outcome(_evaluate_call, variant, func, actual_args)
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert isinstance(expected, Exception) and isinstance(actual, Exception), f"{actual!r}, expected {expected!r}"
        return actual, expected
    assert_same_value(actual, expected, rtol=rtol, description="the result")
    assert_same_value(actual_args, expected_args, rtol=rtol, description="the arguments")
    assert_same_layouts(actual, expected)
    assert get_sharing_pattern((actual, actual_args)) == get_sharing_pattern((expected, expected_args)), (
        "arrays share memory differently"
    )
    return actual, expected
