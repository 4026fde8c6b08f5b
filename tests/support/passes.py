"""Run a pipeline on Python or C source without the C compiler, and inspect the input and output of its passes."""

import tempfile
import textwrap
from pathlib import Path

import polyopt
from polyopt.driver import pipelines
from polyopt.driver.c_files import read_c_file
from polyopt.driver.pass_manager import observe_passes
from polyopt.driver.target import Target
from polyopt.ir import For
from polyopt.ir.traversal import walk_statements
from polyopt.polyhedral.schedule_tree import iter_loops
from polyopt.target.cpu import Machine
from support.scheduled import lower_to_ir


def parse_kernel(source):
    """Return the last function that the Python `source` defines."""
    return polyopt.from_source(source).py_func


def lower_c_function(source):
    """Return the IR of the C function `kernel` in `source`. Only the preprocessor runs."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.c")
        path.write_text(textwrap.dedent(source))
        (region,) = read_c_file(path, function="kernel").regions
    return region.function


def record_passes(function, *, stop=None, **target_options):
    """Optimize `function` up to the pass `stop`, and map the name of each pass to its first `PassResult`."""
    results = {}
    with observe_passes(lambda result: results.setdefault(result.name, result)):
        pipelines.optimize_function(function, Target(Machine(), **target_options), stop=stop)
    return results


def run_through_pass(pass_name, func, *args, **target_options):
    """Return the `PassResult` of `pass_name` for `func(*args)`, without running the later passes."""
    names = [pass_.name for pass_ in (pipelines.GPU if Target(**target_options).is_gpu else pipelines.CPU)]
    stop = next(iter(names[names.index(pass_name) + 1 :]), None)
    return record_passes(lower_to_ir(func, *args), stop=stop, **target_options)[pass_name]


def run_through_scop_pass(pass_name, func, *args, **target_options):
    """Return the only scop of `func(*args)` before and after the pass `pass_name`."""
    result = run_through_pass(pass_name, func, *args, **target_options)
    (before,), (after,) = result.before.scops, result.after.scops
    return before, after


def get_loop_names(scop):
    return [loop.name for loop in iter_loops(scop.tree)]


def find_statements(function, statement_type):
    return [stmt for stmt in walk_statements(function.body) if isinstance(stmt, statement_type)]


def find_loops(function, *kinds):
    """Return the loops of `function` that have one of `kinds`, or all its loops."""
    return [loop for loop in find_statements(function, For) if not kinds or loop.kind in kinds]
