"""Gives a lowered graph's blocks their places in a small arena, and writes its operations."""

from bisect import insort
from typing import Any

import numpy as np

from towercore._kernels import program as kernels
from towercore.nn._inputs import FLOAT32, Array
from towercore.nn._quantizable import Quantizable
from towercore.nn.cells._graph import Template
from towercore.nn.interchange.onnx._arena import ABSENT, AddressRange, Arena, LoweredOperation
from towercore.nn.interchange.onnx._limits import MAX_ITEMS, refuse_past
from towercore.nn.program import _file

_LINE_ITEMS = 16  # Each block starts a cache line.


def stretches_of(addresses: Array) -> Array:
    """Cut addresses into a table of tc_stretch. Those of a stretch are evenly spaced, and are all
    in the arena or all among the constants."""
    is_constant = addresses < 0
    places = np.where(is_constant, -1 - addresses, addresses).astype(np.int64)
    steps, must_end = np.diff(places), np.diff(is_constant)
    may_end = must_end | np.append(False, (np.diff(steps) != 0) | must_end[:-1])[: len(steps)]
    # Any two addresses are a stretch, so of ends that follow each other every second one is needed.
    positions = np.arange(len(steps))
    is_first = must_end | (may_end & ~np.append(False, may_end)[:-1])
    offsets = positions - np.maximum.accumulate(np.where(is_first, positions, 0))
    starts = np.append(0, np.flatnonzero(may_end & (offsets % 2 == 0)) + 1)
    counts = np.diff(np.append(starts, len(places)))
    strides = np.where(counts > 1, np.append(steps, 0)[starts], 0)
    return np.stack([is_constant[starts], places[starts], strides, counts], 1).astype(np.int32)


class Linker:
    """Drops the operations that no output needs, and reuses a block's memory after its last read.

    The kernels fill the blocks of `inputs` before each step, and read `outputs` after it.
    """

    def __init__(
        self, arena: Arena, inputs: list[AddressRange], outputs: list[AddressRange]
    ) -> None:
        self._arena, self._starts = arena, np.array([block.start for block in arena.blocks])
        self._shifts = np.zeros(len(arena.blocks), np.int32)
        self._constants: list[Array] = []
        self._num_constants = self._size = 0
        # Going backward finds the operations that are needed, and the last to read each block.
        needed = {self._block(items) for items in outputs}
        self._operations: list[LoweredOperation] = []
        endings: list[set[int]] = []
        for op in reversed(arena.operations):
            if self._block(op.target) in needed:
                self._operations.append(op)
                endings.append(self._blocks_read(op) - needed)
                needed |= endings[-1]
        self._operations.reverse()
        self._free: list[tuple[int, int]] = []
        for items in inputs:
            self._place(self._block(items))
        for op, ending in zip(self._operations, reversed(endings), strict=True):
            self._place(self._block(op.target))
            for block in ending:
                self._release(block)

    def _block(self, items: AddressRange) -> int:
        return int(self._starts.searchsorted(items.start, "right")) - 1

    def _blocks_read(self, op: LoweredOperation) -> set[int]:
        blocks = {
            self._block(each) for each in (op.source, op.other) if isinstance(each, AddressRange)
        }
        if op.kind in (kernels.GATHER, kernels.FOLD):
            table = np.asarray(op.source)
            blocks.update(
                (np.unique(self._starts.searchsorted(table[table >= 0], "right")) - 1).tolist()
            )
        return blocks

    def _room(self, block: int) -> int:
        return -(-self._arena.blocks[block].size // _LINE_ITEMS) * _LINE_ITEMS

    def _place(self, block: int) -> None:
        size = self._room(block)
        index = next((i for i, (low, high) in enumerate(self._free) if high - low >= size), None)
        if index is None:
            is_open = self._free and self._free[-1][1] == self._size
            start = self._free.pop()[0] if is_open else self._size
            self._size = start + size
            refuse_past(self._size, MAX_ITEMS, "items that one caller's step holds at once")
        else:
            start, high = self._free.pop(index)
            if start + size < high:
                self._free.insert(index, (start + size, high))
        self._shifts[block] = start - self._starts[block]

    def _release(self, block: int) -> None:
        low = int(self._starts[block] + self._shifts[block])
        high = low + self._room(block)
        for neighbour in [each for each in self._free if each[1] == low or each[0] == high]:
            self._free.remove(neighbour)
            low, high = min(low, neighbour[0]), max(high, neighbour[1])
        insort(self._free, (low, high))

    def place_of(self, items: AddressRange) -> int:
        return items.start + int(self._shifts[self._block(items)])

    def _placed(self, table: Array) -> Array:
        blocks = self._starts.searchsorted(np.maximum(table, 0), "right") - 1
        return np.where(table >= 0, table + self._shifts[blocks], table)

    def _operand(self, value: AddressRange | Array) -> _file.Operand:
        if isinstance(value, AddressRange):
            return _file.IN_ARENA, value.size, 4, self.place_of(value)
        self._constants.append(value)
        self._num_constants += value.size
        refuse_past(self._num_constants, MAX_ITEMS, "constants outside its matrices")
        return _file.IN_CONSTANTS, value.size, 4, self._num_constants - value.size

    def _written(self, op: LoweredOperation) -> bytes:
        """An operation in the file format, without its layer's weights."""
        other, details = op.other, _file.numbers(*op.details)
        if op.kind not in (kernels.GATHER, kernels.FOLD):
            source = self._operand(op.source)
        else:
            source, table = (
                (_file.IN_ARENA, self._size, 4, 0),
                self._placed(np.asarray(op.source)),
            )
            if op.kind == kernels.FOLD:
                details += _file.array(np.where(table == ABSENT, -1, table).astype(np.int32))
            else:
                if (is_constant := table < 0).any():
                    used, places = np.unique(-table[is_constant], return_inverse=True)
                    other, table[is_constant] = self._arena.constants_at(-used), -1 - places
                details = _file.numbers(len(stretches := stretches_of(table))) + _file.array(
                    stretches
                )
        second = source if other is None else self._operand(other)
        return _file.operation(op.kind, source, second, self._operand(op.target)) + details

    def finish(self, ports: list[int]) -> tuple[Template, list[Quantizable], Array]:
        """The parts of a `GraphCell`. `ports` are the positions of the input, the output and the
        states, as the file format lists them."""
        parts: list[Any] = []
        layers: list[Quantizable] = []
        for op in self._operations:
            parts.append(self._written(op))
            if op.layer is not None:
                parts.append(len(layers))
                layers.append(op.layer)
        constants = np.concatenate([np.zeros(0, FLOAT32), *self._constants])
        head = _file.numbers(self._size, *ports, constants.size)
        return (head, None, _file.numbers(len(self._operations)), *parts), layers, constants
