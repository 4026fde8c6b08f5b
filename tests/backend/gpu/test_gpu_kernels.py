"""Compare each GPU mapping with the interpreter, at sizes on both sides of the host program's thresholds."""

import numpy as np
import pytest
from support import assert_matches_interpreter
from support.call_programs import INDEX, A, B, N, Y, make_caller
from support.gpu_devices import launches, require_target, small_limits  # noqa: F401
from support.run_ir import IRKernel

import polyopt
from polyopt import ir
from polyopt.backend.gpu.map_to_device import map_to_device
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.emit.gpu.kernels import collect_kernels, emit_device_source, get_kernel_signatures, needs_float64
from polyopt.ir.gpu import SharedAlloc
from polyopt.ir.ops import OPERATIONS
from polyopt.ir.remarks import collect_remarks
from polyopt.ir.traversal import collect_calls
from polyopt.runtime.gpu.backends import load_backend
from polyopt.runtime.gpu.device_api import DeviceModule

CASES = {}


def case(*inputs, remark, exact=False):
    def register_case(func):
        CASES[func.__name__] = func, inputs, remark, exact
        return func

    return register_case


def make_floats(*shape, dtype=np.float64):
    return np.random.default_rng(sum(shape)).uniform(0.5, 2, shape).astype(dtype)


def make_integers(high, *shape):
    return np.random.default_rng(high).integers(0, high, shape)


@case(
    *((make_floats(*s), make_floats(s[-1])) for s in [(5, 7, 9), (2, 40, 300), (70, 3, 5)]),
    remark="one thread",
    exact=True,
)
def elementwise(kernel, half):
    return np.sqrt(kernel[:, ::-1] * half + 1.5) / kernel


@case(
    *((make_floats(*s, dtype=np.float32),) for s in [(9, 6), (5, 70), (50, 300), (2, 500)]),
    remark="cached in registers",
)
def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


@case(*((make_floats(n, m), make_floats(m)) for n, m in [(3, 100), (3, 700)]), remark="cached in registers")
def rescaled_in_place(x, w):
    for i in range(x.shape[0]):
        squares, top = np.empty(x.shape[1]), 0.0
        for j in range(x.shape[1]):
            squares[j] = np.sin(x[i, j]) ** 2 * w[j]
            top = max(top, squares[j])
        total = 0.0
        for j in range(x.shape[1]):
            x[i, j] -= squares[j] / top
            total += x[i, j] * w[j]
        for j in range(x.shape[1]):
            x[i, j] = x[i, j] * w[j] / total + squares[j] / top


@case(*((make_floats(*s, dtype=np.float32),) for s in [(21, 40), (5, 9)]), remark="one thread", exact=True)
def gradients(a):
    slope = a[2:, 1:-1] - a[:-2, 1:-1] + (a[1:-1, 2:] - a[1:-1, :-2])
    return slope[:-1] * slope[1:] + slope[1:]


@case((make_floats(300, 7),), (make_floats(3, 200),), remark="atomic")
def sums(a):
    return a.sum(axis=0), a.max()


@case((make_integers(9, 700), make_floats(700), 9), (make_integers(12, 50), make_floats(50), 9), remark="atomic")
def scatter(labels, weights, bins):
    total, largest = np.zeros(bins), np.zeros(bins)
    for i in range(len(labels)):
        total[labels[i]] += weights[i]
        largest[labels[i]] = max(largest[labels[i]], weights[i])
    return total, largest


@case((make_floats(90, 30), np.zeros(20)), remark="atomic")
def guarded_updates(a, out):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            if j * 100_000 + i % 20 < len(out):
                out[j * 100_000 + i % 20] += a[i, j]


