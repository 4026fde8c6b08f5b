"""A seeded run of the fuzzer, and checks that it detects injected bugs."""

import os
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

from fuzz import compare
from fuzz.__main__ import MODES
from fuzz.path_coverage import PATHS
from fuzz.programs import LOOKUP_SEEDS, RAISE_SEEDS, generate_program
from fuzz.shrink import shrink_program
from polyopt.backend.cpu.vectorize import reductions
from polyopt.ir import For
from polyopt.polyhedral.dependences import Dependence


@pytest.fixture(autouse=True)
def use_private_toolchain(monkeypatch, tmp_path):
    """Build at -O1 into a private cache, because these tests use synthetic machines and inject bugs."""
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'gcc')} -O1")
    monkeypatch.setenv("POLYOPT_CACHE_DIR", str(tmp_path))


SEEDS = {"jit": 45, "c": 25, "steps": 10, "mixed": 4}
"""The number of seeds for each mode. Hypothesis exhausts them, so every run tests the same programs."""


@pytest.mark.parametrize("mode", SEEDS)
def test_programs_agree_with_their_oracle(mode, record_property):
    totals = Counter()

    @settings(
        max_examples=SEEDS[mode],
        database=None,
        deadline=None,
        suppress_health_check=HealthCheck,
        phases=[Phase.generate],
    )
    @given(st.sampled_from(range(SEEDS[mode])).map(lambda seed: generate_program(seed, c_compatible=mode == "c")))
    def check_program(candidate):
        note(f"python -m fuzz {candidate.seed} --mode {mode} --shrink\n{candidate.source}")
        totals.update(MODES[mode](candidate))

    check_program()
    record_property("counts", dict(totals))
    assert totals["calls"] >= SEEDS[mode], totals
    assert all(totals[path] for path in {"jit": PATHS, "c": PATHS, "steps": ["steps applied"]}.get(mode, ())), totals


@pytest.mark.parametrize("seed", range(LOOKUP_SEEDS, LOOKUP_SEEDS + 12))
def test_indirect_accesses_match_the_interpreter(seed):
    assert compare.compare_program(generate_program(seed))["calls"]


@pytest.mark.parametrize("seed", RAISE_SEEDS[:10])
def test_data_dependent_exceptions_match_the_interpreter(seed):
    assert compare.compare_program(generate_program(seed))["calls"]


def is_miscompiled(candidate):
    try:
        compare.compare_program(candidate)
    except AssertionError:
        return True
    return False


def inject_missing_legality_check(monkeypatch):
    monkeypatch.setattr(Dependence, "find_reversed", lambda self, values: None)


def inject_skipped_remainder_iteration(monkeypatch):
    original = reductions._expand_accumulators

    def build_faulty_loops(*args):
        *main, remainder = original(*args)
        assert isinstance(remainder, For)
        return *main, replace(remainder, start=remainder.start + remainder.step)

    monkeypatch.setattr(reductions, "_expand_accumulators", build_faulty_loops)


@pytest.mark.parametrize("inject_bug", [inject_missing_legality_check, inject_skipped_remainder_iteration])
def test_an_injected_bug_is_detected(inject_bug, monkeypatch):
    inject_bug(monkeypatch)
    assert any(is_miscompiled(generate_program(seed)) for seed in range(SEEDS["jit"]))


def test_shrinking_keeps_only_what_the_failure_needs():
    large = next(p for p in map(generate_program, range(100)) if "np.sqrt" in p.source and p.source.count("\n") > 12)
    small = shrink_program(large, lambda candidate: "np.sqrt" in candidate.source, attempts=500)
    assert "np.sqrt" in small.source
    assert len(small.source.partition("\n")[2]) < len(large.source) / 2


def test_tiles_whose_bounds_have_many_cases_compile():
    assert compare.compare_program(generate_program(121294))["tiled"]
