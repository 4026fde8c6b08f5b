"""Find the syntax tree of a function, and verify that it matches the code that Python would run.

A file may be edited after import, and one line may contain several lambdas. Therefore each definition with the
function's name is compiled, and the one whose bytecode equals the function's is selected.
"""

import __future__

import ast
import copy
import inspect
import linecache
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CodeType, FunctionType
from weakref import finalize

from polyopt.errors import Location, UnsupportedConstruct, UnsupportedError
from polyopt.runtime.code_fingerprint import get_code_fingerprint
from polyopt.support.compile_lock import compile_lock

MAX_NODES = 100_000
MAX_DEPTH = 600
TEXT_VARIABLE = "__polyopt_source__"
"""The global variable that holds the source text of a function that was rebuilt from a snapshot."""

_Definition = ast.FunctionDef | ast.Lambda
_NAME_FIELDS: dict[type, str] = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}


@dataclass(frozen=True)
class FunctionSource:
    """The syntax tree of a function, and the file that defines it."""

    tree: ast.FunctionDef
    """A copy that the caller may modify, with the file's line numbers. A lambda becomes a `def` with one `return`."""
    file: str
    text: str
    """The whole file or cell, so that `ast.get_source_segment(text, node)` works."""


_SOURCE_BY_CODE_ID: dict[int, FunctionSource] = {}
"""The source of each code object from `compile_source`, by its `id`."""


@compile_lock
def load_source(func: Callable[..., object]) -> FunctionSource:
    """Return the source of the plain Python function `func`. Raise `UnsupportedError` if no source matches its code."""
    if not isinstance(func, FunctionType):
        raise UnsupportedError(
            UnsupportedConstruct(Location(), f"{func!r}, which is not a Python function", "wrap it in a def")
        )
    if defined := _SOURCE_BY_CODE_ID.get(id(func.__code__)):
        return replace(defined, tree=copy.deepcopy(defined.tree))
    code = func.__code__
    location = Location(code.co_filename, code.co_firstlineno)
    if is_resumable(code):
        raise UnsupportedError(
            UnsupportedConstruct(location, f"the generator or coroutine {code.co_name}", "return an array instead")
        )
    problem = "Python kept no source text for it"
    advice = "define it in a file or a notebook, pass its text to polyopt.from_source, or type it into `polyopt repl`"
    for text in filter(None, _iterate_source_texts(func)):
        if node := _find_definition(func, text):
            return FunctionSource(_to_function_def(node), code.co_filename, text)
        problem = "its source text is no longer the code that was imported"
        advice = "import the edited file again (importlib.reload), or restart Python"
    raise UnsupportedError(UnsupportedConstruct(location, f"{code.co_name}: {problem}", advice))


