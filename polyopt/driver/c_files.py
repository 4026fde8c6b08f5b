"""Run the C front end with the passes that it needs."""

from collections.abc import Sequence
from pathlib import Path

from polyopt.driver.pipelines import canonicalize_c_region, require_known_dump_passes
from polyopt.frontend.c import CFile, translate_c_file
from polyopt.ir import MathMode
from polyopt.support.compile_lock import compile_lock
from polyopt.support.pass_timer import report_pass_times, time_pass


@compile_lock
def read_c_file(
    path: str | Path,
    *,
    function: str | Sequence[str] | None = None,
    cflags: Sequence[str] = (),
    math: MathMode = "default",
) -> CFile:
    """Return the regions of the C file at `path` as IR. The parameters are those of `translate_c_file`."""
    require_known_dump_passes()
    with report_pass_times(Path(path).name), time_pass("frontend"):
        return translate_c_file(path, canonicalize_c_region, function=function, cflags=cflags, math=math)
