"""Convert the return values of an exported function to caller-allocated output parameters."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polyopt.analysis.loop_info import build_loop_nest
from polyopt.errors import Location, UnsupportedConstruct, UnsupportedError
from polyopt.ir import (
    BOOL,
    INT,
    ONE,
    ZERO,
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Expr,
    For,
    Function,
    If,
    Load,
    Return,
    ReturnedView,
    Stmt,
    Type,
    Var,
    While,
    cast,
    const,
    make_buffer,
)
from polyopt.ir.effects import Symbol, collect_symbols
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import get_direct_writes, map_statements, substitute_expr, walk_statements
from polyopt.ir.types import TYPE_BY_DTYPE
from polyopt.support.unpatched_modules import np

_ReturnValue = tuple[Expr, ...] | ReturnedView
"""The components of a scalar, or an array with real elements."""


@dataclass(frozen=True)
class OutputParameter:
    buffer: Buffer
    """C-contiguous, with its shape expressed in the inputs. A complex result has a last axis of length 2."""
    alias_of: Buffer | None = None
    """The argument or earlier result that the Python function returns at this position, if any."""
    copy_flag: Var | None = None
    """For an aliased result, the variable that is true if the caller requested a copy."""


def create_export_error(location: Location, construct: str, rewrite: str) -> UnsupportedError:
    """Return the error for a `construct` that cannot be exported."""
    return UnsupportedError(UnsupportedConstruct(location, f"{construct} for export", rewrite))


def infer_output_parameters(
    function: Function, input_symbols: Sequence[Symbol], name_generator: NameGenerator
) -> list[OutputParameter]:
    """Return one output parameter for each return value of `function`.

    All `return` statements must have the same number of values, with equal shapes that use only `input_symbols`.
    """
    returns = [stmt for stmt in walk_statements(function.body) if isinstance(stmt, Return)]
    rows = [list(_flatten_return_values(stmt, function)) for stmt in returns]
    if not any(rows):
        return []
    if len({len(row) for row in rows}) > 1:
        raise create_export_error(
            returns[0].location,
            "returns with different numbers of values",
            "return the same number of values on every path",
        )
    results: list[OutputParameter] = []
    for index, column in enumerate(zip(*rows, strict=True)):
        shapes = {tuple(_substitute_definitions(size, function) for size in _get_shape(value)) for value, _ in column}
        shape = shapes.pop()
        if shapes or not set().union(*map(collect_symbols, shape)) <= set(input_symbols):
            rewrite = "pass in an array that is large enough, and return a count"
            raise create_export_error(
                returns[0].location, "a result whose shape is not a function of the input sizes", rewrite
            )
        dtype = np.result_type(*(_get_element_type(value).dtype for value, _ in column))
        name = name_generator("result" if len(rows[0]) == 1 else f"result{index}")
        aliases = {alias for _, alias in column}
        alias = aliases.pop() if len(aliases) == 1 else None
        alias_of = results[alias].buffer if isinstance(alias, int) else alias
        copy_flag = Var(name_generator(f"{name}_needs_copy"), BOOL) if alias_of else None
        results.append(OutputParameter(make_buffer(name, TYPE_BY_DTYPE[dtype], shape), alias_of, copy_flag))
    return results


def _flatten_return_values(stmt: Return, function: Function) -> Iterator[tuple[_ReturnValue, Buffer | int | None]]:
    """Yield each value of `stmt`, with the argument or the index of the earlier value that it aliases."""
    values, pending = iter(stmt.values), [stmt.form]
    arrays: list[tuple[ReturnedView, int]] = []
    position = 0
    while pending:
        value: Any
        alias: Buffer | int | None = None
        match pending.pop():
            case ("tuple" | "list", *forms):
                pending += reversed(forms)
                continue
            case ("python" | "numpy", name):
                value = tuple(next(values) for _ in range(2 if name.startswith("complex") else 1))
            case ("array", name, _):
                value = next(values)
                if name.startswith("complex"):
                    value = replace(value, shape=(*value.shape, const(2)), strides=(*value.strides, ONE))
                arrays.append((value, position))
            case ("again", index):
                value, alias = arrays[index]
            case ("argument", index) if isinstance(param := function.params[index], Buffer):
                value, alias = ReturnedView(param, ZERO, param.shape, param.strides), param
            case ("constant", None):
                continue
            case _:
                raise create_export_error(stmt.location, "a returned string", "return numbers and arrays")
        yield value, alias
        position += 1


def _get_shape(value: _ReturnValue) -> tuple[Expr, ...]:
    if isinstance(value, ReturnedView):
        return value.shape
    return (const(2),) if len(value) == 2 else ()


def _get_element_type(value: _ReturnValue) -> Type:
    return value.buffer.type if isinstance(value, ReturnedView) else value[0].type


def _substitute_definitions(size: Expr, function: Function) -> Expr:
    """Replace the single-assignment scalars in `size` with their definitions in `function`."""
    counts = Counter(symbol for stmt in walk_statements(function.body) for symbol in get_direct_writes(stmt))
    for stmt in reversed(list(walk_statements(function.body))):
        if isinstance(stmt, Assign) and isinstance(stmt.target, Var) and counts[stmt.target] == 1:
            size = substitute_expr(size, {stmt.target: stmt.value}) if stmt.target not in function.params else size
    return size


def add_output_parameters(
    function: Function, results: Sequence[OutputParameter], name_generator: NameGenerator
) -> tuple[Function, dict[Symbol, Symbol]]:
    """Return `function` with `results` as parameters, and a map from each added parameter to its result.

    An array that is allocated and returned whole is computed in the caller's memory. Other values are copied there.
    """
    returns = [stmt for stmt in walk_statements(function.body) if isinstance(stmt, Return)]
    columns = list(zip(*(_flatten_return_values(stmt, function) for stmt in returns), strict=True))
    targets: list[Buffer] = []
    for result, column in zip(results, columns, strict=bool(returns)):
        values = {value for value, _ in column}
        value = values.pop()
        in_place = (
            not values
            and not result.alias_of
            and _is_whole_allocation(value, function)
            and _get_element_type(value) == result.buffer.type
        )
        targets.append(
            value.buffer
            if in_place and isinstance(value, ReturnedView) and value.buffer not in targets
            else result.buffer
        )

    def rewrite_statement(stmt: Stmt) -> Block:
        if isinstance(stmt, Alloc) and stmt.buffer in targets:
            return ()
        if not isinstance(stmt, Return):
            return (stmt,)
        stores: list[Stmt] = []
        for (value, _), result, target in zip(_flatten_return_values(stmt, function), results, targets, strict=True):
            block = _store_result(value, target, name_generator) if target is result.buffer else ()
            stores += [If(result.copy_flag, block)] if result.copy_flag else block
        return *stores, Return(location=stmt.location)

    result_by_parameter: dict[Symbol, Symbol] = {
        target: result.buffer for target, result in zip(targets, results, strict=False)
    }
    result_by_parameter |= {result.copy_flag: result.copy_flag for result in results if result.copy_flag}
    return replace(
        function, params=(*function.params, *result_by_parameter), body=map_statements(function.body, rewrite_statement)
    ), result_by_parameter


def _is_whole_allocation(value: _ReturnValue, function: Function) -> bool:
    if not isinstance(value, ReturnedView):
        return False
    dense = make_buffer("", value.buffer.type, value.shape)
    covers_buffer = (value.offset, value.strides, value.buffer.size) == (ZERO, dense.strides, dense.size)
    loops = (stmt for stmt in walk_statements(function.body) if isinstance(stmt, For | While))
    is_allocated_in_loop = any(Alloc(value.buffer) in walk_statements(loop.body) for loop in loops)
    return covers_buffer and not is_allocated_in_loop and Alloc(value.buffer) in walk_statements(function.body)


def _store_result(value: _ReturnValue, target: Buffer, name_generator: NameGenerator) -> Block:
    if not isinstance(value, ReturnedView):
        elements: list[Load] = [target[part] for part in range(2)] if target.shape else [target[()]]
        return tuple(Assign(element, cast(part, target.type)) for element, part in zip(elements, value, strict=True))
    source = Buffer(name_generator("returned"), value.buffer.type, value.shape, value.strides)
    iterators = tuple(Var(name_generator("i"), INT) for _ in value.shape)
    copy = Assign(target[iterators], cast(source[iterators], target.type))
    return Bind(source, value.buffer, value.offset), build_loop_nest(iterators, value.shape, copy)
