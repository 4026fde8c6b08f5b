"""Types, attributes and pragmas that change what C code means: translated faithfully, or rejected with a reason."""

import re

import pytest
from support.c_programs import WARNINGS, build_and_run, rewrite_with_fallback_markers, run_checked_command

from polyopt.cli.main import main
from polyopt.driver.c_files import read_c_file
from polyopt.frontend.c import translate
from polyopt.ir.traversal import collect_calls

TEMPLATE = """\
#include <limits.h>
#include <stdio.h>
{declarations}
void fill(int n, double *a) {{
    {before}
#pragma scop
    {loop_pragma}
    for (int i = 0; i < n; i++) {{ {body} }}
#pragma endscop
    {after}
}}
int main(void) {{ double a[4] = {{0}}; fill(4, a); for (int i = 0; i < 4; i++) printf("%.0f ", a[i]); return 0; }}
"""
C23 = "-std=gnu2x"


def write_program(directory, body="a[i] = i;", declarations="", before="", loop_pragma="", after=""):
    path = directory / "input.c"
    parts = {"declarations": declarations, "before": before, "loop_pragma": loop_pragma, "after": after}
    path.write_text(TEMPLATE.format(body=body, **parts))
    return path


def assert_optimized_code_agrees(path, *flags, options=()):
    output = rewrite_with_fallback_markers(path, path.parent, f"--cflags={' '.join(flags)}", *options)
    assert build_and_run(output, path.parent, *flags) == build_and_run(path, path.parent, *flags)


@pytest.mark.parametrize(
    ("declarations", "body"),
    [
        ("enum e { NONE = ~0, A = 1 };", "enum e t = NONE; a[i] = t;"),
        ("enum e { A = 4 - 1 };", "enum e t = A; a[i] = t - 5;"),
        ("typedef enum { A = 2, B = A - 3, C } e;", "e t = (e)i; a[i] = t - 5;"),
        ("enum __attribute__((packed)) e { A };", "enum e t = (enum e)(i + 254); a[i] = t;"),
        ("typedef enum { A = -200 } __attribute__((__packed__)) e;", "e t = (e)(i + 32766); a[i] = t;"),
        ("enum e { A = 1L << 40 };", "enum e t = (enum e)-1; a[i] = t >> (40 + i);"),
    ],
)
def test_enum_underlying_types_match_c_compiler(declarations, body, tmp_path):
    assert_optimized_code_agrees(write_program(tmp_path, body, declarations))


@pytest.mark.parametrize(
    ("declarations", "body", "flag"),
    [
        ("", "char t = (char)(i + 126); a[i] = t;", "-funsigned-char"),
        ("static char text[4] = {1, (char)200};", "a[i] = text[i];", "-funsigned-char"),
        ("", "a[i] = CHAR_MAX + i;", "-funsigned-char"),
        ("enum e { A };", "enum e t = (enum e)(i + 254); a[i] = t;", "-fshort-enums"),
        ("typedef struct { REAL x; } point;", "point p = {16777217 + i}; a[i] = p.x;", "-DREAL=float"),
        ("struct point { REAL x; };", "struct point p = {16777217 + i}; a[i] = p.x;", "-DREAL=float"),
        ("typedef REAL pair[2];", "pair p = {16777217 + i}; a[i] = p[0];", "-DREAL=float"),
    ],
)
def test_original_runs_when_built_with_other_types(declarations, body, flag, tmp_path):
    path = write_program(tmp_path, body, f"#ifndef REAL\n#define REAL double\n#endif\n{declarations}")
    output = rewrite_with_fallback_markers(path, tmp_path, "--cflags=-fsigned-char")
    default_result, other_result = build_and_run(path, tmp_path, "-fsigned-char"), build_and_run(path, tmp_path, flag)
    assert default_result != other_result
    assert build_and_run(output, tmp_path, "-fsigned-char", *WARNINGS) == default_result
    assert build_and_run(output, tmp_path, flag, *WARNINGS) == f"original\n{other_result}"


def test_unsigned_char_flag_is_honored(tmp_path):
    assert_optimized_code_agrees(write_program(tmp_path, "char t = (char)(i + 126); a[i] = t;"), "-funsigned-char")


@pytest.mark.parametrize(
    "declaration",
    [
        "struct __attribute__((packed)) record { char tag; double x[4]; };",
        "#pragma pack(push, 1)\nstruct record { char tag; double x[4]; };\n#pragma pack(pop)",
        "typedef double unaligned __attribute__((aligned(1))); struct record { char tag; unaligned x[4]; };",
    ],
)
def test_misaligned_arrays_run_the_original(declaration, tmp_path):
    variable = "static struct record r __attribute__((aligned(8))) = {0, {1, 2, 3, 4}};"
    output = rewrite_with_fallback_markers(
        write_program(tmp_path, "a[i] = r.x[i];", f"{declaration}\n{variable}"), tmp_path
    )
    assert build_and_run(output, tmp_path, "-fsanitize=alignment", "-fno-sanitize-recover") == "original\n1 2 3 4 "


