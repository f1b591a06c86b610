"""Threads, meetings and the C API's capsule."""
