"""Python's `int / int` is correctly rounded for operands of any magnitude."""

import random

import numpy as np
import pytest
from support import assert_matches_interpreter
from support.lowering import lower_and_verify

import polyopt
from polyopt.ir import Op
from polyopt.ir.traversal import collect_nodes, collect_operands


def quotients(a, b):
    out, thirds = np.empty(len(a)), np.empty(len(a))
    for i in range(len(a)):
        out[i] = int(a[i]) / int(b[i])
        thirds[i] = int(a[i]) / 3
    return out, thirds


def generate_operands():
    rng = random.Random(1)
    corners = [1, -1, 3, 2**53, 2**53 + 1, -(2**53) - 1, 2**54 + 2, 3 * (2**53 + 1), 2**63 - 1, -(2**63)]
    pairs = [(a, b) for a in [0, *corners] for b in corners]
    for max_bits in (20, 63):
        samples = [rng.choice((1, -1)) * (rng.getrandbits(rng.randint(1, max_bits)) or 1) for _ in range(4000)]
        pairs += zip(samples[::2], samples[1::2], strict=True)
    return np.array(pairs).T.copy()


def test_vectorized_division_rounds_once():
    kernel, (a, b) = polyopt.jit(quotients, allow_python=False), generate_operands()
    assert_matches_interpreter(kernel, a, b, exact=True)
    assert "po_ratio_i64v" in kernel.program(a, b).optimize().source()
    assert isinstance(assert_matches_interpreter(kernel, b, a), ZeroDivisionError)


def test_division_stays_exact_as_arguments_grow():
    kernel = polyopt.jit(lambda a, b: (a / b, a / (2**53 + 1), a / 2**64), allow_python=False)
    for a, b in [(7, 2), *generate_operands().T[:110].tolist(), (2**62 + 1, 0)]:
        assert_matches_interpreter(kernel, a, b, exact=True)


@pytest.mark.parametrize("value", ["i / n", "(i * i + 1) / n", "int(a[i]) / 2**63", "(int(a[i]) & 255) / 255"])
def test_exactly_representable_operands_are_divided_as_floats(value):
    text = f"def f(a, out, n):\n for i in range(len(a)):\n  out[i] = {value}"
    body = lower_and_verify(text, np.arange(9), np.zeros(9), 9).function.body
    assert "ratio" not in {node.name for node in collect_nodes(*collect_operands(body)) if isinstance(node, Op)}
