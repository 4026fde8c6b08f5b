"""Matrix factorizations."""

from polyopt.frontend.python.library.registry import compiles
from polyopt.frontend.python.semantics import arrays
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import ArrayView, Value
from polyopt.ir import F64, ZERO, cast, const, op
from polyopt.support.unpatched_modules import np


@compiles("np.linalg.cholesky")
def cholesky(cx: Builder, a: Value, /) -> ArrayView:
    """Emit the Cholesky-Banachiewicz algorithm. Like NumPy, read only the lower triangle and compute in float64."""
    matrix, double = arrays.to_array(cx, a), np.dtype(np.float64)
    if len(matrix.shape) != 2 or matrix.dtype.kind != "f":
        raise LoweringError(
            "np.linalg.cholesky of anything but one float matrix", "call it outside the compiled function"
        )
    arrays.check_same_extent(cx, *matrix.shape, "Last 2 dimensions of the array must be square", np.linalg.LinAlgError)
    n, source = matrix.shape[0], arrays.to_view(cx, matrix)
    factor, pivots = cx.allocate_array((n, n), double, "_factor"), cx.allocate_array((n,), double, "_pivots").buffer
    lower_triangle = factor.buffer
    with cx.emit_loop(ZERO, n, "_i") as row:
        with cx.emit_loop(ZERO, row + 1, "_j") as column:
            cx.emit_assign(lower_triangle[row, column], cast(source.get_lvalues((row, column))[0], F64))
        with cx.emit_loop(row + 1, n, "_j") as column:
            cx.emit_assign(lower_triangle[row, column], const(0, F64))
    with cx.emit_loop(ZERO, n, "_i") as row, cx.emit_loop(ZERO, row + 1, "_j") as column:
        element = lower_triangle[row, column]
        with cx.emit_loop(ZERO, column, "_k") as k:
            cx.emit_assign(
                element, element - lower_triangle[row, k] * lower_triangle[column, k], allow_reassociation=True
            )
        with cx.emit_if(op("lt", column, row)):
            cx.emit_assign(element, op("div", element, lower_triangle[column, column]))
        with cx.emit_if(op("eq", column, row)):
            cx.emit_assign(pivots[row], element)
            cx.emit_assign(element, op("sqrt", element))
    with cx.emit_loop(ZERO, n, "_i") as row:
        cx.emit_check(op("not", op("le", pivots[row], 0)), np.linalg.LinAlgError, "Matrix is not positive definite")
    return factor if matrix.dtype == double else arrays.copy_array(cx, arrays.convert_array(cx, factor, matrix.dtype))
