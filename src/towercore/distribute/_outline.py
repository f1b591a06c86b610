"""What ranks compare of a global batch, which `distribute` takes to be the same on all."""

from typing import NamedTuple

from towercore._kernels.arrays.trees import Structure


class Outline(NamedTuple):
    """A batch's structure, with the shape and the axis of each leaf, and a digest of all that."""

    digest: int
    structure: Structure
    shapes: list[tuple[int, ...] | None]
    axes: list[int | None]

    def describe(self) -> list[str]:
        """A phrase for each leaf, and one for the containers."""
        phrases = []
        for index, (shape, axis) in enumerate(zip(self.shapes, self.axes, strict=True)):
            cut = "" if axis is None else f", cut along axis {axis}"
            size = "no shape" if shape is None else f"shape {shape}{cut}"
            phrases.append(f"{self.structure.name('tree', index)} with {size}")
        return [*phrases, f"the end of a batch that is {self.structure}"]


def difference(phrases_by_rank: list[list[str]], first: int, other: int) -> str:
    """The refusal for two ranks whose batches differ."""
    pairs = zip(phrases_by_rank[first], phrases_by_rank[other], strict=False)
    unequal = (pair for pair in pairs if pair[0] != pair[1])
    ours, theirs = next(unequal, ("one kind of container", "another"))
    return (
        f"the ranks gave distribute different batches: rank {first} has {ours}, where rank {other} "
        f"has {theirs}; give all ranks the same global batch, or pass per_rank=True if each has "
        "its own"
    )
