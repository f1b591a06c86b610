"""Copies of arrays."""

from towercore._kernels.arrays.convert import copy, copy_into

__all__ = ["copy", "copy_into"]
