"""Closed forms of integer sums, by Newton's forward difference formula.

The sum of a polynomial `f` over its first `n` points is the sum over `k` of `C(n, k + 1)` times its `k`th difference.
The multipliers are integers, so the formula also holds modulo 2**bits, for fixed-width integers.
"""

from itertools import pairwise

from polyopt.analysis import interval
from polyopt.analysis.loop_info import make_entry_condition
from polyopt.analysis.value_range.flow_facts import FlowFacts
from polyopt.ir import INT, Expr, For, Op, cast, const, op
from polyopt.ir.expr import make_linear_form
from polyopt.ir.traversal import collect_nodes, substitute_expr
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning


def compute_prefix_sums(summand: Expr, loop: For, facts: FlowFacts) -> tuple[Expr, Expr] | None:
    """Return the sums of `summand` over the preceding iterations of `loop` and over all of its iterations.

    Return None if `summand` is not a polynomial of low degree, or if a sum may overflow.
    """
    order = compute_degree(summand, loop)
    sign, stride = (1, loop.step) if loop.step > 0 else (-1, -loop.step)
    low, high = facts.compute_form_range(make_linear_form((loop.stop, sign), (loop.start, -sign), constant=stride - 1))
    if (
        order is None
        or order > tuning.MAX_CLOSED_FORM_DEGREE
        or low < INT.limits[0]
        or high ** (order + 1) > INT.limits[1]
    ):
        return None
    row = [substitute_expr(summand, {loop.var: loop.start + k * loop.step}) for k in range(order + 1)]
    differences = []
    while row:
        differences.append(row[0])
        row = [b - a for a, b in pairwise(row)]
    if order and summand.type == INT and not all(_is_overflow_free(step, facts) for step in differences):
        return None

    def sum_iterations(count: Expr) -> Expr:
        addends = (step * cast(_make_binomial(count, k), summand.type) for k, step in enumerate(differences, 1))
        return sum(addends, const(0, summand.type))

    trip_count = op("max", ((loop.stop - loop.start) * sign + (stride - 1)) // stride, 0)
    if not all(_is_overflow_free(bound, facts) for bound in (loop.start, loop.stop)):
        # The extent of an empty range may overflow, so evaluate it only if the loop has an iteration.
        trip_count = op("select", make_entry_condition(loop), trip_count, 0)
    return sum_iterations((loop.var - loop.start) * sign // stride), sum_iterations(trip_count)


def _is_overflow_free(value: Expr, facts: FlowFacts) -> bool:
    """Return whether `facts` prove that no node of `value` overflows.

    Closed forms evaluate points beyond the end of the loop, which the source does not guarantee to be in range.
    """
    return all(
        interval.is_subinterval(facts.compute_range(node), (-(2**62), 2**62))
        for node in collect_nodes(value)
        if node.type == INT
    )


def _make_binomial(count: Expr, k: int) -> Expr:
    return math.prod((count - j for j in range(1, k)), start=count) // math.factorial(k)


def compute_degree(summand: Expr, loop: For) -> int | None:
    """Return the degree of `summand` in the variable of `loop`, or None if it is not a polynomial."""
    degrees: dict[Expr, int] = {}
    for node in collect_nodes(summand):
        child_degrees = [degrees[child] for child in node.children]
        match node:
            case _ if not any(child_degrees):
                degrees[node] = 1 if node is loop.var else 0
            case Op("add" | "sub" | "neg" | "mul" as name):
                degrees[node] = sum(child_degrees) if name == "mul" else max(child_degrees)
            case Op("cast", (inner,)) if inner.type == INT and node.type.is_integer:
                degrees[node] = child_degrees[0]
            case _:
                return None
    return degrees[summand]
