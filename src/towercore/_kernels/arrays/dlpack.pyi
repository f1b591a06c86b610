from typing import Any

from numpy.typing import NDArray

def from_dlpack(value: object) -> NDArray[Any]: ...
