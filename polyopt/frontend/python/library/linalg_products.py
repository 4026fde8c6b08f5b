"""Matrix and tensor products."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from polyopt.frontend.python.library import concatenate, elementwise, reductions, reshape
from polyopt.frontend.python.library.arguments import to_axes, to_flag, to_int, unpack_output, write_output
from polyopt.frontend.python.library.reductions import ReductionAccumulator, create_constant
from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import arrays, casts, sequences, ufunc_scalar, ufuncs, views
from polyopt.frontend.python.semantics import memory_order as memory_order_module
from polyopt.frontend.python.semantics.python_numbers import call_at_compile_time
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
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
    Value,
    get_element_count,
    is_python_scalar,
    to_python_int,
)
from polyopt.ir import INT, ONE, ZERO, Const, Expr, Var, const
from polyopt.ir.builder import eq, le, logical_and, lt
from polyopt.support.unpatched_modules import math, np

Labels = Sequence[Hashable]
_ASSUMED_EXTENT = 100
_MAX_SMALL_EXTENT = 16
_MAX_SYMMETRIC_ASPECT_RATIO = 4


class ContractionOperand(NamedTuple):
    """An array with an einsum label for each axis."""

    array: Array
    labels: Labels
    """Axes with the same label share one loop index."""


def emit_contraction(
    cx: Builder,
    factors: Sequence[ContractionOperand],
    output_labels: Labels,
    dtype: DType | None = None,
    memory_order: Callable[[], Order] | None = None,
) -> Scalar | Array:
    """Emit the product of `factors`, summed over the labels that are not in `output_labels`.

    Axes with the same label must have equal extents.
    """
    dtype = dtype or np.result_type(*(factor.array.dtype for factor in factors))
    extents: dict[Hashable, Expr] = {}
    for array, labels in factors:
        for label, extent in zip(labels, array.shape, strict=True):
            arrays.check_same_extent(
                cx,
                extents.setdefault(label, extent),
                extent,
                "shape mismatch: the contracted axes have different lengths",
            )
    order = [*output_labels, *(label for label in extents if label not in output_labels)]
    reuse_flags = [any(extents[label] is not ONE for label in order if label not in labels) for _, labels in factors]
    sources = [arrays.convert_array(cx, factor.array, dtype) for factor in factors]
    sources = [
        arrays.to_view(cx, source) if is_reused else source
        for source, is_reused in zip(sources, reuse_flags, strict=True)
    ]

    def compute_term(index: Index) -> Scalar:
        result, *others = (
            source.get_element([index[order.index(label)] for label in factor.labels])
            for source, factor in zip(sources, factors, strict=True)
        )
        for other in others:
            result = ufunc_scalar.compute_element(cx, "multiply", (result, other), dtype)
        return result

    shape = tuple(extents[label] for label in order)
    if len(order) == len(output_labels):
        return LazyArray(dtype, shape, compute_term, memory_order) if shape else compute_term(())
    accumulator = ReductionAccumulator(
        cx, shape[: len(output_labels)], create_constant(0, dtype), "_product", memory_order
    )
    if len(output_labels) == 2 and _is_triangular_form_profitable(cx, shape) and _is_symmetric(sources, factors, order):
        _emit_symmetric_contraction(cx, accumulator, shape, compute_term)
        return accumulator.result
    with cx.emit_loop_nest(shape) as index:
        accumulator.emit_update(index[: len(output_labels)], "add", compute_term(index))
    return accumulator.result


def _is_triangular_form_profitable(cx: Builder, shape: Shape) -> bool:
    """Return whether computing one triangle of a symmetric result and copying it to the other is profitable.

    It is when the reduction is long relative to the row count. Only ratios of size hints generalize to later calls.
    """
    row_count, column_count, *reduced_extents = shape
    is_small = isinstance(row_count, Const) and row_count.value <= _MAX_SMALL_EXTENT
    estimated_rows, reduction_size = (
        cx.facts.evaluate_hint(extent) or _ASSUMED_EXTENT for extent in (row_count, get_element_count(reduced_extents))
    )
    return row_count is column_count and not is_small and estimated_rows <= _MAX_SYMMETRIC_ASPECT_RATIO * reduction_size


def _is_symmetric(sources: Sequence[Array], factors: Sequence[ContractionOperand], order: Labels) -> bool:
    """Return whether swapping the first two labels of `order` only swaps the operands, as in `A @ A.T`."""
    if len(sources) != 2 or not all(isinstance(source, ArrayView) for source in sources):
        return False
    index_vars = [Var(f"axis'{axis}", INT) for axis in range(len(order))]
    first, second = (
        source.get_element([index[order.index(label)] for label in factor.labels]).parts
        for source, factor, index in zip(
            sources, factors, (index_vars, [index_vars[1], index_vars[0], *index_vars[2:]]), strict=True
        )
    )
    return first == second


def _emit_symmetric_contraction(
    cx: Builder, accumulator: ReductionAccumulator, shape: Shape, compute_term: Callable[[Index], Scalar]
) -> None:
    """Compute the lower triangle of the result in `accumulator`, and copy it to the upper triangle."""
    with (
        cx.emit_loop(ZERO, shape[0], "_i") as i,
        cx.emit_loop(ZERO, i + 1, "_j") as j,
        cx.emit_loop_nest(shape[2:]) as reduction_index,
    ):
        accumulator.emit_update((i, j), "add", compute_term((i, j, *reduction_index)))
    with cx.emit_loop(ZERO, shape[0], "_i") as i, cx.emit_loop(i + 1, shape[0], "_j") as j:
        arrays.store_element(
            cx, accumulator.get_lvalues((i, j)), accumulator.result.get_element((j, i)), accumulator.dtype
        )


@compiles("np.matmul")
def matmul(cx: Builder, x1: Value, x2: Value, /, out: Value = None) -> Operand:
    a, b = arrays.to_array(cx, x1), arrays.to_array(cx, x2)
    if not (a.shape and b.shape):
        are_python_numbers = all(is_python_scalar(x) for x in (x1, x2))
        cx.emit_raise(
            TypeError if are_python_numbers else ValueError, "matmul: an operand does not have enough dimensions"
        )
    batch = arrays.broadcast_shapes(cx, a.shape[:-2], b.shape[:-2])
    rows = ["i"] if len(a.shape) > 1 else []
    columns = ["j"] if len(b.shape) > 1 else []
    factors = []
    for array, core in ((a, [*rows, "k"]), (b, ["k", *columns])):
        batch_rank = len(array.shape) - len(core)
        broadcast_array = arrays.broadcast_operand(
            cx, array, (*batch[len(batch) - batch_rank :], *array.shape[batch_rank:])
        )
        factors.append(
            ContractionOperand(
                arrays.to_array(cx, broadcast_array), [*range(len(batch) - batch_rank, len(batch)), *core]
            )
        )
    output_labels, out = [*range(len(batch)), *rows, *columns], unpack_output(out)

    def compute_order() -> Order:
        """Place the core axes innermost, in C order."""
        batch_order = _compute_label_order(cx, factors, range(len(batch)))
        return memory_order_module.nest_orders(
            batch_order, memory_order_module.get_c_order(len(output_labels) - len(batch))
        )

    return _write_product_output(
        cx, emit_contraction(cx, factors, output_labels, None, compute_order if len(batch) > 1 else None), out
    )


def _compute_label_order(cx: Builder, factors: Sequence[ContractionOperand], labels: Labels) -> Order:
    """Return the memory order of an `np.nditer` output over the axes of `factors` that have `labels`."""
    operands = []
    for array, operand_labels in factors:
        distinct_labels = list(dict.fromkeys(operand_labels))
        if len(distinct_labels) < len(operand_labels):
            array = _relabel_axes(arrays.to_view(cx, array), operand_labels, distinct_labels)
        axes = [distinct_labels.index(label) if label in distinct_labels else None for label in labels]
        operands.append(memory_order_module.map_axes(array, axes))
    return memory_order_module.compute_iterator_order(cx, operands, len(labels))


def _write_product_output(cx: Builder, result: Scalar | Array, out: Value) -> Operand:
    """Store `result` in `out`. Reject an `out` of another shape, to which NumPy would broadcast some axes."""
    if isinstance(out, ArrayView | LazyArray):
        is_same_rank = len(out.shape) == len(result.shape)
        differs = is_same_rank and any(a is ONE and b is not ONE for a, b in zip(result.shape, out.shape, strict=True))
        if differs or not is_same_rank:
            raise LoweringError("a product whose output has another shape", "assign the result instead")
    return write_output(cx, result, out)


def _contract_axes(
    cx: Builder, a: Array, b: Array, left_axes: Sequence[int], right_axes: Sequence[int]
) -> Scalar | Array:
    """Contract `left_axes` of `a` with `right_axes` of `b`. The result has the other axes of `a`, then of `b`."""
    left_labels = list(range(len(a.shape)))
    right_labels = [
        left_axes[right_axes.index(axis)] if axis in right_axes else len(left_labels) + axis
        for axis in range(len(b.shape))
    ]
    return emit_contraction(
        cx,
        [ContractionOperand(a, left_labels), ContractionOperand(b, right_labels)],
        [label for label in left_labels + right_labels if label not in left_axes],
    )


@compiles("np.dot")
def dot(cx: Builder, a: Value, b: Value, out: Value = None) -> Value:
    a, b = arrays.to_array(cx, a), arrays.to_array(cx, b)
    if not (a.shape and b.shape):
        if out is not None:
            raise LoweringError("np.dot of a number with out=", "use np.multiply")
        return _scale_array(cx, a, b)
    result = _contract_axes(cx, a, b, [len(a.shape) - 1], [max(len(b.shape) - 2, 0)])
    if out is None:
        return result
    target = ufuncs.to_output_view(cx, out)
    has_result_type = (target.dtype, len(target.shape)) == (result.dtype, len(result.shape))
    if not has_result_type or not views.has_layout(cx, target, is_fortran=False):
        cx.emit_raise(
            ValueError, "output array is not acceptable (must have the right datatype, rank, and be a C-Array)"
        )
    written = write_output(cx, result, target)
    return written if target.shape else result


@compiles("a.dot()")
def dot_method(cx: Builder, a: Value, b: Value, /, out: Value = None) -> Value:
    return dot(cx, a, b, out)


def _scale_array(cx: Builder, a: Array, b: Array) -> Value:
    """Lower `np.dot` with a 0-D operand. BLAS returns C order; other dtypes and ranks use `np.multiply`."""
    result = ufuncs.apply_ufunc(cx, np.multiply, a, b)
    uses_blas = result.dtype.kind in "fc" and len(result.shape) <= 2
    return memory_order_module.with_order(result, None) if uses_blas and isinstance(result, LazyArray) else result


@compiles("np.inner")
def inner(cx: Builder, a: Value, b: Value, /) -> Value:
    a, b = arrays.to_array(cx, a), arrays.to_array(cx, b)
    if not (a.shape and b.shape):
        return _scale_array(cx, a, b)
    return _contract_axes(cx, a, b, [len(a.shape) - 1], [len(b.shape) - 1])


@compiles("np.vdot")
def vdot(cx: Builder, a: Value, b: Value, /) -> Value:
    a, b = arrays.to_array(cx, elementwise.conjugate(cx, arrays.to_array(cx, a))), arrays.to_array(cx, b)
    if len(a.shape) != len(b.shape) or not all(
        cx.facts.try_assume(eq(*pair)) for pair in zip(a.shape, b.shape, strict=True)
    ):
        a, b = views.flatten_for_reading(cx, a), views.flatten_for_reading(cx, b)
    return _contract_axes(cx, a, b, range(len(a.shape)), range(len(a.shape)))


@compiles("np.vecdot", "np.linalg.vecdot")
def vecdot(cx: Builder, x1: Value, x2: Value, /) -> Value:
    a, b = arrays.to_array(cx, x1), arrays.to_array(cx, x2)
    arrays.check_same_shape(
        cx,
        a.shape[-1:] or (),
        b.shape[-1:] if a.shape else (ONE,),
        "shape mismatch: the vectors have different lengths",
    )
    terms = ufuncs.apply_ufunc(cx, np.multiply, arrays.to_operand(cx, elementwise.conjugate(cx, a)), b)
    if isinstance(terms, Scalar):
        cx.emit_raise(ValueError, "vecdot: an operand does not have enough dimensions")
    batch_axes = range(len(terms.shape) - 1)

    def compute_order() -> Order:
        operands = [
            memory_order_module.map_axes(arrays.to_array(cx, arrays.broadcast_operand(cx, x, terms.shape)), batch_axes)
            for x in (a, b)
        ]
        return memory_order_module.nest_orders(
            memory_order_module.compute_iterator_order(cx, operands, len(batch_axes)), (ZERO,)
        )

    return reductions.lower_sum(
        cx, memory_order_module.with_order(terms, compute_order if len(batch_axes) > 1 else None), -1, terms.dtype
    )


@compiles("np.outer")
def outer(cx: Builder, a: Value, b: Value, out: Value = None) -> Value:
    a, b = (views.flatten_for_reading(cx, arrays.to_array(cx, x)) for x in (a, b))
    return write_output(cx, _contract_axes(cx, a, b, [], []), unpack_output(out), broadcasts=True)


@compiles("np.tensordot")
def tensordot(cx: Builder, a: Value, b: Value, axes: Value | int = 2) -> Value:
    a, b = arrays.to_array(cx, a), arrays.to_array(cx, b)
    if isinstance(axes, int | Scalar):
        count = to_int(cx, axes, "a number of axes")
        axes = tuple(map(to_python_int, range(-count, 0))), tuple(map(to_python_int, range(count)))
    left, right = (
        to_axes(cx, raw_axes, len(x.shape))
        for raw_axes, x in zip(sequences.unpack_items(cx, axes, 2), (a, b), strict=True)
    )
    if len(left) != len(right):
        cx.emit_raise(ValueError, "shape-mismatch for sum")
    return arrays.to_array(cx, _contract_axes(cx, a, b, left, right))


@compiles("np.einsum")
def einsum(
    cx: Builder, subscripts: Value, /, *operands: Value, out: Value = None, optimize: Value | bool = False
) -> Value:
    """Contract more than two `operands` pairwise, greedily selecting the pair with the lowest cost."""
    if not isinstance(subscripts, str):
        raise LoweringError("np.einsum with lists of axes", 'write the subscripts as a string, such as "ij,jk->ik"')
    optimize = optimize if isinstance(optimize, str) and optimize in ("greedy", "optimal") else to_flag(cx, optimize)
    input_arrays, is_optimized = [arrays.to_array(cx, operand) for operand in operands], optimize is not False
    call_at_compile_time(cx, np.einsum, subscripts, *(np.zeros((1,) * len(array.shape)) for array in input_arrays))
    inputs, output_labels = _parse_einsum_subscripts(subscripts, [len(array.shape) for array in input_arrays])
    extents: dict[Hashable, Expr] = {}
    for array, labels in zip(input_arrays, inputs, strict=True):
        for label, extent in zip(labels, array.shape, strict=True):
            (extents[label],) = arrays.broadcast_shapes(cx, (extents.get(label, ONE),), (extent,))
    broadcast_arrays = (
        arrays.broadcast_operand(cx, array, tuple(extents[k] for k in labels))
        for array, labels in zip(input_arrays, inputs, strict=True)
    )
    factors = [
        ContractionOperand(arrays.to_array(cx, array), labels)
        for array, labels in zip(broadcast_arrays, inputs, strict=True)
    ]
    if len(input_arrays) == 1 and set(output_labels) == set(inputs[0]) and output_labels and out is None:
        return _relabel_axes(arrays.to_view(cx, input_arrays[0]), inputs[0], output_labels)
    dtype = _resolve_einsum_dtype(cx, input_arrays, out, is_optimized)
    if out is not None or len(output_labels) < 2:
        memory_order = None
    elif is_optimized and len(input_arrays) > 1:
        memory_order = partial(_probe_einsum_order, cx, subscripts, optimize, input_arrays)
    else:
        memory_order = partial(_compute_einsum_order, cx, factors, output_labels)
    sizes = {label: cx.facts.evaluate_hint(extent) or _ASSUMED_EXTENT for label, extent in extents.items()}
    while len(factors) > 2:
        pair = min(
            combinations(range(len(factors)), 2),
            key=lambda pair: _estimate_pair_cost([factors[k] for k in pair], sizes),
        )
        pair_factors, factors = [factors[k] for k in pair], [f for k, f in enumerate(factors) if k not in pair]
        live_labels = {*output_labels, *(label for factor in factors for label in factor.labels)}
        labels = list(
            dict.fromkeys(label for factor in pair_factors for label in factor.labels if label in live_labels)
        )
        factors.append(
            ContractionOperand(arrays.to_array(cx, emit_contraction(cx, pair_factors, labels, dtype)), labels)
        )
    result = emit_contraction(cx, factors, output_labels, dtype, memory_order)
    if is_optimized and not output_labels:  # Some optimized contractions return a 0-D array instead of a scalar.
        sample = np.einsum(
            subscripts, *(np.zeros((2,) * len(array.shape)) for array in input_arrays), optimize=optimize
        )
        result = arrays.to_array(cx, result) if isinstance(sample, np.ndarray) else result
    return _write_product_output(cx, result, out)


def _resolve_einsum_dtype(cx: Builder, operands: Sequence[Array], out: Value, is_optimized: bool) -> DType:
    """Return the result dtype of `np.einsum`.

    `out` participates in type promotion. If `is_optimized` is true, NumPy promotes each pair of `operands` separately.
    """
    dtypes = [array.dtype for array in (*operands, *([] if out is None else [ufuncs.to_output_view(cx, out)]))]
    if (
        is_optimized
        and len(set(dtypes)) > 1
        and (out is not None or any(operand_dtype.kind in "biu" for operand_dtype in dtypes))
    ):
        raise LoweringError("np.einsum with optimize and different dtypes", "convert the operands to one dtype")
    dtype = np.result_type(*dtypes)
    if out is not None and dtype != dtypes[-1]:
        cx.emit_raise(TypeError, f"cannot cast {dtype} to the output's {dtypes[-1]} according to the rule 'safe'")
    return dtype


def _compute_einsum_order(cx: Builder, factors: Sequence[ContractionOperand], output_labels: Labels) -> Order:
    """Return the result's memory order. NumPy iterates over `output_labels`, then the summed labels alphabetically."""
    summed = sorted({label for factor in factors for label in factor.labels} - set(output_labels), key=str)
    return _compute_label_order(cx, factors, [*output_labels, *summed])[: len(output_labels)]


