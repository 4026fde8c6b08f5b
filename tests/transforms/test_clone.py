"""Cloning with fresh symbols."""

from support.small_ir import A, C, N, i, make_loop, x, y

from polyopt.ir import Alloc, Assign, Declare, Function
from polyopt.ir.effects import get_effects
from polyopt.ir.names import NameGenerator
from polyopt.transforms.clone import clone_block

BLOCK = (Declare(x), Alloc(C), make_loop(Assign(x, x + y), Assign(C[0], C[0] + A[i]), reduces=frozenset([x, C])))


def test_clone_renames_what_the_block_defines_and_nothing_else():
    declaration, allocation, loop = clone = clone_block(BLOCK, NameGenerator.from_function(Function("f", (A,), BLOCK)))
    assert get_effects(*clone).symbols & get_effects(*BLOCK).symbols == {A, N, y}
    assert loop.reduces == {declaration.var, allocation.buffer}


def test_clone_can_keep_its_loop_variables():
    clone = clone_block(BLOCK, NameGenerator.from_function(Function("f", (A,), BLOCK)), keep_loop_variables=True)
    assert get_effects(*clone).symbols & get_effects(*BLOCK).symbols == {A, N, y, i}
