import functools
import hashlib
import json

import pytest

from vllm_dsv4_rocm.checkpoint import tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny checkpoint, for the arguments of `tiny.config`."""

    @functools.cache
    def write(text):
        folder = tmp_path_factory.mktemp(hashlib.sha256(text.encode()).hexdigest()[:8])
        tiny.write(folder, json.loads(text))
        return folder

    return lambda *args, **changes: write(json.dumps(tiny.config(*args, **changes)))
