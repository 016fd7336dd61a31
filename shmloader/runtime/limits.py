"""How many cores and how much memory this process may use."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def local_ranks() -> int:
    """How many processes like this one share the machine."""
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
    return max(next((int(value) for name in names if (value := os.environ.get(name, "")).isdigit()), 1), 1)


def cores() -> int:
    """This process's share of the cores that its affinity mask and its cgroup allow."""
    allowed = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # version 2 has both numbers in one file
        quota = [number for name in names for number in _numbers(group / name)]
        if len(quota) == 2:
            allowed.append(math.ceil(quota[0] / quota[1]))
    return max(min(allowed) // local_ranks(), 1)


def free_memory() -> int:
    """The bytes that can be touched before the machine or the cgroup runs out."""
    import psutil

    free = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # The page cache gives way, so it does not count.
            kept = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
            free.append(limit - sum(int(stat.get(name, 0)) for name in kept))
    return max(min(free), 0)


def ring_limit(asked: int | None) -> int:
    """The ring's size: what was asked for, as far as the limits allow. Only pages in use cost memory."""
    import psutil

    limit = free_memory() // 2 // local_ranks() if asked is None else min(asked, free_memory() * 3 // 4)
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limit = min(
            limit, (address_space - psutil.Process().memory_info().vms) // (3 if asked is None else 2)
        )
    file_size, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if file_size != resource.RLIM_INFINITY:
        limit = min(limit, file_size)
    return max(limit // 64 * 64, 64)


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version's layout."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(path: Path) -> list[int]:
    """The file's numbers, or none if it says that there is no limit."""
    words = _words(path)
    return list(map(int, words)) if all(word.isdigit() for word in words) else []
