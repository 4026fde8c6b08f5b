"""The dispatcher and the C entry point, tested with hand-built IR."""

import gc
import sys

import numpy as np
import pytest
from support.run_ir import IRKernel

from polyopt import _dispatch
from polyopt.ir import (
    F32,
    F64,
    INT,
    ONE,
    ZERO,
    Alloc,
    Assign,
    Bind,
    Check,
    For,
    Function,
    Return,
    ReturnedView,
    Var,
    make_buffer,
    op,
)

n, i, k, step = (Var(name, INT) for name in ("n", "i", "k", "step"))
a, b, t = (make_buffer(name, F64, (n,)) for name in "abt")
ARRAY = ("array", "float64", True)


def make_store_loop(target, value):
    return For(i, ZERO, n, (Assign(target[i], value),))


@pytest.fixture(scope="module")
def double_kernel():
    return IRKernel(Function("double", (a, b), (make_store_loop(b, a[i] * 2),), guards=(op("lt", n, 100),)))


def test_arrays_are_read_and_written(double_kernel):
    out = np.zeros(5)
    assert double_kernel(np.arange(5.0), out) is None
    assert out.tolist() == [0, 2, 4, 6, 8]


def make_unaligned_array(size):
    return np.zeros(8 * size + 1, np.uint8)[1:].view(np.float64)


SHARED = np.zeros(10)
MISMATCHED_ARGUMENTS = {
    "size": (np.zeros(4), np.zeros(5)),
    "dtype": (np.zeros(5, np.float32), np.zeros(5)),
    "byte order": (np.zeros(5, np.dtype(float).newbyteorder()), np.zeros(5)),
    "rank": (np.zeros((5, 1)), np.zeros(5)),
    "stride": (np.zeros(10)[::2], np.zeros(5)),
    "alignment": (make_unaligned_array(5), np.zeros(5)),
    "subclass": (np.ma.zeros(5), np.zeros(5)),
    "read-only": (np.zeros(5), np.frombuffer(bytes(40))),
    "overlap": (SHARED[:5], SHARED[4:9]),
    "guard": (np.zeros(100), np.zeros(100)),
}


@pytest.mark.parametrize("mismatch", MISMATCHED_ARGUMENTS)
def test_mismatched_arguments_are_rejected(double_kernel, mismatch):
    with pytest.raises(ValueError, match="do not fit double"):
        double_kernel(*MISMATCHED_ARGUMENTS[mismatch])


def test_strides_of_short_axes_and_adjacent_arrays_match(double_kernel):
    memory = np.arange(10.0)
    double_kernel(memory[3::20], memory[0::-7])
    double_kernel(memory[:0:3], memory[:0])
    double_kernel(memory[:5], memory[5:])
    assert memory.tolist() == [6, 1, 2, 3, 4, 12, 2, 4, 6, 8]


def test_every_result_form_is_converted():
    x = Var("x", F32)
    full_view, reversed_view = ReturnedView(t, ZERO, (n,), (ONE,)), ReturnedView(t, n - 1, (n,), (-ONE,))
    form = (
        "tuple", ARRAY, ARRAY, ("again", 0), ("array", "float64", False), ("argument", 0),
        ("list", ("python", "int"), ("python", "bool"), ("numpy", "complex64"), ("constant", "text")),
    )  # fmt: skip
    values = (full_view, reversed_view, ReturnedView(a, ONE, (n - 1,), (ONE,)), n, op("lt", n, 9), x, -x)
    kernel = IRKernel(Function("forms", (a, x), (Alloc(t), make_store_loop(t, a[i] + 1), Return(values, form))))
    argument = np.arange(3.0)
    block_count, _ = _dispatch.get_heap_usage()
    allocated, reverse, repeated, tail, returned_argument, scalars = kernel(argument, 1.5)
    assert allocated.tolist() == [1, 2, 3] and allocated.flags.owndata and allocated.ctypes.data % 64 == 0
    assert reverse.tolist() == [3, 2, 1] and reverse.base is allocated and repeated is allocated
    assert (
        tail.tolist() == [1, 2] and tail.base is argument and not tail.flags.writeable and returned_argument is argument
    )
    assert [(type(v), v) for v in scalars] == [(int, 3), (bool, True), (np.complex64, 1.5 - 1.5j), (str, "text")]
    del reverse, repeated
    allocated.resize(50_000, refcheck=False)
    assert allocated[:4].tolist() == [1, 2, 3, 0]
    del allocated
    assert _dispatch.get_heap_usage()[0] == block_count


def test_a_view_keeps_its_block_alive_and_errors_free_allocated_blocks():
    u = make_buffer("u", F64, (n - 1,))
    body = (
        Alloc(t),
        make_store_loop(t, a[i]),
        Bind(u, t, ONE),
        Check(op("lt", k, n), "numpy.linalg:LinAlgError", "{} is too large for {}", (k, a[0])),
        Return((ReturnedView(u, ZERO, u.shape, u.strides),), ARRAY),
    )
    kernel, argument = IRKernel(Function("tail", (a, k), body)), np.arange(20_000.0)
    gc.collect()
    block_count, reference_count = _dispatch.get_heap_usage()[0], sys.getrefcount(argument)
    first, second = kernel(argument, 0), kernel(-argument, 0)
    assert (first == argument[1:]).all() and (second == -argument[1:]).all()
    with pytest.raises(np.linalg.LinAlgError, match=r"^30000 is too large for 0\.0$"):
        kernel(argument, 30_000)
    address = first.ctypes.data
    del second, first
    assert (_dispatch.get_heap_usage()[0], sys.getrefcount(argument)) == (block_count, reference_count)
    assert kernel(argument, 0).ctypes.data == address, "a large block is reused"


@pytest.mark.parametrize("size", [2**50, 2**62])
def test_a_failed_allocation_raises_memory_error(size):
    kernel = IRKernel(Function("huge", (n,), (Alloc(t), Return((ReturnedView(t, ZERO, (n,), (ONE,)),), ARRAY))))
    with pytest.raises(MemoryError):
        kernel(size)


def test_may_overlap_is_conservative_and_separates_interleaved_arrays():
    rng = np.random.default_rng(0)
    memory = np.zeros(400, np.uint8)

    def make_random_view():
        shape, strides = rng.integers(0, 4, 2), rng.choice([-16, -6, 0, 2, 4, 8, 12, 16, 32], 2)
        return np.ndarray(shape, rng.choice(["u1", "u2", "u4"]), memory, rng.integers(150, 180), strides)

    for _ in range(5000):
        x, y = make_random_view(), make_random_view()
        assert _dispatch.may_overlap(x, y) or not np.shares_memory(x, y)
        starts = np.sort((np.indices(x.shape).T @ x.strides).ravel())
        assert _dispatch.may_overlap(x) or (np.diff(starts) >= x.itemsize).all()
    grid = np.zeros((6, 8))
    for x, y in [(grid[:, :3], grid[:, 3:]), (grid[::2], grid[1::2]), (grid[:, 0], grid[::-1, 1])]:
        assert not _dispatch.may_overlap(x, y) and not _dispatch.may_overlap(x)
