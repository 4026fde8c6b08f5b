"""Overlapped tiling: each tile of the output recomputes the elements of the temporaries that it reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from graphlib import CycleError, TopologicalSorter

import islpy as isl

from polyopt.analysis.isl_conversion import SET, IterationSpace
from polyopt.errors import IllegalTransformError
from polyopt.ir import INT, Buffer, Expr, Load, Var, op
from polyopt.ir.effects import Symbol
from polyopt.ir.names import get_base_name
from polyopt.polyhedral.build_scop import expand_array
from polyopt.polyhedral.primitives.inline_contract import commit_schedule
from polyopt.polyhedral.schedule_tree import ScheduleLoop, replace_node
from polyopt.polyhedral.scop import Scop, record_transform
from polyopt.polyhedral.statement import ScopStatement
from polyopt.transforms.redirect_accesses import redirect_accesses

TILE_ITERATOR = Var("block.number", INT)


@record_transform
def create_overlapped_tiles(scop: Scop, arrays: Sequence[Buffer], tile_indices: Mapping[str, Expr]) -> Scop:
    """Give each tile private copies of the temporaries `arrays`, and its own instances of their writers.

    `tile_indices` gives the tile of each instance of the statements that only read `arrays`, or are tiled with those.
    Every user gets an innermost loop over tiles, so an instance of a writer only repeats, once for each tile that
    reads its result.
    """
    scop, name_generator = commit_schedule(scop), scop.create_name_generator()
    users = {user.name: user for array in arrays for user in scop.users[array]}
    users |= {name: scop.statements[name] for name in tile_indices}
    written = {writer.name: array for array in arrays for writer in scop.get_writers(array)}
    for name, array in written.items():
        accesses = users[name].accesses
        references = {access.reference for access in accesses if access.writes or access.array is array}
        if (
            array not in scop.temporaries
            or len(references) > 1
            or not all(access.is_exact for access in users[name].arrays[array])
        ):
            raise IllegalTransformError(
                f"cannot recompute {get_base_name(array.name)}: "
                f"it must be a temporary that {name} only stores to, at affine subscripts"
            )
    if users.keys() - written.keys() != tile_indices.keys() or any(
        TILE_ITERATOR in user.iterators for user in users.values()
    ):
        raise IllegalTransformError(
            "cannot recompute: each reader needs a tile index, and no statement may already have one"
        )
    copies = {array: expand_array(array, 1, name_generator) for array in arrays}

    def create_accessor(array: Buffer) -> Callable[[tuple[Expr, ...]], Load]:
        return lambda index: copies[array][(TILE_ITERATOR, *index)]

    accessors: dict[Symbol, Callable[[tuple[Expr, ...]], Load]] = {array: create_accessor(array) for array in arrays}
    new_statements: dict[str, ScopStatement] = {}
    for name in _sort_readers_first(scop, users, written):
        old = users[name]
        space = IterationSpace(scop.parameters, (*old.iterators, TILE_ITERATOR))
        new = replace(old, space=space, domain=old.domain.add_dims(SET, 1), body=redirect_accesses(old.body, accessors))
        if name in tile_indices:
            instances = space.to_set(op("eq", TILE_ITERATOR, tile_indices[name]))
        else:
            array = copies[written[name]]
            reads = (
                a.relation.range()
                for s in new_statements.values()
                if s.name not in written or copies[written[s.name]] is not array
                for a in s.arrays.get(array, ())
            )
            footprint = reduce(isl.Set.union, reads).remove_divs().simple_hull()
            instances = new.arrays[array][0].relation.intersect_range(footprint).domain()
        new_statements[name] = replace(new, domain=(new.domain & instances).coalesce())
    tree = reduce(
        lambda tree, name: replace_node(tree, name, (ScheduleLoop("block", {name: TILE_ITERATOR}, (name,)),)),
        users,
        scop.tree,
    )
    temporaries = {copies[array]: scop.temporaries[array] + 1 for array in arrays}
    return scop.replace_statements(new_statements.values(), tree, temporaries)


def _sort_readers_first(scop: Scop, users: Mapping[str, ScopStatement], written: Mapping[str, Buffer]) -> list[str]:
    """Sort `users` topologically, with the readers of each temporary before its writers."""
    readers = {
        name: [user.name for user in scop.users[written[name]] if written.get(user.name) is not written[name]]
        if name in written
        else []
        for name in users
    }
    try:
        if all(readers[name] for name in written):
            return list(TopologicalSorter(readers).static_order())
    except CycleError:
        pass
    raise IllegalTransformError("cannot recompute temporaries that depend on each other cyclically or are never read")
