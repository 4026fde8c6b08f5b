"""Remove the temporaries and false dependences that result from how the source expresses a computation."""

from contextlib import suppress

import islpy as isl

from polyopt.analysis.isl_conversion import SET
from polyopt.errors import IllegalTransformError
from polyopt.ir import Buffer
from polyopt.ir.effects import Symbol
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dependences import (
    compute_minimum,
    drop_reductions,
    get_pair_space,
    map_to_pairs,
    to_sink_iterators,
)
from polyopt.polyhedral.primitives.inline_contract import remove_dead_statements
from polyopt.polyhedral.primitives.privatize_expand import double_buffer_array, privatize_in_source_loop
from polyopt.polyhedral.primitives.untile import remove_source_tiling
from polyopt.polyhedral.schedule_tree import ScheduleLoop, get_common_loops, is_pinned
from polyopt.polyhedral.scheduler.inlining import inline_temporaries, is_cheaper_than_storing, try_inline
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.target import tuning


def normalize_scop(scop: Scop, *, allow_double_buffering: bool = True) -> Scop:
    """Remove dead statements and manual tiling from `scop`, privatize scratch arrays, and inline temporaries.

    With `allow_double_buffering`, an array is double-buffered if that allows a temporary to be inlined.
    """
    scop = remove_source_tiling(remove_dead_statements(scop))
    for array in list(scop.users):
        scop = _privatize_scratch_array(scop, array)
    fallback = _try_inline_double_buffered if allow_double_buffering else None
    scop = inline_temporaries(scop, list(scop.users), is_cheaper_than_storing, fallback)
    return remove_dead_statements(scop)


def _privatize_scratch_array(scop: Scop, array: Symbol) -> Scop:
    """Privatize `array` in each nest that writes it before reading it, or else in a loop around all its users."""
    users = scop.users.get(array, [])
    if not users or (isinstance(array, Buffer) and scop.temporaries.get(array)):
        return scop
    common_loops = get_common_loops(*(scop.enclosing_loops[user.name] for user in users))
    if any(access.reads for access in users[0].arrays[array]) or any(map(is_pinned, common_loops)):
        return scop
    subscript_variables = collect_variables(
        *(subscript for user in users for access in user.arrays[array] for subscript in access.index)
    )
    invariant_loops = [
        loop
        for loop in common_loops
        if not any(var in subscript_variables for var in collect_variables(loop.schedule[users[0].name]))
    ]
    nests = {scop.enclosing_loops[user.name][len(common_loops) : len(common_loops) + 1]: user.name for user in users}
    if (
        len(nests) > 1
        and all(nests)
        and len(users) >= 2 * len(nests)
        and (invariant_loops or array in scop.temporaries)
    ):
        with suppress(IllegalTransformError):
            privatized = scop
            for name in reversed(nests.values()):
                privatized = privatize_in_source_loop(
                    privatized, array, privatized.enclosing_loops[name][len(common_loops)]
                )
            return privatized
    if invariant_loops and (array in scop.temporaries or _is_parallel_after_privatization(scop, invariant_loops[-1])):
        with suppress(IllegalTransformError):
            return privatize_in_source_loop(scop, array, invariant_loops[-1])
    return scop


def _is_parallel_after_privatization(scop: Scop, loop: ScheduleLoop) -> bool:
    """Return whether privatization would make `loop` parallel, which justifies copying out the last values."""
    carried = {
        dep.array for dep in drop_reductions(scop.get_uncarried_dependences(loop)) if dep.find_carried(loop.schedule)
    }
    return not any(access.reads for array in carried for access in scop.users[array][0].arrays[array])


def _try_inline_double_buffered(scop: Scop, array: Buffer) -> Scop | None:
    """Inline `array` after double-buffering an input of its writer, or return None.

    In a time loop, `new = f(u); u[...] = new` needs no copy if `u` alternates between two buffers.
    """
    (writer,), expanded_rank = scop.get_writers(array), scop.temporaries[array]
    if not expanded_rank or len(array.shape) == expanded_rank or any(map(is_pinned, scop.enclosing_loops[writer.name])):
        return None
    for reader in scop.users[array][1:]:
        for store in reader.accesses:
            state = store.array
            common_loops = get_common_loops(scop.enclosing_loops[writer.name], scop.enclosing_loops[reader.name])
            if not (
                store.writes
                and isinstance(state, Buffer)
                and state in writer.arrays
                and len(common_loops) == expanded_rank
            ):
                continue
            is_reader_shallower = len(reader.iterators) < len(writer.iterators)
            if reader.iterators[expanded_rank - 1] in collect_variables(*store.index) or is_reader_shallower:
                continue
            with suppress(IllegalTransformError):
                buffered = double_buffer_array(scop, state, reader.name, common_loops[-1])
                added = [buffered.statements[name] for name in buffered.statements.keys() - scop.statements.keys()]
                if len(added) <= tuning.MAX_DOUBLE_BUFFER_COPIES and all(
                    _is_border(copy, expanded_rank) for copy in added
                ):
                    text = f"{get_base_name(state.name)} is double-buffered"
                    return try_inline(buffered.add_remark(reader.name, "storage", text), array)
    return None


def _is_border(copy: ScopStatement, depth: int) -> bool:
    """Return whether `copy` runs in few iterations of the loop at `depth`, or is narrow along some array axis."""
    points = map_to_pairs(isl.Map.from_domain_and_range(copy.domain, copy.domain))
    for position in range(depth - 1):
        points = points.equate(SET, position, SET, len(copy.iterators) + position)
    space = get_pair_space(copy, copy)
    return any(
        compute_minimum(points, space.to_pw_aff(to_sink_iterators(var, copy) - var)) > -tuning.MAX_DOUBLE_BUFFER_BORDER
        for var in copy.iterators[depth - 1 :]
    )
