"""Hugging Face data sets, and a Transformers collator with a real tokenizer."""

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import (
    AutoTokenizer,
    BatchEncoding,
    DataCollatorForLanguageModeling,
    DataCollatorWithPadding,
)

import shmloader as sl
from shmloader.torch import TorchLoader, from_iterable_dataset

FORKED = {"num_workers": 2, "start_method": "fork"}
TEXTS = [f"Sentence {i} is " + "very " * (i % 11) + "short." for i in range(50)]

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    columns = {"id": range(50), "text": TEXTS, "x": [[i, 0.5] for i in range(50)]}
    datasets.Dataset.from_dict(columns).save_to_disk(folder)
    return datasets.load_from_disk(folder)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")


def ids_of(source, **options):
    with TorchLoader(source, batch_size=8, **FORKED | options) as loader:
        return torch.cat([batch["id"] for batch in loader]).tolist()


@pytest.mark.parametrize("format", [None, "numpy", "torch"])
@pytest.mark.parametrize("streaming", [False, True])
def test_every_format_gives_the_rows(dataset, format, streaming):
    source = (dataset.to_iterable_dataset(4) if streaming else dataset).with_format(format)
    with TorchLoader(source, batch_size=50, **FORKED) as loader:
        [batch] = loader
    assert (batch["id"].tolist(), list(batch["text"]), batch["x"].tolist()) == tuple(dataset[:].values())
    assert batch["x"].dtype == (torch.float32 if format else torch.float64)


def test_a_plain_loader_takes_both_kinds_and_a_transform(dataset):
    doubled = dataset.select([7, 3, 5]).with_transform(lambda rows: {"id": np.multiply(rows["id"], 2)})
    held_out = dataset.to_iterable_dataset(4).shuffle(seed=1).take(9)
    for source, expected in ((doubled, [14, 6, 10]), (held_out, [row["id"] for row in held_out])):
        with sl.Loader(source, batch_size=50, **FORKED) as loader:
            assert loader.peek()["id"].tolist() == expected


def test_a_stream_gives_what_iterating_it_would_and_its_shards_run_in_parallel(dataset):
    stream = dataset.to_iterable_dataset(5)
    for cut in (stream.skip(13).take(20), stream.shuffle(seed=1, buffer_size=7).take(20)):
        assert ids_of(cut) == [row["id"] for row in cut]
    sharded = from_iterable_dataset(stream.shuffle(seed=1, buffer_size=7), shards=stream.num_shards)
    assert sorted(ids_of(sharded, shuffle=True)) == list(range(50))
    assert ids_of(from_iterable_dataset(stream, shards=5, interleave=1)) == list(range(50))


def test_a_padding_collator_gives_what_it_gives_dataloader(dataset, tokenizer):
    encoded = dataset.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns=["text", "x"])
    collator = DataCollatorWithPadding(tokenizer)
    with TorchLoader(encoded, batch_size=8, collate=collator, num_workers=2) as loader:
        for ours, theirs in zip(loader, DataLoader(encoded, 8, collate_fn=collator), strict=True):
            assert type(ours) is BatchEncoding
            torch.testing.assert_close(dict(ours.to("cpu")), dict(theirs), rtol=0, atol=0)


def test_a_masking_collator_draws_anew_each_epoch_and_repeats_for_a_seed(tokenizer):
    def two_epochs(workers):
        source, buckets = sl.from_sequence(TEXTS).map(tokenizer), sl.Buckets("input_ids", max_tokens=100)
        options = FORKED | {"num_workers": workers, "collate": DataCollatorForLanguageModeling(tokenizer)}
        with TorchLoader(source, buckets=buckets, **options) as loader:
            return [[batch["labels"].tolist() for batch in loader] for _ in range(2)]

    first, second = two_epochs(2)
    assert sum(map(len, first)) == 50
    assert max(np.size(labels) for labels in first) <= 100
    assert first != second
    assert two_epochs(0) == [first, second]
