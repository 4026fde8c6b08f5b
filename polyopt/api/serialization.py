"""Pickle kernels. Compiled code is not serialized: the receiving process loads it from the cache or compiles it."""

import ctypes
import hashlib
import io
import linecache
import marshal
import mmap
import pickle
import sys
from annotationlib import Format, get_annotations
from collections.abc import Mapping
from operator import getitem
from pkgutil import resolve_name
from types import CodeType, FunctionType, LazyImportType
from typing import Any, NamedTuple

import cloudpickle

from polyopt.driver.variant_cache import VariantCache
from polyopt.options import Options
from polyopt.runtime.class_inspection import iterate_user_attributes
from polyopt.runtime.fingerprint import compute_fingerprint, is_portable
from polyopt.support import cache
from polyopt.support.source_text import register_source_text
from polyopt.support.unpatched_modules import np

_PICKLING_ERRORS = (pickle.PicklingError, TypeError, ValueError, RuntimeError, ImportError, NameError)


class _SerializedFunction(NamedTuple):
    """A pickled function, with the current values of everything it references."""

    content: bytes
    source_texts: dict[str, str]
    """The source text of each file or notebook cell that has code in `content`."""
    global_states: dict[str, str]
    """The result of `_describe_state` for each identity-sensitive global of `__main__` in `content`."""
    content_with_references: bytes | None
    """Like `content`, but with those globals pickled by name, for a receiver in which their states match."""


def reduce_kernel(kernel: VariantCache) -> tuple[Any, ...]:
    """Implement `__reduce__`: by name if `kernel` is importable, otherwise by value with its current globals."""
    name = _find_importable_name(kernel.py_func)
    if name and kernel.py_func.__module__ != "__main__":
        return _restore_by_name, (type(kernel), name, kernel.options)
    return _restore_by_value, (type(kernel), _serialize_by_value(kernel.py_func), kernel.options)


def compute_token(kernel: VariantCache) -> object:
    """Return the Dask token of `kernel`. Unlike its pickle, the token is equal for equal code."""
    name = _find_importable_name(kernel.py_func)
    if name and kernel.py_func.__module__ != "__main__":
        return name, compute_fingerprint(kernel.py_func), tuple(kernel.options)
    content, _ = _serialize_function(kernel.py_func, _TokenPickler)
    return hashlib.sha256(content).hexdigest(), tuple(kernel.options)


def _restore_by_name(kernel_class: type[VariantCache], name: str, options: Options) -> VariantCache:
    resolved = _try_resolve_name(name)
    if resolved is None:
        raise pickle.UnpicklingError(f"function {name} is not defined in this process")
    return (
        resolved
        if isinstance(resolved, kernel_class) and resolved.options == options
        else kernel_class(_unwrap_kernel(resolved), options)
    )


def _restore_by_value(
    kernel_class: type[VariantCache], serialized: _SerializedFunction, options: Options
) -> VariantCache:
    for filename, text in serialized.source_texts.items():
        register_source_text(text, filename)
    main_globals = _get_main_globals()
    states_match = all(
        _describe_state(main_globals.get(name)) == state for name, state in serialized.global_states.items()
    )
    content = (
        serialized.content_with_references
        if serialized.content_with_references and states_match
        else serialized.content
    )
    func = _Unpickler(io.BytesIO(content)).load()
    if func.__module__ == "__main__":  # add receiver-only globals, such as those set by a pool initializer
        names = set(_list_referenced_names(func.__code__)) & main_globals.keys() - func.__globals__.keys()
        func.__globals__.update({name: main_globals[name] for name in names})
    return kernel_class(func, options)


def _serialize_by_value(func: FunctionType) -> _SerializedFunction:
    content, pickler = _serialize_function(func, _Pickler)
    source_texts = {
        filename: text for filename in sorted(pickler.filenames) if (text := "".join(linecache.getlines(filename)))
    }
    referenced = {name: value for name, value in pickler.main_globals.items() if _has_identity(value)}
    global_states = {name: _describe_state(value) for name, value in referenced.items()}
    with_references = (
        _Pickler({**pickler.referenced_globals, **referenced}).serialize_value(func) if referenced else None
    )
    return _SerializedFunction(content, source_texts, global_states, with_references)


def _serialize_function(func: FunctionType, pickler_class: type[_Pickler]) -> tuple[bytes, _Pickler]:
    """Pickle `func`. Unpicklable globals of `__main__`, such as locks, are referenced by name."""
    referenced_globals: dict[str, object] = {}
    while True:
        pickler = pickler_class(referenced_globals)
        try:
            return pickler.serialize_value(func), pickler
        except _PICKLING_ERRORS:
            unpicklable = {name: value for name, value in pickler.main_globals.items() if not _can_pickle(value)}
            if not unpicklable or not _find_importable_name(func):
                raise
            referenced_globals |= unpicklable


