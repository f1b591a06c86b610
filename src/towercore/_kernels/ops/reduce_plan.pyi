from collections.abc import Callable
from typing import final

from towercore._kernels.arrays.layout import Layout

OPS: tuple[str, ...]

@final
class ReducePlan:
    @property
    def common(self) -> Layout: ...
    @property
    def result(self) -> Layout: ...
    @property
    def first_stage(self) -> Layout: ...
    @property
    def sparse(self) -> list[int]: ...

def reduce_plan(
    op: int,
    layouts: list[Layout],
    counted: tuple[bool, ...] | None,
    name: Callable[[int, int], str],
    mismatch: type[Exception],
) -> ReducePlan: ...
