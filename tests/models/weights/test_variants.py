"""Whatever form of a checkpoint vLLM's ROCm classes load, ours load to the same model."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest

import rocm_on_cpu
from tests.harness import ROOT, TIMEOUT
from tests.models.test_construction import build, configure
from tests.models.weights import variants
from tests.models.weights.common import config_of, differences, folder_with, state, tensors_of
from vllm_dsv4_rocm.checkpoint import generations, inventory, tensors

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]
CLEAN = {}


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    """vLLM's classes are built and loaded under the emulated ROCm platform, and do not run."""
    folder = tmp_path_factory.mktemp("trial")
    variables = {"VLLM_DSV4_ROCM_ENABLE": "0", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", variants.__name__, folder],
        env=rocm_on_cpu.environment("gfx942", os.environ | variables),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


@pytest.mark.full
def test_vllms_classes_load_each_variant(trial):
    verdicts = json.loads((trial / "verdicts.json").read_text())
    assert [(name, role) for name, role, why in verdicts if not why] == variants.CASES, verdicts


@pytest.mark.full
@pytest.mark.parametrize("kind", variants.KINDS)
def test_a_sharded_save_goes_to_the_class_that_wrote_it(kind, trial, classes, loaded, tmp_path):
    from vllm.model_executor.model_loader import ShardedStateLoader

    content = config_of(kind=kind)
    ours = folder_with(tmp_path / "ours", content)
    ShardedStateLoader.save_model(loaded("target", content, tensors_of(content))[0], str(ours))
    with mock.patch("vllm.models.deepseek_v4.DeepseekV4ForCausalLM", autospec=True) as stock:
        first, second = (
            build(classes["target"], configure(folder, load_format="sharded_state"), "meta")
            for folder in (trial / kind, ours)
        )
    assert first is stock.return_value and type(second) is classes["target"]


@pytest.mark.parametrize(("name", "role"), variants.CASES)
def test_ours_then_holds_the_clean_checkpoints_bytes(name, role, loaded):
    """The scores depend on nothing else."""
    variant = variants.VARIANTS[name]
    content, clean, changed = variants.checkpoints(variant, role)
    if (key := (role, variant.kind, variant.config)) not in CLEAN:
        CLEAN[key] = state(loaded(role, content, clean)[0])
    assert not differences(state(loaded(role, content, changed)[0]), CLEAN[key])


@pytest.mark.parametrize(
    ("name", "role"),
    [
        (name, role)
        for name, role in variants.CASES
        # `doctor` takes a whole model, and names a draft's layer that the config does not list.
        if name not in ("only a draft", "numbered after the target", "a further MTP layer")
        and role == variants.VARIANTS[name].roles[-1]
    ],
)
def test_the_header_check_agrees(name, role):
    content, _, changed = variants.checkpoints(variants.VARIANTS[name], role)
    described = [tensors.describe(*item) for item in changed.items()]
    assert inventory.problems(generations.parse(content), described) == []
