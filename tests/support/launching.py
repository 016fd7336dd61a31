"""Run examples and ranks as real programs, with their traffic kept on loopback."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_together(*commands, status=0, **environment):
    """The output of each command, all of which run at once and must end with `status`."""
    options = {"env": os.environ | ENVIRONMENT | environment, "text": True, "start_new_session": True}
    processes = [
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=100) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
    errors = "\n".join(error for _, error in outputs)
    assert [process.returncode for process in processes] == [status] * len(processes), errors
    return [output for output, _ in outputs]


def run_example(name, *arguments, status=0):
    return run_together([sys.executable, EXAMPLES / name, *arguments], status=status)[0]


def offline(*command):
    """The command in a network of its own that has only loopback, for what listens on every interface."""
    try:
        subprocess.run([*_OFFLINE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs `unshare` and `ip`, and the right to make a network namespace")
    return [*_OFFLINE, *command]
