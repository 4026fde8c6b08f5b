"""Compare the outcome of a compiled call with that of the interpreter."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Number
from types import FunctionType
from typing import Any, NamedTuple, cast

from polyopt.driver.variant_cache import VariantCache
from polyopt.errors import Error
from polyopt.frontend.python.type_strings import require_value_arguments
from polyopt.reports.formatting import format_table
from polyopt.runtime import bind_arguments
from polyopt.runtime.float_errors import suppress_float_errors
from polyopt.support.copy_arguments import copy_preserving_layout, iterate_members, preserve_external_arrays
from polyopt.support.signals import SignalGuard
from polyopt.support.unpatched_modules import math, np

CallOutcome = dict[str, Any]
"""The state after a call: its result or exception, its arguments, and the function's global and closure arrays."""


class Difference(NamedTuple):
    name: str
    absolute: float
    relative: float
    """`absolute` divided by the largest finite magnitude in the interpreter's value."""
    is_close: bool
    detail: str = ""


class Comparison(float):
    """The largest absolute difference. True if floats match to half their digits and all other values exactly."""

    differences: tuple[Difference, ...]

    def __new__(cls, differences: Sequence[Difference]) -> Comparison:
        comparison = super().__new__(cls, max((difference.absolute for difference in differences), default=0.0))
        comparison.differences = tuple(differences)
        return comparison

    def __bool__(self) -> bool:
        return all(difference.is_close for difference in self.differences)

    def __repr__(self) -> str:
        unequal = [difference for difference in self.differences if difference.absolute]
        if not unequal:
            return "identical to the interpreter: largest difference 0"
        outcome = "agrees with" if self else "DIFFERS from"
        rows = ((d.name, f"{d.absolute:.3g}", f"{d.relative:.3g}", d.detail) for d in unequal)
        columns = format_table(("value", "absolute", "relative", "where"), rows, ("absolute", "relative"))
        return f"{outcome} the interpreter: largest difference {float(self):.3g}\n{columns}"

    __str__ = __repr__


@suppress_float_errors()
def check_kernel(kernel: VariantCache, /, *args: Any, **kwargs: Any) -> Comparison:
    """Implement `Kernel.check`."""
    arguments = kernel.get_named_arguments(*args, **kwargs)
    require_value_arguments("check", arguments)
    expected = capture_outcome(
        kernel, partial(bind_arguments.call_interpreted, cast(FunctionType, kernel.py_func)), arguments
    )
    return compare_outcomes(capture_outcome(kernel, kernel.dispatch_call, arguments), expected)


def capture_outcome(
    kernel: VariantCache, run: Callable[[tuple[Any, ...]], Any], arguments: dict[str, Any]
) -> CallOutcome:
    """Call `run` on copies of `arguments` and return the outcome. The external arrays of `kernel` are restored."""
    argument_copies = copy_preserving_layout(arguments)
    with preserve_external_arrays(kernel.py_func) as external_arrays:
        with SignalGuard():  # the exception of a signal handler is not an outcome of the function
            try:
                result = run(tuple(argument_copies.values()))
            except Error:
                raise
            except Exception as error:
                result = error
        outputs = {"the result": result, **external_arrays}
        return {**(copy_preserving_layout(outputs) if external_arrays else outputs), **argument_copies}


def compare_outcomes(actual: CallOutcome, expected: CallOutcome) -> Comparison:
    """Compare each value in `expected` with the value of the same name in `actual`."""
    return Comparison(
        [difference for name in expected for difference in _iter_differences(name, actual[name], expected[name])]
    )


def _iter_differences(name: str, actual: Any, expected: Any) -> Iterator[Difference]:
    if isinstance(expected, np.ndarray | np.generic | Number) and np.asarray(expected).dtype.kind in "biufc":
        yield _compare_numbers(name, actual, expected)
    elif not _has_same_structure(actual, expected):
        yield _create_mismatch(name, f"{actual!r:.60}, not {expected!r:.60}")
    elif not isinstance(expected, BaseException):
        actual_parts = dict(iterate_members(name, actual))
        for path, part in iterate_members(name, expected):
            yield from _iter_differences(path, actual_parts.get(path), part)


def _has_same_structure(actual: Any, expected: Any) -> bool:
    """Return whether `actual` matches `expected`, ignoring the items of containers."""
    if isinstance(expected, BaseException):
        return isinstance(actual, type(expected))
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, tuple | list | dict):
        return len(actual) == len(expected)
    return not isinstance(expected, str | bytes) or actual == expected


def _create_mismatch(name: str, detail: str) -> Difference:
    return Difference(name, math.inf, math.inf, False, detail)


def _compare_numbers(name: str, actual: Any, expected: Any) -> Difference:
    """Compare numeric values. Dtypes must match only for NumPy values, since Python scalars may be promoted."""
    a, b = np.asarray(actual), np.asarray(expected)
    if a.dtype.kind not in "biufc":
        return _create_mismatch(name, f"{actual!r:.60}, not a number")
    if a.shape != b.shape or (a.dtype != b.dtype and isinstance(expected, np.ndarray | np.generic)):
        return _create_mismatch(name, f"{a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}")
    unequal = (a != b) & ((a == a) | (b == b))
    if not unequal.any():
        return Difference(name, 0.0, 0.0, True)
    inexact = b.dtype.kind in "fc"
    with np.errstate(all="ignore"):
        x, y = (side[unequal].astype(side.dtype if inexact else object) for side in (a, b))
        errors = np.nan_to_num(np.abs(x - y).astype(float), nan=math.inf, posinf=math.inf)
        scale = np.abs(b[np.isfinite(b)].astype(np.result_type(b, float))).max(initial=0)
        absolute, relative = float(errors.max()), float(errors.max() / scale)
    index = [int(k) for k in np.argwhere(unequal)[errors.argmax()]]
    is_close = inexact and relative <= math.sqrt(np.finfo(b.dtype).eps)
    return Difference(name, absolute, relative, is_close, f"at {index}" if index else "")
