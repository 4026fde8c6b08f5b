"""`BufferTable.may_alias` decides which buffers may share memory during lowering."""

from polyopt.frontend.python.symbolic.buffer_table import BufferTable
from polyopt.ir import F64, make_buffer

A, B, C = (make_buffer(name, F64, (4,)) for name in "abc")


def test_arguments_alias_only_if_they_may_overlap():
    assert not BufferTable(arguments_may_overlap=False).may_alias(A, B)
    assert BufferTable(arguments_may_overlap=True).may_alias(A, B)


def test_allocated_buffer_does_not_alias_an_argument():
    assert not BufferTable(arguments_may_overlap=True, allocated={B: 0}).may_alias(A, B)


def test_bind_target_aliases_only_earlier_allocations():
    table = BufferTable(arguments_may_overlap=False, allocated={A: 0, C: 1}, bind_targets={B: 1})
    assert table.may_alias(A, B)
    assert not table.may_alias(C, B)


def test_buffer_with_a_root_aliases_only_that_root():
    table = BufferTable(arguments_may_overlap=False, allocated={A: 0, C: 1}, bind_targets={B: 2}, roots={B: A})
    assert table.may_alias(A, B)
    assert not table.may_alias(C, B)
