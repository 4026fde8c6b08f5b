"""Report a dependence violation with one example conflict and the primitives that would make the request legal."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import islpy as isl

from polyopt.analysis.isl_conversion import PARAM, SET, IslQuotaExceededError, limit_isl_operations, to_isl_val
from polyopt.errors import DependenceConflict, IllegalTransformError, Location, StatementInstance
from polyopt.ir import Expr, Function, Var
from polyopt.ir.effects import Symbol, collect_symbols
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.names import get_base_name
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.traversal import get_defined_symbol, get_operands, walk_statements
from polyopt.polyhedral.contraction_roles import update_contraction_roles
from polyopt.polyhedral.dependences import Dependence, drop_reductions
from polyopt.polyhedral.legality import (
    DependenceViolation,
    find_carried_dependence,
    find_subtree_violation,
    find_violation,
)
from polyopt.polyhedral.name_resolution import LoopRef, get_iterator_names, get_loop_label, get_loop_ref, get_size_names
from polyopt.polyhedral.primitives import loop_transforms
from polyopt.polyhedral.primitives.stage_memory import privatize_array
from polyopt.polyhedral.schedule_tree import ScheduleLoop, get_common_loops, get_leaves
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.support.graph import find_sccs
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning

_EXAMPLE_SIZE = 8
_MAX_FIX_COUNT = 8


def fix_parameters(scop: Scop, points: isl.Set, hints: Mapping[Var, int]) -> tuple[isl.Set, dict[Expr, int]]:
    """Fix every parameter of `points`, and return the resulting set and the parameter values.

    Each parameter gets its value under `hints`, or else a small value, provided that the set stays nonempty.
    """
    sizes: dict[Expr, int] = {}
    for name, position in ((name, dimension[1]) for name, dimension in points.get_var_dict(PARAM).items()):
        size = scop.parameters.values[name]
        candidates = (int(value) for value in (evaluate_expr(size, hints), _EXAMPLE_SIZE, 0) if value is not None)
        feasible = (value for value in candidates if not points.fix_val(PARAM, position, to_isl_val(value)).is_empty())
        if (value := next(feasible, None)) is None:
            value = points.sample_point().get_coordinate_val(PARAM, position).to_python()
        sizes[size], points = value, points.fix_val(PARAM, position, to_isl_val(value))
    return points, sizes


def sort_flow_first(dependences: Iterable[Dependence]) -> list[Dependence]:
    """Sort `dependences` with flow dependences first, because they are the simplest counterexamples."""
    return sorted(dependences, key=lambda dep: dep.kind != "flow")


def get_point_coordinates(point: isl.Point) -> tuple[int, ...]:
    """Return the set coordinates of `point`."""
    return tuple(point.get_coordinate_val(SET, k).to_python() for k in range(point.get_space().dim(SET)))


def find_example_conflict(scop: Scop, dep: Dependence, hints: Mapping[Var, int]) -> DependenceConflict:
    """Return the lexicographically first pair of `dep`, with parameter values from `hints`."""
    pairs, sizes = fix_parameters(scop, dep.pairs, hints)
    first = pairs.lexmin()
    point, source_depth = get_point_coordinates(first.sample_point()), len(dep.source.iterators)

    def build_instance(
        statement: ScopStatement, coordinates: Sequence[int], writes: bool
    ) -> tuple[StatementInstance, isl.Set]:
        instance = statement.space.universe.intersect_params(first.params())
        for position, value in enumerate(coordinates):
            instance = instance.fix_val(SET, position, to_isl_val(value))
        accesses = (a for a in statement.arrays[dep.array] if (a.writes if writes else a.reads))
        elements, *others = (instance.apply(access.relation) for access in accesses)
        for other in others:
            elements = elements.union(other)
        iteration = dict(zip(get_iterator_names(statement).values(), coordinates, strict=True))
        return StatementInstance(
            statement.name, find_access_location(statement, dep.array, writes), iteration, writes
        ), elements

    source, written = build_instance(dep.source, point[:source_depth], dep.kind != "anti")
    sink, read = build_instance(dep.sink, point[source_depth:], dep.kind != "flow")
    element = get_point_coordinates((written & read).lexmin().sample_point())[_get_expanded_rank(scop, dep) :]
    names = get_size_names(scop)
    return DependenceConflict(
        get_base_name(dep.array.name), element, source, sink, {names[s]: v for s, v in sizes.items() if s in names}
    )


def find_access_location(statement: ScopStatement, array: Symbol, writes: bool) -> Location:
    """Return the source location in `statement` that writes `array`, or that reads it if `writes` is false."""
    for stmt in walk_statements(statement.body):
        if writes and get_defined_symbol(stmt) is array:
            return stmt.location
        if not writes and any(array in collect_symbols(value) for value in get_operands(stmt)):
            return stmt.location
    return statement.location


def _get_expanded_rank(scop: Scop, dep: Dependence) -> int:
    return next((expanded_rank for array, expanded_rank in scop.temporaries.items() if array is dep.array), 0)


def describe_conflict(conflict: DependenceConflict, dep: Dependence) -> tuple[str, str]:
    """Return one clause for the source and one for the sink of `conflict`."""

    def describe_access(instance: StatementInstance, statement: ScopStatement, element_text: str) -> str:
        is_exact = all(a.is_exact for a in statement.arrays[dep.array] if (a.writes if instance.writes else a.reads))
        verb = "write" if instance.writes else "read"
        iteration = ", ".join(f"{name}={value}" for name, value in instance.iteration.items())
        action = f"{verb}s" if is_exact else f"may {verb}"
        clause = f"line {instance.location.line} {action} {element_text}"
        return f"{clause} at {iteration}" if iteration else clause

    element = f"{conflict.array}{list(conflict.element)}" if conflict.element else conflict.array
    return describe_access(conflict.first, dep.source, element), describe_access(conflict.second, dep.sink, "it later")


def _format_fix(call_prefix: str, separator: str, amount: int) -> str:
    """Complete the text of a `skew` or `shift` call with `amount`, unless that is the default skew factor."""
    if call_prefix.startswith("skew(") and amount == 1:
        return f"{call_prefix})"
    return f"{call_prefix}{separator}{amount})"


@dataclass(frozen=True)
class TransformRequest:
    """A requested transformation of `scop`. It is a function, so that it can be retried after a candidate fix."""

    function: Function
    scops: Sequence[Scop]
    scop: Scop
    action: str
    transform: Callable[[Scop], Scop]

    def apply_checked(self) -> Scop:
        """Return the transformed scop. Raise `IllegalTransformError` with a diagnostic if it is illegal."""
        try:
            with limit_isl_operations(10 * tuning.ISL_OPERATION_LIMIT):
                result = self.transform(self.scop)
                if violation := find_violation(result):
                    raise self._build_error(
                        result,
                        find_subtree_violation(result, result.tree, sort_flow_first(result.dependences)) or violation,
                    )
                result = update_contraction_roles(result)
        except IslQuotaExceededError:
            raise IllegalTransformError(f"cannot {self.action}: isl operation limit exceeded") from None
        return result

    def _build_error(self, result: Scop, violation: DependenceViolation) -> IllegalTransformError:
        dep, location = violation.dependence, self.function.location
        example = find_example_conflict(result, dep, self.function.hints)
        first, second = describe_conflict(example, dep)
        outcome = "first" if violation.reason == "reversed" else "concurrently"
        lines = [
            f"cannot {self.action} in {self.function.name} ({Path(location.file).name}:{location.line})",
            first,
            f"{second}, which would now run {outcome}",
        ]
        with suppress(IslQuotaExceededError, IllegalTransformError), limit_isl_operations(tuning.ISL_OPERATION_LIMIT):
            if self.scop.statements == result.statements and (suggestion := next(self._suggest_fixes(violation), None)):
                lines.append(suggestion)
        error = IllegalTransformError("\n  ".join(lines))
        error.conflict = example
        return error

    def _quote_label(self, loop_ref: LoopRef) -> str:
        return f'"{get_loop_label(self.scops, self.scop, loop_ref)}"'

    def _is_legal_after(self, fix: Callable[[], Scop]) -> bool:
        with suppress(IllegalTransformError):
            fixed = fix()
            return not find_violation(fixed) and not find_violation(self.transform(fixed))
        return False

    def _suggest_fixes(self, violation: DependenceViolation) -> Iterator[str]:
        """Yield suggestions for `violation`. Each suggested primitive has been applied and has passed the check."""
        scop, dep = self.scop, violation.dependence
        if violation.reason == "reversed" and (fixes := self._find_skews_and_shifts(violation)):
            yield f"{'.'.join(fixes)} first makes this legal"
        common_loops = get_common_loops(scop.enclosing_loops[dep.source.name], scop.enclosing_loops[dep.sink.name])
        loop_refs = [LoopRef(dep.sink.name, depth) for depth in range(len(common_loops))]
        for loop_ref in reversed(loop_refs):
            if self._is_legal_after(partial(privatize_array, scop, dep.array, loop_ref)):
                array_name = get_base_name(dep.array.name)
                yield f'privatize("{array_name}", {self._quote_label(loop_ref)}) first makes this legal'
        stores = map(match_reduction_update, walk_statements(dep.sink.body))
        if scop.math == "strict" and any(update and update.symbol is dep.array for update in stores):
            yield 'math="strict" forbids reassociating sums and products'
        if violation.reason == "concurrent":
            yield from self._suggest_parallel_loops(loop_refs, violation)
        elif violation.loop is None and common_loops:
            yield from self._suggest_distribution(loop_refs)

    def _suggest_parallel_loops(self, loop_refs: list[LoopRef], violation: DependenceViolation) -> Iterator[str]:
        scop = self.scop
        source = violation.dependence.source.name
        for loop_ref in (LoopRef(source, depth) for depth in range(len(scop.enclosing_loops[source]))):
            if not find_carried_dependence(
                scop, loop_ref.get_loop(scop), scop.get_uncarried_dependences(loop_ref.get_loop(scop))
            ):
                yield f"{self._quote_label(loop_ref)} can run in parallel instead"
        for outer, inner in reversed(list(zip(loop_refs, loop_refs[1:], strict=False))):
            if not find_violation(loop_transforms.skew_to_wavefront(scop, [outer, inner])):
                labels = f"{self._quote_label(outer)}, {self._quote_label(inner)}"
                yield f"wavefront({labels}) creates a parallel loop"

    def _suggest_distribution(self, loop_refs: list[LoopRef]) -> Iterator[str]:
        if not self.action.startswith("distribute"):
            return
        for loop_ref in loop_refs:
            loop = loop_ref.get_loop(self.scop)
            edges = [
                (dep.source.name, dep.sink.name) for dep in drop_reductions(self.scop.get_uncarried_dependences(loop))
            ]
            groups = find_sccs(loop.statements, edges)
            if len(groups) > 1 and not find_violation(loop_transforms.distribute_loop(self.scop, loop_ref, groups)):
                texts = (f'"{" ".join(group)}"' for group in groups)
                yield f"distribute({self._quote_label(loop_ref)}, {', '.join(texts)}) is legal"

    def _find_skews_and_shifts(self, first: DependenceViolation) -> list[str]:
        """Fix one reversed dependence at a time until the request is legal. Return the calls, or [] on failure."""
        scop, violation = self.scop, first
        amounts: Counter[tuple[str, str]] = Counter()
        for _ in range(_MAX_FIX_COUNT):
            fix = self._apply_skew_or_shift(scop, violation)
            if fix is None or find_violation(fix[0]):
                break
            scop = fix[0]
            amounts[fix[1]] += fix[2]
            if (remaining := find_violation(self.transform(scop))) is None:
                return [_format_fix(prefix, separator, amount) for (prefix, separator), amount in amounts.items()]
            violation = remaining
        return []

    def _apply_skew_or_shift(
        self, scop: Scop, violation: DependenceViolation
    ) -> tuple[Scop, tuple[str, str], int] | None:
        """Apply one fix. Return the new scop, the text of the call before its amount, and the amount."""
        dep, carrying_loop = violation.dependence, None
        common_loops = get_common_loops(scop.enclosing_loops[dep.source.name], scop.enclosing_loops[dep.sink.name])
        for depth, loop in enumerate(common_loops):
            loop_ref = LoopRef(dep.sink.name, depth)
            if carrying_loop and (backward := dep.find_reversed(loop.schedule)):
                if math.isinf(backward.compute_min_distance(backward.get_distance(loop.schedule))):
                    return None
                text = f"skew({self._quote_label(loop_ref)}, by={self._quote_label(carrying_loop)}"
                return loop_transforms.skew_loop(scop, loop_ref, carrying_loop, 1), (text, ", factor="), 1
            if not carrying_loop and (carried := dep.find_carried(loop.schedule)):
                carrying_loop, dep = loop_ref, carried
        return self._apply_shift(scop, dep, violation.loop, len(common_loops))

    def _apply_shift(
        self, scop: Scop, dep: Dependence, fused_loop: ScheduleLoop | None, depth: int
    ) -> tuple[Scop, tuple[str, str], int] | None:
        """Shift the second of the two loops that would form `fused_loop` by the distance that `dep` requires."""
        sink_loops = scop.enclosing_loops[dep.sink.name][depth:]
        if not sink_loops or fused_loop is None or dep.source.name in get_leaves(sink_loops[:1]):
            return None
        if (
            math.isinf(min_distance := dep.compute_min_distance(dep.get_distance(fused_loop.schedule)))
            or min_distance >= 0
        ):
            return None
        loop_ref = get_loop_ref(scop, sink_loops[0])
        return (
            loop_transforms.shift_loop(scop, loop_ref, -int(min_distance)),
            (f"shift({self._quote_label(loop_ref)}", ", "),
            -int(min_distance),
        )
