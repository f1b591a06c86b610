"""The state of one whole step, read while other threads may be taking further steps."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from towercore._kernels.runtime import get_attributes
from towercore.distribute._context import (
    current_context,
    current_tower_context,
    merging,
)
from towercore.distribute._random import Progress, Streams
from towercore.errors import ContextError
from towercore.nn._layer import Layer
from towercore.nn._optimizers import Optimizer
from towercore.strategies import current_strategy
from towercore.strategies._mirrored import ThreadedStrategy
from towercore.strategies._strategy import DistributionStrategy


class Snapshot(NamedTuple):
    """What a checkpoint stores. No array is a copy, since an update never writes to old ones."""

    tensors: dict[str, NDArray[Any]]
    contents: dict[str, Any]


def take(model: Layer | None, optimizer: Optimizer | None) -> Snapshot:
    """The parameters, moments, options and random state of one whole step.

    An update or a load is one `set_attributes`, so one `get_attributes` sees all of it or none.
    """
    progress = _progress_of(optimizer)
    shared: list[tuple[object, str]] = [(progress, "streams")]
    names = [] if optimizer is None else list(optimizer._options())
    if optimizer is not None:
        shared += [(optimizer, "_states"), *((optimizer, f"_{name}") for name in names)]
    while True:
        variables = {} if model is None else model.parameters()
        found = get_attributes([*shared, *((v, "_state") for v in variables.values())])
        # A step that ran since the listing may have created parameters.
        if model is None or model.parameters() == variables:
            break
    states = zip(variables, found[len(shared) :], strict=True)
    tensors = {f"model/{path}": state.array for path, state in states}
    streams: Streams = found[0]
    contents = {"step": streams.step, "random": _random_state(progress), "optimizer": None}
    if optimizer is None and current_context() is None and not streams.step:
        contents["is_unscoped"] = True  # Its step and seed belong to no run.
    # If the next step has begun, a resumed run takes it again, and must make the same draws. The
    # towers are looked at first, since they may finish that step at any moment.
    if (
        optimizer is not None and _runs_towers(progress.strategy)
    ) or progress.streams is not streams:
        contents["random"] = Streams(streams.seed, streams.step).state()
    if optimizer is not None:
        by_path = optimizer._by_path(found[1])
        options = dict(zip(names, found[2:], strict=False))
        contents["optimizer"] = {
            "moments": optimizer._moment_names,
            "learning_rate": options.pop("learning_rate"),
            "options": options,
            "updates": {path: own.updates for path, own in by_path.items()},
        }
        for path, own in by_path.items():
            for moment, array in zip(optimizer._moment_names, own.moments, strict=True):
                tensors[f"optimizer/{moment}/{path}"] = array
    return Snapshot(tensors, contents)


def _progress_of(optimizer: Optimizer | None) -> Progress:
    """The progress to save: that of the strategy that the optimizer last ran on.

    An optimizer that has not run yet takes the enclosing scope's strategy, or outside any scope the
    one that it was made in.
    """
    current = current_strategy()._progress
    if optimizer is None or optimizer._progress is None:
        return current
    is_adopted = optimizer._version == 0 and current_context() is not None
    return (
        current
        if is_adopted or optimizer._progress.identity == current.identity
        else optimizer._progress
    )


def _random_state(progress: Progress) -> dict[str, Any]:
    """The random state of all towers. Outside its scope a rank cannot ask the others for it."""
    if progress is current_strategy()._progress:
        return current_strategy()._random_state()
    state = progress.streams.state()
    if progress.spans_processes and (state["counts"] or state["generators"]):
        raise ContextError(
            "the towers have drawn random numbers since the last update, and this rank knows only "
            "its own; save on all ranks, inside `with strategy.scope():`"
        )
    return state


def _runs_towers(strategy: DistributionStrategy | None) -> bool:
    if merging.get():  # All towers wait during a merge function, so their streams stand still.
        return False
    if isinstance(strategy, ThreadedStrategy):
        return strategy._staff.busy
    return current_tower_context() is not None
