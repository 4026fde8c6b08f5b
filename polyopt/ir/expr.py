"""Expressions and buffers. Nodes are hash-consed: equal nodes are the same object, so `==` and `hash` are O(1).

Python's arithmetic operators construct nodes. On `INT` they keep sums in canonical form, so
`(n - 1) + 1 is n`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from polyopt.ir.ops import OPERATIONS
from polyopt.ir.types import BOOL, F64, INT, Type
from polyopt.support.unpatched_modules import math

_INTERN_TABLE: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *args: Any) -> Any:
        key = (cls, repr(args[0]), args[1]) if cls is Const else (cls, *args)
        node = _INTERN_TABLE.get(key)
        if node is None:
            node = _INTERN_TABLE[key] = super().__call__(*args)
        return node


@dataclass(frozen=True, eq=False, repr=False)
class _Node(metaclass=_Interned):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


class Expr(_Node):
    """The base class of expression nodes."""

    type: Type
    formatter: ClassVar[Callable[[Expr], str]]
    """Implements `repr`. The printer depends on this module, so the package's `__init__` installs it."""

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def __add__(self, other: Expr | int) -> Expr:
        return make_linear_sum((self, 1), (other, 1)) if self.type == INT else op("add", self, other)

    def __radd__(self, other: int) -> Expr:
        return to_expr(other, self.type) + self

    def __sub__(self, other: Expr | int) -> Expr:
        return make_linear_sum((self, 1), (other, -1)) if self.type == INT else op("sub", self, other)

    def __rsub__(self, other: int) -> Expr:
        return to_expr(other, self.type) - self

    def __neg__(self) -> Expr:
        return make_linear_sum((self, -1)) if self.type == INT else op("neg", self)

    def __mul__(self, other: Expr | int) -> Expr:
        other = to_expr(other, self.type)
        if self.type == INT and isinstance(other, Const):
            return make_linear_sum((self, int(other.value)))
        if self.type == INT and isinstance(self, Const):
            return make_linear_sum((other, int(self.value)))
        return op("mul", self, other)

    def __rmul__(self, other: int) -> Expr:
        return to_expr(other, self.type) * self

    def __floordiv__(self, other: Expr | int) -> Expr:
        return self if to_expr(other, self.type) is ONE else op("floordiv", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return op("mod", self, other)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        """Cached because `from_terms` sorts the atoms of every sum by it."""
        return Expr.formatter(self)


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    """A constant. `value` is a Python number that `type` represents exactly. Construct it with `const`."""

    value: bool | int | float
    type: Type


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expr):
    """A scalar variable. `name` is unique in its function: the source name, with a suffix `.n` if necessary."""

    name: str
    type: Type


@dataclass(frozen=True, eq=False, repr=False)
class Buffer(_Node):
    """A strided array, named like a `Var`. Construct it with `make_buffer`.

    Distinct subscripts of a written buffer address distinct elements. The variables in `shape` and
    `strides` (in elements) do not change while the buffer is live.
    """

    name: str
    type: Type
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    def __getitem__(self, index: Expr | int | tuple[Expr | int, ...]) -> Load:
        return Load(self, tuple(map(to_expr, index if isinstance(index, tuple) else (index,))), self.type)

    @cached_property
    def size(self) -> Expr:
        return math.prod(self.shape, start=ONE)

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}{list(self.shape)}"


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """An array element, `buffer[i, j]`. Subscripts are `INT` and in bounds: there is no wraparound or bounds check."""

    buffer: Buffer
    index: tuple[Expr, ...]
    type: Type

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.index


@dataclass(frozen=True, eq=False, repr=False)
class Op(Expr):
    """An entry of `OPERATIONS` applied to `args`. Construct it with `op`."""

    name: str
    args: tuple[Expr, ...]
    type: Type

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args


def const(value: Any, type_: Type = INT) -> Const:
    """Return the constant of `type_` nearest to `value`. Integers wrap into a fixed-width type."""
    if type_.is_float:
        return Const(float(type_.dtype.type(value)), type_)
    if type_.kind == "b":
        return Const(bool(value), type_)
    if type_.kind == "z":
        return Const(int(value), type_)
    return Const((int(value) - type_.limits[0]) % 2**type_.bits + type_.limits[0], type_)


