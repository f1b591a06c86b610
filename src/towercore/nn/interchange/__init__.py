"""Imports and exports the models and weights of other frameworks.

None of those frameworks is imported, except that a call of `load_onnx` imports `onnx`.
"""

from towercore.nn.interchange._keras import from_keras
from towercore.nn.interchange._onnx import from_onnx
from towercore.nn.interchange._torch import from_torch, to_torch
from towercore.nn.interchange.onnx import load_onnx

__all__ = ["from_keras", "from_onnx", "from_torch", "load_onnx", "to_torch"]
