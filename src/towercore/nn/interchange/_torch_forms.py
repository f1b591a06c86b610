"""The forms in which PyTorch stores a weight that is computed from others, or quantized."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from towercore._kernels.arrays import as_array
from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.nn.interchange._assembly import Array, weight

_NAME = r"(?:weight|bias)_(?:ih|hh|hr)(?:_l\d+(?:_reverse)?)?"
_QUANTIZED = re.compile(
    rf"_all_weight_values|_packed_weight_ih|\bigates\.|{_NAME}_(scale|zero_point)"
)
_SPECTRAL = re.compile(rf"{_NAME}_u")
_PARAMETRIZED = re.compile(rf"parametrizations\.({_NAME})\..*")
# Matches a module's first weight in any form, and captures the module's prefix.
FIRST_WEIGHT = re.compile(
    r"(.*?)(?:parametrizations\.)?(?<!_packed_)weight_ih(?:_l0)?(?:_orig|_v|_raw|\.original1?)?"
)


def refuse_quantized(keys: Iterable[str], label: str) -> None:
    """Quantized modules keep their weights in objects that only PyTorch can read."""
    for key in filter(_QUANTIZED.search, keys):
        raise InvalidArgumentError(
            f"{label}{key} belongs to a quantized module. Import the float model that it was made "
            "from, and pass the result to tc.nn.quantize"
        )


def effective_weights(stored: dict[str, Any], label: str) -> dict[str, Any]:
    """The entries with each weight under its own name, as the module uses it in evaluation."""
    entries = dict(stored)

    def having(first: str, second: str) -> list[tuple[str, str, str]]:
        """Each weight that is stored as these two entries, and their keys. {} is its name."""
        pattern = re.compile(re.escape(first).replace(r"\{\}", f"({_NAME}(?:_[gv]|_raw)?)"))
        names = [match[1] for match in map(pattern.fullmatch, entries) if match]
        keys = [(name, first.format(name), second.format(name)) for name in names]
        return [found for found in keys if found[2] in entries]

    def take(key: str) -> Array:
        array = as_array(entries.pop(key), label + key)
        return weight(array, label + key, ("size",) * array.ndim)

    for name, original, mask in having("{}_orig", "{}_mask"):
        values = take(original)
        kept = as_array(entries.pop(mask), label + mask)
        if kept.shape != values.shape or ((kept != 0) & (kept != 1)).any():
            raise InvalidArgumentError(
                f"{label}{mask}: expected a pruning mask of 0s and 1s, of shape {values.shape}"
            )
        entries[name] = values * kept.astype(values.dtype)
    for name, lengths, directions in (
        *having("{}_g", "{}_v"),
        *having("parametrizations.{}.original0", "parametrizations.{}.original1"),
    ):
        entries[name] = _weight_normed(take(lengths), take(directions), label + lengths)
    # Beside the raw weight there may be the copy that the last training step dropped values from.
    for name, raw, _ in having("{}_raw", "{}_raw"):
        entries[name] = entries.pop(raw)
    for key in entries:
        if _SPECTRAL.fullmatch(key):
            raise InvalidArgumentError(
                f"{label}{key} belongs to spectral normalization. Call "
                f"torch.nn.utils.remove_spectral_norm(module, {quoted(key[:-2])}) before "
                "state_dict()"
            )
        if match := _PARAMETRIZED.fullmatch(key):
            raise _unknown_parametrization(label + key, repr(match[1]))
    return entries


def _unknown_parametrization(label: str, name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{label} belongs to a parametrization other than weight_norm, whose formula a state dict "
        f"does not hold. Call torch.nn.utils.parametrize.remove_parametrizations(module, {name}) "
        "before state_dict()"
    )


def _weight_normed(g: Array, v: Array, label: str) -> Array:
    """``g * v / |v|``, where the norm is over the axes along which `g` does not vary."""
    shape = g.shape or (1,) * v.ndim
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    fits = len(shape) == v.ndim and all(a in (1, b) for a, b in zip(shape, v.shape, strict=True))
    if not fits or len(axes) < v.ndim - 1:
        raise _unknown_parametrization(label, "name")
    wide = v.astype(np.float64)
    norms = np.sqrt(np.square(wide).sum(axis=axes, keepdims=True))
    if not norms.all():
        raise InvalidArgumentError(f"{label}: weight_norm would divide by a norm of 0")
    normed: Array = wide * (g.astype(np.float64) / norms)
    return normed if v.itemsize == 8 else normed.astype(np.float32)
