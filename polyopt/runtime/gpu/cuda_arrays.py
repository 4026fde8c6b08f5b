"""Import the CUDA arrays of other libraries, and return results as arrays of the same library.

CuPy and PyTorch arrays are accessed directly, which is fastest. Others use DLPack or the CUDA array interface.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from polyopt.runtime.gpu import dlpack
from polyopt.runtime.gpu.device_api import DeviceLayout, DeviceMemory
from polyopt.support.unpatched_modules import math, np

LEGACY_STREAM = 1
"""The handle of the legacy default stream in DLPack, the CUDA array interface and the driver API."""


class CudaArrayDescriptor(NamedTuple):
    """The layout, device and stream of an array."""

    layout: DeviceLayout
    ordinal: int | None
    """The device ordinal, or None if the array does not report it."""
    stream: int
    """The stream of the next operation of the array's library. 0 also denotes the default stream."""
    keepalive: object = None
    """Must be referenced while the memory is in use."""


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A synchronized result for a caller whose array library is unknown. Any library can import it without a copy."""

    layout: DeviceLayout
    owner: object
    ordinal: int

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address, shape, strides, dtype, writable = self.layout
        data = (address if math.prod(shape) else 0, not writable)
        return {"shape": shape, "typestr": dtype.str, "data": data, "strides": strides, "version": 3, "stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICE_TYPE, self.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"cannot copy a polyopt result or export it to another device: {copy=}, {dl_device=}")
        return dlpack.export_capsule(self.layout, self.owner, self.ordinal, max_version)


class GpuArrayLibrary(NamedTuple):
    """The operations for one array library. Memory comes from its pool, which orders reuse by the current stream."""

    is_on_gpu: Callable[[Any], bool]
    """Returns whether an array of this library is in GPU memory."""
    describe_array: Callable[[Any], CudaArrayDescriptor]
    allocate_memory: Callable[[int, int], DeviceMemory]
    wrap_array: Callable[[DeviceLayout, object, int], Any]


def _describe_cupy_array(array: Any) -> CudaArrayDescriptor:
    memory = array.data
    stream = sys.modules["cupy"].cuda.get_current_stream(memory.device_id).ptr
    return CudaArrayDescriptor(
        DeviceLayout(memory.ptr, array.shape, array.strides, array.dtype, True), memory.device_id, stream
    )


def _allocate_cupy_memory(size: int, ordinal: int) -> DeviceMemory:
    """`ordinal` is unused: CuPy allocates on the device of the current context, which the queue has set."""
    owner = sys.modules["cupy"].cuda.alloc(size)
    return DeviceMemory(owner.ptr, owner)


def _wrap_cupy_array(layout: DeviceLayout, owner: object, ordinal: int) -> Any:
    cupy = sys.modules["cupy"]
    if isinstance(owner, cupy.cuda.MemoryPointer):
        return cupy.ndarray(layout.shape, layout.dtype, owner + (layout.address - owner.ptr), layout.strides)
    return cupy.asarray(DeviceArray(layout._replace(writable=True), owner, ordinal))


@cache
def _to_numpy_dtype(dtype: object) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


@cache
def _to_torch_dtype(dtype: np.dtype[Any]) -> object:
    return getattr(sys.modules["torch"], dtype.name)


def _describe_torch_tensor(tensor: Any) -> CudaArrayDescriptor:
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        raise TypeError("a tensor must not record gradients or be a lazy conjugate: use detach() or resolve_conj()")
    dtype, ordinal = _to_numpy_dtype(tensor.dtype), tensor.get_device()
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    stream = sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream
    return CudaArrayDescriptor(
        DeviceLayout(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, True), ordinal, stream
    )


def _allocate_torch_memory(size: int, ordinal: int) -> DeviceMemory:
    torch = sys.modules["torch"]
    try:
        owner = torch.empty(size, dtype=torch.uint8, device=ordinal)
    except torch.cuda.OutOfMemoryError:
        raise MemoryError from None
    return DeviceMemory(owner.data_ptr(), owner)


def _wrap_torch_tensor(layout: DeviceLayout, owner: Any, ordinal: int) -> Any:
    """A tensor cannot have negative strides, so a `layout` with any is copied."""
    torch, (address, shape, strides, dtype, _) = sys.modules["torch"], layout
    if reversed_axes := [axis for axis, stride in enumerate(strides) if stride < 0]:
        address += sum(max(shape[axis] - 1, 0) * strides[axis] for axis in reversed_axes)
        forward_layout = DeviceLayout(address, shape, tuple(map(abs, strides)), dtype, True)
        return _wrap_torch_tensor(forward_layout, owner, ordinal).flip(reversed_axes)
    if isinstance(owner, torch.Tensor) and not math.gcd(address, owner.numel(), *strides) % dtype.itemsize:
        offset, *element_strides = (value // dtype.itemsize for value in (address - owner.data_ptr(), *strides))
        return owner.view(_to_torch_dtype(dtype)).as_strided(shape, element_strides, offset)
    return torch.as_tensor(DeviceArray(layout._replace(writable=True), owner, ordinal), device=ordinal)


_LIBRARIES = {
    ("cupy", "ndarray"): GpuArrayLibrary(
        lambda array: True, _describe_cupy_array, _allocate_cupy_memory, _wrap_cupy_array
    ),
    ("torch", "Tensor"): GpuArrayLibrary(
        lambda tensor: tensor.is_cuda, _describe_torch_tensor, _allocate_torch_memory, _wrap_torch_tensor
    ),
}


@lru_cache(maxsize=64)
def find_library(cls: type) -> GpuArrayLibrary | None:
    """Return the library whose array type is `cls` or a base of it, or None."""
    pairs = ((getattr(sys.modules.get(module), name, ()), library) for (module, name), library in _LIBRARIES.items())
    return next((library for base, library in pairs if issubclass(cls, base)), None)


def is_device_array(value: object) -> bool:
    """Return whether `value` is an array in CUDA memory."""
    cls: type = type(value)
    if library := find_library(cls):
        return library.is_on_gpu(value)
    return dlpack.is_on_gpu(value) or (not isinstance(value, type) and hasattr(value, "__cuda_array_interface__"))


def describe_array(array: Any) -> CudaArrayDescriptor:
    """Return the descriptor of the device `array`. Raise `TypeError` if it is masked or tracks gradients."""
    cls: type = type(array)
    if library := find_library(cls):
        return library.describe_array(array)
    if dlpack.is_on_gpu(array) and cls is not DeviceArray:
        layout, keepalive = dlpack.import_array(array, LEGACY_STREAM)
        return CudaArrayDescriptor(layout, array.__dlpack_device__()[1], LEGACY_STREAM, keepalive)
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a device array must not have a mask")
    shape, dtype, (address, read_only) = tuple(interface["shape"]), np.dtype(interface["typestr"]), interface["data"]
    strides = interface.get("strides") or [dtype.itemsize * math.prod(shape[n + 1 :]) for n in range(len(shape))]
    layout = DeviceLayout(address or 0, shape, tuple(strides), dtype, not read_only)
    return CudaArrayDescriptor(layout, None, interface.get("stream") or LEGACY_STREAM)


def to_namespace_of(prototype: Any, result: DeviceArray) -> Any:
    """Convert `result` to the array namespace of `prototype`, if it has one that supports the layout.

    Otherwise return `result` unchanged. JAX supports only dense layouts.
    """
    with suppress(AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return prototype.__array_namespace__().from_dlpack(result)
    return result
