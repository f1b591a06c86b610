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


class _Summary(NamedTuple):
    form: tuple[tuple[int, ...], str]  # the shape and the dtype
    checksum: int


def _summarize(tensor: Tensor) -> _Summary:
    """It reads the values, since batch norm writes its statistics without raising their version."""
    values = tensor.resolve_conj().resolve_neg().contiguous()
    data = np.from_dlpack(values.as_strided([values.numel()], [1]).view(torch.uint8))
    return _Summary((tuple(tensor.shape), str(tensor.dtype)), checksum(data))


class Buffers:
    """One replica's buffers. Only those that differ are written, so constants keep their bits."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._tensors = module, dense(module.named_buffers())
        self._summaries = {name: _summarize(tensor) for name, tensor in self._tensors.items()}
        self.digest = digest_of(repr(self._summaries)) % 2**62

    def agree(self, context: InTowerContext, weight: Any, counts: bool) -> None:
        """Make all towers' buffers equal.

        Unless this tower `counts`, it may have skipped its forward pass, and so only receives.
        """
        everyones = context.all_gather_object((counts, self._summaries))
        counted = [tower for tower, (counts, _) in enumerate(everyones) if counts] or [0]
        floats: dict[str, Tensor] = {}
        others: dict[str, Tensor] = {}
        for name in sorted({name for _, own in everyones for name in own}):
            summaries = [own.get(name) for _, own in everyones]
            if None in summaries or len({summaries[tower].form for tower in counted}) > 1:
                self._refuse_unless_cache(name)
            elif len(set(summaries)) > 1:
                tensor, (shape, _) = self._tensors[name], summaries[counted[0]].form
                if tensor.shape != shape:  # A quantization observer's is empty until it sees data.
                    tensor = self._tensors[name] = self._module.get_buffer(name).resize_(shape)
                is_float = tensor.is_floating_point() or tensor.is_complex()
                (floats if is_float else others)[name] = tensor
        agreed = context.all_reduce(floats, "mean", weight=weight) if floats else {}
        agreed |= context.broadcast(others, counted[0]) if others else {}
        for name, values in agreed.items():
            copy_into(self._tensors[name], values)

    def _refuse_unless_cache(self, name: str) -> None:
        """A buffer that is not persistent may be sized for a shard, so each tower keeps its own."""
        path, _, own = name.rpartition(".")
        if (
            name in self._tensors
            and own not in self._module.get_submodule(path)._non_persistent_buffers_set
        ):
            raise TowerMismatchError(
                f"the buffer {quoted(name)} differs in shape or dtype between the towers, or some "
                "lack it; register it with persistent=False if each tower is to keep its own"
            )
