"""Locating and parsing the source of a function."""

import ast
import importlib.util
import linecache

import pytest

from polyopt import UnsupportedError
from polyopt.frontend.python.source import load_source
from polyopt.support.source_text import register_source_text


def import_file(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def get_last_statement(func):
    return ast.unparse(load_source(func).tree.body[-1])


def test_lambdas_on_one_line_are_distinguished():
    first, second, nested = (lambda x: x + 1), (lambda x: x + 2), (lambda k: lambda x: x * k)(3)
    assert list(map(get_last_statement, (first, second, nested))) == ["return x + 1", "return x + 2", "return x * k"]


def test_private_names_are_mangled():
    class Grid:
        def step(self):
            return self.__spacing

    assert get_last_statement(Grid.step) == "return self._Grid__spacing"


def test_source_is_loaded_after_pytest_rewrites_asserts():
    def checked(x):
        assert x > 0.5, "too small"

    assert get_last_statement(checked) == "assert x > 0.5, 'too small'"


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfimport math\r\ndef f(\xce\x94):\r\n\treturn math.sin(\xce\x94)",
        b"# coding: latin-1\nimport math\n\x0c\nif True:\n  def f(x):\n    '''\xe9\n'''\n    return math.sin(x)\n",
    ],
)
def test_source_loads_with_any_encoding_and_line_ending(tmp_path, content):
    (tmp_path / "saved.py").write_bytes(content)
    assert get_last_statement(import_file(tmp_path / "saved.py").f).startswith("return math.sin(")


def test_an_edited_file_is_never_compiled_by_mistake(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def f(x):\n    return x * 0.0\ndef g(x):\n    return x + 1\n")
    module = import_file(path)
    path.write_text("# moved\n\ndef f(x):\n    return x * -0.0\ndef g(x):\n    return x + 1\n")
    linecache.checkcache()
    assert get_last_statement(module.g) == "return x + 1"
    with pytest.raises(UnsupportedError, match="no longer the code that was imported"):
        load_source(module.f)


def test_source_of_a_cell_compiled_per_statement_is_loaded():
    text = "import math\ndef f(x):\n    return math.sin(x)\n"
    file, scope = register_source_text(text), {}
    for stmt in ast.parse(text).body:
        exec(compile(ast.Module([stmt], []), file, "exec"), scope)
    assert get_last_statement(scope["f"]) == "return math.sin(x)"


def test_missing_source_error_lists_the_alternatives():
    with pytest.raises(UnsupportedError, match="(?s)no source text.*from_source.*polyopt repl"):
        load_source(eval("lambda x: x"))
