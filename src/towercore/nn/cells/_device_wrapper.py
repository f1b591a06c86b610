"""The wrapper that places a cell on a device."""

import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from towercore import _checks
from towercore._quoting import quoted
from towercore.devices import _scope
from towercore.devices._device import Device, naming
from towercore.devices._spec import DeviceSpec, OpSpecification
from towercore.distribute._context import current_tower_context
from towercore.errors import DeviceError
from towercore.nn.cells._cell import RNNCell
from towercore.nn.cells._wrappers import Wrapper
from towercore.nn.program._builder import Builder
from towercore.nn.program._operations import Operation, Value
from towercore.nn.program._schedule import on_device


def _same_device(op: OpSpecification) -> str:
    return op.device


class _Names:
    """Lets a stamp watch what the names of devices stand for."""

    @property
    def meaning(self) -> object:
        """Changes whenever a program that names a device must be built again."""
        context = current_tower_context()
        if context is not None and context.num_towers > 1:
            return object()  # Each tower builds it anew, which warns of a shared device.
        return naming()


_names = _Names()


class DeviceWrapper(Wrapper):
    """Keeps a cell's weights, zero state, forward pass and backward pass on one device.

    Results equal the bare cell's. In a `StackedCell` or a `BidirectionalRNN`, cells on different
    devices run at the same time.

    Moving to another core, or starting a pipeline, costs more than a brief call can save. So a call
    of built-in cells with fewer than 2^26 multiply-adds, counting at least three rows, runs on just
    one of their devices, if these share a memory node. If the thread is running on one of them,
    nothing is pinned or moved. Otherwise it goes to the first for the call. Under a trace, every
    cell goes to its own device. An exception in any stage of a pipeline reaches the caller.

    All towers share one model. For a pipeline within each tower, wrap the whole stack, and let a
    device function choose among that tower's cores:

        def place(op):
            cores = tc.current_tower_context().devices
            return cores[-1] if "/upper" in op.name else cores[0]

    The cells are bound anew in each call under a device function, and if a wrapper names a device
    while there are several towers.

    Parameters
    ----------
    name : str or None
        None leaves the paths of the cell's parameters as they are.
    cell : RNNCell
    device : str or Device
        ``""`` inherits the enclosing device, such as the tower's. If several towers come to share
        a device that is named here, there is a `RuntimeWarning`. A malformed name raises
        `DeviceError` at once, and the name of a device that does not exist on first use.
    device_function : callable
        Takes the `OpSpecification` of each variable and layer inside, and returns its device.

    Examples
    --------
    >>> cell = tc.nn.DeviceWrapper("pinned", tc.nn.LSTMCell("lstm", 8), device="/cpu:0")
    >>> output, state = cell(tc.nn.RNNTuple(np.ones((2, 3)), cell.zero_state(2)))
    >>> output.shape, str(cell), next(iter(cell.parameters()))
    ((2, 8), 'DeviceWrapper', 'pinned/lstm/kernel')
    """

    _takes_dicts = True

    def __init__(
        self,
        name: str | None,
        cell: RNNCell,
        device: str | Device = "",
        device_function: Callable[[OpSpecification], Any] = _same_device,
    ) -> None:
        super().__init__(name, cell)
        if not isinstance(device, (str, Device)):
            raise self._error(f"device must be a name or a Device, got {quoted(device)}")
        # Only the name's syntax is checked, since the device may be made later. A plain word is the
        # name of a user's own device.
        if isinstance(device, str) and not re.fullmatch(r"[\w.-]*", device):
            try:
                DeviceSpec.parse(device)
            except DeviceError as error:
                raise DeviceError(f"{self._label()}: {error}") from None
        _checks.function(device_function, f"{self._label()}: device_function")
        self.device, self.device_function = device, device_function
        # The first tower to use each device, by the number of towers and the device's name.
        self._first_towers: dict[tuple[int, str], int] = {}

    def _append_operations(self, builder: Builder, x: Value) -> Value:
        builder.stamp.add(self, ("cell", "device", "device_function"))
        builder.stamp.is_void |= self.device_function is not _same_device
        if self.device:
            builder.stamp.add(_names, ("meaning",))
        first = len(builder.operations)
        with self._placement():
            y = self.cell._append_to(builder, x)
        self._warn_if_shared(builder.operations[first:])
        return y

    def _placement(self) -> AbstractContextManager[object]:
        if self.device_function is _same_device:
            return on_device(_scope.resolve(self.device))
        return _scope.device(self.device, device_function=self.device_function)

    def _zeros(self, batch: int, dtype: np.dtype[Any] | None) -> Any:
        with self._placement():
            return super()._zeros(batch, dtype)

    def _warn_if_shared(self, operations: list[Operation]) -> None:
        context = current_tower_context()
        if context is None or context.num_towers == 1:
            return
        if not self.device and self.device_function is _same_device:
            return
        for device in dict.fromkeys(op.device for op in operations):
            if device is None or device.name == context.device:
                continue
            # Another tower's own device is shared as soon as this tower uses it.
            first = self._first_towers.setdefault(
                (context.num_towers, device.name), context.local_id
            )
            if first != context.local_id or device in context.strategy.devices:
                warnings.warn(
                    f"{self._label()}: several towers share {device.name} and take turns on it; "
                    'device="" keeps each tower on its own',
                    RuntimeWarning,
                    stacklevel=2,
                )
