import gzip
import os
import pickle

import numpy as np
import pytest
from chunks.support import ids, rows, write, write_records

from shmloader.chunks import ChunkSet
from shmloader.errors import ChunkError, ConfigError


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my data [v2]"
    for number in (10, 2, 1):
        write(folder / f"part-{number}.msgpack", rows(1, number))
    return folder


def test_folders_and_globs_are_in_natural_order_and_lists_in_their_own(folder, monkeypatch):
    assert ids(folder) == ids(f"{folder}/") == ids(folder / "*") == ids(folder.as_uri()) == [1, 2, 10]
    assert ids([folder / "part-2.msgpack", folder / "part-1*", folder / "part-2.msgpack"]) == [2, 1, 10, 2]
    assert ids(folder.parent / "**") == ids(folder.parent / "**/*.msgpack") == [1, 2, 10]
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    assert ids("part-?.msgpack") == ids("~/part-[12].*") == [1, 2]
    assert all(map(os.path.isabs, ChunkSet(".").paths))


def test_an_ordinary_folder_reads_like_a_clean_one(folder, caplog):
    litter = {
        "README.md": b"# Data",
        "LICENSE": b"MIT",
        "meta.json": b"{}",
        "_SUCCESS": b"",
        "empty.msgpack": b"",
        ".DS_Store": b"\0\0\0\1Bud1",
        "._part-1.msgpack": b"\0\5\x16\7",
        "Thumbs.db": b"\xd0\xcf\x11\xe0",
        "plot.png": b"\x89PNG\r\n\x1a\n",
        "__MACOSX/part-1.msgpack": b"junk",
        ".git/objects.msgpack": b"junk",
        "docs/notes.txt": b"hello",
    }
    for name, content in litter.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "latest.msgpack").symlink_to("part-10.msgpack")
    (folder / "loop").symlink_to(".")
    assert ids(folder) == ids(folder / "*") == [1, 2, 10]
    assert not caplog.records


def test_data_is_found_whatever_its_name_and_in_subfolders(folder, tmp_path):
    write(folder / "part-3", rows(1, 3))
    write_records(folder / "part-4.bin", [{"id": 4}])
    write_records(folder / "part-5.MPK", [{"id": 5}])
    write(folder / "part-6" / "a.json", rows(1, 6))
    (folder / "part-7.msgpack").symlink_to(write(tmp_path / "elsewhere", rows(1, 7)))
    assert ids(folder) == [1, 2, 3, 4, 5, 6, 7, 10]


def test_what_may_be_data_is_not_skipped_in_silence(folder, caplog):
    np.save(folder / "labels.npy", np.zeros(3))
    (folder / "vocabulary.pkl").write_bytes(pickle.dumps({}))
    names = ["part-1.msgpack.bak", "part-2.msgpack~", ".hidden.msgpack"]
    for name in names:
        write(folder / name, rows(1))
    assert ids(folder) == [1, 2, 10]
    [warning] = caplog.messages
    assert all(name in warning for name in [*names, "labels.npy", "vocabulary.pkl"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.msgpack", b"just text"),
        ("a.bin", b"\xc1\xc1"),
        ("a", b"\x82\xa1x"),
        ("a.mpk.gz", gzip.compress(b"\x80", mtime=0)),
    ],
)
def test_a_bad_data_file_among_good_ones_raises(folder, name, content):
    write(folder / "good.bin", rows(1))
    (folder / name).write_bytes(content)
    with pytest.raises(ChunkError, match=f"/{name} at offset 0"):
        ChunkSet(folder)


def test_a_broken_link_raises(folder):
    (folder / "part-3.msgpack").symlink_to("gone")
    with pytest.raises(ChunkError, match=r"part-3\.msgpack"):
        ChunkSet(folder)


def test_finding_nothing_is_an_error(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b")
    for name, cause in {"gone": "does not exist", "*.msgpack": "matches no", "": "only rows.csv"}.items():
        with pytest.raises(ChunkError, match=cause):
            ChunkSet(tmp_path / name)
    os.mkfifo(tmp_path / "pipe")
    for paths in ([], "", None, [3], tmp_path / "pipe"):
        with pytest.raises(ConfigError):
            ChunkSet(paths)
