"""Sweeps of the built-in cells, which run in the kernels with no Python for each step."""

from typing import Any

import numpy as np

from towercore._kernels.arrays.memory import empty
from towercore._kernels.nn.matmul import matmul, outer_sums
from towercore._kernels.ops.copy import copy_into
from towercore.errors import InvalidArgumentError
from towercore.nn._tuples import LSTMState
from towercore.nn.cells import _inputs
from towercore.nn.cells._bound import SweepingCell
from towercore.nn.cells._stages import steps_between_checks, stop_if_cancelled
from towercore.nn.cells._sweep import Array, ForwardSweep, Gradients, Plan, Shape, Sweep
from towercore.nn.cells._weights import Weights

# Without a backward pass, records go round a ring of about this many rows: enough for two threads
# each to project most of a chunk of inputs.
_RING_ROWS = 160
# An input whose features are not contiguous is copied this many rows at a time.
_COPY_ROWS = 1024
# Going backward, the weights' gradients are summed after about this many rows, which frees the
# deltas for the next.
_SEGMENT_ROWS = 1024


def _has_plain_rows(array: Array) -> bool:
    return array.strides[2] == array.itemsize and array.flags.aligned


def _masks(masks: tuple[Array | None, ...], start: int, stop: int) -> list[Array | None]:
    return [None if mask is None else mask[start:stop] for mask in masks]


class FusedCell(SweepingCell):
    """A built-in cell, bound to one version of its weights."""

    def __init__(self, label: str, weights: Weights) -> None:
        equations = weights.equations
        self._label = label
        self._weights = weights
        self._input_shape = (weights.inputs,)
        self._has_c = equations.kind == "lstm"
        self.output_shape = self.state_shape = (equations.outputs,)
        if self._has_c:
            self.state_shape = LSTMState(self.output_shape, (equations.units,))

    def _begin(self, plan: Plan, state: Any) -> ForwardSweep:
        if plan.dtype != self._weights.dtype:
            raise InvalidArgumentError(
                f"{self._label}: expected an input of {self._weights.dtype}, got {plan.dtype}"
            )
        return _Forward(self, plan, _State(self, plan, state, is_gradient=False))


class _State:
    """h and c, or their gradients, which the kernels update in place."""

    def __init__(self, cell: FusedCell, plan: Plan, state: Any, is_gradient: bool) -> None:
        self._cell, self._plan, self._is_gradient = cell, plan, is_gradient
        weights = cell._weights
        self.c = None
        if cell._has_c:
            state, c = _inputs.parts(state, 2, cell._label, "an LSTMState(h, c)")
            self.c = self._padded(c, weights.equations.units, weights.padded_units, "c")
        self.h = self._padded(state, weights.equations.outputs, weights.padded_outputs, "h")

    def _padded(self, value: Any, width: int, padded_width: int, name: str) -> Array:
        plan, label = self._plan, self._cell._label
        padded = empty((plan.batch, padded_width), plan.dtype, aligned=True)
        if value is None or width < padded_width:
            padded.fill(0)
        if value is None:
            return padded
        if self._is_gradient:
            value = _inputs.gradient(value, (plan.batch, width), plan.dtype, label, f"d_{name}")
        else:
            value = _inputs.shaped(value, (plan.batch, width), label, f"a state {name}")
            # The zero state of a cell that has seen no input may be of the other float type.
            if value.dtype.type is not plan.dtype.type and (value.dtype.kind != "f" or value.any()):
                raise InvalidArgumentError(
                    f"{label}: expected a state {name} of {plan.dtype}, got {value.dtype}"
                )
        padded[:, :width] = value
        return padded

    def trimmed(self) -> Any:
        equations = self._cell._weights.equations
        h, c = self.h, self.c
        if h.shape[1] != equations.outputs:
            h = h[:, : equations.outputs].copy()
        if c is None:
            return h
        return LSTMState(h, c if c.shape[1] == equations.units else c[:, : equations.units].copy())


