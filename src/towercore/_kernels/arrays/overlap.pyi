# Only other Cython modules use this one.

from typing import Any

def might_overlap(targets: list[Any], sources: list[Any]) -> bool: ...
