"""DLPack import and export for GPU memory.

NumPy creates and consumes the capsules, and so implements their ownership protocol. It supports only host memory, so
the capsule's device field is rewritten. The intermediate NumPy arrays are never dereferenced.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

from polyopt.runtime.gpu.device_api import DeviceLayout
from polyopt.support.unpatched_modules import np

_CPU_DEVICE_TYPE, CUDA_DEVICE_TYPE = 1, 2
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _get_device_field(capsule: object) -> Any:
    name = _get_capsule_name(capsule)
    return (ctypes.c_int32 * 2).from_address(_get_capsule_pointer(capsule, name) + _DEVICE_OFFSETS[name])


def is_on_gpu(value: Any) -> bool:
    """Return whether `value` supports DLPack and reports a CUDA device."""
    return hasattr(type(value), "__dlpack_device__") and value.__dlpack_device__()[0] == CUDA_DEVICE_TYPE


def import_array(array: Any, stream: int) -> tuple[DeviceLayout, object]:
    """Return the layout of `array`, and an object that keeps it valid in `stream` while it is referenced."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    device = _get_device_field(capsule)
    original_device, device[:] = device[:], (_CPU_DEVICE_TYPE, 0)
    try:
        view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    finally:
        device[:] = original_device
    address = view.ctypes.data if view.size else 0
    return DeviceLayout(address, view.shape, view.strides, view.dtype, view.flags.writeable), view


def export_capsule(layout: DeviceLayout, owner: object, ordinal: int, max_version: tuple[int, int] | None) -> object:
    """Return a capsule for `layout` that keeps `owner` alive. Without `max_version`, it has no read-only flag."""
    address, shape, strides, dtype, writable = layout
    data = address, not writable and max_version is not None
    interface = {"shape": shape, "typestr": dtype.str, "data": data, "strides": strides, "version": 3}
    view: Any = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    capsule = view.__dlpack__(max_version=max_version) if max_version else view.__dlpack__()
    _get_device_field(capsule)[:] = CUDA_DEVICE_TYPE, ordinal
    return capsule
