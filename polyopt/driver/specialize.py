"""The cold path: compile a variant of a function for the arguments of one call."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any

from polyopt._dispatch import Variant, classify_layout
from polyopt.backend.cpu.insert_interrupt_polls import insert_interrupt_polls
from polyopt.driver.pipelines import optimize_function, require_known_dump_passes
from polyopt.driver.target import Target
from polyopt.emit.c.jit_entry import emit_jit_module
from polyopt.errors import Error, ToolchainError, UnsupportedError
from polyopt.frontend import python
from polyopt.frontend.python import signature
from polyopt.frontend.python.signature import AccessPath, AccessStep, InputAssumption, LoweredFunction
from polyopt.ir import Buffer
from polyopt.ir.traversal import collect_variables
from polyopt.options import Options
from polyopt.runtime import bind_arguments
from polyopt.runtime.fingerprint import compute_fingerprint
from polyopt.runtime.variant_metadata import (
    AccessKind,
    Expectation,
    OverlapMode,
    PassingMode,
    Priority,
    VariantInput,
    VariantMetadata,
)
from polyopt.support.compile_lock import report_internal_error
from polyopt.support.pass_timer import report_pass_times
from polyopt.support.unpatched_modules import np
from polyopt.toolchain import compile_c, find_compiler
from polyopt.toolchain.find_compiler import CompilerRejectionError
lazy from polyopt.emit.gpu.host import emit_host_entry

_SCALAR_PASSING_MODES = {None: PassingMode.NUMBER, "real": PassingMode.REAL, "imag": PassingMode.IMAGINARY}
"""By the `ParameterOrigin.part` of a scalar parameter."""


def specialize_function(
    func: FunctionType, args: Mapping[str, Any], options: Options, *, general: bool, exact_results: bool = False
) -> Iterator[VariantMetadata | Variant]:
    """Yield a variant of `func` specialized for `args`, then a general one in case the first rejects them.

    If `general` is set, yield only the general variant.
    """
    require_known_dump_passes()
    for priority in (Priority.GENERAL,) if general else (Priority.SPECIALIZED, Priority.GENERAL):
        with report_pass_times(func.__name__):
            lowered = _lower_function(
                func, args, options, general=priority is Priority.GENERAL, exact_results=exact_results
            )
            metadata = _optimize_and_build(lowered, func, args, priority, options)
        yield metadata


def _optimize_and_build(
    lowered: LoweredFunction, func: FunctionType, args: Mapping[str, Any], priority: Priority, options: Options
) -> VariantMetadata:
    """Run the pipeline on `lowered` and compile the result. After an internal error, compile `lowered` itself."""
    target = replace(Target.from_options(options), cpu=compile_c.get_host_machine())
    try:
        function = optimize_function(lowered.function, target)
        return build_variant(replace(lowered, function=function), func, args, priority, target.name)
    except Exception as error:
        if isinstance(error, ToolchainError) and not isinstance(error, CompilerRejectionError):
            raise  # a toolchain failure, not an internal error
        unoptimized = replace(lowered, function=insert_interrupt_polls(lowered.function))
        metadata = build_variant(unoptimized, func, args, priority, target.name)._replace(is_cacheable=False)
        report_internal_error(error, func, "its loops run unoptimized")
        return metadata


def _lower_function(
    func: FunctionType, args: Mapping[str, Any], options: Options, *, general: bool, exact_results: bool
) -> LoweredFunction:
    try:
        return python.lower_python_function(
            func,
            args,
            math=options.math,
            general=general,
            separate_kernels=options.separates_kernels,
            exact_results=exact_results,
            exact_powers=not options.allow_python,
        )
    except Exception as error:
        if isinstance(error, Error) or not options.allow_python:
            raise
        report_internal_error(error, func, "it runs in the interpreter")
        raise UnsupportedError() from error


def build_variant(
    lowered: LoweredFunction, func: FunctionType, args: Mapping[str, Any], priority: Priority, target: str = "cpu"
) -> VariantMetadata:
    """Emit and compile `lowered` without optimizing it. For a GPU `target`, its function is a host program."""
    function = lowered.function
    if target == "cpu":
        code, kernels = emit_jit_module(function, compile_c.get_host_machine()), ()
    else:
        code, kernels = emit_host_entry(function, compile_c.get_host_machine(), target)
    input_table = build_input_table(lowered, func, args)
    index_by_path = {path: index for index, path in enumerate(input_table)}
    parameters = []
    for param, origin in zip(function.params, lowered.parameters, strict=True):
        passing_mode = _SCALAR_PASSING_MODES[origin.part]
        if isinstance(param, Buffer):
            passing_mode = PassingMode.WRITTEN if param in code.written else PassingMode.READ
            if param in code.written and input_table[origin.path].writable < 0:
                input_table[origin.path] = input_table[origin.path]._replace(writable=1)
            if priority is Priority.SPECIALIZED and (
                param in function.unaligned
                or not set(collect_variables(*param.strides)) <= set(collect_variables(*param.shape))
            ):
                array = signature.resolve_path(origin.path, func, args)
                input_table[origin.path] = input_table[origin.path]._replace(layout=classify_layout(array))
        parameters.append((index_by_path[origin.path], passing_mode))
    overlap = OverlapMode.NEVER
    if function.overlapping:
        overlap = OverlapMode.ALWAYS if priority is Priority.SPECIALIZED else OverlapMode.EITHER
    library = compile_c.build_library(code.source, ["-fno-strict-aliasing"] if function.overlapping else [])
    metadata = VariantMetadata(
        library, tuple(input_table.values()), tuple(parameters), code.exits, code.result_word_count, overlap, priority
    )
    return metadata._replace(kernels=kernels, compiler_identity=find_compiler.get_compiler_identity())


def build_input_table(
    lowered: LoweredFunction, func: FunctionType, args: Mapping[str, Any]
) -> dict[AccessPath, VariantInput]:
    """Return the dispatcher's table of the objects that `lowered` reads. Each entry follows those on its path."""
    pairs = zip(lowered.parameters, lowered.function.params, strict=True)
    ndim_by_path = {origin.path: len(param.shape) for origin, param in pairs if isinstance(param, Buffer)}
    table: dict[AccessPath, VariantInput] = {(): VariantInput(AccessKind.FUNCTION)}
    index_by_path: dict[AccessPath, int] = {(): 0}
    for path in lowered.inputs:
        for prefix in (path[:length] for length in range(1, len(path) + 1)):
            if prefix not in table:
                path_step = prefix[-1]
                owner = (
                    signature.resolve_path(prefix[:-1], func, args) if path_step.kind in ("cell", "default") else func
                )
                index_by_path[prefix] = len(table)
                access_kind = AccessKind[path_step.kind.upper()]
                if access_kind is AccessKind.ISINSTANCE:
                    table[prefix] = VariantInput(
                        access_kind, index_by_path[prefix[:-1]], operand=index_by_path[path_step.key]
                    )
                else:
                    table[prefix] = VariantInput(
                        access_kind, index_by_path[prefix[:-1]], path_step.key, _get_slot_index(path_step, owner)
                    )
        table[path] = _add_expectation(table[path], lowered.inputs[path], ndim_by_path.get(path))
    return table


