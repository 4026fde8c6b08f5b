"""Time each loop nest within one run of the optimized code.

Loop generation inserts marker stores around each nest. After simplification, they are replaced with clock reads.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

from polyopt.driver.pipelines import generate_code
from polyopt.driver.scheduled_function import ScheduledFunction, schedule_automatically
from polyopt.driver.trace_fallback import FallbackTrace, create_traced_function
from polyopt.driver.variant_cache import VariantCache
from polyopt.frontend.python import signature
from polyopt.frontend.python.signature import LoweredFunction
from polyopt.ir import I64, Assign, Block, Load, LoopKind, Stmt, cast, const, make_buffer, op
from polyopt.ir.traversal import map_statements
from polyopt.polyhedral.detect_scops import ScopFunction
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleNode, ScheduleTree
from polyopt.polyhedral.scop import Scop
from polyopt.reports.formatting import format_table, get_source_line
from polyopt.reports.operation_counts import OperationCounter
from polyopt.runtime.float_errors import suppress_float_errors
from polyopt.support.compile_lock import compile_lock
from polyopt.support.copy_arguments import time_call
from polyopt.support.unpatched_modules import np

_TIMERS_PATH_STEP = signature.AccessStep("attribute", "polyopt_timers")
_START_SLOT, _STOP_SLOT, _RUN_COUNT_SLOT = range(3)
_TIME_LIMIT_SECONDS, _MAX_RUNS = 0.5, 20


class NestProfile(NamedTuple):
    lines: tuple[int, ...]
    text: str
    seconds: float
    operations: float | None
    bytes: float | None
    """The footprint: each element counts once per execution of the nest."""


class Profile(NamedTuple):
    seconds: float
    nests: tuple[NestProfile, ...]

    def __repr__(self) -> str:
        def format_row(lines: str, seconds: float, *amounts: float | None, text: str) -> tuple[str, ...]:
            rates = (f"{amount / seconds / 1e9:.3g}" if amount and seconds else "-" for amount in amounts)
            return lines, f"{seconds * 1e3:.3f}", f"{seconds / self.seconds:.0%}", *rates, text

        rows = [
            format_row(_format_line_range(nest.lines), nest.seconds, nest.operations, nest.bytes, text=nest.text)
            for nest in self.nests
        ]
        other_seconds = max(self.seconds - sum(nest.seconds for nest in self.nests), 0)
        rows.append(format_row("other", other_seconds, None, None, text="the call, allocation, and all other code"))
        rows.append(format_row("total", self.seconds, None, None, text=""))
        header = ("lines", "ms", "share", "GFLOP/s", "GB/s", "")
        return format_table(header, rows, header[1:5])


def _format_line_range(lines: tuple[int, ...]) -> str:
    return f"{lines[0]}-{lines[-1]}" if len(lines) > 1 else str(lines[0])


class _InstrumentedKernel:
    """One compiled function, with a timer around each loop nest."""

    def __init__(self, kernel: VariantCache, scheduled: ScheduledFunction, arguments: dict[str, Any]) -> None:
        func, self.scop_function = _clone_function(kernel.py_func), scheduled.scop_function
        with compile_lock:
            self.nests = [(scop, loop) for scop in self.scop_function.scops for loop in _select_nests(scop.tree)]
            self.timers = vars(func)[_TIMERS_PATH_STEP.key] = np.zeros((max(len(self.nests), 1), 3), np.int64)
            self.kernel = VariantCache(func, kernel.options)
            self.kernel.install_optimized(_insert_timers(scheduled, [loop for _, loop in self.nests]), arguments)


@suppress_float_errors()
def profile_kernel(kernel: VariantCache, /, *args: Any, **kwargs: Any) -> Profile:
    """Implement `Kernel.profile`: after a warm-up call, report the fastest of several calls on fresh copies."""
    instrumented_kernels: list[_InstrumentedKernel] = []

    def instrument_kernel(
        outlined_kernel: VariantCache, lowered: LoweredFunction, arguments: dict[str, Any]
    ) -> VariantCache:
        with compile_lock:
            scheduled = kernel.find_schedule(arguments) if outlined_kernel.py_func is kernel.py_func else None
            instrumented_kernels.append(
                _InstrumentedKernel(
                    outlined_kernel,
                    scheduled or schedule_automatically(lowered, outlined_kernel.options),
                    arguments,
                )
            )
        return instrumented_kernels[-1].kernel

    call = create_traced_function(kernel.py_func, FallbackTrace(kernel.options, select_kernel=instrument_kernel))

    def measure_call() -> tuple[float, list[list[list[int]]]]:
        for instrumented in instrumented_kernels:
            instrumented.timers[...] = 0
        elapsed_seconds = time_call(kernel.py_func, call, args, kwargs)
        return elapsed_seconds, [instrumented.timers.tolist() for instrumented in instrumented_kernels]

    measure_call()
    deadline = time.perf_counter() + _TIME_LIMIT_SECONDS
    measurements = [measure_call()]
    while len(measurements) < _MAX_RUNS and time.perf_counter() < deadline:
        measurements.append(measure_call())
    seconds, readings = min(measurements)
    with compile_lock:
        nests = tuple(
            _create_nest_profile(instrumented.scop_function, *nest, slots)
            for instrumented, rows in zip(instrumented_kernels, readings, strict=False)
            for nest, slots in zip(instrumented.nests, rows, strict=False)
        )
    return Profile(seconds, nests)


def _clone_function(func: Any) -> FunctionType:
    clone = FunctionType(func.__code__, func.__globals__, func.__name__, func.__defaults__, func.__closure__)
    clone.__kwdefaults__ = func.__kwdefaults__
    return clone


def _select_nests(tree: ScheduleTree) -> Iterator[ScheduleLoop]:
    """Yield the outermost loops of `tree`, descending into an unannotated loop that contains several deep nests."""
    for loop in (node for node in tree if isinstance(node, ScheduleLoop)):
        is_unannotated = loop.kind is LoopKind.SERIAL and loop.jam == 1 and not loop.contraction and not loop.pinned
        inner_nests = [node for node in loop.body if isinstance(node, ScheduleLoop) and not node.is_innermost]
        yield from _select_nests(loop.body) if is_unannotated and len(inner_nests) > 1 else [loop]


def _insert_timers(scheduled: ScheduledFunction, nests: list[ScheduleLoop]) -> LoweredFunction:
    lowered, scop_function = scheduled.lowered, scheduled.scop_function
    timers = make_buffer("timers.profile", I64, (max(len(nests), 1), 3))

    def insert_markers(block: Block, node: ScheduleNode) -> Block:
        if not isinstance(node, ScheduleLoop) or node not in nests:
            return block
        start, stop = (Assign(timers[nests.index(node), slot], const(1, I64)) for slot in (_START_SLOT, _STOP_SLOT))
        return start, *block, stop

    def replace_marker(stmt: Stmt) -> Block:
        match stmt:
            case Assign(Load(array, (nest, slot)) as total) if array is timers:
                clock_read = Assign(total, total + cast(op("clock"), I64))
                if slot is not const(_STOP_SLOT):
                    return (clock_read,)
                run_count = timers[nest, _RUN_COUNT_SLOT]
                return clock_read, Assign(run_count, run_count + 1)
        return (stmt,)

    function = replace(scop_function.function, params=(*scop_function.function.params, timers))
    code = generate_code(
        replace(scop_function, function=function), replace(scheduled.target, instrument=insert_markers)
    )
    inputs = {**lowered.inputs, (_TIMERS_PATH_STEP,): signature.ExpectedArray(np.dtype(np.int64), True)}
    parameters = (*lowered.parameters, signature.ParameterOrigin((_TIMERS_PATH_STEP,)))
    return LoweredFunction(replace(code, body=map_statements(code.body, replace_marker)), parameters, inputs)


def _create_nest_profile(scop_function: ScopFunction, scop: Scop, loop: ScheduleLoop, slots: list[int]) -> NestProfile:
    counter = OperationCounter(scop, scop_function.function.hints)
    members = [scop.statements[name] for name in loop.statements]
    operations, size = (
        counter.evaluate_formula(compute_formula(loop.statements))
        for compute_formula in (counter.count_operations, counter.compute_footprint)
    )
    enclosing_loops = scop.get_outer_loops(loop)
    entry_count = (
        slots[_RUN_COUNT_SLOT] / (counter.count_iterations(loop.statements, enclosing_loops) or 1)
        if enclosing_loops
        else slots[_RUN_COUNT_SLOT]
    )
    hottest = max(members, key=lambda statement: (len(statement.iterators), statement.cost))
    return NestProfile(
        tuple(sorted({statement.location.line for statement in members})),
        get_source_line(hottest.location, 50),
        (slots[_STOP_SLOT] - slots[_START_SLOT]) % 2**64 / 1e9,
        operations and operations * entry_count,
        size and size * slots[_RUN_COUNT_SLOT],
    )
