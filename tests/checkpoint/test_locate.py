"""`doctor HUB_ID` over a hub cache, laid out as the hub's client leaves it."""

import json
import shutil

import pytest
from huggingface_hub import constants, try_to_load_from_cache

from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.checkpoint import locate

MODEL = "some-one/tiny.v4"
FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def download(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cache = tmp_path / "models--some-one--tiny.v4"

    def run(commit, kind, ref=None, files="*"):
        snapshot, blobs = cache / "snapshots" / commit, cache / "blobs"
        for folder in (snapshot, blobs, cache / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        for file in checkpoint(kind).glob(files):
            (snapshot / file.name).symlink_to(shutil.copy(file, blobs / f"{kind}-{file.name}"))
        if ref:
            (cache / "refs" / ref).write_text(commit)
        found = try_to_load_from_cache(MODEL, "config.json", revision=ref or commit)
        assert found == str(snapshot / "config.json"), "the client reads another layout"
        return snapshot

    return run


@pytest.fixture
def doctor(capsys):
    def run(model=MODEL):
        cli.main(["doctor", str(model), "--checkpoint-only", "--json"])
        report = json.loads(capsys.readouterr().out)["checkpoint"]
        return report.get("format"), report["problems"]

    return run


@pytest.mark.parametrize("ref", [None, "v1"])
def test_the_only_download_is_read_and_named(ref, download, doctor, caplog):
    download(FIRST, "fp4", ref)
    assert doctor() == ("fp4", []) and FIRST in caplog.text


def test_main_wins(download, doctor):
    download(FIRST, "fp4")
    download(SECOND, "fp8", "main")
    assert doctor() == ("fp8", [])


def test_the_config_that_a_dry_run_fetched_hides_no_weights(download, doctor, caplog):
    download(FIRST, "fp8", "main", "config.json")
    assert "no .safetensors file" in doctor()[1][0]
    download(SECOND, "fp4")
    assert doctor() == ("fp4", []) and SECOND in caplog.text


def test_several_commits_are_listed_as_folders_to_choose_from(download, doctor):
    first, second = download(FIRST, "fp4"), download(SECOND, "fp8")
    _, (problem,) = doctor()
    assert problem.endswith(f"Name one of these folders: {first}, {second}")
    assert doctor(second) == ("fp8", [])


def test_another_models_download_does_not_count(download, doctor):
    download(FIRST, "fp4")
    assert "neither a folder nor a downloaded hub model" in doctor("some-one/tiny")[1][0]


def test_a_download_gets_the_checks_of_a_folder(download, doctor):
    (download(FIRST, "fp4") / "config.json").write_text('{"model_type": "deepseek_v3"}')
    assert "'deepseek_v3'" in doctor()[1][0]


@pytest.mark.parametrize("name", ["s3://bucket/flash", "GS://bucket/flash", "az://box/flash"])
def test_object_storage_is_no_folder_and_no_hub_id(name, doctor):
    assert locate.is_object_storage(name) and locate.folder(name) is None
    assert "only vLLM reads" in doctor(name)[1][0]
