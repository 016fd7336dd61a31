"""TorchLoader's `device`. The "meta" device takes the same path as a GPU, apart from the copy itself."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import shmloader as sl
from shmloader.torch import TorchLoader

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["meta", pytest.param("cuda", marks=needs_gpu)]


def lengths(batches):
    return [batch["x"].shape[1] for batch in batches]


def growing():
    return ({"x": np.full(i, i), "name": str(i)} for i in range(1, 9))


@pytest.mark.parametrize("device", DEVICES)
def test_sending_ahead_changes_neither_the_order_nor_the_saved_position(device):
    with TorchLoader(growing, batch_size=1, device=device, num_workers=1) as loader:
        batches = iter(loader)
        assert lengths([next(batches), next(batches), loader.peek(), next(batches)]) == [1, 2, 3, 3]
        state = loader.state_dict()
        assert lengths(loader) == list(range(1, 9))
        loader.load_state_dict(state)
        rest = list(loader.with_info())
    assert lengths(batch for batch, _ in rest) == [4, 5, 6, 7, 8]
    assert [info.last for _, info in rest] == [False] * 4 + [True]
    assert {batch["x"].device.type for batch, _ in rest} == {device}
    assert rest[0][0]["name"] == ["4"]


@pytest.mark.parametrize("device", DEVICES)
def test_an_error_waits_for_its_turn(device):
    def read():
        yield from growing()
        raise KeyError("late")

    batches = []
    with TorchLoader(read, batch_size=1, device=device, num_workers=1) as loader, pytest.raises(KeyError):
        batches += loader
    assert lengths(batches) == list(range(1, 9))


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


@pytest.mark.parametrize("device", DEVICES)
def test_all_tensors_of_a_collate_result_move(device):
    def collate(rows):
        return pack_sequence(rows), Graph(rows[0]), {"deep": [rows[1].bfloat16(), rows[1][:0], rows[1][0]]}

    rows = [torch.ones(3), torch.ones(2)]
    with TorchLoader(rows, batch_size=2, collate=collate, device=device, num_workers=0) as loader:
        [(packed, graph, rest)] = loader
    assert {tensor.device.type for tensor in (packed.data, graph.nodes, *rest["deep"])} == {device}
    assert packed.batch_sizes.is_cpu
    assert rest["deep"][0].dtype == torch.bfloat16


@needs_gpu
def test_values_are_right_when_the_gpu_lags_and_slots_are_reused():
    source = sl.from_generator(lambda: (np.full(500_000, i, np.float32) for i in range(400)))
    extremes = []
    with TorchLoader(source, batch_size=4, device="cuda", memory="128MiB") as loader:
        for batch in loader:
            torch.cuda._sleep(5_000_000)
            extremes.append(torch.stack(batch.aminmax(dim=1)))
    assert torch.cat(extremes, dim=1).tolist() == [list(range(400))] * 2


@needs_gpu
def test_copies_come_from_pinned_memory_on_another_stream():
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with (
        TorchLoader(np.ones((64, 100_000), np.float32), batch_size=8, device="cuda") as loader,
        torch.profiler.profile(activities=activities) as profile,
    ):
        for batch in loader:
            batch.mul_(2)
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    copies = [event for event in on_gpu if "HtoD" in event.name]
    steps = [event for event in on_gpu if "elementwise" in event.name]
    assert len(copies) == len(steps) == 8
    assert all("Pinned" in event.name for event in copies)
    assert not {event.device_resource_id for event in copies} & {event.device_resource_id for event in steps}
