"""The command-line interface. Imports are lazy so that `--help` starts quickly."""

import argparse
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import polyopt
from polyopt.errors import Error, UnsupportedConstruct, UnsupportedError
from polyopt.support.pass_timer import report_pass_times
lazy from polyopt.aot.export.export_function import export_function
lazy from polyopt.aot.rewrite.rewrite_file import rewrite_c_file
lazy from polyopt.aot.write_files import write_files
lazy from polyopt.api.c_origin import COrigin
lazy from polyopt.api.kernel import Kernel
lazy from polyopt.api.program import Program
lazy from polyopt.api.python_origin import PythonOrigin
lazy from polyopt.cli.load_function import lower_reference
lazy from polyopt.cli.repl import run_repl
lazy from polyopt.driver.c_files import read_c_file
lazy from polyopt.driver.pipelines import optimize_function
lazy from polyopt.driver.target import Target
lazy from polyopt.options import Options
lazy from polyopt.reports.terminal import print_optimization_report
lazy from polyopt.runtime.gpu.backends import load_backend
lazy from polyopt.support import cache
lazy from polyopt.toolchain.compile_c import get_host_machine, get_toolchain

_POLYCC_SWITCHES = """
    -q --silent --pet --lastwriter --nolastwriter --smartfuse --maxfuse --nofuse --prevector --noprevector
    --unrolljam --nounrolljam --diamond-tile --nodiamond-tile --full-diamond-tile --intratileopt --nointratileopt
    --second-level-tile --l2tile --multipar --innerpar --rar
"""
"""Options that are accepted and ignored, so that a Makefile written for polycc still works."""


