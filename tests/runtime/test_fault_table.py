"""Each kind of process is killed at each step of the protocol, once and then again."""

import os
import signal
import time

import pytest
from support.faults import STARTING, STEPS, Trap, epoch_of
from support.processes import coordinator, running_in, wait_until, workers

import shmloader as sl

pytestmark = [pytest.mark.usefixtures("nothing_left"), pytest.mark.parametrize("step", STEPS)]
ROUNDS = 4


@pytest.fixture(scope="module")
def unharmed():
    with Trap("nobody", "never", None, os.getpid()).loader(0) as loader:
        return [epoch_of(loader) for _ in range(ROUNDS)]


def armed(victim, step, folder):
    trap = Trap(victim, step, folder / "trigger", os.getpid())
    trap.arm()
    return trap


def test_a_killed_worker_changes_no_batch(step, unharmed, tmp_path):
    trap = armed("worker", step, tmp_path)
    with trap.loader(2) as loader:
        for epoch, expected in enumerate(unharmed):
            if epoch:
                trap.arm()
                loader.num_workers += step in STARTING
            assert epoch_of(loader) == expected
            wait_until(trap.has_sprung)
        wait_until(lambda: loader.stats().restarts >= ROUNDS - (step == "import"))


def test_workers_can_be_replaced_without_the_template(step, unharmed, tmp_path):
    trap = armed("template", step, tmp_path)
    with trap.loader(2) as loader:
        for expected in unharmed:
            assert epoch_of(loader) == expected
            assert trap.has_sprung()
            os.kill(wait_until(workers)[0], signal.SIGKILL)


def test_a_killed_coordinator_is_a_prompt_error(step, tmp_path):
    trap = armed("coordinator", step, tmp_path)
    loader = trap.loader(2)
    for _ in range(2):
        trap.arm()
        with loader:
            session, started = coordinator().pid, time.monotonic()
            with pytest.raises(sl.WorkerError, match="coordinator process was killed by SIGKILL"):
                epoch_of(loader)
            assert time.monotonic() - started < 5
            wait_until(lambda session=session: not running_in(session))


def test_a_killed_caller_leaves_nothing(step, scripts):
    """The second caller is a rerun in the same folder."""
    output = scripts.run(f"""
        from pathlib import Path
        from support.faults import Trap

        for run in "12":
            if not (pid := os.fork()):
                trap = Trap("caller", {step!r}, Path(run), os.getpid())
                trap.arm()
                list(trap.loader(2))
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """)
    assert output.split() == ["-9", "-9"]
    assert os.listdir(scripts.folder) == ["script.py"]
