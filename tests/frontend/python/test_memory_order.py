"""New arrays have NumPy's memory order, which decides whether a reshape is a view or a copy."""

import random

import numpy as np
import pytest
from evaluation import compare_with_interpreter
from library_calls import create_array
from support import assert_matches_interpreter
from support.lowering import (
    assert_lowering_matches,
    count_statements_of_type,
    create_kernel_from_source,
    lower_and_verify,
)

import polyopt
from polyopt import ir
from polyopt.ir.traversal import walk_statements

EXPRESSIONS = [
    "a + b", "a[:, :1] * b[0]", "a.T * b.T + 1", "np.where(a > 0, b, a[:1])", "np.clip(a[:, :1], b[:1], b)",
    "a.copy(), a.copy('K'), a.copy('A'), a.astype('f4'), np.array(a), np.zeros_like(a, shape=(4, 5, 2))",
    "a.sum(0), (a * b).max(1, keepdims=True), a.std(2), a.argmax(0), a.cumsum(1), a[a[:, 0, 0] > 0].sum(0)",
    "np.concatenate((a, b[:1])), np.stack((a, b), 2), np.dstack((a[0], b[0])), np.append(a, b, 1)",
    "a[[1, 0]], a[:, [1, 0]], a[..., [1, 0]], a[[0, 1], :, [1, 0]], a[:, [0, 1], [1, 1]], a[0, :, [0, 1]]",
    "a[:, (b[0] > 0) * 1], a[0, 0][(b > 0) * 1], a[(b[0] > 0) * 1, :, (a[1] > 0) * 1]",
    "a[b[:, 0, 0] > 0], a[:, b[0, :, 0] > 0], a[b[..., 0] > 0] * 2, a[b[:, 0, 0] > 0].astype('f4')",
    "np.roll(a, 1, 0), np.pad(a, 1), np.triu(a), np.diff(a), np.round(a, 1), np.gradient(a, axis=0), np.tile(a, 1)",
    "a[:, None] @ b.mT, np.einsum('ijk,ljk->li', a, b), np.einsum('ijk,ljk->jli', a, b, optimize=True)",
    "np.einsum('ij,kj,kl->il', a[0], b[0], a[1], optimize=True), np.kron(a[0], b[0, :1, :1])",
    "a.ravel('K'), a.ravel('A'), a.reshape(-1, 2, order='F'), np.asfortranarray(a), np.ascontiguousarray(a)",
    "np.diagonal(a) + 1, np.lib.stride_tricks.sliding_window_view(a, 2, 1) * 2, a.reshape(2, 1, -1) * 2",
]  # fmt: skip

PROGRAMS = {
    "store through a reshape": "c = a * 2\nc.reshape(-1)[1] = 7\nc.T.reshape(-1)[2] = 8\nreturn c",
    "store through ravel": "c = np.zeros_like(a)\nc.ravel()[1] = 7\nc.ravel('F')[2] = 8\nreturn c",
    "rebound in a loop": "for _ in range(n):\n    a = a + np.roll(a, 1, 0)\nreturn a",
    "order changes in a loop": "for _ in range(n):\n    a = a @ b\nreturn a * 2",
    "transposed in a loop": "for _ in range(n):\n    a = a.T + 1\nreturn a * 2",
    "swapped in a loop": "c, d = a * 2, b * 2\nfor _ in range(n):\n    c, d = d, c\nreturn c + 1, d",
    "new on both paths": "c = a * 2\nif a[0, 0] > 0:\n    c = b + 1\nc.ravel()[1] = 7\nreturn c",
    "view chosen by data": "c = a.T if a[0, 0] > 0 else b\nd = c * 2\nd.reshape(-1)[1] = 7\nreturn d, d + c",
}


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=lambda text: text[:40])
def test_result_memory_order_matches_numpy(expression):
    rng, function = (
        random.Random(expression),
        create_kernel_from_source(f"def compute(a, b): return {expression}").py_func,
    )
    for index in range(6):
        shape = rng.choice([(2, 3, 2), (3, 2, 2), (2, 2, 3)])
        operands = [create_array(rng, shape, "f8") for _ in range(2)]
        _, expected = compare_with_interpreter(function, *operands, general=index % 3 == 2)
        assert not isinstance(expected, Exception)


@pytest.mark.parametrize(
    "expression",
    ["np.nonzero(a > 3)[1]", "np.where(a > 3)[0]", "np.unravel_index(a, (5, 2, 3))[2]", "(a * 1j + 2).real"],
)
def test_ravel_copies_a_strided_result(expression):
    kernel = create_kernel_from_source(f"def compute(a):\n    c = {expression}\n    c.ravel()[1] = 77\n    return c")
    indices = np.arange(12).reshape(3, 4)
    for argument in (indices, indices.T):
        expected, actual = kernel.py_func(argument), kernel(argument)
        assert np.array_equal(actual, expected)
        assert actual.strides == expected.strides


@pytest.mark.parametrize("name", PROGRAMS)
def test_memory_order_propagates_through_statements(name):
    kernel = create_kernel_from_source("def compute(a, b, n):\n    " + PROGRAMS[name].replace("\n", "\n    "))
    matrix = np.random.default_rng(0).random((5, 5))
    for first, second in ((matrix.T, matrix + 1), (matrix.T, (matrix + 1).T)):
        for sign, iteration_count in ((1, 3), (-1, 4)):
            assert_matches_interpreter(kernel, sign * first, second, iteration_count)


def test_one_kernel_matches_numpy_for_every_layout():
    """The number of layouts exceeds the specialization limit, so the general variants are tested too."""
    rng = random.Random(0)
    shapes = [(3, 2, 2), (3, 1, 2), (2, 3, 1), (1, 2, 2)]
    calls = [[create_array(rng, shape, "f8") for _ in range(2)] for shape in shapes * 4]
    assert_lowering_matches("def compute(a, b): return a + b, np.copy(b)", *calls)


def test_temporaries_of_c_ordered_arguments_stay_in_c_order():
    source = "def compute(a, i):\n    b = a.T * 2\n    c = a[:, i]\n    return b.sum() + c.sum()"
    function = lower_and_verify(source, np.ones((5, 7)), np.arange(5)).function
    buffers = [stmt.buffer for stmt in walk_statements(function.body) if isinstance(stmt, ir.Alloc)]
    assert len(buffers) == 2
    assert all(buffer is ir.make_buffer(buffer.name, buffer.type, buffer.shape) for buffer in buffers)


def test_fortran_ordered_temporaries_are_fused():
    @polyopt.jit(allow_python=False)
    def compute(a, b):
        difference = a - b
        square = difference * difference
        return square + 1

    a, b = np.random.default_rng(0).random((2, 40, 50)).transpose(0, 2, 1)
    assert assert_matches_interpreter(compute, a, b).flags.f_contiguous
    assert compute.program(a, b).optimize().source().count("= (double *)PO_ALLOC(") == 1


def test_fortran_ordered_time_loop_keeps_fixed_buffers():
    source = "def compute(a, n):\n    for _ in range(n):\n        a = a + np.roll(a, 1, 0)\n    return a.sum()"
    assert count_statements_of_type(lower_and_verify(source, np.ones((5, 7), order="F"), 3).function, ir.Bind) == 0
