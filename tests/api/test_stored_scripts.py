"""Schedule scripts that version 1 printed still replay. The `tuned` ones are for nondefault tuning parameters."""

from pathlib import Path

import pytest
from support import assert_matches_interpreter, scripted_kernels
from support.loop_kernels import create_kernel_arguments, create_kernel_program, replay_schedule_script

SCRIPT_DIRECTORY = Path(__file__).parent / "schedule_scripts"


def replay_stored_script(path):
    func = getattr(scripted_kernels, path.name.partition(".")[0])
    return func, replay_schedule_script(create_kernel_program(func), path.read_text())


@pytest.mark.parametrize("path", sorted(SCRIPT_DIRECTORY.glob("*.txt")), ids=lambda path: path.stem)
def test_stored_script_replays_every_primitive(path):
    _, program = replay_stored_script(path)
    assert len(program.history) == path.read_text().count("p = p.")


@pytest.mark.parametrize("name", ["alignment.tuned", "path_cost", "diffusion.tuned"])
def test_stored_script_matches_interpreter(name):
    func, program = replay_stored_script(SCRIPT_DIRECTORY / f"{name}.txt")
    assert_matches_interpreter(program.compile(), *create_kernel_arguments(func, 11))
