"""Call an IR function that was not lowered from a Python function."""

from types import FunctionType
from typing import Any

from polyopt._dispatch import Dispatcher
from polyopt.driver.specialize import build_variant
from polyopt.errors import RerunRequest
from polyopt.frontend.python.signature import (
    AccessPath,
    AccessStep,
    ExpectedArray,
    ExpectedScalar,
    InputAssumption,
    LoweredFunction,
    ParameterOrigin,
)
from polyopt.ir import Buffer, Function, Var
from polyopt.ir.names import get_base_name
from polyopt.runtime import bind_arguments, variants
from polyopt.runtime.gpu.host_callbacks import create_device_variant
from polyopt.runtime.variant_metadata import Priority
from polyopt.support.unpatched_modules import np


class IRKernel(Dispatcher):
    """Compiles an IR function without optimization. A call takes a number or an array for each of its `params`."""

    def __init__(self, function: Function, threads: int | None = None, target: str = "cpu") -> None:
        self.function = function
        names = [f"p{position}" for position in range(len(function.params))]
        self.py_func = eval(f"lambda {', '.join(names)}: None")
        self.py_func.__qualname__ = function.name
        paths: list[AccessPath] = [(AccessStep("argument", name),) for name in names]
        assumptions = dict(zip(paths, map(_get_assumption, function.params), strict=True))
        metadata = build_variant(
            LoweredFunction(function, tuple(map(ParameterOrigin, paths)), assumptions),
            self.py_func,
            {},
            Priority.SCHEDULED,
            target,
        )
        if target == "cpu":
            self._variants = (variants.create_compiled_variant(metadata, threads),)
        else:
            self._variants = (create_device_variant(metadata, self.py_func),)

    def _reset_variants(self) -> FunctionType:
        return bind_arguments.create_binder(self.py_func)

    def _handle_miss(self, args: tuple[Any, ...]) -> Any:
        converted = tuple(map(_convert_argument, self.function.params, args, strict=True))
        if not self._variants[0].can_run(self.py_func, converted):
            signature = ", ".join(repr(p) if isinstance(p, Buffer) else f"{p}: {p.type}" for p in self.function.params)
            raise ValueError(
                f"the arguments do not fit {self.function.name}({signature}): check their dtypes, shapes and strides, "
                "and that an array that is written is writable and overlaps no other"
            )
        return self.dispatch_call(converted)

    def _rerun_interpreted(self, args: tuple[Any, ...], request: RerunRequest) -> Any:
        raise request.error


def _get_assumption(param: Var | Buffer) -> InputAssumption:
    if isinstance(param, Buffer):
        return ExpectedArray(param.type.dtype, None)
    return ExpectedScalar({"z": int, "b": bool}.get(param.type.kind, param.type.dtype.type))


def _convert_argument(param: Var | Buffer, value: Any) -> Any:
    expected = _get_assumption(param)
    if not isinstance(expected, ExpectedScalar):
        return bind_arguments.to_numpy_view(value)
    if np.ndim(value) or np.asarray(value).dtype.kind not in ("biuf" if param.type.is_float else "biu"):
        raise TypeError(f"{get_base_name(param.name)} must be a number that fits {param.type}, not {value!r}")
    return expected.type(np.asarray(value).item())
