"""Transfers, device array arguments, device failures, and exported files."""

import ctypes
import dataclasses
import gc
import re
import shutil
import subprocess
import sys
import types
import weakref

import numpy as np
import pytest
from support import assert_matches_interpreter, mock_cuda, run_script
from support.gpu_devices import install_mock_driver, require_target, small_limits  # noqa: F401

import polyopt
from polyopt.runtime.gpu import host_callbacks


def scaled(a, out):
    out[:] = a * 2


def update(a, b):
    a += b
    return a, a[1:], (a * b)[::-1]


def with_host_loop(a):
    for i in range(1, len(a)):
        a[i] = a[i] * 0.5 + a[i - 1] * a[i - 1] * 0.125
    return a[:, None] * a


def guarded_update(a, b):
    for i in range(len(a)):
        if b[i] < 0:
            raise ValueError(f"b[{i}] is {b[i]}")
        a[i] -= b[i]


def checked_update(a, b):
    for i in range(len(a)):
        a[i] *= b[i]
        if a[i] < 0:
            raise ValueError(f"b[{i}] is {b[i]}")


@pytest.mark.parametrize("target", ["cuda", "opencl"])
@pytest.mark.parametrize("func", [guarded_update, checked_update])
def test_a_raise_stops_the_stores_on_a_device(func, target):
    kernel = polyopt.jit(func, target=require_target(target), allow_python=False)
    a, b = np.ones(300), np.full(300, 0.5)
    assert "one thread for each iteration" in kernel.explain(a, b)
    assert_matches_interpreter(kernel, a, b)
    b[[70, 200]] = -2
    assert assert_matches_interpreter(kernel, a, b).args == ("b[70] is -2.0",)


@pytest.fixture
def driver():
    driver = install_mock_driver()
    driver.uploaded = driver.downloaded = driver.waited_for = 0
    yield driver
    driver.capacity, driver.launch_status = 1 << 32, 0


def test_only_required_data_is_transferred(driver):
    a, out = np.arange(100.0), np.zeros(100)
    polyopt.jit(scaled, target="cuda")(a, out)
    assert (out == a * 2).all()
    assert (driver.uploaded, driver.downloaded, driver.in_use) == (800, 800, 0)


def test_strided_and_overlapping_arguments_match_interpreter():
    kernel, grid = (
        polyopt.jit(scaled, target=require_target("opencl"), allow_python=False),
        np.arange(240.0).reshape(20, 12),
    )
    assert_matches_interpreter(kernel, grid[::-1, :5], grid[:, 6:11], exact=True)
    assert_matches_interpreter(kernel, grid[:0, :5], grid[:0, 6:11], exact=True)
    flat = grid.ravel()
    assert_matches_interpreter(kernel, flat[:-3], flat[3:], exact=True)


