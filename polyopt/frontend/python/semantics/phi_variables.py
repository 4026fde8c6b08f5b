"""Phi variables: Python variables that hold different values on different control-flow paths.

A kind is the abstract value of such a variable. Its phi is a symbolic value that consists of fresh IR variables,
which each incoming path assigns.
"""

from dataclasses import dataclass, replace
from typing import Any, overload

from polyopt.analysis.expr_properties import get_leaves
from polyopt.frontend.python.semantics import arrays, memory_order, number_kinds, unions, views
from polyopt.frontend.python.semantics.number_kinds import UnionKind
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import KindMismatchError, LoweringError
from polyopt.frontend.python.symbolic.guards import MAX_EXTENT
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    BoundMethod,
    CountedSequence,
    DType,
    LazyArray,
    ListValue,
    MaskSelection,
    MaybeBound,
    NamedTupleValue,
    NumberUnion,
    Scalar,
    ScalarKind,
    UnionCase,
    Value,
    create_full_view,
    describe_value,
    scalar_from_parts,
)
from polyopt.ir import BOOL, FALSE, INT, TRUE, Const, Expr, Var
from polyopt.ir.builder import eq, logical_and, logical_not
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables

UNBOUND: Value = sentinel("UNBOUND")


_OPEN_EXTENT = sentinel("_OPEN_EXTENT")


@dataclass(frozen=True)
class ArrayKind:
    """The kind of an array."""

    dtype: DType
    shape: tuple[Any, ...]
    """The extents. None marks one that varies, and `_OPEN_EXTENT` one that is taken from the other paths."""
    is_dense: bool
    writable: bool | None
    permutation: tuple[int, ...] | None
    """The axes from outermost to innermost in memory, or None if that varies."""


@dataclass(frozen=True)
class SequenceKind:
    """The kind of a tuple or list of fixed length."""

    type: type
    kinds: tuple[ValueKind, ...]


@dataclass(frozen=True)
class ConstantKind:
    """The kind of a compile-time value that is the same on all paths."""

    value: Value


@dataclass(frozen=True)
class MaybeBoundKind:
    """The kind of a variable that is unbound on some paths, or on all paths if `kind` is None."""

    kind: ValueKind | None


ValueKind = ScalarKind | UnionKind | ArrayKind | SequenceKind | ConstantKind | MaybeBoundKind


def is_same_value(a: Value, b: Value) -> bool:
    """Return whether `a` and `b` are the same symbolic value. Views must also be the same Python object."""
    if a is b:
        return True
    if isinstance(a, ArrayView) and isinstance(b, ArrayView):
        return a.identity is b.identity and a == b
    if isinstance(a, NamedTupleValue):
        return False
    if isinstance(a, tuple) and isinstance(b, tuple):
        return type(a) is type(b) and len(a) == len(b) and all(map(is_same_value, a, b, strict=True))
    return type(a) is type(b) and bool(a == b)


def get_value_kind(cx: Builder, value: Value) -> ValueKind:
    """Return the most precise kind of `value`."""
    match value:
        case Scalar() | NumberUnion():
            return number_kinds.get_kind(cx, value)
        case ArrayView():
            is_dense = value.buffer not in cx.buffers.unaligned and views.is_contiguous(cx, value) is TRUE
            permutation = (
                tuple(range(len(value.shape))) if is_dense else memory_order.find_static_permutation(cx, value)
            )
            return ArrayKind(value.dtype, value.shape, is_dense, value.writable, permutation)
        case LazyArray():
            permutation = memory_order.find_static_permutation(cx, value)
            return ArrayKind(value.dtype, value.shape, permutation == tuple(range(len(value.shape))), True, permutation)
        case MaskSelection():
            return get_value_kind(cx, arrays.to_operand(cx, value))
        case tuple() if not isinstance(value, NamedTupleValue):
            return SequenceKind(
                ListValue if isinstance(value, ListValue) else tuple, tuple(get_value_kind(cx, item) for item in value)
            )
        case MaybeBound(_, inner):
            return MaybeBoundKind(get_value_kind(cx, inner))
        case NamedTupleValue(is_constructed=True):
            raise LoweringError("a new named tuple that differs between paths", "keep its fields in variables")
        case slice() | CountedSequence() | BoundMethod():
            raise LoweringError("a slice, range or method that differs between paths", "keep its parts in variables")
    return MaybeBoundKind(None) if value is UNBOUND else ConstantKind(value)


