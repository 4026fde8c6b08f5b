"""Select the device backend of a target. Each backend is imported on first use, because its packages are optional."""

from functools import cache

from polyopt.errors import ToolchainError
from polyopt.runtime.gpu.device_api import DeviceBackend
lazy from polyopt.runtime.gpu import cuda, opencl


@cache
def load_backend(target: str) -> DeviceBackend:
    """Import the backend for `target`. Raise `ToolchainError` if its packages are not installed."""
    try:
        if target == "cuda":
            return cuda
        return opencl
    except ImportError as error:
        raise ToolchainError(f'target="{target}" cannot be used: {error}\n  pip install "polyopt[{target}]"') from None
