"""Call a function of a rewritten C file from Python, with NumPy arrays for its pointers."""

import inspect
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray  # noqa: TID251
from pycparser import c_ast
from pycparser.c_generator import CGenerator

from polyopt._abi import ffi
from polyopt.emit.c.prelude import get_definition
from polyopt.errors import Error
from polyopt.frontend.c import Region, find_region_site
from polyopt.frontend.c.name_resolution import NameResolver
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.parse.preprocess import run_preprocessor
from polyopt.frontend.c.parse.source_ranges import decode_source
from polyopt.frontend.c.types import Array, CType, Pointer, Scalar
from polyopt.ir import Assign, Var
from polyopt.ir.evaluate import Number, evaluate_expr
from polyopt.polyhedral.name_resolution import to_isl_identifier
from polyopt.runtime import loader
from polyopt.support.unpatched_modules import np
from polyopt.toolchain import compile_c

_DEAD_STRIP_FLAGS = (
    "-fvisibility=hidden",
    *(["-Wl,-dead_strip"] if sys.platform == "darwin" else ["-ffunction-sections", "-Wl,--gc-sections"]),
)


class ForeignFunction:
    """The C function that encloses a region. Arrays must be C-contiguous, with exactly the declared element type."""

    def __init__(self, region: Region, text: bytes, cflags: Sequence[str]) -> None:
        site = find_region_site(region.file, region.marked_region)
        resolver = NameResolver(region.file, site, lambda _: None, lambda _: None)
        function_type = site.function.decl.type
        nodes = {node.name: node for node in function_type.args or () if isinstance(node, c_ast.Decl)}
        self.__name__, self._region, self._modified_parameters = region.function.name, region, site.modified_before
        self._parameter_types = {name: resolver.resolve_external_type(node.type) for name, node in nodes.items()}
        self._const_parameters = {name for name, node in nodes.items() if _is_pointer_to_const(node)}
        self._result_type = resolver.resolve_external_type(function_type.type)
        for name, ctype in self._parameter_types.items():
            if not isinstance(_get_element_type(ctype), Scalar):
                raise Error(f"cannot call {self.__name__} from Python: `{name}` is not a scalar or an array of scalars")
        self._sizes = {
            var: text
            for var, text in region.interface.arguments.items()
            if (used := set(re.findall(r"[A-Za-z_]\w*", text)) - {"sizeof"}) <= nodes.keys() - self._modified_parameters
            and (text in used or text.startswith("sizeof"))
        }
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(to_isl_identifier(name), inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in nodes]
        )
        self._library = loader.load_library(
            compile_c.build_library(self._build_source(text, cflags, nodes.values()), _DEAD_STRIP_FLAGS)
        )

    def _build_source(self, text: bytes, cflags: Sequence[str], parameters: Iterable[c_ast.Decl]) -> str:
        """Return `text` plus an entry point, preprocessed so that editing a header changes the cache key."""
        slots = enumerate(self._parameter_types.values(), 2)
        arguments = [
            f"*({t.type_name} *)po_addresses[{k}]" if isinstance(t, Scalar) else f"po_addresses[{k}]" for k, t in slots
        ]
        store = f"*({self._result_type.type_name} *)po_addresses[0] = " if isinstance(self._result_type, Scalar) else ""
        entry = get_definition(
            "ffi_entry",
            SIZE_PARAMETERS=", ".join(["long long *po_sizes", *map(CGenerator().visit, parameters)]),
            SIZE_ASSIGNMENTS=" ".join(f"po_sizes[{k}] = {size};" for k, size in enumerate(self._sizes.values())),
            SIZE_ARGUMENTS=", ".join(["po_addresses[1]", *arguments]),
            FUNCTION_CALL=f"{store}{self.__name__}({', '.join(arguments)})",
        )
        file = replace(self._region.file.source, text=f"{decode_source(text)}\n{entry}\n")
        expanded = run_preprocessor(file, [], [*compile_c.get_toolchain().flags, *cflags])
        code = re.sub(r"^#(define|undef) .*", "", expanded, flags=re.MULTILINE)
        return re.sub("[\udc80-\udcff]", lambda byte: f"\\{ord(byte[0]) & 255:03o}", code)

    def __repr__(self) -> str:
        return f"<polyopt C function {self.__name__}{self.__signature__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound_arguments = zip(
            self._parameter_types, self.__signature__.bind(*args, **kwargs).arguments.values(), strict=True
        )
        values = {name: self._convert_argument(name, value) for name, value in bound_arguments}
        self._check_sizes(values)
        result = np.zeros((), self._result_type.type.dtype if isinstance(self._result_type, Scalar) else np.int8)
        self._call_entry(result.ctypes.data, 0, values)
        return result.item() if isinstance(self._result_type, Scalar) else None

    def _call_entry(self, result_address: int, sizes_address: int, values: Mapping[str, NDArray[Any]]) -> None:
        """Call the function with `values`. If `sizes_address` is nonzero, only store the evaluated sizes there."""
        addresses = np.array(
            [result_address, sizes_address, *(value.ctypes.data for value in values.values())], np.uintp
        )
        assert self._library
        self._library.polyopt_run(ffi.cast("void *", addresses.ctypes.data))

    def _convert_argument(self, name: str, value: Any) -> NDArray[Any]:
        element = _get_element_type(self._parameter_types[name])
        assert isinstance(element, Scalar)
        dtype = element.type.dtype
        if element is self._parameter_types[name]:
            if np.ndim(value) or np.asarray(value).dtype.kind not in ("biuf" if element.type.is_float else "biu"):
                raise TypeError(f"{name} must be a number that fits {element.type_name}, not {value!r}")
            return np.array(np.asarray(value).item(), dtype)
        if not (
            isinstance(value, np.ndarray) and value.dtype == dtype and value.flags.c_contiguous and value.flags.aligned
        ):
            raise TypeError(f"{name} must be a C-contiguous array of {dtype}")
        if not value.flags.writeable and name not in self._const_parameters:
            raise ValueError(f"{name} is read-only, but not const in C")
        return value

    def _check_sizes(self, values: Mapping[str, NDArray[Any]]) -> None:
        """Check array sizes where `values` determine the region's footprint. Other accesses are unchecked, as in C."""
        interface, footprint = self._region.interface, self._region.footprint
        scalar_values: dict[Var, Number] = {
            var: interface.likely_values[var] for var in interface.constants & interface.likely_values.keys()
        }
        sizes = np.zeros(len(self._sizes) + 1, np.longlong)
        self._call_entry(0, sizes.ctypes.data, values)
        scalar_values |= zip(self._sizes, sizes.tolist(), strict=False)
        for stmt in footprint.setup:
            if isinstance(stmt, Assign) and isinstance(stmt.target, Var):
                scalar_values |= (
                    {stmt.target: value} if (value := evaluate_expr(stmt.value, scalar_values)) is not None else {}
                )
        for buffer, storage in self._region.arrays.items():
            name = storage.origin.text
            if name not in values or name in self._modified_parameters:
                continue
            array, row_shape = values[name], [evaluate_expr(size, scalar_values) for size in buffer.shape[1:]]
            has_rows = isinstance(getattr(self._parameter_types[name], "element", None), Array)
            if has_rows and array.ndim > 1 and None not in row_shape and list(array.shape[1:]) != row_shape:
                raise ValueError(f"{name} must have rows of shape {tuple(row_shape)}, not {array.shape[1:]}")
            bounds = [
                evaluate_expr(bound + storage.offset, scalar_values)
                for bound in footprint.offset_bounds.get(buffer, ())
            ]
            first, last = bounds or [None, None]
            if first is not None and last is not None and first <= last and last >= array.size:
                raise ValueError(f"{name} has {array.size} elements, but {self.__name__} needs {last + 1}")


def _get_element_type(ctype: CType) -> CType:
    """Return `ctype` without its outer pointer and array dimensions."""
    ctype = ctype.element if isinstance(ctype, Pointer) else ctype
    while isinstance(ctype, Array):
        ctype = ctype.element
    return ctype


def _is_pointer_to_const(node: c_ast.Decl) -> bool:
    return any(isinstance(part, c_ast.TypeDecl) and "const" in part.quals for part in ast_queries.walk_nodes(node.type))