def _probe_einsum_order(cx: Builder, subscripts: str, optimize: bool | str, operands: Sequence[Array]) -> Order:
    """Return the memory order of an optimized `np.einsum`, by calling it on small arrays ordered like `operands`.

    The contraction path of more than two operands depends on their extents, which are therefore guarded.
    """

    def get_extent(extent: Expr) -> int:
        if len(operands) > 2:
            return cx.resolve_constant(extent, "an extent of np.einsum with optimize and more than two operands")
        return 1 if cx.facts.decide_condition(lt(1, extent)) is False else 2

    operand_shapes = [[get_extent(extent) for extent in array.shape] for array in operands]
    path, _ = np.einsum_path(subscripts, *(np.broadcast_to(0.0, shape) for shape in operand_shapes), optimize=optimize)
    extents = sorted({1, *(extent for shape in operand_shapes for extent in shape)} - {0})
    samples = []
    for array, shape in zip(operands, operand_shapes, strict=True):
        permutation = memory_order_module.get_permutation(array.shape, memory_order_module.get_storage_order(cx, array))
        if permutation is None:
            raise LoweringError("np.einsum with optimize of an array whose order depends on data", "omit `optimize`")
        sample = np.zeros([extents.index(max(shape[axis], 1)) + 1 for axis in permutation])
        samples.append(sample.transpose(np.argsort(permutation).tolist()))
    return tuple(const(-stride) for stride in np.einsum(subscripts, *samples, optimize=path).strides)


