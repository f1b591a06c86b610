"""LSTM, GRU and RNN nodes, which run on the built-in cells."""

from collections.abc import Callable
from typing import Any

import numpy as np

from towercore.errors import InvalidArgumentError
from towercore.nn._inputs import FLOAT32
from towercore.nn.interchange._onnx import from_onnx
from towercore.nn.interchange.onnx._arena import ZERO, Arena, known
from towercore.nn.interchange.onnx._limits import UnsupportedError


def _recurrent(kind: str) -> Callable[..., Any]:
    def lower(
        g: Arena,
        x: Any,
        w: Any,
        r: Any,
        b: Any = None,
        sequence_lens: Any = None,
        h: Any = None,
        c: Any = None,
        p: Any = None,
        *,
        layout: int = 0,
        **attributes: Any,
    ) -> Any:
        weights = [None if each is None else known(each, "weights") for each in (w, r, b, p)]
        try:
            driver: Any = from_onnx(kind, *weights, name=None, dtype=FLOAT32, **attributes)
        except InvalidArgumentError as error:
            raise UnsupportedError(str(error).removeprefix("from_onnx: ")) from None
        is_single = hasattr(driver, "cell")
        cells = [driver.cell] if is_single else [driver.forward_cell, driver.backward_cell]
        items, units = g.addresses(x).swapaxes(0, layout), cells[0].units
        steps, batch, inputs = items.shape
        if sequence_lens is not None and (known(sequence_lens, "sequence_lens") != steps).any():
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
        for direction, cell in enumerate(cells):
            cell.name = g.layer_name()
            state = np.stack([part[direction] for part in first])
            results.append(
                g.sequence(cell, items, state, driver.reverse if is_single else direction == 1)
            )
        y, final = (np.stack(parts, axis=1) for parts in zip(*results, strict=True))
        y = y.transpose(2, 0, 1, 3) if layout else y
        return g.value_at(y), *[g.value_at(part.swapaxes(0, layout)) for part in final]

    return lower


OPERATORS: dict[str, Any] = {kind: _recurrent(kind) for kind in ("GRU", "LSTM", "RNN")}
