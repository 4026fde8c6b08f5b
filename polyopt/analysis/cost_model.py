"""The cost model: the cost of each operation, and estimates of trip counts and work. Costs are in additions.

Compile-time costs are integers. Run-time estimates are expressions, which the generated code evaluates before a loop.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from itertools import product

from polyopt.analysis.loop_info import compute_trip_count, count_steps, get_ordered_bounds, is_innermost
from polyopt.ir import (
    F64,
    INT,
    ZERO,
    Assign,
    Block,
    Const,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Op,
    Stmt,
    Var,
    While,
    cast,
    const,
    op,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.expr import is_linear_sum, make_min, split_extremum, to_terms
from polyopt.ir.ops import REDUCTION_OPERATORS
from polyopt.ir.traversal import (
    collect_loads,
    collect_nodes,
    contains_statement,
    get_child_blocks,
    get_operands,
    substitute_expr,
)
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning

_MATH_CALL_COSTS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf", "erfc"), 20),
    **dict.fromkeys(("sin", "cos", "tan", "sinh", "cosh", "tanh"), 20),
    **dict.fromkeys(("asin", "acos", "atan", "asinh", "acosh", "atanh"), 20),
    **dict.fromkeys(("fmod", "hypot", "nextafter"), 20),
    **dict.fromkeys(("pow", "atan2"), 40),
    **dict.fromkeys(("tgamma", "lgamma"), 80),
}
OPERATION_COSTS = {
    **dict.fromkeys(("threads", "clock", "interrupted", "lanes", "vector_registers", "bitcast", "unlikely"), 0),
    **dict.fromkeys(("fma", "round", "fmin", "fmax", "scale", "exponent"), 2),
    **dict.fromkeys((f"reduce_{name}" for name in REDUCTION_OPERATORS), 6),
    **dict.fromkeys(("div", "sqrt"), 8),
    **dict.fromkeys(("ratio", "floordiv", "mod", "truncdiv", "truncmod"), 10),
    **_MATH_CALL_COSTS,
}
"""The approximate latency of each operation. The others cost 1, as does a load or a statement."""


def get_operation_cost(name: str) -> int:
    """Return the cost of the operation `name`."""
    return OPERATION_COSTS.get(name, 1)


def is_math_call(name: str) -> bool:
    """Return whether the operation `name` is a libm function that takes more than a few instructions."""
    return name in _MATH_CALL_COSTS


def get_node_cost(node: Expr) -> int:
    """Return the cost of `node`, excluding its operands. Linear `INT` arithmetic is free: addressing absorbs it."""
    if isinstance(node, Op):
        return 0 if is_linear_sum(node) else get_operation_cost(node.name)
    return 1 if isinstance(node, Load) else 0


def estimate_statement_cost(stmt: Stmt) -> int:
    """Return the cost of `stmt` in a loop, excluding its blocks.

    A common subexpression counts once. `INT` products are free too, because compilers hoist or strength-reduce them.
    """
    nodes = collect_nodes(*get_operands(stmt))
    return 1 + sum(get_node_cost(node) for node in nodes if not _is_index_product(node))


def _is_index_product(node: Expr) -> bool:
    return isinstance(node, Op) and node.name == "mul" and node.type == INT


def estimate_block_cost(block: Block, count_repetitions: Callable[[Stmt], int] = lambda _: 1) -> int:
    """Return the cost of `block`. The blocks of each statement run `count_repetitions` times, by default once."""
    total = 0
    for stmt in block:
        total += estimate_statement_cost(stmt)
        for child_block in get_child_blocks(stmt):
            total += count_repetitions(stmt) * estimate_block_cost(child_block, count_repetitions)
    return total


def add_midpoint_estimates(loops: Iterable[For], estimates: Mapping[Var, Expr]) -> Mapping[Var, Expr]:
    """Return `estimates` with the variable of each of `loops` mapped to the midpoint of its range."""
    for loop in loops:
        estimates = {**estimates, loop.var: substitute_expr(loop.start + (loop.stop - loop.start) // 2, estimates)}
    return estimates


def estimate_trip_count(loop: For, estimates: Mapping[Var, Expr], variant_symbols: Set[Symbol]) -> Expr | None:
    """Estimate the trip count of `loop`, with `estimates` substituted for variables. The result may be negative.

    The estimate reads neither memory nor `variant_symbols`. If the bounds do, it is an upper bound from their other
    `min` and `max` operands, or None if there is none.
    """
    low, high = (substitute_expr(bound, estimates) for bound in get_ordered_bounds(loop))
    if _is_invariant(high - low, variant_symbols):
        return count_steps(high - low, abs(loop.step))
    extents = [extent for extent in _list_extents(low, high) if _is_invariant(extent, variant_symbols)]
    return count_steps(make_min(extents), abs(loop.step)) if extents else None


def _is_invariant(value: Expr, variant_symbols: Set[Symbol]) -> bool:
    return not collect_loads(value) and variant_symbols.isdisjoint(collect_symbols(value))


def _list_extents(low: Expr, high: Expr) -> list[Expr]:
    """Return the values whose minimum is `high - low`."""
    return [b - a for a, b in product(split_extremum(low, "max"), split_extremum(high, "min"))]


class WorkEstimate:
    """The estimated work of one loop. Inner trip counts are evaluated at the midpoints of their enclosing loops."""

    def __init__(self, loop: For) -> None:
        self._variant_symbols: Set[Symbol] = get_effects(loop).writes
        self._inner_variant_symbols = self._variant_symbols - {loop.var}
        self._outer_variable = loop.var
        self.is_imbalanced = False
        """Whether some iterations may take much longer than others."""
        iteration_work = self._estimate_block(loop.body, {}, self._estimate_speedup(loop))
        iteration_work = substitute_expr(iteration_work, add_midpoint_estimates([loop], {}))
        self.total = _multiply_work(_to_float_count(compute_trip_count(loop)), iteration_work)

    @staticmethod
    def _estimate_speedup(loop: For) -> int:
        return tuning.VECTOR_SPEEDUP if loop.kind is not LoopKind.SERIAL and is_innermost(loop) else 1

    def _estimate_block(self, block: Block, outer_definitions: Mapping[Var, Expr], speedup: int = 1) -> Expr:
        definitions = dict(outer_definitions)
        constant_work, nested_work = 0.0, []
        for stmt in block:
            constant_work += estimate_statement_cost(stmt) / speedup
            match stmt:
                case Assign(Var() as var, value) if var.type == INT:
                    definitions[var] = substitute_expr(value, definitions)
                case For():
                    nested_work.append(self._estimate_loop(stmt, definitions))
                case While(_, body):
                    self.is_imbalanced = True
                    nested_work.append(
                        _multiply_work(const(tuning.ASSUMED_TRIP_COUNT, F64), self._estimate_block(body, definitions))
                    )
                case If(condition, then, otherwise):
                    self.is_imbalanced |= contains_statement([stmt], For) and not _is_invariant(
                        substitute_expr(condition, definitions), self._variant_symbols
                    )
                    nested_work += [
                        self._estimate_block(then, definitions, speedup),
                        self._estimate_block(otherwise, definitions, speedup),
                    ]
        constant_work += sum(work.value for work in nested_work if isinstance(work, Const))
        return sum((work for work in nested_work if not isinstance(work, Const)), const(constant_work, F64))

    def _estimate_loop(self, loop: For, definitions: Mapping[Var, Expr]) -> Expr:
        self.is_imbalanced |= not self._has_balanced_extent(loop, definitions)
        trip_count = estimate_trip_count(loop, definitions, self._inner_variant_symbols)
        iteration_work = self._estimate_block(
            loop.body, add_midpoint_estimates([loop], definitions), self._estimate_speedup(loop)
        )
        return _multiply_work(_to_float_count(trip_count or const(tuning.ASSUMED_TRIP_COUNT)), iteration_work)

    def _has_balanced_extent(self, loop: For, definitions: Mapping[Var, Expr]) -> bool:
        """Return whether the extent of the inner `loop` has a constant bound or is equal in all outer iterations."""
        extents = _list_extents(*(substitute_expr(bound, definitions) for bound in get_ordered_bounds(loop)))
        return any(isinstance(extent, Const) for extent in extents) or all(
            _is_invariant(extent, self._inner_variant_symbols) and _compute_slope(extent, self._outer_variable) == 0
            for extent in extents
        )


def _compute_slope(value: Expr, var: Var) -> float:
    """Return the asymptotic growth of the integer `value` per unit of `var`, or NaN if it is unknown."""
    total = 0.0
    for atom, scale in to_terms(value).items():
        match atom:
            case Op("floordiv" | "mod" as name, (a, Const(divisor))) if divisor:
                dividend_slope = _compute_slope(a, var)
                if name == "floordiv" or math.isnan(dividend_slope):
                    total += scale * dividend_slope / divisor
            case _ if var in collect_symbols(atom):
                total += scale if atom is var else math.nan
    return total


def _to_float_count(count: Expr) -> Expr:
    return const(max(count.value, 0), F64) if isinstance(count, Const) else cast(op("max", count, ZERO), F64)


def _multiply_work(a: Expr, b: Expr) -> Expr:
    return const(a.value * b.value, F64) if isinstance(a, Const) and isinstance(b, Const) else a * b
