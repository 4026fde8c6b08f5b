"""Remove manual tiling from the source, so that its nests are recognized and tiled like any others."""

from dataclasses import replace

import islpy as isl

from polyopt.analysis.isl_conversion import IN, OUT, SET, IterationSpace
from polyopt.ir import Var
from polyopt.ir.effects import get_effects
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import filter_by_statements
from polyopt.polyhedral.legality import find_subtree_violation
from polyopt.polyhedral.schedule_tree import (
    ScheduleLoop,
    ScheduleNode,
    ScheduleTree,
    is_pinned,
    iter_loops,
    map_tree,
    replace_node,
)
from polyopt.polyhedral.scop import Scop, record_transform
from polyopt.polyhedral.statement import ScopStatement


@record_transform
def remove_source_tiling(scop: Scop) -> Scop:
    """Remove the tile loops from each unpinned nest of `scop` where that is legal."""
    for nest in [node for node in scop.tree if isinstance(node, ScheduleLoop) and not is_pinned(node)]:
        scop = _untile_nest(scop, nest) or scop
    return scop


def _untile_nest(scop: Scop, nest: ScheduleLoop) -> Scop | None:
    tile_iterators = {name: _find_tile_iterators(scop.statements[name]) for name in nest.statements}

    def is_tile_loop(loop: ScheduleLoop) -> bool:
        return all(
            tile_iterators[name] and set(collect_variables(loop.schedule[name])) <= tile_iterators[name]
            for name in loop.statements
        )

    def drop_tile_loop(node: ScheduleNode) -> ScheduleTree:
        return node.body if isinstance(node, ScheduleLoop) and is_tile_loop(node) else (node,)

    if not any(tile_iterators.values()):
        return None
    tree = map_tree((nest,), drop_tile_loop)
    if any(
        tile_iterators[n].intersection(collect_variables(loop.schedule[n]))
        for loop in iter_loops(tree)
        for n in loop.statements
    ):
        return None
    if find_subtree_violation(scop, tree, filter_by_statements(scop.dependences, nest.statements)):
        return None
    changed = [
        _project_out_iterators(scop.statements[name], dropped) for name, dropped in tile_iterators.items() if dropped
    ]
    return scop.replace_statements(changed, replace_node(scop.tree, nest, tree))


def _find_tile_iterators(statement: ScopStatement) -> set[Var]:
    """Return the iterators that the body of `statement` does not use and that the other iterators determine."""
    used = get_effects(*statement.body).symbols
    ignored = [var for var in statement.iterators if var not in used]
    if not ignored or len(ignored) == len(statement.iterators):
        return set()
    relation = isl.Map.from_domain(statement.domain)
    for var in reversed(ignored):
        relation = relation.move_dims(OUT, 0, IN, statement.iterators.index(var), 1)
    determined = [
        n
        for n in range(len(ignored))
        if relation.project_out(OUT, n + 1, len(ignored) - n - 1).project_out(OUT, 0, n).is_single_valued()
    ]
    return {ignored[n] for n in determined}


def _project_out_iterators(statement: ScopStatement, dropped: set[Var]) -> ScopStatement:
    domain = statement.domain
    for position in sorted(map(statement.iterators.index, dropped), reverse=True):
        domain = domain.project_out(SET, position, 1)
    relaxed = domain.remove_divs()
    space = IterationSpace(statement.space.parameters, [var for var in statement.iterators if var not in dropped])
    return replace(statement, space=space, domain=(relaxed if relaxed.is_subset(domain) else domain).coalesce())
