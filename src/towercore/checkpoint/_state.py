"""The public functions that save and load checkpoints."""

import collections
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore import _checks
from towercore._kernels.arrays import working_dtype
from towercore._kernels.runtime import set_attributes
from towercore._quoting import quoted
from towercore.checkpoint import _extra, _file, _snapshot
from towercore.distribute._context import current_context, current_tower_context
from towercore.distribute._updates import Assignment
from towercore.distribute._variable import Variable
from towercore.errors import ContextError, InvalidArgumentError
from towercore.nn._layer import Layer
from towercore.nn._moments import ParameterState
from towercore.nn._optimizers import Optimizer
from towercore.strategies import current_strategy


def save(
    path: str | os.PathLike[str],
    model: Layer | None,
    optimizer: Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Write the model, the optimizer, and the step and random streams of its strategy.

    The file holds one whole step, even if another thread or a signal handler saves it while towers
    run. It is replaced atomically and durably: if the process is killed or the disk is full, the
    previous one stays whole. In an `MPIStrategy`'s scope all ranks call this, and one writes.

    Call it outside the towers. Towers that are running do not wait for the write. If an optimizer
    is saved meanwhile, the random streams are stored as they were at the start of that step, so
    that a resumed run repeats its draws. A merge function stores them as they are, and so does
    another thread while a `DistributionStrategy` runs its one tower. `extra` is read as it is
    written, so give a copy of any array in it that the towers change.

    It writes a temporary file beside the target, 256 KiB at a time, and then syncs and renames it.
    The new file gets the old one's mode, and its owner and group where the user may set those.
    After a `MemoryError`, a Ctrl-C, an alarm's `TimeoutError` or a kill, the file is the whole old
    or the whole new one. The next save into the folder removes a killed save's ``.NAME.*.tmp``
    file, unless the file system has no locks to tell it from a live save's.

    Parameters
    ----------
    path : str or path
    model : Layer or None
        With None, and no optimizer, the checkpoint is of `extra` alone.
    optimizer : SGD, Adam or None
        Its strategy is the one that it last ran on, wherever this is called. With None, the current
        strategy's step and random streams are stored.
    extra : tree, optional
        Arrays, numbers, strings and bytes of your own, such as carried state, which `load`
        returns. It must be the same on all ranks. A `ShardedArray` is saved piece by piece, and
        comes back as its whole array. Arrays with labels or units are refused.

    Raises
    ------
    OSError
        If the system could not write the file. The previous one is then still in place.

    Warns
    -----
    RuntimeWarning
        If the file was saved but syncing its folder failed, so that a power cut may undo the save.
        A folder that may not be read, or a file system that cannot sync one, gives no warning.

    Examples
    --------
    >>> import tempfile
    >>> model = tc.nn.Linear("fit", 2).build(np.ones((1, 3)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     tc.checkpoint.save(f"{folder}/run.safetensors", model, extra={"epoch": 3})
    ...     tc.checkpoint.load(f"{folder}/run.safetensors", model)
    {'epoch': 3}
    """
    # Signal handlers run on the main thread, and so inside any tower that runs there.
    if threading.current_thread() is not threading.main_thread():
        _refuse_in_tower("save")
    group = current_strategy()._group
    with group.guard("checkpoint.save"), _extra.guarding(group, extra):
        name, _ = _checked("save", path, model, optimizer)
        tensors, contents = _snapshot.take(model, optimizer)
        contents["extra"] = _extra.encode_alike(group, extra, tensors)
        group.agree()
        if group.first == 0:
            _file.write(name, tensors, contents)
        else:
            for tensor in _file.in_pieces(tensors).values():
                collections.deque(tensor.pieces, 0)  # Taking the pieces sends them to the writer.


def load(
    path: str | os.PathLike[str], model: Layer | None, optimizer: Optimizer | None = None
) -> Any:
    """Restore what `save` wrote, on any number of towers, and return its `extra`.

    Loading runs no code from the file, and checks everything before it changes anything. The
    step and the random streams go to the current strategy. Under MPI, if only some ranks have
    loaded, the next `for_each_tower` raises on all.

    Call it outside the towers, in the scope of the strategy that is to go on. On the same number of
    towers, a resumed run has the bits of one that never stopped. A model that was saved alone,
    outside any scope and at step 0, leaves that strategy's step and seed as they are.

    In `extra`, a named tuple, a dataclass or an enum comes back as its own class if that class's
    module has been imported. Otherwise it comes back as a stand-in with the same fields, or for an
    enum as its value. No constructor is run, and a dataclass whose fields have setters of their own
    also gets a stand-in.

    Parameters
    ----------
    path : str or path
    model : Layer or None
        Built, with the same paths, shapes and dtypes as the one that was saved. With None, only
        `extra` is read, and nothing changes.
    optimizer : SGD, Adam or None
        Gets back its moments and the options that can be assigned. Its other options must be the
        saved ones. With None they are left in the file.

    Raises
    ------
    InvalidArgumentError
        Naming the tensor that is missing, misshapen or damaged, or the option that differs.
    MemoryError
        If the tensors do not fit in memory. It holds one copy of those that it reads.

    Examples
    --------
    >>> import tempfile
    >>> model = tc.nn.Linear("fit", 2).build(np.ones((1, 3)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     tc.checkpoint.save(f"{folder}/run.safetensors", model, tc.nn.Adam(model, 0.5))
    ...     tc.checkpoint.load(f"{folder}/run.safetensors", model, optimizer := tc.nn.Adam(model))
    >>> optimizer.learning_rate
    0.5
    """
    _refuse_in_tower("load")
    name, variables = _checked("load", path, model, optimizer)
    assignments: list[Assignment] = []
    with _file.reading(name):
        tensors, contents = _file.read(name, "extra" if model is None else "")
        if model is not None:
            assignments += _restore_model(variables, tensors)
        if model is not None and not (contents.get("is_unscoped") and current_context()):
            assignments += current_strategy()._restore(contents["step"], contents["random"])
        if optimizer is not None:
            assignments += _restore_optimizer(optimizer, contents, tensors)
        extra = _extra.decode(contents["extra"], tensors)
    set_attributes(assignments)
    return extra


def load_weights(
    path: str | os.PathLike[str], model: Layer, *, strict: bool = True
) -> tuple[list[str], list[str]]:
    """Restore only a checkpoint's parameters, and leave the strategy and any optimizer as they are.

    Build the model on an example of the dtype that it was trained with. A checkpoint of a quantized
    model loads into one that was quantized alike.

    Parameters
    ----------
    path : str or path
    model : Layer
        It must be built.
    strict : bool
        If false, a parameter that is absent, or has another shape or dtype, is skipped and not
        refused.

    Returns
    -------
    missing, unexpected : list of str
        The paths of the model's parameters that were not loaded, and of the file's that were not
        used. One with another shape or dtype is in both.

    Examples
    --------
    >>> import tempfile
    >>> saved = tc.nn.Linear("fit", 2, use_bias=False).build(np.ones((1, 3)))
    >>> model = tc.nn.Linear("fit", 2).build(np.ones((1, 3)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     tc.checkpoint.save(f"{folder}/run.safetensors", saved)
    ...     tc.checkpoint.load_weights(f"{folder}/run.safetensors", model, strict=False)
    (['fit/bias'], [])
    """
    _refuse_in_tower("load_weights")
    strict = _checks.flag(strict, "strict")
    if model is None:
        raise InvalidArgumentError("model must be a Layer, got None")
    name, variables = _checked("load", path, model, None)
    with _file.reading(name):
        tensors, _ = _file.read(name, "model/")
        saved = {key.removeprefix("model/"): array for key, array in tensors.items()}
        chosen = {
            key: v
            for key, v in variables.items()
            if strict or (key in saved and _fits(saved[key], v.shape, v.dtype))
        }
        for key in [key for key in variables if f"{key}_scale" in variables]:
            # A matrix of integers means nothing without its scales, nor they without it.
            if variables[key].dtype.kind == "i" and {key, f"{key}_scale"} - chosen.keys():
                chosen = {k: v for k, v in chosen.items() if k not in (key, f"{key}_scale")}
        used = tensors if strict else {f"model/{key}": saved[key] for key in chosen}
        assignments = _restore_model(chosen, used)
    missing = [key for key in variables if key not in chosen]
    unexpected = [key for key in saved if key not in chosen]
    set_attributes(assignments)
    return missing, unexpected


def _refuse_in_tower(name: str) -> None:
    if current_tower_context() is not None:
        raise ContextError(f"checkpoint.{name} must be called outside for_each_tower")


def _checked(
    verb: str, path: str | os.PathLike[str], model: Layer | None, optimizer: Optimizer | None
) -> tuple[str, dict[str, Variable]]:
    """Check the arguments, and return the file's name and the model's variables."""
    name = _checks.file_name(path, "path")
    if not isinstance(model, Layer | None):
        raise InvalidArgumentError(f"model must be a Layer, got {type(model).__name__}")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise InvalidArgumentError(
            f"optimizer must be an SGD, an Adam or None, got {type(optimizer).__name__}"
        )
    if model is None and optimizer is not None:
        raise InvalidArgumentError(f"cannot {verb} an optimizer without its model")
    variables = {} if model is None else model.parameters()
    if model is not None and not variables:
        raise InvalidArgumentError(
            f"cannot {verb} an unbuilt model, which has no parameters: "
            "call model.build(example) first"
        )
    _file.require_safetensors()
    return name, variables


def _fits(array: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return array.shape == shape and np.can_cast(array.dtype, dtype, "equiv")


def _fitting(
    tensors: Mapping[str, NDArray[Any]], name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    if name not in tensors:
        raise InvalidArgumentError(f"the tensor {quoted(name)} is missing")
    array = tensors[name]
    if not _fits(array, shape, dtype):
        is_quantized = array.shape == shape and min(array.itemsize, dtype.itemsize) <= 2
        raise InvalidArgumentError(
            f"the tensor {quoted(name)}: expected shape {shape} and dtype {dtype}, "
            f"got {array.shape} and {array.dtype}"
            + ("; both models must be quantized alike, or neither" if is_quantized else "")
        )
    return array.astype(dtype, copy=False)


def _restore_model(
    variables: dict[str, Variable], tensors: Mapping[str, NDArray[Any]]
) -> list[Assignment]:
    values = [_fitting(tensors, f"model/{key}", v.shape, v.dtype) for key, v in variables.items()]
    for name in tensors:
        if name.startswith("model/") and name.removeprefix("model/") not in variables:
            raise InvalidArgumentError(
                f"the model has no parameter for the tensor {quoted(name)}: is all of it built?"
            )
    return [v._assignment(value) for v, value in zip(variables.values(), values, strict=True)]


def _restore_optimizer(
    optimizer: Optimizer, contents: dict[str, Any], tensors: Mapping[str, NDArray[Any]]
) -> list[Assignment]:
    saved = contents["optimizer"]
    if saved is None:
        raise InvalidArgumentError("saved without an optimizer, so load it with optimizer=None")
    names = list(optimizer._moment_names)
    if saved["moments"] != names:
        raise InvalidArgumentError(
            f"saved with another kind of optimizer: this {type(optimizer).__name__} keeps {names}, "
            f"and the file has {saved['moments']}"
        )
    variables, states = optimizer.model.parameters(trainable=True), {}
    for key, updates in saved["updates"].items():
        if key not in variables:
            raise InvalidArgumentError(
                f"the optimizer's model has no trainable parameter {quoted(key)}"
            )
        _checks.at_least(updates, 1, f"the update count of {quoted(key)}")
        shape, dtype = variables[key].shape, working_dtype(variables[key].dtype)
        moments = [_fitting(tensors, f"optimizer/{name}/{key}", shape, dtype) for name in names]
        states[key] = ParameterState(updates, moments)
    options = {**saved.get("options", {}), "learning_rate": saved["learning_rate"]}
    return optimizer._restore(states, options, contents["step"], int(contents["random"]["seed"]))
