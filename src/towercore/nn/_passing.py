"""What a layer that is made of other layers passes to them: input, keywords and gradients."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from towercore._kernels.arrays import copy
from towercore.nn._keywords import SHARED
from towercore.nn._padding import with_usable_padding
from towercore.nn._tuples import RNNTuple

if TYPE_CHECKING:
    from towercore.nn._layer import Layer, Pullback


def pull(layer: "Layer", pullback: "Pullback", d_output: Any) -> tuple[Any, ...]:
    """Run a pullback on a gradient that is shaped like the layer's whole output, or None."""
    if d_output is None:
        return None, {}
    if layer._recurrent and isinstance(d_output, RNNTuple):
        return pullback(d_output.output, d_state=d_output.state)
    return pullback(d_output)


def inputs_for(
    owner: "Layer",
    layers: Sequence["Layer"],
    input: Any,
    options: dict[str, Any],
    num_readers: int = 1,
) -> tuple[Any, list[Any]]:
    """The input, and for each layer those of `lengths`, `resets` and `mask` that it needs.

    The first `num_readers` layers get the input itself. Its padding is replaced if that would spoil
    one of them.
    """
    # A Keras tensor carries its own mask, which the first layer's output would lose.
    if (
        (mask := getattr(input, "_keras_mask", None)) is not None
        and options.get("mask") is None
        and any(getattr(layer, "_keras_conventions", None) for _, layer in owner._walk())
    ):
        options = {**options, "mask": mask}
    given: list[dict[str, Any]] = [{} for _ in layers]
    for keyword, value in options.items():
        if keyword not in SHARED:
            raise owner._error(
                f"expected lengths or resets or mask, got {keyword}=; a Sequential carries states"
            )
        if value is None:
            continue
        for layer, keywords in zip(layers, given, strict=True):
            if layer._needs(keyword):
                keywords[keyword] = value
        if not any(keyword in keywords for keywords in given):
            raise owner._error(f"{keyword} needs an RNN among the layers")
    # An RNN skips the padding anyway.
    if options and not all(layer._recurrent for layer in layers[:num_readers]):
        input = with_usable_padding(owner, input, options.get("lengths"), options.get("mask"))
    return input, given


def frozen_copy(leaf: Any) -> Any:
    """A read-only copy of a NumPy array. Any other leaf stays as it is."""
    if isinstance(leaf, np.ndarray):
        leaf = copy(leaf) if type(leaf) is np.ndarray and not leaf.dtype.hasobject else leaf.copy()
        leaf.flags.writeable = False
    return leaf
