"""The command that `compare` gives stock vLLM, through `vllm serve` under vLLM's ROCm platform."""

import contextlib
import itertools

import pytest

from tests import emulated
from tests.amd.test_commands import real_card, started
from tests.harness import TIMEOUT
from tests.toolkit.commands import FLASH_0731, PRO_0813, V41
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.toolkit.compare import conversations, model, sides
from vllm_dsv4_rocm.toolkit.recipes import machine
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags

DATA_PARALLEL = ["-tp", "1", "-dp", "8", "--enable-expert-parallel"]
RUNS = [(8, []), (None, []), (None, ["-tp", "4"]), (None, DATA_PARALLEL)]
"""The layers, and the user's flags."""


def layout_and_draft(card, command):
    """Of the engine that vLLM would start, after all of its checks."""
    with real_card(card):
        config = started(command)
    parallel = config.parallel_config
    return parallel.world_size_across_dp, config.speculative_config.num_speculative_tokens


@pytest.mark.cpu
@pytest.mark.full
@pytest.mark.parametrize("card", ["mi300x", "mi325x", "mi355x", "r9700"])
def test_vllm_accepts_stocks_command(card, tmp_path):
    gpus = machine.of_cards(card)
    worker = emulated.new_gpu(gpus.architecture, VLLM_DSV4_ROCM_ENABLE="0")
    with contextlib.closing(worker):
        for name, (layers, words) in itertools.product((FLASH_0731, PRO_0813, V41), RUNS):
            # vLLM remembers a folder's config.
            (folder := tmp_path / f"{name}-{layers}").mkdir(parents=True, exist_ok=True)
            chosen = model.seeded(released.HUB_IDS[name](), layers, folder)
            user = Flags([chosen.name, *words])
            pair = sides.pair(chosen, user, "", {}, gpus, conversations.AGENTIC, None)
            found = worker.call(TIMEOUT, layout_and_draft, card, vars(pair.stock.command))
            assert found == (pair.ours.gpus, pair.drafted), (name, layers, words)
