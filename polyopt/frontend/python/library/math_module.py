"""The `math` and `cmath` modules."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from polyopt.analysis.float_signs import is_never_negative, is_never_positive
from polyopt.frontend.python.library.arguments import to_number
from polyopt.frontend.python.library.builtins import round_to_int
from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import basic_indexing, casts, python_numbers, sequences, ufunc_scalar, ufuncs
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.values import (
    COMPLEX128,
    FLOAT64,
    Scalar,
    Value,
    scalar_from_constant,
    scalar_from_parts,
    to_python_bool,
    to_python_int,
)
from polyopt.ir import BOOL, F64, FALSE, INT, Expr, While, const
from polyopt.ir.builder import eq, fold_cast, fold_op, le, logical_and, logical_not, logical_or, lt, ne
from polyopt.support.unpatched_modules import math

_DOMAIN_ERROR_MESSAGE = "math domain error"
_NOT_POSITIVE_MESSAGE = "expected a positive input"
_POLE_MESSAGE = "expected a noninteger or positive integer, got {}"


@dataclass(frozen=True)
class RealFunction:
    """A `math` function of floats, which raises an exception where the C function returns NaN or overflows."""

    is_domain_error: Callable[..., Expr] = lambda *_: FALSE
    """Builds the condition on the arguments under which the function raises ValueError."""
    message: str = _DOMAIN_ERROR_MESSAGE
    """CPython's message for that error. A `{}` field is replaced with the argument."""
    overflows: bool = False
    operation: str | None = None


def _is_outside_unit_range(x: Expr) -> Expr:
    return lt(1, fold_op("abs", x))


def _is_gamma_pole(x: Expr) -> Expr:
    return logical_and(le(x, 0), eq(fold_op("floor", x), x))


_REAL_FUNCTIONS = {
    **dict.fromkeys(("atan", "asinh", "tanh", "erf", "erfc", "cbrt", "atan2", "copysign", "nextafter"), RealFunction()),
    **dict.fromkeys(("isnan", "isinf", "isfinite", "signbit", "fmax", "fmin"), RealFunction()),
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), RealFunction(overflows=True)),
    **dict.fromkeys(
        ("sin", "cos", "tan"), RealFunction(lambda x: fold_op("isinf", x), "expected a finite input, got {}")
    ),
    **dict.fromkeys(("log2", "log10"), RealFunction(lambda x: le(x, 0), _NOT_POSITIVE_MESSAGE + ", got {}")),
    **dict.fromkeys(
        ("asin", "acos"), RealFunction(_is_outside_unit_range, "expected a number in range from -1 up to 1, got {}")
    ),
    "sqrt": RealFunction(lambda x: lt(x, 0), "expected a nonnegative input, got {}"),
    "log1p": RealFunction(lambda x: le(x, -1), "expected argument value > -1, got {}"),
    "acosh": RealFunction(lambda x: lt(x, 1), "expected argument value not less than 1, got {}"),
    "atanh": RealFunction(lambda x: le(1, fold_op("abs", x)), "expected a number between -1 and 1, got {}"),
    "fabs": RealFunction(operation="abs"),
    "fmod": RealFunction(lambda x, y: logical_and(logical_or(fold_op("isinf", x), eq(y, 0)), eq(x, x), eq(y, y))),
    "gamma": RealFunction(_is_gamma_pole, _POLE_MESSAGE, overflows=True, operation="tgamma"),
    "lgamma": RealFunction(lambda x: logical_and(_is_gamma_pole(x), lt(-math.inf, x)), _POLE_MESSAGE, overflows=True),
}


def _convert_to_floats(cx: Builder, *values: Value) -> list[Expr]:
    return [casts.cast_scalar(to_number(cx, value), FLOAT64).real for value in values]


def _to_python_scalar(value: Expr) -> Scalar:
    return to_python_bool(value) if value.type == BOOL else Scalar(value, FLOAT64, is_python=True)


def _lower_real_function(cx: Builder, name: str, function: RealFunction, *values: Value) -> Scalar:
    """Lower `math.<name>(*values)` with the domain and overflow checks of `function`."""
    args = _convert_to_floats(cx, *values)
    python_numbers.call_at_compile_time(cx, getattr(math, name), *[1.0 if name == "acosh" else 0.5] * len(args))
    constants = [value.constant_value if isinstance(value, Scalar) else None for value in values]
    if all(constant is not None for constant in constants):
        return scalar_from_constant(python_numbers.call_at_compile_time(cx, getattr(math, name), *constants))
    if not (name == "sqrt" and is_never_negative(args[0], cx.assigned_values)):
        is_int = isinstance(values[0], Scalar) and values[0].is_python and values[0].dtype.kind != "f"
        message = _NOT_POSITIVE_MESSAGE if is_int and function is _REAL_FUNCTIONS["log2"] else function.message
        cx.emit_check(
            logical_not(function.is_domain_error(*args)), ValueError, message, *(args if "{}" in message else ())
        )
    result = fold_op(function.operation or name, *args)
    if name in ("exp", "exp2", "expm1") and is_never_positive(args[0], cx.assigned_values):
        return _to_python_scalar(result)
    return _to_python_scalar(python_numbers.check_float_overflow(cx, result, *args) if function.overflows else result)


