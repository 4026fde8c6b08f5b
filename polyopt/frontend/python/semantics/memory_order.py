"""The memory order that NumPy gives a new array, derived from the strides of its operands.

Strides of slices of dense buffers are compared structurally, without a guard. Other comparisons are guarded if they
depend only on the arguments. A data-dependent comparison gives the new array strides that are selected at run time.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import combinations

from polyopt.analysis.expr_properties import get_leaves
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.values import (
    Array,
    ArrayView,
    DType,
    Index,
    LazyArray,
    Operand,
    Order,
    Scalar,
    Shape,
)
from polyopt.ir import FALSE, ONE, TRUE, ZERO, Buffer, Const, Expr, const
from polyopt.ir.builder import (
    divide_exactly,
    fold_op,
    is_same_polynomial,
    le,
    logical_and,
    logical_not,
    logical_or,
    lt,
    ne,
    select,
)

AxisRelation = Callable[[int, int], Expr]


def get_c_order(rank: int) -> Order:
    """Return the row-major order of `rank` axes."""
    return tuple(map(const, range(rank)))


def get_fortran_order(rank: int) -> Order:
    """Return the column-major order of `rank` axes."""
    return get_c_order(rank)[::-1]


def get_lazy_order(array: LazyArray) -> Order:
    """Return the memory order that `array` has when it is materialized."""
    return array.compute_order() if array.compute_order else get_c_order(len(array.shape))


def is_inner_axis(order: Order, axis: int, other: int) -> Expr:
    """Return the condition that `axis` has a smaller stride than `other`. Equal depths are in C order."""
    return le(order[other], order[axis]) if other < axis else lt(order[other], order[axis])


def nest_orders(outer: Order, inner: Order) -> Order:
    """Return the order of the axes of `outer` followed by those of `inner`, which all have smaller strides."""
    return *_normalize_order(outer), *(depth + len(outer) for depth in _normalize_order(inner))


def _normalize_order(order: Order) -> Order:
    """Return an equivalent of `order` with depths from 0 to `len(order) - 1`."""
    return _count_depths(len(order), partial(is_inner_axis, order))


def _count_depths(rank: int, is_inner: AxisRelation) -> Order:
    """Return the order of `rank` axes. `is_inner(first, second)` is called once for each `first < second`."""
    depths: list[Expr] = [ZERO] * rank
    for first, second in combinations(range(rank), 2):
        is_swapped = is_inner(first, second)
        depths[first] += select(is_swapped, ONE, ZERO)
        depths[second] += select(is_swapped, ZERO, ONE)
    return tuple(depths)


def get_permutation(shape: Shape, order: Order) -> tuple[int, ...] | None:
    """Return the axes from outermost to innermost, or None if `order` is not constant. Axes of extent 1 do not move."""
    axes = [axis for axis, extent in enumerate(shape) if extent is not ONE]
    depths = {axis: depth.value for axis in axes if isinstance(depth := order[axis], Const)}
    if len(depths) < len(axes):
        return None
    sorted_axes = iter(sorted(axes, key=depths.__getitem__))
    return tuple(next(sorted_axes) if axis in depths else axis for axis in range(len(shape)))


def invert_permutation(permutation: Sequence[int]) -> Order:
    """Return the order in which the axes in `permutation` are nested from outermost to innermost."""
    return tuple(const(permutation.index(axis)) for axis in range(len(permutation)))


def is_c_order(shape: Shape, order: Order) -> bool:
    """Return whether `order` is provably C order for an array of `shape`."""
    return get_permutation(shape, order) == tuple(range(len(shape)))


def allocate_array(cx: Builder, shape: Shape, dtype: DType, order: Order, name: str = "_t") -> ArrayView:
    """Allocate a dense array whose axes are nested in `order`."""
    if is_c_order(shape, order):
        return cx.allocate_array(shape, dtype, name)
    strides = []
    for axis in range(len(shape)):
        stride: Expr = const(2) if dtype.kind == "c" else ONE
        for other, extent in enumerate(shape):
            if other != axis:
                stride *= select(is_inner_axis(order, other, axis), extent, ONE)
        strides.append(stride)
    if get_permutation(shape, order) is None:
        strides = [cx.emit_temporary(stride, "_stride") for stride in strides]
    return cx.allocate_array(shape, dtype, name, tuple(strides))


def compute_offset(buffer: Buffer, index: Index) -> Expr:
    """Return the offset of `index` in the units of the strides of `buffer`."""
    pairs = zip(index, buffer.strides, strict=False)
    return reduce(Expr.__add__, (position * stride for position, stride in pairs if position is not ZERO), ZERO)


@lru_cache(maxsize=1 << 10)
def _infer_dense_order(shape: Shape, strides: tuple[Expr, ...], unit: int) -> Order | None:
    """Return the order of a buffer whose `strides` are products of its extents and `unit`, or else None."""
    remaining = [axis for axis, extent in enumerate(shape) if extent is not ONE]
    depths: list[Expr] = [ZERO] * len(shape)
    expected: Expr = const(unit)
    while remaining:
        axis = next((axis for axis in reversed(remaining) if is_same_polynomial(strides[axis], expected)), None)
        if axis is None:
            return None
        remaining.remove(axis)
        depths[axis] = const(len(remaining))
        expected *= shape[axis]
    return tuple(depths)


def get_buffer_order(cx: Builder, buffer: Buffer) -> Order | None:
    """Return the constant order of `buffer` if it is dense or a slice of a dense buffer, or else None."""
    unit = buffer.type.bytes if buffer in cx.buffers.unaligned else 1
    return cx.buffers.orders.get(buffer) or _infer_dense_order(buffer.shape, buffer.strides, unit)


def _get_buffer_axes(view: ArrayView, axis: int) -> list[int]:
    return [buffer_axis for buffer_axis, step in enumerate(view.steps[axis]) if step is not ZERO]


def find_static_permutation(cx: Builder, array: Array) -> tuple[int, ...] | None:
    """Return the result of `get_permutation` if `array` is dense in any order or a slice of such an array, or None."""
    if isinstance(array, LazyArray):
        return get_permutation(array.shape, get_lazy_order(array))
    buffer_order = get_buffer_order(cx, array.buffer)
    if buffer_order is None:
        return None
    depths: dict[int, Expr] = {}
    for axis in (axis for axis, extent in enumerate(array.shape) if extent is not ONE):
        buffer_axes = _get_buffer_axes(array, axis)
        if len(buffer_axes) != 1 or _Strides(cx, array).is_nonzero(axis) is not TRUE:
            return None
        depths[axis] = buffer_order[buffer_axes[0]]
    if len(set(depths.values())) < len(depths):
        return None
    return get_permutation(array.shape, tuple(depths.get(axis, ZERO) for axis in range(len(array.shape))))


class _Strides:
    """Conditions on the strides of an array. They are unspecified for axes that have extent 1 at run time."""

    def __init__(self, cx: Builder, array: Array) -> None:
        self.cx, self.array, self.shape = cx, array, array.shape
        self.order = get_lazy_order(array) if isinstance(array, LazyArray) else get_buffer_order(cx, array.buffer)

    def is_nonzero(self, axis: int) -> Expr:
        array = self.array
        if isinstance(array, LazyArray):
            return TRUE
        if self.order is None or not _get_buffer_axes(array, axis):
            return ne(compute_offset(array.buffer, array.steps[axis]), 0)
        broadcast_steps = self.cx.broadcast_steps & {leaf for step in array.steps[axis] for leaf in get_leaves(step)}
        return logical_and(*(ne(step, 0) for step in sorted(broadcast_steps, key=lambda var: var.name)))

    def is_smaller(self, axis: int, other: int) -> Expr:
        """Return the condition that `axis` has a smaller absolute stride than `other`, given that neither is zero."""
        array = self.array
        if isinstance(array, LazyArray):
            assert self.order is not None
            return is_inner_axis(self.order, axis, other)
        match _get_buffer_axes(array, axis), _get_buffer_axes(array, other):
            case [first], [second] if first == second:
                left, right = array.steps[axis][first], array.steps[other][second]
            case [first], [second] if self.order is not None:
                return is_inner_axis(self.order, first, second)
            case _:
                left, right = (
                    compute_offset(array.buffer, array.steps[compared_axis]) for compared_axis in (axis, other)
                )
        if right is ZERO or divide_exactly(left, right) is not None:
            return FALSE
        return lt(fold_op("abs", left), fold_op("abs", right))


@dataclass(frozen=True)
class _OrderPreference:
    """The relative order of two axes in one operand."""

    applies: Expr
    is_swapped: Expr
    """Whether the first axis has the smaller stride."""
    extents: tuple[Expr, Expr]


def _compare_for_iterator(strides: _Strides, first: int, second: int) -> _OrderPreference:
    """Compare the axes `first` and `second` as `np.nditer` does: a zero stride gives no preference."""
    applies = logical_and(strides.is_nonzero(first), strides.is_nonzero(second))
    return _OrderPreference(applies, strides.is_smaller(first, second), (strides.shape[first], strides.shape[second]))


def _compare_for_copy(strides: _Strides, first: int, second: int) -> _OrderPreference:
    """Compare the axes `first` and `second` as a copy does: a zero stride is the smallest."""
    is_smaller = logical_or(logical_not(strides.is_nonzero(first)), strides.is_smaller(first, second))
    return _OrderPreference(
        TRUE, logical_and(strides.is_nonzero(second), is_smaller), (strides.shape[first], strides.shape[second])
    )


def resolve_condition(cx: Builder, condition: Expr) -> Expr:
    """Return `condition` as a guarded constant, or as a variable if it depends on data."""
    if isinstance(condition, Const):
        return condition
    is_true = cx.facts.decide_condition(condition, required=True)
    if is_true is None:
        return cx.emit_temporary(condition, "_is_inner")
    return TRUE if is_true else FALSE


def _sort_axes(
    cx: Builder,
    operands: Sequence[Array],
    compare: Callable[[_Strides, int, int], _OrderPreference],
    insertion_order: Sequence[int],
    *,
    ignores_unit_extents: bool,
) -> Order:
    """Sort the axes by stride with NumPy's insertion sort, in which C order resolves conflicts between `operands`.

    Each axis moves past the previously inserted axes until an operand prefers the current order. It is inserted at the
    last position where an operand preferred the swap. With `ignores_unit_extents`, an extent that is 1 at run time
    cannot reorder the other axes.
    """
    rank = len(insertion_order)
    all_strides = [_Strides(cx, operand) for operand in operands] if rank > 1 else []
    preferences = {
        pair: [
            compare(candidate, *pair)
            for candidate in all_strides
            if all(candidate.shape[axis] is not ONE for axis in pair)
        ]
        for pair in combinations(range(rank), 2)
    }
    requests = [
        logical_and(candidate.applies, candidate.is_swapped) for group in preferences.values() for candidate in group
    ]
    if cx.facts.try_assume(logical_and(*map(logical_not, requests)), required=True):
        return get_c_order(rank)

    def get_votes(axis: int, other: int) -> tuple[Expr, Expr]:
        """Return the conditions that an operand prefers to swap `axis` and `other`, and that one prefers not to."""
        requests, objections = [], []
        for preference in preferences[min(axis, other), max(axis, other)]:
            applies = logical_and(
                preference.applies, *(lt(1, extent) for extent in preference.extents if not ignores_unit_extents)
            )
            requests.append(logical_and(applies, preference.is_swapped))
            objections.append(logical_and(applies, logical_not(preference.is_swapped)))
        return logical_or(*requests), logical_or(*objections)

    precedes: dict[tuple[int, int], Expr] = {(axis, axis): TRUE for axis in range(rank)}
    for count, axis in enumerate(insertion_order):
        inserted = insertion_order[:count]
        votes = {other: get_votes(axis, other) for other in inserted}
        can_move_to = {
            target: logical_and(
                votes[target][0], *(logical_not(logical_and(precedes[target, k], votes[k][1])) for k in inserted)
            )
            for target in inserted
        }
        for other in inserted:
            moves_past = resolve_condition(
                cx, logical_or(*(logical_and(can_move_to[k], precedes[k, other]) for k in inserted))
            )
            precedes[axis, other], precedes[other, axis] = moves_past, logical_not(moves_past)
    is_ascending = insertion_order[0] == 0
    return _count_depths(rank, lambda x, y: precedes[y, x] if is_ascending else precedes[x, y])


def compute_iterator_order(cx: Builder, operands: Iterable[Operand], rank: int) -> Order:
    """Return the output order of `np.nditer`, and thus of a ufunc. `operands` are scalars or have `rank` axes."""
    array_operands = [operand for operand in operands if not isinstance(operand, Scalar)]
    if any(ZERO in operand.shape for operand in array_operands):
        return get_c_order(rank)
    return _sort_axes(cx, array_operands, _compare_for_iterator, range(rank)[::-1], ignores_unit_extents=rank <= 2)


def compute_copy_order(cx: Builder, source: Operand) -> Order:
    """Return the order of a copy of `source` with `order="K"`."""
    rank = len(source.shape)
    if isinstance(source, Scalar) or ZERO in source.shape:
        return get_c_order(rank)
    if isinstance(source, LazyArray):
        return get_lazy_order(source)
    return _sort_axes(cx, [source], _compare_for_copy, range(rank), ignores_unit_extents=True)


def compute_concatenation_order(cx: Builder, parts: Sequence[Array]) -> Order:
    """Return the order of `np.concatenate(parts)`."""
    return _sort_axes(cx, parts, _compare_for_copy, range(len(parts[0].shape)), ignores_unit_extents=False)


def get_storage_order(cx: Builder, source: Operand) -> Order:
    """Return the order in which a copy of `source` can replace it as an operand."""
    if isinstance(source, LazyArray):
        return get_lazy_order(source)
    return compute_iterator_order(cx, [source], len(source.shape))


def with_order(array: Array, order: Callable[[], Order] | None) -> LazyArray:
    """Return a lazy array with the elements of `array`. An `order` of None means C order."""
    return LazyArray(array.dtype, array.shape, array.get_element, order)


def map_axes(array: Array, axes: Sequence[int | None]) -> Array:
    """Return `array` for reading, with its axis `axes[k]` as axis `k`. None inserts an axis of extent 1."""
    shape = tuple(ONE if axis is None else array.shape[axis] for axis in axes)
    if isinstance(array, ArrayView):
        steps = tuple((ZERO,) * len(array.origin) if axis is None else array.steps[axis] for axis in axes)
        return ArrayView(array.buffer, array.dtype, shape, array.origin, steps, array.writable)

    def get_element(index: Index) -> Scalar:
        return array.get_element(
            [index[axes.index(axis)] if axis in axes else ZERO for axis in range(len(array.shape))]
        )

    def get_order() -> Order:
        order = _normalize_order(get_lazy_order(array))
        return tuple(ZERO if axis is None else order[axis] for axis in axes)

    return LazyArray(array.dtype, shape, get_element, get_order)
