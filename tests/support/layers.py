"""Small layers written as a user would, and a check of pullbacks by finite differences."""

import numpy as np

from towercore import nn


class Scale(nn.Layer):
    """``input * w``. Keywords go to `get_parameter`."""

    def __init__(self, name, **options):
        super().__init__(name)
        self.options = options

    def forward_without_context(self, input, mode):
        return input * self.get_parameter("w", input.dtype, input.shape[-1:], **self.options)

    def vjp_without_context(self, input, mode):
        w = self.get_parameter("w", input.dtype, input.shape[-1:], **self.options)
        return input * w, lambda d: (d * w, {"w": (d * input).reshape(-1, len(w)).sum(0)})


def values(model):
    return {path: variable.value for path, variable in model.parameters().items()}


def check_gradients(model, loss, x, dx, grads):
    """Holds `dx` and `grads` to the slope of ``loss(x)`` along random directions."""
    rng, h = np.random.default_rng(0), 1e-6
    assert grads.keys() == model.parameters().keys()
    if dx is not None:
        step = rng.normal(size=x.shape)
        slope = (loss(x + h * step) - loss(x - h * step)) / (2 * h)
        np.testing.assert_allclose(np.sum(dx * step), slope, rtol=1e-5, atol=1e-8)
    for path, variable in model.parameters().items():
        start, step = variable.value, rng.normal(size=variable.shape)
        variable.assign(start + h * step)
        above = loss(x)
        variable.assign(start - h * step)
        slope = (above - loss(x)) / (2 * h)
        variable.assign(start)
        np.testing.assert_allclose(np.sum(grads[path] * step), slope, 1e-5, 1e-8, err_msg=path)
