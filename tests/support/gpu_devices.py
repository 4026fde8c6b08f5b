"""Detect the testable GPU targets, and define limits that send small inputs to the kernels for large ones."""

import shutil

import pytest

import polyopt
from polyopt.driver import target as target_module
from polyopt.runtime.gpu.backends import load_backend
from polyopt.target.tuning import GpuLimits
from support import mock_cuda

SMALL_LIMITS = GpuLimits(
    min_row_length=20,
    row_shapes=((64, 2),),
    saturating_thread_count=64,
    max_single_block_work=16,
    shared_bytes=512,
    min_contraction_size=200,
    min_large_contraction_size=15000,
    min_stencil_points=200,
)


def install_mock_driver():
    pytest.importorskip("cuda.bindings", reason="CUDA tests need polyopt[cuda]")
    if mock_cuda.has_gpu() or not shutil.which("g++"):
        pytest.skip("the mock CUDA driver needs g++, and a machine without a real one")
    return mock_cuda.install_driver()


def require_target(target):
    """Return `target`, or skip the test if it is unavailable. Without a GPU, CUDA runs on the mock driver."""
    if target == "cuda" and not mock_cuda.has_gpu():
        install_mock_driver()
    try:
        load_backend(target).describe_device()
    except polyopt.ToolchainError as error:
        pytest.skip(str(error).splitlines()[0])
    return target


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(target_module, "DEFAULT_GPU_LIMITS", SMALL_LIMITS)


@pytest.fixture
def launches():
    with mock_cuda.record_launches() as kernel_indices:
        yield kernel_indices
