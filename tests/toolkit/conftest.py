import pytest

from tests.toolkit.commands import folder_with

_COMMIT = "0" * 40


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty hub cache, and no network. Gives a function that puts a model's config there."""
    from huggingface_hub import constants

    cache = tmp_path_factory.mktemp("hub")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add(model, content):
        root = cache / f"models--{model.replace('/', '--')}"
        folder_with(content, root / "snapshots" / _COMMIT)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(_COMMIT)

    return add
