"""Write the generated C, CUDA and OpenCL of many programs, so that two commits can be compared with `diff -r`.

    python -m benchmarks.dump_sources OUTPUT_DIRECTORY [PATTERN ...] [--quick] [--jobs N]

Each program is compiled in a process of its own, for fixed machine descriptions. Nothing is built or run; only the C
inputs need a preprocessor.
"""

import argparse
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
lazy from cases.test_cases import CASES
lazy from fuzz import compare_c
lazy from fuzz import programs as fuzz_programs

import polyopt
from benchmarks.cases import list_all_cases
from polyopt.aot.export.export_function import emit_sources
from polyopt.aot.rewrite.rewrite_file import rewrite_c_file
from polyopt.driver import pipelines
from polyopt.driver.c_files import read_c_file
from polyopt.driver.target import Target
from polyopt.emit.c.jit_entry import emit_jit_module
from polyopt.emit.gpu.host import emit_host_entry
from polyopt.frontend import python
from polyopt.support.compile_lock import compile_lock
from polyopt.target.cpu import Machine
from polyopt.target.tuning import CpuTuning

ROOT = Path(__file__).parents[1]
_VECTOR_MATH = frozenset(name + suffix for name in ("exp", "log", "sin", "cos", "tanh", "pow") for suffix in ("", "f"))
_AVX512 = Machine(vector_math=_VECTOR_MATH)
_AVX2 = replace(_AVX512, vector_bytes=32, vector_registers=16, l2=512 << 10)
_SSE2 = Machine(vector_bytes=16, vector_registers=16, fma=False)
_TINY = replace(
    _AVX2, l1=512, l2=2048, l3=4096, tuning=CpuTuning(thread_work=1, accumulators=2, sum_block=2, stack_bytes=0)
)
"""Like the fuzzer's machines: small inputs take the tiled, packed and parallel paths."""


@dataclass(frozen=True)
class Configuration:
    name: str
    machine: Machine = _AVX512
    math: str = "default"
    target: str = "cpu"
    standalone: bool = False
    """Whether to generate the file of `polyopt export`, instead of the code behind `jit`."""


CPU_CONFIGURATIONS = (
    Configuration("vector16", _SSE2),
    Configuration("vector32", _AVX2),
    Configuration("vector64"),
    Configuration("tiny", _TINY),
    Configuration("strict", _AVX2, math="strict"),
    Configuration("fast", math="fast"),
)
CONFIGURATIONS = (
    *CPU_CONFIGURATIONS,
    Configuration("export", standalone=True),
    Configuration("cuda", target="cuda"),
    Configuration("opencl", target="opencl"),
)
_KERNEL_SUFFIXES = {"cuda": "cu", "opencl": "cl"}
_QUICK_STRIDES = {"loops": 1, "workloads": 1, "products": 10, "cases": 2, "c": 2, "fuzz": 9, "fuzz_c": 12}
"""`--quick` takes about one in this many programs of a group."""


@dataclass(frozen=True)
class Input:
    name: str
    """`group/program`, which is also its subdirectory of the output."""
    generate_sources: Callable[[Configuration], dict[str, str]]
    """Return the text of each generated file, by suffix."""
    configurations: Sequence[Configuration] = CONFIGURATIONS


@compile_lock
def compile_python(function: Callable, arguments: tuple, configuration: Configuration) -> dict[str, str]:
    bound = inspect.signature(function).bind(*arguments)
    bound.apply_defaults()
    lowered = python.lower_python_function(function, bound.arguments, math=configuration.math)
    machine, target = configuration.machine, configuration.target
    if target != "cpu":
        host, (_, kernel_source, *_) = emit_host_entry(
            pipelines.optimize_function(lowered.function, Target(machine, target)), machine, target
        )
        return {"c": host.source, _KERNEL_SUFFIXES[target]: kernel_source}
    optimized = pipelines.optimize_function(lowered.function, Target(machine, standalone=configuration.standalone))
    if configuration.standalone:
        return {"c": emit_sources(function, lowered, optimized, machine).code}
    return {"c": emit_jit_module(optimized, machine).source}


def compile_call(function: Callable, build_arguments: Callable, configuration: Configuration) -> dict[str, str]:
    return compile_python(function, build_arguments(np.random.default_rng(0)), configuration)


def compile_c_file(path: Path, configuration: Configuration) -> dict[str, str]:
    with chdir(path.parent):  # the output names the file as it is given
        text, _ = rewrite_c_file(read_c_file(path.name, math=configuration.math), configuration.machine)
    return {"c": text.decode()}


def compile_python_seed(seed: int, configuration: Configuration) -> dict[str, str]:
    program = fuzz_programs.generate_program(seed)
    arguments, _ = next(fuzz_programs.generate_calls(program)).build_arguments()
    return compile_python(polyopt.from_source(program.source).py_func, arguments, configuration)


