"""Sweeps: how every cell runs over a sequence, a chunk of time after another.

A sweep carries the state from chunk to chunk, and sums weight gradients in an order of its own, so
the size of the chunks changes no bit of the result.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays.memory import empty
from towercore.devices import _scope
from towercore.devices._device import Device

Array = NDArray[Any]
Shape = tuple[int, ...]
Gradients = dict[str, Any]

STAY = nullcontext()

# Makes a named tuple without the Python frame of its constructor, which a single step would feel.
new_tuple = tuple.__new__


def on_device(device: Device | None) -> AbstractContextManager[object]:
    """A scope for `device`, unless that is None or the thread is there already."""
    return STAY if device is None or device == _scope.current() else _scope.device(device)


def complete(sweep: "Sweep", source: Array, target: Array, device: Device | None) -> Any:
    """Run a sweep over its whole sequence on `device`, and return what it finishes with."""
    if device is None or ((here := _scope.current()) and here == device):
        sweep.run(0, source, target)
        return sweep.finish()
    with _scope.device(device):
        sweep.run(0, source, target)
        return sweep.finish()


class Course(NamedTuple):
    """What all the cells of one call share. Masks are (steps, batch), in the order of running."""

    steps: int
    batch: int
    dtype: np.dtype[Any]
    keep: bool  # whether a backward sweep may follow
    active: Array | None = None
    resets: Array | None = None
    state_dropout: tuple[Callable[[Shape], Array], ...] = ()

    def sequence(self, shape: Shape, steps: int) -> Array:
        """An uninitialised (steps, batch, *shape) array."""
        return empty((steps, self.batch, *shape), self.dtype, None, True)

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


class Sweep(Protocol):
    """A cell's way through a sequence, in one direction."""

    @abstractmethod
    def run(self, start: int, source: Array, target: Array) -> None:
        """Fill `target` from `source`, the chunks that begin at step `start`.

        Going forward these are inputs and outputs, and chunks come in order; going backward they
        are the gradients of outputs and inputs, and come last first. Idle rows of `source` are
        ignored, and those of `target` become zero. The last axis of `target` is contiguous.
        There is at least one call, even for an empty sequence. The caller is on the cell's device.
        """

    @abstractmethod
    def finish(self) -> Any:
        """The final state; going backward, the initial state's gradient and the weights'."""


class ForwardSweep(Sweep, Protocol):
    """A sweep that is begun on the calling thread, and may run on another."""

    @abstractmethod
    def reverse(self, d_state: Any, wrt_state: bool) -> Sweep:
        """Begin a backward sweep, which leaves this one as it is. None stands for zeros.

        Without `wrt_state`, the sweep need not give the initial state's gradient.
        """
