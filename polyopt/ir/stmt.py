"""Statements, functions and modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, Literal

from polyopt.errors import Location
from polyopt.ir.expr import TRUE, Buffer, Expr, Load, Op, Var, op

MathMode = Literal["strict", "default", "fast"]


@dataclass(frozen=True)
class Stmt:
    """The base class of statements. `location` is the source position, and is ignored by `==`."""

    location: Location = field(default=Location(), kw_only=True, compare=False)


Block = tuple[Stmt, ...]


@dataclass(frozen=True)
class Assign(Stmt):
    """Store `value` to a scalar or an element. Scalars need no declaration, and are written before they are read."""

    target: Var | Load
    value: Expr
    allow_reassociation: bool = False
    """Whether this is the update `target = op(target, x)` of a library reduction, reorderable in every math mode."""


@dataclass(frozen=True)
class VectorStore(Stmt):
    """Store the lanes of `value` that are set in `mask`. An unmasked contiguous store is an `Assign`."""

    operation: str
    """A key of `ir.ops.VECTOR_STORES`."""
    mask: Expr
    base: Load
    """The element to which `addressing` is relative."""
    value: Expr
    addressing: tuple[Expr, ...] = ()
    """The stride or the index vectors, in elements."""


@dataclass(frozen=True)
class Declare(Stmt):
    """`var` is undefined here and dead after the enclosing block. Front ends do not emit this statement."""

    var: Var


@dataclass(frozen=True)
class Alloc(Stmt):
    """Allocate uninitialized dense memory, valid to the end of the enclosing block or while a `Bind` references it."""

    buffer: Buffer


@dataclass(frozen=True)
class Bind(Stmt):
    """Make `buffer` an alias of the memory of `source` at element `offset`. The binding outlives the block."""

    buffer: Buffer
    source: Buffer
    offset: Expr


@dataclass(frozen=True)
class MapZeroPages(Stmt):
    """Ask the allocator to replace the memory of the uninitialized `buffers` with zero pages."""

    result: Var
    """Set to whether all `buffers` now hold zeros. If it is false, their contents are undefined."""
    buffers: tuple[Buffer, ...]


class LoopKind(Enum):
    """How the iterations of a `For` loop may be executed."""

    SERIAL = "serial"
    PARALLEL = "parallel"
    """Iterations are independent, except for reductions."""
    DYNAMIC = "dynamic"
    """Iterations are independent and differ in cost, so they are assigned to threads dynamically."""
    BLOCK = "block"
    """Iterations are independent, and each is bound to a GPU thread block. A CPU treats the loop as `DYNAMIC`."""
    VECTOR = "vector"
    """Iterations may execute as SIMD lanes, except for reductions."""
    UNROLLED = "unrolled"
    SCALAR = "scalar"
    """A serial loop that the C compiler must not vectorize: the remainder of a vectorized loop."""


TASK_KINDS = (LoopKind.DYNAMIC, LoopKind.BLOCK)
"""The kinds of loops whose iterations are scheduled individually, on a CPU thread or a GPU thread block."""
THREADED_KINDS = (LoopKind.PARALLEL, *TASK_KINDS)


@dataclass(frozen=True)
class For(Stmt):
    """A loop over `range(start, stop, step)`. Bounds are evaluated once; `var` is a read-only `INT` local to `body`."""

    var: Var
    start: Expr
    stop: Expr
    body: Block
    step: int = 1
    kind: LoopKind = LoopKind.SERIAL
    reduces: frozenset[Var | Buffer] = frozenset()
    """In a parallel or vector loop, the accumulators that several iterations update."""


@dataclass(frozen=True)
class While(Stmt):
    condition: Expr
    body: Block


class Likelihood(Enum):
    """How often the condition of an `If` is true. It guides code generation, and never affects results."""

    UNKNOWN = "unknown"
    LIKELY = "likely"
    UNLIKELY = "unlikely"

    def negate(self) -> Likelihood:
        """Return the likelihood of the negated condition."""
        return {Likelihood.LIKELY: Likelihood.UNLIKELY, Likelihood.UNLIKELY: Likelihood.LIKELY}.get(self, self)


@dataclass(frozen=True)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()
    likelihood: Likelihood = field(default=Likelihood.UNKNOWN, kw_only=True)
    """Set where one arm is cold: the path of a failed check, or the slow path of loop versioning."""

    def swap_arms(self) -> If:
        """Return the equivalent branch on the negated condition."""
        match self.condition:
            case Op("not", (negated,)):
                pass
            case _:
                negated = op("not", self.condition)
        return replace(
            self, condition=negated, then=self.otherwise, otherwise=self.then, likelihood=self.likelihood.negate()
        )


def guard_block(condition: Expr, body: Block) -> Block:
    """Return `body` inside an `If` on `condition`, or unchanged if `condition` is `TRUE`."""
    return body if condition is TRUE else (If(condition, body),)


@dataclass(frozen=True)
class Break(Stmt):
    """Exit the innermost loop. Front ends lower `continue` to branches."""


class CheckKind(Enum):
    """What a `Check` tests. It determines what may execute after a failure."""

    BOUNDS = "bounds"
    """A subscript is valid for its array."""
    INT_OVERFLOW = "int overflow"
    """A Python int fits in 64 bits. The interpreter has no such check."""
    ARITHMETIC = "arithmetic"
    """A divisor is nonzero, or a number is in the range of its type."""
    OTHER = "other"
    """Any other precondition, including each `raise` and `assert` in the source."""


@dataclass(frozen=True)
class Check(Stmt):
    """Raise `error` unless `condition` holds. `error` is the name of a builtin, or `module:qualified.name`."""

    condition: Expr
    error: str
    message: str
    values: tuple[Expr, ...] = ()
    """Scalars for the `{}` fields of `message`. If there are none, `message` is literal text."""
    kind: CheckKind = field(default=CheckKind.OTHER, kw_only=True)
    reruns_in_interpreter: bool = field(default=False, kw_only=True)
    """Whether the interpreter may succeed where this check fails. If so, a caller that has one reruns the call."""
    arguments: tuple[Any, ...] | None = field(default=None, kw_only=True)
    """For a `raise` or `assert` in the source, the arguments of `error`. `message` is then only a summary.

    The value is a literal: the forms of the positional arguments, and a (name, form) pair per keyword. A form is

    ("python" | "numpy", name)       a number from `values`, as in `Return.form`
    ("constant", literal)
    ("call", function, arguments)    a function of `runtime.exceptions` that builds a string, a tuple, ...
    """

    @property
    def exception_key(self) -> tuple[object, ...]:
        """A key that is equal for checks that raise the same exception, ignoring the numbers in built-in messages."""
        return (
            self.error,
            self.message,
            self.reruns_in_interpreter,
            self.arguments,
            self.values if self.arguments else (),
        )

    @property
    def has_exact_message(self) -> bool:
        """Whether the message needs all of `values`: it is the user's, or that of a `math` function of a float."""
        return self.arguments is not None or any(value.type.is_float for value in self.values)

    @property
    def is_arithmetic(self) -> bool:
        """Whether this tests an operation. Operations are total, so no memory access relies on such a check."""
        return self.kind in (CheckKind.ARITHMETIC, CheckKind.INT_OVERFLOW)

    @property
    def allows_later_stores(self) -> bool:
        """Whether other iterations of the enclosing loops may store after a failure that depends on array contents."""
        return self.kind in (CheckKind.BOUNDS, CheckKind.INT_OVERFLOW)


