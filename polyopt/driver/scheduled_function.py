"""A function after scheduling and before code generation, which is the input of reports and of the autotuner."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.frontend.python.signature import LoweredFunction, resolve_path
from polyopt.ir import Buffer, Var
from polyopt.options import Options
from polyopt.polyhedral.detect_scops import ScopFunction


@dataclass(frozen=True)
class ScheduledFunction:
    """A scheduled variant. A kernel retains its manual and tuned ones, so that reports describe the code that runs."""

    lowered: LoweredFunction
    scop_function: ScopFunction
    target: Target

    def replace_size_hints(self, func: Callable[..., Any], arguments: Mapping[str, Any]) -> ScheduledFunction:
        """Return this schedule with the sizes of the call of `func` on `arguments` as its hints."""
        hints: dict[Var, int] = {}
        for param, origin in zip(self.lowered.function.params, self.lowered.parameters, strict=True):
            value = resolve_path(origin.path, func, arguments)
            sizes = zip(param.shape, value.shape, strict=False) if isinstance(param, Buffer) else [(param, value)]
            hints |= {var: int(size) for var, size in sizes if isinstance(var, Var) and var.type.is_integer}
        function = replace(self.scop_function.function, hints=frozendict(hints))
        return replace(self, scop_function=replace(self.scop_function, function=function))


def schedule_automatically(lowered: LoweredFunction, options: Options) -> ScheduledFunction:
    """Return the schedule that `jit` chooses for `lowered` with `options`."""
    target = Target.from_options(options)
    return ScheduledFunction(
        lowered, pipelines.schedule_scops(pipelines.extract_scops(lowered.function), target), target
    )
