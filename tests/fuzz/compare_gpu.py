"""Run a program's CUDA kernels with random `GpuLimits`, on a GPU or else on the mock driver.

The mock driver exposes data races and out-of-bounds accesses.
"""

import random
from collections import Counter
from itertools import islice
from unittest import mock

from support import mock_cuda

import polyopt
from fuzz.compare import compare_call
from fuzz.programs import generate_calls
from polyopt.driver import target as target_module
from polyopt.target.tuning import GpuLimits


def compare_on_gpu(program):
    if not mock_cuda.has_gpu():
        mock_cuda.install_driver()
    choose = random.Random(program.seed).choice
    limits = GpuLimits(
        min_row_length=choose([1, 6, 1000]),
        saturating_thread_count=choose([1, 4096]),
        max_single_block_work=choose([0, 8192]),
        shared_bytes=choose([16, 4096]),
        scratch_bytes=choose([1, 1 << 20]),
        min_contraction_size=1,
        min_stencil_points=1,
        row_shapes=choose([(), ((32, 1),), ((64, 2),)]),
    )
    kernel = polyopt.from_source(program.source, target="cuda", math=program.math, allow_python=False)
    with mock.patch.object(target_module, "DEFAULT_GPU_LIMITS", limits), mock_cuda.record_launches() as launches:
        try:
            counts = Counter(compare_call(kernel, kernel.py_func, call) for call in islice(generate_calls(program), 2))
        except polyopt.UnsupportedError as error:
            return Counter({f"unsupported: {error.blockers[0].construct}": 1})
    return counts + Counter({"with launches": 1 if launches else 0})
