"""The interface of an exported function: its sizes, arguments, results and embedded constant tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polyopt.analysis.allocation import AllocationInfo
from polyopt.aot.export.output_parameters import OutputParameter, create_export_error, infer_output_parameters
from polyopt.emit.c.signatures import get_input_symbols
from polyopt.frontend.python.signature import LoweredFunction, resolve_path
from polyopt.ir import Buffer, Expr, Function, Var, op
from polyopt.ir.effects import Symbol
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.support.unpatched_modules import np
from polyopt.target.cpu import Machine


@dataclass(frozen=True)
class ExportInterface:
    sizes: tuple[Var, ...]
    arguments: tuple[Symbol, ...]
    results: tuple[OutputParameter, ...]
    written: frozenset[Buffer]
    tables: dict[Buffer, np.ndarray[Any, Any]]
    """The elements, in memory order, of the global and closure arrays that the function reads."""
    constants: dict[Var, int]
    """The sizes of `tables`."""
    guards: tuple[Expr, ...]

    @property
    def parameters(self) -> tuple[Symbol, ...]:
        return *self.sizes, *self.arguments, *(result.buffer for result in self.results)


def infer_interface(
    func: Callable[..., Any], lowered: LoweredFunction, optimized: Function, name_generator: NameGenerator
) -> ExportInterface:
    """Return the C interface of `func`, given its `lowered` and `optimized` forms, or raise `UnsupportedError`."""
    unoptimized = lowered.function
    paths = {param: source.path for param, source in zip(unoptimized.params, lowered.parameters, strict=True)}
    arguments = tuple(param for param, path in paths.items() if path[0].kind == "argument")
    sizes = tuple(
        var for var in get_input_symbols(Function("", arguments, ())) if isinstance(var, Var) and var not in arguments
    )
    written = frozenset(AllocationInfo(unoptimized, Machine()).written & set(unoptimized.params))
    guards = [*(op("le", 0, size) for size in sizes if _is_extent(size, arguments)), *optimized.guards]
    tables, constants = {}, {}
    for param in (param for param in unoptimized.params if param not in arguments):
        if not isinstance(param, Buffer) or param in written:
            raise create_export_error(
                unoptimized.location,
                f"the mutable global `{get_base_name(param.name)}`",
                "pass it as an argument",
            )
        array = resolve_path(paths[param], func, {})
        for size, length in zip(param.shape, array.shape, strict=False):
            if isinstance(size, Var) and size not in (*sizes, *arguments):
                constants[size] = length
            elif evaluate_expr(size, {}) is None:
                guards.append(op("eq", size, length))
        if any(isinstance(stride, Var) and stride not in param.shape for stride in param.strides):
            raise create_export_error(
                unoptimized.location,
                f"the non-contiguous global `{get_base_name(param.name)}`",
                "copy it with np.ascontiguousarray",
            )
        tables[param] = array.ravel(order="K").view(param.type.dtype)
    if unoptimized.unaligned:
        raise create_export_error(unoptimized.location, "unaligned arrays", "pass type strings, such as 'f64[N]'")
    results = infer_output_parameters(unoptimized, (*sizes, *arguments, *constants), name_generator)
    return ExportInterface(sizes, arguments, tuple(results), written, tables, constants, tuple(dict.fromkeys(guards)))


def _is_extent(size: Var, arguments: tuple[Symbol, ...]) -> bool:
    return any(size in param.shape for param in arguments if isinstance(param, Buffer))
