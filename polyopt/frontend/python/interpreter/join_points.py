"""Merge the variables of several control-flow paths at a join point, with phi variables or selects."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

from polyopt.frontend.python.interpreter import buffer_rotation
from polyopt.frontend.python.interpreter.frame import RESULT, Env, Frame, IncomingPath
from polyopt.frontend.python.semantics import arrays, memory_order, number_kinds, phi_variables, unions
from polyopt.frontend.python.semantics.number_kinds import UnionKind
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import KindMismatchError, RestartLowering, UnreachableCode
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    NumberUnion,
    Poison,
    Scalar,
    ScalarKind,
    Value,
    iter_views,
)
from polyopt.ir import FALSE, TRUE, Assign, Buffer, Expr, Stmt, Var
from polyopt.ir.builder import logical_and, logical_not
from polyopt.ir.expr import split_conjuncts


@dataclass(frozen=True)
class BranchPoint:
    """The point at which the paths diverged, provided that no loop lies between it and the join point."""

    before: list[Stmt]
    allocation_count: int
    """The number of buffers that had been allocated before the branch."""
    sites: Sequence[object]
    """The branches on the paths that guards on the arguments could replace."""
    condition: Expr | None = None
    """Distinguishes two paths that emitted no statements, so that numbers can be merged with `select`."""
    nested: bool = False
    """Whether even a buffer that was allocated on all paths may be out of scope at the join point."""
    test: tuple[Expr, Env] | None = None
    """For the two arms of one `if`: its condition, and the variables as that condition reads them."""


def join_paths(
    frame: Frame, ends: Sequence[IncomingPath], live: Iterable[str], branch_point: BranchPoint | None
) -> Env:
    """Return the merged variables of the paths `ends`, assigning the `live` values that differ to phi variables.

    If `branch_point` is None, equal values get phi variables too.
    """
    cx, names = frame.cx, sorted(set(live))
    env = {
        name: value for name, value in ends[0].env.items() if branch_point and _is_common(cx, name, ends, branch_point)
    }
    pending: dict[str, tuple[phi_variables.ValueKind, list[Value]]] = {}
    for name in (name for name in names if name not in env):
        values = [end.env.get(name, phi_variables.UNBOUND) for end in ends]
        if any(isinstance(value, Poison) for value in values):
            env[name] = Poison()
        elif any(value is not phi_variables.UNBOUND for value in values):
            values = [_materialize_on_path(cx, end, value) for end, value in zip(ends, values, strict=True)]
            pending[name] = _merge_kinds(cx, name, values, branch_point), values
    if (
        branch_point
        and branch_point.condition
        and all(_is_selectable(frame, name, kind) for name, (kind, _) in pending.items())
    ):
        selected = {
            name: unions.select_number(cx, branch_point.condition, *_filter_numbers(values))
            for name, (_, values) in pending.items()
        }
        return env | {name: v if name == RESULT else unions.capture_number(cx, v, name) for name, v in selected.items()}
    for name, (kind, values) in pending.items():
        label = "_result" if name == RESULT else name
        if isinstance(kind, UnionKind):
            env[name] = _join_union(
                frame, name, label, kind, list(zip(ends, _filter_numbers(values), strict=True)), branch_point
            )
            continue
        others = [end.env.get(other) for end in ends for other in names if other != name]
        shared_array = _find_shared_array(frame, label, kind, values, others, branch_point) if branch_point else None
        kind, env[name] = _find_carried_phi(frame, name, kind) or (
            kind,
            shared_array or phi_variables.create_phi(cx, kind, label),
        )
        for end, value in zip(ends, values, strict=True):
            with cx.emit_into(end.block), suppress(UnreachableCode):
                if shared_array is None:
                    phi_variables.assign_phi(cx, kind, env[name], value)
                elif isinstance(value, ArrayView) and value.buffer is not shared_array.buffer:
                    arrays.store_array(cx, shared_array, value)
    return env


def _filter_numbers(values: Sequence[Value]) -> list[AnyNumber]:
    return [value for value in values if isinstance(value, AnyNumber)]


def _join_union(
    frame: Frame,
    name: str,
    label: str,
    kind: UnionKind,
    paths: list[tuple[IncomingPath, AnyNumber]],
    branch_point: BranchPoint | None,
) -> AnyNumber:
    cx, carried = frame.cx, _find_carried_phi(frame, name, kind)
    phi: NumberUnion = (
        phi_variables.create_union_phi(cx, kind, carried[1], label)
        if carried
        else phi_variables.create_phi(cx, kind, label)
    )
    conditions = []
    for case in phi.cases[:-1]:
        sources = [unions.get_condition(value, case.kind.type) for _, value in paths]
        shared = unions.get_shared_header_tags(cx, sources) if branch_point else []
        conditions.append(logical_and(*shared, case.condition))
        assert isinstance(case.condition, Var)
        residuals = [unions.remove_conjuncts(source, shared) for source in sources]
        if (
            branch_point
            and (tag := _compute_tag_at_branch(branch_point, name, case.kind.type, shared, residuals)) is not None
        ):
            branch_point.before.append(Assign(case.condition, tag, location=cx.location))
            continue
        for (end, _), residual in zip(paths, residuals, strict=True):
            end.block.append(Assign(case.condition, residual, location=cx.location))
    for end, value in paths:
        with cx.emit_into(end.block):
            phi_variables.assign_number_phi(cx, phi, value, with_tags=False)
    return unions.replace_conditions(phi, conditions)


def _compute_tag_at_branch(
    branch_point: BranchPoint, name: str, type_: type, shared: list[Expr], residuals: list[Expr]
) -> Expr | None:
    """Return the tag for `type_` of the variable `name` as a condition that is evaluated at `branch_point`, or None.

    In `if x > best: best = x`, a `best` that starts as `0.0` keeps that type unless `x > 0.0`. That tag does not read
    `best`, so the loop remains a reduction. `shared` holds the other conjuncts of the tag.
    """
    if branch_point.test is None or set(residuals) != {TRUE, FALSE}:
        return None
    condition, number = branch_point.test[0], branch_point.test[1].get(name)
    if not isinstance(number, NumberUnion):
        return None
    if not set(split_conjuncts(unions.get_condition(number, type_))) <= set(shared):
        return None
    specialized = unions.specialize_condition(condition, number, type_)
    if specialized is condition:
        return None
    return specialized if residuals[0] is TRUE else logical_not(specialized)


def _is_common(cx: Builder, name: str, ends: Sequence[IncomingPath], branch_point: BranchPoint) -> bool:
    """Return whether `name` has the same value on all paths `ends`, and that value is in scope at the join point."""
    value = ends[0].env[name]
    is_out_of_scope = branch_point.nested and any(
        cx.buffers.allocated.get(view.buffer, -1) >= branch_point.allocation_count for view in iter_views(value)
    )
    return not is_out_of_scope and all(
        phi_variables.is_same_value(value, end.env.get(name, phi_variables.UNBOUND)) for end in ends
    )


def _materialize_on_path(cx: Builder, end: IncomingPath, value: Value) -> Value:
    with cx.emit_into(end.block):
        return value if isinstance(value, Scalar | NumberUnion) else arrays.materialize_value(cx, value)


def _merge_kinds(
    cx: Builder, name: str, values: Sequence[Value], branch_point: BranchPoint | None
) -> phi_variables.ValueKind:
    if len(numbers := _filter_numbers(values)) == len(values):
        return number_kinds.get_merged_kind(cx, *numbers)
    kinds, sites = (
        [phi_variables.get_value_kind(cx, value) for value in values],
        branch_point.sites if branch_point else (),
    )
    try:
        kind = reduce(lambda a, b: phi_variables.join_kinds(a, phi_variables.unify_extents(cx, b, a)), kinds)
    except KindMismatchError as error:
        restart_with_guards(cx, sites)
        raise KindMismatchError(error.construct + ("" if name == RESULT else f" (`{name}`)"), error.rewrite) from None
    if phi_variables.has_arrays(kind) and not cx.facts.is_general:
        restart_with_guards(cx, sites)
    return phi_variables.resolve_open_extents(
        kind, forget_shapes=not branch_point or phi_variables.MaybeBoundKind(None) in kinds
    )


def restart_with_guards(cx: Builder, sites: Sequence[object]) -> None:
    """Restart lowering with guards instead of the branches at `sites`, unless they are already guarded."""
    if not cx.decisions.guarded_branches.issuperset(sites):
        cx.decisions.guarded_branches.update(sites)
        raise RestartLowering


def _find_shared_array(
    frame: Frame,
    name: str,
    kind: phi_variables.ValueKind,
    values: list[Value],
    others: list[Value],
    branch_point: BranchPoint,
) -> ArrayView | None:
    """Return one existing or new array to hold all `values` if they are private, as in `if better: best = x.copy()`."""
    cx = frame.cx
    if not isinstance(kind, phi_variables.ArrayKind) or not all(
        extent and cx.facts.is_data_independent(extent) for extent in kind.shape
    ):
        return None
    views = [value for value in values if isinstance(value, ArrayView)]
    if (
        kind.permutation is None
        or len(views) < len(values)
        or not all(buffer_rotation.is_private(frame, view, others) for view in views)
    ):
        return None
    old: dict[Buffer, ArrayView] = {
        view.buffer: view for view in views if cx.buffers.allocated[view.buffer] < branch_point.allocation_count
    }
    if len(old) == 1:
        return next(iter(old.values()))
    with cx.emit_into(branch_point.before):
        return memory_order.allocate_array(
            cx, kind.shape, kind.dtype, memory_order.invert_permutation(kind.permutation), name
        )


def _find_carried_phi(
    frame: Frame, name: str, kind: phi_variables.ValueKind
) -> tuple[phi_variables.ValueKind, Scalar] | None:
    match frame.carried.get(name):
        case carried_kind, Scalar() as phi if phi_variables.can_carry_common_value(carried_kind, kind):
            return carried_kind, phi
    return None


def _is_selectable(frame: Frame, name: str, kind: phi_variables.ValueKind) -> bool:
    return isinstance(kind, ScalarKind | UnionKind) and not _find_carried_phi(frame, name, kind)
