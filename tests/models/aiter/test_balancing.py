"""vLLM's EPLB moves AITER's shuffled experts among the slots of one layer."""

import torch

from dsv4_kernels.cases import Rng, moe
from tests.emulated import on
from tests.models.aiter.deployment import CPU, deployment

SLOTS = [0, 1, 2, 3, 4, 5, 6]
MOVES = [[3, 0, 6, 1, 5, 2, 4], [5, 5, 0, 2, 1, 6, 3]]
"""The expert in each slot, after each rearrangement. The last has a replica."""


def update(layer, slot, weights):
    layer.quant_method.unshuffle(layer, {})
    for name, (_, values, scales, _) in (("w13", weights.w13), ("w2", weights.w2)):
        getattr(layer, f"{name}_weight")[slot] = values[0]
        getattr(layer, f"{name}_weight_scale")[slot] = scales[0]
    layer.quant_method.process_weights_after_loading(layer)


def rearrange(rows, old, new):
    from vllm.distributed import get_tp_group
    from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    group, buffer = get_tp_group(), [torch.empty_like(each) for each in rows]
    communicator = create_eplb_communicator(group, "torch_gloo", [rows], buffer)
    maps = torch.tensor([old]), torch.tensor([new])
    rearrange_expert_weights_inplace(*maps, [rows], buffer, group.cpu_group, communicator)


@on("gfx950")
@torch.no_grad()
def test_experts_move_whole_and_an_update_lands_in_their_new_slots():
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import create_forward_context, override_forward_context

    from vllm_dsv4_rocm.models.layers.aiter import experts_check

    # As in Pro at TP8, AITER pads the scales of the down projection.
    config, spec, runtime = deployment(moe_intermediate_size=384)
    rng, parallel = Rng(CPU), experts_check.parallel_config(config)
    with set_current_vllm_config(config):
        layer, _ = experts_check.loaded_layer(spec, runtime, parallel, rng, len(SLOTS))
    # Taken once and as bytes, as by `set_eplb_state`. They must outlast an update.
    rows = [each.view(torch.uint8) for each in layer.get_expert_weights()]
    x = rng.normal(1, spec.hidden_size).repeat(len(SLOTS), 1)

    def answers():
        """Of each slot, to the same row."""
        ids = torch.tensor(SLOTS, dtype=torch.int32)[:, None]
        with override_forward_context(create_forward_context(None, config)):
            return experts_check.apply(layer, x, torch.ones(ids.shape), ids, len(SLOTS))

    wanted = answers()
    assert len(wanted.unique(dim=0)) == len(SLOTS)
    rearrange(rows, SLOTS, MOVES[0])
    assert answers().equal(wanted[MOVES[0]])

    slot = MOVES[0].index(5)
    update(layer, slot, moe.expert_weights(rng, "fp4", 1, spec.hidden_size, 384))
    updated = answers()
    assert not updated[slot].equal(wanted[5])
    wanted[5] = updated[slot]
    assert updated.equal(wanted[MOVES[0]])

    rearrange(rows, *MOVES)
    assert answers().equal(wanted[MOVES[1]])
