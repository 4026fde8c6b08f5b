"""The state of one function during lowering. Each inlined call has a separate frame."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from polyopt.errors import Location, UnsupportedConstruct
from polyopt.frontend.python.import_arguments import InputImporter
from polyopt.frontend.python.interpreter.liveness import SyntaxLiveness
from polyopt.frontend.python.semantics import arrays, phi_variables, unions
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    ExternalObject,
    FunctionValue,
    NumberUnion,
    Scalar,
    Value,
    reject_iterator,
)
from polyopt.ir import BOOL, INT, Stmt, Var

Env = dict[str, Value]
RESULT = "<result>"


def get_view(env: Env, name: str) -> ArrayView:
    """Return the value of the variable `name` in `env`, which must be an array in memory."""
    view = env[name]
    assert isinstance(view, ArrayView)
    return view


@dataclass(frozen=True)
class IncomingPath:
    """A predecessor of a join point. Its phi assignments are appended to `block`."""

    block: list[Stmt]
    env: Env
    allocation_count: int = 0
    """The number of buffers that had been allocated at the end of this path."""


@dataclass(eq=False)
class JoinPoint:
    """The target of forward jumps, at the end of a region. The IR has no `goto`, so jumps skip the remaining code."""

    incoming_paths: list[IncomingPath] = field(default_factory=list)
    branch_sites: list[object] = field(default_factory=list)
    """The branches on the incoming paths that guards on the arguments could replace."""
    flag: Var | None = None
    """Set by the jumps that must first break out of loops."""


@dataclass(frozen=True)
class LoopTargets:
    """The target of `continue`, and the function that emits `break`."""

    continue_target: JoinPoint
    emit_break: Callable[[], None]
    unrolled: bool = False


@dataclass(frozen=True)
class FunctionDefinition(FunctionValue):
    """A function's code. `owner` provides its globals, and `enclosing` is the frame that defined a nested function."""

    tree: ast.FunctionDef
    liveness: SyntaxLiveness
    locals: frozenset[str]
    file: str
    owner: ExternalObject
    enclosing: Frame | None = None
    defaults: Env = field(default_factory=dict)


class Frame(ABC):
    """The variables, enclosing loops and pending jumps of one function activation."""

    def __init__(
        self,
        inputs: InputImporter,
        blockers: list[UnsupportedConstruct],
        code: FunctionDefinition,
        env: Env,
        caller: Frame | None,
    ) -> None:
        self.cx: Builder = inputs.cx
        self.inputs, self.blockers, self.code, self.env, self.caller = inputs, blockers, code, env, caller
        self.carried: dict[str, tuple[phi_variables.ValueKind, Value]] = {}
        """The scalar phis of the enclosing loops, by source variable. A union is represented by its common value."""
        self.loops: list[LoopTargets] = []
        self.return_target: JoinPoint | None = None
        """The target of `return` in an inlined function."""
        self.jumps: list[JoinPoint] = []
        """The target of each jump whose join point has not been reached yet."""
        self.temporaries: list[Value] = []
        """Live values that are not bound to a variable."""
        self.statement: ast.stmt = code.tree
        self.finished = False

    @abstractmethod
    def evaluate_expression(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def execute_block(self, block: Sequence[ast.stmt]) -> bool:
        """Lower the statements of `block`. Return whether control falls through."""

    @abstractmethod
    def assign_target(self, target: ast.expr, value: Value) -> None: ...

    def get_location(self, node: ast.stmt | ast.expr) -> Location:
        """Return the source location of `node`."""
        return Location(self.code.file, node.lineno, node.col_offset + 1)

    def get_site(self, node: ast.AST) -> object:
        """Return a key for `node` and its inlining context that is equal in every lowering attempt."""
        return node, self.cx.callers

    def bind_variable(self, name: str, value: Value) -> None:
        """Assign `value` to `name`. A loop-carried scalar is updated in place, so that reductions are recognized."""
        cx = self.cx
        reject_iterator(value)
        if isinstance(value, Scalar | NumberUnion) and name in self.carried:
            kind, phi = self.carried[name]
            common = unions.get_common_value(value)
            symbolic = common.real.type in (INT, BOOL) and cx.is_stable(common.real)
            if not symbolic and phi_variables.can_carry_common_value(kind, phi_variables.get_value_kind(cx, value)):
                assert isinstance(phi, Scalar)
                self.env[name] = unions.replace_common(unions.capture_cases(cx, value), phi)
                phi_variables.assign_phi(cx, kind, phi, common)
                return
        self.env[name] = arrays.materialize_value(cx, value, name, (self.get_site(self.statement), name))

    @contextmanager
    def keep_alive(self, value: Value) -> Iterator[None]:
        """Treat `value` as live during the `with` body."""
        self.temporaries.append(value)
        try:
            yield
        finally:
            self.temporaries.pop()

    def iterate_callers(self) -> Iterator[Frame]:
        """Yield the frames of the callers, innermost first."""
        frame = self.caller
        while frame:
            yield frame
            frame = frame.caller
