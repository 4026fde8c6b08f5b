"""The public view of a scop: isl objects with source names, and a table of exact dependences."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, wraps
from itertools import takewhile
from typing import NamedTuple

import islpy as isl
lazy import sympy

from polyopt.analysis.isl_conversion import IslQuotaExceededError, limit_isl_operations, to_union_map
from polyopt.ir import Var
from polyopt.ir.effects import Symbol
from polyopt.ir.names import get_base_name
from polyopt.polyhedral.dataflow import compute_value_dependences
from polyopt.polyhedral.dependences import Dependence, DependenceKind
from polyopt.polyhedral.isl_schedule import IslNameMapping
from polyopt.polyhedral.legality_diagnostics import find_access_location
from polyopt.polyhedral.name_resolution import assign_identifiers
from polyopt.polyhedral.schedule_syntax import format_schedule_tree
from polyopt.polyhedral.schedule_tree import get_leaves
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import MemoryAccess, ScopStatement
from polyopt.reports.formatting import DisplayText, format_table
from polyopt.support.compile_lock import compile_lock
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning
lazy from polyopt.reports.operation_counts import OperationCounter

_AccessPredicate = Callable[[MemoryAccess], bool]


def _locked_property[T](compute: Callable[[ScopView], T]) -> cached_property[T]:
    """Return a cached property that runs `compute` under the compile lock."""

    @wraps(compute)
    def compute_locked(self: ScopView) -> T:
        with compile_lock:
            return compute(self)

    return cached_property(compute_locked)


class DependenceRow(NamedTuple):
    kind: str
    array: str
    source: str
    source_line: int
    sink: str
    sink_line: int
    distance: dict[str, tuple[float, float]]
    """The minimum and maximum distance along each current loop, down to where the statements' loop names differ."""

    def format_cells(self) -> tuple[str, ...]:
        """Return the text for each column of `DependenceTable.HEADER`."""
        distances = ", ".join(f"{loop}: {_format_range(*limits)}" for loop, limits in self.distance.items())
        endpoints = f"{self.source}, line {self.source_line}", f"{self.sink}, line {self.sink_line}"
        return self.kind, self.array, *endpoints, distances


class DependenceTable(tuple[DependenceRow, ...]):
    HEADER = ("kind", "array", "from", "to", "distance")

    def __repr__(self) -> str:
        return format_table(self.HEADER, (row.format_cells() for row in self)) if self else "no dependences"


def _format_range(low: float, high: float) -> str:
    if low == high:
        return f"{low:.0f}"
    return "..".join("" if math.isinf(bound) else f"{bound:.0f}" for bound in (low, high))


