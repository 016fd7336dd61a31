"""Random sources and options, each with a plain serial model of the samples that it should give."""

import itertools
import random
from collections import deque
from dataclasses import dataclass, field

import numpy as np

import shmloader as sl


def length_of(number):
    return 1 + number * 7 % 11


def sample_of(number, kind):
    sample = {"id": number, "tokens": np.full(length_of(number), number, np.int32)}
    if kind == "large":
        sample["image"] = np.full((128, 128), number % 251, np.uint8)
    if kind == "mixed":
        sample["score"] = number if number % 5 else number + 0.5
        sample["name"] = f"n{number}" if number % 3 else None
    return sample


def in_turn(lists, open_at_once):
    """One item from each open list in turn. A finished list's place goes to the next."""
    waiting = deque(map(deque, lists))
    lanes = deque(waiting.popleft() for _ in range(min(open_at_once, len(waiting))))
    while lanes:
        if lanes[0]:
            yield lanes[0].popleft()
            lanes.rotate(-1)
        else:
            lanes.popleft()
            lanes.extendleft([waiting.popleft()] if waiting else [])


@dataclass
class Case:
    source: sl.Source
    ids: list | None
    """Those of one unshuffled pass, where the model knows them."""
    kind: str
    lengths: list | None = None
    failures: int = 0
    is_endless: bool = False
    options: dict = field(default_factory=dict)

    def loader(self, **options):
        return sl.Loader(self.source, **self.options | options)


def random_case(seed, folder):
    draw = random.Random(seed)
    kind = draw.choice(["plain", "plain", "large", "mixed"])
    case = _source(draw, kind, itertools.count(), folder / str(seed), may_mix=True)
    case.options = _options(draw, case)
    return case


def _source(draw, kind, numbers, folder, may_mix):
    form = draw.choice(["shards", "shards", "sequence", "sampler", "chunks", "batched"] + ["mix"] * may_mix)
    if form == "mix":
        parts = [_source(draw, kind, numbers, folder / str(i), False) for i in range(draw.randint(1, 3))]
        case = _mix(draw, parts, kind)
    elif form in ("shards", "batched"):
        shards = [
            list(itertools.islice(numbers, draw.choice([0, 1, 3, 8, 20]))) for _ in range(draw.randint(1, 5))
        ]
        case = _generator(draw, shards, kind, batched=form == "batched")
    else:
        case = _indexed(
            draw, form, list(itertools.islice(numbers, draw.choice([1, 7, 24, 45]))), kind, folder
        )
    return _with_functions(draw, case) if draw.random() < 0.5 else case


def _generator(draw, shards, kind, batched):
    def read(shard):
        for number in shard:
            yield sample_of(number, kind)

    def read_batches(shard):
        for start in range(0, len(shard), 3):
            samples = [sample_of(number, kind) for number in shard[start : start + 3]]
            yield {key: [sample[key] for sample in samples] for key in samples[0]}

    interleave, most = draw.choice([1, 2, 32]), draw.choice([None, None, 5])
    source = sl.from_generator(
        read_batches if batched else read, shards, batched=batched, interleave=interleave, max_per_shard=most
    )
    return Case(source, list(in_turn([shard[:most] for shard in shards], interleave)), kind)


def _indexed(draw, form, ids, kind, folder):
    samples, lengths = [sample_of(number, kind) for number in ids], list(map(length_of, ids))
    if form == "chunks":
        chunk_bytes = draw.choice([1, 4, 9]) * (17_000 if kind == "large" else 50)
        sl.write_chunks(samples, folder, chunk_bytes=chunk_bytes, file_bytes=3 * chunk_bytes)
        return Case(sl.from_chunks(folder), ids, kind, lengths)
    order = [draw.randrange(len(ids)) for _ in ids] if form == "sampler" else None
    return Case(
        sl.from_sequence(samples, sampler=order), [ids[i] for i in order] if order else ids, kind, lengths
    )


