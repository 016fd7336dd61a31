import pytest

from shmloader.plan.orders import Result
from shmloader.plan.pace import Pace


def paced(*tasks):
    pace = Pace()
    for inputs, seconds, nbytes in tasks:
        pace.note(Result(consumed=inputs, seconds=seconds, used=nbytes), placed=False, opens=False)
    return pace


USUAL = [(1000, 0.01, 1 << 20)] * 10


def test_scraps_of_work_shrink_neither_the_next_task_nor_its_slot():
    before, after = paced(*USUAL), paced(*USUAL, *[(1, 0.0005, 0)] * 5)
    assert after.count(1 << 30) >= before.count(1 << 30) > 500
    assert after.slot_bytes(1000) == before.slot_bytes(1000) > 1 << 20


def test_one_slow_or_large_input_counts_at_once():
    assert paced(*USUAL, (1, 0.1, 0)).count(1 << 30) == 1
    assert paced(*USUAL, (1, 0.0005, 1 << 20)).slot_bytes(10) > 10 << 20


@pytest.mark.parametrize("odd", [(1, 0.1, 1000), (1, 0.001, 64 << 20)], ids=["slow", "large"])
def test_tasks_grow_again_after_one_odd_input(odd):
    pace = paced(*USUAL * 100, odd)
    assert pace.count(16 << 20) == 1
    for _ in range(50):
        inputs = pace.count(16 << 20)
        pace.note(Result(consumed=inputs, seconds=1e-5 * inputs, used=1000 * inputs), False, False)
    assert pace.count(16 << 20) > 1000


def test_slots_fit_steady_work_closely_and_widen_at_the_first_surprise():
    assert 1 << 20 < paced(*USUAL * 5).slot_bytes(1000) < 1.03 * (1 << 20)
    assert paced(*USUAL * 5, (1000, 0.01, 900_000)).slot_bytes(1000) > 1 << 20
