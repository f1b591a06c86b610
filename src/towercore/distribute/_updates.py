"""Takes an optimizer's step once for all towers, on the mean of their gradients."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from towercore._kernels.runtime import set_attributes
from towercore.distribute._context import current_tower_context
from towercore.distribute._digests import checksum
from towercore.distribute._group import Group, check_lone_weight
from towercore.distribute._random import Progress, Streams
from towercore.errors import InvalidArgumentError, TowerMismatchError

Assignment = tuple[object, str, object]
_UNEVEN = -1.0  # the mark of a process whose own shards differ in length


class Update(NamedTuple):
    """An update that has been computed, and that takes effect when its assignments are made."""

    norm: float
    assignments: list[Assignment]  # none if the step is skipped
    gradients: Iterable[NDArray[Any]]
    is_regularized: bool


class Trainer(Protocol):
    """What a strategy needs of an optimizer."""

    _version: int  # rises whenever the moments change
    _progress: Any  # the `Progress` of the strategy with which it last updated

    def _parameters(self) -> dict[str, Any]:
        """The parameters by path. Each has a `variable`."""

    def _step(self, grads: dict[str, Any], parameters: dict[str, Any]) -> Update: ...

    def _options(self) -> dict[str, Any]: ...

    def _moments_by_path(self) -> dict[str, tuple[int, Iterable[NDArray[Any]]]]:
        """The number of updates of each parameter that has had any, and its moments."""


def apply_update(
    optimizer: Trainer, progress: Progress, grads: dict[str, Any], weight: Any, reduced: bool
) -> float:
    """Update the parameters and the strategy's step together. Returns the gradients' norm."""
    context = current_tower_context()

    def assignments_of(update: Update) -> list[Assignment]:
        streams = Streams(progress.streams.seed, progress.streams.step + 1)
        own: list[Assignment] = [(progress, "streams", streams), (optimizer, "_progress", progress)]
        return update.assignments and update.assignments + own

    if context is None:
        check_lone_weight(weight)
        update = optimizer._step(grads, optimizer._parameters())
        set_attributes(assignments_of(update))
        return update.norm
    run, seat = context._enter("apply")

    def work(group: Group, payloads: list[Any], option: None) -> list[Any]:
        parameters = optimizer._parameters()
        mark = _mark_of(run.lengths) if weight is None and not reduced else 0.0
        marks = group.mirror.check(optimizer, parameters, mark) if group.mirror else {mark}
        marks.discard(0.0)
        if len(marks) > 1 or _UNEVEN in marks:
            raise InvalidArgumentError(
                "apply was given no weight, but the towers' shards differ in length, so the plain "
                "mean of their gradients is not the batch's; pass weight=len(shard), or the count "
                "that the loss returned, or weight=1 for the plain mean"
            )
        mean = payloads[0][0] if reduced else group.mean_gradients(payloads)
        update = optimizer._step(mean, parameters)
        # The mean has the same bits on every rank. Gradients that the user has reduced, or that a
        # regularizer has added to, may not, so the ranks compare their checksums.
        is_doubtful = group.spans_processes and (reduced or update.is_regularized)
        sums = map(checksum, update.gradients if is_doubtful else ())
        assignments = assignments_of(update)
        if not run.commit(assignments, hash((update.norm, *sums)) if assignments else 0):
            raise TowerMismatchError(
                "the ranks were about to apply different gradients, so none has; with "
                "reduced=True all must give the same, and all must have the same regularizers"
            )
        if group.mirror:
            group.mirror.note_update(assignments)
        return [update.norm] * len(payloads)

    options = ", weight=..." * (weight is not None) + ", reduced=True" * reduced
    name = f"{type(optimizer).__name__}.apply(grads{options})"
    # Under MPI the update runs on the caller's thread, which is the one that Ctrl-C interrupts.
    # That thread then knows whether the interrupt came before the ranks agreed to update.
    on_caller = run.group.spans_processes
    norm: float = seat.meet(name, work, None, (grads, weight), id(optimizer), on_caller)
    return norm


def _mark_of(lengths: frozenset[tuple[int, ...]]) -> float:
    """A number that stands for the shards' lengths, for the ranks to compare.

    It is the same on all if each batch's shards are equally long, and 0 if the lengths are unknown.
    """
    if any(len(set(batch)) > 1 for batch in lengths):
        return _UNEVEN
    return float(hash(frozenset(batch[0] for batch in lengths)) % 2**52 + 1) if lengths else 0.0
