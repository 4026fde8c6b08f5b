"""Compile CUDA source with NVRTC, which needs no GPU."""

from typing import Any

from cuda.bindings import nvrtc

from polyopt.errors import ToolchainError
from polyopt.support import cache

_OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--disable-warnings", "--no-cache")
_INSTALL_HINT = 'pip install "polyopt[cuda]"'


def _check_status(result: tuple[Any, ...]) -> Any:
    """Return the outputs in an NVRTC call's `result`, or raise `ToolchainError` for the status in its first item."""
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise ToolchainError(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else values


def _get_version() -> list[int]:
    try:
        return list(_check_status(nvrtc.nvrtcVersion()))
    except RuntimeError as error:
        raise ToolchainError(f"NVRTC was not found: {str(error).splitlines()[0]}\n  {_INSTALL_HINT}") from None


def compile_cuda(source: str, architecture: int) -> bytes:
    """Return the cached cubin of `source` for `architecture` (such as 90), or PTX if NVRTC does not list that."""
    key = cache.make_key("cuda", _get_version(), architecture, _OPTIONS, source)
    image = next((content for _, content in cache.iterate_entries(key)), None)
    if image is None:
        image = _run_nvrtc(source, architecture)
        cache.add_entry(key, image)
    return image


def _run_nvrtc(source: str, architecture: int) -> bytes:
    supported = [number for number in _check_status(nvrtc.nvrtcGetSupportedArchs()) if number <= architecture]
    if not supported:
        raise ToolchainError(
            f"NVRTC {_get_version()[0]} does not support compute capability {architecture / 10}\n"
            "  install cuda-bindings and NVRTC for an older release of CUDA"
        )
    is_exact_match = max(supported) == architecture
    options = [f"--gpu-architecture={'sm' if is_exact_match else 'compute'}_{max(supported)}", *_OPTIONS]
    program = _check_status(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))

    def read_output(kind: str) -> bytes:
        content = bytearray(_check_status(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _check_status(getattr(nvrtc, f"nvrtcGet{kind}")(program, content))
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = read_output("ProgramLog").rstrip(b"\0").decode(errors="replace").splitlines()
            raise ToolchainError("\n  ".join([f"NVRTC failed with {status.name}", *log[:6]]))
        return read_output("CUBIN" if is_exact_match else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
