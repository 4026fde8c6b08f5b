"""Storage primitives: inlining, array contraction, dead statement elimination and statement splitting.

Each checks its own dataflow precondition, and raises `IllegalTransformError` if that does not hold.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import islpy as isl

from polyopt.analysis.isl_conversion import OUT
from polyopt.errors import IllegalTransformError
from polyopt.ir import Buffer, Expr, Var
from polyopt.ir.effects import Symbol
from polyopt.ir.expr import to_terms
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables, substitute_expr
from polyopt.polyhedral.dataflow import (
    AccessRelation,
    collect_reads,
    collect_writes,
    compute_flow,
    compute_live_instances,
)
from polyopt.polyhedral.primitives.copy_statements import make_statement_name, split_into_convex_parts
from polyopt.polyhedral.schedule_tree import replace_node
from polyopt.polyhedral.scop import Scop, record_transform
from polyopt.polyhedral.statement import ScopStatement
from polyopt.transforms.redirect_accesses import redirect_accesses


def make_storage_error(primitive: str, array: Symbol, reason: str) -> IllegalTransformError:
    """Return the error that explains why `primitive` cannot be applied to `array`."""
    return IllegalTransformError(f"cannot {primitive} {get_base_name(array.name)}: {reason}")


def commit_schedule(scop: Scop) -> Scop:
    """Make `scop.tree` the original schedule, so that dependences describe the current order."""
    return scop if scop.tree is scop.original_schedule else scop.replace_statements(())


@record_transform
def inline_temporary(scop: Scop, array: Buffer) -> Scop:
    """Replace each read of the temporary `array` by the expression that its only writer stores."""
    scop = commit_schedule(scop)
    writers = scop.get_writers(array)
    if array not in scop.temporaries:
        raise make_storage_error("inline", array, "it is used outside these loops")
    if len(writers) != 1 or writers[0].assignment is None or len(writers[0].arrays[array]) != 1:
        raise make_storage_error("inline", array, "it is not defined by a single assignment")
    (writer,), assignment = writers, writers[0].assignment
    (store,) = writer.arrays[array]
    axes = _map_iterators_to_axes(writer, store.index)
    if store.reads or not store.is_exact or axes is None:
        raise make_storage_error(
            "inline", array, "its subscripts do not determine the iteration that writes each element"
        )
    readers = [user for user in scop.users[array] if user is not writer]
    _require_available_value(scop, array, writer, readers)

    def instantiate_value(index: tuple[Expr, ...]) -> Expr:
        iterator_values = {
            var: (index[axis] - (store.index[axis] - var * sign)) * sign for var, (axis, sign) in axes.items()
        }
        return substitute_expr(assignment.value, iterator_values)

    changed = [replace(reader, body=redirect_accesses(reader.body, {array: instantiate_value})) for reader in readers]
    return scop.replace_statements(changed).remove_statements([writer.name])


def _map_iterators_to_axes(writer: ScopStatement, index: Sequence[Expr]) -> dict[Var, tuple[int, int]] | None:
    """Map each iterator of `writer` to an axis and a sign with `index[axis] == sign * iterator + offset`.

    Return None if some iterator has no such axis.
    """
    axes: dict[Var, tuple[int, int]] = {}
    for axis, subscript in enumerate(index):
        iterators = [var for var in collect_variables(subscript) if var in writer.iterators]
        sign = to_terms(subscript).get(iterators[0], 0) if len(iterators) == 1 else 0
        if abs(sign) == 1 and iterators[0] not in collect_variables(subscript - iterators[0] * sign):
            axes[iterators[0]] = axis, sign
    return axes if len(axes) == len(writer.iterators) else None


def _require_available_value(
    scop: Scop, array: Buffer, writer: ScopStatement, readers: Sequence[ScopStatement]
) -> None:
    """Raise unless the expression that `writer` stores in `array` is available at each read in `readers`.

    A write to an input of an element counts as a may-write of that element, so only `writer` may reach a read.
    """
    store, reads = writer.arrays[array][0].relation, collect_reads(readers, array)
    clobbers: list[tuple[Symbol, AccessRelation]] = []
    for source in writer.arrays:
        if source is not array and (others := scop.get_writers(source)):
            inputs = reduce(isl.Map.union, (access.relation for access in writer.arrays[source])).coalesce()
            dependent_elements = inputs.reverse().apply_range(store)
            clobbers += [
                (source, AccessRelation(other, access.relation.apply_range(dependent_elements)))
                for other in others
                for access in other.arrays[source]
                if access.writes
            ]
    dataflow = compute_flow(scop, reads, [AccessRelation(writer, store)], [clobber for _, clobber in clobbers])
    if reader := dataflow.find_exposed_sink():
        raise make_storage_error(
            "inline", array, f"line {reader.location.line} may read elements before they are written"
        )
    reaching_statements = {flow.source for flow in dataflow.flows}
    for source, (other, relation) in clobbers:
        if other in reaching_statements or _may_clobber_operand(other, relation, array):
            reason = f"line {other.location.line} overwrites {get_base_name(source.name)} before it is read"
            raise make_storage_error("inline", array, reason)


def _may_clobber_operand(statement: ScopStatement, clobbered: isl.Map, array: Buffer) -> bool:
    """Return whether an instance of `statement` may read an element of `array` after it has `clobbered` it."""
    if statement.assignment is not None:
        return False
    return any(not access.relation.is_disjoint(clobbered) for access in statement.arrays.get(array, ()))


@record_transform
def remove_dead_instances(scop: Scop, name: str) -> Scop:
    """Restrict the assignment `name` to its live instances, such as the border of a table that is then computed."""
    statement = scop.statements[name]
    if statement.assignment is None:
        raise IllegalTransformError(f"cannot trim {name}: it is not a single assignment")
    parts = split_into_convex_parts(replace(statement, domain=compute_live_instances(scop, statement)))
    if len(parts) == 1 and parts[0].domain.is_equal(statement.domain):
        return scop
    result, _ = split_statement(commit_schedule(scop), name, [part.domain for part in parts])
    return result.remove_statements([name])


@record_transform
def remove_dead_statements(scop: Scop) -> Scop:
    """Remove the statements that write only temporaries that no live statement reads."""
    live = {
        name
        for name, s in scop.statements.items()
        if any(access.writes and access.array not in scop.temporaries for access in s.accesses)
    }
    worklist = list(live)
    while worklist:
        for array, accesses in scop.statements[worklist.pop()].arrays.items():
            if any(access.reads for access in accesses):
                new = {writer.name for writer in scop.get_writers(array)} - live
                live |= new
                worklist += new
    return scop if len(live) == len(scop.statements) else scop.remove_statements(scop.statements.keys() - live)


@record_transform
def contract_private_copies(scop: Scop, array: Buffer) -> Scop:
    """Replace the private copies of the temporary `array` by one shared array."""
    scop = commit_schedule(scop)
    expanded_rank = scop.temporaries.get(array, 0)
    if not expanded_rank:
        raise make_storage_error("contract", array, "it has no private copies")
    users = scop.users[array]
    sizes = collect_variables(*array.shape[expanded_rank:])
    if any(var in user.iterators for user in users for var in sizes):
        raise make_storage_error("contract", array, "its size varies between iterations")
    _require_disjoint_live_ranges(scop, array, expanded_rank)
    contracted = Buffer(
        scop.create_name_generator()(array.name), array.type, array.shape[expanded_rank:], array.strides[expanded_rank:]
    )
    changed = [
        replace(user, body=redirect_accesses(user.body, {array: lambda index: contracted[index[expanded_rank:]]}))
        for user in users
    ]
    return scop.replace_statements(changed, temporaries={contracted: 0})


def _require_disjoint_live_ranges(scop: Scop, array: Buffer, expanded_rank: int) -> None:
    """Raise if a write to one private copy of `array` occurs while the same element of another copy is live."""
    users = scop.users[array]
    accesses = (
        collect_reads(users, array),
        collect_writes(users, array, exact=True),
        collect_writes(users, array, exact=False),
    )
    dataflow = compute_flow(scop, *accesses)
    for writer in scop.get_writers(array):
        stores = (access.relation for access in writer.arrays[array] if access.writes)
        other_copies = [
            AccessRelation(writer, store.eliminate(OUT, 0, expanded_rank).subtract(store)) for store in stores
        ]
        if not compute_flow(scop, *accesses, kills=other_copies).has_same_flows(dataflow):
            raise make_storage_error("contract", array, f"line {writer.location.line} would overwrite a live value")


@record_transform
def split_statement(scop: Scop, name: str, parts: Sequence[isl.Set]) -> tuple[Scop, list[str]]:
    """Split the statement `name` by the disjoint sets `parts`. The new statements keep its position and schedule.

    Instances in no part keep `name`. Return the new scop and the new names; an empty part gets no statement.
    """
    old = scop.statements[name]
    remainder = reduce(isl.Set.subtract, parts, old.domain).coalesce()
    new_statements: list[ScopStatement] = []
    for part in parts:
        if not (domain := (old.domain & part).coalesce()).is_empty():
            used_names = [*scop.statements, *(statement.name for statement in new_statements)]
            new_statements.append(replace(old, name=make_statement_name(used_names, name), domain=domain))
    retained = [] if remainder.is_empty() else [replace(old, domain=remainder)]
    names = [statement.name for statement in new_statements]
    tree = replace_node(
        scop.tree, name, (*(s.name for s in retained), *names), lambda loop: dict.fromkeys(names, loop.schedule[name])
    )
    return scop.replace_statements([*retained, *new_statements], tree), names
