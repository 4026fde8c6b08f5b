"""The interface of `VariantCache` that reports and the autotuner use."""

from dataclasses import replace

import numpy as np
import pytest

from polyopt.driver import pipelines
from polyopt.driver.scheduled_function import schedule_automatically
from polyopt.driver.variant_cache import VariantCache
from polyopt.options import Options


def add_offset(a, offset=1.0):
    for i in range(a.shape[0]):
        a[i] += offset


@pytest.fixture
def scheduled_cache():
    variant_cache = VariantCache(add_offset, Options(threads=1))
    arguments = variant_cache.get_named_arguments(np.zeros(10))
    schedule = schedule_automatically(variant_cache.lower_function(arguments), variant_cache.options)
    code = pipelines.generate_code(schedule.scop_function, schedule.target)
    variant_cache.install_optimized(replace(schedule.lowered, function=code), arguments, schedule=schedule)
    return variant_cache


def test_installed_variant_runs_the_call(scheduled_cache):
    a = np.zeros(20)
    scheduled_cache.dispatch_call((a, 2.0))
    assert (a == 2).all() and len(scheduled_cache._variants) == 1


def test_installed_schedule_takes_size_hints_from_the_call(scheduled_cache):
    schedule = scheduled_cache.find_schedule(scheduled_cache.get_named_arguments(np.zeros(33)))
    assert list(schedule.scop_function.function.hints.values()) == [33]


def test_no_schedule_matches_other_argument_types(scheduled_cache):
    assert scheduled_cache.find_schedule(scheduled_cache.get_named_arguments(np.zeros(10, np.float32))) is None


def test_unloading_discards_schedules(scheduled_cache):
    scheduled_cache.unload_variants()
    assert scheduled_cache.find_schedule(scheduled_cache.get_named_arguments(np.zeros(10))) is None
