"""Dispatch of an operation on numbers whose type depends on the control-flow path.

The operation is lowered once for each combination of cases. The arm with NumPy's types is the main arm. Another
arm adds no code if it computes the same checks and the same value, and is otherwise selected by its condition:

    left = px[i - 1] if i > 0 else 128       left * 2       select(i > 0, uint8(px[i - 1] * 2), 256)
    total = 0.0; ...; total += a[i]          total + a[i]   one float64 addition
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import overload

from polyopt.frontend.python.semantics import number_kinds, unions
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.symbolic.builder import Builder, finalize_block
from polyopt.frontend.python.symbolic.exceptions import LoweringError, TypeSplitRequired, UnreachableCode
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    LazyArray,
    MaskSelection,
    NumberUnion,
    Scalar,
    UnionCase,
    Value,
)
from polyopt.ir import FALSE, TRUE, Assign, Block, Check, Expr, Var
from polyopt.ir.builder import logical_and, logical_not, logical_or
from polyopt.ir.expr import split_conjuncts
from polyopt.ir.traversal import substitute_expr
from polyopt.support.unpatched_modules import math

_MAX_ARMS = 36
_FAILED = sentinel("_FAILED")


@dataclass(frozen=True, eq=False)
class _Arm:
    """The lowering of the operation for one combination of cases."""

    condition: Expr
    body: Block
    result: Value
    """`_FAILED` if the arm always raises."""
    cases: dict[NumberUnion, UnionCase] = field(default_factory=dict)
    operands: frozenset[Expr] = frozenset()
    """The variables that hold an operand, with a range that is valid only in this arm."""


@overload
def apply_by_case(
    cx: Builder, operation: Callable[..., AnyNumber], *operands: Value, modular: bool = ...
) -> AnyNumber: ...
@overload
def apply_by_case(
    cx: Builder, operation: Callable[..., tuple[Value, ...]], *operands: Value, modular: bool = ...
) -> tuple[Value, ...]: ...
@overload
def apply_by_case(cx: Builder, operation: Callable[..., Value], *operands: Value, modular: bool = ...) -> Value: ...
def apply_by_case(cx: Builder, operation: Callable[..., Value], *operands: Value, modular: bool = False) -> Value:
    """Return `operation(*operands)` with each union in `operands` replaced by the number that it holds at run time.

    `modular` indicates that `operation` commutes with casts between integer types, as `+` does.
    Raise `TypeSplitRequired` if an arm needs more than checks and scalar arithmetic.
    """
    operands = unions.resolve_unions(cx, operands)
    union_operands = list(dict.fromkeys(unions.find_unions(operands)))
    if not union_operands:
        return operation(*operands)
    if math.prod(len(union.cases) for union in union_operands) > _MAX_ARMS:
        raise TypeSplitRequired(union_operands[0].cases[0].condition)
    arms = []
    for cases in product(*(union.cases for union in union_operands)):
        if (condition := _conjoin_conditions([case.condition for case in cases])) is not FALSE:
            try:
                arms.append(
                    _lower_arm(cx, condition, operation, operands, dict(zip(union_operands, cases, strict=True)))
                )
            except LoweringError:
                if not cx.facts.try_assume(logical_not(condition)):
                    raise
    if not all(_is_speculatable(cx, arm) for arm in arms) or not _can_merge([arm.result for arm in arms]):
        raise TypeSplitRequired(union_operands[0].cases[0].condition)
    return _merge_arms(cx, arms, modular)


def apply_either(
    cx: Builder, condition: Expr, then: Callable[[], AnyNumber], otherwise: Callable[[], AnyNumber]
) -> AnyNumber:
    """Return `then() if condition else otherwise()`. Both must emit only checks and scalar arithmetic."""
    arms = [_lower_arm(cx, logical_not(condition), otherwise, (), {}), _lower_arm(cx, condition, then, (), {})]
    result = _merge_arms(cx, arms, False)
    assert isinstance(result, AnyNumber)
    return result


def _conjoin_conditions(conditions: Sequence[Expr]) -> Expr:
    parts = {part for condition in conditions for part in split_conjuncts(condition)}
    is_contradictory = any(
        parts.issuperset(split_conjuncts(logical_not(condition))) for condition in (*conditions, *parts)
    )
    return FALSE if is_contradictory else logical_and(*conditions)


def _lower_arm(
    cx: Builder,
    condition: Expr,
    operation: Callable[..., Value],
    operands: tuple[Value, ...],
    cases: dict[NumberUnion, UnionCase],
) -> _Arm:
    with cx.emit_into([]) as body:
        numbers = {union: unions.read_case(cx, union, case) for union, case in cases.items()}
        operand_variables = frozenset(stmt.target for stmt in body if isinstance(stmt, Assign))
        try:
            result = operation(*unions.map_unions(operands, numbers.__getitem__))
        except UnreachableCode:
            result = _FAILED
    return _Arm(condition, finalize_block(body), result, cases, operand_variables)


def _is_speculatable(cx: Builder, arm: _Arm) -> bool:
    """Return whether the statements of `arm`, other than its checks, may execute when its condition is false."""
    return all(isinstance(s, Check) or (isinstance(s, Assign) and s.target in cx.assigned_values) for s in arm.body)


def _can_merge(results: Sequence[Value]) -> bool:
    first, *others = [result for result in results if result is not _FAILED] or [None]
    if all(isinstance(result, Scalar | NumberUnion) for result in (first, *others)) or not others:
        return not isinstance(first, ArrayView | LazyArray | MaskSelection)
    if not all(type(other) is type(first) for other in others):
        return False
    tuples = [result for result in (first, *others) if type(result) is tuple]
    if len(set(map(len, tuples))) == 1:
        return all(map(_can_merge, zip(*tuples, strict=True)))
    return not isinstance(first, ArrayView | LazyArray | MaskSelection | tuple) and all(
        other == first for other in others
    )


class _ArmComparison:
    """Compares the main arm with another, under the condition of the other."""

    def __init__(self, main: _Arm, arm: _Arm, modular: bool) -> None:
        self._main, self._arm, self._modular = main, arm, modular
        self._equalities: dict[Expr, Expr] = {}
        for union, case in arm.cases.items():
            self._equalities |= unions.get_equalities(union, case)
        self._definitions: dict[Expr, Expr] = {}
        for stmt in (*main.body, *arm.body):
            if isinstance(stmt, Assign) and stmt.target not in main.operands:
                self._definitions[stmt.target] = substitute_expr(stmt.value, self._definitions)

    def _normalize(self, value: Expr) -> Expr:
        return unions.simplify_with(substitute_expr(value, self._definitions), self._equalities)

    def _normalize_checks(self, body: Block) -> list[Check]:
        checks = (replace(s, condition=self._normalize(s.condition)) for s in body if isinstance(s, Check))
        return [check for check in checks if check.condition is not TRUE]

    def has_same_checks(self) -> bool:
        return self._normalize_checks(self._main.body) == self._normalize_checks(self._arm.body)

    def has_same_value(self, main: Scalar, other: Scalar) -> bool:
        """Return whether the results `main` and `other`, both converted to their common type, are equal."""
        if self._modular and self._is_congruent(main):
            return True
        return all(self._normalize(a) is self._normalize(b) for a, b in zip(main.parts, other.parts, strict=True))

    def _is_congruent(self, common: Scalar) -> bool:
        """Return whether both arms compute the same integer modulo the range of the type of `common`."""
        result, main_result = self._arm.result, self._main.result
        if not (isinstance(result, Scalar) and isinstance(main_result, Scalar)):
            return False
        if common.dtype.kind not in "iu" or main_result.dtype != common.dtype:
            return False
        return result.type in (int, common.type) and all(
            case.kind.type is union.common.type
            and case.kind.value is None
            and union.common.dtype.kind in "biu"
            and (
                union.common.dtype == common.dtype
                or number_kinds.is_representable(self._arm.cases[union].kind, union.common.dtype)
            )
            for union, case in self._main.cases.items()
        )


def _merge_arms(cx: Builder, arms: list[_Arm], modular: bool) -> Value:
    main = next((arm for arm in reversed(arms) if arm.result is not _FAILED), arms[-1])
    comparisons = {arm: _ArmComparison(main, arm, modular) for arm in arms if arm is not main}
    differing = {arm for arm, comparison in comparisons.items() if not comparison.has_same_checks()}
    while True:
        others = [arm for arm in comparisons if arm.result is not _FAILED]
        selected: set[_Arm] = set()
        merge = partial(_merge_results, cx, {arm: comparisons[arm] for arm in others}, selected)
        result = merge(main.result, [arm.result for arm in others])
        costly = [arm for arm in comparisons if arm in differing or arm in selected]
        excluded = [arm for arm in costly if cx.facts.try_assume(logical_not(arm.condition))]
        if not excluded:
            break
        comparisons = {arm: comparison for arm, comparison in comparisons.items() if arm not in excluded}
    for arm in comparisons:
        _emit_arm(cx, arm, logical_not(arm.condition) if arm in differing else TRUE)
        cx.type_tags.update(s.target for s in arm.body if isinstance(s, Assign) and isinstance(s.target, Var))
    _emit_arm(cx, main, logical_or(*(arm.condition for arm in comparisons if arm in differing)))
    if result is _FAILED:
        raise UnreachableCode
    return result


def _emit_arm(cx: Builder, arm: _Arm, skip_condition: Expr) -> None:
    """Emit the statements of `arm`. Its checks are disabled when `skip_condition` holds."""
    for stmt in arm.body:
        if not isinstance(stmt, Check):
            cx.block.append(stmt)
        elif skip_condition is not TRUE:
            cx.block.append(replace(stmt, condition=logical_or(skip_condition, stmt.condition)))


def _merge_results(
    cx: Builder, comparisons: dict[_Arm, _ArmComparison], selected: set[_Arm], main: Value, others: list[Value]
) -> Value:
    """Merge the result `main` with `others`, which has one result for each arm in `comparisons`.

    The arms whose values differ from `main` are added to `selected`.
    """
    if type(main) is tuple:
        tuples = [other for other in others if isinstance(other, tuple)]
        return tuple(
            _merge_results(cx, comparisons, selected, item, [other[index] for other in tuples])
            for index, item in enumerate(main)
        )
    if not others or not isinstance(main, Scalar | NumberUnion):
        return main
    numbers = [other for other in others if isinstance(other, AnyNumber)]
    merged: AnyNumber = main
    for arm, other in zip(comparisons, numbers, strict=True):
        merged = unions.select_number(cx, arm.condition, other, merged)
    kind = unions.get_storage_kind(merged)
    common = main_value = unions.convert_number(main, kind)
    for (arm, comparison), other in zip(comparisons.items(), numbers, strict=True):
        if not comparison.has_same_value(main_value, value := unions.convert_number(other, kind)):
            common = unions.select_scalar(arm.condition, value, common)
            selected.add(arm)
    return unions.replace_common(merged, common)
