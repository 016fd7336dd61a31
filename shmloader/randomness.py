"""Give the user's code random draws that differ where they should and repeat for one seed."""

import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xxhash

_MASK = (1 << 64) - 1
_PEEPHOLES = {
    "random": (("random", "getstate"),),
    "numpy": (("numpy.random", "get_state"),),
    "torch": tuple(product(("torch", "torch.random"), ("initial_seed", "get_rng_state"))),
}


class _Generator(np.random.Generator):
    def spawn(self, n_children: int) -> list[np.random.Generator]:
        """NumPy's own come from the first seed, so they would not follow the sample."""
        return [np.random.default_rng(seed) for seed in self.integers(1 << 63, size=n_children)]


class Scope:
    """What `rng()` returns for one shard, or for one sample after another. It is seeded only if asked for."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self.asked_for: int | None = None
        self._generator: np.random.Generator | None = None

    def generator(self) -> np.random.Generator:
        self._generator = self._generator or _Generator(np.random.PCG64(0))
        if self.asked_for != self.seed:
            self.asked_for = self.seed
            _seed_bits(self._generator.bit_generator, self.seed)
        return self._generator


_scope: Scope | None = None


def rng() -> np.random.Generator:
    """The random generator for the sample, shard or batch in hand.

    Its draws differ by sample, shard, epoch and rank, and repeat for one `seed`. Called outside a
    loader's functions, as when you try one out, it returns an unseeded generator.
    """
    return _scope.generator() if _scope else np.random.default_rng()


class scoped:
    """Have `rng()` draw from a scope. With `contextmanager`, a frozen exception could not pass through."""

    def __init__(self, scope: Scope) -> None:
        self._other: Scope | None = scope

    def __enter__(self, *exception: object) -> None:
        global _scope
        _scope, self._other = self._other, _scope

    __exit__ = __enter__


class Die(NamedTuple):
    """Any random generator, behind one interface."""

    salt: int
    seed_with: Callable[[int], object]
    draw: Callable[[], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    peepholes: tuple[tuple[str, str], ...] = ()
    """The functions, by module and name, that read a global generator without moving it."""

    def seed(self, seed: int) -> None:
        self.seed_with((seed + self.salt) & _MASK)


class Watch:
    """Notes the dice whose seed or state is read. A function that then puts it back leaves no other trace."""

    def __init__(self, dice: Iterable[Die]) -> None:
        self.read: set[Die] = set()
        self._places = [(die, sys.modules[module], name) for die in dice for module, name in die.peepholes]

    def __enter__(self) -> None:
        self._real = [getattr(module, name) for _, module, name in self._places]
        for (die, module, name), real in zip(self._places, self._real, strict=True):
            setattr(module, name, partial(self._call, die, real))

    def __exit__(self, *exception: object) -> None:
        for (_, module, name), real in zip(self._places, self._real, strict=True):
            setattr(module, name, real)

    def _call(self, die: Die, real: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self.read.add(die)
        return real(*arguments, **options)


def is_generator(value: object) -> bool:
    torch = sys.modules.get("torch")
    kind = type(value)  # not `isinstance`, which would wake lazy proxies
    if torch and hasattr(torch, "Generator") and issubclass(kind, torch.Generator):
        return bool(value.device.type == "cpu")  # type: ignore[attr-defined]
    ours = issubclass(kind, random.Random | np.random.Generator | np.random.RandomState)
    return ours and not issubclass(kind, random.SystemRandom)


def global_generators() -> dict[str, Any]:
    generators = {"random": vars(random)["_inst"], "numpy": vars(np.random.mtrand)["_rand"]}
    torch_generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return generators | ({"torch": torch_generator} if torch_generator else {})


class Dice:
    """The global generators, and those that the user's code holds."""

    def __init__(self, held: dict[str, Any]) -> None:
        self._dice = [_die(name, generator) for name, generator in held.items()]
        self._globals: set[str] = set()

    def all(self) -> list[Die]:
        """The list grows if torch is imported later."""
        if "torch" not in self._globals and (not self._globals or "torch" in sys.modules):
            for name, generator in global_generators().items():
                if name not in self._globals:
                    self._globals.add(name)
                    self._dice.append(_die(name, generator)._replace(peepholes=_PEEPHOLES[name]))
        return self._dice

    def seed(self, seed: int) -> None:
        for die in self.all():
            die.seed(seed)

    def save(self) -> list[Any]:
        return [die.get_state() for die in self.all()]

    def restore(self, states: Iterable[Any]) -> None:
        for die, state in zip(self._dice, states, strict=False):
            die.set_state(state)


class NoDice(Dice):
    """For a live iterator, which is the caller's own code and draws from the caller's own generators."""

    def __init__(self) -> None:
        super().__init__({})

    def all(self) -> list[Die]:
        return []


def _die(name: str, generator: Any) -> Die:
    salt = xxhash.xxh3_64_intdigest(name.encode())
    if isinstance(generator, random.Random):
        return Die(salt, generator.seed, generator.random, generator.getstate, generator.setstate)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return Die(
            salt,
            lambda seed: _seed_bits(bits, seed),
            generator.random,
            lambda: bits.state,
            lambda state: setattr(bits, "state", state),
        )
    if isinstance(generator, np.random.RandomState):
        return Die(
            salt,
            lambda seed: _seed_legacy(generator, seed),
            generator.random_sample,
            lambda: _legacy_state(generator),
            generator.set_state,
        )
    torch = sys.modules["torch"]
    return Die(
        salt,
        generator.manual_seed,
        lambda: torch.rand(2, generator=generator).tolist(),
        generator.get_state,
        generator.set_state,
    )


def _seed_bits(bits: Any, seed: int) -> None:
    if type(bits) is np.random.PCG64:  # the default, for which this is ten times as fast as a SeedSequence
        state: Any = {
            "state": xxhash.xxh3_128_intdigest(b"%d" % seed),
            "inc": 0x5851F42D4C957F2D14057B7EF767814F,
        }
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(seed).state


def _seed_legacy(generator: Any, seed: int) -> None:
    if type(generator._bit_generator) is np.random.MT19937:
        generator.seed(seed & 0xFFFFFFFF)
    else:
        generator.set_state(
            np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False)
        )


def _legacy_state(generator: Any) -> Any:
    state = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()  # which `set_state` reads twenty times as fast
    return state
