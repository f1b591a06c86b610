"""What ranks do when their trees differ: find what they share, or name what does not fit."""

import itertools
from typing import NamedTuple

from towercore._kernels.arrays.layout import Form, Layout, digest_of, layout_of
from towercore._kernels.arrays.meaning import Meaning
from towercore.distribute._mismatch import ValuesMismatch
from towercore.distribute.ranks._transport import Transport

Meanings = dict[int, dict[str, Meaning | None]]


class _Listing(NamedTuple):
    """One rank's tree, in a form that the others can read."""

    outline: object
    summary: str
    paths: list[str]
    forms: list[Form | None]
    gaps: set[int]
    meanings: Meanings


class Agreement(NamedTuple):
    """What all ranks' trees are together."""

    layout: Layout
    shared_gaps: set[int]  # the leaves to which no rank adds anything
    meanings: Meanings


def digest_of_meanings(meanings: Meanings) -> int:
    """Equal on ranks whose towers have the same labels and units."""
    texts = [
        (index, [each and each.digest_text() for each in named.values()])
        for index, named in meanings.items()
    ]
    return digest_of(repr(texts)) if texts else 0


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


def _common_form(listings: list[_Listing], index: int, op: str) -> Form | None:
    """The first rank that adds something sets the dtype, which only such ranks need to have."""
    forms = {rank: form for rank, each in enumerate(listings) if (form := each.forms[index])}
    if not forms:
        return None
    first = next((rank for rank in forms if index not in listings[rank].gaps), min(forms))
    shape, dtype, _ = forms[first]
    for rank, each in enumerate(listings):
        own, name = forms.get(rank), f"tree{each.paths[index]} on rank {rank}"
        if own is None and op not in ("sum", "mean"):
            raise ValuesMismatch(
                f"{name}: None counts as zeros only in a sum or a mean, not in {op!r}"
            )
        if own and (own.shape != shape or (own.dtype != dtype and index not in each.gaps)):
            raise ValuesMismatch(
                f"{name}: expected shape {shape} and dtype {dtype}, as on rank {first}, "
                f"got {own.shape} and {own.dtype}"
            )
    return Form(shape, dtype, any(form.is_sparse for form in forms.values()))


def reconcile(
    transport: Transport, call: str, op: str, own: Layout, gaps: set[int], meanings: Meanings
) -> Agreement:
    """If the ranks' trees do not fit each other, all raise the same error.

    `gaps` has the leaves to which this rank adds nothing, since they are None or of weight 0.
    """
    structure = own.structure
    paths = [structure.path(index) for index in range(own.count)]
    listing = _Listing(structure.outline(), str(structure), paths, own.forms(), gaps, meanings)
    listings: list[_Listing] = transport.gather(call, listing)
    for rank, other in enumerate(listings):
        _compare_structures(listings[0], other, rank)
    forms = [_common_form(listings, index, op) for index in range(own.count)]
    everyones: Meanings = {index: {} for each in listings for index in each.meanings}
    for index, named in everyones.items():
        for rank, each in enumerate(listings):
            bare = {} if index in each.gaps else {structure.name(f"rank {rank}", index): None}
            for name, meaning in each.meanings.get(index, bare).items():
                named[f"{name} on rank {rank}" if name in named else name] = meaning
    shared_gaps = gaps.intersection(*(each.gaps for each in listings))
    return Agreement(layout_of(structure, forms), shared_gaps, everyones)
