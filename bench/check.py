"""Did a contender deliver the right samples? This runs outside the timed part."""

import numpy as np


class WrongSamples(Exception):
    pass


def check_pass(workload, batches):
    """Counts every id of one pass, and compares the first, the last and a random row of each batch."""
    rng = np.random.default_rng(0)
    seen = []
    for batch in batches:
        ids = np.asarray(batch[workload.id_field]).copy()
        seen.append(ids.reshape(-1))
        for row in {0, int(rng.integers(len(ids))), len(ids) - 1} if ids.ndim else [None]:
            i = ids.item(row or 0)
            if not _matches(_expected(workload, i), batch, row, workload.pad):
                raise WrongSamples(f"sample {i} has the wrong payload")
    counts = np.bincount(np.concatenate(seen), minlength=workload.count)
    allowed = np.zeros_like(counts)
    allowed[workload.kept_ids] = workload.reuse
    if counts.sum() != workload.delivered or (counts > allowed).any():
        surplus = (counts - allowed).clip(0).sum()
        raise WrongSamples(f"{counts.sum()} samples came, of {workload.delivered}; {surplus} should not have")


def _expected(workload, i):
    sample = workload.sample(i)
    for transform in filter(None, [workload.map, workload.map_batch]):
        sample = transform(sample)
    if workload.pad == "mask":
        sample["mask"] = np.ones(len(sample["x"]), bool)
    return sample


def _matches(sample, batch, row, pad):
    if isinstance(sample, dict | tuple):
        keys = sample if isinstance(sample, dict) else range(len(sample))
        return len(sample) == len(batch) and all(_matches(sample[key], batch[key], row, pad) for key in keys)
    value = batch if row is None else batch[row]
    if isinstance(sample, str):
        return sample == value
    value = np.asarray(value)
    if pad in ("zeros", "mask") and value.ndim:
        return np.array_equal(value[: len(sample)], sample) and not value[len(sample) :].any()
    return np.array_equal(value, sample)