class ScopView:
    """Statements are tuples like `S0[i, j]` over their source loops. Privatized variables have extra dimensions."""

    def __init__(self, scop: Scop, hints: Mapping[Var, int]) -> None:
        self.scop, self._hints, self._naming = scop, hints, IslNameMapping(scop)

    def __repr__(self) -> str:
        return f"{self.tree}\n\n{self.table!r}"

    @property
    def statements(self) -> tuple[str, ...]:
        return get_leaves(self.scop.tree)

    @_locked_property
    def tree(self) -> DisplayText:
        """The current schedule, as text that `reschedule` accepts."""
        return DisplayText(format_schedule_tree(self.scop))

    @_locked_property
    def schedule(self) -> isl.Schedule:
        """The current schedule."""
        return self._naming.export_schedule(self.scop.tree)

    @_locked_property
    def domain(self) -> isl.UnionSet:
        return self._naming.export_domain(self.statements)

    @_locked_property
    def context(self) -> isl.Set:
        """The known constraints on the size parameters."""
        return self._naming.to_user_names(self.scop.context)

    @_locked_property
    def reads(self) -> isl.UnionMap:
        return self._union_accesses(lambda access: access.reads)

    @_locked_property
    def writes(self) -> isl.UnionMap:
        return self._union_accesses(lambda access: access.writes)

    @_locked_property
    def tagged_reads(self) -> isl.UnionMap:
        """`[S0[i] -> ref1[]] -> A[i]`, with a tag for each reference."""
        return self._union_tagged_accesses(lambda access: access.reads)

    @_locked_property
    def tagged_writes(self) -> isl.UnionMap:
        return self._union_tagged_accesses(lambda access: access.writes)

    @_locked_property
    def flow(self) -> isl.UnionMap:
        """Read-after-write dependences, from a write to the reads of its value."""
        return self._union_dependences("flow")

    @_locked_property
    def anti(self) -> isl.UnionMap:
        """Write-after-read dependences, from a read to the next write of the element."""
        return self._union_dependences("anti")

    @_locked_property
    def output(self) -> isl.UnionMap:
        """Write-after-write dependences, from a write to the next write of the element."""
        return self._union_dependences("output")

    @_locked_property
    def dependences(self) -> isl.UnionMap:
        """The union of `flow`, `anti` and `output`, including reduction dependences."""
        return self.flow.union(self.anti).union(self.output).coalesce()

    @_locked_property
    def table(self) -> DependenceTable:
        """The kind, array, source lines and distance of each dependence. Reorderable updates have kind "reduction"."""
        rows = [self._create_row(dep) for dep in self.exact_dependences]
        return DependenceTable({repr(row): row for row in rows}.values())

    @_locked_property
    def operations(self) -> sympy.Expr | None:
        """The number of arithmetic operations on data, as a formula in the sizes, or None if it is data-dependent."""
        return OperationCounter(self.scop, self._hints).count_operations(self.statements)

    @_locked_property
    def footprint(self) -> sympy.Expr | None:
        """The number of bytes accessed, excluding temporaries, as a formula in the sizes."""
        return OperationCounter(self.scop, self._hints).compute_footprint(self.statements)

    @_locked_property
    def exact_dependences(self) -> list[Dependence]:
        """Value-based dependences, or memory-based ones for an array whose analysis exceeds isl's operation limit."""
        dependences = []
        for array in filter(self.scop.get_writers, self.scop.users):
            try:
                with limit_isl_operations(tuning.ISL_OPERATION_LIMIT):
                    dependences += compute_value_dependences(self.scop, array)
            except IslQuotaExceededError:
                dependences += self.scop.compute_array_dependences(array)
        return dependences

    @cached_property
    def _array_names(self) -> Mapping[Symbol, str]:
        names = assign_identifiers(((array, get_base_name(array.name)) for array in self.scop.users), self.statements)
        return {array: names[array] for array in self.scop.users}

    def _iter_access_relations(self, predicate: _AccessPredicate) -> Iterator[tuple[int, ScopStatement, isl.Map]]:
        accesses = ((statement, access) for statement in self.scop.statements.values() for access in statement.accesses)
        for index, (statement, access) in enumerate(accesses):
            if predicate(access):
                yield (
                    index,
                    statement,
                    self._naming.export_relation(statement, access.relation, self._array_names[access.array]),
                )

    def _union_accesses(self, predicate: _AccessPredicate) -> isl.UnionMap:
        return to_union_map(relation for _, _, relation in self._iter_access_relations(predicate))

    def _union_tagged_accesses(self, predicate: _AccessPredicate) -> isl.UnionMap:
        def tag_relation(index: int, relation: isl.Map) -> isl.Map:
            tag = isl.Map.from_domain_and_range(isl.Set(f"{{ ref{index}[] }}"), relation.range())
            return relation.domain_product(tag)

        return to_union_map(
            tag_relation(index, relation) for index, _, relation in self._iter_access_relations(predicate)
        )

    def _union_dependences(self, kind: DependenceKind) -> isl.UnionMap:
        dependences = (dep for dep in self.exact_dependences if dep.kind == kind)
        relations = (self._naming.export_relation(dep.source, dep.relation, dep.sink.name) for dep in dependences)
        return to_union_map(relations).coalesce()

    def _create_row(self, dep: Dependence) -> DependenceRow:
        source, sink = dep.source, dep.sink
        levels = zip(self.scop.enclosing_loops[source.name], self.scop.enclosing_loops[sink.name], strict=False)
        distance = {
            a.name: dep.compute_distance_range({source.name: a.schedule[source.name], sink.name: b.schedule[sink.name]})
            for a, b in takewhile(lambda level: level[0].name == level[1].name, levels)
        }
        kind = "reduction" if dep.is_reduction else dep.kind
        source_location = find_access_location(source, dep.array, dep.kind != "anti")
        sink_location = find_access_location(sink, dep.array, dep.kind != "flow")
        return DependenceRow(
            kind,
            get_base_name(dep.array.name),
            source.name,
            source_location.line,
            sink.name,
            sink_location.line,
            distance,
        )
