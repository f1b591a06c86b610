"""Raises an exception at one line of towercore's after another, as a signal's handler might."""

import linecache
import os
import sys

import numpy as np

import towercore as tc

PACKAGE = os.path.dirname(tc.__file__) + os.sep
# By default a seeded sample of the lines is tried.
MOST_POINTS = int(os.environ.get("TOWERCORE_TEST_FAULTS", 60))


class Fault:
    """A tracer that raises `kind` at line number `point` of those that this thread runs."""

    def __init__(self, kind, point):
        self.kind, self.point, self.seen, self.place = kind, point, 0, None

    def __call__(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        last = 0

        def on_line(frame, event, argument):
            nonlocal last
            if event != "line":
                return on_line
            before, last = last, frame.f_lineno
            text = linecache.getline(frame.f_code.co_filename, last).strip()
            # Python traces `try`, and a block's `with` again on leaving it, but takes no signal
            # at either, and no handler covers them.
            if text != "try:" and not (text.startswith("with ") and before > last):
                self.seen += 1
                if self.seen == self.point:
                    self.place = f"{frame.f_code.co_filename}:{last}"
                    raise self.kind
            return on_line

        return on_line

    def run(self, function):
        """Returns what `function` raised, or None."""
        sys.settrace(self)
        try:
            function()
        except BaseException as error:
            return error
        finally:
            sys.settrace(None)
        return None


def in_last_tower(strategy, run, step):
    """Call `step` on all towers, and on the last through `run`. Returns what that did."""
    returned = []

    def tower():
        if tc.current_tower_context().local_id < len(strategy.devices) - 1:
            return step()
        returned.append(run(step))
        if isinstance(returned[0], BaseException):
            raise returned[0]
        return None

    try:
        strategy.for_each_tower(tower)
    except BaseException as error:
        return error
    return returned[0]


def exchanges():
    """On the context and in a group, on arrays and on a leaf that goes through Python."""
    ctx = tc.current_tower_context()
    last = ctx.num_towers - 1
    group = ctx.split(int(ctx.tower_id in (0, last)))
    for towers, size in [(ctx, ctx.num_towers), (group, group.size)]:
        ones = towers.all_to_all(np.ones((size, 1 + ctx.tower_id)), 0, 1)
        assert towers.shift(ones).all()
        assert max(towers.all_gather_object(towers.scan(1))) == size
        assert towers.shift(tc.IndexedSlices([0], np.ones(1), (1,))).to_dense() == 1
        x = np.append(towers.route(np.ones(size), range(size)), 0)
        with towers.plan_ghosts(x, [0]).filling(x):
            towers.exchange_halo(np.ones(3), 1, boundary=0)
        assert x.all()


def count_points(function):
    counter = Fault(None, 0)
    assert counter.run(function) is None
    return counter.seen
