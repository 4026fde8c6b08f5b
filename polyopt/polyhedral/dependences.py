"""Memory-based dependences: pairs of statement instances that access one element, where at least one writes it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, reduce
from typing import Any, Literal

import islpy as isl

from polyopt.analysis.isl_conversion import IN, OUT, IslParameters, IterationSpace
from polyopt.ir import INT, Const, Expr, Var, op
from polyopt.ir.effects import Symbol
from polyopt.ir.traversal import substitute_expr
from polyopt.polyhedral.schedule_tree import ScheduleLoop, get_common_loops
from polyopt.polyhedral.statement import MemoryAccess, ScopStatement
from polyopt.support.unpatched_modules import math

DependenceKind = Literal["flow", "anti", "output"]


@dataclass(frozen=True, eq=False)
class Dependence:
    """A dependence. Each point of `pairs` is the iterators of a `source` instance, then of a later `sink` instance.

    A distance is an expression over both sets of iterators. Queries about distances are cached, so checking a schedule
    costs isl operations only for the loops that changed.
    """

    source: ScopStatement
    sink: ScopStatement
    array: Symbol
    kind: DependenceKind
    pairs: isl.Set
    is_update: bool = False
    """Source and sink update the element with the same associative operator."""
    is_reduction: bool = False
    """The updates are in different iterations and may be reordered."""
    _query_cache: dict[tuple[str, Expr], Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def space(self) -> IterationSpace:
        return get_pair_space(self.source, self.sink)

    @property
    def is_ordered(self) -> bool:
        """Whether the source must precede the sink, at least when partial results are combined."""
        return (
            not self.is_reduction
            or self.array in self.source.order_sensitive_accumulators
            or self.array in self.sink.order_sensitive_accumulators
        )

    @property
    def relation(self) -> isl.Map:
        return pairs_to_map(self.pairs, self.source)

    def get_distance(self, schedule: Mapping[str, Expr]) -> Expr:
        """Return the dependence distance along a loop with the partial schedule `schedule`."""
        return to_sink_iterators(schedule[self.sink.name], self.sink) - schedule[self.source.name]

    def filter_pairs(self, comparison: Literal["lt", "eq"], distance: Expr) -> Dependence | None:
        """Return the pairs with `distance < 0` or `distance == 0`, as `comparison` selects, or None."""
        if isinstance(distance, Const):
            return self if (distance.value < 0 if comparison == "lt" else distance.value == 0) else None
        if (comparison, distance) not in self._query_cache:
            if comparison == "eq" and not self.filter_pairs("lt", distance) and not self.filter_pairs("lt", -distance):
                return self
            pairs = self.pairs & self.space.to_set(op(comparison, distance, 0))
            self._query_cache[comparison, distance] = None if pairs.is_empty() else replace(self, pairs=pairs)
        result: Dependence | None = self._query_cache[comparison, distance]
        return result

    def find_reversed(self, schedule: Mapping[str, Expr]) -> Dependence | None:
        """Return the pairs with a negative distance along `schedule`, or None."""
        return self.filter_pairs("lt", self.get_distance(schedule))

    def find_carried(self, schedule: Mapping[str, Expr]) -> Dependence | None:
        """Return the pairs with a positive distance along `schedule`, else those with a negative one, else None."""
        distance = self.get_distance(schedule)
        return self.filter_pairs("lt", -distance) or self.filter_pairs("lt", distance)

    def compute_min_distance(self, distance: Expr) -> float:
        """Return the minimum of `distance` over all pairs and parameter values, or -inf if it is unbounded."""
        if ("least", distance) not in self._query_cache:
            self._query_cache["least", distance] = compute_minimum(self.pairs, self.space.to_pw_aff(distance))
        result: float = self._query_cache["least", distance]
        return result

    def compute_distance_range(self, schedule: Mapping[str, Expr]) -> tuple[float, float]:
        """Return the minimum and the maximum distance along `schedule`."""
        distance = self.get_distance(schedule)
        return self.compute_min_distance(distance), -self.compute_min_distance(-distance)


def compute_minimum(points: isl.Set, value: isl.PwAff) -> float:
    """Return the minimum of `value` over `points` and all parameters: -inf if unbounded, inf if `points` is empty."""
    minima = ((points & part).min_val(piece) for part, piece in value.get_pieces())
    return min((v.to_python() if v.is_int() else -math.inf for v in minima if not v.is_nan()), default=math.inf)


def filter_not_carried(dependences: Iterable[Dependence], schedule: Mapping[str, Expr]) -> list[Dependence]:
    """Return the parts of `dependences` whose distance along `schedule` is zero."""
    return [not_carried for dep in dependences if (not_carried := dep.filter_pairs("eq", dep.get_distance(schedule)))]


def filter_by_statements(dependences: Iterable[Dependence], names: Iterable[str]) -> list[Dependence]:
    """Return the `dependences` whose source and sink are both in `names`."""
    name_set = set(names)
    return [dep for dep in dependences if dep.source.name in name_set and dep.sink.name in name_set]


def drop_reductions(dependences: Iterable[Dependence]) -> list[Dependence]:
    """Return the `dependences` that are not reductions, and so must be preserved."""
    return [dep for dep in dependences if not dep.is_reduction]


@lru_cache(maxsize=1 << 12)
def _prime_iterators(value: Expr, iterators: tuple[Var, ...]) -> Expr:
    return substitute_expr(value, {var: Var(f"{var.name}'", INT) for var in iterators})


def to_sink_iterators(value: Expr, statement: ScopStatement) -> Expr:
    """Rewrite `value`, an expression over the iterators of `statement`, in the primed iterators of a sink."""
    return _prime_iterators(value, statement.iterators)


@lru_cache(maxsize=1 << 9)
def _create_pair_space(parameters: IslParameters, first: tuple[Var, ...], second: tuple[Var, ...]) -> IterationSpace:
    return IterationSpace(parameters, (*first, *(Var(f"{var.name}'", INT) for var in second)))


def get_pair_space(source: ScopStatement, sink: ScopStatement) -> IterationSpace:
    """Return the space of the iterators of `source` followed by the primed iterators of `sink`."""
    return _create_pair_space(source.space.parameters, source.iterators, sink.iterators)


def pairs_to_map(pairs: isl.Set, source: ScopStatement) -> isl.Map:
    """Convert `pairs` to a map from instances of `source` to instances of the sink."""
    return isl.Map.from_range(pairs).move_dims(IN, 0, OUT, 0, len(source.iterators))


def map_to_pairs(relation: isl.Map) -> isl.Set:
    """Convert `relation` to a flat set of its input and output dimensions."""
    return relation.wrap().flatten()


def get_distance_vector(
    source: ScopStatement, sink: ScopStatement, enclosing_loops: Mapping[str, tuple[ScheduleLoop, ...]]
) -> tuple[Expr, ...]:
    """Return the distances along the common loops of `source` and `sink`."""
    common = get_common_loops(enclosing_loops[source.name], enclosing_loops[sink.name])
    return tuple(to_sink_iterators(loop.schedule[sink.name], sink) - loop.schedule[source.name] for loop in common)


def partition_pairs(pairs: isl.Set, space: IterationSpace, distances: tuple[Expr, ...]) -> tuple[isl.Set, isl.Set]:
    """Return the `pairs` at which the vector `distances` is lexicographically positive, and those where it is zero."""
    later = isl.Set.empty(pairs.get_space())
    for distance in distances:
        if pairs.plain_is_empty():
            break
        later = later.union(pairs & space.to_set(op("lt", 0, distance)))
        pairs = pairs & space.to_set(op("eq", distance, 0))
    return later, pairs


@lru_cache(maxsize=1 << 10)
def _merge_accesses(statement: ScopStatement, array: Symbol) -> tuple[MemoryAccess, ...]:
    """Return the accesses of `statement` to `array`, with those of the same kind merged into one."""
    kinds: dict[tuple[bool, bool, str | None], list[MemoryAccess]] = {}
    for access in statement.arrays[array]:
        kinds.setdefault((access.reads, access.writes, access.operator), []).append(access)
    unions = ((group[0], reduce(isl.Map.union, (a.relation for a in group))) for group in kinds.values())
    return tuple(replace(first, relation=relation.coalesce()) for first, relation in unions)


@lru_cache(maxsize=1 << 12)
def compute_dependences(
    source: ScopStatement, sink: ScopStatement, array: Symbol, distances: tuple[Expr, ...], source_is_first: bool
) -> tuple[Dependence, ...]:
    """Return the dependences on `array` from `source` to `sink`. `source_is_first` gives their textual order."""
    dependences: list[Dependence] = []
    for first in _merge_accesses(source, array):
        for second in _merge_accesses(sink, array):
            if not (first.writes or second.writes):
                continue
            conflicts = map_to_pairs(first.relation.apply_range(second.relation.reverse()))
            later, same = partition_pairs(conflicts, get_pair_space(source, sink), distances)
            is_update = first.operator is not None and first.operator == second.operator
            kind: DependenceKind = "anti"
            if first.writes:
                kind = "flow" if second.reads else "output"
            parts = [(later, is_update)]
            if source_is_first:
                is_exact = not array.type.is_float or first.operator != "add"
                has_inner_loops = max(len(source.iterators), len(sink.iterators)) > len(distances)
                parts = [*parts, (same, is_exact and has_inner_loops)] if is_update else [(later.union(same), False)]
            for pairs, is_reduction in parts:
                if not pairs.is_empty():
                    dependences.append(Dependence(source, sink, array, kind, pairs.coalesce(), is_update, is_reduction))
    return tuple(dependences)
