import json
import os
import pty
import subprocess
import sys
import termios

import msgpack_numpy
import numpy as np
import pytest
from chunks.support import exact, ids, read, rows, run_python, write, write_records

from shmloader.chunks import write_chunks
from shmloader.cli import COMMANDS, main, shuffling


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Returns its JSON report, or with `fails`, its one line of error."""
    monkeypatch.chdir(tmp_path)

    def run(command, fails=False):
        try:
            status = main([*command.split(), "--json"])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        assert (status != 0, err.count("\n")) == (fails, fails), err
        return err if fails else json.loads(out)

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


def test_reports_in_words_and_a_progress_bar_on_a_terminal(tmp_path):
    write_chunks(rows(30), tmp_path / "data")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    os.set_blocking(ours, False)
    for command, words in {
        "verify data": "intact: 30",
        "convert data copy": "wrote 30 samples",
        "split data parts --parts 2": "wrote 15 samples",
        "info data": "x   float32 [?]",
    }.items():
        arguments = [sys.executable, "-m", "shmloader", *command.split()]
        assert words in subprocess.check_output(arguments, cwd=tmp_path, stderr=theirs, text=True)
        if command != "info data":
            assert b"%|" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


def test_info(cli):
    write_chunks(({"x": np.ones((i, 2), "i2"), "m": {"s": "a", "y": 1.0}} for i in range(9)), "data")
    report = cli("info data")
    assert (report["samples"], report["files"], report["layouts"]) == (9, 1, {"shmloader": 1})
    assert report["fields"] == {
        "x": {"type": "int16", "shape": [None, 2]},
        "m.s": {"type": "str"},
        "m.y": {"type": "float64", "shape": []},
    }


def test_verify_names_every_damaged_file(cli, tmp_path, capsys):
    paths = write_chunks(rows(200), "data", file_bytes=1000)
    (tmp_path / "data/empty.msgpack").touch()
    assert cli("verify data") == {"ok": True, "samples": 200, "files": len(paths) + 1, "errors": []}
    os.truncate(paths[0], 500)
    os.truncate(paths[2], 0)
    paths[1].write_bytes((whole := paths[1].read_bytes())[:400] + b"damage" + whole[406:])
    assert "(and 2 more)" in cli("verify data", fails=True)
    assert main(["verify", "data", "--json"]) == 1
    errors = json.loads(capsys.readouterr().out)["errors"]
    assert [error.partition(" at offset")[0] for error in errors] == list(map(str, paths[:3]))
    paths[0].unlink()
    assert "is missing" in cli("verify data", fails=True)


def test_convert_numpy(cli):
    x = np.arange(600_000, dtype=">f4").reshape(1000, 20, 30)
    names = np.array([f"n{i}" for i in range(1000)])
    np.save("c.npy", x)
    np.save("fortran.npy", np.asfortranarray(x))
    with open("twice.npy", "wb") as file:
        np.save(file, x[:400])
        np.save(file, x[400:])
    for name in ("c", "fortran", "twice"):
        assert cli(f"convert {name}.npy {name}.msgpack")["samples"] == 1000
        assert exact(read(f"{name}.msgpack")) == exact(list(x))
    np.savez_compressed("a.npz", x=np.asfortranarray(x), id=np.arange(1000), name=names, classes=np.arange(3))
    assert "classes (3,)" in cli("convert a.npz out", fails=True)
    cli("convert a.npz out --fields x,id,name --compression zstd")
    assert exact(read("out")) == exact([{"x": x[i], "id": np.int64(i), "name": f"n{i}"} for i in range(1000)])


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_convert_refuses_cut_arrays_and_objects(cli, tmp_path, save):
    with open("objects", "wb") as file:
        save(file, np.array([{}]))
    assert "Python objects" in cli("convert objects out", fails=True)
    with open("whole", "wb") as file:
        save(file, np.arange(20))
    whole = (tmp_path / "whole").read_bytes()
    for at in range(0, len(whole), 7):
        (tmp_path / "cut.npy").write_bytes(whole[:at])
        assert "cut.npy at offset" in cli("convert cut.npy out", fails=True)
    assert not (tmp_path / "out").exists()


def test_convert_json_lines(cli, tmp_path):
    records = [
        {"id": 2**70, "text": "é\u2028\U0001f600", "x": [1, 2.5], "nd": True},
        {"text": "", "id": 1, "x": [], "nd": None},
        {"__ndarray__": True, "dtype": "<f4", "shape": [1], "data": [1.0]},
    ]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    for text in ("\n".join(lines), "\ufeff" + "\r\n\r\n".join(lines) + "\r\n", json.dumps(records)):
        (tmp_path / "a.jsonl").write_bytes(text.encode())
        cli("convert a.jsonl out --overwrite")
        assert exact(read("out")) == exact(records)
    for bad, cause in {
        b'{"a": 1}\n\n{"a":\n': "line 3",
        b'"\xe9"': "UTF-8",
        b"": "is empty",
        b"[" * 200 + b"]" * 200: "128",
    }.items():
        (tmp_path / "a.jsonl").write_bytes(bad)
        assert cause in cli("convert a.jsonl out --overwrite", fails=True)
    assert len(read("out")) == 3


def test_convert_a_folder_of_mixed_formats_in_order(cli, tmp_path):
    write_records(tmp_path / "in/10.msgpack", [{"id": np.array([3, 4])}], msgpack_numpy.packb)
    write(tmp_path / "in/1", [{"id": 0}])
    (tmp_path / "in/2.jsonl").write_text('{"id": 1}\n')
    np.savez(tmp_path / "in/3.npz", id=[2])
    cli("convert in out --layout columns")
    cli("convert in/1 in/2.jsonl out --append")
    assert ids("out") == [0, 1, 2, 3, 4, 0, 1]


def test_convert_and_split_stream(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (250_000, 1000))
    code = """
        os.chdir(sys.argv[1])
        assert not shmloader.cli.main("convert a.npy out --compression zstd".split())
        assert not shmloader.cli.main("split out parts --parts 2 --shuffle --compression zstd".split())
    """
    result = run_python(code, tmp_path, memory=200 << 20)
    assert (result.stderr, result.stdout.count("wrote 125000 samples")) == ("", 2)


@pytest.mark.parametrize(
    ("sizes", "counts"),
    [
        ("--count 100", [100, 3]),
        ("--counts 3,50 50", [3, 50, 50]),
        ("--fraction 0.8", [82, 21]),
        ("--fractions 0.7 0.2 0.1", [72, 21, 10]),
        ("--fractions 1/3,0.3333333,0.3333333", [34, 35, 34]),
        ("--fractions 0.001", [0, 103]),
        ("--parts 4", [26, 26, 26, 25]),
    ],
)
def test_split_loses_none(cli, sizes, counts):
    write_chunks(rows(103), "data", file_bytes=500)
    parts = cli(f"split data out {sizes}")["parts"]
    assert [part["samples"] for part in parts] == [len(read(part["path"])) for part in parts] == counts
    assert exact(read("out")) == exact(rows(103))


@pytest.mark.parametrize("pile_bytes", [2000, 1 << 20])
@pytest.mark.parametrize("odd", [[], [{"id": 1000}]])
def test_split_shuffles_whole_by_the_seed(cli, monkeypatch, pile_bytes, odd):
    monkeypatch.setattr(shuffling, "PILE_BYTES", pile_bytes)
    write_chunks(samples := rows(1000) + odd, "data", chunk_bytes=2000)
    for name, seed in {"a": 1, "again": 1, "other": 2}.items():
        cli(f"split data {name} --fraction 0.8 --names train,test --seed {seed}")
    assert ids("a") == ids("again") != ids("other")
    assert exact(sorted(read("a"), key=lambda sample: sample["id"])) == exact(samples)
    assert abs(np.mean(ids("a/test")) - 500) < 80
    assert abs(np.corrcoef(ids("a/train")[1:], ids("a/train")[:-1])[0, 1]) < 0.15
    assert len(os.listdir("a/train")) == 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("nonsense", "invalid choice"),
        ("info gone", "does not exist"),
        ("convert data", "DST"),
        ("convert data data --overwrite", "input"),
        ("convert data data/more", "input"),
        ("convert data/*.msgpack data --append", "input"),
        ("convert one.msgpack one.msgpack --overwrite", "input"),
        ("convert one.msgpack link.msgpack --overwrite", "input"),
        ("convert link.msgpack . --overwrite", "input"),
        ("convert data one.msgpack", "--overwrite"),
        ("convert one.msgpack data", "overwrite or append"),
        ("convert data one.msgpack/below", "Not a directory"),
        ("convert data out --fields y", "'y'"),
        ("convert data out --file-bytes much", "size"),
        ("split data out", "--fractions"),
        ("split data out --count 11", "there are 10"),
        ("split data out --fractions 0.8 0.3", "more than 1"),
        ("split data out --fraction nan", "positive"),
        ("split data out --parts 2 --names a", "2 different"),
        ("split data data --parts 2", "input"),
        ("split data . --parts 2 --names data,b --overwrite", "input"),
        ("split data parts --parts 3", "already holds"),
        ("split data parts --parts 2 --overwrite", "part-2"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(cli, tmp_path, command, cause):
    write_chunks(rows(10), "data")
    (tmp_path / "link.msgpack").symlink_to(write(tmp_path / "one.msgpack", rows(3)))
    cli("split data parts --parts 3")
    before = contents(tmp_path)
    assert cause in cli(command, fails=True)
    assert contents(tmp_path) == before


def test_demo(cli):
    report = cli("demo --files 8 --workers 2")
    assert report["each_once"]
    assert report["lines"] > 1000
    assert 0 < report["padding"] < 0.3
