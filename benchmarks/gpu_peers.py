"""The array libraries that polyopt is timed against on a device, and how each compiles a case."""

import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.gpu_cases import GpuCase


def _repeat_step(step: Callable, steps: int) -> Callable:
    def run_steps(*arrays: Any) -> Any:
        for _ in range(steps):
            arrays = step(*arrays)
        return arrays[0]

    return run_steps if steps else step


@dataclass(frozen=True)
class ArrayLibrary:
    """An array module, with functions to transfer its arrays, synchronize its device and compile a peer."""

    module: Any
    to_device: Callable
    to_host: Callable
    synchronize: Callable
    compile: Callable[[Callable, int], Callable] = _repeat_step
    """Takes a step function and the step count, which is 0 for a function without a time loop."""

    def compile_peer(self, case: GpuCase) -> Callable:
        return self.compile(lambda *arrays: case.peer(self.module, *arrays), case.steps)


NUMPY = ArrayLibrary(np, np.copy, np.asarray, lambda result: None)


def load_cupy() -> ArrayLibrary:
    cupy = importlib.import_module("cupy")
    return ArrayLibrary(cupy, cupy.asarray, cupy.asnumpy, lambda result: cupy.cuda.Device().synchronize())


def load_torch() -> ArrayLibrary:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch = importlib.import_module("torch")
    torch.set_float32_matmul_precision("highest")
    return ArrayLibrary(
        torch,
        partial(torch.tensor, device="cuda"),
        lambda array: array.cpu().numpy(),
        lambda result: torch.cuda.synchronize(),
        lambda step, steps: _repeat_step(torch.compile(step, dynamic=False), steps),
    )


def load_jax() -> ArrayLibrary:
    """Return the JAX adapter, which compiles a time loop together with its step."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")

    def compile_time_loop(step: Callable, steps: int) -> Callable:
        def run_steps(*arrays: Any) -> Any:
            return jax.lax.fori_loop(0, steps, lambda _, state: step(*state), arrays)[0]

        return jax.jit(run_steps if steps else step)

    return ArrayLibrary(jax.numpy, jax.numpy.asarray, np.asarray, jax.block_until_ready, compile_time_loop)


def load_cuda_libraries() -> Iterator[tuple[str, ArrayLibrary]]:
    for name, load_library in (("cupy", load_cupy), ("torch", load_torch), ("jax", load_jax)):
        if find_spec(name):
            yield name, load_library()


def load_pyopencl() -> ArrayLibrary:
    import pyopencl.array

    queue = pyopencl.CommandQueue(pyopencl.create_some_context(interactive=False))
    return ArrayLibrary(
        None, partial(pyopencl.array.to_device, queue), lambda a: a.get(), lambda result: queue.finish()
    )
