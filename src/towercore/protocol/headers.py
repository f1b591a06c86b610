"""Reconciles the towers' headers, when a collective cannot run on their layouts as they are.

A header is what other towers must know of a tree. This is the path for trees with labels, units or
unusual keys, and for leaves that must be converted before they fit, or refused.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from towercore import _checks
from towercore._kernels.arrays import (
    Form,
    Layout,
    Leaves,
    Structure,
    flatten,
    layout_of,
    literal_key,
    native,
    read_list,
)
from towercore.errors import InvalidArgumentError
from towercore.foreign.meaning import Meaning, compare
from towercore.foreign.widening import widened, widest
from towercore.protocol import objects
from towercore.protocol.mismatch import ValuesMismatch
from towercore.protocol.sparse_shards import is_sparse, to_dense


class Remarks(NamedTuple):
    """What a tower's header has besides its layout. The keys are positions of leaves."""

    meanings: Mapping[int, Meaning] = {}
    values: Mapping[int, Any] = {}  # the scalars and sparse leaves of a reduction
    weight: float | None = None


Header = tuple[Layout, list[int] | None, Remarks | None]
"""The list has the position that each leaf had in the sending rank. It is None in one process."""


class Extras(NamedTuple):
    """What a result has besides its dense leaves. The keys are positions of leaves."""

    objects: Mapping[int, Any] = {}
    units: dict[int, Any] | None = None
    labels: Mapping[int, Meaning] = {}  # An `out` must have these, except along `cut_axes`.
    cut_axes: Sequence[Any] = ()  # each an integer, or one for each leaf


class Aligned(NamedTuple):
    """A header with its leaves in this process's order. `places` has the positions they had."""

    forms: list[Form | None]
    remarks: Remarks
    places: list[int]


def checked_axis(axis: Any, name: str) -> tuple[Any, str]:
    """Check an integer or a tree of them. Returns it, and a text that is equal for equal ones."""
    # An empty list may be a tree, or a shard of a column.
    entries, structure = flatten(axis, False, lambda node: type(node) is list and not node)
    entries = [
        None
        if entry is None
        else 0
        if type(entry) is list
        else _checks.integer(entry, structure.name(name, index))
        for index, entry in enumerate(entries)
    ]
    paths = [
        "".join(f"[{literal_key(key)!r}]" for key in structure.keys(i)) for i in range(len(entries))
    ]
    text = ", ".join(sorted(f"{path}: {entry}" for path, entry in zip(paths, entries, strict=True)))
    return structure.rebuild(list(entries)), str(entries[0]) if paths == [""] else f"{{{text}}}"


def refuse_axes(layout: Layout, axes: Any) -> NoReturn:
    """Raise the error for the first leaf that lacks its axis."""
    for leaf, form in enumerate(layout.forms()):
        if form and not form.is_sparse and (axis := _axis_at(axes, leaf)) is not None:
            _checks.axis(axis, len(form.shape), layout.structure.name("tree", leaf))
    raise AssertionError("every leaf has its axis")


def _axis_at(axes: Any, leaf: int) -> Any:
    return axes if type(axes) is int else axes[leaf]


def _renumbered(by_place: Mapping[int, Any], places: Sequence[int]) -> dict[int, Any]:
    return {leaf: by_place[place] for leaf, place in enumerate(places) if place in by_place}


def align(headers: list[Header], first: int, noun: str) -> tuple[list[Aligned], list[int] | None]:
    """Match all leaves with those of tower `first`, or refuse trees of different structures.

    Keys that have no order of their own may sort differently in each process. Leaves then travel in
    tower 0's order, which is returned too.
    """
    model, rows = headers[0][0].structure, []
    for tower, (layout, numbers, _) in enumerate(headers):
        skeleton = layout.structure.rebuild(list(range(layout.count)))
        row = model.flatten(skeleton, f"{noun} {tower}", ValuesMismatch)
        rows.append([(leaf, numbers[leaf] if numbers else leaf) for leaf in row])
    own = sorted(range(model.num_leaves), key=lambda leaf: rows[first][leaf][1])
    forms = {layout: layout.forms() for layout, *_ in headers}
    aligned = []
    for row, (layout, _, remarks) in zip(rows, headers, strict=True):
        meanings, values, weight = remarks or Remarks()
        places = [row[leaf][1] for leaf in own]
        remarks = Remarks(_renumbered(meanings, places), _renumbered(values, places), weight)
        aligned.append(Aligned([forms[layout][row[leaf][0]] for leaf in own], remarks, places))
    order = sorted(range(len(own)), key=aligned[0].places.__getitem__)
    return aligned, None if order == sorted(order) else order


def extras_of(remarks: Remarks | None, numbers: list[int] | None) -> Extras | None:
    """The units and labels for a copy of the tree that has these remarks."""
    if remarks is None:
        return None
    meanings = _renumbered(remarks.meanings, numbers) if numbers else remarks.meanings
    return Extras({}, {leaf: each.unit for leaf, each in meanings.items() if each.unit}, meanings)


def scattered(extras: Extras, structure: Structure, axes: Any, count: int) -> list[Extras]:
    """Cut a result's extras into those of `count` shards."""
    cut = {i: objects.cut(each, axes, count, structure, i) for i, each in extras.objects.items()}
    return [
        extras._replace(objects={i: pieces[shard] for i, pieces in cut.items()}, cut_axes=[axes])
        for shard in range(count)
    ]


