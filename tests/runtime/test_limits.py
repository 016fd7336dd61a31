"""Small machines, and small shares of large ones."""

import os
import subprocess

import numpy as np
import pytest

import shmloader as sl
from shmloader.runtime import limits

pytestmark = pytest.mark.usefixtures("nothing_left")
MIB = 1 << 20
VERSION_2 = (
    "0::/pod/job",
    {
        "pod/memory.max": 300 * MIB,
        "pod/memory.stat": f"anon {90 * MIB}\nfile {150 * MIB}\nshmem {10 * MIB}",
        "pod/job/memory.max": "max",
        "pod/cpu.max": "250000 100000",
        "pod/job/cpu.max": "max 100000",
    },
)
# In a container, the path in /proc is the host's, and the folder's top is the container's own group.
VERSION_1 = (
    "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n0::/",
    {
        "memory/memory.limit_in_bytes": 300 * MIB,
        "memory/memory.stat": f"total_cache {160 * MIB}\ntotal_rss {90 * MIB}\ntotal_shmem {10 * MIB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 250_000,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
    },
)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def mock(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    return mock


@pytest.mark.parametrize("layout", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_cgroups_limits_are_found_and_shared_among_ranks(layout, cgroups, monkeypatch):
    cgroups(*layout)
    assert (limits.cores(), limits.free_memory(), limits.ring_limit(None)) == (3, 200 * MIB, 100 * MIB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (limits.cores(), limits.ring_limit(None)) == (1, 50 * MIB)


def test_no_limit_is_no_limit(cgroups):
    cgroups("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000})
    assert limits.cores() == 16


def test_a_window_past_the_cgroups_limit_is_refused_with_the_bytes_needed(cgroups):
    cgroups(*VERSION_2)
    source = sl.from_generator(lambda: (np.zeros(MIB, np.uint8) for _ in range(500)))
    loader = sl.Loader(source, shuffle=400, batch_size=4, memory="2GiB", num_workers=1)
    with loader, pytest.raises(sl.ConfigError, match=r"needs 400MiB.*limited to 150MiB"):
        list(loader)


def test_an_address_space_limit_is_kept_or_named(scripts):
    output = scripts.run("""
        import psutil, resource

        limit = psutil.Process().memory_info().vms + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        source = sl.from_generator(lambda: (np.full(1 << 20, i % 256, np.uint8) for i in range(600)))
        with sl.Loader(source, shuffle=32, batch_size=4, num_workers=2) as loader:
            print(sum(int(batch[:, -1].sum()) for batch in loader) == sum(i % 256 for i in range(600)))
        try:
            list(sl.Loader(source, shuffle=500, batch_size=4, memory="2GiB", num_workers=2))
        except sl.ConfigError as error:
            print(error)
    """)
    assert output.startswith("True\n") and "needs 50" in output


def test_a_ring_larger_than_dev_shm(scripts):
    private = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "sh"]
    try:
        subprocess.run([*private, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("a private mount namespace is not permitted")
    code = """
        source = sl.from_generator(lambda: (np.full(1 << 20, i, np.uint8) for i in range(100)))
        with sl.Loader(source, shuffle=80, batch_size=4, memory="256MiB", num_workers=2) as loader:
            assert sorted(i for batch in loader for i in batch[:, -1]) == list(range(100))
            assert loader.stats().memory > 64 << 20 and not os.listdir("/dev/shm")
    """
    scripts.run(code, before=private)


def test_few_descriptors_do_for_many_batches_and_many_loaders(scripts):
    output = scripts.run("""
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        kept = list(sl.Loader(lambda: (np.full(1000, i) for i in range(5000)), batch_size=1, num_workers=2))
        assert [batch[0, -1] for batch in kept] == list(range(5000))
        options = {"batch_size": 2, "num_workers": 1, "start_method": "fork"}
        kept = [next(iter(sl.Loader(np.full((2, 9000), i), **options))) for i in range(40)]
        assert [batch[-1, -1] for batch in kept] == list(range(40))
        try:
            list(sl.Loader(range(9), num_workers=40))
        except sl.WorkerError as error:
            print(error)
    """)
    assert "Too many open files" in output and "num_workers" in output
