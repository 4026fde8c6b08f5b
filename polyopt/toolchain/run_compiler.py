"""Run the C compiler once, and distinguish a rejected input from a failure of the environment."""

import errno
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from polyopt.errors import ToolchainError
from polyopt.support import cache
from polyopt.support.signals import raise_pending_error
from polyopt.toolchain import find_compiler
from polyopt.toolchain.find_compiler import CompilerRejectionError

_STORAGE_MESSAGES = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)),
    str(signal.strsignal(signal.SIGXFSZ)),
)


def run_compiler(command: Sequence[str], source: str, flags: Sequence[str], libraries: Sequence[str] = ()) -> bytes:
    """Return the output file for `source`. The user's flags in `command` come last, so that they override `flags`.

    The build runs in the temporary directory, or in the cache directory if that is full or read-only.
    """
    raise_pending_error()
    flag_index = next((index for index, word in enumerate(command) if word.startswith("-")), len(command))
    launcher = os.path.abspath(command[0]), *command[1:flag_index]
    arguments = [*launcher, *flags, *command[flag_index:], "-pipe", "kernel.c", "-o", "kernel", *libraries]
    with suppress(OSError):
        return _build_in(tempfile.gettempdir(), arguments, source)
    try:
        return _build_in(str(cache.create_directory(cache.get_directory())), arguments, source)
    except OSError as error:
        raise cache.make_storage_error(error) from None


def _build_in(parent_directory: str, arguments: Sequence[str], source: str) -> bytes:
    """Return the compiler's output. Raise `OSError` if it or this process cannot write under `parent_directory`."""
    with tempfile.TemporaryDirectory(prefix="polyopt-", dir=parent_directory, ignore_cleanup_errors=True) as directory:
        Path(directory, "kernel.c").write_text(source, encoding="utf-8")
        status, diagnostics = _run_process(arguments, directory)
        if status == 0 and Path(directory, "kernel").exists():
            return Path(directory, "kernel").read_bytes()
    if status < 0:
        diagnostics += str(signal.strsignal(-status))
    for message in _STORAGE_MESSAGES:
        if message in diagnostics:
            raise OSError(message)
    if status < 0 or "terminated program" in diagnostics or "due to signal" in diagnostics:
        raise ToolchainError(f"a signal terminated {arguments[0]}: {diagnostics.strip():.200}")
    error_lines = [line for line in diagnostics.splitlines() if "error" in line.lower()]
    summary = f"{arguments[0]} failed with status {status}" if status else f"{arguments[0]} wrote no output file"
    raise CompilerRejectionError("\n  ".join([summary, *error_lines[:3], find_compiler.INSTALL_HINT]))


def _run_process(arguments: Sequence[str], directory: str) -> tuple[int, str]:
    """Return the exit status and stderr. A separate process group hides Ctrl-C from the compiler."""
    try:
        process = subprocess.Popen(
            arguments,
            cwd=directory,
            env={**os.environ, "TMPDIR": directory, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            process_group=0,
        )
    except OSError as error:
        raise ToolchainError(f"cannot run {arguments[0]}: {error.strerror}") from None
    with process:
        try:
            _, diagnostics = process.communicate()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode, diagnostics.decode(errors="replace")
