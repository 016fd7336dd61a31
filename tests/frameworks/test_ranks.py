"""Real ranks that wait for each other at every step, so that one step too few would hang."""

import json
import sys

import pytest
from support.launching import offline, run_together

import shmloader as sl

GLOO = """
import json, sys
import torch, torch.distributed as dist
import shmloader as sl
from shmloader.torch import TorchLoader

rank, folder = int(sys.argv[1]), sys.argv[2]
options = {"partition": "auto", "batch_size": 4, "shuffle": True, "seed": rank, "num_workers": 1}
loaders = [  # made before the group starts, as Lightning's users do
    TorchLoader(sl.from_chunks(folder + "/data"), **options),
    TorchLoader([{"id": i, "x": [1] * (1 + i % 9)} for i in range(97)], **options,
                buckets=sl.Buckets("x", max_tokens=20, lengths=[1 + i % 9 for i in range(97)])),
]
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=3)
epochs = []
for loader in loaders:
    with loader:
        for _ in range(2):
            steps, expected = [], len(loader)
            for batch in loader:
                dist.all_reduce(ranks := torch.tensor(1))
                assert ranks == 3
                steps.append(batch["id"].tolist())
            assert len(steps) == expected
            epochs.append(steps)
try:
    len(TorchLoader(range(9)))
except sl.ConfigError as error:
    print(json.dumps({"epochs": epochs, "refusal": str(error)}))
dist.destroy_process_group()
"""

JAX = """
import json, sys
import jax, numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
import shmloader as sl
from shmloader.jax import JaxLoader

rank = int(sys.argv[1])
jax.distributed.initialize("127.0.0.1:29511", 2, rank, coordinator_bind_address="127.0.0.1:29511")
mesh = Mesh(np.array(jax.devices()), ("data",))
ids, rows = np.arange(33), NamedSharding(mesh, PartitionSpec("data"))
options = {"partition": "auto", "batch_size": 4, "shuffle": True, "seed": rank, "num_workers": 1}
report = {"local": [], "global": [], "real": [], "refusals": []}
for batch in JaxLoader(ids, **options):
    assert process_allgather(np.array(1)).sum() == 2
    report["local"].append(batch.tolist())
for batch, info in JaxLoader(ids, sharding=rows, last_batch="fill", **options).with_info():
    assert batch.shape == (8,) and len(batch.addressable_shards) == 2
    report["global"].append(jax.jit(lambda x: x.sum())(batch).item())
    mine = np.concatenate([shard.data for shard in batch.addressable_shards]).tolist()
    report["real"].append([mine[: info.size], sum(mine)])
for wrong in (
    {"sharding": rows},
    {"sharding": rows, "last_batch": "drop", "pad": 0},
    {"sharding": NamedSharding(mesh, PartitionSpec()), "last_batch": "drop"},
):
    try:
        JaxLoader(ids, **options, **wrong).peek()
    except sl.ConfigError as error:
        report["refusals"].append(str(error))
with open(f"{sys.argv[2]}/{rank}.json", "w") as file:
    json.dump(report, file)
"""


def each_once(*ranks):
    return sorted(i for steps in ranks for step in steps for i in step)


def test_three_gloo_ranks_with_uneven_files_finish_together_and_see_each_sample_once(tmp_path):
    (tmp_path / "data").mkdir()
    for start, end in ((0, 70), (70, 73), (73, 73), (73, 97)):
        with sl.ChunkWriter(tmp_path / "data" / f"{start}-{end}.msgpack") as writer:
            for i in range(start, end):
                writer.write({"id": i})
    outputs = run_together(*([sys.executable, "-c", GLOO, rank, tmp_path] for rank in range(3)))
    reports = list(map(json.loads, outputs))
    epochs = list(zip(*(report["epochs"] for report in reports), strict=True))
    assert len(epochs) == 4
    for ranks in epochs:
        assert len(set(map(len, ranks))) == 1
        assert each_once(*ranks) == list(range(97))
    assert epochs[0] != epochs[1]
    assert all('partition="auto"' in report["refusal"] for report in reports)


def test_two_jax_processes_finish_together_and_see_each_sample_once(tmp_path):
    both = '"$0" -c "$1" 0 "$2" & "$0" -c "$1" 1 "$2" && wait $!'
    command = offline("sh", "-c", both, sys.executable, JAX, tmp_path)
    run_together(command, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert len(first["local"]) == len(second["local"]) == 5
    assert each_once(first["local"], second["local"]) == list(range(33))
    assert each_once([real for real, _ in first["real"] + second["real"]]) == list(range(33))
    sums = [a[1] + b[1] for a, b in zip(first["real"], second["real"], strict=True)]
    assert first["global"] == second["global"] == sums
    for words, refusal in zip(("last_batch", "Pad(to=", "copies"), first["refusals"], strict=True):
        assert words in refusal


@pytest.mark.parametrize(
    ("environment", "partition", "outcome"),
    [
        ({}, "auto", [0, 1, 2, 3]),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "auto", [1, 3]),
        ({"RANK": "1", "WORLD_SIZE": "2"}, (0, 1), [0, 1, 2, 3]),
        ({"RANK": "1", "WORLD_SIZE": "2"}, sl.Partition(even=False), [1, 3]),
        ({"RANK": "-1", "WORLD_SIZE": "1"}, None, [0, 1, 2, 3]),
        ({"RANK": "1", "WORLD_SIZE": "2"}, None, r'"auto".*\(0, 1\)'),
        ({"WORLD_SIZE": "2"}, "auto", "RANK is not set"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "auto", "below its world_size"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "auto", "RANK must be a whole number"),
    ],
)
def test_before_a_framework_starts_the_environment_tells_the_rank(
    monkeypatch, environment, partition, outcome
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if isinstance(outcome, list):
        assert list(sl.Loader(range(4), partition=partition, num_workers=0)) == outcome
    else:
        with pytest.raises(sl.ConfigError, match=outcome):
            list(sl.Loader(range(4), partition=partition, num_workers=0))