class _PrintVersion(argparse.Action):
    """Unlike argparse's `version` action, this reads the package metadata only if the option is given."""

    def __call__(self, parser: argparse.ArgumentParser, *arguments: object, **keywords: object) -> None:
        print(f"polyopt {polyopt.__version__}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, which defaults to `sys.argv`, and return the exit status."""
    options = _create_parser().parse_args(arguments)
    try:
        status: int | None = options.run(options)
    except UnsupportedError as error:
        _print_blockers(error.blockers)
        return 1
    except Error as error:
        print(f"polyopt: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status or 0


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="polyopt", description=polyopt.__doc__)
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(
        name: str, handler: Callable[[argparse.Namespace], int | None], summary: str
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(run=handler)
        return subparser

    opt_parser = add_command("opt", _run_opt, "rewrite the #pragma scop regions of a C file")
    opt_parser.add_argument("file", metavar="FILE.c")
    opt_parser.add_argument("-o", "--output", metavar="OUT.c", help="default: FILE.opt.c; - is standard output")
    _add_c_options(opt_parser)
    _add_schedule_options(opt_parser)
    opt_parser.add_argument(*_POLYCC_SWITCHES.split(), action="store_true", help=argparse.SUPPRESS)

    export_parser = add_command("export", _run_export, "write a Python function as a .c and a .h file")
    export_parser.add_argument("file", metavar="FILE.py:FUNCTION")
    export_parser.add_argument(
        "types", nargs="*", metavar="TYPE", help="one for each argument, such as 'f64[N,K]' or i64"
    )
    export_parser.add_argument(
        "-o", "--output", metavar="OUT.c", help="default: FUNCTION.c; the header goes in the same directory"
    )
    export_parser.add_argument("--name", help="the name of the C function; default: the Python function's name")
    export_parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu", help="cuda writes a .cu file")
    export_parser.add_argument(
        "--with-main", action="store_true", help="add a main() that tests and times the function"
    )
    export_parser.add_argument("--force", action="store_true", help="overwrite files that polyopt did not export")
    _add_schedule_options(export_parser)

    show_parser = add_command("show", _run_show, "print the loops, their dependences and the applied optimizations")
    show_parser.add_argument("file", metavar="FILE.c | FILE.py:FUNCTION")
    show_parser.add_argument("types", nargs="*", metavar="TYPE", help="for a Python function, one for each argument")
    _add_c_options(show_parser)
    _add_schedule_options(show_parser)

    add_command("repl", _run_repl, "start a Python console whose functions can be compiled").add_argument(
        "file", nargs="?", metavar="FILE"
    )
    add_command("info", _run_info, "describe the compiler, the processor, the devices and the cache")
    add_command("cache", _run_cache_clear, "delete the compiled code on disk").add_argument("action", choices=["clear"])
    return parser


def _add_c_options(parser: argparse.ArgumentParser) -> None:
    def get_flag_settings(prefix: str) -> dict[str, Any]:
        return {"dest": "cflags", "action": "append", "default": [], "type": lambda value: prefix + value}

    parser.add_argument("-I", metavar="DIR", help="add a directory to the include path", **get_flag_settings("-I"))
    parser.add_argument("-D", metavar="NAME[=VALUE]", help="define a macro", **get_flag_settings("-D"))
    parser.add_argument("-U", metavar="NAME", help="undefine a macro", **get_flag_settings("-U"))
    parser.add_argument("-std", metavar="STANDARD", help="the C standard, as in -std=c11", **get_flag_settings("-std="))
    cflags_settings: dict[str, Any] = {"dest": "cflags", "action": "extend", "type": shlex.split}
    parser.add_argument(
        "--cflags", metavar="FLAGS", help='other preprocessor flags: --cflags="$CFLAGS"', **cflags_settings
    )
    parser.add_argument(
        "--function", metavar="NAME", action="append", help="optimize only this function; needs no pragmas; repeatable"
    )


def _add_schedule_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--math", choices=("strict", "default", "fast"), help="the allowed floating-point transformations"
    )
    for name, description in (("tile", "tile loops"), ("parallel", "use threads")):
        parser.add_argument(
            f"--{name}", action="store_true", default=True, help=f"{description} where profitable (default)"
        )
        parser.add_argument(f"--no{name}", dest=name, action="store_false", help=f"never {description}")


def _print_blockers(blockers: Sequence[UnsupportedConstruct]) -> None:
    for blocker in blockers:
        location = f"{blocker.location}:{blocker.location.column or 1}"
        print(f"{location}: cannot compile {blocker.construct}\n  {blocker.rewrite}", file=sys.stderr)


@report_pass_times("polyopt opt")
def _run_opt(options: argparse.Namespace) -> int:
    file = read_c_file(options.file, function=options.function, cflags=options.cflags, math=options.math or "default")
    content, blockers = rewrite_c_file(file, get_host_machine(), parallel=options.parallel, tile=options.tile)
    _print_blockers(blockers)
    if options.output == "-":
        sys.stdout.buffer.write(content)
    else:
        write_files(
            {Path(options.output or Path(options.file).with_suffix(".opt.c")): content}, inputs=file.input_paths
        )
    return 1 if blockers else 0


@report_pass_times("polyopt export")
def _run_export(options: argparse.Namespace) -> None:
    func, lowered = lower_reference(options.file, options.types, options.math)
    if cuda := options.target == "cuda":
        optimized = optimize_function(lowered.function, Target(name="cuda"), stop="map_to_device")
    else:
        optimized = optimize_function(
            lowered.function, Target(parallel=options.parallel, tile=options.tile, standalone=True)
        )
    path = options.output or f"{options.name or func.__name__}.{'cu' if cuda else 'c'}"
    export_function(
        path,
        func,
        lowered,
        optimized,
        get_host_machine(),
        name=options.name,
        with_main=options.with_main,
        cuda=cuda,
        force=options.force,
    )


@report_pass_times("polyopt show")
def _run_show(options: argparse.Namespace) -> None:
    origins: list[COrigin | PythonOrigin]
    blockers: Sequence[UnsupportedConstruct] = ()
    if options.types or options.file.endswith(".py") or ".py:" in options.file:
        origins = [PythonOrigin(*lower_reference(options.file, options.types, options.math), {}, Kernel)]
    else:
        file = read_c_file(
            options.file, function=options.function, cflags=options.cflags, math=options.math or "default"
        )
        origins, blockers = [COrigin(region, tuple(options.cflags)) for region in file.regions], file.blockers
    jit_options = Options(threads=None if options.parallel else 1)
    for origin in origins:
        program = Program.from_origin(origin, jit_options, tile=options.tile)
        optimized = program.optimize()
        print_optimization_report(program, str(optimized), optimized.explain())
    if blockers:
        raise UnsupportedError(*blockers)


def _run_repl(options: argparse.Namespace) -> None:
    run_repl(options.file)


def _run_info(options: argparse.Namespace) -> None:
    print(f"polyopt    {polyopt.__version__}, Python {sys.version.split()[0]}")
    print(f"cache      {cache.get_directory()}, {cache.get_total_bytes() / 1e6:.1f} MB")
    tools = get_toolchain()
    cpu = tools.machine
    print(f"compiler   {shlex.join(tools.compiler)} ({tools.version})")
    print(f"flags      {shlex.join((*tools.flags, *tools.libraries))}")
    print(f"threads    {'OpenMP' if tools.has_openmp else 'none: the compiler has no OpenMP'}")
    print(f"vectors    {cpu.vector_registers} registers of {cpu.vector_bytes * 8} bits{', FMA' if cpu.fma else ''}")
    print(f"libm       {len(cpu.vector_math)} functions with vector variants")
    print(f"caches     L1 {cpu.l1 >> 10} KiB, L2 {cpu.l2 >> 10} KiB, L3 {cpu.l3 >> 10} KiB")
    for target in ("cuda", "opencl"):
        try:
            print(f"{target:<10} {load_backend(target).describe_device()}")
        except Error as error:
            print(f"{target:<10} {str(error).splitlines()[0]}")


def _run_cache_clear(options: argparse.Namespace) -> None:
    size = cache.get_total_bytes()
    cache.remove_all_entries()
    print(f"removed {size / 1e6:.1f} MB from {cache.get_directory()}")
