"""Import arguments, globals and their attributes as symbolic values, and record the assumptions made about each."""

from dataclasses import dataclass, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

from polyopt import ir
from polyopt._dispatch import may_overlap
from polyopt.analysis.expr_properties import get_leaves
from polyopt.analysis.interval import INT_RANGE
from polyopt.frontend.python import objects, signature
from polyopt.frontend.python.library import find_library_function
from polyopt.frontend.python.signature import AccessPath, AccessStep, ParameterOrigin
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.guards import MAX_EXTENT
from polyopt.frontend.python.symbolic.values import (
    INT64,
    ArrayView,
    BoundMethod,
    DType,
    ExternalObject,
    ListValue,
    NamedTupleValue,
    Scalar,
    UnsupportedValue,
    Value,
    create_full_view,
    get_element_count,
    get_element_type,
    is_number,
    scalar_from_constant,
    scalar_from_parts,
)
from polyopt.ir import INT, ONE, Buffer, Expr, MathMode, Var, const
from polyopt.ir.builder import eq, le, logical_and
from polyopt.ir.traversal import substitute_expr
from polyopt.support.unpatched_modules import np

_MAX_SEQUENCE_LENGTH = 256
_MAX_CONSTANT_TRAILING_EXTENT = 4


@dataclass(frozen=True)
class DeclaredType:
    """An argument given by its type only. `shape` holds constant extents and size names, and is None for a scalar."""

    dtype: DType
    shape: tuple[int | str, ...] | None = None
    is_python_number: bool = False


