"""Emit the two C functions of a region: its loops, and an entry point that checks their preconditions."""

from dataclasses import replace
from itertools import takewhile

from polyopt.analysis.allocation import AllocationInfo
from polyopt.emit.c.expressions import ADDITIVE, PRIMARY
from polyopt.emit.c.function import CPrinter
from polyopt.emit.c.identifiers import to_comment
from polyopt.emit.c.prelude import HelperLibrary
from polyopt.emit.c.signatures import (
    declare_byte_range,
    emit_early_return,
    format_unused_casts,
    get_input_symbols,
    indent_lines,
    wrap_list,
)
from polyopt.frontend.c import Region
from polyopt.frontend.c.symbols import ExternalArray, Variable
from polyopt.ir import ZERO, Alloc, Bind, Buffer, Check, Expr, Function, Stmt, Var
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import walk_statements
from polyopt.target.cpu import Machine
from polyopt.transforms.simplify.dead_code import eliminate_dead_scalars

_BARRIER = '__asm__ volatile("" ::: "memory");'


class _LoopPrinter(CPrinter):
    portable = emits_source_comments = True
    _can_fall_back = False

    def emit_allocation(self, buffer: Buffer) -> None:
        body = self.function.body
        array_params = {param for param in self.function.params if isinstance(param, Buffer)}
        self._can_fall_back = Alloc(buffer) in takewhile(lambda stmt: array_params.isdisjoint(_get_writes(stmt)), body)
        super().emit_allocation(buffer)
        self._can_fall_back = False

    def emit_failure(self, check: Check) -> None:
        """Handle an allocation failure: fall back to the original code if nothing has been stored, or abort."""
        self.emit_line("po_succeeded = 0;" if self._can_fall_back else "__builtin_abort();")


def _get_writes(stmt: Stmt) -> set[Symbol]:
    """Return the symbols that `stmt` writes. Creating a view of an array counts as a write."""
    return {*get_effects(stmt).writes, *(inner.source for inner in walk_statements((stmt,)) if isinstance(inner, Bind))}


def emit_region_functions(
    region: Region, function: Function, machine: Machine, helpers: HelperLibrary, name: str
) -> str:
    """Return the loop function and the entry point `name` for `region`, whose optimized IR is `function`."""
    loops = _emit_loop_function(region, _LoopPrinter(function, machine, helpers=helpers, prefix=name), name)
    entry = _EntryEmitter(region, function, machine, helpers, name).emit_lines()
    return "\n".join([to_comment(f"The region at line {region.function.location.line}."), *loops, "", *entry, ""])


def _emit_loop_function(region: Region, printer: CPrinter, name: str) -> list[str]:
    body, input_symbols = printer.format_body(), get_input_symbols(printer.function)
    results = {
        var: (printer.identifiers.create_unique(f"{get_base_name(var.name)}_out"), v)
        for var, v in region.results.items()
    }
    parameters = [*map(printer.format_declaration, input_symbols), *(f"void *{out}" for out, _ in results.values())]
    prologue = [
        "int po_succeeded = 1;",
        *(f"{printer.format_declaration(var)} = 0;" for var in results if var not in input_symbols),
    ]
    stores = [
        f"if (po_succeeded) *({v.type_name} *){out} = {printer.get_identifier(var)};"
        for var, (out, v) in results.items()
    ]
    head = wrap_list(f"static int {name}_loops(", parameters or ["void"], ") {")
    return [
        head,
        *indent_lines([*prologue, format_unused_casts(printer, input_symbols)]),
        *body,
        *indent_lines([*stores, "return po_succeeded;"]),
        "}",
    ]


