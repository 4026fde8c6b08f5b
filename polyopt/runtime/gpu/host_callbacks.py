"""Run a host program, and implement the callbacks of `include/device.h` on a device queue."""

import threading
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from polyopt._abi import ffi
from polyopt._dispatch import Variant
from polyopt.runtime import bind_arguments, variants
from polyopt.runtime.fingerprint import compute_fingerprint
from polyopt.runtime.gpu.backends import load_backend
from polyopt.runtime.gpu.device_api import DeviceMemory, DeviceModule, DeviceQueue, KernelLauncher
from polyopt.runtime.variant_metadata import (
    AccessKind,
    Expectation,
    PassingMode,
    VariantInput,
    VariantMetadata,
)
from polyopt.runtime.variants import BoundArguments

_MAX_FREE_BLOCKS = 8


class ProxyRegion(NamedTuple):
    """A host address range that represents device `memory`. It holds data only if the host has to access it."""

    start: int
    size: int
    memory: DeviceMemory


@dataclass
class DeviceCallState:
    """The state of a call whose arguments include device arrays."""

    queue: DeviceQueue
    regions: list[ProxyRegion] = field(default_factory=list)
    has_host_data: bool = False
    """Whether the host may have accessed the memory of any region."""

    def find_region(self, address: int) -> ProxyRegion | None:
        """Return the region that contains the host `address`, or None."""
        for region in self.regions:
            if 0 <= address - region.start < (region.size or 1):
                return region
        return None


current_call_state: ContextVar[DeviceCallState | None] = ContextVar("current_call_state", default=None)


@dataclass
class _DeviceCallbacks:
    """The implementation of `po_device` for one call. Its methods are named after the C struct's fields."""

    queue: DeviceQueue
    launcher: KernelLauncher
    state: DeviceCallState | None
    live_blocks: dict[int, tuple[int, DeviceMemory]] = field(default_factory=dict)
    free_blocks: list[tuple[int, DeviceMemory]] = field(default_factory=list)
    """Retained for the next iteration of a host loop, which allocates the same sizes."""
    error: BaseException | None = None

    def allocate(self, size: int, address: Any) -> None:
        block = next((block for block in self.free_blocks if block[0] == size), None)
        if block:
            self.free_blocks.remove(block)
        else:
            try:
                block = size, self.queue.allocate_memory(size)
            except MemoryError:
                self.free_blocks.clear()
                block = size, self.queue.allocate_memory(size)
        self.live_blocks[block[1].address] = block
        address[0] = block[1].address

    def release(self, address: int) -> None:
        self.free_blocks = [self.live_blocks.pop(address), *self.free_blocks][:_MAX_FREE_BLOCKS]

    def upload(self, destination: int, source: int, size: int) -> None:
        self.queue.copy_to_device(destination, source, size)

    def download(self, destination: int, source: int, size: int) -> None:
        self.queue.copy_to_host(destination, source, size)
        if self.state and self.state.find_region(destination):
            self.state.has_host_data = True

    def launch(self, kernel_index: int, block_count: int, pointers: int) -> None:
        self.launcher(kernel_index, block_count, pointers)

    def locate(self, start: int) -> int:
        region = self.state and self.state.find_region(start)
        return region.memory.address + start - region.start if region else 0

    def adopt_result(self, start: int, size: int, address: int) -> None:
        assert self.state
        _, memory = self.live_blocks.pop(address - start % 16)
        self.state.regions.append(ProxyRegion(start, size, DeviceMemory(address, memory.owner)))


class _ThreadState(threading.local):
    callbacks: _DeviceCallbacks | None = None


_thread_state = _ThreadState()


def _record_error(error_type: object, error: BaseException, traceback: object) -> None:
    if _thread_state.callbacks:
        _thread_state.callbacks.error = _thread_state.callbacks.error or error


def _create_callback(name: str, signature: str, error_value: int = 1) -> Any:
    """Return a C function that calls the method `name` of this thread's callbacks.

    On any exception, including `KeyboardInterrupt`, it returns `error_value`.
    """
    return ffi.callback(
        signature, lambda *args: getattr(_thread_state.callbacks, name)(*args) or 0, error_value, _record_error
    )


_CALLBACKS = (
    _create_callback("allocate", "int(size_t, uint64_t *)"),
    _create_callback("release", "int(uint64_t)"),
    _create_callback("upload", "int(uint64_t, uintptr_t, size_t)"),
    _create_callback("download", "int(uintptr_t, uint64_t, size_t)"),
    _create_callback("launch", "int(int, int64_t, uintptr_t)"),
    _create_callback("locate", "uint64_t(uintptr_t)", 0),
    _create_callback("adopt_result", "int(uintptr_t, size_t, uint64_t)"),
)
_CALLBACK_TABLE = [ffi.cast("void *", callback) for callback in _CALLBACKS]
_HOST_ARRAY_CALLBACK_TABLE = [*_CALLBACK_TABLE[:-2], ffi.NULL, ffi.NULL]


class _HostProgram:
    """Compiled host code, whose last argument is the address of its `po_device`.

    It runs for any function with the code object of `func`, and holds no reference to `func`.
    """

    def __init__(self, metadata: VariantMetadata, func: FunctionType) -> None:
        self.kernels = DeviceModule(*metadata.kernels)
        self._backend = load_backend(self.kernels.target)
        parameter_count = len(bind_arguments.get_parameter_names(func.__code__))
        device_input = VariantInput(
            AccessKind.ARGUMENT,
            operand=parameter_count,
            expectation=Expectation.INSTANCE,
            fingerprint=compute_fingerprint(int),
        )
        parameters = (*metadata.parameters, (len(metadata.inputs), PassingMode.NUMBER))
        self._variant = variants.create_compiled_variant(
            metadata._replace(inputs=(*metadata.inputs, device_input), parameters=parameters)
        )

    def can_run(self, func: FunctionType, args: BoundArguments) -> bool:
        return self._variant.can_run(func, (*args, 0))

    def run_program(self, func: FunctionType, args: BoundArguments) -> Any:
        if state := current_call_state.get():
            return self._run_on_queue(state.queue, state, func, args)
        with self._backend.open_queue(()) as queue:
            return self._run_on_queue(queue, None, func, args)

    def _run_on_queue(
        self, queue: DeviceQueue, state: DeviceCallState | None, func: FunctionType, args: BoundArguments
    ) -> Any:
        callbacks = _DeviceCallbacks(queue, queue.load_kernels(self.kernels), state)
        device = ffi.new("void *[8]", _CALLBACK_TABLE if state else _HOST_ARRAY_CALLBACK_TABLE)
        flags = ffi.cast("int *", device + len(_CALLBACK_TABLE))
        flags[0] = True
        outer_callbacks, _thread_state.callbacks = _thread_state.callbacks, callbacks
        try:
            return self._variant.run_call(func, (*args, int(ffi.cast("intptr_t", device))))
        finally:
            _thread_state.callbacks, error, callbacks.error = outer_callbacks, callbacks.error, None
            callbacks.free_blocks.clear()
            if error or flags[1]:
                raise error or MemoryError("cannot allocate memory for a copy from the device") from None


def create_device_variant(metadata: VariantMetadata, func: FunctionType) -> Variant:
    """Return a variant of `func` that runs the host program that `metadata` describes."""
    program = _HostProgram(metadata, func)
    return variants.create_delegating_variant((), metadata.priority, program.run_program, program.can_run)
