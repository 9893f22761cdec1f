"""What release e16d32c wrote still loads, and gives that release's scores.

The archive holds a two-layer `tiny` checkpoint, a `sharded_state` save of it, and scores, all
from that release's code and its CPU engine. Each tensor repeats its first 509 values, so that the
archive is small.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import in_engine
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score


def update(worker, path, change):
    """By tensor, as a trainer sends them."""
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    model = worker.model_runner.get_model()
    start_reload(model)
    for name, tensor in load_file(path).items():
        model.load_weights([(name, change(name, tensor))])
    finish_reload(model, worker.model_config, worker.device)


def other_experts(name, tensor):
    is_scale = ".experts." in name and name.endswith(".scale")
    return tensor.view(torch.uint8) + 2 if is_scale else tensor


def scenario(llm, tiny, tokens):
    def scores():
        return score(llm, [tokens], 1)[0].logprobs[:-1]

    sharded = scores()
    llm.collective_rpc(update, args=(tiny / "model.safetensors", other_experts))
    other = scores()
    llm.collective_rpc("reset_weights")
    llm.collective_rpc(update, args=(tiny / "model.safetensors", lambda _, tensor: tensor))
    return sharded, other, scores()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    with tarfile.open(Path(__file__).with_name("saved_by_e16d32c.tar.xz")) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).parent.mkdir(exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def test_both_forms_give_the_stored_scores(saved):
    """The engine starts from the save, takes other weights, and then takes the checkpoint's."""
    stored = json.loads((saved / "scores.json").read_text())
    expected = torch.tensor(stored["logprobs"][:-1])
    sharded, other, tiny = in_engine(
        scenario,
        saved / "sharded_state",
        saved / "tiny",
        stored["tokens"][:-1],
        load_format="sharded_state",
        enforce_eager=not torch.cuda.is_available(),
    )
    assert (sharded - expected).abs().mean() < MEAN_ERROR
    assert (other - expected).abs().mean() > 5 * MEAN_ERROR
    assert torch.equal(tiny, sharded)
