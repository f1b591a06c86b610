"""Puts a call's masks in the order of running, and moves resets off the steps that are skipped."""

import numpy as np

from towercore.nn._inputs import Array
from towercore.nn.program._operations import Course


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
    # Each of these has one more step at the end, which stands for the final state.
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
