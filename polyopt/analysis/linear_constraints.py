"""Bounds and loop nests from linear constraints: `INT` expressions, linear in loop variables, that are nonnegative."""

from collections.abc import Iterable

from polyopt.analysis.symbolic_bounds import minimize_over_loops
from polyopt.ir import Block, Expr, For, LoopKind, Var, all_of, op
from polyopt.ir.contraction import LoopBox, LoopRange
from polyopt.ir.expr import make_max, make_min, to_terms
from polyopt.ir.stmt import guard_block


def solve_for_bounds(var: Var, constraints: Iterable[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Return the inclusive lower bounds and exclusive upper bounds that `constraints` impose on `var`."""
    starts, stops = [], []
    for constraint in constraints:
        coefficient = to_terms(constraint).get(var, 0)
        offset = constraint - var * coefficient
        if coefficient > 0:
            starts.append((coefficient - 1 - offset) // coefficient)
        elif coefficient < 0:
            stops.append(offset // -coefficient + 1)
    return starts, stops


def tighten_range(var: Var, full_range: LoopRange, constraints: Iterable[Expr]) -> LoopRange:
    """Return the subrange of `full_range` in which `var` satisfies `constraints`."""
    starts, stops = solve_for_bounds(var, constraints)
    return make_max([full_range[0], *starts]), make_min([full_range[1], *stops])


def minimize_over_box(constraint: Expr, box: LoopBox) -> Expr:
    """Return the minimum of `constraint` over `box`, which must be nonempty."""
    return minimize_over_loops(constraint, {var: (start, stop - 1) for var, (start, stop) in box.items()})


def maximize_over_box(constraint: Expr, box: LoopBox) -> Expr:
    """Return the maximum of `constraint` over `box`, which must be nonempty."""
    return -minimize_over_box(-constraint, box)


def conjoin_constraints(constraints: Iterable[Expr]) -> Expr:
    """Return the condition that all `constraints` are satisfied."""
    return all_of(*(op("le", 0, constraint) for constraint in constraints))


def build_loop_nest(
    box: LoopBox, constraints: Iterable[Expr], body: Block, innermost_kind: LoopKind = LoopKind.SERIAL
) -> Block:
    """Return loops over `box`, in its order, around `body`.

    Each of `constraints` bounds the innermost loop that it involves. One that involves no loop guards the whole nest.
    """
    pending, kind = list(constraints), innermost_kind
    for var, full_range in reversed(list(box.items())):
        body = (For(var, *tighten_range(var, full_range, pending), body, kind=kind),)
        kind = LoopKind.SERIAL
        pending = [constraint for constraint in pending if var not in to_terms(constraint)]
    return guard_block(conjoin_constraints(pending), body)
