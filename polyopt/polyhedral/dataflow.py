"""Value-based dataflow analysis (Feautrier, 1991): for each access, the last earlier access to the same element.

`compute_flow` is the only last-writer analysis. The storage primitives state their preconditions as queries on it.
The legality check uses the memory-based `dependences` instead, which also relate accesses with a write in between.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import islpy as isl

from polyopt.analysis.isl_conversion import IN, OUT, list_maps, to_union_map
from polyopt.ir import Expr
from polyopt.ir.effects import Symbol
from polyopt.polyhedral.dependences import Dependence, DependenceKind, map_to_pairs
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleTree, get_leaves
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement


class AccessRelation(NamedTuple):
    """A map from the instances of `statement` to elements. The elements need not be those of an actual array."""

    statement: ScopStatement
    relation: isl.Map


class Flow(NamedTuple):
    """The pairs of instances, as a map from `source` to `sink`, between which a value may flow."""

    source: ScopStatement
    sink: ScopStatement
    relation: isl.Map


@dataclass(frozen=True)
class Dataflow:
    """The result of `compute_flow`."""

    _scop: Scop
    _result: isl.UnionFlow

    @cached_property
    def flows(self) -> list[Flow]:
        """The nonempty flows, in the textual order of their sources and then of their sinks."""
        statements, names = self._scop.statements, get_leaves(self._scop.original_schedule)
        flows = [
            Flow(
                statements[str(relation.get_tuple_name(IN))],
                statements[str(relation.get_tuple_name(OUT))],
                relation.reset_tuple_id(IN).reset_tuple_id(OUT),
            )
            for relation in _list_nonempty_maps(self._result.get_may_dependence())
        ]
        return sorted(flows, key=lambda flow: (names.index(flow.source.name), names.index(flow.sink.name)))

    def find_exposed_sink(self) -> ScopStatement | None:
        """Return the first sink that may access an element that no must-source has accessed before, or None."""
        exposed = {relation.get_tuple_name(IN) for relation in _list_nonempty_maps(self._result.get_may_no_source())}
        names = get_leaves(self._scop.original_schedule)
        return next((self._scop.statements[name] for name in names if name in exposed), None)

    def has_same_flows(self, other: Dataflow) -> bool:
        """Return whether each element flows between the same instances here and in `other`."""
        return bool(self._result.get_full_may_dependence().is_equal(other._result.get_full_may_dependence()))


def compute_flow(
    scop: Scop,
    sinks: Sequence[AccessRelation],
    must_sources: Sequence[AccessRelation] = (),
    may_sources: Sequence[AccessRelation] = (),
    kills: Sequence[AccessRelation] = (),
) -> Dataflow:
    """Find the sources that reach each of `sinks` under `scop.original_schedule`.

    A source reaches a later sink on the same element unless one of `must_sources` or `kills` accesses that element in
    between. An instance is never its own source, so the caller must account for the order inside a statement.
    """
    names = {access.statement.name for access in (*sinks, *must_sources, *may_sources, *kills)}
    access_info = (
        isl.UnionAccessInfo.from_sink(_union_accesses(sinks))
        .set_must_source(_union_accesses(must_sources))
        .set_may_source(_union_accesses(may_sources))
        .set_kill(_union_accesses(kills))
        .set_schedule(_build_isl_schedule(scop, scop.original_schedule, names))
    )
    return Dataflow(scop, access_info.compute_flow())


def collect_reads(statements: Iterable[ScopStatement], array: Symbol) -> list[AccessRelation]:
    """Return the reads of `array` in `statements`."""
    return [
        AccessRelation(user, access.relation) for user in statements for access in user.arrays[array] if access.reads
    ]


def collect_writes(statements: Iterable[ScopStatement], array: Symbol, *, exact: bool) -> list[AccessRelation]:
    """Return the must-writes of `array` in `statements` if `exact` is true, and otherwise the may-writes."""
    return [
        AccessRelation(user, access.relation)
        for user in statements
        for access in user.arrays[array]
        if access.writes and access.is_exact == exact
    ]


def compute_live_instances(scop: Scop, statement: ScopStatement) -> isl.Set:
    """Return the instances of `statement`, which has one store, whose value is read or is live after `scop`."""
    return reduce(isl.Set.union, _iter_live_parts(scop, statement)).coalesce()


def has_live_instances(scop: Scop, statement: ScopStatement) -> bool:
    """Return whether `compute_live_instances` is nonempty. This stops at the first reader that makes it so."""
    return any(not part.is_empty() for part in _iter_live_parts(scop, statement))


def _iter_live_parts(scop: Scop, statement: ScopStatement) -> Iterator[isl.Set]:
    """Yield the instances of `statement` whose value is live after `scop`, and then those that reach each reader."""
    (store,) = (access for access in statement.accesses if access.writes)
    array = store.array
    outgoing = scop.compute_outgoing_dependences(statement, array)
    overwrites = [
        dep for dep in outgoing if dep.kind == "output" and not collect_writes([dep.sink], array, exact=False)
    ]
    if array in scop.temporaries:
        yield isl.Set.empty(statement.domain.get_space())
    elif store.is_exact:
        yield reduce(isl.Set.subtract, (dep.relation.domain() for dep in overwrites), statement.domain)
    else:
        yield statement.domain  # overwriting one of the elements that an instance may write does not make it dead
    kills = collect_writes(dict.fromkeys(dep.sink for dep in overwrites), array, exact=True)
    for dep in outgoing:
        if dep.kind == "flow" and not kills:
            yield dep.relation.domain()
        elif dep.kind == "flow":
            stores = [AccessRelation(statement, store.relation)]
            dataflow = compute_flow(scop, collect_reads([dep.sink], array), may_sources=stores, kills=kills)
            yield from (flow.relation.domain() for flow in dataflow.flows)


def compute_value_dependences(scop: Scop, array: Symbol) -> list[Dependence]:
    """Return the flow, anti and output dependences on `array` that have no must-write between their two accesses."""
    users = scop.users[array]
    reads = collect_reads(users, array)
    must_writes, may_writes = collect_writes(users, array, exact=True), collect_writes(users, array, exact=False)
    dataflow_by_kind: dict[DependenceKind, Dataflow] = {
        "flow": compute_flow(scop, reads, must_writes, may_writes),
        "anti": compute_flow(scop, must_writes + may_writes, may_sources=reads, kills=must_writes),
        "output": compute_flow(scop, must_writes + may_writes, must_writes, may_writes),
    }
    reductions = [dep for dep in scop.compute_array_dependences(array) if dep.is_reduction]
    dependences = []
    for kind, dataflow in dataflow_by_kind.items():
        for source, sink, relation in dataflow.flows:
            pairs = map_to_pairs(relation).coalesce()
            reduction_pairs = [dep.pairs for dep in reductions if dep.source is source and dep.sink is sink]
            is_reduction = bool(reduction_pairs) and pairs.is_subset(reduce(isl.Set.union, reduction_pairs))
            dependences.append(Dependence(source, sink, array, kind, pairs, is_reduction, is_reduction))
    return dependences


def _union_accesses(accesses: Iterable[AccessRelation]) -> isl.UnionMap:
    return to_union_map(relation.set_tuple_name(IN, statement.name) for statement, relation in accesses).coalesce()


def _list_nonempty_maps(relation: isl.UnionMap) -> list[isl.Map]:
    return [part for part in list_maps(relation) if not part.is_empty()]


def _build_isl_schedule(scop: Scop, tree: ScheduleTree, names: set[str]) -> isl.Schedule:
    """Convert the part of `tree` that contains the statements `names`. The access relations supply the domains."""
    parts = []
    for node in tree:
        members = [scop.statements[name] for name in get_leaves([node]) if name in names]
        if members and isinstance(node, ScheduleLoop):
            values = (_to_union_pw_aff(member, node.schedule[member.name]) for member in members)
            band = isl.MultiUnionPwAff.from_union_pw_aff(reduce(isl.UnionPwAff.union_add, values))
            parts.append(_build_isl_schedule(scop, node.body, names).insert_partial_schedule(band))
        elif members:
            parts.append(isl.Schedule.from_domain(isl.UnionSet.from_set(_get_named_universe(members[0]))))
    return reduce(isl.Schedule.sequence, parts) if parts else isl.Schedule.from_domain(isl.UnionSet("{}"))


def _get_named_universe(statement: ScopStatement) -> isl.Set:
    return statement.space.universe.set_tuple_name(statement.name)


def _to_union_pw_aff(statement: ScopStatement, value: Expr) -> isl.UnionPwAff:
    tuple_id = _get_named_universe(statement).get_tuple_id()  # `isl.Id(name)` would be a different identifier
    return isl.UnionPwAff.from_pw_aff(statement.space.to_pw_aff(value).set_tuple_id(IN, tuple_id))
