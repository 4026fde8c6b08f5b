"""The table of scalar rules. The tests verify each entry from its text, with z3 or by sampling.

`INT` sums have a canonical form and need no rules. Fixed-width integers wrap, so no rule derives an ordering from
their arithmetic. Floats have NaN, infinities and signed zeros, so `x + 0`, `x * 0` and `x - x` are not rewritten.
"""

from polyopt.rules.patterns import Rule

BOOLEANS, WRAPPING, EXACT, FLOATS = "b", "iu", "z", "f"
INTEGERS = WRAPPING + EXACT
BITS = INTEGERS + BOOLEANS
ANY = BITS + FLOATS

ARITHMETIC = (
    Rule("add-zero", WRAPPING, "x + 0", "x"),
    Rule("add-negative-zero", FLOATS, "x + -0.0", "x"),
    Rule("subtract-zero", WRAPPING + FLOATS, "x - 0", "x"),
    Rule("subtract-from-zero", WRAPPING, "0 - x", "-x"),
    Rule("subtract-self", WRAPPING, "x - x", "0"),
    Rule("add-then-subtract", WRAPPING, "(x + y) - y", "x"),
    Rule("subtract-then-add", WRAPPING, "(x - y) + y", "x"),
    Rule("add-constants", WRAPPING, "(x + c) + d", "x + (c + d)"),
    Rule("add-negation", WRAPPING + FLOATS, "x + -y", "x - y"),
    Rule("subtract-negation", WRAPPING + FLOATS, "x - -y", "x + y"),
    Rule("negate-twice", WRAPPING + FLOATS, "--x", "x"),
    Rule("multiply-zero", WRAPPING, "x * 0", "0"),
    Rule("multiply-one", WRAPPING + FLOATS, "x * 1", "x"),
    Rule("multiply-minus-one", WRAPPING + FLOATS, "x * -1", "-x"),
    Rule("multiply-constants", WRAPPING, "(x * c) * d", "x * (c * d)"),
    Rule("multiply-negations", WRAPPING + FLOATS, "-x * -y", "x * y"),
    Rule("square-magnitude", WRAPPING + FLOATS, "abs(x) * abs(x)", "x * x"),
    Rule("divide-power-of-two", FLOATS, "x / c", "x * (1 / c)", "is_power_of_two(c)"),
    Rule("abs-twice", INTEGERS + FLOATS, "abs(abs(x))", "abs(x)"),
    Rule("abs-negation", FLOATS, "abs(-x)", "abs(x)"),
    Rule("abs-nonnegative", INTEGERS, "abs(x)", "x", "0 <= x"),
    Rule("abs-nonpositive", INTEGERS, "abs(x)", "-x", "x <= 0"),
    Rule("power-zero", INTEGERS + FLOATS, "x ** 0", "1"),
    Rule("power-one", INTEGERS + FLOATS, "x ** 1", "x"),
    Rule("power-two", INTEGERS + FLOATS, "x ** 2", "x * x"),
    Rule("power-three", INTEGERS, "x ** 3", "x * x * x"),
    Rule("power-four", INTEGERS, "x ** 4", "(x * x) * (x * x)"),
    *(Rule(f"trunc-{name}", FLOATS, f"trunc({name}(x))", f"{name}(x)") for name in ("floor", "ceil", "trunc", "rint")),
)

