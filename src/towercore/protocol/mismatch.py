"""The error for towers that made the same call, with values that do not fit each other."""

from typing import Any

from towercore.errors import InvalidArgumentError, TowerMismatchError


class ValuesMismatch(TowerMismatchError, InvalidArgumentError):
    """Either base catches it. Tracebacks call it `TowerMismatchError`, which is public."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, self.args, vars(self)  # By name, pickle would find the base class.


def _unpickle(*args: object) -> ValuesMismatch:
    return ValuesMismatch(*args)


ValuesMismatch.__module__ = TowerMismatchError.__module__
ValuesMismatch.__name__ = ValuesMismatch.__qualname__ = TowerMismatchError.__name__
