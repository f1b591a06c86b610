"""What resets do around the steps that are skipped, and to a cell with its own zero state."""

from typing import Any

import numpy as np

from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.trees import flatten, map_leaves
from towercore.errors import InvalidArgumentError
from towercore.nn._gradients import add_gradients
from towercore.nn.cells._bound import SweepingCell
from towercore.nn.cells._sweep import Array, Course, ForwardSweep, Gradients, Sweep


def directed(course: Course, reverse: bool) -> tuple[Course, Array | None]:
    """The course in the order of running, and the rows whose final state is to be reset, if any.

    Sweeps heed a reset only on a step that runs. So one on a skipped step moves to the row's next
    step that does, or else to the final state.
    """
    active, resets = course.active, course.resets
    if resets is None and (active is None or not reverse):
        return course, None
    runs = np.ones((course.steps, course.batch), bool) if active is None else active
    if reverse and active is not None:
        course = course._replace(active=active[::-1].copy())
    if resets is None:
        return course, None
    # Each of these has a further step, which stands for the final state.
    starts, counted = np.zeros((2, course.steps + 1, course.batch), bool)
    counted[:-1], counted[-1] = runs[::-1] if reverse else runs, True
    if reverse:
        # Going back, a segment begins after the step that is marked. If that is the last one to
        # run, the final state is that segment's own.
        starts[1:] = (resets & ~(runs & (runs.cumsum(axis=0) == 1)))[::-1]
    else:
        starts[:-1] = resets
    if (starts & ~counted).any():
        segments = np.maximum.accumulate(starts.cumsum(axis=0) * counted, axis=0)
        starts = np.diff(segments, axis=0, prepend=0) > 0
    return course._replace(resets=starts[:-1]), starts[-1] if starts[-1].any() else None


def _with_rows_of(zero: Any, rows: Array, state: Any) -> Any:
    """`state`, which a sweep has just made, with these rows taken from `zero`."""
    leaves, structure = flatten(state)
    for leaf, start in zip(leaves, structure.spread(zero, "zero_state"), strict=True):
        if leaf is not None:
            leaf[rows] = 0 if start is None else as_array(start, "zero_state")[rows]
    return state


def _without_rows(rows: Array, d_state: Any) -> Any:
    """A copy of a state's gradient, of which nothing passes back through these rows."""

    def cleared(leaf: Any) -> Array:
        array = as_array(leaf, "d_state").copy()
        if array.shape[:1] != rows.shape:
            raise InvalidArgumentError(f"d_state: expected {len(rows)} rows, got {array.shape}")
        array[rows] = 0
        return array

    return map_leaves(cleared, d_state)


class EndingInReset(ForwardSweep):
    """A sweep after which some rows go back to the `zero` state."""

    def __init__(self, sweep: ForwardSweep, rows: Array, zero: Any) -> None:
        self._sweep, self._rows, self._zero = sweep, rows, zero

    def run(self, start: int, source: Array, target: Array) -> None:
        self._sweep.run(start, source, target)

    def finish(self) -> Any:
        return _with_rows_of(self._zero, self._rows, self._sweep.finish())

    def reverse(self, d_state: Any, wrt_state: bool) -> Sweep:
        return self._sweep.reverse(_without_rows(self._rows, d_state), wrt_state)


class _Pieces(Sweep):
    """Sweeps over consecutive spans of steps. Each begins when the one before has ended."""

    _spans: list[range]  # of the steps that are still to run, the next one last
    _sweep: Any

    def run(self, start: int, source: Array, target: Array) -> None:
        chunk, steps_left = range(start, start + len(source)), len(source)
        while self._spans:
            span = self._spans[-1]
            low, high = max(span.start, chunk.start), min(span.stop, chunk.stop)
            if not steps_left and (span or span.start != start):
                return
            part = slice(low - start, high - start)
            self._sweep.run(low - span.start, source[part], target[part])
            steps_left -= high - low
            if not self._ends_in(span, chunk):
                return
            self._advance(self._spans.pop())

    def _ends_in(self, span: range, chunk: range) -> bool:
        raise NotImplementedError

    def _advance(self, span: range) -> None:
        """Finish the sweep over this span, and begin the next if there is one."""
        raise NotImplementedError


class Restarting(_Pieces, ForwardSweep):
    """A sweep whose resets go to the `zero` state. A cell's own resets can only go to zeros, so the
    sequence is cut at each step that has one."""

    def __init__(self, cell: SweepingCell, course: Course, state: Any, zero: Any) -> None:
        assert course.resets is not None
        self._cell, self._course, self._zero, self._resets = cell, course, zero, course.resets
        cuts = np.flatnonzero(course.resets.any(axis=1)).tolist()
        self._spans = list(map(range, [0, *cuts], [*cuts, course.steps]))[::-1]
        self._kept: list[tuple[range, ForwardSweep]] = []
        self._begin(state)

    def _begin(self, state: Any) -> None:
        span, active = self._spans[-1], self._course.active
        part = None if active is None else active[span.start : span.stop]
        piece = self._course._replace(steps=len(span), active=part, resets=None)
        self._sweep = self._cell._begin(piece, state)
        if piece.keep:
            self._kept.append((span, self._sweep))

    def _ends_in(self, span: range, chunk: range) -> bool:
        return span.stop <= chunk.stop

    def _advance(self, span: range) -> None:
        if self._spans:
            self._begin(_with_rows_of(self._zero, self._resets[span.stop], self._sweep.finish()))

    def finish(self) -> Any:
        return self._sweep.finish()

    def reverse(self, d_state: Any, wrt_state: bool) -> Sweep:
        return _RestartingBackward(self._kept, self._resets, d_state, wrt_state)


class _RestartingBackward(_Pieces):
    def __init__(
        self, kept: list[tuple[range, ForwardSweep]], resets: Array, d_state: Any, wrt_state: bool
    ) -> None:
        self._spans, self._forwards = [span for span, _ in kept], [sweep for _, sweep in kept]
        self._resets, self._wrt_state, self._d_state = resets, wrt_state, d_state
        self._grads: Gradients = {}
        self._begin()

    def _begin(self) -> None:
        forward = self._forwards.pop()
        self._sweep = forward.reverse(self._d_state, self._wrt_state or bool(self._forwards))

    def _ends_in(self, span: range, chunk: range) -> bool:
        return span.start >= chunk.start

    def _advance(self, span: range) -> None:
        self._d_state, grads = self._sweep.finish()
        add_gradients(self._grads, grads)
        if self._spans:
            self._d_state = _without_rows(self._resets[span.start], self._d_state)
            self._begin()

    def finish(self) -> tuple[Any, Gradients]:
        return self._d_state, self._grads
