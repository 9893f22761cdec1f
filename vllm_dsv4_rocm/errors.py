"""Errors as users see them."""


class SetupError(ValueError):
    """A flag, checkpoint or deployment cannot work. The message gives the cause and the remedy."""


def one_line(error: BaseException) -> str:
    """Another library's error, short enough for a table."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1][:200]}"
