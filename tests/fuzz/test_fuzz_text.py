"""Arbitrary text in a type string or a C file gives either a result or a clear error."""

import re
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import polyopt
from fuzz.compare_c import translate_to_c
from fuzz.programs import generate_program
from polyopt.aot.rewrite import rewrite_file
from polyopt.driver.c_files import read_c_file
from polyopt.frontend.c.parse.source_ranges import SourceFile
from polyopt.frontend.python import lower_for_types
from polyopt.ir.verifier import verify_function
from polyopt.target.cpu import Machine


def create_settings(example_count):
    return settings(max_examples=example_count, derandomize=True, deadline=None, suppress_health_check=HealthCheck)


NAMES = st.sampled_from(["f64", "f32", "i8", "u64", "c128", "bool", "int", "float64", "f16", "F64", ""])
AXES = st.sampled_from(
    ["N", "M", "a", "int", "3", "0", "007", "-1", "N+1", "9" * 30, "9" * 5000, "²", "é", "ª", " ", ""]
)
TYPES = st.one_of(
    st.text(max_size=12),
    st.lists(NAMES | AXES | st.sampled_from("[],\n\0:*"), max_size=8).map("".join),
    st.builds(lambda name, axes: f"{name}[{','.join(axes)}]", NAMES, st.lists(AXES, max_size=3)),
    st.builds(lambda name, rank: f"{name}[{','.join('N' * rank)}]", NAMES, st.sampled_from([1, 2, 64, 65, 2000])),
)


def first_of(a, b):
    return a


@create_settings(300)
@given(TYPES, TYPES | st.just("f64[N]"))
def test_type_strings_lower_or_raise_a_clear_error(first, second):
    try:
        verify_function(lower_for_types(first_of, [first, second]).function)
    except ValueError as error:
        assert repr(first) in str(error) or repr(second) in str(error)


C_FRAGMENTS = st.sampled_from([
    "\n#pragma scop\n", "\n#pragma endscop\n", "\n  #  pragma \\\n scop // x\n", '_Pragma("scop")', "\n#if 0\n",
    "\n#else\n", "\n#endif\n", "\n#define n 3\n", "\n#line 900\n", "/*", "*/", "//", '"', "'", "\\\n", "\\", *"{}()[];",
    "\r\n", "\r", "\f", "\0", "\ufeff", "é", "\udcff", "for", "if (n)", "else", "do", "int ", "kernel(", "return;",
    "goto out;", "out:", "case 1:", "static ", "typedef ", "<%", "??/", "0x", "1e", "*", "&", ",", "",
])  # fmt: skip


@st.composite
def generate_corrupted_files(draw):
    """Return a valid C file with a few tokens inserted, replaced or deleted, or truncated."""
    tokens = re.findall(r"#.*|\w+|\s+|.", translate_to_c(generate_program(draw(st.integers(0, 20)), c_compatible=True)))
    for _ in range(draw(st.integers(1, 3))):
        index = draw(st.randoms(use_true_random=True)).randrange(len(tokens) + 1)
        tokens[index : index + draw(st.sampled_from([0, 0, 0, 1, 1, 5, 10**6]))] = [draw(C_FRAGMENTS)]
    return "".join(tokens).encode(errors="surrogateescape")


def run_on_file(content, action):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "input.c")
        path.write_bytes(content)
        try:
            action(path)
        except polyopt.Error as error:
            assert "input.c" in str(error)


@create_settings(300)
@given(
    generate_corrupted_files()
    | st.binary(max_size=40)
    | st.lists(C_FRAGMENTS).map(lambda p: "".join(p).encode(errors="surrogateescape"))
)
def test_region_spans_stay_inside_the_file(content):
    def check_spans(path):
        source = SourceFile.from_path(path)
        for span in (
            *(span for loops in source.find_loop_spans("kernel") for span in loops),
            *source.find_pragma_spans(),
        ):
            assert 0 <= span.start <= span.first <= span.last <= span.end <= len(source.text)

    run_on_file(content, check_spans)


@create_settings(60)
@given(generate_corrupted_files(), st.sampled_from([None, "kernel"]))
def test_regions_translate_or_raise_a_clear_error(content, function):
    def translate_file(path):
        if regions := read_c_file(path, function=function).regions:
            rewrite_file.splice_regions([(region, region.function) for region in regions], Machine())

    run_on_file(content, translate_file)
