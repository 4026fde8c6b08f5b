"""The operations of the IR, with their semantics as functions of NumPy scalars.

Operands have the same type, except for the condition of `select` and where `Operation.signature` differs; front
ends insert every `cast`. On vectors, operations apply lane-wise, predicates yield masks, and `select` on a mask
evaluates both arms.
All operations are total and free of side effects. A front end that needs an exception emits a `Check`.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any, Literal

from polyopt.ir.types import Type
from polyopt.support.unpatched_modules import math, np

OperandKind = Literal["mask", "base", "vector", "int", "indices"]
"""A `base` is a scalar `Load` of which only the address is used. `indices` are 64-bit offsets from it, in elements:
one vector for 64-bit lanes, and two for 32-bit lanes."""


@dataclass(frozen=True)
class Operation:
    """The signature and semantics of one operation. `analysis.cost_model` has its cost."""

    arity: int
    evaluator: Callable[..., Any] | None
    """The reference implementation, or None if the result is not a function of the operands alone."""
    _: KW_ONLY
    is_predicate: bool = False
    is_libm: bool = False
    """Whether the operation is the libm function of the same name, on floats."""
    returns_f64: bool = False
    """Whether the result is an `F64` for every operand type."""
    signature: tuple[OperandKind, ...] = ()
    """The kind of each operand, for a vector operation whose operands differ in type."""


def _evaluate_truncdiv(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _evaluate_pow(a: Any, b: Any) -> Any:
    """Return `a ** b` as C's `pow` does; NumPy's differs for `b == 0.5`. A negative integer `b` is treated as 0."""
    if a.dtype.kind != "f":
        return np.power(a, max(b, b.dtype.type(0)))
    return np.sqrt(abs(a) if a == 0 or np.isinf(a) else a) if b == 0.5 else np.power(a, b)


def _evaluate_fma(a: Any, b: Any, c: Any) -> Any:
    if np.isfinite([a * b, c]).all() and (exact := Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))):
        return float(exact) if abs(exact) < 2**1023 else a * b + c
    return a * b + c


def _evaluate_round(a: Any) -> Any:
    """Round `a` to the nearest integer, with ties away from zero, as C's `round` does."""
    magnitude = np.trunc(abs(a))
    return np.copysign(magnitude + 1 if abs(np.modf(a)[0]) >= 0.5 else magnitude, a)


def _make_overflow_test(exact_operation: Callable[[int, int], int]) -> Operation:
    return Operation(2, lambda a, b: not -(2**63) <= exact_operation(int(a), int(b)) < 2**63, is_predicate=True)


def _make_libm_operation(evaluator: Callable[..., Any], arity: int = 1) -> Operation:
    return Operation(arity, evaluator, is_libm=True)


def _make_vector_operation(*signature: OperandKind) -> Operation:
    return Operation(len(signature), None, signature=signature)


def get_libm_name(operation: str, type_: Type) -> str:
    """Return the name of the math.h function for `operation` on `type_`, such as `sinf` for float32."""
    return f"{operation}f" if type_.bits == 32 else operation


REDUCTION_OPERATORS = ("add", "mul", "and", "or", "xor", "min", "max", "minimum", "maximum")
"""The associative operations."""

