"""Build an IR function into a shared library using only the C emitter, with all warnings as errors."""

import ctypes
import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from polyopt.backend.cpu.vectorize.inner_loops import vectorize_inner_loops
from polyopt.emit.c.function import CPrinter
from polyopt.ir import Buffer, Function, Var
from polyopt.ir.verifier import verify_function
from polyopt.target.cpu import Machine
from polyopt.transforms.expand_math import expand_math_functions

COMPILERS = [
    pytest.param(name, marks=pytest.mark.skipif(not shutil.which(name), reason=f"no {name}"))
    for name in ("gcc", "clang")
]
WARNINGS = ["-std=c11", "-Wall", "-Wextra", "-Werror"]
COUNTING_ALLOCATOR = """
#include <stdlib.h>
#include <stdint.h>
int64_t live, peak;
static inline __attribute__((unused)) void *counted(size_t bytes) {
    int64_t *block = bytes < (size_t)1 << 40 ? aligned_alloc(64, (bytes + 127) / 64 * 64) : 0;
    if (!block) return 0;
    if (__atomic_add_fetch(&live, 1, __ATOMIC_RELAXED) > peak) peak = live;
    block[7] = 1;
    return block + 8;
}
static inline __attribute__((unused)) void dropped(void *memory) {
    int64_t *block = memory;
    if (block && !--block[-1]) { free(block - 8); __atomic_sub_fetch(&live, 1, __ATOMIC_RELAXED); }
}
#define PO_ALLOC(bytes) counted(bytes)
#define PO_RETAIN(p) ((void)((p) && ++((int64_t *)(p))[-1]))
#define PO_RELEASE(p) dropped(p)
"""


class CheckFailedError(Exception):
    """A check failed. The arguments are its message and its first value."""


class StandalonePrinter(CPrinter):
    portable = emits_source_comments = True

    def __init__(self, function, machine):
        super().__init__(function, machine, reserved=("live", "peak", "counted", "dropped", "status", "value", "run"))
        self.messages = []

    def emit_failure(self, check):
        self.messages.append(check.message)
        self.emit_line(f"status = {len(self.messages)};")
        if check.values:
            self.emit_line(f"*value = {self.format_expression(check.values[0])};")

    def emit_results(self, stmt):
        self.emit_line(f"*value = {self.format_expression(stmt.values[0])};")

    def generate_source(self):
        """Return the C source. All size variables must be parameters of the function."""
        body = self.format_body()
        parameters = ", ".join(map(self.format_declaration, self.function.params))
        unused = [f"(void){self.get_identifier(p)};" for p in self.function.params if p not in self.used_symbols]
        signature = f"int run(double *value, {parameters}) {{ int status = 0; (void)value;"
        return "\n".join([self.format_prelude(), signature, *unused, *body, "return status; }\n"])


class StandaloneLibrary:
    def __init__(
        self, function: Function, compiler="gcc", flags=(), machine=None, printer=StandalonePrinter, threads=3
    ):
        verify_function(function)
        machine = machine or Machine()
        function = expand_math_functions(vectorize_inner_loops(function, machine))
        verify_function(function)
        self.printer = printer(function, machine)
        self.source = self.printer.generate_source()
        # Only gcc builds use OpenMP, so that the process loads a single OpenMP runtime.
        openmp_flags = ["-fopenmp"] if compiler == "gcc" else []
        flags = ["-O1", "-march=native", "-ffp-contract=off", *openmp_flags, *flags]
        text = f"{COUNTING_ALLOCATOR}#define PO_THREADS {threads}\n{self.source}"
        with tempfile.TemporaryDirectory() as directory:
            library = Path(directory, hashlib.sha1(repr((text, compiler, flags)).encode()).hexdigest() + ".so")
            command = [compiler, *WARNINGS, *flags, "-shared", "-fPIC", "-xc", "-", "-o", library, "-lm"]
            process = subprocess.run(command, input=text, text=True, capture_output=True)
            assert process.returncode == 0, process.stderr[:4000]
            self.library = ctypes.CDLL(library)

    def __call__(self, *args):
        """Call the function, assert that it leaks no memory, and return its first result as a float."""
        value = ctypes.c_double()
        status = self.library.run(
            ctypes.byref(value), *map(_to_ctypes_argument, self.printer.function.params, args, strict=True)
        )
        assert ctypes.c_int64.in_dll(self.library, "live").value == 0
        if status:
            raise CheckFailedError(self.printer.messages[status - 1], value.value)
        return value.value

    @property
    def peak_block_count(self):
        """The maximum number of heap blocks that were live at the same time."""
        return ctypes.c_int64.in_dll(self.library, "peak").value


def _to_ctypes_argument(param: Var | Buffer, value):
    if isinstance(param, Var):
        return np.ctypeslib.as_ctypes_type(param.type.dtype)(value)
    assert value.dtype == param.type.dtype
    return ctypes.c_void_p(value.ctypes.data)
