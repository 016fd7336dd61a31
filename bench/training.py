"""A real training loop that is bound by its input: seconds for an epoch, and the share spent waiting."""

import multiprocessing
import statistics
import time
from functools import partial
from types import SimpleNamespace

import numpy as np

from bench import by_hand, report, runner, samples
from bench.processes import in_fresh_process
from bench.workload import WORKERS

CLASSES = 10
EPOCHS = 2


class Data:
    def __len__(self):
        return self.count


class Rows(Data):
    """A table for a small multi-layer perceptron."""

    batch_size, count = 256, 100_000

    def __getitem__(self, i):
        return samples.row(i)["x"], i % CLASSES

    def model(self, nn):
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)), lambda rows: rows


class Crops(Data):
    """Crops of 224 x 224 x 3 bytes, for a small convolutional network on every eighth pixel."""

    batch_size, count = 64, 4000

    def __getitem__(self, i):
        return samples.image(i)["x"], i % CLASSES

    def model(self, nn):
        layers = nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 7 * 7, CLASSES)
        return nn.Sequential(*layers), lambda images: images[:, ::8, ::8].permute(0, 3, 1, 2) / 255


class Jpegs(Crops):
    """The same network behind a JPEG decoder, where the CPU is the limit for any loader."""

    count = 640

    def __getitem__(self, i):
        return samples.decode(samples.jpeg(i))["x"], i % CLASSES


def _shmloader(dataset, args):
    from shmloader.torch import TorchLoader

    return TorchLoader(
        dataset, batch_size=dataset.batch_size, shuffle=True, num_workers=args.workers, device=args.device
    )


def _pytorch(dataset, args, **options):
    from torch.utils.data import DataLoader

    options |= {"num_workers": args.workers, "pin_memory": args.device != "cpu"}
    return DataLoader(dataset, dataset.batch_size, shuffle=True, **options)


def _stack(batch):
    inputs, labels = zip(*batch, strict=True)
    return np.array(inputs), np.array(labels)


def _stack_as_tensors(batch):
    import torch

    return tuple(map(torch.from_numpy, _stack(batch)))


def _tuned(dataset, args, collate):
    by_hand.keep_freed_memory(SimpleNamespace(batch_bytes=dataset[0][0].nbytes * dataset.batch_size))
    return _pytorch(dataset, args, collate_fn=collate, persistent_workers=True, prefetch_factor=4)


DATASETS = {"rows": Rows(), "crops": Crops(), "jpegs": Jpegs()}
LOADERS = {
    "TorchLoader": _shmloader,
    "DataLoader": _pytorch,
    "DataLoader, tuned, tensors": partial(_tuned, collate=_stack_as_tensors),
    "DataLoader, tuned, arrays": partial(_tuned, collate=_stack),
}


def train(dataset, loader_name, args):
    """The mean of the epochs after the first, which starts the workers."""
    import torch

    torch.set_num_threads(1)
    model, prepare = dataset.model(torch.nn)
    model.to(args.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader, epochs = LOADERS[loader_name](dataset, args), []
    for _ in range(1 + EPOCHS):
        seen, stepping, start = 0, 0.0, time.perf_counter()
        for batch in loader:
            inputs, labels = (torch.as_tensor(each).to(args.device, non_blocking=True) for each in batch)
            arrived = time.perf_counter()
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(prepare(inputs)), labels)
            loss.backward()
            optimizer.step()
            seen += len(labels)
            stepping += time.perf_counter() - arrived
        assert seen == len(dataset) and loss.isfinite()  # which also waits for a GPU to finish
        epochs.append((time.perf_counter() - start, stepping))
    seconds, stepping = np.mean(epochs[1:], axis=0).tolist()
    return {"seconds": seconds, "waiting": 1 - stepping / seconds}


def race(dataset, args):
    dataset.count = round(dataset.count * args.scale)
    rounds = {name: [] for name in LOADERS}
    with runner.locked(args.lock):
        for number in range(args.rounds):
            for name in list(LOADERS)[:: -1 if number % 2 else 1]:
                rounds[name].append(in_fresh_process(train, dataset, name, args, start_method="forkserver"))
    return {
        name: {"rounds": each} | {key: statistics.median(one[key] for one in each) for key in each[0]}
        for name, each in rounds.items()
    }


def main():
    parser = runner.base_parser(__doc__, DATASETS)
    parser.add_argument("--device", default="cpu", help="where the network runs, such as cuda")
    parser.add_argument("--workers", type=int, default=WORKERS)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the length of each epoch")
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])  # the second is for the optimizer
    results = {name: race(DATASETS[name], args) for name in runner.select(parser, args.workloads, DATASETS)}
    rows = [
        [dataset, name, f"{result['seconds']:.2f}", f"{result['waiting']:.0%}"]
        for dataset, by_loader in results.items()
        for name, result in by_loader.items()
    ]
    table = report.table(["Data", "Loader", "Seconds for an epoch", "Spent waiting"], rows)
    report.write(args.out, "training", results, [table])


if __name__ == "__main__":
    main()
