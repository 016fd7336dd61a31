import json
import os
import pty
import subprocess
import sys
import termios

import numpy as np
import pytest

import shmloader as sl
from shmloader.cli import main

MODULE = """
import shmloader as sl

def read():
    yield from range(100)

def make():
    return sl.from_generator(read).map(abs)

loader = sl.Loader(read)
fails = make().map(lambda number: 1 / number)
"""
QUICK = ["--seconds", "0.4", "--workers", "1"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "to_tune.py").write_text(MODULE)
    yield
    sys.modules.pop("to_tune", None)


def test_files_with_a_table_a_plot_and_a_progress_bar(tmp_path):
    sl.write_chunks(({"x": np.ones(1 + i % 5)} for i in range(500)), "data")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [sys.executable, "-m", "shmloader", "tune", "data", "--buckets", "x", "--plot", "plot.svg"]
    out = subprocess.check_output(
        [*command, "--seconds", "0.6", "--workers", "1,2"], stderr=theirs, text=True
    )
    os.set_blocking(ours, False)
    assert b"%|" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert [line.split()[0] for line in out.splitlines()[:3]] == ["workers", "1", "2"]
    assert "Best: num_workers=" in out
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("target", ["to_tune:read", "to_tune.py:make"])
def test_a_name_in_a_module(target, capsys):
    assert main(["tune", target, "--json", *QUICK]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["best"] == 1 and report["trials"][0]["rate"] > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("nowhere", "nowhere"),
        ("no_such_module:read", "no_such_module"),
        ("to_tune:missing", "missing"),
        ("to_tune:loader", "is a Loader"),
        ("to_tune:fails", "ZeroDivisionError"),
        ("to_tune:read --plot plot.txt", ".png"),
        ("to_tune:read --plot nowhere/plot.png", "no folder"),
        ("to_tune:read --step-time -1", "step_time"),
    ],
)
def test_a_mistake_is_one_line(arguments, words, capsys):
    assert main(["tune", *arguments.split(), *QUICK]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert words in err
