"""Loop-carried state: the values of the variables that a loop assigns, at its header and after it.

A loop that rotates buffers is unrolled by `LoopPlan.period`. Each copy of the source body is a phase, and one
execution of all phases is a period.
"""

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from polyopt import ir
from polyopt.frontend.python.interpreter import buffer_rotation, join_points
from polyopt.frontend.python.interpreter.frame import Env, Frame, IncomingPath, get_view
from polyopt.frontend.python.interpreter.liveness import find_modified_names, is_last_before_return
from polyopt.frontend.python.interpreter.loop_exits import LoopExits
from polyopt.frontend.python.interpreter.type_tags import CarriedTags, find_live_tags, remove_dead_tags
from polyopt.frontend.python.semantics import arrays, number_kinds, phi_variables
from polyopt.frontend.python.semantics.number_kinds import UnionKind
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.symbolic.builder import finalize_block
from polyopt.frontend.python.symbolic.exceptions import KindMismatchError, RestartLowering
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    CountedSequence,
    MaskSelection,
    MaybeBound,
    NumberUnion,
    Poison,
    Scalar,
    ScalarKind,
    Value,
)
from polyopt.ir import BOOL, FALSE, TRUE, Buffer, Expr, Stmt, const
from polyopt.ir.builder import lt
from polyopt.ir.effects import get_effects
from polyopt.ir.traversal import get_child_blocks, walk_statements

LoopNode = ast.For | ast.While
Rebindings = dict[str, tuple[ArrayView, ArrayView]]
"""The values of array variables at the start and at the end of a period."""
MAX_UNROLLED_TRIP_COUNT = 64
_MAX_ROTATION_PERIOD = 4
_MAX_PEELED_STATEMENTS = 40


class LoopPlanChanged(Exception):
    """The `LoopPlan` has changed, and the loop body must be lowered again."""


@dataclass
class LoopPlan:
    """The decisions about one loop that persist between attempts to lower it."""

    kinds: dict[str, phi_variables.ValueKind] = field(default_factory=dict)
    """The kinds of the values that the body assigns to each phi variable."""
    period: int = 1
    """The number of iterations after which rebound arrays are back in their initial buffers."""
    copied: set[str] = field(default_factory=set)
    """The arrays that are copied before the loop, because the original is referenced elsewhere."""
    binds_arrays: bool = False
    """Whether arrays are carried in phi variables too. This is the fallback when buffer rotation fails."""
    peel: bool = False

    def copy_for_restart(self) -> LoopPlan:
        """Return the part of the plan that remains valid when sizes are merged or loops are unrolled."""
        return LoopPlan({name: kind for name, kind in self.kinds.items() if _is_plain_number(kind)})


def _is_plain_number(kind: phi_variables.ValueKind) -> bool:
    """Return whether `kind` is a number kind without bounds or values that depend on the arguments."""
    return isinstance(kind, ScalarKind | UnionKind) and not any(
        member.bounds or isinstance(member.value, ir.Var | ir.Op) for member in number_kinds.get_members(kind)
    )


def _get_number_types(kind: phi_variables.ValueKind) -> set[type]:
    return {m.type for m in number_kinds.get_members(kind)} if isinstance(kind, ScalarKind | UnionKind) else set()


