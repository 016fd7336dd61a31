"""A batch is the caller's for as long as it is held."""

import gc
import itertools

import numpy as np
import psutil
import pytest
from support.processes import coordinator, ring_bytes

import shmloader as sl
from shmloader.arrays import address_of
from shmloader.runtime.ring import Mapping, create_ring

pytestmark = pytest.mark.usefixtures("nothing_left")
RING = 4 << 20


def images(count=1000):
    """By default, ten rings' worth."""
    return lambda: ({"image": np.full(10_000, i, np.int32), "label": i} for i in range(count))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "keep",
    [lambda batch: batch["image"], lambda batch: np.from_dlpack(batch["image"][:, 5:])[:, ::4000]],
    ids=["whole", "slice"],
)
def test_what_is_kept_stays_right_through_ten_rings_and_after_close(keep, workers):
    with sl.Loader(images(), batch_size=4, memory=RING, num_workers=workers) as loader:
        kept = list(map(keep, loader))
        assert loader.stats().memory <= RING
    del loader
    gc.collect()
    assert (np.concatenate(kept) == np.arange(1000)[:, None]).all()
    kept[0][:] = kept[-1][:] = -1


def test_an_alias_shows_the_same_pages_and_ends_with_the_ring():
    with open(create_ring(RING + 100), "rb") as file:
        ring = Mapping(file.fileno())
    view, alias = ring.view(RING, 100), ring.alias(RING, RING)
    view[:] = np.arange(100)
    assert alias.tolist() == list(range(100))
    assert (ring.offset_of(address_of(view)), ring.offset_of(address_of(alias))) == (RING, None)


def test_kept_labels_pin_no_images():
    before = ring_bytes()
    with sl.Loader(images(), batch_size=4, num_workers=2) as loader:
        labels = [batch["label"] for batch in loader if batch["image"].sum() >= 0]
    assert np.concatenate(labels).tolist() == list(range(1000))
    assert ring_bytes() - before < 2 << 20
    assert sum({id(root): root.nbytes for root in map(root_of, labels)}.values()) < 2 << 20


def root_of(array):
    return root_of(array.base) if isinstance(array.base, np.ndarray) else array


def test_memory_goes_back_as_batches_are_let_go_after_close():
    gc.collect()
    before = ring_bytes()
    with sl.Loader(images(), batch_size=100, num_workers=1) as loader:
        kept = [batch["image"] for batch in itertools.islice(loader, 3)]
    assert sum(map(np.sum, kept)) == sum(range(300)) * 10_000
    assert 11.9e6 < ring_bytes() - before < 12.1e6
    del kept[:2]
    assert 3.9e6 < ring_bytes() - before < 4.1e6
    assert (kept[0] == np.arange(200, 300)[:, None]).all()


def test_what_an_inline_function_keeps_can_be_read_after_close():
    seen = []
    with sl.Loader(
        images(40), batch_size=4, num_workers=0, map_batch=lambda b: seen.append(b) or 0
    ) as loader:
        assert list(loader) == [0] * 10
    assert [np.array(batch["image"]).shape for batch in seen] == [(4, 10_000)] * 10


def test_a_new_loop_for_each_batch_gives_nothing_stale_in_flat_memory():
    source = sl.from_sequence(range(64)).map(lambda i: (i, np.full(5000, sl.rng().random())))
    with sl.Loader(source, batch_size=4, num_workers=0) as loader:
        expected = [next(iter(loader))[1][:, 0].tolist() for _ in range(200)]
    with sl.Loader(source, batch_size=4, num_workers=2, memory="64MiB") as loader:
        sizes = []
        for draws in expected:
            indices, rows = next(iter(loader))
            assert indices.tolist() == [0, 1, 2, 3] and rows[:, -1].tolist() == draws
            sizes.append(coordinator().memory_info().data if len(sizes) in (50, 199) else 0)
        assert loader.stats().memory < 16 << 20 and sizes[199] - sizes[50] < 2 << 20


@pytest.mark.parametrize("reuse", [1, 3, sl.WhenStarved(8)], ids=str)
def test_an_edit_shows_in_no_other_batch_and_not_in_the_source(reuse, tmp_path):
    np.save(path := tmp_path / "rows.npy", np.ones((40, 10_000), np.float32))
    data = np.load(path, mmap_mode="r+")
    with sl.Loader(data, batch_size=4, shuffle=True, reuse=reuse, num_workers=2) as loader:
        for batch in itertools.chain(loader, loader):
            assert batch.all()
            batch[:] = 0
    assert np.load(path).all()


def test_closed_loaders_keep_little_address_space():
    before = psutil.Process().memory_info().vms
    with sl.Loader(images(), batch_size=4, num_workers=1, memory="1GiB") as loader:
        batch = next(iter(loader))
    assert psutil.Process().memory_info().vms - before < 256 << 20 and batch["image"][3, 0] == 3


def test_past_the_budget_a_kept_batch_holds_only_its_own_memory():
    with sl.Loader(np.arange(2_000_000), batch_size=100, memory="4MiB", num_workers=1) as loader:
        kept = [batch for number, batch in enumerate(loader) if number % 50 == 0]
    assert [batch[0] for batch in kept] == list(range(0, 2_000_000, 5000))
    owners = [batch.base for batch in kept if batch.base.flags.owndata]
    assert owners and {owner.nbytes for owner in owners} == {800}
