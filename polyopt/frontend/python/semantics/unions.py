"""Construction and inspection of `NumberUnion`, a number whose type depends on the control-flow path.

The type tag is one condition for each case. Code that treats all cases alike reads only `NumberUnion.common`, and
dead tags are removed, so `total = 0.0; for x in a: total += x` is one float64 accumulator.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import overload

from polyopt.analysis.expr_properties import has_load
from polyopt.frontend.python.semantics import casts, number_kinds
from polyopt.frontend.python.semantics.number_kinds import NumberKind, get_members, is_representable
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.values import (
    ListValue,
    NumberUnion,
    Scalar,
    ScalarKind,
    UnionCase,
    Value,
    get_element_type,
    scalar_from_constant,
    scalar_from_parts,
)
from polyopt.ir import FALSE, INT, TRUE, Const, Expr, Type, Var
from polyopt.ir.builder import fold_cast, fold_node, logical_and, logical_not, logical_or, select
from polyopt.ir.expr import split_conjuncts
from polyopt.ir.traversal import substitute_expr, transform_expr

AnyNumber = Scalar | NumberUnion


def get_storage_type(kind: ScalarKind) -> Type:
    """Return the IR type of the variables that hold a number of `kind`."""
    return INT if kind.bounds else get_element_type(kind.dtype)


def get_common_value(number: AnyNumber) -> Scalar:
    """Return the common value of `number`, or `number` itself if it is a scalar."""
    return number.common if isinstance(number, NumberUnion) else number


def get_storage_kind(number: AnyNumber) -> ScalarKind:
    """Return a kind with the type and the representation of the common value of `number`."""
    common = get_common_value(number)
    return ScalarKind(common.dtype, common.is_python, INT.limits if common.real.type == INT else None)


def _cast_to_kind(number: Scalar, kind: ScalarKind) -> Scalar:
    if kind.dtype.kind in "bc":
        return scalar_from_parts(casts.cast_scalar(number, kind.dtype).parts, kind.dtype, kind.is_python)
    return Scalar(fold_cast(number.real, get_storage_type(kind)), kind.dtype, kind.is_python)


def select_scalar(condition: Expr, a: Scalar, b: Scalar) -> Scalar:
    """Return `a if condition else b` for scalars of the same type."""
    return scalar_from_parts(
        [select(condition, *pair) for pair in zip(a.parts, b.parts, strict=True)], a.dtype, a.is_python
    )


def get_case_value(union: NumberUnion, case: UnionCase) -> Scalar:
    """Return the number that `union` holds when the condition of `case` is true."""
    if case.kind.value is not None:
        return Scalar(case.kind.value, case.kind.dtype, case.kind.is_python)
    return case.stored or _cast_to_kind(union.common, case.kind)


def read_case(cx: Builder, union: NumberUnion, case: UnionCase) -> Scalar:
    """Return `get_case_value(union, case)`, with an integer in a variable that has the range of `case`."""
    number = get_case_value(union, case)
    if not case.kind.bounds or case.kind.value is not None or case.kind.type is union.common.type:
        return number
    var = cx.emit_temporary(number.real, "_case")
    cx.facts.set_range(var, *case.kind.bounds)
    cx.type_tags.add(var)
    return replace(number, real=var)


def get_condition(number: AnyNumber, type_: type) -> Expr:
    """Return the condition under which `number` has the type `type_`."""
    if isinstance(number, Scalar):
        return TRUE if number.type is type_ else FALSE
    return next((case.condition for case in number.cases if case.kind.type is type_), FALSE)


def get_python_condition(number: AnyNumber) -> Expr:
    """Return the condition under which `number` is a Python number."""
    return logical_or(*(get_condition(number, type_) for type_ in (bool, int, float, complex)))


def get_stored_value(number: AnyNumber, member: ScalarKind) -> Scalar:
    """Return the value of `number` if it has the type of `member`, and otherwise an arbitrary value of that type."""
    if isinstance(number, NumberUnion):
        case = next((case for case in number.cases if case.kind.type is member.type), None)
        return _cast_to_kind(get_case_value(number, case) if case else scalar_from_constant(0), member)
    return _cast_to_kind(number if number.type is member.type else scalar_from_constant(0), member)


def convert_number(number: AnyNumber, kind: ScalarKind) -> Scalar:
    """Cast `number` to `kind`, whose type is at least as wide as the common type of `number`."""
    if isinstance(number, Scalar):
        return _cast_to_kind(number, kind)
    result = _cast_to_kind(number.common, kind)
    for case in number.cases if kind.dtype != number.common.dtype else ():
        if not is_representable(case.kind, number.common.dtype):
            result = select_scalar(case.condition, _cast_to_kind(get_case_value(number, case), kind), result)
    return result


def make_union(common: Scalar, cases: Sequence[UnionCase]) -> AnyNumber:
    """Return the union of the feasible `cases`. The last condition is derived from the others, so it needs no tag."""
    union, certain = NumberUnion(common, tuple(cases)), [case for case in cases if case.condition is TRUE]
    *others, last = certain[:1] or [case for case in cases if case.condition is not FALSE] or cases[-1:]
    if not others:
        return get_case_value(union, last)
    return NumberUnion(
        common, (*others, replace(last, condition=logical_and(*(logical_not(c.condition) for c in others))))
    )


def replace_common(number: AnyNumber, common: Scalar) -> AnyNumber:
    """Return `number` with its common value replaced by the equal value `common`."""
    return replace(number, common=common) if isinstance(number, NumberUnion) else common


def replace_conditions(union: NumberUnion, conditions: Sequence[Expr]) -> AnyNumber:
    """Return `union` with new `conditions`, one for each case but the last."""
    cases = [replace(case, condition=new) for case, new in zip(union.cases, conditions, strict=False)]
    return make_union(
        union.common, [*cases, replace(union.cases[-1], condition=logical_and(*map(logical_not, conditions)))]
    )


def restrict_cases(cx: Builder, union: NumberUnion, is_impossible: Callable[[Expr], bool]) -> AnyNumber:
    """Return `union` without the cases whose conditions satisfy `is_impossible`."""
    cases = [case for case in union.cases if not is_impossible(case.condition)] or [union.cases[-1]]
    if len(cases) == 1:
        return read_case(cx, union, cases[0])
    if len(cases) == len(union.cases):
        return union
    common_kind = number_kinds.get_common_kind(number_kinds.merge_kinds(case.kind for case in cases))
    for index, case in enumerate(cases):
        stored = get_case_value(union, case) if number_kinds.needs_storage(case.kind, common_kind) else None
        cases[index] = replace(case, stored=stored)
    common = union.common
    if common.dtype != common_kind.dtype:
        common = _cast_to_kind(get_case_value(union, cases[-1]), common_kind)
        for case in cases[:-1]:
            common = select_scalar(case.condition, _cast_to_kind(get_case_value(union, case), common_kind), common)
    return make_union(_cast_to_kind(common, common_kind), cases)


@overload
def resolve_unions(cx: Builder, value: NumberUnion) -> AnyNumber: ...
@overload
def resolve_unions(cx: Builder, value: tuple[Value, ...]) -> tuple[Value, ...]: ...
@overload
def resolve_unions(cx: Builder, value: Value) -> Value: ...
def resolve_unions(cx: Builder, value: Value) -> Value:
    """Return `value` without the union cases that are infeasible at the current point."""

    def resolve_union(union: NumberUnion) -> AnyNumber:
        for case in union.cases[:-1]:
            if cx.facts.can_prove(case.condition):
                return read_case(cx, union, case)
        return restrict_cases(cx, union, lambda condition: cx.facts.can_prove(logical_not(condition)))

    return map_unions(value, resolve_union)


def find_unions(value: Value) -> Iterator[NumberUnion]:
    """Yield the unions in `value`, including those in nested tuples."""
    if isinstance(value, NumberUnion):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from find_unions(item)


@overload
def map_unions(value: tuple[Value, ...], func: Callable[[NumberUnion], Value]) -> tuple[Value, ...]: ...
@overload
def map_unions(value: Value, func: Callable[[NumberUnion], Value]) -> Value: ...
def map_unions(value: Value, func: Callable[[NumberUnion], Value]) -> Value:
    """Return `value` with `func` applied to each union, including those in nested tuples."""
    if isinstance(value, NumberUnion):
        return func(value)
    if not isinstance(value, tuple) or not any(find_unions(value)):
        return value
    items = [map_unions(item, func) for item in value]
    return ListValue(items, value.identity) if isinstance(value, ListValue) else type(value)(items)


def capture_tag(cx: Builder, value: Expr) -> Expr:
    """Capture `value` in a type tag, which is removed if it is never read."""
    captured = cx.capture_value(value, "_tag")
    if captured is not value:
        assert isinstance(captured, Var)
        cx.type_tags.add(captured)
    return captured


def capture_cases(cx: Builder, number: AnyNumber) -> AnyNumber:
    """Capture the tags and stored values of `number`, so that later statements can change only its common value."""
    if isinstance(number, Scalar):
        return number
    cases = []
    for case in number.cases:
        stored = case.stored
        if stored:
            stored = scalar_from_parts([capture_tag(cx, part) for part in stored.parts], stored.dtype, stored.is_python)
        cases.append(replace(case, stored=stored))
    conditions = []
    for case in cases[:-1]:
        header_tags = [part for part in split_conjuncts(case.condition) if part in cx.loops.header_tags]
        conditions.append(logical_and(*header_tags, capture_tag(cx, remove_conjuncts(case.condition, header_tags))))
    return replace_conditions(replace(number, cases=tuple(cases)), conditions)


def capture_number(cx: Builder, number: AnyNumber, name: str) -> AnyNumber:
    """Return `number` in a form that later statements cannot change."""
    return replace_common(capture_cases(cx, number), casts.capture_scalar(cx, get_common_value(number), name))


def remove_conjuncts(condition: Expr, premises: Sequence[Expr]) -> Expr:
    """Simplify `condition`, given that all `premises` hold."""
    return simplify_with(condition, dict.fromkeys(premises, TRUE)) if premises else condition


def get_shared_header_tags(cx: Builder, conditions: Iterable[Expr]) -> list[Expr]:
    """Return the loop header tags that all `conditions` imply. Factoring them out keeps a tag update a reduction."""
    possible = [split_conjuncts(condition) for condition in conditions if condition is not FALSE]
    return [flag for flag in cx.loops.header_tags if possible and all(flag in parts for parts in possible)]


def get_equalities(union: NumberUnion, case: UnionCase) -> dict[Expr, Expr]:
    """Return substitutions for the values of `union` that are valid when the condition of `case` holds."""
    converted = _cast_to_kind(get_case_value(union, case), get_storage_kind(union))
    pairs = zip(union.common.parts, converted.parts, strict=True)
    ordered = pairs if case.kind.value is not None else ((new, old) for old, new in pairs)
    return {old: new for old, new in ordered if not isinstance(old, Const)}


def simplify_with(value: Expr, equalities: Mapping[Expr, Expr]) -> Expr:
    """Substitute `equalities` into `value`, and fold the resulting constants and casts."""

    def simplify_node(node: Expr) -> Expr:
        node = fold_node(node)
        return equalities.get(node, node)

    return transform_expr(substitute_expr(value, equalities), simplify_node)


def specialize_condition(condition: Expr, number: AnyNumber, type_: type) -> Expr:
    """Simplify `condition`, given that `number` has the type `type_`.

    A tag update that does not read its accumulator can be vectorized.
    """
    if isinstance(number, Scalar):
        return condition
    for case in number.cases:
        if case.kind.type is type_ and case.kind.value is not None:
            return simplify_with(condition, get_equalities(number, case))
    return condition


def _select_condition(cx: Builder, condition: Expr, a: AnyNumber, b: AnyNumber, type_: type) -> Expr:
    first, second = get_condition(a, type_), get_condition(b, type_)
    if second is FALSE and not has_load(first):
        return logical_and(first, specialize_condition(condition, a, type_))
    if first is FALSE and not has_load(second):
        return logical_and(second, logical_not(specialize_condition(condition, b, type_)))
    shared = get_shared_header_tags(cx, (first, second))
    return logical_and(*shared, select(condition, remove_conjuncts(first, shared), remove_conjuncts(second, shared)))


def select_number(cx: Builder, condition: Expr, a: AnyNumber, b: AnyNumber) -> AnyNumber:
    """Return `a if condition else b`. Only the selected operand is evaluated."""
    if condition is TRUE or condition is FALSE:
        return a if condition is TRUE else b
    kind = number_kinds.get_merged_kind(cx, a, b)
    common_kind = number_kinds.get_common_kind(kind)
    common = select_scalar(condition, convert_number(a, common_kind), convert_number(b, common_kind))
    if isinstance(kind, ScalarKind):
        return common
    cases = []
    for member in kind.members:
        stored = None
        if number_kinds.needs_storage(member, common_kind):
            stored = select_scalar(condition, get_stored_value(a, member), get_stored_value(b, member))
        cases.append(UnionCase(_select_condition(cx, condition, a, b, member.type), member, stored))
    return make_union(common, cases)


def get_comparison_kind(cx: Builder, a: AnyNumber, b: AnyNumber) -> ScalarKind | None:
    """Return a kind in which comparing `a` with `b` is correct for all their cases, or None."""
    kind: NumberKind = number_kinds.get_merged_kind(cx, a, b)
    common_kind = number_kinds.get_common_kind(kind)
    if common_kind.dtype.kind == "c" or not number_kinds.is_lossless(kind):
        return None
    for pair in product(*(get_members(number_kinds.get_kind(cx, number)) for number in (a, b))):
        by_value = all(member.is_python for member in pair) or all(member.dtype.kind in "biu" for member in pair)
        if not by_value and not all(is_representable(m, number_kinds.promote_members(pair)) for m in pair):
            return None
    return common_kind