class _EntryEmitter:
    def __init__(self, region: Region, function: Function, machine: Machine, helpers: HelperLibrary, name: str) -> None:
        self.region, self.function, self.name = region, function, name
        footprint, self.params = region.footprint, region.function.params
        bound_variables = (
            var
            for checked_object in footprint.checked_objects
            if isinstance(checked_object, ExternalArray)
            for var in footprint.offset_bounds[checked_object.buffer]
        )
        self.derived_variables = [
            v for v in dict.fromkeys((*get_input_symbols(function), *bound_variables)) if v not in self.params
        ]
        live_out = frozenset(var for var in self.derived_variables if isinstance(var, Var))
        setup = eliminate_dead_scalars(footprint.setup, live_out.union(*map(collect_symbols, footprint.conditions)))
        self.printer = CPrinter(replace(region.function, body=setup, live_out=live_out), machine, helpers=helpers)
        self.written = AllocationInfo(function, machine).written
        create_identifier = self.printer.identifiers.create_unique
        self.bases = {
            p: create_identifier(f"{get_base_name(p.name)}_address") for p in self.params if isinstance(p, Buffer)
        }
        self.addresses = {
            variable: create_identifier(f"{variable.name}_address") for variable in region.scalars_by_address
        }

    def emit_lines(self) -> list[str]:
        """Return the entry point. Pointers are `void *`, so the call compiles if the file is built with other types."""
        printer, results = self.printer, self.region.results.values()
        parameters = [printer.format_declaration(p) for p in self.params if isinstance(p, Var)]
        stores = self.written - self.region.footprint.row_tables.keys()
        parameters += [f"{'' if p in stores else 'const '}void *{base}" for p, base in self.bases.items()]
        parameters += [f"{'' if v in results else 'const '}void *{address}" for v, address in self.addresses.items()]
        with printer.capture_lines(1) as before:
            self._emit_guards(self.region.function.guards)
            self._emit_declarations()
        body = printer.format_body()
        with printer.capture_lines(1) as after:
            optimizer_guards = (guard for guard in self.function.guards if guard not in self.region.function.guards)
            self._emit_guards((*self.region.footprint.conditions, *optimizer_guards))
            self._emit_alignment_check()
            self._emit_overlap_check()
            self._emit_call()
        head = wrap_list(f"__attribute__((unused)) static int {self.name}(", parameters or ["void"], ") {")
        return [head, *before, *body, *after, "}"]

    def _emit_guards(self, conditions: tuple[Expr, ...]) -> None:
        emit_early_return(
            self.printer,
            [f"!{self.printer.translate_expression(condition).to_operand(PRIMARY)}" for condition in conditions],
            "0",
        )

    def _emit_declarations(self) -> None:
        printer = self.printer
        if self.derived_variables:
            printer.emit_line(wrap_list("int64_t ", [*map(printer.get_identifier, self.derived_variables)], ";", 8))
        for buffer, (used, first, last) in self.region.footprint.row_tables.items():
            base, rows = self.bases[buffer], f"{printer.format_expression(first)}, {printer.format_expression(last)}"
            stride = printer.format_expression(buffer.shape[1])
            stride_check = f"po_compute_row_stride(&{base}, {rows}, {buffer.type.bytes}, &{stride})"
            printer.helpers.use_definition("po_compute_row_stride")
            emit_early_return(
                printer, [f"!{printer.translate_expression(used).to_operand(PRIMARY)}", f"!{stride_check}"], "0"
            )
        for buffer, base in self.bases.items():
            ctype = f"{'' if buffer in self.written else 'const '}{printer.format_storage_type(buffer.type)} *"
            offset = self.region.arrays[buffer].offset
            offset_term = (
                "" if offset is ZERO else f" + {printer.translate_expression(offset).to_operand(ADDITIVE + 1)}"
            )
            printer.emit_line(f"{ctype}{printer.get_identifier(buffer)} = ({ctype}){base}{offset_term};")

    def _emit_alignment_check(self) -> None:
        """Fall back for misaligned addresses, which `packed`, `#pragma pack` and `aligned` can produce."""
        types = {base: buffer.type for buffer, base in self.bases.items()}
        types |= {self.addresses[variable]: var.type for var, variable in self.region.results.items()}
        tests = [f"(uintptr_t){address} % {type_.bytes}" for address, type_ in types.items() if type_.bytes > 1]
        emit_early_return(self.printer, tests, "0")

    def _emit_overlap_check(self) -> None:
        footprint = self.region.footprint
        range_names = {
            checked_object: self._emit_memory_range(checked_object) for checked_object in footprint.checked_objects
        }
        emit_early_return(
            self.printer,
            [f"po_test_overlap({range_names[a]}, {range_names[b]})" for a, b in footprint.overlap_pairs],
            "0",
        )

    def _emit_memory_range(self, checked_object: ExternalArray | Variable) -> str:
        if isinstance(checked_object, Variable):
            assert checked_object.var is not None
            return declare_byte_range(
                self.printer, self.addresses[checked_object], "0", "0", checked_object.var.type.bytes
            )
        first, last = map(self.printer.get_identifier, self.region.footprint.offset_bounds[checked_object.buffer])
        return declare_byte_range(
            self.printer,
            self.printer.get_identifier(checked_object.buffer),
            first,
            last,
            checked_object.buffer.type.bytes,
        )

    def _emit_call(self) -> None:
        printer, input_symbols = self.printer, get_input_symbols(self.function)
        arguments = [
            *map(printer.get_identifier, input_symbols),
            *(self.addresses[v] for v in self.region.results.values()),
        ]
        # `int64_t` is `long` or `long long`, and strict aliasing lets the compiler assume that they never alias.
        is_type_punned = any("long" in storage.ctype.type_name for storage in self.region.arrays.values())
        call = wrap_list(
            f"{'const int po_succeeded =' if is_type_punned else 'return'} {self.name}_loops(", arguments, ");", 8
        )
        lines = [_BARRIER, call, _BARRIER, "return po_succeeded;"] if is_type_punned else [call]
        for line in filter(
            None, [format_unused_casts(printer, (p for p in self.params if p not in input_symbols)), *lines]
        ):
            printer.emit_line(line)
