import gzip
import io
import pickle
import re
import struct

import msgpack
import numpy as np
import pytest
from chunks import fuzz
from chunks.support import read, rows, run_python, write, write_records

from shmloader.chunks import ChunkSet
from shmloader.columns.filed import unfile
from shmloader.errors import ChunkError


def assert_refused(path, cause="", **options):
    with pytest.raises(ChunkError, match=re.escape(str(path)) + r" at offset \d+: .*" + cause):
        read(path, **options)
        ChunkSet(path).check_index(0)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_cut_or_a_changed_byte_shows_at_every_position(tmp_path, compression):
    whole = write(tmp_path / "a", rows(6), chunk_bytes=60, compression=compression).read_bytes()
    for at in range(len(whole)):
        changes = (whole[:at] + bytes([whole[at] ^ bits]) + whole[at + 1 :] for bits in (1, 0x80, 0xFF))
        for number, damaged in enumerate([whole[:at], whole[at + 1 :] or b"\xc1", *changes]):
            if number != 1 or len(damaged) > 17:  # without its start, it is ours only by its end
                (path := tmp_path / f"{at}-{number}").write_bytes(damaged)
                assert_refused(path)


def test_bytes_after_the_index_and_joined_files_are_refused(tmp_path):
    whole = write(tmp_path / "a", rows(6)).read_bytes()
    for tail in (b"\n", whole):
        (tmp_path / "a").write_bytes(whole + tail)
        assert_refused(tmp_path / "a")


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    path = write(tmp_path / "a", rows(1))
    path.write_bytes(path.read_bytes().replace(b"chunks\x01", b"chunks\x02"))
    assert_refused(path, "version is 2.*Upgrade")


def test_a_changed_large_row_is_found_wherever_it_is_read(tmp_path):
    path = write(tmp_path / "a", [np.full(20000, i, np.uint8) for i in range(3)])
    path.write_bytes(path.read_bytes().replace(b"\x01" * 20000, b"\x01" * 19999 + b"\x07"))
    assert_refused(path, "a row fails")
    chunks = ChunkSet(path)
    table = unfile(chunks.read(0, leave_large=True), lambda source: chunks.read_rows)
    assert [row[0] for row in table.take(np.array([0, 2])).samples()] == [0, 2]
    with pytest.raises(ChunkError, match="a row fails"):
        table.samples()


@pytest.mark.parametrize("save", [write, write_records])
def test_a_file_that_changes_after_opening_is_refused(tmp_path, save):
    chunks = ChunkSet(save(tmp_path / "a", [{"id": 1}, {"id": 2}]))
    for change in (
        lambda path: save(path, [{"id": 1}, {"id": 3}]),
        lambda path: save(path, []),
        lambda path: path.unlink(),
    ):
        change(tmp_path / "a")
        with pytest.raises(ChunkError, match="at offset"):
            chunks.read(0)


def test_a_foreign_file_cut_inside_a_record_names_where_that_starts(tmp_path):
    records = [msgpack.packb({"id": i * 1000, "text": "abc" * i, "x": [0.5] * i}) for i in range(4)]
    starts = np.cumsum([0, *map(len, records)])
    for at in range(1, starts[-1]):
        (path := tmp_path / str(at)).write_bytes(b"".join(records)[:at])
        if at in starts:
            assert len(read(path)) == starts.searchsorted(at)
        else:
            with pytest.raises(ChunkError, match=f"offset {starts[starts < at][-1]}: .*cut short"):
                ChunkSet(path)


def test_an_array_of_maps_cut_anywhere_is_refused(tmp_path):
    whole = msgpack.packb([{"id": i} for i in range(20)])
    for at in range(1, len(whole)):
        (path := tmp_path / str(at)).write_bytes(whole[:at])
        assert_refused(path, "cut short")


def npy():
    np.save(buffer := io.BytesIO(), np.zeros(5))
    return buffer.getvalue()


OTHER_CONTENT = {
    "text": b"Hello, world\n",
    "json": b'{"id": 1}\n{"id": 2}\n',
    "csv": "\ufeffid,name\r\n1,Zoë\r\n".encode(),
    "cyrillic": "привет, мир\n".encode(),
    "utf-16": '{"id": 1}\n'.encode("utf-16"),
    "latin-1": "name\ncafé\nthé au lait\n".encode("latin-1"),
    "zeros": bytes(5000),
    "gzip": gzip.compress(msgpack.packb({"id": 1}), mtime=0),
    "pickle": pickle.dumps([1, 2, 3]),
    "npy": npy(),
    **{f"noise {seed}": np.random.default_rng(seed).bytes(3000) for seed in range(20)},
}


@pytest.mark.parametrize("kind", OTHER_CONTENT)
def test_a_file_that_is_not_messagepack_is_refused(tmp_path, kind):
    (path := tmp_path / "data.msgpack").write_bytes(OTHER_CONTENT[kind])
    assert_refused(path)


def sparse(path, start, size):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(size)


def test_false_claims_and_sizes_past_the_limits_are_refused_in_little_memory(tmp_path):
    field = b"\x81\xa1x"
    causes = {}
    for marker in b"\xc6\xdb\xdd\xdf\xc9":
        for start in (b"", field):
            claim = start + struct.pack(">BI", marker, 2**32 - 2) + b"\x80\x80"
            (path := tmp_path / f"claim-{marker}-{len(start)}").write_bytes(claim)
            causes[path] = "cut short"
    for name, opener in {"lists": b"\x91", "maps": field}.items():
        for depth in (129, 1000, 2_000_000):
            (path := tmp_path / f"{name}-{depth}").write_bytes(field + opener * depth + b"\x01")
            causes[path] = "limit of 128"
    sparse(tmp_path / "huge", field + struct.pack(">BI", 0xC6, 3 << 30), (3 << 30) + 8)
    sparse(tmp_path / "long", field + struct.pack(">BI", 0xDD, 1 << 30), (1 << 30) + 8)
    shape = {b"nd": True, b"type": "<f8", b"kind": b"", b"shape": [1 << 20, 1 << 20], b"data": b"1234"}
    causes |= {tmp_path / "huge": "limit of 2 GiB", tmp_path / "long": "items, past the limit"}
    causes[write_records(tmp_path / "shape", [{"x": shape}])] = "buffer is too small"
    for name, (shape, cause) in {"more": ([1 << 40], "limit of 3 GiB"), "less": ([8], "decompress")}.items():
        path = write(tmp_path / name, [np.zeros(200 << 20, np.uint8)], compression="zstd")
        objects = fuzz.objects_of(path.read_bytes())
        objects[1]["columns"][0][0] = shape
        path.write_bytes(fuzz.sealed(objects))
        causes[path] = cause
    code = """
        from shmloader.errors import ChunkError
        for path in sys.argv[1:]:
            try:
                ChunkSet(path).read(0)
            except ChunkError as error:
                print(error)
    """
    result = run_python(code, *causes, memory=64 << 20, timeout=20)
    assert result.stderr == ""
    for (path, cause), message in zip(causes.items(), result.stdout.splitlines(), strict=True):
        assert message.startswith(f"{path} at offset")
        assert cause in message


def test_the_parsers_survive_fuzzing(tmp_path):
    outcomes = fuzz.run(tmp_path, seed=0, rounds=2500)
    assert outcomes["read"] > 100
    assert outcomes["refused"] > 100
