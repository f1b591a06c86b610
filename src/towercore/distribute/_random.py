"""A strategy's step, and the random streams that derive from it."""

from __future__ import annotations

import copy
import itertools
import weakref
from typing import Any

import numpy as np

from towercore.errors import InvalidArgumentError


def _state_of(bits: Any) -> dict[str, Any]:
    """A bit generator's state, with the number of children spawned, which NumPy leaves out."""
    spawned = bits.seed_seq.n_children_spawned
    return {**bits.state, "spawned": spawned} if spawned else dict(bits.state)


class Streams:
    """The random state of one step. A new step starts afresh, with a new object."""

    def __init__(self, seed: int, step: int) -> None:
        self.seed, self.step = seed, step
        self._counts: dict[tuple[int, str], int] = {}
        self._counters: dict[tuple[int, str], itertools.count[int]] = {}
        self._generators: dict[int, np.random.Generator] = {}

    def _derive(self, *key: object, spawned: int = 0) -> np.random.Generator:
        text = repr((self.seed, self.step, *key)).encode()
        seeds = np.random.SeedSequence(int.from_bytes(text, "little"), n_children_spawned=spawned)
        return np.random.Generator(np.random.PCG64(seeds))

    def of_tower(self, tower: int) -> np.random.Generator:
        """The tower's own generator, which carries on from call to call."""
        if tower not in self._generators:
            self._generators.setdefault(tower, self._derive(tower))
        return self._generators[tower]

    def of_task(self, index: int) -> np.random.Generator:
        return self._derive("task", index)

    def fresh(self, tower: int, stream: str) -> np.random.Generator:
        """A new generator, such as for one call of a layer."""
        key = (tower, stream)
        count = next(self._counters.setdefault(key, itertools.count(self._counts.get(key, 0))))
        self._counts[key] = max(count + 1, self._counts.get(key, 0))
        return self._derive(tower, stream, count)

    def detach(self) -> None:
        """Go on with copies of the generators, so that a tower left behind cannot advance them."""
        self._generators = copy.deepcopy(self._generators)

    def state(self) -> dict[str, Any]:
        """The state in a form that JSON can hold, and that `restored` reads."""
        return {
            "seed": self.seed,
            "counts": [[*key, count] for key, count in sorted(self._counts.items())],
            "generators": [
                [tower, _state_of(generator.bit_generator)]
                for tower, generator in sorted(self._generators.items())
            ],
        }

    @classmethod
    def restored(cls, step: int, state: Any) -> Streams:
        try:
            streams = cls(int(state["seed"]), step)
            for tower, stream, count in state["counts"]:
                streams._counts[int(tower), str(stream)] = int(count)
            for tower, generator_state in state["generators"]:
                generator = streams._derive(int(tower), spawned=generator_state.get("spawned", 0))
                generator.bit_generator.state = generator_state
                streams._generators[int(tower)] = generator
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"the random state is damaged: {error!r}") from None
        return streams


class Progress:
    """Holds a strategy's step and random streams. An optimizer may keep it for longer."""

    def __init__(self, identity: bytes, step: int, state: Any, strategy: Any = None) -> None:
        self.identity = identity  # survives pickling, so that a copy equals its original
        self.streams = Streams.restored(step, state)
        self.spans_processes = strategy is not None and strategy._group.spans_processes
        self._strategy = strategy and weakref.ref(strategy)

    @property
    def strategy(self) -> Any:
        """The strategy, or None if this is a copy or the strategy has been garbage collected."""
        return self._strategy and self._strategy()

    def __reduce__(self) -> tuple[Any, ...]:
        streams = self.streams
        return Progress, (self.identity, streams.step, streams.state())