OPERATIONS: dict[str, Operation] = {
    "add": Operation(2, np.add),
    "sub": Operation(2, np.subtract),
    "mul": Operation(2, np.multiply),
    "div": Operation(2, np.divide),  # floats only
    # Python's `/` on `INT`s: the exact quotient, rounded once.
    "ratio": Operation(2, lambda a, b: int(a) / int(b) if b else np.divide(a, b), returns_f64=True),
    "neg": Operation(1, np.negative),
    "abs": Operation(1, np.abs),
    "fma": Operation(3, _evaluate_fma),
    # Integer division by zero gives 0, and MIN / -1 wraps. `truncdiv` and `truncmod` are C's integer `/` and `%`.
    "floordiv": Operation(2, np.floor_divide),
    "mod": Operation(2, np.mod),
    "truncdiv": Operation(2, _evaluate_truncdiv),
    "truncmod": Operation(2, np.fmod),
    "pow": Operation(2, _evaluate_pow, is_libm=True),
    # Python's builtins, which keep the first operand on a tie or a NaN. Integers use only these two.
    "min": Operation(2, min),
    "max": Operation(2, max),
    # NumPy's semantics, on floats: a NaN in either operand propagates.
    "minimum": Operation(2, np.minimum),
    "maximum": Operation(2, np.maximum),
    # Bitwise on integers, logical on booleans. Both operands are evaluated: short-circuit with `select`.
    "and": Operation(2, np.bitwise_and),
    "or": Operation(2, np.bitwise_or),
    "xor": Operation(2, np.bitwise_xor),
    "not": Operation(1, np.invert),
    # A shift count that is negative or at least the bit width shifts out every bit.
    "shl": Operation(2, np.left_shift),
    "shr": Operation(2, np.right_shift),
    "lt": Operation(2, np.less, is_predicate=True),
    "le": Operation(2, np.less_equal, is_predicate=True),
    "eq": Operation(2, np.equal, is_predicate=True),
    "ne": Operation(2, np.not_equal, is_predicate=True),
    "isnan": Operation(1, np.isnan, is_predicate=True),
    "isinf": Operation(1, np.isinf, is_predicate=True),
    "isfinite": Operation(1, np.isfinite, is_predicate=True),
    "signbit": Operation(1, np.signbit, is_predicate=True),
    "add_overflows": _make_overflow_test(int.__add__),
    "sub_overflows": _make_overflow_test(int.__sub__),
    "mul_overflows": _make_overflow_test(int.__mul__),
    # Only the selected arm is evaluated, so the other may contain an out-of-bounds load.
    "select": Operation(3, lambda condition, a, b: a if condition else b),
    # NumPy's `astype`. A float that the integer type cannot represent gives an unspecified value.
    "cast": Operation(1, lambda a: a),
    "sqrt": _make_libm_operation(np.sqrt),
    "floor": _make_libm_operation(np.floor),
    "ceil": _make_libm_operation(np.ceil),
    "trunc": _make_libm_operation(np.trunc),
    "rint": _make_libm_operation(np.rint),
    "round": _make_libm_operation(_evaluate_round),
    "copysign": _make_libm_operation(np.copysign, arity=2),
    "fmin": _make_libm_operation(np.fmin, arity=2),
    "fmax": _make_libm_operation(np.fmax, arity=2),
    "fmod": _make_libm_operation(np.fmod, arity=2),
    "hypot": _make_libm_operation(np.hypot, arity=2),
    "nextafter": _make_libm_operation(np.nextafter, arity=2),
    "atan2": _make_libm_operation(np.arctan2, arity=2),
    **{
        name: _make_libm_operation(getattr(np, name))
        for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt")
    },
    **{name: _make_libm_operation(getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: _make_libm_operation(getattr(np, name)) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "erf": _make_libm_operation(math.erf),
    "erfc": _make_libm_operation(math.erfc),
    "tgamma": Operation(1, None, is_libm=True),
    "lgamma": Operation(1, None, is_libm=True),
    # Run-time machine state. These operations appear only after scheduling.
    "threads": Operation(0, None),
    "clock": Operation(0, None),  # nanoseconds; inserted only by profiling, after the last simplifier run
    "interrupted": Operation(0, None, is_predicate=True),
    # `a * b + c`, fused if the processor has a fast FMA, and otherwise rounded twice.
    "muladd": Operation(3, None),
    # Primitives of math expansions: reinterpret the bits; `x * 2**n` for an integral float `n`; `floor(log2(x))`.
    "bitcast": Operation(1, None),
    "scale": Operation(2, None),
    "exponent": Operation(1, None),
    # Vector operations, which `backend.cpu.vectorize.vector_ops` constructs and documents.
    "lanes": Operation(1, None),
    "vector_registers": Operation(0, None),
    "broadcast": Operation(1, None),
    "prefetch": Operation(2, None),
    "pin_register": Operation(1, None),
    "mulsub": Operation(3, None),
    **{f"reduce_{name}": Operation(1, None) for name in REDUCTION_OPERATORS},
    # The vector 0, 1, 2, ...
    "iota": Operation(0, None),
    # The mask whose first `count` lanes are set. `count` may be negative, or exceed the lane count.
    "prefix_mask": _make_vector_operation("int"),
    "any_lane": _make_vector_operation("mask"),
    # The boolean operand, with a hint that it is false.
    "unlikely": Operation(1, None),
    # Convert half 0 or 1 of a vector to lanes of twice the width; convert two vectors to lanes of half the width.
    "widen": _make_vector_operation("vector", "int"),
    "narrow": Operation(2, None),
    # Lanes that are not in the mask access no memory. Elements narrower than 32 bits are extended to 32 bits.
    "masked_load": _make_vector_operation("mask", "base"),
    # The integers are the stride, and how many elements before and after that of an active lane are readable.
    "strided_load": _make_vector_operation("mask", "base", "int", "int", "int"),
    "gather": _make_vector_operation("mask", "base", "indices"),
}

VECTOR_LOADS = ("masked_load", "strided_load", "gather")

VECTOR_STORES: dict[str, tuple[OperandKind, ...]] = {
    "masked_store": (),
    "strided_store": ("int",),
    # A strided store with one scalar store per lane, from which later loads can be forwarded.
    "scalarized_store": ("int",),
    # Adds the lanes to their elements in lane order, so indices may repeat.
    "scatter_add": ("indices",),
}
"""The operations of a `VectorStore` statement, with the kinds of their `addressing` operands."""
