"""Algebraic rewrites of float sum reductions, for `math="fast"`."""

from collections import Counter
from dataclasses import replace

from polyopt.analysis.expr_properties import is_unaffected_by
from polyopt.analysis.loop_info import make_entry_condition
from polyopt.ir import Assign, Block, Const, Expr, For, If, LoopKind, Stmt, Var, all_of, const
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.reductions import ReductionUpdate, match_reduction_update
from polyopt.ir.traversal import get_operands, map_blocks, walk_statements
from polyopt.transforms.simplify.context import SimplifyContext
from polyopt.transforms.simplify.fast_math import Monomial, from_monomial, to_monomial


def _match_sum_nest(stmt: Stmt, context: SimplifyContext) -> tuple[list[For], ReductionUpdate] | None:
    """Return the loops and the update of `stmt` if it is a rectangular nest that only adds to one float."""
    nest: list[For] = []
    modified = context.aliases.find_modified_symbols(stmt)
    while isinstance(stmt, For) and len(stmt.body) == 1 and stmt.kind is LoopKind.SERIAL:
        nest.append(stmt)
        stmt = stmt.body[0]
    update = match_reduction_update(stmt) if nest and isinstance(stmt, Assign) else None
    if update is None or update.operator != "add" or not update.target.type.is_float:
        return None
    is_rectangular = all(
        is_unaffected_by(value, modified) for value in (*map(make_entry_condition, nest), *update.target.children)
    )
    return (
        (nest, update)
        if is_rectangular and is_unaffected_by(update.operand, context.aliases.find_modified_symbols(stmt))
        else None
    )


def _wrap_in_nest(nest: list[For], stmt: Stmt) -> Stmt:
    for loop in reversed(nest):
        stmt = replace(loop, body=(stmt,))
    return stmt


def split_sums(block: Block, context: SimplifyContext) -> Block:
    """Factor the sums in `block`: a sum over `i` and `j` of `c * f(i) * g(j)` becomes `c * sum(f) * sum(g)`."""
    result: list[Stmt] = []
    for stmt in block:
        sum_nest = _match_sum_nest(stmt, context)
        result.append(
            (sum_nest and _split_sum_nest(*sum_nest, context))
            or map_blocks(stmt, lambda inner: split_sums(inner, context))
        )
    return tuple(result)


def _split_sum_nest(nest: list[For], update: ReductionUpdate, context: SimplifyContext) -> Stmt | None:
    loop_variables: set[Symbol] = {loop.var for loop in nest}
    groups: dict[frozenset[Symbol], Monomial] = {frozenset([loop.var]): Counter() for loop in nest}
    outer_factors: Monomial = Counter()
    for factor, power in to_monomial(update.operand).items():
        connected = [key for key in groups if not key.isdisjoint(collect_symbols(factor[0]))]
        if loop_variables.isdisjoint(collect_symbols(factor[0])):
            outer_factors[factor] = power
        else:
            merged_factors = sum((groups.pop(key) for key in connected), Counter({factor: power}))
            groups[frozenset[Symbol]().union(*connected)] = merged_factors
    # Leave a perfect nest that updates an array element to the scheduler, unless splitting removes loop levels.
    if len(groups) == 1 and not (outer_factors and isinstance(update.target, Var)):
        return None
    context.record_rule("split-sum")
    type_, location = update.target.type, nest[0].location
    body: list[Stmt] = []
    for key, monomial in groups.items():
        total = context.create_variable("sum", type_)
        step = Assign(total, total + from_monomial(monomial, type_), update.allow_reassociation, location=location)
        body += (
            Assign(total, const(0, type_), location=location),
            _wrap_in_nest([loop for loop in nest if loop.var in key], step),
        )
        outer_factors[total, False] = 1
    body.append(Assign(update.target, update.target + from_monomial(outer_factors, type_), location=location))
    return If(all_of(*map(make_entry_condition, nest)), tuple(body), location=location)


def merge_sums(block: Block, context: SimplifyContext) -> Block:
    """Accumulate directly into a total the terms of each subtotal in `block` that has no other use."""
    reader_counts = Counter(symbol for stmt in walk_statements(block) for symbol in _collect_direct_reads(stmt))

    def merge_in_block(block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            result.append(map_blocks(stmt, merge_in_block))
            match result[-3:]:
                case [Assign(Var() as subtotal, Const(0)), For() as loop, Assign() as total_update] if (
                    reader_counts[subtotal] == 2
                ):
                    if subtotal not in context.function.live_out and (
                        merged := _merge_subtotal(subtotal, loop, total_update, context)
                    ):
                        context.record_rule("merge-sums")
                        result[-3:] = [merged]
        return tuple(result)

    return merge_in_block(block)


def _collect_direct_reads(stmt: Stmt) -> set[Symbol]:
    return set[Symbol]().union(*map(collect_symbols, get_operands(stmt)))


def _merge_subtotal(subtotal: Expr, loop: For, total_update: Assign, context: SimplifyContext) -> Stmt | None:
    sum_nest, outer = _match_sum_nest(loop, context), match_reduction_update(total_update)
    if sum_nest is None or outer is None or (outer.operator, outer.operand) != ("add", subtotal):
        return None
    nest, inner = sum_nest
    if inner.target is not subtotal or not context.aliases.find_modified_symbols(total_update).isdisjoint(
        get_effects(loop).reads
    ):
        return None
    if any(subtotal in collect_symbols(i) for i in outer.target.children):
        return None
    return _wrap_in_nest(
        nest,
        Assign(outer.target, outer.target + inner.operand, inner.allow_reassociation, location=total_update.location),
    )