def join_kinds(a: ValueKind, b: ValueKind) -> ValueKind:
    """Return the least upper bound of `a` and `b`. Raise `KindMismatchError` if there is none."""
    match a, b:
        case (MaybeBoundKind(x), other) | (other, MaybeBoundKind(x)):
            y = other.kind if isinstance(other, MaybeBoundKind) else other
            return MaybeBoundKind(join_kinds(x, y) if x and y else x or y)
        case ScalarKind() | UnionKind(), ScalarKind() | UnionKind():
            return number_kinds.merge_kinds((a, b))
        case ArrayKind(), ArrayKind() if a.dtype == b.dtype and len(a.shape) == len(b.shape):
            shape = tuple(
                y if x is _OPEN_EXTENT else x if y is _OPEN_EXTENT or x is y else None
                for x, y in zip(a.shape, b.shape, strict=True)
            )
            writable = a.writable if a.writable == b.writable else None
            permutation = a.permutation if a.permutation == b.permutation else None
            return ArrayKind(a.dtype, shape, a.is_dense and b.is_dense, writable, permutation)
        case SequenceKind(), SequenceKind() if a.type is b.type and len(a.kinds) == len(b.kinds):
            return SequenceKind(a.type, tuple(map(join_kinds, a.kinds, b.kinds, strict=True)))
        case ConstantKind(x), ConstantKind(y) if is_same_value(x, y):
            return a
    if isinstance(a, SequenceKind) and isinstance(b, SequenceKind) and a.type is b.type is ListValue:
        raise KindMismatchError(
            "a list whose length changes at run time", "allocate an array with np.empty and fill it"
        )
    raise KindMismatchError(
        f"a value that is {_describe_kind(a)} on one path and {_describe_kind(b)} on another", "give both one type"
    )


def _describe_kind(kind: ValueKind) -> str:
    match kind:
        case ArrayKind(dtype, shape):
            return f"a {len(shape)}-D {dtype} array"
        case SequenceKind(_, kinds):
            return f"a tuple of {len(kinds)}"
        case ConstantKind(value):
            return describe_value(value)
    return "a number"


def widen_kind(kind: ValueKind) -> ValueKind:
    """Widen `kind` for a loop-carried variable, so that the fixed-point iteration converges quickly."""
    match kind:
        case ScalarKind() | UnionKind():
            return number_kinds.widen_kind(kind)
        case SequenceKind(type_, kinds):
            return SequenceKind(type_, tuple(map(widen_kind, kinds)))
        case MaybeBoundKind(inner) if inner:
            return MaybeBoundKind(widen_kind(inner))
    return kind


def erase_symbolic_extents(kind: ValueKind) -> ValueKind:
    """Return `kind` without its symbolic extents, which are valid only in one attempt at lowering a loop."""
    match kind:
        case ArrayKind(shape=shape):
            return replace(kind, shape=tuple(n if n is None or isinstance(n, Const) else _OPEN_EXTENT for n in shape))
        case SequenceKind(type_, kinds):
            return SequenceKind(type_, tuple(erase_symbolic_extents(item) for item in kinds))
        case MaybeBoundKind(inner) if inner:
            return MaybeBoundKind(erase_symbolic_extents(inner))
    return kind


def is_superkind(carried: ValueKind, kind: ValueKind) -> bool:
    """Return whether the widened kind `carried` includes `kind`."""
    return widen_kind(join_kinds(carried, kind)) == carried


def can_carry_common_value(carried: ValueKind, kind: ValueKind) -> bool:
    """Return whether a phi of kind `carried` can hold the common value of `kind` without a change of type."""
    if not (isinstance(carried, ScalarKind) and isinstance(kind, ScalarKind | UnionKind)):
        return False
    common = number_kinds.get_common_kind(kind)
    return common.type is carried.type and is_superkind(carried, common)


def is_number_kind(kind: ValueKind) -> bool:
    """Return whether `kind` describes a number, which may be unbound on some paths."""
    return isinstance(kind.kind if isinstance(kind, MaybeBoundKind) else kind, ScalarKind | UnionKind)


def fit_kind(cx: Builder, value: Value, model: ValueKind) -> ValueKind:
    """Return the kind of `value`, adding guards to make it as similar to `model` as possible."""
    if isinstance(value, Scalar) and isinstance(model, ScalarKind | UnionKind):
        return number_kinds.fit_kind(cx, value, model)
    return unify_extents(cx, get_value_kind(cx, value), model)


