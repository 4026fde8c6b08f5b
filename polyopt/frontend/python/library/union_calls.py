"""Lower library calls whose arguments include union-typed numbers, whose type depends on control flow.

Only the lowerings in `_ACCEPTS_UNIONS` receive such arguments. All others are called once per case.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from polyopt.frontend.python.library.registry import LibraryFunction
from polyopt.frontend.python.semantics import basic_indexing, number_kinds, ufuncs, unions
from polyopt.frontend.python.semantics.union_dispatch import apply_by_case
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import TypeSplitRequired
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    DType,
    LazyArray,
    MaskSelection,
    NumberUnion,
    Scalar,
    Value,
)
from polyopt.support.unpatched_modules import np

_ACCEPTS_UNIONS = frozenset(
    {"range", "len", "enumerate", "zip", "reversed", "tuple", "list", "slice", "abs", "pow", "min", "max", "sum"}
)
_INTEGER_PARAMETERS = ("shape", "axis", "shift", "k", "offset", "n", "N", "M", "num")


def call_library_function(
    cx: Builder, entry: LibraryFunction, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    """Lower a call of `entry`, dispatching on the type of each union in `args` and `keywords` where necessary."""
    if entry.name in _ACCEPTS_UNIONS or not any(unions.find_unions((*args, *keywords.values()))):
        return entry(cx, *args, **keywords)
    args = unions.resolve_unions(cx, tuple(args))
    keywords = {name: unions.resolve_unions(cx, value) for name, value in keywords.items()}
    is_numpy = entry.name.startswith(("np.", "a.", "ufunc."))
    if is_numpy and keywords.keys() <= {"out"}:
        args = _unify_elementwise_operands(cx, entry.name, args)
    if is_numpy:
        args, keywords = _convert_integer_parameters(cx, entry, args, keywords)
    values, count = (*args, *keywords.values()), len(args)
    if is_numpy and all(_has_uniform_promotion(union, values) for union in unions.find_unions(values)):
        values = unions.map_unions(values, lambda union: union.common)

    def lower_call(*values: Value) -> Value:
        return entry(cx, *values[:count], **dict(zip(keywords, values[count:], strict=True)))

    return apply_by_case(cx, lower_call, *values)


def _unify_elementwise_operands(cx: Builder, name: str, args: Sequence[Value]) -> Sequence[Value]:
    """Convert the unions in `args` to one type, if that does not change the result of the function `name`."""
    if not any(isinstance(arg, ArrayView | LazyArray | MaskSelection) for arg in args):
        return args
    with suppress(TypeSplitRequired):
        match name, args:
            case "np.where", (condition, x, y):
                return condition, *ufuncs.unify_operands(cx, np.maximum, (x, y))
            case "np.clip" | "a.clip", (array, *limits) if all(
                map(_is_representable_in_numpy_type, unions.find_unions(tuple(args)))
            ):
                return array, *(ufuncs.unify_operands(cx, np.maximum, (array, limit))[1] for limit in limits)
            case _ if isinstance(ufunc := vars(np).get(name.removeprefix("np.")), np.ufunc) and not ufunc.signature:
                return *ufuncs.unify_operands(cx, ufunc, args[: ufunc.nin]), *args[ufunc.nin :]
    return args


def _is_representable_in_numpy_type(union: NumberUnion) -> bool:
    dtype = union.cases[-1].kind.dtype
    return not union.common.is_python and all(
        case.kind.type is not int or number_kinds.is_representable(case.kind, dtype) for case in union.cases
    )


def _convert_integer_parameters(
    cx: Builder, entry: LibraryFunction, args: Sequence[Value], keywords: Mapping[str, Value]
) -> tuple[Sequence[Value], Mapping[str, Value]]:
    """Convert the unions that NumPy passes to `operator.index` to integers, since only their values matter."""
    try:
        bound = entry.signature.bind(*args, **keywords)
    except TypeError:
        return args, keywords
    for name in _INTEGER_PARAMETERS:
        if name in bound.arguments:
            bound.arguments[name] = basic_indexing.convert_integer_unions(cx, bound.arguments[name])
    return bound.args, bound.kwargs


def _has_uniform_promotion(union: NumberUnion, values: Sequence[Value]) -> bool:
    """Return whether all cases of `union` have one dtype, and promote identically with every dtype in `values`."""
    dtype, weak = union.common.dtype, union.cases[0].kind.type(0)
    return all(case.kind.dtype == dtype for case in union.cases) and all(
        other is not None and np.result_type(other, weak) == np.result_type(other, dtype)
        for other in _find_dtypes(values)
    )


def _find_dtypes(values: Sequence[Value]) -> Iterator[DType | None]:
    """Yield the dtypes that `values` have or name. Yield None for a string, which may name a dtype."""
    for value in values:
        match value:
            case tuple():
                yield from _find_dtypes(value)
            case ArrayView() | LazyArray() | MaskSelection() | Scalar(is_python=False):
                yield value.dtype
            case np.dtype() | type():
                yield np.dtype(value)
            case str():
                yield None
