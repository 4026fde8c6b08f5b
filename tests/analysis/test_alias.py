"""May-alias queries on buffers and on their elements."""

import pytest
from support.small_ir import A, B, C, N, i, j, x

from polyopt.analysis.alias import AliasAnalysis, has_distinct_subscript, is_distinct_element
from polyopt.ir import F64, ZERO, Alloc, Assign, Bind, Function, make_buffer

VIEW, NESTED_VIEW = (make_buffer(name, F64, (N,)) for name in ("view", "nested_view"))
BINDS = (Bind(VIEW, A, ZERO), Bind(NESTED_VIEW, VIEW, ZERO))


def test_bind_aliases_its_source_transitively():
    aliases = AliasAnalysis(Function("f", (A, B), BINDS))
    assert aliases.expand_aliases([A, x]) == {A, VIEW, NESTED_VIEW, x}
    assert aliases.find_modified_symbols(Assign(NESTED_VIEW[0], x)) == {A, VIEW, NESTED_VIEW}
    assert aliases.is_argument(NESTED_VIEW) and not aliases.may_conflict([NESTED_VIEW], [B])


def test_sources_of_one_view_do_not_alias_each_other():
    aliases = AliasAnalysis(Function("f", (A, B), (Bind(VIEW, A, ZERO), Bind(VIEW, B, ZERO))))
    assert aliases.may_overlap(VIEW, B) and not aliases.may_overlap(A, B)


@pytest.mark.parametrize("overlapping", [False, True])
def test_parameters_alias_only_in_an_overlapping_variant(overlapping):
    aliases = AliasAnalysis(Function("f", (A, B), (Alloc(C),), overlapping=overlapping))
    assert aliases.may_conflict([A], [B]) == overlapping
    assert aliases.is_aliased_in(A, Assign(A[0], B[0])) == overlapping
    assert not aliases.may_conflict([A, B], [C])


def test_constant_distance_separates_elements_only_within_one_iteration():
    assert has_distinct_subscript(A[i], A[i + 1]) and not is_distinct_element(A[i], A[i + 1])
    assert is_distinct_element(A[0], A[1]) and not has_distinct_subscript(A[i], A[j])