def _mix(draw, parts, kind):
    stop = draw.choice(["all", "first", "never"] if all(part.ids for part in parts) else ["all", "first"])
    weights = [draw.choice([1, 2, 0.5]) for _ in parts] if stop != "all" and draw.random() < 0.5 else None
    lists, ids = [part.ids for part in parts], None
    if stop == "all":
        ids = list(in_turn(lists, len(lists)))
    elif stop == "first" and not weights:
        rounds = itertools.chain.from_iterable(itertools.zip_longest(*([*each, None] for each in lists)))
        ids = list(itertools.takewhile(lambda number: number is not None, rounds))
    sources = (
        [part.source.map(_with_draws) for part in parts]
        if draw.random() < 0.3
        else [part.source for part in parts]
    )
    return Case(
        sl.mix(
            [s.map(_with_draws) for s in sources] if any(map(_draws, sources)) else sources,
            weights,
            stop=stop,
        ),
        ids,
        kind,
        is_endless=stop == "never",
    )


def _draws(source):
    return "_with_draws" in repr(source)


def _with_draws(sample):
    return {**sample, "draws": [random.random(), float(np.random.rand()), float(sl.rng().random())]}


def _with_functions(draw, case):
    for step in draw.sample(["map", "filter", "flat_map"], draw.randint(1, 2)):
        if step == "map":
            case.source = case.source.map(_with_draws)
        elif case.is_endless:
            continue
        elif step == "filter":
            case.source, case.lengths = case.source.filter(lambda sample: sample["id"] % 4 != 1), None
            case.ids = case.ids and [number for number in case.ids if number % 4 != 1]
        else:
            case.source, case.lengths = (
                case.source.flat_map(lambda sample: [sample] * (sample["id"] % 3)),
                None,
            )
            case.ids = case.ids and [number for number in case.ids for _ in range(number % 3)]
    return case


def _options(draw, case):
    options = {"seed": draw.randrange(3), "batch_size": draw.choice([1, 3, 4, 4, None])}
    options["shuffle"] = draw.choice([False, False, True, 5, 12])
    if options["shuffle"] and draw.random() < 0.3:
        options["reuse"] = 2
    if case.is_endless:
        options["shuffle"] = options["shuffle"] and 12
    if options["batch_size"]:
        options["last_batch"] = draw.choice(["keep", "keep", "drop", "fill", "roll"])
        style = draw.choice(["pad", "pad", "buckets", "buckets", "collate", "ragged"])
        if style == "buckets" and (options["shuffle"] or not case.is_endless):
            by = draw.choice(["tokens", "tokens", lambda sample: len(sample["tokens"])])
            extra = draw.choice(
                [{}, {}, {"edges": [3, 6, 9]}, {"ratio": 0.5, "count": 3}, {"max_tokens": 20}]
            )
            options["buckets"] = sl.Buckets(by, lengths=draw.choice([None, case.lengths]), **extra)
        elif style == "collate":
            options["collate"] = lambda samples: {
                key: [sample[key] for sample in samples] for key in samples[0]
            }
        else:
            options["pad"] = {
                "tokens": sl.Ragged if style == "ragged" else sl.Pad(side=draw.choice(["left", "right"]))
            }
    if draw.random() < 0.2:
        options["map_batch"] = lambda batch: {**batch, "noise": random.random()}
    if case.is_endless or (case.ids and draw.random() < 0.25):
        options[draw.choice(["batches_per_epoch", "samples_per_epoch"])] = draw.randint(1, 9)
    return options


def plain(value):
    """Nested lists and dicts, with dtypes, for comparing."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return (value.dtype.str, value.shape, value.tobytes() if value.size > 999 else value.tolist())
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def ids_of(batch, info, case):
    """The ids of a batch's real rows, after checking that every row's fields belong to its id."""
    is_single = case.options["batch_size"] is None
    rows = [
        {key: value if is_single else value[i] for key, value in batch.items() if key != "noise"}
        for i in range(info.size + info.filler)
    ]
    for row in rows:
        expected = sample_of(int(row["id"]), case.kind)
        assert sum(row["tokens"]) == expected["tokens"].sum() and len(row["tokens"]) >= len(
            expected["tokens"]
        )
        assert all(np.array_equal(row[key], expected[key]) for key in expected.keys() - {"tokens"})
    return [int(row["id"]) for row in rows[: info.size]]
