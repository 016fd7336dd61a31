"""Sets of files, and writers that fail."""

import os
import shutil
import signal

import pytest
from chunks.support import ids, rows, run_python, write

from shmloader.chunks import ChunkSet, ChunkWriter, write_chunks
from shmloader.errors import ChunkError, ConfigError


def write_set(folder, count, start=0, **options):
    return write_chunks(rows(count, start), folder, file_bytes=500, **options)


def ids_or_none(path):
    try:
        return ids(path)
    except ChunkError:
        return None


def test_a_set_is_its_files_and_nothing_else(tmp_path):
    paths = write_chunks(
        ({"id": i} for i in range(10000)), tmp_path / "a/b", file_bytes=20000, chunk_bytes=4000
    )
    assert sorted((tmp_path / "a/b").iterdir()) == paths
    assert all(15000 < path.stat().st_size < 21000 for path in paths[:-1])
    assert ids(tmp_path) == ids(paths) == list(range(10000))


def test_an_empty_set_reads_as_empty(tmp_path):
    write_chunks([], tmp_path)
    assert ids(tmp_path) == []


def test_a_folder_with_chunks_needs_overwrite_or_append(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    write(tmp_path / "alone.msgpack", rows(1))
    with pytest.raises(ConfigError, match="overwrite or append"):
        write_set(tmp_path, 5)
    write_set(tmp_path, 100, overwrite=True)
    more = write_set(tmp_path, 50, 100, append=True)
    assert write_set(tmp_path, 0, append=True) == []
    assert ids(more) == list(range(100, 150))
    assert ids(tmp_path) == list(range(150))
    paths = write_set(tmp_path, 30, 7, overwrite=True)
    assert ids(tmp_path) == list(range(7, 37))
    assert set(tmp_path.iterdir()) == {*paths, tmp_path / "README.md"}


@pytest.mark.parametrize("appended", [0, 1, 50])
def test_a_missing_or_emptied_member_raises(tmp_path, appended):
    paths = write_set(tmp_path, 60) + write_set(tmp_path, appended, append=True)
    assert len(paths) >= 3
    for path in paths:
        content = path.read_bytes()
        path.write_bytes(b"")
        for given in (tmp_path, paths):
            with pytest.raises(ChunkError, match=path.name):
                ChunkSet(given)
        path.unlink()
        with pytest.raises(ChunkError, match=f"{path.name} is missing"):
            ChunkSet(tmp_path)
        assert len(ChunkSet(tmp_path / "*.msgpack").paths) == len(paths) - 1
        path.write_bytes(content)


def test_two_sets_copied_into_one_folder_raise(tmp_path):
    write_set(tmp_path / "a", 60)
    write_set(tmp_path / "b", 100)
    shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
    with pytest.raises(ChunkError, match="more than one set"):
        ChunkSet(tmp_path / "b")


def test_an_error_in_the_samples_leaves_things_as_they_were(tmp_path):
    def failing():
        yield from rows(100)
        raise KeyError("mine")

    path, paths = write(tmp_path / "one", rows(3)), write_set(tmp_path / "set", 30)
    before = set(tmp_path.rglob("*"))
    for attempt in (
        lambda: write(path, failing(), chunk_bytes=100),
        lambda: write_chunks(failing(), tmp_path / "new", file_bytes=500),
        lambda: write_chunks(failing(), tmp_path / "set", file_bytes=500, overwrite=True),
    ):
        with pytest.raises(KeyError, match="mine"):
            attempt()
    assert set(tmp_path.rglob("*")) == before
    assert (ids(path), ids(paths)) == ([0, 1, 2], list(range(30)))


def test_a_file_appears_only_when_its_writer_is_closed(tmp_path):
    writer = ChunkWriter(tmp_path / "a", chunk_bytes=1)
    writer.write({"id": 1})
    assert not (tmp_path / "a").exists()
    writer.close()
    writer.close()
    with pytest.raises(ConfigError, match="closed"):
        writer.write({"id": 2})
    ChunkWriter(tmp_path / "forgotten").write({"id": 3})
    assert (os.listdir(tmp_path), ids(tmp_path)) == (["a"], [1])


def test_a_second_writer_is_refused_while_the_first_is_at_work(tmp_path):
    def samples():
        yield {"id": 1}
        with pytest.raises(ConfigError, match="another writer"):
            write_set(tmp_path, 5, append=True)
        yield {"id": 2}

    write_chunks(samples(), tmp_path)
    assert ids(tmp_path) == [1, 2]


@pytest.mark.parametrize("mode", ["new", "overwrite", "append"])
def test_a_writer_killed_at_any_step_leaves_the_old_set_or_the_new(tmp_path, mode):
    code = """
        import signal, traceback
        def write(folder, step):
            def count_step(function):
                def counted(*arguments, **options):
                    if not steps.pop():
                        os.kill(os.getpid(), signal.SIGKILL)
                    return function(*arguments, **options)
                return counted
            steps = [0] + [1] * step
            for name in ("writev", "replace", "unlink", "rmdir"):
                setattr(os, name, count_step(getattr(os, name)))
            options = {} if sys.argv[2] == "new" else {sys.argv[2]: True}
            write_chunks(({"id": i} for i in range(100, 230)), folder, file_bytes=500, **options)
        for step in range(40):
            if not (child := os.fork()):
                write(f"{sys.argv[1]}/{step}", step)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    """
    old = None if mode == "new" else list(range(70))
    for step in range(40 * bool(old)):
        write_set(tmp_path / str(step), 70)
    endings = list(map(int, run_python(code, tmp_path, mode).stdout.split()))
    assert (endings[0], endings[-1], set(endings)) == (-signal.SIGKILL, 0, {0, -signal.SIGKILL})
    new = (old if mode == "append" else []) + list(range(100, 230))
    states = [ids_or_none(tmp_path / str(step)) for step in range(40)]
    changed = states.index(new)
    assert states == [old] * changed + [new] * (40 - changed)
    assert changed > 3
    for step, state in enumerate(states):
        write_set(tmp_path / str(step), 1, 999, append=True)
        assert ids(tmp_path / str(step)) == [*(state or []), 999]
        assert not (tmp_path / str(step) / ".shmloader-partial").exists()


def test_a_killed_writer_of_a_subfolder_or_a_file_leaves_nothing_that_looks_complete(tmp_path):
    write_set(tmp_path / "data/train", 10)
    older = write(tmp_path / "one/older", rows(3))
    code = """
        def samples():
            for i in range(1000):
                writer.write({"id": i})
                yield {"id": i}
            os.kill(os.getpid(), 9)
        with ChunkWriter(sys.argv[1], chunk_bytes=100) as writer:
            write_chunks(samples(), sys.argv[2], file_bytes=500)
    """
    assert run_python(code, older, tmp_path / "data/test").returncode == -signal.SIGKILL
    assert ids(older.parent) == [0, 1, 2]
    with pytest.raises(ChunkError, match="test is incomplete"):
        ChunkSet(tmp_path / "data")


def test_a_full_disk_harms_nothing_even_if_its_error_is_swallowed(tmp_path):
    path, paths = write(tmp_path / "one", rows(3)), write_set(tmp_path / "set", 30)
    before = set(tmp_path.rglob("*"))
    code = """
        import contextlib
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        samples = [{"id": i} for i in range(2000)]
        try:
            write_chunks(samples, sys.argv[2], overwrite=True)
        except OSError as error:
            print(error.strerror)
        with ChunkWriter(sys.argv[1], chunk_bytes=1000) as writer, contextlib.suppress(OSError):
            for sample in samples:
                writer.write(sample)
    """
    result = run_python(code, path, tmp_path / "set")
    assert result.stdout == "File too large\n"
    assert "an earlier write failed" in result.stderr
    assert set(tmp_path.rglob("*")) == before
    assert (ids(path), ids(paths)) == ([0, 1, 2], list(range(30)))


def test_mistaken_arguments_are_named(tmp_path):
    for cause, attempt in {
        "URL": lambda: write_chunks([], "memory://data"),
        "write_batch": lambda: write_chunks({"x": [1]}, tmp_path),
        "pass a Loader": lambda: write_chunks(rows, tmp_path),
        "exclude": lambda: write_chunks([], tmp_path, overwrite=True, append=True),
        "file_bytes": lambda: write_chunks([], tmp_path, file_bytes=-1),
        "is a folder": lambda: ChunkWriter(tmp_path),
    }.items():
        with pytest.raises(ConfigError, match=cause):
            attempt()
