"""The CUDA backend: the driver API of `cuda.bindings`, in the primary context that CuPy and PyTorch also use."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

from cuda.bindings import driver

from polyopt.errors import ToolchainError
from polyopt.runtime.gpu import cuda_arrays
from polyopt.runtime.gpu.device_api import (
    DeviceLayout,
    DeviceMemory,
    DeviceModule,
    KernelLauncher,
    make_allocation_error,
)
from polyopt.runtime.gpu.nvrtc import compile_cuda

is_device_array = cuda_arrays.is_device_array

_NO_DEVICE_HINT = 'install the NVIDIA driver (`nvidia-smi` should list a GPU), or use target="cpu"'


def _check_status(result: tuple[Any, ...]) -> Any:
    """Return the last item of a driver call's `result`, or raise an exception for the status in its first item."""
    status = result[0]
    if status == driver.CUresult.CUDA_SUCCESS:
        return result[-1]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("out of device memory")
    raise ToolchainError(f"CUDA failed with {status.name}")


@cache
def _initialize_driver() -> None:
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        raise ToolchainError(f"no CUDA driver was found\n  {_NO_DEVICE_HINT}") from None
    if status != driver.CUresult.CUDA_SUCCESS:
        raise ToolchainError(f"no CUDA device can be used: {status.name}\n  {_NO_DEVICE_HINT}")


@cache
def _get_primary_context(ordinal: int) -> Any:
    return _check_status(driver.cuDevicePrimaryCtxRetain(_check_status(driver.cuDeviceGet(ordinal))))


@contextmanager
def _push_context(ordinal: int) -> Iterator[None]:
    _check_status(driver.cuCtxPushCurrent(_get_primary_context(ordinal)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _get_compute_capability(ordinal: int) -> int:
    device, attributes = _check_status(driver.cuDeviceGet(ordinal)), driver.CUdevice_attribute
    major = _check_status(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = _check_status(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    return int(10 * major + minor)


def describe_device() -> str:
    """Return the name and compute capability of device 0."""
    _initialize_driver()
    name = _check_status(driver.cuDeviceGetName(256, _check_status(driver.cuDeviceGet(0)))).partition(b"\0")[0].decode()
    return f"{name} (compute capability {_get_compute_capability(0) / 10})"


@cache
def _load_functions(ordinal: int, kernels: DeviceModule) -> list[tuple[Any, int]]:
    """Return each kernel's handle and block size. Modules are never unloaded, since a kernel may still be running."""
    module = _check_status(driver.cuModuleLoadData(compile_cuda(kernels.source, _get_compute_capability(ordinal))))
    return [
        (_check_status(driver.cuModuleGetFunction(module, name.encode())), thread_count)
        for name, thread_count, _ in kernels.signatures
    ]


def _get_device_ordinal(array: cuda_arrays.CudaArrayDescriptor) -> int:
    if array.ordinal is not None:
        return array.ordinal
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_check_status(driver.cuPointerGetAttribute(attribute, array.layout.address)))


def _free_memory(ordinal: int, address: int) -> None:
    """Synchronize first: any stream may still use `address`, and the driver does not guarantee to wait for it."""
    with _push_context(ordinal):
        driver.cuCtxSynchronize()
        driver.cuMemFree(address)


class _Allocation:
    def __init__(self, ordinal: int, size: int) -> None:
        self.address = int(_check_status(driver.cuMemAlloc(size)))
        weakref.finalize(self, _free_memory, ordinal, self.address).atexit = False


class _CudaQueue:
    """A `DeviceQueue` on the stream of the first of `arrays`. The host synchronizes with the streams of the others."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        _initialize_driver()
        self._arrays, self._descriptors = arrays, {id(array): cuda_arrays.describe_array(array) for array in arrays}
        ordinals = {
            _get_device_ordinal(descriptor) for descriptor in self._descriptors.values() if descriptor.layout.address
        }
        if len(ordinals) > 1:
            raise ValueError(f"the arrays are on different GPUs: {sorted(ordinals)}")
        self._ordinal = ordinals.pop() if ordinals else 0
        streams = {descriptor.stream or cuda_arrays.LEGACY_STREAM: None for descriptor in self._descriptors.values()}
        self._stream, *self._other_streams = map(driver.CUstream, streams or [cuda_arrays.LEGACY_STREAM])
        self._library = cuda_arrays.find_library(cast(Hashable, type(arrays[0]))) if arrays else None

    def __enter__(self) -> _CudaQueue:
        _check_status(driver.cuCtxPushCurrent(_get_primary_context(self._ordinal)))
        try:
            for other in self._other_streams:
                _check_status(driver.cuStreamSynchronize(other))
        except BaseException:
            driver.cuCtxPopCurrent()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        """Synchronize unless all arrays are from this stream's pool, since other memory may be reused on return."""
        try:
            libraries = {cuda_arrays.find_library(cast(Hashable, type(array))) for array in self._arrays}
            if self._other_streams or not self._library or len(libraries) > 1:
                self.synchronize_stream()
        finally:
            driver.cuCtxPopCurrent()

    def synchronize_stream(self) -> None:
        _check_status(driver.cuStreamSynchronize(self._stream))

    def load_kernels(self, kernels: DeviceModule) -> KernelLauncher:
        return partial(self._launch_kernel, _load_functions(self._ordinal, kernels) if kernels.signatures else ())

    def _launch_kernel(
        self, functions: Sequence[tuple[Any, int]], kernel_index: int, block_count: int, pointers: int
    ) -> None:
        function, thread_count = functions[kernel_index]
        _check_status(
            driver.cuLaunchKernel(function, block_count, 1, 1, thread_count, 1, 1, 0, self._stream, pointers, 0)
        )

    def allocate_memory(self, size: int) -> DeviceMemory:
        try:
            if self._library:
                return self._library.allocate_memory(size, self._ordinal)
            owner = _Allocation(self._ordinal, size)
        except MemoryError:
            raise make_allocation_error(size) from None
        return DeviceMemory(owner.address, owner)

    def copy_to_device(self, destination: int, source: int, size: int) -> None:
        """Synchronize after the copy, which is asynchronous if the caller's array is in page-locked memory."""
        _check_status(driver.cuMemcpyHtoDAsync(destination, source, size, self._stream))
        self.synchronize_stream()

    def copy_to_host(self, destination: int, source: int, size: int) -> None:
        _check_status(driver.cuMemcpyDtoHAsync(destination, source, size, self._stream))
        self.synchronize_stream()

    def get_layout(self, array: Any) -> DeviceLayout:
        return self._descriptors[id(array)].layout

    def wrap_array(self, layout: DeviceLayout, owner: object) -> Any:
        if self._library:
            return self._library.wrap_array(layout, owner, self._ordinal)
        self.synchronize_stream()
        return cuda_arrays.to_namespace_of(self._arrays[0], cuda_arrays.DeviceArray(layout, owner, self._ordinal))


open_queue = _CudaQueue