@dataclass(frozen=True)
class ReturnedView:
    """A returned array: a view of the memory of `buffer`, with `offset` and `strides` in elements."""

    buffer: Buffer
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]


@dataclass(frozen=True)
class Return(Stmt):
    """Return from the function. The literal `form` describes how `values`, in order, become one Python object.

    ("python", "bool" | "int" | "float" | "complex")   a Python number; "complex" consumes two values
    ("numpy", dtype name)                              a NumPy scalar; a complex one consumes two values
    ("array", dtype name, writable)                    one `ReturnedView`; a complex one has no trailing axis of 2
    ("argument", index)                                the object that was passed for `Function.params[index]`
    ("again", index)                                   the object created for an earlier "array", counting from 0
    ("constant", literal)                              None, a string, ...
    ("tuple" | "list", form, ...)
    """

    values: tuple[Expr | ReturnedView, ...] = ()
    form: tuple[Any, ...] = ("constant", None)


@dataclass(frozen=True)
class EffectSummary:
    """The effects of a function that its callers can observe. Array parameters are identified by their indices."""

    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()
    may_raise: bool = False


@dataclass(frozen=True)
class Call(Stmt):
    """Call the function named `callee` in the module, and assign the values that it returns to `results`.

    Scalars are passed by value and arrays by reference. The shape and strides of an array argument equal those of its
    parameter. The callee accesses nothing else of the caller, and its failed checks are failures of the call.
    """

    callee: str
    arguments: tuple[Expr | Buffer, ...]
    results: tuple[Var, ...] = ()
    summary: EffectSummary | None = None
    """Set by `summarize_calls`. Without a summary, the call may read and write every array argument, and raise."""

    @property
    def buffers(self) -> frozenset[Buffer]:
        """The array arguments."""
        return frozenset(argument for argument in self.arguments if isinstance(argument, Buffer))

    @property
    def read_buffers(self) -> frozenset[Buffer]:
        return self._select_buffers(self.summary.reads) if self.summary else self.buffers

    @property
    def written_buffers(self) -> frozenset[Buffer]:
        return self._select_buffers(self.summary.writes) if self.summary else self.buffers

    @property
    def may_raise(self) -> bool:
        return self.summary is None or self.summary.may_raise

    def _select_buffers(self, indices: frozenset[int]) -> frozenset[Buffer]:
        return self.buffers.intersection(self.arguments[index] for index in indices)


