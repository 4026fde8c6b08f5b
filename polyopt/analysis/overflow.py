"""Find integers that may be near the 64-bit limits, such as `sys.maxsize` as a sentinel or an initial minimum.

Optimized loops compute with their bounds, and convert conditions to bounds. That arithmetic must not overflow.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from polyopt.ir import (
    FALSE,
    INT,
    TRUE,
    Assign,
    Block,
    Check,
    Const,
    Expr,
    For,
    Function,
    Load,
    Op,
    Stmt,
    Var,
    all_of,
    cast,
    op,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import (
    collect_calls,
    collect_loads,
    collect_loop_variables,
    collect_nodes,
    collect_operands,
    get_direct_writes,
    get_operands,
    map_statements,
    walk_statements,
)

MAX_SAFE_MAGNITUDE = 2**48
"""The limit of the safe range. No size exceeds it, and a variant compiled for arguments within it guards them."""


@dataclass(frozen=True)
class OverflowAnalysis:
    """The symbols of a function whose values may be outside the safe range."""

    may_overflow: frozenset[Symbol]
    """Symbols that may derive from a constant or an argument outside the safe range."""
    unbounded: frozenset[Symbol]
    """`may_overflow`, and the symbols that may derive from an array of 64-bit integers."""

    @staticmethod
    def from_function(function: Function) -> OverflowAnalysis:
        """Analyze `function`, using its hints as the argument values."""
        large_arguments = {var for var, value in function.hints.items() if abs(value) > MAX_SAFE_MAGNITUDE}
        values = collect_operands(function.body)
        arrays = {load.buffer for load in collect_loads(*values) if load.type.is_integer and load.type.bits == 64}
        return OverflowAnalysis(
            _propagate_taint(function.body, {*large_arguments}),
            _propagate_taint(function.body, {*large_arguments, *arrays}),
        )

    def build_safe_range_guard(self, nest: For) -> Expr:
        """Return a test, evaluated before `nest`, that the values that control its iterations are in the safe range."""
        loop_variables = collect_loop_variables([nest])
        modified = get_effects(nest).writes - loop_variables
        tests: list[Expr] = []
        for value, unsafe_symbols in self._walk_control_expressions(nest):
            symbols = collect_symbols(value)
            if all(isinstance(symbol, Var) and symbol not in modified for symbol in symbols):
                if not symbols.isdisjoint(loop_variables) and _may_exceed_safe_range(value, frozenset()):
                    return FALSE
                tests += (
                    _make_safe_range_test(var) for var in sorted(symbols & unsafe_symbols - loop_variables, key=repr)
                )
        return all_of(*dict.fromkeys(tests))

    def _walk_control_expressions(self, nest: For) -> Iterator[tuple[Expr, frozenset[Symbol]]]:
        """Yield the loop bounds and comparisons of `nest`, each with the symbols that need a range test in it.

        A bound that is linear in the loop variables needs no test for values that are loaded from arrays.
        """
        loop_variables = collect_loop_variables([nest])
        for stmt in walk_statements([nest]):
            if isinstance(stmt, For):
                for bound in (stmt.start, stmt.stop):
                    is_linear = not any(
                        isinstance(atom, Op) and collect_symbols(atom) & loop_variables for atom in to_terms(bound)
                    )
                    yield bound, self.may_overflow if is_linear else self.unbounded
            elif not isinstance(stmt, Check):
                for node in collect_nodes(*get_operands(stmt)):
                    if _is_comparison(node) and not collect_symbols(node).isdisjoint(loop_variables):
                        yield node, self.unbounded


def clamp_empty_ranges(function: Function, *, late: bool = False) -> Function:
    """Clamp `stop` to `start` in each loop of `function` whose extent could overflow when its range is empty.

    Bounds loaded from arrays are common and rarely large, so they are clamped only if `late`, after scheduling.
    """
    analysis = OverflowAnalysis.from_function(function)

    def is_unbounded(bound: Expr) -> bool:
        is_clamped = any(isinstance(node, Op) and node.name in ("min", "max") for node in collect_nodes(bound))
        return not is_clamped and _may_exceed_safe_range(bound, analysis.unbounded)

    def clamp_loop(stmt: Stmt) -> Block:
        if not isinstance(stmt, For) or isinstance(stmt.stop - stmt.start, Const):
            return (stmt,)
        if late:
            may_overflow = is_unbounded(stmt.start) and is_unbounded(stmt.stop)
        else:
            may_overflow = _may_exceed_safe_range(stmt.start, analysis.may_overflow)
        if may_overflow:
            return (replace(stmt, stop=op("max" if stmt.step > 0 else "min", stmt.start, stmt.stop)),)
        return (stmt,)

    return replace(function, body=map_statements(function.body, clamp_loop))


def _propagate_taint(block: Block, tainted: set[Symbol]) -> frozenset[Symbol]:
    """Extend `tainted` with every symbol to which `block` may assign a value outside the safe range."""
    tainted.update(name for call in collect_calls(block) for name in get_direct_writes(call) if name.type.is_integer)
    stores = [stmt for stmt in walk_statements(block) if isinstance(stmt, Assign) and stmt.value.type.is_integer]
    while True:
        targets = (stmt.target for stmt in stores if _may_exceed_safe_range(stmt.value, tainted))
        assigned = {target.buffer if isinstance(target, Load) else target for target in targets}
        if assigned <= tainted:
            return frozenset(tainted)
        tainted |= assigned


def _may_exceed_safe_range(value: Expr, tainted: set[Symbol] | frozenset[Symbol]) -> bool:
    """Return whether `value` depends on a large constant or a `tainted` symbol, other than through a subscript."""
    pending, seen = [value], set[Expr]()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        match node:
            case Const(int(number)) if abs(number) > MAX_SAFE_MAGNITUDE:
                return True
            case Load(symbol) | (Var() as symbol) if symbol in tainted:
                return True
            case Op("select", (_, *arms)):
                pending += arms
            case Op(_, args):
                pending += (arg for arg in args if arg.type.is_integer)
    return False


def _is_comparison(node: Expr) -> bool:
    return isinstance(node, Op) and node.name in ("lt", "le", "eq", "ne") and node.args[0].type == INT


def _make_safe_range_test(symbol: Symbol) -> Expr:
    if not isinstance(symbol, Var) or not symbol.type.is_integer or symbol.type.bits < 64:
        return TRUE
    value = cast(symbol, INT)
    return all_of(op("le", -MAX_SAFE_MAGNITUDE, value), op("le", value, MAX_SAFE_MAGNITUDE))
