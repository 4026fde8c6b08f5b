"""Emit the C module for one variant of a `jit` kernel.

The module exports two functions, which take their arguments as words (see `include/call.h`). `polyopt_match` tests
the layouts and guards. `polyopt_run` runs the kernel, writes the words of its results or error, and returns the
index of its exit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from polyopt.backend.cpu.insert_interrupt_polls import has_long_tasks
from polyopt.emit.c.expressions import PRIMARY
from polyopt.emit.c.function import CPrinter
from polyopt.emit.c.prelude import get_definition
from polyopt.ir import Buffer, Check, Expr, For, Function, Return, ReturnedView, Stmt, Type, Var, cast
from polyopt.ir.effects import Symbol
from polyopt.ir.stmt import MapZeroPages
from polyopt.ir.types import TYPE_BY_DTYPE
from polyopt.support.pass_timer import time_pass
from polyopt.support.unpatched_modules import np
from polyopt.target.cpu import Machine


@dataclass(frozen=True)
class JitModule:
    """The C source of a variant, and the metadata that the runtime needs to call it."""

    source: str
    exits: tuple[tuple[Any, ...], ...]
    """The same format as `VariantMetadata.exits`."""
    result_word_count: int
    written: frozenset[Buffer]
    """The buffers that the code may write."""


@time_pass("print_c")
def emit_jit_module(
    function: Function, machine: Machine, printer_class: type[JitEntryPrinter] | None = None
) -> JitModule:
    """Return the module for the lowered `function`. `printer_class` defaults to `JitEntryPrinter`."""
    printer = (printer_class or JitEntryPrinter)(function, machine)
    body = printer.format_body()
    with printer.capture_lines(1) as match_lines:
        printer.emit_guards()
    with printer.capture_lines(1) as run_lines:
        names = printer.unpack_arguments("po_caller->arguments")
        printer.emit_line(f"return po_kernel({', '.join(['po_caller', *map(printer.get_identifier, names)])});")
    signature = ", ".join(["po_call *po_caller", *map(printer.format_declaration, names)])
    lines = [
        get_definition("call_interface"),
        get_definition("jit_macros"),
        printer.format_prelude(),
        f"__attribute__((noinline)) static int po_kernel({signature}) {{",
        "    int po_exit_index = 0;",
        *body,
        "    return po_exit_index;",
        "}\n",
        "int polyopt_match(const po_word *po_arguments) {",
        *match_lines,
        "}\n",
        "int polyopt_run(po_call *po_caller) {",
        *run_lines,
        "}\n",
    ]
    return JitModule(
        "\n".join(lines), tuple(printer.exits), printer.result_word_count, frozenset(printer.allocation_info.written)
    )


class JitEntryPrinter(CPrinter):
    """Emits a kernel that receives arguments and returns results through a `po_call` structure."""

    context_parameters = (("po_call *", "po_caller"),)

    def __init__(self, function: Function, machine: Machine) -> None:
        super().__init__(function, machine)
        self.exits: list[tuple[Any, ...]] = [("return", Return().form)]
        self.result_word_count = 0
        self._written_word_count = 0

    def get_parameter_owner(self, buffer: Buffer) -> str:
        return f"(void *){2 * self.function.params.index(buffer) + 1}"

    def emit_statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, MapZeroPages):
            blocks = ", ".join(map(self.use_symbol, stmt.buffers))
            call = f"po_caller->zero_pages((void *[]){{{blocks}}}, {len(stmt.buffers)})"
            self.emit_line(f"{self.format_lvalue(stmt.result)} = {call};")
        else:
            super().emit_statement(stmt)

    def print_parallel_region(self, loop: For, schedule: str, loop_text: str) -> None:
        """Only the calling thread can run signal handlers, so it must not block in OpenMP's barrier for long."""
        if not has_long_tasks(loop):
            super().print_parallel_region(loop, schedule, loop_text)
            return
        self.emit_line(f"PO_OMP(omp parallel num_threads({self.helpers.use_definition('PO_THREADS')}))")
        with self.emit_braces():
            self.emit_line(f"PO_OMP(omp for schedule({schedule}) nowait)")
            self.emit_line(loop_text)
            self.emit_line("PO_JOIN_THREADS();")

    def emit_failure(self, check: Check) -> None:
        self._written_word_count = 0
        for value in check.values:
            self._emit_result_word(get_word_member(value.type), self.format_expression(value))
        dtypes = tuple(value.type.dtype.name for value in check.values)
        self._emit_exit(
            ("rerun" if check.reruns_in_interpreter else "raise", check.error, check.message, check.arguments, dtypes)
        )

    def emit_results(self, stmt: Return) -> None:
        self._written_word_count = 0
        self._emit_exit(("return", self._emit_result_form(stmt.form, iter(stmt.values))))

    def unpack_arguments(self, words: str) -> list[Symbol]:
        """Declare and return the parameters and their shape and stride variables, initialized from `words`."""
        initializers: dict[Symbol, str] = {}
        for param, first_word in self._iterate_parameter_offsets():
            initializers[param] = (
                f"{words}[{first_word}].{get_word_member(param.type) if isinstance(param, Var) else 'address'}"
            )
        for param, first_word in self._iterate_parameter_offsets():
            if isinstance(param, Buffer):
                for position, size in enumerate((*param.shape, *param.strides)):
                    unit = self._get_stride_unit(param) if position >= len(param.shape) else 1
                    if isinstance(size, Var):
                        word = f"{words}[{first_word + 1 + position}].i64"
                        initializers.setdefault(size, f"{word} / {unit}" if unit > 1 else word)
        for name, word in initializers.items():
            self.emit_line(f"{self.format_declaration(name)} = {word};")
        return list(initializers)

    def emit_guards(self) -> None:
        """Emit the body of `polyopt_match`."""
        self.unpack_arguments("po_arguments")
        for param, first_word in self._iterate_parameter_offsets():
            if isinstance(param, Buffer):
                self._emit_layout_guards(param, first_word)
        for guard in self.function.guards:
            self.emit_line(f"if (!{self.translate_expression(guard).to_operand(PRIMARY)}) return 0;")
        self.emit_line("return 1;")

    def _emit_layout_guards(self, buffer: Buffer, first_word: int) -> None:
        """Emit tests of the shape, alignment and strides of `buffer`.

        Strides are ignored on an axis with fewer than 2 elements, and in an empty array.
        """
        rank, unit = len(buffer.shape), self._get_stride_unit(buffer)
        words = [f"po_arguments[{first_word + 1 + position}].i64" for position in range(2 * rank)]
        for word, extent in zip(words, buffer.shape, strict=False):
            self.emit_line(f"if ({word} != {self.translate_expression(extent).to_operand(PRIMARY)}) return 0;")
        with self.emit_braces(f"if ({' && '.join(words[:rank]) or 1})"):
            self.emit_line(f"if ((uintptr_t){self.get_identifier(buffer)} % {unit}) return 0;")
            for extent_word, word, stride in zip(words, words[rank:], buffer.strides, strict=False):
                expected_stride = self.translate_expression(stride).to_operand(PRIMARY)
                self.emit_line(f"if ({extent_word} > 1 && {word} != {unit} * {expected_stride}) return 0;")

    def _iterate_parameter_offsets(self) -> Iterator[tuple[Symbol, int]]:
        """Yield each parameter with the index of its first argument word."""
        position = 0
        for param in self.function.params:
            yield param, position
            position += 1 if isinstance(param, Var) else 1 + 2 * len(param.shape)

    def _get_stride_unit(self, buffer: Buffer) -> int:
        """Return the size in bytes of a stride of 1 in `buffer`."""
        return 1 if buffer in self.function.unaligned else buffer.type.bytes

    def _emit_exit(self, exit_: tuple[Any, ...]) -> None:
        self.emit_line(f"po_exit_index = {len(self.exits)};")
        self.exits.append(exit_)

    def _emit_result_word(self, member: str, text: str) -> None:
        self.emit_line(f"po_caller->results[{self._written_word_count}].{member} = {text};")
        self._written_word_count += 1
        self.result_word_count = max(self.result_word_count, self._written_word_count)

    def _emit_result_form(self, form: tuple[Any, ...], values: Iterator[Expr | ReturnedView]) -> tuple[Any, ...]:
        """Emit the result words of `form` from `values`, and return `form` with the rank of each array appended."""
        match form:
            case ("tuple" | "list" as kind, *parts):
                return kind, *(self._emit_result_form(part, values) for part in parts)
            case ("python" | "numpy", name):
                dtype = np.dtype(name)
                type_ = TYPE_BY_DTYPE[np.finfo(dtype).dtype if dtype.kind == "c" else dtype]
                for _ in range(2 if dtype.kind == "c" else 1):
                    value = next(values)
                    assert isinstance(value, Expr)
                    self._emit_result_word(get_word_member(type_), self.format_expression(cast(value, type_)))
            case ("array", *_):
                view = next(values)
                assert isinstance(view, ReturnedView)
                self._emit_result_view(view)
                return *form, len(view.shape)
        return form

    def _emit_result_view(self, view: ReturnedView) -> None:
        unit, owner = self._get_stride_unit(view.buffer), self.get_owner(view.buffer)
        self.emit_line(self.format_retain(owner))
        self._emit_result_word("address", owner)
        self._emit_result_word(
            "address", f"(char *){self.use_symbol(view.buffer)} + {self.format_expression(view.offset * unit)}"
        )
        for size in (*view.shape, *(stride * unit for stride in view.strides)):
            self._emit_result_word("i64", self.format_expression(size))


def get_word_member(type_: Type) -> str:
    """Return the member of the `po_word` union that holds a value of `type_`."""
    return {"b": "u8", "z": "i64"}.get(type_.kind, f"{type_.kind}{type_.bits}")
