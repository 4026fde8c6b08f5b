"""The value-based dataflow analysis, and the storage preconditions that are queries on it."""

import islpy as isl
import numpy as np
import pytest
from support.scheduled import extract_single_scop

from polyopt import IllegalTransformError
from polyopt.ir.names import get_base_name
from polyopt.polyhedral.dataflow import (
    collect_reads,
    collect_writes,
    compute_flow,
    compute_live_instances,
    compute_value_dependences,
    has_live_instances,
)
from polyopt.polyhedral.isl_schedule import run_isl_scheduler
from polyopt.polyhedral.primitives.inline_contract import contract_private_copies, inline_temporary
from polyopt.polyhedral.schedule_tree import restrict_tree


def build_scop(func):
    return extract_single_scop(func, np.ones(9), np.ones(9))


def find_array(scop, name):
    return next(array for array in scop.users if get_base_name(array.name) == name)


def fix_sizes(points):
    """Return `points` with every size parameter set to 9."""
    for index in range(points.dim(isl.dim_type.param)):
        points = points.fix_val(isl.dim_type.param, index, isl.Val(9))
    return points.project_out_all_params()


def compute_array_flow(scop, name):
    array = find_array(scop, name)
    users = scop.users[array]
    must_writes, may_writes = (collect_writes(users, array, exact=exact) for exact in (True, False))
    return compute_flow(scop, collect_reads(users, array), must_writes, may_writes)


def overwrite_tail(a, b):
    for i in range(len(a)):
        a[i] = 1
    for i in range(3, len(a)):
        a[i] = 2
    for i in range(len(a)):
        b[i] = a[i]


def overwrite_conditionally(a, b):
    for i in range(len(a)):
        a[i] = 1
    for i in range(len(a)):
        if b[i] > 0:
            a[i] = 2
            b[i] = 3
    for i in range(len(a)):
        b[i] += a[i]


def test_read_gets_its_value_from_the_last_writer():
    dataflow = compute_array_flow(build_scop(overwrite_tail), "a")
    first, second = dataflow.flows
    assert fix_sizes(first.relation).is_equal(isl.Map("{ [i] -> [i] : 0 <= i < 3 }"))
    assert fix_sizes(second.relation).is_equal(isl.Map("{ [i] -> [i] : 3 <= i < 9 }"))
    assert dataflow.find_exposed_sink() is None


def test_may_write_does_not_kill():
    scop = build_scop(overwrite_conditionally)
    first = scop.get_writers(find_array(scop, "a"))[0]
    assert compute_array_flow(scop, "a").flows[0].source is first
    assert compute_live_instances(scop, first).is_equal(first.domain)


def shift_backward(a, b):
    for i in range(len(a) - 2, -1, -1):
        a[i] = a[i + 1] + b[i]


def test_flow_follows_a_descending_loop_and_reports_the_exposed_read():
    dataflow = compute_array_flow(build_scop(shift_backward), "a")
    (flow,) = dataflow.flows
    assert fix_sizes(flow.relation).domain().count_val().to_python() == 7
    assert dataflow.find_exposed_sink() is flow.sink


def test_overwritten_instances_are_dead():
    scop = build_scop(overwrite_tail)
    first = scop.get_writers(find_array(scop, "a"))[0]
    assert fix_sizes(compute_live_instances(scop, first)).is_equal(isl.Set("{ [i] : 0 <= i < 3 }"))
    assert has_live_instances(scop, first)


def scatter_then_store(a, b):
    for i in range(len(a)):
        a[i * i % len(a)] = 1
    for i in range(len(a) - 1):
        a[i] = b[i]


def test_data_dependent_store_stays_live_if_only_some_elements_are_overwritten():
    scop = build_scop(scatter_then_store)
    scatter, _ = scop.get_writers(find_array(scop, "a"))
    assert compute_live_instances(scop, scatter).is_equal(scatter.domain)


def test_value_dependences_omit_the_pairs_that_a_write_separates():
    scop = build_scop(overwrite_tail)
    dependences = compute_value_dependences(scop, find_array(scop, "a"))
    counts = [(dep.kind, fix_sizes(dep.pairs).count_val().to_python()) for dep in dependences]
    assert counts == [("flow", 3), ("flow", 6), ("output", 6)]


def reverse_in_place(a, b):
    old = np.sqrt(a)
    for i in range(len(a)):
        a[i] = old[len(a) - 1 - i]


def test_inlining_is_rejected_if_an_earlier_instance_of_the_reader_overwrites_an_input():
    scop = build_scop(reverse_in_place)
    with pytest.raises(IllegalTransformError, match="overwrites a"):
        inline_temporary(scop, find_array(scop, "old"))


def update_then_read(a, b):
    old = np.sqrt(a)
    for i in range(len(a)):
        if b[i] > 0:
            a[i] = 0
            b[i] = old[i]


def test_inlining_is_rejected_if_the_same_instance_overwrites_an_input():
    scop = build_scop(update_then_read)
    with pytest.raises(IllegalTransformError, match="overwrites a"):
        inline_temporary(scop, find_array(scop, "old"))


def private_row(a, b):
    for i in range(len(a)):
        row = np.empty(len(a))
        for j in range(len(a)):
            row[j] = np.sqrt(a[j] + i)
        for j in range(len(a)):
            b[i] += row[j] * row[len(a) - 1 - j]


def test_private_copies_contract_only_if_their_live_ranges_are_disjoint():
    scop = build_scop(private_row)
    row = find_array(scop, "row")
    assert row not in contract_private_copies(scop, row).users
    distributed = tuple(node for name in scop.statements for node in restrict_tree(scop.tree, [name]))
    with pytest.raises(IllegalTransformError, match="overwrite a live value"):
        contract_private_copies(scop.replace_tree(distributed), row)


def test_isl_scheduler_restores_its_option():
    run_isl_scheduler(build_scop(overwrite_tail))
    assert isl.DEFAULT_CONTEXT.get_schedule_max_coefficient() == -1
