"""Reads an ONNX file and its tensors with the `onnx` package, within the limits."""

import math
import os
import stat
from collections.abc import Iterator
from typing import Any

import numpy as np

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.nn._inputs import Array
from towercore.nn.interchange.onnx._limits import (
    MAX_DEPTH,
    MAX_FILE_BYTES,
    MAX_NODES,
    UnsupportedError,
    refuse_past,
)


def branches_of(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _check_extent(model: Any) -> None:
    """Count its nodes and bytes, with its branches and with its functions written out."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    pending, num_nodes, num_bytes = [(model.graph, 0)], 0, 0
    while pending:
        graph, depth = pending.pop()
        refuse_past(depth, MAX_DEPTH, "branches or functions inside each other")
        refuse_past(num_nodes := num_nodes + len(graph.node), MAX_NODES, "nodes")
        for node in graph.node:
            pending += [(branch, depth + 1) for branch in branches_of(node)]
            if called := functions.get((node.domain, node.op_type, node.overload)):
                refuse_past(num_bytes := num_bytes + called.ByteSize(), MAX_FILE_BYTES, "bytes")
                pending.append((called, depth + 1))


def read_model(path: str) -> Any:
    """The model with its functions written out, and without the weights that lie beside it."""
    try:
        import onnx
        import onnx.inliner
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise ImportError(
            "load_onnx needs the onnx package: pip install 'towercore[onnx]'"
        ) from error
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise InvalidArgumentError("it is not a regular file")
    refuse_past(status.st_size, MAX_FILE_BYTES, "bytes")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise InvalidArgumentError("it is damaged, or is no ONNX model")
    _check_extent(model)
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InvalidArgumentError(f"its functions are malformed: {error}") from None


def dtype_of(kind: int) -> np.dtype[Any]:
    """The dtype for one of ONNX's numbers, if it is one of NumPy's own real types."""
    from onnx import helper

    is_known = kind in helper.get_all_tensor_dtypes()
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind) if is_known else object)
    if dtype.kind not in "biuf" or dtype.type.__module__ != "numpy":
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return dtype


def read_tensor(tensor: Any, folder: str) -> Array:
    """`folder` is the model's own, with no link in its path."""
    import onnx

    size = math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        place = os.path.realpath(os.path.join(folder, location))
        if os.path.commonpath([folder, place]) != folder:
            raise UnsupportedError(f"{quoted(location)} is outside the model's folder")
        if not os.path.isfile(place):
            raise UnsupportedError(f"{quoted(location)} is missing from the model's folder")
        tensor = _with_data(tensor, place, size)
    array: Array = onnx.numpy_helper.to_array(tensor)
    return array


def _with_data(tensor: Any, place: str, size: int) -> Any:
    """A tensor that holds its own bytes. No more are read than its shape needs."""
    import onnx

    entries = {entry.key: entry.value for entry in tensor.external_data}
    with open(place, "rb") as file:
        file.seek(int(entries.get("offset") or 0))
        data = file.read(size)
    if not len(data) == size == int(entries.get("length") or size):
        raise UnsupportedError(f"{quoted(entries['location'])} does not hold {size} bytes for it")
    return onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
