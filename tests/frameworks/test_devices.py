"""TorchLoader's `device`. The "meta" device takes the same path as a GPU, apart from the copy itself."""

import gc
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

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


def numbered(size, count=400):
    return lambda: (np.full(size, i, np.float32) for i in range(count))


def extremes_of_a_lagging_gpu(batches):
    extremes = []
    for batch in batches:
        torch.cuda._sleep(5_000_000)
        extremes.append(torch.stack(batch.aminmax(dim=1)))
    return torch.cat(extremes, dim=1).tolist()


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("size", "memory"), [(1000, "1MiB"), (10_000, "4MiB"), (3_000_001, "999MB")])
def test_values_are_right_when_the_gpu_lags_and_slots_are_reused(size, memory, workers):
    options = {"batch_size": 4, "memory": memory, "num_workers": workers}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats().get("active_bytes.all.current", 0)
    with TorchLoader(numbered(size), device="cuda", **options) as loader:
        assert extremes_of_a_lagging_gpu(loader) == [list(range(400))] * 2
    assert torch.cuda.memory_stats()["active_bytes.all.peak"] - before < 6 * 16 * size + (1 << 20)


@needs_gpu
def test_each_step_may_have_a_stream_of_its_own():
    streams, sums = [torch.cuda.Stream() for _ in range(3)], []
    with TorchLoader(numbered(100_000, 200), batch_size=1, device="cuda", memory="16MiB") as loader:
        batches = iter(loader)
        for i in range(200):
            with torch.cuda.stream(streams[i % 3]):
                batch = next(batches)
                torch.cuda._sleep(3_000_000 * (i % 4))
                sums.append(batch.double().sum())
    torch.cuda.synchronize()
    assert torch.stack(sums).tolist() == [100_000 * i for i in range(200)]


@needs_gpu
def test_a_driver_that_refuses_to_pin_costs_only_a_copy(monkeypatch):
    register = torch.cuda.cudart().cudaHostRegister
    monkeypatch.setattr(
        torch.cuda.cudart(), "cudaHostRegister", lambda at, size, _: register(at, size, 0xFFF0)
    )
    with TorchLoader(numbered(100_000, 40), batch_size=4, device="cuda", num_workers=1) as loader:
        assert extremes_of_a_lagging_gpu(loader) == [list(range(40))] * 2


@needs_gpu
def test_a_cuda_graph_can_be_captured_between_batches():
    def rising():
        return (np.full(i * 500_000, i, np.float32) for i in range(1, 9))

    total = torch.zeros((), device="cuda")
    with TorchLoader(rising, batch_size=1, device="cuda", num_workers=1) as loader:
        for batch in loader:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for _ in range(300):
                    total += batch[0, -1]
            graph.replay()
    assert total.item() == 300 * sum(range(1, 9))


@needs_gpu
@pytest.mark.parametrize("closes", [True, False])
def test_pinned_memory_is_given_back(closes):
    def aliases():
        return Path("/proc/self/maps").read_text().count("shmloader-ring")

    gc.collect()
    before = aliases()
    for workers in (1, 0):  # a second ring may come to lie where the first did
        loader = TorchLoader(numbered(1_000_000, 40), batch_size=4, device="cuda", num_workers=workers)
        assert extremes_of_a_lagging_gpu(loader) == [list(range(40))] * 2
        assert aliases() > before + 1
        if closes:
            loader.close()
            assert aliases() <= before + 1
        del loader
        assert aliases() == before


@needs_gpu
def test_a_batch_sent_ahead_in_inference_mode_can_be_trained_on():
    with TorchLoader(np.ones((3, 100_000), np.float32), batch_size=1, device="cuda", num_workers=1) as loader:
        batches = iter(loader)
        loader.peek()
        time.sleep(0.5)  # for the next batch to arrive
        with torch.inference_mode():
            next(batches)
        assert loader._courier._ahead is not None
        assert not next(batches).is_inference()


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
