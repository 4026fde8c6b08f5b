"""Identifiers use technical terms, and functions are named with a verb and a noun."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAX_ONE_WORD_FRACTION = 0.15
REPLACEMENT_BY_BANNED_WORD = {
    "eventually": "wait_until",
    "folder": "directory",
    "folders": "directories",
    "found": "match, result",
    "got": "actual",
    "made": "created, result",
    "own": "local, direct",
    "patience": "timeout",
    "place": "index, location",
    "places": "indices, locations",
    "stuff": "the name of the value",
    "thing": "the name of the value",
    "want": "expected",
    "wanted": "expected",
}


@cache
def parse_directory(directory):
    return {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in (ROOT / directory).rglob("*.py")}


def split_words(identifier):
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", identifier)]


def find_banned_words(identifier):
    """Return the banned words in `identifier`. "In place" is a technical term."""
    words = split_words(identifier)
    pairs = zip(["", *words], words, strict=False)
    return [
        word for previous, word in pairs if word in REPLACEMENT_BY_BANNED_WORD and (previous, word) != ("in", "place")
    ]


def iterate_defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()) | ast.arg(name):
                yield name
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.MatchAs(_, str(name)) | ast.alias(_, str(name)):
                yield name


@pytest.mark.parametrize("directory", ["polyopt", "tests", "benchmarks", "examples"])
def test_no_identifier_contains_a_banned_word(directory):
    violations = [
        f"{path}: {name}: replace {word!r} with {REPLACEMENT_BY_BANNED_WORD[word]}"
        for path, tree in parse_directory(directory).items()
        for name in sorted({path.stem, *iterate_defined_names(tree)})
        for word in find_banned_words(name)
    ]
    assert not violations, "\n".join(violations)


@pytest.mark.parametrize(
    ("identifier", "expected"),
    [("output_folder", ["folder"]), ("_OwnPlace", ["own", "place"]), ("update_in_place", []), ("replace_owner", [])],
)
def test_banned_words_match_whole_words(identifier, expected):
    assert find_banned_words(identifier) == expected


def test_few_plain_functions_have_one_word_names():
    """Dunder methods and decorated functions, such as properties and NumPy's names, follow other conventions."""
    names = [
        node.name
        for tree in parse_directory("polyopt").values()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.name.endswith("__")
    ]
    one_word_names = [name for name in names if len(split_words(name)) == 1]
    assert len(one_word_names) <= MAX_ONE_WORD_FRACTION * len(names), one_word_names