def _estimate_pair_cost(factors: Sequence[ContractionOperand], sizes: Mapping[Hashable, float]) -> tuple[bool, float]:
    """Return a sort key for contracting two `factors`. Pairs without a shared label (outer products) sort last."""
    a, b = (set(factor.labels) for factor in factors)
    return a.isdisjoint(b), math.prod(sizes[label] for label in a | b)


def _parse_einsum_subscripts(subscripts: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """Return the input and output labels of `subscripts`, which must be valid.

    The axes of `...` are labeled from the right: -1, -2, and so on.
    """
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    ellipsis_ranks = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]

    def parse_term(term: str, count: int) -> Labels:
        before, _, after = term.partition("...")
        return [*before, *range(-count, 0), *after]

    unique_letters = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return list(map(parse_term, terms, ellipsis_ranks, strict=True)), parse_term(
        right if arrow else f"...{unique_letters}", max(ellipsis_ranks)
    )


def _relabel_axes(view: ArrayView, labels: Labels, output_labels: Labels) -> ArrayView:
    """Transpose `view` from `labels` to `output_labels`, taking the diagonal of axes that share a label."""
    axes = []
    for label in output_labels:
        label_axes = [axis for axis, other in enumerate(labels) if other == label]
        steps = zip(*(view.steps[axis] for axis in label_axes), strict=True)
        axes.append((view.shape[label_axes[0]], tuple(sum(step[1:], step[0]) for step in steps)))
    return views.derive_view(view, axes)


