"""The symbolic values of Python expressions during lowering.

A number is a `Scalar` or a `NumberUnion`. An array is an `ArrayView`, a `LazyArray` or a `MaskSelection`. Tuples and
slices contain symbolic values. None, strings, dtypes and library functions represent themselves.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import EllipsisType, UnionType
from typing import Any

from polyopt.analysis.interval import Interval
from polyopt.frontend.python.signature import AccessPath
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.ir import INT, ONE, ZERO, Buffer, Const, Expr, Load, Type, const, op
from polyopt.ir.types import TYPE_BY_DTYPE
from polyopt.support.unpatched_modules import math, np

type Constant = (
    None
    | str
    | bytes
    | EllipsisType
    | Enum
    | sentinel
    | UnionType
    | DType
    | np.finfo[Any]
    | np.iinfo[Any]
    | type
    | Callable[..., object]
)
"""An object that represents itself. The classes and callables are those of the supported libraries."""
type Value = (
    Scalar | NumberUnion | ArrayView | LazyArray | MaskSelection
    | tuple[Value, ...] | slice[Value, Value, Value] | CountedSequence | CartesianProduct
    | ExternalObject | BoundMethod | FunctionValue | Constant
    | MaybeBound | Poison | UnsupportedValue
)  # fmt: skip
"""The value of an expression or a variable. Only a variable can have one of the last three types."""

DType = np.dtype[Any]
Index = Sequence[Expr]
Shape = tuple[Expr, ...]
Order = tuple[Expr, ...]
"""A memory order, as the depth of each axis. A deeper axis has a smaller stride, so C order is `(0, 1, ...)`."""

BOOLEAN, INT64, FLOAT64, COMPLEX128 = (np.dtype(type_) for type_ in (bool, np.int64, float, complex))
PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "f": float, "c": complex}


def get_real_dtype(dtype: DType) -> DType:
    """Return the component dtype of a complex `dtype`, or else `dtype` itself."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def get_element_type(dtype: DType) -> Type:
    """Return the IR type of `dtype`, or of its components if it is complex."""
    if (ir_type := TYPE_BY_DTYPE.get(get_real_dtype(dtype))) is None or not dtype.isnative:
        raise LoweringError(f"values of dtype {dtype}", "convert with astype to bool, an integer, float32 or float64")
    return ir_type


@dataclass(frozen=True)
class Scalar:
    """A number. A Python int has the IR type `INT`, as does an int64 that provably has not wrapped around."""

    real: Expr
    dtype: DType
    is_python: bool = False
    imag: Expr | None = None

    @property
    def parts(self) -> tuple[Expr, ...]:
        return (self.real,) if self.imag is None else (self.real, self.imag)

    @property
    def shape(self) -> Shape:
        return ()

    @property
    def type(self) -> type:
        return PYTHON_TYPES[self.dtype.kind] if self.is_python else self.dtype.type

    @property
    def constant_value(self) -> Any:
        """The value if it is a compile-time constant, or else None."""
        numbers = [part.value for part in self.parts if isinstance(part, Const)]
        if len(numbers) < len(self.parts):
            return None
        return self.type(numbers[0] if self.imag is None else complex(*numbers))

    def get_element(self, index: Index) -> Scalar:
        return self


@dataclass(frozen=True)
class ScalarKind:
    """The abstract value of the numbers of one type that a variable may hold."""

    dtype: DType
    is_python: bool
    bounds: Interval | None = None
    """The value range if the number is represented as an `INT`, or else None."""
    needs_float64: bool = False
    """Whether the number may be a Python float that is not representable as a float32."""
    value: Expr | None = None
    """The expression of a real Python number that depends only on the arguments, or else None."""

    @property
    def type(self) -> type:
        return PYTHON_TYPES[self.dtype.kind] if self.is_python else self.dtype.type


@dataclass(frozen=True)
class UnionCase:
    """One type of a `NumberUnion`, and the condition under which the number has it."""

    condition: Expr
    kind: ScalarKind
    stored: Scalar | None = None
    """The value, if neither `kind.value` nor the common value determines it. Safe to evaluate unconditionally."""


@dataclass(frozen=True)
class NumberUnion:
    """A number whose type depends on the control-flow path. Exactly one of `cases` applies."""

    common: Scalar
    """The number cast to the common type of the cases, which may round or wrap it."""
    cases: tuple[UnionCase, ...]


def scalar_from_parts(parts: Sequence[Expr], dtype: DType, is_python: bool = False) -> Scalar:
    """Return the scalar of `dtype` whose real and optional imaginary component are `parts`."""
    return Scalar(parts[0], dtype, is_python, parts[1] if len(parts) > 1 else None)


def to_python_int(value: Expr | int) -> Scalar:
    """Return `value` as a symbolic Python int."""
    return Scalar(const(value) if isinstance(value, int) else value, INT64, is_python=True)


def to_python_bool(value: Expr) -> Scalar:
    """Return `value` as a symbolic Python bool."""
    return Scalar(value, BOOLEAN, is_python=True)


