"""Privatize the accumulators of a threaded loop per chunk. Merging in chunk order makes results deterministic."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from polyopt.analysis.footprint import BoundingBox
from polyopt.analysis.loop_info import build_loop_nest
from polyopt.analysis.loop_parallelism import CarriedScalars
from polyopt.ir import (
    ZERO,
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Declare,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Stmt,
    Var,
    make_buffer,
    op,
)
from polyopt.ir.names import get_base_name
from polyopt.ir.reductions import get_reduction_identity
from polyopt.ir.traversal import map_expressions, map_statements, substitute_block, transform_expr
from polyopt.transforms.pass_context import LoweringContext
from polyopt.transforms.promote_accumulators import (
    build_reduction_update,
    merge_partial_result,
    rename_reduction_targets,
)

MAX_CHUNK_COUNT = 256
"""The length of the arrays that hold one partial scalar result per chunk."""


@dataclass
class ChunkPrivatizer:
    """Privatizes variables, and collects the prologue and epilogue of the threaded loop and of each chunk."""

    context: LoweringContext
    chunk: Var
    chunk_count: Expr
    loop_prologue: list[Stmt] = field(default_factory=list)
    chunk_prologue: list[Stmt] = field(default_factory=list)
    chunk_epilogue: list[Stmt] = field(default_factory=list)
    loop_epilogue: list[Stmt] = field(default_factory=list)

    def _allocate_partial_results(self, var: Var, private: Var) -> Buffer:
        """Return an array in which each chunk stores its final value of `private`, its copy of `var`."""
        partial_results = make_buffer(
            self.context.name_generator(f"{get_base_name(var.name)}_partials"), var.type, (MAX_CHUNK_COUNT,)
        )
        self.loop_prologue.append(Alloc(partial_results))
        self.chunk_epilogue.append(Assign(partial_results[self.chunk], private))
        return partial_results

    def privatize_scalars(self, body: Block, reductions: CarriedScalars) -> Block:
        """Return `body` with a private copy of each scalar in `reductions`. The loop epilogue merges the copies."""
        private = {var: self.context.create_variable(var.name, var.type) for var in reductions.scalars}
        partial_results = {var: self._allocate_partial_results(var, private[var]) for var in private}
        chunk_index = self.context.create_variable("chunk_index")
        combine: list[Stmt] = []
        for var, operator in reductions.reductions.items():
            self.chunk_prologue.append(Assign(private[var], get_reduction_identity(operator, var.type)))
            combine.append(build_reduction_update(var, operator, partial_results[var][chunk_index]))
        for arg_reduction in reductions.arg_reductions:
            self.chunk_prologue += [Assign(private[var], var) for var in arg_reduction.scalars]
            is_better = arg_reduction.compare_keys(partial_results[arg_reduction.key][chunk_index], arg_reduction.key)
            combine.append(
                If(is_better, tuple(Assign(var, partial_results[var][chunk_index]) for var in arg_reduction.scalars))
            )
        if combine:
            self.loop_epilogue.append(For(chunk_index, ZERO, self.chunk_count, tuple(combine)))
        return rename_reduction_targets(substitute_block(body, private), {new: old for old, new in private.items()})

    def privatize_live_out_scalars(
        self, body: Block, scalars: Iterable[Var], is_last_chunk: Expr, is_nonempty: Expr
    ) -> Block:
        """Privatize `scalars`, which every iteration assigns, and copy out the last values (OpenMP's `lastprivate`)."""
        private_copies = {var: self.context.create_variable(var.name, var.type) for var in scalars}
        for var, private in private_copies.items():
            last_value = make_buffer(self.context.name_generator(f"{get_base_name(var.name)}_last"), var.type, (1,))
            self.loop_prologue.append(Alloc(last_value))
            self.chunk_prologue.append(Declare(private))
            self.chunk_epilogue.append(If(is_last_chunk, (Assign(last_value[0], private),)))
            self.loop_epilogue.append(If(is_nonempty, (Assign(var, last_value[0]),)))
        return substitute_block(body, private_copies)

    def privatize_array(self, body: Block, target: Buffer, operator: str, box: BoundingBox) -> Block:
        """Return `body` with a private copy of the region `box` of `target`, merged with `operator`.

        The first chunk updates `target` directly, so a single chunk has no overhead.
        """
        context, name = self.context, get_base_name(target.name)
        lower_bounds = tuple(
            context.create_temporary(self.loop_prologue, f"{name}_lower_bound", low) for low in box.lower_bounds
        )
        shape = tuple(context.create_temporary(self.loop_prologue, f"{name}_count", extent) for extent in box.shape)
        copies = make_buffer(context.name_generator(f"{name}_partials"), target.type, (self.chunk_count - 1, *shape))
        self.loop_prologue.append(Alloc(copies))
        stride_pairs = list(zip(target.strides, copies.strides[1:], strict=True))
        strides = tuple(a if a is b else context.create_variable(f"{name}_stride") for a, b in stride_pairs)
        view = Buffer(context.name_generator(f"{name}_private"), target.type, shape, strides)

        def bind_view(pair_index: int, source: Buffer, offset: Expr) -> Block:
            candidates = zip(strides, stride_pairs, strict=True)
            assignments = (
                Assign(s, pair[pair_index]) for s, pair in candidates if isinstance(s, Var) and pair[0] is not pair[1]
            )
            return *assignments, Bind(view, source, offset)

        indices = tuple(context.create_variable("element") for _ in shape)
        box_offset = sum((low * stride for low, stride in zip(lower_bounds, target.strides, strict=True)), ZERO)
        initialization = _build_vector_nest(
            indices, shape, Assign(view[indices], get_reduction_identity(operator, target.type))
        )
        private_setup = (*bind_view(1, copies, (self.chunk - 1) * copies.strides[0]), *initialization)
        self.chunk_prologue.append(If(op("eq", self.chunk, 0), bind_view(0, target, box_offset), private_setup))
        chunk_index = context.create_variable("chunk_index")
        element = target[tuple(low + index for low, index in zip(lower_bounds, indices, strict=True))]
        merge_loops = _build_vector_nest(
            indices, shape, merge_partial_result(element, operator, copies[(chunk_index, *indices)])
        )
        self.loop_epilogue.append(For(chunk_index, ZERO, self.chunk_count - 1, merge_loops))

        def redirect_access(node: Expr) -> Expr:
            if isinstance(node, Load) and node.buffer is target:
                return Load(view, tuple(i - low for i, low in zip(node.index, lower_bounds, strict=True)), node.type)
            return node

        def rename_reduction(stmt: Stmt) -> tuple[Stmt]:
            if isinstance(stmt, For) and target in stmt.reduces:
                return (replace(stmt, reduces=stmt.reduces - {target} | {view}),)
            return (stmt,)

        return map_statements(
            map_expressions(body, lambda value: transform_expr(value, redirect_access)), rename_reduction
        )


def _build_vector_nest(indices: tuple[Var, ...], shape: tuple[Expr, ...], stmt: Stmt) -> Block:
    return (build_loop_nest(indices, shape, stmt, LoopKind.VECTOR),)
