"""Recording which device ran which tower, collective and layer, and when."""

import os
import threading
from time import perf_counter
from typing import Any, NamedTuple, Self

from towercore import _checks
from towercore._kernels.runtime import insistent
from towercore.devices._scope import current_device
from towercore.errors import ContextError

__all__ = ["Trace", "TraceEvent", "trace"]

_KINDS = ("tower", "collective", "layer")
_active: list["Trace"] = []  # The running traces. Callers test this before they read the clock.


class TraceEvent(NamedTuple):
    """One span of a `Trace`. Times are in seconds.

    Attributes
    ----------
    kind : {"tower", "collective", "layer"}
    name : str
        The name of the tower's function, the collective or the layer.
    device : str
    tower : int or None
        It is None outside a tower.
    thread : int
        The operating system's id for the thread.
    start : float
        The time since the trace began.
    duration, waited : float
        `waited` is the part of `duration` spent waiting for other towers.
    """

    kind: str
    name: str
    device: str
    tower: int | None
    thread: int
    start: float
    duration: float
    waited: float


def _record(
    kind: str, name: str, start: float, end: float, waited: float = 0.0, tower: int | None = None
) -> None:
    """Add a span of the calling thread, in `perf_counter` times, to each running trace."""
    device, thread = current_device(), threading.get_native_id()
    for running in tuple(_active):
        if start >= running._origin:
            since = start - running._origin
            running._add(TraceEvent(kind, name, device, tower, thread, since, end - start, waited))


class Trace:
    """What `trace` records. Print it for a table, or `save` it for a timeline.

    The table has a row for each name and tower, with its calls and its time busy and waiting. A
    tower is marked ``straggler`` if it was busy for longer than the others' mean, or waited for
    less, by a fifth of the longest tower's time.
    """

    def __init__(self, max_events: int = 1_000_000) -> None:
        self._max_events = _checks.at_least(max_events, 1, "max_events")
        self._events: list[TraceEvent] = []
        self._dropped = 0
        self._origin = 0.0

    def __enter__(self) -> Self:
        if self in _active:
            raise ContextError("this trace is already running")
        self._origin = self._origin or perf_counter()
        try:
            _active.append(self)
            return self
        except BaseException:
            self.__exit__()
            raise

    @insistent
    def __exit__(self, *exception: object) -> None:
        if self in _active:
            _active.remove(self)

    def _add(self, event: TraceEvent) -> None:
        if len(self._events) < self._max_events:
            self._events.append(event)
        else:
            self._dropped += 1

    @property
    def events(self) -> list[TraceEvent]:
        """The spans in order of their start. One inside a tower's span has that tower's id."""
        events = sorted(self._events, key=lambda event: (event.start, -event.duration))
        enclosing: dict[int, int] = {}  # For each thread, this indexes its latest tower span.
        collective_waits: dict[int, float] = {}
        for index, event in enumerate(events):
            if event.kind == "tower":
                enclosing[event.thread] = index
            elif (at := enclosing.get(event.thread)) is not None:
                span = events[at]
                if event.start < span.start + span.duration:
                    if event.tower is None:
                        events[index] = event._replace(tower=span.tower)
                    collective_waits[at] = collective_waits.get(at, 0.0) + event.waited
        for at, waited in collective_waits.items():
            events[at] = events[at]._replace(waited=max(waited, events[at].waited))
        return events

    def __str__(self) -> str:
        groups: dict[tuple[int, str], dict[tuple[int, str], list[TraceEvent]]] = {}
        for event in self.events:
            group = groups.setdefault((_KINDS.index(event.kind), event.name), {})
            tower = -1 if event.tower is None else event.tower
            group.setdefault((tower, event.device), []).append(event)
        rows = [["kind", "name", "tower", "device", "calls", "busy ms", "waited ms", ""]]
        for kind, name in sorted(groups, key=lambda key: key[0]):
            rows += _rows(_KINDS[kind], name, groups[kind, name])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, "<<><>>><", widths, strict=True))
            for row in rows
        ]
        if self._dropped:
            lines.append(f"{self._dropped} later events were dropped: raise max_events")
        return "\n".join(line.rstrip() for line in lines)

    def __repr__(self) -> str:
        return f"<Trace of {len(self._events)} events>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome trace JSON, which https://ui.perfetto.dev opens."""
        import json

        path = _checks.file_name(path, "path")
        events, pid = self.events, os.getpid()
        tracks = {e.thread: f"tower {e.tower} {e.device}" for e in events if e.kind == "tower"}
        records: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": thread, "args": {"name": name}}
            for thread, name in tracks.items()
        ]
        records += [
            {
                "ph": "X",
                "name": event.name,
                "cat": event.kind,
                "pid": pid,
                "tid": event.thread,
                "ts": event.start * 1e6,
                "dur": event.duration * 1e6,
                "args": {
                    "device": event.device,
                    "tower": event.tower,
                    "waited_us": event.waited * 1e6,
                },
            }
            for event in events
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": records, "displayTimeUnit": "ms"}, file)


def _stragglers(busy: list[float], waited: list[float]) -> list[bool]:
    """Which towers worked longer than the rest, or kept them waiting, as by starting late."""
    count = len(busy)
    # A fifth of the longest tower's time is beyond the usual noise.
    margin = max(b + w for b, w in zip(busy, waited, strict=True)) / 5
    return [
        max(count * b - sum(busy), sum(waited) - count * w) > margin * (count - 1)
        for b, w in zip(busy, waited, strict=True)
    ]


def _rows(kind: str, name: str, group: dict[tuple[int, str], list[TraceEvent]]) -> list[list[str]]:
    """The table's rows for one name. The keys of `group` are a tower, or -1, and a device."""
    keys = sorted(group)
    busy = [sum(event.duration - event.waited for event in group[key]) for key in keys]
    waited = [sum(event.waited for event in group[key]) for key in keys]
    rows = []
    for key, b, w, late in zip(keys, busy, waited, _stragglers(busy, waited), strict=True):
        place = ["-" if key[0] < 0 else str(key[0]), key[1] or "-"]
        numbers = [str(len(group[key])), f"{b * 1e3:.3f}", f"{w * 1e3:.3f}"]
        rows.append([kind, name, *place, *numbers, "straggler" if late and kind == "tower" else ""])
    return rows


def trace(max_events: int = 1_000_000) -> Trace:
    """Record the towers, collectives and layer calls of every thread, inside a ``with`` block.

    It records only this process, so each rank of an MPI job has its own trace. Outside a trace, a
    call only tests that none is running, and reads no clock.

    Parameters
    ----------
    max_events : int
        The number of events to keep, which bounds the memory used. Later events are only counted.

    Examples
    --------
    >>> with tc.MirroredStrategy(2) as strategy, tc.trace() as t:
    ...     _ = strategy.for_each_tower(lambda: None)
    >>> sorted(event.tower for event in t.events if event.kind == "tower")
    [0, 1]
    """
    return Trace(max_events)
