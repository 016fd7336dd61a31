"""Fresh processes to measure in, and the CPU time and memory of a loader's processes."""

import contextlib
import gc
import multiprocessing
import re
import time
import traceback
import warnings
from pathlib import Path

import psutil

TIMEOUT = 120


class Failed(Exception):
    pass


def in_fresh_process(function, *args, start_method="spawn"):
    context = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_reply, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        if not receiver.poll(TIMEOUT):
            raise Failed(f"no result in {TIMEOUT} s")
        result = receiver.recv()
        process.join(10)
    except EOFError:
        raise Failed("the process died") from None
    finally:
        if process.is_alive():
            _kill_tree(process.pid)
    if isinstance(result, Failed):
        raise result
    return result


def _reply(sender, function, args):
    multiprocessing.set_start_method("fork", force=True)  # What the peers get in a user's script.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    gc.freeze()  # Nobody pays for collecting among the modules that another contender imports.
    try:
        sender.send(function(*args))
    except Exception as error:
        traceback.print_exc()
        sender.send(Failed(f"{type(error).__name__}: {error}"))


def _kill_tree(pid):
    root = psutil.Process(pid)
    for process in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def cpu_seconds():
    """By role. shmloader's coordinator is the caller's one child, and all below it are workers."""
    children = psutil.Process().children()
    below = [process for child in children for process in child.children(recursive=True)]
    return {
        "coordinator": sum(map(_cpu_clock, children)),
        "workers": sum(map(_cpu_clock, below)),
        "caller": time.process_time(),
    }


def _cpu_clock(process):
    # Linux's clock_getcpuclockid. psutil counts in ticks of 10 ms, which is too coarse for a coordinator.
    return time.clock_gettime(~process.pid << 3 | 2)


def page_faults():
    """Of this process and all below it."""
    caller = psutil.Process()
    lines = [Path(f"/proc/{p.pid}/stat").read_text() for p in [caller, *caller.children(recursive=True)]]
    return sum(int(line.rpartition(")")[2].split()[7]) for line in lines)


def memory_bytes():
    """Private and shared memory of this process and all below it, each page once, without the page cache."""
    caller = psutil.Process()
    reports = [
        Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in [caller, *caller.children(recursive=True)]
    ]
    return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s+(\d+)", "".join(reports))))
