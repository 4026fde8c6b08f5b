"""Algebraic rewrites of float expressions for `math="fast"`. A rewrite is applied only if it reduces the cost."""

from collections import Counter
from collections.abc import Callable
from functools import reduce
from typing import Any

lazy import sympy

from polyopt.analysis.cost_model import get_node_cost
from polyopt.analysis.expr_properties import get_properties, is_unaffected_by
from polyopt.ir import Assign, Block, Const, Expr, For, Op, Stmt, Type, const, op
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.traversal import (
    collect_nodes,
    contains_statement,
    map_blocks,
    map_operands,
    map_statements,
    substitute_expr,
    transform_expr,
)
from polyopt.target import tuning
from polyopt.transforms.simplify.context import SimplifyContext, reuse_if_equal

Monomial = Counter[tuple[Expr, bool]]
"""The multiplicity of each (factor, is_divisor) pair in a product."""

_ARITHMETIC = ("add", "sub", "neg", "mul", "div")


def _is_float_operation(node: Expr, names: tuple[str, ...]) -> bool:
    return isinstance(node, Op) and node.name in names and node.type.is_float and not get_properties(node).has_vectors


def _find_maximal_subtrees(value: Expr, names: tuple[str, ...]) -> list[Expr]:
    """Return the maximal subexpressions of `value` that consist of the float operations in `names`."""
    roots = {child for node in collect_nodes(value) if not _is_float_operation(node, names) for child in node.children}
    return [
        node for node in collect_nodes(value) if _is_float_operation(node, names) and (node is value or node in roots)
    ]


def _rewrite_subtrees(block: Block, names: tuple[str, ...], improve: Callable[[Expr], Expr | None]) -> Block:
    """Apply `improve` to each maximal subtree of `names` operations in the assignments of `block`.

    An assignment is left unchanged if the rewrite would obscure a reduction or reorder a running product.
    """

    def rewrite_statement(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Assign) or _is_running_product(stmt):
            return stmt
        replacements = {
            subtree: replacement
            for subtree in _find_maximal_subtrees(stmt.value, names)
            if (replacement := improve(subtree))
        }
        new = map_operands(stmt, lambda value: substitute_expr(value, replacements)) if replacements else stmt
        return stmt if match_reduction_update(stmt) and not match_reduction_update(new) else reuse_if_equal(stmt, new)

    return tuple(map(rewrite_statement, block))


def _is_running_product(stmt: Assign) -> bool:
    return (stmt.target, False) in to_monomial(stmt.value)


def to_monomial(value: Expr) -> Monomial:
    """Return the factors and divisors of the float product `value`."""
    monomial: Monomial = Counter()
    pending = [(value, False)]
    while pending:
        node, is_divisor = pending.pop()
        if (
            isinstance(node, Op)
            and _is_float_operation(node, ("mul", "div"))
            and get_properties(node).node_count <= 16 * tuning.MAX_SYMPY_OPERATIONS
        ):
            pending += [(node.args[1], is_divisor != (node.name == "div")), (node.args[0], is_divisor)]
        else:
            monomial[node, is_divisor] += 1
    return monomial


def from_monomial(monomial: Monomial, type_: Type) -> Expr:
    """Return `monomial` as an expression of `type_`, with at most one division."""
    multipliers, divisors = (
        [f for f, is_divisor in monomial.elements() if is_divisor == side] for side in (False, True)
    )
    numerator = reduce(Expr.__mul__, multipliers or [const(1, type_)])
    return op("div", numerator, reduce(Expr.__mul__, divisors)) if divisors else numerator


def factor_expressions(block: Block, context: SimplifyContext) -> Block:
    """Cancel factors, extract common factors from sums, and convert polynomials to Horner form in `block`."""

    def factor_subtree(subtree: Expr) -> Expr | None:
        operations = _collect_subtree_operations(subtree)
        uses = Counter(
            child for node in operations if _is_float_operation(node, ("mul", "div")) for child in set(node.children)
        )
        repeated = [node for node, count in uses.most_common() if count > 1 and node not in operations]
        if not repeated or len(operations) > tuning.MAX_SYMPY_OPERATIONS:
            return None
        best = min([subtree, *_generate_alternatives(operations, repeated[0])], key=_estimate_work)
        if best is subtree:
            return None
        context.record_rule("refactor")
        return best

    return map_statements(block, lambda stmt: _rewrite_subtrees((stmt,), _ARITHMETIC, factor_subtree))


def _collect_subtree_operations(subtree: Expr) -> list[Expr]:
    """Return the arithmetic operations of `subtree` in postorder."""
    operations = {subtree}
    for node in reversed(order := collect_nodes(subtree)):
        operations.update(
            child for child in node.children if node in operations and _is_float_operation(child, _ARITHMETIC)
        )
    return [node for node in order if node in operations]


