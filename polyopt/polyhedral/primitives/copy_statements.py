"""Build the statements that copy elements between an array and a temporary, for the storage primitives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count, islice

import islpy as isl

from polyopt.analysis.isl_conversion import OUT, IterationSpace
from polyopt.ir import INT, Assign, Expr, Load, Var
from polyopt.ir.names import get_base_name
from polyopt.polyhedral.dependences import map_to_pairs
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleNode, ScheduleTree, replace_node
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement

ElementAccessor = Callable[[tuple[Expr, ...]], Var | Load]


def make_statement_name(used_names: Iterable[str], origin_name: str) -> str:
    """Return a name that is not in `used_names`: `S1a`, `S1b`, ... if `origin_name` is `S1`."""
    used, base = set(used_names), origin_name.rstrip("abcdefghijklmnopqrstuvwxyz")
    names = (base + "z" * (number // 26) + chr(ord("a") + number % 26) for number in range(len(used) + 1))
    return next(name for name in names if name not in used)


def create_copy_statement(
    scop: Scop, origin: ScopStatement, depth: int, elements: isl.Map, target: ElementAccessor, source: ElementAccessor
) -> ScopStatement:
    """Return a statement that copies from `source` to `target`.

    `elements` maps each iteration of the `depth` outer loops of `origin` to the subscripts to copy.
    """
    new_iterators = (var for axis in count() if (var := Var(f"e.axis{axis}", INT)) not in origin.iterators[:depth])
    index = tuple(islice(new_iterators, elements.dim(OUT)))
    body = (Assign(target(index), source(index), location=origin.location),)
    space = IterationSpace(scop.parameters, (*origin.iterators[:depth], *index))
    return ScopStatement(origin.name, space, map_to_pairs(elements).coalesce(), body, scop.math)


def split_into_convex_parts(statement: ScopStatement) -> list[ScopStatement]:
    """Split `statement` into copies with disjoint convex domains.

    Generated loops scan the hull of a domain, so the border of a grid is best copied one side at a time.
    """
    pieces = statement.domain.make_disjoint().coalesce().make_disjoint().get_basic_sets()
    return [replace(statement, domain=isl.Set.from_basic_set(piece)) for piece in pieces if not piece.is_empty()]


def build_statement_nest(name: str, iterators: Sequence[Var], *, pinned: bool = False) -> ScheduleNode:
    """Return a nest with one loop for each of `iterators` around the statement `name`."""
    nest: ScheduleNode = name
    for var in reversed(iterators):
        nest = ScheduleLoop(get_base_name(var.name), {name: var}, (nest,), pinned=pinned)
    return nest


def insert_copy_statements(
    scop: Scop, loop: ScheduleLoop, copies: Sequence[tuple[int, ScopStatement]]
) -> tuple[list[ScopStatement], ScheduleTree]:
    """Name each of `copies` and insert its nest at its index in `loop.body`. Return the statements and the new tree."""
    depth = len(scop.get_outer_loops(loop)) + 1
    named: list[ScopStatement] = []
    origins: dict[str, str] = {}
    nests: dict[int, list[ScheduleNode]] = {}
    for position, statement in copies:
        name = make_statement_name([*scop.statements, *origins], statement.name)
        origins[name] = statement.name
        named.append(replace(statement, name=name))
        nests.setdefault(position, []).append(build_statement_nest(name, statement.iterators[depth:]))

    def get_copy_schedule(outer: ScheduleLoop) -> dict[str, Expr]:
        return {name: outer.schedule[old] for name, old in origins.items()}

    body = tuple(new for k in range(len(loop.body) + 1) for new in (*nests.get(k, ()), *loop.body[k : k + 1]))
    return named, replace_node(
        scop.tree,
        loop,
        (replace(loop, body=body, schedule={**loop.schedule, **get_copy_schedule(loop)}),),
        get_copy_schedule,
    )
