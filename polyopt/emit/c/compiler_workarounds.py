"""Detect code that the C compiler miscompiles."""

from itertools import combinations, product

from polyopt.analysis.access_pattern import collect_unconditional_nodes
from polyopt.analysis.alias import has_distinct_subscript
from polyopt.analysis.contraction import uses_any_variable
from polyopt.ir import Assign, Block, Const, Expr, For, Load, Op, Var, VectorStore
from polyopt.ir.effects import Symbol
from polyopt.ir.expr import compute_element_step
from polyopt.ir.ops import VECTOR_LOADS
from polyopt.ir.traversal import (
    collect_expressions,
    collect_loads,
    collect_nodes,
    collect_operands,
    collect_stores,
    get_defined_symbol,
    map_statements,
    walk_statements,
)

_CONVERSIONS = ("cast", "widen", "narrow")


def has_float_round_trip(body: Block) -> bool:
    """Return whether `body` may convert a float to an integer and back, which GCC 12 folds to `trunc`."""
    copies: set[Symbol | None] = set()

    def is_from_float(value: Expr) -> bool:
        match value:
            case Op(name, args) if name in _CONVERSIONS and value.type.is_integer:
                return args[0].type.is_float or any(map(is_from_float, args))
            case Op("select" | "min" | "max" | "broadcast", args):
                return any(map(is_from_float, args))
            case Op(name, (_, base, *_)) if name in VECTOR_LOADS:
                return is_from_float(base)
        return (value.buffer if isinstance(value, Load) else value) in copies

    for stmt in [*walk_statements(body)] * 2:
        if isinstance(stmt, Assign | VectorStore) and stmt.value.type.is_integer and is_from_float(stmt.value):
            copies.add(get_defined_symbol(stmt))
    return any(
        isinstance(node, Op) and node.name in _CONVERSIONS and node.type.is_float and any(map(is_from_float, node.args))
        for node in collect_nodes(*collect_operands(body))
    )


def has_conditional_interleaved_loads(loop: For) -> bool:
    """Return whether `loop` may load interleaved elements under a condition, which GCC 12 vectorizes incorrectly."""
    inner = [stmt for stmt in walk_statements(loop.body) if isinstance(stmt, For)]
    if not all(isinstance(stmt.stop - stmt.start, Const) for stmt in inner):
        return False
    if any(isinstance(stmt, Assign | VectorStore) and stmt.value.type.vector for stmt in walk_statements(loop.body)):
        return False  # GCC does not auto-vectorize a loop that has vector statements.
    flattened = map_statements(loop.body, lambda stmt: stmt.body if isinstance(stmt, For) else (stmt,))
    accesses = set(collect_loads(*collect_operands(flattened)))
    conditional = accesses - collect_unconditional_nodes(flattened)
    steps = (compute_element_step(access, loop.var) * loop.step for access in conditional)
    if any(isinstance(step, Const) and abs(step.value) > 1 for step in steps):
        return True
    induction_candidates = _find_induction_candidates(flattened, loop.var) if conditional else set()
    indirect_accesses = (access for access in conditional if uses_any_variable(access, induction_candidates))
    return any(a is not b and a.buffer is b.buffer for a, b in product(indirect_accesses, accesses))


def _find_induction_candidates(body: Block, var: Var) -> set[Var]:
    """Return the scalars that `body` assigns without a load indexed by `var`. GCC may find them to be inductions."""
    return {
        stmt.target
        for stmt in walk_statements(body)
        if isinstance(stmt, Assign) and isinstance(stmt.target, Var)
        if not any(uses_any_variable(access, [var]) for access in collect_loads(stmt.value))
    }


def may_alias_within_iteration(loop: For) -> bool:
    """Return whether a store in `loop` may alias a syntactically different access in the same iteration.

    Under a pragma that asserts independent iterations, GCC also reorders such accesses when it merges adjacent ones.
    """
    accesses = collect_loads(*collect_expressions(loop.body))
    stores = collect_stores(loop.body)
    for buffer in {store.buffer for store in stores}:
        buffer_accesses = [access for access in accesses if access.buffer is buffer]
        pairs = product((store for store in stores if store.buffer is buffer), buffer_accesses)
        may_overlap = any(a is not b and not has_distinct_subscript(a, b) for a, b in pairs)
        if may_overlap and any(has_distinct_subscript(*pair) for pair in combinations(buffer_accesses, 2)):
            return True
    return False
