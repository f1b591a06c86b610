"""What ranks compare before a reduction: a tree's structure, shapes and dtypes."""

import collections
import itertools
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.sparse import IndexedSlices
from towercore._kernels.arrays.trees import Structure, flatten
from towercore._kernels.ops.plain import fingerprint
from towercore.distribute._mismatch import ValuesMismatch
from towercore.distribute.mpi._channel import Channel, digest_of
from towercore.distribute.mpi._keys import with_plain_keys
from towercore.errors import InvalidArgumentError

shape_of, dtype_of = attrgetter("shape"), attrgetter("dtype")


class Signature:
    """A leaf that is None has None for its shape and dtype."""

    def __init__(
        self, structure: Structure, shapes: list[Any], dtypes: list[Any], sparse: list[int]
    ) -> None:
        self.structure, self.shapes, self.sparse = structure, shapes, sparse
        self.plain = flatten(with_plain_keys(structure.rebuild([None] * len(shapes))))[1]
        self.given_dtypes = dtypes
        self.fingerprint: bytes | None = None  # of the leaves that gave `given_dtypes`
        self.checked_ops: set[str] = set()
        # Byte order is layout, in which ranks may differ.
        self.dtypes = [d if d is None or d.isnative else d.newbyteorder("=") for d in dtypes]
        present = {dtype for dtype in dtypes if dtype is not None}
        names = {dtype: dtype.name for dtype in present}
        self.is_native = all(dtype.isnative for dtype in present)
        self.has_integers = any(dtype.kind in "biu" for dtype in present)
        halves = {dtype for dtype in present if names[dtype] in ("float16", "bfloat16")}
        self.halves = [i for i, dtype in enumerate(dtypes) if dtype in halves]
        text = repr((self.plain.outline(), shapes, list(map(names.get, dtypes)), sparse))
        self.digest = digest_of(text)


# A loop reduces the same few trees again and again, and hashing one costs more than reducing it.
_recent: collections.deque[Signature] = collections.deque(maxlen=8)


def all_arrays(leaves: list[Any]) -> bool:
    return fingerprint(leaves) is not None


def read_leaves(leaves: list[Any], structure: Structure, label: str) -> list[Any]:
    """Each as None, an IndexedSlices or a NumPy array."""
    return [
        leaf
        if leaf is None or isinstance(leaf, IndexedSlices) or type(leaf) is np.ndarray
        else as_array(leaf, structure.name(label, index))
        for index, leaf in enumerate(leaves)
    ]


def check_target(result: Any, target: Any, name: str) -> None:
    """Refuse a leaf of `out` whose kind, shape or dtype is not the result's."""
    want, got = _describe(result, name), _describe(target, name)
    if want != got:
        raise InvalidArgumentError(f"{name}: expected {want}, got {got}")


def _describe(leaf: Any, name: str) -> str:
    if leaf is None or isinstance(leaf, IndexedSlices):
        return "None" if leaf is None else "IndexedSlices"
    array = as_array(leaf, name)
    return f"shape {array.shape} and dtype {array.dtype.newbyteorder('=')}"


def signature_of(structure: Structure, columns: list[list[Any]], dense: bool) -> Signature:
    """Of the towers' leaves together. `dense` says that the first tower's are all arrays."""
    own = fingerprint(columns[0]) if dense else None
    for known in tuple(_recent) if own else ():
        if known.fingerprint == own and known.structure.outline() == structure.outline():
            return known
    sparse: list[int] = []
    if dense:
        shapes, dtypes = list(map(shape_of, columns[0])), list(map(dtype_of, columns[0]))
    else:
        shapes, dtypes = [None] * structure.num_leaves, [None] * structure.num_leaves
        for index, leaves in enumerate(zip(*columns, strict=True)):
            for leaf in leaves:
                if isinstance(leaf, IndexedSlices):
                    shapes[index], dtypes[index] = leaf.dense_shape, leaf.values.dtype
                    sparse.append(index)
                    break
                if leaf is not None:
                    shapes[index], dtypes[index] = leaf.shape, leaf.dtype
    for known in tuple(_recent):
        # The shapes tell None from a dtype, which NumPy would take for float64.
        same = known.shapes == shapes and known.given_dtypes == dtypes and known.sparse == sparse
        if same and known.structure.outline() == structure.outline():
            return known
    signature = Signature(structure, shapes, dtypes, sparse)
    signature.fingerprint = own
    _recent.appendleft(signature)
    return signature


class _Listing(NamedTuple):
    outline: object
    summary: str
    paths: list[str]
    shapes: list[Any]
    dtypes: list[Any]
    sparse: list[int]


def _compare_structures(first: _Listing, other: _Listing, rank: int) -> None:
    if other.outline == first.outline:
        return
    for has, lacks, one, another in ((0, rank, first, other), (rank, 0, other, first)):
        for path in itertools.filterfalse(set(another.paths).__contains__, one.paths):
            raise ValuesMismatch(
                f"rank {has} has a leaf at tree{path}, and rank {lacks} has none there"
            )
    raise ValuesMismatch(
        f"the trees have different containers: {first.summary} on rank 0, "
        f"and {other.summary} on rank {rank}"
    )


def reconcile(channel: Channel, call: str, own: Signature, op: str) -> Signature:
    """The signature of all ranks together. If they do not fit, all raise the same error."""
    structure = own.plain
    paths = [structure.path(index) for index in range(structure.num_leaves)]
    listing = _Listing(
        structure.outline(), str(structure), paths, own.shapes, own.dtypes, own.sparse
    )
    listings: list[_Listing] = channel.gather(call, listing)
    for rank, other in enumerate(listings):
        _compare_structures(listings[0], other, rank)
    shapes, dtypes = [], []
    for index, path in enumerate(paths):
        found = [(each.shapes[index], each.dtypes[index]) for each in listings]
        first = next((rank for rank, (shape, _) in enumerate(found) if shape is not None), 0)
        shape, dtype = found[first]
        for rank, (its_shape, its_dtype) in enumerate(found if shape is not None else ()):
            if its_shape is None and op not in ("sum", "mean"):
                raise ValuesMismatch(
                    f"tree{path} on rank {rank}: None counts as zeros only in a sum or a mean, "
                    f"not in {op!r}"
                )
            if its_shape is not None and (its_shape != shape or its_dtype != dtype):
                raise ValuesMismatch(
                    f"tree{path} on rank {rank}: expected shape {shape} and dtype {dtype}, "
                    f"as on rank {first}, got {its_shape} and {its_dtype}"
                )
        shapes.append(shape)
        dtypes.append(dtype)
    sparse = sorted({index for each in listings for index in each.sparse})
    return Signature(own.structure, shapes, dtypes, sparse)
