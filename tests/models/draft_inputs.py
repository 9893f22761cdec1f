"""Record what a draft is given of its target's states. These run in the workers."""

import torch


def _not_drafted(batch):
    """The rows of a step whose tokens no near-tie in the draft can change."""
    starts = batch.query_start_loc_np.tolist()
    return [
        row
        for request, is_prefill in enumerate(batch.is_prefilling_np[: batch.num_reqs])
        for row in range(starts[request], starts[request + 1])[: None if is_prefill else 1]
    ]


def watch(worker):
    worker.given_to_draft = []
    if (speculator := worker.model_runner.speculator) is None:
        return
    propose = speculator.propose

    def recording(*args, **kwargs):
        if args:  # An idle rank's dummy step names all of its arguments.
            batch, _, _, states, aux_states, *_ = args
            rows = torch.cat(aux_states or [states], 1)[_not_drafted(batch)]
            worker.given_to_draft.append(rows.float().cpu())
        return propose(*args, **kwargs)

    speculator.propose = recording


def taken(worker):
    """A row for each such token since the last call, or None without a draft."""
    rows, worker.given_to_draft = worker.given_to_draft, []
    return torch.cat(rows).tolist() if rows else None
