"""Random integer expressions and loop headers of mixed width and signedness match the C compiler's semantics."""

import random
import re
import subprocess

import pytest
from support.c_programs import build_and_run, rewrite_with_fallback_markers, run_checked_command

TYPES = ["int", "unsigned", "long", "size_t", "short", "unsigned char", "signed char", "unsigned short"]
CONSTANTS = ["0", "1", "2", "3", "7", "-1", "-4", "1u", "5u", "2l", "3ul", "255", "4294967295u", "65536"]
ARGUMENTS = ["0, 0", "1, 9", "9, 2", "23, 17", "-3, 5", "40, -1"]


def generate_expression(rng, names, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(names if rng.random() < 0.7 else CONSTANTS)
    a, b, c = (generate_expression(rng, names, depth - 1) for _ in range(3))
    return rng.choice(
        [
            *(f"({a} {symbol} {b})" for symbol in ("+", "+", "-", "-", "*", "<", ">=", "==", "&&", "||", "^")),
            f"({a} {rng.choice('/%')} {rng.choice(['2', '3', '-3', '4u', '5l'])})",
            f"({a} {rng.choice(['>> 1', '& 7', '& 3u', '>> 3'])})",
            f"(({rng.choice(TYPES)}){a})",
            f"({a} ? {b} : {c})",
            f"({a} < {b} ? {a} : {b})",
            f"(- {a})",
        ]
    )


def generate_function(rng, index):
    """Return a function with a fixed line count, so that a UBSan report's line identifies the function to remove."""
    counter_type, n_type, m_type, local_type = (rng.choice(TYPES[: 4 if n < 3 else 8]) for n in range(4))
    start, stop = (rng.choice(["0", "1", "n", "m", "n - 1", "m - n", "n / 2", "n + m", "12"]) for _ in range(2))
    header = rng.choice(
        [
            f"i = {start}; i {rng.choice(['<', '<=', '+ 1 <', '!='])} {stop}; i += {rng.choice('1123')}",
            f"i = {start}; i {rng.choice(['>', '>=', '<'])} {stop}; i -= {rng.choice('112')}",
            f"i = {start}; i-- > {rng.choice('01')};",
        ]
    )
    names = ["i", "i", "n", "m", "k", "t"]
    body = (
        f"{local_type} t = {generate_expression(rng, names[:5], 2)};"
        f" if ({generate_expression(rng, names, 2)}) sum += {generate_expression(rng, names, 3)};"
        f" out[({generate_expression(rng, names, 2)}) & 63] ^= {generate_expression(rng, names, 2)};"
        f" k += {rng.choice(['1', 'm', 'i'])};"
    )
    # The first copy of the loop only checks that it terminates.
    return (
        f"static void f{index}({n_type} n, {m_type} m) {{ {counter_type} i; unsigned long sum = 0; long k = 0;"
        f" for ({header}) if (++k > 99) return;\n#pragma scop\nk = 0; for ({header}) {{ {body} }}\n#pragma endscop\n"
        f'printf("{index} %ld %lu %ld %lu\\n", (long)i, sum, k, digest()); }}\n'
    )


def generate_program(functions):
    calls = "".join(f"f{index}({arguments});" for index in functions for arguments in ARGUMENTS)
    head = "#include <stdio.h>\nstatic unsigned long out[64];\nstatic unsigned long digest(void) {"
    head += " unsigned long h = 0; for (int i = 0; i < 64; i++) h = 31 * h + out[i], out[i] = 0; return h; }\n"
    return f"{head}{''.join(functions.values())}int main(void) {{ {calls} }}\n"


@pytest.mark.parametrize("seed", range(2))
def test_random_integer_code_matches_c_compiler(seed, tmp_path):
    rng, source = random.Random(seed), tmp_path / "random.c"
    functions = {index: generate_function(rng, index) for index in range(20)}
    source.write_text(generate_program(functions))
    run_checked_command("gcc", "-w", "-fsanitize=undefined", source, "-o", tmp_path / "probe")
    reports = subprocess.run([tmp_path / "probe"], capture_output=True, text=True).stderr
    for line in re.findall(r"random\.c:(\d+):", reports):
        functions.pop((int(line) - 4) // 5, None)
    assert len(functions) >= 10
    source.write_text(generate_program(functions))
    actual = build_and_run(rewrite_with_fallback_markers(source, tmp_path), tmp_path, "-w")
    assert actual.replace("original\n", "").splitlines() == build_and_run(source, tmp_path, "-w").splitlines()
    assert actual.count("original") < actual.count("\n") / 3
