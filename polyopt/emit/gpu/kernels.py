"""Print kernels as CUDA or OpenCL, by extending the C printer with kernel signatures and GPU statements."""

import re
from pathlib import PurePath

from polyopt.analysis.alias import AliasAnalysis
from polyopt.emit.c.expressions import PRIMARY, CExpression, format_call
from polyopt.emit.c.function import CPrinter
from polyopt.emit.c.identifiers import IdentifierTable, to_comment
from polyopt.emit.c.prelude import HelperLibrary, get_definition
from polyopt.emit.gpu.dialects import DIALECTS, GpuDialect
from polyopt.ir import F32, F64, Assign, Buffer, Const, Expr, For, Function, Load, LoopKind, Op, Stmt, Type, Var
from polyopt.ir.effects import Symbol, get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.gpu import (
    INDEX_VARIABLES,
    Atomic,
    Barrier,
    GpuKernel,
    IfShufflesSupported,
    SharedAlloc,
    Shuffle,
)
from polyopt.ir.traversal import collect_nodes, collect_operands, contains_statement, transform_expr
from polyopt.support.pass_timer import time_pass
from polyopt.target.cpu import Machine
from polyopt.target.tuning import CpuTuning

_MACHINE = Machine(tuning=CpuTuning(stack_bytes=1 << 62))
"""Configures the base printer for a device, which has no heap and no vector math library."""


def collect_kernels(host: Function) -> list[GpuKernel]:
    """Return the kernels in the module of `host`. A kernel's index in the list identifies it at run time."""
    return [function for function in host.module.functions if isinstance(function, GpuKernel)]


def needs_float64(host: Function) -> bool:
    """Return whether any kernel that `host` launches has a float64 parameter or operation."""
    kernels = collect_kernels(host)
    parameters = [parameter for kernel in kernels for parameter in kernel.params]
    expressions = collect_nodes(*(operand for kernel in kernels for operand in collect_operands(kernel.body)))
    return any(value.type == F64 for value in parameters) or any(node.type == F64 for node in expressions)


def format_kernel_name(index: int) -> str:
    """Return the symbol of the kernel at `index` in the result of `collect_kernels`."""
    return f"po_kernel{index}"


@time_pass("print_kernels")
def emit_device_source(host: Function, target: str, *, comments: bool = False) -> str:
    """Return the source, in the language of `target`, of all kernels that `host` launches."""
    dialect, helpers, aliases = DIALECTS[target], HelperLibrary(), AliasAnalysis(host)
    kernel_sources = []
    for index, kernel in enumerate(collect_kernels(host)):
        printer = _KernelPrinter(kernel, aliases, dialect, helpers)
        printer.emits_source_comments = comments
        kernel_sources.append(printer.emit_kernel(format_kernel_name(index)))
    helper_source = re.sub(r"(#include|#define PO_INLINE).*\n", "", helpers.to_source())
    helper_source = re.sub(
        r"PO_INLINE |static inline ", f"static inline {dialect.device_function_qualifier}", helper_source
    )
    helper_source = re.sub(r"copysign(f?)\(0,", r"copysign\1(0.0\1,", helper_source)
    if dialect.has_math_overloads:
        helper_source = re.sub(r"\b(copysign|fabs|floor|fma|fmod|trunc)f\(", r"\1(", helper_source)
    return "\n".join([f"{get_definition(dialect.prelude)}\n{helper_source}", *kernel_sources])


class _SuffixedIdentifiers(IdentifierTable):
    """Appends an underscore to each name. Both languages predefine hundreds of names, and none ends with one."""

    def create_unique(self, name_hint: str) -> str:
        return super().create_unique(f"{name_hint.rstrip('_')}_")