@compiles("np.trace", "a.trace()")
def trace(cx: Builder, a: Value, offset: Value | int = 0, axis1: Value | int = 0, axis2: Value | int = 1) -> Value:
    return reductions.lower_sum(cx, reshape.diagonal(cx, a, offset, axis1, axis2), -1)


@compiles("np.cross")
def cross(cx: Builder, a: Value, b: Value) -> Value:
    a, b = arrays.to_view(cx, a), arrays.to_view(cx, b)
    if not all(x.shape and cx.facts.try_assume(eq(x.shape[-1], 3), required=True) for x in (a, b)):
        raise LoweringError("np.cross of vectors that do not have 3 components", "write out the components")

    def multiply_components(i: int, j: int) -> Operand:
        parts = (views.slice_axis(x, len(x.shape) - 1, const(k % 3), ONE) for x, k in ((a, i), (b, j)))
        return ufuncs.apply_ufunc(cx, np.multiply, *parts)

    components = tuple(
        ufuncs.apply_ufunc(cx, np.subtract, multiply_components(k + 1, k + 2), multiply_components(k + 2, k + 1))
        for k in range(3)
    )
    return concatenate.concatenate(
        cx, tuple(memory_order_module.with_order(arrays.to_array(cx, component), None) for component in components), -1
    )


