"""The complete C printer, which adds threaded loops and calls to `expressions` and `statements`.

`CPrinter` emits the body of one function. A subclass emits the signature, and overrides the hooks that format
identifiers, elements, failures and results.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from polyopt.analysis.call_graph import bind_arguments
from polyopt.analysis.liveness import find_private_scalars
from polyopt.emit.c.expressions import ADDITIVE
from polyopt.emit.c.identifiers import to_identifier
from polyopt.emit.c.statements import OUT_OF_MEMORY, ExitScope, StatementPrinter
from polyopt.ir import (
    Alloc,
    Bind,
    Buffer,
    Call,
    Check,
    Expr,
    For,
    Function,
    Return,
    Var,
)
from polyopt.ir.effects import Symbol
from polyopt.ir.gpu import GpuKernel
from polyopt.ir.names import get_base_name
from polyopt.ir.stmt import TASK_KINDS
from polyopt.ir.traversal import collect_calls, walk_statements

__all__ = ["OUT_OF_MEMORY", "CPrinter"]


class CPrinter(StatementPrinter):
    """Emits a function body, with OpenMP for threaded loops."""

    @cached_property
    def callees(self) -> _CalleeDefinitions:
        """The static functions for the module. The first use adds them to `helpers`."""
        return _CalleeDefinitions(self)

    def emit_call(self, call: Call) -> None:
        """Emit `call`, and report a failure in the callee as one of this function."""
        record, checks = self.callees.failure_record, self.callees.checks
        with self.emit_braces():
            self._declare_failure_record(record, checks)
            self.emit_line(self._format_call_statement(call))
            if call.may_raise:
                with self.emit_braces(f"if (__builtin_expect({record}->check, 0))"):
                    self._emit_failure_dispatch(record, checks)

    def _format_call_statement(self, call: Call) -> str:
        callee = self.callees.printers[call.callee]
        inputs = (
            self.use_symbol(argument) if isinstance(argument, Buffer) else self.format_expression(argument)
            for argument in bind_arguments(callee.function, call.arguments).values()
        )
        arguments = [
            *(name for _, name in self.context_parameters),
            self.callees.failure_record,
            *inputs,
            *(f"&{self.use_symbol(result)}" for result in call.results),
        ]
        return f"{callee.prefix}({', '.join(arguments)});"

    def _emit_task_failure(self, check: Check, task: Var) -> None:
        """Record `check` unless an earlier `task` has failed, so that the reported error is deterministic."""
        record, checks = self._scope.failure_record, self._scope.checks
        checks.append(check)
        stores = self._format_value_stores(record, check)
        self.emit_line(f"{self.helpers.use_definition('PO_OMP')}(omp critical(po_failure))")
        with self.emit_braces(f"if (!{record}->check || {self.use_symbol(task)} < {record}->task)"):
            self.emit_line(f"{record}->check = {len(checks)}; {record}->task = {self.get_identifier(task)};")
            for store in stores:
                self.emit_line(store)

    def _format_value_stores(self, record: str, check: Check) -> list[str]:
        """Return the statements that store the values of `check` in the failure record named `record`."""
        return [
            f"{record}->values[{index}].{_get_union_member(value)} = {self.format_expression(value)};"
            for index, value in enumerate(check.values)
        ]

    def emit_threaded_loop(self, loop: For) -> None:
        """Hook: emit `loop` with its iterations distributed among threads."""
        self._task_count += 1
        name = f"{self.prefix}_task{self._task_count}"
        with self.emit_braces():
            start = self._evaluate_once(loop.start, f"{get_base_name(loop.var.name)}_start")
            stop = self._evaluate_once(loop.stop, f"{get_base_name(loop.var.name)}_stop")
            scope = ExitScope(f"{name}_exit", loop.var, f"{name}_failure")
            lines, captured = self._format_task(loop, scope)
            if scope.checks:
                self._declare_failure_record(scope.failure_record, scope.checks)
            header = self._format_loop_header(loop, start, stop)
            extent = f"{stop.to_operand(ADDITIVE)} - {start.to_operand(ADDITIVE + 1)}"
            has_multiple_tasks = f"{extent} {'>' if loop.step > 0 else '<'} {loop.step}"
            schedule = "dynamic" if loop.kind in TASK_KINDS else "static"
            self.helpers.use_definition("PO_OMP")
            if self.outlines_tasks:
                task_call = self._outline_task(name, scope, lines, captured)
                with self.emit_braces(f"if ({has_multiple_tasks})"):
                    self.print_parallel_region(loop, schedule, f"{header} {task_call}")
                self._lines.pop()
                with self.emit_braces("} else"):
                    self.emit_line(f"{header} {task_call}")
            else:
                self.emit_line(f"PO_OMP({self._format_directive(schedule)} if({has_multiple_tasks}))")
                with self.emit_braces(header):
                    self._lines += lines
            self._emit_failure_dispatch(scope.failure_record, scope.checks)

    def print_parallel_region(self, loop: For, schedule: str, loop_text: str) -> None:
        """Hook: distribute `loop_text`, the C loop over the tasks of `loop`, with this OpenMP `schedule`."""
        self.emit_line(f"PO_OMP({self._format_directive(schedule)})")
        self.emit_line(loop_text)

    def _format_directive(self, schedule: str) -> str:
        return f"omp parallel for schedule({schedule}) num_threads({self.helpers.use_definition('PO_THREADS')})"

    def _format_task(self, loop: For, scope: ExitScope) -> tuple[list[str], list[Symbol]]:
        """Return the lines of one iteration of `loop`, and the outer symbols that they capture."""
        outer = self._scope, self._declared, self.used_symbols
        private = find_private_scalars(loop.body)
        self._scope, self._declared, self.used_symbols = scope, (self._declared - private) | {loop.var}, set()
        with self.capture_lines(1 if self.outlines_tasks else self._indent_level + 1) as lines:
            self._emit_scope(loop.body)
        inner = {stmt.buffer for stmt in walk_statements(loop.body) if isinstance(stmt, Alloc | Bind)}
        captured = [n for n in self.used_symbols if n in self._declared or (isinstance(n, Buffer) and n not in inner)]
        self._scope, self._declared, self.used_symbols = outer
        self.used_symbols.update(captured)
        return lines, sorted(captured, key=lambda name: (isinstance(name, Buffer), name.name))

    def _outline_task(self, name: str, scope: ExitScope, lines: list[str], captured: list[Symbol]) -> str:
        """Define the function `name` with the body `lines`, and return the statement that calls it."""
        parameters = [(self.format_declaration(outer), self.get_identifier(outer)) for outer in captured]
        parameters += [(f"{ctype} {local} __attribute__((unused))", local) for ctype, local in self.context_parameters]
        if scope.checks:
            parameters.append((f"struct {scope.failure_record} *{scope.failure_record}", scope.failure_record))
        signature = ", ".join(declaration for declaration, _ in parameters) or "void"
        self.helpers.add_definition(
            name, "\n".join([f"__attribute__((noinline)) static void {name}({signature}) {{", *lines, "}"])
        )
        return f"{name}({', '.join(argument for _, argument in parameters)});"

    def _declare_failure_record(self, record: str, checks: Sequence[Check]) -> None:
        self.helpers.add_definition(record, _format_record_type(record, checks))
        self.emit_line(f"struct {record} {record}[1] = {{{{0}}}};")

    def _emit_failure_dispatch(self, record: str, checks: Sequence[Check]) -> None:
        """Emit code that reports the member of `checks`, if any, whose number from 1 is in `record`."""
        for check_number, check in enumerate(checks, 1):
            values = tuple(
                Var(f"value.{self._task_count}.{check_number}.{n}", v.type) for n, v in enumerate(check.values)
            )
            with self.emit_braces(f"if ({record}->check == {check_number})"):
                for index, var in enumerate(values):
                    member = f"{record}->values[{index}].{_get_union_member(var)}"
                    stored_value = f"({self.format_type(var.type)}){member}"
                    self.emit_line(f"const {self.format_declaration(var)} __attribute__((unused)) = {stored_value};")
                self._emit_raise(replace(check, values=values) if values else check)


class _CalleeDefinitions:
    """Defines a static function for each callee in the module of `entry`, after the prototypes of all of them."""

    def __init__(self, entry: CPrinter) -> None:
        functions = [function for function in entry.function.module.functions if not isinstance(function, GpuKernel)]
        statements = (stmt for function in functions for stmt in walk_statements(function.body))
        checks = {_get_check_key(stmt): stmt for stmt in (OUT_OF_MEMORY, *statements) if isinstance(stmt, Check)}
        self.checks = list(checks.values())
        self.check_numbers = {key: number for number, key in enumerate(checks, 1)}
        self.failure_record = f"{entry.prefix}_call_failure"
        """The name of the record in which a callee stores the number and the values of a failed check."""
        self.printers = {
            function.name: _CalleePrinter(
                function, entry, self, f"{entry.prefix}_call{n}_{to_identifier(function.name)}"
            )
            for n, function in enumerate(functions)
        }
        entry.helpers.add_definition(self.failure_record, _format_record_type(self.failure_record, self.checks))
        for printer in self.printers.values():
            entry.helpers.add_definition(f"{printer.prefix} prototype", f"{printer.signature};")
        for printer in self.printers.values():
            entry.helpers.add_definition(
                printer.prefix, "\n".join([f"{printer.signature} {{", *printer.format_body(), "}"])
            )


class _CalleePrinter(CPrinter):
    """Emits a callee as the function `prefix`, which stores its results and its failure through pointers."""

    def __init__(self, function: Function, entry: CPrinter, callees: _CalleeDefinitions, prefix: str) -> None:
        self.context_parameters, self.portable = entry.context_parameters, entry.portable
        self.outlines_tasks, self.emits_source_comments = entry.outlines_tasks, entry.emits_source_comments
        super().__init__(function, entry.machine, helpers=entry.helpers, prefix=prefix)
        self.callees = callees
        callers = (entry.function, *entry.function.module.functions)
        calls = (call for caller in callers for call in collect_calls(caller.body) if call.callee == function.name)
        self._result_types = next(([result.type for result in call.results] for call in calls), [])

    @cached_property
    def signature(self) -> str:
        record = self.callees.failure_record
        parameters = [
            *(f"{ctype} {name}" for ctype, name in self.context_parameters),
            f"struct {record} *{record}",
            *map(self.format_declaration, bind_arguments(self.function, self.function.params)),
            *(f"{self.format_type(type_)} *po_result{index}" for index, type_ in enumerate(self._result_types)),
        ]
        return f"static void {self.prefix}({', '.join(f'{text} __attribute__((unused))' for text in parameters)})"

    def emit_call(self, call: Call) -> None:
        """Outside a task, pass on this function's failure record, so that a failure needs no dispatch."""
        if self._scope.task is not None:
            super().emit_call(call)
            return
        self.emit_line(self._format_call_statement(call))
        if call.may_raise:
            with self.emit_braces(f"if (__builtin_expect({self.callees.failure_record}->check, 0))"):
                self._emit_goto_exit()

    def emit_failure(self, check: Check) -> None:
        record = self.callees.failure_record
        for store in self._format_value_stores(record, check):
            self.emit_line(store)
        self.emit_line(f"{record}->check = {self.callees.check_numbers[_get_check_key(check)]};")

    def emit_results(self, stmt: Return) -> None:
        for index, value in enumerate(stmt.values):
            assert isinstance(value, Expr)
            self.emit_line(f"*po_result{index} = {self.format_expression(value)};")


def _get_check_key(check: Check) -> str:
    """Return a key that is equal for checks that report the same exception from values of the same types.

    The key is text, because the literals 1, 1.0 and True in `check.arguments` compare equal.
    """
    value_types = [value.type for value in check.values]
    return repr((check.error, check.message, check.reruns_in_interpreter, check.arguments, value_types))


def _format_record_type(record: str, checks: Sequence[Check]) -> str:
    """Return the definition of the structure `record`, which can hold the failure of any of `checks`."""
    count = max(1, *(len(check.values) for check in checks))
    members = f"int check; int64_t task; union {{ int64_t integer; double real; }} values[{count}];"
    return f"struct {record} {{ {members} }};"


def _get_union_member(value: Expr) -> str:
    return "real" if value.type.is_float else "integer"
