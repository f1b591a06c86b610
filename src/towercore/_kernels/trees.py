"""Pickles of release 0.1.0 name this module."""

from towercore._kernels.arrays.trees import _structure_of

__all__ = ["_structure_of"]
