"""Adds a note to any exception, or describes it, even if its class makes that fail."""

import contextlib


def add_note(error: BaseException, note: str) -> None:
    """Add a note as `error.add_note` does, but also if the exception is a frozen dataclass."""
    with contextlib.suppress(Exception):
        vars(error).setdefault("__notes__", []).append(note)


def summary_of(error: BaseException) -> str:
    """The name of its class, and its message if it can be printed."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
