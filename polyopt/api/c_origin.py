"""A region of a C file as the origin of a program: how its code is emitted, exported and called."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from polyopt.aot.write_files import require_distinct, require_generated, write_files
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.errors import Error
from polyopt.ir import Function
from polyopt.options import Options
from polyopt.polyhedral.detect_scops import ScopFunction
from polyopt.toolchain import compile_c
lazy from polyopt.aot.rewrite.ffi_wrapper import ForeignFunction
lazy from polyopt.aot.rewrite.rewrite_file import splice_regions
lazy from polyopt.aot.rewrite.verification import RewriteVerifier
lazy from polyopt.frontend.c import GENERATED_TITLE, Region


@dataclass(frozen=True)
class COrigin:
    """A region of a C file."""

    region: Region
    cflags: tuple[str, ...]

    @property
    def function(self) -> Function:
        return self.region.function

    def _rewrite_file(self, code: Function) -> bytes:
        return splice_regions([(self.region, code)], compile_c.get_host_machine())

    def emit_source(self, code: Function) -> str:
        """Return the whole file, with the region replaced by `code`."""
        return self._rewrite_file(code).decode(errors="surrogateescape")

    def export_c(self, path: Path, code: Function, name: str | None, *, force: bool) -> None:
        """Verify the file with the region replaced by `code`, and write it to `path`."""
        if name is not None:
            raise Error("name is not supported for a C program, whose function cannot be renamed")
        file = self.region.file
        require_distinct([path], file.unit.input_paths)
        if not force:
            require_generated(path, rf"(?s)(.*\n)?{re.escape(GENERATED_TITLE)}\n")
        write_files({path: RewriteVerifier(file.source, self.cflags).require_valid(self._rewrite_file(code))})

    def compile_schedule(self, scop_function: ScopFunction, target: Target, options: Options) -> Callable[..., Any]:
        """Return a Python wrapper for the enclosing C function, with the region replaced by `scop_function`."""
        code = pipelines.generate_code(scop_function, replace(target, standalone=True))
        return ForeignFunction(self.region, self._rewrite_file(code), self.cflags)
