"""Print a host program as C, with calls to the runtime in `include/device.h` around every array access."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.allocation import AllocationInfo
from polyopt.backend.gpu.bands import filter_buffers
from polyopt.emit.c.expressions import CExpression
from polyopt.emit.c.function import OUT_OF_MEMORY, CPrinter
from polyopt.emit.c.jit_entry import JitEntryPrinter, JitModule, emit_jit_module, get_word_member
from polyopt.emit.gpu.kernels import collect_kernels, emit_device_source, get_kernel_signatures, needs_float64
from polyopt.ir import (
    FALSE,
    INT,
    Alloc,
    Assign,
    Block,
    Buffer,
    Call,
    Check,
    Function,
    Load,
    Return,
    ReturnedView,
    Stmt,
    Var,
)
from polyopt.ir.effects import get_effects
from polyopt.ir.gpu import Discard, Launch, OnHost
from polyopt.ir.traversal import collect_calls, collect_stores, walk_statements
from polyopt.target.cpu import Machine

DEVICE_FAILED = Check(FALSE, "RuntimeError", "a device operation failed, or the device is out of memory")
DEVICE_PARAMETER = Var("operations.device", INT)
"""The last parameter of a host program for `jit`: the address of a `po_device`."""


class _HostMemory(AllocationInfo):
    """Allocation information for a host program. Arrays that kernels access are never on the stack."""

    def __init__(self, function: Function, machine: Machine) -> None:
        super().__init__(function, machine)
        launches = [stmt for stmt in walk_statements(function.body) if isinstance(stmt, Launch)]
        self.kernel_arrays = {array for launch in launches for array in launch.buffers}

    def get_stack_element_count(self, buffer: Buffer) -> int | None:
        return None if buffer in self.kernel_arrays else super().get_stack_element_count(buffer)

    def is_exclusive(self, buffer: Buffer) -> bool:
        return False


class HostPrinter(CPrinter):
    """Prints a host program. A subclass defines `device_pointer` and `emit_epilogue`."""

    device_pointer: str
    """A C expression for the pointer to the `po_device`."""
    _in_host_region = False
    """Whether all arrays of the current statement have been acquired on the host."""

    @cached_property
    def _kernel_indices(self) -> dict[str, int]:
        return {kernel.name: index for index, kernel in enumerate(collect_kernels(self.function))}

    def get_parameter_owner(self, buffer: Buffer) -> str:
        return f"(void *){2 * self.function.params.index(buffer) + 1}"

    def format_body(self) -> list[str]:
        self.allocation_info = _HostMemory(self.function, self.machine)
        self.helpers.use_definition("device_runtime")
        with self.capture_lines(1) as prologue:
            parameter_count = len(self.function.params)
            self.emit_line(f"po_argument po_arguments[{parameter_count + 1}];")
            self.emit_line("memset(po_arguments, 0, sizeof po_arguments);")
            for index, param in enumerate(self.function.params):
                if isinstance(param, Buffer):
                    self._emit_argument_descriptor(param, index)
            self.emit_line(
                f"po_session po_state[1] = {{{{{self.device_pointer}, po_arguments, {parameter_count}, 0, NULL}}}};"
            )
            self.emit_line("po_open_session(po_state);")
        lines = super().format_body()
        with self.capture_lines(1) as epilogue:
            self.emit_epilogue("po_close_session(po_state)")
        return [*prologue, *lines, *epilogue]

    def emit_epilogue(self, status: str) -> None:
        """Emit the last lines of the function, which must evaluate the C expression `status` exactly once."""
        raise NotImplementedError

    def _emit_argument_descriptor(self, array: Buffer, index: int) -> None:
        stride_unit = 1 if array in self.function.unaligned else array.type.bytes
        layout = [
            self.format_expression(size) for size in (*array.shape, *(stride * stride_unit for stride in array.strides))
        ]
        self.emit_line(f"const int64_t po_layout{index}[] = {{{', '.join(layout) or 0}}};")
        fields = {
            "data": f"(char *){self.use_symbol(array)}",
            "item_size": array.type.bytes,
            "rank": len(array.shape),
            "is_written": 1 if array in self.allocation_info.written else 0,
            "layout": f"po_layout{index}",
        }
        self.emit_line(" ".join(f"po_arguments[{index}].{name} = {value};" for name, value in fields.items()))

    def emit_block(self, block: Block, owned: Iterable[Buffer] = (), *, ends_scope: bool = False) -> None:
        """Emit the outermost `block` in braces, because a `goto` in C++ cannot bypass a declaration in its scope."""
        if not ends_scope:
            return super().emit_block(block, owned)
        with self.emit_braces():
            return super().emit_block(block, owned, ends_scope=True)

    def format_retain(self, owner: str) -> str:
        return f"po_add_references(po_state, {owner}, 1); {super().format_retain(owner)}"

    def format_release(self, owner: str) -> str:
        return f"po_add_references(po_state, {owner}, -1); {super().format_release(owner)}"

    def emit_allocation(self, buffer: Buffer) -> None:
        super().emit_allocation(buffer)
        if not self.allocation_info.get_stack_element_count(buffer):
            size = f"sizeof({self.format_storage_type(buffer.type)})"
            for extent in buffer.shape:
                size = f"po_multiply_size({size}, {self.format_expression(extent)})"
            self._emit_check(OUT_OF_MEMORY, f"!po_track_block(po_state, {self.get_identifier(buffer)}, {size})")
            if self._in_host_region:
                self._emit_check(DEVICE_FAILED, f"po_acquire_on_host(po_state, {self.get_identifier(buffer)}, 1)")

    def emit_statement(self, stmt: Stmt) -> None:
        match stmt:
            case Launch():
                self._emit_launch(stmt)
            case Discard(array):
                self.emit_line(f"po_discard_contents(po_state, {self.get_owner(array)});")
            case OnHost(body):
                self._emit_host_region(body)
            case Call() if not self._in_host_region:
                self._emit_host_region((stmt,))
            case Assign(Load(array) as target, value) if not self._is_on_host(array):
                with self.emit_braces():
                    self.emit_line(
                        f"const {self.format_storage_type(array.type)} po_stored = {self.format_expression(value)};"
                    )
                    owner = self.get_owner(array)
                    element = self.format_element(target, [*map(self.translate_expression, target.index)])
                    destination = f"{owner}, (void *)&{element}"
                    self.emit_line(f"po_store_element(po_state, {destination}, &po_stored, sizeof po_stored);")
            case Return(values):
                for array in dict.fromkeys(value.buffer for value in values if isinstance(value, ReturnedView)):
                    self.emit_line(f"po_return_array(po_state, {self.get_owner(array)});")
                super().emit_statement(stmt)
            case _:
                super().emit_statement(stmt)

    def _is_on_host(self, array: Buffer) -> bool:
        return self._in_host_region or self.get_owner(array) == "NULL"

    def _translate_access(self, load: Load, subscripts: list[CExpression]) -> CExpression:
        lvalue = super()._translate_access(load, subscripts)
        if self._is_on_host(load.buffer):
            return lvalue
        owner = self.get_owner(load.buffer)
        return CExpression(
            f"po_load_element(po_state, {owner}, &{lvalue.text}, {load.type.bytes}).{get_word_member(load.type)}"
        )

    def _emit_host_region(self, block: Block) -> None:
        block_effects, aliases = get_effects(*block), AliasAnalysis(self.function)
        local_arrays = {stmt.buffer for stmt in walk_statements(block) if isinstance(stmt, Alloc)}
        stored = {element.buffer for element in collect_stores(block)}
        stored.update(*(call.written_buffers for call in collect_calls(block)))
        written = {origin for array in stored for origin in aliases.find_underlying_buffers(array)}
        for array in sorted(filter_buffers(block_effects.symbols) - local_arrays, key=lambda array: array.name):
            if (owner := self.get_owner(array)) != "NULL":
                is_written = 1 if array in written else 0
                self._emit_check(DEVICE_FAILED, f"po_acquire_on_host(po_state, {owner}, {is_written})")
        self._in_host_region = True
        with self.emit_braces():
            self.emit_block(block)
        self._in_host_region = False

    def _emit_launch(self, stmt: Launch) -> None:
        values = stmt.arguments
        with self.emit_braces():
            self.emit_line(f"po_value po_values[{len(values) + 1}];")
            self.emit_line(f"void *po_pointers[{len(values) + 1}];")
            for index, value in enumerate(values):
                if isinstance(value, Buffer):
                    is_written = 1 if value in stmt.written_buffers else 0
                    arguments = f"{self.get_owner(value)}, {self.use_symbol(value)}, {is_written}"
                    self.emit_line(f"po_values[{index}].u64 = po_acquire_on_device(po_state, {arguments});")
                else:
                    self.emit_line(
                        f"po_values[{index}].{get_word_member(value.type)} = {self.format_expression(value)};"
                    )
            kernel_index = self._kernel_indices[stmt.callee]
            grid_size = self.format_expression(stmt.block_count)
            launch = f"po_launch_kernel(po_state, {kernel_index}, {grid_size}, po_values, po_pointers, {len(values)})"
            self._emit_check(DEVICE_FAILED, launch)


class _JitHostPrinter(HostPrinter, JitEntryPrinter):
    @property
    def device_pointer(self) -> str:  # type: ignore[override]
        return f"(po_device *)(intptr_t){self.get_identifier(DEVICE_PARAMETER)}"

    def emit_epilogue(self, status: str) -> None:
        self.emit_line(f"({self.device_pointer})->status = {status};")


def emit_host_entry(host: Function, machine: Machine, target: str) -> tuple[JitModule, tuple[Any, ...]]:
    """Return the C entry point for `host`, which takes `DEVICE_PARAMETER` last, and its `VariantMetadata.kernels`."""
    code = emit_jit_module(replace(host, params=(*host.params, DEVICE_PARAMETER)), machine, _JitHostPrinter)
    return code, (target, emit_device_source(host, target), get_kernel_signatures(host), needs_float64(host))
