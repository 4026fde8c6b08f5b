"""Lower calls of user-defined functions, and convert C library functions to IR operations or loops.

A self-contained function of floating-point numbers is lowered once, to a function of the module. Any other is expanded
at each call, where the static values of its integer and pointer arguments determine its subscripts and loop bounds.
"""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard

from pycparser import c_ast

from polyopt.analysis.loop_scope import LoopScope
from polyopt.errors import Location
from polyopt.frontend.c.arithmetic import Number, convert_number
from polyopt.frontend.c.context import Context, JumpContext
from polyopt.frontend.c.declarations import compute_element_count, declare_variable, divide_exactly, emit_store_loops
from polyopt.frontend.c.expressions import lower_expression, lower_number
from polyopt.frontend.c.libc import get_library_constant, get_library_function
from polyopt.frontend.c.lvalues import check_pointer_type, decay_to_pointer, load_value, lower_element, store_value
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.statements import enter_scope, lower_statements
from polyopt.frontend.c.symbols import Address, MemoryLvalue, Value
from polyopt.frontend.c.types import VOID, Array, CType, Pointer, Scalar
from polyopt.ir import ZERO, Buffer, Call, Expr, Function, Load, Return, Var, const, op
from polyopt.support.unpatched_modules import math


def lower_call(context: Context, node: c_ast.FuncCall) -> Value | None:
    """Lower the call `node`, and return its value, or None if its type is `void`."""
    name, arguments = ast_queries.get_identifier(node.name), ast_queries.get_items(node.args)
    if name is None or context.resolver.is_variable(name):
        raise context.create_error(node, "a call through a pointer", "call the function by its name")
    if definition := context.resolver.unit.find_function_definition(name):
        values = [lower_expression(context, argument) for argument in arguments]
        return _lower_user_call(context, context.resolver.unit.parse_declaration(definition)[0], values, node)
    if number := get_library_constant(name):
        return number
    if name.removeprefix("__builtin_") in ("memset", "memcpy") and len(arguments) == 3:
        return _lower_memset_or_memcpy(context, name.endswith("memset"), *arguments)
    if name == "free" and len(arguments) == 1 and _is_region_allocation(lower_expression(context, arguments[0])):
        return None
    arity, function = get_library_function(name, context.target) or (-1, None)
    if function is not None and arity == len(arguments):
        return function(*map(partial(lower_number, context), arguments))
    raise context.create_error(
        node, f"the call of `{name}`", "define it in this file, or move the call out of the region"
    )


def _lower_memset_or_memcpy(
    context: Context, is_memset: bool, target: c_ast.Node, source: c_ast.Node, size: c_ast.Node
) -> Value:
    """Lower `memset` with zero or `memcpy` to loops. `size` must cover whole elements or whole rows."""
    destination = lower_expression(context, target)
    source_value = lower_expression(context, source)
    count = context.to_offset(lower_number(context, size))
    is_zero_fill = is_memset and isinstance(source_value, Number) and source_value.index is ZERO
    is_copy = not is_memset and isinstance(source_value, Address) and isinstance(destination, Address)
    if not isinstance(destination, Address) or not (is_zero_fill or is_copy):
        raise context.create_error(target, "memset with a nonzero value, or memcpy of a variable", "write it as loops")
    first_element = _subscript_pointer(context, destination, (ZERO,), target)
    row_shape = first_element.buffer.shape[len(destination.lvalue.subscripts) :]
    if isinstance(source_value, Address):
        check_pointer_type(context, Pointer(destination.lvalue.ctype), source_value, source)
        first_source_element = _subscript_pointer(context, source_value, (ZERO,), source)
        source_row_shape = first_source_element.buffer.shape[len(source_value.lvalue.subscripts) :]
        if not context.try_assume(*(op("eq", a, b) for a, b in zip(row_shape, source_row_shape, strict=True))):
            raise context.create_error(source, "memcpy between rows of different lengths", "write it as loops")
    if isinstance(destination.lvalue.ctype, Scalar):
        count = compute_element_count(context, count, destination.lvalue.ctype, size)
    else:
        count = divide_exactly(context, count, math.prod(row_shape, start=const(first_element.type.bytes)), size)

    def build_store(indices: tuple[Var, ...]) -> tuple[Load, Expr]:
        value = (
            _subscript_pointer(context, source_value, indices, source)
            if isinstance(source_value, Address)
            else const(0, first_element.type)
        )
        return _subscript_pointer(context, destination, indices, target), value

    emit_store_loops(context, [count, *row_shape], build_store)
    return destination


def _subscript_pointer(context: Context, pointer: Address, indices: tuple[Expr, ...], node: c_ast.Node) -> Load:
    """Return `pointer[indices[0]][indices[1]]...`. Missing subscripts are 0."""
    lvalue: MemoryLvalue = pointer.with_offset(pointer.offset + indices[0]).lvalue
    while isinstance(lvalue.ctype, Array):
        indices = indices[1:] or (ZERO,)
        lvalue = decay_to_pointer(context, lvalue, node).with_offset(indices[0]).lvalue
    return lower_element(context, lvalue, node)