def _estimate_work(value: Expr) -> int:
    return sum(
        get_node_cost(node) for node in collect_nodes(value) if not all(isinstance(c, Const) for c in node.children)
    )


def _generate_alternatives(operations: list[Expr], main_variable: Expr) -> list[Expr]:
    """Return SymPy's equivalent forms of the last of `operations`, including the Horner form in `main_variable`."""
    sympy_exprs: dict[Expr, Any] = {}
    leaves_by_symbol: dict[Any, Expr] = {}
    for node in operations:
        assert isinstance(node, Op)
        for leaf in node.args:
            if leaf not in sympy_exprs:
                sympy_exprs[leaf] = sympy.Symbol(f"v{len(leaves_by_symbol):03}")
                leaves_by_symbol[sympy_exprs[leaf]] = leaf
        a, b = sympy_exprs[node.args[0]], sympy_exprs[node.args[-1]]
        sympy_exprs[node] = {"add": a + b, "sub": a - b, "neg": -a, "mul": a * b, "div": a / b}[node.name]
    root, variable = sympy_exprs[operations[-1]], sympy_exprs[main_variable]
    if root.has(sympy.zoo, sympy.nan):
        return []
    candidates = [root, sympy.factor_terms(root)]
    terms = [term.as_coeff_exponent(variable) for term in sympy.Add.make_args(root)]
    if all(power >= 0 and not coefficient.has(variable) for coefficient, power in terms):
        by_power = (sympy.Add(*(c for c, p in terms if p == k)) for k in range(max(p for _, p in terms), -1, -1))
        candidates.append(reduce(lambda total, coefficient: total * variable + coefficient, by_power))
    return [_from_sympy(candidate, leaves_by_symbol, main_variable.type) for candidate in candidates]


def _from_sympy(value: Any, leaves_by_symbol: dict[Any, Expr], type_: Type) -> Expr:
    if value.is_Symbol or value.is_Number:
        return leaves_by_symbol[value] if value.is_Symbol else const(float(value), type_)
    if value.is_Add:
        first, *other_terms = sorted(value.args, key=lambda term: bool(term.as_coeff_Mul()[0] < 0))
        total = _from_sympy(first, leaves_by_symbol, type_)
        for term in other_terms:
            negative = term.as_coeff_Mul()[0] < 0
            total = op(
                "sub" if negative else "add", total, _from_sympy(-term if negative else term, leaves_by_symbol, type_)
            )
        return total
    monomial: Monomial = Counter()
    for factor in value.as_ordered_factors():
        base, power = factor.as_base_exp() if factor.is_Pow else (factor, 1)
        monomial[_from_sympy(base, leaves_by_symbol, type_), bool(power < 0)] += abs(int(power))
    return from_monomial(monomial, type_)


def reuse_products(block: Block, context: SimplifyContext) -> Block:
    """Reassociate each product in `block` to contain an earlier product, which becomes a common subexpression."""
    seen: dict[Expr, Monomial] = {}

    def regroup_product(subtree: Expr) -> Expr | None:
        monomial = to_monomial(subtree)
        candidates = [
            candidate for candidate in list(seen)[-tuning.MAX_PRODUCT_CANDIDATES :] if seen[candidate] <= monomial
        ]
        best = max(candidates, key=lambda candidate: seen[candidate].total(), default=None)
        if best is None or best in collect_nodes(subtree):
            if monomial.total() > 1:
                seen[subtree] = monomial
            return None
        context.record_rule("reuse-product")
        return from_monomial(Counter({(best, False): 1}) + (monomial - seen[best]), subtree.type)

    inner = tuple(map_blocks(stmt, lambda child_block: reuse_products(child_block, context)) for stmt in block)
    return _rewrite_subtrees(inner, ("mul", "div"), regroup_product)


def introduce_reciprocals(block: Block, context: SimplifyContext) -> Block:
    """In the innermost loops of `block`, multiply by the reciprocal of each invariant or repeated divisor."""

    def rewrite_loop(loop: Stmt) -> Block:
        if not isinstance(loop, For) or contains_statement(loop.body, For):
            return (loop,)
        modified = context.aliases.find_modified_symbols(loop)
        values = collect_nodes(*(stmt.value for stmt in loop.body if isinstance(stmt, Assign)))
        divisors = Counter(node.children[1] for node in values if _is_float_operation(node, ("div",)))

        def rewrite_division(node: Expr) -> Expr:
            match node:
                case Op("div", (a, b)) if a is not const(1, a.type) and not isinstance(b, Const) and b in divisors:
                    if divisors[b] > 1 or (is_unaffected_by(b, modified) and not is_unaffected_by(a, modified)):
                        context.record_rule("reciprocal")
                        return a * op("div", 1, b)
            return node

        return (
            map_blocks(
                loop, lambda body: tuple(map_operands(s, lambda e: transform_expr(e, rewrite_division)) for s in body)
            ),
        )

    return map_statements(block, rewrite_loop)
