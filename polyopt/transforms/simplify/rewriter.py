"""Apply the scalar rules to an expression until no rule matches.

Operands are rewritten before their users, without recursion. Each replacement is rewritten recursively, and
`tuning.MAX_REWRITE_DEPTH` limits that recursion, so rewriting terminates even if rules form a cycle.
"""

from collections import Counter
from functools import cache

from polyopt.analysis.expr_properties import get_flattened_operands, get_properties
from polyopt.analysis.value_range.flow_facts import FlowFacts
from polyopt.ir import BOOL, TRUE, Expr, Load, MathMode, Op, Var
from polyopt.ir.builder import fold_constants
from polyopt.ir.expr import ONE, is_linear_sum, make_linear_sum, to_terms
from polyopt.rules.computed import COMPUTED_RULES, ComputedRule
from polyopt.rules.patterns import (
    Bindings,
    Pattern,
    Rule,
    infer_literal_type,
    instantiate_pattern,
    match_pattern,
    parse_pattern,
)
from polyopt.rules.scalars import RULES
from polyopt.target import tuning

_MATH_MODES = ("strict", "default", "fast")


@cache
def _select_rules(operation: str, late: bool, math: MathMode) -> tuple[list[ComputedRule], list[Rule]]:
    """Return the computed rules and the pattern rules for `operation` that `late` and `math` enable."""
    excluded_phase = "early" if late else "late"
    computed = [
        rule
        for rule in COMPUTED_RULES
        if operation in (rule.operations or [operation]) and rule.phase != excluded_phase
    ]
    modes = _MATH_MODES[: _MATH_MODES.index(math) + 1]
    pattern_rules = [
        rule
        for rule in RULES
        if rule.phase != excluded_phase and rule.math in modes and _get_root_operation(rule) == operation
    ]
    return computed, pattern_rules


def _get_root_operation(rule: Rule) -> Pattern:
    pattern = parse_pattern(rule.before)
    assert isinstance(pattern, tuple)
    return pattern[0]


class ExprRewriter:
    """Rewrites expressions with the rules that `late` and `math` enable, and counts each use in `rule_counts`."""

    def __init__(self, rule_counts: Counter[str], *, late: bool, math: MathMode) -> None:
        self._rule_counts, self._late, self._math = rule_counts, late, math
        self._matches: dict[Op, list[tuple[Rule, Bindings]]] = {}
        self._sums: dict[tuple[Expr, ...], Expr] = {}
        self._rewrite_depth = 0

    def __call__(self, root: Expr, facts: FlowFacts) -> Expr:
        """Return `root` simplified under `facts`."""
        cache = facts.rewrite_cache
        pending = [root]
        while root not in cache:
            node = pending[-1]
            operands = get_flattened_operands(node)
            if missing := [operand for operand in operands if operand not in cache]:
                pending += missing
            elif pending.pop() not in cache:
                cache[node] = self._rewrite_root(
                    self._rebuild_node(node, tuple(cache[operand] for operand in operands)), facts
                )
                cache.setdefault(cache[node], cache[node])
        return cache[root]

    def _rebuild_node(self, node: Expr, operands: tuple[Expr, ...]) -> Expr:
        if is_linear_sum(node):
            key = node, *operands
            if key not in self._sums:
                new = dict(zip(get_flattened_operands(node), operands, strict=True))
                self._sums[key] = make_linear_sum(
                    *((new.get(atom, ONE), scale) for atom, scale in to_terms(node).items())
                )
            return self._sums[key]
        if operands == node.children:
            return node
        if isinstance(node, Load):
            return Load(node.buffer, operands, node.type)
        assert isinstance(node, Op)
        rebuilt = Op(node.name, operands, node.type)
        return make_linear_sum((rebuilt, 1)) if is_linear_sum(rebuilt) else rebuilt

    def _rewrite_root(self, node: Expr, facts: FlowFacts) -> Expr:
        """Rewrite the root operation of `node`, whose operands are already simplified."""
        if (isinstance(node, Var) or node.type == BOOL) and (replacement := facts.get_replacement(node)):
            self._rule_counts["substitute" if isinstance(node, Var) else "known-condition"] += 1
            return replacement
        if not isinstance(node, Op) or is_linear_sum(node) or self._rewrite_depth > tuning.MAX_REWRITE_DEPTH:
            return node
        if get_properties(node).has_vectors or get_properties(node).is_volatile:
            return node
        self._rewrite_depth += 1
        try:
            return self._apply_first_rule(node, facts) or node
        finally:
            self._rewrite_depth -= 1

    def _apply_first_rule(self, node: Op, facts: FlowFacts) -> Expr | None:
        computed, pattern_rules = _select_rules(node.name, self._late, self._math)
        for entry in computed:
            if replacement := entry.rewrite(node, facts):
                self._rule_counts[entry.name] += 1
                return self(replacement, facts)
        if node not in self._matches:
            candidates = (
                (rule, bindings)
                for rule in pattern_rules
                for bindings in match_pattern(parse_pattern(rule.before), node, rule.kinds, {})
            )
            self._matches[node] = [
                (r, b) for r, b in candidates if not any(get_properties(b[name]).has_loads for name in r.eager)
            ]
        for rule, bindings in self._matches[node]:
            if rule.when == "True" or self._can_prove_condition(parse_pattern(rule.when), node, bindings, facts):
                self._rule_counts[rule.name] += 1
                return self(
                    instantiate_pattern(
                        parse_pattern(rule.after), bindings, infer_literal_type(node, bindings), fold_constants
                    ),
                    facts,
                )
        return None

    def _can_prove_condition(self, condition: Pattern, node: Op, bindings: Bindings, facts: FlowFacts) -> bool:
        """Return whether `facts` imply `condition`, a conjunction of tests on constants and integer inequalities."""
        if isinstance(condition, tuple) and condition[0] == "and":
            return all(self._can_prove_condition(conjunct, node, bindings, facts) for conjunct in condition[1:])
        test = instantiate_pattern(condition, bindings, infer_literal_type(node, bindings), fold_constants)
        return test is TRUE or (isinstance(test, Op) and facts.can_prove_inequality(test.name, *test.args))
