"""Cases of the hyper-connections."""

import torch

from dsv4_kernels.cases.case import (
    BF16,
    EPS,
    EXACT,
    FLOAT32,
    Case,
    Inputs,
    Observed,
    Served,
    one_result,
    tensor_case,
)
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.mhc import MhcWeights, Residual


def _residual(rng: Rng, num_tokens: int, hidden_size: int) -> tuple[torch.Tensor, Residual]:
    post_mix = rng.floats(num_tokens, HC_MULT).sigmoid()
    res_mix = rng.floats(num_tokens, HC_MULT, HC_MULT).sigmoid()
    y = rng.normal(num_tokens, hidden_size)
    return y, Residual(rng.normal(num_tokens, HC_MULT, hidden_size) * 3, post_mix, res_mix)


def _on_grid(x: torch.Tensor | None, steps: int) -> torch.Tensor:
    assert x is not None
    return x.mul(steps).round() / steps


def mhc_post(rng: Rng, num_tokens: int, hidden_size: int) -> Inputs:
    return one_result(BF16, *_residual(rng, num_tokens, hidden_size))


def mhc_step(
    rng: Rng,
    num_tokens: int,
    hidden_size: int,
    first: bool = False,
    head: bool = False,
    norm: bool = True,
    sinkhorn_iters: int = 20,
) -> Inputs:
    y, residual = _residual(rng, num_tokens, hidden_size)
    # On a coarse grid the mixing is exact, so both sides project the very same states.
    y, residual = _on_grid(y, 8), Residual(*map(_on_grid, residual, (8, 64, 64)))
    num_logits = HC_MULT if head else (2 + HC_MULT) * HC_MULT
    weights = MhcWeights(
        fn=rng.floats(num_logits, HC_MULT * hidden_size) / (2 * hidden_size**0.5),
        scale=rng.floats(1 if head else 3) / 4 + 1,
        base=rng.floats(num_logits),
        norm=rng.normal(hidden_size) if norm else None,
        norm_eps=EPS,
        eps=EPS,
        sinkhorn_iters=sinkhorn_iters,
    )

    def observe(result: tuple[torch.Tensor, Residual]) -> dict[str, Observed]:
        x, (states, post_mix, res_mix) = result
        # x is rounded before its norm and again after it.
        observed = {"x": Observed(x, 2 * BF16), "states": Observed(states, EXACT)}
        if post_mix is not None and res_mix is not None:
            observed["mix"] = Observed(torch.cat((post_mix, res_mix.flatten(1)), 1), FLOAT32)
        return observed

    args = (None, Residual(residual.states)) if first else (y, residual)
    return Inputs((*args, weights), observe)


def _pre_mix(rng: Rng, num_tokens: int) -> torch.Tensor:
    return rng.floats(num_tokens, HC_MULT).sigmoid()


def delayed_mhc_step(
    rng: Rng, num_tokens: int, hidden_size: int, first: bool = False, sinkhorn_iters: int = 20
) -> Inputs:
    plain = mhc_step(rng, num_tokens, hidden_size, first, sinkhorn_iters=sinkhorn_iters)
    y, residual, weights = plain.args

    def observe(result: tuple[torch.Tensor, Residual, torch.Tensor]) -> dict[str, Observed]:
        return plain.observe(result[:2]) | {"pre mix": Observed(result[2], FLOAT32)}

    return Inputs((y, residual, _pre_mix(rng, num_tokens), weights), observe)


def mhc_input(
    rng: Rng, num_tokens: int, hidden_size: int, first: bool = False, norm: bool = True
) -> Inputs:
    y, residual, weights = mhc_step(rng, num_tokens, hidden_size, first, norm=norm).args
    return Inputs(
        (y, residual, _pre_mix(rng, num_tokens), weights.norm, EPS),
        lambda result: {"x": Observed(result[0], 2 * BF16), "states": Observed(result[1], EXACT)},
    )


