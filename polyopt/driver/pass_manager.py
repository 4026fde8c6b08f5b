"""Run a list of passes, giving each a timer, an isl quota, remarks, a dump and verification."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

from polyopt.analysis.isl_conversion import IslQuotaExceededError, limit_isl_operations
from polyopt.driver.target import Target
from polyopt.errors import IllegalTransformError
from polyopt.ir import Function
from polyopt.ir.printer import format_function
from polyopt.ir.remarks import Remark, collect_remarks, emit_remarks
from polyopt.ir.verifier import verify_function
from polyopt.polyhedral.detect_scops import ScopFunction
from polyopt.polyhedral.legality import require_legal
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.scop_printer import format_scop_function
from polyopt.polyhedral.scop_verifier import verify_scop_function
from polyopt.support.compile_lock import is_env_flag_set, summarize_internal_error
from polyopt.support.pass_timer import report_pass_times, time_pass
from polyopt.target import tuning

CompilationUnit = Function | ScopFunction


@dataclass(frozen=True)
class Pass[Input, Output]:
    """A named step of a pipeline. `run` takes the IR and the target, and returns new IR."""

    name: str
    run: Callable[[Input, Target], Output]
    _: KW_ONLY
    when: Callable[[Target], bool] = lambda _: True
    """Whether the pass applies to a target."""
    after_change: bool = False
    """Whether the pass runs only if the previous one changed the IR."""
    is_optional: bool = False
    """Whether the pass is skipped if it exceeds its quota. For other passes, that is an internal error."""
    isl_quota: int | None = tuning.ISL_OPERATION_LIMIT
    """The maximum number of isl operations. None is for a pass that sets a quota for each of its parts."""


class FunctionPass(Pass[Function, Function]):
    """A pass on loops and statements."""


class ScopPass(Pass[Scop, Scop]):
    """An optional pass that runs on each scop of a `ScopFunction`, with a quota and a legality check for each."""


Pipeline = Sequence[Pass[Any, Any]]


class PassResult(NamedTuple):
    """One run of a pass, as `observe_passes` reports it."""

    name: str
    before: CompilationUnit
    after: CompilationUnit
    remarks: tuple[Remark, ...]


_observers = ContextVar[tuple[Callable[[PassResult], None], ...]]("observers", default=())


@contextmanager
def observe_passes(observer: Callable[[PassResult], None]) -> Iterator[None]:
    """Call `observer` after each pass that this thread runs in the block."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


def get_dumped_pass_names() -> set[str]:
    """Return the names in `POLYOPT_DUMP`, which may include "all"."""
    if not is_env_flag_set("POLYOPT_DUMP"):
        return set()
    return {name.strip() for name in os.environ["POLYOPT_DUMP"].split(",")} - {""}


def run_passes(passes: Pipeline, unit: CompilationUnit, target: Target) -> CompilationUnit:
    """Apply `passes` to `unit` in order, and return the result. An exception gets a note that names its pass."""
    previous, dumped_names = None, get_dumped_pass_names()
    with report_pass_times(_get_function(unit).name):
        for pass_ in passes:
            if pass_.name in target.disabled_passes or not pass_.when(target):
                continue
            if pass_.after_change and unit == previous:
                continue
            try:
                result = _run_pass(pass_, unit, target)
                if not dumped_names.isdisjoint((pass_.name, "all")):
                    _dump_result(result)
                if is_env_flag_set("POLYOPT_DEBUG") and (previous is None or result.after != unit):
                    _verify_result(result)
            except Exception as error:
                error.add_note(f"in the pass {pass_.name}")
                raise
            for observer in _observers.get():
                observer(result)
            previous, unit = unit, result.after
    return unit


@time_pass("(dump)")
def _dump_result(result: PassResult) -> None:
    unit = result.after
    lines = [f"# IR after {result.name} ({_get_function(unit).name})"]
    lines += dict.fromkeys(f"# line {remark.location.line}: {remark.topic}: {remark.text}" for remark in result.remarks)
    lines.append(format_scop_function(unit) if isinstance(unit, ScopFunction) else format_function(unit))
    print(*lines, "", sep="\n", file=sys.stderr)


@time_pass("(verify)")
def _verify_result(result: PassResult) -> None:
    try:
        if isinstance(result.after, ScopFunction):
            verify_scop_function(result.after)
        else:
            verify_function(result.after)
    except AssertionError as error:
        raise AssertionError(f"invalid IR after the pass {result.name}: {error}") from error


def _run_pass(pass_: Pass[Any, Any], unit: CompilationUnit, target: Target) -> PassResult:
    after: CompilationUnit
    with time_pass(pass_.name), collect_remarks() as emitted:
        if isinstance(pass_, ScopPass):
            assert isinstance(unit, ScopFunction)
            after = replace(unit, scops=tuple(_run_scop_pass(pass_, scop, target) for scop in unit.scops))
        else:
            after = _run_function_pass(pass_, unit, target)
    remarks = _attribute_remarks(emitted, pass_.name)
    emit_remarks(*remarks)
    return PassResult(pass_.name, unit, after, (*remarks, *_get_scop_remarks(after, pass_.name)))


def _run_function_pass(pass_: Pass[Any, CompilationUnit], unit: CompilationUnit, target: Target) -> CompilationUnit:
    try:
        with _limit_operations(pass_), collect_remarks() as remarks:
            result = pass_.run(unit, target)
    except IslQuotaExceededError:
        if not pass_.is_optional:
            raise
        emit_remarks(Remark(_get_function(unit).location, "isl quota", _describe_exceeded_quota(pass_)))
        return unit
    emit_remarks(*remarks)
    return result


def _run_scop_pass(pass_: ScopPass, scop: Scop, target: Target) -> Scop:
    """Return the legal result of `pass_`, or `scop` with a remark. In debug mode, an illegal result raises."""
    if not scop.tree:
        return scop
    try:
        with _limit_operations(pass_):
            result = pass_.run(scop, target)
            if result is not scop:
                require_legal(result, scop)
    except IslQuotaExceededError:
        result = scop.add_remark(scop.tree[0], "isl quota", _describe_exceeded_quota(pass_))
    except IllegalTransformError as error:
        cause = summarize_internal_error(error)
        text = f"internal error: pass {pass_.name} produced an illegal schedule and was rolled back ({cause})"
        result = scop.add_remark(scop.tree[0], "illegal", text)
    new_remarks = _attribute_remarks(result.remarks[len(scop.remarks) :], pass_.name)
    return result.replace_remarks((*scop.remarks, *new_remarks)) if new_remarks else result


def _limit_operations(pass_: Pass[Any, Any]) -> AbstractContextManager[None]:
    return nullcontext() if pass_.isl_quota is None else limit_isl_operations(pass_.isl_quota)


def _describe_exceeded_quota(pass_: Pass[Any, Any]) -> str:
    return f"isl operation limit ({pass_.isl_quota:,}) exceeded in pass {pass_.name}, which was skipped"


def _attribute_remarks(remarks: Sequence[Remark], pass_name: str) -> tuple[Remark, ...]:
    return tuple(remark._replace(pass_name=remark.pass_name or pass_name) for remark in remarks)


def _get_scop_remarks(unit: CompilationUnit, pass_name: str) -> list[Remark]:
    scops = unit.scops if isinstance(unit, ScopFunction) else ()
    return [remark for scop in scops for remark in scop.remarks if remark.pass_name == pass_name]


def _get_function(unit: CompilationUnit) -> Function:
    return unit.function if isinstance(unit, ScopFunction) else unit