def test_harmless_attributes_and_cleanup_outside_region_are_accepted(tmp_path):
    declarations = """
        typedef int bytes __attribute__((vector_size(16)));
        static double weights[4] __attribute__((aligned(64))) = {1, 2, 3, 4};
        __attribute__((always_inline)) static inline double twice(double x) { return 2 * x; }
        static void show(double *value) { printf("%.0f ", *value); }
    """
    before = "bytes unrelated; double total __attribute__((cleanup(show))) = 0;"
    body = "double t [[maybe_unused]] = twice(weights[i]); [[gnu::unused]] int u; a[i] = t; total += t;"
    assert_optimized_code_agrees(write_program(tmp_path, body, declarations, before), C23)


def test_bool_is_supported_before_and_in_c23(tmp_path):
    body = "bool odd = i % 2 ? true : false; a[i] = odd + (bool)i;"
    assert_optimized_code_agrees(write_program(tmp_path, body, "#include <stdbool.h>"))
    assert_optimized_code_agrees(write_program(tmp_path, body + " a[i] += 1'000;", "#include <stdbool.h>"), C23)


def test_in_place_conversion_runs_the_original(tmp_path):
    path = tmp_path / "input.c"
    path.write_text("""
        #include <stdio.h>
        #include <stdlib.h>
        void widen(int n, const float *source, double *target) {
            for (int i = n - 1; i >= 0; i--) target[i] = source[i];
        }
        int main(void) {
            float *data = malloc(100 * sizeof(double));
            for (int i = 0; i < 100; i++) data[i] = i;
            widen(100, data, (double *)data);
            printf("%.0f", ((double *)data)[51]);
        }
    """)
    assert build_and_run(rewrite_with_fallback_markers(path, tmp_path, "--function=widen"), tmp_path) == "original\n51"


RELEASE = "static void release(int *p) { *p = 0; }"
ERRNO = "#include <errno.h>\n#include <math.h>"
REJECTED = [
    ("`cleanup`", {"declarations": RELEASE, "body": "int t __attribute__((cleanup(release))) = i; a[i] = t;"}),
    ("`cleanup`", {"declarations": RELEASE, "body": "[[gnu::cleanup(release)]] int t = i; a[i] = t;"}),
    ("mode", {"body": "int t __attribute__((__mode__(__QI__))) = i + 126; a[i] = t;"}),
    ("mode", {"declarations": "typedef int __attribute__((unused, mode(QI))) tiny;", "body": "a[i] = (tiny)i;"}),
    ("mode", {"body": "int t [[gnu::mode(QI)]] = i;"}),
    ("vector_size", {"declarations": "typedef int v __attribute__((vector_size(16)));", "body": "v t; a[i] = 1;"}),
    ("may_alias", {"declarations": "typedef int __attribute__((may_alias)) word; word *w;", "body": "a[i] = w[i];"}),
    (
        "scalar_storage_order",
        {"declarations": 'struct { int x; } __attribute__((scalar_storage_order("big-endian"))) s;', "body": "s.x++;"},
    ),
    ("scalar_storage_order", {"declarations": "#pragma scalar_storage_order big-endian"}),
    ("`alias`", {"declarations": 'int x[9]; extern int y[9] __attribute__((alias("x")));', "body": "x[i + 1] = y[i];"}),
    (
        "`weak`",
        {"declarations": "int f(int) __attribute__((weak)); int f(int i) { return i; }", "body": "a[i] = f(i);"},
    ),
    ("`weak`", {"declarations": "#pragma weak f\nint f(int i) { return i; }", "body": "a[i] = f(i);"}),
    ("bit-field", {"declarations": "struct s { int x : 3; };", "body": "struct s t = {i}; a[i] = t.x;"}),
    ("bit-field", {"declarations": "struct { int x : 3; } s[4];", "body": "s[i].x = i;"}),
    ("volatile", {"body": "__volatile int t = i; a[i] = t;"}),
    ("atomic", {"declarations": "_Atomic(int) count;", "body": "count++;"}),
    ("atomic", {"declarations": "typedef _Atomic int counter; counter counts[4];", "body": "counts[i]++;"}),
    ("compiler extension", {"body": "auto t = 1.5 * i; a[i] = t;"}),
    ("non-standard C extension", {"body": 'if (i) __asm__ volatile("nop");'}),
    ("not defined before the region", {"body": "enum { A = -1 } t = A; a[i] = t;"}),
    ("`po_unchanged`", {"before": "double po_unchanged = 7;", "body": "a[i] = po_unchanged;"}),
    ("`po_x_address`", {"before": "double po_x_address = 7;", "body": "a[i] = po_x_address;"}),
    ("omp for", {"before": "\n#pragma omp for"}),
    ("omp for", {"declarations": '#define SHARE _Pragma("omp for")', "loop_pragma": "SHARE"}),
    ("omp barrier", {"declarations": "void wait(void) {\n#pragma omp barrier\n}", "body": "wait();"}),
    ("only the first statement", {"before": "\n#pragma omp single", "loop_pragma": "a[0] = 1;"}),
    ("attribute syntax", {"loop_pragma": "[[omp::directive(for)]]"}),
    (
        "private variable `t`",
        {"before": "int t = 5;\n#pragma omp parallel for private(t)", "body": "a[i] = t = i;", "after": "a[0] = t;"},
    ),
    ("fesetround", {"declarations": "#include <fenv.h>", "before": "fesetround(FE_UPWARD);"}),
    ("FENV_ACCESS", {"declarations": "#pragma STDC FENV_ACCESS ON"}),
    ("`errno`", {"declarations": ERRNO, "body": "a[i] = log(i - 1);", "after": "if (errno == EDOM) a[0] = 0;"}),
]