def mhc_mixes(rng: Rng, num_tokens: int, hidden_size: int, sinkhorn_iters: int = 20) -> Inputs:
    plain = mhc_step(rng, num_tokens, hidden_size, True, sinkhorn_iters=sinkhorn_iters)
    _, residual, weights = plain.args

    def observe(result: tuple[Residual, torch.Tensor]) -> dict[str, Observed]:
        (_, post_mix, res_mix), pre_mix = result
        assert post_mix is not None and res_mix is not None
        return {"mix": Observed(torch.cat((pre_mix, post_mix, res_mix.flatten(1)), 1), FLOAT32)}

    return Inputs((residual.states, weights), observe)


CASES = [
    tensor_case(mhc_step, "between sublayers", 5, 384, quick=True),
    tensor_case(mhc_step, "first", 18, 128, first=True),
    tensor_case(mhc_step, "head", 3, 256, head=True),
    tensor_case(mhc_step, "long, with no norm", 260, 128, head=True, norm=False),
    tensor_case(mhc_step, "many splits", 6, 1280),
    tensor_case(mhc_step, "one token", 1, 640),
    tensor_case(mhc_step, "empty", 0, 128),
    tensor_case(delayed_mhc_step, "between sublayers", 5, 384, quick=True),
    tensor_case(delayed_mhc_step, "first", 18, 128, first=True),
    tensor_case(delayed_mhc_step, "one token", 1, 640),
    tensor_case(delayed_mhc_step, "long", 260, 256),
    tensor_case(delayed_mhc_step, "empty", 0, 128),
    tensor_case(mhc_input, "ragged", 19, 384, quick=True),
    tensor_case(mhc_input, "first", 2, 128, first=True),
    tensor_case(mhc_input, "a draft's head", 3, 640, norm=False),
    tensor_case(mhc_input, "empty", 0, 128),
    tensor_case(mhc_mixes, "ragged", 19, 384, quick=True),
    tensor_case(mhc_mixes, "one token", 1, 640),
    tensor_case(mhc_mixes, "empty", 0, 128),
    tensor_case(mhc_post, "ragged", 19, 384, quick=True),
]


def _served_mhc_step(y: torch.Tensor | None, residual: Residual, weights: MhcWeights) -> Case:
    num_tokens, _, hidden_size = residual.states.shape
    traits = {"first": y is None, "head": weights.is_head, "norm": weights.norm is not None}
    name = ", ".join(trait for trait, present in traits.items() if present)
    return tensor_case(
        mhc_step, name, num_tokens, hidden_size, **traits, sinkhorn_iters=weights.sinkhorn_iters
    )


def _served_delayed_mhc_step(
    y: torch.Tensor | None, residual: Residual, _: torch.Tensor, weights: MhcWeights
) -> Case:
    (num_tokens, _copies, hidden_size), first = residual.states.shape, y is None
    name, iterations = "first" if first else "later", weights.sinkhorn_iters
    return tensor_case(delayed_mhc_step, name, num_tokens, hidden_size, first, iterations)


def _served_mhc_input(
    y: torch.Tensor | None,
    residual: Residual,
    _: torch.Tensor,
    norm: torch.Tensor | None,
    *__: object,
) -> Case:
    (num_tokens, _copies, hidden_size), first = residual.states.shape, y is None
    name = ("first" if first else "later") + ("" if norm is None else ", norm")
    return tensor_case(mhc_input, name, num_tokens, hidden_size, first, norm is not None)


def _served_mhc_mixes(states: torch.Tensor, weights: MhcWeights) -> Case:
    num_tokens, _, size = states.shape
    return tensor_case(mhc_mixes, f"width {size}", num_tokens, size, weights.sinkhorn_iters)


def _served_mhc_post(y: torch.Tensor, _: Residual) -> Case:
    return tensor_case(mhc_post, f"width {y.shape[1]}", *y.shape)


SERVED: Served = {
    "mhc_step": _served_mhc_step,
    "mhc_post": _served_mhc_post,
    "delayed_mhc_step": _served_delayed_mhc_step,
    "mhc_input": _served_mhc_input,
    "mhc_mixes": _served_mhc_mixes,
}
