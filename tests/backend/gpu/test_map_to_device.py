"""The host program and the kernels that `map_to_device` creates."""

import numpy as np
import pytest
from support.passes import find_statements, run_through_pass

from polyopt.ir.gpu import GpuKernel, Launch
from polyopt.ir.traversal import collect_stores


@pytest.mark.covers_pass("map_to_device")
def test_parallel_loop_becomes_the_launch_of_a_kernel():
    result = run_through_pass("map_to_device", lambda a: a + 1, np.ones(99), name="cuda")
    (launch,), (kernel,) = find_statements(result.after, Launch), result.after.module.functions
    assert not result.before.module.functions and isinstance(kernel, GpuKernel) and launch.callee == kernel.name
    assert collect_stores(kernel.body)


def test_scalar_code_stays_on_the_host():
    result = run_through_pass("map_to_device", lambda x: x + 1, 1.0, name="cuda")
    assert not find_statements(result.after, Launch) and not result.after.module.functions