class LoopCarriedState:
    """One attempt to lower a loop. Scalars are carried in phi variables, and arrays in fixed buffers if possible."""

    def __init__(
        self, frame: Frame, node: LoopNode, sequence: CountedSequence | None, plan: LoopPlan, peeled_count: int
    ) -> None:
        self.frame, self.cx, self.node = frame, frame.cx, node
        self.sequence, self.plan = sequence, plan
        self.is_peeled, self.may_peel = peeled_count > 0, peeled_count < 2
        liveness = frame.code.liveness
        self.live_inside, self.live_after = liveness.inside[node], liveness.exit[node]
        self.live = liveness.head[node] | self.live_after
        self.modified_names = find_modified_names(*node.body, node.target if isinstance(node, ast.For) else node.test)
        self.entry = dict(frame.env)
        self.phis: dict[str, tuple[phi_variables.ValueKind, Value]] = {}
        self.tags: dict[str, CarriedTags] = {}
        self.fixed: Env = {}
        """The carried variables that have no phi variable, with their values in the first iteration."""
        self.last: Env = {}
        """The variables at the end of a period; empty if control never reaches it."""
        self.reused_buffers: dict[Buffer, ArrayView] = {}
        """The existing array that replaces each newly allocated buffer that is live at the end of a period."""
        self.poisoned: set[str] = set()
        self.break_flag: Expr = self.cx.create_variable("_has_break", BOOL) if node.orelse else FALSE
        self.first_allocation, self.first_write = 0, len(self.cx.buffers.write_log)
        self.exits = LoopExits(frame, sequence, [])
        self.loop: list[Stmt] = []

    @contextmanager
    def enter_loop(self) -> Iterator[list[Stmt]]:
        """Initialize the carried variables, and yield the block into which the loop is emitted."""
        cx, frame = self.cx, self.frame
        outer = frame.carried, cx.loops.carried_variables, cx.loops.header_tags
        frame.carried, cx.loops.carried_variables, cx.loops.header_tags = (
            dict(frame.carried),
            set(cx.loops.carried_variables),
            list(cx.loops.header_tags),
        )
        try:
            for name in sorted(self.modified_names & self.live_inside):
                self._prepare_variable(name)
            if isinstance(self.break_flag, ir.Var):
                cx.emit_assign(self.break_flag, FALSE)
            self.exits.before = cx.create_insertion_point()
            self.loop = cx.create_insertion_point()
            self.first_allocation = len(cx.buffers.allocated)
            yield self.loop
        finally:
            frame.carried, cx.loops.carried_variables, cx.loops.header_tags = outer

    def _prepare_variable(self, name: str) -> None:
        cx, frame, value = self.cx, self.frame, self.entry.get(name, phi_variables.UNBOUND)
        if isinstance(value, MaskSelection):
            arrays.to_operand(cx, value)
        if isinstance(value, Poison) or not (
            name in self.plan.kinds or isinstance(value, Scalar | NumberUnion | MaybeBound)
        ):
            self.fixed[name] = (
                arrays.copy_array(cx, arrays.to_view(cx, value), name) if name in self.plan.copied else value
            )
            return
        planned = self.plan.kinds.get(name)
        kind = (
            phi_variables.fit_kind(cx, value, planned)
            if planned and phi_variables.is_number_kind(planned)
            else phi_variables.get_value_kind(cx, value)
        )
        kind = phi_variables.resolve_open_extents(
            phi_variables.widen_kind(self._merge_kinds(name, kind, planned or kind))
        )
        storage = phi_variables.widen_kind(number_kinds.get_common_kind(kind)) if isinstance(kind, UnionKind) else kind
        if not (phi_variables.is_number_kind(storage) and name in frame.carried and frame.carried[name][0] == storage):
            frame.carried[name] = storage, phi_variables.create_phi(cx, storage, name)
        phi = frame.carried[name][1]
        if isinstance(kind, UnionKind):
            assert isinstance(phi, Scalar) and isinstance(value, AnyNumber)
            phi = phi_variables.create_union_phi(cx, kind, phi, name)
            self.tags[name] = CarriedTags(cx, phi, value)
        self.phis[name] = kind, phi
        self._assign_phi(name, value)
        cx.loops.carried_variables.update(phi_variables.get_phi_variables(phi))
        for var in phi_variables.get_phi_variables(phi):
            cx.facts.invalidate_conditions(var)

    def _assign_phi(self, name: str, value: Value) -> None:
        kind, phi = self.phis[name]
        if name in self.tags:
            assert isinstance(phi, NumberUnion) and isinstance(value, AnyNumber)
            phi_variables.assign_number_phi(self.cx, phi, value, with_tags=False)
        else:
            phi_variables.assign_phi(self.cx, kind, phi, value)

    def begin_body(self) -> None:
        """Bind the variables at the top of the body. Array phis are copied: their updates are parallel moves."""
        env = {name: value for name, value in self.entry.items() if name not in self.modified_names}
        env |= {name: value for name, value in self.fixed.items() if value is not phi_variables.UNBOUND}
        for name, (kind, phi) in self.phis.items():
            env[name] = self.tags[name].begin_iteration() if name in self.tags else phi
            if not phi_variables.is_number_kind(kind):
                env[name] = phi_variables.create_phi(self.cx, kind, name)
                phi_variables.assign_phi(self.cx, kind, env[name], phi)
        self.frame.env = env

    def _merge_kinds(
        self, name: str, a: phi_variables.ValueKind, b: phi_variables.ValueKind
    ) -> phi_variables.ValueKind:
        try:
            return phi_variables.join_kinds(a, b)
        except KindMismatchError as error:
            span = self.sequence.span if self.sequence else None
            if not self.may_peel and isinstance(span, ir.Const) and span.value <= MAX_UNROLLED_TRIP_COUNT:
                self.cx.decisions.unrolled_loops.add(self.frame.get_site(self.node))
                raise RestartLowering from None
            self.plan.peel = self.may_peel
            if self.may_peel:
                raise LoopPlanChanged from None
            raise KindMismatchError(f"{error.construct} (`{name}`)", error.rewrite) from None

    def _revise_plan(self, **changes: object) -> NoReturn:
        vars(self.plan).update(changes)
        raise LoopPlanChanged

    def _get_kind(self, name: str, value: Value) -> phi_variables.ValueKind:
        if name in self.phis:
            return phi_variables.fit_kind(self.cx, value, self.phis[name][0])
        return phi_variables.get_value_kind(self.cx, value)

    def _widen_kind(self, name: str, value: Value) -> None:
        """Widen the planned kind of `name` so that its phi variable can also hold `value`."""
        old, new = self.plan.kinds.get(name), self._get_kind(name, value)
        entry = phi_variables.get_value_kind(self.cx, self.entry.get(name, phi_variables.UNBOUND))
        start = self.phis[name][0] if name in self.phis else entry
        merged = self._merge_kinds(name, start, new)
        merged = self._merge_kinds(name, merged, old or merged)
        if isinstance(merged, UnionKind) and _get_number_types(merged) != _get_number_types(start):
            # Retry optimistically without the entry types, because the body may never produce a value of them.
            merged = number_kinds.merge_kinds(m for m in merged.members if m.type not in _get_number_types(entry))
        self.plan.kinds[name] = phi_variables.erase_symbolic_extents(merged)

    def _update_phis(self, live: frozenset[str]) -> None:
        """Assign the `live` variables to their phi variables. Raise `LoopPlanChanged` if a kind must be widened."""
        env = self.frame.env
        self.poisoned |= {name for name in self.modified_names if isinstance(env.get(name), Poison)}
        values = {name: env.get(name, phi_variables.UNBOUND) for name in self.phis if name in live - self.poisoned}
        mismatched = [
            name
            for name, value in values.items()
            if phi_variables.widen_kind(self._merge_kinds(name, self.phis[name][0], self._get_kind(name, value)))
            != self.phis[name][0]
        ]
        for name in mismatched:
            self._widen_kind(name, values[name])
        if mismatched:
            raise LoopPlanChanged
        for name, value in values.items():
            self._assign_phi(name, value)
            if name in self.tags:
                assert isinstance(value, AnyNumber)
                self.tags[name].record_update(value)

    def _create_exit_path(self) -> IncomingPath:
        env = {name: value for name, value in self.frame.env.items() if name in self.live_after & self.modified_names}
        return IncomingPath(self.cx.create_insertion_point(), env, len(self.cx.buffers.allocated))

    def emit_break(self, finished: bool = False) -> None:
        """Emit a loop exit. `finished` marks the normal exit of a `while` loop, after which its `else` block runs."""
        self._update_phis(self.live_after)
        breaks = self.exits.later_phase_breaks if self.exits.iteration_ends else self.exits.first_phase_breaks
        breaks.append(self._create_exit_path())
        if isinstance(self.break_flag, ir.Var) and not finished:
            self.cx.emit_assign(self.break_flag, TRUE)
        self.cx.emit_statement(ir.Break)

    def end_iteration(self, phase: int) -> None:
        """Update the phi variables at the end of `phase`, and record that path as a possible exit."""
        self._update_phis(self.live_inside if self.sequence is None else self.live)
        self.exits.iteration_ends.append(self._create_exit_path())
        for name, (_, phi) in self.phis.items():
            if isinstance(phi, Scalar) and name not in self.poisoned:
                self.frame.env[name] = phi
            elif name in self.tags and name not in self.poisoned and phase < self.plan.period - 1:
                self.frame.env[name] = self.tags[name].begin_iteration()
        if phase == self.plan.period - 1:
            self.last = dict(self.frame.env)

    def _check_rotation(self, returned: bool) -> None:
        """Revise the plan unless each variable without a phi has the same value at the start and end of a period."""
        pairs = {
            name: (start, self.last.get(name, phi_variables.UNBOUND)) for name, start in self.fixed.items() if self.last
        }
        changed = {
            name: (start, end)
            for name, (start, end) in pairs.items()
            if not (
                name in self.poisoned
                or phi_variables.is_same_value(start, end)
                or (isinstance(end, ArrayView) and start == end)
            )
        }
        for name, (start, end) in changed.items():
            self._merge_kinds(
                name, phi_variables.get_value_kind(self.cx, start), phi_variables.get_value_kind(self.cx, end)
            )
        rebindings = {
            name: (start, end)
            for name, (start, end) in changed.items()
            if isinstance(start, ArrayView) and isinstance(end, ArrayView)
        }
        if non_arrays := [name for name in changed if name not in rebindings]:
            for name in non_arrays:
                self._widen_kind(name, changed[name][1])
            raise LoopPlanChanged
        has_array_phis = any(phi_variables.has_arrays(kind) for kind, _ in self.phis.values())
        if (rebindings or self.plan.copied) and (returned or has_array_phis or self.plan.binds_arrays):
            self._abandon_rotation(rebindings)
        self._plan_buffer_reuse(rebindings)

    def _abandon_rotation(
        self, rebindings: Mapping[str, tuple[Value, Value]], *, try_peeling: bool = False
    ) -> NoReturn:
        """Revise the plan to carry `rebindings` in phi variables, or with `try_peeling`, to peel if still allowed."""
        if try_peeling and self.may_peel:
            self._revise_plan(peel=True)
        for name, (_, end) in rebindings.items():
            self.plan.kinds[name] = phi_variables.erase_symbolic_extents(phi_variables.get_value_kind(self.cx, end))
        self._revise_plan(binds_arrays=True, period=1, copied=set())

    def _plan_buffer_reuse(self, rebindings: Rebindings) -> None:
        """Assign the arrays in `rebindings` to their initial buffers, or revise the plan so that this is possible."""
        cx, starts, ends = self.cx, [start for start, _ in rebindings.values()], [end for _, end in rebindings.values()]
        reallocated = {
            name
            for name, (old, new) in rebindings.items()
            if buffer_rotation.can_reuse_buffer(cx, new, old, self.first_allocation)
        }
        rotates = all(name in reallocated or end in starts for name, (_, end) in rebindings.items())
        if not rotates or any(ends.count(end) > 1 for end in ends):
            self._abandon_rotation(rebindings)
        if not all(buffer_rotation.have_same_order(cx, *rebindings[name]) for name in sorted(reallocated)):
            self._abandon_rotation(rebindings, try_peeling=True)
        if shared := {name for name in reallocated - self.plan.copied if not self._is_private_at_entry(name)}:
            self._revise_plan(copied=self.plan.copied | shared)
        body = tuple(inner for loop in finalize_block(self.loop) for block in get_child_blocks(loop) for inner in block)
        if self.plan.copied and not self._are_copies_unobservable(body):
            self._abandon_rotation(rebindings, try_peeling=True)
        state = IncomingPath([], {name: self.last.get(name) for name in self.fixed}, len(cx.buffers.allocated) + 1)
        exits = [*self.exits.iteration_ends, *self.exits.paths, state]
        if all(
            n in reallocated and buffer_rotation.is_dead_at_allocation(cx, a.buffer, b.buffer, body, exits)
            for n, (a, b) in rebindings.items()
        ):
            self.reused_buffers = {end.buffer: start for start, end in rebindings.values()}
        elif self.plan.period < _MAX_ROTATION_PERIOD:
            self._revise_plan(period=self.plan.period + 1)
        else:
            self._abandon_rotation(rebindings)

    def _is_private_at_entry(self, name: str) -> bool:
        return buffer_rotation.is_private(
            self.frame, get_view(self.entry, name), map(self.entry.get, self.live - {name})
        )

    def _are_copies_unobservable(self, body: ir.Block) -> bool:
        """Return whether the loop `body` cannot distinguish the arrays in `plan.copied` from their originals."""
        cx = self.cx
        copies = {get_view(self.fixed, name).buffer for name in self.plan.copied}
        observed = copies | {get_view(self.entry, name).buffer for name in self.plan.copied}
        results = [value for stmt in walk_statements(body) if isinstance(stmt, ir.Return) for value in stmt.values]
        escaping = (
            self.exits.find_exposed_buffers()
            | cx.buffers.bind_sources
            | {value.buffer for value in results if isinstance(value, ir.ReturnedView)}
        )
        written = filter(None, cx.buffers.write_log[self.first_write :])
        return not (copies & escaping or any(cx.buffers.may_alias(a, b) for a in written for b in observed))

    def finish_loop(self, returned: bool) -> bool:
        """Bind the variables to their values after the loop. Return whether the loop has an exit.

        `returned` is whether the loop contains an inlined `return`.
        """
        tagged = self._finish_tags()
        self._check_rotation(returned)
        names = sorted(self.modified_names & self.live_after - self.phis.keys() - self.poisoned)
        if self.sequence and not self._is_known_nonempty(lt(0, self.sequence.span), names):
            self.exits.skipped = IncomingPath(self.exits.before, self.entry)
        env = {name: value for name, value in self.entry.items() if name not in self.modified_names}
        env |= {name: phi for name, (_, phi) in self.phis.items()} | tagged | dict.fromkeys(self.poisoned, Poison())
        ends, body = self.exits.paths, finalize_block(self.loop)
        static_names = [
            n
            for n in names
            if ends and not returned and all(self._is_valid_after_loop(e.env.get(n), body) for e in ends)
        ]
        env |= self._join_exit_paths(set(names) - set(static_names)) if ends else {}
        live_buffers = {get_view(end.env, name).buffer for name in static_names for end in ends}
        hoisted = {
            buffer for buffer in live_buffers if self.cx.buffers.allocated.get(buffer, -1) >= self.first_allocation
        }
        buffer_rotation.assign_buffers(
            self.loop, self.exits.before, {new: old.buffer for new, old in self.reused_buffers.items()}, hoisted
        )
        originals = {get_view(self.fixed, name).buffer: get_view(self.entry, name) for name in self.plan.copied}
        only_returned = not self.frame.caller and is_last_before_return(self.frame.code.tree, self.node)
        others = None if only_returned else [env.get(name) for name in self.live_after]
        self.frame.env = env | self.exits.resolve_arrays(static_names, self.reused_buffers, originals, others)
        return bool(ends)

    def _finish_tags(self) -> Env:
        """Emit the type tag updates, and return the values after the loop of the variables with path-dependent types.

        If a small loop tests a type that its first iteration may replace, revise the plan to peel that iteration.
        """
        if not self.tags:
            return {}
        for tags in self.tags.values():
            tags.emit_statements()
        loop = finalize_block(self.loop)
        if self.sequence and not self.is_peeled:
            live = find_live_tags(loop, self.cx.type_tags)
            is_tested = any(tags.get_transient_heads() & live for tags in self.tags.values())
            if (
                is_tested
                and len(list(walk_statements(remove_dead_tags(loop, self.cx.type_tags)))) <= _MAX_PEELED_STATEMENTS
            ):
                self._revise_plan(peel=True)
        has_one_exit = (
            len(self.exits.iteration_ends) == 1
            and not self.exits.first_phase_breaks
            and not self.exits.later_phase_breaks
        )
        is_nonempty = lt(0, self.sequence.span) if self.sequence and has_one_exit else None
        return {name: tags.get_final_value(is_nonempty, get_effects(*loop).writes) for name, tags in self.tags.items()}

    def _is_known_nonempty(self, is_nonempty: Expr, names: list[str]) -> bool:
        """Return whether the condition `is_nonempty` is proved or guarded.

        A guard is profitable if one of `names` would otherwise be unbound, or have two possible types or buffers.
        """
        types = [{getattr(env.get(name), "type", None) for env in (self.entry, self.last)} for name in names]
        needs_guard = any(
            name not in self.fixed and (len(t) > 1 or None in t) for name, t in zip(names, types, strict=True)
        )
        return (
            self.cx.facts.try_assume(is_nonempty)
            if needs_guard or self.plan.copied
            else self.cx.facts.can_prove(is_nonempty)
        )

    def _is_valid_after_loop(self, value: Value, body: ir.Block) -> bool:
        return isinstance(value, ArrayView) and buffer_rotation.is_valid_after_loop(
            buffer_rotation.remap_view(value, self.reused_buffers), body
        )

    def _join_exit_paths(self, names: set[str]) -> Env:
        """Return phi variables for `names`, which are live after the loop but not carried by it.

        They are initialized before the loop even if it is known to run. Otherwise they would appear upward-exposed.
        """
        if self.plan.copied and names & self.fixed.keys():
            self._abandon_rotation(
                {name: (self.fixed[name], self.last[name]) for name in self.plan.copied},
                try_peeling=True,
            )
        joined = join_points.join_paths(self.frame, self.exits.paths, names, None)
        new_phis = [
            value for name, value in joined.items() if name not in self.frame.carried and not self.exits.skipped
        ]
        with self.cx.emit_into(self.exits.before):
            for var in (var for value in new_phis for var in phi_variables.get_phi_variables(value)):
                self.cx.emit_assign(var, const(0, var.type))
        return joined
