"""Select, load and compile the variants of a function. The C extension dispatches calls; this handles its misses."""

import functools
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

from polyopt._dispatch import Dispatcher, Variant, are_float_errors_trapped
from polyopt.errors import Error, Location, RerunRequest, ToolchainError, UnsupportedConstruct, UnsupportedError
from polyopt.options import Options
from polyopt.runtime import bind_arguments, loader, variant_metadata, variants
from polyopt.runtime.fingerprint import compute_fingerprint
from polyopt.runtime.toolchain_fallback import ToolchainFallback
from polyopt.runtime.variant_metadata import FallbackMetadata, Priority, VariantMetadata
from polyopt.runtime.variants import BoundArguments
from polyopt.support import cache
from polyopt.support.compile_lock import compile_lock, is_env_flag_set
from polyopt.support.signals import raise_pending_error
from polyopt.support.unpatched_modules import np
from polyopt.toolchain import find_compiler
from polyopt.toolchain.find_compiler import CompilerRejectionError
lazy from polyopt.driver.scheduled_function import ScheduledFunction
lazy from polyopt.driver.specialize import build_variant, specialize_function
lazy from polyopt.fallback import driver
lazy from polyopt.fallback.outlined_kernels import OutlinedKernelCache
lazy from polyopt.frontend import python
lazy from polyopt.frontend.python.signature import LoweredFunction
lazy from polyopt.runtime.gpu import device_arguments, host_callbacks

MAX_SPECIALIZED_VARIANTS = 8
"""The limit for one set of argument types. Further misses compile a general variant."""
MAX_VARIANTS = 64


