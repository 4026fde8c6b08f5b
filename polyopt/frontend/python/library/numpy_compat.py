"""Probe the installed NumPy for behavior that differs between supported releases."""

from functools import cache

from polyopt.support.unpatched_modules import np


@cache
def has_weak_scalars_in_outer() -> bool:
    """Return whether `ufunc.outer` promotes Python scalars as weakly typed."""
    return bool(np.add.outer(1.0, np.zeros(1, np.float32)).dtype == np.float32)


@cache
def has_weak_scalars_in_at() -> bool:
    """Return whether `ufunc.at` promotes Python scalars as weakly typed.

    A strongly typed int64 would promote the uint64 to float64, which rounds the sum.
    """
    total = np.array([2**63], np.uint64)
    np.add.at(total, [0], 1)
    return bool(total[0] % 2)


@cache
def can_linspace_equal_infinities() -> bool:
    """Return whether `np.linspace(inf, inf, n)` returns infinities instead of NaNs."""
    with np.errstate(invalid="ignore"):
        return bool(np.isinf(np.linspace(np.inf, np.inf, 3)).all())


@cache
def can_repeat_empty_axis_negatively() -> bool:
    """Return whether `np.repeat` accepts a negative count for an empty axis."""
    try:
        np.repeat(np.zeros(0), -1)
    except ValueError:
        return False
    return True
