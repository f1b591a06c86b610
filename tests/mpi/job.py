"""What the checks share: this rank's place in the job, their registry, and trees to compare."""

import collections

import ml_dtypes
import numpy as np
from mpi4py import MPI

import towercore as tc

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = SIZE - 1
CHECKS = collections.defaultdict(list)  # by module


def check(function):
    CHECKS[function.__module__].append(function)
    return function


def check_on_several(function):
    return check(function) if SIZE > 1 else function


def assert_same_bits(got, want):
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        assert_same_bits([got[key] for key in want], list(want.values()))
    elif isinstance(want, tc.IndexedSlices):
        assert_same_bits([got.indices, got.values], [want.indices, want.values])
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same_bits(*pair)
    elif want is not None:
        assert (got.shape, got.dtype.name) == (want.shape, want.dtype.name)
        assert got.astype(want.dtype).tobytes() == want.tobytes(), (got, want)


def laid_out(values, way):
    if way == 1:
        return values.copy(order="F")
    if way == 2 and values.ndim:
        return np.repeat(values[::-1], 2, axis=0)[::-2]
    if way == 3 and values.dtype.kind in "fic":
        return values.astype(values.dtype.newbyteorder())
    return values


def mixed_tree(seed, dtypes="f4 f8 f2 i1 u8 bfloat16", way=0):
    rng = np.random.default_rng(seed)
    tree = {"none": None}
    for name in dtypes.split():
        dtype = ml_dtypes.bfloat16 if name == "bfloat16" else name
        shapes = [(), (0, 3), (1,), (7, 5), (173, 101)]
        values = [np.array(rng.uniform(0.1, 3, shape)).astype(dtype) for shape in shapes]
        tree[name] = [laid_out(each, way) for each in values]
    return tree if seed % 2 else dict(reversed(tree.items()))
