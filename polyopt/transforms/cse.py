"""Common subexpression elimination by local value numbering, including redundant load elimination."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from polyopt.analysis.expr_properties import get_properties, walk_unconditional_nodes
from polyopt.ir import BOOL, Assign, Block, Expr, For, Load, LoopKind, Stmt
from polyopt.ir.effects import Symbol, collect_symbols
from polyopt.ir.names import get_base_name
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.traversal import collect_nodes, get_operands, map_blocks, map_operands, map_statements, substitute_expr
from polyopt.transforms.simplify.context import SimplifyContext, get_once_evaluated_operands

NumberedValue = tuple[Expr, int]
"""An expression, and the index of the first statement that computes its current value."""


def eliminate_common_subexpressions(block: Block, context: SimplifyContext) -> Block:
    """Assign a variable to each value that straight-line code in `block` computes or loads more than once."""
    block = tuple(map_blocks(stmt, lambda inner: eliminate_common_subexpressions(inner, context)) for stmt in block)
    return _eliminate_in_block(block, context, _is_profitable)


def eliminate_redundant_loads(block: Block, context: SimplifyContext) -> Block:
    """Eliminate repeated loads in the vector loops of `block`, such as those that unroll-and-jam creates.

    This must precede vectorization, because C compilers do not move vector loads across stores.
    """

    def visit_statement(stmt: Stmt) -> tuple[Stmt]:
        if not isinstance(stmt, For) or stmt.kind is not LoopKind.VECTOR or stmt.reduces:
            return (stmt,)
        return (replace(stmt, body=_eliminate_in_block(stmt.body, context, lambda node: isinstance(node, Load))),)

    return map_statements(block, visit_statement)


def _eliminate_in_block(block: Block, context: SimplifyContext, is_candidate: Callable[[Expr], bool]) -> Block:
    """Eliminate the repeated expressions that satisfy `is_candidate` in the top-level statements of `block`."""
    values_per_statement, counts = _number_values(block, context, is_candidate)
    value_variables: dict[NumberedValue, Expr] = {}
    result: list[Stmt] = []
    for stmt, values in zip(block, values_per_statement, strict=True):
        repeated = {node: value for node, value in values.items() if counts[value] > 1}
        replacements: dict[Expr, Expr] = {}
        for node in (node for node in collect_nodes(*get_operands(stmt)) if node in repeated) if repeated else ():
            if repeated[node] not in value_variables:
                context.record_rule("common-value")
                var = context.create_variable(
                    f"{get_base_name(node.buffer.name)}_" if isinstance(node, Load) else "common", node.type
                )
                result.append(Assign(var, substitute_expr(node, replacements), location=stmt.location))
                value_variables[repeated[node]] = var
            replacements[node] = value_variables[repeated[node]]
        if replacements:
            stmt = map_operands(stmt, lambda operand: substitute_expr(operand, replacements))  # noqa: B023
        result.append(stmt)
    return tuple(result)


def _number_values(
    block: Block, context: SimplifyContext, is_candidate: Callable[[Expr], bool]
) -> tuple[list[dict[Expr, NumberedValue]], Counter[NumberedValue]]:
    """Return the values that each statement of `block` uses, and the use count of each value.

    The subexpressions of a repeated value are counted once.
    """
    first_positions: dict[Expr, int] = {}
    last_writes: dict[Symbol, int] = {}
    counts: Counter[NumberedValue] = Counter()
    values_per_statement: list[dict[Expr, NumberedValue]] = []
    for position, stmt in enumerate(block):
        roots = get_once_evaluated_operands(stmt)
        unconditional = set(walk_unconditional_nodes(*roots))
        reduction_nodes = _find_accumulator_users(stmt)
        values: dict[Expr, NumberedValue] = {}
        worklist, visited = list(roots), set()
        while worklist:
            node = worklist.pop()
            if node in first_positions and any(
                last_writes.get(name, -1) >= first_positions[node] for name in collect_symbols(node)
            ):
                del first_positions[node]
            is_repeated = node in first_positions
            if is_candidate(node) and (is_repeated or node in unconditional) and node not in reduction_nodes:
                values[node] = node, first_positions.setdefault(node, position)
                counts[values[node]] += 1
                if is_repeated:
                    continue
            if node not in visited or get_properties(node).node_count < 32:
                visited.add(node)
                worklist += node.children
        values_per_statement.append(values)
        last_writes.update(dict.fromkeys(context.aliases.find_modified_symbols(stmt), position))
    return values_per_statement, counts


def _is_profitable(node: Expr) -> bool:
    """Return whether `node` is profitable to store in a variable. Masks stay inline, to use mask registers."""
    properties = get_properties(node)
    return (
        (properties.has_loads or properties.cost > 1)
        and node.type != BOOL
        and not properties.has_vectors
        and not properties.has_machine_constant
    )


def _find_accumulator_users(stmt: Stmt) -> set[Expr]:
    """Return the subexpressions of `stmt` that contain its accumulator, which reduction matching needs inline."""
    users: set[Expr] = set()
    if update := match_reduction_update(stmt):
        for node in collect_nodes(*get_operands(stmt)):
            if node is update.target or not users.isdisjoint(node.children):
                users.add(node)
    return users
