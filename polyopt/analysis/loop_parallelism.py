"""Syntactic tests for loop-carried dependences. They apply to any loop; `polyhedral.legality` is exact, for scops.

The tests are conservative: every scalar must be private or a reduction, and iterations must write disjoint slices.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.footprint import get_accesses
from polyopt.analysis.reductions import ArgReduction, find_accumulators, find_arg_reductions
from polyopt.analysis.taint import find_data_dependent_scalars
from polyopt.ir import (
    Alloc,
    Assign,
    Break,
    Buffer,
    Check,
    CheckKind,
    Declare,
    Expr,
    For,
    If,
    Load,
    MathMode,
    Stmt,
    Var,
    While,
)
from polyopt.ir.effects import collect_symbols, get_effects, is_invariant
from polyopt.ir.expr import to_terms
from polyopt.ir.stmt import THREADED_KINDS
from polyopt.ir.traversal import collect_calls, collect_loads, collect_variables, has_loop_break, walk_statements


@dataclass(frozen=True)
class CarriedScalars:
    """The loop-carried scalars of a loop: reduction accumulators and argmin/argmax state."""

    reductions: Mapping[Var, str]
    """The reduction operator of each accumulator."""
    arg_reductions: tuple[ArgReduction, ...]

    @property
    def scalars(self) -> tuple[Var, ...]:
        return *self.reductions, *(var for arg_reduction in self.arg_reductions for var in arg_reduction.scalars)


def find_carried_scalars(loop: For, mode: MathMode) -> CarriedScalars | None:
    """Return the loop-carried scalars of `loop`, or None if one is not a reduction that `mode` allows to reorder."""
    body_effects, arg_reductions = get_effects(*loop.body), find_arg_reductions(loop.body)
    carried_names = (body_effects.upward_exposed & body_effects.writes) - {
        var for arg_reduction in arg_reductions for var in arg_reduction.scalars
    }
    reductions = {
        name: updates[0].operator
        for name, updates in (find_accumulators(loop.body) if carried_names else {}).items()
        if isinstance(name, Var) and name in carried_names and all(update.may_reorder(mode) for update in updates)
    }
    return CarriedScalars(reductions, arg_reductions) if len(reductions) == len(carried_names) else None


def has_disjoint_slices(accesses: Iterable[Load], loop: For) -> bool:
    """Return whether all `accesses` to one array share a subscript that differs in every iteration of `loop`."""
    for index, *others in zip(*(access.index for access in accesses), strict=True):
        scale = to_terms(index).get(loop.var, 0)
        if scale and is_invariant(index - loop.var * scale, loop) and all(other is index for other in others):
            return True
    return False


def is_buffer_disjoint_across_iterations(buffer: Buffer, loop: For, aliases: AliasAnalysis) -> bool:
    """Return whether all accesses to `buffer` in `loop` share a subscript that differs between iterations."""
    if buffer in aliases.may_alias_parameters or aliases.is_aliased_in(buffer, *loop.body):
        return False
    if any(buffer in call.buffers for call in collect_calls(loop.body)):
        return False
    return has_disjoint_slices(get_accesses(loop.body, buffer), loop)


def is_injective_access(element: Load, loops: Sequence[Var]) -> bool:
    """Return whether distinct points of the `loops` that `element` uses always access distinct elements."""
    variant_atoms = [
        [atom for atom in to_terms(index) if not set(loops).isdisjoint(collect_variables(atom))]
        for index in element.index
    ]
    return all(len(atoms) <= 1 and set(atoms) <= set(loops) for atoms in variant_atoms)


def is_pointwise_nest(stmt: Stmt, old: Buffer, new: Buffer) -> bool:
    """Return whether the nest `stmt` computes each element of `new` from only the same element of `old`.

    The two arrays can then share their memory.
    """
    loop_variables = set[Expr]()
    while isinstance(stmt, For) and len(stmt.body) == 1:
        loop_variables.add(stmt.var)
        stmt = stmt.body[0]
    match stmt:
        case Assign(Load(target, index), value, False) if target is new and loop_variables <= set(index):
            return all(load.index == index for load in collect_loads(value) if load.buffer is old)
    return False


def has_carried_flow_dependence(loop: For) -> bool:
    """Return whether an iteration of `loop` may read a value that an earlier one wrote, other than in a reduction."""
    body_effects, reduced = get_effects(*loop.body), find_accumulators(loop.body)
    private = {stmt.buffer for stmt in walk_statements(loop.body) if isinstance(stmt, Alloc)}
    return any(
        name in body_effects.upward_exposed
        if isinstance(name, Var)
        else not has_disjoint_slices(get_accesses(loop.body, name), loop)
        for name in body_effects.reads & body_effects.writes
        if name not in reduced and name not in private
    )


def is_irregular_parallel_loop(loop: For, mode: MathMode, aliases: AliasAnalysis) -> bool:
    """Return whether `loop` has checks, inner exits or an argmin or argmax, and its iterations are independent."""
    all_statements = list(walk_statements(loop.body))
    if not all(isinstance(s, Assign | Declare | If | For | While | Break | Check) for s in all_statements):
        return False
    if any(isinstance(stmt, For) and stmt.kind in THREADED_KINDS for stmt in all_statements):
        return False
    has_irregular_control = any(isinstance(stmt, While | Break | Check) for stmt in all_statements)
    is_irregular = has_irregular_control or find_arg_reductions(loop.body)
    if not is_irregular or has_loop_break(loop.body) or find_carried_scalars(loop, mode) is None:
        return False
    written = [name for name in get_effects(*loop.body).writes if isinstance(name, Buffer)]
    if not all(is_buffer_disjoint_across_iterations(buffer, loop, aliases) for buffer in written):
        return False
    checks = [stmt for stmt in all_statements if isinstance(stmt, Check)]
    if written and not all(_is_data_dependent(check, loop) for check in checks):
        return False
    return not any(map(aliases.is_argument, written)) or all(check.allows_later_stores for check in checks)


def _is_data_dependent(check: Check, loop: For) -> bool:
    """Return whether `check` depends on array contents, or tests for int overflow, which the interpreter never has."""
    if check.kind is CheckKind.INT_OVERFLOW:
        return True
    variant_loads = (access for access in collect_loads(check.condition) if not is_invariant(access, loop))
    return any(variant_loads) or bool(collect_symbols(check.condition) & find_data_dependent_scalars(loop.body))
