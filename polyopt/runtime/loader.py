"""Load compiled libraries through cffi, and manage their OpenMP runtime.

The runtime has three requirements. It must spin-wait only briefly between parallel loops, or it competes with BLAS
threads for cores. It must never be unloaded, because its idle threads still execute its code. Its threads must be
stopped before a `fork`, or the child deadlocks on threads that do not exist there.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache as memoize
from pathlib import Path
from typing import Any
lazy from tempfile import TemporaryDirectory

from polyopt._abi import ffi
from polyopt.errors import ToolchainError
from polyopt.support import cache

_SPIN_WAIT_ENVIRONMENT = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}
_OMP_PAUSE_SOFT = 1

_openmp_runtimes: dict[int, Any] = {}
"""For each OpenMP runtime in use, a library whose reference keeps it loaded."""


def load_library(key: str) -> Any | None:
    """Load the library that `build_library` cached under `key`, or return None if it was evicted.

    The library is unloaded when its last reference is dropped.
    """
    for path, content in cache.iterate_entries(key):
        try:
            return _open_library(str(path)) if path else _open_content(content)
        except OSError as error:
            if path is None or path.exists():
                raise ToolchainError(
                    f"cannot load compiled code: {error}\n"
                    "  if its file system is mounted noexec, set POLYOPT_CACHE_DIR to a directory on another"
                ) from None
    return None


def get_symbol_address(library: Any, name: str) -> int:
    """Return the address of the function `name` in `library` or its dependencies, or 0 if it is undefined."""
    try:
        return int(ffi.cast("uintptr_t", getattr(library, name)))
    except ffi.error:
        return 0


@memoize
def preload_openmp() -> None:
    """Load libgomp if it is installed, so that threadpoolctl finds it before any kernel has run."""
    with suppress(OSError):
        _open_library("libgomp.so.1")


def _open_content(content: bytes) -> Any:
    """Load the library `content` through a temporary file, which is deleted immediately so that no exit leaks it."""
    with ExitStack() as cleanup:
        try:
            path = Path(cleanup.enter_context(TemporaryDirectory(prefix="polyopt-")), "kernel")
            path.write_bytes(content)
        except OSError as error:
            raise cache.make_storage_error(error) from None
        return _open_library(str(path))


def _open_library(path: str) -> Any:
    with _set_spin_wait_environment():
        library = ffi.dlopen(path)
        runtime = get_symbol_address(library, "omp_get_max_threads")
        if runtime and _openmp_runtimes.setdefault(runtime, library) is library:
            ffi.dlopen(path, os.RTLD_NOW | os.RTLD_NODELETE)  # the interpreter's shutdown closes `library`
            library.omp_get_max_threads()  # LLVM's runtime reads the environment now; it has its own fork handlers
            if get_symbol_address(library, "omp_pause_resource_all") and not get_symbol_address(
                library, "kmp_get_blocktime"
            ):
                os.register_at_fork(before=lambda: library.omp_pause_resource_all(_OMP_PAUSE_SOFT))
    return library


@contextmanager
def _set_spin_wait_environment() -> Iterator[None]:
    """Set the spin-wait variables while a runtime may read them, unless the user has set them or `OMP_WAIT_POLICY`."""
    names = (
        [] if "OMP_WAIT_POLICY" in os.environ else [name for name in _SPIN_WAIT_ENVIRONMENT if name not in os.environ]
    )
    for name in names:
        os.putenv(name, _SPIN_WAIT_ENVIRONMENT[name])
    try:
        yield
    finally:
        for name in names:
            os.unsetenv(name)
