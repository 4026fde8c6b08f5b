"""The legality check, which every schedule must pass, whether it is automatic or written by the user."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import islpy as isl

from polyopt.errors import IllegalTransformError
from polyopt.ir import Expr, LoopKind
from polyopt.ir.effects import Symbol, collect_symbols
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import Dependence, drop_reductions, filter_by_statements, filter_not_carried
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleTree, get_leaves, iter_loops, sink_loop
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import MemoryAccess, ScopStatement


@dataclass(frozen=True)
class DependenceViolation:
    """Every pair of `dependence` would run in reverse order or concurrently."""

    dependence: Dependence
    reason: Literal["reversed", "concurrent"]
    loop: ScheduleLoop | None = None
    """The loop that violates the dependence, or None if the order of sibling nodes does."""


def find_violation(scop: Scop) -> DependenceViolation | None:
    """Return a dependence of `scop.original_schedule` that `scop.tree` violates, or None.

    Raise `IllegalTransformError` if the tree does not run every statement instance exactly once.
    """
    require_each_instance_once(scop)
    return find_subtree_violation(scop, scop.tree, scop.dependences)


def require_legal(result: Scop, original: Scop) -> None:
    """Raise `IllegalTransformError` unless `result`, which a pass derived from `original`, is legal.

    A storage primitive makes the tree of its input the original schedule, so those inputs are checked too.
    """
    step_inputs = [step.before for step in result.history[len(original.history) :] if step.before is not original]
    for scop in (*step_inputs, result):
        require_each_instance_once(scop)
        is_unchanged_input = scop is not result and scop.tree is scop.original_schedule
        if not is_unchanged_input and (violation := find_subtree_violation(scop, scop.tree, scop.dependences)):
            dep = violation.dependence
            raise IllegalTransformError(
                f"the {dep.kind} dependence on {dep.array.name} from {dep.source.name} to {dep.sink.name}"
                f" is {violation.reason}"
            )


def require_each_instance_once(scop: Scop) -> None:
    """Raise `IllegalTransformError` unless `scop.tree` runs every statement instance exactly once.

    Partial schedules are total functions, so each instance has one iteration. A leaf runs one instance per iteration,
    so it suffices that each statement is one leaf and that no two of its instances have the same iteration.
    """
    if sorted(get_leaves(scop.tree)) != sorted(scop.statements):
        raise IllegalTransformError(f"a schedule must name each of {', '.join(scop.statements)} once")
    for name, enclosing in scop.enclosing_loops.items():
        if not is_injective_schedule(scop.statements[name], enclosing):
            raise IllegalTransformError(f"the loops around {name} must give each of its instances a distinct iteration")


def build_schedule_map(statement: ScopStatement, enclosing: Iterable[ScheduleLoop]) -> isl.Map:
    """Return the map from the iterators of `statement` to the schedule dimensions of the `enclosing` loops."""
    return statement.space.to_map(loop.schedule[statement.name] for loop in enclosing)


def is_injective_schedule(statement: ScopStatement, enclosing: Iterable[ScheduleLoop]) -> bool:
    """Return whether the `enclosing` loops give each instance of `statement` a distinct iteration."""
    return _is_injective(statement, tuple(loop.schedule[statement.name] for loop in enclosing))


@lru_cache(maxsize=1 << 10)
def _is_injective(statement: ScopStatement, values: tuple[Expr, ...]) -> bool:
    """Decide triangular systems by forward substitution, and all others with isl."""
    unknowns = set(statement.iterators)
    for value in values:
        atoms = [atom for atom in to_terms(value) if not unknowns.isdisjoint(collect_variables(atom))]
        if len(atoms) == 1:
            unknowns.difference_update(atoms)
    return not unknowns or bool(statement.space.to_map(values).intersect_domain(statement.domain).is_injective())


def find_subtree_violation(scop: Scop, tree: ScheduleTree, dependences: list[Dependence]) -> DependenceViolation | None:
    """Return a violation of `dependences` in `tree`, or None. `dependences` excludes those that outer loops carry."""
    position = {name: index for index, node in enumerate(tree) for name in get_leaves([node])}
    by_node: dict[int, list[Dependence]] = {}
    for dep in dependences:
        first, second = position[dep.source.name], position[dep.sink.name]
        if first == second:
            by_node.setdefault(first, []).append(dep)
        elif first > second and dep.is_ordered:
            return DependenceViolation(dep, "reversed")
    for index, deps in by_node.items():
        node = tree[index]
        if isinstance(node, ScheduleLoop):
            if violation := _find_loop_violation(scop, node, deps):
                return violation
        elif unordered := drop_reductions(deps):
            return DependenceViolation(unordered[0], "concurrent")
    return None


def _find_loop_violation(scop: Scop, loop: ScheduleLoop, dependences: list[Dependence]) -> DependenceViolation | None:
    for dep in dependences:
        if dep.is_ordered and (backward := dep.find_reversed(loop.schedule)):
            return DependenceViolation(backward, "reversed", loop)
    if (loop.is_threaded or loop.kind is LoopKind.VECTOR) and (
        blocking := find_carried_dependence(scop, loop, dependences)
    ):
        return DependenceViolation(blocking, "concurrent", loop)
    if loop.contraction:
        for inner in iter_loops([loop]):
            for dep in drop_reductions(filter_by_statements(dependences, inner.statements)):
                if carried := dep.find_carried(inner.schedule):
                    return DependenceViolation(carried, "concurrent", inner)
    if loop.jam > 1 and (violation := find_jam_violation(scop, loop, dependences)):
        return replace(violation, loop=loop)
    return find_subtree_violation(scop, loop.body, filter_not_carried(dependences, loop.schedule))


def find_jam_violation(
    scop: Scop, loop: ScheduleLoop, dependences: list[Dependence], step: int = 1
) -> DependenceViolation | None:
    """Return a dependence that unroll-and-jam of `loop` with increment `step` violates, or None.

    A jammed group may start at any iteration, so every dependence that is shorter than a group is checked.
    """
    max_distance = (loop.jam - 1) * abs(step)
    short_dependences = [
        part
        for dep in dependences
        if (part := dep.filter_pairs("lt", dep.get_distance(loop.schedule) - max_distance - 1))
    ]
    return find_subtree_violation(
        scop, sink_loop(ScheduleLoop(loop.name, loop.schedule, ()), loop.body), short_dependences
    )


def find_carried_dependence(scop: Scop, loop: ScheduleLoop, dependences: list[Dependence]) -> Dependence | None:
    """Return a member of `dependences` that prevents parallel execution of `loop`, or None.

    `dependences` excludes those that enclosing loops carry. Privatizable reductions are ignored.
    """
    dependences = filter_by_statements(dependences, loop.statements)
    for dep in drop_reductions(dependences):
        if carried := dep.find_carried(loop.schedule):
            return carried
    for array, example in find_carried_reductions(loop, dependences).items():
        if not _is_privatizable_reduction(scop, loop, array, [dep for dep in dependences if dep.array is array]):
            return example
    return None


def find_carried_reductions(loop: ScheduleLoop, dependences: Iterable[Dependence]) -> dict[Symbol, Dependence]:
    """Map each accumulator to a reduction dependence on it that `loop` carries."""
    return {
        dep.array: carried for dep in dependences if dep.is_reduction and (carried := dep.find_carried(loop.schedule))
    }


def collect_array_accesses(scop: Scop, loop: ScheduleLoop, array: Symbol) -> list[MemoryAccess]:
    """Return the accesses to `array` in `loop`."""
    return [access for name in loop.statements for access in scop.statements[name].arrays.get(array, ())]


def _is_privatizable_reduction(scop: Scop, loop: ScheduleLoop, array: Symbol, dependences: list[Dependence]) -> bool:
    """Return whether `loop` can use private partial results, for all of `array` or for the one updated element."""
    accesses = collect_array_accesses(scop, loop, array)
    operators = {access.operator for access in accesses}
    if len(operators) == 1:
        return True
    if not loop.is_innermost or len(loop.statements) > 1 or not all(dep.is_update for dep in dependences):
        return False
    assignment = scop.statements[loop.statements[0]].assignment
    update = next(access for access in accesses if access.operator)
    if assignment is None or not update.is_exact:
        return False
    iterators = collect_variables(loop.schedule[loop.statements[0]])
    return len(iterators) == 1 and iterators[0] not in collect_symbols(update.reference)
