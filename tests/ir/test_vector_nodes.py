"""Vector types, masks and `VectorStore`, in effects, traversal and the verifier."""

from dataclasses import replace

import pytest

from polyopt.ir import F32, F64, I64, INT, ONE, Assign, Function, Op, Var, VectorStore, const, make_buffer, op
from polyopt.ir.effects import get_effects
from polyopt.ir.traversal import collect_stores, replace_buffers, substitute_block
from polyopt.ir.types import make_mask_type
from polyopt.ir.verifier import verify_function

n, i = Var("n", INT), Var("i", INT)
a, b = make_buffer("a", F64, (n,)), make_buffer("b", F64, (n,))
value, offsets = Var("value", F64.to_vector()), Var("offsets", I64.to_vector())
mask, narrow_mask = Var("mask", make_mask_type(64)), Var("narrow_mask", make_mask_type(32))
STORE = VectorStore("strided_store", mask, a[i], value, (n,))


def verify_statement(stmt):
    verify_function(Function("f", (n, i, a, value, offsets, mask, narrow_mask), (stmt,)))


def test_lane_count_scales_with_the_vector_width():
    assert [F32.to_vector().count_lanes(vector_bytes) for vector_bytes in (16, 32, 64)] == [4, 8, 16]
    assert F64.to_vector().count_lanes(64) == 8 and F64.to_vector().to_vector(False) == F64


def test_vector_comparison_has_a_mask_type():
    assert op("lt", value, 0).type == mask.type == op("not", op("isnan", value)).type


def test_vector_store_writes_its_buffer_and_only_scatter_add_reads_it():
    assert get_effects(STORE).writes == {a} and get_effects(STORE).reads == {mask, i, value, n}
    assert a in get_effects(VectorStore("scatter_add", mask, a[0], value, (offsets,))).reads
    assert collect_stores([STORE]) == [a[i]]


def test_substitution_reaches_every_operand_of_a_vector_store():
    zero, all_lanes = const(0, value.type), op("le", value, 0)
    replacements = {i: i + 1, n: ONE, value: zero, mask: all_lanes}
    assert substitute_block((STORE,), replacements) == (
        VectorStore("strided_store", all_lanes, a[i + 1], zero, (ONE,)),
    )
    assert replace_buffers((STORE,), {a: b}) == (replace(STORE, base=b[i]),)


def test_verifier_accepts_well_typed_vector_accesses():
    verify_statement(STORE)
    verify_statement(Assign(value, Op("gather", (mask, a[0], offsets), value.type)))


@pytest.mark.parametrize(
    ("stmt", "message"),
    [
        (replace(STORE, mask=narrow_mask), "equal lane counts"),
        (replace(STORE, addressing=()), r"must be \(mask, base, vector, int\)"),
        (replace(STORE, base=b[i]), "b is undefined"),
        (Assign(value, Op("masked_load", (narrow_mask, a[i]), value.type)), "equal lane counts"),
        (Assign(value, Op("gather", (mask, a[0], offsets, offsets), value.type)), r"must be \(mask, base, indices\)"),
        (Assign(value, op("select", narrow_mask, value, 0)), "a mask with the lane count of the arms"),
    ],
)
def test_verifier_rejects_ill_typed_vector_code(stmt, message):
    with pytest.raises(AssertionError, match=message):
        verify_statement(stmt)
