"""`Program`: the loops of a function, to inspect, transform and compile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

lazy from matplotlib.figure import Figure

from polyopt.api.c_origin import COrigin
from polyopt.api.python_origin import PythonOrigin
from polyopt.api.schedule_methods import ScheduleMethods, schedule_primitive
from polyopt.api.schedule_script import format_script
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.driver.variant_cache import VariantCache
from polyopt.errors import Error, UnsupportedError
from polyopt.frontend.python.type_strings import parse_type_arguments
from polyopt.ir import Function
from polyopt.options import Math, Options, TargetName
from polyopt.reports.formatting import DisplayText
from polyopt.reports.listing import format_listing
from polyopt.reports.scop_view import ScopView
from polyopt.support.compile_lock import compile_lock
from polyopt.support.pass_timer import report_pass_times
lazy from polyopt.driver.c_files import read_c_file
lazy from polyopt.emit.gpu.kernels import emit_device_source
lazy from polyopt.reports.explain import explain_schedule
lazy from polyopt.reports.html import render_html
lazy from polyopt.reports.plot import plot_iterations
lazy from polyopt.reports.terminal import render_program


@dataclass(frozen=True, eq=False, repr=False)
class Program(ScheduleMethods):
    """An immutable schedule. `kernel.program(...)` and `polyopt.from_c(...)` return one in source order."""

    origin: PythonOrigin | COrigin
    options: Options
    target: Target

    @classmethod
    def from_origin(cls, origin: PythonOrigin | COrigin, options: Options, *, tile: bool = True) -> Program:
        """Extract the scops of `origin`, in source order."""
        with compile_lock:
            target = replace(Target.from_options(options), tile=tile)
            return cls(pipelines.extract_scops(origin.function), (), origin, options, target)

    def _run_locked(self, callback: Callable[[], Any]) -> Any:
        with compile_lock:
            return callback()

    @schedule_primitive
    def optimize(self) -> Program:
        """Schedule automatically, as `jit` does. Manually transformed loops and their enclosing loops are preserved."""
        return replace(self, scop_function=pipelines.schedule_scops(self.scop_function, self.target))

    @cached_property
    def scops(self) -> tuple[ScopView, ...]:
        """The schedulable regions, with their isl objects."""
        return tuple(ScopView(scop, self.scop_function.function.hints) for scop in self.scop_function.scops)

    @cached_property
    def _listing(self) -> str:
        with compile_lock:
            return format_listing(self.scop_function)

    def __repr__(self) -> str:
        return self._listing

    def _repr_html_(self) -> str:
        return render_html(self._listing, self.scops)

    def __rich__(self) -> Any:
        return render_program(self._listing, self.scops)

    def script(self) -> DisplayText:
        """Return the source of `def schedule(p): ...`, which transforms the program in source order into this one."""
        with compile_lock:
            return DisplayText(format_script(self.history))

    def explain(self) -> DisplayText:
        """Report the loops, threading, vectorization, and applied and missed optimizations of each source line."""
        with compile_lock:
            return DisplayText(explain_schedule(self.scop_function, self.target))

    def plot(
        self,
        *loops: str,
        sizes: Mapping[str, int] | None = None,
        color: Literal["tile", "order"] | None = None,
        scop: int | None = None,
    ) -> Figure:
        """Plot iterations as points and dependences as arrows.

        Args:
            loops: up to two loops to use as axes. The default is the two outermost that are not tile loops.
            sizes: values of the size parameters.
            color: whether to color points by tile or by execution order.
            scop: the index of the scop to plot.
        """
        with compile_lock:
            return plot_iterations(self.scop_function.function.name, self.scops, loops, sizes or {}, color, scop)

    def _generate_code(self, target_name: TargetName, *, standalone: bool = False) -> Function:
        with compile_lock:
            target = replace(self.target, name=target_name, standalone=standalone)
            return pipelines.generate_code(self.scop_function, target)

    def source(self, language: Literal["c", "cuda", "opencl"] = "c") -> DisplayText:
        """Return the generated code in `language`. For a C program, "c" gives the whole rewritten file."""
        if language not in ("c", "cuda", "opencl"):
            raise ValueError(f'language must be "c", "cuda" or "opencl", not {language!r}')
        with compile_lock, report_pass_times(self.origin.function.name):
            if language == "c":
                return DisplayText(self.origin.emit_source(self._generate_code("cpu", standalone=True)))
            if language == "cuda" and isinstance(self.origin, PythonOrigin):
                return DisplayText(self.origin.emit_cuda_source(self.scop_function))
            return DisplayText(emit_device_source(self._generate_code(language), language, comments=True))

    def export(self, path: str | Path, *, name: str | None = None, force: bool = False) -> None:
        """Write the `.c` or `.cu` file `path` and its header. For a C program, write the rewritten file.

        `name` renames the function. A file that polyopt did not generate is overwritten only if `force` is set.
        """
        with compile_lock, report_pass_times(self.origin.function.name):
            if Path(path).suffix == ".cu":
                if not isinstance(self.origin, PythonOrigin):
                    raise ValueError('CUDA export requires a Python function; source("cuda") returns the kernels')
                self.origin.export_cuda(Path(path), self.scop_function, name, force=force)
                return
            self.origin.export_c(Path(path), self._generate_code("cpu", standalone=True), name, force=force)

    def compile(self) -> Callable[..., Any]:
        """Return a callable that runs this schedule. A call that fails its guards is scheduled automatically."""
        with compile_lock, report_pass_times(self.origin.function.name):
            return self.origin.compile_schedule(self.scop_function, self.target, self.options)


def create_program(kernel: VariantCache, /, *args: Any, **kwargs: Any) -> Program:
    """Return the program of `kernel` for the values or type strings in `args` and `kwargs`."""
    with compile_lock, report_pass_times(kernel.__name__):
        return Program.from_origin(
            PythonOrigin.from_kernel(kernel, parse_type_arguments(kernel.get_named_arguments(*args, **kwargs))),
            kernel.options,
        )


def from_c(
    path: str | Path,
    function: str | None = None,
    cflags: Sequence[str] = (),
    *,
    math: Math = "default",
    region: int | None = None,
) -> Program:
    """Return the program of a `#pragma scop` region in the C file `path`, or of the loops of `function`.

    Args:
        cflags: preprocessor flags, such as `["-DN=100", "-Iinclude"]`.
        math: the floating-point mode, as for `jit`.
        region: the zero-based index of the region, if there are several.
    """
    if isinstance(cflags, str):
        raise TypeError(f"cflags must be a list of flags, such as {cflags.split()}")
    options = Options(math=math).validate_values()
    with compile_lock:
        file = read_c_file(path, function=function, cflags=cflags, math=math)
    if file.blockers and (region is None or not file.regions):
        raise UnsupportedError(*file.blockers)
    if region not in range(len(file.regions)) and (region is not None or len(file.regions) > 1):
        functions = (candidate.function for candidate in file.regions)
        choices = "".join(
            f"\n  region={index} is in {func.name}, at line {func.location.line}"
            for index, func in enumerate(functions)
        )
        raise Error(f"{path}: several regions found; pass function or region:{choices}")
    return Program.from_origin(COrigin(file.regions[region or 0], tuple(cflags)), options)
