"""Exact definitions of operations in terms of simpler ones, for targets that have no instruction for them."""

from collections.abc import Callable
from dataclasses import dataclass

from polyopt.ir.expr import Expr, Op, all_of, any_of, const, op
from polyopt.ir.types import Type
from polyopt.support.unpatched_modules import math

Expansion = Callable[..., Expr]


@dataclass(frozen=True)
class FloatFormat:
    """The parameters of an IEEE 754 binary format."""

    mantissa_bits: int
    bias: int

    @property
    def rounding_constant(self) -> float:
        """Adding this constant rounds a value to an integer, which is stored in the low mantissa bits."""
        return 1.5 * 2.0**self.mantissa_bits


FLOAT_FORMATS = {64: FloatFormat(52, 1023), 32: FloatFormat(23, 127)}


def to_bits(value: Expr) -> Expr:
    """Reinterpret the float `value` as an unsigned integer."""
    return Op("bitcast", (value,), value.type.with_kind("u"))


def from_bits(bits: Expr) -> Expr:
    """Reinterpret the integer `bits` as a float."""
    return Op("bitcast", (bits,), bits.type.with_kind("f"))


def _expand_scale(x: Expr, n: Expr) -> Expr:
    """Return `x * 2**n` for an integral `n`. Two multiplications give correct overflow and gradual underflow."""
    float_format = FLOAT_FORMATS[x.type.bits]
    biased = to_bits(op("add", n, float_format.rounding_constant + 2 * float_format.bias))
    first = op("shl", op("shr", biased, 1), float_format.mantissa_bits)
    return x * from_bits(first) * from_bits(op("shl", biased, float_format.mantissa_bits) - first)


def _expand_exponent(x: Expr) -> Expr:
    """Return `floor(log2(x))` for a positive `x`."""
    float_format = FLOAT_FORMATS[x.type.bits]
    subnormal = op("lt", x, 2.0 ** (1 - float_format.bias))
    field = op(
        "shr", to_bits(op("select", subnormal, x * 2**float_format.mantissa_bits, x)), float_format.mantissa_bits
    )
    offset = op(
        "select",
        subnormal,
        const(float_format.rounding_constant + float_format.bias + float_format.mantissa_bits, x.type),
        float_format.rounding_constant + float_format.bias,
    )
    return from_bits(op("or", field, to_bits(const(float_format.rounding_constant, x.type)))) - offset


def _expand_copysign(a: Expr, b: Expr) -> Expr:
    return from_bits(op("or", to_bits(op("abs", a)), op("and", to_bits(b), 1 << (a.type.bits - 1))))


def _expand_round(a: Expr) -> Expr:
    below_half = const(0.5 - 2.0 ** -(FLOAT_FORMATS[a.type.bits].mantissa_bits + 2), a.type)
    return op("trunc", a + op("copysign", below_half, a))


def _has_opposite_sign(remainder: Expr, b: Expr) -> Expr:
    return all_of(op("ne", remainder, 0), op("xor", op("lt", b, 0), op("lt", remainder, 0)))


def _expand_mod(a: Expr, b: Expr) -> Expr:
    remainder = op("fmod", a, b)
    return op(
        "select",
        op("eq", remainder, 0),
        op("copysign", 0, b),
        op("select", _has_opposite_sign(remainder, b), remainder + b, remainder),
    )


def _expand_floordiv(a: Expr, b: Expr) -> Expr:
    remainder = op("fmod", a, b)
    approximate = op("div", a - remainder, b)
    approximate = op("select", _has_opposite_sign(remainder, b), approximate - 1, approximate)
    rounded = op(
        "select",
        op("lt", 0.5, approximate - op("floor", approximate)),
        op("floor", approximate) + 1,
        op("floor", approximate),
    )
    true_quotient = op("div", a, b)
    return op(
        "select",
        op("eq", b, 0),
        true_quotient,
        op("select", op("eq", approximate, 0), op("copysign", 0, true_quotient), rounded),
    )


_EXPANSIONS: dict[tuple[str, str], Expansion] = {
    ("minimum", "f"): lambda a, b: op("select", op("ne", b, b), b, op("min", a, b)),
    ("maximum", "f"): lambda a, b: op("select", op("ne", b, b), b, op("max", a, b)),
    ("fmin", "f"): lambda a, b: op("select", op("ne", a, a), b, op("min", a, b)),
    ("fmax", "f"): lambda a, b: op("select", op("ne", a, a), b, op("max", a, b)),
    ("mod", "f"): _expand_mod,
    ("floordiv", "f"): _expand_floordiv,
    ("round", "f"): _expand_round,
    ("isnan", "f"): lambda a: op("ne", a, a),
    ("isinf", "f"): lambda a: op("eq", op("abs", a), math.inf),
    ("isfinite", "f"): lambda a: op("lt", op("abs", a), math.inf),
    ("signbit", "f"): lambda a: op("lt", op("copysign", 1, a), 0),
    ("scale", "f"): _expand_scale,
    ("exponent", "f"): _expand_exponent,
    ("abs", "i"): lambda a: op("max", a, -a),
    ("add_overflows", "i"): lambda a, b: op("lt", op("and", op("xor", a, a + b), op("xor", b, a + b)), 0),
    ("sub_overflows", "i"): lambda a, b: op("lt", op("and", op("xor", a, b), op("xor", a, a - b)), 0),
    **{("min", kind): lambda a, b: op("select", op("lt", b, a), b, a) for kind in "biuf"},
    **{("max", kind): lambda a, b: op("select", op("lt", a, b), b, a) for kind in "biuf"},
}
"""Keyed by operation name and type kind."""

_VECTOR_EXPANSIONS: dict[tuple[str, str], Expansion] = {
    ("abs", "f"): lambda a: from_bits(op("and", to_bits(a), (1 << (a.type.bits - 1)) - 1)),
    ("abs", "u"): lambda a: a,
    ("copysign", "f"): _expand_copysign,
    ("mulsub", "f"): lambda a, b, total: op("muladd", -a, b, total),
}
"""Expansions of the operations that C provides only for scalars."""


def find_exact_expansion(name: str, type_: Type) -> Expansion | None:
    """Return the expansion of the operation `name` on `type_`, or None."""
    key = name, "i" if type_.kind == "z" else type_.kind
    return _EXPANSIONS.get(key) or (_VECTOR_EXPANSIONS.get(key) if type_.vector else None)


def build_mul_overflow_test(a: Expr, factor: int) -> Expr:
    """Build the test that `a * factor` overflows int64. `factor` must be positive."""
    return any_of(op("lt", a, (factor - 1 - 2**63) // factor), op("lt", (2**63 - 1) // factor, a))
