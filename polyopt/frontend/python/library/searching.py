"""Searching and interpolation."""

from collections.abc import Callable

from polyopt import ir
from polyopt.frontend.python.library import concatenate, elementwise, reductions, reshape
from polyopt.frontend.python.library.arguments import require_integers, to_axis, to_number, to_shape
from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import advanced_indexing, arrays, casts, memory_order, ufuncs, views
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    FLOAT64,
    INT64,
    Array,
    ArrayView,
    DType,
    LazyArray,
    Scalar,
    Value,
    get_element_count,
    scalar_from_constant,
)
from polyopt.ir import INT, ONE, ZERO, Expr
from polyopt.ir.builder import eq, fold_cast, fold_op, le, logical_and, logical_not, logical_or, lt, ne, select
from polyopt.support.unpatched_modules import np

_MAX_LINEAR_SEARCH_LENGTH = 4
_PROBE_DISTANCE = 8
_UNIT_SPACING = scalar_from_constant(1.0)


def _to_search_table(cx: Builder, value: Value, dtype: DType | None = None) -> ArrayView:
    """Convert `value`, which must be a real 1-D array, to a view, optionally of `dtype`."""
    array = arrays.to_array(cx, value)
    if len(array.shape) != 1 or array.dtype.kind == "c":
        raise LoweringError("a search in anything but a real 1-D array", "use ravel")
    return arrays.to_view(cx, arrays.convert_array(cx, array, dtype or array.dtype))


def _is_sorted_before(a: Expr, b: Expr) -> Expr:
    """Build the test that `a` precedes `b` in NumPy's sort order, in which NaN is last."""
    return logical_or(lt(a, b), logical_and(ne(b, b), eq(a, a))) if a.type.is_float else lt(a, b)


def _emit_binary_search(cx: Builder, length: Expr, goes_right: Callable[[Expr], Expr], start: Expr = ZERO) -> Expr:
    """Emit a binary search for the first index from `start` to `length` at which `goes_right` is false."""
    low, high = cx.create_variable("_low", INT), cx.create_variable("_high", INT)
    cx.emit_assign(low, start)
    cx.emit_assign(high, length)
    with cx.emit_into([]) as body:
        middle = cx.emit_temporary(fold_op("shr", low + high, 1), "_middle")
        right = cx.emit_temporary(goes_right(middle), "_search_right")
        cx.emit_assign(low, select(right, middle + 1, low))
        cx.emit_assign(high, select(right, high, middle))
    cx.emit_statement(ir.While, lt(low, high), tuple(body))
    return low


def _emit_uniform_binary_search(cx: Builder, length: Expr, goes_right: Callable[[Expr], Expr]) -> Expr:
    """Emit a binary search with the probe sequence of `np.searchsorted`, which defines its result if unsorted."""
    base, remaining = cx.create_variable("_base", INT), cx.create_variable("_remaining", INT)
    cx.emit_assign(base, ZERO)
    cx.emit_assign(remaining, length)
    with cx.emit_into([]) as body:
        half = cx.emit_temporary(fold_op("shr", remaining, 1), "_half")
        cx.emit_assign(base, select(goes_right(base + half), base + half, base))
        cx.emit_assign(remaining, remaining - half)
    cx.emit_statement(ir.While, lt(1, remaining), tuple(body))
    return cx.emit_temporary(select(lt(0, length), base + fold_cast(goes_right(base), INT), ZERO), "_index")


def _map_with_statements(cx: Builder, values: Array, dtype: DType, compute: Callable[[Expr], Expr]) -> Value:
    """Apply `compute`, which may emit statements, to each element of `values`."""
    if not values.shape:
        return Scalar(compute(cx.emit_temporary(casts.to_stored_parts(values.get_element(()), values.dtype)[0])), dtype)
    result = cx.allocate_array(values.shape, dtype)
    _compute_elements(cx, values, result, compute)
    return result


def _compute_elements(cx: Builder, values: Array, result: ArrayView, compute: Callable[[Expr], Expr]) -> None:
    with cx.emit_loop_nest(values.shape) as index:
        value = compute(cx.emit_temporary(casts.to_stored_parts(values.get_element(index), values.dtype)[0]))
        arrays.store_element(cx, result.get_lvalues(index), Scalar(value, result.dtype), result.dtype)


