"""A model as a list of operations: how the list is built, and how it is run both ways.

Layers append `_operations` to a `_builder`, and the `_forms` of their states. A `_program` is the
finished list, with a `_schedule` that cuts it by device. A `_sweep` is one call of it.
"""
