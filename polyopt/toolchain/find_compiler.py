"""Locate the C compiler, and compute cache keys for what its output depends on. This starts no process."""

import os
import shlex
from functools import cache
from itertools import takewhile
from pathlib import Path

from polyopt.errors import ToolchainError
from polyopt.include import HEADER_DIRECTORY
from polyopt.support.cache import make_key

INSTALL_HINT = "install gcc or clang (`apt install gcc`, `dnf install gcc`, `xcode-select --install`), or set CC to one"

_CPU_FIELDS = ("vendor_id", "model", "cpu family", "cache size", "flags", "Features", "CPU part", "CPU implementer")


class CompilerRejectionError(ToolchainError):
    """The compiler ran, and rejected the source or a flag."""


def get_compiler_command() -> tuple[str, ...]:
    """Return the path of the compiler, then the remaining words of `CC`. Raise `ToolchainError` if there is none."""
    return _locate_compiler(os.environ.get("CC", ""), os.environ.get("PATH"))


def get_compiler_identity() -> str:
    """Return a cache key for the compiler and the processor."""
    return _compute_compiler_identity(get_compiler_command())


def find_compiler_identity() -> str | None:
    """Return `get_compiler_identity()`, or None if there is no compiler."""
    try:
        return get_compiler_identity()
    except ToolchainError:
        return None


def get_target_identity() -> str:
    """Return a cache key for the processor and the flags in `CC`. Code that any compiler built for it can run here."""
    flags = [word for word in _split_command(os.environ.get("CC", "")) if word.startswith("-")]
    return make_key(flags, _describe_processor())


def _split_command(cc_value: str) -> list[str]:
    try:
        return shlex.split(cc_value)
    except ValueError as error:
        raise ToolchainError(f"cannot read CC={cc_value!r}: {error}") from None


@cache
def _locate_compiler(cc_value: str, search_path: str | None) -> tuple[str, ...]:
    words = _split_command(cc_value)
    for name in words[:1] or ("gcc", "clang", "cc"):
        if program := _find_program(name, search_path):
            return program, *words[1:]
    raise ToolchainError(
        f"{f'CC={cc_value!r} names no program' if words else 'no C compiler was found'}\n  {INSTALL_HINT}"
    )


@cache
def _compute_compiler_identity(command: tuple[str, ...]) -> str:
    search_path = os.environ.get("PATH")
    programs = filter(None, (_find_program(word, search_path) for word in command))  # several with a launcher: ccache
    return make_key(command, list(map(_get_file_signature, programs)), _describe_processor())


def _find_program(name: str, search_path: str | None) -> str | None:
    """Like `shutil.which`. Importing `shutil` would add the compression libraries to every cached start."""
    directories = [""] if os.sep in name else (os.defpath if search_path is None else search_path).split(os.pathsep)
    candidates = (os.path.join(directory, name) for directory in directories)
    return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _get_file_signature(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@cache
def _describe_processor() -> list[str]:
    system = os.uname()
    if system.sysname != "Linux":
        return [system.machine, system.release, system.nodename]
    with open("/proc/cpuinfo") as lines:
        fields = [line for line in takewhile(str.strip, lines) if line.startswith(_CPU_FIELDS)]
    try:
        libc = os.confstr("CS_GNU_LIBC_VERSION")
    except OSError, ValueError:  # musl defines the name, and fails with EINVAL
        libc = None
    return [system.machine, str(libc), *fields]


@cache
def get_package_identity() -> str:
    """Return a cache key for polyopt's files. Unlike the version, it also changes when a checkout is edited."""
    signatures = []
    for directory, subdirectories, names in os.walk(Path(__file__).parent.parent):
        subdirectories[:] = set(subdirectories) - {"__pycache__"}
        signatures += [
            (name, _get_file_signature(f"{directory}/{name}")) for name in names if name.endswith((".py", ".so"))
        ]
    signatures += [
        (entry.name, _get_file_signature(entry.path)) for entry in os.scandir(HEADER_DIRECTORY) if entry.is_file()
    ]
    return make_key(sorted(signatures))
