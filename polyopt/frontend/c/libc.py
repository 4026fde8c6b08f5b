"""The C library functions that regions may call."""

from collections.abc import Callable, Sequence

from polyopt.frontend.c.arithmetic import Number, build_nonzero_test, convert_number, wrap_condition, wrap_expression
from polyopt.frontend.c.types import C_INT, DOUBLE, FLOAT, Scalar, Target
from polyopt.ir import Expr, const, op
from polyopt.ir.ops import OPERATIONS
from polyopt.support.unpatched_modules import math

_FLOAT_FUNCTIONS: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{
        name: (operation.arity, lambda *args, name=name: op(name, *args))
        for name, operation in OPERATIONS.items()
        if operation.is_libm
    },
    "fabs": (1, lambda x: op("abs", x)),
    "fma": (3, lambda *args: op("fma", *args)),
    "nearbyint": (1, lambda x: op("rint", x)),
    "fdim": (2, lambda x, y: op("select", op("le", x, y), 0.0, x - y)),
}
_ROUNDING = {"lrint": "rint", "llrint": "rint", "lround": "round", "llround": "round"}
_ABSOLUTE = {"abs": "int", "labs": "long", "llabs": "long long"}
_TOTAL_FUNCTIONS = ("fabs", "floor", "ceil", "trunc", "round", "rint", "nearbyint", "copysign", "fmin", "fmax")
_CLASSIFICATION_FUNCTIONS = ("isnan", "isinf", "isfinite", "signbit")
_CONSTANTS = {"inf": math.inf, "huge_val": math.inf, "nan": math.nan}


def _split_precision_suffix(name: str, table: Sequence[str]) -> tuple[str, Scalar] | None:
    return (name, DOUBLE) if name in table else (name[:-1], FLOAT) if name[-1] == "f" and name[:-1] in table else None


def get_library_constant(name: str) -> Number | None:
    """Return the value of the builtin `name` that `INFINITY`, `HUGE_VAL` or `NAN` expands to, or None."""
    match = (
        _split_precision_suffix(name.removeprefix("__builtin_"), [*_CONSTANTS])
        if name.startswith("__builtin_")
        else None
    )
    return match and Number(match[1], const(_CONSTANTS[match[0]], match[1].type))


def can_set_errno(name: str) -> bool:
    """Return whether `name` is a math function that may set `errno`."""
    match = _split_precision_suffix(name.removeprefix("__builtin_") or name, [*_FLOAT_FUNCTIONS])
    return match is not None and match[0] not in _TOTAL_FUNCTIONS


def get_library_function(name: str, target: Target) -> tuple[int, Callable[..., Number]] | None:
    """Return the arity of the library function `name` and a function that lowers a call to it, or None."""
    name = name.removeprefix("__builtin_")
    if match := _split_precision_suffix(name, [*_FLOAT_FUNCTIONS]):
        (arity, build), float_type = _FLOAT_FUNCTIONS[match[0]], match[1]
        return arity, lambda *args: Number(float_type, build(*(convert_number(arg, float_type).expr for arg in args)))
    if match := _split_precision_suffix(name, [*_ROUNDING]):
        rounding, float_type = _ROUNDING[match[0]], match[1]
        result = target.get_integer_type("long long" if name.startswith("ll") else "long")
        return 1, lambda x: convert_number(Number(float_type, op(rounding, convert_number(x, float_type).expr)), result)
    if name in _ABSOLUTE:
        return 1, lambda x: _lower_abs(convert_number(x, target.get_integer_type(_ABSOLUTE[name])))
    if name in _CLASSIFICATION_FUNCTIONS:
        return 1, lambda x: wrap_condition(op(name, convert_number(x, DOUBLE).expr))
    if name == "isinf_sign":
        return 1, lambda x: _lower_isinf_sign(convert_number(x, DOUBLE).expr)
    if name == "expect":
        return (
            2,
            lambda x, _: (
                x if wrap_condition(build_nonzero_test(x)) == x else convert_number(x, target.get_integer_type("long"))
            ),
        )
    return None


def _lower_abs(x: Number) -> Number:
    return Number(x.ctype, op("abs", x.expr), x.index and op("abs", x.index), x.preconditions)


def _lower_isinf_sign(x: Expr) -> Number:
    sign = op("select", op("lt", x, 0), const(-1, C_INT.type), 1)
    return wrap_expression(C_INT, op("select", op("isinf", x), sign, 0))
