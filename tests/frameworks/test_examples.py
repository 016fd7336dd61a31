"""The examples that need a framework."""

import re
import signal
import sys

import torch
from support.launching import EXAMPLES, offline, run_example, run_together


def numbers(text):
    return list(map(float, re.findall(r"\d+(?:\.\d+)?", text)))


def test_a_classifier_learns_from_label_sorted_files_in_one_epoch():
    images, accuracy = numbers(run_example("image_classifier.py"))
    assert images == 600
    assert accuracy > 0.95


def test_real_text_keeps_to_the_token_budget_with_little_padding():
    served, texts, largest, padding = numbers(run_example("token_budget.py"))
    assert served == texts > 1000
    assert 1900 < largest <= 2048
    assert padding < 10


def test_a_killed_and_resumed_run_ends_with_the_same_weights(tmp_path):
    script, broken, whole = [sys.executable, EXAMPLES / "resume.py"], tmp_path / "a.pt", tmp_path / "b.pt"
    run_example("resume.py", broken, "--kill-at", 70, status=-signal.SIGKILL)
    halfway = torch.load(broken)["model"]
    resumed, unbroken = run_together([*script, broken], [*script, whole])
    assert resumed == "resuming after step 60\nfinished after step 150\n"
    assert unbroken == "finished after step 150\n"
    torch.testing.assert_close(torch.load(broken)["model"], torch.load(whole)["model"], rtol=0, atol=0)
    assert not torch.equal(halfway["0.weight"], torch.load(whole)["model"]["0.weight"])


def test_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    addresses = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"
    [output] = run_together(offline(*torchrun, *addresses, EXAMPLES / "distributed.py"))
    first, second = map(numbers, output.splitlines())
    assert first[:3] == [0, 1025, 2]
    assert second == [1, 1025, 2, 0]
