"""Schedule a Python function and inspect the result, or run it on a machine so small that every tile is partial."""

import inspect
from dataclasses import dataclass, replace
from unittest import mock

import polyopt
from polyopt.driver import pipelines
from polyopt.driver.pass_manager import run_passes
from polyopt.driver.target import Target
from polyopt.frontend.python import lower_python_function
from polyopt.ir import Alloc, For, Function, LoopKind
from polyopt.ir.contraction import Contraction
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.names import get_base_name
from polyopt.ir.remarks import collect_remarks
from polyopt.ir.traversal import collect_variables, replace_contractions_with_loops, walk_statements
from polyopt.ir.verifier import verify_function
from polyopt.polyhedral.astgen.generate_loops import generate_function_loops
from polyopt.polyhedral.detect_scops import ScopFunction, ScopRef
from polyopt.target.cpu import Machine
from polyopt.target.tuning import CpuTuning
from polyopt.toolchain import compile_c
from support import assert_matches_interpreter


def lower_to_ir(func, *args, math="default"):
    bound = inspect.signature(func).bind(*args)
    bound.apply_defaults()
    return lower_python_function(func, bound.arguments, math=math).function


def extract_single_scop(func, *args, math="default"):
    (scop,) = pipelines.extract_scops(lower_to_ir(func, *args, math=math)).scops
    return scop


def wrap_scop(scop):
    """Return a function whose body is only `scop`."""
    return ScopFunction(
        Function("f", (), (ScopRef(0),)), (scop,), frozenset(scop.create_name_generator().used_names), is_fragment=True
    )


def run_scop_pass(pass_, scop):
    return run_passes([pass_], wrap_scop(scop), Target(Machine())).scops[0]


@dataclass
class ScheduleResult:
    function: Function
    remarks: tuple
    contractions: list
    """The `Contraction` statements, which `function` has as plain loops."""

    @property
    def topics(self):
        return {remark.topic for remark in self.remarks}

    @property
    def nests(self):
        return [stmt for stmt in self.function.body if isinstance(stmt, For)]

    def get_loop_names(self, *kinds):
        loops = (stmt for stmt in walk_statements(self.function.body) if isinstance(stmt, For))
        return [get_base_name(loop.var.name) for loop in loops if loop.kind in kinds or not kinds]

    @property
    def parallel_loop_names(self):
        return self.get_loop_names(LoopKind.PARALLEL, LoopKind.DYNAMIC)

    def get_allocation_sizes(self, size):
        """Return the sorted element counts of the allocated arrays, with every size parameter set to `size`."""
        arrays = (stmt.buffer for stmt in walk_statements(self.function.body) if isinstance(stmt, Alloc))
        return sorted(evaluate_expr(a.size, dict.fromkeys(collect_variables(a.size), size)) for a in arrays)


def collect_contractions(function):
    return [stmt for stmt in walk_statements(function.body) if isinstance(stmt, Contraction)]


def run_scheduler(func, *args, math="default"):
    scop_function = pipelines.extract_scops(lower_to_ir(func, *args, math=math))
    with collect_remarks() as remarks:
        function = generate_function_loops(pipelines.schedule_scops(scop_function, Target(Machine())))
    verify_function(function)
    loops = replace(function, body=replace_contractions_with_loops(function.body))
    outcome = ScheduleResult(loops, (*scop_function.remarks, *remarks), collect_contractions(function))
    assert not outcome.topics & {"illegal", "isl quota"}, outcome.remarks
    return outcome


def assert_matches_with_small_tiles(func, *calls, exact=True, **options):
    tuning = CpuTuning(thread_work=1, strip_bytes=64, square_tile=4, interleave=3)
    tiny = replace(compile_c.get_toolchain().machine, l1=256, l2=2048, tuning=tuning)
    with mock.patch.object(compile_c, "get_host_machine", lambda: tiny):
        kernel = polyopt.jit(func, allow_python=False, **options)
        for args in calls:
            assert_matches_interpreter(kernel, *args, exact=exact)