@compiles("np.searchsorted", "a.searchsorted()")
def searchsorted(cx: Builder, a: Value, v: Value, side: Value = "left") -> Value:
    if side not in ("left", "right"):
        raise LoweringError("np.searchsorted with this `side`", "use 'left' or 'right'")
    a, keys = arrays.to_array(cx, a), arrays.to_array(cx, v)
    dtype = np.result_type(a.dtype, keys.dtype)
    table = _to_search_table(cx, arrays.convert_array(cx, a, dtype))

    def find_insertion_index(key: Expr) -> Expr:
        def is_before_key(position: Expr) -> Expr:
            entry = table.get_element([position]).real
            return _is_sorted_before(entry, key) if side == "left" else logical_not(_is_sorted_before(key, entry))

        return _emit_uniform_binary_search(cx, table.shape[0], is_before_key)

    return _map_with_statements(cx, arrays.convert_array(cx, keys, dtype), INT64, find_insertion_index)


def _search_near_guess(cx: Builder, points: ArrayView, key: Expr, guess: Expr) -> Expr:
    """Emit the search of `np.interp`. Return 1 plus the index of the interval of `points` that contains `key`.

    The first probes are near the index `guess`. For unsorted `points`, the result depends on the exact probe sequence.
    """
    (count,) = points.shape

    def get_point(index: Expr) -> Expr:
        return points.get_element([index]).real

    def is_below(index: Expr) -> Expr:
        return lt(key, get_point(index))

    middle = cx.emit_temporary(fold_op("max", fold_op("min", guess, count - 3), 1), "_search_hint")
    lower_probe, upper_probe = middle - _PROBE_DISTANCE, middle + _PROBE_DISTANCE
    scanned = count
    for index in map(ir.const, range(_MAX_LINEAR_SEARCH_LENGTH - 1, 0, -1)):
        scanned = select(lt(index, count), select(le(get_point(index), key), scanned, index), count)
    far_start = select(lt(0, lower_probe), select(le(get_point(lower_probe), key), lower_probe, ZERO), ZERO)
    far_stop = select(lt(upper_probe, count - 1), select(is_below(upper_probe), upper_probe, count), count)
    cases = [
        (lt(get_point(count - 1), key), count + 1, count + 1),
        (is_below(ZERO), ZERO, ZERO),
        (le(count, _MAX_LINEAR_SEARCH_LENGTH), scanned, scanned),
        (logical_and(is_below(middle), is_below(middle - 1)), far_start, middle - 1),
        *((is_below(middle + offset), middle + offset, middle + offset) for offset in range(3)),
    ]
    start, stop = middle + 2, far_stop
    for condition, case_start, case_stop in reversed(cases):
        start, stop = select(condition, case_start, start), select(condition, case_stop, stop)
    return _emit_binary_search(cx, stop, lambda index: le(get_point(index), key), start)


def _is_ascending(cx: Builder, points: ArrayView) -> Expr:
    """Build the test that no element of `points` is NaN or less than its predecessor."""
    first = points.get_element([ZERO]).real
    successors, predecessors = (views.slice_axis(points, 0, start, points.shape[0] - 1) for start in (ONE, ZERO))
    return logical_and(
        eq(first, first), reductions.compute_all(cx, ufuncs.apply_ufunc(cx, np.less_equal, predecessors, successors))
    )


@compiles("np.interp")
def interp(cx: Builder, x: Value, xp: Value, fp: Value, left: Value = None, right: Value = None) -> Value:
    """Search independently if `xp` is sorted. Otherwise start each search from the previous result, as NumPy does."""
    keys = arrays.to_array(cx, x)
    if keys.dtype.kind == "c":
        raise LoweringError("np.interp at complex positions", "pass their real parts")
    knots, knot_values = _to_search_table(cx, xp, FLOAT64), _to_search_table(cx, fp, FLOAT64)
    arrays.check_same_shape(cx, knots.shape, knot_values.shape, "fp and xp are not of the same length")
    last = knots.shape[0] - 1
    cx.emit_check(le(0, last), ValueError, "array of sample points is empty")
    ends = ((left, ZERO), (right, last))
    left_value, right_value = (
        cx.capture_value(
            (knot_values.get_element([k]) if v is None else casts.cast_scalar(to_number(cx, v), FLOAT64)).real
        )
        for v, k in ends
    )

    def interpolate_value(key: Expr, upper_index: Expr, is_above: Expr) -> Expr:
        pair = [
            cx.emit_temporary(fold_op("max", fold_op("min", position, last), 0))
            for position in (upper_index - 1, upper_index)
        ]
        (x0, x1), (y0, y1) = (
            [array.get_element([position]).real for position in pair] for array in (knots, knot_values)
        )
        slope = cx.emit_temporary(fold_op("div", y1 - y0, x1 - x0), "_slope")
        forward, backward = slope * (key - x0) + y0, slope * (key - x1) + y1
        between = select(
            eq(forward, forward), forward, select(logical_and(ne(backward, backward), eq(y0, y1)), y0, backward)
        )
        inside = select(is_above, right_value, select(logical_or(eq(key, x0), lt(last, upper_index)), y0, between))
        return select(
            logical_and(ne(key, key), lt(0, last)),
            key,
            select(eq(upper_index, 0), select(eq(key, key), left_value, y0), inside),
        )

    def interpolate_sorted(key: Expr) -> Expr:
        upper_index = _emit_binary_search(
            cx, knots.shape[0], lambda position: le(knots.get_element([position]).real, key)
        )
        return interpolate_value(key, upper_index, lt(knots.get_element([last]).real, key))

    def interpolate_unsorted(key: Expr) -> Expr:
        upper_index = _search_near_guess(cx, knots, key, guess)
        cx.emit_assign(guess, select(eq(key, key), upper_index - 1, guess))
        return interpolate_value(key, upper_index, lt(last + 1, upper_index))

    keys, guess = arrays.convert_array(cx, keys, FLOAT64), cx.create_variable("_search_hint", INT)
    if not keys.shape:
        cx.emit_assign(guess, ZERO)
        return _map_with_statements(cx, keys, FLOAT64, interpolate_unsorted)
    result, is_sorted = (
        cx.allocate_array(keys.shape, FLOAT64),
        cx.emit_temporary(_is_ascending(cx, knots), "_is_sorted"),
    )
    with cx.emit_if(is_sorted):
        _compute_elements(cx, keys, result, interpolate_sorted)
    with cx.emit_if(logical_not(is_sorted)):
        cx.emit_assign(guess, ZERO)
        _compute_elements(cx, keys, result, interpolate_unsorted)
    return result


