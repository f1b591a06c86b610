"""Hashes of seeded reductions, which stand in `reduction_bits.json` as release 0.2 gave them.

A key has each rank's number of towers. The bits depend on nothing else.
"""

import hashlib
import json
from pathlib import Path

import ml_dtypes
import numpy as np

import towercore as tc

RECORDED = Path(__file__).with_suffix(".json")
DTYPES = ["f4", "f8", "f2", ml_dtypes.bfloat16, "c8", "i4"]
WEIGHTS = {
    "none": lambda tower: None,
    "rows": lambda tower: 1 + tower % 3,
    "some zero": lambda tower: 0 if tower % 4 in (1, 2) else 5,
    "fractions": lambda tower: 0.1 + tower / 7,
    "signed": lambda tower: -1.5 if tower % 2 else 0.25,
    "tiny": lambda tower: 1e-70 * (1 + tower),
}


def tree_of(tower, length, dtypes=DTYPES):
    rng = np.random.default_rng([tower, length])
    return [rng.uniform(-2, 2, length + n).astype(dtype) for n, dtype in enumerate(dtypes)]


def with_gaps(tower):
    rng = np.random.default_rng(tower)
    rows = tc.IndexedSlices([tower % 5, 1], rng.random((2, 3), np.float32), (5, 3))
    return {
        "sometimes": None if tower % 3 else np.array([-0.0, rng.random()], np.float16),
        "last": -np.zeros(2) if tower == 1 else None,
        "sparse": rows,
        "mixed": rows if tower else rng.random((5, 3), np.float32),
        "number": rng.random(),
    }


def results_of(ctx):
    tower = ctx.tower_id
    for length in (1, 300, 20_011):
        yield ctx.all_reduce(tree_of(tower, length))
        yield ctx.all_reduce(tree_of(tower, length, ["f2", "f4"]), "prod")
        yield ctx.all_reduce(tree_of(tower, length, ["f2", "f8"]), "min")
        yield ctx.all_gather(ctx.scan(tree_of(tower, length)), 0)
        for weight in WEIGHTS.values():
            yield ctx.all_reduce(tree_of(tower, length), "mean", weight=weight(tower))
        shard = ctx.reduce_scatter(tree_of(tower, length), 0, "mean", weight=1 + tower / 3)
        yield ctx.all_gather(shard, 0)
    yield ctx.all_reduce(tree_of(tower, 700_001, ["f4"]))
    for weight in WEIGHTS.values():
        total = ctx.all_reduce(with_gaps(tower), "mean", weight=weight(tower))
        yield [total.pop("sparse").values, *(each for each in total.values() if each is not None)]


def digest_in_tower():
    digest = hashlib.sha256()
    for leaves in results_of(tc.current_tower_context()):
        for leaf in leaves:
            digest.update(leaf.dtype.name.encode() + leaf.tobytes())
    return digest.hexdigest()[:16]


def assert_unchanged(strategy, counts):
    recorded = json.loads(RECORDED.read_text())[" ".join(map(str, counts))]
    assert set(strategy.for_each_tower(digest_in_tower).values) == {recorded}
