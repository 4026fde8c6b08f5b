"""Inner-loop vectorization: replace each innermost vector loop with explicit vector code and a remainder.

    for i in range(n):  # vector          i = 0
        b[i] = a[i]                       while i <= n - lanes(f64):
                                              vector(b[i]) = vector(a[i])
                                              i += lanes(f64)
                                          if i < n:
                                              mask = prefix_mask(n - i)
                                              masked_store(mask, b[i], masked_load(mask, a[i]))

The remainder is one masked iteration on a target with mask registers, and otherwise a scalar loop. A loop that is
not vectorized keeps its annotation, and is left to the C compiler.
"""

from dataclasses import replace
from functools import partial

from polyopt.analysis.liveness import compute_live_after, compute_live_after_body
from polyopt.backend.cpu.vectorize.loop_body import BodyVectorizer, NotVectorizableError, get_constant_vector_count
from polyopt.backend.cpu.vectorize.prepare import (
    find_unsupported_statement,
    inline_subscript_scalars,
    is_latency_bound,
    sink_stores,
)
from polyopt.ir import ZERO, Assign, Block, Declare, For, Function, If, LoopKind, Stmt, Var, While, op
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.ir.remarks import emit_block_remark
from polyopt.ir.stmt import THREADED_KINDS
from polyopt.ir.traversal import map_blocks, substitute_block
from polyopt.target.cpu import Machine
from polyopt.transforms.pass_context import LoweringContext


def vectorize_inner_loops(function: Function, machine: Machine) -> Function:
    """Vectorize the vector loops of `function`. A remark gives the lane count of each, or why it is unchanged."""
    context = LoweringContext.from_function(function, machine)

    def visit_block(block: Block, live: frozenset[Var], is_outermost: bool) -> Block:
        result: list[Stmt] = []
        for stmt, live_after in zip(block, compute_live_after(block, live), strict=True):
            result += visit_statement(stmt, compute_live_after_body(stmt, live_after), is_outermost)
        return tuple(result)

    def visit_statement(stmt: Stmt, live: frozenset[Var], is_outermost: bool) -> Block:
        if isinstance(stmt, For) and stmt.kind is LoopKind.VECTOR:
            try:
                _check_legality(stmt, live, function)
                return _vectorize_loop(stmt, context, is_outermost)
            except NotVectorizableError as reason:
                emit_block_remark(stmt.body, "vectors", f"left to the C compiler: {reason}")
        if isinstance(stmt, For | While):
            is_outermost = isinstance(stmt, For) and stmt.kind in THREADED_KINDS
        return (map_blocks(stmt, partial(visit_block, live=live, is_outermost=is_outermost)),)

    return replace(function, body=visit_block(function.body, function.live_out, True))


def can_vectorize_masked(loop: For, context: LoweringContext) -> bool:
    """Return whether the body of `loop` has a masked vector form, except for its reductions and live-out scalars."""
    try:
        _check_legality(replace(loop, reduces=frozenset()), frozenset(), context.function)
        scratch_context = replace(context, name_generator=NameGenerator())
        BodyVectorizer(_prepare_loop(loop, context.function), scratch_context, 1).vectorize_body(remaining=ZERO)
    except NotVectorizableError:
        return False
    return True


def _check_legality(loop: For, live: frozenset[Var], function: Function) -> None:
    """Raise `NotVectorizableError` unless the iterations of `loop` can run as lanes. `live` is the set after it."""
    if rejection := find_unsupported_statement(loop.body, Assign, If, Declare):
        raise NotVectorizableError(rejection)
    if loop.step != 1:
        raise NotVectorizableError(f"the loop step is {loop.step}")
    if function.overlapping:
        raise NotVectorizableError("the array arguments may overlap")
    effects = get_effects(*loop.body)
    unsupported_symbols = {
        "is carried between iterations": effects.upward_exposed & effects.writes,
        "is an accumulator": {symbol for symbol in loop.reduces if isinstance(symbol, Var)},
        "is read after the loop": live & effects.writes,
        "is written in the body and read by the loop bound": collect_symbols(loop.stop) & effects.writes,
        "is unaligned": effects.symbols & function.unaligned,
    }
    for description, symbols in unsupported_symbols.items():
        if symbols:
            raise NotVectorizableError(f"{get_base_name(min(symbol.name for symbol in symbols))} {description}")


def _prepare_loop(loop: For, function: Function) -> For:
    return replace(loop, body=sink_stores(inline_subscript_scalars(loop.body), function))


def _choose_interleave_count(loop: For, machine: Machine, is_outermost: bool) -> int:
    """Return the number of vectors that one iteration processes for instruction-level parallelism.

    A loop that `is_outermost` in its function or task is assumed to have a high trip count.
    """
    if count := get_constant_vector_count(loop):
        return count
    if not is_latency_bound(loop.body):
        return 1
    return 4 if is_outermost and machine.vector_registers >= 32 else 2


def _vectorize_loop(loop: For, context: LoweringContext, is_outermost: bool) -> Block:
    """Return vector code for the legal `loop`. Raise `NotVectorizableError` if that is unsupported or unprofitable."""
    machine = context.machine
    index = context.create_variable(loop.var.name)
    prepared = _prepare_loop(
        replace(loop, var=index, body=substitute_block(loop.body, {loop.var: index})), context.function
    )
    vectorizer = BodyVectorizer(prepared, context, _choose_interleave_count(loop, machine, is_outermost))
    if loop.stop - loop.start is vectorizer.width:
        result = substitute_block(vectorizer.vectorize_body(), {index: loop.start})
    else:
        result = _build_vector_loops(loop, index, vectorizer, context)
    emit_block_remark(loop.body, "vectors", f"{vectorizer.lane_count} lanes")
    return result


def _build_vector_loops(loop: For, index: Var, vectorizer: BodyVectorizer, context: LoweringContext) -> Block:
    """Return the main loop and the remainder that replace `loop`. `index` is the iteration of the first lane."""
    prologue: list[Stmt] = [Assign(index, loop.start)]
    stop = loop.stop
    if not isinstance(stop, Var):
        stop = context.create_temporary(prologue, f"{get_base_name(index.name)}_stop", stop)
    increment = Assign(index, index + vectorizer.width)
    has_remainder = op("lt", index, stop)
    has_mask_registers = context.machine.vector_bytes == 64
    if has_mask_registers and is_latency_bound(loop.body):
        # Masking is negligible in such a body, so the masked version serves all iterations.
        return *prologue, While(has_remainder, (*vectorizer.vectorize_body(remaining=stop - index), increment))
    main_loop = While(op("le", index, stop - vectorizer.width), (*vectorizer.vectorize_body(), increment))
    if has_mask_registers:
        return *prologue, main_loop, If(has_remainder, vectorizer.vectorize_body(remaining=stop - index))
    return *prologue, main_loop, replace(loop, start=index, stop=stop, kind=LoopKind.SCALAR, reduces=frozenset())
