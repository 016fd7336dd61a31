"""Run scripts as users do, and look at the processes, descriptors and memory that a loader has or leaves."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

PRELUDE = "import os, signal, sys, threading, time\nimport numpy as np\nimport shmloader as sl\n"


def wait_until(condition, seconds=5.0):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.005)
    return result


def descendants():
    return {process.pid for process in psutil.Process().children(recursive=True)}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def coordinator():
    """That of the loader which was opened last."""
    newest = max(psutil.Process().children(), key=lambda child: (child.create_time(), child.pid))
    while os.getsid(newest.pid) != newest.pid:  # its first act
        time.sleep(0.001)
    return newest


def workers():
    """Of the coordinator's children, only workers lead a process group."""
    return sorted(child.pid for child in coordinator().children() if _leads_group(child.pid))


def _leads_group(pid):
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(pid) == pid and is_running(pid)


def running_in(session):
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            found += [pid] * (os.getsid(pid) == session and is_running(pid))
    return found


def ring_bytes():
    """The shared memory that this process has touched and still maps."""
    maps = psutil.Process().memory_maps(grouped=True)
    return sum(each.rss for each in maps if "shmloader-ring" in each.path)


def is_first(marker):
    """True once, among all processes."""
    with contextlib.suppress(FileExistsError):
        Path(marker).touch(exist_ok=False)
        return True
    return False


class Scripts:
    """Programs in a folder of their own. All that they start inherits it, and can be found by that."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def write(self, name, code):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(code))

    def start(self, code, *, flags=(), before=()):
        self.write("script.py", code)
        return self.launch([*before, sys.executable, *flags, "script.py"])

    def launch(self, command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONUNBUFFERED": "1"}
        self._started.append(
            subprocess.Popen(command, cwd=self.folder, env=environment, text=True, process_group=0, **pipes)
        )
        return self._started[-1]

    def run(self, code, **options):
        return self.finish(self.start(code, **options))

    def finish(self, process, stdin=None, code=0):
        """What it printed. It must end as expected, with nothing on standard error and no process left."""
        output, errors = process.communicate(stdin, timeout=60)
        assert (process.returncode, errors) == (code, ""), errors
        wait_until(lambda: not self.survivors())
        return output.strip()

    def survivors(self):
        return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(self.folder)]

    def clean_up(self):
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._started:
            with process:
                pass
