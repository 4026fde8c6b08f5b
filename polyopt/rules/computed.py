"""Scalar rules whose replacement is computed by a function, which returns None if the rule does not apply."""

from collections.abc import Callable
from dataclasses import dataclass

from polyopt.analysis import interval
from polyopt.analysis.expr_properties import get_properties
from polyopt.analysis.value_range.flow_facts import FlowFacts
from polyopt.ir import BOOL, F32, F64, I64, INT, ONE, U32, ZERO, Const, Expr, Op, Type, cast, const, op
from polyopt.ir.builder import fold_constants
from polyopt.ir.expr import from_terms, is_linear_sum, make_linear_form, to_terms
from polyopt.rules.patterns import Phase

_COMPARISONS = ("lt", "le", "eq", "ne")


@dataclass(frozen=True)
class ComputedRule:
    """A rule whose function `rewrite` returns the replacement of a node, or None. `summary` appears in the docs."""

    name: str
    operations: tuple[str, ...]
    """The operations to which the rule applies. An empty tuple means all operations."""
    rewrite: Callable[[Op, FlowFacts], Expr | None]
    summary: str
    phase: Phase = "both"


def _fold_constant_operation(node: Op, facts: FlowFacts) -> Expr | None:
    folded = fold_constants(node)
    return None if folded is node else folded


def _decide_comparison(node: Op, facts: FlowFacts) -> Expr | None:
    outcome = facts.decide_comparison(node.name, *node.args) if node.args[0].type.is_integer else None
    return None if outcome is None else const(outcome, BOOL)


def _move_constant(node: Op, facts: FlowFacts) -> Expr | None:
    for side, other in node.args, node.args[::-1]:
        offset = to_terms(side).get(ONE, 0) if side.type == INT else 0
        if (
            offset
            and isinstance(other, Const)
            and not is_linear_sum(side - offset)
            and abs(other.value - offset) < 2**63
        ):
            return op(node.name, *(operand - offset for operand in node.args))
    return None


def _fold_overflow_test(node: Op, facts: FlowFacts) -> Expr | None:
    a, b = node.args
    low, high = INT.limits
    if node.name == "mul_overflows" and not isinstance(a, Const) and not isinstance(b, Const):
        product = interval.TRANSFER_FUNCTIONS["mul"](facts.compute_range(a), facts.compute_range(b))
        return const(False, BOOL) if product and interval.is_subinterval(product, INT.limits) else None
    if node.name == "mul_overflows":
        a, b = (b, a) if isinstance(a, Const) else (a, b)
        exact = make_linear_form((a, facts.compute_range(b)[0]))
    else:
        exact = make_linear_form((a, 1), (b, 1 if node.name == "add_overflows" else -1))
    is_above_minimum = facts.can_prove_nonnegative(make_linear_form((exact, 1), constant=-low))
    fits = is_above_minimum and facts.can_prove_nonnegative(make_linear_form((exact, -1), constant=high))
    return const(False, BOOL) if fits else None


def _is_representable(value: Expr, type_: Type, facts: FlowFacts) -> bool:
    if value.type.is_float:
        return type_.is_float and type_.bits >= value.type.bits
    mantissa_bits = {F32: 24, F64: 53}.get(type_)
    return interval.is_subinterval(
        facts.compute_range(value), (-(2**mantissa_bits), 2**mantissa_bits) if mantissa_bits else type_.limits
    )


def _shorten_cast_chain(node: Op, facts: FlowFacts) -> Expr | None:
    match node.args[0]:
        case value if value.type == node.type:
            return value
        case Op("cast", (value,), middle) if middle in (INT, I64) and value.type == node.type and node.type.is_float:
            return op("trunc", value) + 0  # an integer has no negative zero
        case Op("cast", (value,), middle):
            truncates = all(t.is_integer for t in (value.type, middle, node.type)) and middle.bits >= node.type.bits
            return cast(value, node.type) if truncates or _is_representable(value, middle, facts) else None
    return None


def _widen_arithmetic(node: Op, facts: FlowFacts) -> Expr | None:
    match node.args[0]:
        case Op("add" | "sub" | "mul" | "neg" | "min" | "max" | "floordiv" | "mod" as name, operands, narrow_type):
            if node.type == INT and narrow_type.is_integer and all(map(_is_index_like, operands)):
                ranges = [facts.compute_range(operand) for operand in operands]
                exact = interval.TRANSFER_FUNCTIONS[name](*ranges)
                if (
                    exact
                    and interval.is_subinterval(exact, narrow_type.limits)
                    and all(interval.is_subinterval(s, INT.limits) for s in [exact, *ranges])
                ):
                    return Op(name, tuple(cast(operand, INT) for operand in operands), INT)
    return None


def _is_index_like(value: Expr) -> bool:
    """Return whether `value` is small and has no loads. Widening arithmetic on elements would lengthen vectors."""
    return get_properties(value).node_count < 32 and not get_properties(value).has_loads


