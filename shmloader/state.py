"""A loader's position, and its saved form."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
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
    plan: State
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

    def plan_state(self) -> State:
        return self.bookmark.after(self.offset) if self.bookmark else self.plan


_PLACE: dict[str, Any] = {
    **dict.fromkeys(("epoch", "origin", "index", "batches", "samples"), int),
    "goal": int | None,
    "may_be_last": bool,
    "plan": dict,
}
"""The fields of a place that are saved, and their types."""


def save(place: Place, rank: int, identity: dict[str, Any]) -> dict[str, Any]:
    saved = {name: getattr(place, name) for name in _PLACE} | {"plan": place.plan_state()}
    return _as_json({"version": VERSION, "rank": rank, **saved, "loader": identity})


def load(state: Any, rank: int, identity: dict[str, Any]) -> Place:
    """The saved place, if it is one in the stream of a loader with this identity."""
    state, ours = _checked(state), _as_json(identity)
    if state["rank"] != rank:
        ours["seed"] = state["loader"].get("seed")  # each rank may have its own
    if differences := list(_differences(state["loader"], ours, "")):
        raise ConfigError(
            f"the state was saved from other data or other options: {'; '.join(differences)}. "
            f"Restore them, or start a new epoch with set_epoch({state['epoch']})."
        )
    return Place(**{name: state[name] for name in _PLACE})


def _checked(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"load_state_dict takes the dict that state_dict returned, not {state!r:.80}")
    if state["version"] != VERSION:
        raise ConfigError(
            f"the state has format version {state['version']!r}, and this shmloader reads {VERSION}. "
            "Upgrade it."
        )
    copy = _as_json(dict(state))
    kinds = _PLACE | {"rank": int, "loader": dict}
    if damaged := [name for name, kind in kinds.items() if not isinstance(copy.get(name, ...), kind)]:
        raise ConfigError(f"the state is damaged: {damaged} are missing or changed. Keep all of it as JSON.")
    return copy


def _differences(saved: Any, ours: Any, name: str) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(ours, dict):
        keys = ["kind"] if saved.get("kind") != ours.get("kind") else saved | ours
        for key in keys:
            yield from _differences(saved.get(key), ours.get(key), f"{name}'s {key}" if name else key)
    elif saved != ours or isinstance(saved, bool) != isinstance(ours, bool):
        yield f"{name} was {saved!r} and is now {ours!r}"


def _as_json(value: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(json.dumps(value, default=_plain))
    return result


def _plain(value: Any) -> Any:
    """NumPy's numbers come from the plan, and other mappings from checkpoint libraries."""
    return dict(value) if isinstance(value, Mapping) else value.tolist()
