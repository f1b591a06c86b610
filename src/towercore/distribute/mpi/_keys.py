"""Spells equal keys alike, since ranks compare trees by their text."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np


def plain_key(key: Any) -> Any:
    """The built-in value that equals `key`, such as "w" for ``np.str_("w")``, or else `key`."""
    if isinstance(key, str):
        return str.__str__(key)  # `str` would give an enum's name
    if isinstance(key, Integral):
        return int(key)
    if isinstance(key, float | np.float32 | np.float16):
        return int(key) if float(key).is_integer() else float(key)
    return tuple(map(plain_key, key)) if isinstance(key, tuple) else key


def with_plain_keys(tree: Any) -> Any:
    """An equal tree, whose leaves are in the same order."""
    if isinstance(tree, Mapping):
        return {plain_key(key): with_plain_keys(part) for key, part in tree.items()}
    if isinstance(tree, list):
        return list(map(with_plain_keys, tree))
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(map(with_plain_keys, tree))
    return tree
