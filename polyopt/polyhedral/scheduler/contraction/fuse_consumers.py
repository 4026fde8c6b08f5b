"""Keep the result of a contraction in cache if it is only reduced afterward, as in k-means or attention.

    D = distances(X, Y)                 for each block of rows:
    labels = D.argmin(axis=1)               D = distances(X[block], Y)        # D now holds one block
                                            labels[block] = D.argmin(axis=1)

The blocks are large and run sequentially. Each is threaded internally, so a contraction with few rows stays parallel.
"""

from polyopt.ir import Buffer, Expr
from polyopt.ir.effects import Symbol
from polyopt.polyhedral.dependences import drop_reductions
from polyopt.polyhedral.legality import find_subtree_violation
from polyopt.polyhedral.schedule_tree import ScheduleLoop, restrict_tree
from polyopt.polyhedral.scheduler.contraction.elimination_steps import find_reachable_statements, insert_nest
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.target.cpu import Machine


def fuse_contraction_consumers(scop: Scop, machine: Machine) -> Scop:
    """Tile each top-level contraction of `scop` by rows, together with the consumers that reduce its result."""
    for first in [node.statements[0] for node in scop.tree if isinstance(node, ScheduleLoop) and node.contraction]:
        if (contraction := scop.enclosing_loops[first][0]).contraction:
            scop = _tile_with_consumers(scop, contraction, machine) or scop
    return scop


def _find_output_matrices(scop: Scop, names: set[str]) -> list[Buffer]:
    """Return the 2-D temporaries that the statements `names` write and that other statements access."""
    return [
        array
        for array in scop.temporaries
        if len(array.shape) == 2 and any(writer.name in names for writer in scop.get_writers(array))
        if any(user.name not in names for user in scop.users[array])
    ]


def _tile_with_consumers(scop: Scop, contraction: ScheduleLoop, machine: Machine) -> Scop | None:
    members = set(contraction.statements)
    axes: dict[Symbol, int] = dict.fromkeys(_find_output_matrices(scop, members), 0)
    dependences = drop_reductions(scop.dependences)
    reduced = False
    while not reduced and (matrices := _find_output_matrices(scop, members)):
        users = {user.name for array in matrices for user in scop.users[array]} - members
        reduced = any(_is_row_reduction(scop, scop.statements[name]) for name in users)
        members |= {name for user in users for name in _get_statement_group(scop, user)}
    if not reduced:
        return None
    later = set().union(*(find_reachable_statements(dependences, name) for name in members))
    members |= later & set().union(*(find_reachable_statements(dependences, name, backward=True) for name in members))
    rows = _find_row_iterators(scop, [name for name in scop.enclosing_loops if name in members], axes)
    if rows is None or any(loop.pinned for name in members for loop in scop.enclosing_loops[name]):
        return None
    schedule = {name: row // machine.tuning.row_block for name, row in rows.items()}
    blocks = ScheduleLoop("rows", schedule, restrict_tree(scop.tree, members), pinned=True, serial=True)
    tree = insert_nest(scop.tree, blocks, scop.dependences)
    if find_subtree_violation(scop, tree, scop.dependences):
        return None
    return scop.replace_tree(tree).add_remark(
        contraction, "rows", f"is fused with its consumers in blocks of {machine.tuning.row_block} rows"
    )


def _get_statement_group(scop: Scop, name: str) -> tuple[str, ...]:
    """Return the statements of the contraction that contains the statement `name`, or else only `name`."""
    return next((loop.statements for loop in scop.enclosing_loops[name] if loop.contraction), (name,))


def _is_row_reduction(scop: Scop, statement: ScopStatement) -> bool:
    in_contraction = any(loop.contraction for loop in scop.enclosing_loops[statement.name])
    return not in_contraction and any(len(access.index) < 2 for access in statement.accumulators)


def _find_row_iterators(scop: Scop, names: list[str], axes: dict[Symbol, int]) -> dict[str, Expr] | None:
    """Return the row iterator of each statement in `names`, or None if one has none.

    `axes` has the known row axis of each array, and is extended in place.
    """
    rows: dict[str, Expr] = {}
    for name in (*names, *reversed(names)):
        statement = scop.statements[name]
        subscripts = {access.index[axes[access.array]] for access in statement.accesses if access.array in axes}
        if len(subscripts) == 1 and (row := subscripts.pop()) in statement.iterators:
            rows[name] = row
            axes |= {a.array: a.index.index(row) for a in statement.accesses if row in a.index and a.array not in axes}
    return rows if len(rows) == len(names) else None
