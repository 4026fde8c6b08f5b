"""Tests that need a real GPU: other libraries' arrays and streams, allocation failures, and exported files."""

import ctypes
import shutil
import subprocess
import threading

import numpy as np
import pytest
from support import mock_cuda

import polyopt
from polyopt.runtime.gpu.backends import load_backend

pytestmark = pytest.mark.skipif(not mock_cuda.has_gpu(), reason="needs an NVIDIA GPU")


def update(a, b):
    a += b
    return a, a[1:], (a * b)[::-1], (a * b).T, a > 1, a[:0] * 2


def doubled(a):
    return a * 2


def with_table(a):
    a += 1
    return a[:, None, None] * a[:, None] * a


def normalized(a):
    total = a.sum()
    return a / total, total


class CuPy:
    def __init__(self):
        self.module = pytest.importorskip("cupy")
        self.array_type, self.to_device, self.to_host = self.module.ndarray, self.module.asarray, self.module.asnumpy

    def create_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def limit_memory(self, fraction):
        self.module.get_default_memory_pool().set_limit(fraction=fraction)


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")
        self.array_type = self.module.Tensor

    def to_device(self, array):
        return self.module.tensor(array, device="cuda")

    def to_host(self, array):
        return array.cpu().numpy()

    def create_stream(self):
        return self.module.cuda.stream(self.module.cuda.Stream())

    def limit_memory(self, fraction):
        self.module.cuda.empty_cache()
        self.module.cuda.set_per_process_memory_fraction(fraction)


@pytest.fixture(params=[CuPy, Torch])
def library(request):
    return request.param()


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_results_have_the_array_type_of_the_arguments(library, dtype):
    kernel = polyopt.jit(update, target="cuda", allow_python=False)
    for _ in range(3):
        a, b = (np.arange(n * 70).reshape(n, 70).astype(dtype) for n in (50, 100))
        device_array = library.to_device(a)
        actual, expected = kernel(device_array, library.to_device(b)[::2]), update(a, b[::2])
        assert actual[0] is device_array and all(isinstance(array, library.array_type) for array in actual)
        for actual_array, expected_array in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(library.to_host(actual_array), expected_array, strict=True)
        actual[1][0, 0] = 77
        assert device_array[1, 0] == 77


def test_work_is_ordered_in_the_current_stream(library):
    """The stream has pending work, so a kernel in any other stream would read stale data."""
    kernel, a = polyopt.jit(doubled, target="cuda"), library.to_device(np.zeros(1 << 26, np.float32))
    library.to_host(kernel(a)[:1])
    with library.create_stream():
        for _ in range(3):
            for _ in range(100):
                a += 1
            result = kernel(a) + 1
        assert (library.to_host(result) == 601).all()


def test_concurrent_calls_from_several_threads(library):
    kernel, results = polyopt.jit(doubled, target="cuda"), {}

    def call_repeatedly(index):
        with library.create_stream():
            a = library.to_device(np.full(100_000, float(index)))
            for _ in range(20):
                a = kernel(a)
            results[index] = set(library.to_host(a))

    threads = [threading.Thread(target=call_repeatedly, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {index: {index * 2.0**20} for index in range(4)}


def test_a_tensor_that_records_gradients_is_rejected():
    a = Torch().to_device(np.ones(9)).requires_grad_()
    with pytest.raises(TypeError, match="gradients"):
        polyopt.jit(doubled, target="cuda")(a)


def test_jax_arrays_are_read_only():
    jax = pytest.importorskip("jax")
    a = jax.numpy.arange(1 << 20, dtype="float32") + 1
    result = polyopt.jit(doubled, target="cuda", allow_python=False)(a)
    assert isinstance(result, jax.Array) and (result == a * 2).all()
    with pytest.raises(ValueError, match="read-only"):
        polyopt.jit(update, target="cuda")(a, result)


def test_an_exhausted_pool_raises_memory_error(library):
    """Limit the pool, because exhausting the device would fail tests that run concurrently."""
    kernel, a = polyopt.jit(with_table, target="cuda"), library.to_device(np.ones(600))
    library.limit_memory(0.001)
    try:
        with pytest.raises(MemoryError, match="on the device"):
            kernel(a)
    finally:
        library.limit_memory(1.0)
    assert (library.to_host(kernel(library.to_device(np.ones(30)))) == 8).all()


def test_a_failed_driver_allocation_raises_memory_error():
    with load_backend("cuda").open_queue(()) as queue, pytest.raises(MemoryError, match="on the device"):
        queue.allocate_memory(1 << 42)
    assert (polyopt.jit(with_table, target="cuda")(np.ones(30)) == 8).all()


def test_exported_cuda_accepts_host_and_device_pointers(tmp_path):
    cupy = CuPy()
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    polyopt.jit(normalized, target="cuda").program("f64[N]").optimize().export(tmp_path / "normalized.cu")
    command = ["nvcc", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", "normalized.cu", "-o", "library.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    function = ctypes.CDLL(str(tmp_path / "library.so")).normalized
    for copy_array, get_address in ((np.copy, lambda x: x.ctypes.data), (cupy.to_device, lambda x: x.data.ptr)):
        a, out, total = copy_array(np.arange(3e6)), copy_array(np.empty(3_000_000)), np.empty(())
        pointers = map(ctypes.c_void_p, (get_address(a), get_address(out), total.ctypes.data))
        assert function(ctypes.c_int64(len(a)), *pointers) == 0
        assert total == float(a.sum()) and (out == a / float(total)).all()
