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

_MAX_NAMED = 4  # differences in one message
_REMEDY = (
    "Every rank must make the same calls of assign and load, and set the same options; and apply "
    "belongs inside the towers. To give all ranks one rank's values, pass them through "
    "tc.mpi.broadcast and assign them on every rank."
)


class _Listing(NamedTuple):
    """What one rank has that the others may not."""

    births: Births
    changed: list[int]  # the numbers of matched variables
    parameters: dict[str, int | None]  # the number of each that an update reads, by path
    optimizers: dict[int, bool]  # by number, whether the moments have changed
    updater: int | None  # the number of the optimizer that is about to update


class _Reading(NamedTuple):
    """One rank's checksum of a variable, and what it has done with it."""

    value: int
    is_new: bool
    is_assigned: bool


class _Findings(NamedTuple):
    """The outcome of comparing the ranks, which is the same on all."""

    matched: list[Variable]  # those that get a number
    adopting: list[Variable]  # the new ones that take rank 0's values
    equal: list[Variable]
    unequal: list[Variable]
    optimizers: list[tuple[Trainer, bool]]  # those that all have, and whether their moments agree
    differences: list[str]
    is_ambiguous: bool


class Mirror:
    """What one strategy's ranks keep the same. Matched objects have the same number on all ranks.

    Its checks are steps of a guarded call on `ranks`, in which each rank is one tower.
    """

    def __init__(self, ranks: Group, progress: Progress) -> None:
        self._ranks, self._progress = ranks, progress
        self._numbering = itertools.count()
        self._since: int | None = None  # the serial of the first variable that is new
        self._numbers: weakref.WeakKeyDictionary[Variable, int] = weakref.WeakKeyDictionary()
        self._variables: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()
        self._unmatched: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()
        self._changed: dict[int, int] = {}  # the version that each is given, by number
        self._optimizers: weakref.WeakValueDictionary[int, Trainer] = weakref.WeakValueDictionary()
        self._agreed_versions: dict[int, int] = {}  # of the optimizers' moments
        _variable.watchers.append(self._note_change)

    def close(self) -> None:
        if self._note_change in _variable.watchers:
            _variable.watchers.remove(self._note_change)

    def _note_change(self, variable: Variable, version: int) -> None:
        if (number := self._numbers.get(variable)) is not None:
            self._changed[number] = version

    def note_update(self, assignments: list[Assignment]) -> None:
        """All ranks have made these assignments, from the same state and the same gradients."""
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

        Before an update, the optimizer and its parameters are matched by their part in it. The
        amounts that the ranks bring are returned.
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
        findings = self._compare(stop, optimizer, variables)
        if findings.is_ambiguous or findings.differences:
            del findings
            gc.collect()  # or what was discarded would still count on some ranks
            findings = self._compare(stop, optimizer, variables)
        self._settle(stop, findings)
        if differences := findings.differences:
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
    ) -> _Findings:
        """Two exchanges: of what each rank has, and then of the values of what all have."""
        new, known = self._new_variables(stop), dict(self._optimizers)
        claimed = set(variables.values())
        candidates = Candidates.of(
            (each for each in new.values() if each not in claimed),
            (each for each in self._unmatched.values() if each not in claimed),
        )
        listing = _Listing(
            candidates.births(),
            list(self._changed_variables()),
            {path: self._numbers.get(v) for path, v in variables.items()},
            {number: self._has_changed(number, each) for number, each in known.items()},
            self._number_of(updater),
        )
        listings: list[_Listing] = self._ranks.all_values([listing])

        paths = [p for p in listings[0].parameters if all(p in x.parameters for x in listings)]
        matched, is_ambiguous = match(candidates, [each.births for each in listings])
        for path in paths:
            numbers = {each.parameters[path] for each in listings}
            if len(numbers) > 1 or None in numbers:
                matched.append(variables[path])
        changed = sorted({number for each in listings for number in each.changed})
        rematched, are_new = set(matched), set(new.values())
        older = (self._variables.get(number) for number in changed)
        compared = [*matched, *(None if v in rematched else v for v in older)]
        readings = [
            None if v is None else _Reading(checksum(v._state.array), v in are_new, v.version > 0)
            for v in compared
        ]
        optimizers = _common_optimizers(known, updater, listings)
        settings = self._settings(optimizers, {p: variables[p].trainable for p in paths})
        by_rank = self._ranks.all_values([(readings, settings)])

        findings = _Findings(matched, [], [], [], [], [], is_ambiguous)
        self._judge_settings([settings for _, settings in by_rank], optimizers, findings)
        columns = zip(*(readings for readings, _ in by_rank), strict=True)
        for variable, column in zip(compared, columns, strict=True):
            if variable is not None:
                self._judge_variable(variable, column, findings)
        return findings

    def _settings(
        self, optimizers: list[tuple[Trainer, bool]], trainable: dict[str, bool]
    ) -> dict[Any, Any]:
        """All that is compared but the variables' values, by what a message calls it."""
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
        findings: _Findings,
    ) -> None:
        def note(name: str, values: list[Any], shows_values: bool = True) -> bool:
            if difference := self._difference(name, values, shows_values):
                findings.differences.append(difference)
            return not difference

        for name in by_rank[0]:
            if isinstance(name, str):
                note(name, [settings[name] for settings in by_rank])
        for position, (optimizer, _) in enumerate(optimizers):
            options, moments = zip(*(settings[position] for settings in by_rank), strict=True)
            for name in options[0]:
                note(f"the optimizer's {name}", [each.get(name) for each in options])
            findings.optimizers.append(
                (optimizer, note("the optimizer's state", [*moments], False))
            )

    def _judge_variable(
        self, variable: Variable, column: tuple[_Reading | None, ...], findings: _Findings
    ) -> None:
        """A variable that some rank has dropped is no longer compared."""
        readings = [reading for reading in column if reading is not None]
        name = f"the variable {variable.name!r}" if variable.name else repr(variable)
        values = [reading.value for reading in readings]
        difference = len(readings) == len(column) and self._difference(name, values, False)
        # Rank 0's first value must not silently replace what another rank has assigned or loaded.
        is_lost = not readings[0].is_assigned and any(each.is_assigned for each in readings)
        if not difference:
            findings.equal.append(variable)
        elif self._since is None or (all(each.is_new for each in readings) and not is_lost):
            findings.adopting.append(variable)
        else:
            findings.unequal.append(variable)
            findings.differences.append(difference)

    def _difference(self, name: str, values: list[Any], shows_values: bool) -> str | None:
        odd = next((rank for rank, value in enumerate(values) if value != values[0]), None)
        if odd is None:
            return None
        if shows_values:
            return f"{name} is {values[0]} on rank 0, but {values[odd]} on rank {odd}"
        return f"{name} differs between rank 0 and rank {odd}"

    def _settle(self, stop: int, findings: _Findings) -> None:
        """Give new variables rank 0's values."""
        ranks, adopting = self._ranks, findings.adopting
        sent = [variable._state.array for variable in adopting if ranks.first == 0]
        arrays = ranks.all_values(sent) if adopting else []
        ranks.commit([v._assignment(copy(a)) for v, a in zip(adopting, arrays, strict=True)])
        with ranks.unbroken():
            self._note_findings(stop, findings)

    def _note_findings(self, stop: int, findings: _Findings) -> None:
        """Record what has been matched. What differs stays changed, and so is refused again."""
        for variable in findings.matched:
            self._variables.pop(self._numbers.get(variable, -1), None)
            self._numbers[variable] = number = next(self._numbering)
            self._variables[number] = variable
        for serial, variable in [*self._unmatched.items(), *self._new_variables(stop).items()]:
            if variable in self._numbers:
                self._unmatched.pop(serial, None)
            else:
                self._unmatched[serial] = variable
        self._note_equal([*findings.equal, *findings.adopting])
        for variable in findings.unequal:
            self._changed[self._numbers[variable]] = variable.version
        self._optimizers.clear()
        self._agreed_versions.clear()
        for optimizer, is_agreed in findings.optimizers:
            self._optimizers[number := next(self._numbering)] = optimizer
            self._agreed_versions[number] = optimizer._version if is_agreed else -1
        self._since = stop + 1

    def _note_equal(self, variables: list[Variable]) -> None:
        """One that another thread is about to assign stays changed."""
        for variable in variables:
            number = self._numbers.get(variable, -1)
            if self._changed.get(number, 0) <= variable.version:
                self._changed.pop(number, None)


def _moments_of(optimizer: Trainer) -> int:
    moments = sorted(optimizer._moments_by_path().items())
    return digest_of(repr([(path, n, *map(checksum, arrays)) for path, (n, arrays) in moments]))


def _common_optimizers(
    known: dict[int, Trainer], updater: Trainer | None, listings: list[_Listing]
) -> list[tuple[Trainer, bool]]:
    """This rank's optimizers that all ranks have, and whether any has changed their moments."""
    updaters = {each.updater for each in listings}
    is_rematched = updater is not None and (len(updaters) > 1 or None in updaters)
    common = [
        (known[number], any(each.optimizers[number] for each in listings))
        for number in listings[0].optimizers
        if all(number in each.optimizers for each in listings)
        and not (is_rematched and number in updaters)
    ]
    return [*common, (updater, True)] if is_rematched and updater is not None else common
