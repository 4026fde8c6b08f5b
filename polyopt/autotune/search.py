"""Search over strategies, then over block sizes by coordinate descent. The caller compiles and times the code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.target.cpu import Machine
from polyopt.target.tuning import TUNABLE_CACHE_SIZES, TUNABLE_PARAMETERS

_SEARCHED_PARAMETERS = (*TUNABLE_CACHE_SIZES, *TUNABLE_PARAMETERS)
_ISL_TILE_SIZES = (32, 128)
_MAX_SCALE_FACTOR = 16
IMPROVEMENT_THRESHOLD = 0.97
"""A time is an improvement only if it is below this fraction of the best time."""


@dataclass(frozen=True)
class TuningConfig:
    machine: Machine
    skipped_strategies: frozenset[str] = frozenset()
    """The names of the disabled strategies."""
    tile: bool = True
    isl_tile: int | None = None
    """If set, use isl's scheduler with this tile size."""

    def configure_target(self, target: Target) -> Target:
        """Return `target` with this configuration."""
        return replace(
            target,
            cpu=self.machine,
            tile=self.tile,
            isl_tile_size=self.isl_tile,
            disabled_passes=self.skipped_strategies,
        )

    def describe_changes(self, default: Machine) -> str:
        """Describe how this differs from the default configuration for the machine `default`."""
        parts = [f"without {name.replace('_', ' ')}" for name in sorted(self.skipped_strategies)]
        if not self.tile:
            parts.append("untiled")
        if self.isl_tile is not None:
            parts.append(f"isl's schedule in tiles of {self.isl_tile}")
        parts += [
            f"{name}={value}"
            for name in _SEARCHED_PARAMETERS
            if (value := _get_parameter(self.machine, name)) != _get_parameter(default, name)
        ]
        return ", ".join(parts) or "the default"


def _get_parameter(machine: Machine, name: str) -> int:
    value: int = getattr(machine if name in TUNABLE_CACHE_SIZES else machine.tuning, name)
    return value


def _replace_parameter(machine: Machine, name: str, value: int) -> Machine:
    change: dict[str, Any] = {name: value}
    if name in TUNABLE_CACHE_SIZES:
        return replace(machine, **change)
    return replace(machine, tuning=replace(machine.tuning, **change))


def _iter_strategy_configs(config: TuningConfig) -> Iterator[TuningConfig]:
    strategies = (pass_.name for pass_ in pipelines.CPU if pass_.when is pipelines.uses_strategies)
    yield from (replace(config, skipped_strategies=frozenset([name])) for name in strategies)
    yield replace(config, tile=False)
    yield from (replace(config, isl_tile=size) for size in _ISL_TILE_SIZES)


def search_configs(machine: Machine, measure: Callable[[TuningConfig], float]) -> Iterator[TuningConfig]:
    """Yield the best configuration after each trial, starting with the default. The caller may stop at any time.

    `measure` returns the run time of a configuration. Each tunable parameter of `machine` is scaled up or down while
    the time improves, and the passes over the parameters repeat until none improves it.
    """
    best = default = TuningConfig(machine)
    best_seconds = measure(best)
    yield best

    def try_config(config: TuningConfig) -> bool:
        nonlocal best, best_seconds
        if is_faster := (elapsed := measure(config)) < IMPROVEMENT_THRESHOLD * best_seconds:
            best, best_seconds = config, elapsed
        return is_faster

    for config in _iter_strategy_configs(default):
        try_config(config)
        yield best
    previous_best = None
    while previous_best is not best:
        previous_best = best
        for parameter in _SEARCHED_PARAMETERS:
            default_value = _get_parameter(machine, parameter)
            for factor in (2, 1 / 2, 4, 1 / 4):
                has_improved = True
                while has_improved:
                    value = int(_get_parameter(best.machine, parameter) * factor)
                    is_in_range = (
                        max(default_value // _MAX_SCALE_FACTOR, 1) <= value <= default_value * _MAX_SCALE_FACTOR
                    )
                    candidate = replace(best, machine=_replace_parameter(best.machine, parameter, value))
                    has_improved = is_in_range and try_config(candidate)
                    yield best
