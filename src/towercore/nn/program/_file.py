"""Writes the format of saved streams, which drivers/program_file.c reads. This is version 1.

Every later release must open it, which the files in tests/nn/serving/stored test.

All is little-endian. A number is 64 bits without a sign. An array is its count of bytes, those
bytes in C order, and zeros up to a multiple of 8; one in [brackets] may be absent, with no bytes.

    header      "TCSTREAM"; the version, and zlib's CRC-32 of all after the header, in 32 bits each;
                and the file's length
    input       the items in a row, and the bytes in an item: 4 or 8 for floats, and 8 for ids
    list        the count of operations, and for each its kind, source, other, target and details
    outputs     their count, and the position of each among the values
    description an array of JSON, which only Python reads

Source, other and target are operands: a place, a count of items, the bytes in each, and a position.
In the file's own list the place is 0, and the position is among the values: the input is value 0,
and each target is the next. In a graph's list the place is 1 for the arena or 2 for the constants,
and the position is of the first item there. An operation with one operand has it as both.

These are the kinds and their details. Kinds 3 to 11, but for 7, are only in the file's own list,
and 13 to 15 only in a graph's. From 11 on, all values are float32.

    3 convert   nothing; it turns float32 into float64, or the reverse
    4 add       nothing
    6 look up   the count of ids, and the table; the source is the input, which is then of ids
    7 product   the count of vectors in the source, the items from one to the next, the activation
                (none, relu, tanh, sigmoid), the format, depth, columns, a matrix, and [the bias]
    8 cell      a cell; its state is h, and then an LSTM's c
    11 graph    the arena's items; the positions of the input and the output in it; the count of
                states, and for each its items and its positions before and after a step; the count
                of constants, and their array; and a list. A step writes each item of the arena
                before it reads it, and no operation reads its own target.
    12 gather   the count of stretches, and an array with four int32 for each: whether it reads the
                other operand, its start, its stride and its count; they fill the target in order
    13 map      the function, as tc_function in simd/loops.h numbers them
    14 fold     whether it is a maximum and not a sum, whether the other operand has weights, rows,
                taps, width, and a table of int32, as tc_taps in simd/loops.h defines them; weights
                are (taps, width) or (rows, taps, width)
    15 sequence steps, batch, whether time is reversed, and a cell with no projection; the source is
                (steps, batch, inputs), the other is h and any c, and the target is all the outputs
                and then the final h and any c

Choices in parentheses count from 0. A format is (the values' own type, float16, int16, int8). A
matrix is two arrays: its (depth, columns) weights, and for integers a float32 scale for each
column, or else no bytes. A column of int16 has a norm of at most 46,340.

A cell is its kind (basic, LSTM, GRU that resets after the product, GRU that resets before), whether
it has relu for tanh, the format, inputs, outputs and units; forget_bias, cell_clip and
projection_clip as float64, with infinity for no clip; the matrices kernel, recurrent_kernel and
[projection]; and [bias], [recurrent_bias] and [peepholes]. They are laid out as the parameters of
those names are. Vectors and tables have the values' type.

The description has a tree under each of "input", "outputs" and "state". A tree is null for no
state; ["array", a row's shape, bytes in an item]; ["narrowed", shape, 4] for a float32 state that
may be assigned float64; ["fields", {name: shape}] for float32 inputs that lie end to end in the
order of their names; ["dict", {name: tree}]; ["list", [trees]] for outputs; or for a state
["tuple", [trees]] or ["LSTMState", [h, c]]. Its leaves, with a dict's in the order of their names,
are the outputs, or the operations' states.

program_file.h has the limits on sizes and on work.
"""

import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from towercore._kernels import program as kernels
from towercore.nn._inputs import Array

Operand = tuple[int, int, int, int]
IN_LIST, IN_ARENA, IN_CONSTANTS = range(3)

_FORMATS = {"float16": 1, "int16": 2, "int8": 3}  # as in tc_format


def numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


def array(values: Array | bytes | None) -> bytes:
    data = values.tobytes() if isinstance(values, np.ndarray) else values or b""
    return b"".join([numbers(len(data)), data, bytes(-len(data) % 8)])


def operation(kind: int, source: Operand, other: Operand, target: Operand) -> bytes:
    """The part before the details."""
    return numbers(kind, *source, *other, *target)


def encode_product(activation: str | None, values: dict[str, Array]) -> bytes:
    """What follows a product's count of vectors and their stride."""
    kernel = values["kernel"]
    head = kernels.ACTIVATIONS.index(activation), _FORMATS.get(kernel.dtype.name, 0), *kernel.shape
    names = "kernel", "kernel_scale", "bias"
    return b"".join([numbers(*head), *[array(values.get(name)) for name in names]])


def encode_cell(options: tuple[Any, ...], values: dict[str, Array]) -> bytes:
    """`options` are the arguments of `Weights` that follow the values."""
    kind, units, uses_relu, forget_bias, *limits = options + (0.0, None, None)[len(options) - 3 :]
    kernel, outputs = values["kernel"], len(values["recurrent_kernel"])
    head = kernels.KINDS.index(kind), uses_relu, _FORMATS.get(kernel.dtype.name, 0), len(kernel)
    matrices = "kernel", "recurrent_kernel", "projection"
    names = [name + suffix for name in matrices for suffix in ("", "_scale")]
    return b"".join(
        [
            numbers(*head, outputs, units),
            struct.pack("<3d", forget_bias, *[limit or math.inf for limit in limits]),
            *[array(values.get(name)) for name in (*names, "bias", "recurrent_bias", "peepholes")],
        ]
    )


def encode_table(values: dict[str, Array]) -> bytes:
    return numbers(len(values["table"])) + array(values["table"])


def whole_file(
    source: tuple[int, int], operations: Sequence[bytes], outputs: Sequence[int], description: bytes
) -> bytes:
    """`source` has the size of the input's row, and of its items."""
    head, tail = numbers(*source, len(operations)), numbers(len(outputs), *outputs)
    body = b"".join([head, *operations, tail, array(description)])
    check = zlib.crc32(body), 24 + len(body)
    return struct.pack("<8sIIQ", b"TCSTREAM", kernels.FILE_VERSION, *check) + body
