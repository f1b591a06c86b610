"""Writes and reads the file: safetensors, with a manifest and checksums in its metadata.

The safetensors package only checks a file's layout, and this module moves the data. The package's
writer would need the checksums in advance and every tensor contiguous, and it panics or ends the
process if memory runs out.
"""

import contextlib
import importlib.util
import json
import math
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._quoting import quoted
from towercore._replacement import replace
from towercore.checkpoint import _dtypes
from towercore.errors import InvalidArgumentError

FORMAT = "towercore"
VERSION = "1"
_MAX_HEADER_BYTES = 100_000_000  # safetensors reads no more
# A piece this small stays in the cache while it is copied, summed and written.
_PIECE_BYTES = 256 << 10


class InPieces(NamedTuple):
    """An array that is not in memory as a whole. Its `pieces` come in C order, and only once."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pieces: Iterable[NDArray[Any]]


Tensors = Mapping[str, NDArray[Any] | InPieces]


def in_pieces(tensors: Tensors) -> dict[str, InPieces]:
    """The tensors that come in pieces, in the order in which `write` takes those pieces."""
    return {name: each for name, each in sorted(tensors.items()) if isinstance(each, InPieces)}


def require_safetensors() -> None:
    """Check for the package without importing it, which with little memory fails misleadingly."""
    if not sys.modules.get("safetensors") and not importlib.util.find_spec("safetensors"):
        raise ImportError("checkpoints need safetensors: pip install 'towercore[checkpoint]'")


def _checksum(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"


def write(path: str, tensors: Tensors, contents: dict[str, Any]) -> None:
    """Store the tensors, and `contents` as JSON."""
    dtypes: dict[np.dtype[Any], dict[str, Any]] = {}
    entries: dict[str, dict[str, Any]] = {}
    for name, array in tensors.items():
        if array.dtype not in dtypes:
            dtypes[array.dtype] = _dtypes.entry_for(array.dtype, name)
        entries[name] = {**dtypes[array.dtype], "shape": array.shape, "crc32": _checksum(b"")}
    index = _index(tensors)
    manifest = {**contents, "tensors": entries}
    # A checksum always has eight digits, so the header's length is known before they are.
    data_start = len(_header(index, manifest))

    def fill(file: BinaryIO) -> None:
        file.seek(data_start)
        for name in {**in_pieces(tensors), **index}:
            checksum, tensor = 0, tensors[name]
            if (start := data_start + index[name]["data_offsets"][0]) != file.tell():
                file.seek(start)
            arrays = tensor.pieces if isinstance(tensor, InPieces) else [tensor]
            for piece in (piece for array in arrays for piece in _pieces(array)):
                checksum = zlib.crc32(piece, checksum)
                file.write(piece)
            entries[name]["crc32"] = f"{checksum:08x}"
        file.seek(0)
        file.write(_header(index, manifest))

    replace(path, fill)


def _index(tensors: Tensors) -> dict[str, Any]:
    """The list of tensors that safetensors reads. The widest come first, so all are aligned."""
    codes = {name: _dtypes.safetensors_code(array.dtype) for name, array in tensors.items()}
    index, offset = {}, 0
    for name in sorted(
        tensors, key=lambda name: -tensors[name].dtype.itemsize if codes[name] else -1
    ):
        array = tensors[name]
        nbytes = math.prod(array.shape) * array.dtype.itemsize
        index[name] = {
            "dtype": codes[name] or "U8",
            "shape": array.shape if codes[name] else [nbytes],
            "data_offsets": [offset, offset + nbytes],
        }
        offset += nbytes
    return index


def _header(index: dict[str, Any], manifest: dict[str, Any]) -> bytes:
    text = json.dumps(manifest)
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "manifest": text,
        "crc32": _checksum(text.encode()),
    }
    header = json.dumps({"__metadata__": metadata, **index}, ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MAX_HEADER_BYTES:
        raise InvalidArgumentError(
            f"the manifest may take {_MAX_HEADER_BYTES:,} bytes: "
            "give the long lists, strings and bytes of extra as arrays"
        )
    return len(header).to_bytes(8, "little") + header


def _pieces(array: NDArray[Any]) -> Iterator[bytes]:
    """The stored bytes, in C order.

    Each piece is a copy, so it matches its checksum even if another thread writes to the array.
    """
    if array.nbytes <= _PIECE_BYTES or array.size == 1:
        yield array.astype(_dtypes.little_endian(array.dtype), order="C", copy=False).tobytes()
    elif len(array) == 1:
        yield from _pieces(array[0])
    else:
        rows = max(1, _PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _pieces(array[start : start + rows])


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Names the file in a refusal, and turns what a malformed one causes into a refusal."""
    from safetensors import SafetensorError

    malformed = (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError)
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    except (*malformed, TypeError, ValueError, SafetensorError) as error:
        raise InvalidArgumentError(f"{path}: damaged, or not a checkpoint ({error!r})") from error


def read(path: str, prefix: str = "") -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """The tensors whose names start with `prefix`, and the contents, with checksums verified.

    Call it within `reading`.
    """
    from safetensors import safe_open

    with open(path, "rb") as file:
        with safe_open(path, framework="numpy"):  # refuses a header that does not fit the file
            index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start, tensors = file.tell(), {}
        contents = _contents(index.pop("__metadata__", None) or {})
        entries = contents.pop("tensors")
        for name, entry in entries.items():
            if name not in index:
                raise InvalidArgumentError(f"the tensor {quoted(name)} is missing")
            if name.startswith(prefix):
                start, stop = index[name]["data_offsets"]
                data = np.empty(stop - start, np.uint8)
                file.seek(data_start + start)
                file.readinto(data.data)
                tensors[name] = _verified(name, data, index[name], entry)
    if unlisted := index.keys() - entries.keys():
        raise InvalidArgumentError(f"the tensor {quoted(min(unlisted))} is not in the manifest")
    return tensors, contents


def _contents(metadata: dict[str, str]) -> Any:
    if metadata.get("format") != FORMAT:
        raise InvalidArgumentError("a safetensors file, but not a towercore checkpoint")
    if metadata.get("version") != VERSION:
        raise InvalidArgumentError(
            f"expected format version {VERSION}, got {metadata.get('version')}; "
            "a newer towercore may read it"
        )
    if _checksum(metadata["manifest"].encode()) != metadata["crc32"]:
        raise InvalidArgumentError("the manifest is damaged: its checksum does not match")
    return json.loads(metadata["manifest"])


def _verified(
    name: str, data: NDArray[np.uint8], listed: dict[str, Any], entry: dict[str, Any]
) -> NDArray[Any]:
    """`listed` describes the tensor in the index, and `entry` in the manifest."""
    code, shape = _dtypes.safetensors_code(_dtypes.stored_dtype(entry)), tuple(entry["shape"])
    if code and (tuple(listed["shape"]) != shape or listed["dtype"] != code):
        raise InvalidArgumentError(
            f"the tensor {quoted(name)} is damaged: expected shape {shape} and dtype {code}, "
            f"got {tuple(listed['shape'])} and {listed['dtype']}"
        )
    if _checksum(data) != entry["crc32"]:
        raise InvalidArgumentError(
            f"the tensor {quoted(name)} is damaged: its checksum does not match"
        )
    return _dtypes.restored(data, entry).reshape(shape)
