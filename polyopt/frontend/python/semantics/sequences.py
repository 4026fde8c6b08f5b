"""Iteration, unpacking and indexing of tuples, lists, ranges and the rows of arrays."""

from polyopt.frontend.python.semantics import arrays, basic_indexing, unions
from polyopt.frontend.python.semantics.python_numbers import call_at_compile_time
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    CountedSequence,
    LazyArray,
    ListValue,
    MaskSelection,
    NumberUnion,
    Scalar,
    Value,
    describe_value,
)
from polyopt.ir import ZERO, Const, Expr, const
from polyopt.ir.builder import eq

_MAX_ITEM_COUNT = 256


def to_sequence(cx: Builder, value: Value) -> CountedSequence | tuple[Value, ...]:
    """Return the sequence of items that a loop over `value` visits."""
    match value:
        case CountedSequence():
            return value
        case tuple():
            return arrays.materialize_value(cx, value)
        case ArrayView() | LazyArray() | MaskSelection():
            view = arrays.to_view(cx, value)
            if not view.shape:
                cx.emit_raise(TypeError, "iteration over a 0-d array")
            has_rows = len(view.shape) > 1
            return CountedSequence(
                ZERO,
                view.shape[0],
                1,
                lambda i: arrays.get_row(view, i) if has_rows else view.get_element((i,)),
                (view,),
            )
        case NumberUnion():
            cx.emit_raise(TypeError, "a number is not iterable")
        case Scalar():
            cx.emit_raise(TypeError, f"'{value.type.__name__}' object is not iterable")
    raise LoweringError(f"a loop over {describe_value(value)}", "loop over a range, an array or a tuple")


def unpack_items(cx: Builder, value: Value, count: int | None = None) -> tuple[Value, ...]:
    """Return the items of `value`. Its length must be a compile-time constant, or is checked to equal `count`."""
    sequence = value if isinstance(value, tuple) else to_sequence(cx, value)
    length = const(len(sequence)) if isinstance(sequence, tuple) else arrays.get_sequence_length(cx, sequence)
    if count is not None:
        arrays.check_same_extent(cx, length, const(count), "wrong number of values to unpack")
    if isinstance(sequence, tuple):
        return sequence
    if count is None and (cx.facts.evaluate_hint(length) or 0) > _MAX_ITEM_COUNT:
        raise LoweringError(f"a tuple or list of more than {_MAX_ITEM_COUNT} items", "use an array")
    count = cx.resolve_constant(length, "a length of a tuple or list") if count is None else count
    return tuple(sequence.get_item(const(index)) for index in range(count))


def get_tuple_item(cx: Builder, items: tuple[Value, ...], key: Value) -> Value:
    """Return `items[key]`. A run-time `key` is supported if all `items` are numbers."""
    if isinstance(key, slice):
        parts = (key.start, key.stop, key.step)
        bounds = [
            None if part is None else cx.resolve_constant(basic_indexing.to_index(cx, part), "a slice of a tuple")
            for part in parts
        ]
        return (ListValue if isinstance(items, ListValue) else tuple)(
            call_at_compile_time(cx, items.__getitem__, slice(*bounds))
        )
    index = basic_indexing.to_index(cx, key)
    numbers = [item for item in items if isinstance(item, AnyNumber)]
    are_numbers = 0 < len(numbers) == len(items)
    if not isinstance(index, Const):
        if not (are_numbers and cx.facts.is_call_invariant(index) and len(set(map(describe_value, items))) == 1):
            cx.specialize_value(index)
        if are_numbers:
            return _select_number_by_index(
                cx, numbers, basic_indexing.normalize_index(cx, cx.capture_value(index), const(len(items)), 0)
            )
    item: Value = call_at_compile_time(
        cx, items.__getitem__, cx.resolve_constant(index, "an index into a tuple of arrays")
    )
    return item


def _select_number_by_index(cx: Builder, items: list[AnyNumber], index: Expr) -> AnyNumber:
    *others, result = items
    for other_index, other in reversed(list(enumerate(others))):
        result = unions.select_number(cx, eq(index, other_index), other, result)
    return result
