"""The lattice of number kinds: a `ScalarKind`, or a `UnionKind` with one member for each possible type."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from polyopt.analysis.interval import INT_RANGE, Interval, compute_hull, is_subinterval
from polyopt.frontend.python.semantics import casts
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.counters import COUNTER_BOUND, is_counter_bound
from polyopt.frontend.python.symbolic.values import (
    FLOAT64,
    INT64,
    DType,
    NumberUnion,
    Scalar,
    ScalarKind,
    get_element_type,
    get_real_dtype,
)
from polyopt.ir import F32, F64, INT, Const
from polyopt.ir.builder import fold_cast
from polyopt.ir.traversal import collect_nodes
from polyopt.support.unpatched_modules import np

_MAX_VALUE_NODES = 24
_SMALL_INTEGERS = (-64, 64)


@dataclass(frozen=True)
class UnionKind:
    """The kind of a `NumberUnion`. Python's types come first, and wider types after narrower ones."""

    members: tuple[ScalarKind, ...]


NumberKind = ScalarKind | UnionKind


def get_members(kind: NumberKind) -> tuple[ScalarKind, ...]:
    """Return the scalar kinds of which `kind` consists."""
    return kind.members if isinstance(kind, UnionKind) else (kind,)


def get_kind(cx: Builder, number: Scalar | NumberUnion) -> NumberKind:
    """Return the most precise kind of `number`."""
    if isinstance(number, NumberUnion):
        return UnionKind(tuple(case.kind for case in number.cases))
    real = number.real
    bounds = cx.facts.compute_range(casts.reject_big_integer(real)) if real.type == INT else None
    if not number.is_python or number.imag is not None:
        return ScalarKind(number.dtype, number.is_python, bounds)
    value = cx.facts.inline_definitions(real)
    is_invariant = cx.facts.is_call_invariant(value) and len(collect_nodes(value)) <= _MAX_VALUE_NODES
    needs_float64 = real.type == F64 and not (
        isinstance(value, Const) and fold_cast(fold_cast(value, F32), F64) is value
    )
    return ScalarKind(number.dtype, True, bounds, needs_float64, value if is_invariant else None)


def fit_kind(cx: Builder, number: Scalar | NumberUnion, model: NumberKind) -> NumberKind:
    """Return the kind of `number`. If a guard allows it, a Python int is bounded by the common type of `model`."""
    kind = get_kind(cx, number)
    if not (isinstance(number, Scalar) and isinstance(kind, ScalarKind) and kind.is_python and kind.bounds):
        return kind
    dtype = get_common_kind(merge_kinds([kind, model])).dtype
    if dtype.kind not in "iu" or is_representable(kind, dtype):
        return kind
    if not cx.facts.try_assume(casts.is_in_limits(cx, number.real, get_element_type(dtype))):
        return kind
    low, high = get_element_type(dtype).limits
    return replace(kind, bounds=(max(low, kind.bounds[0]), min(high, kind.bounds[1])))


def get_merged_kind(cx: Builder, *numbers: Scalar | NumberUnion) -> NumberKind:
    """Return the kind of a variable that holds any of `numbers`."""
    model = merge_kinds(get_kind(cx, number) for number in numbers)
    return model if isinstance(model, ScalarKind) else merge_kinds(fit_kind(cx, number, model) for number in numbers)


def merge_kinds(kinds: Iterable[NumberKind]) -> NumberKind:
    """Return the least upper bound of `kinds`."""
    by_type: dict[type, ScalarKind] = {}
    for member in (member for kind in kinds for member in get_members(kind)):
        by_type[member.type] = _merge_members(by_type.get(member.type, member), member)
    members = sorted(by_type.values(), key=lambda m: (not m.is_python, "buifc".index(m.dtype.kind), m.dtype.itemsize))
    return UnionKind(tuple(members)) if len(members) > 1 else members[0]


