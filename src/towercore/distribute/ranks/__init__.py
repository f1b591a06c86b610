"""Agreement and schedules between processes, over any transport."""