def refuse_columns(extras: Extras, structure: Structure) -> None:
    """Refuse an `out` for a result that has a column."""
    for leaf in (leaf for leaf, value in extras.objects.items() if isinstance(value, list)):
        raise InvalidArgumentError(
            f"{structure.name('tree', leaf)} is a list of items, which cannot be written to an "
            "out; make it an array, or pass no out"
        )


def check_out(out: Leaves, layout: Layout, extras: Extras | None, label: str, tower: int) -> Layout:
    """Refuse other labels or units than the result's. Returns the layout that `out` must have."""
    values, units, labels, cut_axes = extras or Extras()
    for leaf, meaning in out.meanings().items():
        names = layout.structure.name("the result", leaf), out.name(label, tower, leaf)
        result = labels.get(leaf, Meaning())
        result = Meaning(result.axes, (units or {}).get(leaf), result.stated_unit)
        axes = tuple(axis for each in cut_axes if (axis := _axis_at(each, leaf)) is not None)
        compare([result, meaning], names.__getitem__, joined_axes=axes)
    if not values:
        return layout
    forms = layout.forms()
    for leaf, value in values.items():
        name = layout.structure.name("the result", leaf)
        (forms[leaf],) = read_list([value], [name].__getitem__).layout.forms()
    return layout_of(layout.structure, forms)


def fit_joins(
    headers: list[Header], sources: list[Leaves], first: int, noun: str, axis: Any, split_axis: Any
) -> tuple[list[Layout], list[Any], list[int] | None, Extras]:
    """Convert the towers' leaves so that they can be joined, or raise if they cannot be.

    Returns each tower's new layout, this process's converted trees, the order in which leaves
    travel, and the result's extras.
    """
    towers, order = align(headers, first, noun)
    structure = sources[0].layout.structure
    axes, here = structure.spread(axis, "axis"), towers[first : first + len(sources)]
    values = [[s.values[at] for at in own.places] for s, own in zip(sources, here, strict=True)]
    units, labels = {}, {}
    for leaf, along in enumerate(axes):
        names = [structure.name(f"{noun} {tower}", leaf) for tower in range(len(towers))]
        given = [tower.forms[leaf] for tower in towers]
        forms = _common_forms(given, along, names)
        for tower, form in zip(towers, forms, strict=True):
            tower.forms[leaf] = form
        for at, (source, own) in enumerate(zip(sources, values, strict=True), first):
            if forms[at] != given[at]:
                own[leaf] = _converted(source, towers[at].places[leaf], forms[at], names[at])
        # A tower with no rows may give an array without labels or a unit.
        known = {
            name: tower.remarks.meanings.get(leaf)
            for name, tower, form in zip(names, towers, forms, strict=True)
            if leaf in tower.remarks.meanings or (form and 0 not in form.shape)
        }
        if any(known.values()):
            unit = compare([*known.values()], [*known].__getitem__, joined_axes=(along,))
            units.update({leaf: unit} if unit else {})
            labels[leaf] = next(filter(None, known.values()))
    trees = [
        (source.layout.structure if own.places == here[0].places else structure).rebuild(leaves)
        for source, own, leaves in zip(sources, here, values, strict=True)
    ]
    layouts = [layout_of(structure, tower.forms) for tower in towers]
    cut_axes = axes, structure.spread(split_axis, "axis")
    return layouts, trees, order, Extras({}, units, labels, cut_axes)


def _common_forms(given: list[Any], axis: Any, names: list[str]) -> list[Any]:
    """One leaf's form on each tower, such that they can be joined.

    A tower with no rows may not know the shape of a row, and give ``[]`` or ``np.array([])``. A
    sparse leaf beside a dense one becomes dense. Strings and times take the widest dtype.
    """
    if None in given and any(given):
        raise ValuesMismatch(f"{names[given.index(None)]}: expected a value, like others, got None")
    if all(form is None or form.is_sparse for form in given):
        return given
    filled = [tower for tower, form in enumerate(given) if form.shape != (0,)]
    if any(given[tower].is_sparse and given[tower].dtype == objects.ITEM for tower in filled):
        for tower in (tower for tower in filled if not given[tower].is_sparse):
            raise ValuesMismatch(f"{names[tower]}: expected a list, like others, got an array")
        return [form if form.is_sparse else Form((0,), objects.ITEM, True) for form in given]
    model = given[filled[0]] if filled else next(form for form in given if not form.is_sparse)
    axis = _checks.axis(axis, len(model.shape), names[filled[0] if filled else 0])

    def resized(length: int) -> tuple[int, ...]:
        return (*model.shape[:axis], length, *model.shape[axis + 1 :])

    dtype = next((form.dtype for form in given if math.prod(form.shape)), model.dtype)
    for name, (shape, own, _) in ((names[tower], given[tower]) for tower in filled):
        if len(shape) != len(model.shape) or shape != resized(shape[axis]):
            raise ValuesMismatch(
                f"{name}: expected shape {model.shape} but for axis {axis}, got {shape}"
            )
        if math.prod(shape) and native(own) != native(dtype):
            if (wider := widest([native(dtype), native(own)])) is None:
                raise ValuesMismatch(f"{name}: expected dtype {dtype}, got {own}")
            dtype = wider
    return [Form(resized(0) if form.shape == (0,) else form.shape, dtype, False) for form in given]


def _converted(source: Leaves, leaf: int, form: Any, name: str) -> Any:
    if form.is_sparse or not math.prod(form.shape):
        return [] if form.is_sparse else np.empty(form.shape, form.dtype)
    value = source.values[leaf]
    array = np.asarray(to_dense(value)) if is_sparse(value) else source.array(leaf)
    return widened(array, form.dtype, name)
