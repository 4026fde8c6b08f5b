"""The interface of a device backend. A device address is an integer that supports pointer arithmetic."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from polyopt.support.unpatched_modules import np


class DeviceModule(NamedTuple):
    """The source and signatures of the kernels of one host program."""

    target: str
    source: str
    signatures: tuple[tuple[str, int, tuple[str, ...]], ...]
    """Each kernel's name, its threads per block, and for each parameter its dtype or "address"."""
    needs_float64: bool


class DeviceLayout(NamedTuple):
    """An array in a device's memory. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    writable: bool


class DeviceMemory(NamedTuple):
    """An allocation that is valid while `owner` is referenced."""

    address: int
    owner: object


KernelLauncher = Callable[[int, int, int], None]
"""Takes the kernel index, the block count, and the address of an array of pointers to the argument values."""


class DeviceQueue(Protocol):
    """The in-order command queue of one call. Host memory may be reused as soon as a method returns."""

    def load_kernels(self, kernels: DeviceModule) -> KernelLauncher: ...
    def allocate_memory(self, size: int) -> DeviceMemory: ...
    def copy_to_device(self, destination: int, source: int, size: int) -> None: ...
    def copy_to_host(self, destination: int, source: int, size: int) -> None: ...
    def get_layout(self, array: Any) -> DeviceLayout: ...
    def wrap_array(self, layout: DeviceLayout, owner: object) -> Any:
        """Return an array of the same library as the call's. `owner` is a `DeviceMemory.owner` or an argument."""


class DeviceBackend(Protocol):
    """The module-level functions of a backend."""

    def is_device_array(self, value: object) -> bool: ...
    def open_queue(self, arrays: Sequence[Any]) -> AbstractContextManager[DeviceQueue]:
        """Open a queue for a call with the device `arrays`, ordered after their pending operations."""

    def describe_device(self) -> str: ...


def make_allocation_error(size: int) -> MemoryError:
    """Return the error for a failed device allocation of `size` bytes."""
    return MemoryError(f"cannot allocate {size:,} bytes on the device")
