"""The pipeline of each target, as a flat list of passes, and the slices of it that the entry points run.

A `FunctionPass` maps a `Function` to a `Function`. Between `extract_scops` and `generate_loops`, the IR is a
`ScopFunction`, and each `ScopPass` maps each of its scops to a new one.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from polyopt.analysis.overflow import clamp_empty_ranges
from polyopt.backend.cpu.bounds_check_fast_path import add_bounds_check_fast_paths
from polyopt.backend.cpu.gemm.lower_contractions import lower_contractions
from polyopt.backend.cpu.insert_interrupt_polls import insert_interrupt_polls
from polyopt.backend.cpu.lazy_zero_fill import guard_zero_fills
from polyopt.backend.cpu.lower_parallel_loops import lower_parallel_loops
from polyopt.backend.cpu.partition_loops import partition_loops
from polyopt.backend.cpu.vectorize.inner_loops import vectorize_inner_loops
from polyopt.backend.cpu.vectorize.outer_loop import vectorize_outer_loops
from polyopt.backend.cpu.vectorize.reductions import vectorize_reductions
from polyopt.driver.pass_manager import (
    CompilationUnit,
    FunctionPass,
    Pass,
    Pipeline,
    ScopPass,
    get_dumped_pass_names,
    run_passes,
)
from polyopt.driver.target import Target
from polyopt.errors import Error
from polyopt.ir import Block, Function
from polyopt.ir.names import NameGenerator
from polyopt.ir.remarks import Remark, collect_remarks, emit_remarks
from polyopt.polyhedral.astgen.generate_loops import generate_function_loops, keep_block
from polyopt.polyhedral.contraction_roles import update_contraction_roles
from polyopt.polyhedral.detect_scops import ScopFunction, find_inner_scops, find_scops
from polyopt.polyhedral.scheduler.annotate_loops import annotate_cpu_loops
from polyopt.polyhedral.scheduler.contraction.detect import apply_contraction_tiling, isolate_acyclic_contractions
from polyopt.polyhedral.scheduler.dead_initialization import apply_dead_store_elimination
from polyopt.polyhedral.scheduler.fuse_permute import fuse_and_permute_loops
from polyopt.polyhedral.scheduler.index_set_splitting import apply_index_set_splitting
from polyopt.polyhedral.scheduler.normalize import normalize_scop
from polyopt.polyhedral.scheduler.stencil_fusion import apply_stencil_fusion
from polyopt.polyhedral.scheduler.time_tiling import apply_time_tiling
from polyopt.polyhedral.scheduler.wavefront import apply_wavefront_tiling
from polyopt.transforms.delinearize import delinearize_accesses
from polyopt.transforms.expand_math import expand_math_functions
from polyopt.transforms.form_arg_reductions import form_arg_reductions
from polyopt.transforms.form_fma import form_fma
from polyopt.transforms.histogram_idiom import recognize_histograms
from polyopt.transforms.inline_calls import inline_calls
from polyopt.transforms.licm import hoist_strides
from polyopt.transforms.pass_context import LoweringContext
from polyopt.transforms.promote_accumulators import widen_sum_accumulators
from polyopt.transforms.shorten_live_ranges import kill_overwritten_scalars
from polyopt.transforms.simplify.simplifier import prepare_for_vectorization, simplify_function
from polyopt.transforms.unroll_modulo import unroll_modulo_indexed_loops
lazy from polyopt.backend.gpu.map_to_device import map_to_device
lazy from polyopt.frontend.c.translate import has_modular_subscript
lazy from polyopt.polyhedral.scheduler import gpu
lazy from polyopt.polyhedral.scheduler.isl_scheduler import schedule_with_isl
lazy from polyopt.transforms.simplify.fmin_fmax import convert_fmin_fmax_reductions


def uses_strategies(target: Target) -> bool:
    """Return whether `target` enables the strategies, each of which matches a pattern and pins a schedule for it."""
    return target.tile and not _uses_isl_scheduler(target)


def _uses_runtime(target: Target) -> bool:
    return not target.standalone


def _uses_isl_scheduler(target: Target) -> bool:
    return target.isl_tile_size is not None


def _make_body_pass(name: str, transform: Callable[[Block, LoweringContext], Block]) -> FunctionPass:
    """Return a pass that applies `transform` to the body of the function."""
    return FunctionPass(
        name, lambda f, t: replace(f, body=transform(f.body, LoweringContext.from_function(f, t.machine)))
    )


# One pass per line: `f` is the function, `s` is a scop, and `t` is the target.
COMMON: Pipeline = [
    FunctionPass("frontend", lambda f, t: f),  # dumps and verifies the input
    FunctionPass("inline_calls", lambda f, t: inline_calls(f)),
    FunctionPass("clamp_empty_ranges", lambda f, t: clamp_empty_ranges(f)),
    FunctionPass("unroll_modulo", lambda f, t: unroll_modulo_indexed_loops(f), is_optional=True),
    FunctionPass("simplify", lambda f, t: _simplify_with_remarks(f)),
    FunctionPass("recognize_histograms", lambda f, t: recognize_histograms(f), is_optional=True),
    FunctionPass("simplify_histograms", lambda f, t: _simplify_with_remarks(f), after_change=True),
    FunctionPass("form_arg_reductions", lambda f, t: form_arg_reductions(f), is_optional=True),
    FunctionPass("delinearize", lambda f, t: delinearize_accesses(f), is_optional=True),
    Pass("extract_scops", lambda f, t: find_scops(f), isl_quota=None),
]

CPU: Pipeline = [
    *COMMON,
    ScopPass("normalize", lambda s, t: normalize_scop(s)),
    ScopPass("isl_schedule", lambda s, t: schedule_with_isl(s, t.isl_tile_size or 0), when=_uses_isl_scheduler),
    ScopPass("normalize_isl_schedule", lambda s, t: normalize_scop(s), when=_uses_isl_scheduler),
    ScopPass("contractions", lambda s, t: apply_contraction_tiling(s, t.machine, t.parallel), when=uses_strategies),
    ScopPass("time_tiling", lambda s, t: apply_time_tiling(s, t.machine, t.parallel), when=uses_strategies),
    ScopPass("stencil_fusion", lambda s, t: apply_stencil_fusion(s, t.machine, t.parallel), when=uses_strategies),
    ScopPass("index_set_splitting", lambda s, t: apply_index_set_splitting(s), when=uses_strategies),
    ScopPass("wavefront_tiling", lambda s, t: apply_wavefront_tiling(s, t.machine, t.parallel), when=uses_strategies),
    ScopPass("dead_store_elimination", lambda s, t: apply_dead_store_elimination(s), when=uses_strategies),
    ScopPass("contraction_roles", lambda s, t: update_contraction_roles(s)),
    ScopPass("fuse_and_permute", lambda s, t: fuse_and_permute_loops(s, t.machine if t.tile else None)),
    ScopPass("annotate_loops", lambda s, t: annotate_cpu_loops(s, parallel=t.parallel)),
    Pass("generate_loops", lambda f, t: _generate_loops(f, t), isl_quota=None),
    FunctionPass("lower_contractions", lambda f, t: lower_contractions(f, t.machine, parallel=t.parallel)),
    FunctionPass("eliminate_redundant_loads", lambda f, t: prepare_for_vectorization(f)),
    FunctionPass("clamp_generated_ranges", lambda f, t: clamp_empty_ranges(f, late=True)),
    _make_body_pass("widen_sums", lambda body, c: widen_sum_accumulators(body, c.aliases, c.name_generator)),
    _make_body_pass("kill_overwritten_scalars", kill_overwritten_scalars),
    _make_body_pass("partition_loops", partition_loops),
    FunctionPass("lower_parallel_loops", lambda f, t: lower_parallel_loops(f, t.machine, parallel=t.parallel)),
    FunctionPass("vectorize_reductions", lambda f, t: vectorize_reductions(f, t.machine)),
    FunctionPass("vectorize_outer_loops", lambda f, t: vectorize_outer_loops(f, t.machine)),
    _make_body_pass("add_bounds_check_fast_paths", add_bounds_check_fast_paths),
    FunctionPass("form_fma", lambda f, t: replace(f, body=form_fma(f.body, f.math)), when=lambda t: t.machine.fma),
    FunctionPass("simplify_late", lambda f, t: simplify_function(f, late=True)),
    FunctionPass("hoist_strides", lambda f, t: hoist_strides(f)),
    FunctionPass("guard_zero_fills", lambda f, t: guard_zero_fills(f, t.machine), when=_uses_runtime),
    FunctionPass("insert_interrupt_polls", lambda f, t: insert_interrupt_polls(f), when=_uses_runtime),
    FunctionPass("vectorize_inner_loops", lambda f, t: vectorize_inner_loops(f, t.machine)),
    FunctionPass("expand_math", lambda f, t: expand_math_functions(f)),
]

GPU: Pipeline = [
    *COMMON,
    ScopPass("normalize", lambda s, t: normalize_scop(s, allow_double_buffering=not gpu.may_be_stencil(s))),
    ScopPass("isolate_contractions", lambda s, t: isolate_acyclic_contractions(s)),
    ScopPass("index_set_splitting", lambda s, t: apply_index_set_splitting(s)),
    ScopPass("inline_producers", lambda s, t: gpu.inline_producers(s)),
    ScopPass("contraction_roles", lambda s, t: update_contraction_roles(s)),
    ScopPass("permute_or_skew", lambda s, t: gpu.permute_or_skew(s)),
    ScopPass("hoist_parallel_loops", lambda s, t: gpu.hoist_parallel_loops(s)),
    ScopPass("annotate_gpu_loops", lambda s, t: gpu.annotate_gpu_loops(s)),
    Pass("generate_loops", lambda f, t: _generate_loops(f, t), isl_quota=None),
    FunctionPass("map_to_device", lambda f, t: map_to_device(f, t.gpu_limits)),
    FunctionPass("insert_interrupt_polls", lambda f, t: insert_interrupt_polls(f), when=_uses_runtime),
    FunctionPass("expand_math", lambda f, t: expand_math_functions(f)),
]

C_REGION: Pipeline = [
    FunctionPass("c_simplify", lambda f, t: simplify_function(f) if has_modular_subscript(f) else f),
    FunctionPass("c_fmin_fmax", lambda f, t: convert_fmin_fmax_reductions(f)),
    FunctionPass("c_unroll_modulo", lambda f, t: unroll_modulo_indexed_loops(f), is_optional=True),
    FunctionPass("c_delinearize", lambda f, t: delinearize_accesses(f), is_optional=True),
]
"""These run before `COMMON`, because the C front end derives array shapes and overlap tests from their result."""


def require_known_dump_passes() -> None:
    """Raise `Error` if `POLYOPT_DUMP` has a name that no pass has."""
    known_names = dict.fromkeys(pass_.name for pass_ in (*CPU, *GPU, *C_REGION))
    if unknown_names := get_dumped_pass_names() - {"all", *known_names}:
        raise Error(
            f"POLYOPT_DUMP: unknown pass {min(unknown_names)!r}; expected 'all', or a comma-separated list of: "
            + ", ".join(known_names)
        )


def canonicalize_c_region(function: Function) -> Function:
    """Run `C_REGION` on `function`."""
    return cast(Function, run_passes(C_REGION, function, Target()))


def run_pipeline(
    unit: CompilationUnit, target: Target, *, start: str | None = None, stop: str | None = None
) -> CompilationUnit:
    """Run the passes of `target` on `unit`, from the one named `start` up to but excluding the one named `stop`."""
    require_known_dump_passes()
    pipeline = GPU if target.is_gpu else CPU
    names = [pass_.name for pass_ in pipeline]
    start_index = 0 if start is None else names.index(start)
    stop_index = len(names) if stop is None else names.index(stop)
    return run_passes(pipeline[start_index:stop_index], unit, target)


def optimize_function(
    function: Function, target: Target, *, start: str | None = None, stop: str | None = None
) -> Function:
    """Run the pipeline on `function`. By default, it takes a front end's IR and returns IR for the printers."""
    return cast(Function, run_pipeline(function, target, start=start, stop=stop))


