"""Cutting an array into parts, and joining them again."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, overload

from numpy.typing import NDArray

from towercore import _checks
from towercore._kernels.arrays import as_array, cut_array, join_arrays, replicate
from towercore._kernels.runtime import Placement
from towercore._quoting import quoted
from towercore.devices._device import Device
from towercore.devices._scope import current_device, resolve
from towercore.devices._topology import memory_bytes
from towercore.errors import InvalidArgumentError
from towercore.foreign.meaning import Labelled, meaning_of

__all__ = ["PartitionedOutput", "partition", "unpartition"]


def _placements(devices: Sequence[str | Device]) -> list[Placement | None]:
    if isinstance(devices, str) or not isinstance(devices, Sequence):
        raise InvalidArgumentError(
            f"devices: expected a list with one device for each part, got {quoted(devices)}"
        )
    return [None if device is None else device._placement for device in map(resolve, devices)]


def partition(
    x: Any,
    num_splits: int | Sequence[int],
    axis: int | Sequence[int] = 0,
    *,
    uneven: str = "error",
    copy: bool = True,
    devices: Sequence[str | Device] | None = None,
    out: Sequence[Any] | None = None,
) -> list[NDArray[Any]]:
    """Cut an array into `num_splits` parts.

    Parameters
    ----------
    x : array
        The array to cut.
    num_splits, axis : int, or tuples of one length
        A negative axis counts from the end. Tuples cut a grid, whose parts come in row-major order.
        There may be at most 1,048,576 parts.
    uneven : {"error", "balanced", "pad"}
        For a length that does not divide: refuse it, use the sizes of `numpy.array_split`, or pad
        the end with zeros so that all parts have one shape. Padded parts that would not fit in the
        machine's memory, or in the cgroup's limit, are refused.
    copy : bool
        Return C-contiguous copies, or else views of `x`. Copies of up to 64 KiB in all may share
        one allocation, which lasts as long as any of them. Padded parts cannot be views.
    devices : list of str or Device, optional
        Part ``i`` is put in the memory of ``devices[i]``.
    out : list of arrays, optional
        Where to write the parts. Pass at most one of ``copy=False``, `devices` and `out`.

    Returns
    -------
    list of arrays

    Examples
    --------
    >>> tc.partition(np.arange(5), 2, uneven="balanced")
    [array([0, 1, 2]), array([3, 4])]
    """
    placements = None if devices is None else _placements(devices)
    return cut_array(x, num_splits, axis, uneven, copy, placements, out, memory_bytes)


def unpartition(
    parts: Sequence[Any],
    axis: int | Sequence[int] = 0,
    *,
    num_splits: int | Sequence[int] | None = None,
    shape: Sequence[int] | None = None,
    out: Any = None,
) -> NDArray[Any]:
    """Undo `partition`, and return the joined array.

    Parameters
    ----------
    parts : list of arrays
        They have one dtype, except that strings may differ in width, times in their unit, and an
        empty part may have any.
    axis : int or tuple of int
        The axis that was cut, or the axes of a grid.
    num_splits : int or tuple of int, optional
        The number of parts along each axis, which only a grid needs.
    shape : tuple of int, optional
        The shape of the result, which trims the padding of ``uneven="pad"``.
    out : array, optional
        Where to write the result.

    Examples
    --------
    >>> tc.unpartition(tc.partition(np.arange(5), 2, uneven="pad"), shape=(5,))
    array([0, 1, 2, 3, 4])
    """
    if not isinstance(parts, (list, tuple, Sequence)):
        raise InvalidArgumentError(
            f"parts: expected a list of arrays, got a {type(parts).__name__}"
        )
    return join_arrays(list(parts), axis, num_splits, shape, out)


class PartitionedOutput(Sequence[NDArray[Any]]):
    """The outputs of TensorFlow's ``TPUPartitionedOutput`` op, as a sequence. Use `create`.

    As in TensorFlow, ``partition_dim=-1`` means *replicate*, not the last axis, and other negative
    values are refused. For NumPy's meaning of a negative axis, use `partition`.

    Examples
    --------
    >>> list(tc.PartitionedOutput.create(np.arange(4), 2))
    [array([0, 1]), array([2, 3])]
    >>> list(tc.PartitionedOutput.create(np.arange(2), 2, partition_dim=-1))
    [array([0, 1]), array([0, 1])]
    """

    OP_NAME: ClassVar[str] = "TPUPartitionedOutput"

    __slots__ = ("_device", "_output", "_partition_dim")
    _device: str
    _output: list[NDArray[Any]]
    _partition_dim: int

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise InvalidArgumentError("use PartitionedOutput.create(inputs, num_splits)")

    @classmethod
    def create(
        cls,
        inputs: Any,
        num_splits: int,
        partition_dim: int = 0,
        *,
        out: Sequence[Any] | None = None,
    ) -> Self:
        """Cut or replicate an array, in the current device scope.

        Parameters
        ----------
        inputs : array
            The array to cut or replicate.
        num_splits : int
            The number of outputs, which must divide the dimension, and is at most 1,048,576.
        partition_dim : int
            The dimension to cut, or -1 to make each output a full copy. Copies that would not fit
            in the machine's memory, or in the cgroup's limit, are refused.
        out : list of arrays, optional
            Where to write the outputs.
        """
        array = as_array(inputs, "inputs")
        count = _checks.integer(num_splits, "num_splits")
        dim = _checks.integer(partition_dim, "partition_dim")
        if not -1 <= dim < array.ndim:
            raise InvalidArgumentError(
                f"partition_dim must be -1 (replicate) or in [0, {array.ndim}), got {dim}; "
                "tc.partition counts a negative axis from the end"
            )
        if dim >= 0 and count > 0 and array.shape[dim] % count:
            raise InvalidArgumentError(
                f"dimension {dim} has length {array.shape[dim]}, which is not divisible by "
                f"num_splits={count}; tc.partition can cut it unevenly"
            )
        meaning = meaning_of(inputs)
        whole = array if meaning is None else Labelled(array, meaning)
        self = cls.__new__(cls)
        self._partition_dim, self._device = dim, current_device()
        if dim < 0:
            self._output = replicate(whole, count, out, memory_bytes)
        else:
            self._output = list(partition(whole, count, dim, out=out))
        return self

    @property
    def output(self) -> list[NDArray[Any]]:
        """The `num_splits` arrays, all of one shape."""
        return list(self._output)

    @property
    def num_splits(self) -> int:
        """The number of outputs."""
        return len(self._output)

    @property
    def partition_dim(self) -> int:
        """The dimension that was cut, or -1 if the input was replicated."""
        return self._partition_dim

    @property
    def device(self) -> str:
        """The device that the op ran on; ``""`` outside any device scope."""
        return self._device

    def __len__(self) -> int:
        """The number of outputs."""
        return len(self._output)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter(self._output)

    @overload
    def __getitem__(self, index: int) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[NDArray[Any]]: ...
    def __getitem__(self, index: int | slice) -> NDArray[Any] | list[NDArray[Any]]:
        """One output, or a list of them for a slice."""
        return self._output[index]

    def __repr__(self) -> str:
        return (
            f"PartitionedOutput(num_splits={len(self)}, partition_dim={self._partition_dim}, "
            f"shape={tuple(self._output[0].shape)}, device={quoted(self._device)})"
        )