def _lower_user_call(
    context: Context, function: c_ast.FuncDef, arguments: list[Value], node: c_ast.FuncCall
) -> Value | None:
    name, parameters = function.decl.name, _get_parameters(function)
    if name in context.inline_stack:
        raise context.create_error(node, f"the recursive call of `{name}`", "write it as a loop")
    if len(parameters) != len(arguments) or not all(isinstance(parameter, c_ast.Decl) for parameter in parameters):
        raise context.create_error(node, f"a call that does not match the parameters of `{name}`", "correct the call")
    with _enter_function(context, name):
        return_type = context.resolver.resolve_region_type(function.decl.type.type)
        parameter_types = [context.resolver.resolve_parameter_type(p.type) for p in parameters if _is_plain_type(p)]
    numbers = [
        convert_number(argument, ctype)
        for argument, ctype in zip(arguments, parameter_types, strict=False)
        if isinstance(argument, Number) and _is_floating(ctype)
    ]
    if len(numbers) < len(arguments) or not _is_floating(return_type) or not _is_self_contained(context, function):
        return _expand_function(context, function, arguments, node)
    if name not in context.callees:
        context.callees[name] = _lower_function(context, function, [number.ctype for number in numbers], node)
    result = Var(context.resolver.generate_name(f"{name}_result"), return_type.type)
    context.emit_statement(Call(name, tuple(number.expr for number in numbers), (result,)))
    return Number(return_type, result)


def _get_parameters(function: c_ast.FuncDef) -> list[c_ast.Node]:
    return [parameter for parameter in function.decl.type.args or () if not isinstance(parameter, c_ast.Typename)]


def _is_plain_type(parameter: c_ast.Decl) -> bool:
    """Return whether the type of `parameter` is not derived, so that it cannot depend on another parameter."""
    return isinstance(parameter.type, c_ast.TypeDecl)


def _is_floating(ctype: CType) -> TypeGuard[Scalar]:
    return isinstance(ctype, Scalar) and ctype.type.is_float


def _is_self_contained(context: Context, function: c_ast.FuncDef) -> bool:
    """Return whether `function` and its callees use no global variable, macro or enumeration constant."""
    unit, pending, visited = context.resolver.unit, [function], {function.decl.name}
    while pending:
        caller = pending.pop()
        local_names = frozenset(p.name for p in _get_parameters(caller) if isinstance(p, c_ast.Decl))
        called = {node.name for node in ast_queries.walk_nodes(caller.body) if isinstance(node, c_ast.FuncCall)}
        for identifier in ast_queries.iter_free_identifiers([caller.decl.type, caller.body], local_names):
            if identifier not in called:
                return False
            if identifier.name not in visited and (definition := unit.find_function_definition(identifier.name)):
                visited.add(identifier.name)
                pending.append(unit.parse_declaration(definition)[0])
    return True


@contextmanager
def _enter_function(context: Context, name: str) -> Iterator[None]:
    """Make an empty scope of the function `name` current for the `with` block."""
    was_in_helper, context.resolver.in_helper = context.resolver.in_helper, True
    context.inline_stack.append(name)
    try:
        with enter_scope(context, ChainMap(), JumpContext(in_helper=True)):
            yield
    finally:
        context.resolver.in_helper = was_in_helper
        context.inline_stack.pop()


def _lower_function(
    context: Context, function: c_ast.FuncDef, parameter_types: list[Scalar], node: c_ast.FuncCall
) -> Function:
    """Return the self-contained `function` as IR. Its statements have no location, so they get that of each call."""
    params = tuple(
        Var(context.resolver.generate_name(parameter.name), ctype.type)
        for parameter, ctype in zip(_get_parameters(function), parameter_types, strict=True)
    )
    caller_values, context.static_values = context.static_values, {}
    with context.capture_block(LoopScope()) as body:
        context.location = Location()
        result = _expand_function(context, function, list(map(Number, parameter_types, params, strict=True)), node)
        assert isinstance(result, Number)
        context.emit_statement(Return((result.expr,)))
    context.static_values = caller_values
    return Function(function.decl.name, params, tuple(body))


def _expand_function(
    context: Context, function: c_ast.FuncDef, arguments: list[Value], node: c_ast.FuncCall
) -> Value | None:
    """Emit the body of `function` with `arguments`, and return its value."""
    name = function.decl.name
    with _enter_function(context, name):
        return_type = context.resolver.resolve_region_type(function.decl.type.type)
        result = context.jump_context.result = (
            None if return_type == VOID else declare_variable(context, f"{name}_result", return_type, node)
        )
        for parameter, argument in zip(_get_parameters(function), arguments, strict=True):
            ctype = context.resolver.resolve_parameter_type(parameter.type)
            variable = context.resolver.locals[parameter.name] = declare_variable(context, parameter.name, ctype, node)
            store_value(context, variable, argument, node)
        lower_statements(context, [function.body])
    value = load_value(context, result, node) if result else None
    argument_bases = [argument.lvalue.base for argument in arguments if isinstance(argument, Address)]
    if isinstance(value, Address) and isinstance(value.lvalue.base, Buffer) and value.lvalue.base not in argument_bases:
        raise context.create_error(node, f"the memory that `{name}` returns", "allocate it before the region")
    return value


def _is_region_allocation(pointer: Value) -> bool:
    return isinstance(pointer, Address) and isinstance(pointer.lvalue.base, Buffer)