def _get_slot_index(path_step: AccessStep, owner: FunctionType) -> int:
    """Return the index of the argument, closure cell or default value of `owner` that `path_step` selects."""
    code = owner.__code__
    match path_step.kind:
        case "argument":
            return bind_arguments.get_parameter_names(code).index(path_step.key)
        case "cell":
            return code.co_freevars.index(path_step.key)
        case "default":
            return min(code.co_varnames.index(path_step.key) - code.co_argcount, 0)
    return 0


def _add_expectation(table_entry: VariantInput, expected: InputAssumption, ndim: int | None) -> VariantInput:
    """Return `table_entry` with the guard for `expected`. `ndim` is the rank of the IR buffer, if there is one."""
    match expected:
        case signature.ExpectedArray(dtype, writable):
            if ndim is None:
                ndim = -1
            elif dtype.kind == "c":
                ndim -= 1  # the IR buffer has an extra axis for the real and imaginary parts
            writable_flag = -1 if writable is None else int(writable)
            return table_entry._replace(
                expectation=Expectation.ARRAY, fingerprint=np.dtype(dtype).name, length=ndim, writable=writable_flag
            )
        case signature.ExpectedScalar(type_) | signature.ExpectedInstance(type_, None):
            return table_entry._replace(expectation=Expectation.INSTANCE, fingerprint=compute_fingerprint(type_))
        case signature.ExpectedInstance(type_, int(length)):
            return table_entry._replace(
                expectation=Expectation.INSTANCE, fingerprint=compute_fingerprint(type_), length=length
            )
    assert isinstance(expected, signature.ExpectedConstant)
    return table_entry._replace(expectation=Expectation.CONSTANT, fingerprint=compute_fingerprint(expected.value))
