"""The state of one whole step, read while other threads may be taking further steps."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from towercore._kernels.runtime.sync import get_attributes
from towercore.distribute._context import current_tower_context, merging
from towercore.distribute._mirrored import ThreadedStrategy
from towercore.distribute._random import Streams
from towercore.distribute._strategy import DistributionStrategy
from towercore.nn._layer import Layer
from towercore.nn._optimizers import Optimizer


class Snapshot(NamedTuple):
    """No array is a copy: an update makes new ones, and never writes to the old."""

    tensors: dict[str, NDArray[Any]]
    contents: dict[str, Any]


def take(
    strategy: DistributionStrategy, model: Layer | None, optimizer: Optimizer | None
) -> Snapshot:
    """An update or a load is one `set_attributes`, so one `get_attributes` sees all or none."""
    shared: list[tuple[object, str]] = [(strategy, "_streams")]
    if optimizer is not None:
        shared += [(optimizer, "_states"), (optimizer, "_learning_rate")]
    while True:
        variables = {} if model is None else model.parameters()
        found = get_attributes([*shared, *((v, "_state") for v in variables.values())])
        # A step that ran since the listing may have created parameters.
        if model is None or model.parameters() == variables:
            break
    states = zip(variables, found[len(shared) :], strict=True)
    tensors = {f"model/{path}": state.array for path, state in states}
    streams: Streams = found[0]
    contents = {"step": streams.step, "random": strategy._random_state(), "optimizer": None}
    # If the next step has begun, a resumed run takes it again, and must make the same draws. The
    # towers are looked at first, since they may finish that step at any moment.
    if (optimizer is not None and _runs_towers(strategy)) or strategy._streams is not streams:
        contents["random"] = Streams(streams.seed, streams.step).state()
    if optimizer is not None:
        slots = optimizer._slots(found[1])
        contents["optimizer"] = {
            "moments": optimizer._moment_names,
            "learning_rate": found[2],
            "updates": {path: slot.updates for path, slot in slots.items()},
        }
        for path, slot in slots.items():
            for moment, array in zip(optimizer._moment_names, slot.moments, strict=True):
                tensors[f"optimizer/{moment}/{path}"] = array
    return Snapshot(tensors, contents)


def _runs_towers(strategy: DistributionStrategy) -> bool:
    if merging.get():  # the program chose this point, and all towers wait at it
        return False
    if isinstance(strategy, ThreadedStrategy):
        return strategy._crew.busy
    return current_tower_context() is not None
