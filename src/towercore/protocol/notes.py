"""Adds to an exception, and puts it into words, whatever its class does to prevent that."""

import contextlib


def add_note(error: BaseException, note: str) -> None:
    """Unlike the method, this also works on a frozen dataclass."""
    with contextlib.suppress(Exception):
        vars(error).setdefault("__notes__", []).append(note)


def summary_of(error: BaseException) -> str:
    """The name of its class, and its message if it can be printed."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