def is_resumable(code: CodeType) -> bool:
    """Return whether a call of `code` returns a generator or a coroutine."""
    return bool(code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def compile_source(source: FunctionSource, template_code: CodeType, *variable_names: str) -> CodeType:
    """Return a code object for which `load_source` returns `source`.

    Its free variables may be those of `template_code`, and `variable_names`.
    """
    code = _compile_definition(
        source.tree, template_code, tuple(dict.fromkeys((*template_code.co_freevars, *variable_names))), ()
    )
    code = code.replace(co_qualname=template_code.co_qualname)
    _SOURCE_BY_CODE_ID[id(code)] = source
    finalize(code, _SOURCE_BY_CODE_ID.pop, id(code))
    return code


def _iterate_source_texts(func: FunctionType) -> Iterator[str]:
    """Yield the candidate source texts of `func`: the cached ones first, then the current contents of its file."""
    yield func.__globals__.get(TEXT_VARIABLE, "")
    yield "".join(linecache.getlines(func.__code__.co_filename, func.__globals__))
    with suppress(OSError):
        yield "".join(inspect.findsource(func)[0])
    if func.__code__.co_filename.startswith("<timed"):  # IPython's %%time keeps its cell only in the history
        cells = reversed(sys.modules["IPython"].get_ipython().history_manager.input_hist_raw)
        yield from (cell.partition("\n")[2] for cell in cells if cell.startswith("%%time"))


def _find_definition(func: FunctionType, text: str) -> _Definition | None:
    """Return the definition in `text` that compiles to the bytecode of `func`, or None."""
    code = func.__code__
    definitions, imported = _index_definitions(text)
    for candidate in sorted(definitions.get(code.co_name, ()), key=lambda node: abs(node.lineno - code.co_firstlineno)):
        _check_size(candidate, code.co_filename)
        node = _mangle_private_names(copy.deepcopy(candidate), func.__qualname__)
        # Calls on a module that the same file imports compile differently, and consoles compile statements one by one.
        for names in (imported, ()):
            with suppress(SyntaxError):
                if _is_same_code(code, _compile_definition(node, code, code.co_freevars, names)):
                    return node
    return None


def _check_size(node: _Definition, file: str) -> None:
    level: list[ast.AST] = [node]
    count = depth = 0
    while level := [child for parent in level for child in ast.iter_child_nodes(parent)]:
        count, depth = count + len(level), depth + 1
        if count > MAX_NODES or depth > MAX_DEPTH:
            description = (
                f"of more than {MAX_NODES} syntax nodes" if count > MAX_NODES else f"nested over {MAX_DEPTH} deep"
            )
            advice = "write its repeated parts as loops over arrays, or split it"
            raise UnsupportedError(
                UnsupportedConstruct(Location(file, node.lineno), f"a function {description}", advice)
            )


def _mangle_private_names(node: _Definition, qualname: str) -> _Definition:
    """Apply Python's name mangling inside a class to `node`: `self.__x` becomes `self._Class__x`."""
    classes = re.findall(r"(\w+)\.(?!<locals>)", qualname)
    prefix = classes[-1].lstrip("_") if classes else ""
    for inner in ast.walk(node) if prefix else ():
        field = _NAME_FIELDS.get(type(inner))
        if field and (name := getattr(inner, field)).startswith("__") and not name.endswith("__"):
            setattr(inner, field, f"_{prefix}{name}")
    return node


@lru_cache(maxsize=16)
def _index_definitions(text: str) -> tuple[dict[str, list[_Definition]], tuple[str, ...]]:
    """Return the function definitions in `text` by name, and the names that it imports at module level."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
    except SyntaxError, ValueError:
        return {}, ()
    definitions: dict[str, list[_Definition]] = {}
    for node in ast.walk(module):
        if isinstance(node, _Definition):
            definitions.setdefault(getattr(node, "name", "<lambda>"), []).append(node)
    return definitions, tuple(_iterate_imported_names(module))


def _iterate_imported_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.alias) and node.name != "*":
        yield node.asname or node.name.partition(".")[0]
    elif not isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from _iterate_imported_names(child)


def _compile_definition(
    node: _Definition, template_code: CodeType, free_variables: tuple[str, ...], imported: tuple[str, ...]
) -> CodeType:
    """Compile `node` as part of the file of `template_code`, in an enclosing scope that defines `free_variables`."""
    name = getattr(node, "name", "<lambda>")
    lines = [f"import {module}" for module in imported]
    declaration = "pass" if name in (*free_variables, "<lambda>") else f"global {name}"
    lines.append(f"def _scope_({', '.join(free_variables)}): {declaration}")
    module = ast.parse("\n".join(lines))
    scope = module.body[-1]
    assert isinstance(scope, ast.FunctionDef)
    scope.body.append(node if isinstance(node, ast.FunctionDef) else ast.copy_location(ast.Expr(node), node))
    flags = template_code.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code: CodeType = compile(module, template_code.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name != name:  # descend through `_scope_` and the scope of any type parameters
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code


def _is_same_code(loaded_code: CodeType, source_code: CodeType) -> bool:
    if "@pytest_ar" in loaded_code.co_names:  # pytest's assertion rewriting only adds names and constants
        return _collect_names_and_floats(source_code) <= _collect_names_and_floats(loaded_code) | {"AssertionError"}
    return get_code_fingerprint(loaded_code) == get_code_fingerprint(source_code)


def _collect_names_and_floats(code: CodeType) -> set[object]:
    return {*code.co_names, *code.co_varnames, *(c for c in code.co_consts if isinstance(c, float))}


def _to_function_def(node: _Definition) -> ast.FunctionDef:
    if isinstance(node, ast.FunctionDef):
        return node
    tree = ast.parse("def anonymous(): pass").body[0]
    assert isinstance(tree, ast.FunctionDef)
    tree.args, tree.body = node.args, [ast.copy_location(ast.Return(node.body), node.body)]
    return ast.copy_location(tree, node)
