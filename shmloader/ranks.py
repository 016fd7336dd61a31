"""Which rank this process is."""

import os
import sys

from shmloader.errors import ConfigError
from shmloader.options import Partition


def as_partition(option: object) -> Partition | None:
    if option is None or isinstance(option, Partition):
        return option
    if isinstance(option, str) and option == "auto":
        return Partition()
    if isinstance(option, tuple | list) and len(option) == 2:
        return Partition(*option)
    raise ConfigError(f'partition must be (rank, world_size), "auto" or a Partition, not {option!r}')


def resolve(partition: Partition | None) -> tuple[int, int, bool]:
    """The rank, the world size, and whether steps are to be even."""
    if partition is not None and partition.rank is not None and partition.world_size is not None:
        return int(partition.rank), int(partition.world_size), partition.even
    rank, world_size = _launched_as()
    if partition is None:
        if world_size > 1:
            raise ConfigError(
                f"this process is one of {world_size} (WORLD_SIZE), and without `partition` each would read "
                'all the data. Pass partition="auto" to share it out, or partition=(0, 1) if each is meant '
                "to read it all."
            )
        return 0, 1, True
    rank, world_size = rank if partition.rank is None else partition.rank, partition.world_size or world_size
    if rank is None and world_size > 1:
        raise ConfigError(
            f"the world size is {world_size} but RANK is not set. Set it, open the loader after "
            "torch.distributed or JAX has started, or pass partition=(rank, world_size)."
        )
    return resolve(Partition(rank or 0, world_size, partition.even))


def _launched_as() -> tuple[int | None, int]:
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    return _from_environment("RANK"), _from_environment("WORLD_SIZE") or 1


def _from_environment(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value == "-1":  # how many training scripts say that they are not distributed
        return None
    if value and not value.isdecimal():
        raise ConfigError(f"the environment variable {name} must be a whole number, not {value!r}")
    return int(value) if value else None
