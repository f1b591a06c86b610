"""Copies of the tensors of a collective that shared memory or Gloo cannot take as they are."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def flat(nested: Any) -> list[Tensor]:
    """The tensors of one argument, which is a tensor, a list of them, or a list of such lists."""
    if type(nested) is not list:
        return [nested]
    return list(itertools.chain(*nested) if nested and type(nested[0]) is list else nested)


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


class StagedData:
    """Holds a call's `data`, with a copy in place of each tensor that needs one.

    The first argument of a call has its outputs, and `copies` pairs each of those that was replaced
    with its copy. With `contiguous` every tensor is so, and with `separate` no two outputs overlap.
    A `divisor` turns the call's sums into means. Integers are then added in 64 bits, and their
    means rounded towards zero as NCCL's are.
    """

    __slots__ = ("_contiguous", "_divisor", "copies", "data")

    def __init__(self, data: Sequence[Any], contiguous: bool, divisor: int, separate: bool) -> None:
        self._contiguous, self._divisor = contiguous, divisor
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.data = list(map(self._usual, data, (True, False, False, False)))
        if separate:
            self._separate(self.data[0])

    def _usual(self, item: Any, is_output: bool) -> Any:
        if type(item) is list:
            return list(map(self._usual, item, itertools.repeat(is_output)))
        if type(item) is int:
            return item
        if item.is_sparse:  # Gloo gives it new indices and values, which no copy would share.
            return item
        tensor = item.detach() if item.requires_grad else item
        is_strided = self._contiguous and not tensor.is_contiguous()
        if self._divisor or is_strided or tensor.is_neg() or tensor.is_conj():
            return self._copy(tensor, is_output)
        return tensor

    def _copy(self, tensor: Tensor, is_output: bool) -> Tensor:
        dtype = torch.int64 if self._divisor and is_integer(tensor.dtype) else tensor.dtype
        copy = torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)
        if is_output:
            self.copies.append((tensor, copy))
        return copy

    def _separate(self, tensors: list[Tensor]) -> None:
        """Replace each tensor that may share memory with another, as tied weights do."""
        reached = 0
        for start, position in sorted((x.data_ptr(), i) for i, x in enumerate(tensors)):
            tensor = tensors[position]
            if start < reached:
                tensors[position] = self._copy(tensor, True)
            elif tensor.numel():
                steps = zip(tensor.shape, tensor.stride(), strict=True)
                reached = start + (1 + sum((n - 1) * step for n, step in steps)) * tensor.itemsize

    def write_back(self) -> None:
        """Write the results from the copies to the caller's tensors."""
        for tensor, copy in self.copies:
            with torch.inference_mode():  # in which any tensor may be written
                if self._divisor:
                    rounding = "trunc" if is_integer(copy.dtype) else None
                    copy = copy.div(self._divisor, rounding_mode=rounding)
                tensor.copy_(copy)