@case(
    *((make_floats(n, k), make_floats(k, m)) for n, k, m in [(70, 19, 67), (5, 30, 6)]),
    remark="register tiles",
    exact=True,
)
def min_plus(a, b):
    c = np.empty((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            best = np.inf
            for k in range(a.shape[1]):
                best = min(best, a[i, k] + b[k, j])
            c[i, j] = best + 1
    return c


@case(
    *(
        (make_floats(n, k, dtype=np.float32), make_floats(m, k, dtype=np.float32))
        for n, k, m in [(131, 50, 129), (65, 33, 66)]
    ),
    remark="register tiles",
)
def product(a, b):
    return a @ b.T


@case((make_floats(11, 30, 27), 5), (make_floats(4, 5, 6), 3), remark="4 sweeps", exact=True)
def heat_in_place(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1, 1:-1] += 0.1 * (u[:-2, 1:-1, 1:-1] + u[2:, :-2, 2:] - u[1:-1, 2:, 1:-1] - u[1:-1, 1:-1, :-2])


@case(
    *((make_floats(n, m), make_floats(n, m) + 1, t) for n, m, t in [(30, 140, 9), (6, 7, 9)]),
    remark="8 sweeps",
    exact=True,
)
def jacobi(u, v, steps):
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u[1:-1, 1:-1] = 0.25 * (v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:])


@case(*((make_integers(3, n), make_integers(4, m)) for n, m in [(9, 14), (45, 60)]), remark="wavefronts", exact=True)
def common_subsequence(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    for i in range(len(a)):
        for j in range(len(b)):
            table[i + 1, j + 1] = max(table[i, j + 1], table[i + 1, j], table[i, j] + (a[i] == b[j]))
    return table[-1, -1]


@case((make_floats(40, 9), 3), remark="runs on the host", exact=True)
def partly_serial(a, k):
    total = np.empty(a.shape[0])
    total[:] = a[:, k] * 2
    for i in range(1, len(total)):
        total[i] = total[i] * 0.5 + total[i - 1] * 0.25
    a[:, 0] = total
    a[0, 1] = total[-1]
    return total[::2]


def build_host_program(func, args, target="cuda"):
    return lower_program(polyopt.jit(func, target=target).program(*args).optimize(), target)


def lower_program(program, target):
    with collect_remarks() as remarks:
        return pipelines.generate_code(program.scop_function, Target(name=target)), remarks


@pytest.mark.parametrize("target", ["opencl", "cuda"])
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_interpreter(name, target, launches):  # noqa: F811
    func, inputs, _, exact = CASES[name]
    kernel = polyopt.jit(func, target=require_target(target), allow_python=False)
    for args in inputs:
        assert_matches_interpreter(kernel, *args, exact=exact)
    min_kernel_count = 1 if name in ("elementwise", "gradients") else min(len(inputs), 2)
    assert len(set(launches)) >= min_kernel_count


@pytest.mark.parametrize("name", CASES)
def test_expected_mapping_is_selected_and_compiles_with_nvrtc(name):
    func, inputs, remark, _ = CASES[name]
    host, remarks = build_host_program(func, inputs[0])
    assert any(remark in actual.text for actual in remarks), remarks
    pytest.importorskip("cuda.bindings", reason="compiling CUDA needs polyopt[cuda]")
    from polyopt.runtime.gpu.nvrtc import compile_cuda

    assert compile_cuda(emit_device_source(host, "cuda"), 90).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["min_plus", "product", "heat_in_place"])
def test_tiles_fit_the_local_memory_of_any_opencl_device(name):
    func, inputs, _, _ = CASES[name]
    kernels = collect_kernels(build_host_program(func, inputs[0], "opencl")[0])
    shared_bytes = (
        sum(s.capacity * s.buffer.type.bytes for s in kernel.body if isinstance(s, SharedAlloc)) for kernel in kernels
    )
    assert 8 << 10 < max(shared_bytes) <= 32 << 10


def test_stencil_pipeline_fuses_into_one_kernel():
    def blur(a):
        rows = a[:-2] * 0.25 + a[1:-1] * 0.5 + a[2:] * 0.25
        return rows[:, :-2] * 0.25 + rows[:, 1:-1] * 0.5 + rows[:, 2:] * 0.25

    assert len(collect_kernels(build_host_program(blur, ["f32[N,M]"])[0])) == 1


def test_a_loop_bound_to_blocks_gets_one_block_per_iteration():
    def scale(a):
        for i in range(a.shape[0]):
            for j in range(a.shape[1]):
                a[i, j] *= i + j

    program = (
        polyopt.jit(scale, target=require_target("opencl")).program("f64[N,M]").bind("i", "block").bind("j", "thread")
    )
    assert any("i: one block" in note.text for note in lower_program(program, "opencl")[1])
    assert_matches_interpreter(program.compile(), make_floats(5, 200), exact=True)


@pytest.mark.parametrize("kind", ["block", "dynamic"])
def test_a_schedule_tree_binds_loops_to_blocks(kind):
    def double(a):
        for i in range(a.shape[0]):
            a[i] *= 2

    program = polyopt.jit(double, target="opencl").program("f64[N]")
    tree = str(program.bind("i", "block").scops[0].tree)
    assert "for i in block(" in tree
    host, remarks = lower_program(program.reschedule(tree.replace("block", kind)), "opencl")
    assert any("i: one block" in remark.text for remark in remarks)
    assert [call.callee for call in collect_calls(host.body)] == [kernel.name for kernel in collect_kernels(host)]


def test_recursive_call_runs_on_the_host_between_launches(launches):  # noqa: F811
    body = (
        ir.For(INDEX, ir.ZERO, N, (ir.Assign(B[INDEX], A[INDEX] * 2),)),
        ir.Call("sum_suffix", (B, ir.ZERO), (Y,)),
        ir.For(INDEX, ir.ZERO, N, (ir.Assign(A[INDEX], B[INDEX] + Y),)),
    )
    target = require_target("cuda")
    host = pipelines.optimize_function(make_caller(*body, hints={N: 40}), Target(name=target))
    actual = np.ones(40)
    IRKernel(host, target=target)(actual, np.zeros(40))
    assert (actual == 82).all()
    assert len(launches) == 2


def test_strict_sums_stay_in_order(launches):  # noqa: F811
    def columns(a, out):
        for i in range(a.shape[0]):
            for j in range(a.shape[1]):
                out[j] += a[i, j] * a[i, j]

    assert_matches_interpreter(
        columns, make_floats(200, 30), make_floats(30), exact=True, target=require_target("cuda"), math="strict"
    )
    assert len(launches) == 1


def test_every_operation_compiles():
    """The printers share the CPU's helper functions, which must stay valid in both dialects."""
    float_operations = [name for name, operation in OPERATIONS.items() if operation.is_libm]
    float_operations += ["minimum", "maximum", "fma", "div", "isinf", "signbit"]
    integer_operations = ["truncdiv", "truncmod", "pow", "shl", "shr", "and", "or", "xor", "not"]
    common_operations = ["add", "sub", "mul", "neg", "abs", "floordiv", "mod", "min", "max", "isnan", "lt"]
    n, i, body, arrays = ir.Var("n", ir.INT), ir.Var("i", ir.INT), [], []
    for type_ in (ir.F32, ir.F64, ir.I8, ir.U32, ir.I64):
        arrays.append(a := ir.make_buffer(f"a{type_}", type_, (n,)))
        for name in [
            *common_operations,
            *(float_operations if type_.is_float else integer_operations),
            *(["mul_overflows", "ratio"] if type_ == ir.I64 else []),
        ]:
            body.append(ir.Assign(a[i], ir.cast(ir.op(name, *[a[i]] * OPERATIONS[name].arity), type_)))
    loop = ir.For(i, ir.ZERO, n, tuple(body), kind=ir.LoopKind.PARALLEL)
    host = map_to_device(ir.Function("every", tuple(arrays), (loop,)), Target(name="cuda").gpu_limits)
    with load_backend(require_target("opencl")).open_queue(()) as queue:
        assert callable(
            queue.load_kernels(
                DeviceModule(
                    "opencl", emit_device_source(host, "opencl"), get_kernel_signatures(host), needs_float64(host)
                )
            )
        )
    pytest.importorskip("cuda.bindings", reason="compiling CUDA needs polyopt[cuda]")
    from polyopt.runtime.gpu.nvrtc import compile_cuda

    assert compile_cuda(emit_device_source(host, "cuda"), 90).startswith(b"\x7fELF")
