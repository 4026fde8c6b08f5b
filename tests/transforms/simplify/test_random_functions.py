"""Simplifying a random function changes none of its results, stores or exceptions."""

import pytest
from random_ir import RandomFunctionGenerator, generate_arguments
from support.ir_interpreter import UndefinedBehaviorError, interpret_ir

from polyopt.ir.printer import format_function
from polyopt.ir.verifier import verify_function
from polyopt.transforms.simplify.simplifier import simplify_function


def assert_simplifier_preserves_semantics(seed, rule_counts=None):
    function = RandomFunctionGenerator(seed).generate_function()
    early = simplify_function(function, rule_counts=rule_counts)
    variants = (
        early,
        simplify_function(early, rule_counts=rule_counts, late=True),
        simplify_function(function, rule_counts=rule_counts, late=True),
    )
    for variant in variants:
        verify_function(variant)
    assert simplify_function(early).body == early.body, "the early run did not reach a fixed point"
    for args in map(generate_arguments, range(4 * seed, 4 * seed + 4)):
        try:
            expected = interpret_ir(function, *args)
        except UndefinedBehaviorError:
            continue
        for variant in variants:
            assert interpret_ir(variant, *args) == expected, (
                f"{format_function(function)}\n{format_function(variant)}\n{args}"
            )


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_simplifier_preserves_semantics_of_random_functions(first_seed):
    for seed in range(first_seed, first_seed + 50):
        assert_simplifier_preserves_semantics(seed)
