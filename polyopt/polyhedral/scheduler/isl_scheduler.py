"""Automatic scheduling with isl's Pluto-like scheduler, which `tune` tries in place of the strategies."""

from dataclasses import replace

from polyopt.polyhedral.isl_schedule import run_isl_scheduler
from polyopt.polyhedral.schedule_tree import ScheduleLoop, map_tree
from polyopt.polyhedral.scheduler.stride_model import is_tile_loop
from polyopt.polyhedral.scop import Scop


def schedule_with_isl(scop: Scop, tile_size: int) -> Scop:
    """Schedule `scop` with isl in tiles of `tile_size`, pinning only the tile loops because isl has no stride model."""
    scheduled = run_isl_scheduler(scop, tile_size)
    return scheduled.replace_tree(
        map_tree(
            scheduled.tree,
            lambda node: [replace(node, pinned=is_tile_loop(scop, node)) if isinstance(node, ScheduleLoop) else node],
        )
    )