def test_device_failures_leave_arguments_unchanged(driver):
    kernel, a = polyopt.jit(with_host_loop, target="cuda"), np.linspace(0, 1, 100)
    assert_matches_interpreter(kernel, a)
    driver.capacity = 5000
    with pytest.raises(MemoryError, match="80,016 bytes on the device"):
        kernel(a)
    driver.capacity, driver.launch_status = 1 << 32, 700
    with pytest.raises(polyopt.ToolchainError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        kernel(a)
    assert (a == np.linspace(0, 1, 100)).all()


def test_cuda_arrays_stay_on_the_device(driver):
    a, b = (
        mock_cuda.ForeignDeviceArray(np.arange(50.0), stream=5),
        mock_cuda.ForeignDeviceArray(np.arange(100.0), stream=6)[::2],
    )
    driver.waited_for = 0
    same, view, allocated = polyopt.jit(update, target="cuda")(a, b)
    assert (driver.uploaded, driver.downloaded, driver.stream) == (0, 0, 5)
    assert driver.waited_for == 1 << 5 | 1 << 6
    assert same is a and np.shares_memory(mock_cuda.to_host_view(view), a.values)
    expected = update(np.arange(50.0), np.arange(100.0)[::2])
    assert all((mock_cuda.to_host_view(x) == y).all() for x, y in zip((same, view, allocated), expected, strict=True))


def test_device_arrays_follow_the_error_state(driver):
    kernel = polyopt.jit(scaled, target="cuda")
    a, out = (mock_cuda.ForeignDeviceArray(np.full(50, value)) for value in (1e308, 0.0))
    kernel(a, out)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        kernel(a, out)


def test_a_rerun_reads_and_writes_device_arrays(driver):
    def store_cubes(a, out):
        for i in range(len(a)):
            out[i] = int(a[i]) ** 3 % 1009

    a, out = mock_cuda.ForeignDeviceArray(np.full(50, 2**40)), mock_cuda.ForeignDeviceArray(np.zeros(50, np.int64))
    polyopt.jit(store_cubes, target="cuda")(a, out)
    assert (mock_cuda.to_host_view(out) == 2**120 % 1009).all()


def test_closures_share_a_kernel_that_does_not_keep_them_alive(driver, monkeypatch):
    def apply_weights(a, factor, references):
        weights = np.full(len(a), factor)
        references.append(weakref.ref(weights))

        def scale(values):
            return values * weights

        return np.fft.ifft(np.fft.fft(scale(a))).real

    created = []
    create_variant = host_callbacks.create_device_variant

    def record_variant(metadata, func):
        created.append(func.__name__)
        return create_variant(metadata, func)

    monkeypatch.setattr(host_callbacks, "create_device_variant", record_variant)
    kernel, a, references = polyopt.jit(apply_weights, target="cuda"), np.arange(100.0), []
    for factor in (2.0, 3.0, 4.0):
        driver.uploaded = 0
        np.testing.assert_allclose(kernel(a, factor, references), a * factor, atol=1e-9)
        assert driver.uploaded > 0
    assert created == ["scale"]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_cupy_calls_use_its_stream_allocator_and_array_type(driver, monkeypatch):
    @dataclasses.dataclass
    class Pointer:
        ptr: int
        owner: object
        device_id = 0

        def __add__(self, offset):
            return Pointer(self.ptr + offset, self.owner)

    class Array(types.SimpleNamespace):
        def __init__(self, shape, dtype, data, strides):
            super().__init__(shape=shape, dtype=dtype, data=data, strides=strides)
            self.__cuda_array_interface__ = {"shape": shape, "typestr": dtype.str, "strides": strides, "version": 3}
            self.__cuda_array_interface__["data"] = data.ptr, False

    def asarray(array):
        view = mock_cuda.to_host_view(array)
        return Array(view.shape, view.dtype, Pointer(view.ctypes.data, array), view.strides)

    cuda = types.SimpleNamespace(MemoryPointer=Pointer, get_current_stream=lambda ordinal: Pointer(9, None))
    cuda.alloc = lambda size: asarray(mock_cuda.ForeignDeviceArray(np.zeros(size, np.uint8))).data
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=Array, cuda=cuda, asarray=asarray))
    a, b = (
        asarray(mock_cuda.ForeignDeviceArray(np.ones(50))),
        asarray(mock_cuda.ForeignDeviceArray(np.full(100, 3.0))[::2]),
    )
    _, view, allocated = polyopt.jit(update, target="cuda")(a, b)
    assert driver.stream == 9 and not driver.waited_for >> 9
    assert isinstance(view, Array) and view.data.ptr == a.data.ptr + 8
    assert isinstance(allocated, Array) and (mock_cuda.to_host_view(allocated) == 12).all()


def test_dlpack_only_arrays_stay_on_the_device(driver):
    class Array:
        def __init__(self, source):
            self.source = source

        def __dlpack_device__(self):
            return self.source.__dlpack_device__()

        def __dlpack__(self, **options):
            return self.source.__dlpack__(**options)

        def __array_namespace__(self):
            return types.SimpleNamespace(from_dlpack=Array)

    kernel = polyopt.jit(update, target="cuda", allow_python=False)
    a, _, b = kernel(mock_cuda.ForeignDeviceArray(np.arange(50.0)), mock_cuda.ForeignDeviceArray(np.ones(50)))
    allocated = kernel(Array(b), a)[2]
    assert (driver.uploaded, driver.downloaded) == (0, 0)
    assert (mock_cuda.to_host_view(allocated.source) == 51 * np.arange(50.0, 0, -1)).all()
    read_only = dataclasses.replace(b, layout=b.layout._replace(writable=False))
    with pytest.raises(ValueError, match="read-only"):
        kernel(Array(read_only), a)


