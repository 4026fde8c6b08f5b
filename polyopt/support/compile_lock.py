"""The process-wide compile lock, and the reporting of internal compiler errors."""

import os
import sys
import threading
import warnings
from contextlib import ContextDecorator, suppress
from types import FunctionType

from polyopt.errors import PerformanceWarning
from polyopt.support.signals import SignalGuard, raise_pending_error

_EXTRA_FRAMES = 10_000
_FORK_TIMEOUT_SECONDS = 120
"""Ends a deadlock in which the compiling thread needs a lock that the forking thread holds."""


class _CompileLock(ContextDecorator):
    """A reentrant lock, because passes share isl's context and the interned IR nodes. It raises the recursion limit.

    An exception from a signal handler propagates out of the outermost `with` statement.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._entries: list[tuple[int, SignalGuard]] = []
        """For each open `with` statement, the previous recursion limit and the guard."""

    def __enter__(self) -> None:
        raise_pending_error(sys._getframe(1))
        guard = SignalGuard(sys._getframe(1))
        self._lock.acquire()
        try:
            guard.__enter__()
        except BaseException:
            self._lock.release()
            raise
        self._entries.append((sys.getrecursionlimit(), guard))
        sys.setrecursionlimit(self._entries[0][0] + _EXTRA_FRAMES)

    def __exit__(self, *exception_info: object) -> None:
        recursion_limit, guard = self._entries.pop()
        sys.setrecursionlimit(recursion_limit)
        self._lock.release()
        guard.__exit__(*exception_info)

    def acquire_for_fork(self) -> None:
        """Wait for another thread's compilation: the child would inherit its module locks and its partial imports."""
        self._lock.acquire(timeout=_FORK_TIMEOUT_SECONDS)

    def release_in_parent(self) -> None:
        with suppress(RuntimeError):  # the wait timed out, or a signal ended it
            self._lock.release()

    def release_in_child(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:  # the thread that holds the lock does not exist in the child
            self._lock, self._entries = threading.RLock(), []


compile_lock = _CompileLock()
os.register_at_fork(
    before=compile_lock.acquire_for_fork,
    after_in_parent=compile_lock.release_in_parent,
    after_in_child=compile_lock.release_in_child,
)


def summarize_internal_error(error: Exception) -> str:
    """Return a one-line summary of the internal `error`. With `POLYOPT_DEBUG=1`, raise it instead."""
    raise_pending_error()
    if is_env_flag_set("POLYOPT_DEBUG"):
        raise error
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"


def report_internal_error(error: Exception, func: FunctionType, consequence: str) -> None:
    """Warn that compiling `func` failed with the internal `error`. `consequence` describes the slower fallback."""
    cause = summarize_internal_error(error)
    message = (
        f"polyopt failed on {func.__name__} ({cause}), so {consequence}; set POLYOPT_DEBUG=1 for a traceback to report"
    )
    warnings.warn_explicit(message, PerformanceWarning, func.__code__.co_filename, func.__code__.co_firstlineno)


def is_env_flag_set(variable: str) -> bool:
    """Return whether the environment `variable` has a value other than "" and "0"."""
    return os.environ.get(variable, "0") not in ("", "0")