@compiles("np.argwhere")
def argwhere(cx: Builder, a: Value) -> Value:
    if getattr(a, "shape", None) == ():
        raise LoweringError("np.argwhere of a number", "pass an array")
    return reshape.transpose(cx, concatenate.stack(cx, elementwise.nonzero(cx, a)))


@compiles("np.unravel_index")
def unravel_index(cx: Builder, indices: Value, shape: Value) -> tuple[Value, ...]:
    flat, extents = arrays.materialize_value(cx, arrays.to_operand(cx, indices)), to_shape(cx, shape)
    require_integers(flat)

    def check_bounds(position: Scalar) -> None:
        flat_index = fold_cast(position.real, INT)
        cx.emit_check(
            logical_and(le(0, flat_index), lt(flat_index, get_element_count(extents))),
            ValueError,
            "an index is out of bounds for the shape",
        )

    def compute_coordinate(axis: int) -> Scalar | LazyArray:
        stride, extent = get_element_count(extents[axis + 1 :]), extents[axis]
        return arrays.apply_elementwise(
            cx, (flat,), INT64, lambda i: Scalar(fold_cast(i.real, INT) // stride % extent, INT64)
        )

    arrays.check_all_elements(cx, flat, check_bounds)
    components = tuple(map(compute_coordinate, range(len(extents))))
    lazy_components = [component for component in components if isinstance(component, LazyArray)]
    if len(lazy_components) < 2:
        return components
    order = memory_order.nest_orders(memory_order.get_lazy_order(lazy_components[0]), (ZERO,))
    block = memory_order.with_order(advanced_indexing.interleave(lazy_components), lambda: order)
    return advanced_indexing.split_last_axis(arrays.to_view(cx, block), len(components))


@compiles("np.trapezoid")
def trapezoid(cx: Builder, y: Value, x: Value = None, dx: Value = _UNIT_SPACING, axis: Value | int = -1) -> Value:
    view = arrays.to_view(cx, y)
    rank, axis_index = len(view.shape), to_axis(cx, axis, len(view.shape))
    widths = dx
    if x is not None:
        points = arrays.to_array(cx, x)
        if len(points.shape) not in (1, rank):
            raise LoweringError("np.trapezoid with x and y of different ranks", "broadcast them first")
        widths = arrays.to_view(cx, concatenate.diff(cx, points, 1, 0 if len(points.shape) == 1 else axis))
        trailing_axis_count = rank - axis_index - 1 if len(points.shape) == 1 else 0
        trailing_axes = [views.create_unit_axis(widths)] * trailing_axis_count
        widths = views.derive_view(widths, [*views.get_axes(widths), *trailing_axes])
    length = cx.build_max(view.shape[axis_index] - 1, ZERO)
    sums = ufuncs.apply_ufunc(
        cx, np.add, *(views.slice_axis(view, axis_index, ir.const(start), length) for start in (1, 0))
    )
    areas = ufuncs.apply_ufunc(
        cx, np.divide, ufuncs.apply_ufunc(cx, np.multiply, widths, sums), scalar_from_constant(2.0)
    )
    return reductions.lower_sum(cx, areas, axis_index)
