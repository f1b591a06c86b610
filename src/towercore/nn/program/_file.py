"""Writes the format of saved streams, which drivers/program_file.c reads.

A file is a header and then a series of 64-bit numbers and arrays, all little-endian. An array is
its count of bytes, those bytes, and zeros up to a multiple of 8; an absent one has no bytes.

    header      "TCSTREAM", the version and the CRC-32 of all after the header in 32 bits each, and
                the file's length
    input       the items in a row, and the size of each
    operations  their count, and for each its kind, three operands, and its details
    outputs     their count, and the position of each among the values
    description an array of JSON, with the names and shapes that only Python needs

An operand is its place, its count of items, the size of each, and its position in that place. Each
kind's details are in the order in which the functions here, and interchange/onnx, write them.
"""

import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from towercore._kernels.program import core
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


def product_record(activation: str | None, values: dict[str, Array]) -> bytes:
    """What follows a product's count of vectors and their stride."""
    kernel = values["kernel"]
    head = core.ACTIVATIONS.index(activation), _FORMATS.get(kernel.dtype.name, 0), *kernel.shape
    names = "kernel", "kernel_scale", "bias"
    return b"".join([numbers(*head), *[array(values.get(name)) for name in names]])


def cell_record(options: tuple[Any, ...], values: dict[str, Array]) -> bytes:
    """`options` are the arguments of `Weights` that follow the values."""
    kind, units, uses_relu, forget_bias, *limits = options + (0.0, None, None)[len(options) - 3 :]
    kernel, outputs = values["kernel"], len(values["recurrent_kernel"])
    head = core.KINDS.index(kind), uses_relu, _FORMATS.get(kernel.dtype.name, 0), len(kernel)
    matrices = "kernel", "recurrent_kernel", "projection"
    names = [name + suffix for name in matrices for suffix in ("", "_scale")]
    return b"".join(
        [
            numbers(*head, outputs, units),
            struct.pack("<3d", forget_bias, *[limit or math.inf for limit in limits]),
            *[array(values.get(name)) for name in (*names, "bias", "recurrent_bias", "peepholes")],
        ]
    )


def table_record(values: dict[str, Array]) -> bytes:
    return numbers(len(values["table"])) + array(values["table"])


def whole_file(
    source: tuple[int, int], operations: Sequence[bytes], outputs: Sequence[int], description: bytes
) -> bytes:
    """`source` has the size of the input's row, and of its items."""
    head, tail = numbers(*source, len(operations)), numbers(len(outputs), *outputs)
    body = b"".join([head, *operations, tail, array(description)])
    check = zlib.crc32(body), 24 + len(body)
    return struct.pack("<8sIIQ", b"TCSTREAM", core.FILE_VERSION, *check) + body
