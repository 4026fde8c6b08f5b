"""Deliver the exception of a signal handler to the caller, wherever in the compiler the signal arrives.

A handler may raise any type at any bytecode, and `TimeoutError` is an `OSError`. Inside a `SignalGuard` the handler
still runs at once, but its exception is stored and propagates as a `BaseException` that no `except` clause of the
compiler matches. The outermost guard raises the original. During an import the exception is deferred, because a
partly initialized extension module aborts the process or cannot be imported again.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would add the creation of its enums to every start
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

lazy from polyopt._dispatch import replace_signal_handler

_MAX_DEFERRAL_SECONDS = 5.0
"""After this time, another signal also interrupts an import."""


class _Unwind(BaseException):
    """Propagates to the outermost guard in place of a handler's exception."""


class _Scope:
    """The state of the outermost guard of the main thread."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.thread_id = frame, threading.get_ident()
        self.error: BaseException | None = None
        self.deferral_deadline = float("inf")


_scope: _Scope | None = None


class SignalGuard:
    """A context manager. It has no effect outside the main thread, which alone runs signal handlers."""

    def __init__(self, frame: FrameType | None = None) -> None:
        """`frame` contains the `with` statement, and defaults to the caller. Imports around it defer nothing."""
        self._frame: FrameType | None = frame or sys._getframe(1)
        self._is_outermost = False

    def __enter__(self) -> None:
        global _scope
        frame, self._frame = self._frame, None
        if _scope is not None or threading.get_ident() != threading.main_thread().ident:
            return
        assert frame is not None, "a SignalGuard cannot be entered twice"
        for signal_number, handler in _get_handlers():
            if not isinstance(handler, _GuardedHandler):
                replace_signal_handler(signal_number, _GuardedHandler(handler))
        _scope, self._is_outermost = _Scope(frame), True

    def __exit__(self, *exception_info: object) -> None:
        global _scope
        if not self._is_outermost or _scope is None:
            return
        scope, _scope = _scope, None
        for signal_number, handler in _get_handlers():
            if isinstance(handler, _GuardedHandler):
                replace_signal_handler(signal_number, handler.original)
        if scope.error is not None and scope.error is not exception_info[1]:
            raise scope.error from scope.error.__cause__


def raise_pending_error(frame: FrameType | None = None) -> None:
    """Raise a handler's exception that was deferred, or that a finalizer or a callback from C discarded.

    Call this before storing a result, which the discarded exception may have changed. `frame` defaults to the caller.
    """
    scope = _scope
    if scope is None or scope.error is None or scope.thread_id != threading.get_ident():
        return
    if not _is_uninterruptible(frame or sys._getframe(1), scope):
        raise _Unwind if isinstance(scope.error, Exception) else scope.error


class _GuardedHandler:
    """Outside a guard, this behaves like the `original` handler."""

    def __init__(self, original: Callable[[int, FrameType | None], object]) -> None:
        self.original = original

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        scope = _scope
        if scope is None:
            self.original(signal_number, frame)
            return
        try:
            self.original(signal_number, frame)
            return
        except _Unwind:
            pass  # another signal interrupted the handler, and its exception is already stored
        except BaseException as error:
            scope.error = error
        now = time.monotonic()
        scope.deferral_deadline = min(scope.deferral_deadline, now + _MAX_DEFERRAL_SECONDS)
        raise_pending_error(scope.frame if now > scope.deferral_deadline else frame)


def _get_handlers() -> list[tuple[int, Callable[[int, FrameType | None], object]]]:
    return [(number, handler) for number in range(1, _signal.NSIG) if callable(handler := _signal.getsignal(number))]


def _is_uninterruptible(frame: FrameType | None, scope: _Scope) -> bool:
    """Return whether `frame` is in an import, a weakref callback, `__enter__` or `__exit__` entered within `scope`."""
    while frame is not None and frame is not scope.frame:
        code = frame.f_code
        if code.co_filename.startswith("<frozen importlib") or code.co_name in ("__enter__", "__exit__"):
            return True
        if frame.f_globals.get("__name__") == "weakref":  # Python would print an exception from its callbacks
            return True
        frame = frame.f_back
    return False


def _discard_foreign_scope() -> None:
    """After a fork, drop a scope that belongs to another thread: the child has only the forking thread."""
    global _scope
    if _scope is not None and _scope.thread_id != threading.get_ident():
        _scope = None


os.register_at_fork(after_in_child=_discard_foreign_scope)