def unify_extents(cx: Builder, kind: ValueKind, model: ValueKind) -> ValueKind:
    """Return `kind` with each extent replaced by that of `model`, where a guard can make the two equal."""
    match kind, model:
        case ArrayKind(shape=shape), ArrayKind(shape=model_shape) if len(shape) == len(model_shape):
            equalities = [
                isinstance(b, Expr) and cx.facts.try_assume(eq(a, b)) for a, b in zip(shape, model_shape, strict=True)
            ]
            return replace(
                kind,
                shape=tuple(
                    b if is_equal else a for is_equal, a, b in zip(equalities, shape, model_shape, strict=True)
                ),
            )
        case SequenceKind(type_, kinds), SequenceKind(_, models) if len(kinds) == len(models):
            return SequenceKind(type_, tuple(unify_extents(cx, *pair) for pair in zip(kinds, models, strict=True)))
    return kind


def has_arrays(kind: ValueKind | None) -> bool:
    """Return whether `kind` is or contains the kind of an array."""
    if isinstance(kind, SequenceKind):
        return any(map(has_arrays, kind.kinds))
    return has_arrays(kind.kind) if isinstance(kind, MaybeBoundKind) else isinstance(kind, ArrayKind)


def resolve_open_extents(kind: ValueKind, *, forget_shapes: bool = False) -> ValueKind:
    """Mark the open extents of `kind` as varying. With `forget_shapes`, also mark all non-constant extents."""
    match kind:
        case ArrayKind(shape=shape):
            varying_flags = [n is _OPEN_EXTENT or (forget_shapes and not isinstance(n, Const)) for n in shape]
            return replace(
                kind, shape=tuple(None if is_varying else n for n, is_varying in zip(shape, varying_flags, strict=True))
            )
        case SequenceKind(type_, kinds):
            return SequenceKind(type_, tuple(resolve_open_extents(item, forget_shapes=forget_shapes) for item in kinds))
        case MaybeBoundKind(inner) if inner:
            return MaybeBoundKind(resolve_open_extents(inner, forget_shapes=forget_shapes))
    return kind


@overload
def create_phi(cx: Builder, kind: ScalarKind, name: str) -> Scalar: ...
@overload
def create_phi(cx: Builder, kind: UnionKind, name: str) -> NumberUnion: ...
@overload
def create_phi(cx: Builder, kind: ValueKind, name: str) -> Value: ...
def create_phi(cx: Builder, kind: ValueKind, name: str) -> Value:
    """Return a value of `kind` that consists of fresh variables, whose names are derived from `name`."""
    match kind:
        case ScalarKind():
            return _create_scalar_phi(cx, kind, name)
        case UnionKind():
            return create_union_phi(cx, kind, _create_scalar_phi(cx, number_kinds.get_common_kind(kind), name), name)
        case ArrayKind(dtype, lengths, is_dense, writable, permutation):
            shape = tuple(extent or _create_extent_variable(cx, name) for extent in lengths)
            strides = (
                views.compute_dense_strides(shape, dtype)
                if is_dense
                else [cx.create_variable(f"{name}_s", INT) for _ in shape]
            )
            buffer = views.create_strided_buffer(cx, name, dtype, shape, strides)
            if permutation:
                cx.buffers.orders[buffer] = memory_order.invert_permutation(permutation)
            return create_full_view(buffer, dtype, writable)
        case SequenceKind(type_, kinds):
            items = [create_phi(cx, item, name) for item in kinds]
            return ListValue(items, None) if type_ is ListValue else tuple(items)
        case MaybeBoundKind(inner):
            return (
                MaybeBound(cx.create_variable(f"{name}_is_set", BOOL), create_phi(cx, inner, name))
                if inner
                else UNBOUND
            )
    return kind.value


def _create_scalar_phi(cx: Builder, kind: ScalarKind, name: str) -> Scalar:
    parts = [cx.create_variable(name, unions.get_storage_type(kind)) for _ in range(2 if kind.dtype.kind == "c" else 1)]
    if kind.bounds:
        cx.facts.set_range(parts[0], *kind.bounds)
    return scalar_from_parts(parts, kind.dtype, kind.is_python)


