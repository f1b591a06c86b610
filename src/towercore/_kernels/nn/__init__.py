"""The kernels of layers, cells and optimizers."""
