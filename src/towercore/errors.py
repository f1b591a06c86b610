"""The exceptions that towercore raises."""

__all__ = [
    "ContextError",
    "DeviceError",
    "InvalidArgumentError",
    "NonFiniteError",
    "TowerMismatchError",
    "TowerTimeoutError",
    "TowercoreError",
]


class TowercoreError(Exception):
    """The base of all of towercore's errors."""


class InvalidArgumentError(TowercoreError, ValueError):
    """An argument was refused. Nothing was written."""


class DeviceError(TowercoreError):
    """A device name is malformed, or names a device that this process does not have."""


class ContextError(TowercoreError):
    """A call was made inside a tower that belongs outside, or the other way round."""


class NonFiniteError(TowercoreError, FloatingPointError):
    """A gradient was NaN or infinite, so the optimizer changed nothing."""


class TowerMismatchError(TowercoreError):
    """The towers did not all make the same call, or differ in what must be the same on all."""


class TowerTimeoutError(TowercoreError, TimeoutError):
    """A tower was still running when the strategy's ``timeout`` expired."""
