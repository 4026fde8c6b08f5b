"""The semantics of Python numbers where they differ from NumPy's."""

import itertools
import math
import math.integer

import numpy as np
import pytest
from support.lowering import assert_lowering_matches, wrap_in_function

EDGE_VALUES = [0.0, -0.0, 1.5, -2.0, 1e200, 5e-324, math.inf, -math.inf, math.nan]
COMPLEX = [complex(*parts) for parts in itertools.product([0.0, -2.0, 1e200, 5e-324, math.inf, math.nan], repeat=2)]


def create_complex_kernel_source(expression):
    """Return a kernel for `expression`. Its operands are loaded from arrays, so one variant handles all values."""
    return f"def f(a, b):\n z, w = a[0].item(), b[0].item()\n r = {expression}\n return r.real, r.imag"


def create_argument_pairs(left_values, right_values):
    return [(np.array([a]), np.array([b])) for a in left_values for b in right_values]


@pytest.mark.parametrize("expression", ["z + w", "w - z", "z - w", "w * z", "z / w", "z * b[0]"])
def test_a_real_operand_gets_no_imaginary_part(expression):
    assert_lowering_matches(
        create_complex_kernel_source(expression), *create_argument_pairs(COMPLEX[::2], EDGE_VALUES), exact=True
    )


@pytest.mark.parametrize("expression", ["z * w", "z * z", "z / w", "z.real / w"])
def test_complex_products_and_quotients_keep_infinities(expression):
    assert_lowering_matches(create_complex_kernel_source(expression), *create_argument_pairs(COMPLEX, COMPLEX))


@pytest.mark.parametrize("expression", ["z**2", "z**4", "z**-2"])
def test_complex_powers_raise_on_overflow(expression):
    results = assert_lowering_matches(create_complex_kernel_source(expression), *create_argument_pairs(COMPLEX, [0]))
    assert any(isinstance(result, ArithmeticError) for result in results)


def test_zero_to_a_negative_or_complex_power_raises():
    results = assert_lowering_matches(
        create_complex_kernel_source("z**w"), *create_argument_pairs([0j, 2 + 1j], [0j, 1j, -1 + 0j, 2.5 + 0j])
    )
    assert sum(isinstance(result, ZeroDivisionError) for result in results) == 2


@pytest.mark.parametrize(
    "expression",
    [
        "sum(float(e) for e in a)", "sum([complex(e, -e) for e in a]).imag", "sum((x, 1.0, -x))", "sum((1, x, 1, -x))",
        "sum((1.0, -x), x)", "sum((x, 1.0, -x, a[1] * 0))", "sum((x, 1.0, -x, 1j)).real", "sum(e for e in (x, 1, -x))",
    ],
)  # fmt: skip
def test_sum_compensates_rounding_errors(expression):
    calls = [(np.array([x, 1.0, -x]), x) for x in (1e100, math.inf)]
    assert abs(assert_lowering_matches(f"def f(a, x): return {expression}", *calls, exact=True)[0]) >= 1


@pytest.mark.parametrize(
    "expression",
    [
        "math.fma(x, y, 1.0)", "math.fma(x, 2.0, y)", "math.fmax(x, y) + 0.0, math.fmin(x, y) + 0.0", "math.signbit(x)",
        "math.isnormal(x), math.issubnormal(y)", "math.isclose(x, y), math.isclose(x, y, rel_tol=2, abs_tol=1e-9)",
    ],
)  # fmt: skip
def test_math_functions_match_the_interpreter_on_edge_values(expression):
    assert_lowering_matches(
        f"def f(a, b):\n x, y = float(a[0]), float(b[0])\n return {expression}",
        *create_argument_pairs(EDGE_VALUES, EDGE_VALUES),
        exact=True,
    )


def test_integer_math_functions_match_the_interpreter():
    text = "math.lcm(n * 4, k), math.lcm(zero, zero), math.perm(5, n), integer.gcd(n, 6), integer.isqrt(big)"
    (result,) = assert_lowering_matches(wrap_in_function(text), namespace={"integer": math.integer})
    assert result == (12, 0, 60, 3, 2**31)


def test_complex_modulus_raises_on_overflow():
    results = assert_lowering_matches(
        "def f(a, b): return abs(complex(a[0], b[0]))", *create_argument_pairs(*[[*EDGE_VALUES, -1.5e308]] * 2)
    )
    assert isinstance(results[-1], OverflowError)
