"""Calls with arrays that are already on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from typing import Any

from polyopt.runtime.gpu.backends import load_backend
from polyopt.runtime.gpu.device_api import DeviceLayout
from polyopt.runtime.gpu.host_callbacks import DeviceCallState, ProxyRegion, current_call_state
from polyopt.runtime.gpu.host_proxies import HostProxies
from polyopt.runtime.variants import BoundArguments
from polyopt.support.unpatched_modules import np

_HOST_TYPES = (np.ndarray, np.generic, int, float, complex, str, type(None))


def _flatten_values(values: Sequence[Any]) -> list[Any]:
    """Return the leaves of `values`, which may contain nested tuples and lists."""
    leaves: list[Any] = []
    for value in values:
        leaves += _flatten_values(value) if isinstance(value, (tuple, list)) else (value,)
    return leaves


def _map_leaves(value: Any, transform: Callable[[Any], Any]) -> Any:
    """Apply `transform` to the leaves of `value`. A container whose leaves are unchanged keeps its identity."""
    if not isinstance(value, (tuple, list)):
        return transform(value)
    items = [_map_leaves(item, transform) for item in value]
    is_unchanged = all(map(is_, items, value, strict=True))
    return value if is_unchanged else getattr(type(value), "_make", type(value))(items)


def find_device_arrays(target: str, args: BoundArguments) -> list[Any]:
    """Return the distinct device arrays of `target` in `args`, including those in tuples and lists."""
    candidates = {id(value): value for value in _flatten_values(args) if not isinstance(value, _HOST_TYPES)}
    return list(filter(load_backend(target).is_device_array, candidates.values())) if candidates else []


def copy_arguments_to_host(target: str, args: BoundArguments) -> BoundArguments:
    """Return `args` with each device array replaced by a NumPy copy, for callers that only inspect a call."""
    if not (arrays := find_device_arrays(target, args)):
        return args
    with load_backend(target).open_queue(arrays) as queue:
        state = DeviceCallState(queue)
        proxies_by_id = HostProxies(arrays, state).by_array_id
        for region in state.regions:
            queue.copy_to_host(region.start, region.memory.address, region.size)
    result: BoundArguments = _map_leaves(args, lambda value: proxies_by_id.get(id(value), value))
    return result


def call_with_device_arrays(
    target: str,
    args: BoundArguments,
    arrays: Sequence[Any],
    is_compiled: Callable[[BoundArguments], bool],
    run: Callable[[BoundArguments], Any],
) -> Any:
    """Call `run` with host proxies for the device `arrays` in `args`, and convert its results to device arrays.

    Unless `is_compiled` accepts the proxy arguments, the data is copied to the host and back for the interpreter.
    """
    with load_backend(target).open_queue(arrays) as queue:
        state = DeviceCallState(queue)
        proxies = HostProxies(arrays, state)
        proxies_by_id = proxies.by_array_id
        proxy_args = _map_leaves(args, lambda value: proxies_by_id.get(id(value), value))
        results_by_id = {id(proxies_by_id[id(array)]): array for array in arrays}
        results_by_id |= {id(value): value for value in _flatten_values(args) if isinstance(value, np.ndarray)}
        result = (
            _call_with_state(state, run, proxy_args)
            if is_compiled(proxy_args)
            else _call_with_host_copies(state, run, proxy_args)
        )

        def convert_result(value: Any) -> Any:
            if type(value) is np.ndarray and id(value) not in results_by_id:
                results_by_id[id(value)] = _to_device_array(value, state, args)
            return results_by_id.get(id(value), value)

        result = _map_leaves(result, convert_result)
        proxies.release_groups()
        return result


def run_on_host(run: Callable[[BoundArguments], Any], args: BoundArguments) -> Any:
    """Return `run(args)` from within a compiled call, copying any device arrays of that call to the host and back."""
    state = current_call_state.get()
    return _call_with_state(None, partial(_call_with_host_copies, state, run), args) if state else run(args)


def _call_with_state(state: DeviceCallState | None, run: Callable[[BoundArguments], Any], args: BoundArguments) -> Any:
    token = current_call_state.set(state)
    try:
        return run(args)
    finally:
        current_call_state.reset(token)


def _call_with_host_copies(state: DeviceCallState, run: Callable[[BoundArguments], Any], args: BoundArguments) -> Any:
    state.has_host_data = True
    for region in state.regions:
        state.queue.copy_to_host(region.start, region.memory.address, region.size)
    writable = (value for value in _flatten_values(args) if isinstance(value, np.ndarray) and value.flags.writeable)
    writable_regions = {
        containing_region.start: containing_region
        for value in writable
        if (containing_region := state.find_region(value.ctypes.data))
    }
    try:
        return run(args)
    finally:
        for region in writable_regions.values():
            state.queue.copy_to_device(region.memory.address, region.start, region.size)


def _to_device_array(array: np.ndarray[Any, Any], state: DeviceCallState, args: BoundArguments) -> Any:
    """Return the result `array` as a device array. An object array or a view of a NumPy argument is unchanged."""
    start = array.ctypes.data
    region = state.find_region(start)
    if region is None:
        if array.dtype.hasobject or any(
            isinstance(a, np.ndarray) and np.may_share_memory(a, array) for a in _flatten_values(args)
        ):
            return array
        low, high = np.lib.array_utils.byte_bounds(array) if array.size else (start, start)
        region = ProxyRegion(low, high - low, state.queue.allocate_memory(max(high - low, 1)))
        if array.size:
            state.queue.copy_to_device(region.memory.address, low, region.size)
    address = region.memory.address + start - region.start
    return state.queue.wrap_array(
        DeviceLayout(address, array.shape, array.strides, array.dtype, array.flags.writeable), region.memory.owner
    )
