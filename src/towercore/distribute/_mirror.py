"""The one check that ranks have the same variables, step and optimizers.

It runs before the towers start and before each update. Usually it is one agreement, on a digest of
what has changed since the last check. An update that all ranks make together counts as no change.
Only if there are new variables, or the digests differ, do the ranks exchange lists.
"""

import gc
import itertools
import weakref
from typing import Any, NamedTuple

from towercore._kernels.arrays import copy, digest_of
from towercore.distribute import _variable
from towercore.distribute._digests import checksum
from towercore.distribute._group import Group
from towercore.distribute._matching import Births, Candidates, match
from towercore.distribute._random import Progress
from towercore.distribute._updates import Assignment, Trainer
from towercore.distribute._variable import Variable
from towercore.errors import TowerMismatchError

_MAX_NAMED = 4  # the most differences that one error message lists
_REMEDY = (
    "Every rank must make the same calls of assign and load, and set the same options; and apply "
    "belongs inside the towers. To give all ranks one rank's values, pass them through "
    "tc.mpi.broadcast and assign them on every rank."
)


class _Inventory(NamedTuple):
    """What one rank tells the others of its variables and optimizers, so as to match them."""

    births: Births
    changed: list[int]  # the numbers of matched variables
    parameters: dict[str, int | None]  # the number of each that an update reads, by path
    optimizers: dict[int, bool]  # by number, whether the moments have changed
    updater: int | None  # the number of the optimizer that is about to update


class _Checksum(NamedTuple):
    """One rank's checksum of a variable, and whether it is new there or has been assigned to."""

    value: int
    is_new: bool
    is_assigned: bool


class _Comparison(NamedTuple):
    """The outcome of comparing the ranks, which is the same on all."""

    matched: list[Variable]  # those that all ranks turn out to have, and that now get a number
    adopting: list[Variable]  # the new ones that take rank 0's values
    equal: list[Variable]
    unequal: list[Variable]
    optimizers: list[tuple[Trainer, bool]]  # those that all have, and whether their moments agree
    differences: list[str]
    is_ambiguous: bool  # whether the ranks have made different numbers of like variables


