"""TorchLoader on the CPU. Where samples hold tensors, most cases fork, to spare workers torch's import."""

import gc
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import shmloader as sl
from shmloader.torch import TorchLoader, from_iterable_dataset

FORKED = {"num_workers": 2, "start_method": "fork"}
Pair = namedtuple("Pair", "x y")
TABLE = torch.arange(46.0).view(23, 2)
NAMES = [
    "bool",
    "bfloat16",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
    *(f"complex{bits}" for bits in (32, 64, 128)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
]

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:.*fork")


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (type(ours), ours.dtype, ours.shape) == (torch.Tensor, theirs.dtype, theirs.shape)
        assert ours.flatten().view(torch.uint8).equal(theirs.flatten().view(torch.uint8))
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    else:
        assert ours == theirs


def epoch_of(source, **options):
    with TorchLoader(source, **FORKED | options) as loader:
        return list(loader)


def is_in_shared_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:" in line
    return False


class Made(torch.utils.data.Dataset):
    def __init__(self, make, count=23):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return self.make(i)


class Unaware(IterableDataset):
    def __iter__(self):
        return (torch.tensor(i) for i in range(23))


class Seeding(IterableDataset):
    """It asks, but does not divide."""

    def __iter__(self):
        generator = np.random.default_rng(get_worker_info().seed)
        return ((i, generator.random()) for i in range(23))


class Dividing(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        self.left = list(range(info.id, 23, info.num_workers) if info else range(23))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


DATASETS = {
    "tensors": TensorDataset(TABLE, torch.arange(23)),
    "subset": Subset(TensorDataset(TABLE), [5, 3, 22, 0, 3, 9, 1]),
    "concat": ConcatDataset([TensorDataset(TABLE), TensorDataset(-TABLE[:4])]),
    "stack": StackDataset(a=TABLE, b=list(range(23))),
    "numbers": Made(lambda i: (i, i / 2, i % 2 == 0, np.float32(i), np.uint8(i))),
    "arrays": Made(lambda i: {"image": np.full((3, 4), i, np.uint8).T, "name": f"n{i}", "raw": b"x" * i}),
    "nested": Made(lambda i: OrderedDict(a={"b": Pair(torch.tensor(i), TABLE[i].half())}, c=torch.ones(0))),
    "strided": Made(lambda i: TABLE.T[:, i]),
    "bare": TABLE,
    "iterable": Unaware(),
    "dividing": Dividing(),
    "chained": Unaware() + Unaware(),
}


@pytest.mark.parametrize("name", DATASETS)
def test_unshuffled_it_agrees_with_dataloader(name):
    dataset = DATASETS[name]
    assert_same(epoch_of(dataset, batch_size=5), list(DataLoader(dataset, batch_size=5)))
    collated = epoch_of(dataset, batch_size=5, collate=default_collate, last_batch="drop")
    assert_same(collated, list(DataLoader(dataset, batch_size=5, drop_last=True)))
    assert_same(epoch_of(dataset), list(DataLoader(dataset, batch_size=None)))


def test_where_the_structure_differs_from_dataloaders():
    dataset = Made(lambda i: ([i, i + 1, i + 2], Pair("a", None), [TABLE[i], TABLE[i]]), 2)
    [batch] = epoch_of(dataset, batch_size=2)
    assert type(batch) is tuple
    assert batch[0].tolist() == [[0, 1, 2], [1, 2, 3]]
    assert batch[1] == Pair(["a", "a"], [None, None])
    assert batch[2].shape == (2, 2, 2)


def every_dtype(i):
    return {name: torch.full((3,), 2.0 ** (i % 4)).to(getattr(torch, name)) for name in NAMES}


@pytest.mark.parametrize(
    "options",
    [{}, {"collate": default_collate}, {"map_batch": dict}, {"pad": 0}, {"num_workers": 0}],
    ids="-".join,
)
def test_every_dtype_is_kept(options):
    dataset = Made(every_dtype)
    assert_same(epoch_of(dataset, batch_size=5, **options), list(DataLoader(dataset, batch_size=5)))


def test_dtypes_that_numpy_lacks_survive_fresh_workers_padding_and_files(tmp_path):
    rows = [torch.arange(1, n + 1).bfloat16() / 3 for n in (3, 1, 4, 2)]
    expected = [pad_sequence(rows[i : i + 2], batch_first=True, padding_value=0.1) for i in (0, 2)]
    assert_same(epoch_of(rows, batch_size=2, pad=0.1, start_method="spawn"), expected)
    assert_same(epoch_of(rows, batch_size=4, pad=sl.Ragged), [rows])
    assert_same(epoch_of(TABLE.bfloat16(), batch_size=20), TABLE.bfloat16().split(20))
    sl.write_chunks(rows, tmp_path)
    assert_same(epoch_of(tmp_path, batch_size=2, pad=0.1, start_method="spawn"), expected)


def test_map_batch_keeps_bfloat16_unless_it_casts():
    def both(batch):
        return batch[:, ::-1], batch.astype(np.float32)

    assert_same(
        epoch_of(TABLE.bfloat16(), batch_size=23, map_batch=both), [(TABLE.flip(1).bfloat16(), TABLE)]
    )


def test_a_plain_loader_gives_bfloat16_as_exact_float32():
    values = (TABLE / 7).bfloat16()
    with sl.Loader(TensorDataset(values), batch_size=23, **FORKED) as loader:
        [(batch,)] = loader
    assert batch.dtype == np.float32
    assert (batch == values.float().numpy()).all()


def test_a_packed_dtype_keeps_its_bits():
    packed = torch.arange(24, dtype=torch.uint8).view(6, 4).view(torch.float4_e2m1fn_x2)
    assert_same(epoch_of(TensorDataset(packed), batch_size=6), [(packed,)])


def test_arrays_of_other_kinds():
    sample = {
        "brain": np.full(2, 1.5, ml_dtypes.bfloat16),
        "big": np.arange(2, dtype=">i4"),
        "long": np.arange(2, dtype=np.ulonglong),
        "day": np.array(["2020-01-01"], "M8[D]"),
        "text": np.array(["a"]),
    }
    for batch_size in (None, 1):
        [batch] = epoch_of([sample], batch_size=batch_size)
        assert [batch[key].dtype for key in ("brain", "big", "long")] == [
            torch.bfloat16,
            torch.int32,
            torch.uint64,
        ]
        assert [batch[key].flatten().tolist() for key in ("brain", "big")] == [[1.5, 1.5], [0, 1]]
        assert type(batch["day"]) is type(batch["text"]) is np.ndarray


@pytest.mark.parametrize("options", [{}, {"collate": default_collate}, {"map_batch": dict}], ids="-".join)
def test_no_dtype_is_copied_in_the_caller(options):
    def sample(i):
        return {"large": torch.ones(20_000).bfloat16(), "small": torch.ones(3).bfloat16(), "plain": TABLE[0]}

    with TorchLoader(Made(sample, 64), batch_size=8, **FORKED, **options) as loader:
        shared = [{key for key, tensor in batch.items() if is_in_shared_memory(tensor)} for batch in loader]
    assert shared == [{"large", "small", "plain"}] * 8


def test_workers_do_not_import_torch_for_numpy_samples():
    def read():
        for _ in range(500):
            yield "torch" in sys.modules

    assert not torch.cat(epoch_of(read, batch_size=4, start_method="spawn")).any()


def test_kept_tensors_and_slices_outlast_the_ring_and_the_loader():
    def read():
        return (np.full(50_000, i, np.float32) for i in range(800))

    kept = [batch[:, -1] for batch in TorchLoader(read, batch_size=4, memory="32MiB", num_workers=2)]
    gc.collect()
    assert torch.cat(kept).tolist() == list(range(800))


@pytest.mark.parametrize("options", [{}, {"collate": default_collate}], ids="-".join)
def test_batches_are_independent_for_autograd_also_after_a_look_in_inference_mode(options):
    weight = torch.ones(2, requires_grad=True)
    with TorchLoader(TABLE, batch_size=2, **FORKED, **options) as loader:
        with torch.inference_mode():
            loader.peek()
        losses = [(batch.add_(1) * weight).sum() for batch in loader]
    sum(losses).backward()
    assert weight.grad.equal((TABLE + 1).sum(0))


@dataclass
class Collated:
    padded: torch.Tensor
    extras: OrderedDict


def test_a_collate_result_keeps_its_types_and_its_arrays_become_tensors():
    def collate(rows):
        extras = OrderedDict(lengths=[np.array([len(row) for row in rows])], packed=pack_sequence(rows), n=2)
        return Collated(pad_sequence(rows, batch_first=True), extras)

    rows = [torch.ones(3), torch.ones(1)]
    [batch] = epoch_of(rows, batch_size=2, collate=collate)
    assert (type(batch), type(batch.extras)) == (Collated, OrderedDict)
    assert batch.padded.tolist() == [[1, 1, 1], [1, 0, 0]]
    assert_same(batch.extras, {"lengths": [torch.tensor([3, 1])], "packed": pack_sequence(rows), "n": 2})


def test_padding_info_and_spec():
    rows = [{"x": [1] * n} for n in (1, 3)]
    with TorchLoader(rows, batch_size=2, pad=sl.Pad(mask="mask"), **FORKED) as loader:
        assert loader.spec == {"x": ((2, 3), torch.int64), "mask": ((2, 3), torch.bool)}
        [(batch, info)] = loader.with_info()
    assert batch["mask"].sum(1).tolist() == info.lengths["x"].tolist() == [1, 3]


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_an_iterable_dataset_gives_each_sample_once(workers):
    for source in (Unaware(), Dividing(), from_iterable_dataset(Dividing(), shards=4)):
        with TorchLoader(source, batch_size=4, **FORKED | {"num_workers": workers}) as loader:
            assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [list(range(23))] * 2
    assert get_worker_info() is None


def test_torchs_initial_seed_differs_by_sample_and_repeats():
    source, epochs = sl.from_sequence(range(2000)).map(lambda _: torch.initial_seed() % (1 << 62)), []
    for workers in (0, 2):
        with TorchLoader(source, batch_size=2000, **FORKED | {"num_workers": workers}) as loader:
            epochs.append(loader.peek().tolist())
    assert epochs[0] == epochs[1] and len(set(epochs[0])) == 2000


def test_an_iterable_dataset_that_only_seeds_itself_draws_anew_each_epoch():
    def two_epochs():
        with TorchLoader(Seeding(), batch_size=30, **FORKED) as loader:
            return [[field.tolist() for field in batch] for _ in range(2) for batch in loader]

    first, second = two_epochs()
    assert first[0] == second[0] == list(range(23))
    assert first[1] != second[1]
    assert two_epochs() == [first, second]


def test_shards_of_an_iterable_dataset_go_to_ranks_and_are_refused_if_they_are_copies():
    source = from_iterable_dataset(Dividing(), shards=5)
    shares = [epoch_of(source, partition=sl.Partition(rank, 2, even=False)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(23))
    for dataset in (Unaware(), Seeding()):
        with pytest.raises(sl.ConfigError, match="does not divide its samples"):
            epoch_of(from_iterable_dataset(dataset, shards=2))


class SlicingOneShuffle(IterableDataset):
    def __init__(self):
        self.parts = {"generator": np.random.default_rng(0)}

    def __iter__(self):
        info = get_worker_info()
        return iter(self.parts["generator"].permutation(23)[info.id :: info.num_workers].tolist())


@pytest.mark.parametrize("options", [{}, {"start_method": "spawn"}, {"num_workers": 0}], ids="-".join)
def test_shards_that_slice_one_shuffle_still_give_each_sample_once(options):
    assert sorted(epoch_of(from_iterable_dataset(SlicingOneShuffle(), shards=4), **options)) == list(
        range(23)
    )


def test_a_sampler_is_told_the_epoch_by_any_of_three_ways():
    sampler, model = (DistributedSampler(range(23), num_replicas=2, rank=1) for _ in range(2))
    with TorchLoader(sl.from_sequence(range(23), sampler=sampler), batch_size=5, **FORKED) as loader:
        for epoch, told in zip((0, 1, 5, 2), (sampler, sampler, loader, loader.sampler), strict=True):
            told.set_epoch(epoch)
            model.set_epoch(epoch)
            assert (len(loader), len(loader.sampler), list(loader.sampler)) == (3, 12, list(model))
            assert torch.cat(list(loader)).tolist() == list(model)


def test_a_weighted_sampler_draws_as_it_would_for_dataloader():
    def sampler():
        return WeightedRandomSampler(range(23), 40, generator=torch.Generator().manual_seed(1))

    theirs = DataLoader(TABLE, 8, sampler=sampler())
    with TorchLoader(sl.from_sequence(TABLE, sampler=sampler()), batch_size=8, **FORKED) as loader:
        assert_same([*loader, *loader], [*theirs, *theirs])


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        (TABLE, {"collate_fn": list}, TypeError, "use collate"),
        (TABLE, {"drop_last": True}, TypeError, 'last_batch="drop"'),
        (TABLE, {"device": "gpu"}, sl.ConfigError, "device must be"),
        (TABLE, {"device": "cuda:99"}, sl.ConfigError, "CUDA devices"),
        (DataLoader(TABLE), {}, sl.ConfigError, "the data set itself"),
    ],
)
def test_mistakes_name_the_remedy(source, options, error, words):
    with pytest.raises(error, match=words):
        TorchLoader(source, **options)
