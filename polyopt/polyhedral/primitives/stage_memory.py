"""Stage the footprint of one loop iteration in a temporary.

for j_tile:                           for j_tile:
    for i, k, j:                          for k, j: packed[k, j] = B[k, j]
        ... B[k, j]                       for i, k, j: ... packed[k, j]

The temporary has one subscript per enclosing loop, followed by the subscripts of the array. Code generation contracts
it to the footprint of one iteration, and orders its axes for the innermost loop.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce

import islpy as isl

from polyopt.analysis.isl_conversion import IterationSpace
from polyopt.errors import IllegalTransformError
from polyopt.ir import INT, ZERO, Assign, Buffer, Expr, Load, Var, make_buffer
from polyopt.ir.effects import Symbol
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.dataflow import compute_live_instances, has_live_instances
from polyopt.polyhedral.legality import build_schedule_map
from polyopt.polyhedral.name_resolution import LoopRef, get_loop_ref, make_unique_name
from polyopt.polyhedral.primitives import inline_contract, privatize_expand
from polyopt.polyhedral.primitives.copy_statements import build_statement_nest, make_statement_name
from polyopt.polyhedral.primitives.inline_contract import commit_schedule
from polyopt.polyhedral.primitives.loop_transforms import annotate_loop
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleTree, get_common_loops, replace_node
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import MemoryAccess, ScopStatement
from polyopt.support.unpatched_modules import math
from polyopt.transforms.redirect_accesses import redirect_accesses

ArrayUse = tuple[ScopStatement, MemoryAccess]


def stage_array(scop: Scop, array: Symbol, loop_ref: LoopRef, primitive: str) -> Scop:
    """Copy the footprint of `array` in before the body of `loop_ref`, and the written elements out after it.

    `primitive` is the name of the user's primitive: `"pack"` requires a read-only array, and the others a written one.
    """
    scop = commit_schedule(annotate_loop(scop, loop_ref))
    return stage_accesses(scop, array, loop_ref.get_path(scop), primitive, lambda *_: True)


def stage_accesses(
    scop: Scop,
    array: Symbol,
    path: Sequence[ScheduleLoop],
    primitive: str,
    should_stage: Callable[[ScopStatement, MemoryAccess], bool],
) -> Scop:
    """Stage the accesses to `array` that satisfy `should_stage` in the last loop of `path`.

    The schedule of `scop` must be committed, and the other accesses must be disjoint from the staged ones.
    """
    all_uses = [(user, a) for user in scop.users[array] if user.name in path[-1].statements for a in user.arrays[array]]
    uses = [use for use in all_uses if should_stage(*use)]

    def make_error(reason: str) -> IllegalTransformError:
        return IllegalTransformError(f"cannot {primitive} {get_base_name(array.name)} at {path[-1].name}: {reason}")

    written = any(access.writes for _, access in uses)
    if written == (primitive == "pack"):
        raise make_error("that loop writes it; use accumulate" if written else "that loop only reads it; use pack")
    exact_footprint = _compute_footprint(path, [use for use in uses if use[1].is_exact])
    if exact_footprint is None or not all(
        _compute_access_footprint(path, *use).is_subset(exact_footprint) for use in uses
    ):
        raise make_error("the set of accessed elements is data-dependent")
    if not all(
        _compute_access_footprint(path, *use).is_disjoint(exact_footprint) for use in all_uses if use not in uses
    ):
        raise make_error("staged and unstaged accesses overlap")

    shape = (ZERO,) * len(path) + (array.shape if isinstance(array, Buffer) else ())
    local = make_buffer(
        scop.create_name_generator()(f"{get_base_name(array.name)}_{'local' if written else 'packed'}"),
        array.type,
        shape,
    )

    def create_accessor(user: ScopStatement) -> Callable[[tuple[Expr, ...]], Load]:
        staged_indices = {access.index for owner, access in uses if owner is user}

        def access_element(index: tuple[Expr, ...]) -> Load:
            if isinstance(array, Buffer) and index not in staged_indices:
                return array[index]
            return local[(*(loop.schedule[user.name] for loop in path), *index)]

        return access_element

    new_statements = {
        user.name: replace(user, body=redirect_accesses(user.body, {array: create_accessor(user)})) for user, _ in uses
    }
    outer = tuple(Var(f"{loop.name}.staged{depth}", INT) for depth, loop in enumerate(path))
    axes = _create_copy_iterators(scop, uses, path)
    index = tuple(axes[axis] for axis in range(len(axes)))
    local_element, origin = local[(*outer, *index)], uses[0][0]
    array_element = array[index] if isinstance(array, Buffer) else array

    def create_copy_nest(target: Var | Load, value: Expr, copied_uses: Iterable[ArrayUse]) -> ScheduleTree:
        if (domain := _compute_footprint(path, copied_uses)) is None:
            return ()
        name = make_statement_name([*scop.statements, *new_statements], origin.name)
        body = (Assign(target, value, location=origin.location),)
        new_statements[name] = ScopStatement(
            name, IterationSpace(scop.parameters, (*outer, *index)), domain, body, scop.math
        )
        return (build_statement_nest(name, list(axes.values()), pinned=True),)

    copy_in = create_copy_nest(
        local_element, array_element, (use for use in uses if use[1].reads or not use[1].is_exact)
    )
    copy_out = create_copy_nest(array_element, local_element, (use for use in uses if use[1].writes))
    new = [name for name in new_statements if name not in scop.statements]

    def get_copy_schedule(loop: ScheduleLoop) -> dict[str, Expr]:
        return dict.fromkeys(new, outer[path.index(loop)])

    last = path[-1]
    new_loop = replace(
        last, body=(*copy_in, *last.body, *copy_out), schedule={**last.schedule, **get_copy_schedule(last)}
    )
    expanded_rank = len(path) + (scop.temporaries.get(array, 0) if isinstance(array, Buffer) else 0)
    return scop.replace_statements(
        new_statements.values(), replace_node(scop.tree, last, (new_loop,), get_copy_schedule), {local: expanded_rank}
    )


def privatize_array(scop: Scop, array: Symbol, loop_ref: LoopRef) -> Scop:
    """Privatize `array` in `loop_ref`. If that is not a source loop, stage the array and remove the dead copies."""
    path = loop_ref.get_path(scop)
    users = [user for user in scop.users[array] if user.name in path[-1].statements]
    if privatize_expand.matches_source_loops(users, path):
        return privatize_expand.privatize_in_source_loop(scop, array, path[-1])
    result = stage_array(scop, array, loop_ref, "privatize")
    *copy_ins, copy_out = (statement for name, statement in result.statements.items() if name not in scop.statements)
    if any(has_live_instances(result, statement) for statement in copy_ins):
        raise inline_contract.make_storage_error(
            "privatize", array, f"an iteration of {path[-1].name} reads a value from outside that iteration"
        )
    result = result.remove_statements(statement.name for statement in copy_ins)
    live = compute_live_instances(result, copy_out)
    return (
        result.remove_statements([copy_out.name])
        if live.is_empty()
        else result.replace_statements([replace(copy_out, domain=live)])
    )


def _compute_access_footprint(path: Sequence[ScheduleLoop], user: ScopStatement, access: MemoryAccess) -> isl.Set:
    """Return the set of the schedule values of `path`, each followed by the subscripts that `access` has there."""
    return build_schedule_map(user, path).flat_range_product(access.relation).range()


def _compute_footprint(path: Sequence[ScheduleLoop], uses: Iterable[ArrayUse]) -> isl.Set | None:
    parts = [_compute_access_footprint(path, *use) for use in uses]
    return reduce(isl.Set.union, parts).coalesce() if parts else None


def _create_copy_iterators(scop: Scop, uses: Sequence[ArrayUse], path: Sequence[ScheduleLoop]) -> dict[int, Var]:
    """Return an iterator for each array axis, ordered and named like the loops that index that axis."""
    user, access = max(uses, key=lambda use: len(scop.enclosing_loops[use[0].name]))
    user_loops = scop.enclosing_loops[user.name]

    def get_axis_depth(axis: int) -> int:
        axis_iterators = set(collect_variables(access.index[axis])) & set(user.iterators)
        return max(
            (
                k
                for k, loop in enumerate(user_loops)
                if axis_iterators & set(collect_variables(loop.schedule[user.name]))
            ),
            default=-1,
        )

    iterators: dict[int, Var] = {}
    for axis in sorted(range(len(access.index)), key=get_axis_depth):
        name_hint = user_loops[get_axis_depth(axis)].name if get_axis_depth(axis) >= len(path) else "axis"
        name = make_unique_name(
            f"{name_hint}_copy", (*(loop.name for loop in path), *(get_base_name(v.name) for v in iterators.values()))
        )
        iterators[axis] = Var(f"{name}.axis{axis}", INT)
    return iterators


def contract_array(scop: Scop, array: Buffer) -> Scop:
    """Contract the temporary `array`, or raise if the schedule does not allow it.

    Code generation contracts every temporary as far as the schedule allows, so usually this only pins that schedule.
    """

    def make_error(reason: str) -> IllegalTransformError:
        return IllegalTransformError(f"cannot contract {get_base_name(array.name)}: {reason}")

    if array not in scop.temporaries:
        raise make_error("it is used outside these loops")
    users, expanded_rank = scop.users[array], scop.temporaries[array]
    leading = {access.index[:expanded_rank] for user in users for access in user.arrays[array]}
    if (
        expanded_rank
        and len(leading) == 1
        and all(set(*leading) <= set(user.iterators[:expanded_rank]) for user in users)
    ):
        return inline_contract.contract_private_copies(scop, array)
    path = get_common_loops(*(scop.enclosing_loops[user.name] for user in users))
    if not path:
        raise make_error(f"{', '.join(user.name for user in users)} share no loop; fuse them first")
    flows = (dep for dep in scop.dependences if dep.array is array and dep.kind == "flow")
    if any(math.isinf(dep.compute_distance_range(path[0].schedule)[1]) for dep in flows):
        raise make_error(f"its dependence distance along {path[0].name} is unbounded")
    return annotate_loop(scop, get_loop_ref(scop, path[-1]))
