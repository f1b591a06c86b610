from typing import Any, final

from numpy.typing import NDArray

from towercore._kernels.plans import PackInformation
from towercore._kernels.trees import Structure

@final
class Survey:
    @property
    def structure(self) -> Structure: ...
    @property
    def leaves(self) -> list[NDArray[Any]]: ...
    @property
    def layout(self) -> bytes: ...
    @property
    def is_writable(self) -> bool: ...
    def move(
        self, plan: PackInformation, aggregates: list[NDArray[Any]], packing: bool
    ) -> None: ...

def survey(tree: object) -> Survey | None: ...
