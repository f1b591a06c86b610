"""The arrays that the benchmarks work on."""

import math
from functools import cache

import numpy as np


def resnet50_shapes():
    """Return the shapes of ResNet-50's 161 parameters, in torchvision's order."""

    def convolution(outputs, inputs, size):
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # With its batch norm.

    shapes, channels = convolution(64, 3, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            shapes += convolution(width, channels, 1)
            shapes += convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, channels, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


SHAPES = {"Tiny": [(8, 8)] * 1000, "ResNet": resnet50_shapes()}

LAYOUTS = {
    "contiguous": lambda make, shape: make(shape),
    "transposed": lambda make, shape: make(shape[::-1]).T,
    "reversed": lambda make, shape: make(shape)[..., ::-1],
    "every other column": lambda make, shape: make((*shape[:-1], 2 * shape[-1]))[..., ::2],
    "every other row": lambda make, shape: make((2 * shape[0], *shape[1:]))[::2],
    "broadcast": lambda make, shape: np.broadcast_to(make(shape[1:]), shape),
}


@cache
def noise(dtype):
    # Small integers add exactly in any dtype. A prime period shows a misplaced block.
    return np.random.default_rng(0).integers(1, 50, 100_003).astype(dtype)


def array(shape, dtype="float32", layout="contiguous", seed=0):
    def make(shape):
        result = np.empty(shape, dtype)
        flat, block = result.reshape(-1), noise(dtype)[seed * 7919 % 50_000 :]
        for start in range(0, math.prod(shape), block.size):
            flat[start : start + block.size] = block[: flat.size - start]
        return result

    return LAYOUTS[layout](make, shape)


def arrays(shapes, dtype="float32", layout="contiguous", seed=0):
    return [array(shape, dtype, layout, seed * 31 + i) for i, shape in enumerate(shapes)]


def nbytes(values):
    return sum(value.nbytes for value in values)


def wipe(values):
    for value in values:
        value.fill(0)


def restorer(values):
    """Return a function that gives ``values`` their present contents again."""
    saved = [value.copy() for value in values]

    def restore():
        for value, original in zip(values, saved, strict=True):
            value[...] = original

    return restore