def extract_scops(function: Function) -> ScopFunction:
    """Run the target-independent passes on `function`, and return its scops in source order, with the remarks."""
    with collect_remarks() as remarks:
        scop_function = cast(ScopFunction, run_pipeline(function, Target(), stop="normalize"))
    return replace(scop_function, remarks=tuple(remarks))


def schedule_scops(scop_function: ScopFunction, target: Target) -> ScopFunction:
    """Run the automatic scheduler of `target`. Pinned loops keep their position."""
    return cast(ScopFunction, run_pipeline(scop_function, target, start="normalize", stop=_get_codegen_start(target)))


def generate_code(scop_function: ScopFunction, target: Target, *, stop: str | None = None) -> Function:
    """Run the passes that follow the scheduler on `scop_function`, which may have any legal schedule."""
    return cast(Function, run_pipeline(scop_function, target, start=_get_codegen_start(target), stop=stop))


def _get_codegen_start(target: Target) -> str:
    """Return the name of the first pass that also runs on a manual schedule."""
    return "annotate_gpu_loops" if target.is_gpu else "generate_loops"


def _simplify_with_remarks(function: Function) -> Function:
    rule_counts = Counter[str]()
    result = simplify_function(function, rule_counts=rule_counts)
    emit_remarks(*(Remark(function.location, "rules", rule) for rule in rule_counts.elements()))
    return result


def _generate_loops(scop_function: ScopFunction, target: Target, outer_names: NameGenerator | None = None) -> Function:
    """Generate the loops of `scop_function`. The scop passes run again on the loops inside opaque statements."""
    name_generator = outer_names or NameGenerator(scop_function.used_names)

    def schedule_inner_scops(block: Block, is_threaded: bool) -> Block:
        inner_target = replace(target, parallel=target.parallel and not is_threaded, instrument=keep_block)
        inner = find_inner_scops(scop_function.function, block, name_generator)
        scheduled = cast(ScopFunction, run_pipeline(inner, inner_target, start="normalize", stop="generate_loops"))
        return _generate_loops(scheduled, inner_target, name_generator).body

    return generate_function_loops(
        scop_function,
        name_generator,
        lower_opaque=schedule_inner_scops,
        instrument=target.instrument,
    )
