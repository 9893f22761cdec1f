import functools

import pytest

from tests.models.v41 import oracle


@pytest.fixture(scope="session")
def golden(tmp_path_factory):
    """Gives the folder of one of the oracle's checkpoints."""

    @functools.cache
    def write(name):
        oracle.write(name, folder := tmp_path_factory.mktemp(name))
        return folder

    return write
