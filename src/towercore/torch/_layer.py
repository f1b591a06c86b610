"""One layer of a recurrent module, as a function that autograd can differentiate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from towercore._kernels.program import TensorLayer, Uncovered
from towercore.torch._gate import is_eager, uncompiled

Outputs = tuple[Tensor, Tensor, Tensor | None]


def run_layer(
    options: tuple[Any, ...], x: Tensor, h: Any, c: Any, weights: Sequence[Tensor]
) -> Outputs:
    """Run one layer, and return its output, h and c. `options` are a `TensorLayer`'s arguments."""
    if torch.is_grad_enabled():
        for tensor in (*weights, x, h, c):
            if getattr(tensor, "requires_grad", False):
                if x.layout == torch.strided:
                    # PyTorch too keeps a copy of a transposed input, so callers may write to it.
                    x = x.contiguous()
                outputs: Outputs = _RecurrentLayer.apply(options, x, h, c, *weights)  # type: ignore[no-untyped-call]
                return outputs
    y, h, c, _ = TensorLayer(*options).forward(x, h, c, weights, False, torch.get_num_threads())
    return torch.from_numpy(y), torch.from_numpy(h), None if c is None else torch.from_numpy(c)


class _RecurrentLayer(torch.autograd.Function):
    """`records` has what the backward pass needs from each step.

    It is a saved tensor, so that autograd frees it, and checkpointing can drop it.
    """

    @staticmethod
    def forward(
        ctx: Any, options: tuple[Any, ...], x: Tensor, h: Any, c: Any, *weights: Any
    ) -> Any:
        ctx.layer, ctx.options = TensorLayer(*options), options
        arrays = ctx.layer.forward(x, h, c, weights, True, torch.get_num_threads())
        *outputs, records = _tensors(arrays)
        ctx.save_for_backward(records, x, h, c, *weights)
        ctx.set_materialize_grads(False)
        ctx.output_shape = arrays[0].shape
        return tuple(outputs)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *d_outputs: Any) -> Any:
        records, *inputs = ctx.saved_tensors
        x, _, _, *weights = inputs
        _, wrt_x, wrt_h, wrt_c, *wrt_weights = ctx.needs_input_grad
        dy, dh, dc = d_outputs
        if is_eager() and not torch.is_grad_enabled():  # It is enabled for a second derivative.
            dy = x.new_zeros(()).expand(ctx.output_shape) if dy is None else dy
            wanted = wrt_x, wrt_h or wrt_c, any(wrt_weights)
            try:
                arrays = ctx.layer.backward(
                    x, weights, records, dy, dh, dc, *wanted, torch.get_num_threads()
                )
            except Uncovered:  # such as a batch of gradients
                pass
            else:
                dx, dh, dc, *grads = _tensors(arrays)
                return None, dx, dh if wrt_h else None, dc if wrt_c else None, *grads
        return None, *_gradients_by_torch(ctx.options, inputs, d_outputs, ctx.needs_input_grad[1:])


def _tensors(arrays: Sequence[Any]) -> list[Any]:
    return [None if array is None else torch.from_numpy(array) for array in arrays]


def _gradients_by_torch(
    options: tuple[Any, ...], inputs: list[Any], d_outputs: tuple[Any, ...], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Compute the layer again with PyTorch's own operator, and differentiate that."""
    mode, _, units, projected, has_bias, is_bidirectional, batch_sizes = options
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # New views, or else a weight on which `x` or the state also depends would count twice.
        x, h, c, *weights = inputs = [None if t is None else t.view_as(t) for t in inputs]
        shape = 1 + is_bidirectional, x.size(1) if batch_sizes is None else int(batch_sizes[0])
        state = x.new_zeros(*shape, projected or units) if h is None else h
        if mode == "LSTM":
            state = state, x.new_zeros(*shape, units) if c is None else c
        common = state, weights, has_bias, 1, 0.0, True, is_bidirectional
        arguments = (x, *common, False) if batch_sizes is None else (x, batch_sizes, *common)
        outputs = getattr(torch, mode.lower())(*arguments)
    given = [(y, dy) for y, dy in zip(outputs, d_outputs, strict=False) if dy is not None]
    if not given:
        return [None] * len(inputs)
    grads = iter(
        torch.autograd.grad(
            [y for y, _ in given],
            [t for t, is_wanted in zip(inputs, wanted, strict=True) if is_wanted],
            [dy for _, dy in given],
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
    )
    return [next(grads) if is_wanted else None for is_wanted in wanted]