@compiles("np.kron")
def kron(cx: Builder, a: Value, b: Value) -> Value:
    a, b = arrays.to_array(cx, a), arrays.to_array(cx, b)
    if len(a.shape) != len(b.shape):
        raise LoweringError("np.kron of arrays of different ranks", "give them the same number of axes")
    if not (rank := len(a.shape)):
        return ufuncs.apply_ufunc(cx, np.multiply, a, b)
    factors = [ContractionOperand(a, range(0, 2 * rank, 2)), ContractionOperand(b, range(1, 2 * rank, 2))]
    memory_order = partial(_compute_label_order, cx, factors, range(2 * rank))
    blocks = arrays.to_array(cx, emit_contraction(cx, factors, range(2 * rank), None, memory_order))
    return views.reshape_array(cx, blocks, tuple(x * y for x, y in zip(a.shape, b.shape, strict=True)))


def _emit_convolution(cx: Builder, a: Value, v: Value, mode: Value, *, is_correlation: bool) -> Value:
    """Emit `np.convolve` or `np.correlate`, with the shorter of `a` and `v` as the filter.

    The zero padding is implicit: out-of-range terms are skipped, never multiplied.
    """
    if is_correlation and not all(reshape.get_shape(cx, x) for x in (a, v)):
        cx.emit_raise(ValueError, "object of too small depth for desired array")
    signal, taps = (arrays.to_view(cx, reshape.atleast_1d(cx, x)) for x in (a, v))
    if not isinstance(mode, str) or mode not in ("full", "same", "valid"):
        raise LoweringError("a convolution with this `mode`", "use 'full', 'same' or 'valid'")
    if len(signal.shape) + len(taps.shape) > 2:
        cx.emit_raise(ValueError, "object too deep for desired array")
    (n,), (m,) = signal.shape, taps.shape
    cx.emit_check(le(1, n), ValueError, "the first operand cannot be empty")
    cx.emit_check(le(1, m), ValueError, "the second operand cannot be empty")
    if (in_order := cx.facts.decide_condition(le(m, n), required=True)) is None:
        raise LoweringError("a convolution of operands whose lengths depend on data", "write it as two loops")
    taps = arrays.to_view(cx, elementwise.conjugate(cx, reshape.flip(cx, taps))) if is_correlation else taps
    if not in_order:
        signal, taps, n, m = taps, signal, m, n
    center = m // 2 if is_correlation and not in_order else (m - 1) // 2
    first, count = {"full": (const(0), n + m - 1), "same": (center, n), "valid": (m - 1, n - m + 1)}[mode]
    dtype = np.result_type(signal.dtype, taps.dtype)
    accumulator = ReductionAccumulator(cx, (count,), create_constant(0, dtype), "_convolution")
    with cx.emit_loop_nest((count, m)) as (i, k):
        signal_index = first + i - k
        with cx.emit_if(
            logical_and(*(test for test in (le(0, signal_index), lt(signal_index, n)) if not cx.facts.can_prove(test)))
        ):
            pair = (
                casts.cast_scalar(signal.get_element([signal_index]), dtype),
                casts.cast_scalar(taps.get_element([k]), dtype),
            )
            accumulator.emit_update([i], "add", ufunc_scalar.compute_element(cx, "multiply", pair, dtype))
    return accumulator.result


@compiles("np.convolve")
def convolve(cx: Builder, a: Value, v: Value, mode: Value = "full") -> Value:
    return _emit_convolution(cx, a, v, mode, is_correlation=False)


@compiles("np.correlate")
def correlate(cx: Builder, a: Value, v: Value, mode: Value = "valid") -> Value:
    return _emit_convolution(cx, a, v, mode, is_correlation=True)
