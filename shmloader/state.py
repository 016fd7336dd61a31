"""A loader's position, and its saved form."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from shmloader.errors import ConfigError
from shmloader.plan.batcher import Bookmark, State

VERSION = 1


@dataclass(slots=True)
class Place:
    """Just after the last batch that was handed out."""

    epoch: int
    origin: int
    """The epoch at which the stream began. Only where epochs are cut from one stream is it an earlier one."""
    plan: State | None
    """None in another rank's place, from which this rank's is yet to be worked out."""
    index: int = 0
    """The batches of this epoch."""
    batches: int = 0
    """The fresh batches of this stream."""
    samples: int = 0
    goal: int | None = None
    """In a stream without ends of its own: the count of batches or samples at which this epoch ends."""
    may_be_last: bool = False
    """Whether the epoch may turn out to have no batch left."""
    bookmark: Bookmark | None = None
    offset: int = 0
    """With `bookmark`, a later position than `plan`, which is worked out only if it is needed."""

    @classmethod
    def at_start(cls, epoch: int) -> "Place":
        return cls(epoch, epoch, {"pass": epoch})

    def plan_state(self) -> State | None:
        return self.bookmark.after(self.offset) if self.bookmark else self.plan


_SAVED = [field.name for field in fields(Place) if field.name not in ("bookmark", "offset")]


def save(place: Place, rank: int, identity: dict[str, Any]) -> dict[str, Any]:
    saved = {name: getattr(place, name) for name in _SAVED} | {"plan": place.plan_state()}
    return _as_json({"version": VERSION, "rank": rank, **saved, "loader": identity})


def load(state: Any, rank: int, identity: dict[str, Any]) -> Place:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"load_state_dict takes what a loader's state_dict returned, not {state!r:.80}")
    if state["version"] != VERSION:
        raise ConfigError(
            f"the state has format version {state['version']!r}, and this shmloader "
            f"reads {VERSION}. Upgrade it."
        )
    if missing := [name for name in (*_SAVED, "rank", "loader") if name not in state]:
        raise ConfigError(f"the state is damaged: it lacks {missing}")
    state, is_own = _as_json(dict(state)), state["rank"] == rank
    ours = _as_json(identity) | (
        {} if is_own else {"seed": state["loader"].get("seed")}
    )  # ranks' seeds may differ
    if differences := list(_differences(state["loader"], ours, "")):
        raise ConfigError(
            f"the state was saved from other data or other options: {'; '.join(differences)}. "
            f"Restore them, or start a new epoch with set_epoch({state['epoch']})."
        )
    place = Place(**{name: state[name] for name in _SAVED})
    place.plan = place.plan if is_own else None
    return place


def _differences(saved: Any, ours: Any, name: str) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(ours, dict):
        for key in saved | ours:
            yield from _differences(saved.get(key), ours.get(key), f"{name}'s {key}" if name else key)
    elif saved != ours:
        yield f"{name} was {saved!r} and is now {ours!r}"


def _as_json(value: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(json.dumps(value, default=int))
    return result
