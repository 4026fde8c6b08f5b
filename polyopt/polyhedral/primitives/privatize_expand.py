"""Privatization and double buffering, which give the iterations of a loop separate storage."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import reduce

import islpy as isl

from polyopt.analysis.isl_conversion import IN, OUT
from polyopt.ir import Buffer, Expr, Load, const
from polyopt.ir.effects import Symbol
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.build_scop import expand_array
from polyopt.polyhedral.dataflow import (
    AccessRelation,
    collect_reads,
    collect_writes,
    compute_flow,
    compute_live_instances,
    has_live_instances,
)
from polyopt.polyhedral.dependences import map_to_pairs
from polyopt.polyhedral.primitives.copy_statements import (
    ElementAccessor,
    create_copy_statement,
    insert_copy_statements,
    split_into_convex_parts,
)
from polyopt.polyhedral.primitives.inline_contract import commit_schedule, make_storage_error
from polyopt.polyhedral.schedule_tree import ScheduleLoop, get_leaves
from polyopt.polyhedral.scop import Scop, record_transform
from polyopt.polyhedral.statement import MemoryAccess, ScopStatement
from polyopt.transforms.redirect_accesses import redirect_accesses


def _require_users(primitive: str, scop: Scop, array: Symbol, path: Sequence[ScheduleLoop]) -> list[ScopStatement]:
    """Return the users of `array` in the last loop of `path`. Raise if there are none, or it is not a source loop."""
    users = [user for user in scop.users.get(array, ()) if user.name in path[-1].statements]
    if not users:
        raise make_storage_error(primitive, array, f"{path[-1].name} does not use it")
    if not matches_source_loops(users, path):
        raise make_storage_error(primitive, array, f"{path[-1].name} is not a source loop")
    return users


def matches_source_loops(users: Sequence[ScopStatement], path: Sequence[ScheduleLoop]) -> bool:
    """Return whether, at every depth, the loop in `path` scans the iterator at that depth of all `users` equally."""
    for depth, loop in enumerate(path):
        value, *others = {loop.schedule[user.name] for user in users}
        varying_atoms = tuple(atom for atom in to_terms(value) if collect_variables(atom))
        if others or not varying_atoms or any(user.iterators[depth : depth + 1] != varying_atoms for user in users):
            return False
    return True


def _compute_footprint(uses: Sequence[tuple[ScopStatement, MemoryAccess]], depth: int) -> isl.Map:
    """Return the map from iterations of the `depth` outer loops to the elements that `uses` access."""
    parts = (access.relation.project_out(IN, depth, len(user.iterators) - depth) for user, access in uses)
    return reduce(isl.Map.union, parts).coalesce()


def _create_accessor(array: Symbol) -> ElementAccessor:
    return lambda index: array[index] if isinstance(array, Buffer) else array


@record_transform
def privatize_in_source_loop(scop: Scop, array: Symbol, loop: ScheduleLoop) -> Scop:
    """Give each iteration of `loop` a private copy of `array`, which it must write before reading.

    Values that are live after the loop are copied out by the iterations that compute them.
    """
    path, scop = (*scop.get_outer_loops(loop), loop), commit_schedule(scop)
    users, depth = _require_users("privatize", scop, array, path), len(path)
    written = _require_write_before_read(scop, array, users, depth)
    iterators, subscripts = users[0].iterators[:depth], [a.index for user in users for a in user.arrays[array]]
    implied = {
        axis: column[0]
        for axis, column in enumerate(zip(*subscripts, strict=True))
        if len(set(column)) == 1 and column[0] in iterators
    }
    expanded = expand_array(_drop_axes(array, implied), depth, scop.create_name_generator())

    def access_private_copy(index: tuple[Expr, ...]) -> Load:
        return expanded[(*iterators, *(value for axis, value in enumerate(index) if axis not in implied))]

    def restore_subscripts(index: tuple[Expr, ...]) -> tuple[Expr, ...]:
        remaining = iter(index)
        return tuple(implied.get(axis) or next(remaining) for axis in range(len(subscripts[0])))

    for axis in reversed(implied):
        written = written.project_out(OUT, axis, 1)

    changed = [replace(user, body=redirect_accesses(user.body, {array: access_private_copy})) for user in users]
    inner_rank = scop.temporaries.get(array, 0) if isinstance(array, Buffer) else 0
    inner_rank -= sum(1 for axis in implied if axis < inner_rank)
    copy_out = create_copy_statement(
        scop,
        users[0],
        depth,
        written,
        lambda e: _create_accessor(array)(restore_subscripts(e)),
        lambda e: access_private_copy(restore_subscripts(e)),
    )
    (copy_out,), tree = insert_copy_statements(scop, loop, [(len(loop.body), copy_out)])
    scop = scop.replace_statements([*changed, copy_out], tree, {expanded: depth + inner_rank})
    live = compute_live_instances(scop, copy_out)
    return (
        scop.remove_statements([copy_out.name])
        if live.is_empty()
        else scop.replace_statements([replace(copy_out, domain=live)])
    )


def _drop_axes(array: Symbol, axes: Container[int]) -> Symbol:
    if not isinstance(array, Buffer):
        return array
    shape, strides = (
        tuple(v for axis, v in enumerate(row) if axis not in axes) for row in (array.shape, array.strides)
    )
    return Buffer(array.name, array.type, shape, strides)


def _require_write_before_read(scop: Scop, array: Symbol, users: list[ScopStatement], depth: int) -> isl.Map:
    """Return the elements that each iteration writes. Raise if a read may see a value from outside its iteration."""
    stores = [(user, access) for user in users for access in user.arrays[array] if access.writes]
    if not stores or not all(access.is_exact for _, access in stores):
        raise make_storage_error("privatize", array, "the set of written elements is data-dependent")

    def index_by_iteration(accesses: list[AccessRelation]) -> list[AccessRelation]:
        return [
            AccessRelation(user, user.space.to_map(user.iterators[:depth]).flat_range_product(relation))
            for user, relation in accesses
        ]

    reads, writes = collect_reads(users, array), collect_writes(users, array, exact=True)
    if reader := compute_flow(scop, index_by_iteration(reads), index_by_iteration(writes)).find_exposed_sink():
        raise make_storage_error(
            "privatize", array, f"line {reader.location.line} reads a value from outside its iteration"
        )
    return _compute_footprint(stores, depth)


@record_transform
def double_buffer_array(scop: Scop, array: Buffer, name: str, loop: ScheduleLoop) -> Scop:
    """Store `array` in two buffers. In each iteration of `loop`, the statement `name` reads one and writes the other.

    That removes its anti dependences. The elements that it does not write are copied to the other buffer.
    """
    path, scop = (*scop.get_outer_loops(loop), loop), commit_schedule(scop)
    users, depth, writer = _require_users("double-buffer", scop, array, path), len(path), scop.statements[name]
    if writer not in users:
        raise make_storage_error("double-buffer", array, f"{name} does not use it in {loop.name}")
    position = next(k for k, node in enumerate(loop.body) if name in get_leaves([node]))
    uses = [(user, access) for user in users for access in user.arrays[array]]
    is_only_user = [user for user in users if user.name in get_leaves(loop.body[position : position + 1])] == [writer]
    flows = (
        dep for dep in scop.get_uncarried_dependences(loop.body[position]) if dep.array is array and dep.kind != "anti"
    )
    if not is_only_user or writer.assignment is None or any(flows) or not all(access.is_exact for _, access in uses):
        raise make_storage_error(
            "double-buffer",
            array,
            f"{name} must be alone in its nest, write each element once and read only earlier values",
        )
    if scop.temporaries.get(array) or not any(access.writes for access in writer.arrays[array]):
        raise make_storage_error("double-buffer", array, f"it is private, or {name} does not write it")
    time = writer.iterators[depth - 1]
    buffers = Buffer(
        scop.create_name_generator()(array.name), array.type, (const(2), *array.shape), (array.size, *array.strides)
    )

    def create_buffer_accessor(offset: int) -> ElementAccessor:
        return lambda index: buffers[((time + offset) % 2, *index)]

    def redirect_statement(user: ScopStatement) -> ScopStatement:
        is_after_writer = user.name in get_leaves(loop.body[position + 1 :])
        body = redirect_accesses(user.body, {array: create_buffer_accessor(1 if is_after_writer else 0)})
        if user is writer and (assignment := replace(user, body=body).assignment):
            body = (replace(assignment, target=create_buffer_accessor(1)(assignment.target.children[1:])),)
        return replace(user, body=body)

    first, active, last = _compute_iteration_sets(uses, depth, to_terms(loop.schedule[name]).get(time, 0) > 0)
    used = _unconstrain_iteration(_compute_footprint(uses, depth), depth)
    written = _unconstrain_iteration(_compute_footprint([use for use in uses if use[1].writes], depth), depth)
    unmodified = used.intersect_domain(active).subtract(
        _compute_footprint([(writer, a) for a in writer.arrays[array] if a.writes], depth)
    )
    copies = [
        (
            0,
            create_copy_statement(
                scop, writer, depth, used.intersect_domain(first), create_buffer_accessor(0), _create_accessor(array)
            ),
        ),
        (
            position,
            create_copy_statement(
                scop, writer, depth, unmodified, create_buffer_accessor(1), create_buffer_accessor(0)
            ),
        ),
        (
            len(loop.body),
            create_copy_statement(
                scop, writer, depth, written.intersect_domain(last), _create_accessor(array), create_buffer_accessor(1)
            ),
        ),
    ]
    copy_statements, tree = insert_copy_statements(
        scop, loop, [(k, part) for k, statement in copies for part in split_into_convex_parts(statement)]
    )
    scop = scop.replace_statements([*map(redirect_statement, users), *copy_statements], tree, {buffers: 0})
    forwarding_copies = [statement for statement in copy_statements if array not in statement.arrays]
    return scop.remove_statements(
        [statement.name for statement in forwarding_copies if not has_live_instances(scop, statement)]
    )


def _unconstrain_iteration(elements: isl.Map, depth: int) -> isl.Map:
    """Remove the constraints of `elements` on the last of its `depth` input dimensions."""
    return elements.project_out(IN, depth - 1, 1).insert_dims(IN, depth - 1, 1).coalesce()


def _compute_iteration_sets(
    uses: Sequence[tuple[ScopStatement, MemoryAccess]], depth: int, ascending: bool
) -> tuple[isl.Set, ...]:
    """Return the first iteration of the loop that accesses the array, all such iterations, and the last one."""
    active = _compute_footprint(uses, depth).domain()
    times = isl.Map.from_range(active).move_dims(IN, 0, OUT, 0, depth - 1)
    low, high = times.lexmin(), times.lexmax()
    at_least_low = low.apply_range(isl.Map("{ [a] -> [b] : b >= a }"))
    at_most_high = high.apply_range(isl.Map("{ [a] -> [b] : b <= a }"))
    interval = at_least_low & at_most_high
    if not map_to_pairs(interval).is_subset(active):
        raise make_storage_error("double-buffer", uses[0][1].array, "its loop skips iterations")
    ends = [map_to_pairs(end).coalesce() for end in (low, interval, high)]
    return tuple(ends if ascending else reversed(ends))
