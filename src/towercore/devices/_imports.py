"""Calls back after certain later imports, for which Python has no hook of its own."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

Callback = Callable[[ModuleType], object]


class _Watcher(NamedTuple):
    """A finder that leaves the finding to the others, and adds a callback to their loader."""

    is_wanted: Callable[[str], bool]
    loader_type: type
    callback: Callback

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self.is_wanted(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, self.loader_type):
            spec.loader = _Loader(spec, self.callback)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a loader until the module is about to run."""

    def __init__(self, spec: ModuleSpec, callback: Callback) -> None:
        self._spec, self._callback = spec, callback
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


def after_import(name: str, callback: Callback) -> None:
    """Call `callback` with the module of this name, now or whenever it is imported."""
    sys.meta_path.insert(0, _Watcher(name.__eq__, object, callback))
    if name in sys.modules:
        callback(__import__(name))  # which waits if another thread is still running it


def after_extensions(is_watching: Callable[[], bool], callback: Callback) -> None:
    """Call `callback` with each compiled module that a thread imports while it `is_watching`."""
    sys.meta_path.insert(0, _Watcher(lambda _: is_watching(), ExtensionFileLoader, callback))