DIVISION = (
    Rule("floor-divide-one", INTEGERS, "x // 1", "x"),
    Rule("modulo-one", INTEGERS, "x % 1", "0"),
    Rule("truncate-divide-one", INTEGERS, "truncdiv(x, 1)", "x"),
    Rule("remainder-one", INTEGERS, "truncmod(x, 1)", "0"),
    Rule("quotient-of-small", INTEGERS, "x // y", "0", "0 <= x < y"),
    Rule("modulo-of-small", INTEGERS, "x % y", "x", "0 <= x < y"),
    Rule("modulo-twice", INTEGERS, "x % y % y", "x % y"),
    Rule("divide-twice", EXACT, "x // c // d", "x // (c * d)", "0 < c < 46340 and 0 < d < 46340"),
    Rule("wrap-once-above", EXACT, "x % y", "x if x < y else x - y", "0 <= x < 2 * y", phase="early"),
    Rule("wrap-once-below", EXACT, "x % y", "x + y if x < 0 else x", "-y <= x < y", phase="early"),
    Rule("truncate-to-floor", EXACT, "truncdiv(x, y)", "x // y", "0 <= x and 0 < y", phase="early"),
    Rule("remainder-to-modulo", EXACT, "truncmod(x, y)", "x % y", "0 <= x and 0 < y", phase="early"),
    Rule("divide-by-shift", INTEGERS, "x // c", "x >> exponent(c)", "is_power_of_two(c)", phase="late"),
    Rule("modulo-by-mask", INTEGERS, "x % c", "x & (c - 1)", "is_power_of_two(c)", phase="late"),
    Rule("floor-to-truncate", INTEGERS, "x // y", "truncdiv(x, y)", "0 <= x and 0 <= y", phase="late"),
    Rule("modulo-to-remainder", INTEGERS, "x % y", "truncmod(x, y)", "0 <= x and 0 <= y", phase="late"),
    Rule("shift-to-divide", EXACT, "x >> c", "x // (1 << c)", "0 <= c < 31", phase="early"),
    Rule("mask-to-modulo", EXACT, "x & c", "x % (c + 1)", "c < 16 and is_power_of_two(c + 1)", phase="early"),
)

BITWISE = (
    Rule("and-self", BITS, "x & x", "x"),
    Rule("and-zero", BITS, "x & 0", "0"),
    Rule("and-ones", BITS, "x & -1", "x"),
    Rule("and-complement", BITS, "x & ~x", "0"),
    Rule("and-absorbs", BITS, "x & (x | y)", "x"),
    Rule("and-again", BITS, "x & (x & y)", "x & y"),
    Rule("and-constants", INTEGERS, "(x & c) & d", "x & (c & d)"),
    Rule("or-self", BITS, "x | x", "x"),
    Rule("or-zero", BITS, "x | 0", "x"),
    Rule("or-ones", BITS, "x | -1", "-1"),
    Rule("or-complement", BITS, "x | ~x", "-1"),
    Rule("or-absorbs", BITS, "x | (x & y)", "x"),
    Rule("or-again", BITS, "x | (x | y)", "x | y"),
    Rule("xor-self", BITS, "x ^ x", "0"),
    Rule("xor-zero", BITS, "x ^ 0", "x"),
    Rule("xor-ones", BITS, "x ^ -1", "~x"),
    Rule("xor-twice", BITS, "(x ^ y) ^ y", "x"),
    Rule("not-twice", BITS, "~~x", "x"),
    Rule("shift-left-zero", INTEGERS, "x << 0", "x"),
    Rule("shift-right-zero", INTEGERS, "x >> 0", "x"),
)

COMPARISONS = (
    Rule("less-self", ANY, "x < x", "False"),
    Rule("at-most-self", BITS, "x <= x", "True"),
    Rule("equal-self", BITS, "x == x", "True"),
    Rule("unequal-self", BITS, "x != x", "False"),
    Rule("not-less", BITS, "not x < y", "y <= x"),
    Rule("not-at-most", BITS, "not x <= y", "y < x"),
    Rule("not-equal", ANY, "not x == y", "x != y"),
    Rule("not-unequal", ANY, "not x != y", "x == y"),
    Rule("equal-true", BOOLEANS, "x == True", "x"),
    Rule("equal-false", BOOLEANS, "x == False", "not x"),
    Rule("unequal-true", BOOLEANS, "x != True", "not x"),
    Rule("unequal-false", BOOLEANS, "x != False", "x"),
    Rule("truth-of-flag", INTEGERS + FLOATS, "cast(p) != 0", "p"),
    Rule("falsity-of-flag", INTEGERS + FLOATS, "cast(p) == 0", "not p"),
    Rule("compare-negations", FLOATS, "-x < -y", "y < x"),
    Rule("min-self", ANY, "min(x, x)", "x"),
    Rule("max-self", ANY, "max(x, x)", "x"),
    Rule("minimum-self", FLOATS, "minimum(x, x)", "x"),
    Rule("maximum-self", FLOATS, "maximum(x, x)", "x"),
    Rule("min-decided", INTEGERS, "min(x, y)", "x", "x <= y"),
    Rule("max-decided", INTEGERS, "max(x, y)", "x", "y <= x"),
    Rule("min-constants", INTEGERS, "min(min(x, c), d)", "min(x, min(c, d))"),
    Rule("max-constants", INTEGERS, "max(max(x, c), d)", "max(x, max(c, d))"),
)

