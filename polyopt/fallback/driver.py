"""Create the driver of a partitioned function: the interpreted code that calls its outlined functions."""

import ast
import builtins
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from types import CellType, CodeType, FunctionType, LazyImportType, MethodType, ModuleType
from typing import Any, NamedTuple

from polyopt._dispatch import Variant
from polyopt.errors import PerformanceWarning, UnsupportedConstruct, UnsupportedError
from polyopt.fallback import partition
from polyopt.fallback.outline import HOOKS_NAME
from polyopt.fallback.outlined_kernels import CodeCache
from polyopt.frontend.python import source
from polyopt.frontend.python.interpreter import liveness
from polyopt.runtime import bind_arguments, variants
from polyopt.runtime.fingerprint import compute_fingerprint
from polyopt.runtime.variant_metadata import (
    AccessKind,
    Expectation,
    FallbackMetadata,
    VariantInput,
)
from polyopt.runtime.variants import BoundArguments
from polyopt.support.unpatched_modules import find_patched_builtins, np

CompileCallback = Callable[[FunctionType], Callable[..., Any]]


def plan_fallback(
    func: FunctionType, args: BoundArguments, blockers: Iterable[UnsupportedConstruct]
) -> FallbackMetadata:
    """Return the plan that interprets the statements of `func` that contain `blockers`, for the types of `args`."""
    if source.is_resumable(func.__code__):
        return FallbackMetadata((), frozenset(), is_cacheable=False)
    tree = source.load_source(func).tree
    blocked = partition.find_blocked_statements(tree, ((*blocker.callers, blocker.location)[0] for blocker in blockers))
    inputs = (VariantInput(AccessKind.FUNCTION), *_list_guarded_inputs(func, tree, args))
    inputs += tuple(_list_module_attributes(func, tree, inputs))
    if not blocked:  # An input is unsupported, rather than a statement.
        return FallbackMetadata(inputs, frozenset(range(len(partition.list_statements(tree)))), is_cacheable=False)
    return FallbackMetadata(
        inputs, blocked, is_cacheable=not partition.partition_function(tree, func.__code__, blocked).has_loops
    )


def create_fallback_variant(fallback_plan: FallbackMetadata, func: FunctionType, compile_: CompileCallback) -> Variant:
    """Return the variant that runs `fallback_plan` for any function with the code of `func`. It retains no closure."""
    if source.is_resumable(func.__code__):
        return variants.create_delegating_variant(
            fallback_plan.inputs, fallback_plan.priority, bind_arguments.call_interpreted
        )
    template = _DriverTemplate(func, fallback_plan.blocked, compile_)
    if func.__closure__:
        return variants.create_delegating_variant(
            fallback_plan.inputs, fallback_plan.priority, lambda func, args: template.bind_closure(func)(*args)
        )
    run = template.bind_closure(func)
    return variants.create_delegating_variant(fallback_plan.inputs, fallback_plan.priority, lambda _, args: run(*args))


def create_driver(func: FunctionType, blocked: frozenset[int], compile_: CompileCallback) -> Callable[..., Any]:
    """Return the driver of `func`, which takes one positional argument per parameter of `func`.

    `blocked` contains the indices of the statements to interpret. `compile_` turns a function into a kernel.
    """
    if source.is_resumable(func.__code__):
        return lambda *args: bind_arguments.call_interpreted(func, args)
    return _DriverTemplate(func, blocked, compile_).bind_closure(func)


class _DriverHooks(NamedTuple):
    """The run-time interface of a driver. The generated code accesses these fields by name."""

    outlined_kernels: list[Callable[..., Any]]
    resolve_callee: Callable[[Any], Any]
    warn_hot_loop: Callable[[int], None]


