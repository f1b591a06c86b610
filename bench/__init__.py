"""Benchmarks of towercore beside its peers. See ``python -m bench --help``."""
