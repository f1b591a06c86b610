"""Sweeps: how every cell runs over a sequence, a chunk of time after another.

A sweep carries the state from chunk to chunk, and sums weight gradients in an order of its own, so
the size of the chunks changes no bit of the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays.memory import empty
from towercore.devices import _scope
from towercore.devices._device import Device

Array = NDArray[Any]
Shape = tuple[int, ...]
Gradients = dict[str, Any]

STAY = nullcontext()


def on_device(device: Device | None) -> AbstractContextManager[object]:
    """A scope for `device`, unless that is None or the thread is there already."""
    return STAY if device is None or device == _scope.current() else _scope.device(device)


class Plan(NamedTuple):
    """What all the cells of one call share. Masks are (steps, batch), in the order of running."""

    steps: int
    batch: int
    dtype: np.dtype[Any]
    keep: bool  # whether a backward sweep may follow
    active: Array | None = None
    resets: Array | None = None
    state_dropout: tuple[Callable[[Shape], Array], ...] = ()

    def sequence(self, shape: Shape, steps: int | None = None) -> Array:
        """An uninitialised (steps, batch, *shape) array."""
        steps = self.steps if steps is None else steps
        return empty((steps, self.batch, *shape), self.dtype, aligned=True)

    def state_mask(self, shape: Shape) -> Array | None:
        """Draw the factors for a leaf of the state, from every enclosing DropoutWrapper."""
        mask = None
        for draw in self.state_dropout:
            factors = draw((self.steps, self.batch, *shape))
            mask = factors if mask is None else mask * factors
        return mask

    def active_in(self, start: int, chunk: Array) -> Array | bool:
        """A ufunc's `where` for the chunk that begins at `start`."""
        if self.active is None:
            return True
        active = self.active[start : start + len(chunk)]
        return active.reshape(active.shape + (1,) * (chunk.ndim - 2))


class Sweep(ABC):
    """A cell's way through a sequence, in one direction."""

    @abstractmethod
    def run(self, start: int, source: Array, target: Array) -> None:
        """Fill `target` from `source`, the chunks that begin at step `start`.

        Going forward these are inputs and outputs, and chunks come in order; going backward they
        are the gradients of outputs and inputs, and come last first. Idle rows of `source` are
        ignored, and those of `target` become zero. The last axis of `target` is contiguous.
        There is at least one call, even for an empty sequence.
        """

    @abstractmethod
    def finish(self) -> Any:
        """The final state; going backward, the initial state's gradient and the weights'."""


class ForwardSweep(Sweep):
    """A sweep that is begun on the calling thread, and may run on another."""

    @abstractmethod
    def reverse(self, d_state: Any) -> Sweep:
        """Begin a backward sweep, which leaves this one as it is. None stands for zeros."""
