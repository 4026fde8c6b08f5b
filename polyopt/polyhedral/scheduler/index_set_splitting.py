"""Index-set splitting for updates that read one row or column of the array they write, as in Floyd-Warshall.

Only the iteration that writes the pivot orders the others. The iterations before it are parallel, as are those after.
"""

from polyopt.ir import Expr, op
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import Dependence, drop_reductions
from polyopt.polyhedral.primitives.inline_contract import split_statement
from polyopt.polyhedral.schedule_tree import ScheduleLoop
from polyopt.polyhedral.scheduler.skewing import transform_unpinned_loops
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement


def apply_index_set_splitting(scop: Scop) -> Scop:
    """Split each unpinned loop of `scop` whose carried dependences all start or end at a pivot iteration."""
    return transform_unpinned_loops(scop, _split_at_pivot)


def _split_at_pivot(scop: Scop, loop: ScheduleLoop) -> Scop | None:
    carried = [
        part
        for dep in drop_reductions(scop.get_uncarried_dependences(loop))
        if (part := dep.find_carried(loop.schedule))
    ]
    if not carried or len(loop.statements) > 3:
        return None
    pivot_offsets: dict[str, Expr] = {}
    for name in loop.statements:
        if (offset := _find_pivot_offset(scop, scop.statements[name], loop)) is None:
            return None
        pivot_offsets[name] = offset
    sides: list[Dependence] = []
    for dep in carried:
        distance = dep.get_distance(pivot_offsets)
        sides += filter(None, (dep.filter_pairs("lt", -distance), dep.filter_pairs("lt", distance)))
    for dep in sides:
        source, distance = pivot_offsets[dep.source.name], dep.get_distance(pivot_offsets)
        off_pivot = dep.space.to_set(op("and", op("ne", source, 0), op("ne", source + distance, 0)))
        if not (dep.pairs & off_pivot).is_empty():
            return None
    scop = scop.add_remark(loop, "pivot", f"the index set of {loop.name} is split at the pivot row or column")
    for name, offset in pivot_offsets.items():
        space = scop.statements[name].space
        scop, _ = split_statement(scop, name, [space.to_set(op("eq", offset, 0)), space.to_set(op("lt", 0, offset))])
    return scop


def _find_pivot_offset(scop: Scop, statement: ScopStatement, loop: ScheduleLoop) -> Expr | None:
    """Return a written subscript of `statement` minus a read subscript that is invariant in `loop`, or None."""
    name = statement.name
    outer = set(collect_variables(*(outer_loop.schedule[name] for outer_loop in scop.get_outer_loops(loop))))
    loop_iterators = set(collect_variables(loop.schedule[name]))
    outer -= loop_iterators
    for store in (access for access in statement.accesses if access.writes and access.is_exact):
        for read in (access for access in statement.arrays[store.array] if access.is_exact):
            for written, pivot in zip(store.index, read.index, strict=True):
                subscript_iterators = set(collect_variables(written)) & set(statement.iterators)
                if (
                    subscript_iterators == loop_iterators
                    and set(collect_variables(pivot)) & set(statement.iterators) <= outer
                ):
                    return written - pivot
    return None
