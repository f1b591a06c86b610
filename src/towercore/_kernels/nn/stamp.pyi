from collections.abc import Iterable
from typing import final

@final
class Stamp:
    def __init__(self, owner: object, watched: Iterable[tuple[object, Iterable[str]]]) -> None: ...
    def holds(self, owner: object) -> bool: ...