class _DriverTemplate:
    """The code objects of a driver and its outlined functions, independent of any closure."""

    def __init__(self, func: FunctionType, blocked: frozenset[int], compile_: CompileCallback) -> None:
        function_source, code = source.load_source(func), func.__code__
        self._blocked_lines = [
            stmt.lineno
            for index, stmt in enumerate(partition.list_statements(function_source.tree))
            if index in blocked
        ]
        partitioned = partition.partition_function(function_source.tree, code, blocked)
        self._outlined_code = [
            source.compile_source(replace(function_source, tree=outlined), code)
            for outlined in partitioned.outlined_functions
        ]
        self._driver_code = source.compile_source(replace(function_source, tree=partitioned.driver), code, HOOKS_NAME)
        self._name, self._compile = func.__name__, compile_
        self._compilable = CodeCache(partial(_is_compilable, code, _get_package_name(func)))
        self._warned = False

    def bind_closure(self, func: FunctionType) -> FunctionType:
        """Return the driver function, bound to the globals and the closure of `func`."""
        cells = dict(zip(func.__code__.co_freevars, func.__closure__ or (), strict=True))

        def create_function(code: CodeType) -> FunctionType:
            return FunctionType(code, func.__globals__, closure=tuple([cells[name] for name in code.co_freevars]))

        outlined_kernels = [self._compile(create_function(code)) for code in self._outlined_code]
        cells[HOOKS_NAME] = CellType(_DriverHooks(outlined_kernels, self.resolve_callee, self.warn_hot_loop))
        return create_function(self._driver_code)

    def resolve_callee(self, value: Any) -> Any:
        """Return a compiling wrapper if `value` is a user-defined function or method, and otherwise `value`."""
        if type(value) is FunctionType and self._compilable.get(value):
            return self._compile(value)
        if type(value) is MethodType and type(value.__func__) is FunctionType:
            return MethodType(self.resolve_callee(value.__func__), value.__self__)
        return value

    def warn_hot_loop(self, line: int) -> None:
        """Warn, once per driver, that the loop at `line` is hot and interpreted."""
        if not self._warned:
            self._warned = True
            cause = next((blocked for blocked in self._blocked_lines if blocked >= line), line)
            message = (
                f"a hot loop of {self._name} runs in the interpreter, because line {cause} cannot be "
                "compiled; move that line out of the loop, or pass allow_python=False to see a suggested rewrite"
            )
            warnings.warn(message, PerformanceWarning, stacklevel=2)


def _is_compilable(caller: CodeType, caller_package: str, helper: FunctionType) -> bool:
    """Return whether `helper` has source code, is not `caller`, and is not part of another installed package."""
    is_installed = helper.__code__.co_filename.startswith(_get_library_directories())
    if helper.__code__ is caller or (is_installed and _get_package_name(helper) != caller_package):
        return False
    try:
        source.load_source(helper)
    except UnsupportedError:
        return False
    return True


def _get_package_name(func: FunctionType) -> str:
    return str(func.__globals__.get("__name__")).partition(".")[0]


@cache
def _get_library_directories() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *(directory for directory in sys.path if directory.endswith("-packages"))


def _list_guarded_inputs(func: FunctionType, tree: ast.FunctionDef, args: BoundArguments) -> Iterator[VariantInput]:
    """Yield guards that trigger recompilation when a helper or the type of an argument, global or cell changes."""
    for position, value in enumerate(args):
        yield _add_expectation(VariantInput(AccessKind.ARGUMENT, operand=position), value)
    for name in sorted(liveness.find_mentioned_names(tree) & set(func.__code__.co_names)):
        # A guard on a lazy import would trigger the import, which the call may not need.
        if name in func.__globals__ and not isinstance(func.__globals__[name], LazyImportType):
            yield _add_expectation(VariantInput(AccessKind.GLOBAL, key=name), func.__globals__[name])
    for name in find_patched_builtins():
        yield _add_expectation(
            VariantInput(AccessKind.GLOBAL, key=name), func.__globals__.get(name, getattr(builtins, name))
        )
    for position, cell in enumerate(func.__closure__ or ()):
        with suppress(ValueError):  # The cell is empty.
            yield _add_expectation(VariantInput(AccessKind.CELL, operand=position), cell.cell_contents)


def _list_module_attributes(
    func: FunctionType, tree: ast.FunctionDef, inputs: tuple[VariantInput, ...]
) -> Iterator[VariantInput]:
    """Yield guards on the module functions, such as `np.sum`, that `tree` uses.

    They invalidate a plan when the monkeypatch that caused it is removed.
    """
    names = sorted({node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)})
    owners = [
        (index, func.__globals__.get(entry.key))
        for index, entry in enumerate(inputs)
        if entry.access_kind is AccessKind.GLOBAL
    ]
    indices, visited = count(len(inputs)), set[ModuleType]()
    for parent, owner in owners:  # The loop appends submodules, such as `np.linalg`.
        if type(owner) is ModuleType and owner not in visited:
            visited.add(owner)
            for name in names:
                if callable(value := vars(owner).get(name)) or type(value) is ModuleType:
                    owners.append((next(indices), value))
                    yield _add_expectation(VariantInput(AccessKind.ATTRIBUTE, parent, name), value)


def _add_expectation(entry: VariantInput, value: object) -> VariantInput:
    """Return `entry` with a guard that matches `value`: by dtype and rank, by fingerprint, or by type."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return entry._replace(expectation=Expectation.ARRAY, fingerprint=value.dtype.str, length=value.ndim)
    if isinstance(value, bool | FunctionType):
        return entry._replace(expectation=Expectation.CONSTANT, fingerprint=compute_fingerprint(value))
    return entry._replace(expectation=Expectation.INSTANCE, fingerprint=compute_fingerprint(type(value)))
