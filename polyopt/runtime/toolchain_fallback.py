"""Run a kernel in the interpreter while the toolchain cannot build or load its code."""

import time
import warnings
from collections.abc import Hashable
from types import FunctionType

from polyopt.errors import PerformanceWarning, ToolchainError

RETRY_SECONDS = 60.0
"""The time between attempts to compile, since a full disk or a missing compiler can be temporary."""


class ToolchainFallback:
    """The toolchain failures of one kernel and its outlined functions, which share one warning."""

    def __init__(self) -> None:
        self._retry_times: dict[Hashable, float] = {}
        self._has_warned = False

    def is_active(self, call_key: Hashable) -> bool:
        """Return whether compilation failed for `call_key` in the last `RETRY_SECONDS`."""
        return call_key in self._retry_times and time.monotonic() < self._retry_times[call_key]

    def record_failure(self, call_key: Hashable, func: FunctionType, error: ToolchainError) -> None:
        """Suspend compilation for `call_key`. On the first failure, warn that `func` is interpreted due to `error`."""
        if not self._has_warned:
            message = f"{func.__name__} runs in the interpreter: {error}"
            warnings.warn_explicit(message, PerformanceWarning, func.__code__.co_filename, func.__code__.co_firstlineno)
            self._has_warned = True
        self._retry_times[call_key] = time.monotonic() + RETRY_SECONDS
