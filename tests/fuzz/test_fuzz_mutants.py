"""A seeded run of the mutation fuzzer, and a check that it detects an injected bug."""

import itertools
import os
from collections import Counter

import pytest

from fuzz.mutation.corpus import load_corpus
from fuzz.mutation.mutants import MUTATIONS, compare_mutant, generate_mutants
from fuzz.test_fuzz_programs import inject_skipped_remainder_iteration

MUTANT_COUNT = 120
"""About a minute of CPU time."""


@pytest.fixture(autouse=True)
def use_unoptimized_builds(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'gcc')} -O0")
    monkeypatch.setenv("POLYOPT_CACHE_DIR", str(tmp_path))


def test_the_corpus_has_kernels_from_each_source():
    groups = Counter(original.name.partition(".")[0] for original in load_corpus())
    assert groups["loops"] >= 16 and groups["workloads"] >= 22 and groups["dependences"] >= 8 and groups["docs"] >= 8


def test_mutants_agree_with_the_interpreter():
    totals = Counter()
    for mutant in itertools.islice(generate_mutants(0), MUTANT_COUNT):
        try:
            totals += compare_mutant(mutant)
        except Exception as error:
            error.add_note(f"python -m fuzz {mutant.seed} --mode mutate\n{mutant.source}")
            raise
    assert totals["calls"] >= 0.8 * MUTANT_COUNT, totals
    assert [mutate.__name__ for mutate in MUTATIONS if not totals[mutate.__name__]] == []


def test_an_injected_bug_is_detected(monkeypatch):
    inject_skipped_remainder_iteration(monkeypatch)
    with pytest.raises(AssertionError, match="Not equal to tolerance|Arrays are not equal"):
        for mutant in itertools.islice(generate_mutants(0), MUTANT_COUNT):
            compare_mutant(mutant)