@pytest.mark.parametrize(("reason", "parts"), REJECTED)
def test_unsupported_construct_is_rejected_with_reason(reason, parts, tmp_path):
    file = read_c_file(write_program(tmp_path, **parts), cflags=[C23])
    assert not file.regions
    assert reason in file.blockers[0].construct


def test_errno_of_a_later_call_is_accepted(tmp_path):
    after = 'if (!fopen("x", "r")) a[0] = errno;'
    assert not read_c_file(write_program(tmp_path, "a[i] = log(i);", ERRNO, after=after)).blockers


def test_contraction_pragma_selects_strict_math(tmp_path):
    (region,) = read_c_file(write_program(tmp_path, declarations="#pragma STDC FP_CONTRACT OFF")).regions
    assert region.function.math == "strict"


@pytest.mark.parametrize(
    "directive",
    [
        "#pragma omp parallel for private(t)",
        "#ifdef _OPENMP\n#pragma omp parallel for simd private(t)\n#endif",
        '_Pragma("omp simd")',
        "#pragma GCC ivdep\n#pragma GCC unroll 4",
        "#pragma omp single",
    ],
)
@pytest.mark.parametrize("has_pragmas", [True, False])
def test_directive_above_region_preserves_result(directive, has_pragmas, tmp_path):
    path = write_program(tmp_path, "t = i; a[i] = t;", before=f"double t;\n{directive}")
    if not has_pragmas:
        path.write_text(re.sub(r"#pragma (end)?scop", "", path.read_text()))
    output = rewrite_with_fallback_markers(path, tmp_path, "--function=fill")
    assert build_and_run(output, tmp_path, "-fopenmp") == "0 1 2 3 "


@pytest.mark.parametrize(
    "parts",
    [
        {"declarations": '#define PARALLEL _Pragma("omp parallel for")', "before": "PARALLEL"},
        {"before": "\n#pragma omp parallel for collapse(2)\nfor (int k = 0; k < 1; k++) {", "after": "}"},
    ],
)
def test_region_whose_replacement_does_not_compile_is_kept(parts, tmp_path, capsys):
    path = write_program(tmp_path, **parts)
    other = "void clear(int n, int *a) {\n#pragma scop\nfor (int i = 0; i < n; i++) a[i] = 0;\n#pragma endscop\n}\n"
    path.write_text(path.read_text() + other)
    output = tmp_path / "output.c"
    assert main(["opt", str(path), "-o", str(output)]) == 1
    assert "the C compiler rejects its replacement" in capsys.readouterr().err
    assert "po_clear_region1(" in output.read_text() and "po_fill_region1" not in output.read_text()
    run_checked_command("gcc", "-fopenmp", "-fsyntax-only", output)


HELPERS = """
double y1 = 2;
static float square(float v) { return v * v; }
static double clamp(double x, double top) { if (x > top) return top; return x < 1 ? 1 : square(x); }
static double halve(double x) { for (int k = 0; k < 9; k++) { if (x < 2) return x; x /= 2; } return -1; }
static double scaled(double x) { { double y1 = x; x += y1; } return x * y1; }
static double indirect(double x) { return scaled(x); }
static double element(const double *p, int k) { return p[k]; }
"""
HELPER_CALLS = "a[i] = clamp(i, 2) + clamp(i * 3, 7) + 10 * halve(i * 7) + indirect(i) + element(a, i);"


def test_self_contained_helpers_are_lowered_once_and_inlined(tmp_path, monkeypatch):
    inline_calls, functions = translate.inline_calls, []

    def record_function(function, name_generator):
        functions.extend([function, inline_calls(function, name_generator)])
        return functions[-1]

    monkeypatch.setattr(translate, "inline_calls", record_function)
    read_c_file(write_program(tmp_path, HELPER_CALLS, HELPERS))
    before, after = functions
    assert [call.callee for call in collect_calls(before.body)] == ["clamp", "clamp", "halve"]
    assert list(before.module.functions_by_name) == ["square", "clamp", "halve"]
    assert not collect_calls(after.body)


def test_inlined_helpers_match_c_compiler(tmp_path):
    assert_optimized_code_agrees(write_program(tmp_path, HELPER_CALLS, HELPERS), "-fno-builtin")
