"""The documentation matches the code: its examples run, its references resolve, and its listings are complete."""

import argparse
import inspect
import re
import tomllib
from pathlib import Path

import pytest
from support import run_script

import polyopt
from polyopt import errors
from polyopt.api.schedule_methods import ScheduleMethods
from polyopt.cli.main import _create_parser
from polyopt.driver import pipelines
from polyopt.reports.scop_view import ScopView

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"^```output\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"]
INTERNAL_MEMBERS = {"from_origin", "exact_dependences"}
"""Members of public classes that only other modules of polyopt use."""


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_section(page_name, heading):
    """Return the text of the page `page_name` from `heading` to the next heading of the same or a higher level."""
    level = heading.index(" ")
    text = (ROOT / "docs" / page_name).read_text().split(f"\n{heading}\n")[1]
    return re.split(rf"^#{{1,{level}}} ", text, flags=re.MULTILINE)[0]


def list_code_spans(text):
    return re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))


def list_row_keys(text):
    """Return the code spans in the first column of the tables in `text`."""
    return list_code_spans("\n".join(re.findall(r"^\|([^|]*)\|", text, flags=re.MULTILINE)))


def list_anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_public_members(cls):
    return [name for name in vars(cls) if not name.startswith("_") and name not in INTERNAL_MEMBERS]


def format_signature(function):
    """Return `name(parameters)` as the references write it: without `self` and annotations, with double quotes."""
    parameters = inspect.signature(function, annotation_format=inspect.Format.STRING).parameters.values()
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
    return function.__name__ + str(signature).replace("'", '"')


def get_command_parsers():
    (commands,) = (action for action in _create_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return commands.choices


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=get_page_id)
def test_examples_run_and_print_their_output_blocks(page, tmp_path, monkeypatch):
    """The Python blocks of `page` run as one script. `<n>` in an `output` block matches any number."""
    monkeypatch.setenv("MPLBACKEND", "agg")
    printed = run_script(tmp_path, "\n".join(BLOCK.findall(page.read_text())), timeout=300)
    for expected in OUTPUT.findall(page.read_text()):
        assert re.search(re.escape(expected).replace("<n>", r"\d+"), printed), f"{expected}\nis not in\n{printed}"


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_id)
def test_link_targets_and_anchors_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_id)
def test_source_paths_exist(page):
    """A path is relative to the checkout or to `polyopt/`. Paths in shell commands are checked too."""
    text = page.read_text()
    paths = [span for span in list_code_spans(text) if re.fullmatch(r"[\w.]+/[\w./]*", span)]
    paths += re.findall(r"(?<![\w/.-])(?:polyopt|tests|csrc|benchmarks|examples|docs)/[\w./-]*\w", text)
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "polyopt" / path).exists()] == []


def test_command_line_reference_lists_every_command():
    documented = [key.split()[1] for key in list_row_keys((ROOT / "docs/cli.md").read_text()) if "polyopt " in key]
    assert documented == list(get_command_parsers())


@pytest.mark.parametrize("command", get_command_parsers())
def test_command_line_reference_lists_exactly_the_options(command):
    expected = {flag for action in get_command_parsers()[command]._actions for flag in action.option_strings}
    heading = f"## polyopt {command}"
    section = read_section("cli.md", heading) if heading in (ROOT / "docs/cli.md").read_text() else ""
    documented = {re.split("[ =]", span)[0] for span in list_code_spans(section) if re.match(r"--?\w", span)}
    assert documented == expected - {"-h", "--help"}


def test_command_line_reference_lists_every_environment_variable():
    sources = "".join(path.read_text() for path in (*ROOT.glob("polyopt/**/*.py"), *ROOT.glob("csrc/*.c")))
    names = set(re.findall(r'(?:environ\.get\(|environ\[|getenv\(|is_env_flag_set\()"(\w+)"', sources))
    assert {"CC", "POLYOPT_DEBUG"} <= names
    section = read_section("cli.md", "## Environment variables")
    assert names - {span.split("=")[0] for span in list_code_spans(section)} == {"PATH"}


@pytest.mark.parametrize("name", polyopt.__all__)
def test_api_reference_describes_every_public_name(name):
    value, spans = getattr(polyopt, name), list_code_spans((ROOT / "docs/api.md").read_text())
    assert name in spans
    assert inspect.isclass(value) or format_signature(value) in spans


@pytest.mark.parametrize(
    ("cls", "page_name", "heading"),
    [
        (polyopt.Kernel, "api.md", "## Kernel"),
        (polyopt.Program, "api.md", "## Program"),
        (ScheduleMethods, "scheduling-reference.md", "## Primitives"),
        (ScopView, "scheduling-reference.md", "## Scops"),
    ],
)
def test_references_list_every_member_with_its_signature(cls, page_name, heading):
    members = {name: getattr(cls, name) for name in list_public_members(cls)}
    expected = {format_signature(member) if inspect.isfunction(member) else name for name, member in members.items()}
    documented = list_row_keys(read_section(page_name, heading))
    assert expected - set(documented) - {"optimize()"} == set()  # a member of `Program`, listed with the primitives


def test_api_reference_lists_the_fields_of_exceptions():
    records = errors.Location, errors.UnsupportedConstruct, errors.StatementInstance, errors.DependenceConflict
    documented = list_code_spans(read_section("api.md", "## Exceptions"))
    assert [field for record in records for field in record._fields if field not in documented] == []


@pytest.mark.parametrize(
    ("heading", "passes"),
    [
        ("### C regions", pipelines.C_REGION),
        ("### All targets", pipelines.COMMON),
        ("### CPU", pipelines.CPU[len(pipelines.COMMON) :]),
        ("### GPU", pipelines.GPU[len(pipelines.COMMON) :]),
    ],
    ids=["C_REGION", "COMMON", "CPU", "GPU"],
)
def test_architecture_lists_exactly_the_passes_in_order(heading, passes):
    assert list_row_keys(read_section("architecture.md", heading)) == [pass_.name for pass_ in passes]


def test_architecture_lists_exactly_the_packages_in_import_order():
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    packages = [f"{name}/" for name in re.findall(r"\w+", " ".join(layers)) if (ROOT / "polyopt" / name).is_dir()]
    assert list_row_keys(read_section("architecture.md", "## Packages")) == packages