def _create_real_lowering(name: str) -> Callable[..., Value]:
    def lower_call(cx: Builder, *x: Value) -> Scalar:
        return _lower_real_function(cx, name, _REAL_FUNCTIONS[name], *x)

    return lower_call


for _name in sorted(_REAL_FUNCTIONS):
    compiles(f"math.{_name}")(_create_real_lowering(_name))


@compiles("math.log")
def log(cx: Builder, x: Value, base: Value = None, /) -> Scalar:
    natural = _lower_real_function(cx, "log", _REAL_FUNCTIONS["log2"], x)
    return natural if base is None else python_numbers.apply_python_operator(cx, "divide", natural, log(cx, base))


@compiles("math.pow")
def pow_(cx: Builder, x: Value, y: Value, /) -> Scalar:
    base, exponent = _convert_to_floats(cx, x, y)
    pole = logical_and(eq(base, 0), lt(exponent, 0), lt(-math.inf, exponent))
    cx.emit_check(
        logical_and(logical_not(pole), python_numbers.is_real_power(cx, base, exponent)),
        ValueError,
        _DOMAIN_ERROR_MESSAGE,
    )
    return _to_python_scalar(python_numbers.check_float_overflow(cx, fold_op("pow", base, exponent), base, exponent))


@compiles("math.fma")
def fma(cx: Builder, x: Value, y: Value, z: Value, /) -> Scalar:
    args = _convert_to_floats(cx, x, y, z)
    result = cx.capture_value(fold_op("fma", *args))
    cx.emit_check(
        logical_or(eq(result, result), *(fold_op("isnan", arg) for arg in args)), ValueError, "invalid operation in fma"
    )
    return _to_python_scalar(python_numbers.check_float_overflow(cx, result, *args, message="overflow in fma"))


@compiles("math.isnormal")
def isnormal(cx: Builder, x: Value, /) -> Scalar:
    magnitude = fold_op("abs", *_convert_to_floats(cx, x))
    return to_python_bool(logical_and(le(sys.float_info.min, magnitude), lt(magnitude, math.inf)))


@compiles("math.issubnormal")
def issubnormal(cx: Builder, x: Value, /) -> Scalar:
    magnitude = fold_op("abs", *_convert_to_floats(cx, x))
    return to_python_bool(logical_and(lt(0, magnitude), lt(magnitude, sys.float_info.min)))


@compiles("math.isclose")
def isclose(
    cx: Builder,
    a: Value,
    b: Value,
    *,
    rel_tol: Value = scalar_from_constant(1e-9),  # noqa: B008
    abs_tol: Value = scalar_from_constant(0.0),  # noqa: B008
) -> Scalar:
    x, y, relative, absolute = _convert_to_floats(cx, a, b, rel_tol, abs_tol)
    cx.emit_check(
        logical_not(logical_or(lt(relative, 0), lt(absolute, 0))), ValueError, "tolerances must be non-negative"
    )
    tolerance_tests = (
        le(fold_op("abs", y - x), fold_op("abs", bound)) for bound in (relative * x, relative * y, absolute)
    )
    return to_python_bool(
        logical_or(eq(x, y), logical_and(fold_op("isfinite", x), fold_op("isfinite", y), logical_or(*tolerance_tests)))
    )


@compiles("math.hypot")
def hypot(cx: Builder, *x: Value) -> Scalar:
    first, *others = _convert_to_floats(cx, *x) or [const(0, F64)]
    return _to_python_scalar(
        reduce(lambda a, b: fold_op("hypot", a, b), others, first if others else fold_op("abs", first))
    )


def _create_rounding_lowering(name: str) -> Callable[..., Value]:
    def lower_call(cx: Builder, x: Value, /) -> Scalar:
        if name == "trunc" and isinstance(x, Scalar) and not hasattr(x.type, "__trunc__"):
            cx.emit_raise(TypeError, f"type {x.type.__name__} doesn't define __trunc__ method")
        return round_to_int(cx, to_number(cx, x), name)

    return lower_call


def _create_angle_lowering(ufunc: str) -> Callable[..., Value]:
    def lower_call(cx: Builder, x: Value, /) -> Scalar:
        return _to_python_scalar(
            ufunc_scalar.compute_element(cx, ufunc, [Scalar(_convert_to_floats(cx, x)[0], FLOAT64)], FLOAT64).real
        )

    return lower_call