class InputImporter:
    """Creates the IR parameters and the input assumptions of one lowering attempt."""

    def __init__(self, cx: Builder, math: MathMode, *, separate_kernels: bool) -> None:
        self.cx = cx
        self.math = math
        self.math_modes = {math}
        """The math modes of the function and of the kernels that are inlined into it."""
        self.separate_kernels = separate_kernels
        """Whether a call of a kernel with a different math mode may be left to the interpreter."""
        self.assumptions: dict[AccessPath, signature.InputAssumption] = {}
        self.parameters: dict[Var | Buffer, ParameterOrigin] = {}
        self.arrays: dict[Buffer, np.ndarray[Any, Any]] = {}
        self.buffer_by_identity: dict[object, Buffer] = {}
        """The buffer parameter of each external array, by `ArrayView.identity`."""
        self.declaration_order: list[Expr] = []
        """The integer variables, in declaration order."""
        self.stride_variables: set[Expr] = set()
        self._values: dict[AccessPath, Value] = {}
        self._named_sizes: dict[str, Expr] = {}

    def import_value(self, value: Any, path: AccessPath, *, constant: bool = False) -> Value:
        """Return the symbolic value of `value`, the object at `path`. The result is cached by `path`.

        With `constant`, a number becomes a compile-time constant even in a general variant.
        """
        if path not in self._values:
            try:
                self._values[path] = self._convert_value(value, path, constant)
            except LoweringError as error:
                self.assumptions[path] = signature.ExpectedInstance(type(value))
                self._values[path] = UnsupportedValue(error)
        return self._values[path]

    def follow_step(self, owner: ExternalObject, step: AccessStep) -> Value:
        """Import the object that `step` reaches from `owner`. Propagate the exceptions of `signature.resolve_step`."""
        try:
            return self._import_step(owner, step)
        except ImportError as error:
            raise LoweringError(f"`{step.key}`, whose lazy import fails ({error})", "install what it imports") from None

    def _import_step(self, owner: ExternalObject, step: AccessStep) -> Value:
        owner_value, name = owner.value, step.key
        if step.kind != "attribute":
            return self.import_value(signature.resolve_step(owner_value, step), (*owner.path, step))
        if type(owner_value) is ModuleType:
            value = getattr(owner_value, name)
            if name not in vars(owner_value):
                raise LoweringError(f"`{name}`, which the __getattr__ of its module computes", "pass it as an argument")
            return self.import_value(value, (*owner.path, step), constant=objects.is_library_module(owner_value))
        step = AccessStep(objects.classify_attribute(owner_value, name), name)
        value = signature.resolve_step(owner_value, step)
        if step.kind == "attribute" and type(value) is MethodType and value.__self__ is owner_value:
            return BoundMethod(owner, self.import_value(value.__func__, (*owner.path, AccessStep("method", name))))
        return self.import_value(value, (*owner.path, step))

    def import_module(self, name: str) -> Value:
        """Import the module `name`, and return its symbolic value."""
        path = (AccessStep("module", name),)
        return self.import_value(signature.resolve_step(None, path[0]), path)

    def test_instance(self, instance: ExternalObject, cls: ExternalObject) -> bool:
        """Return `isinstance(instance, cls)`, and record the result as an assumption.

        Each call checks it again, because classes can be redefined and ABCs can gain subclasses.
        """
        result = isinstance(instance.value, cls.value)
        self.import_value(result, (*instance.path, AccessStep("isinstance", cls.path)))
        return result

    def _convert_value(self, source: Any, path: AccessPath, constant: bool) -> Value:
        is_variable = not constant and (path[0].kind == "argument" or self.cx.facts.is_general)
        if isinstance(source, DeclaredType):
            return self._import_declared_type(source, path)
        if is_number(source) and is_variable and type(source) is not bool:
            self.assumptions[path] = signature.ExpectedScalar(type(source))
            return self._import_scalar(np.dtype(type(source)), not isinstance(source, np.generic), path, source)
        if type(source) is np.ndarray:
            return self._import_array(source, path)
        if isinstance(source, np.ndarray | np.generic) and not is_number(source):
            raise LoweringError(f"an input of type {type(source).__name__}", "pass np.asarray() of it")
        if type(source) in (tuple, list) or objects.is_named_tuple(source):
            return self._import_sequence(source, path)
        if type(source) is slice:
            self.assumptions[path] = signature.ExpectedInstance(slice)
            steps = [AccessStep("attribute", name) for name in ("start", "stop", "step")]
            return slice(*(self.import_value(signature.resolve_step(source, step), (*path, step)) for step in steps))
        if type(source) is MethodType:
            self.assumptions[path] = signature.ExpectedInstance(MethodType)
            steps = [AccessStep("attribute", name) for name in ("__self__", "__func__")]
            parts = [self.import_value(signature.resolve_step(source, step), (*path, step)) for step in steps]
            return next((part for part in parts if isinstance(part, UnsupportedValue)), BoundMethod(*parts))
        value: Value
        if is_number(source):
            value = scalar_from_constant(source)
        elif (
            objects.is_plain_constant(source) or objects.is_library_definition(source) or find_library_function(source)
        ):
            value = source
        elif issubclass(type(source), type | ModuleType | FunctionType):
            value = ExternalObject(source, path)
        else:
            self.assumptions[path] = signature.ExpectedInstance(type(source))
            return ExternalObject(source, path)
        self.assumptions[path] = signature.ExpectedConstant(source)
        return value

    def _import_sequence(self, sequence: Any, path: AccessPath) -> Value:
        if len(sequence) > _MAX_SEQUENCE_LENGTH:
            raise LoweringError(f"a {type(sequence).__name__} of {len(sequence)} items", "pass an array")
        self.assumptions[path] = signature.ExpectedInstance(type(sequence), len(sequence))
        items = [
            self.import_value(item, (*path, AccessStep("item", position))) for position, item in enumerate(sequence)
        ]
        if unsupported_items := [item for item in items if isinstance(item, UnsupportedValue)]:
            return unsupported_items[0]
        if type(sequence) is list:
            return ListValue(items, None)
        if type(sequence) is tuple:
            return tuple(items)
        record = NamedTupleValue(items)
        record.cls, record.source = type(sequence), ExternalObject(sequence, path)
        record.overloads_operators = objects.overloads_operators(type(sequence))
        return record

    def substitute_equalities(self, value: Expr) -> Expr:
        """Apply `LoweringDecisions.substitutions` to `value` until a fixed point is reached."""
        while not get_leaves(value).isdisjoint(self.cx.decisions.substitutions):
            value = substitute_expr(value, self.cx.decisions.substitutions)
        return value

    def sort_parameters(self, names: list[str]) -> None:
        """Order the IR parameters by the position of their argument in `names`."""
        self.parameters = dict(sorted(self.parameters.items(), key=lambda item: names.index(item[1].path[0].key)))

    def _declare_symbol(self, key: object, name: str, hint: int | None, bounds: tuple[int, int]) -> tuple[Var, Expr]:
        """Declare an integer that is bound at each call. Return its variable and the expression that represents it."""
        cx = self.cx
        if key not in cx.decisions.symbols:
            cx.decisions.symbols[key] = cx.create_variable(name, INT)
        var = cx.decisions.symbols[key]
        value = self.substitute_equalities(var)
        self.declaration_order.append(var)
        cx.facts.declare_argument(var, hint, bounds)
        return var, value if get_leaves(value) <= cx.facts.arguments else var

    def _import_scalar(self, dtype: DType, is_python_number: bool, path: AccessPath, example: Any) -> Scalar:
        cx, name = self.cx, _get_name_hint(path)
        if dtype == INT64:
            return Scalar(
                self._import_integer(path, None if example is None else int(example)), dtype, is_python_number
            )
        part_count = 2 if dtype.kind == "c" else 1
        parts = [cx.create_variable(name, get_element_type(dtype)) for _ in range(part_count)]
        for var, part in zip(parts, ("real", "imag"), strict=False):
            self.parameters[var] = ParameterOrigin(path, part if dtype.kind == "c" else None)  # type: ignore[arg-type]
            cx.facts.declare_argument(var, None if example is None else getattr(np.asarray(example), part).item())
        return scalar_from_parts(parts, dtype, is_python_number)

    def _import_integer(self, path: AccessPath, example: int | None) -> Expr:
        if example is not None and not INT_RANGE[0] <= example <= INT_RANGE[1]:
            raise LoweringError("a Python integer of more than 64 bits", "pass a float or a np.uint64")
        facts = self.cx.facts
        var, value = self._declare_symbol(path, _get_name_hint(path), example, INT_RANGE)
        self.parameters[var] = ParameterOrigin(path)
        self._named_sizes[_get_name_hint(path)] = value
        if value is not var:
            facts.add_permanent_guard(eq(var, value))
        elif abs(example or 0) <= MAX_EXTENT:
            facts.add_permanent_guard(logical_and(le(-MAX_EXTENT, var), le(var, MAX_EXTENT)))
        return value

    def _declare_size(self, key: object, name: str, hint: int | None) -> Expr:
        var, value = self._declare_symbol(key, name, hint, (0, MAX_EXTENT))
        if value is var:
            self.cx.facts.sizes.add(var)
        elif self.cx.facts.compute_range(value)[0] < 0:
            self.cx.facts.add_permanent_guard(le(0, value))
        return value

    def _import_declared_type(self, declared: DeclaredType, path: AccessPath) -> Value:
        if declared.shape is None:
            self.assumptions[path] = signature.ExpectedScalar(
                type(declared.dtype.type(0).item()) if declared.is_python_number else declared.dtype.type
            )
            return self._import_scalar(declared.dtype, declared.is_python_number, path, None)
        for name in declared.shape:
            if isinstance(name, str):
                self._named_sizes[name] = self._named_sizes.get(name) or self._declare_size(name, name, None)
                self.cx.facts.try_assume(le(0, self._named_sizes[name]))
        shape = [self._named_sizes[extent] if isinstance(extent, str) else const(extent) for extent in declared.shape]
        component_axis = [2] if declared.dtype.kind == "c" else []
        buffer = ir.make_buffer(
            self.cx.name_generator(_get_name_hint(path)), get_element_type(declared.dtype), (*shape, *component_axis)
        )
        return self._register_array(buffer, declared.dtype, path, writable=True)

    def _import_array(self, array: np.ndarray[Any, Any], path: AccessPath) -> ArrayView:
        type_, name = get_element_type(array.dtype), _get_name_hint(path)
        shape = [
            const(extent)
            if self._is_constant_extent(array, axis, path)
            else self._declare_size((path, axis), f"{name}_n{axis}", extent)
            for axis, extent in enumerate(array.shape)
        ]
        aligned = not array.size or all(step % type_.bytes == 0 for step in (array.ctypes.data, *array.strides))
        unit = type_.bytes if aligned else 1
        component_axis = [const(2)] if array.dtype.kind == "c" else []
        strides = [
            *self._compute_strides(array, shape, path, unit),
            *[const(type_.bytes // unit) for _ in component_axis],
        ]
        buffer = Buffer(self.cx.name_generator(name), type_, (*shape, *component_axis), tuple(strides))
        self.arrays[buffer] = array
        if not aligned:
            self.cx.buffers.unaligned.add(buffer)
        return self._register_array(buffer, array.dtype, path, array.flags.writeable)

    def _register_array(self, buffer: Buffer, dtype: DType, path: AccessPath, writable: bool) -> ArrayView:
        self.assumptions[path] = signature.ExpectedArray(dtype, writable)
        self.parameters[buffer] = ParameterOrigin(path)
        view = create_full_view(buffer, dtype, writable)
        self.buffer_by_identity[view.identity] = buffer
        return view

    def _is_constant_extent(self, array: np.ndarray[Any, Any], axis: int, path: AccessPath) -> bool:
        """Return whether to specialize on the extent of `axis`: 0, 1, a short last axis, or that of a small table."""
        extent = array.shape[axis]
        if self.cx.facts.is_general:
            return False
        is_short_trailing_axis = (
            axis == array.ndim - 1 and extent <= _MAX_CONSTANT_TRAILING_EXTENT and max(array.shape) >= 8 * extent
        )
        return extent < 2 or is_short_trailing_axis or (path[0].kind != "argument" and array.size <= 64)

    def _compute_strides(
        self, array: np.ndarray[Any, Any], shape: list[Expr], path: AccessPath, unit: int
    ) -> list[Expr]:
        """Return products of extents if `array` is contiguous in some axis order, and stride variables otherwise."""
        is_symbolic, item_size = self.cx.facts.is_general or not array.size, array.itemsize
        order = list(range(array.ndim))
        if not array.flags.c_contiguous:
            order.sort(key=lambda axis: -array.strides[axis])
        if not is_symbolic and array.transpose(order).flags.c_contiguous:
            inner = {axis: [shape[other] for other in order[position + 1 :]] for position, axis in enumerate(order)}
            component_factor = [const(item_size // unit)] if item_size > unit else []
            return [get_element_count([*inner[axis], *component_factor]) for axis in range(array.ndim)]
        return [
            const(item_size // unit)
            if not is_symbolic and stride == item_size and shape[axis] is not ONE
            else self._declare_stride(path, axis, stride // unit)
            for axis, stride in enumerate(array.strides)
        ]

    def _declare_stride(self, path: AccessPath, axis: int, hint: int) -> Expr:
        var, _ = self._declare_symbol((path, axis, "stride"), f"{_get_name_hint(path)}_s{axis}", hint, INT_RANGE)
        self.stride_variables.add(var)
        return var

    def has_overlap(self, written: set[Buffer]) -> bool:
        """Return whether an array in `written` overlaps itself or another input array."""
        return any(
            may_overlap(array) if other is buffer else may_overlap(array, self.arrays[other])
            for buffer, array in self.arrays.items()
            if buffer in written
            for other in self.arrays
        )

    def get_assumptions(self, exposed: set[Buffer]) -> dict[AccessPath, signature.InputAssumption]:
        """Return the assumption for each input path.

        A writable array may also be read-only, unless its buffer is in `exposed` (written or returned).
        """
        result = dict(self.assumptions)
        for param, source in self.parameters.items():
            assumption = result[source.path]
            if (
                isinstance(assumption, signature.ExpectedArray)
                and param not in exposed
                and (assumption.writable or not self.cx.buffers.has_read_only_store)
            ):
                result[source.path] = replace(assumption, writable=None)
        return result


def _get_name_hint(path: AccessPath) -> str:
    start = max(position for position, step in enumerate(path) if step.kind != "item")
    text = "_".join(str(step.key) for step in path[start:])
    return "".join(letter if f"_{letter}".isidentifier() else "_" for letter in text)
