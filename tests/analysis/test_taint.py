"""Dependence on array contents propagates to a fixed point, through data flow and control flow."""

from itertools import pairwise

from polyopt.analysis.taint import are_checks_data_dependent, find_data_dependent_scalars
from polyopt.ir import INT, Assign, Check, If, Var, make_buffer, op

n, i, k = (Var(name, INT) for name in "nik")
x = make_buffer("x", INT, (n,))


def test_taint_follows_a_long_chain_of_loop_carried_copies():
    chain = [Var(f"v{number}", INT) for number in range(8)]
    body = (*(Assign(target, source) for target, source in pairwise(chain)), Assign(chain[-1], x[i]), Assign(k, i))
    assert find_data_dependent_scalars(body) == set(chain)


def test_taint_follows_control_dependence():
    check = Check(op("lt", k, n), "IndexError", "")
    assert are_checks_data_dependent((If(op("lt", 0, x[i]), (Assign(k, i),)), check))
    assert not are_checks_data_dependent((If(op("lt", 0, i), (Assign(k, i),)), check))
