"""Contests for pack, unpack, partition and all-reduce, against NumPy and PyTorch."""

import itertools
from functools import partial

import numpy as np
import torch

import towercore as tc
from bench import workloads
from bench.contest import Contest, Contestant, torch_peers
from bench.limit import copy_limits, sum_limits


def tensors(values):
    """Share the arrays with PyTorch; None if it cannot take their strides."""
    if not values[0].flags.writeable or min(values[0].strides) < 0:
        return None
    return [torch.from_numpy(value) for value in values]


def tree_of(values, as_dict):
    # A dict is packed in the order of its keys, which the padding makes that of the list.
    return {f"layer{i:06}": value for i, value in enumerate(values)} if as_dict else values


def spans_of(values):
    stops = list(itertools.accumulate(value.size for value in values))
    return [(stop - x.size, stop, x.shape) for x, stop in zip(values, stops, strict=True)]


def pack(shapes, *, out, dtype="float32", layout="contiguous", as_dict=False):
    values = workloads.arrays(shapes, dtype, layout)
    tree = tree_of(values, as_dict)
    buffers = tc.pack(tree)[0] if out else None
    flat = buffers[0] if out else None

    def ours():
        return tc.pack(tree, out=buffers)

    peers = [
        Contestant("np.concatenate", lambda: np.concatenate([x.ravel() for x in values], out=flat)),
        Contestant("np.concatenate(axis=None)", lambda: np.concatenate(values, None, out=flat)),
    ]
    if sources := tensors(values):
        target = torch.from_numpy(flat) if out else None
        peers += torch_peers(
            "torch.cat", lambda: torch.cat([x.reshape(-1) for x in sources], out=target)
        )
        if not out:
            flatten = torch._utils._flatten_dense_tensors
            peers += torch_peers("torch flatten_dense_tensors", partial(flatten, sources))
        elif layout != "contiguous":  # Spares the contiguous copy that reshape makes.
            views = [target[a:b].view(shape) for a, b, shape in spans_of(values)]
            copy = partial(torch._foreach_copy_, views, sources)
            peers += torch_peers("torch._foreach_copy_", copy, result=lambda: (copy(), flat)[1])
    return Contest(
        Contestant("towercore", ours, result=lambda: ours()[0]),
        peers,
        copy_limits(workloads.nbytes(values)),
        reset=partial(workloads.wipe, buffers or []),
    )


def unpack_views(shapes, *, as_dict=False):
    values = workloads.arrays(shapes)
    buffers, info = tc.pack(tree_of(values, as_dict))
    flat, spans = buffers[0], spans_of(values)
    unflatten = partial(
        torch._utils._unflatten_dense_tensors, torch.from_numpy(flat), tensors(values)
    )
    return Contest(
        Contestant("towercore", partial(tc.unpack, buffers, info)),
        [
            Contestant("slice and reshape", lambda: [flat[a:b].reshape(s) for a, b, s in spans]),
            Contestant("torch unflatten_dense_tensors", unflatten),
        ],
    )


def unpack(shapes, *, dtype="float32", layout="contiguous", as_dict=False):
    values = workloads.arrays(shapes, dtype, layout)
    tree = tree_of(values, as_dict)
    buffers, info = tc.pack(tree)
    # The peers' views of the buffer are made once, as a steady loop would.
    views = [buffers[0][a:b].reshape(shape) for a, b, shape in spans_of(values)]

    def numpy_loop():
        for value, view in zip(values, views, strict=True):
            value[...] = view
        return values

    peers = [Contestant("NumPy loop", numpy_loop)]
    if targets := tensors(values):
        copy = partial(torch._foreach_copy_, targets, tensors(views))
        peers += torch_peers("torch._foreach_copy_", copy, result=lambda: (copy(), values)[1])
    return Contest(
        Contestant("towercore", partial(tc.unpack, buffers, info, out=tree)),
        peers,
        copy_limits(workloads.nbytes(values)),
        reset=partial(workloads.wipe, values),
    )


def partition(shape, splits, axis, *, out, dtype="float32", layout="contiguous"):
    x = workloads.array(shape, dtype, layout)
    size = shape[axis] // splits
    cuts = [(*[slice(None)] * axis, slice(i * size, (i + 1) * size)) for i in range(splits)]
    parts = [x[cut].copy() for cut in cuts] if out else None

    def numpy_into():
        for part, cut in zip(parts, cuts, strict=True):
            part[...] = x[cut]
        return parts

    peers = [Contestant("NumPy slices", numpy_into if out else lambda: [x[c].copy() for c in cuts])]
    if source := tensors([x]):
        split = partial(torch.split_copy, source[0], size, axis)
        if out:
            into = partial(split, out=tensors(parts))
            peers += torch_peers("torch.split_copy", into, result=lambda: (into(), parts)[1])
        else:
            peers += torch_peers("torch.split_copy", split)
    return Contest(
        Contestant("towercore", lambda: tc.partition(x, splits, axis, out=parts)),
        peers,
        copy_limits(x.nbytes),
        reset=partial(workloads.wipe, parts or []),
    )


def unpartition(shape, splits, axis, *, out):
    parts = tc.partition(workloads.array(shape), splits, axis)
    whole = np.empty(shape, np.float32) if out else None
    cat = partial(torch.cat, tensors(parts), axis, out=torch.from_numpy(whole) if out else None)
    return Contest(
        Contestant("towercore", partial(tc.unpartition, parts, axis, out=whole)),
        [
            Contestant("np.concatenate", partial(np.concatenate, parts, axis, out=whole)),
            *torch_peers("torch.cat", cat),
        ],
        copy_limits(workloads.nbytes(parts)),
        reset=partial(workloads.wipe, [whole] if out else []),
    )


def all_reduce(shapes, *, out, inputs=2, dtype="float32", layout="contiguous", as_dict=False):
    groups = [workloads.arrays(shapes, dtype, layout, seed) for seed in range(inputs)]
    trees = [tree_of(group, as_dict) for group in groups]
    columns = [(first, others) for first, *others in zip(*groups, strict=True)]
    first, *others = [tensors(group) for group in groups]

    def numpy_in_place():
        for total, rest in columns:
            for value in rest:
                total += value
            for value in rest:
                value[...] = total
        return groups

    def numpy_fresh():
        totals = [sum(rest, total) for total, rest in columns]
        return [totals, *([total.copy() for total in totals] for _ in others)]

    def torch_in_place():
        for group in others:
            torch._foreach_add_(first, group)
        for group in others:
            torch._foreach_copy_(group, first)
        return groups

    def torch_fresh():
        totals = torch._foreach_add(first, others[0])
        for group in others[1:]:
            torch._foreach_add_(totals, group)
        return [totals, *([total.clone() for total in totals] for _ in others)]

    peers = [Contestant("NumPy loop", numpy_in_place if out else numpy_fresh)]
    if first:
        peers += torch_peers("torch._foreach_add, copy", torch_in_place if out else torch_fresh)
    return Contest(
        Contestant("towercore", lambda: tc.all_reduce(trees, out=trees if out else None)),
        peers,
        sum_limits(workloads.nbytes(groups[0]) * inputs // 2),
        reset=workloads.restorer([x for group in groups for x in group] if out else []),
    )
