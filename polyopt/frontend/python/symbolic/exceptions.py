"""Internal exceptions that abort the lowering of a statement. None of them propagates to user code."""

from polyopt.ir import Expr
from polyopt.support.unpatched_modules import np


class LoweringError(Exception):
    """The statement cannot be compiled. `construct` names the cause, and `rewrite` suggests a workaround."""

    def __init__(self, construct: str, rewrite: str = "move it out of the compiled function") -> None:
        super().__init__(construct, rewrite)
        self.construct, self.rewrite = construct, rewrite


class KindMismatchError(LoweringError):
    """A variable would have to hold values that have no common representation."""


class TypeSplitRequired(LoweringError):
    """The statement must be lowered twice: once for each value of `condition`, the type tag of a `NumberUnion`."""

    def __init__(self, condition: Expr) -> None:
        super().__init__("this use of a number whose type depends on the path", "convert it with float() or int()")
        self.condition = condition


class PoisonedOperandError(Exception):
    """The statement uses the result of a statement that could not be compiled."""


class UnreachableCode(Exception):
    """The code emitted so far always raises, so the remainder of the path is unreachable."""


class RestartLowering(Exception):
    """A new entry of `LoweringDecisions` must apply from the start of the function."""


def get_error_name(error: type[BaseException]) -> str:
    """Return the name by which a `Check` identifies the exception class `error`."""
    return error.__name__ if error.__module__ == "builtins" else f"{error.__module__}:{error.__qualname__}"


def create_casting_error(dtypes: str) -> Exception:
    """Return NumPy's exception for a ufunc result that cannot be cast to its output. `dtypes` names both dtypes.

    The exception class is private and does not accept a message, so a failing ufunc call creates the instance.
    """
    result, target = dtypes.split()
    try:
        np.add(np.zeros(1, result), np.zeros(1, result), out=np.zeros(1, target))
    except TypeError as error:
        return error
    return TypeError(f"cannot cast {result} to {target}")
