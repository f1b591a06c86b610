"""What the schedules need of the way in which bytes reach other processes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
VOTE_TAG = 2


class Record(NamedTuple):
    """What a rank brings to an agreement. The caller gives meaning to `digest` and `amount`."""

    state: int
    call: int
    digest: int
    amount: float
    batches: int  # the digest of the global batches in the call's arguments, or 0


class Transport(Protocol):
    """All ranks make the same calls in the same order, but for `send` and `receive`."""

    rank: int
    size: int
    scratch: Bytes  # memory that a schedule may use and replace

    def turn(self, timeout: float | None) -> AbstractContextManager[None]:
        """Take the transport. The other methods are used only inside this."""

    def agree(
        self,
        call: str,
        digest: int = 0,
        amount: float = 0,
        describe: Callable[[], list[str]] | None = None,
    ) -> list[Record]:
        """Every rank's record. Raises on all if one has failed, or makes another call."""

    def preparing(self, call: str) -> AbstractContextManager[None]:
        """Local work before ``agree(call)``. If it fails, so does that agreement, on all ranks."""

    def commit(self, call: str, assignments: list[tuple[object, str, object]]) -> None:
        """Agree, and make the assignments. A rank that cannot tell if the others have stops."""

    def fail(self, error: BaseException) -> None:
        """Have the other ranks raise `error` from their next agreement."""

    def gather(self, call: str, value: Any) -> list[Any]:
        """Every rank's Python value."""

    def transfer(self) -> AbstractContextManager[None]:
        """Steps that other ranks count on. A rank that alone stops midway stops for good."""

    def send(self, data: Bytes, peer: int, tag: int) -> Any:
        """Start a message, and return a request for `wait`."""

    def receive(self, data: Bytes, peer: int, tag: int) -> Any:
        """Expect a message, and return a request for `wait`."""

    def wait(self, requests: list[Any]) -> None:
        """Return once the messages have gone or come, or raise at the timeout."""

    def completes(self, requests: list[Any], seconds: float) -> bool:
        """Whether the messages go or come within that time."""