SELECTS = (
    Rule("select-true", ANY, "x if True else y", "x"),
    Rule("select-false", ANY, "x if False else y", "y"),
    Rule("select-equal-arms", ANY, "x if p else x", "x"),
    Rule("select-negated", ANY, "x if not p else y", "y if p else x"),
    Rule("select-again-then", ANY, "(x if p else y) if p else z", "x if p else z"),
    Rule("select-again-else", ANY, "x if p else (y if p else z)", "x if p else z"),
    Rule("select-to-and", BOOLEANS, "x if p else False", "p and x", eager="x"),
    Rule("select-to-or", BOOLEANS, "True if p else x", "p or x", eager="x"),
    Rule("select-to-and-not", BOOLEANS, "False if p else x", "not p and x", eager="x"),
    Rule("select-to-or-not", BOOLEANS, "x if p else True", "not p or x", eager="x"),
    Rule("select-to-cast", INTEGERS + FLOATS, "1 if p else 0", "cast(p)"),
    Rule("select-to-cast-not", INTEGERS + FLOATS, "0 if p else 1", "cast(not p)"),
    Rule("select-to-min", INTEGERS + FLOATS, "y if y < x else x", "min(x, y)"),
    Rule("select-to-max", INTEGERS + FLOATS, "y if x < y else x", "max(x, y)"),
    Rule("select-tie-to-min", INTEGERS, "y if y <= x else x", "min(x, y)"),
    Rule("select-tie-to-max", INTEGERS, "y if x <= y else x", "max(x, y)"),
    Rule("select-when-equal", BITS, "x if x == y else y", "y"),
    Rule("select-common-addend", WRAPPING + FLOATS, "x + y if p else x + z", "x + (y if p else z)"),
    Rule("select-common-factor", WRAPPING + FLOATS, "x * y if p else x * z", "x * (y if p else z)"),
)

_SQRT_PATTERN = "sqrt(abs(x) if isinf(x) else x)"
POWERS = (
    Rule("float-cube", FLOATS, "x ** 3", "x * x * x", math="default"),
    Rule("float-fourth", FLOATS, "x ** 4", "(x * x) * (x * x)", math="default"),
    Rule("float-inverse", FLOATS, "x ** -1", "1 / x", math="default"),
    Rule("float-inverse-square", FLOATS, "x ** -2", "(1 / x) * (1 / x)", math="default"),
    Rule("float-root", FLOATS, "x ** 0.5", f"abs({_SQRT_PATTERN})", math="default"),
    Rule("float-inverse-root", FLOATS, "x ** -0.5", f"abs(1 / {_SQRT_PATTERN})", math="default"),
    Rule("float-root-cubed", FLOATS, "x ** 1.5", f"abs(x * {_SQRT_PATTERN})", math="default"),
    Rule("float-inverse-root-cubed", FLOATS, "x ** -1.5", f"abs(1 / x / {_SQRT_PATTERN})", math="default"),
)

REAL_NUMBERS = (
    Rule("real-add-zero", FLOATS, "x + 0", "x", math="fast"),
    Rule("real-subtract-from-zero", FLOATS, "0 - x", "-x", math="fast"),
    Rule("real-add-constants", FLOATS, "(x + c) + d", "x + (c + d)", "isfinite(c + d)", math="fast"),
    Rule("real-multiply-constants", FLOATS, "(x * c) * d", "x * (c * d)", "1e-30 < abs(c * d) < 1e30", math="fast"),
    Rule("real-divide-constant", FLOATS, "x / c", "x * (1 / c)", "1e-30 < abs(c) < 1e30", math="fast"),
    Rule("real-divide-twice", FLOATS, "x / y / z", "x / (y * z)", math="fast"),
    Rule("real-divide-quotient", FLOATS, "x / (y / z)", "x * z / y", math="fast"),
    Rule("real-common-divisor", FLOATS, "x / z + y / z", "(x + y) / z", math="fast"),
    Rule("real-exp-product", FLOATS, "exp(x) * exp(y)", "exp(x + y)", math="fast"),
)

RULES_BY_CATEGORY = {
    "Arithmetic": ARITHMETIC,
    "Integer division": DIVISION,
    "Bits and booleans": BITWISE,
    "Comparisons": COMPARISONS,
    "Selects": SELECTS,
    "Powers": POWERS,
    "Real numbers": REAL_NUMBERS,
}
RULES = tuple(rule for rules in RULES_BY_CATEGORY.values() for rule in rules)
