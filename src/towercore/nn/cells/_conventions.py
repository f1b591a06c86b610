"""Makes a driver that was imported from Keras give Keras's outputs, masked or reversed."""

from typing import Any, NamedTuple

import numpy as np

from towercore.nn._inputs import Array
from towercore.nn._layer import Pullback
from towercore.nn.program._operations import Course


class KerasConventions(NamedTuple):
    """How the Keras layer differs. Nothing does for unmasked inference, forward in time."""

    repeats_outputs: bool  # A masked step has the output of the step that ran before it.
    flips_outputs: bool  # The outputs come last step first.
    training_refusal: str | None


class Repeats:
    """Copies one direction's outputs to the masked steps that follow them in their segment.

    `course` has the call's lengths and resets, but not its mask. Arrays are time-major, and
    `columns` is the direction's part of their last axis.
    """

    def __init__(self, course: Course, mask: Array, columns: slice, reverse: bool) -> None:
        order = slice(None, None, -1 if reverse else 1)
        self._part = (order, ..., columns)
        within = True if course.active is None else course.active
        active, masked = (mask & within)[order], (~mask & within)[order]
        latest = np.maximum.accumulate(np.where(active, np.arange(len(mask))[:, None], -1), axis=0)
        masked &= latest >= 0
        if course.resets is not None:
            segments = np.cumsum(course.resets, axis=0)[order]
            masked &= segments == np.take_along_axis(segments, latest, axis=0)
        # They are listed row by row, so that the copies of one output are consecutive.
        self._rows, self._steps = np.nonzero(masked.T)
        self._sources = latest[self._steps, self._rows]

    def fill(self, output: Array) -> None:
        """Write the copies, in place."""
        part = output[self._part]
        part[self._steps, self._rows] = part[self._sources, self._rows]

    def collect(self, d_output: Array) -> None:
        """Add the copies' gradients to those of their sources, in place."""
        part, firsts = d_output[self._part], np.flatnonzero(self._steps == self._sources + 1)
        sums = np.add.reduceat(part[self._steps, self._rows], firsts, axis=0)
        part[self._sources[firsts], self._rows[firsts]] += sums


def rearrange(output: Array, repeats: list[Repeats], flips: bool) -> None:
    """Turn a driver's time-major output into Keras's, in place."""
    for direction in repeats:
        direction.fill(output)
    if flips:
        output[...] = output[::-1]


def rearranged_backward(
    backward: Pullback, repeats: list[Repeats], flips: bool, d_output: Array, *rest: Any
) -> tuple[Any, ...]:
    """Run `backward` on the gradient of an output that `rearrange` has changed."""
    d_output = (d_output[::-1] if flips else d_output).copy()
    for direction in repeats:
        direction.collect(d_output)
    return backward(d_output, *rest)
