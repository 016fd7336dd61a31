"""A plain loop in the caller: no hand-off to pay for, but it spends the caller's time. It is not a peer."""

from contextlib import nullcontext

from bench import by_hand


def batches(workload, endless):
    return nullcontext(by_hand.batches(workload, endless=endless))
