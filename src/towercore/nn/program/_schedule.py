"""Where a list of operations runs. It is cut into stages wherever the device changes."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple

from towercore import tracing
from towercore._kernels import program as kernels
from towercore._kernels.runtime import Placement, brief, visit
from towercore.devices import _scope
from towercore.devices._device import Device
from towercore.devices._worker import run_stages
from towercore.distribute._context import is_cancelled
from towercore.nn.program._operations import Operation

# With n chunks, two equal stages are both busy for n of every n + 1 turns.
_PIPELINE_CHUNKS = 24
# A chunk with fewer rows than this costs more to hand over than to compute.
_LEAST_PIPELINE_ROWS = 16
# How many chunks a pipeline has under way, beside one for each stage.
_SPARE_CHUNKS = 3

_STAY = nullcontext()


def on_device(device: Device | None) -> AbstractContextManager[object]:
    """A scope for `device`, unless that is None or the thread is there already."""
    return _STAY if device is None or device == _scope.current() else _scope.device(device)


class _Stopped(BaseException):
    """Unwinds a stage after another has failed. The caller gets only that first failure."""


# A list for each enclosing `run_together`, which gets an item when a stage fails.
_failures: ContextVar[tuple[list[bool], ...]] = ContextVar("towercore.stages", default=())


def run_together(
    stages: Sequence[tuple[Device | None, Callable[[], Any]]],
    wake: Callable[[], object] = lambda: None,
) -> None:
    """Run each stage on its device. On a failure or Ctrl-C, `wake` must release any that wait."""
    failures: list[bool] = []

    def cancel() -> None:
        failures.append(True)
        wake()

    context = copy_context()
    context.run(_failures.set, (*_failures.get(), failures))
    context.run(run_stages, stages, cancel)


def stop_if_cancelled() -> None:
    """End this stage if another has failed, or this tower if its call has."""
    if is_cancelled() or any(_failures.get()):
        raise _Stopped


def is_brief(placements: tuple[Placement, ...], products: float, steps: int, batch: int) -> bool:
    """Whether a call is too short to repay the scopes and threads of its devices.

    A trace shows each cell on its device, so nothing is brief there. One or two rows take as long
    as three, since they wait for the weights.
    """
    return not tracing._active and brief(placements, products * max(steps, 1) * max(batch, 3))


class Stage(NamedTuple):
    device: Device | None
    first: int
    end: int


class Schedule:
    """Cuts a list of operations into stages, and runs those on their devices.

    `device` is the one that the whole list runs on, if there is one.
    """

    # A compiled run reads these two to see whether it needs `drive`. It calls `between_chunks` so
    # that a long run can be cancelled.
    scopes, traces = _scope._state, tracing._active
    between_chunks = staticmethod(stop_if_cancelled)

    def __init__(self, operations: list[Operation], has_users_cells: bool) -> None:
        self.operations, stages = operations, list[Stage]()
        for position, op in enumerate(operations):
            if op.is_placed and not (stages and stages[-1].device == op.device):
                stages[-1:] = [stage._replace(end=position) for stage in stages[-1:]]
                stages.append(Stage(op.device, position if stages else 0, len(operations)))
        self.stages = stages or [Stage(None, 0, len(operations))]
        self.devices = [*dict.fromkeys(stage.device for stage in stages if stage.device)]
        self.device = stages[0].device if len(stages) == 1 else None
        self.placements = tuple([device._placement for device in self.devices])
        self._has_users_cells = has_users_cells

    def cost_of(self, run: kernels.ProgramRun) -> float:
        """The multiply-adds of one row's step, which are unknown for a user's cell."""
        return math.inf if self._has_users_cells else run.cost

    def drive(self, run: kernels.ProgramRun, steps: int, batch: int) -> None:
        """Take a run through its chunks, under a trace or on other devices than this one."""
        device, placements = self.device, self.placements
        if tracing._active:
            self._run_in_stages(run, steps, batch)
        elif is_brief(placements, self.cost_of(run), steps, batch):
            visit(placements, run.complete)
        elif device is None:
            self._run_in_stages(run, steps, batch)
        else:
            with on_device(device):
                run.complete()

    def _run_in_stages(self, run: kernels.ProgramRun, steps: int, batch: int) -> None:
        if steps > 1 and len(self.devices) > 1:
            self._run_pipeline(run, steps, max(1, batch))
            return
        for start in run.lay_out(self.stages, 0, 1):
            for stage in self.stages:
                with on_device(stage.device):
                    self._advance(run, stage, start)

    def _run_pipeline(self, run: kernels.ProgramRun, steps: int, batch: int) -> None:
        """Run all stages at once, each on its own chunk.

        A stage waits for a token before each chunk, and then passes it on. The last stage returns
        it to the first, so no more chunks are under way than the buffers hold.
        """
        least = min(-(-_LEAST_PIPELINE_ROWS // batch), -(-steps // 4))
        chunk = min(max(1, kernels.CHUNK_ROWS // batch), max(least, -(-steps // _PIPELINE_CHUNKS)))
        depth = len(self.stages) + _SPARE_CHUNKS
        starts = run.lay_out(self.stages, chunk, depth)
        tokens: list[SimpleQueue[None]] = [SimpleQueue() for _ in self.stages]
        for _ in range(depth):
            tokens[0].put(None)

        def work(index: int, stage: Stage) -> None:
            for start in starts:
                tokens[index].get()
                self._advance(run, stage, start)
                tokens[(index + 1) % len(tokens)].put(None)

        def wake() -> None:
            for queue in tokens:
                queue.put(None)

        stages = [(stage.device, partial(work, i, stage)) for i, stage in enumerate(self.stages)]
        run_together(stages, wake)

    def _advance(self, run: kernels.ProgramRun, stage: Stage, start: int) -> None:
        stop_if_cancelled()
        if not tracing._active:
            run.advance(stage.first, stage.end, start)
            return
        starts: dict[str, float] = {}  # of the layers that the latest operation is inside
        for position in range(stage.first, stage.end + 1):
            labels = self.operations[position].labels if position < stage.end else ()
            now = perf_counter()
            for label in starts.keys() - labels:
                tracing._record("layer", label, starts[label], now)
            starts = {label: starts.get(label, now) for label in labels}
            run.advance(position, min(position + 1, stage.end), start)
