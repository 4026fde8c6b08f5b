"""Emit serial statements as C.

Every exit from a scope jumps to one label, after which the memory that the scope still owns is released.
"""

import linecache
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath

from polyopt.analysis.allocation import AllocationInfo
from polyopt.emit.c.compiler_workarounds import has_conditional_interleaved_loads, may_alias_within_iteration
from polyopt.emit.c.declarations import compute_declaration_points
from polyopt.emit.c.expressions import ADDITIVE, PRIMARY, CExpression, ExpressionPrinter, format_literal
from polyopt.emit.c.identifiers import to_comment
from polyopt.emit.c.prelude import HelperLibrary
from polyopt.emit.c.vectors import emit_vector_store, translate_vector_operation
from polyopt.errors import Location
from polyopt.ir import (
    FALSE,
    INT,
    ZERO,
    Alloc,
    Assign,
    Bind,
    Block,
    Break,
    Buffer,
    Call,
    Check,
    Const,
    Declare,
    Expr,
    For,
    Function,
    If,
    Likelihood,
    LoopKind,
    Op,
    Return,
    Stmt,
    Var,
    VectorStore,
    While,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.gpu import Atomic
from polyopt.ir.names import get_base_name
from polyopt.ir.stmt import THREADED_KINDS
from polyopt.ir.traversal import collect_variables, walk_statements
from polyopt.target.cpu import Machine

OUT_OF_MEMORY = Check(FALSE, "MemoryError", "cannot allocate an array")

_COMPOUND_ASSIGNMENTS = {"add": "+=", "sub": "-=", "mul": "*=", "div": "/="}


@dataclass
class ExitScope:
    """The code that shares one exit label: the function body, or one iteration of a threaded loop."""

    label: str
    task: Var | None = None
    """The induction variable of the threaded loop."""
    failure_record: str = ""
    """The name of the pointer to the record in which a task stores its failure."""
    checks: list[Check] = field(default_factory=list)
    """The checks that can fail in the task."""
    owners: dict[Buffer, str] = field(default_factory=dict)
    """For each buffer that owns heap memory, the C variable to release."""
    pointer_declarations: list[str] = field(default_factory=list)
    """Declarations at the start of the scope, so that they are visible at the exit label."""
    loop_allocations: list[list[Buffer]] = field(default_factory=lambda: [[]])
    """For each enclosing loop, the heap buffers that a `break` must release."""
    is_label_used: bool = False


class StatementPrinter(ExpressionPrinter):
    """Emits statements, scalar declarations and memory management. `CPrinter` adds threaded loops and calls."""

    outlines_tasks = True
    """Whether threaded loop bodies become functions. One task then needs no OpenMP call, and `restrict` applies."""
    emits_source_comments = False
    """Whether a comment with the source line precedes the statements generated from it."""
    context_parameters: tuple[tuple[str, str], ...] = ()
    """The type and name of each local that the `PO_` macros use. Outlined functions receive them as parameters."""

    def __init__(
        self,
        function: Function,
        machine: Machine,
        *,
        helpers: HelperLibrary | None = None,
        reserved: Iterable[str] = (),
        prefix: str = "po",
    ) -> None:
        super().__init__(function, machine, helpers, (*reserved, *(name for _, name in self.context_parameters)))
        self.prefix = prefix
        self.allocation_info = AllocationInfo(function, machine)
        self._scope = ExitScope(f"{prefix}_exit")
        self._task_count = 0
        self._last_commented_line: tuple[str, int] | None = None
        layouts = (e for p in function.params if isinstance(p, Buffer) for e in (*p.shape, *p.strides))
        scalars = (p for p in function.params if isinstance(p, Var))
        self._declared: set[Var] = {*scalars, *collect_variables(*layouts), *function.live_out}

    def emit_failure(self, check: Check) -> None:
        """Hook: emit the lines that report the failure of `check`."""
        raise NotImplementedError

    def emit_results(self, stmt: Return) -> None:
        """Hook: emit the lines that pass the values of `stmt` to the caller."""
        raise NotImplementedError

    def get_parameter_owner(self, buffer: Buffer) -> str:
        """Hook: return the owner of the parameter `buffer`. `PO_RETAIN` and `PO_RELEASE` must ignore that value."""
        return "NULL"

    def translate_operation(self, node: Op, args: list[CExpression]) -> CExpression:
        return translate_vector_operation(self, node, args) or super().translate_operation(node, args)

    def format_body(self) -> list[str]:
        """Return the lines of the body. The caller declares parameters, shape and stride variables, and `live_out`."""
        with self.capture_lines(1) as lines:
            self._emit_scope(self.function.body)
        return lines

    def format_prelude(self) -> str:
        """Return the definitions that must precede the function. Call after `format_body`."""
        return self.helpers.to_source()

    def format_declaration(self, symbol: Symbol) -> str:
        """Return the parameter declaration of the variable or buffer `symbol`."""
        if isinstance(symbol, Var):
            return f"{self.format_type(symbol.type)} {self.get_identifier(symbol)}"
        constant = "" if symbol in self.allocation_info.written else "const "
        restrict = "restrict " if self.allocation_info.is_exclusive(symbol) else ""
        return f"{constant}{self.format_storage_type(symbol.type)} *{restrict}{self.get_identifier(symbol)}"

    def get_owner(self, buffer: Buffer) -> str:
        """Return the C expression for the allocation that holds the memory of `buffer`."""
        if buffer in self._scope.owners:
            return self._scope.owners[buffer]
        return self.get_parameter_owner(buffer) if buffer in self.function.params and not self._scope.task else "NULL"

    def format_retain(self, owner: str) -> str:
        """Return a statement that increments the reference count of `owner`."""
        self.helpers.use_definition("PO_ALLOC")
        return f"PO_RETAIN({owner});"

    def format_release(self, owner: str) -> str:
        """Return a statement that decrements the reference count of `owner`."""
        self.helpers.use_definition("PO_ALLOC")
        return f"PO_RELEASE({owner});"

    def _emit_scope(self, block: Block) -> None:
        """Emit the current scope: its pointer declarations, `block` and its exit label."""
        scope = self._scope
        for buffer in self.allocation_info.find_bound_buffers(block, threaded=scope.task is not None):
            scope.pointer_declarations.append(
                f"{self.format_storage_type(buffer.type)} *{self.get_identifier(buffer)} = NULL;"
            )
            scope.pointer_declarations.append(f"(void){self.get_identifier(buffer)};")
            if self.allocation_info.needs_owner(buffer, block, threaded=scope.task is not None):
                scope.owners[buffer] = self.identifiers.create_unique(f"{get_base_name(buffer.name)}_owner")
                scope.pointer_declarations.append(f"void *{scope.owners[buffer]} = NULL;")
        bound = list(scope.owners)
        with self.capture_lines() as lines:
            self.emit_block(block, bound, ends_scope=True)
        for text in scope.pointer_declarations:
            self.emit_line(text)
        self._lines += lines
        if scope.is_label_used:
            self._lines.append(f"{'    ' * (self._indent_level - 1)}{scope.label}:;")
            for owner in scope.owners.values():
                self.emit_line(self.format_release(owner))

    def _emit_goto_exit(self) -> None:
        self._scope.is_label_used = True
        self.emit_line(f"goto {self._scope.label};")

    def emit_block(self, block: Block, owned: Iterable[Buffer] = (), *, ends_scope: bool = False) -> None:
        """Emit `block`. Each buffer that it allocates, and each of `owned`, is released after its last use."""
        declaration_points = compute_declaration_points(block, self._declared)
        new_variables = {var for group in declaration_points for var in group}
        self._declared |= new_variables
        unread = new_variables - get_effects(*block).reads
        releases = self.allocation_info.find_last_uses(block, owned)
        for index, stmt in enumerate(block):
            self._emit_source_comment(stmt)
            defines = (
                stmt.target if isinstance(stmt, Assign) and stmt.target not in collect_symbols(stmt.value) else None
            )
            for var in declaration_points[index]:
                if var is not defines:
                    self.emit_line(f"{self.format_declaration(var)} = {'{0}' if var.type.vector else 0};")
            if isinstance(stmt, Assign) and isinstance(defines, Var) and defines in declaration_points[index]:
                self.emit_line(f"{self.format_declaration(defines)} = {self.format_expression(stmt.value)};")
            else:
                self.emit_statement(stmt)
            for var in declaration_points[index]:
                if var in unread:
                    self.emit_line(f"(void){self.get_identifier(var)};")
            for buffer in releases[index]:
                if buffer in self._scope.loop_allocations[-1]:
                    self._scope.loop_allocations[-1].remove(buffer)
                is_released_at_label = ends_scope and index == len(block) - 1 and self._scope.is_label_used
                if not isinstance(stmt, Return | Break) and not is_released_at_label:
                    self._emit_release(buffer)
        self._declared -= new_variables

    def _emit_release(self, buffer: Buffer) -> None:
        self.emit_line(f"{self.format_release(self._scope.owners[buffer])} {self._scope.owners[buffer]} = NULL;")

    def _emit_source_comment(self, stmt: Stmt) -> None:
        location: Location = stmt.location
        if (
            self.emits_source_comments
            and location.line
            and isinstance(stmt, Assign | VectorStore | Atomic | Call | Check)
            and location[:2] != self._last_commented_line
        ):
            self._last_commented_line = location[:2]
            self.emit_line(
                to_comment(f"{PurePath(location.file).name}:{location.line}: {linecache.getline(*location[:2])[:200]}")
            )

    def emit_statement(self, stmt: Stmt) -> None:
        """Hook: emit `stmt`, whose scalars are already declared."""
        match stmt:
            case VectorStore():
                emit_vector_store(self, stmt)
            case Assign(target, Op(name, (a, b))) if (
                a is target and name in _COMPOUND_ASSIGNMENTS and a.type.kind in "fz"
            ):
                self.emit_line(
                    f"{self.format_lvalue(target)} {_COMPOUND_ASSIGNMENTS[name]} {self.format_expression(b)};"
                )
            case Assign(target, value):
                self.emit_line(f"{self.format_lvalue(target)} = {self.format_expression(value)};")
            case Alloc(buffer):
                self.emit_allocation(buffer)
            case Bind():
                self._emit_bind(stmt)
            case For() if stmt.kind in THREADED_KINDS and self._scope.task is None:
                self.emit_threaded_loop(stmt)
            case For():
                self.emit_serial_loop(stmt)
            case While():
                self._emit_while(stmt)
            case If():
                self._emit_if(stmt)
            case Break():
                for buffer in self._scope.loop_allocations[-1]:
                    self._emit_release(buffer)
                self.emit_line("break;")
            case Check(condition):
                self._emit_check(stmt, f"!{self.translate_expression(condition).to_operand(PRIMARY)}")
            case Call():
                self.emit_call(stmt)
            case Return():
                assert self._scope.task is None, "a threaded loop cannot return"
                with self.emit_braces():
                    self.emit_results(stmt)
                self._emit_goto_exit()
            case _:
                assert isinstance(stmt, Declare), stmt

    def _emit_if(self, stmt: If) -> None:
        condition = self.format_expression(stmt.condition)
        if stmt.likelihood is not Likelihood.UNKNOWN:
            condition = f"__builtin_expect({condition}, {1 if stmt.likelihood is Likelihood.LIKELY else 0})"
        with self.emit_braces(f"if ({condition})"):
            self.emit_block(stmt.then)
        if stmt.otherwise:
            self._lines.pop()
            with self.emit_braces("} else"):
                self.emit_block(stmt.otherwise)

    def _emit_while(self, stmt: While) -> None:
        with self.capture_lines(self._indent_level + 1) as temporaries:
            condition = self.translate_expression(stmt.condition)
        with self.emit_braces("for (;;)" if temporaries else f"while ({condition.text})"):
            if temporaries:
                self._lines += temporaries
                self.emit_line(f"if (!{condition.to_operand(PRIMARY)}) break;")
            self._emit_loop_body(stmt.body)

    def _emit_loop_body(self, body: Block) -> None:
        self._scope.loop_allocations.append([])
        self.emit_block(body)
        self._scope.loop_allocations.pop()

    def _evaluate_once(self, value: Expr, name_hint: str, *, force: bool = False) -> CExpression:
        """Return `value` as a constant temporary. A literal or variable is returned as is, unless `force` is true."""
        code = self.translate_expression(value)
        if not value.children and not force and not isinstance(value, Op):
            return code
        name = self.identifiers.create_unique(name_hint)
        self.emit_line(f"const int64_t {name} = {code.text};")
        return CExpression(name)

    def _format_loop_header(self, loop: For, start: CExpression, stop: CExpression) -> str:
        var = self.get_identifier(loop.var)
        step = {1: "++", -1: "--"}.get(loop.step) or f" += {format_literal(loop.step, INT).text}"
        comparison = "<" if loop.step > 0 else ">"
        return f"for (int64_t {var} = {start.text}; {var} {comparison} {stop.to_operand(ADDITIVE)}; {var}{step})"

    def _translate_bounds(self, loop: For) -> tuple[CExpression, CExpression]:
        is_modified = not collect_symbols(loop.stop).isdisjoint(get_effects(loop).writes)
        is_simple = (
            not is_modified
            and all(isinstance(symbol, Var) for symbol in collect_symbols(loop.stop))
            and _is_simple_arithmetic(loop.stop)
        )
        start = self.translate_expression(loop.start)
        if is_simple:
            return start, self.translate_expression(loop.stop)
        return start, self._evaluate_once(loop.stop, f"{get_base_name(loop.var.name)}_stop", force=True)

    @contextmanager
    def _declare_induction_variable(self, var: Var) -> Iterator[None]:
        was_declared = var in self._declared
        self._declared.add(var)
        yield
        if not was_declared:
            self._declared.remove(var)

    def emit_serial_loop(self, loop: For) -> None:
        """Hook: emit `loop` for execution on one thread."""
        header = self._format_loop_header(loop, *self._translate_bounds(loop))
        must_stay_scalar = loop.kind is LoopKind.SCALAR or has_conditional_interleaved_loads(loop)
        if loop.kind is LoopKind.UNROLLED:
            trips = loop.stop - loop.start
            count = len(range(0, int(trips.value), loop.step)) if isinstance(trips, Const) else 16
            self.emit_line(f"#pragma GCC unroll {min(max(count, 1), 256)}")
        elif (
            loop.kind is LoopKind.VECTOR
            and _allows_simd_pragma(loop)
            and not must_stay_scalar
            and not may_alias_within_iteration(loop)
        ):
            self.emit_line(self.helpers.use_definition("PO_SIMD"))
        with self.emit_braces(header), self._declare_induction_variable(loop.var):
            if must_stay_scalar:
                self.emit_line(self.helpers.use_definition("PO_NO_SIMD"))
            self._emit_loop_body(loop.body)

    def emit_allocation(self, buffer: Buffer) -> None:
        """Hook: emit the allocation of uninitialized memory for `buffer`."""
        ctype = self.format_storage_type(buffer.type)
        name = self.get_identifier(buffer)
        scope = self._scope
        if count := self.allocation_info.get_stack_element_count(buffer):
            self.emit_line(f"{ctype} {name}[{count}] __attribute__((aligned(64), unused));")
            return
        size = f"sizeof({ctype})"
        for extent in buffer.shape:
            size = f"{self.helpers.use_definition('po_multiply_size')}({size}, {self.format_expression(extent)})"
        if buffer not in scope.owners:
            scope.owners[buffer] = name
            scope.pointer_declarations.append(f"{ctype} *{name} = NULL;")
        self.emit_line(f"{name} = ({ctype} *){self.helpers.use_definition('PO_ALLOC')}({size});")
        if scope.owners[buffer] != name:
            self.emit_line(f"{self.format_release(scope.owners[buffer])} {scope.owners[buffer]} = {name};")
        else:
            scope.loop_allocations[-1].append(buffer)
        self._emit_check(OUT_OF_MEMORY, f"!{name}")

    def _emit_bind(self, stmt: Bind) -> None:
        start = self.use_symbol(stmt.source)
        if stmt.offset is not ZERO:
            start = f"({start} + {self.translate_expression(stmt.offset).to_operand(ADDITIVE + 1)})"
        self.emit_line(f"{self.get_identifier(stmt.buffer)} = ({self.format_storage_type(stmt.buffer.type)} *){start};")
        owner_variable = self._scope.owners.get(stmt.buffer)
        if owner_variable and stmt.source is not stmt.buffer:
            owner = self.get_owner(stmt.source)
            retain = "" if owner == "NULL" else f"{self.format_retain(owner)} "
            self.emit_line(f"{retain}{self.format_release(owner_variable)} {owner_variable} = {owner};")

    def _emit_check(self, check: Check, failure_condition: str) -> None:
        with self.emit_braces(f"if (__builtin_expect({failure_condition}, 0))"):
            self._emit_raise(check)

    def _emit_raise(self, check: Check) -> None:
        """Report the failure of `check`, and exit the current scope."""
        if self._scope.task is None:
            self.emit_failure(check)
        else:
            self._emit_task_failure(check, self._scope.task)
        self._emit_goto_exit()

    def emit_call(self, call: Call) -> None:
        raise NotImplementedError

    def _emit_task_failure(self, check: Check, task: Var) -> None:
        raise NotImplementedError

    def emit_threaded_loop(self, loop: For) -> None:
        raise NotImplementedError


def _is_simple_arithmetic(value: Expr) -> bool:
    return not isinstance(value, Op) or (
        value.name in ("add", "sub", "neg", "mul", "lanes") and all(map(_is_simple_arithmetic, value.args))
    )


def _allows_simd_pragma(loop: For) -> bool:
    """Return whether the iterations of `loop` are independent, and OpenMP allows its body in a SIMD loop."""
    has_supported_statements = all(isinstance(stmt, Assign | Declare | If | For) for stmt in walk_statements(loop.body))
    body_effects = get_effects(*loop.body)
    return has_supported_statements and body_effects.upward_exposed.isdisjoint(body_effects.writes) and not loop.reduces
