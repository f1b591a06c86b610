"""Encodes the trees of a reduction whose towers differ, or have unusual leaves or weights.

Each rank makes a stand-in for every other tower's tree from its header. So the rules and the error
messages are those of one process. Only the dense leaves of the towers here are really added.
"""

import functools
import math
from typing import Any

import numpy as np

from towercore._kernels.arrays import Layout, Leaves, Reduction, empty, layout_of
from towercore.errors import InvalidArgumentError
from towercore.foreign.meaning import Labelled, Meaning
from towercore.foreign.python_numbers import is_number
from towercore.protocol.headers import Header, Remarks, align
from towercore.protocol.objects import placeholder

_MAX_EXPONENT = 40  # The kernel rescales a mean's weights if their sum's exponent is beyond this.


def remarks_of(source: Leaves, weight: float | None) -> Remarks:
    """The remarks of a tower's header, for a reduction.

    It holds the sparse leaves, and the scalars, whose dtype may depend on other towers' values.
    """
    values = {}
    for leaf, form in enumerate(source.layout.forms()):
        if form and (form.is_sparse or not form.shape):
            value = source.values[leaf]
            values[leaf] = value if form.is_sparse or is_number(value) else source.array(leaf)
    return Remarks(source.meanings(), values, weight)


@functools.lru_cache(4096)
def _zeros(shape: tuple[int, ...], dtype: np.dtype[Any], is_negative: bool) -> Any:
    """An array of 0.0 or -0.0 that takes no memory."""
    zero = -np.zeros((), dtype) if is_negative and dtype.kind not in "biu" else np.zeros((), dtype)
    return np.broadcast_to(zero, shape)


def trees_of_all_towers(
    group: Any, headers: list[Header], sources: list[Leaves], are_filled: bool
) -> tuple[list[Any], list[Any] | None, list[int] | None]:
    """A tree for each of the group's towers, their weights, and the order in which leaves travel.

    If they `are_filled`, every tree gets new memory, into which the caller copies its tower's
    values. Otherwise this process's trees are the real ones, and the others' arrays take no memory.
    """
    towers, order = align(headers, group.first, group.noun)
    structure = sources[0].layout.structure
    # A leaf that is sparse on any tower is reduced whole on every rank.
    columns = {
        leaf: [each.forms[leaf] for each in towers] for leaf in order or range(structure.num_leaves)
    }
    mixed = [leaf for leaf, forms in columns.items() if len({f.is_sparse for f in forms if f}) > 1]
    if mixed:
        own = [[leaves[leaf] for leaf in mixed] for leaves in map(Leaves.arrays, sources)]
        for tower, values in enumerate(group.all_values(own)):
            remarks = towers[tower].remarks
            remarks = remarks._replace(
                values={**remarks.values, **dict(zip(mixed, values, strict=True))}
            )
            towers[tower] = towers[tower]._replace(remarks=remarks)
    trees: list[Any] = []
    for forms, (meanings, known, _), _ in towers:
        values = [
            known[leaf]
            if leaf in known
            else form and (empty(*form[:2]) if are_filled else _zeros(*form[:2], False))
            for leaf, form in enumerate(forms)
        ]
        for leaf, meaning in meanings.items():
            if isinstance(values[leaf], np.ndarray):
                values[leaf] = Labelled(values[leaf], meaning)
        trees.append(structure.rebuild(values))
    if not are_filled:
        trees[group.first : group.first + len(sources)] = sources
    weights = [tower.remarks.weight for tower in towers]
    return trees, None if weights[0] is None else weights, order


def first_labels(meanings: dict[int, dict[str, Meaning | None]], op: str) -> dict[int, Meaning]:
    """The labels that an `out` must have, which are those of the first input that has any.

    A product does not keep the `units` attribute of its factors.
    """
    found = {
        leaf: next(filter(None, named.values()), Meaning()) for leaf, named in meanings.items()
    }
    return {leaf: Meaning(each.axes) if op == "prod" else each for leaf, each in found.items()}


def dense_trees(
    whole: Reduction, op: str, first: int, count: int
) -> tuple[list[Any], list[float] | None, float]:
    """This process's trees in the result's dtypes, their weights, and a mean's divisor.

    Zeros take the place of a leaf that a tower lacks. Once weighted they are -0.0, which changes no
    bit of a sum, except that a leaf to which no tower adds comes out as 0.0.
    """
    weights, divisor = whole.weights or [1.0] * len(whole.inputs), 0.0
    for weight in weights:
        divisor += weight  # `sum` would compensate for rounding, and the kernel does not
    if op == "mean" and abs(exponent := math.frexp(divisor)[1] - 1) > _MAX_EXPONENT:
        weights = [math.ldexp(weight, -exponent) for weight in weights]
        divisor = math.ldexp(divisor, -exponent)
    result, sparse = whole.plan.result, set(whole.plan.sparse)
    counted = {each.layout for each, weight in zip(whole.inputs, weights, strict=True) if weight}
    trees: list[Any] = whole.inputs[first : first + count]
    for at, (leaves, weight) in enumerate(zip(trees, weights[first:], strict=False)):
        if leaves.layout is result and not sparse:
            continue
        values, present = leaves.arrays(), [layout.forms() for layout in counted]
        for leaf, form in enumerate(result.forms()):
            if form and leaf in sparse:
                values[leaf] = placeholder(*form[:2])
            elif form and weight and values[leaf] is not None:
                values[leaf] = values[leaf].astype(form.dtype, copy=False)
            elif form:
                is_negative = any(forms[leaf] for forms in present) or (
                    op == "mean" and divisor < 0
                )
                values[leaf] = _zeros(*form[:2], is_negative != (weight < 0))
        trees[at] = result.structure.rebuild(values)
    return trees, whole.weights and weights[first : first + count], divisor if op == "mean" else 0


def for_packer(inputs: list[Leaves], order: list[int]) -> list[list[Any]]:
    """Each tower's dense values, in the order in which they travel."""
    grouped = [leaves.arrays() for leaves in inputs]
    return [[own[i] if isinstance(own[i], np.ndarray) else None for i in order] for own in grouped]


def from_packer(unpacked: Any, order: list[int]) -> list[Any]:
    """The inverse of `for_packer`, for one tower."""
    values = list(unpacked[0])
    if len(values) != len(order):
        raise InvalidArgumentError(
            f"the packer's result: expected {len(order)} leaves, got {len(values)}"
        )
    return [value for _, value in sorted(zip(order, values, strict=True), key=lambda pair: pair[0])]


def without_sparse(layout: Layout) -> Layout:
    """The layout of a reduction of no trees, in which each sparse leaf is None."""
    forms = [None if form and form.is_sparse else form for form in layout.forms()]
    return layout_of(layout.structure, forms)
