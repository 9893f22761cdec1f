import itertools

import pytest

from tests.models.test_construction import _one_rank, classes, configure, load  # noqa: F401
from tests.models.weights.common import SPECULATION, folder_with


@pytest.fixture
def loaded(classes, tmp_path):  # noqa: F811
    """Gives our "target", "mtp" or "dspark" model after a first load, and its engine's config."""
    numbers = itertools.count()

    def make(role, content, tensors, **options):
        folder = folder_with(tmp_path / str(next(numbers)), content)
        speculation = SPECULATION[role] and dict(SPECULATION[role])
        config = configure(folder, **{"speculative_config": speculation} | options)
        return load(classes[role], config, tensors), config

    return make
