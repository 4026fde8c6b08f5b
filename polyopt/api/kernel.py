"""`jit` and `Kernel`: the public interface of a `VariantCache`."""

import sys
from collections.abc import Callable, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, overload

from polyopt.driver.variant_cache import VariantCache
from polyopt.errors import Error
from polyopt.options import Math, Options, TargetName
from polyopt.runtime.variants import BoundArguments
from polyopt.support.compile_lock import compile_lock
lazy from polyopt.api import serialization
lazy from polyopt.api.program import Program, create_program
lazy from polyopt.autotune.benchmark import TuningResult, tune_kernel
lazy from polyopt.frontend.python.type_strings import require_value_arguments
lazy from polyopt.integrations.dask.task_graph import apply_blockwise
lazy from polyopt.reports.compare_with_interpreter import Comparison, check_kernel
lazy from polyopt.reports.explain import explain_kernel
lazy from polyopt.reports.profile import Profile, profile_kernel


class Kernel[**P, R](VariantCache):
    """A function that is compiled on first call, once for each combination of argument types."""

    if TYPE_CHECKING:

        def __init__(self, func: Callable[P, R], options: Options) -> None: ...

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Kernel[P, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else MethodType(self, instance)

    @property
    def __annotations__(self) -> dict[str, Any]:  # type: ignore[override]
        """The annotations of `py_func`, evaluated lazily."""
        annotations: dict[str, Any] = self.py_func.__annotations__
        return annotations

    def __repr__(self) -> str:
        return f"<polyopt kernel {self.__qualname__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return serialization.reduce_kernel(self)

    def __dask_tokenize__(self) -> object:
        return serialization.compute_token(self)

    def __copy__(self) -> Kernel[P, R]:
        """Return `self`, as functions do. Copying through `__reduce__` would freeze the globals."""
        return self

    def __deepcopy__(self, memo: object) -> Kernel[P, R]:
        return self

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """Return the loops in source order. `args` and `kwargs` are values, or types such as `"f64[N,K]"`."""
        with compile_lock:
            return create_program(self, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Report the applied and missed optimizations of each source line, for the given values or types."""
        with compile_lock:
            return explain_kernel(self, *args, **kwargs)

    def check(self, /, *args: Any, **kwargs: Any) -> Comparison:
        """Return the largest difference from the interpreter in the result and arguments. Both run on copies."""
        return check_kernel(self, *args, **kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure the time, GFLOP/s and GB/s of each loop nest, on copies of the arguments."""
        self._require_cpu_call("profile", self.get_named_arguments(*args, **kwargs))
        return profile_kernel(self, *args, **kwargs)

    def tune(self, /, *args: Any, seconds: float = 60, **kwargs: Any) -> TuningResult:
        """Search schedules for `seconds`, on copies of the arguments. Install the fastest, for later processes too."""
        self._require_cpu_call("tune", self.get_named_arguments(*args, **kwargs))
        return tune_kernel(self, seconds, *args, **kwargs)

    def _require_cpu_call(self, method: str, arguments: Mapping[str, Any]) -> None:
        """Raise unless the target is the CPU and `arguments` are values. `method` names the caller."""
        if self.options.target != "cpu":
            raise Error(f'{method} supports only the CPU; use target="cpu"')
        require_value_arguments(method, arguments)

    def _handle_converted_miss(self, args: BoundArguments) -> Any:
        """Return a task graph if `args` contain a Dask array, and otherwise run the call."""
        if any(isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ())) for value in args):
            return apply_blockwise(self, self._name_arguments(args))
        return super()._handle_converted_miss(args)


@overload
def jit[**P, R](
    func: Callable[P, R],
    /,
    *,
    target: TargetName = ...,
    math: Math = ...,
    threads: int | None = ...,
    allow_python: bool = ...,
) -> Kernel[P, R]: ...
@overload
def jit[**P, R](
    *, target: TargetName = ..., math: Math = ..., threads: int | None = ..., allow_python: bool = ...
) -> Callable[[Callable[P, R]], Kernel[P, R]]: ...
def jit[**P, R](
    func: Callable[P, R] | None = None,
    /,
    *,
    target: TargetName = "cpu",
    math: Math = "default",
    threads: int | None = None,
    allow_python: bool = True,
) -> Kernel[P, R] | Callable[[Callable[P, R]], Kernel[P, R]]:
    """Compile `func` on its first call. Works as `@jit`, `@jit(math="fast")` and `jit(f)`.

    Args:
        target: where the code runs: "cpu", "cuda" or "opencl".
        math: "strict" evaluates floating-point arithmetic in source order, "default" may also reassociate
            reductions, and "fast" allows any algebraic identity of the real numbers.
        threads: the thread count. None uses OpenMP's default: `OMP_NUM_THREADS`, or the number of cores.
        allow_python: whether unsupported statements run in the interpreter, between the compiled ones.
            If False, they raise `UnsupportedError`.
    """
    options = Options(target, math, threads, allow_python).validate_values()
    return (lambda func: Kernel(func, options)) if func is None else Kernel(func, options)
