from typing import Any, final

from numpy.typing import NDArray

from towercore._kernels.arrays.trees import Structure
from towercore._kernels.ops.plans import PackInformation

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
