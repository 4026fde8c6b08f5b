"""Derive a mutant from a seed, and compare its compiled and interpreted results."""

import ast
import itertools
import random
from collections import Counter
from dataclasses import dataclass
from functools import cache

from support import assert_same_value, copy_arguments_deeply, get_sharing_pattern

import polyopt
from fuzz import path_coverage
from fuzz.mutation import loops, slices, variables
from fuzz.mutation.corpus import CorpusKernel, load_corpus
from fuzz.mutation.editor import Editor, InapplicableError

MUTATIONS = {
    variables.store_in_array: 3,
    variables.expand_scalar: 2,
    variables.accumulate_in_scalar: 4,
    variables.inline_value: 2,
    variables.reuse_scalar: 3,
    variables.split_statement: 2,
    variables.merge_statements: 1,
    variables.extract_helper: 1,
    loops.split_loop: 6,
    loops.merge_loops: 4,
    loops.interchange_loops: 1,
    loops.change_range: 1,
    loops.swap_statements: 1,
    slices.convert_loop_to_slices: 2,
    slices.convert_slices_to_loops: 6,
}
"""The relative probability of each mutation."""
_MAX_MUTATIONS = 7
_MAX_ATTEMPTS = 40
_POISON_BYTES = (0x7F, 0xFE, 0xFF)
"""As floats: a large positive value, a large negative value, and NaN."""


@dataclass(frozen=True)
class Mutant:
    seed: int
    original: CorpusKernel
    mutations: tuple[str, ...]
    source: str
    math: str


def select_original(seed):
    """Select a kernel by weighted rendezvous hashing, so that most seeds keep their kernel when the corpus changes."""
    return min(
        load_corpus(), key=lambda original: random.Random(f"{seed} {original.name}").expovariate(original.weight)
    )


def create_mutant(seed):
    rng, original = random.Random(seed), select_original(seed)
    source, applied, count = original.source, [], rng.randint(2, _MAX_MUTATIONS)
    tried = {source}
    for mutate in rng.choices(list(MUTATIONS), list(MUTATIONS.values()), k=_MAX_ATTEMPTS):
        editor = Editor(original, source, rng)
        try:
            mutate(editor)
        except InapplicableError:
            continue
        candidate = ast.unparse(ast.fix_missing_locations(editor.tree))
        if candidate not in tried and _is_equivalent(original, candidate):
            source = candidate
            applied.append(mutate.__name__)
        tried.add(candidate)
        if len(applied) == count:
            break
    is_rounding_sensitive = original.name.startswith("floats.")
    math = "strict" if is_rounding_sensitive or rng.random() < 0.2 else "default"
    header = f"# {original.name}: {', '.join(applied)}\n"
    return Mutant(seed, original, tuple(applied), header + source, math)


def generate_mutants(first_seed):
    """Yield the mutants for consecutive seeds from `first_seed`, skipping duplicates and unchanged kernels."""
    seen = set()
    for mutant in map(create_mutant, itertools.count(first_seed)):
        key = mutant.source.partition("\n")[2], mutant.math
        if mutant.mutations and key not in seen:
            seen.add(key)
            yield mutant


@cache
def _compute_reference(original):
    return original.interpret(original.source)


def _is_equivalent(original, source):
    try:
        for poison_byte in _POISON_BYTES if "np.empty" in source else _POISON_BYTES[:1]:
            assert_same_value(original.interpret(source, poison_byte), _compute_reference(original))
    except Exception:  # Mutations do no analysis, so `source` may fail in any way.
        return False
    return True


def compare_mutant(mutant):
    """Compare `mutant` with the interpreter, and return event counts. A mismatch raises."""
    original = mutant.original
    kernel = polyopt.from_source(mutant.source, original.namespace, math=mutant.math, allow_python=False)
    expected, args = original.interpret(mutant.source), copy_arguments_deeply(original.args)
    with path_coverage.record_compilations(path_coverage.create_machine(mutant.seed)):
        try:
            actual = kernel(*args), args
        except polyopt.UnsupportedError as error:
            return Counter({f"unsupported: {error.blockers[0].construct}": 1})
    assert_same_value(actual, expected)
    assert get_sharing_pattern(actual) == get_sharing_pattern(expected), "arrays share memory differently"
    return Counter({"calls", *mutant.mutations})