class _Forward(ForwardSweep):
    # The first chunk allocates these, on the device that uses them.
    records: Array
    inputs: Array

    def __init__(self, cell: FusedCell, plan: Plan, state: _State) -> None:
        self.cell, self.plan, self._state = cell, plan, state
        self.masks = (plan.active, plan.resets, plan.state_mask(cell.output_shape))

    def run(self, start: int, source: Array, target: Array) -> None:
        # A kernel cannot be stopped, so in a stage it gets a long chunk piece by piece.
        steps = steps_between_checks(source.shape[1])
        if steps is None or not len(source):
            self._run(start, source, target)
            return
        for at in range(0, len(source), steps):
            stop_if_cancelled()
            self._run(start + at, source[at : at + steps], target[at : at + steps])

    def _run(self, start: int, source: Array, target: Array) -> None:
        plan, kernel = self.plan, self.cell._weights.cell()
        if start == 0:
            ring = min(plan.steps, max(2, _RING_ROWS // max(1, plan.batch)))
            self.records = plan.sequence((kernel.record_size,), None if plan.keep else ring)
            if plan.keep:
                self.inputs = plan.sequence(source.shape[2:])
        records, stop = self.records, start + len(source)
        if plan.keep:
            copy_into(self.inputs[start:stop], source)
            source, records = self.inputs[start:stop], records[start:stop]
        h, c = self._state.h, self._state.c
        if plan.keep or _has_plain_rows(source):
            kernel.forward(source, target, h, c, records, *_masks(self.masks, start, stop))
            return
        steps = max(1, _COPY_ROWS // max(1, plan.batch))
        for at in range(0, len(source), steps):
            x = source[at : at + steps].copy()
            masks = _masks(self.masks, start + at, start + at + len(x))
            kernel.forward(x, target[at : at + steps], h, c, records, *masks)

    def finish(self) -> Any:
        return self._state.trimmed()

    def reverse(self, d_state: Any) -> Sweep:
        return _Backward(self, _State(self.cell, self.plan, d_state, is_gradient=True))


class _Backward(Sweep):
    """Segments of time start at multiples of their length, wherever the caller's chunks do."""

    # The first chunk allocates these, on the device that uses them.
    _deltas: Array
    _sums: dict[str, Array]  # of the gradients, padded

    def __init__(self, forward: _Forward, d_state: _State) -> None:
        self._forward, self._d_state = forward, d_state
        self._weights = forward.cell._weights
        self._at = self._weights.cell().layout
        self._segment = max(1, _SEGMENT_ROWS // max(1, forward.plan.batch))

    def run(self, start: int, source: Array, target: Array) -> None:
        steps, stop = self._forward.plan.steps, start + len(source)
        if stop == steps:
            self._allocate()
        while True:
            stop_if_cancelled()
            first = max(start, (stop - 1) // self._segment * self._segment)
            piece = slice(first - start, stop - start)
            self._run(first, source[piece], target[piece])
            if first % self._segment == 0:
                self._add_segment(first, min(steps, first + self._segment))
            if first == start:
                return
            stop = first

    def _allocate(self) -> None:
        weights, at, plan = self._weights, self._at, self._forward.plan
        equations, units = weights.equations, at["units"]
        gates = at["num_gates"] * units
        shapes: dict[str, Shape] = {
            "kernel": (weights.inputs, gates),
            "recurrent_kernel": (equations.outputs, gates),
            "bias": (gates,),
        }
        if equations.kind == "gru_after":
            shapes["candidate_bias"] = (units,)
        if "peepholes" in weights.values:
            shapes["peepholes"] = (3, units)
        if "projection" in weights.values:
            shapes["projection"] = (equations.units, equations.outputs)
        self._sums = {name: empty(shape, weights.dtype) for name, shape in shapes.items()}
        self._deltas = plan.sequence((at["delta_size"],), min(plan.steps, self._segment))

    def _run(self, start: int, source: Array, target: Array) -> None:
        """Within one segment."""
        forward, stop = self._forward, start + len(source)
        deltas = self._deltas[start % self._segment :][: len(source)]
        kernel, recurrent, projection = self._weights.transposed()
        active, resets, h_mask = _masks(forward.masks, start, stop)
        self._weights.cell().backward(
            recurrent,
            projection,
            source if _has_plain_rows(source) else source.copy(),
            self._d_state.h,
            self._d_state.c,
            forward.records[start:stop],
            deltas,
            active,
            resets,
            h_mask,
        )
        if active is not None:
            target[~active] = 0
        matmul(deltas[..., : kernel.depth], kernel, target, None, active, True)

    def _add_segment(self, start: int, stop: int) -> None:
        forward, at, sums = self._forward, self._at, self._sums
        equations, units = self._weights.equations, at["units"]
        records, deltas = forward.records[start:stop], self._deltas[: stop - start]
        active, is_later = _masks(forward.masks, start, stop)[0], stop < forward.plan.steps

        def recorded(first: int, count: int) -> Array:
            return records[..., first : first + count]

        def add(out: Array, left: Array, first: int, bias: Array | None = None) -> None:
            right = deltas[..., first : first + out.shape[1]]
            outer_sums(left, right, out, bias, active, True, is_later)

        add(sums["kernel"], forward.inputs[start:stop], 0, sums["bias"])
        h, recurrent = recorded(at["h_in"], equations.outputs), sums["recurrent_kernel"]
        if equations.kind == "gru_after":
            add(recurrent[:, : 2 * units], h, 0)
            add(recurrent[:, 2 * units :], h, 3 * units, sums["candidate_bias"])
        elif equations.kind == "gru_before":
            add(recurrent[:, : 2 * units], h, 0)
            add(recurrent[:, 2 * units :], recorded(3 * units, equations.units), 2 * units)
        else:
            add(recurrent, h, 0)
        if "peepholes" in sums:
            nothing = np.empty((0, 3 * units), records.dtype)
            add(nothing, recorded(0, 0), at["num_gates"] * units, sums["peepholes"].reshape(-1))
        if "projection" in sums:
            add(sums["projection"], recorded(at["unprojected"], equations.units), at["d_projected"])

    def finish(self) -> tuple[Any, Gradients]:
        weights, sums = self._weights, self._sums
        del self._deltas, self._sums
        sums["recurrent_bias"] = sums["bias"].copy()
        if "candidate_bias" in sums:
            sums["recurrent_bias"][2 * self._at["units"] :] = sums["candidate_bias"]
        grads = {
            name: sums[name] if name == "projection" else weights.trim_gates(sums[name])
            for name in weights.values
        }
        return self._d_state.trimmed(), grads
