"""A static control part (scop): statements with affine domains, and their schedule."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Any, NamedTuple, cast

import islpy as isl

from polyopt.analysis.isl_conversion import IslParameters
from polyopt.ir import Buffer, MathMode, Var
from polyopt.ir.effects import Symbol
from polyopt.ir.names import NameGenerator
from polyopt.ir.remarks import Remark
from polyopt.polyhedral.dependences import (
    Dependence,
    compute_dependences,
    filter_by_statements,
    filter_not_carried,
    get_distance_vector,
)
from polyopt.polyhedral.schedule_tree import (
    ScheduleLoop,
    ScheduleNode,
    ScheduleTree,
    compute_enclosing_loops,
    get_leaves,
    restrict_tree,
)
from polyopt.polyhedral.statement import ScopStatement


class TransformRecord(NamedTuple):
    """A call of a function that has the `record_transform` decorator. `script()` prints it as a public primitive."""

    name: str
    args: tuple[Any, ...]
    before: Scop
    after: Scop


@dataclass(frozen=True, eq=False)
class Scop:
    """The statements of a scop, with their current schedule `tree`."""

    statements: Mapping[str, ScopStatement]
    tree: ScheduleTree
    original_schedule: ScheduleTree
    """The schedule that defines the semantics. `tree` is legal if it preserves the dependences of this one."""
    parameters: IslParameters
    context: isl.Set
    """The known constraints on the parameters."""
    temporaries: Mapping[Buffer, int]
    """The arrays that are local to the scop, each with its expanded rank: the leading axes that index private copies.

    A scalar or scratch array that is private to some loops is expanded to one copy per iteration, so it constrains
    no schedule. Code generation contracts each temporary to the memory that the final schedule needs.
    """
    used_names: frozenset[str]
    """The names that the enclosing function uses."""
    math: MathMode
    hints: Mapping[Var, int]
    """The sizes in the first call. Later calls may be far larger, so only their ratios are meaningful."""
    history: tuple[TransformRecord, ...] = ()
    remarks: tuple[Remark, ...] = ()

    def create_name_generator(self) -> NameGenerator:
        """Return a generator of names that neither the scop nor its function uses."""
        iterators = (var.name for statement in self.statements.values() for var in statement.iterators)
        return NameGenerator({*self.used_names, *iterators, *(array.name for array in self.temporaries)})

    @cached_property
    def enclosing_loops(self) -> dict[str, tuple[ScheduleLoop, ...]]:
        return compute_enclosing_loops(self.tree)

    @cached_property
    def users(self) -> dict[Symbol, list[ScopStatement]]:
        """The statements that access each array, in the textual order of `original_schedule`."""
        users: dict[Symbol, list[ScopStatement]] = {}
        for name in get_leaves(self.original_schedule):
            for array in self.statements[name].arrays:
                users.setdefault(array, []).append(self.statements[name])
        return users

    @cached_property
    def _original_enclosing_loops(self) -> dict[str, tuple[ScheduleLoop, ...]]:
        return compute_enclosing_loops(self.original_schedule)

    def get_writers(self, array: Symbol) -> list[ScopStatement]:
        """Return the statements that write `array`."""
        return [user for user in self.users.get(array, ()) if user.writes_array(array)]

    def compute_array_dependences(self, array: Symbol) -> list[Dependence]:
        """Return the dependences on `array` under `original_schedule`."""
        return [dep for source in self.users.get(array, ()) for dep in self.compute_outgoing_dependences(source, array)]

    def compute_outgoing_dependences(self, source: ScopStatement, array: Symbol) -> list[Dependence]:
        """Return the dependences on `array` that start at `source`, under `original_schedule`."""
        users, source_writes = self.users[array], source.writes_array(array)
        first = users.index(source)
        return [
            dep
            for second, sink in enumerate(users)
            if source_writes or sink.writes_array(array)
            if (distances := get_distance_vector(source, sink, self._original_enclosing_loops)) or first < second
            for dep in compute_dependences(source, sink, array, distances, first < second)
        ]

    @cached_property
    def dependences(self) -> list[Dependence]:
        return [dep for array in self.users for dep in self.compute_array_dependences(array)]

    def get_outer_loops(self, node: ScheduleNode) -> tuple[ScheduleLoop, ...]:
        """Return the loops of `tree` that strictly enclose `node`, outermost first."""
        path = self.enclosing_loops[get_leaves([node])[0]]
        return path[: path.index(node)] if isinstance(node, ScheduleLoop) else path

    def get_uncarried_dependences(self, *siblings: ScheduleNode) -> list[Dependence]:
        """Return the dependences between the statements of `siblings` that no enclosing loop carries."""
        dependences = filter_by_statements(self.dependences, get_leaves(siblings))
        for loop in self.get_outer_loops(siblings[0]):
            dependences = filter_not_carried(dependences, loop.schedule)
        return dependences

    def replace_tree(self, tree: ScheduleTree) -> Scop:
        """Return a copy with the schedule `tree`. The caller checks legality."""
        result = replace(self, tree=tree)
        vars(result)["dependences"] = self.dependences
        return result

    def replace_statements(
        self,
        changed: Iterable[ScopStatement],
        tree: ScheduleTree | None = None,
        temporaries: Mapping[Buffer, int] | None = None,
    ) -> Scop:
        """Return a copy with the `changed` statements and the added `temporaries`.

        `tree` becomes the original schedule, so the caller must guarantee that it preserves the semantics.
        """
        statements = {**self.statements, **{statement.name: statement for statement in changed}}
        tree = self.tree if tree is None else tree
        retained = {name: statements[name] for name in get_leaves(tree)}
        used = {array for statement in retained.values() for array in statement.arrays}
        used_temporaries = {
            array: expanded_rank
            for array, expanded_rank in {**self.temporaries, **(temporaries or {})}.items()
            if array in used
        }
        return replace(self, statements=retained, tree=tree, original_schedule=tree, temporaries=used_temporaries)

    def remove_statements(self, names: Iterable[str]) -> Scop:
        """Return a copy without the statements `names`. The remaining tree becomes the original schedule."""
        return self.replace_statements((), restrict_tree(self.tree, self.statements.keys() - set(names)))

    def add_remark(self, node: ScheduleNode, topic: str, text: str) -> Scop:
        """Return a copy with a remark at the source location of `node`."""
        return self.replace_remarks(
            (*self.remarks, Remark(self.statements[get_leaves([node])[-1]].location, topic, text))
        )

    def replace_remarks(self, remarks: tuple[Remark, ...]) -> Scop:
        """Return a copy with `remarks`, which shares the cached analyses."""
        result = copy(self)
        vars(result)["remarks"] = remarks
        return result


def record_transform[Change: Callable[..., Any]](transform: Change) -> Change:
    """Log each call of `transform`, a function that changes statements, in `Scop.history`.

    `transform` takes a scop as its first argument, and returns a scop or a tuple that starts with one.
    """

    @wraps(transform)
    def run_and_record(scop: Scop, *args: Any) -> Any:
        result = transform(scop, *args)
        new_scop, *others = result if isinstance(result, tuple) else (result,)
        if new_scop is not scop:
            new_scop = replace(
                new_scop, history=(*scop.history, TransformRecord(transform.__name__, args, scop, new_scop))
            )
        return (new_scop, *others) if others else new_scop

    return cast(Change, run_and_record)
