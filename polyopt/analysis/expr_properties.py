"""Properties of expressions that rewrite rules query frequently. They are cached on the immutable nodes."""

from collections.abc import Callable, Iterator, Set
from functools import lru_cache
from typing import NamedTuple

from polyopt.analysis.cost_model import get_node_cost
from polyopt.ir import ONE, Expr, Load, Op, Var
from polyopt.ir.effects import Symbol, collect_symbols
from polyopt.ir.expr import is_linear_sum, to_terms
from polyopt.ir.ops import OPERATIONS
from polyopt.ir.traversal import collect_nodes

_MACHINE_CONSTANTS = ("lanes", "vector_registers")
_VOLATILE_OPERATIONS = {"prefetch", *(name for name, operation in OPERATIONS.items() if not operation.arity)} - {
    *_MACHINE_CONSTANTS
}


class ExprProperties(NamedTuple):
    """Summary properties of an expression and all of its operands."""

    node_count: int
    """The number of nodes when the expression is expanded to a tree."""
    cost: int
    """The sum of `get_node_cost` over that tree."""
    has_loads: bool
    is_volatile: bool
    """Whether the position and the number of its evaluations are observable."""
    has_vectors: bool
    has_machine_constant: bool
    """Whether it contains a processor property, which the C compiler must see as a constant."""


def get_properties(root: Expr) -> ExprProperties:
    """Return the properties of `root`, computed without recursion on first use."""
    properties: ExprProperties | None = vars(root).get("_properties")
    if properties is not None:
        return properties
    pending = [root]
    while pending:
        missing = [child for child in pending[-1].children if "_properties" not in vars(child)]
        if missing:
            pending += missing
        else:
            node = pending.pop()
            properties = vars(node)["_properties"] = _compute_properties(node)
    assert properties is not None
    return properties


def _compute_properties(node: Expr) -> ExprProperties:
    name = node.name if isinstance(node, Op) else ""
    node_count, cost, has_loads, has_vectors = 1, get_node_cost(node), isinstance(node, Load), node.type.vector
    is_volatile, has_machine_constant = name in _VOLATILE_OPERATIONS, name in _MACHINE_CONSTANTS
    for child in map(get_properties, node.children):
        node_count += child.node_count
        cost += child.cost
        has_machine_constant = has_machine_constant or (child.has_machine_constant and not has_loads)
        has_loads = has_loads or child.has_loads
        is_volatile = is_volatile or child.is_volatile
        has_vectors = has_vectors or child.has_vectors
    return ExprProperties(
        min(node_count, 1 << 40), min(cost, 1 << 40), has_loads, is_volatile, has_vectors, has_machine_constant
    )


@lru_cache(maxsize=1 << 14)
def get_leaves(value: Expr) -> frozenset[Expr]:
    """Return the variables and loads in `value`."""
    return frozenset(node for node in collect_nodes(value) if isinstance(node, Var | Load))


def has_load(value: Expr) -> bool:
    """Return whether `value` reads memory."""
    return any(isinstance(leaf, Load) for leaf in get_leaves(value))


def get_flattened_operands(node: Expr) -> tuple[Expr, ...]:
    """Return the operands of `node`. Those of a linear sum are its atoms."""
    return tuple(atom for atom in to_terms(node) if atom is not ONE) if is_linear_sum(node) else node.children


def is_inlinable(value: Expr) -> bool:
    """Return whether `value` may be substituted into its uses. Its coefficients must be too small to overflow."""
    properties = get_properties(value)
    if properties.is_volatile or properties.has_vectors:
        return False
    return not is_linear_sum(value) or all(abs(scale) < 2**31 for scale in to_terms(value).values())


def walk_unconditional_nodes(*roots: Expr) -> Iterator[Expr]:
    """Yield the nodes of `roots` that are evaluated for every outcome of each `select`, users before operands."""
    seen: set[Expr] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += reversed(get_unconditional_operands(node))


def get_unconditional_operands(node: Expr) -> tuple[Expr, ...]:
    """Return the operands that every evaluation of `node` evaluates."""
    return node.args[:1] if isinstance(node, Op) and node.name in ("select", "prefetch") else node.children


def is_unaffected_by(value: Expr, modified: Set[Symbol]) -> bool:
    """Return whether `value` keeps its value when the symbols in `modified` are written."""
    return not get_properties(value).is_volatile and modified.isdisjoint(collect_symbols(value))


def _is_select(node: Expr) -> bool:
    return isinstance(node, Op) and node.name == "select"


def find_evaluated_nodes(root: Expr, is_lazy: Callable[[Expr], bool] = _is_select) -> set[Expr]:
    """Return the nodes that every evaluation of `root` computes. `is_lazy` identifies the short-circuit selects."""
    common_to_arms: dict[Expr, set[Expr]] = {}

    def collect_reachable(start: Expr) -> set[Expr]:
        reachable: set[Expr] = set()
        guarded_arms: set[tuple[Expr, Expr, bool]] = set()
        pending = [start]
        while pending:
            if (node := pending.pop()) in reachable:
                continue
            reachable.add(node)
            if node not in common_to_arms:
                pending += node.children
                continue
            condition, a, b = node.children
            guarded_arms |= {(condition, a, True), (condition, b, False)}
            in_both_arms = (arm for arm, side in ((a, False), (b, True)) if (condition, arm, side) in guarded_arms)
            pending += [condition, *common_to_arms[node], *in_both_arms]
        return reachable

    for select in filter(is_lazy, collect_nodes(root)):
        common_to_arms[select] = collect_reachable(select.children[1]) & collect_reachable(select.children[2])
    return collect_reachable(root)