def _compare_cast_operands(node: Op, facts: FlowFacts) -> Expr | None:
    def strip_cast(value: Expr) -> Expr | None:
        match value:
            case Const(int(number)) if INT.limits[0] <= number <= INT.limits[1]:
                return const(number)
            case Op("cast", (inner,)) if inner.type == INT and facts.is_lossless_cast(value):
                return inner
        return None

    if node.args[0].type.kind not in "iu":
        return None
    a, b = map(strip_cast, node.args)
    return op(node.name, a, b) if a and b else None


def _fold_finiteness_test(node: Op, facts: FlowFacts) -> Expr | None:
    match node.args[0]:
        case Op("cast", (value,)) if not value.type.is_float:
            return const(node.name == "isfinite", BOOL)
    return None


def _remove_redundant_rounding(node: Op, facts: FlowFacts) -> Expr | None:
    match node.args[0]:
        case Op("cast", (value,)) as converted if not value.type.is_float:
            return converted
    return None


def _split_multiples(node: Op, facts: FlowFacts) -> Expr | None:
    """Simplify `node` by splitting its dividend into `divisor * quotient + remainder`, term by term."""
    dividend, divisor = node.args
    if node.type != INT or isinstance(dividend, Const) or facts.compute_range(divisor)[0] <= 0:
        return None
    quotient, remainder_terms = ZERO, {}
    for atom, scale in to_terms(dividend).items():
        match atom, divisor:
            case _, Const(int(step)) if scale % step == 0:
                quotient += atom * (scale // step)
            case Op("mul", (a, b)), _ if divisor in (a, b):
                quotient += (a if b is divisor else b) * scale
            case _ if atom is divisor:
                quotient += ONE * scale
            case _:
                remainder_terms[atom] = scale
    if quotient is ZERO or not interval.is_subinterval(facts.compute_form_range(remainder_terms), INT.limits):
        return None
    residual = op(node.name, from_terms(remainder_terms), divisor)
    return quotient + residual if node.name == "floordiv" else residual


def _fold_aligned_modulo(node: Op, facts: FlowFacts) -> Expr | None:
    match node.args:
        case value, Const(int(divisor)) if divisor > 0 and node.type.is_integer:
            modulus, remainder = facts.compute_alignment(value)
            return const(remainder % divisor, node.type) if modulus % divisor == 0 else None
    return None


def _fold_singleton_range(node: Op, facts: FlowFacts) -> Expr | None:
    if not node.type.is_integer:
        return None
    low, high = facts.compute_range(node)
    return const(low, node.type) if low == high else None


def _narrow_division(node: Op, facts: FlowFacts) -> Expr | None:
    if node.type.bits < 64 or isinstance(node.args[1], Const):
        return None
    if not all(interval.is_subinterval(facts.compute_range(operand), U32.limits) for operand in node.args):
        return None
    return cast(op(node.name, *(cast(operand, U32) for operand in node.args)), node.type)


COMPUTED_RULES = (
    ComputedRule(
        "fold-constants",
        (),
        _fold_constant_operation,
        "Evaluates an operation on constants, including library functions.",
    ),
    ComputedRule(
        "decide-comparison",
        _COMPARISONS,
        _decide_comparison,
        "Folds an integer comparison by ranges, inequalities and alignments.",
    ),
    ComputedRule("move-constant", _COMPARISONS, _move_constant, "Rewrites `0 <= n - 1` as `1 <= n`."),
    ComputedRule(
        "cannot-overflow",
        ("add_overflows", "sub_overflows", "mul_overflows"),
        _fold_overflow_test,
        "Folds an overflow test to false if the operand ranges exclude overflow.",
    ),
    ComputedRule(
        "cast-chain", ("cast",), _shorten_cast_chain, "Removes an intermediate cast that does not affect the result."
    ),
    ComputedRule(
        "widen",
        ("cast",),
        _widen_arithmetic,
        "Converts fixed-width arithmetic that cannot wrap to `int`, so that it can be affine.",
        "early",
    ),
    ComputedRule(
        "compare-sources",
        _COMPARISONS,
        _compare_cast_operands,
        "Removes lossless casts from a comparison of indices.",
    ),
    ComputedRule(
        "whole-is-finite",
        ("isnan", "isinf", "isfinite"),
        _fold_finiteness_test,
        "Folds `isnan`, `isinf` and `isfinite` of a float that was converted from an integer.",
    ),
    ComputedRule(
        "round-whole",
        ("floor", "ceil", "trunc", "rint"),
        _remove_redundant_rounding,
        "Removes the rounding of a float that was converted from an integer.",
    ),
    ComputedRule(
        "split-multiples",
        ("floordiv", "mod"),
        _split_multiples,
        "Rewrites `(i*n + j) // n` as `i + j // n`, and likewise for `%`.",
    ),
    ComputedRule(
        "aligned-modulo", ("mod",), _fold_aligned_modulo, "Folds a remainder that the dividend's alignment determines."
    ),
    ComputedRule(
        "single-value",
        ("floordiv", "shr", "and"),
        _fold_singleton_range,
        "Folds an operation whose range contains a single value.",
    ),
    ComputedRule(
        "narrow-division",
        ("truncdiv", "truncmod"),
        _narrow_division,
        "Uses 32-bit division if both operands fit.",
        "late",
    ),
)