ZERO: Expr = const(0)
ONE: Expr = const(1)
TRUE: Expr = const(True, BOOL)
FALSE: Expr = const(False, BOOL)


def to_expr(value: Expr | float, type_: Type = INT) -> Expr:
    """Return `value` if it is an expression, and otherwise a constant of `type_`."""
    return value if isinstance(value, Expr) else const(value, type_)


def make_buffer(
    name: str, type_: Type, shape: tuple[Expr | int, ...], strides: tuple[Expr, ...] | None = None
) -> Buffer:
    """Return a buffer of `shape`, which is C-contiguous unless `strides` is given."""
    extents = tuple(map(to_expr, shape))
    if strides is None:
        strides = tuple(math.prod(extents[axis + 1 :], start=ONE) for axis in range(len(extents)))
    return Buffer(name, type_, extents, strides)


def op(name: str, *args: Expr | float) -> Expr:
    """Apply the operation `name` to `args`. Python numbers take the type of the other operands."""
    value_operands = args[1:] if name == "select" else args
    type_ = next((arg.type for arg in value_operands if isinstance(arg, Expr)), INT)
    result_type = type_
    if OPERATIONS[name].is_predicate:
        result_type = type_.with_kind("b") if type_.vector else BOOL
    elif OPERATIONS[name].returns_f64:
        result_type = F64
    return Op(name, tuple(to_expr(arg, type_) for arg in args), result_type)


def cast(value: Expr, type_: Type) -> Expr:
    """Return `value` converted to `type_`, or `value` itself if it has that type."""
    return value if value.type == type_ else Op("cast", (value,), type_)


def all_of(*conditions: Expr) -> Expr:
    """Return the conjunction of the distinct `conditions`, or `TRUE` if there are none."""
    return _join_operands("and", conditions, TRUE)


def any_of(*conditions: Expr) -> Expr:
    """Return the disjunction of the distinct `conditions`, or `FALSE` if there are none."""
    return _join_operands("or", conditions, FALSE)


def _join_operands(name: str, operands: tuple[Expr, ...], identity: Expr) -> Expr:
    result = identity
    for operand in dict.fromkeys(operands):
        if operand is not identity:
            result = operand if result is identity else op(name, result, operand)
    return result


def split_conjuncts(condition: Expr) -> list[Expr]:
    """Return the operands of the conjunction `condition`, including those of short-circuit conjunctions."""
    match condition:
        case Op("and", (a, b)) | Op("select", (a, b, Const(False))):
            return split_conjuncts(a) + split_conjuncts(b)
    return [] if condition is TRUE else [condition]


def make_extremum(name: str, values: Iterable[Expr]) -> Expr:
    """Return the minimum (`name` is "min") or maximum ("max") of the nonempty `values`."""
    return reduce(lambda a, b: op(name, a, b), dict.fromkeys(values))


def split_extremum(value: Expr, name: str) -> list[Expr]:
    """Return expressions whose minimum (`name` is "min") or maximum ("max") is `value`. At most 8 are returned."""
    for atom, scale in to_terms(value).items():
        if isinstance(atom, Op) and atom.name in ("min", "max") and (atom.name == name) == (scale > 0):
            return [operand for arg in atom.args for operand in split_extremum(value + (arg - atom) * scale, name)][:8]
    return [value]


def clamp_below(value: Expr, minimum: int) -> Expr:
    """Return `max(value, minimum)`, folded if `value` is constant."""
    return const(max(value.value, minimum)) if isinstance(value, Const) else op("max", value, minimum)


def make_min(values: Iterable[Expr]) -> Expr:
    """Return the minimum of the nonempty `values`."""
    return make_extremum("min", values)


def make_max(values: Iterable[Expr]) -> Expr:
    """Return the maximum of the nonempty `values`."""
    return make_extremum("max", values)


def divide_nonnegative(value: Expr, divisor: Expr | int) -> Expr:
    """Return the integer quotient of a nonnegative `value` and a positive `divisor`."""
    return value if to_expr(divisor) is ONE else op("truncdiv", value, divisor)


