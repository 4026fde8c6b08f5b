"""The OpenCL backend, through pyopencl. Buffers have no addresses, so each is assigned a synthetic address range."""

import ctypes
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import pyopencl as cl

from polyopt.errors import ToolchainError
from polyopt.runtime.gpu.device_api import (
    DeviceLayout,
    DeviceMemory,
    DeviceModule,
    KernelLauncher,
    make_allocation_error,
)
from polyopt.support.unpatched_modules import np

_OFFSET_BITS = 44
_BASE_OFFSET = 1 << (_OFFSET_BITS - 1)
"""The start of a buffer within its address range. An empty view may point slightly before it."""
_CORRECT_ROUNDING_FLAG = "-cl-fp32-correctly-rounded-divide-sqrt"
_NO_DEVICE_HINT = "install your GPU's OpenCL driver, or PoCL to run on the CPU (`apt install pocl-opencl-icd`)"

_launch_lock = threading.Lock()
"""Protects the arguments of a kernel object until it is enqueued."""


def is_device_array(value: object) -> bool:
    """Return whether `value` is a pyopencl array."""
    return isinstance(value, getattr(sys.modules.get("pyopencl.array"), "Array", ()))


def describe_device() -> str:
    """Return the names of the default device and its platform."""
    device = _get_default_queue().device
    return f"{device.name} ({device.platform.name})"


@cache
def _get_default_queue() -> Any:
    """Return a queue on the device that `PYOPENCL_CTX` selects, or else on any device, preferring a GPU."""
    try:
        if "PYOPENCL_CTX" in os.environ:
            return cl.CommandQueue(cl.create_some_context(interactive=False))
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
        return cl.CommandQueue(cl.Context([max(devices, key=lambda device: device.type & cl.device_type.GPU)]))
    except (cl.Error, RuntimeError, ValueError) as error:
        raise ToolchainError(f"no OpenCL device was found: {error}\n  {_NO_DEVICE_HINT}") from None


@contextmanager
def open_queue(arrays: Sequence[Any]) -> Iterator[_OpenclQueue]:
    """Yield an in-order queue for a call with the device `arrays`, ordered after their pending operations."""
    if len({array.context for array in arrays}) > 1:
        raise ValueError("the arrays are in different OpenCL contexts")
    queues = list(dict.fromkeys(array.queue for array in arrays if array.queue))
    if queues:
        queue = queues[0]
    elif arrays:
        queue = cl.CommandQueue(arrays[0].context)
    else:
        queue = _get_default_queue()
    try:
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            queue = cl.CommandQueue(queue.context, queue.device)
        for other in queues:
            if other != queue:
                other.finish()
        if events := [event for array in arrays for event in array.events]:
            cl.enqueue_barrier(queue, wait_for=events)
        yield _OpenclQueue(queue)
        if any(array.queue != queue for array in arrays):
            queue.finish()
    except cl.MemoryError as error:
        raise MemoryError(f"out of device memory: {error}") from None
    except cl.Error as error:
        raise ToolchainError(f"OpenCL failed on {queue.device.name}: {error}") from None


@lru_cache(maxsize=256)
def _build_kernels(context: Any, device: Any, kernels: DeviceModule) -> list[Any]:
    """Build `kernels` for `device`. pyopencl or the driver caches the binaries on disk."""
    if kernels.needs_float64 and not device.double_fp_config:
        raise ToolchainError(
            f'{device.name} does not support float64, which this kernel uses\n  use another device, or target="cpu"'
        )
    has_correct_rounding = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    flags = ["-w", _CORRECT_ROUNDING_FLAG] if has_correct_rounding else ["-w"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = cl.Program(context, kernels.source).build(flags, [device])
    return [cl.Kernel(program, name) for name, _, _ in kernels.signatures]


def _view_host_memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


class _BufferOwner:
    """Removes a buffer from a queue's table when it is finalized."""

    def __init__(self, table: dict[int, Any], buffer_id: int) -> None:
        self._table, self._buffer_id = table, buffer_id

    def __del__(self) -> None:
        self._table.pop(self._buffer_id, None)


class _OpenclQueue:
    """A `DeviceQueue` on a pyopencl command queue."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._buffers: dict[int, Any] = {}
        self._buffer_ids = itertools.count(1)

    def _register_buffer(self, buffer: Any) -> int:
        """Return the synthetic address of `buffer`, which is assigned on first use."""
        registered_id = next((n for n, registered in self._buffers.items() if registered == buffer), None)
        buffer_id = registered_id or next(self._buffer_ids)
        self._buffers[buffer_id] = buffer
        return (buffer_id << _OFFSET_BITS) + _BASE_OFFSET

    def _resolve_address(self, address: int) -> tuple[Any, int]:
        """Return the buffer and byte offset for `address`, or `(None, 0)` if no buffer contains it."""
        buffer_id, offset = divmod(address, 1 << _OFFSET_BITS)
        return (self._buffers[buffer_id], offset - _BASE_OFFSET) if buffer_id in self._buffers else (None, 0)

    def load_kernels(self, kernels: DeviceModule) -> KernelLauncher:
        kernel_objects = _build_kernels(self._queue.context, self._queue.device, kernels) if kernels.signatures else []
        return partial(self._launch_kernel, kernel_objects, kernels)

    def _launch_kernel(
        self, kernel_objects: Sequence[Any], kernels: DeviceModule, kernel_index: int, block_count: int, pointers: int
    ) -> None:
        kernel, (_, thread_count, dtypes) = kernel_objects[kernel_index], kernels.signatures[kernel_index]
        arguments = []
        for dtype, word in zip(dtypes, (ctypes.c_void_p * len(dtypes)).from_address(pointers), strict=True):
            if dtype == "address":
                buffer, offset = self._resolve_address(ctypes.c_uint64.from_address(word).value)
                arguments += [buffer, np.int64(offset)]
            else:
                arguments.append(ctypes.string_at(word, np.dtype(dtype).itemsize))
        with _launch_lock:
            for index, argument in enumerate(arguments):
                kernel.set_arg(index, argument)
            cl.enqueue_nd_range_kernel(self._queue, kernel, (block_count * thread_count,), (thread_count,))

    def allocate_memory(self, size: int) -> DeviceMemory:
        if size > self._queue.device.max_mem_alloc_size:
            raise make_allocation_error(size)
        address = self._register_buffer(cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size))
        return DeviceMemory(address, _BufferOwner(self._buffers, address >> _OFFSET_BITS))

    def copy_to_device(self, destination: int, source: int, size: int) -> None:
        buffer, offset = self._resolve_address(destination)
        cl.enqueue_copy(self._queue, buffer, _view_host_memory(source, size), dst_offset=offset)

    def copy_to_host(self, destination: int, source: int, size: int) -> None:
        buffer, offset = self._resolve_address(source)
        cl.enqueue_copy(self._queue, _view_host_memory(destination, size), buffer, src_offset=offset)

    def get_layout(self, array: Any) -> DeviceLayout:
        if array.size and not isinstance(array.base_data, cl.MemoryObjectHolder):
            raise TypeError("a pyopencl array must be backed by a buffer, not by shared virtual memory")
        address = self._register_buffer(array.base_data) + array.offset if array.size else 0
        return DeviceLayout(address, array.shape, array.strides, array.dtype, True)

    def wrap_array(self, layout: DeviceLayout, owner: object) -> Any:
        from pyopencl.array import Array

        buffer, offset = self._resolve_address(layout.address)
        return Array(self._queue, layout.shape, layout.dtype, data=buffer, offset=offset, strides=layout.strides)
