"""Dead code elimination, in the simplifier and on its own for C regions."""

from collections import Counter

from support.small_ir import A, B, C, i, make_loop, x, y, z

from polyopt.ir import FALSE, Alloc, Assign, Break, Function, If, Return, While, op
from polyopt.transforms.simplify.context import SimplifyContext
from polyopt.transforms.simplify.dead_code import eliminate_dead_code, eliminate_dead_scalars


def eliminate(*body, live_out=()):
    function = Function("f", (A, B), body, live_out=frozenset(live_out))
    return eliminate_dead_code(body, SimplifyContext(function, Counter(), late=True))


def test_self_update_is_dead_although_its_variable_is_used_later():
    store, later = Assign(B[i], A[i]), (Assign(x, A[0]), Assign(B[0], x))
    assert eliminate(Assign(x, y), make_loop(Assign(x, x + 1), store), *later) == (make_loop(store), *later)


def test_carried_scalar_stays_if_a_return_in_the_loop_exposes_it():
    loop = make_loop(Assign(y, x), Assign(x, x + 1), If(op("lt", A[i], 0), (Return(),)))
    body = (Assign(x, z), loop, Assign(y, z))
    assert eliminate(*body, live_out=[y]) == body


def test_assignment_stays_if_it_is_live_only_at_a_break():
    loop = make_loop(Assign(x, A[i]), If(op("lt", A[i], 0), (Break(),)), Assign(x, y))
    assert eliminate(loop, live_out=[x]) == (loop,)


def test_while_loop_without_effect_is_removed_only_from_c_code():
    loop = While(op("lt", 1, x), (Assign(x, x * y),))
    assert eliminate(loop) == (loop,)
    assert eliminate_dead_scalars((loop,), set()) == ()


def test_c_code_keeps_every_array_statement():
    block = (Alloc(B), Alloc(C), Assign(x, A[0]), Assign(C[0], x))
    assert eliminate_dead_scalars((Assign(y, z), *block), set()) == block


def test_c_code_loses_constant_branches_and_empty_arms():
    is_negative, store = op("lt", x, 0), Assign(B[0], x)
    block = (If(FALSE, (Assign(B[0], y),), (If(is_negative, (Assign(z, y),), (store,)),)),)
    assert eliminate_dead_scalars(block, set()) == (If(op("not", is_negative), (store,)),)
