"""NumPy's error state and the warning filters.

Compiled code reports no floating-point error and no overflow of a NumPy integer. A call whose caller traps
those errors therefore runs in the interpreter.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from re import Pattern

from polyopt.support.unpatched_modules import np

type WarningFilter = tuple[str, Pattern[str] | None, type[Warning], Pattern[str] | str | None, int]

_NUMPY_WARNINGS = (RuntimeWarning, np.exceptions.ComplexWarning)


def is_trapping(filters: Sequence[WarningFilter]) -> bool:
    """Return whether a NumPy arithmetic error has any effect besides a printed warning, under the warning `filters`."""
    if any(mode not in ("ignore", "warn") for mode in np.geterr().values()):
        return True
    return any(_may_raise(category, filters) for category in _NUMPY_WARNINGS)


def _may_raise(category: type[Warning], filters: Sequence[WarningFilter]) -> bool:
    """Return whether `filters` make a warning of `category` an error for some message, module and line."""
    for action, message, filter_category, module, line in filters:
        if issubclass(category, filter_category):
            if action == "error":
                return True
            if message is None and module is None and line == 0:
                return False
    default_action: str = vars(warnings)["defaultaction"]
    return default_action == "error"


@contextmanager
def suppress_float_errors() -> Iterator[None]:
    """Disable the caller's floating-point traps, so that kernels run compiled code that can be timed."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield
