"""Capture a kernel's external inputs, so that deferred tasks see the values they had at the time of the call.

The front end lists each object it read by access path. A snapshot has one node of plain data for each path. Restoring
it creates proxies for functions, modules, classes and instances, with only the attributes that were read.
"""

import marshal
from abc import ABCMeta
from collections import defaultdict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from polyopt.driver.variant_cache import VariantCache
from polyopt.frontend.python import objects, source
from polyopt.frontend.python.signature import (
    AccessPath,
    AccessStep,
    ExpectedConstant,
    ExpectedInstance,
    LoweredFunction,
    resolve_path,
)
from polyopt.runtime.class_inspection import (
    find_class_attribute,
    get_field_index,
    is_descriptor,
    iterate_user_attributes,
)
from polyopt.runtime.fingerprint import compute_fingerprint
from polyopt.support.unpatched_modules import np

_BUILTIN_BASES = (int, float, complex, str, bytes, tuple, list, dict, set, frozenset)


class _Node(NamedTuple):
    kind: Literal["value", "function", "kernel", "module", "class", "builtin", "instance"]
    data: Any


class _Function(NamedTuple):
    code: bytes
    fingerprint: str
    module_name: str
    qualified_name: str
    source_text: str
    default_count: int
    keyword_default_names: tuple[str, ...]


class _Instance(NamedTuple):
    class_name: str
    builtin_base: type
    field_descriptors: dict[str, Any] | None
    """The field descriptors of a named tuple whose items were read; otherwise None."""


@dataclass(frozen=True)
class InputSnapshot:
    nodes: Mapping[AccessPath, _Node]

    def restore_inputs(self, argument_names: tuple[str, ...]) -> tuple[FunctionType, dict[str, Any]]:
        """Return proxies for the function and for the arguments in `argument_names`."""
        builder = _ProxyBuilder(self.nodes)
        return builder.build_object(()), {
            name: builder.build_object((AccessStep("argument", name),)) for name in argument_names
        }

    def describe_nodes(self) -> object:
        """Return strings and arrays that identify the snapshot across processes."""
        return [(repr(path), node.kind, _describe_node(node)) for path, node in self.nodes.items()]


def capture_inputs(
    func: FunctionType, args: Mapping[str, Any], lowered: LoweredFunction, excluded_names: set[str]
) -> InputSnapshot:
    """Capture the inputs of `lowered`, except the arguments in `excluded_names`. Arrays are copied."""
    nodes: dict[AccessPath, _Node] = {(): _capture_function(func)}
    copies: dict[int, Any] = {}
    for path, expected in lowered.inputs.items():
        if path[0].kind == "module" or (path[0].kind == "argument" and path[0].key in excluded_names):
            continue
        value = resolve_path(path, func, args)
        if isinstance(expected, ExpectedInstance):
            nodes[path] = _capture_container(value, expected)
        elif isinstance(expected, ExpectedConstant):
            nodes[path] = _capture_constant(value)
        elif isinstance(value, np.ndarray):
            if id(value) not in copies:
                copies[id(value)] = value.copy(order="K")
            nodes[path] = _Node("value", copies[id(value)])
        else:
            nodes[path] = _Node("value", value)
    return InputSnapshot(nodes)


def _capture_function(func: FunctionType) -> _Node:
    data = _Function(
        marshal.dumps(func.__code__),
        compute_fingerprint(func),
        str(func.__globals__.get("__name__")),
        func.__qualname__,
        source.load_source(func).text,
        len(func.__defaults__ or ()),
        tuple(func.__kwdefaults__ or ()),
    )
    return _Node("function", data)


def _capture_constant(value: Any) -> _Node:
    if isinstance(value, ModuleType):
        return _Node("module", value.__name__)
    if objects.is_library_definition(value):
        return _Node("value", value)
    if isinstance(value, FunctionType):
        return _capture_function(value)
    if isinstance(value, type) and not (issubclass(value, BaseException) or objects.is_standard_abstract_class(value)):
        return _Node("class", (value.__name__, objects.get_constructor_fields(value)))
    return _Node("value", value)


def _capture_container(value: Any, expected: ExpectedInstance) -> _Node:
    cls = type(value)
    if issubclass(cls, VariantCache):
        return _Node("kernel", (cls, value.options))
    if cls in (tuple, list, dict, frozendict, slice):
        return _Node("builtin", cls)
    if cls is MethodType:
        return _Node("builtin", None)
    descriptors = None
    if expected.length is not None:
        attributes = {name: find_class_attribute(cls, name) for name, _ in iterate_user_attributes(cls)}
        descriptors = {
            name: attribute for name, attribute in attributes.items() if get_field_index(attribute) is not None
        }
    base = next((base for base in _BUILTIN_BASES if issubclass(cls, base)), object)
    return _Node("instance", _Instance(cls.__name__, base, descriptors))


