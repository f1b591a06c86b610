"""Runs sweeps on several devices at once, and stops all of them when one fails."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any

from towercore.devices._device import Device
from towercore.devices._worker import run_stages
from towercore.distribute._context import is_cancelled

# A stage looks for a failure elsewhere after about this many rows.
_ROWS_BETWEEN_CHECKS = 1024


class _Stopped(BaseException):
    """Unwinds a sweep. The failure that caused it came first, and so is the one that is raised."""


class _Flag:
    is_set = False


# One for each enclosing `run_together`, since a direction may itself be a pipeline.
_flags: ContextVar[tuple[_Flag, ...]] = ContextVar("towercore.stages", default=())


def run_together(
    stages: Sequence[tuple[Device | None, Callable[[], Any]]],
    wake: Callable[[], object] = lambda: None,
) -> list[Any]:
    """The stages' results. On a failure or Ctrl-C, `wake` must release any that are waiting."""
    flag = _Flag()

    def cancel() -> None:
        flag.is_set = True
        wake()

    context = copy_context()
    context.run(_flags.set, (*_flags.get(), flag))
    return context.run(run_stages, stages, cancel)


def stop_if_cancelled() -> None:
    """End this stage if another has failed, or this tower if its call has."""
    if is_cancelled():
        raise _Stopped
    for flag in _flags.get():
        if flag.is_set:
            raise _Stopped


def steps_between_checks(batch: int) -> int | None:
    """How many steps one call of a kernel may take in a stage. Elsewhere it is None."""
    return max(1, _ROWS_BETWEEN_CHECKS // max(1, batch)) if _flags.get() else None
