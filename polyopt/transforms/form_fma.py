"""Form fused multiply-adds: in reductions by default, and in all expressions in fast mode."""

from collections.abc import Set
from dataclasses import replace

from polyopt.analysis.reductions import find_accumulators
from polyopt.ir import Assign, Block, Expr, For, MathMode, Op, Stmt, Var, op
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.traversal import map_blocks, map_operands, transform_expr, walk_statements


def form_fma(
    block: Block, mode: MathMode, reduced: Set[Expr] = frozenset(), induction_variable: Var | None = None
) -> Block:
    """Fuse the multiplications and additions in `block` that `mode` allows.

    `reduced` contains the reduction targets of the enclosing loops. `induction_variable` belongs to the innermost one.
    """

    def visit_statement(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, body=form_fma(stmt.body, mode, reduced | _find_reduction_targets(stmt), stmt.var))
        if isinstance(stmt, Assign) and stmt.target.type.is_float and (update := match_reduction_update(stmt)):
            # A serial FMA chain has higher latency than an addition chain, whose products are off the critical path.
            if (
                induction_variable is not None
                and induction_variable not in collect_symbols(stmt.target)
                and update.operator == "add"
            ):
                return stmt
            if stmt.target in reduced and update.may_reorder(mode) and mode != "fast":
                return replace(stmt, value=_fuse_accumulator_chain(stmt.value, stmt.target))
        if mode == "fast":
            stmt = map_operands(stmt, lambda value: transform_expr(value, _fuse_addition))
        return map_blocks(stmt, lambda inner: form_fma(inner, mode, reduced, induction_variable))

    return tuple(map(visit_statement, block))


def build_fused_add(total: Expr, operand: Expr) -> Expr:
    """Return `total + operand`, as a fused multiply-add if `operand` is a product."""
    return _fuse_product("add", total, operand) or total + operand


def _find_reduction_targets(loop: For) -> set[Expr]:
    """Return the targets that every iteration of `loop` updates, and that no other statement in it reads."""
    all_statements = list(walk_statements(loop.body))
    inner_loop_vars = {stmt.var for stmt in all_statements if isinstance(stmt, For)}
    varying: set[Symbol] = {loop.var, *(get_effects(*loop.body).writes - inner_loop_vars)}
    for stmt in all_statements:
        if isinstance(stmt, For) and collect_symbols(stmt.start) & varying:
            varying.add(stmt.var)
    targets = (update.target for updates in find_accumulators(loop.body).values() for update in updates)
    return {target for target in targets if not any(collect_symbols(index) & varying for index in target.children)}


def _fuse_accumulator_chain(value: Expr, target: Expr) -> Expr:
    """Fuse the additions on the path from `value` to the accumulator `target`, but none in their other operands."""
    match value:
        case Op("add" | "sub" as name, (a, b)) if value is not target:
            chain, term = (a, b) if name == "sub" or _is_accumulator_chain(a, target) else (b, a)
            fused_chain = _fuse_accumulator_chain(chain, target)
            return _fuse_product(name, fused_chain, term) or op(name, fused_chain, term)
    return value


def _is_accumulator_chain(value: Expr, target: Expr) -> bool:
    """Return whether `value` is `target`, or uses it through a chain of additions and subtractions."""
    while isinstance(value, Op) and value.name in ("add", "sub") and target not in value.args:
        value = value.args[0]
    return value is target or target in value.children


def _fuse_product(name: str, total: Expr, term: Expr) -> Expr | None:
    """Return the operation `name` on `total` and `term` as a fused multiply-add, or None if `term` is no product."""
    match term:
        case Op("neg", (inner,)):
            return _fuse_product("sub" if name == "add" else "add", total, inner)
        case Op("mul", (a, b)):
            return op("muladd", a if name == "add" else -a, b, total)
    return None


def _fuse_addition(node: Expr) -> Expr:
    match node:
        case Op("add" | "sub" as name, (a, b)) if node.type.is_float:
            return _fuse_product(name, a, b) or _fuse_product("add", b if name == "add" else -b, a) or node
    return node
