"""Properties of polyopt's module graph that the layer contract in pyproject.toml does not cover."""

import ast
import graphlib
import re
from pathlib import Path

import grimp
import pytest

import polyopt

IMPORT_FUNCTIONS = {"import_module", "__import__", "resolve_name"}


def find_cycle(package):
    """Return an import cycle in `package`, or None. Lazy, function-level and `TYPE_CHECKING` imports count."""
    graph = grimp.build_graph(package, cache_dir=None)
    dependencies = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(dependencies).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def find_string_imports(source):
    """Return the line numbers in `source` of the calls that import a module of polyopt by a string."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).rpartition(".")[2] in IMPORT_FUNCTIONS
        and re.search(r"""['"](polyopt\b|\.)|__name__|__package__""", ast.unparse(node))
    ]


def test_module_graph_is_acyclic():
    assert find_cycle("polyopt") is None


@pytest.mark.parametrize(
    "template",
    ["lazy from {} import first", "def load():\n    from {} import first", "if TYPE_CHECKING:\n    import {}.first"],
)
def test_cycle_through_deferred_import_is_detected(tmp_path, monkeypatch, template):
    package = tmp_path / "cyclic_package"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("import cyclic_package.second")
    (package / "second.py").write_text(template.format(package.name))
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_cycle(package.name)) == {"cyclic_package.first", "cyclic_package.second"}


def test_no_module_is_imported_by_string():
    paths = Path(polyopt.__file__).parent.rglob("*.py")
    sources = {path: path.read_text() for path in paths}
    violations = [
        f"{path}:{line}"
        for path, source in sources.items()
        if any(name in source for name in IMPORT_FUNCTIONS)
        for line in find_string_imports(source)
    ]
    assert not violations


def test_string_import_is_detected():
    source = 'import_module("islpy")\nimportlib.import_module(f"polyopt.{name}")\nimport_module(".ir", package)'
    assert find_string_imports(source) == [2, 3]
