"""Scalar replacement of arrays that have only constant subscripts."""

from support.small_ir import A, B, C, i, x, y

from polyopt.ir import Alloc, Assign, Declare
from polyopt.transforms.scalar_replacement import find_constant_elements, replace_with_scalars

BLOCK = (Alloc(B), Alloc(C), Assign(B[0], A[i]), Assign(B[1], B[0]), Assign(C[0], B[1]), Assign(A[i], C[i]))


def test_array_with_a_variable_subscript_is_not_a_candidate():
    assert find_constant_elements(BLOCK, [B, C]) == {B: [B[0], B[1]]}


def test_scalars_replace_the_elements_and_the_allocation():
    expected = (Declare(x), Declare(y), Alloc(C), Assign(x, A[i]), Assign(y, x), Assign(C[0], y), Assign(A[i], C[i]))
    assert replace_with_scalars(BLOCK, {B[0]: x, B[1]: y}, Declare) == expected
