"""Which parameters of a test CI has time for. `make test-full` runs the others."""

import pytest

CI_GPU = "gfx942"
"""An MI300X, the card of most users."""


def full_unless(is_in_ci):
    return [] if is_in_ci else [pytest.mark.full]
