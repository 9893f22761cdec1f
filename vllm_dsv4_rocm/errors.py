"""Errors as users see them."""

import signal


class SetupError(ValueError):
    """A flag, checkpoint or deployment cannot work. The message gives the cause and the remedy."""


def one_line(error: BaseException) -> str:
    """Another library's error, short enough for a table."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1][:200]}"


def ending(status: int | None) -> str:
    """How a process ended, from its exit code, which is negative after a signal."""
    names = {-number: number.name for number in signal.Signals}
    return names.get(status or 0, f"status {status}")
