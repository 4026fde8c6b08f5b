"""Report, for each source line, its schedule and the remarks of the passes that compiled it."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polyopt.driver import pipelines
from polyopt.driver.scheduled_function import schedule_automatically
from polyopt.driver.target import Target
from polyopt.driver.trace_fallback import trace_call
from polyopt.driver.variant_cache import VariantCache
from polyopt.errors import Location, UnsupportedError
from polyopt.frontend.python.signature import LoweredFunction
from polyopt.frontend.python.type_strings import parse_type_arguments
from polyopt.ir import Buffer, Const, Expr, Function, LoopKind
from polyopt.ir.names import get_base_name
from polyopt.ir.printer import format_expr
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.remarks import Remark, collect_remarks
from polyopt.ir.traversal import collect_nodes, walk_statements
from polyopt.polyhedral.detect_scops import ScopFunction
from polyopt.polyhedral.legality import find_carried_dependence
from polyopt.polyhedral.legality_diagnostics import describe_conflict, find_example_conflict, sort_flow_first
from polyopt.polyhedral.schedule_tree import ScheduleLoop, get_leaves
from polyopt.polyhedral.scheduler.stride_model import get_tile_sizes
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.reports.formatting import DisplayText, get_source_line
from polyopt.reports.listing import describe_loop_annotations
from polyopt.reports.operation_counts import OperationCounter
from polyopt.support.compile_lock import compile_lock
from polyopt.support.copy_arguments import copy_preserving_layout, preserve_external_arrays

SourceLine = tuple[str, int]
RemarksByLine = dict[SourceLine, dict[tuple[str, str], None]]
"""For each source line, an ordered set of (topic, text) pairs."""

_DECISION_TOPICS = ("threads", "vectors")
"""The topics that every line in a CPU loop has. If no pass emitted one, the line reports that nothing applied."""
_LEADING_TOPICS = ("loops", *_DECISION_TOPICS, "registers", "serial")
_OVERFLOW_GUARD_THRESHOLD = 2**31
"""Guards with a constant of at least this magnitude only prevent overflow, and are not reported."""


def explain_kernel(kernel: VariantCache, /, *args: Any, **kwargs: Any) -> DisplayText:
    """Implement `Kernel.explain`. A partly interpreted `kernel` is run on copies, to trace its outlined functions."""

    def explain_lowered(lowered: LoweredFunction) -> str:
        with compile_lock:
            scheduled = kernel.find_schedule(raw_arguments) or schedule_automatically(lowered, kernel.options)
            return explain_schedule(scheduled.scop_function, scheduled.target)

    raw_arguments = kernel.get_named_arguments(*args, **kwargs)
    arguments = parse_type_arguments(raw_arguments)
    try:
        lowered = kernel.lower_function(arguments)
    except UnsupportedError:
        if not kernel.options.allow_python or any(arguments[name] is not raw_arguments[name] for name in raw_arguments):
            raise
    else:
        return DisplayText(explain_lowered(lowered))
    args, kwargs = copy_preserving_layout((args, kwargs))
    with preserve_external_arrays(kernel.py_func):
        call_trace = trace_call(kernel, *args, **kwargs)
    remarks: RemarksByLine = {}
    for blocker in call_trace.blockers:
        _add_remark(remarks, blocker.location, "interpreted", f"cannot compile {blocker.construct}; {blocker.rewrite}")
    heading = f"{kernel.__name__} runs partly in the interpreter"
    sections = [heading, *_format_line_reports(remarks), *map(explain_lowered, call_trace.compiled_functions)]
    return DisplayText("\n\n".join(sections))


def explain_schedule(scop_function: ScopFunction, target: Target) -> str:
    """Return the report for `scop_function`. The remaining passes of `target` are run to collect their remarks."""
    with collect_remarks() as emitted:
        pipelines.generate_code(scop_function, target)
    pass_remarks = _drop_untiled_path([*scop_function.remarks, *emitted])
    remarks: RemarksByLine = {}
    for remark in pass_remarks:
        if remark.topic != "rules":
            _add_remark(remarks, remark.location, remark.topic, remark.text)
    reported_topics = {(remark.location[:2], remark.topic) for remark in pass_remarks}
    for scop in scop_function.scops:
        for name in get_leaves(scop.tree):
            statement = scop.statements[name]
            lines = {stmt.location[:2] for stmt in walk_statements(statement.body)}
            for topic, text in _describe_schedule(scop_function.function, scop, statement, target):
                if topic not in _DECISION_TOPICS or reported_topics.isdisjoint((line, topic) for line in lines):
                    _add_remark(remarks, statement.location, topic, text)
    return "\n\n".join(["\n".join(_format_heading(scop_function)), *_format_line_reports(remarks)])


def _drop_untiled_path(remarks: list[Remark]) -> list[Remark]:
    """Return `remarks` without those on the loops that a register-tiled contraction keeps for small sizes."""
    tiled = {(remark.location, remark.pass_name) for remark in remarks if remark.topic == "registers"}
    reported = {(remark.location, remark.topic) for remark in remarks if (remark.location, remark.pass_name) in tiled}
    return [
        remark
        for remark in remarks
        if (remark.location, remark.pass_name) in tiled
        or remark.topic not in _DECISION_TOPICS
        or (remark.location, remark.topic) not in reported
    ]


def _add_remark(remarks: RemarksByLine, location: Location, topic: str, text: str) -> None:
    remarks.setdefault((location.file, location.line), {})[topic, text] = None


def _format_remark(topic: str, text: str) -> str:
    return f"  {topic:<11} {text}"


def _format_line_reports(remarks: RemarksByLine) -> Iterator[str]:
    has_several_files = len({file for file, _ in remarks}) > 1
    for (file, line), line_remarks in sorted(remarks.items()):
        file_prefix = f"{Path(file).name}, " if has_several_files else ""
        title = f"{file_prefix}line {line}: {get_source_line(Location(file, line))}".rstrip(": ")
        topics = [*_LEADING_TOPICS, *(topic for topic, _ in line_remarks)]
        grouped = sorted(line_remarks, key=lambda remark: topics.index(remark[0]))
        yield "\n".join([title, *(_format_remark(topic, text) for topic, text in grouped)])


def _format_heading(scop_function: ScopFunction) -> Iterator[str]:
    function = scop_function.function

    def format_parameter(param: Any) -> str:
        shape = [format_expr(size, base_names=True) for size in param.shape] if isinstance(param, Buffer) else None
        return f"{get_base_name(param.name)}: {param.type}" + ("" if shape is None else f"[{', '.join(shape)}]")

    location = f"{Path(function.location.file).name}:{function.location.line}"
    yield f'{function.name}({", ".join(map(format_parameter, function.params))})  # {location}, math="{function.math}"'
    assumptions = [format_expr(guard, base_names=True) for guard in function.guards if not _is_overflow_guard(guard)]
    array_params = [param for param in function.params if isinstance(param, Buffer)]
    if len(array_params) > 1 and not function.overlapping:
        assumptions.append("no array that is written overlaps another")
    if assumptions:
        yield _format_remark("assumes", "; ".join(assumptions))
    if rule_counts := Counter(remark.text for remark in scop_function.remarks if remark.topic == "rules"):
        yield _format_remark("rules", ", ".join(f"{name} x{count}" for name, count in sorted(rule_counts.items())))
    for scop in scop_function.scops:
        counter = OperationCounter(scop, function.hints)
        lines = sorted({statement.location.line for statement in scop.statements.values()})
        line_range = f" (lines {lines[0]}-{lines[-1]})" if len(scop_function.scops) > 1 and lines else ""
        for topic, compute_formula in ("operations", counter.count_operations), ("bytes", counter.compute_footprint):
            if formula := compute_formula(scop.statements):
                yield _format_remark(topic, f"{formula}{line_range}")
    if not scop_function.scops:
        yield _format_remark("loops", "no schedulable loops")


def _is_overflow_guard(guard: Expr) -> bool:
    return any(
        isinstance(node, Const) and abs(node.value) >= _OVERFLOW_GUARD_THRESHOLD for node in collect_nodes(guard)
    )


def _describe_schedule(
    function: Function, scop: Scop, statement: ScopStatement, target: Target
) -> Iterator[tuple[str, str]]:
    """Yield the (topic, text) pairs that the schedule of `statement` gives, with defaults for `_DECISION_TOPICS`."""
    enclosing_loops = scop.enclosing_loops[statement.name]
    if not enclosing_loops:
        return
    yield (
        "loops",
        f"{statement.name} in " + ", ".join(_describe_loop(scop, loop, statement) for loop in enclosing_loops),
    )
    if target.is_gpu:
        return
    if not target.parallel:
        yield "threads", "none: threading is disabled"
    elif any(loop.is_threaded for loop in enclosing_loops):
        yield "threads", "none"
    else:
        yield "threads", "none: no enclosing loop is scheduled as parallel"
    if not enclosing_loops[-1].is_innermost:
        yield "vectors", "none: the statement is not in an innermost loop"
    elif enclosing_loops[-1].kind is LoopKind.SERIAL and not statement.has_loops:
        yield "vectors", f"none: {enclosing_loops[-1].name} is scheduled as a serial loop"
    elif not statement.has_loops:
        yield "vectors", "none"
    contraction_depth = next((depth for depth, loop in enumerate(enclosing_loops) if loop.contraction), None)
    for loop in enclosing_loops[:contraction_depth]:
        if loop.kind is LoopKind.SERIAL and (reason := _explain_serial_loop(function, scop, loop)):
            yield "serial", f"{loop.name}: {reason}"


def _describe_loop(scop: Scop, loop: ScheduleLoop, statement: ScopStatement) -> str:
    divisors = list(map(str, dict.fromkeys(get_tile_sizes(statement, loop.schedule[statement.name]))))
    annotations = describe_loop_annotations(scop, loop)
    if divisors:
        annotations.insert(0, f"tiles of {' by '.join(divisors)}")
    return f"{loop.name} ({', '.join(annotations)})" if annotations else loop.name


def _explain_serial_loop(function: Function, scop: Scop, loop: ScheduleLoop) -> str | None:
    """Describe a dependence that prevents parallel execution of `loop`, or return None."""
    dep = find_carried_dependence(scop, loop, sort_flow_first(scop.get_uncarried_dependences(loop)))
    if dep is None:
        return None
    is_reduction = any(
        (update := match_reduction_update(stmt)) and update.symbol is dep.array for stmt in dep.sink.body
    )
    strict_hint = '; math="strict" forbids reassociation' if scop.math == "strict" and is_reduction else ""
    return ", and ".join(describe_conflict(find_example_conflict(scop, dep, function.hints), dep)) + strict_hint
