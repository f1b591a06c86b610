"""Pickles of release 0.1.0 name this module."""

from towercore._kernels.arrays.sparse import IndexedSlices

__all__ = ["IndexedSlices"]
