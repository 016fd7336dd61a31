"""The few calls to the operating system that Python does not wrap, and the killing of process trees."""

import contextlib
import ctypes
import fcntl
import os
import signal
import stat
import sys
import tempfile

libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MFD_CLOEXEC, _PIDFD_OPEN = 1, 434
IS_LINUX = sys.platform == "linux"


def anonymous_file(name: str) -> int:
    """A file in memory. It has no name to leak, and does not count against /dev/shm."""
    if IS_LINUX:
        return checked(libc.memfd_create(f"shmloader-{name}".encode(), _MFD_CLOEXEC))
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def own_pidfd() -> int:
    """A descriptor that becomes readable when this process ends."""
    if not IS_LINUX:
        raise OSError("this system has no pidfd")
    return checked(libc.syscall(_PIDFD_OPEN, os.getpid(), 0))


def checked(result: int) -> int:
    """These go through libc because some builds of Python, such as conda-forge's, leave them out of `os`."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    if IS_LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    """The kernel does this, so it works while C code holds the GIL."""
    if IS_LINUX:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def keep_heap_warm() -> None:
    """Have glibc reuse freed arrays, which it would otherwise unmap and fault in again for each sample.

    It still returns arrays of over 32 MiB at once, and the top of the heap when 128 MiB are free there.
    """
    if IS_LINUX and hasattr(libc, "mallopt") and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def yield_to_others() -> None:
    """On waking, do not take the core from the coordinator or the caller, whom other workers wait for."""
    if IS_LINUX:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def kill(pid: int, signal_number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal_number)


def end_session(leader: int) -> int | None:
    """Kill a child and all in its session. Return its status, unless the program collects children itself."""
    import psutil

    status = None
    with contextlib.suppress(ChildProcessError):
        dead, first_status = os.waitpid(leader, os.WNOHANG)
        if not dead:  # only now is it sure that the number is still that child's
            kill(leader)
        status = first_status if dead else os.waitpid(leader, 0)[1]
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                kill(pid)
    return status


def open_descriptors() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd") if IS_LINUX else ():
        with contextlib.suppress(OSError):
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def access_mode(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


def own_file_offsets() -> None:
    """Reopen the files that were inherited for reading, or all forks would move one shared offset."""
    for descriptor in open_descriptors():
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and access_mode(descriptor) == os.O_RDONLY:
                with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as own:
                    own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), descriptor, inheritable=False)


def how_it_ended(status: int | None) -> str:
    if status is None:
        return "ended"
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in signal.Signals.__members__.values() else f"signal {-code}"
    return f"was killed by {name}" + " (as happens when memory runs out)" * (code == -signal.SIGKILL)


def fill_standard_descriptors() -> None:
    """A daemon may have closed them. A socket would take their place, and get whatever is printed."""
    while (nowhere := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(nowhere, True)
    os.close(nowhere)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
