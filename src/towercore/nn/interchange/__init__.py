"""Recurrent weights to and from other frameworks, as NumPy arrays. No framework is imported."""

from towercore.nn.interchange._keras import from_keras
from towercore.nn.interchange._onnx import from_onnx
from towercore.nn.interchange._torch import from_torch, to_torch

__all__ = ["from_keras", "from_onnx", "from_torch", "to_torch"]
