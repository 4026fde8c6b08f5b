"""Emit an exported `.cu` file: the kernels, and a host program that launches them through the CUDA runtime API."""

from collections.abc import Iterator
from dataclasses import replace

from polyopt.aot.export.functions import ExportLoopPrinter, ExportModule
from polyopt.aot.export.output_parameters import add_output_parameters
from polyopt.driver.pipelines import optimize_function
from polyopt.driver.target import Target
from polyopt.emit.c.prelude import get_definition
from polyopt.emit.gpu import kernels
from polyopt.emit.gpu.host import DEVICE_FAILED, HostPrinter
from polyopt.ir import Block, For, Function, LoopKind, Stmt
from polyopt.ir.effects import Symbol
from polyopt.ir.traversal import collect_loop_variables, map_statements

_NO_HOST_PROXY = "some loops run on the host, so the arrays that they access must be in host memory"


class _CudaHostPrinter(HostPrinter, ExportLoopPrinter):
    device_pointer = "&po_cuda"

    def emit_epilogue(self, status: str) -> None:
        self.emit_line("(void)PO_TRY(po_state, cudaStreamSynchronize(0));")
        failed = self.module.register_status_code(DEVICE_FAILED.error, DEVICE_FAILED.message)
        on_host = self.module.register_status_code("NeedsHost", _NO_HOST_PROXY)
        with self.emit_braces(f"if ({status})"):
            self.emit_line(f"po_status = po_state->failed == PO_NO_HOST_PROXY ? {on_host} : {failed};")


class CudaExportModule(ExportModule):
    """Emits a function with annotated loops, to which the pass `map_to_device` has not been applied."""

    def create_loop_printer(self, function: Function, prefix: str) -> HostPrinter:
        return _CudaHostPrinter(function, self, prefix)

    def prepare_function(self, function: Function) -> tuple[Function, dict[Symbol, Symbol]]:
        def parallelize_copy_loop(stmt: Stmt) -> Block:
            is_new = isinstance(stmt, For) and stmt.var not in original_iterators
            return (replace(stmt, kind=LoopKind.PARALLEL) if isinstance(stmt, For) and is_new else stmt,)

        original_iterators = collect_loop_variables(function.body)
        function, result_by_parameter = add_output_parameters(function, self.interface.results, self.name_generator)
        self.host_program = optimize_function(
            replace(function, body=map_statements(function.body, parallelize_copy_loop)),
            Target(name="cuda", standalone=True),
            start="map_to_device",
        )
        return self.host_program, result_by_parameter

    def format_prelude(self) -> str:
        table = "".join(
            f"\n        {{(const void *)po_kernels::{name}, {threads}}},"
            for name, threads, _ in kernels.get_kernel_signatures(self.host_program)
        )
        source = kernels.emit_device_source(self.host_program, "cuda", comments=True).replace(
            'extern "C" __global__', "__global__"
        )
        includes = "#include <cuda_runtime.h>\n#define restrict __restrict__\n" + self.helpers.to_source()
        device = get_definition("cuda_device", KERNEL_TABLE=table)
        return f"{includes}\nnamespace {{ namespace po_kernels {{\n{source}}} }}\n\n{device}\n"

    def format_build_instructions(self) -> Iterator[str]:
        yield "Each array may be in host memory or on the current device. The function uses the default stream,"
        yield "and synchronizes before it returns. Build with: nvcc -O3 -arch=native -Xcompiler -ffp-contract=off"
        yield "Do not use --use_fast_math."
