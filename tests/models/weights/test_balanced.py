"""Loading and updating a model whose experts have several slots. `tests/amd` moves them."""

from unittest import mock

import pytest
import torch

from tests.models.test_construction import configure, load
from tests.models.weights.common import config_of, folder_with, tensors_of
from tests.models.weights.test_uneven_scales import EXPERT, _as_on_instinct, experts_of, spread  # noqa: F401
from tests.models.weights.test_updates import updating
from vllm_dsv4_rocm.errors import SetupError

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]

FIRST = [0, 1, 2, 3, 4, 5, 6, 7, 0, 1]
MOVED = [7, 7, 5, 4, 3, 2, 1, 0, 6, 7]


@pytest.fixture
def balanced(classes, tmp_path):
    def build():
        config = configure(folder_with(tmp_path, config_of()))
        # vLLM's own checks allow it only on several GPUs.
        config.parallel_config.enable_eplb = True
        config.parallel_config.eplb_config.num_redundant_experts = 2
        return load(classes["target"], config, tensors_of(config_of())), config

    return build


def place(model, logical):
    from vllm.distributed.eplb.eplb_state import compute_logical_maps

    placement = torch.tensor([logical] * model.num_moe_layers)
    model.set_eplb_state(torch.zeros_like(placement), *compute_logical_maps(placement, 8))


def holds(model, tensors, logical):
    stored = [tensors[f"layers.1.ffn.experts.{expert}.w2.weight"] for expert in logical]
    return torch.equal(experts_of(model).w2.values, torch.stack(stored).view(torch.uint8))


def test_each_slot_gets_the_expert_that_it_holds_now(balanced):
    model, config = balanced()
    assert holds(model, tensors_of(config_of()), FIRST)
    place(model, MOVED)
    with updating(model, config):
        model.load_weights((new := tensors_of(config_of(), 1)).items())
    assert holds(model, new, MOVED)


def test_the_balancer_is_given_every_tensor_that_the_kernels_read(balanced):
    from vllm.model_executor.models.interfaces import is_mixture_of_experts

    model, _ = balanced()
    place(model, FIRST)
    weights = experts_of(model)
    read = {tensor.data_ptr() for tensor in (*weights.w13[1:], *weights.w2[1:])}
    assert is_mixture_of_experts(model) and len(read) == 6
    assert {tensor.data_ptr() for tensor in model.expert_weights[1]} == read


def test_moved_experts_are_not_saved(balanced):
    model, _ = balanced()
    place(model, FIRST)
    assert model.state_dict()
    place(model, MOVED)
    with pytest.raises(SetupError, match="has moved experts"):
        model.state_dict()


def test_another_ranks_uneven_expert_keeps_the_layer_exact_here(balanced):
    from vllm.distributed import get_ep_group

    def add_other_rank(counts):
        counts[1] += 1

    with mock.patch.object(get_ep_group(), "cpu_all_reduce_", add_other_rank):
        model, config = balanced()
    with updating(model, config):
        model.load_weights(tensors_of(config_of(), 1).items())
    assert [experts_of(model, layer).has_even_scales for layer in (0, 1)] == [True, False]


def test_an_update_cannot_bring_an_uneven_expert_of_which_other_ranks_know_nothing(balanced):
    (model, config), name = balanced(), f"{EXPERT}.w1.scale"
    with pytest.raises(SetupError, match="to which such an expert moves"), updating(model, config):
        model.load_weights([(name, spread(tensors_of(config_of())[name], 11))])
