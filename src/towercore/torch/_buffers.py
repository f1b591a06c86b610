"""Makes replicas agree on their buffers, such as batch norm's running statistics."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from towercore._kernels.arrays import copy_into, digest_of
from towercore._quoting import quoted
from towercore.distribute._context import InTowerContext
from towercore.distribute._digests import checksum
from towercore.errors import TowerMismatchError


def dense(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Views of the dense tensors, in which an expanded dimension has one element."""
    return {
        name: t.detach()[tuple(slice(None if stride else 1) for stride in t.stride())]
        for name, t in named
        if t.layout == torch.strided and not t.is_quantized
    }


class _Reading(NamedTuple):
    form: tuple[tuple[int, ...], str]
    checksum: int


def _read(tensor: Tensor) -> _Reading:
    """Versions would not do: batch norm writes its statistics without raising theirs."""
    values = tensor.resolve_conj().resolve_neg().contiguous()
    data = np.from_dlpack(values.as_strided([values.numel()], [1]).view(torch.uint8))
    return _Reading((tuple(tensor.shape), str(tensor.dtype)), checksum(data))


class Buffers:
    """One tower's. Only those that differ are written, so constants keep their bits."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._tensors = module, dense(module.named_buffers())
        self._readings = {name: _read(tensor) for name, tensor in self._tensors.items()}
        self.digest = digest_of(repr(self._readings)) % 2**62

    def agree(self, context: InTowerContext, weight: Any, counts: bool) -> None:
        """Unless this tower `counts`, it may have skipped its forward pass, and only receives."""
        everyones = context.all_gather_object((counts, self._readings))
        counted = [tower for tower, (counts, _) in enumerate(everyones) if counts] or [0]
        floats: dict[str, Tensor] = {}
        others: dict[str, Tensor] = {}
        for name in sorted({name for _, own in everyones for name in own}):
            readings = [own.get(name) for _, own in everyones]
            if None in readings or len({readings[tower].form for tower in counted}) > 1:
                self._refuse_unless_cache(name)
            elif len(set(readings)) > 1:
                tensor, (shape, _) = self._tensors[name], readings[counted[0]].form
                if tensor.shape != shape:  # as an observer's is, until it has seen data
                    tensor = self._tensors[name] = self._module.get_buffer(name).resize_(shape)
                is_float = tensor.is_floating_point() or tensor.is_complex()
                (floats if is_float else others)[name] = tensor
        agreed = context.all_reduce(floats, "mean", weight=weight) if floats else {}
        agreed |= context.broadcast(others, counted[0]) if others else {}
        for name, values in agreed.items():
            copy_into(self._tensors[name], values)

    def _refuse_unless_cache(self, name: str) -> None:
        """A buffer that is not saved may be sized for a tower's own shard, and is left to it."""
        path, _, own = name.rpartition(".")
        if (
            name in self._tensors
            and own not in self._module.get_submodule(path)._non_persistent_buffers_set
        ):
            raise TowerMismatchError(
                f"the buffer {quoted(name)} differs in shape or dtype between the towers, or some "
                "lack it; register it with persistent=False if each tower is to keep its own"
            )
