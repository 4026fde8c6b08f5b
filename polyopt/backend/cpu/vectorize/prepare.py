"""Analyses and rewrites of a loop body that prepare it for `vectorize_inner_loops`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from polyopt.analysis.access_pattern import is_neighbor_access
from polyopt.analysis.alias import AliasAnalysis, has_distinct_subscript
from polyopt.analysis.cost_model import estimate_block_cost, get_operation_cost
from polyopt.ir import (
    INT,
    Alloc,
    Assign,
    Block,
    Break,
    Check,
    Expr,
    For,
    Function,
    If,
    Likelihood,
    Load,
    Op,
    Stmt,
    Type,
    Var,
    While,
    any_of,
)
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.traversal import (
    collect_expressions,
    collect_loads,
    collect_nodes,
    map_blocks,
    substitute_block,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.target.cpu import Machine

_STATEMENT_DESCRIPTIONS: dict[type[Stmt], str] = {
    Alloc: "an array allocation",
    Break: "a break",
    Check: "a check that may raise",
    For: "a loop",
    While: "a while loop",
}


def find_unsupported_statement(body: Block, *supported: type[Stmt]) -> str | None:
    """Describe, for a remark, the first statement in `body` that is not of a `supported` class. None if all are."""
    for stmt in walk_statements(body):
        if not isinstance(stmt, supported):
            return f"the body contains {_STATEMENT_DESCRIPTIONS.get(type(stmt), 'an unsupported statement')}"
    return None


def is_latency_bound(body: Block) -> bool:
    """Return whether `body` has so much latency that out-of-order execution cannot overlap its iterations."""
    high_latency = [
        node
        for node in collect_nodes(*collect_expressions(body))
        if isinstance(node, Op) and get_operation_cost(node.name) >= tuning.HIGH_LATENCY_COST
    ]
    return (
        sum(get_operation_cost(node.name) for node in high_latency) >= tuning.MIN_LATENCY_BOUND_COST
        and estimate_block_cost(body) < tuning.MAX_INTERLEAVED_BODY_COST
    )


def choose_lane_bits(types: Iterable[Type], machine: Machine) -> int:
    """Return the narrowest lane width for a loop on `types`. With floats, small integers are extended on load."""
    distinct_types = set(types)
    extends_integers = machine.vector_bytes >= 32 and any(type_.is_float for type_ in distinct_types)
    return max(min((type_.bits for type_ in distinct_types), default=64), 32 if extends_integers else 8)


def inline_subscript_scalars(body: Block) -> Block:
    """Forward-substitute the integers that `body` assigns once, from values that it does not otherwise modify."""
    write_counts = Counter(stmt.target for stmt in walk_statements(body) if isinstance(stmt, Assign))
    for stmt in walk_statements(body):
        match stmt:
            case Assign(Var() as var, value) if var.type == INT and write_counts[var] == 1 and not collect_loads(value):
                if collect_symbols(value).isdisjoint(write_counts):
                    return inline_subscript_scalars(substitute_block(_remove_assignments(body, var), {var: value}))
    return body


def sink_stores(body: Block, function: Function, label: str = "") -> Block:
    """Delay each store in `body` until adjacent elements are loaded, since masked stores stall store forwarding."""
    stores = [stmt.target for stmt in body if isinstance(stmt, Assign) and isinstance(stmt.target, Load)]
    accesses = collect_loads(*collect_expressions(body))
    for store_index, element in enumerate(dict.fromkeys(stores)):
        users = [
            n
            for n, stmt in enumerate(body)
            if any(is_neighbor_access(load, element) for load in collect_loads(*collect_expressions((stmt,))))
        ]
        first_store = next(n for n in users if getattr(body[n], "target", None) is element)
        is_disjoint = all(
            a is element or a.buffer is not element.buffer or has_distinct_subscript(a, element) for a in accesses
        )
        has_stable_index = all(collect_symbols(index).isdisjoint(get_effects(*body).writes) for index in element.index)
        if is_disjoint and has_stable_index and first_store < users[-1]:
            aliases = AliasAnalysis(function)
            if any(a.buffer is not element.buffer and aliases.may_overlap(a.buffer, element.buffer) for a in accesses):
                continue
            temporary = Var(f"{element.buffer.name}.sunk{label}.{store_index}", element.type)
            stmt = body[first_store]
            assert isinstance(stmt, Assign)
            renamed: dict[Expr, Expr] = {element: temporary}
            later = substitute_block(body[first_store + 1 :], renamed)
            body = (*body[:first_store], replace(stmt, target=temporary), *later, Assign(element, temporary))
    return tuple(
        map_blocks(s, partial(sink_stores, function=function, label=f"{label}.{n}")) for n, s in enumerate(body)
    )


def _remove_assignments(body: Block, var: Var) -> Block:
    return tuple(
        replace(stmt, then=_remove_assignments(stmt.then, var), otherwise=_remove_assignments(stmt.otherwise, var))
        if isinstance(stmt, If)
        else stmt
        for stmt in body
        if not (isinstance(stmt, Assign) and stmt.target is var)
    )


def _is_unlikely_branch(stmt: Stmt) -> bool:
    return isinstance(stmt, If) and stmt.likelihood is Likelihood.UNLIKELY and not stmt.otherwise


def merge_unlikely_branches(block: Block) -> Block:
    """Sink the unlikely branches in `block` as far as dependences allow, and guard each group with a single test."""
    result: list[Stmt] = []
    pending: list[If] = []

    def flush_pending() -> None:
        if len(pending) > 1:
            result.append(If(any_of(*(s.condition for s in pending)), tuple(pending), likelihood=Likelihood.UNLIKELY))
        else:
            result.extend(pending)
        pending.clear()

    if all(map(_is_unlikely_branch, block)):
        return block
    for stmt in block:
        if isinstance(stmt, If) and _is_unlikely_branch(stmt):
            pending.append(stmt)
            continue
        stmt_effects, pending_effects = get_effects(stmt), get_effects(*pending)
        if stmt_effects.writes & pending_effects.symbols or stmt_effects.reads & pending_effects.writes:
            flush_pending()
        result.append(stmt)
    flush_pending()
    return tuple(result)


def get_likely_arm(stmt: Stmt) -> tuple[Expr, Block] | None:
    """If `stmt` is a branch with a likely and an unlikely arm, return the condition and the body of the former."""
    if not isinstance(stmt, If) or stmt.likelihood is Likelihood.UNKNOWN or not (stmt.then and stmt.otherwise):
        return None
    branch = stmt if stmt.likelihood is Likelihood.LIKELY else stmt.swap_arms()
    return branch.condition, branch.then
