"""`expand_math_functions` defines exactly the approximations that a function needs."""

import pytest

from polyopt.emit.c.jit_entry import emit_jit_module
from polyopt.ir import F32, F64, Function, Return, Var, op
from polyopt.ir.printer import format_function
from polyopt.ir.verifier import verify_function
from polyopt.target.cpu import Machine
from polyopt.transforms.expand_math import expand_math_functions

x, y, v = Var("x", F64), Var("y", F32), Var("v", F64.to_vector())


def list_definitions(*values, **fields):
    function = expand_math_functions(Function("f", (x, y, v), (Return(values),), **fields))
    verify_function(function)
    return sorted((definition.name, str(definition.params[0].type)) for definition in function.math_functions)


@pytest.mark.covers_pass("expand_math")
def test_each_operation_and_type_is_defined_once():
    values = op("exp", op("exp", x)), op("exp", v), op("tanh", y), op("sin", x)
    assert list_definitions(*values) == [("exp", "f64"), ("exp", "f64v"), ("tanh", "f32")]


def test_operations_in_definitions_and_guards_are_defined():
    assert list_definitions(op("log10", y)) == [("log", "f64"), ("log10", "f32")]
    assert list_definitions(guards=(op("lt", op("exp", x), 2),)) == [("exp", "f64")]


def test_strict_mode_keeps_libm():
    assert list_definitions(op("exp", x), math="strict") == []


def test_dump_names_the_shared_values_of_a_definition():
    text = format_function(expand_math_functions(Function("f", (x,), (Return((op("exp", x),)),))))
    assert "def exp(a: f64):\n    t0 = " in text and "..." not in text


def test_printer_calls_libm_unless_the_function_has_a_definition():
    function = Function("f", (x,), (Return((op("exp", x),), ("python", "float")),))
    assert "po_exp_f64" not in emit_jit_module(function, Machine()).source
    assert "= po_exp_f64(x)" in emit_jit_module(expand_math_functions(function), Machine()).source