for _name in ("floor", "ceil", "trunc"):
    compiles(f"math.{_name}")(_create_rounding_lowering(_name))
for _name in ("degrees", "radians"):
    compiles(f"math.{_name}")(_create_angle_lowering(_name))


@compiles("math.isqrt")
def isqrt(cx: Builder, n: Value, /) -> Scalar:
    """Correct the truncated floating-point square root of `n`, which is at most 1 too large."""
    number = cx.capture_value(basic_indexing.to_index(cx, n))
    cx.emit_check(le(0, number), ValueError, "isqrt() argument must be nonnegative")
    estimate = cx.emit_temporary(fold_cast(fold_op("sqrt", fold_cast(number, F64)), INT))
    cx.facts.set_range(estimate, 0, math.isqrt(INT.limits[1]))
    root = cx.emit_temporary(estimate - fold_cast(lt(number, estimate * estimate), INT), "_root")
    cx.facts.set_range(root, *cx.facts.compute_range(estimate))
    return to_python_int(root)


@compiles("math.gcd")
def gcd(cx: Builder, a: Value, b: Value, /) -> Scalar:
    pair = [cx.create_variable("_gcd", INT) for _ in range(2)]
    for var, value in zip(pair, (a, b), strict=True):
        cx.emit_assign(
            var,
            python_numbers.apply_python_operator(
                cx, "absolute", to_python_int(basic_indexing.to_index(cx, value))
            ).real,
        )
        cx.facts.set_range(var, 0, INT.limits[1])
    with cx.emit_into([]) as body:
        remainder = cx.emit_temporary(pair[0] % pair[1])
        cx.emit_assign(pair[0], pair[1])
        cx.emit_assign(pair[1], remainder)
    cx.emit_statement(While, ne(pair[1], 0), tuple(body))
    return to_python_int(pair[0])


@compiles("math.lcm")
def lcm(cx: Builder, a: Value, b: Value, /) -> Scalar:
    x, y = (
        python_numbers.apply_python_operator(
            cx, "absolute", to_python_int(cx.capture_value(basic_indexing.to_index(cx, value)))
        )
        for value in (a, b)
    )
    return to_python_int(
        python_numbers.apply_checked_operator(cx, "multiply", x.real // fold_op("max", gcd(cx, x, y).real, 1), y.real)
    )


def _create_constant_folding_lowering(function: Callable[..., int]) -> Callable[..., Value]:
    """Return a lowering that specializes on its integer arguments and calls `function` at compile time."""

    def lower_call(cx: Builder, *n: Value) -> Scalar:
        constants = [
            cx.resolve_constant(basic_indexing.to_index(cx, value), f"an argument of math.{function.__name__}")
            for value in n
        ]
        return scalar_from_constant(python_numbers.call_at_compile_time(cx, function, *constants))

    return lower_call


compiles("math.factorial")(_create_constant_folding_lowering(math.factorial))
compiles("math.comb")(_create_constant_folding_lowering(math.comb))
compiles("math.perm")(_create_constant_folding_lowering(math.perm))


@compiles("math.prod")
def prod(cx: Builder, iterable: Value, /) -> Value:
    result: Value = to_python_int(1)
    for item in sequences.unpack_items(cx, iterable):
        result = ufuncs.apply_operator(cx, "multiply", result, item)
    return result


@compiles("cmath.exp")
def complex_exp(cx: Builder, z: Value, /) -> Scalar:
    power = casts.capture_scalar(cx, casts.cast_scalar(to_number(cx, z, real=False), COMPLEX128))
    real, imag = power.parts
    cx.emit_check(
        logical_or(logical_not(fold_op("isinf", imag)), logical_not(lt(-math.inf, real))),
        ValueError,
        _DOMAIN_ERROR_MESSAGE,
    )
    parts = ufunc_scalar.compute_element(cx, "exp", [power], COMPLEX128).parts
    return scalar_from_parts(
        [python_numbers.check_float_overflow(cx, part, real) for part in parts], COMPLEX128, is_python=True
    )


@compiles("cmath.sqrt")
def complex_sqrt(cx: Builder, z: Value, /) -> Scalar:
    square = casts.cast_scalar(to_number(cx, z, real=False), COMPLEX128)
    return replace(ufunc_scalar.compute_element(cx, "sqrt", [square], COMPLEX128), is_python=True)


@compiles("cmath.phase")
def phase(cx: Builder, z: Value, /) -> Scalar:
    return _to_python_scalar(
        fold_op("atan2", *reversed(casts.cast_scalar(to_number(cx, z, real=False), COMPLEX128).parts))
    )
