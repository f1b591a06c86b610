from collections.abc import Callable
from typing import Any, final

from numpy.typing import NDArray

from towercore._kernels.arrays.layout import Layout
from towercore._kernels.arrays.meaning import Meaning

_Label = str | Callable[[int], str]

@final
class Leaves:
    @property
    def layout(self) -> Layout: ...
    @property
    def tree(self) -> Any: ...
    @property
    def values(self) -> list[Any]: ...
    def array(self, leaf: int) -> NDArray[Any]: ...
    def arrays(self) -> list[Any]: ...
    def name(self, label: _Label, number: int, leaf: int) -> str: ...
    def check_fit(
        self, expected: Layout, label: _Label, number: int = 0, only_dense: bool = False
    ) -> int: ...
    def check_writable(self, label: _Label, number: int = 0) -> int: ...
    def meanings(self) -> dict[int, Meaning]: ...
    def is_at(self, other: Leaves) -> bool: ...

def read(
    tree: object,
    label: _Label,
    number: int = 0,
    like: Layout | None = None,
    error: type[Exception] = ...,
    lenient: bool = False,
    open_sparse: bool = False,
) -> Leaves: ...
def read_list(
    values: list[Any], label: _Label, number: int = 0, like: Layout | None = None
) -> Leaves: ...
