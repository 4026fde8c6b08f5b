"""Greedy loop permutation and fusion, from the outermost level inward.

At each level the statements are maximally distributed into strongly connected components, so the nesting in the source
does not matter. Each component ranks its candidate loops: parallel ones first, and the one with the best spatial
locality last. Components that share an array are then fused if neither loses parallelism.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import islpy as isl

from polyopt.analysis.cost_model import is_math_call
from polyopt.ir import Expr, Var
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import Dependence, drop_reductions, filter_by_statements, filter_not_carried
from polyopt.polyhedral.schedule_tree import (
    ScheduleLoop,
    ScheduleNode,
    ScheduleTree,
    compute_enclosing_loops,
    get_common_loops,
    is_pinned,
    restrict_tree,
)
from polyopt.polyhedral.scheduler.loop_alignment import (
    CandidateDimension,
    create_dimension,
    filter_cross_dependences,
    fuse_dimensions,
)
from polyopt.polyhedral.scheduler.stride_model import (
    NON_UNIT_STRIDE,
    UNIT_STRIDE,
    ZERO_STRIDE,
    classify_stride,
    collect_stride_pairs,
    compute_hinted_extent,
    compute_innermost_cost,
    compute_stride_cost,
    get_innermost_iterator,
)
from polyopt.polyhedral.scop import Scop
from polyopt.support.graph import find_sccs
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning
from polyopt.target.cpu import Machine


def fuse_and_permute_loops(scop: Scop, tiling_machine: Machine | None = None) -> Scop:
    """Reschedule every unpinned subtree of `scop.tree`. `tiling_machine` enables and sizes tiles for locality."""

    def schedule_subtree(
        tree: ScheduleTree, enclosing: tuple[ScheduleLoop, ...], dependences: list[Dependence]
    ) -> Iterator[ScheduleNode]:
        for pinned, group in groupby(tree, is_pinned):
            nodes = tuple(group)
            if not pinned:
                source_loops = compute_enclosing_loops(nodes)
                states = {
                    name: _StatementState.from_loops(name, enclosing, inner_loops)
                    for name, inner_loops in source_loops.items()
                }
                threaded = any(loop.is_threaded for loop in enclosing)
                scheduler = _GreedyScheduler(scop, tiling_machine, nodes, source_loops)
                yield from scheduler.schedule_level(states, filter_by_statements(dependences, source_loops), threaded)
                continue
            for loop in nodes:
                assert isinstance(loop, ScheduleLoop)
                inner_dependences = filter_not_carried(
                    filter_by_statements(dependences, loop.statements), loop.schedule
                )
                yield (
                    loop
                    if loop.contraction
                    else replace(loop, body=tuple(schedule_subtree(loop.body, (*enclosing, loop), inner_dependences)))
                )

    return scop.replace_tree(tuple(schedule_subtree(scop.tree, (), scop.dependences)))


@dataclass(frozen=True)
class _StatementState:
    """The scheduling state of one statement: its unscheduled source loops, and the dimensions chosen so far."""

    remaining: tuple[ScheduleLoop, ...]
    outer_schedule: tuple[Expr, ...]
    tiled: frozenset[ScheduleLoop] = frozenset()

    @staticmethod
    def from_loops(
        name: str, enclosing: tuple[ScheduleLoop, ...], inner_loops: tuple[ScheduleLoop, ...]
    ) -> _StatementState:
        outer_schedule = tuple(loop.schedule[name] for loop in enclosing)
        tiled = (
            loop
            for loop in inner_loops
            if set(collect_variables(loop.schedule[name])) & set(collect_variables(*outer_schedule))
        )
        return _StatementState(inner_loops, outer_schedule, frozenset(tiled))

    def enter_dimension(self, dimension: CandidateDimension, name: str, value: Expr) -> _StatementState:
        """Return the state of the statement `name` inside `dimension`, where its schedule is `value`."""
        used = dimension.source_loops[name]
        if dimension.tile_size:
            return _StatementState(self.remaining, (*self.outer_schedule, value), self.tiled | {used})
        return _StatementState(
            tuple(loop for loop in self.remaining if loop is not used), (*self.outer_schedule, value), self.tiled
        )


_StatementStates = Mapping[str, _StatementState]


@dataclass(frozen=True)
class _Cluster:
    """Statements that will share a loop at the current level."""

    names: tuple[str, ...]
    candidates: tuple[CandidateDimension, ...]
    """The dimensions that can enclose the statements, best first."""


@dataclass(frozen=True)
class _GreedyScheduler:
    scop: Scop
    tiling_machine: Machine | None
    source_tree: ScheduleTree
    source_loops: Mapping[str, tuple[ScheduleLoop, ...]]

    def schedule_level(self, states: _StatementStates, dependences: list[Dependence], threaded: bool) -> ScheduleTree:
        """Distribute and fuse the statements of `states` at one level, then schedule the levels below."""
        edges = {(dep.source.name, dep.sink.name) for dep in dependences if dep.is_ordered}
        clusters: list[_Cluster] = []
        affinity_edges = set(self._find_affinity_edges(states))
        same_loop_edges = {
            (a, b) for a, b in affinity_edges if not set(states[a].remaining).isdisjoint(states[b].remaining)
        }
        edge_sets = [edges | affinity_edges, edges | same_loop_edges, edges] if affinity_edges else [edges]
        for cluster in self._distribute_statements(list(states), edge_sets, states, dependences, threaded):
            clusters = self._add_cluster(clusters, cluster, states, dependences, edges, threaded)
        return tuple(node for cluster in clusters for node in self._build_nest(cluster, states, dependences, threaded))

    def _distribute_statements(
        self,
        names: Sequence[str],
        edge_sets: Sequence[set[tuple[str, str]]],
        states: _StatementStates,
        dependences: list[Dependence],
        threaded: bool,
    ) -> Iterator[_Cluster]:
        """Yield the strongly connected components of `names` under `edge_sets[0]`.

        A component that no loop can enclose is split by the remaining `edge_sets`, which have fewer optional edges.
        """
        edges, *fewer_edges = edge_sets
        for component in find_sccs(names, [(a, b) for a, b in edges if a in names and b in names]):
            candidates = self._rank_dimensions(
                component, states, filter_by_statements(dependences, component), threaded
            )
            if not candidates and fewer_edges and len(component) > 1:
                yield from self._distribute_statements(component, fewer_edges, states, dependences, threaded)
            else:
                yield _Cluster(tuple(component), candidates)

    def _build_nest(
        self, cluster: _Cluster, states: _StatementStates, dependences: list[Dependence], threaded: bool
    ) -> ScheduleTree:
        if not cluster.candidates:
            if any(states[name].remaining for name in cluster.names):
                # No single loop encloses this dependence cycle. The source order is legal for any set of instances.
                return restrict_tree(self.source_tree, cluster.names)
            return cluster.names
        dimension = cluster.candidates[0]
        schedule = {
            name: dimension.schedule[name] // (dimension.tile_size or 1) for name in states if name in cluster.names
        }
        inner_states = {name: states[name].enter_dimension(dimension, name, value) for name, value in schedule.items()}
        body = self.schedule_level(
            inner_states,
            filter_not_carried(filter_by_statements(dependences, schedule), schedule),
            threaded or dimension.is_parallel,
        )
        loop_name = f"{dimension.name}_tile" if dimension.tile_size else dimension.name
        return (ScheduleLoop(loop_name, schedule, body),)

    def _get_iterator(self, name: str, loop: ScheduleLoop) -> Var | None:
        return get_innermost_iterator(self.scop.statements[name], loop.schedule[name])

    def _find_affinity_edges(self, states: _StatementStates) -> Iterator[tuple[str, str]]:
        """Yield edges that keep the users of a private temporary together until its loops are scheduled or tiled.

        Distributing them earlier would expand the temporary.
        """
        for array, expanded_rank in self.scop.temporaries.items():
            users = [user for user in self.scop.users[array] if user.name in states] if expanded_rank else []
            for user in users:
                state = states[user.name]
                unscheduled = {
                    self._get_iterator(user.name, loop) for loop in state.remaining if loop not in state.tiled
                }
                if not unscheduled.isdisjoint(user.arrays[array][0].index[:expanded_rank]):
                    yield from ((a.name, b.name) for other in users for a, b in ((user, other), (other, user)))

    def _find_legal_dimensions(
        self, names: Sequence[str], representative: str, states: _StatementStates, dependences: list[Dependence]
    ) -> list[CandidateDimension]:
        """Return the legal dimensions for `names`: their common source loops, and those that align their accesses."""
        common = get_common_loops(*(self.source_loops[name] for name in names))
        unused = [loop for loop in common if any(loop in states[name].remaining for name in names)]
        legal = [dimension for loop in unused if (dimension := create_dimension(loop, names, dependences))]
        for loop in states[representative].remaining:
            if loop not in common and (
                dimension := self._align_statements(names, representative, loop, states, dependences)
            ):
                legal.append(dimension)
        if not legal:
            repeated = (create_dimension(loop, names, dependences) for loop in common)
            legal = [dimension for dimension in repeated if dimension and not dimension.is_parallel][:1]
        return legal

    def _align_statements(
        self,
        names: Sequence[str],
        representative: str,
        loop: ScheduleLoop,
        states: _StatementStates,
        dependences: list[Dependence],
    ) -> CandidateDimension | None:
        """Extend `loop` of `representative` to all of `names` by fusing one loop of each. Return None on failure."""
        dimension = create_dimension(loop, [representative], filter_by_statements(dependences, [representative]))
        worklist = [name for name in names if name != representative]
        while dimension and worklist:
            accessed = {array for name in dimension.schedule for array in self.scop.statements[name].arrays}
            written = {array for array in accessed if self.scop.get_writers(array)}
            name = next((n for n in worklist if not written.isdisjoint(self.scop.statements[n].arrays)), worklist[0])
            worklist.remove(name)
            cross_dependences = filter_cross_dependences(dependences, dimension.schedule, [name])
            self_dependences = filter_by_statements(dependences, [name])
            singles = filter(
                None, (create_dimension(other, [name], self_dependences) for other in states[name].remaining)
            )
            fused = [
                new for single in singles if (new := fuse_dimensions(self.scop, dimension, single, cross_dependences))
            ]
            dimension = max(fused, key=lambda new: new.is_parallel, default=None)
        return dimension

    def _rank_dimensions(
        self, names: Sequence[str], states: _StatementStates, dependences: list[Dependence], threaded: bool
    ) -> tuple[CandidateDimension, ...]:
        """Return the dimensions that may enclose `names` at this level, best first."""
        scop = self.scop
        representative = max(names, key=lambda name: (len(states[name].remaining), len(scop.statements[name].accesses)))
        state, statement = states[representative], scop.statements[representative]
        dimensions = self._find_legal_dimensions(names, representative, states, dependences)
        if len(state.remaining) < 2:
            return tuple(dimensions)
        deepest = [name for name in names if len(states[name].remaining) == len(state.remaining)]
        by_loop = {dimension.source_loops[representative]: dimension for dimension in dimensions}

        def compute_cost_if_innermost(loop: ScheduleLoop) -> float:
            dimension = by_loop.get(loop)
            if dimension is None:
                is_recurrence = self._has_recurrence(representative, loop, names, dependences)
                cost = compute_innermost_cost(scop, statement, self._get_iterator(representative, loop))
                return cost + tuning.RECURRENCE_COST if is_recurrence else cost
            costs = [
                compute_innermost_cost(
                    scop, scop.statements[name], self._get_iterator(name, dimension.source_loops[name])
                )
                for name in deepest
            ]
            cost = sum(costs) / len(costs)
            return cost if dimension.is_parallel else cost + tuning.RECURRENCE_COST

        def get_sort_key(dimension: CandidateDimension) -> tuple[bool, bool, bool, int]:
            loop = dimension.source_loops[representative]
            return (
                not dimension.is_parallel,
                dimension.has_reduction,
                loop in state.tiled,
                -compute_stride_cost(scop, statement, self._get_iterator(representative, loop)),
            )

        inner = min(reversed(state.remaining), key=compute_cost_if_innermost)
        outer = sorted(
            (dimension for dimension in dimensions if dimension.source_loops[representative] is not inner),
            key=get_sort_key,
        )
        may_tile = not any(scop.statements[name].has_loops for name in names)
        if may_tile and (
            tile_dimension := self._choose_tile_dimension(
                representative, state, by_loop.get(inner), inner, outer, threaded
            )
        ):
            return (tile_dimension,)
        others = [
            a
            for a in outer[1:]
            if a.is_parallel == outer[0].is_parallel
            and not self._has_unit_stride_store(representative, a.source_loops[representative])
        ]
        return (*outer[:1], *others) or tuple(dimensions)

    def _has_unit_stride_store(self, name: str, loop: ScheduleLoop) -> bool:
        stores = (access for access in self.scop.statements[name].accesses if access.writes and len(access.index) > 1)
        return any(
            classify_stride(self.scop, access, self._get_iterator(name, loop)) == UNIT_STRIDE for access in stores
        )

    def _has_recurrence(
        self, name: str, loop: ScheduleLoop, names: Sequence[str], dependences: list[Dependence]
    ) -> bool:
        """Return whether `loop`, a source loop around only some of `names`, carries one of their dependences."""
        relevant = filter_by_statements(drop_reductions(dependences), set(names) & set(loop.statements))
        for outer in self.source_loops[name][: self.source_loops[name].index(loop)]:
            relevant = filter_not_carried(relevant, outer.schedule)
        return any(dep.find_carried(loop.schedule) for dep in relevant)

    def _choose_tile_dimension(
        self,
        name: str,
        state: _StatementState,
        dimension: CandidateDimension | None,
        inner: ScheduleLoop,
        outer: list[CandidateDimension],
        threaded: bool,
    ) -> CandidateDimension | None:
        """Return a tile loop to schedule before any of `outer`, or None. `dimension` will be the innermost loop."""
        scop, statement, machine = self.scop, self.scop.statements[name], self.tiling_machine
        if machine is None or dimension is None or inner in state.tiled:
            return None
        inner_iterator = self._get_iterator(name, inner)
        element_bytes = max((access.array.type.bytes for access in statement.accesses), default=8)
        next_dimension = outer[0] if outer else None
        strides = set()
        if next_dimension:
            outer_iterator = self._get_iterator(name, next_dimension.source_loops[name])
            strides = collect_stride_pairs(scop, statement, outer_iterator, inner_iterator)
        if (
            next_dimension
            and next_dimension.is_parallel
            and (UNIT_STRIDE, NON_UNIT_STRIDE) in strides
            and len(state.remaining) == 2
        ):
            return replace(
                dimension if next_dimension.source_loops[name] in state.tiled else next_dimension,
                tile_size=machine.tuning.square_tile,
            )
        if (
            not dimension.is_parallel
            or dimension.has_reduction
            or (next_dimension and next_dimension.is_parallel and not next_dimension.has_reduction)
        ):
            return None
        if strided := {
            access.array for access in statement.accesses if classify_stride(scop, access, inner_iterator) > UNIT_STRIDE
        }:
            # A second vector hides division latency, but doubles the number of prefetch streams.
            vector_count = 2 if len(strided) <= 2 and "div" in statement.operations else 1
            return replace(dimension, tile_size=max(vector_count * machine.vector_bytes // max(element_bytes, 4), 4))
        streaming = (
            any(ZERO_STRIDE not in pair for pair in strides)
            and next_dimension is not None
            and (next_dimension.is_parallel or threaded)
        )
        sliding = any(pair == (UNIT_STRIDE, UNIT_STRIDE) for pair in strides)
        if (
            streaming
            and not sliding
            and not (next_dimension and self._is_short(name, next_dimension.source_loops[name], inner))
        ):
            return None
        is_cache_resident = not any(ZERO_STRIDE not in pair for pair in strides) and next_dimension is not None
        return replace(
            dimension,
            tile_size=max(machine.tuning.strip_bytes // element_bytes // (2 if is_cache_resident else 1), 2),
        )

    def _is_short(self, name: str, loop: ScheduleLoop, other_loop: ScheduleLoop) -> bool:
        """Return whether the estimated trip count of `loop` is small, and far smaller than that of `other_loop`."""
        statement = self.scop.statements[name]
        trip_count, other_trip_count = (
            compute_hinted_extent(self.scop, statement, self._get_iterator(name, nest_loop))
            for nest_loop in (loop, other_loop)
        )
        return (
            trip_count <= tuning.MAX_SHORT_OUTER_TRIP_COUNT
            and tuning.MAX_SHORT_OUTER_TRIP_COUNT * trip_count <= other_trip_count < math.inf
        )

    def _add_cluster(
        self,
        clusters: list[_Cluster],
        new: _Cluster,
        states: _StatementStates,
        dependences: list[Dependence],
        edges: set[tuple[str, str]],
        threaded: bool,
    ) -> list[_Cluster]:
        """Append `new` to `clusters`, fused with earlier ones wherever no other cluster must run between them."""

        def has_edge(a: _Cluster, b: _Cluster) -> bool:
            return any((source, sink) in edges for source in a.names for sink in b.names)

        predecessors: list[_Cluster] = []
        independent: list[_Cluster] = []
        for position in reversed(range(len(clusters))):
            old = clusters[position]
            if not any(has_edge(old, other) for other in predecessors) and (
                merged := self._fuse_clusters(old, new, states, dependences, threaded)
            ):
                return [
                    *self._add_cluster(
                        [*clusters[:position], *predecessors], merged, states, dependences, edges, threaded
                    ),
                    *independent,
                ]
            if any(has_edge(old, other) for other in (new, *predecessors)):
                predecessors.insert(0, old)
            else:
                independent.insert(0, old)
        return [*clusters, new]

    def _fuse_clusters(
        self, old: _Cluster, new: _Cluster, states: _StatementStates, dependences: list[Dependence], threaded: bool
    ) -> _Cluster | None:
        """Return the fusion of `old` and `new`, or None if it is illegal or unprofitable."""
        cross_dependences = filter_cross_dependences(dependences, old.names, new.names)
        innermost = all(len(states[name].remaining) <= 1 for name in (*old.names, *new.names))
        is_pipeline = (
            threaded and not innermost and any(dep.array in self.scop.temporaries for dep in cross_dependences)
        )
        # Unequal ranges need a guard, which prevents vectorizing a unit-stride loop and sinks into the other nest.
        needs_equal_ranges = innermost or any(
            all(
                len(states[name].remaining) == 1 and self._has_unit_stride_store(name, states[name].remaining[0])
                for name in cluster.names
            )
            for cluster in (old, new)
        )
        candidates = [
            dimension
            for first in old.candidates
            for second in new.candidates
            if first.is_parallel == second.is_parallel or is_pipeline
            if (dimension := fuse_dimensions(self.scop, first, second, cross_dependences))
            if dimension.is_parallel == first.is_parallel == second.is_parallel
            or (is_pipeline and not dimension.tile_size)
            if not needs_equal_ranges
            or self._have_equal_ranges(old.names[0], new.names[0], dimension, states, nonempty=is_pipeline)
        ]

        if any(self.scop.statements[name].has_loops for name in (*old.names, *new.names)):
            candidates = [dimension for dimension in candidates if not dimension.tile_size]
        math_statements = [name for name in (*old.names, *new.names) if self._must_stay_innermost(name, states[name])]
        if self.tiling_machine and math_statements and not innermost:
            untiled = (
                a
                for a in candidates
                if a.is_parallel and not any(a.source_loops[n] in states[n].tiled for n in a.source_loops)
            )
            candidates = [
                replace(dimension, tile_size=dimension.tile_size or self.tiling_machine.tuning.square_tile // 2)
                for dimension in untiled
            ]
        return _Cluster((*old.names, *new.names), tuple(candidates)) if candidates else None

    def _must_stay_innermost(self, name: str, state: _StatementState) -> bool:
        """Return whether the last unscheduled loop of `name` calls a math function, and so must stay vectorizable.

        Such a statement fuses with deeper nests only by tiles.
        """
        statement = self.scop.statements[name]
        has_math_call = any(is_math_call(called) for called in statement.operations)
        return (
            self.tiling_machine is not None and has_math_call and len(state.remaining) == 1 and not statement.has_loops
        )

    def _have_equal_ranges(
        self, first: str, second: str, dimension: CandidateDimension, states: _StatementStates, *, nonempty: bool
    ) -> bool:
        """Return whether `first` and `second` run in the same iterations of `dimension`.

        With `nonempty`, compare only at parameter values where both have instances.
        """
        a = self._compute_schedule_range(first, dimension, states)
        b = self._compute_schedule_range(second, dimension, states)
        return a.intersect_params(b.params()).is_equal(b.intersect_params(a.params())) if nonempty else a.is_equal(b)

    def _compute_schedule_range(self, name: str, dimension: CandidateDimension, states: _StatementStates) -> isl.Set:
        """Return the values that the schedule of the statement `name` takes, up to and including `dimension`."""
        statement = self.scop.statements[name]
        return statement.domain.apply(statement.space.to_map((*states[name].outer_schedule, dimension.schedule[name])))