def test_later_calls_with_the_same_layouts_at_other_addresses(driver):
    kernel, grid = polyopt.jit(scaled, target="cuda"), mock_cuda.ForeignDeviceArray(np.arange(400.0))
    expected = grid.values.copy()
    for source, target in [(0, 100), (100, 0), (200, 300), (200, 202), (2, 0), (0, 100)]:
        kernel(grid[source : source + 100], grid[target : target + 100])
        scaled(expected[source : source + 100], expected[target : target + 100])
        assert (grid.values == expected).all()


def test_opencl_arrays_with_host_and_interpreted_parts():
    require_target("opencl")
    import pyopencl.array

    from polyopt.runtime.gpu.opencl import _get_default_queue

    def ordered(a):
        a *= 2
        return np.fft.fft(a).real.copy()

    for func in (with_host_loop, ordered):
        values = np.linspace(0, 1, 40)
        a = pyopencl.array.to_device(_get_default_queue(), values)
        result = polyopt.jit(func, target="opencl")(a)
        np.testing.assert_allclose(result.get(), func(values))
        np.testing.assert_allclose(a.get(), values)


def test_device_without_float64_rejects_only_kernels_that_use_it(monkeypatch):
    target = require_target("opencl")
    monkeypatch.setattr("pyopencl.Device.double_fp_config", 0)

    def add(a, double, doubled):
        double[:] = doubled[:] = a + a

    assert_matches_interpreter(add, *np.ones((3, 1000), np.float32), target=target)
    with pytest.raises(polyopt.ToolchainError, match="does not support float64"):
        polyopt.jit(add, target=target)(*np.ones((3, 1000)))


def test_missing_packages_and_drivers_raise_toolchain_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYOPENCL_CTX", "no such platform")
    messages = run_script(
        tmp_path,
        """
        import sys, numpy as np, polyopt
        def double(a): a *= 2
        a = np.ones(20)
        for hidden in (True, False):
            for target, package in (("cuda", "cuda"), ("opencl", "pyopencl")):
                if hidden: sys.modules[package] = None
                try: polyopt.jit(double, target=target)(a)
                except polyopt.ToolchainError as error: print(repr(str(error)))
                if hidden: del sys.modules[package]
        assert (a == 1).all()
        """,
    ).splitlines()
    assert "polyopt[cuda]" in messages[0] and "polyopt[opencl]" in messages[1]
    assert re.search(r"no CUDA|polyopt\[", messages[2]) and re.search(r"no OpenCL device|polyopt\[", messages[3])


def normalized(a):
    total = a.sum()
    return a / total, total


def test_exported_cuda_runs_on_the_mock_runtime(tmp_path):
    polyopt.jit(normalized, target="cuda").program("f64[N]").optimize().export(tmp_path / "normalized.cu")
    if shutil.which("nvcc"):
        subprocess.run(["nvcc", "-Werror=all-warnings", "-c", "normalized.cu"], cwd=tmp_path, check=True)
    if not shutil.which("g++"):
        pytest.skip("running an exported file without a GPU needs g++")
    flags = ["-shared", "-fPIC", f"-I{mock_cuda.SOURCES}", "-xc++"]
    text = (tmp_path / "normalized.cu").read_text()
    text = re.sub(r"\(const void \*\)(po_kernels::\w+)", r"(const void *)mock::launch<\1>", text)
    subprocess.run([*mock_cuda.CXX, *flags, "-", "-o", "library.so"], input=text.encode(), cwd=tmp_path, check=True)
    a, out, total = np.arange(3000.0), np.empty(3000), np.empty(())
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (a, out, total))
    assert ctypes.CDLL(str(tmp_path / "library.so")).normalized(ctypes.c_int64(3000), *pointers) == 0
    assert total == a.sum() and (out == a / total).all()
