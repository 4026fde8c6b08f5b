"""Schedule trees. An inner node is a loop, a leaf is a statement name, and siblings run in sequence."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from polyopt.ir import ZERO, Expr, LoopKind
from polyopt.ir.stmt import THREADED_KINDS

WAVEFRONT_LOOP_NAME = "wave"


class ContractionRoles(NamedTuple):
    """The loops of each dimension of a contraction, by their depth in its nest. Other loops have one iteration.

    An annotation that was parsed from text has no loops until `update_contraction_roles` assigns them.
    """

    batch: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    reduction: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class ScheduleLoop:
    """A loop that runs the instances of its statements in ascending order of `schedule`."""

    name: str
    schedule: Mapping[str, Expr]
    """The partial schedule: for each statement, a quasi-affine function of its iterators."""
    body: ScheduleTree
    kind: LoopKind = LoopKind.SERIAL
    jam: int = 1
    """The unroll-and-jam factor."""
    contraction: ContractionRoles | None = None
    """If set, the loops of the nest may be reordered freely, and the nest is generated as one `Contraction`."""
    pinned: bool = False
    """The automatic scheduler moves neither this loop nor the loops that enclose it."""
    serial: bool = False
    """The automatic scheduler neither threads nor vectorizes this loop."""

    @cached_property
    def statements(self) -> tuple[str, ...]:
        return get_leaves(self.body)

    @property
    def is_innermost(self) -> bool:
        return not any(isinstance(node, ScheduleLoop) for node in self.body)

    @property
    def is_threaded(self) -> bool:
        return self.kind in THREADED_KINDS


ScheduleNode = ScheduleLoop | str
ScheduleTree = tuple[ScheduleNode, ...]


def get_leaves(tree: Iterable[ScheduleNode]) -> tuple[str, ...]:
    """Return the statement names in `tree`, in textual order."""
    return tuple(name for node in tree for name in (node.statements if isinstance(node, ScheduleLoop) else (node,)))


def iter_loops(tree: Iterable[ScheduleNode]) -> Iterator[ScheduleLoop]:
    """Yield the loops of `tree` in preorder."""
    for node in tree:
        if isinstance(node, ScheduleLoop):
            yield node
            yield from iter_loops(node.body)


def compute_enclosing_loops(
    tree: Iterable[ScheduleNode], outer_loops: tuple[ScheduleLoop, ...] = ()
) -> dict[str, tuple[ScheduleLoop, ...]]:
    """Map each statement of `tree`, in textual order, to its enclosing loops, outermost first."""
    enclosing: dict[str, tuple[ScheduleLoop, ...]] = {}
    for node in tree:
        enclosing |= (
            compute_enclosing_loops(node.body, (*outer_loops, node))
            if isinstance(node, ScheduleLoop)
            else {node: outer_loops}
        )
    return enclosing


def get_common_loops(*paths: tuple[ScheduleLoop, ...]) -> tuple[ScheduleLoop, ...]:
    """Return the common prefix of `paths`."""
    return tuple(level[0] for level in zip(*paths, strict=False) if all(loop is level[0] for loop in level))


def restrict_tree(tree: ScheduleTree, names: Collection[str]) -> ScheduleTree:
    """Return `tree` with only the statements `names` and the loops that enclose them."""

    def filter_node(node: ScheduleNode) -> ScheduleTree:
        is_retained = bool(node.body) if isinstance(node, ScheduleLoop) else node in names
        return (node,) if is_retained else ()

    return map_tree(tree, filter_node)


def map_tree(tree: ScheduleTree, transform: Callable[[ScheduleNode], Iterable[ScheduleNode]]) -> ScheduleTree:
    """Rebuild `tree` bottom-up, replacing each node by the nodes that `transform` returns for it."""
    inner = (
        replace(node, body=map_tree(node.body, transform)) if isinstance(node, ScheduleLoop) else node for node in tree
    )
    return tuple(new for node in inner for new in transform(node))


def replace_node(
    tree: ScheduleTree,
    old: ScheduleNode,
    new: ScheduleTree,
    get_schedule: Callable[[ScheduleLoop], Mapping[str, Expr]] | None = None,
) -> ScheduleTree:
    """Replace `old` by `new` in `tree`. `get_schedule` gives an enclosing loop's schedule for any new statements."""
    statement_names = set(get_leaves([old]))

    def visit_node(node: ScheduleNode) -> ScheduleTree:
        if node == old:
            return new
        if isinstance(node, str) or statement_names.isdisjoint(node.statements):
            return (node,)
        added = get_schedule(node) if get_schedule else {}
        return (
            replace(node, body=replace_node(node.body, old, new, get_schedule), schedule={**node.schedule, **added}),
        )

    return tuple(result for node in tree for result in visit_node(node))


def sink_loop(loop: ScheduleLoop, body: ScheduleTree) -> ScheduleTree:
    """Return `body` with a copy of `loop` around each sequence of adjacent statements, inside all other loops."""
    result: list[ScheduleNode] = []
    for position, node in enumerate(body):
        if isinstance(node, ScheduleLoop):
            result.append(replace(node, body=sink_loop(loop, node.body)))
        elif position and isinstance(body[position - 1], str) and isinstance(last := result[-1], ScheduleLoop):
            result[-1] = replace(last, body=(*last.body, node))
        else:
            result.append(replace(loop, body=(node,)))
    return tuple(result)


def create_tile_loop(loop: ScheduleLoop, size: int, body: ScheduleTree) -> ScheduleLoop:
    """Return the loop over tiles of `size` iterations of `loop`, around `body`."""
    return ScheduleLoop(f"{loop.name}_tile", {name: loop.schedule[name] // size for name in loop.statements}, body)


def create_wavefront_loop(terms: Sequence[tuple[Mapping[str, Expr], int]], body: ScheduleTree) -> ScheduleLoop:
    """Return a pinned loop over hyperplanes around `body`. It scans the sum of the `(schedule, weight)` `terms`."""
    schedule = {name: sum((term[name] * weight for term, weight in terms), ZERO) for name in get_leaves(body)}
    return ScheduleLoop(WAVEFRONT_LOOP_NAME, schedule, body, pinned=True)


def is_pinned(node: ScheduleNode) -> bool:
    """Return whether `node` is or contains a pinned loop or a contraction."""
    return any(loop.pinned or loop.contraction for loop in iter_loops([node]))
