"""Live-variable analysis. It composes the cached summaries of `ir.effects`, so it needs no iteration."""

from collections import defaultdict
from collections.abc import Iterable, Set

from polyopt.ir import Bind, Block, Break, Buffer, Call, For, If, Stmt, Var, While
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.traversal import get_child_blocks, get_defined_symbol, get_operands, has_loop_break
from polyopt.support.graph import find_reachable


def compute_live_after(block: Block, live: frozenset[Var]) -> list[frozenset[Var]]:
    """Return, for each statement of `block`, the scalars that are live at any of its exits, including a `Break`.

    `live` holds the scalars that are live at any exit of `block`.
    """
    live_sets, current = [], live
    for stmt in reversed(block):
        stmt_effects = get_effects(stmt)
        live_at_break = live if has_loop_break([stmt]) else frozenset()
        live_sets.append(current | live_at_break)
        current = stmt_effects.upward_exposed | (current - stmt_effects.killed) | live_at_break
    return live_sets[::-1]


def compute_live_before(block: Block, live: frozenset[Var]) -> frozenset[Var]:
    """Return the scalars that are live before `block`, which has no `Break` out of it, given those `live` after it."""
    block_effects = get_effects(*block)
    return block_effects.upward_exposed | (live - block_effects.killed)


def compute_live_after_body(stmt: Stmt, live_after: frozenset[Var]) -> frozenset[Var]:
    """Return the scalars that are live at any exit of a child block of `stmt`, given those `live_after` `stmt`.

    For a loop, this includes the scalars that the next iteration may read.
    """
    return live_after | get_effects(stmt).upward_exposed if isinstance(stmt, For | While) else live_after


def find_private_scalars(body: Block) -> set[Var]:
    """Return the scalars that `body` writes, and never reads before writing them."""
    body_effects = get_effects(*body)
    return {name for name in body_effects.writes if isinstance(name, Var)} - body_effects.upward_exposed


def collect_killed_at_exits(block: Block, killed: frozenset[Var] = frozenset()) -> list[frozenset[Var]]:
    """Return the scalars that are assigned at each `Break` out of `block` and, last, at its end, including `killed`."""
    exit_sets = []
    for stmt in block:
        if isinstance(stmt, Break):
            exit_sets.append(killed)
        elif isinstance(stmt, If):
            exit_sets += [
                exit_set
                for branch in get_child_blocks(stmt)
                for exit_set in collect_killed_at_exits(branch, killed)[:-1]
            ]
        killed |= get_effects(stmt).killed
    return [*exit_sets, killed]


def find_required_symbols(block: Block, roots: Iterable[Symbol]) -> set[Symbol]:
    """Return `roots` and the symbols on which they depend in `block`, through data or control dependences.

    The inputs of checks, calls, exits and `While` conditions are also roots. The analysis is flow-insensitive, but
    unlike liveness it excludes faint variables, which only update themselves.
    """
    dependencies: defaultdict[Symbol | None, set[Symbol]] = defaultdict(set)
    dependencies[None] = set(roots)

    def record_dependencies(block: Block, control: frozenset[Symbol]) -> None:
        for stmt in block:
            if child_blocks := get_child_blocks(stmt):
                inner_control = control.union(*map(collect_symbols, get_operands(stmt)))
                if isinstance(stmt, While):
                    dependencies[None] |= inner_control
                for child_block in child_blocks:
                    record_dependencies(child_block, inner_control)
            elif isinstance(stmt, Call):
                dependencies[None].update(control, get_effects(stmt).symbols)
            else:
                dependencies[get_defined_symbol(stmt)].update(control, get_effects(stmt).reads)
                if isinstance(stmt, Bind):
                    dependencies[stmt.source].add(stmt.buffer)

    record_dependencies(block, frozenset())
    return find_reachable(dependencies[None], dependencies.__getitem__)


def compute_live_at_back_edge(loop: For | While, live_after: Set[Symbol]) -> set[Symbol]:
    """Return the scalars and buffers that are live at the end of the body of `loop`, given those `live_after` it.

    Unlike `compute_live_after_body`, this excludes scalars that only dead statements of the next iteration read.
    """
    repeated = get_effects(loop) if isinstance(loop, While) else get_effects(*loop.body)
    buffers = {symbol for symbol in repeated.symbols if isinstance(symbol, Buffer)}
    inputs = repeated.upward_exposed | (buffers & repeated.reads)
    if not live_after >= repeated.upward_exposed & repeated.writes:
        inputs &= find_required_symbols((loop,), {*live_after, *buffers})
    return {*live_after, *inputs}