@dataclass(frozen=True)
class Module:
    """The callees of an entry function, which have distinct names and may call each other recursively.

    A callee returns only scalars, has no guards, and never binds a parameter. Its own `module` is empty.
    """

    functions: tuple[Function, ...] = ()

    @cached_property
    def functions_by_name(self) -> Mapping[str, Function]:
        return {function.name: function for function in self.functions}


@dataclass(frozen=True)
class Function:
    """The entry function of one variant of a kernel, or a callee. Reaching the end of `body` returns None.

    A call of an entry function matches its arguments against `params`. A `Var` in a buffer's shape or strides is bound
    at its first occurrence, scalar parameters first; every other entry must equal the argument's (the stride of
    an axis shorter than 2 matches anything). Then `guards` must hold, and no written buffer may overlap
    another parameter unless `overlapping` is set. A call that fails any of these tests needs another variant.
    A complex array is a real buffer with a trailing axis of 2, and a complex scalar is two parameters.
    """

    name: str
    params: tuple[Var | Buffer, ...]
    body: Block
    guards: tuple[Expr, ...] = ()
    hints: frozendict[Var, int] = frozendict()
    """The values of the integer parameters, sizes and strides in the first call."""
    math: MathMode = "default"
    overlapping: bool = False
    """Whether any buffer parameter may overlap another one, or itself."""
    unaligned: frozenset[Buffer] = frozenset()
    """Parameters whose address and strides need not be multiples of the element size; these strides are in bytes."""
    live_out: frozenset[Var] = frozenset()
    """Scalars whose final values are read after `body`, as in a C region."""
    module: Module = Module()
    """The functions that `body` calls, directly or indirectly."""
    math_functions: tuple[Function, ...] = ()
    """Implementations that replace libm. Each is named after its operation, and consists of one `Return`."""
    location: Location = field(default=Location(), compare=False)
