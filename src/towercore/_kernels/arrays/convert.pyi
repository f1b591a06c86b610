from typing import Any

from numpy.typing import NDArray

def as_array(value: object, name: str) -> NDArray[Any]: ...
