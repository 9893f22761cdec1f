"""The two ways in which emulation stops."""


class Fault(Exception):
    """The kernel did what a GPU would not forgive."""


class Unsupported(NotImplementedError):
    """The kernel uses something that the emulator does not model."""