def ceil_divide(value: Expr, divisor: Expr | int) -> Expr:
    """Return the quotient of a nonnegative `value` and a positive `divisor`, rounded up."""
    return divide_nonnegative(value + divisor - 1, divisor)


type LinearForm = Mapping[Expr, int]
"""A linear combination in exact arithmetic: the nonzero coefficient of each atom. The constant term's atom is `ONE`."""


def to_terms(value: Expr) -> LinearForm:
    """Return the linear form of the `INT` sum `value`. It is computed once and cached on the node."""
    if isinstance(value, Var):
        return {value: 1}
    linear_form: LinearForm | None = vars(value).get("_linear_form")
    if linear_form is None:
        linear_form = _collect_terms(value)
        if value not in linear_form:  # An atom that referred to itself would outlive its last use.
            vars(value)["_linear_form"] = linear_form
    return linear_form


def _collect_terms(value: Expr) -> LinearForm:
    coefficients: dict[Expr, int] = {}
    pending = [(value, 1)]
    while pending:
        node, scale = pending.pop()
        match node:
            case Const(number):
                coefficients[ONE] = coefficients.get(ONE, 0) + scale * int(number)
            case Op("add" | "sub" as name, (a, b)):
                pending += [(b, scale if name == "add" else -scale), (a, scale)]
            case Op("neg", (a,)):
                pending.append((a, -scale))
            case Op("mul", (Const(factor), a)) | Op("mul", (a, Const(factor))):
                pending.append((a, scale * int(factor)))
            case _:
                coefficients[node] = coefficients.get(node, 0) + scale
    return frozendict({atom: scale for atom, scale in coefficients.items() if scale})


def make_linear_form(*scaled_values: tuple[Expr | LinearForm, int], constant: int = 0) -> LinearForm:
    """Return `constant` plus the sum of `scaled_values`, which are (value, coefficient) pairs.

    A fixed-width expression is a single atom, because its arithmetic wraps.
    """
    total = {ONE: constant}
    for value, scale in scaled_values:
        if isinstance(value, Const):
            value = {ONE: int(value.value)}
        elif isinstance(value, Expr):
            value = to_terms(value) if value.type == INT else {value: 1}
        for atom, coefficient in value.items():
            total[atom] = total.get(atom, 0) + scale * coefficient
    return {atom: scale for atom, scale in total.items() if scale}


def from_terms(coefficients: LinearForm) -> Expr:
    """Return the canonical sum for `coefficients`: positive terms, negative terms (each by name), then the constant."""
    offset = coefficients.get(ONE, 0)
    atoms = [atom for atom, scale in coefficients.items() if scale and atom is not ONE]
    if len(atoms) > 1:
        atoms.sort(key=lambda atom: (coefficients[atom] < 0, atom.name if isinstance(atom, Var) else repr(atom)))
    total: Expr | None = None
    for atom in atoms:
        scale = coefficients[atom]
        term = atom if abs(scale) == 1 else Op("mul", (const(abs(scale)), atom), INT)
        if total is None:
            total = term if scale > 0 else Op("neg", (term,), INT)
        else:
            total = Op("add" if scale > 0 else "sub", (total, term), INT)
    if total is None:
        return const(offset)
    return Op("add" if offset > 0 else "sub", (total, const(abs(offset))), INT) if offset else total


def make_linear_sum(*scaled_values: tuple[Expr | int, int]) -> Expr:
    """Return the canonical sum of `scaled_values`, which are (`INT` expression, coefficient) pairs."""
    return from_terms(make_linear_form(*((to_expr(value), scale) for value, scale in scaled_values)))


def is_linear_sum(node: Expr) -> bool:
    """Return whether `node` is `INT` arithmetic that has a canonical linear form."""
    if not isinstance(node, Op) or node.type != INT:
        return False
    return node.name in ("add", "sub", "neg") or (node.name == "mul" and node not in to_terms(node))


def compute_element_step(access: Load, var: Var) -> Expr:
    """Return the offset, in elements, that `access` advances per unit of `var`. Subscripts must be linear in `var`."""
    axes = zip(access.buffer.strides, access.index, strict=True)
    return make_linear_sum(*((stride, to_terms(index).get(var, 0)) for stride, index in axes))