def is_number(value: object) -> bool:
    """Return whether `value` is a Python or NumPy number. Instances of subclasses are excluded."""
    return type(value) in PYTHON_TYPES.values() or (
        isinstance(value, np.number | np.bool_) and type(value) is value.dtype.type and value.dtype.kind in "biufc"
    )


def scalar_from_constant(number: Any) -> Scalar:
    """Return the symbolic value of the Python or NumPy scalar `number`."""
    dtype = np.dtype(type(number))
    type_ = INT if dtype == INT64 else get_element_type(dtype)
    parts = (number.real, number.imag) if dtype.kind == "c" else (number,)
    return scalar_from_parts([const(part, type_) for part in parts], dtype, not isinstance(number, np.generic))


@dataclass(frozen=True)
class ArrayView:
    """An array in memory. Element `i` is `buffer[origin + i[0] * steps[0] + i[1] * steps[1] + ...]`.

    A complex view omits the trailing axis of its buffer, which has extent 2.
    """

    buffer: Buffer
    dtype: DType
    shape: Shape
    origin: tuple[Expr, ...]
    steps: tuple[tuple[Expr, ...], ...]
    writable: bool | None = True
    """NumPy's WRITEABLE flag, or None if neither a store nor a return of the view can be compiled correctly."""
    identity: object = field(default_factory=object, compare=False)
    """A token shared by all symbolic values of the same Python object."""
    cases: tuple[tuple[Expr, ArrayView], ...] = field(default=(), compare=False)
    """For an array selected at run time, the candidates. The first whose condition holds is the array."""

    def get_subscripts(self, index: Index) -> tuple[Expr, ...]:
        """Return the buffer subscripts of the element at `index`."""
        result = list(self.origin)
        for position, step in zip(index, self.steps, strict=True):
            for axis, scale in enumerate(step):
                if scale is not ZERO:
                    term = position if scale is ONE else position * scale
                    result[axis] = term if result[axis] is ZERO else result[axis] + term
        return tuple(result)

    def get_lvalues(self, index: Index) -> tuple[Load, ...]:
        """Return the memory reference of each component of the element at `index`."""
        subscripts = self.get_subscripts(index)
        if self.dtype.kind == "c":
            return self.buffer[(*subscripts, ZERO)], self.buffer[(*subscripts, ONE)]
        return (self.buffer[subscripts],)

    def get_element(self, index: Index) -> Scalar:
        return scalar_from_parts(self.get_lvalues(index), self.dtype)


def create_full_view(buffer: Buffer, dtype: DType, writable: bool | None = True) -> ArrayView:
    """Return the view that covers all of `buffer` with the identity index map."""
    rank = len(buffer.shape) - 1 if dtype.kind == "c" else len(buffer.shape)
    steps = tuple(tuple(ONE if a == b else ZERO for b in range(rank)) for a in range(rank))
    return ArrayView(buffer, dtype, buffer.shape[:rank], (ZERO,) * rank, steps, writable)


def is_full_view(view: ArrayView) -> bool:
    """Return whether `view` covers its buffer with the identity index map."""
    return view == create_full_view(view.buffer, view.dtype, view.writable)


@dataclass(frozen=True)
class LazyArray:
    """A new array that is not materialized, valid within one Python statement. `get_element` emits no statements."""

    dtype: DType
    shape: Shape
    get_element: Callable[[Index], Scalar]
    compute_order: Callable[[], Order] | None = None
    """Computes the memory order, which may add guards and statements. None means C order."""
    is_component: bool = False
    """Whether it is `.real` or `.imag` of a complex array, so that its stored form is not contiguous."""


Array = ArrayView | LazyArray
Operand = Scalar | ArrayView | LazyArray


@dataclass(frozen=True)
class MaskSelection:
    """`values[mask]`, not yet packed. `mask` covers the leading axes of `values`."""

    values: Array
    mask: Array
    key: object
    """Equal for two selections only if their masks are provably equal."""
    site: object = None
    """The source site that assigned the selection to a variable, or None."""

    @property
    def dtype(self) -> DType:
        return self.values.dtype


_NEW_IDENTITY = sentinel("_NEW_IDENTITY")

NumericValue = Operand | MaskSelection
"""A number or an array that has a single dtype."""


class ListValue(tuple[Value, ...]):
    """An immutable model of a list. `append` replaces it, which is valid only if it has no other reference."""

    identity: object
    """A token shared by all versions of one Python list, or None if the function may not have created the list."""

    def __new__(cls, items: Iterable[Value] = (), identity: object = _NEW_IDENTITY) -> ListValue:
        instance = super().__new__(cls, items)
        instance.identity = object() if identity is _NEW_IDENTITY else identity
        return instance


class IteratorValue(tuple[Value, ...]):
    """An iterator or generator whose items have all been evaluated."""


class NamedTupleValue(tuple[Value, ...]):
    """A named tuple."""

    cls: type
    source: ExternalObject
    """The tuple's class if `is_constructed`, or else the external tuple itself."""
    is_constructed = False
    overloads_operators: bool


