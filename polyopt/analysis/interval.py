"""Interval arithmetic on integers and booleans."""

from collections.abc import Callable, Sequence

from polyopt.ir.expr import Op
from polyopt.ir.types import INT

Interval = tuple[int, int]
"""Inclusive lower and upper bounds."""

INT_RANGE = INT.limits


def is_subinterval(inner: Interval, outer: Interval) -> bool:
    """Return whether `outer` contains `inner`."""
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def intersect_intervals(a: Interval, b: Interval) -> Interval:
    """Return the intersection of `a` and `b`. If it is empty, the code is unreachable, and `b` is returned."""
    low, high = max(a[0], b[0]), min(a[1], b[1])
    return (low, high) if low <= high else b


def compute_hull(*values: int) -> Interval:
    """Return the smallest interval that contains `values`."""
    return min(values), max(values)


def multiply_intervals(a: Interval, b: Interval) -> Interval:
    """Return the range of the product of a value in `a` and a value in `b`."""
    return compute_hull(*(x * y for x in a for y in b))


def _get_max_magnitude(a: Interval) -> int:
    return max(-a[0], a[1])


def _bound_floordiv(a: Interval, b: Interval) -> Interval:
    if b[0] > 0:
        return compute_hull(*(x // y for x in a for y in b))
    return (0, a[1]) if a[0] >= 0 and b[0] >= 0 else (-_get_max_magnitude(a), _get_max_magnitude(a))


def _bound_truncdiv(a: Interval, b: Interval) -> Interval:
    low, high = _bound_floordiv(a, b)
    if a[0] < 0 and high < 0:
        high += 1  # A negative quotient rounds toward zero.
    return low, high


def _bound_truncmod(a: Interval, b: Interval) -> Interval:
    bound = max(_get_max_magnitude(b) - 1, 0)
    return max(min(a[0], 0), -bound), min(max(a[1], 0), bound)


def _bound_bitwise(a: Interval, b: Interval) -> Interval:
    magnitude = 1 << max(~a[0], a[1], ~b[0], b[1]).bit_length()
    return 0 if min(a[0], b[0]) >= 0 else -magnitude, magnitude - 1


def _bound_and(a: Interval, b: Interval) -> Interval:
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else _bound_bitwise(a, b)


def _bound_shl(a: Interval, b: Interval) -> Interval | None:
    return compute_hull(*(x << y for x in a for y in b)) if is_subinterval(b, (0, 63)) else None


def _bound_shr(a: Interval, b: Interval) -> Interval:
    # A negative count shifts out every bit, as a count of 64 does.
    counts = b if b[0] >= 0 else (0, 64)
    return compute_hull(*(x >> y for x in a for y in counts))


def _bound_pow(a: Interval, b: Interval) -> Interval | None:
    if a[0] < 0:
        return None
    # With an exponent of 64, every base above 1 already exceeds every type.
    return min(a[0], 1), max(a[1], 1) ** min(max(b[1], 0), 64)


TRANSFER_FUNCTIONS: dict[str, Callable[..., Interval | None]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": multiply_intervals,
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (max(a[0], -a[1], 0), _get_max_magnitude(a)),
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "floordiv": _bound_floordiv,
    "truncdiv": _bound_truncdiv,
    "mod": lambda a, b: (min(b[0] + 1, 0), max(b[1] - 1, 0)),
    "truncmod": _bound_truncmod,
    "and": _bound_and,
    "or": _bound_bitwise,
    "xor": _bound_bitwise,
    "not": lambda a: (-a[1] - 1, -a[0] - 1),
    "shl": _bound_shl,
    "shr": _bound_shr,
    "pow": _bound_pow,
    "select": lambda _, a, b: compute_hull(*a, *b),
    "cast": lambda a: a,
    "threads": lambda: (1, 1 << 20),
    "lanes": lambda _: (1, 256),
    "vector_registers": lambda: (8, 256),
}
"""For each operation, a function from operand ranges to the result's range before wrapping, or None if unknown."""

_EXACT_OPERATIONS = ("mul", "abs", "pow")
"""On `INT`, the front ends exclude overflow before these operations. They test `shl` by its wrapped result instead."""


def compute_result_interval(node: Op, operands: Sequence[Interval]) -> Interval:
    """Return the range of `node`, given the ranges `operands`. A result that may wrap has its type's full range."""
    exact = TRANSFER_FUNCTIONS[node.name](*operands)
    if exact is not None and node.type == INT and node.name in _EXACT_OPERATIONS:
        return intersect_intervals(exact, INT.limits)
    return exact if exact is not None and is_subinterval(exact, node.type.limits) else node.type.limits
