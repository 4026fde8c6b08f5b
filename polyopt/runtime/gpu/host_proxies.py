"""Host proxies: for each device array, a NumPy array of the same layout over uncommitted memory.

With proxies, the CPU dispatcher selects variants and checks their guards, arrays that overlap on the device overlap on
the host, and no data is copied. Mapping the memory takes longer than many kernels, so later calls reuse it.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from polyopt.runtime.gpu.device_api import DeviceLayout, DeviceMemory
from polyopt.runtime.gpu.host_callbacks import DeviceCallState, ProxyRegion
from polyopt.support.unpatched_modules import math, np

_ALIGNMENT = 16

_ProxyGroup = tuple[int, list[np.ndarray[Any, Any]]]
"""The start address of a proxy region, and the arrays in it."""


@lru_cache(maxsize=256)
def _get_offset_bounds(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Return the lowest and highest byte offset of an element, relative to the first element."""
    axis_spans = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in axis_spans), sum(max(span, 0) for span in axis_spans)


@lru_cache(maxsize=64)
def _get_free_list(key: tuple[object, ...]) -> list[_ProxyGroup]:
    """Return the mutable list of unused proxy groups with the alignment and layouts in `key`."""
    return []


def _group_overlapping_arrays(
    arrays: Sequence[tuple[Any, DeviceLayout]],
) -> Iterator[tuple[int, int, list[tuple[Any, DeviceLayout]]]]:
    """Yield the start, end and members of each maximal address range covered by overlapping `arrays`."""
    spans = []
    for pair in arrays:
        address, shape, strides, dtype, _ = pair[1]
        low, high = _get_offset_bounds(shape, strides)
        spans.append((address + low, address + high + dtype.itemsize, pair))
    start, end, members = 0, 0, list[tuple[Any, DeviceLayout]]()
    for low, high, pair in sorted(spans, key=itemgetter(0)):
        if members and low >= end:
            yield start, end, members
            members = []
        start, end = start if members else low, max(end, high)
        members.append(pair)
    if members:
        yield start, end, members


def _allocate_proxy_group(low: int, high: int, layouts: Sequence[DeviceLayout]) -> _ProxyGroup:
    memory = np.empty(high - low + _ALIGNMENT, np.uint8)
    padding, proxies = (low - memory.ctypes.data) % _ALIGNMENT, []
    for address, shape, strides, dtype, writable in layouts:
        proxies.append(np.ndarray(shape, dtype, memory, padding + address - low, strides))
        proxies[-1].flags.writeable = writable
    return memory.ctypes.data + padding, proxies


class HostProxies:
    """The proxies for the device `arrays` of one call. Their regions are added to `state`."""

    def __init__(self, arrays: Sequence[Any], state: DeviceCallState) -> None:
        self.by_array_id: dict[int, Any] = {}
        """The proxy for each device array, by its `id`."""
        self._state, self._acquired_groups, nonempty_arrays = state, list[tuple[list[_ProxyGroup], _ProxyGroup]](), []
        for array in arrays:
            layout = state.queue.get_layout(array)
            if math.prod(layout.shape):
                nonempty_arrays.append((array, layout))
            else:
                self.by_array_id[id(array)] = np.empty(layout.shape, layout.dtype)
        for low, high, members in _group_overlapping_arrays(nonempty_arrays):
            free_list = _get_free_list(
                (low % _ALIGNMENT, *[(layout.address - low, layout[1:]) for _, layout in members])
            )
            try:
                group = free_list.pop()
            except IndexError:
                group = _allocate_proxy_group(low, high, [layout for _, layout in members])
            self._acquired_groups.append((free_list, group))
            state.regions.append(ProxyRegion(group[0], high - low, DeviceMemory(low, members)))
            for (array, _), proxy in zip(members, group[1], strict=True):
                self.by_array_id[id(array)] = proxy

    def release_groups(self) -> None:
        """Return the groups to their free lists, unless the host has accessed them, which commits their pages."""
        for free_list, group in () if self._state.has_host_data else self._acquired_groups:
            free_list.append(group)
