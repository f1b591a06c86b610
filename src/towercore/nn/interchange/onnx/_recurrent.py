"""LSTM, GRU and RNN nodes, which run on the built-in cells."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from towercore.errors import InvalidArgumentError
from towercore.nn._inputs import FLOAT32
from towercore.nn.interchange._onnx import from_onnx
from towercore.nn.interchange.onnx._arena import ZERO, Arena, Constant
from towercore.nn.interchange.onnx._limits import UnsupportedError


def _recurrent(kind: str) -> Callable[..., Any]:
    def lower(
        g: Arena,
        x: Any,
        w: Constant,
        r: Constant,
        b: Constant = None,
        sequence_lens: Constant = None,
        h: Any = None,
        c: Any = None,
        p: Constant = None,
        *,
        activations: Any = None,
        activation_alpha: Any = None,  # None of the supported activations takes these two.
        activation_beta: Any = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: Literal[0] = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
    ) -> Any:
        options: dict[str, Any] = {"activations": activations, "direction": direction}
        if hidden_size is not None:
            options["hidden_size"] = hidden_size
        if linear_before_reset:
            options["linear_before_reset"] = 1
        try:
            driver: Any = from_onnx(kind, w, r, b, p, name=None, dtype=FLOAT32, **options)
        except InvalidArgumentError as error:
            raise UnsupportedError(str(error).removeprefix("from_onnx: ")) from None
        cells = [driver.cell] if len(w) == 1 else [driver.forward_cell, driver.backward_cell]
        items, units = g.addresses(x).swapaxes(0, layout), cells[0].units
        steps, batch, inputs = items.shape
        if sequence_lens is not None and (sequence_lens != steps).any():
            raise UnsupportedError("its sequence_lens are not all the whole length")
        shape = (len(cells), batch, units)
        first = [
            np.full(shape, ZERO) if part is None else g.addresses(part).swapaxes(0, layout)
            for part in (h, c)[: 1 + (kind == "LSTM")]
        ]
        if not items.size or inputs != w.shape[2] or any(part.shape != shape for part in first):
            raise ValueError(
                f"an input of {x.shape}, or a state, does not fit weights of {w.shape}"
            )
        results = []
        for index, cell in enumerate(cells):
            state = np.stack([part[index] for part in first])
            results.append(g.sequence(cell, items, state, direction == "reverse" or index == 1))
        y, final = (np.stack(parts, axis=1) for parts in zip(*results, strict=True))
        y = y.transpose(2, 0, 1, 3) if layout else y
        return g.value_at(y), *[g.value_at(part.swapaxes(0, layout)) for part in final]

    return lower


OPERATORS: dict[str, Any] = {kind: _recurrent(kind) for kind in ("GRU", "LSTM", "RNN")}
