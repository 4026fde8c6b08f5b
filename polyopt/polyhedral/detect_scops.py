"""Detect the scops of a function. The code between them remains ordinary control flow."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.isl_conversion import IslQuotaExceededError, limit_isl_operations, make_range_condition
from polyopt.analysis.liveness import compute_live_after, compute_live_after_body
from polyopt.analysis.overflow import OverflowAnalysis
from polyopt.ir import (
    FALSE,
    INT,
    TRUE,
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Call,
    Check,
    Declare,
    Expr,
    For,
    Function,
    If,
    Likelihood,
    Return,
    Stmt,
    Var,
    While,
    all_of,
    op,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.names import NameGenerator
from polyopt.ir.remarks import Remark, emit_remarks
from polyopt.ir.traversal import (
    collect_loads,
    collect_loop_variables,
    collect_variables,
    contains_statement,
    get_child_blocks,
    get_operands,
    has_loop_break,
    map_blocks,
    walk_statements,
)
from polyopt.polyhedral.build_scop import construct_scop
from polyopt.polyhedral.dependences import drop_reductions
from polyopt.polyhedral.schedule_tree import ScheduleLoop
from polyopt.polyhedral.scop import Scop
from polyopt.target import tuning
from polyopt.transforms.checks.eliminate import VersionedNest, eliminate_checks
from polyopt.transforms.checks.preserve_exceptions import Speculation

_QUOTA_MESSAGE = f"isl operation limit ({tuning.ISL_SCOP_OPERATION_LIMIT:,}) exceeded"


@dataclass(frozen=True)
class ScopRef(Stmt):
    """A placeholder for `ScopFunction.scops[scop_index]`."""

    scop_index: int

    def __str__(self) -> str:
        return f"scop({self.scop_index})"


@dataclass(frozen=True)
class ScopFunction:
    """A function in which each scop is replaced by a `ScopRef`."""

    function: Function
    scops: tuple[Scop, ...]
    used_names: frozenset[str]
    remarks: tuple[Remark, ...] = ()
    """The remarks of the passes up to scop extraction, which `pipelines.extract_scops` retains for `explain`."""
    is_fragment: bool = False
    """Whether `function` is the body of an opaque statement, which uses the symbols of the enclosing function."""

    def replace_scop(self, scop_index: int, scop: Scop) -> ScopFunction:
        """Return a copy with `scop` at `scop_index`."""
        return replace(self, scops=(*self.scops[:scop_index], scop, *self.scops[scop_index + 1 :]))


def find_scops(function: Function, name_generator: NameGenerator | None = None) -> ScopFunction:
    """Detect the scops of `function`. Pass `name_generator` if `function` is a fragment of a larger function."""
    detector = _ScopDetector(
        function, name_generator or NameGenerator.from_function(function), is_whole_function=name_generator is None
    )
    sizes = collect_variables(*(size for p in function.params if isinstance(p, Buffer) for size in p.shape))
    assumptions = _filter_invariant((*function.guards, *(op("le", 0, size) for size in sizes)), function.body)
    body = detector.detect_in_block(function.body, function.live_out, assumptions)
    return ScopFunction(
        replace(function, body=body),
        tuple(detector.scops),
        frozenset(detector.name_generator.used_names),
        is_fragment=name_generator is not None,
    )


def find_inner_scops(function: Function, block: Block, name_generator: NameGenerator) -> ScopFunction:
    """Detect the scops in `block`, the body of an opaque statement. Scalars that it does not declare are live-out."""
    declared = {stmt.var for stmt in walk_statements(block) if isinstance(stmt, Declare)}
    live = frozenset(name for name in get_effects(*block).writes - declared if isinstance(name, Var))
    return find_scops(Function(function.name, (), block, math=function.math, live_out=live), name_generator)


def _filter_invariant(assumptions: tuple[Expr, ...], block: Block) -> tuple[Expr, ...]:
    """Return the `assumptions` that use no name that `block` writes."""
    written = get_effects(*block).writes
    return tuple(assumption for assumption in assumptions if written.isdisjoint(collect_symbols(assumption)))


@dataclass
class _ScopCandidate:
    """Consecutive statements that will form one scop. `preheader` has the statements that are hoisted before it.

    `optimized` is the version that runs when `guards` hold, and `original` is the fallback.
    """

    preheader: list[Stmt] = field(default_factory=list)
    optimized: list[Stmt] = field(default_factory=list)
    original: list[Stmt] = field(default_factory=list)
    guards: list[Expr] = field(default_factory=list)
    epilogue: Block = ()
    speculation: Speculation | None = None
    outputs: frozenset[Var] = frozenset()
    """The scalars that `epilogue` or `speculation` read."""
    reads: set[Symbol] = field(default_factory=set)
    writes: set[Symbol] = field(default_factory=set)
    size: int = 0
    live: frozenset[Var] = frozenset()

    @property
    def new_arrays(self) -> set[Buffer]:
        """The arrays that `preheader` allocates, which hold no values on entry."""
        return {stmt.buffer for stmt in self.preheader if isinstance(stmt, Alloc)}

    def add_statement(self, optimized: Stmt, original: Stmt) -> None:
        """Append the `optimized` and the `original` version of one statement."""
        self.optimized.append(optimized)
        self.original.append(original)
        self.reads |= get_effects(optimized).reads
        self.writes |= get_effects(optimized).writes
        self.size += _estimate_statement_count(optimized)


class _ScopDetector:
    def __init__(self, function: Function, name_generator: NameGenerator, is_whole_function: bool) -> None:
        self.function, self.name_generator, self.aliases = function, name_generator, AliasAnalysis(function)
        self.scops: list[Scop] = []
        self.is_whole_function, self.overflow_analysis = is_whole_function, OverflowAnalysis.from_function(function)
        self.next_statement_id = 0

    def detect_in_block(self, block: Block, live: frozenset[Var], assumptions: tuple[Expr, ...]) -> Block:
        """Return `block` with its scops replaced. `live` is its live-out set, and `assumptions` hold in it."""
        block = tuple(new for stmt in block for new in self._hoist_bounds(stmt))
        use_counts = Counter(
            name for stmt in block if not isinstance(stmt, Alloc) for name in get_effects(stmt).symbols
        )
        allocated = {stmt.buffer for stmt in block if isinstance(stmt, Alloc)}
        result: list[Stmt] = []
        candidate = _ScopCandidate()

        def flush_candidate() -> _ScopCandidate:
            candidate_uses = Counter(name for stmt in candidate.original for name in get_effects(stmt).symbols)
            eligible = allocated - get_effects(*candidate.preheader).reads
            temporaries = [
                name
                for name in candidate_uses
                if isinstance(name, Buffer) and name in eligible and candidate_uses[name] == use_counts[name]
            ]
            result[:] = [
                stmt
                for stmt in (*result, *candidate.preheader)
                if not (isinstance(stmt, Alloc) and stmt.buffer in temporaries)
            ]
            result.extend(
                self._emit_candidate(candidate, sorted(temporaries, key=lambda array: array.name), assumptions)
            )
            return _ScopCandidate()

        for stmt, live_out in zip(block, compute_live_after(block, live), strict=True):
            versioned = self._prepare_nest(stmt, live_out, assumptions) if isinstance(stmt, For) else None
            if self._can_hoist(stmt, candidate, allocated):
                candidate.preheader.append(stmt)
                candidate.live = live_out
            elif versioned or self._is_simple(stmt):
                if not self._can_join(versioned or stmt, candidate):
                    candidate = flush_candidate()
                candidate.add_statement(versioned.nest if versioned else stmt, stmt)
                candidate.live = live_out
                if versioned:
                    candidate.preheader += versioned.before
                    candidate.guards.append(versioned.guard)
                    candidate.preheader += (If(all_of(*candidate.guards), (lookup,)) for lookup in versioned.inspectors)
                    candidate.epilogue = versioned.after
                    candidate.speculation = versioned.speculation
                    candidate.outputs = versioned.outputs
                if candidate.outputs:
                    candidate = flush_candidate()
            else:
                candidate = flush_candidate()
                result.append(self._detect_in_children(stmt, compute_live_after_body(stmt, live_out), assumptions))
        flush_candidate()
        return tuple(result)

    def _detect_in_children(self, stmt: Stmt, live: frozenset[Var], assumptions: tuple[Expr, ...]) -> Stmt:
        if isinstance(stmt, For):
            assumptions = (
                *assumptions,
                *_filter_invariant((make_range_condition(stmt.var, stmt.start, stmt.stop, stmt.step),), stmt.body),
            )
        return map_blocks(stmt, lambda inner: self.detect_in_block(inner, live, assumptions))

    def _hoist_bounds(self, stmt: Stmt) -> Iterator[Stmt]:
        """Assign bounds that read arrays or modified scalars to variables before the loop, so they become parameters.

        This is exact, because bounds are evaluated once.
        """
        if isinstance(stmt, For):
            for field_name in ("start", "stop"):
                bound, written = getattr(stmt, field_name), get_effects(stmt).writes
                if any(not isinstance(name, Var) or name in written for name in collect_symbols(bound)):
                    bound_var = Var(self.name_generator(field_name), INT)
                    yield Assign(bound_var, bound, location=stmt.location)
                    stmt = replace(stmt, **{field_name: bound_var})  # type: ignore[arg-type]
        yield stmt

    def _can_hoist(self, stmt: Stmt, candidate: _ScopCandidate, allocated: set[Buffer]) -> bool:
        """Return whether `stmt` may move into the preheader of `candidate`."""
        stmt_effects = get_effects(stmt)
        if self.aliases.may_conflict(stmt_effects.reads, candidate.writes) or not stmt_effects.writes.isdisjoint(
            candidate.reads | candidate.writes
        ):
            return False
        if isinstance(stmt, Check):
            has_only_local_writes = all(isinstance(name, Var) or name in allocated for name in candidate.writes)
            return has_only_local_writes and all_of(*candidate.guards) is TRUE
        return isinstance(stmt, Alloc | Declare) or (isinstance(stmt, Assign) and isinstance(stmt.target, Var))

    def _may_alias(self, names: frozenset[Symbol] | set[Symbol], written: frozenset[Symbol] | set[Symbol]) -> bool:
        """Return whether a store to `written` may change an element of `names` other than the one that it names."""
        return any(
            self.aliases.may_overlap(a, name)
            if a is not name
            else bool(self.aliases.find_underlying_buffers(a) & self.aliases.may_alias_parameters)
            for a in written
            if isinstance(a, Buffer)
            for name in names
            if isinstance(name, Buffer)
        )

    def _is_simple(self, stmt: Stmt) -> bool:
        stmt_effects = get_effects(stmt)
        return all(isinstance(s, Assign | If) for s in walk_statements([stmt])) and not self._may_alias(
            stmt_effects.symbols, stmt_effects.writes
        )

    def _can_join(self, new: VersionedNest | Stmt, candidate: _ScopCandidate) -> bool:
        stmt = new.nest if isinstance(new, VersionedNest) else new
        stmt_effects = get_effects(stmt)
        speculates = isinstance(new, VersionedNest) and new.speculation is not None
        if speculates and any(isinstance(name, Buffer) for name in candidate.writes - candidate.new_arrays):
            return False  # a failed speculation would have to roll back these stores too
        structural_names = _collect_structural_names(stmt)
        earlier_writes = candidate.writes - collect_loop_variables([stmt])
        if isinstance(new, VersionedNest):
            if get_effects(*new.inspectors).reads & earlier_writes:
                return False
            structural_names |= get_effects(*new.before).reads | collect_symbols(new.guard)
        return (
            candidate.size + _estimate_statement_count(stmt) <= tuning.MAX_SCOP_SIZE
            and not any(isinstance(name, Var) for name in structural_names & earlier_writes)
            and not any(
                isinstance(name, Var)
                for s in candidate.optimized
                for name in _collect_structural_names(s) & stmt_effects.writes - collect_loop_variables([s])
            )
            and not self._may_alias(stmt_effects.symbols, candidate.writes)
            and not self._may_alias(candidate.reads, stmt_effects.writes)
        )

    def _prepare_nest(self, loop: For, live: frozenset[Var], assumptions: tuple[Expr, ...]) -> VersionedNest | None:
        """Return `loop` with its checks hoisted, or None if only the loops in its body can be in scops."""
        stmt_effects = get_effects(loop)
        if has_loop_break(loop.body) or contains_statement(loop.body, Return, Bind):
            return self._reject_loop(loop, "it has an early exit or rebinds an array")
        if contains_statement(loop.body, Call):
            return self._reject_loop(loop, "it calls a function that is not inlined")
        if self._may_alias(stmt_effects.symbols, stmt_effects.writes):
            return self._reject_loop(loop, "its arrays may alias")
        if _estimate_statement_count(loop) > tuning.MAX_SCOP_SIZE:
            return self._reject_loop(loop, f"it contains more than {tuning.MAX_SCOP_SIZE} statements")
        if (range_guard := self.overflow_analysis.build_safe_range_guard(loop)) is FALSE:
            return self._reject_loop(loop, "a bound or condition may overflow 64 bits")
        try:
            with limit_isl_operations(tuning.ISL_SCOP_OPERATION_LIMIT):
                stored = {name for name in stmt_effects.writes if isinstance(name, Buffer)}
                visible = set(filter(self.aliases.is_argument, stored)) if self.is_whole_function else stored
                versioned = eliminate_checks(loop, self.name_generator, visible)
                if versioned is None:
                    return self._reject_loop(loop, "it has a run-time check that cannot be hoisted")
                if _has_dynamic_loops(versioned.nest) and not self._is_parallel(versioned, live, assumptions):
                    return self._reject_loop(
                        loop, "it carries a dependence and contains loops with data-dependent bounds"
                    )
        except IslQuotaExceededError:
            return self._reject_loop(loop, _QUOTA_MESSAGE)
        return replace(versioned, guard=all_of(range_guard, versioned.guard))

    def _reject_loop(self, loop: For, reason: str) -> VersionedNest | None:
        emit_remarks(Remark(loop.location, "serial", f"{loop.var.name.partition('.')[0]} is not in a scop: {reason}"))
        return None

    def _is_parallel(self, versioned: VersionedNest, live: frozenset[Var], assumptions: tuple[Expr, ...]) -> bool:
        scop = self._construct_scop((versioned.nest,), live | versioned.outputs, [], assumptions)
        outer = [node for node in scop.tree if isinstance(node, ScheduleLoop)]
        return not any(dep.find_carried(loop.schedule) for loop in outer for dep in drop_reductions(scop.dependences))

    def _construct_scop(
        self, block: Block, live: frozenset[Var], temporaries: list[Buffer], assumptions: tuple[Expr, ...]
    ) -> Scop:
        names = (f"S{number}" for number in itertools.count(self.next_statement_id))
        return construct_scop(
            block,
            live=live,
            temporaries=temporaries,
            assumptions=assumptions,
            name_generator=self.name_generator,
            statement_names=names,
            function=self.function,
        )

    def _emit_candidate(
        self, candidate: _ScopCandidate, temporaries: list[Buffer], assumptions: tuple[Expr, ...]
    ) -> Block:
        """Build the scop of `candidate`, and return its `ScopRef`, with the original code as a fallback."""
        original = (*map(Alloc, temporaries), *candidate.original)
        if not any(isinstance(stmt, For) for stmt in candidate.optimized):
            return original
        guard, location = all_of(*candidate.guards), candidate.original[0].location
        try:
            with limit_isl_operations(tuning.ISL_SCOP_OPERATION_LIMIT):
                scop = self._construct_scop(
                    tuple(candidate.optimized),
                    candidate.live | candidate.outputs,
                    temporaries,
                    (*assumptions, *candidate.guards),
                )
        except IslQuotaExceededError:
            emit_remarks(Remark(location, "isl quota", f"not in a scop: {_QUOTA_MESSAGE}"))
            return original
        self.next_statement_id = max((int(name[1:]) + 1 for name in scop.statements), default=self.next_statement_id)
        self.scops.append(scop)
        optimized: Block = (ScopRef(len(self.scops) - 1, location=location), *candidate.epilogue)
        if candidate.speculation:
            is_profitable, optimized = candidate.speculation.add_rollback(
                optimized, original, {*temporaries, *candidate.new_arrays}, candidate.live, self.name_generator
            )
            guard = all_of(guard, is_profitable)
        if guard is TRUE:
            return optimized
        return (If(guard, optimized, original, likelihood=Likelihood.LIKELY, location=location),)


def _estimate_statement_count(stmt: Stmt) -> int:
    """Estimate the number of scop statements in `stmt`: innermost loops, and stores outside them."""
    inner = [s for block in get_child_blocks(stmt) for s in block]
    if contains_statement(inner, For):
        return sum(map(_estimate_statement_count, inner))
    return max(
        1, sum(1 for s in walk_statements([stmt]) if isinstance(s, Assign) and (not isinstance(s.target, Var))) // 2
    )


def _collect_structural_names(stmt: Stmt) -> frozenset[Symbol]:
    """Return the names in the loop bounds, allocation sizes and subscripts of `stmt`."""
    expressions: list[Expr] = []
    for inner in walk_statements([stmt]):
        targets = [inner.target] if isinstance(inner, Assign) else []
        expressions += (
            get_operands(inner) if isinstance(inner, For | Alloc) else collect_loads(*get_operands(inner), *targets)
        )
    return frozenset().union(*map(collect_symbols, expressions))


def _has_dynamic_loops(nest: For) -> bool:
    assigned = get_effects(nest).writes - collect_loop_variables([nest])

    def is_dynamic(stmt: Stmt) -> bool:
        if isinstance(stmt, While) or (isinstance(stmt, For) and has_loop_break(stmt.body)):
            return True
        is_structural = isinstance(stmt, Alloc) or bool(collect_loop_variables([stmt]))
        return is_structural and any(
            not isinstance(n, Var) or n in assigned for operand in get_operands(stmt) for n in collect_symbols(operand)
        )

    return any(map(is_dynamic, walk_statements([nest])))
