"""Replace libm's `exp`, `log`, `tanh` and `hypot` with branch-free implementations for scalars and vectors.

They are accurate to 3 ulp, and a result never depends on the iteration that computes it. `exp` uses Cody-Waite
argument reduction, and polynomials are Chebyshev interpolants. Each implementation is added to the function once, as
one of its `math_functions`, so that the generated C has a named inline function instead of a polynomial per call.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from polyopt.ir import F32, F64, Expr, Function, Op, Return, Type, Var, all_of, any_of, cast, const, op
from polyopt.ir.expansions import FLOAT_FORMATS, Expansion, from_bits, to_bits
from polyopt.ir.traversal import collect_nodes, collect_operands
from polyopt.support.unpatched_modules import math


@dataclass(frozen=True)
class _Constants:
    """The constants of the approximations for one floating-point format."""

    log_of_two: tuple[float, float]
    """log(2) as a high part, whose products with exponents are exact, and a low part."""
    exp_range: tuple[int, int]
    expm1: tuple[float, ...]
    """(exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2."""
    atanh: tuple[float, ...]
    """(2 atanh(s) - 2 s) / s**3 as a polynomial in s**2, for |s| <= 3 - 2 sqrt(2)."""


_CONSTANTS = {
    64: _Constants(
        (float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10), (-746, 710),
        (
            0.5000000000000001, 0.16666666666666669, 0.041666666666623824, 0.008333333333330039,
            0.0013888888917367081, 0.00019841269863171557, 2.4801521057868204e-05, 2.7557268276905696e-06,
            2.7620201591031547e-07, 2.5100472505694996e-08,
        ),
        (
            0.666666666666667, 0.3999999999989889, 0.28571428626253836, 0.22222211089379496, 0.1818289243253687,
            0.15331611722055008, 0.14617807153417325,
        ),
    ),
    32: _Constants(
        (float.fromhex("0x1.62ep-1"), 3.1946185e-05), (-104, 89),
        (0.5, 0.16666576, 0.041666552, 0.008363233, 0.001392625),
        (0.66666687, 0.3998876, 0.29580986),
    ),
}  # fmt: skip


def _build_muladd(a: Expr | float, b: Expr | float, c: Expr | float) -> Expr:
    return op("muladd", a, b, c)


def _evaluate_horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    first, *higher_coefficients = coefficients
    return (
        _build_muladd(_evaluate_horner(x, higher_coefficients), x, first)
        if higher_coefficients
        else const(first, x.type)
    )


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate `coefficients` at `x` by second-order Horner's rule, whose two chains halve the latency."""
    return _build_muladd(_evaluate_horner(x * x, coefficients[1::2]), x, _evaluate_horner(x * x, coefficients[::2]))


def _build_scale(x: Expr, n: Expr) -> Expr:
    return op("scale", x, n)


def _decompose_exp(x: Expr) -> tuple[Expr, Expr]:
    """Return `q` and `n` such that `exp(x) = (1 + q) * 2**n`."""
    constants, float_format = _CONSTANTS[x.type.bits], FLOAT_FORMATS[x.type.bits]
    n = op("sub", _build_muladd(x, 1 / math.log(2), float_format.rounding_constant), float_format.rounding_constant)
    r = _build_muladd(n, -constants.log_of_two[1], _build_muladd(n, -constants.log_of_two[0], x))
    return _build_muladd(_evaluate_polynomial(r, constants.expm1), r * r, r), n


def _expand_exp(x: Expr) -> Expr:
    low, high = _CONSTANTS[x.type.bits].exp_range
    q, n = _decompose_exp(op("min", op("max", x, low), high))
    return _build_scale(q + 1, n)


def _expand_tanh(x: Expr) -> Expr:
    q, n = _decompose_exp(op("min", op("abs", x) * 2, 40))
    power = _build_scale(const(1, x.type), n)
    expm1 = _build_muladd(q, power, power - 1)
    return op("copysign", op("div", expm1, expm1 + 2), x)


def _expand_log(x: Expr) -> Expr:
    """Reduce `x` to `(1 + f) * 2**n` with `1 + f` between sqrt(1/2) and sqrt(2), and use `log(1 + f) = 2 atanh(s)`."""
    constants, float_format = _CONSTANTS[x.type.bits], FLOAT_FORMATS[x.type.bits]
    n = op("min", op("exponent", op("mul", x, math.sqrt(2))), float_format.bias + 1)
    f = _build_scale(x, -n) - 1
    s = op("div", f, f + 2)
    correction = _build_muladd(
        s,
        _build_muladd(_evaluate_polynomial(s * s, constants.atanh), s * s, -f),
        op("mul", n, constants.log_of_two[1]),
    )
    special = op("select", op("eq", x, 0), -math.inf, op("select", op("lt", x, 0), math.nan, x))
    is_positive_finite = all_of(op("lt", 0, x), op("lt", x, math.inf))
    return op("select", is_positive_finite, _build_muladd(n, constants.log_of_two[0], f + correction), special)


def _expand_hypot(x: Expr, y: Expr) -> Expr:
    if x.type.bits == 32:
        a, b = cast(x, F64), cast(y, F64)
        length = cast(op("sqrt", _build_muladd(a, a, b * b)), F32)
    else:
        large, one = op("max", op("abs", x), op("abs", y)), const(1, x.type)
        factor = op(
            "select", op("lt", 2.0**500, large), 2.0**-600, op("select", op("lt", large, 2.0**-500), 2.0**600, one)
        )
        a, b = x * factor, y * factor
        length = op("sqrt", _build_muladd(a, a, b * b)) * from_bits(to_bits(one) + to_bits(one) - to_bits(factor))
    return op("select", any_of(op("isinf", x), op("isinf", y)), math.inf, length)


APPROXIMATE_EXPANSIONS: dict[tuple[str, int], Expansion] = {
    **{("exp", bits): _expand_exp for bits in _CONSTANTS},
    **{("log", bits): _expand_log for bits in _CONSTANTS},
    **{("tanh", bits): _expand_tanh for bits in _CONSTANTS},
    **{("hypot", bits): _expand_hypot for bits in _CONSTANTS},
    ("log10", 32): lambda x: cast(op("mul", op("log", cast(x, F64)), 1 / math.log(10)), F32),
}
"""Keyed by operation name and bit width. They replace libm calls, except in strict mode."""

EXPANDED_IN_DOUBLE = frozenset([("log10", 32), ("hypot", 32)])


def expand_math_functions(function: Function) -> Function:
    """Return `function` with the `math_functions` for the operations that it uses. Strict mode keeps libm."""
    if function.math == "strict":
        return function
    definitions: dict[tuple[str, Type], Function] = {}
    pending = collect_nodes(*function.guards, *collect_operands(function.body))
    while pending:
        node = pending.pop()
        if not isinstance(node, Op) or not has_approximation(node.name, node.type):
            continue
        # Such an expansion changes the lane width, so the C helper for a vector applies it to each lane.
        type_ = node.type.to_vector(False) if (node.name, node.type.bits) in EXPANDED_IN_DOUBLE else node.type
        if (node.name, type_) not in definitions:
            parameters = tuple(Var(name, type_) for name in "ab"[: len(node.args)])
            value = APPROXIMATE_EXPANSIONS[node.name, type_.bits](*parameters)
            definitions[node.name, type_] = Function(node.name, parameters, (Return((value,)),))
            pending += collect_nodes(value)
    return replace(function, math_functions=tuple(definitions.values()))


def has_approximation(name: str, type_: Type) -> bool:
    """Return whether the operation `name` on `type_` is expanded, except in strict mode."""
    return type_.is_float and (name, type_.bits) in APPROXIMATE_EXPANSIONS
