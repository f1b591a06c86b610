"""How `launch` pickles a call for the ranks, and how they pickle what goes back."""

import importlib
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from towercore.distribute._notes import summary_of
from towercore.errors import InvalidArgumentError, TowercoreError

# A class that travels by value must come back by reference. Otherwise cloudpickle would overwrite
# the caller's methods with copies, which no longer see the caller's globals.
_sent_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


def sent_class(key: int) -> type:
    return _sent_classes[key]


def pickler(file: Any, reduce_class: Callable[[type], Any]) -> Any:
    """A cloudpickler that shows each class to `reduce_class`, which returns None to leave it."""
    try:
        cloudpickle: Any = importlib.import_module("cloudpickle")
    except ImportError as error:
        message = f"tc.mpi.launch needs cloudpickle: pip install 'towercore[mpi]' ({error})"
        raise TowercoreError(message) from error

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            usual = super().reducer_override(value)
            is_by_value = isinstance(value, type) and usual is not NotImplemented
            return (is_by_value and reduce_class(value)) or usual

    return Pickler(file, protocol=5)


def write_call(path: Path, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Three pickles with one memo: the function, its arguments, and the classes among them."""
    classes: dict[int, type] = {}
    with open(path, "wb") as file:
        writer = pickler(file, lambda cls: classes.update({id(cls): cls}))
        for name, value in [("fn", fn), ("args", args)]:
            try:
                writer.dump(value)
            except (OSError, MemoryError):
                raise
            except Exception as error:
                message = f"{name} cannot be sent to the ranks: {summary_of(error)}"
                raise InvalidArgumentError(message) from error
        writer.dump(dict(classes))
    _sent_classes.update(classes)
