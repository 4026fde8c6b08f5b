"""Effect summaries, reachability and argument aliasing in modules."""

from support.call_programs import COPY, MODULE, SOURCE, SQUARE, SUM_SUFFIX, TARGET, A, B, K, M, N, X, Y, make_caller

from polyopt.analysis.call_graph import bind_arguments, is_recursive, remove_unreachable_functions, summarize_calls
from polyopt.analysis.liveness import compute_live_after
from polyopt.ir import F64, ZERO, Assign, Bind, Call, Function, If, const, make_buffer, op
from polyopt.ir.effects import get_effects, may_raise
from polyopt.ir.stmt import EffectSummary


def summarize_call(call, *callees):
    return summarize_calls(make_caller(call, callees=callees)).body[0]


def find_overlapping_callees(caller):
    return {callee.name for callee in summarize_calls(caller).module.functions if callee.overlapping}


def test_summary_separates_read_and_written_parameters():
    call = summarize_call(Call("copy", (A, B)))
    assert call.summary == EffectSummary(reads=frozenset([0]), writes=frozenset([1]), may_raise=False)
    assert (get_effects(call).reads, get_effects(call).writes) == ({A, N}, {B})
    assert not may_raise([call])


def test_call_without_summary_may_read_write_and_raise():
    call = Call("copy", (A, B))
    assert (get_effects(call).reads, get_effects(call).writes) == ({A, B, N}, {A, B})
    assert may_raise([call])


def test_summary_follows_views_of_a_parameter():
    view = make_buffer("view", F64, (M,))
    clear = Function("clear", (SOURCE, TARGET), (Bind(view, TARGET, ZERO), Assign(view[0], const(0, F64))))
    assert summarize_call(Call("clear", (A, B)), clear).summary.writes == {1}


def test_summary_includes_exceptions_of_indirect_callees():
    call = summarize_call(Call("sum_suffix", (A, ZERO), (Y,)))
    assert call.summary == EffectSummary(reads=frozenset([0]), may_raise=True)


def test_summaries_of_mutually_recursive_functions_reach_a_fixed_point():
    params = SOURCE, TARGET, K
    even = Function("even", params, (Assign(TARGET[K], const(1, F64)), Call("odd", params)))
    odd = Function("odd", params, (If(op("lt", 0, K), (Call("even", (TARGET, SOURCE, K - 1)),)),))
    assert summarize_call(Call("even", (A, B, ZERO)), even, odd).summary == EffectSummary(writes=frozenset([0, 1]))


def test_call_kills_its_results_and_uses_its_arguments():
    block = Assign(X, A[0]), Call("square", (X,), (Y,))
    assert compute_live_after(block, frozenset([Y])) == [{X}, {Y}]


def test_callees_that_may_write_an_aliased_argument_are_overlapping():
    forward = Function("forward", (SOURCE, TARGET), (Call("copy", (SOURCE, TARGET)),))
    view = make_buffer("view", F64, (N,))
    assert not find_overlapping_callees(make_caller(Call("forward", (A, B)), callees=[forward]))
    assert find_overlapping_callees(make_caller(Call("forward", (A, A)), callees=[forward])) == {"forward", "copy"}
    assert find_overlapping_callees(make_caller(Bind(view, A, ZERO), Call("copy", (A, view)))) == {"copy"}
    assert find_overlapping_callees(make_caller(Call("copy", (A, B)), overlapping=True)) == {"copy"}


def test_only_reachable_functions_remain():
    module = remove_unreachable_functions(make_caller(Call("sum_suffix", (A, ZERO), (Y,)))).module
    assert list(module.functions_by_name) == ["sum_suffix", "require_positive"]


def test_recursion_is_detected():
    assert is_recursive(SUM_SUFFIX, MODULE)
    assert not is_recursive(SQUARE, MODULE)


def test_layout_variables_are_bound_after_the_parameters():
    assert list(bind_arguments(COPY, (A, B)).items()) == [(SOURCE, A), (TARGET, B), (M, N)]