@dataclass(frozen=True, eq=False)
class ExternalObject:
    """A module, function, dict or other object that exists before the call."""

    value: Any
    path: AccessPath


@dataclass(frozen=True)
class BoundMethod:
    """The method `function` bound to `owner`."""

    owner: Value
    function: Value


@dataclass(frozen=True)
class MaybeBound:
    """A variable that is bound only if `condition` holds."""

    condition: Expr
    value: Value


@dataclass(frozen=True)
class CountedSequence:
    """A sequence with one element for each value of `range(start, stop, step)`."""

    start: Expr
    stop: Expr
    step: int
    get_element: Callable[[Expr], Value]
    sources: tuple[Value, ...] = ()
    """The arrays that the sequence reads, and its step if that is not a constant."""
    is_iterator: bool = False
    """Whether the sequence is an iterator, which is exhausted after one loop."""
    is_range: bool = False
    """Whether each element equals the value of the range."""
    span_may_overflow: bool = False
    """Whether `stop - start` may overflow for an empty range."""

    @property
    def span(self) -> Expr:
        """The length, or a negative number if there are no elements."""
        low, high = (self.start, self.stop) if self.step > 0 else (self.stop, self.start)
        distance = high - low
        if self.span_may_overflow and not isinstance(distance, Const):
            distance = op("select", op("lt", low, high), distance, 0)
        size = distance + (abs(self.step) - 1)
        return const(int(size.value) // abs(self.step)) if isinstance(size, Const) else size // abs(self.step)

    def get_item(self, index: Expr) -> Value:
        """Return the element at the zero-based `index`."""
        return self.get_element(self.start + index * self.step)


@dataclass(frozen=True)
class CartesianProduct:
    """The Cartesian product of `factors`, with the last varying fastest. Only a `for` statement accepts one."""

    factors: tuple[CountedSequence | tuple[Value, ...], ...]


class FunctionValue:
    """A function whose body is inlined at each call."""

    defaults: dict[str, Value]
    """The default arguments of a nested function, evaluated at its definition."""


@dataclass(frozen=True)
class UnsupportedValue:
    """An input that cannot be compiled. `error` is raised only if the value is used."""

    error: LoweringError


class Poison:
    """The result of a statement that could not be compiled."""


def get_element_count(shape: Sequence[Expr]) -> Expr:
    """Return the product of the extents in `shape`."""
    return math.prod(shape, start=ONE)


def iter_views(value: Value) -> Iterator[ArrayView]:
    """Yield the array views that `value`, the value of a variable, refers to."""
    match value:
        case ArrayView():
            yield value
        case tuple():
            for item in value:
                yield from iter_views(item)
        case MaybeBound(_, inner) | BoundMethod(inner):
            yield from iter_views(inner)
        case MaskSelection(values, mask):
            yield from iter_views((values, mask))
        case CountedSequence(sources=sources):
            yield from iter_views(sources)
        case FunctionValue(defaults=defaults):
            yield from iter_views(tuple(defaults.values()))


def is_python_scalar(value: Value) -> bool:
    """Return whether `value` is a `Scalar` of type bool, int, float or complex."""
    return isinstance(value, Scalar) and value.is_python


def reject_iterator(value: Value) -> None:
    """Raise `LoweringError` if `value` is an iterator. Iterator state is not modeled, so reuse would be incorrect."""
    if isinstance(value, IteratorValue | CartesianProduct) or (
        isinstance(value, CountedSequence) and value.is_iterator
    ):
        raise LoweringError(
            "an iterator that is stored or passed on", "iterate over it directly, or convert it to a tuple"
        )


def reject_overloaded_operators(*operands: Value) -> None:
    """Raise `LoweringError` if one of `operands` is a named tuple that overloads operators."""
    for operand in operands:
        if isinstance(operand, NamedTupleValue) and operand.overloads_operators:
            name = operand.cls.__name__
            raise LoweringError(f"an operator on {name}, which overloads operators", "compute with its fields")


def iter_lists(value: Value) -> Iterator[ListValue]:
    """Yield the lists in `value`, including nested ones."""
    inner = value.value if isinstance(value, MaybeBound) else value
    if isinstance(inner, tuple):
        if isinstance(inner, ListValue):
            yield inner
        for item in inner:
            yield from iter_lists(item)


def describe_value(value: object) -> str:
    """Return a noun phrase that describes `value` in an error message."""
    match value:
        case Scalar():
            return f"a number ({value.type.__name__})"
        case NumberUnion(_, cases):
            return f"a number ({' or '.join(case.kind.type.__name__ for case in cases)})"
        case ArrayView() | LazyArray():
            return f"a {len(value.shape)}-D {value.dtype} array"
        case MaskSelection():
            return "an array"
        case ExternalObject(external_value):
            return describe_value(external_value)
        case tuple():
            return f"a {'list' if isinstance(value, ListValue) else 'tuple'} of {len(value)}"
        case CountedSequence() | CartesianProduct():
            return "a range or iterator"
        case None:
            return "None"
    return str(getattr(value, "__name__", f"an object of type {type(value).__name__}"))
