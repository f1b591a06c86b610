from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar
from typing import Any, Self, TypeVar, final

from towercore._kernels.exchange.failures import Record
from towercore._kernels.runtime.sync import Event
from towercore._kernels.runtime.threads import Placement

BUFFER_BYTES: int
current: ContextVar[Any]
running: ContextVar[tuple[Any, Run] | None]
_T = TypeVar("_T")
_Assignments = list[tuple[object, str, object]]
_Work = Callable[[Any, list[Any], Any], list[Any]]

def area_bytes(buffer_bytes: int) -> int: ...
def board_bytes(hosts: list[int]) -> int: ...
def clear_area(address: int, buffer_bytes: int, further_bytes: int = 0) -> bool: ...

class Released(BaseException): ...

@final
class Link:
    numbers: list[int]
    records: list[Record]
    call: str
    broken: str | None
    timeout: float | None
    lock: AbstractContextManager[object]
    attendant: Any
    num_hosts: int
    num_agreements: int
    max_threads: int
    owner: int
    delegate: int
    is_crowded: bool
    has_ended: bool
    def __init__(self, transport: object, rank: int, numbers: list[int]) -> None: ...
    def attach(
        self, hosts: list[int], areas: list[int] | None, buffer_bytes: int, board: int
    ) -> None: ...
    def note_batch(self, outline: object) -> None: ...
    def forget_thread(self) -> None: ...
    def stop(self, cause: str | BaseException) -> int: ...
    def keep_watch(self, waited: float) -> int: ...
    def leave(self, reason: str) -> bool: ...

class Collective:
    name: str

class AllGather(Collective): ...
class AllReduce(Collective): ...
class AllToAll(Collective): ...
class Broadcast(Collective): ...
class ReduceScatter(Collective): ...
class Scan(Collective): ...
class Shift(Collective): ...

def collective_of(kind: type[Collective], where: str, options: tuple[Any, ...]) -> Collective: ...
def bring(towers: object, kind: type[Collective], options: tuple[Any, ...], *trees: Any) -> Any: ...
def all_objects(group: Roster, values: list[Any], option: None) -> list[Any]: ...
def barrier(group: Roster, payloads: list[Any], option: None) -> list[Any]: ...
def read_request(group: Roster, index: int, block: object, *options: object) -> object: ...
def exchange_halo(group: Roster, requests: list[Any], last: bool) -> list[Any]: ...

class Roster:
    link: Link | None
    placements: list[Placement | None]
    packer: Any
    timeout: float | None
    traces: list[Any]
    record: Callable[[str, float, float, int | None], None]
    size: int
    first: int
    ranks: list[int]
    amounts: list[float]
    def __init__(
        self, link: Link | None, counts: list[int], placements: list[Any], packer: object, noun: str
    ) -> None: ...
    def guard(self, call: str, timeout: object = None) -> AbstractContextManager[None, None]: ...
    def unbroken(self, *, after_last: bool = False) -> AbstractContextManager[None, None]: ...
    def name_call(self, call: str) -> None: ...
    def compare_batches(self, outlines: list[Any]) -> None: ...
    def agree(self, digest: int = 0, amount: float = 0, *, last: bool = False) -> bool: ...
    def commit(self, assignments: _Assignments, digest: int = 0, *, last: bool = False) -> bool: ...
    def all_values(
        self, values: list[Any], last: bool = False, is_tree: bool = False
    ) -> list[Any]: ...
    def run(
        self,
        collective: Collective,
        trees: list[Any],
        weights: object = None,
        outs: list[Any] | None = None,
        placements: list[Any] | None = None,
        last: bool = False,
    ) -> list[Any]: ...
    def move(
        self,
        routes: Iterable[tuple[Any, Any, int]],
        to_all: bool = False,
        balance: int = 0,
        *,
        may_overlap: bool = False,
        last: bool = False,
    ) -> bool: ...
    def call(self, kind: type[Collective], options: tuple[Any, ...], *arguments: Any) -> Any: ...

@final
class Meeting:
    group: Any

@final
class Seat:
    tower: Tower
    meeting: Meeting
    index: int
    def is_mine(self) -> bool: ...
    def meet(
        self,
        name: str,
        work: _Work,
        option: object,
        payload: object,
        identity: object = None,
        on_caller: bool = False,
    ) -> Any: ...

@final
class Status:
    has_failed: bool
    is_abandoned: bool
    def unless_abandoned(self, action: Callable[..., _T], *args: Any) -> _T: ...

@final
class Tower:
    run: Run
    local: int
    seat: Seat
    def seat_at(self, meeting: Meeting, index: int) -> Seat: ...
    def note_progress(self) -> None: ...
    def position(self) -> tuple[Seat | None, int, dict[Seat, int]]: ...

@final
class Run:
    strategy: Any
    group: Any
    courier: Any
    splits: Any
    towers: list[Tower]
    meetings: list[Meeting]
    results: list[Any]
    differs: dict[Any, bool] | None
    lengths: frozenset[tuple[int, ...]]
    status: Status
    error: BaseException | None
    outer: Context
    def __init__(
        self, strategy: object, group: Roster, lengths: object, event: Event, *options: object
    ) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def new_meeting(self, group: Roster) -> Meeting: ...
    def execute(self, function: object, *arguments: object) -> None: ...
    def commit(self, assignments: _Assignments, digest: int) -> bool: ...
    def abandon(self) -> list[int]: ...
