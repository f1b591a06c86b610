"""Pickles of release 0.1.0 name this module."""

from towercore._kernels.ops.pack_plan import _restore

__all__ = ["_restore"]
