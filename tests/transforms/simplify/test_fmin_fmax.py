"""`fmax` and `fmin` updates become reductions where the accumulator cannot be NaN."""

import pytest
from support.small_ir import A, N, i, make_loop, x

from polyopt.ir import Assign, Function, op
from polyopt.transforms.simplify.fmin_fmax import convert_fmin_fmax_reductions


@pytest.mark.covers_pass("c_fmin_fmax")
def test_update_of_a_parameter_becomes_a_reduction_under_a_nan_guard():
    function = convert_fmin_fmax_reductions(Function("f", (N, A, x), (make_loop(Assign(x, op("fmax", A[i], x))),)))
    assert function.body == (make_loop(Assign(x, op("max", x, A[i]))),)
    assert function.guards == (op("not", op("isnan", x)),)


def test_accumulator_that_starts_as_an_element_is_unchanged():
    function = Function("f", (N, A), (Assign(x, A[0]), make_loop(Assign(x, op("fmin", x, A[i])))))
    assert convert_fmin_fmax_reductions(function) == function
