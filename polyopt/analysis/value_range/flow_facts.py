"""The definitions, conditions, ranges, inequalities and alignments that hold at a program point of finished IR."""

import copy
from collections.abc import Iterable
from typing import Any, override

from polyopt.analysis import interval
from polyopt.analysis.expr_properties import get_properties
from polyopt.analysis.interval import Interval
from polyopt.analysis.value_range.prover import RangeProver, substitute_atom
from polyopt.ir import FALSE, INT, ONE, TRUE, Const, Expr, For, Op, Var, to_expr
from polyopt.ir.effects import Symbol, collect_symbols
from polyopt.ir.expr import LinearForm, make_linear_form
from polyopt.support.unpatched_modules import math


class FlowFacts(RangeProver):
    """The facts that hold at one program point. A pass updates them as it traverses a block."""

    def __init__(self) -> None:
        super().__init__()
        self._facts: dict[tuple[str, Expr], Any] = {}
        self._dependent_keys: dict[Symbol, Any] = {}
        """For each name, a linked list of the keys of `_facts` that depend on it. Copies share the links."""
        self._definition_count = 0
        self.rewrite_cache: dict[Expr, Expr] = {}
        """The simplest form of each expression seen since the facts last changed."""

    def copy_for_block(self) -> FlowFacts:
        """Return an independent copy for a nested block."""
        inner = copy.copy(self)
        inner._facts = dict(self._facts)
        inner._dependent_keys = dict(self._dependent_keys)
        inner._definition_order = dict(self._definition_order)
        inner._range_cache, inner.rewrite_cache = dict(self._range_cache), {}
        return inner

    def _record_fact(self, kind: str, expr: Expr, value: object, *dependencies: Expr) -> None:
        self._facts[kind, expr] = value
        for symbol in collect_symbols(expr).union(*map(collect_symbols, dependencies)):
            self._dependent_keys[symbol] = (kind, expr), self._dependent_keys.get(symbol)
        self.rewrite_cache = {}
        if kind == "range":
            self._range_cache = {}

    def invalidate_symbols(self, written: Iterable[Symbol]) -> None:
        """Remove every fact that depends on a symbol in `written`."""
        self._definition_count += 1
        self.rewrite_cache = {}
        for symbol in written:
            self._definition_order[symbol] = self._definition_count
            link = self._dependent_keys.pop(symbol, None)
            while link:
                key, link = link
                old = self._facts.pop(key, ())
                if key[0] == "range":
                    self._range_cache = {}
                elif key[0] == "bounds":
                    self._facts[key] = tuple(f for f in old if not any(symbol in collect_symbols(atom) for atom in f))

    def record_definition(self, var: Var, value: Expr) -> None:
        """Record that `value` may replace `var`."""
        self._record_fact("value", var, value, value)

    def record_equality(self, var: Var, value: Expr) -> None:
        """Record `var == value` for proofs only: uses of the newly assigned `var` are not replaced."""
        self._record_fact(
            "bounds", var, tuple(make_linear_form((var, sign), (value, -sign)) for sign in (1, -1)), value
        )

    def get_replacement(self, node: Expr) -> Expr | None:
        """Return the expression that may replace the variable or condition `node`, or None."""
        return self._facts.get(("value", node))

    @override
    def get_recorded_range(self, node: Expr) -> Interval | None:
        return self._facts.get(("range", node))

    @override
    def get_inequalities(self, atom: Expr) -> Iterable[LinearForm]:
        inequalities: tuple[LinearForm, ...] = self._facts.get(("bounds", atom), ())
        return reversed(inequalities)

    def restrict_range(self, atom: Expr, bounds: Interval) -> None:
        """Intersect the recorded range of `atom` with `bounds`."""
        old = self.compute_range(atom)
        if (new := interval.intersect_intervals(bounds, old)) != old:
            self._record_fact("range", atom, new)

    def enter_loop(self, loop: For, start: Expr | int, stop: Expr | int) -> None:
        """Record the bounds and the alignment of the variable of `loop` inside its body.

        `start` and `stop` are the loop's bounds or, if the body modifies one, a conservative constant.
        """
        self.invalidate_symbols([loop.var])
        first, last, sign = to_expr(start), to_expr(stop), 1 if loop.step > 0 else -1
        self._assume_nonnegative(make_linear_form((loop.var, sign), (first, -sign)))
        self._assume_nonnegative(make_linear_form((last, sign), (loop.var, -sign), constant=-1))
        self._assume_nonnegative(make_linear_form((last, sign), (first, -sign), constant=-1))
        modulus, remainder = self.compute_alignment(start) if isinstance(start, Expr) else (1, 0)
        if (modulus := math.gcd(modulus, loop.step)) > 1:
            self._record_fact("alignment", loop.var, (modulus, remainder % modulus))

    def assume_condition(self, condition: Expr, truth: bool = True) -> None:
        """Record that `condition` has the value `truth`."""
        pending = [(condition, truth)]
        while pending:
            node, truth = pending.pop()
            if isinstance(node, Const) or get_properties(node).is_volatile or get_properties(node).has_vectors:
                continue
            self._record_fact("value", node, TRUE if truth else FALSE)
            match node, truth:
                case Op("not", (a,)), _:
                    pending.append((a, not truth))
                case (Op("and", (a, b)), True) | (Op("or", (a, b)), False):
                    pending += [(b, truth), (a, truth)]
                case Op("select", (a, b, Const(False))), True:
                    pending += [(b, True), (a, True)]
                case Op("lt" | "le" as test, (a, b)), _ if a.type.is_integer:
                    sign = 1 if truth else -1
                    is_strict = (test == "lt") == truth
                    self._assume_nonnegative(make_linear_form((b, sign), (a, -sign), constant=-1 if is_strict else 0))
                case Op("eq" | "ne" as test, (a, b)), _ if a.type.is_integer:
                    if (test == "eq") == truth:
                        self._assume_equal(a, b)
                    else:
                        self._assume_distinct(a, b)

    def _assume_equal(self, a: Expr, b: Expr) -> None:
        self._assume_nonnegative(make_linear_form((a, 1), (b, -1)))
        self._assume_nonnegative(make_linear_form((b, 1), (a, -1)))
        match a, b:
            case Op("mod", (Var() as var, Const(int(modulus)))), Const(int(remainder)) if modulus > 1:
                self._record_fact("alignment", var, (modulus, remainder % modulus))

    def _assume_distinct(self, a: Expr, b: Expr) -> None:
        for low, high in ((a, b), (b, a)):
            if self.can_prove_inequality("le", low, high):
                self._assume_nonnegative(make_linear_form((high, 1), (low, -1), constant=-1))
                return

    def _assume_nonnegative(self, fact: LinearForm, depth: int = 4) -> None:
        """Record `fact >= 0`, and its consequences through at most `depth` levels of `min`, `max` and casts."""
        atoms = [atom for atom in fact if atom is not ONE]
        if any(get_properties(atom).is_volatile for atom in atoms):
            return
        upper_bound = self.compute_form_range(fact)[1]
        for atom, (low, high) in [(atom, self.compute_range(atom)) for atom in atoms]:
            scale = fact[atom]
            other_terms_max = upper_bound - scale * (high if scale > 0 else low)
            self.restrict_range(
                atom, (-(other_terms_max // scale), high) if scale > 0 else (low, other_terms_max // -scale)
            )
        if len(atoms) > 1:
            latest_atom = max(atoms, key=self.get_elimination_key)
            self._record_fact("bounds", latest_atom, (*self._facts.get(("bounds", latest_atom), ())[-7:], fact), *atoms)
        for atom in atoms if depth else ():
            if isinstance(atom, Op) and atom.name == ("min" if fact[atom] > 0 else "max"):
                for operand in atom.args:
                    self._assume_nonnegative(substitute_atom(fact, atom, operand), depth - 1)
                break
            if isinstance(atom, Op) and atom.name == "cast" and self.is_lossless_cast(atom):
                self._assume_nonnegative(substitute_atom(fact, atom, atom.args[0]), depth - 1)
                break

    def compute_alignment(self, value: Expr) -> tuple[int, int]:
        """Return `(modulus, remainder)` with `value` congruent to `remainder`. Modulus 0 denotes a constant."""
        modulus = remainder = 0
        for atom, scale in make_linear_form((value, 1)).items():
            step, offset = (0, 1) if atom is ONE else self._facts.get(("alignment", atom), (1, 0))
            modulus, remainder = math.gcd(modulus, scale * step), remainder + scale * offset
        return modulus, remainder % modulus if modulus else remainder

    def decide_comparison(self, test: str, a: Expr, b: Expr) -> bool | None:
        """Return the result of the comparison `test` of the integers `a` and `b`, or None if it is unknown."""
        if test in ("lt", "le"):
            if self.can_prove_inequality(test, a, b):
                return True
            return False if self.can_prove_inequality("le" if test == "lt" else "lt", b, a) else None
        if (
            (a.type == INT and self.compute_alignment(a - b)[1])
            or self.can_prove_inequality("lt", a, b)
            or self.can_prove_inequality("lt", b, a)
        ):
            return test == "ne"
        return test == "eq" if self.can_prove_inequality("le", a, b) and self.can_prove_inequality("le", b, a) else None