class _KernelPrinter(CPrinter):
    def __init__(self, kernel: GpuKernel, aliases: AliasAnalysis, dialect: GpuDialect, helpers: HelperLibrary) -> None:
        body = tuple(stmt for stmt in kernel.body if not isinstance(stmt, SharedAlloc))
        scalars = (*INDEX_VARIABLES, *(param for param in kernel.params if isinstance(param, Var)))
        super().__init__(Function(kernel.name, scalars, body, math=kernel.math), _MACHINE, helpers=helpers)
        self.identifiers = _SuffixedIdentifiers()
        self.kernel, self.aliases, self.dialect = kernel, aliases, dialect
        self._written = get_effects(*body).writes
        self._has_barrier = contains_statement(body, Barrier)

    def emit_kernel(self, name: str) -> str:
        """Return the definition of the kernel, with the symbol `name`."""
        kernel, dialect = self.kernel, self.dialect
        with self.capture_lines(1) as prologue:
            parameters = [text for param in kernel.params for text in self._declare_parameter(param)]
            for var, value in zip(INDEX_VARIABLES, dialect.index_builtins, strict=True):
                if var in get_effects(*kernel.body).reads:
                    self.emit_line(f"const int64_t {self.get_identifier(var)} = {value};")
            for stmt in kernel.body:
                if isinstance(stmt, SharedAlloc):
                    array = self._format_array_declaration(stmt.buffer, stmt.capacity)
                    self.emit_line(f"{dialect.shared_qualifier}{array} __attribute__((aligned(16), unused));")
        location = f"{PurePath(kernel.location.file).name}:{kernel.location.line}"
        location_comment = [to_comment(location)] if self.emits_source_comments else []
        qualifiers = dialect.kernel_qualifiers.format(
            threads=kernel.threads_per_block, resident=kernel.min_resident_blocks
        )
        header = f"{qualifiers}\n{name}({', '.join(parameters)}) {{"
        return "\n".join([*location_comment, header, *prologue, *self.format_body(), "}\n"])

    def _declare_parameter(self, param: Symbol) -> list[str]:
        """Return the declarations for `param`.

        With a barrier, a written array is not `restrict`, or a compiler could keep an element in a register across it.
        """
        name, ctype = self.get_identifier(param), self.format_storage_type(param.type)
        if isinstance(param, Var):
            return [f"{ctype} {name}"]
        arrays = [other for other in self.kernel.params if isinstance(other, Buffer)]
        aliased_arrays = [other for other in arrays if self.aliases.may_overlap(param, other)]
        is_unaliased = (
            aliased_arrays == [param]
            and not self._has_barrier
            and self.aliases.may_alias_parameters.isdisjoint(self.aliases.find_underlying_buffers(param))
        )
        const_qualifier = "" if param in self._written else "const "
        element = f"{self.dialect.global_qualifier}{const_qualifier}{ctype}"
        is_restrict = is_unaliased or self._written.isdisjoint(aliased_arrays)
        pointer = f"{element} *restrict {name}" if is_restrict else f"{element} *{name}"
        if not self.dialect.passes_pointer_offsets:
            return [pointer]
        offset = self.identifiers.create_unique(f"{name}offset")
        self.emit_line(
            f"{name} = ({element} *)(({self.dialect.global_qualifier}{const_qualifier}char *){name} + {offset});"
        )
        return [pointer, f"int64_t {offset}"]

    def emit_statement(self, stmt: Stmt) -> None:
        match stmt:
            case Barrier():
                self.emit_line(self.dialect.barrier)
            case IfShufflesSupported(then, otherwise):
                with self.emit_braces():
                    self.emit_block(then if self.dialect.shuffle else otherwise)
            case Shuffle(target, value, distance) if self.dialect.shuffle:
                lvalue = self.format_lvalue(target)
                shuffled = self.dialect.shuffle.format(self.format_expression(value), distance)
                self.emit_line(f"{lvalue} = {shuffled};")
            case Atomic(target, value):
                self._emit_atomic(target, value)
            case Assign(target, Op("mul") as value):
                self.emit_line(f"{self.format_lvalue(target)} = {self.format_expression(value)};")
            case _:
                super().emit_statement(stmt)

    def _emit_atomic(self, target: Load, value: Expr) -> None:
        """Emit `target = value` as an atomic addition if the dialect has one, or else as a compare-and-swap loop."""
        type_, address = target.type, f"&{self.format_lvalue(target)}"
        match value:
            case Op("add", (first, term)) if (
                first is target and target not in collect_nodes(term) and type_ in self.dialect.atomic_add
            ):
                operand = f"({self.format_type(type_)}){self.translate_expression(term).to_operand(PRIMARY)}"
                self.emit_line(self.dialect.atomic_add[type_].format(address, operand) + ";")
                return
        bits_type, old = f"uint{type_.bits}_t", Var("old.device", type_)
        pointer_type, zero = f"{self.dialect.global_qualifier}{bits_type} *", f"({bits_type})0"
        atomic_load, compare_and_swap = (
            self.dialect.compare_and_swap[type_.bits].format("po_address", *pair)
            for pair in ((zero, zero), ("po_old", "po_new.bits"))
        )
        with self.emit_braces():
            self.emit_line(f"{pointer_type}po_address = ({pointer_type}){address};")
            self.emit_line(f"union {{ {bits_type} bits; {self.format_type(type_)} value; }} po_new;")
            with self.emit_braces(f"for ({bits_type} po_observed = {atomic_load};;)"):
                self.emit_line(f"const {bits_type} po_old = po_new.bits = po_observed;")
                self.emit_line(f"const {self.format_declaration(old)} = po_new.value;")
                new_value = transform_expr(value, lambda node: old if node is target else node)
                self.emit_line(f"po_new.value = {self.format_expression(new_value)};")
                self.emit_line(f"if (po_new.bits == po_old || (po_observed = {compare_and_swap}) == po_old) break;")

    def emit_serial_loop(self, loop: For) -> None:
        header = self._format_loop_header(loop, *self._translate_bounds(loop))
        if loop.kind is LoopKind.UNROLLED and isinstance(loop.stop - loop.start, Const):
            self.emit_line("#pragma unroll")
        with self.emit_braces(header), self._declare_induction_variable(loop.var):
            self._emit_loop_body(loop.body)

    def emit_allocation(self, buffer: Buffer) -> None:
        length = max(int(evaluate_expr(buffer.size, {}) or 1), 1)
        self.emit_line(f"{self._format_array_declaration(buffer, length)};")

    def _format_array_declaration(self, buffer: Buffer, length: int) -> str:
        return f"{self.format_storage_type(buffer.type)} {self.get_identifier(buffer)}[{length}]"

    def call_libm(self, name: str, type_: Type, *args: CExpression) -> CExpression:
        needs_suffix = type_.bits == 32 and not self.dialect.has_math_overloads
        return format_call(f"{name}f" if needs_suffix else name, *args)

    def translate_operation(self, node: Op, args: list[CExpression]) -> CExpression:
        if node.name == "mul" and node.type in self.dialect.multiply_intrinsics:
            return format_call(self.dialect.multiply_intrinsics[node.type], *args)
        if node.name in ("fmin", "fmax") and node.type == F32:
            return self.call_libm(node.name, node.type, *args)
        if node.name == "muladd" and node.type.is_float:
            return self.call_libm("fma", node.type, *args)
        if node.name == "mul_overflows" and not any(isinstance(a, Const) and a.value > 0 for a in node.args):
            return format_call(self.helpers.use_definition("po_mul_overflows"), *args)
        return super().translate_operation(node, args)


def get_kernel_signatures(host: Function) -> tuple[tuple[str, int, tuple[str, ...]], ...]:
    """Return the `DeviceModule.signatures` of the kernels that `host` launches."""

    def get_parameter_dtypes(kernel: GpuKernel) -> tuple[str, ...]:
        return tuple("address" if isinstance(p, Buffer) else p.type.dtype.name for p in kernel.params)

    return tuple(
        (format_kernel_name(n), kernel.threads_per_block, get_parameter_dtypes(kernel))
        for n, kernel in enumerate(collect_kernels(host))
    )
