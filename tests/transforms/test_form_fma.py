"""Fused multiply-add formation."""

import pytest
from support.small_ir import A, B, i, x

from polyopt.ir import Assign, op
from polyopt.transforms.form_fma import form_fma


@pytest.mark.covers_pass("form_fma")
def test_product_and_sum_are_fused_except_in_strict_mode():
    block = (Assign(B[i], A[i] * x + B[i]),)
    assert form_fma(block, "fast") == (Assign(B[i], op("muladd", A[i], x, B[i])),)
    assert form_fma(block, "strict") == block
