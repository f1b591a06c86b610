"""Handles what plain arrays lack: masks, labels, units, Python's numbers and records."""
