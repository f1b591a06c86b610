"""Starts a job of MPI ranks from a running program, and brings back their results."""
