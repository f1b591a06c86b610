"""Whole ONNX files, lowered to one graph operation of a program."""

from towercore.nn.interchange.onnx._loading import load_onnx

__all__ = ["load_onnx"]
