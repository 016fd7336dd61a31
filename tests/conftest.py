import gc

import psutil
import pytest
from support.processes import Scripts, descendants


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
