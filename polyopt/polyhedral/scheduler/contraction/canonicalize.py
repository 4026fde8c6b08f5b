"""Canonicalize two forms that hide a contraction: zero-based slice iterators and split complex updates."""

from dataclasses import replace
from itertools import pairwise

from polyopt.analysis.alias import is_distinct_element
from polyopt.analysis.contraction import match_contraction_updates, uses_any_variable
from polyopt.ir import ZERO, Buffer, Expr, Load, Var, make_buffer
from polyopt.ir.expr import from_terms, to_terms
from polyopt.ir.traversal import substitute_block, substitute_expr
from polyopt.polyhedral.schedule_tree import ScheduleNode, ScheduleTree, iter_loops, map_tree, restrict_tree
from polyopt.polyhedral.scop import Scop, record_transform
from polyopt.polyhedral.statement import ScopStatement
from polyopt.transforms.redirect_accesses import redirect_accesses


@record_transform
def rebase_iterators(scop: Scop, name: str) -> Scop:
    """Shift the iterators of the statement `name` to match its subscripts: `A[i + k, i]` becomes `A[k, i]`."""
    for var in scop.statements[name].iterators:
        statement = scop.statements[name]
        stores = [access for access in statement.accesses if access.writes]
        write_offsets, read_offsets = (
            {
                _get_iterator_offset(index, var, statement)
                for access in accesses
                for index in access.index
                if uses_any_variable(index, [var])
            }
            for accesses in (stores, (access for access in statement.accesses if not access.writes))
        )
        if (
            len(offsets := read_offsets or write_offsets) != 1
            or (offset := next(iter(offsets))) is None
            or offset is ZERO
        ):
            continue
        if write_offsets <= {offset}:
            scop = _shift_iterator(scop, statement, var, offset)
        elif isinstance(element := stores[0].reference, Load) and (
            skewed := _skew_temporary(scop, element, var, offset)
        ):
            scop = _shift_iterator(skewed, skewed.statements[name], var, offset)
    return scop


def _get_iterator_offset(subscript: Expr, var: Var, statement: ScopStatement) -> Expr | None:
    """Return the terms of `subscript` in the other iterators, or None unless it is `var` plus such an offset."""
    parts = {atom: scale for atom, scale in to_terms(subscript).items() if uses_any_variable(atom, statement.iterators)}
    is_unit_sum = parts.pop(var, 0) == 1 and all(atom in statement.iterators for atom in parts)
    return from_terms(parts) if is_unit_sum else None


def _shift_iterator(scop: Scop, statement: ScopStatement, var: Var, offset: Expr) -> Scop:
    """Add `offset` to the iterator `var` of `statement`, preserving its instances and their order."""
    substitution = {var: var - offset}
    domain = statement.domain.apply(statement.space.to_map(v + offset if v is var else v for v in statement.iterators))

    def update_schedule(node: ScheduleNode) -> ScheduleTree:
        if isinstance(node, str) or statement.name not in node.statements:
            return (node,)
        return (
            replace(
                node,
                schedule={
                    **node.schedule,
                    statement.name: substitute_expr(node.schedule[statement.name], substitution),
                },
            ),
        )

    changed = replace(statement, domain=domain, body=substitute_block(statement.body, substitution))
    return scop.replace_statements([changed], map_tree(scop.tree, update_schedule))


def _skew_temporary(scop: Scop, element: Load, var: Var, offset: Expr) -> Scop | None:
    """Skew the axis that `var` indexes in `element`, a load of a temporary, by `offset`.

    Return None unless the other subscripts determine `offset` and all accesses are exact.
    """
    array, index = element.buffer, element.index
    if array not in scop.temporaries or not {var, *to_terms(offset)} <= set(index):
        return None
    axis = index.index(var)
    skewed_array = make_buffer(scop.create_name_generator()(array.name), array.type, (ZERO,) * len(index))

    def access_skewed(subscripts: tuple[Expr, ...]) -> Load:
        shifted = subscripts[axis] + substitute_expr(offset, dict(zip(index, subscripts, strict=True)))
        return skewed_array[(*subscripts[:axis], shifted, *subscripts[axis + 1 :])]

    users = scop.users[array]
    if not all(access.is_exact for user in users for access in user.arrays[array]):
        return None
    changed = [replace(user, body=redirect_accesses(user.body, {array: access_skewed})) for user in users]
    return scop.replace_statements(changed, temporaries={skewed_array: len(index)})


@record_transform
def merge_complex_stores(scop: Scop, array: Buffer) -> Scop:
    """Merge adjacent statements that write the real and the imaginary part of one element of `array`."""
    writers = {writer.name: writer for writer in scop.get_writers(array) if writer.assignment}
    for loop in iter_loops(scop.tree):
        for first, second in pairwise(loop.body):
            if isinstance(first, str) and isinstance(second, str) and first in writers and second in writers:
                a, b = writers[first], writers[second]
                has_same_schedule = all(
                    outer.schedule[first] is outer.schedule[second] for outer in scop.enclosing_loops[first]
                )
                if has_same_schedule and _are_complex_parts(a, b):
                    tree = restrict_tree(scop.tree, scop.statements.keys() - {second})
                    return merge_complex_stores(
                        scop.replace_statements([replace(a, body=a.body + b.body)], tree), array
                    )
    return scop


def _are_complex_parts(a: ScopStatement, b: ScopStatement) -> bool:
    assert a.assignment and b.assignment
    x, y = a.assignment.target, b.assignment.target
    if not (isinstance(x, Load) and isinstance(y, Load) and x.index[:-1] == y.index[:-1] and is_distinct_element(x, y)):
        return False
    is_update = bool(match_contraction_updates(a.body))
    if is_update != bool(match_contraction_updates(b.body)):
        return False
    if is_update and not match_contraction_updates(a.body + b.body):
        return False
    return a.iterators == b.iterators and a.domain.is_equal(b.domain)
