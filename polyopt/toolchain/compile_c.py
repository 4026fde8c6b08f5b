"""Probe the features of the C compiler and the processor, and build shared libraries."""

import ctypes
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache as memoize
from pathlib import Path

from polyopt.support import cache
from polyopt.support.compile_lock import is_env_flag_set
from polyopt.support.pass_timer import time_pass
from polyopt.target.cpu import Machine
from polyopt.toolchain import find_compiler
from polyopt.toolchain.find_compiler import CompilerRejectionError
from polyopt.toolchain.run_compiler import run_compiler

FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
"""Never -ffast-math, which at link time makes the whole process flush subnormals to zero."""
GCC_FLAGS = ("--param=avoid-fma-max-bits=0", "--param=vect-max-peeling-for-alignment=0")
"""Peeling for alignment would make the rounding of a sum depend on the address of its array."""

_UNARY_FUNCTIONS = (
    "exp exp2 expm1 log log2 log10 log1p cbrt erf erfc sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
)
_VECTOR_MATH = {**dict.fromkeys(_UNARY_FUNCTIONS.split(), "v"), **dict.fromkeys(("pow", "hypot", "atan2"), "vv")}
_OPENMP_PROBE_SOURCE = (
    "#include <omp.h>\nint main(void) {\nint n;\n#pragma omp parallel\nn = omp_get_max_threads();\nreturn !n;}"
)


@dataclass(frozen=True)
class Toolchain:
    """A C compiler, with the flags and libraries that it supports on the host processor."""

    compiler: tuple[str, ...]
    """The path of the compiler, then the flags in `CC`."""
    version: str
    flags: tuple[str, ...]
    libraries: tuple[str, ...]
    machine: Machine

    @property
    def has_openmp(self) -> bool:
        return "-fopenmp" in self.flags


def get_toolchain() -> Toolchain:
    """Return the toolchain that `CC` or `PATH` selects. It is probed once, and the result is cached on disk."""
    return _load_toolchain(find_compiler.get_compiler_command())


def get_host_machine() -> Machine:
    """Return the parameters of the host processor, as probed with the current toolchain."""
    return get_toolchain().machine


@time_pass("c_compiler")
def build_library(source: str, flags: Sequence[str] = ()) -> str:
    """Compile `source` with the extra `flags` into a cached shared library, and return its key for `load_library`."""
    toolchain = get_toolchain()
    arguments = (*toolchain.flags, *flags, "-w", "-shared", "-fPIC")
    key = cache.make_key("library", find_compiler.get_compiler_identity(), arguments, source)
    if is_env_flag_set("POLYOPT_TIME_PASSES") or not any(cache.iterate_entries(key)):
        cache.add_entry(key, run_compiler(toolchain.compiler, source, arguments, toolchain.libraries))
    return key


@memoize
def _load_toolchain(command: tuple[str, ...]) -> Toolchain:
    key = cache.make_key("toolchain", find_compiler.get_compiler_identity(), Path(__file__).read_bytes())
    serialized = next((content for _, content in cache.iterate_entries(key)), None)
    if serialized is None:
        serialized = json.dumps(_probe_toolchain(command)).encode()
        cache.add_entry(key, serialized)
    version, flags, libraries, vector_math, machine_fields = json.loads(serialized)
    machine = Machine(vector_math=frozenset(vector_math), **machine_fields)
    return Toolchain(command, version, tuple(flags), tuple(libraries), machine)


def _probe_toolchain(command: tuple[str, ...]) -> tuple[str, list[str], list[str], list[str], dict[str, int]]:
    """Return the version, flags, libraries, vector math functions and other `Machine` fields for `command`."""

    def can_compile(*flags: str, source: str = "int main(void) { return 0; }") -> bool:
        with suppress(CompilerRejectionError):  # other errors, such as a full disk, are unrelated to `flags`
            return bool(run_compiler(command, source, flags))
        return False

    native_flags = ["-march=native" if os.uname().machine == "x86_64" else "-mcpu=native"]
    native_flags = native_flags if can_compile(*native_flags, "-S") else []
    defines = run_compiler(command, "", [*native_flags, "-dM", "-E"]).decode(errors="replace").splitlines()
    macros = {name: value for _, name, value in (f"{line} ".split(" ", 2) for line in defines)}
    is_clang = "__clang__" in macros
    vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX__" in macros else 16
    flags = [*FLAGS, *native_flags]
    if vector_bytes == 64:
        flags.append("-mprefer-vector-width=512")
    if not is_clang and can_compile(*GCC_FLAGS, "-S"):
        flags += GCC_FLAGS
    flags.append("-fopenmp" if can_compile("-fopenmp", source=_OPENMP_PROBE_SOURCE) else "-fopenmp-simd")
    vector_math = _find_vector_math_functions("__x86_64__" in macros)
    vector_math = vector_math if vector_math and can_compile("-lmvec") else []
    if is_clang and vector_math and can_compile("-fveclib=libmvec", "-S"):
        flags.append("-fveclib=libmvec")
    machine_fields = {
        "vector_bytes": vector_bytes,
        "vector_registers": 32 if vector_bytes == 64 or "__aarch64__" in macros else 16,
        "fma": "__FMA__" in macros or "__ARM_FEATURE_FMA" in macros,
        **_read_cache_sizes(),
    }
    version = macros.get("__VERSION__", "").strip('" ')
    return (
        version if is_clang else f"gcc {version}",
        flags,
        ["-lmvec", "-lm"] if vector_math else ["-lm"],
        vector_math,
        machine_fields,
    )


def _find_vector_math_functions(is_x86: bool) -> list[str]:
    """Return the functions that have vector variants in glibc's libmvec. Each has them for every width or for none."""
    try:
        library = ctypes.CDLL("libmvec.so.1")
    except OSError:
        return []
    return [
        name + suffix
        for name, operands in _VECTOR_MATH.items()
        for suffix, lanes in (("", 2), ("f", 4))
        if hasattr(library, f"_ZGV{'b' if is_x86 else 'n'}N{lanes}{operands}_{name}{suffix}")
    ]


def _read_cache_sizes() -> dict[str, int]:
    sizes = {}
    for directory in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = ((directory / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction" and int(level) <= 3:
                sizes[f"l{level}"] = int(size.removesuffix("K")) << 10
    return sizes
