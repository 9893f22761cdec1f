"""The one error that users are meant to see."""


class SetupError(ValueError):
    """A flag, checkpoint or deployment cannot work. The message gives the cause and the remedy."""
