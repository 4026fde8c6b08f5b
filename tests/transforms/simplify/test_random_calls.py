"""Inlining or optimizing a random function with calls changes none of its results, stores or exceptions."""

import pytest
from random_ir import RandomFunctionGenerator, generate_arguments
from support.call_programs import outline_random_statements
from support.ir_interpreter import UndefinedBehaviorError, interpret_ir

from polyopt.analysis.call_graph import summarize_calls
from polyopt.ir.printer import format_function
from polyopt.ir.traversal import collect_calls
from polyopt.ir.verifier import verify_function
from polyopt.transforms.inline_calls import inline_calls
from polyopt.transforms.simplify.simplifier import simplify_function


def assert_passes_preserve_semantics(seed):
    original = RandomFunctionGenerator(seed).generate_function()
    outlined = summarize_calls(outline_random_statements(original, seed))
    inlined, simplified = inline_calls(outlined), simplify_function(outlined)
    assert not collect_calls(inlined.body)
    variants = outlined, inlined, simplified, simplify_function(simplified, late=True)
    for variant in variants:
        verify_function(variant)
    for args in map(generate_arguments, range(3 * seed, 3 * seed + 3)):
        try:
            expected = interpret_ir(original, *args)
        except UndefinedBehaviorError:
            continue
        for variant in variants:
            assert interpret_ir(variant, *args) == expected, (
                f"{format_function(outlined)}\n{format_function(variant)}\n{args}"
            )


@pytest.mark.parametrize("first_seed", [0, 40])
def test_passes_preserve_semantics_of_random_functions_with_calls(first_seed):
    for seed in range(first_seed, first_seed + 40):
        assert_passes_preserve_semantics(seed)