def _can_pickle(value: object) -> bool:
    try:
        _Pickler({}).serialize_value(value)
    except _PICKLING_ERRORS:
        return False
    return True


def _get_main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _has_identity(value: object) -> bool:
    """Return whether a copy of `value` would differ: a class fails `isinstance`, and shared memory loses stores."""
    if isinstance(value, type):
        return value.__module__ in ("__main__", "__mp_main__")
    owner = value
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap | ctypes.Array)


def _list_referenced_names(code: CodeType) -> list[str]:
    nested_names = (
        name
        for constant in code.co_consts
        if isinstance(constant, CodeType)
        for name in _list_referenced_names(constant)
    )
    return [*code.co_names, *nested_names]


def _describe_state(value: object) -> str:
    """Summarize `value`. For a class, hash its methods, its constants and the global constants its methods read."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {_has_identity(value)}"
    if not isinstance(value, type):
        return type(value).__name__
    values = dict(iterate_user_attributes(value))
    for method in [item for item in values.values() if isinstance(item, FunctionType)]:
        names = set(_list_referenced_names(method.__code__)) & method.__globals__.keys()
        values |= {f"global {name}": method.__globals__[name] for name in names}
    descriptions = {name: _describe_value(item) for name, item in values.items() if not name.startswith("__")}
    return cache.make_key(sorted(item for item in descriptions.items() if is_portable(item[1])))


def _describe_value(value: object) -> str:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return cache.make_key(value.dtype, value.shape, hashlib.sha256(value.tobytes()).hexdigest())
    return compute_fingerprint(value).replace("__mp_main__", "__main__")


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        if name not in _get_main_globals():
            raise pickle.UnpicklingError(f"the global {name} could not be pickled, and this process does not define it")
        return _get_main_globals()[name]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, referenced_globals: Mapping[str, object]) -> None:
        """`referenced_globals` holds the globals of `__main__` that the receiver must supply."""
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self.filenames: set[str] = set()
        self.main_globals: dict[str, object] = {}
        """The globals of `__main__`, other than functions, that were pickled by value."""
        self.referenced_globals = referenced_globals
        self._main_names = {id(value): name for name, value in _get_main_globals().copy().items()}

    def serialize_value(self, value: object) -> bytes:
        self.dump(value)
        return self._stream.getvalue()

    def persistent_id(self, value: object) -> str | None:
        name = self._main_names.get(id(value))
        if name is None or name in self.referenced_globals:
            return name
        if not isinstance(value, FunctionType | VariantCache):
            self.main_globals[name] = value
        return None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            self.filenames.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle's reducer drops the filename
        if isinstance(value, VariantCache) and _is_pickled_by_value(value.py_func):
            return type(value), (value.py_func, value.options)  # use the same stream, so cycles are memoized
        if isinstance(value, LazyImportType):
            return getitem, ((value.resolve(),), 0)
        if isinstance(value, FunctionType) and value.__annotate__ and _is_pickled_by_value(value):
            value = _copy_with_string_annotations(value)
        return super().reducer_override(value)


class _TokenPickler(_Pickler):
    def reducer_override(self, value: object) -> Any:
        return (str, (compute_fingerprint(value),)) if isinstance(value, CodeType) else super().reducer_override(value)


def _is_pickled_by_value(func: FunctionType) -> bool:
    return func.__module__ == "__main__" or not _find_importable_name(func)


def _copy_with_string_annotations(func: FunctionType) -> FunctionType:
    """Prevent cloudpickle from evaluating the annotations of `func`, which may be valid only for type checkers."""
    clone = FunctionType(
        func.__code__, func.__globals__, None, func.__defaults__, func.__closure__, func.__kwdefaults__
    )
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__dict__"):
        setattr(clone, name, getattr(func, name))
    clone.__annotations__ = get_annotations(func, format=Format.STRING)
    return clone


def _find_importable_name(func: FunctionType) -> str | None:
    """Return the `module:qualname` that resolves to `func` or to a kernel that wraps it, or None."""
    name = f"{func.__module__}:{func.__qualname__}"
    resolved = _try_resolve_name(name) if func.__module__ in sys.modules else None
    return name if _unwrap_kernel(resolved) is func else None


def _unwrap_kernel(value: Any) -> Any:
    return getattr(value, "py_func", value)


def _try_resolve_name(name: str) -> Any:
    try:
        return resolve_name(name)
    except AttributeError, ValueError:
        return None
