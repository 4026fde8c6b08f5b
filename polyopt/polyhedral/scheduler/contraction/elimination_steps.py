"""Utilities for scheduling contractions that update their own operands.

The elimination step of a statement is one of its iterators, possibly negated. It indexes the row or column that an
instance contributes to.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import islpy as isl

from polyopt.ir import Expr, Var
from polyopt.polyhedral.dependences import Dependence, compute_minimum, drop_reductions, filter_by_statements
from polyopt.polyhedral.primitives.inline_contract import split_statement
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleTree, get_leaves, map_tree, restrict_tree
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.support.graph import find_reachable
from polyopt.target.cpu import Machine

EliminationSteps = dict[str, Expr]


def find_reachable_statements(dependences: Iterable[Dependence], start: str, *, backward: bool = False) -> set[str]:
    """Return the statements that a path of one or more `dependences` reaches from `start`, reversed if `backward`."""
    successors: defaultdict[str, set[str]] = defaultdict(set)
    for dependence in dependences:
        source, sink = dependence.source.name, dependence.sink.name
        if backward:
            successors[sink].add(source)
        else:
            successors[source].add(sink)
    return find_reachable(successors[start], successors.__getitem__)


def compute_panel_width(update: ScopStatement, machine: Machine) -> int:
    """Return the number of elimination steps per panel for the element type of `update`."""
    element = next(access.array.type for access in update.accesses if access.writes)
    return max(machine.tuning.panel_bytes // max(element.bytes, 4), 2)


def is_always_at_least(statement: ScopStatement, a: Expr, b: Expr) -> bool:
    """Return whether `a >= b` in the whole domain of `statement`."""
    return compute_minimum(statement.domain, statement.space.to_pw_aff(a - b)) >= 0


def get_step_direction(step: Expr) -> int:
    """Return 1 if `step` is an iterator, and -1 if it is a negated iterator."""
    return 1 if isinstance(step, Var) else -1


def split_statements(scop: Scop, pieces: Mapping[str, Sequence[isl.Set]]) -> tuple[Scop, dict[str, list[str]]]:
    """Split each statement into its `pieces`, which keep its position. Return the scop and the new names."""
    names = {}
    for name, parts in pieces.items():
        scop, names[name] = split_statement(scop, name, parts)
    return scop, names


def find_elimination_steps(
    scop: Scop,
    members: Sequence[str],
    choices: Mapping[str, Sequence[Var]],
    dependences: list[Dependence],
    assigned: EliminationSteps,
) -> EliminationSteps | None:
    """Extend `assigned` by backtracking to a step for each of `members`, such that no dependence is reversed.

    `choices` restricts the candidate iterators of some statements. Return None if there is no solution.
    """
    remaining = sorted((name for name in members if name not in assigned), key=lambda name: name not in choices)
    if not remaining:
        return assigned
    name = remaining[0]
    for var in choices.get(name, scop.statements[name].iterators):
        for step in (var, -var):
            trial = {**assigned, name: step}
            if not any(dep.find_reversed(trial) for dep in filter_by_statements(dependences, trial)) and (
                result := find_elimination_steps(scop, members, choices, dependences, trial)
            ):
                return result
    return None


def pin_innermost_loops(tree: ScheduleTree) -> ScheduleTree:
    """Pin the innermost loops of `tree`. That fixes the loop order, but allows unroll-and-jam of the outer loops."""
    return map_tree(
        tree,
        lambda node: (replace(node, pinned=True) if isinstance(node, ScheduleLoop) and node.is_innermost else node,),
    )


def insert_nest(tree: ScheduleTree, nest: ScheduleLoop, dependences: list[Dependence]) -> ScheduleTree:
    """Move the statements of `nest` out of `tree`, and insert `nest` between their predecessors and the others."""
    members = set(nest.statements)
    predecessors = (
        set().union(*(find_reachable_statements(drop_reductions(dependences), name, backward=True) for name in members))
        - members
    )
    return (
        *restrict_tree(tree, predecessors),
        nest,
        *restrict_tree(tree, set(get_leaves(tree)) - predecessors - members),
    )
