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


def difference(phrases_by_rank: list[list[str]], rank: int) -> str:
    """The refusal for a rank whose batches are not those of rank 0."""
    ours, theirs = ([*phrases_by_rank[each], "no global batch"] for each in (0, rank))
    pairs = (pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1])
    first, other = next(pairs, ("one kind of container", "another"))
    return (
        f"the ranks gave distribute different batches: rank 0 has {first}, where rank {rank} has "
        f"{other}; give all ranks the same global batch, or pass per_rank=True if each has its own"
    )