def create_union_phi(cx: Builder, kind: UnionKind, common: Scalar, name: str) -> NumberUnion:
    """Return a phi of `kind` whose common value is the phi `common`."""
    common_kind, cases = number_kinds.get_common_kind(kind), list[UnionCase]()
    for member in kind.members:
        label = f"{get_base_name(name)}_{member.type.__name__}"
        stored = None
        if number_kinds.needs_storage(member, common_kind):
            stored = _create_scalar_phi(cx, replace(member, bounds=member.bounds and INT.limits), label)
        is_last = member is kind.members[-1]
        condition = (
            logical_and(*(logical_not(case.condition) for case in cases))
            if is_last
            else cx.create_variable(f"{label}_tag", BOOL)
        )
        cases.append(UnionCase(condition, member, stored))
        cx.type_tags.update(collect_variables(condition, *(stored.parts if stored else ())))
    return NumberUnion(common, tuple(cases))


def _create_extent_variable(cx: Builder, name: str) -> Var:
    var = cx.create_variable(f"{name}_n", INT)
    cx.facts.set_range(var, 0, MAX_EXTENT)
    return var


def _assign_variable(cx: Builder, target: Expr, value: Expr) -> None:
    if target is not value:
        assert isinstance(target, Var)
        cx.emit_assign(target, value)


def assign_phi(cx: Builder, kind: ValueKind, phi: Value, value: Value) -> None:
    """Emit the assignment of `value` to `phi`, which has the kind `kind`."""
    match kind:
        case ScalarKind() | UnionKind():
            assert isinstance(phi, AnyNumber) and isinstance(value, AnyNumber)
            assign_number_phi(cx, phi, value)
        case ArrayKind(shape=lengths, is_dense=is_dense):
            assert isinstance(phi, ArrayView)
            source = arrays.to_view(cx, value)
            offset, strides = views.get_offset_and_strides(cx, source)
            for length, target, extent in zip(lengths, phi.shape, source.shape, strict=True):
                _assign_variable(cx, target, target if length else extent)
            for target, stride in zip(phi.buffer.strides, () if is_dense else strides, strict=False):
                _assign_variable(cx, target, stride)
            cx.emit_bind(phi.buffer, source.buffer, offset)
        case SequenceKind(_, kinds):
            assert isinstance(phi, tuple) and isinstance(value, tuple)
            for parts in zip(kinds, phi, value, strict=True):
                assign_phi(cx, *parts)
        case MaybeBoundKind(inner) if inner:
            assert isinstance(phi, MaybeBound)
            is_bound = value.condition if isinstance(value, MaybeBound) else FALSE if value is UNBOUND else TRUE
            if value is not UNBOUND and not is_same_value(value, phi):
                with cx.emit_if(is_bound):
                    assign_phi(cx, inner, phi.value, value.value if isinstance(value, MaybeBound) else value)
            _assign_variable(cx, phi.condition, is_bound)


def assign_number_phi(cx: Builder, phi: AnyNumber, value: AnyNumber, *, with_tags: bool = True) -> None:
    """Emit a parallel copy of `value`, which may read the variables of `phi`, into `phi`.

    The type tags are assigned only if `with_tags` is true.
    """
    moves: list[tuple[Expr, Expr]] = []
    for case in phi.cases if isinstance(phi, NumberUnion) else ():
        if case.stored:
            moves += zip(case.stored.parts, unions.get_stored_value(value, case.kind).parts, strict=True)
        if with_tags and isinstance(case.condition, Var):
            moves.append((case.condition, unions.get_condition(value, case.kind.type)))
    common = unions.convert_number(value, unions.get_storage_kind(phi))
    moves += zip(unions.get_common_value(phi).parts, common.parts, strict=True)
    moves = [(target, source) for target, source in moves if target is not source]
    for index, (target, source) in enumerate(moves):
        if not get_leaves(source).isdisjoint(earlier for earlier, _ in moves[:index]):
            moves[index] = target, (saved := cx.emit_temporary(source))
            if target in cx.type_tags:
                cx.type_tags.add(saved)
    for target, source in moves:
        _assign_variable(cx, target, source)


def get_phi_variables(phi: Value) -> list[Var]:
    """Return the scalar variables of `phi` that the program updates in place."""
    match phi:
        case MaybeBound(condition, value):
            return [*collect_variables(condition), *get_phi_variables(value)]
        case NumberUnion(common, cases):
            stored = (var for case in cases for var in get_phi_variables(case.stored))
            return [*collect_variables(*common.parts, *(case.condition for case in cases)), *stored]
    return collect_variables(*phi.parts) if isinstance(phi, Scalar) else []