def _describe_node(node: _Node) -> object:
    """Return the value that identifies `node` in a task name. Dask hashes the arrays."""
    match node.data:
        case np.ndarray() as array:
            return array
        case _Function() as function:
            return function.fingerprint
        case _Instance(class_name, base, descriptors):
            return class_name, base.__name__, {name: get_field_index(d) for name, d in (descriptors or {}).items()}
    return compute_fingerprint(node.data)


class _ProxyBuilder:
    def __init__(self, nodes: Mapping[AccessPath, _Node]) -> None:
        self._nodes = nodes
        self._built: dict[AccessPath, Any] = {}
        self._steps: defaultdict[AccessPath, list[AccessStep]] = defaultdict(list)
        for path in filter(None, nodes):
            self._steps[path[:-1]].append(path[-1])

    def build_object(self, path: AccessPath) -> Any:
        """Return the object at `path`, creating it on first use."""
        if path not in self._built:
            self._built[path] = self._create_object(path)
        return self._built[path]

    def _build_children(self, path: AccessPath, *kinds: str) -> dict[Any, Any]:
        return {step.key: self.build_object((*path, step)) for step in self._steps[path] if step.kind in kinds}

    def _create_object(self, path: AccessPath) -> Any:
        kind, data = self._nodes[path]
        owner: object
        match kind:
            case "value":
                return data
            case "builtin":
                return self._create_builtin(path, data)
            case "class":
                return self._create_class(path, *data)
            case "kernel":
                function_path = (*path, AccessStep("attribute", "py_func"))
                func = self.build_object(function_path) if function_path in self._nodes else lambda: None
                kernel_class, options = data
                owner = kernel_class(func, options)
            case "function":
                owner = self._create_function(path, data)
            case "module":
                owner = ModuleType(data)
            case "instance":
                owner = self._create_instance(path, data)
        vars(owner).update(self._build_children(path, "attribute", "field"))
        return owner

    def _create_builtin(self, path: AccessPath, cls: Any) -> Any:
        """`cls` is None for a bound method, whose class cannot be pickled."""
        children = self._build_children(path, "item", "attribute")
        if cls in (dict, frozendict):
            return cls(children)
        if cls is slice:
            return slice(*children.values())
        return MethodType(children["__func__"], children["__self__"]) if cls is None else cls(children.values())

    def _create_class(self, path: AccessPath, name: str, fields: tuple[str, ...] | None) -> type:
        bases = () if fields is None else (namedtuple("Fields", fields, rename=True),)
        cls = self._built[path] = type(name, bases, {})  # its attributes may be its own instances
        for key, value in self._build_children(path, "attribute", "field").items():
            setattr(cls, key, value if type(value) is FunctionType or not is_descriptor(value) else staticmethod(value))
        for key, function in self._build_children(path, "method").items():
            setattr(cls, key, classmethod(function))
        return cls

    def _create_function(self, path: AccessPath, data: _Function) -> FunctionType:
        code = marshal.loads(data.code)
        scope = {"__name__": data.module_name, source.TEXT_VARIABLE: data.source_text}
        cells, defaults = self._build_children(path, "cell"), self._build_children(path, "default")
        default_names = code.co_varnames[code.co_argcount - data.default_count : code.co_argcount]
        func = FunctionType(
            code,
            scope | self._build_children(path, "global"),
            argdefs=tuple(map(defaults.get, default_names)) or None,
            closure=tuple(CellType(cells.get(name)) for name in code.co_freevars),
            kwdefaults={name: defaults.get(name) for name in data.keyword_default_names} or None,
        )
        func.__qualname__ = data.qualified_name
        return func

    def _create_instance(self, path: AccessPath, data: _Instance) -> Any:
        """Return an instance of a new class that reproduces every recorded `isinstance` result."""
        isinstance_results = self._build_children(path, "isinstance")
        classes = dict.fromkeys(
            self.build_object(class_path) for class_path, is_instance in isinstance_results.items() if is_instance
        )
        bases = [cls for cls in classes if not isinstance(cls, ABCMeta)]
        namespace = {} if data.field_descriptors is None else {"_fields": (), **data.field_descriptors}
        cls = type(data.class_name, (*bases, data.builtin_base), namespace)
        for abstract_class in classes.keys() - bases:
            abstract_class.register(cls)
        items = self._build_children(path, "item").values()
        instance: Any = data.builtin_base.__new__(cls, *([items] if items else []))
        for name, function in self._build_children(path, "method").items():
            setattr(cls, name, function)
        return instance