class VariantCache(Dispatcher):
    """A callable that holds the variants of `py_func`. A miss loads another from the disk cache, or compiles it.

    The public methods are the interface of reports, the autotuner and integrations.
    """

    __name__: str
    __qualname__: str
    _needs_exact_results = False
    """Whether a returned scalar must have the type computed on the executed path, without promotion."""

    def __init__(self, func: Callable[..., Any], options: Options) -> None:
        func = func.py_func if isinstance(func, VariantCache) else func
        if not isinstance(func, FunctionType):
            raise TypeError(
                f"jit requires a function defined with def or lambda, not {func!r}; make @jit the innermost decorator"
            )
        functools.update_wrapper(self, func)
        self.py_func = func
        self.options = options.validate_values()
        self._honors_errstate = True
        self._miss_counts: Counter[tuple[object, ...]] = Counter()
        self._schedules: dict[Variant, ScheduledFunction] = {}
        """The schedules of the manually scheduled and autotuned variants."""
        self._fallback = ToolchainFallback()
        linecache.getlines(func.__code__.co_filename, func.__globals__)  # in case the file is edited before a call
        loader.preload_openmp()

    def get_named_arguments(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Bind `args` and `kwargs` to parameter names, apply defaults, and convert the values for the front end."""
        values = tuple(map(bind_arguments.to_numpy_view, self._bind_arguments(*args, **kwargs)))
        if self.options.target != "cpu":
            values = device_arguments.copy_arguments_to_host(self.options.target, values)
        return self._name_arguments(values)

    def lower_function(self, arguments: Mapping[str, Any]) -> LoweredFunction:
        """Return the IR of `py_func` for `arguments`, which are values or declared types."""
        with compile_lock:
            return python.lower_python_function(
                self.py_func, arguments, math=self.options.math, exact_powers=not self.options.allow_python
            )

    def install_optimized(
        self,
        lowered: LoweredFunction,
        arguments: Mapping[str, Any],
        *,
        schedule: ScheduledFunction | None = None,
        persist: bool = False,
    ) -> None:
        """Compile the already optimized `lowered` and install it as a variant.

        Args:
            arguments: the result of `get_named_arguments` that `lowered` was lowered for.
            schedule: the schedule that `lowered` was generated from, for `find_schedule`.
            persist: whether to store the variant in the disk cache, for later processes.
        """
        with compile_lock:
            self._refresh_binder()
            metadata = build_variant(lowered, self.py_func, arguments, Priority.SCHEDULED, self.options.target)
            variant = self._store_and_load_variant(metadata) if persist else self._load_variant(metadata)
            self._install_variant(variant)
            if schedule is not None:
                self._schedules[variant] = schedule

    def find_schedule(self, arguments: Mapping[str, Any]) -> ScheduledFunction | None:
        """Return the installed schedule whose variant accepts `arguments`, with their sizes as hints, or None."""
        values = tuple(arguments.values())
        for variant in self._variants:
            if variant in self._schedules and variant.can_run(self.py_func, values):
                return self._schedules[variant].replace_size_hints(self.py_func, arguments)
        return None

    def unload_variants(self) -> None:
        """Discard the installed variants, so that the next call reads the disk cache."""
        self._variants = ()
        self._schedules = {}

    def _reset_variants(self) -> FunctionType:
        """Discard all variants and return the argument binder. Called by the dispatcher."""
        self.unload_variants()
        self._miss_counts.clear()
        if is_env_flag_set("POLYOPT_DISABLE"):
            self._install_variant(
                variants.create_delegating_variant((), Priority.SCHEDULED, bind_arguments.call_interpreted)
            )
        return bind_arguments.create_binder(self.py_func)

    def _handle_miss(self, args: BoundArguments) -> Any:
        """Handle a call that no installed variant accepts. Called by the dispatcher."""
        numpy_args = tuple(map(bind_arguments.to_numpy_view, args))
        if not all(map(is_, numpy_args, args, strict=True)):
            return self.dispatch_call(numpy_args)
        return self._handle_converted_miss(args)

    def _handle_converted_miss(self, args: BoundArguments) -> Any:
        """Handle a miss in which each argument that has a NumPy view has been replaced by it."""
        if self.options.target != "cpu" and (arrays := device_arguments.find_device_arrays(self.options.target, args)):
            return device_arguments.call_with_device_arrays(
                self.options.target, args, arrays, self._is_compiled, self.dispatch_call
            )
        return self._compile_and_run(args)

    def _rerun_interpreted(self, args: BoundArguments, request: RerunRequest) -> Any:
        """Interpret a call that compiled code abandoned before any visible side effect."""
        if not self.options.allow_python:
            raise request.error.with_traceback(None)
        interpret = functools.partial(bind_arguments.call_interpreted, self.py_func)
        return interpret(args) if self.options.target == "cpu" else device_arguments.run_on_host(interpret, args)

    def _is_compiled(self, args: BoundArguments) -> bool:
        """Return whether a call with `args` runs without interpreter fallback."""
        if are_float_errors_trapped():
            return False
        if any(type(value) is int and not -(2**63) <= value < 2**63 for value in args):
            return False
        with compile_lock:
            runnable_variants = (candidate for candidate in self._variants if candidate.can_run(self.py_func, args))
            variant = next(runnable_variants, None) or self._find_or_compile_variant(args)
            self._install_variant(variant)
        return variant.priority != Priority.INTERPRETED

    def _compile_and_run(self, args: BoundArguments) -> Any:
        if are_float_errors_trapped():
            return bind_arguments.call_interpreted(self.py_func, args)
        if oversized_ints := [value for value in args if type(value) is int and not -(2**63) <= value < 2**63]:
            if not self.options.allow_python:
                raise OverflowError(
                    f"{self.__name__} accepts ints of up to 64 bits, not {oversized_ints[0].bit_length() + 1}"
                )
            return bind_arguments.call_interpreted(self.py_func, args)
        call_key = self.py_func.__code__, *map(_get_type_key, args)
        if self._fallback.is_active(call_key):
            return bind_arguments.call_interpreted(self.py_func, args)
        try:
            with compile_lock:
                has_variant = self._ensure_variant(args, call_key)
        except Error as error:
            if is_env_flag_set("POLYOPT_DEBUG"):
                raise
            raise error.with_traceback(None) from None  # hide internal frames: the message names the source line
        return self.dispatch_call(args) if has_variant else bind_arguments.call_interpreted(self.py_func, args)

    def _ensure_variant(self, args: BoundArguments, call_key: Hashable) -> bool:
        """Install a variant for `args`, unless another thread has. Return False if the call must be interpreted."""
        try:
            if not any(variant.can_run(self.py_func, args) for variant in self._variants):
                self._install_variant(self._find_or_compile_variant(args))
        except ToolchainError as error:
            may_be_internal_error = isinstance(error, CompilerRejectionError) and is_env_flag_set("POLYOPT_DEBUG")
            if may_be_internal_error or not self.options.allow_python or self.options.target != "cpu":
                raise
            self._fallback.record_failure(call_key, self.py_func, error)
            return False
        return True

    def _find_or_compile_variant(self, args: BoundArguments) -> Variant:
        """Return a variant that accepts `args`. Only successful misses count toward `MAX_SPECIALIZED_VARIANTS`."""
        type_key = tuple(map(_get_type_key, args))
        try:
            candidates = self._iter_candidate_variants(args, self._miss_counts[type_key] + 1)
            result = next(variant for variant in candidates if variant.can_run(self.py_func, args))
        except UnsupportedError as error:
            if not self.options.allow_python:
                raise
            result = self._store_and_load_variant(driver.plan_fallback(self.py_func, args, error.blockers))
        self._miss_counts[type_key] += 1
        return result

    def _iter_candidate_variants(self, args: BoundArguments, miss_count: int) -> Iterator[Variant]:
        """Yield variants that may accept `args`: cached ones first, then newly compiled ones."""
        general = miss_count > MAX_SPECIALIZED_VARIANTS
        if not (is_env_flag_set("POLYOPT_DUMP") or is_env_flag_set("POLYOPT_TIME_PASSES")):
            yield from self._load_cached_variants(general=general)

        if miss_count <= 2 * MAX_SPECIALIZED_VARIANTS or not self.options.allow_python:
            named_args, exact_results = self._name_arguments(args), self._needs_exact_results
            for candidate in specialize_function(
                self.py_func, named_args, self.options, general=general, exact_results=exact_results
            ):
                yield self._store_and_load_variant(candidate) if isinstance(candidate, VariantMetadata) else candidate
        location = Location(self.py_func.__code__.co_filename, self.py_func.__code__.co_firstlineno)
        raise UnsupportedError(
            UnsupportedConstruct(
                location, "inputs that change too often to specialize on, or exceed 64 bits", "pass them as arrays"
            )
        )

    def _load_cached_variants(self, *, general: bool) -> Iterator[Variant]:
        """Yield the usable cached variants. With no compiler installed, accept general ones and any compiler's."""
        identity = find_compiler.find_compiler_identity()
        for metadata in sorted(
            (
                variant_metadata.deserialize_metadata(content)
                for _, content in cache.iterate_entries(self._compute_cache_key())
            ),
            key=attrgetter("priority"),
        ):
            if isinstance(metadata, FallbackMetadata):
                is_usable = self.options.allow_python
            else:
                is_usable = identity is None or (
                    metadata.compiler_identity == identity and (general or metadata.priority is not Priority.GENERAL)
                )
            if is_usable:
                yield self._load_variant(metadata)

    def _install_variant(self, variant: Variant) -> None:
        raise_pending_error()
        if variant not in self._variants:
            self._variants = tuple(sorted((variant, *self._variants[: MAX_VARIANTS - 1]), key=attrgetter("priority")))
            self._schedules = {key: value for key, value in self._schedules.items() if key in self._variants}

    def _store_and_load_variant(self, metadata: VariantMetadata | FallbackMetadata) -> Variant:
        if content := variant_metadata.serialize_metadata(metadata):
            cache.add_entry(self._compute_cache_key(), content)
        return self._load_variant(metadata)

    def _load_variant(self, metadata: VariantMetadata | FallbackMetadata) -> Variant:
        if isinstance(metadata, VariantMetadata) and metadata.kernels:
            return host_callbacks.create_device_variant(metadata, self.py_func)
        if isinstance(metadata, VariantMetadata):
            return variants.create_compiled_variant(metadata, self.options.threads)
        create_outlined_kernel = functools.partial(_OutlinedKernel, options=self.options, fallback=self._fallback)
        return driver.create_fallback_variant(metadata, self.py_func, OutlinedKernelCache(create_outlined_kernel))

    def _compute_cache_key(self) -> str:
        """Return the cache key. It omits helpers, globals and the compiler, which each variant's metadata records."""
        options = self.options.target, self.options.math, self.options.threads == 1
        number_rules = self.options.allow_python, self._needs_exact_results
        versions = sys.version, sys.flags.optimize, np.__version__, find_compiler.get_package_identity()
        return cache.make_key(
            "kernel",
            compute_fingerprint(self.py_func),
            options,
            number_rules,
            versions,
            find_compiler.get_target_identity(),
        )

    def _name_arguments(self, args: BoundArguments) -> dict[str, Any]:
        values = (np.asarray(value) if type(value) is np.memmap else value for value in args)
        return dict(zip(bind_arguments.get_parameter_names(self.py_func.__code__), values, strict=True))


class _OutlinedKernel(VariantCache):
    """An outlined function. Its interpreted caller expects arrays of other libraries to be passed unconverted."""

    _needs_exact_results = True

    def __init__(self, func: FunctionType, options: Options, fallback: ToolchainFallback) -> None:
        super().__init__(func, options)
        self._fallback = fallback

    _handle_miss = VariantCache._compile_and_run


def _get_type_key(value: object) -> object:
    """Return the key by which misses on `value` are counted."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim
    if type(value) in (bool, str):
        return value
    return value.__code__ if type(value) is FunctionType else type(value).__qualname__
