import compileall
import gc
import signal
from pathlib import Path

import psutil
import pytest
from support.processes import Scripts, descendants

import shmloader


def pytest_sessionstart():
    # Where no bytecode is written, the interpreter of every loader would compile the package anew.
    compileall.compile_dir(Path(shmloader.__file__).parent, quiet=2)
    # A shell's background jobs ignore Ctrl-C, and so would every script that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def scripts(tmp_path):
    scripts = Scripts(tmp_path)
    yield scripts
    scripts.clean_up()


@pytest.fixture
def nothing_left():
    """The test must leave no process, dead or alive, and no descriptor."""
    processes, descriptors = descendants(), psutil.Process().num_fds()
    yield
    if descendants() - processes or psutil.Process().num_fds() > descriptors:
        gc.collect()
    assert not descendants() - processes
    assert psutil.Process().num_fds() <= descriptors
