"""Keep vLLM's load balancer from undoing a weight update."""

import functools
from typing import Any

import torch
from vllm.distributed import get_ep_group
from vllm.distributed.eplb.eplb_state import EplbState

from vllm_dsv4_rocm.compat import replace


@functools.cache
def drop_moves_after_updates() -> None:
    """Experts travel in the background, so those under way during an update have the old weights.

    A model sets `has_new_weights`. The ranks act on it in a step, the only place where they are
    sure to meet. Remove when vLLM drains the balancer for an update.
    """
    stock = EplbState.step

    def step(state: Any, *args: Any, **kwargs: Any) -> None:
        models = [each.model for each in state.model_states.values()]
        updated = torch.tensor([sum(vars(each).pop("has_new_weights", False) for each in models)])
        if state._async_rearrangement_in_progress():
            get_ep_group().cpu_all_reduce_(updated)
            if updated.item():
                state.drain_async()
        stock(state, *args, **kwargs)

    replace(EplbState, "step", step)
