"""Verify that a rewritten file compiles before it is written."""

from collections.abc import Sequence
from dataclasses import replace

from polyopt.errors import Error
from polyopt.frontend.c.parse.preprocess import CompilationError, run_compiler
from polyopt.frontend.c.parse.source_ranges import SourceFile, decode_source
from polyopt.support.pass_timer import time_pass
from polyopt.toolchain.compile_c import get_toolchain


class RewriteVerifier:
    """Compiles with the user's flags alone, and with polyopt's flags too, which enable OpenMP and vector builtins."""

    def __init__(self, source: SourceFile, cflags: Sequence[str]) -> None:
        self._source = source
        # gcc checks OpenMP's data-sharing clauses only when it generates code.
        self._flag_sets = [(*cflags, "-fsyntax-only"), (*get_toolchain().flags, *cflags, "-O0", "-S")]

    def find_new_error(self, content: bytes) -> str | None:
        """Return the compiler's first error for `content` under flags with which the input compiles, or None.

        Raises:
            CompilationError: neither `content` nor the input compiles under any of the flags.
        """
        input_errors = []
        for flags in self._flag_sets:
            if error := _find_error(replace(self._source, text=decode_source(content)), flags):
                if not (input_error := _find_error(self._source, flags)):
                    return error.reason
                input_errors.append(input_error)
        if len(input_errors) == len(self._flag_sets):
            raise input_errors[0]
        return None

    def require_valid(self, content: bytes) -> bytes:
        """Return `content`, or raise if it has a compilation error that the input does not have."""
        if reason := self.find_new_error(content):
            raise Error(f"{self._source.path}: the rewritten file does not compile: {reason}")
        return content


def _find_error(source: SourceFile, flags: Sequence[str]) -> CompilationError | None:
    try:
        with time_pass("c_compiler"):
            run_compiler(source, [], [*flags, "-o", "-"])
    except CompilationError as error:
        return error
    return None