class Mirror:
    """Keeps the variables, the step and the optimizers of one strategy the same on all its ranks.

    A variable or an optimizer that all ranks have is matched: it gets the same number on each. In
    the group `ranks`, each rank is one tower. All ranks call `check` together, inside a guard.
    """

    def __init__(self, ranks: Group, progress: Progress) -> None:
        self._ranks, self._progress = ranks, progress
        self._numbering = itertools.count()
        self._since: int | None = None  # the serial of the first variable that is new
        self._numbers: weakref.WeakKeyDictionary[Variable, int] = weakref.WeakKeyDictionary()
        self._variables: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()
        self._unmatched: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()
        self._changed: dict[int, int] = {}  # by number, the version of the last assignment
        self._optimizers: weakref.WeakValueDictionary[int, Trainer] = weakref.WeakValueDictionary()
        self._agreed_versions: dict[int, int] = {}  # by number, when the moments last agreed
        _variable.watchers.append(self._note_change)

    def close(self) -> None:
        if self._note_change in _variable.watchers:
            _variable.watchers.remove(self._note_change)

    def _note_change(self, variable: Variable, version: int) -> None:
        if (number := self._numbers.get(variable)) is not None:
            self._changed[number] = version

    def note_update(self, assignments: list[Assignment]) -> None:
        """Count an update as no change, since all ranks made it from the same gradients."""
        for target, name, value in assignments:
            if isinstance(target, Variable):
                self._changed.pop(self._numbers.get(target, -1), None)
            elif name == "_version" and (number := self._number_of(target)) is not None:
                self._agreed_versions[number] = value  # type: ignore[assignment]

    def check(
        self,
        optimizer: Trainer | None = None,
        parameters: dict[str, Any] | None = None,
        amount: float = 0,
    ) -> set[float]:
        """Give new variables rank 0's values, and raise on all ranks if anything else differs.

        Before an update, the ranks' optimizers are taken to be the same one, and so are their
        parameters of the same path. `amount` travels with the agreement, and the set of all ranks'
        amounts is returned.
        """
        stop = next(_variable.serials)
        variables = {path: each.variable for path, each in (parameters or {}).items()}
        changed, optimizers = self._changed_variables(), dict(self._optimizers)
        digest, is_all_matched = self._digest(stop, changed, optimizers, optimizer, variables)
        are_equal = self._ranks.agree(digest, amount)
        amounts = set(self._ranks.amounts)
        if are_equal and is_all_matched:
            self._note_equal(list(changed.values()))
            for number, each in optimizers.items():
                self._agreed_versions[number] = each._version
            self._since = stop + 1
            return amounts
        del changed, optimizers
        comparison = self._compare(stop, optimizer, variables)
        if comparison.is_ambiguous or comparison.differences:
            del comparison
            gc.collect()  # A discarded model in a reference cycle may live on in only some ranks.
            comparison = self._compare(stop, optimizer, variables)
        self._settle(stop, comparison)
        if differences := comparison.differences:
            more = len(differences) - _MAX_NAMED
            listed = "\n  ".join(differences[:_MAX_NAMED] + [f"and {more} more"] * (more > 0))
            raise TowerMismatchError(
                f"the ranks no longer have the same model:\n  {listed}\n{_REMEDY}"
            )
        return amounts

    def _new_variables(self, stop: int) -> dict[int, Variable]:
        alive = _variable.alive
        serials = sorted(alive.copy()) if self._since is None else range(self._since, stop)
        return {s: each for s in serials if s < stop and (each := alive.get(s)) is not None}

    def _changed_variables(self) -> dict[int, Variable]:
        found = {}
        for number in sorted(self._changed.copy()):
            if (variable := self._variables.get(number)) is None:
                del self._changed[number]
            else:
                found[number] = variable
        return found

    def _number_of(self, optimizer: object) -> int | None:
        return next((n for n, each in self._optimizers.items() if each is optimizer), None)

    def _has_changed(self, number: int, optimizer: Trainer) -> bool:
        return optimizer._version != self._agreed_versions.get(number)

    def _digest(
        self,
        stop: int,
        changed: dict[int, Variable],
        optimizers: dict[int, Trainer],
        updater: Trainer | None,
        variables: dict[str, Variable],
    ) -> tuple[int, bool]:
        """A digest of all that may differ, and whether all of that has been matched."""
        parameters = [(self._numbers.get(v, -1), v.trainable) for _, v in sorted(variables.items())]
        own = [number for number, each in optimizers.items() if each is updater]
        is_all_matched = not (
            (self._since != stop and self._new_variables(stop))
            or any(number < 0 for number, _ in parameters)
            or (updater is not None and not own)
        )
        streams = self._progress.streams
        state = (
            (is_all_matched, streams.seed, streams.step, own, hash(tuple(parameters))),
            [(number, checksum(variable._state.array)) for number, variable in changed.items()],
            [
                (number, each._options(), self._has_changed(number, each) and _moments_of(each))
                for number, each in optimizers.items()
            ],
        )
        return digest_of(repr(state)), is_all_matched

    def _compare(
        self, stop: int, updater: Trainer | None, variables: dict[str, Variable]
    ) -> _Comparison:
        """Exchange what each rank has, and then the checksums of what all of them have."""
        new, known = self._new_variables(stop), dict(self._optimizers)
        claimed = set(variables.values())
        candidates = Candidates.of(
            (each for each in new.values() if each not in claimed),
            (each for each in self._unmatched.values() if each not in claimed),
        )
        inventory = _Inventory(
            candidates.births(),
            list(self._changed_variables()),
            {path: self._numbers.get(v) for path, v in variables.items()},
            {number: self._has_changed(number, each) for number, each in known.items()},
            self._number_of(updater),
        )
        inventories: list[_Inventory] = self._ranks.all_values([inventory])

        paths = [
            p for p in inventories[0].parameters if all(p in x.parameters for x in inventories)
        ]
        matched, is_ambiguous = match(candidates, [each.births for each in inventories])
        for path in paths:
            numbers = {each.parameters[path] for each in inventories}
            if len(numbers) > 1 or None in numbers:
                matched.append(variables[path])
        changed = sorted({number for each in inventories for number in each.changed})
        rematched, are_new = set(matched), set(new.values())
        older = (self._variables.get(number) for number in changed)
        compared = [*matched, *(None if v in rematched else v for v in older)]
        checksums = [
            None if v is None else _Checksum(checksum(v._state.array), v in are_new, v.version > 0)
            for v in compared
        ]
        optimizers = _common_optimizers(known, updater, inventories)
        settings = self._settings(optimizers, {p: variables[p].trainable for p in paths})
        by_rank = self._ranks.all_values([(checksums, settings)])

        comparison = _Comparison(matched, [], [], [], [], [], is_ambiguous)
        self._judge_settings([settings for _, settings in by_rank], optimizers, comparison)
        columns = zip(*(checksums for checksums, _ in by_rank), strict=True)
        for variable, column in zip(compared, columns, strict=True):
            if variable is not None:
                self._judge_variable(variable, column, comparison)
        return comparison

    def _settings(
        self, optimizers: list[tuple[Trainer, bool]], trainable: dict[str, bool]
    ) -> dict[Any, Any]:
        """Everything that is compared, other than the variables' values.

        A key is the name that an error message uses, or else an optimizer's position.
        """
        streams = self._progress.streams
        settings: dict[Any, Any] = {"the strategy's seed": streams.seed}
        settings["the strategy's step"] = streams.step
        settings |= {
            f"trainable, of the variable {path!r},": own for path, own in trainable.items()
        }
        for position, (optimizer, has_changed) in enumerate(optimizers):
            settings[position] = optimizer._options(), has_changed and _moments_of(optimizer)
        return settings

    def _judge_settings(
        self,
        by_rank: list[dict[Any, Any]],
        optimizers: list[tuple[Trainer, bool]],
        comparison: _Comparison,
    ) -> None:
        def note(name: str, values: list[Any], shows_values: bool = True) -> bool:
            if difference := self._difference(name, values, shows_values):
                comparison.differences.append(difference)
            return not difference

        for name in by_rank[0]:
            if isinstance(name, str):
                note(name, [settings[name] for settings in by_rank])
        for position, (optimizer, _) in enumerate(optimizers):
            options, moments = zip(*(settings[position] for settings in by_rank), strict=True)
            for name in options[0]:
                note(f"the optimizer's {name}", [each.get(name) for each in options])
            comparison.optimizers.append(
                (optimizer, note("the optimizer's state", [*moments], False))
            )

    def _judge_variable(
        self, variable: Variable, column: tuple[_Checksum | None, ...], comparison: _Comparison
    ) -> None:
        """Compare the ranks' checksums of one variable, unless some rank has dropped it."""
        checksums = [each for each in column if each is not None]
        name = f"the variable {variable.name!r}" if variable.name else repr(variable)
        values = [each.value for each in checksums]
        difference = len(checksums) == len(column) and self._difference(name, values, False)
        # Rank 0's first value must not silently replace what another rank has assigned or loaded.
        is_lost = not checksums[0].is_assigned and any(each.is_assigned for each in checksums)
        if not difference:
            comparison.equal.append(variable)
        elif self._since is None or (all(each.is_new for each in checksums) and not is_lost):
            comparison.adopting.append(variable)
        else:
            comparison.unequal.append(variable)
            comparison.differences.append(difference)

    def _difference(self, name: str, values: list[Any], shows_values: bool) -> str | None:
        odd = next((rank for rank, value in enumerate(values) if value != values[0]), None)
        if odd is None:
            return None
        if shows_values:
            return f"{name} is {values[0]} on rank 0, but {values[odd]} on rank {odd}"
        return f"{name} differs between rank 0 and rank {odd}"

    def _settle(self, stop: int, comparison: _Comparison) -> None:
        """Give new variables rank 0's values, and record the outcome of the comparison."""
        ranks, adopting = self._ranks, comparison.adopting
        sent = [variable._state.array for variable in adopting if ranks.first == 0]
        arrays = ranks.all_values(sent) if adopting else []
        ranks.commit([v._assignment(copy(a)) for v, a in zip(adopting, arrays, strict=True)])
        with ranks.unbroken():
            self._note_comparison(stop, comparison)

    def _note_comparison(self, stop: int, comparison: _Comparison) -> None:
        """Record what has been matched. What differs stays changed, and so is refused again."""
        for variable in comparison.matched:
            self._variables.pop(self._numbers.get(variable, -1), None)
            self._numbers[variable] = number = next(self._numbering)
            self._variables[number] = variable
        for serial, variable in [*self._unmatched.items(), *self._new_variables(stop).items()]:
            if variable in self._numbers:
                self._unmatched.pop(serial, None)
            else:
                self._unmatched[serial] = variable
        self._note_equal([*comparison.equal, *comparison.adopting])
        for variable in comparison.unequal:
            self._changed[self._numbers[variable]] = variable.version
        self._optimizers.clear()
        self._agreed_versions.clear()
        for optimizer, is_agreed in comparison.optimizers:
            self._optimizers[number := next(self._numbering)] = optimizer
            self._agreed_versions[number] = optimizer._version if is_agreed else -1
        self._since = stop + 1

    def _note_equal(self, variables: list[Variable]) -> None:
        """Mark variables as unchanged, except any that another thread is about to assign to."""
        for variable in variables:
            number = self._numbers.get(variable, -1)
            if self._changed.get(number, 0) <= variable.version:
                self._changed.pop(number, None)


def _moments_of(optimizer: Trainer) -> int:
    moments = sorted(optimizer._moments_by_path().items())
    return digest_of(repr([(path, n, *map(checksum, arrays)) for path, (n, arrays) in moments]))


def _common_optimizers(
    known: dict[int, Trainer], updater: Trainer | None, inventories: list[_Inventory]
) -> list[tuple[Trainer, bool]]:
    """This rank's optimizers that all ranks have, and whether any has changed their moments."""
    updaters = {each.updater for each in inventories}
    is_rematched = updater is not None and (len(updaters) > 1 or None in updaters)
    common = [
        (known[number], any(each.optimizers[number] for each in inventories))
        for number in inventories[0].optimizers
        if all(number in each.optimizers for each in inventories)
        and not (is_rematched and number in updaters)
    ]
    return [*common, (updater, True)] if is_rematched and updater is not None else common
