"""Towers and collectives over MPI.

MPI only moves bytes. ``MPI_Allreduce`` is never used, because its order of addition varies.
towercore's kernel adds in the order of the ranks, so the bits do not depend on which share a host.
"""
