"""A Python function as the origin of a program: how its code is emitted, exported and called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from polyopt.driver import pipelines
from polyopt.driver.scheduled_function import ScheduledFunction
from polyopt.driver.target import Target
from polyopt.driver.variant_cache import VariantCache
from polyopt.emit.c.jit_entry import emit_jit_module
from polyopt.errors import UnsupportedError
from polyopt.frontend.python.signature import LoweredFunction
from polyopt.ir import Function
from polyopt.options import Options
from polyopt.polyhedral.detect_scops import ScopFunction
from polyopt.support.unpatched_modules import np
from polyopt.target.cpu import Machine
from polyopt.toolchain import compile_c
lazy from polyopt.aot.export.export_function import emit_sources, export_function


@dataclass(frozen=True)
class PythonOrigin:
    """A Python function, lowered for one set of arguments."""

    func: Callable[..., Any]
    lowered: LoweredFunction
    arguments: Mapping[str, Any]
    """The call's arguments, with None for each array so that the program does not keep it alive."""
    kernel_class: type[VariantCache]
    """The class of the callable that `compile_schedule` returns."""

    @classmethod
    def from_kernel(cls, kernel: VariantCache, arguments: Mapping[str, Any]) -> PythonOrigin:
        """Lower `kernel` for `arguments`."""
        without_arrays = {name: None if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
        return cls(kernel.py_func, kernel.lower_function(arguments), without_arrays, type(kernel))

    @property
    def function(self) -> Function:
        return self.lowered.function

    def emit_source(self, code: Function) -> str:
        """Return `code` as standalone C, or as the JIT's C source if the function cannot be exported."""
        try:
            return emit_sources(self.func, self.lowered, code, compile_c.get_host_machine()).code
        except UnsupportedError:  # not exportable, so return the JIT's source
            return emit_jit_module(code, compile_c.get_host_machine()).source

    def export_c(self, path: Path, code: Function, name: str | None, *, force: bool) -> None:
        """Write `code` to the C file `path` and its header."""
        export_function(path, self.func, self.lowered, code, compile_c.get_host_machine(), name=name, force=force)

    def emit_cuda_source(self, scop_function: ScopFunction) -> str:
        """Return `scop_function` as standalone CUDA."""
        return emit_sources(self.func, self.lowered, _generate_cuda_loops(scop_function), Machine(), cuda=True).code

    def export_cuda(self, path: Path, scop_function: ScopFunction, name: str | None, *, force: bool) -> None:
        """Write `scop_function` to the CUDA file `path` and its header."""
        export_function(
            path,
            self.func,
            self.lowered,
            _generate_cuda_loops(scop_function),
            Machine(),
            name=name,
            cuda=True,
            force=force,
        )

    def compile_schedule(self, scop_function: ScopFunction, target: Target, options: Options) -> Callable[..., Any]:
        """Return a new kernel with the code of `scop_function` installed as a variant."""
        optimized = replace(self.lowered, function=pipelines.generate_code(scop_function, target))
        kernel = self.kernel_class(self.func, options)
        kernel.install_optimized(
            optimized, self.arguments, schedule=ScheduledFunction(self.lowered, scop_function, target)
        )
        return kernel


def _generate_cuda_loops(scop_function: ScopFunction) -> Function:
    """Return the annotated loops of `scop_function`. The exporter maps them to the device after it adds its own."""
    return pipelines.generate_code(scop_function, Target(name="cuda"), stop="map_to_device")