def compile_c_seed(seed: int, configuration: Configuration) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.c")
        path.write_text(compare_c.translate_to_c(fuzz_programs.generate_program(seed, c_compatible=True)))
        return compile_c_file(path, configuration)


def choose_configurations(name: str, configurations: Sequence[Configuration], count: int) -> list[Configuration]:
    """Return `count` members of `configurations`. The choice depends only on `name`."""
    return sorted(configurations, key=lambda configuration: zlib.crc32(f"{configuration.name} {name}".encode()) % 1009)[
        :count
    ]


def list_inputs() -> Iterator[Input]:
    for case in list_all_cases():
        if case.group != "products" or case.name.endswith("_200"):  # the small inputs of other sizes are the same
            yield Input(f"{case.group}/{case.name}", partial(compile_call, case.kernel, case.small))
    for name, function in CASES.items():
        yield Input(f"cases/{name}", partial(compile_call, function, function.builders[0]))
    for path in sorted(ROOT.glob("tests/**/programs/*.c")):
        yield Input(f"c/{path.stem}", partial(compile_c_file, path), CPU_CONFIGURATIONS)
    for seed in (*range(300), *range(fuzz_programs.LOOKUP_SEEDS, fuzz_programs.LOOKUP_SEEDS + 40)):
        name = f"fuzz/{seed}"
        yield Input(name, partial(compile_python_seed, seed), choose_configurations(name, CONFIGURATIONS, 2))
    for seed in range(60):
        name = f"fuzz_c/{seed}"
        yield Input(name, partial(compile_c_seed, seed), choose_configurations(name, CPU_CONFIGURATIONS, 1))


def select_quick_inputs(inputs: Sequence[Input]) -> list[Input]:
    """Return a sample of `inputs`, with one configuration each. Adding an input does not change the others' choice."""
    return [
        replace(item, configurations=choose_configurations(item.name, item.configurations, 1))
        for item in inputs
        if zlib.crc32(item.name.encode()) % _QUICK_STRIDES.get(item.name.partition("/")[0], 1) == 0
    ]


def write_sources(source_input: Input, output_directory: Path) -> None:
    """Write the files of each configuration. An internal error is written too, and gives exit status 1."""
    directory = output_directory / source_input.name
    directory.mkdir(parents=True)
    exit_status = 0
    for configuration in source_input.configurations:
        try:
            texts = source_input.generate_sources(configuration)
        except polyopt.UnsupportedError:
            texts = {"unsupported": ""}
        except Exception:
            texts, exit_status = {"error": traceback.format_exc().replace(f"{ROOT}/", "")}, 1
        for suffix, text in texts.items():
            (directory / f"{configuration.name}.{suffix}").write_text(text, encoding="utf-8")
    sys.exit(exit_status)


def write_all_sources(inputs: Sequence[Input], output_directory: Path, job_count: int) -> list[str]:
    """Fork a process per input, so that none sees another's caches. Return the names of those that failed."""
    for module in ("sympy", "polyopt.frontend.python.lower_function"):  # once, instead of lazily in every child
        importlib.import_module(module)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=write_sources, args=(item, output_directory), name=item.name) for item in inputs]
    running, failed_names = {}, []
    while processes or running:
        if processes and len(running) < job_count:
            process = processes.pop(0)
            process.start()
            running[process.sentinel] = process
            continue
        finished = running.pop(wait(running)[0])
        finished.join()
        if finished.exitcode:
            failed_names.append(finished.name)
        finished.close()
    return sorted(failed_names)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dump_sources", description=__doc__.partition("\n")[0])
    parser.add_argument("output_directory", type=Path, help="a new or empty directory")
    parser.add_argument("patterns", nargs="*", help="groups, programs or globs: fuzz, harris, 'cases/floats*'")
    parser.add_argument("--quick", action="store_true", help="a sample of the programs, in one configuration each")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count(), help="the number of processes at a time")
    options = parser.parse_intermixed_args()
    output_directory = options.output_directory.absolute()
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        parser.error(f"{output_directory} is not an empty directory")
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {options.jobs}")

    os.environ["POLYOPT_DEBUG"] = "1"
    sys.path.append(str(ROOT / "tests"))
    inputs = select_quick_inputs(list(list_inputs())) if options.quick else list(list_inputs())
    selected = {}
    for pattern in options.patterns or ["*"]:
        matches = [item for item in inputs if any(fnmatch(n, pattern) for n in (item.name, *item.name.split("/")))]
        if not matches:
            parser.error(f"no program matches {pattern!r}")
        selected |= {item.name: item for item in matches}

    failed_names = write_all_sources(list(selected.values()), output_directory, options.jobs)
    print(f"wrote the sources of {len(selected)} programs to {output_directory}")
    for name in failed_names:
        print(f"internal error in {name}: see {output_directory / name}", file=sys.stderr)
    return 1 if failed_names else 0


if __name__ == "__main__":
    sys.exit(main())
