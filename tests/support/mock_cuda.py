"""A mock CUDA driver for machines without a GPU. NVIDIA's bindings call it, and it runs the kernels on the CPU."""

import contextlib
import ctypes
import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

SOURCES = Path(__file__).parent / "mock"
CXX = ["g++", "-std=c++17", "-O0", "-w", "-ffp-contract=off", "-fsanitize=bounds", "-fsanitize-undefined-trap-on-error"]


class MockDriver:
    """Exposes the `mock_` variables of driver.c as attributes."""

    def __init__(self, library):
        vars(self)["library"] = library

    def __getattr__(self, name):
        return ctypes.c_int64.in_dll(self.library, f"mock_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_int64.in_dll(self.library, f"mock_{name}").value = value


@functools.cache
def has_gpu():
    return bool(shutil.which("nvidia-smi")) and _can_load("libcuda.so.1")


def _can_load(library):
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False


@contextlib.contextmanager
def record_launches():
    """Yield a list that receives the index of each launched kernel, on the real or the mock driver."""
    from polyopt.runtime.gpu.host_callbacks import _DeviceCallbacks

    kernel_indices, launch = [], _DeviceCallbacks.launch
    with mock.patch.object(
        _DeviceCallbacks, "launch", lambda self, n, *args: kernel_indices.append(n) or launch(self, n, *args)
    ):
        yield kernel_indices


@functools.cache
def _get_build_directory():
    return tempfile.TemporaryDirectory(prefix="polyopt-mock-")


def generate_entry_points(source):
    """Return the `MOCK_ENTRY` lines through which the mock driver calls each kernel in the CUDA `source`."""
    kernels = re.findall(r"^(po_kernel\d+)\(.*?^}$", source, re.M | re.S)
    bodies = re.findall(r"^po_kernel\d+\(.*?^}$", source, re.M | re.S)
    return "".join(
        f"MOCK_ENTRY({name}, {int('__syncthreads' in body)})\n" for name, body in zip(kernels, bodies, strict=True)
    )


def _compile_for_cpu(source, architecture):
    path = Path(_get_build_directory().name, f"{hashlib.sha256(source.encode()).hexdigest()}.so")
    text = f'#include "threads.h"\n{source}\n{generate_entry_points(source)}'
    subprocess.run(
        [*CXX, "-shared", "-fPIC", f"-I{SOURCES}", "-xc++", "-", "-o", path], input=text.encode(), check=True
    )
    return bytes(path) + b"\0"


@functools.cache
def install_driver():
    """Build and load the mock driver. Call this before anything in the process looks for the real driver."""
    path = Path(_get_build_directory().name, "libcuda.so.1")
    subprocess.run(
        ["gcc", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", SOURCES / "driver.c", "-o", path], check=True
    )
    library = ctypes.CDLL(str(path))
    from polyopt.runtime.gpu import cuda

    cuda.compile_cuda = _compile_for_cpu
    return MockDriver(library)


def to_host_view(array):
    """Return a NumPy view of `array`, which has the CUDA array interface. Mock device memory is host memory."""
    wrapper = type("Holder", (), {"__array_interface__": array.__cuda_array_interface__, "array": array})
    return np.asarray(wrapper())


class ForeignDeviceArray:
    """A device array of a library that is unknown to polyopt."""

    def __init__(self, values, stream=None, owner=None):
        from polyopt.runtime.gpu import cuda

        if owner is None:
            with cuda.open_queue(()) as queue:
                owner = queue.allocate_memory(max(values.nbytes, 1))
            memory = (ctypes.c_char * values.nbytes).from_address(owner.address)
            values, initial_values = np.ndarray(values.shape, values.dtype, memory), values
            values[...] = initial_values
        self.values, self.owner, self.stream = values, owner, stream
        self.__cuda_array_interface__ = {**values.__array_interface__, "stream": stream}

    def __getitem__(self, index):
        return ForeignDeviceArray(self.values[index], self.stream, self.owner)
