"""The file: safetensors, with a manifest and checksums in its metadata, replaced atomically."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore.errors import InvalidArgumentError

FORMAT = "towercore"
VERSION = "1"
_MAX_HEADER_BYTES = 100_000_000  # safetensors reads no more, and not every version refuses to write


def require_safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise ImportError(
            "checkpoints need safetensors: pip install 'towercore[checkpoint]'"
        ) from error
    return safetensors


def _checksum(data: Any) -> str:
    import zlib

    return f"{zlib.crc32(data):08x}"


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether every version of safetensors takes it. Other dtypes are stored as bytes."""
    return dtype.char in "?bBhHiIlLqQefd"


def _name_dtype(dtype: np.dtype[Any]) -> str:
    if dtype.type.__module__ == "ml_dtypes":
        return f"ml_dtypes.{dtype.name}"
    return repr(np.lib.format.dtype_to_descr(dtype)) if dtype.names else dtype.str


def _parse_dtype(name: str) -> np.dtype[Any]:
    import ast

    dtype: np.dtype[Any]
    if name.startswith("ml_dtypes."):
        import ml_dtypes

        dtype = np.dtype(vars(ml_dtypes)[name.removeprefix("ml_dtypes.")])
    elif name.startswith("["):
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(name))
    else:
        dtype = np.dtype(name)
    if dtype.hasobject:
        raise ValueError(f"the dtype {name} holds objects")
    return dtype


def storable(array: NDArray[Any], name: str) -> NDArray[Any]:
    """`array` in C order, since safetensors ignores strides, and in little-endian byte order."""
    dtype = array.dtype
    if dtype.byteorder == ">" or (dtype.byteorder == "=" and not np.little_endian):
        dtype = dtype.newbyteorder("<")
    if not _is_plain(dtype) and (not dtype.itemsize or _parse_dtype(_name_dtype(dtype)) != dtype):
        raise InvalidArgumentError(f"{name}: the dtype {dtype} cannot be stored")
    return np.asarray(array, dtype, order="C")


def write(path: str, tensors: Mapping[str, NDArray[Any]], contents: dict[str, Any]) -> None:
    """Store `storable` tensors, and `contents` as JSON."""
    import json

    entries = {
        name: {"dtype": _name_dtype(a.dtype), "shape": a.shape, "crc32": _checksum(_bytes_of(a))}
        for name, a in tensors.items()
    }
    manifest = json.dumps({**contents, "tensors": entries})
    # The header has the manifest as a string, and a shorter list of the tensors of its own.
    if len(json.dumps(manifest)) + 2 * len(json.dumps(entries)) + 1000 > _MAX_HEADER_BYTES:
        raise InvalidArgumentError(
            f"the manifest may take {_MAX_HEADER_BYTES:,} bytes: "
            "give the long lists, strings and bytes of extra as arrays"
        )
    data = require_safetensors().numpy.save(
        {name: a if _is_plain(a.dtype) else _bytes_of(a) for name, a in tensors.items()},
        metadata={
            "format": FORMAT,
            "version": VERSION,
            "manifest": manifest,
            "crc32": _checksum(manifest.encode()),
        },
    )
    _replace(os.path.realpath(path), data)


def _replace(path: str, data: bytes) -> None:
    """At every moment, a power cut included, `path` is the whole old file or the whole new one."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise InvalidArgumentError(f"{path}: expected a regular file, got a device, pipe or socket")
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):  # there is no old file, or no permissions to keep
                os.chmod(temporary, os.stat(path).st_mode & 0o777)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:  # some network file systems cannot sync a folder
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Names the file in a refusal, and turns what a malformed one causes into a refusal."""
    malformed = (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError)
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    except (*malformed, TypeError, ValueError, require_safetensors().SafetensorError) as error:
        raise InvalidArgumentError(f"{path}: damaged, or not a checkpoint ({error!r})") from error


def read(path: str) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """What `write` was given, with every checksum verified. Call it within `reading`."""
    import json

    open(path, "rb").close()  # for the usual OSError, which safetensors does not always give
    with require_safetensors().safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise InvalidArgumentError("a safetensors file, but not a towercore checkpoint")
        if metadata.get("version") != VERSION:
            raise InvalidArgumentError(
                f"expected format version {VERSION}, got {metadata.get('version')}; "
                "a newer towercore may read it"
            )
        if _checksum(metadata["manifest"].encode()) != metadata["crc32"]:
            raise InvalidArgumentError("the manifest is damaged: its checksum does not match")
        contents = json.loads(metadata["manifest"])
        present, tensors = set(file.keys()), {}
        for name, entry in contents.pop("tensors").items():
            if name not in present:
                raise InvalidArgumentError(f"the tensor {name!r} is missing")
            tensors[name] = _verified(name, file.get_tensor(name), entry)
        if unlisted := present - tensors.keys():
            raise InvalidArgumentError(f"the tensor {min(unlisted)!r} is not in the manifest")
    return tensors, contents


def _verified(name: str, stored: NDArray[Any], entry: dict[str, Any]) -> NDArray[Any]:
    dtype, shape = _parse_dtype(entry["dtype"]), tuple(entry["shape"])
    if _is_plain(dtype) and (stored.shape != shape or stored.dtype != dtype):
        raise InvalidArgumentError(
            f"the tensor {name!r} is damaged: expected shape {shape} and dtype {dtype}, "
            f"got {stored.shape} and {stored.dtype}"
        )
    if _checksum(_bytes_of(stored)) != entry["crc32"]:
        raise InvalidArgumentError(f"the tensor {name!r} is damaged: its checksum does not match")
    # A copy, so that nothing handed out can depend on the file's mapping.
    return np.frombuffer(_bytes_of(stored).copy(), dtype).reshape(shape)
