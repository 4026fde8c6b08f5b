"""The timers behind `POLYOPT_TIME_PASSES=1`."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from polyopt.support.compile_lock import is_env_flag_set

_UNATTRIBUTED = "(other)"


@dataclass
class _TimeReport:
    """The seconds of each timer, excluding those of the timers nested in it."""

    seconds: dict[str, float] = field(default_factory=dict)
    current_name: str = _UNATTRIBUTED
    last_switch: float = field(default_factory=time.perf_counter)

    def switch_timer(self, name: str) -> str:
        """Add the elapsed time to the running timer, start the timer `name`, and return the previous name."""
        now, previous_name = time.perf_counter(), self.current_name
        self.seconds[previous_name] = self.seconds.get(previous_name, 0.0) + now - self.last_switch
        self.current_name, self.last_switch = name, now
        return previous_name

    def format_table(self, title: str) -> str:
        total = sum(self.seconds.values())
        rows = [*sorted(self.seconds.items(), key=lambda row: row[0] == _UNATTRIBUTED), ("total", total)]
        lines = (f"{seconds * 1e3:10.1f} ms {seconds / total:7.1%}  {name}" for name, seconds in rows)
        return "\n".join([f"polyopt: pass times for {title}", *lines])


_active_report = ContextVar[_TimeReport | None]("active_report", default=None)


@contextmanager
def report_pass_times(title: str) -> Iterator[None]:
    """With `POLYOPT_TIME_PASSES=1`, print the timers of the block to stderr. A nested block joins the outer report."""
    if _active_report.get() is not None or not is_env_flag_set("POLYOPT_TIME_PASSES"):
        yield
        return
    report = _TimeReport()
    token = _active_report.set(report)
    try:
        yield
    finally:
        _active_report.reset(token)
        report.switch_timer(_UNATTRIBUTED)
        print(report.format_table(title), file=sys.stderr)


@contextmanager
def time_pass(name: str) -> Iterator[None]:
    """Add the wall-clock time of the block to `name` in the enclosing `report_pass_times` block, if there is one."""
    if (report := _active_report.get()) is None:
        yield
        return
    outer_name = report.switch_timer(name)
    try:
        yield
    finally:
        report.switch_timer(outer_name)