def _merge_members(a: ScalarKind, b: ScalarKind) -> ScalarKind:
    bounds = compute_hull(*a.bounds, *b.bounds) if a.bounds and b.bounds else None
    return ScalarKind(
        a.dtype, a.is_python, bounds, a.needs_float64 or b.needs_float64, a.value if a.value is b.value else None
    )


def promote_members(members: Iterable[ScalarKind]) -> DType:
    """Return NumPy's promoted dtype for `members`, in which Python numbers are weakly typed."""
    return np.result_type(*(member.type(0) if member.is_python else member.dtype for member in members))


def get_common_kind(kind: NumberKind) -> ScalarKind:
    """Return the kind of `NumberUnion.common` for a union of `kind`."""
    members = get_members(kind)
    is_python, dtype = all(member.is_python for member in members), promote_members(members)
    if dtype.kind in "iu" and any(isinstance(m.value, Const) and not is_representable(m, dtype) for m in members):
        dtype = INT64
    bounds = None
    if dtype == INT64 and all(member.bounds or member.dtype.kind == "b" for member in members):
        bounds = compute_hull(*(end for member in members for end in member.bounds or (0, 1)))
    return ScalarKind(dtype, is_python, bounds, needs_float64=is_python and dtype == FLOAT64)


def _get_exact_range(dtype: DType) -> Interval:
    """Return the contiguous range of integers that `dtype` represents exactly."""
    if dtype.kind in "fc":
        limit = 2 ** (int(np.finfo(dtype).nmant) + 1)
        return -limit, limit
    return get_element_type(dtype).limits


def is_representable(member: ScalarKind, dtype: DType) -> bool:
    """Return whether a conversion to `dtype` preserves every value of `member`."""
    if member.dtype == dtype or member.dtype.kind == "b":
        return True
    if member.dtype.kind in "iu":
        return dtype.kind != "b" and is_subinterval(
            member.bounds or get_element_type(member.dtype).limits, _get_exact_range(dtype)
        )
    if dtype.kind not in ("c" if member.dtype.kind == "c" else "fc"):
        return False
    fits_float32 = member.type is float and not member.needs_float64
    return fits_float32 or get_real_dtype(member.dtype).itemsize <= get_real_dtype(dtype).itemsize


def is_lossless(kind: NumberKind) -> bool:
    """Return whether the common type preserves every value of `kind`."""
    dtype = get_common_kind(kind).dtype
    return all(is_representable(member, dtype) for member in get_members(kind))


def needs_storage(member: ScalarKind, common: ScalarKind) -> bool:
    """Return whether neither the arguments nor a value of kind `common` determine the value of `member`."""
    return member.value is None and not is_representable(member, common.dtype)


def widen_kind(kind: NumberKind) -> NumberKind:
    """Widen `kind` to one of a few kinds, so that the fixed-point iteration for a loop converges quickly."""
    if isinstance(kind, ScalarKind):
        return replace(_widen_counter(kind), needs_float64=kind.type is float, value=None)
    dtype = get_common_kind(kind).dtype
    return UnionKind(tuple(_widen_member(member, dtype) for member in kind.members))


def _widen_member(member: ScalarKind, common_dtype: DType) -> ScalarKind:
    if member.value is not None or not member.bounds:
        return member
    for low, high in (_SMALL_INTEGERS, _get_exact_range(common_dtype)):
        if is_subinterval(member.bounds, (low, high)) and high < COUNTER_BOUND // 3:
            return replace(member, bounds=(0 if member.bounds[0] >= 0 else low, high))
    return _widen_counter(member)


def _widen_counter(member: ScalarKind) -> ScalarKind:
    if not member.bounds:
        return member
    low, high = member.bounds
    low = 0 if low >= 0 else -COUNTER_BOUND if is_counter_bound(low) else INT_RANGE[0]
    return replace(member, bounds=(low, COUNTER_BOUND if high < 0 or is_counter_bound(high) else INT_RANGE[1]))
