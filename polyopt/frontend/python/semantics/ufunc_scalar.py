"""The scalar semantics of each ufunc, for operands that already have the dtypes of NumPy's inner loop."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from polyopt.analysis.interval import multiply_intervals
from polyopt.analysis.symbolic_bounds import compute_magnitude_bound
from polyopt.frontend.python.semantics import numpy_complex
from polyopt.frontend.python.semantics.casts import get_truth_value
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.counters import COUNTER_BOUND, MAX_COUNTER_STEP, is_counter_bound
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import DType, Scalar, get_element_type, scalar_from_parts
from polyopt.ir import F64, FALSE, INT, TRUE, U8, U64, Const, Expr, const
from polyopt.ir.builder import (
    eq,
    floor_divide,
    fold_cast,
    fold_comparison,
    fold_op,
    le,
    logical_and,
    logical_not,
    logical_or,
    lt,
    select,
)
from polyopt.support.unpatched_modules import math

Formula = Callable[..., Expr]
_MAX_GUARDED_COUNTER_SUMS = 3


def _map_to_ir_operations(*names: str, **renames: str) -> dict[str, Formula]:
    """Return formulas for the ufuncs `names`, named like their IR operations, and for `renames` (ufunc=operation)."""
    return {ufunc: partial(fold_op, name) for ufunc, name in ({name: name for name in names} | renames).items()}


def compare_by_value(name: str, a: Expr, b: Expr) -> Expr:
    """Apply the comparison `name` to the mathematical values of `a` and `b`, even for a uint64 and a signed integer."""
    if a.type == b.type:
        return fold_comparison(name, a, b)
    if U64 not in (a.type, b.type):
        return fold_comparison(name, fold_cast(a, INT), fold_cast(b, INT))
    signed = a if b.type == U64 else b
    result_if_negative = name == "ne" or (name != "eq" and signed is a)
    return select(
        lt(signed, 0),
        TRUE if result_if_negative else FALSE,
        fold_comparison(name, fold_cast(a, U64), fold_cast(b, U64)),
    )


COMPARISONS: dict[str, Formula] = {
    "less": partial(compare_by_value, "lt"),
    "less_equal": partial(compare_by_value, "le"),
    "equal": partial(compare_by_value, "eq"),
    "not_equal": partial(compare_by_value, "ne"),
    "greater": lambda a, b: compare_by_value("lt", b, a),
    "greater_equal": lambda a, b: compare_by_value("le", b, a),
}
_LOGICAL: dict[str, Formula] = {
    "logical_and": logical_and,
    "logical_or": logical_or,
    "logical_not": logical_not,
    **_map_to_ir_operations(logical_xor="xor"),
}


def _return_operand(a: Expr) -> Expr:
    return a


def _compute_sign(a: Expr) -> Expr:
    zero_or_nan = select(eq(a, 0), const(0, a.type), a)
    return select(lt(0, a), const(1, a.type), select(lt(a, 0), const(-1, a.type), zero_or_nan))


def _compute_log_add_exp(exp: str, scale: float, a: Expr, b: Expr) -> Expr:
    difference = select(eq(a, b), const(0, a.type), -fold_op("abs", a - b))
    return fold_op("maximum", a, b) + fold_op("log1p", fold_op(exp, difference)) * const(scale, a.type)


def _count_set_bits(a: Expr) -> Expr:
    """Return the population count of `abs(a)`: sum bit pairs, nibbles and bytes, then add the bytes by a multiply."""
    bits = select(lt(a, 0), -fold_cast(a, U64), fold_cast(a, U64)) if a.type.kind == "i" else fold_cast(a, U64)
    ones, pairs, nibbles, bytes_ = (const(2**64 // parts, U64) for parts in (3, 5, 17, 255))
    bits -= fold_op("and", fold_op("shr", bits, 1), ones)
    bits = fold_op("and", bits, pairs) + fold_op("and", fold_op("shr", bits, 2), pairs)
    return fold_cast(fold_op("shr", fold_op("and", bits + fold_op("shr", bits, 4), nibbles) * bytes_, 56), U8)


def _create_scaling_formula(factor: float) -> Formula:
    return lambda a: fold_op("mul", a, factor)


_NUMBERS: dict[str, Formula] = {
    **_map_to_ir_operations("add", subtract="sub", multiply="mul", negative="neg", absolute="abs", power="pow"),
    **_map_to_ir_operations(floor_divide="floordiv", remainder="mod"),
    **dict.fromkeys(("positive", "conjugate"), _return_operand),
    "square": lambda a: fold_op("mul", a, a),
    "sign": _compute_sign,
}
_EXACT: dict[str, Formula] = {
    "floor": _return_operand,
    "ceil": _return_operand,
    "trunc": _return_operand,
    "isnan": lambda _: FALSE,
    "isinf": lambda _: FALSE,
    "isfinite": lambda _: TRUE,
}
_FLOATS: dict[str, Formula] = {
    **_NUMBERS,
    **_map_to_ir_operations("sqrt", "cbrt", "floor", "ceil", "trunc", "rint", "copysign", "nextafter", "fmod", "hypot"),
    **_map_to_ir_operations(
        "minimum", "maximum", "fmin", "fmax", "isnan", "isinf", "isfinite", "signbit", "erf", "erfc"
    ),
    **_map_to_ir_operations(
        "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"
    ),
    **_map_to_ir_operations(arcsin="asin", arccos="acos", arctan="atan", arctan2="atan2", divide="div", fabs="abs"),
    **_map_to_ir_operations(arcsinh="asinh", arccosh="acosh", arctanh="atanh", float_power="pow"),
    **dict.fromkeys(("deg2rad", "radians"), _create_scaling_formula(math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _create_scaling_formula(180 / math.pi)),
    "reciprocal": lambda a: fold_op("div", 1, a),
    "heaviside": lambda a, b: select(eq(a, 0), b, select(fold_op("isnan", a), a, fold_cast(lt(0, a), a.type))),
    "logaddexp": partial(_compute_log_add_exp, "exp", 1),
    "logaddexp2": partial(_compute_log_add_exp, "exp2", math.log2(math.e)),
    "gamma": partial(fold_op, "tgamma"),
    "gammaln": lambda a: select(fold_op("isinf", a), a, fold_op("lgamma", a)),
    "expit": lambda a: fold_op("div", 1, fold_op("exp", -a) + 1),
    "ndtr": lambda a: fold_op("erfc", a * const(-math.sqrt(0.5), a.type)) * const(0.5, a.type),
}
_INTEGERS: dict[str, Formula] = {
    **_NUMBERS,
    **_EXACT,
    **_map_to_ir_operations(minimum="min", maximum="max", fmin="min", fmax="max", fmod="truncmod", invert="not"),
    **_map_to_ir_operations(bitwise_and="and", bitwise_or="or", bitwise_xor="xor", left_shift="shl", right_shift="shr"),
    "bitwise_count": _count_set_bits,
    "sign": lambda a: fold_cast(lt(0, a), a.type) - fold_cast(lt(a, 0), a.type),
}
_BOOLEANS: dict[str, Formula] = {
    **_EXACT,
    **dict.fromkeys(("add", "maximum", "fmax", "bitwise_or"), logical_or),
    **dict.fromkeys(("multiply", "minimum", "fmin", "bitwise_and"), logical_and),
    **_map_to_ir_operations(bitwise_xor="xor"),
    "invert": logical_not,
    "absolute": _return_operand,
    "positive": _return_operand,
}
_BY_KIND = {"f": _FLOATS, "i": _INTEGERS, "u": _INTEGERS, "b": _BOOLEANS}
NAMES = sorted({*_FLOATS, *_INTEGERS, *COMPARISONS, *_LOGICAL})


def check_supported(name: str, dtypes: Sequence[DType]) -> None:
    """Raise `LoweringError` unless the ufunc `name` is supported for `dtypes`."""
    for dtype in dtypes:
        get_element_type(dtype)
    kind = dtypes[0].kind
    if name not in _LOGICAL and name not in (numpy_complex.FORMULAS if kind == "c" else _BY_KIND[kind] | COMPARISONS):
        raise LoweringError(f"{name} of {dtypes[0]} values", "convert the operands to float64")


def compute_element(cx: Builder, name: str, operands: Sequence[Scalar], dtype: DType) -> Scalar:
    """Return one element, of type `dtype`, of the ufunc `name` applied to `operands`."""
    kind = operands[0].dtype.kind
    if name in _LOGICAL:
        return Scalar(_LOGICAL[name](*map(get_truth_value, operands)), dtype)
    if kind == "c":
        pairs = [numpy_complex.ComplexExpr(*operand.parts) for operand in operands]
        result = numpy_complex.FORMULAS[name](*pairs)
        return scalar_from_parts(result if isinstance(result, tuple) else [result], dtype)
    args = [operand.real for operand in operands]
    if name in COMPARISONS:
        return Scalar(COMPARISONS[name](*args), dtype)
    if all(arg.type == INT for arg in args) and (exact_result := try_exact_arithmetic(cx, name, *args)) is not None:
        return Scalar(exact_result, dtype)
    return Scalar(_BY_KIND[kind][name](*(fold_cast(arg, get_element_type(operands[0].dtype)) for arg in args)), dtype)


def try_exact_arithmetic(cx: Builder, name: str, a: Expr, b: Expr | None = None) -> Expr | None:
    """Apply the ufunc `name` to `INT` operands if it provably does not overflow, or else return None.

    The result has no wraparound, so subscripts that use it stay affine.
    """
    facts = cx.facts
    if b is None:
        return -a if name == "negative" and facts.try_assume_no_overflow(-a) else None
    match name:
        case "add" | "subtract":
            total = a + b if name == "add" else a - b
            if name == "add" and facts.compute_range(b)[1] >= COUNTER_BOUND - MAX_COUNTER_STEP:
                _guard_counter_sum(cx, total, counter=b, step=a)
            else:
                _guard_counter_sum(cx, total, counter=a, step=b)
            return total if facts.try_assume_no_overflow(total) else None
        case "multiply":
            return (
                a * b
                if facts.try_assume_no_overflow(
                    a * b, multiply_intervals(facts.compute_range(a), facts.compute_range(b))
                )
                else None
            )
        case "minimum" | "maximum":
            return fold_op(name[:3], a, b)
        case "floor_divide" if facts.compute_range(b)[0] >= 0:
            return floor_divide(a, b)
        case "remainder":
            return _compute_remainder(cx, a, b)
    return None


def _guard_counter_sum(cx: Builder, total: Expr, counter: Expr, step: Expr) -> None:
    """Keep `total`, which is `counter` plus or minus `step`, in the counter range.

    A guard bounds the product of `step` and the trip counts of the enclosing loops.
    """
    facts = cx.facts
    (low, high), (step_min, step_max) = facts.compute_range(counter), facts.compute_range(total - counter)
    is_counter_update = (
        is_counter_bound(low)
        and abs(high - COUNTER_BOUND) <= MAX_COUNTER_STEP
        and max(-step_min, step_max) > MAX_COUNTER_STEP
    )
    factors = (
        [factor and compute_magnitude_bound(factor, facts, facts.arguments) for factor in (*cx.loops.trip_counts, step)]
        if is_counter_update
        else [None]
    )
    magnitudes = [magnitude for magnitude in factors if magnitude is not None]
    if (
        len(magnitudes) == len(factors)
        and len(cx.guarded_counter_sums) < _MAX_GUARDED_COUNTER_SUMS
        and facts.try_guard_magnitude(reduce(Expr.__mul__, magnitudes), COUNTER_BOUND // 6)
    ):
        facts.set_range(total, 0 if low >= 0 and step_min >= 0 else -COUNTER_BOUND, COUNTER_BOUND)
        cx.guarded_counter_sums.append(total)


def _compute_remainder(cx: Builder, a: Expr, b: Expr) -> Expr:
    """Return `a % b`. A periodic index such as `(i + 1) % n` becomes a select between affine expressions."""
    facts = cx.facts
    if (
        not isinstance(b, Const)
        and not facts.is_call_invariant(a)
        and facts.is_call_invariant(b)
        and facts.compute_range(b)[1] < 2**61
    ):
        high = facts.compute_symbolic_bound(a, upper=True)
        is_near_divisor = high is not None and not facts.is_call_invariant(a) and isinstance(high - b, Const)
        if (is_near_divisor or facts.can_prove(lt(a, 2 * b))) and facts.try_assume(
            logical_and(lt(0, b), le(-b, a), lt(a, 2 * b))
        ):
            reduced = a if facts.can_prove(lt(a, b)) else select(lt(a, b), a, a - b)
            return reduced if facts.can_prove(le(0, a)) else select(le(0, a), reduced, a + b)
    return fold_op("mod", a, b)


def compute_scalar_power(base: Expr, exponent: Expr) -> Expr:
    """Return `base ** exponent` with NumPy's fast paths for a scalar `exponent`. Only `sqrt` differs from `pow`."""
    match exponent:
        case Const(0.5):
            return fold_op("sqrt", base)
        case Const(-1):
            return fold_op("div", 1, base)
        case Const(1):
            return base
        case Const(2):
            return fold_op("mul", base, base)
        case Const():
            return fold_op("pow", base, exponent)
    return select(eq(fold_cast(exponent, F64), 0.5), fold_op("sqrt", base), fold_op("pow", base, exponent))
