"""Make a launcher's unwritten outputs and scratch visible."""

import torch


def poisoned(launcher):
    """Run with every new tensor full of NaN or of the largest integer."""

    def run(*args):
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return launcher(*args)
        finally:
            torch.use_deterministic_algorithms(False)

    return run
