"""Compile-time representations of C objects and pointer values, and the interface of a region."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from polyopt.frontend.c.arithmetic import Number, select_number
from polyopt.frontend.c.types import CType, Pointer, Scalar, Struct
from polyopt.ir import ZERO, Buffer, Const, Expr, Var


@dataclass(frozen=True)
class MemoryOrigin:
    """The base of an external memory access, which determines what the access may alias."""

    text: str
    is_object: bool = False
    """True for a declared array, structure or scalar; false for the target of a pointer."""
    is_restrict: bool = False
    is_underived: bool = False
    """True if the pointer is not based on a `restrict` pointer of the enclosing function."""
    is_table: bool = False
    """True for an array of row pointers, which the first subscript indexes."""

    def is_disjoint_from(self, other: MemoryOrigin) -> bool:
        """Return whether C guarantees that this memory does not overlap `other`."""
        if self.is_object and other.is_object:
            return self.text != other.text
        is_restricted = any(
            left.is_restrict and (right.is_restrict or right.is_underived)
            for left, right in ((self, other), (other, self))
        )
        return is_restricted and self.text != other.text


@dataclass(frozen=True)
class MemoryLvalue:
    """An lvalue in memory: a `path` of subscripts and member names, applied to an external origin or a local buffer."""

    ctype: CType
    base: MemoryOrigin | Buffer
    path: tuple[Expr | str, ...] = ()

    @property
    def subscripts(self) -> tuple[Expr, ...]:
        """The subscripts in `path`."""
        return tuple(step for step in self.path if isinstance(step, Expr))

    @property
    def members(self) -> tuple[str | None, ...]:
        """The member name of each step of `path`, or None for a subscript."""
        return tuple(step if isinstance(step, str) else None for step in self.path)

    def format_expression(self, depth: int | None = None) -> str:
        """Return the C expression for the first `depth` steps of the path (default: all), with every subscript 0."""
        base = self.base.text if isinstance(self.base, MemoryOrigin) else self.base.name
        suffix = "".join(f".{step}" if step else "[0]" for step in self.members[:depth])
        return f"{base}->{suffix[4:]}" if suffix.startswith("[0].") else base + suffix

    def append_step(self, ctype: CType, step: Expr | str) -> MemoryLvalue:
        """Return the lvalue of type `ctype` that the subscript or member name `step` selects."""
        return MemoryLvalue(ctype, self.base, (*self.path, step))


@dataclass(frozen=True)
class Address:
    """A pointer value. The last step of `lvalue` is the subscript that pointer arithmetic changes."""

    lvalue: MemoryLvalue

    @property
    def offset(self) -> Expr:
        """The last subscript."""
        return self.lvalue.subscripts[-1]

    def with_offset(self, offset: Expr) -> Address:
        """Return this pointer with `offset` as its last subscript."""
        return Address(replace(self.lvalue, path=(*self.lvalue.path[:-1], offset)))


@dataclass(frozen=True)
class ConditionalPointer:
    """A pointer that a static `condition` selects. A statement that uses it is lowered once per case."""

    condition: Expr
    then: Address | ConditionalPointer
    otherwise: Address | ConditionalPointer

    def iter_cases(self) -> Iterator[Address]:
        """Yield every address that this pointer may have."""
        for arm in (self.then, self.otherwise):
            yield from arm.iter_cases() if isinstance(arm, ConditionalPointer) else [arm]


@dataclass(frozen=True)
class Reference:
    """A pointer to an object that is not an array element, such as the output argument `&sine`."""

    target: Variable | LocalStruct | MemoryLvalue


@dataclass(frozen=True)
class Aggregate:
    """The value of a structure."""

    members: dict[str, Value]


Value = Number | Address | ConditionalPointer | Reference | Aggregate


def select_value(condition: Expr, then: Value | None, otherwise: Value | None) -> Value | None:
    """Return `condition ? then : otherwise`, or None unless both are numbers or both are pointers."""
    if then is None or otherwise is None or then == otherwise:
        return then and otherwise
    if isinstance(then, Number) or isinstance(otherwise, Number):
        return (
            select_number(condition, then, otherwise)
            if isinstance(then, Number) and isinstance(otherwise, Number)
            else None
        )
    if not isinstance(then, Address | ConditionalPointer) or not isinstance(otherwise, Address | ConditionalPointer):
        return None
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return ConditionalPointer(condition, then, otherwise)


@dataclass(frozen=True, eq=False)
class Variable:
    """A named scalar or pointer. Pointers exist only at compile time: each use is resolved to its target."""

    name: str
    ctype: Scalar | Pointer
    var: Var | None
    initial: Value | None = None
    """The value on entry to the region, if it can be expressed in terms of the inputs."""
    origin: MemoryOrigin | None = None
    """None for a variable that is declared inside the region."""
    may_escape: bool = False
    """Whether a pointer or another function can access the variable."""
    is_register: bool = False
    is_tracked: bool = True
    """False if the variable can be assigned through a pointer, in which case its value is never static."""

    @property
    def type_name(self) -> str:
        """The C name of a scalar variable's type."""
        assert isinstance(self.ctype, Scalar)
        return self.ctype.type_name


@dataclass(frozen=True, eq=False)
class LocalStruct:
    """A structure that is declared in the region, after scalar replacement: one variable per member."""

    ctype: Struct
    members: dict[str, Variable | LocalStruct]


Lvalue = Variable | LocalStruct | MemoryLvalue | Number
"""The entity that a name denotes. A `Number` is a named constant."""


def iter_variables(target: Lvalue) -> Iterator[Variable]:
    """Yield `target` if it is a variable, or the variables of its members if it is a local structure."""
    if isinstance(target, Variable):
        yield target
    elif isinstance(target, LocalStruct):
        yield from (variable for member in target.members.values() for variable in iter_variables(member))


@dataclass(frozen=True)
class ExternalArray:
    """An array that is declared or allocated outside the region."""

    buffer: Buffer
    ctype: Scalar
    lvalue: MemoryLvalue
    offset: Expr = ZERO
    """The start of `buffer`, in elements from the first element of `lvalue`."""

    @property
    def name(self) -> str:
        """The C expression for the first element."""
        return self.lvalue.format_expression()

    @property
    def origin(self) -> MemoryOrigin:
        """The base of the array."""
        assert isinstance(self.lvalue.base, MemoryOrigin)
        return self.lvalue.base


@dataclass
class Interface:
    """The inputs of a region and the assumptions about them, collected during translation."""

    arguments: dict[Var, str] = field(default_factory=dict)
    """The C expression for each integer input."""
    variables: list[Variable] = field(default_factory=list)
    arrays: dict[str, ExternalArray] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)
    """The type name that each C expression had during translation."""
    entry_conditions: dict[str, None] = field(default_factory=dict)
    """C conditions that must hold before the inputs are evaluated."""
    likely_values: dict[Var, int] = field(default_factory=dict)
    assumed_values: dict[Var, Expr] = field(default_factory=dict)
    """The inputs that are assumed to equal a constant or a function of other inputs. An entry guard checks each."""
    constants: set[Var] = field(default_factory=set)
    """The inputs that are macros or constants, and so almost always have their likely value."""
