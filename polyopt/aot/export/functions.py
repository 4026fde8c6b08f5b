"""Emit the C functions of an exported file: the loops, and the public entry point that validates its arguments."""

import re
from collections.abc import Iterator, Mapping
from itertools import combinations

from polyopt.aot.export.interface import ExportInterface
from polyopt.aot.export.output_parameters import add_output_parameters
from polyopt.emit.c.expressions import PRIMARY, format_literal
from polyopt.emit.c.function import CPrinter
from polyopt.emit.c.prelude import HelperLibrary
from polyopt.emit.c.signatures import (
    declare_byte_range,
    emit_early_return,
    format_unused_casts,
    get_input_symbols,
    indent_lines,
    wrap_list,
)
from polyopt.ir import ZERO, Buffer, Check, Function, Return, Var, make_buffer, op
from polyopt.ir.effects import Symbol
from polyopt.ir.names import NameGenerator
from polyopt.target.cpu import Machine
from polyopt.toolchain.compile_c import FLAGS, GCC_FLAGS

BUILD_FLAGS = (*FLAGS, "-march=native", "-fopenmp")


class ExportModule:
    """Emits one exported function. `errors` maps each of its status codes to the corresponding messages."""

    def __init__(
        self, interface: ExportInterface, function: Function, machine: Machine, name: str, name_generator: NameGenerator
    ) -> None:
        self.interface = interface
        self.function = function
        self.machine = machine
        self.name = name
        self.name_generator = name_generator
        self.helpers = HelperLibrary()
        self.errors: dict[str, dict[str, None]] = {}
        params = (*interface.parameters, *interface.constants, *interface.tables)
        self.printer = CPrinter(Function(name, params, ()), machine, helpers=self.helpers, reserved=[name])
        self.tables = [self._format_table(table) for table in interface.tables]
        self.call_arguments: dict[str, list[Symbol]] = {}

    def register_status_code(self, error: str, message: str) -> str:
        """Record `message` under the status code for the exception named `error`, and return the code's macro name."""
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", error.rpartition(":")[2], flags=re.ASCII)
        code = f"{self.name}_{words}".upper()
        self.errors.setdefault(code, {})[message] = None
        return code

    def format_parameter(self, param: Symbol) -> str:
        """Return the declaration of `param` in the public function. It must also be valid C++."""
        printer = self.printer
        if isinstance(param, Var):
            return printer.format_declaration(param)
        is_const = param in self.interface.arguments and param not in self.interface.written
        qualifier = "const " if is_const else ""
        return f"{qualifier}{printer.format_storage_type(param.type)} *{printer.get_identifier(param)}"

    def format_signature(self) -> str:
        """Return the prototype of the public function."""
        return wrap_list(f"int {self.name}(", [*map(self.format_parameter, self.interface.parameters)] or ["void"], ")")

    def _format_table(self, table: Buffer) -> str:
        values = [format_literal(value, table.type).text for value in self.interface.tables[table].tolist()]
        ctype, name = self.printer.format_storage_type(table.type), self.printer.get_identifier(table)
        opening = f"static const {ctype} po_table_{name}[] = {{"
        return wrap_list(opening, values or ["0"], "};\n")

    def prepare_function(self, function: Function) -> tuple[Function, dict[Symbol, Symbol]]:
        """Hook: return `function` prepared for printing, and a map from each added parameter to its result."""
        return add_output_parameters(function, self.interface.results, self.name_generator)

    def create_loop_printer(self, function: Function, prefix: str) -> CPrinter:
        """Hook: return the printer for `function`."""
        return ExportLoopPrinter(function, self, prefix)

    def format_prelude(self) -> str:
        """Hook: return the text that precedes the functions. Call it after they are emitted."""
        return self.helpers.to_source()

    def format_build_instructions(self) -> Iterator[str]:
        """Hook: yield the last lines of the header's documentation comment."""
        yield f"Build with: {' '.join(BUILD_FLAGS)} -lm"
        yield f"With gcc, add: {' '.join(GCC_FLAGS)}"
        yield "On x86 with AVX-512, add: -mprefer-vector-width=512"
        yield "Without -fopenmp it runs on one thread. Do not use -ffast-math."

    def emit_loop_function(self, function: Function, label: str) -> str:
        """Return `function` as the static C function `po_{label}`, whose parameters may be `restrict`."""
        function, result_by_parameter = self.prepare_function(function)
        available = {
            *self.interface.parameters,
            *self.interface.constants,
            *self.interface.tables,
            *result_by_parameter,
        }
        printer = self.create_loop_printer(function, f"po_{label}")
        parameters = [name for name in get_input_symbols(function) if name in available]
        body = printer.format_body()
        self.call_arguments[label] = [result_by_parameter.get(name, name) for name in parameters]
        local_declarations = [
            f"{printer.format_declaration(name)} = 0;" for name in get_input_symbols(function) if name not in available
        ]
        head = wrap_list(f"static int po_{label}(", [*map(printer.format_declaration, parameters)] or ["void"], ") {")
        prologue = indent_lines(
            ["int po_status = 0;", *local_declarations, format_unused_casts(printer, get_input_symbols(function))]
        )
        return "\n".join([head, *prologue, *body, "    return po_status;", "}", ""])

    def format_call(self, label: str, argument_texts: Mapping[Symbol, str]) -> str:
        """Return a call of `po_{label}`. `argument_texts` holds the C expression for each public parameter."""
        text_by_symbol = dict(argument_texts)
        text_by_symbol |= {var: str(value) for var, value in self.interface.constants.items()}
        text_by_symbol |= {table: f"po_table_{self.printer.get_identifier(table)}" for table in self.interface.tables}
        for result in self.interface.results:
            if result.copy_flag and result.alias_of:
                out = argument_texts[result.buffer]
                text_by_symbol[result.copy_flag] = (
                    f"{out} && (void *){out} != (const void *){argument_texts[result.alias_of]}"
                )
        return wrap_list(f"po_{label}(", [text_by_symbol[name] for name in self.call_arguments[label]], ")", 8)

    def emit_entry_function(self) -> str:
        """Return the public function, which checks sizes and overlap and then calls the loops."""
        printer, interface = self.printer, self.interface
        with printer.capture_lines(1) as lines:
            for var, value in interface.constants.items():
                printer.emit_line(f"const {printer.format_declaration(var)} __attribute__((unused)) = {value};")
            failures = [f"!{printer.translate_expression(guard).to_operand(PRIMARY)}" for guard in interface.guards]
            if failures:
                emit_early_return(
                    printer,
                    failures,
                    self.register_status_code("BadSize", "the sizes violate a precondition listed above"),
                )
            self._emit_overlap_check()
            printer.emit_line(
                f"return {self.format_call('loops', {p: printer.get_identifier(p) for p in interface.parameters})};"
            )
        return "\n".join([f"{self.format_signature()} {{", *lines, "}", ""])

    def _emit_overlap_check(self) -> None:
        printer, interface = self.printer, self.interface
        arrays = [p for p in interface.arguments if isinstance(p, Buffer)]
        result_buffers = [result.buffer for result in interface.results if not result.alias_of]
        pairs = [
            pair
            for pair in combinations([*arrays, *result_buffers], 2)
            if {*pair} & {*interface.written, *result_buffers}
        ]
        pairs = [pair for pair in pairs if not self.function.overlapping or {*pair} & {*result_buffers}]
        range_names = {}
        for array in dict.fromkeys(array for pair in pairs for array in pair):
            first, last = ZERO, array.size - 1
            if array.strides != make_buffer("", array.type, array.shape).strides:
                axis_spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
                first, last = (sum((op(op_name, span, 0) for span in axis_spans), ZERO) for op_name in ("min", "max"))
            range_names[array] = declare_byte_range(
                printer,
                printer.get_identifier(array),
                printer.format_expression(first),
                printer.format_expression(last),
                array.type.bytes,
            )
        if pairs:
            status = self.register_status_code("Overlap", "a written array overlaps another array")
            emit_early_return(
                printer, [f"po_test_overlap({range_names[a]}, {range_names[b]})" for a, b in pairs], status
            )


class ExportLoopPrinter(CPrinter):
    portable = emits_source_comments = True

    def __init__(self, function: Function, module: ExportModule, prefix: str) -> None:
        super().__init__(function, module.machine, helpers=module.helpers, reserved=[module.name], prefix=prefix)
        self.module = module

    def emit_failure(self, check: Check) -> None:
        message = re.sub(r"\{[^{}]*\}", "...", check.message) if check.values else check.message
        self.emit_line(f"po_status = {self.module.register_status_code(check.error, message)};")

    def emit_results(self, stmt: Return) -> None:
        """Emit nothing: the results are already stored in the output parameters."""
