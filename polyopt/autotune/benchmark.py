"""`kernel.tune`: compile and time the configurations that the search proposes, and install the fastest."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NamedTuple, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from polyopt.autotune.search import IMPROVEMENT_THRESHOLD, TuningConfig, search_configs
from polyopt.driver import pipelines
from polyopt.driver.scheduled_function import ScheduledFunction
from polyopt.driver.target import Target
from polyopt.driver.trace_fallback import FallbackTrace, create_traced_function
from polyopt.driver.variant_cache import VariantCache
from polyopt.errors import UnsupportedError
from polyopt.frontend.python.signature import LoweredFunction
from polyopt.ir import Block, Function
from polyopt.reports.compare_with_interpreter import CallOutcome, capture_outcome, compare_outcomes
from polyopt.runtime.float_errors import suppress_float_errors
from polyopt.support.compile_lock import compile_lock, report_internal_error
from polyopt.support.copy_arguments import copy_preserving_layout, time_call
from polyopt.support.signals import SignalGuard
from polyopt.support.unpatched_modules import math
from polyopt.toolchain import compile_c

_SECONDS_PER_TRIAL, _MAX_RUNS = 0.15, 200
_FINAL_ROUNDS = 3
_SEARCH_TIME_FRACTION = 0.9
"""The fraction of the time limit spent searching. The remainder compares the best result with the default."""


class TuningResult(NamedTuple):
    choice: str
    seconds: float
    default_seconds: float
    trial_count: int

    def __repr__(self) -> str:
        times = f"{self.seconds * 1e3:.3g} ms"
        if self.seconds < self.default_seconds:
            times += f", {self.default_seconds / self.seconds:.2f}x the default's speed"
        noun = "schedule" if self.trial_count == 1 else "schedules"
        return f"best of {self.trial_count} {noun}: {self.choice} ({times})"


@dataclass
class _Trial:
    scheduled: ScheduledFunction
    code: Function
    kernel: VariantCache
    seconds: float = math.inf


class _TuningSession:
    def __init__(self, kernel: VariantCache, arguments: dict[str, Any]) -> None:
        self.kernel, self.arguments, self.target = kernel, arguments, Target.from_options(kernel.options)
        with compile_lock:
            self.lowered = kernel.lower_function(arguments)
            self.scop_function = pipelines.extract_scops(self.lowered.function)
        self.trials: dict[TuningConfig, _Trial] = {}
        self.trial_by_code: dict[Block, _Trial] = {}
        self._expected: CallOutcome | None = None

    def measure_config(self, config: TuningConfig) -> float:
        """Return the run time of `config` in seconds, or infinity if its results differ from the default's.

        Configurations that generate identical code are timed once.
        """
        if config not in self.trials:
            with SignalGuard():
                try:
                    self.trials[config] = self._get_or_run_trial(config)
                except Exception as error:
                    if not self.trials:
                        raise
                    report_internal_error(error, cast(FunctionType, self.kernel.py_func), "tuning skips one schedule")
                    return math.inf
        return self.trials[config].seconds

    def _get_or_run_trial(self, config: TuningConfig) -> _Trial:
        with compile_lock:
            target = config.configure_target(self.target)
            scheduled = ScheduledFunction(self.lowered, pipelines.schedule_scops(self.scop_function, target), target)
            code = pipelines.generate_code(scheduled.scop_function, target)
        if code.body not in self.trial_by_code:
            self.trial_by_code[code.body] = self._run_trial(scheduled, code)
        return self.trial_by_code[code.body]

    def _run_trial(self, scheduled: ScheduledFunction, code: Function) -> _Trial:
        trial = _Trial(scheduled, code, VariantCache(self.kernel.py_func, self.kernel.options))
        trial.kernel.install_optimized(replace(self.lowered, function=code), self.arguments)
        trial.seconds = self.time_trial(trial)
        if all(trial.seconds < other.seconds for other in self.trial_by_code.values()):
            actual = capture_outcome(trial.kernel, trial.kernel.dispatch_call, self.arguments)
            self._expected = self._expected or actual
            trial.seconds = trial.seconds if compare_outcomes(actual, self._expected) else math.inf
        return trial

    def time_trial(self, trial: _Trial) -> float:
        times: list[float] = []
        deadline = time.perf_counter() + _SECONDS_PER_TRIAL
        while not times or (len(times) < _MAX_RUNS and time.perf_counter() < deadline):
            times.append(
                time_call(self.kernel.py_func, trial.kernel.dispatch_call, [tuple(self.arguments.values())], {})
            )
        return min(times)


@suppress_float_errors()
def tune_kernel(kernel: VariantCache, seconds: float, /, *args: Any, **kwargs: Any) -> TuningResult:
    """Implement `Kernel.tune`. The outlined functions of a partly interpreted `kernel` share the `seconds`.

    Such a kernel is called once to discover them.
    """
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a positive number, not {seconds!r}")
    arguments, deadline = kernel.get_named_arguments(*args, **kwargs), time.perf_counter() + seconds
    sessions: list[_TuningSession] = []

    def add_session(
        outlined_kernel: VariantCache, _: LoweredFunction, outlined_arguments: dict[str, Any]
    ) -> VariantCache:
        sessions.append(_TuningSession(outlined_kernel, copy_preserving_layout(outlined_arguments)))
        return outlined_kernel

    try:
        sessions.append(_TuningSession(kernel, arguments))
    except UnsupportedError:
        time_call(
            kernel.py_func,
            create_traced_function(kernel.py_func, FallbackTrace(kernel.options, select_kernel=add_session)),
            args,
            kwargs,
        )
        if not sessions:
            raise
        kernel.unload_variants()  # reload its outlined functions from the cache on the next call
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    is_hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=is_hidden) as bar:
        task = bar.add_task(f"tuning {kernel.__name__}", total=seconds)

        def report_progress(text: str) -> None:
            elapsed = seconds - (deadline - time.perf_counter())
            bar.update(task, completed=elapsed, description=f"tuning {kernel.__name__}: {text}", refresh=True)

        results = [
            _run_search(session, (deadline - time.perf_counter()) / (len(sessions) - k), report_progress)
            for k, session in enumerate(sessions)
        ]
    choices, *totals = zip(*results, strict=True)
    return TuningResult("; ".join(choices), *map(sum, totals))


def _run_search(session: _TuningSession, seconds: float, report_progress: Callable[[str], None]) -> TuningResult:
    """Tune `session`. Stop when another trial as long as the longest so far would exceed its share of `seconds`."""
    machine, max_trial_seconds = compile_c.get_host_machine(), 0.0
    start = previous_time = time.perf_counter()
    report_progress("the default")
    for best_config in search_configs(machine, session.measure_config):
        now = time.perf_counter()
        max_trial_seconds, previous_time = max(max_trial_seconds, now - previous_time), now
        report_progress(f"{len(session.trial_by_code)} tried, best {session.measure_config(best_config) * 1e3:.3g} ms")
        if now + max_trial_seconds - start > _SEARCH_TIME_FRACTION * seconds:
            break
    default_trial, best_trial = session.trials[TuningConfig(machine)], session.trials[best_config]
    if best_trial is not default_trial:
        rounds = [(session.time_trial(default_trial), session.time_trial(best_trial)) for _ in range(_FINAL_ROUNDS)]
        default_trial.seconds = min(default_trial.seconds, *(d for d, _ in rounds))
        best_trial.seconds = min(w for _, w in rounds)
        if best_trial.seconds >= IMPROVEMENT_THRESHOLD * default_trial.seconds:
            best_config, best_trial = TuningConfig(machine), default_trial
    session.kernel.install_optimized(
        replace(session.lowered, function=best_trial.code),
        session.arguments,
        schedule=best_trial.scheduled,
        persist=True,
    )
    return TuningResult(
        best_config.describe_changes(machine), best_trial.seconds, default_trial.seconds, len(session.trial_by_code)
    )
