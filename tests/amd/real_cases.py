"""Cases at Flash's and Pro's widths, small enough to emulate. They reach other tiles and loads."""

import torch

from dsv4_kernels.cases import (
    Case,
    attention,
    batch_case,
    by_token,
    dense,
    indexer,
    mhc,
    moe,
    tensor_case,
)


def _in_big_storage(tensor):
    """Past 2 GiB, Triton uses global loads where it would use buffer loads."""
    big = tensor.new_empty(3 << 30, dtype=torch.uint8)
    return big[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _with_big_weights(case):
    def make(rng):
        call = case.make(rng)
        x, ids, experts, *rest = call.args
        w13, w2 = (w._replace(values=_in_big_storage(w.values)) for w in experts[:2])
        return call._replace(args=(x, ids, experts._replace(w13=w13, w2=w2), *rest))

    return Case(case.op, case.name + ", weights over 2 GiB", make)


_EXPERTS = [
    tensor_case(
        moe.experts, f"{kind}, {width} x {inner}, {tokens} tokens", kind, tokens, 2, width, inner
    )
    for kind, width, inner in (
        ("fp4", 4096, 256),
        ("fp4", 4096, 2048),
        ("fp4", 7168, 384),
        ("fp8", 4096, 256),
    )
    for tokens in (3, 70)
]
REAL_CASES = [
    *(
        tensor_case(
            dense.linear, f"{outputs} x {inputs}, {tokens} tokens", "fp8", tokens, outputs, inputs
        )
        for outputs, inputs in ((1536, 4096), (2048, 7168), (4096, 1024), (16384, 1024))
        for tokens in (7, 60)
    ),
    tensor_case(dense.linear, "shared expert", "fp8", 4, 512, 4096, gated=True),
    tensor_case(dense.linear, "router", "bf16", 4, 384, 7168, out_dtype=torch.float32),
    *_EXPERTS,
    tensor_case(moe.experts, "V4.1 at TP4", "fp4", 3, 2, 5120, 640),
    *map(_with_big_weights, _EXPERTS[2:4] + _EXPERTS[6:]),
    *(
        tensor_case(mhc.mhc_step, f"{width}, {n} tokens", n, width)
        for width in (4096, 7168)
        for n in (1, 40)
    ),
    tensor_case(dense.rms_norm, "Flash", 3, 1024, 512),
    tensor_case(moe.route, "384 experts", 9, 384),
    tensor_case(by_token.route_up, "Pro at TP8", "fp4", 1, 6, 7168, 128),
    tensor_case(by_token.down_combine, "Pro at TP8", "fp4", 1, 6, 512, 384, shared_w2=("fp8", 384)),
    tensor_case(moe.experts, "FP8 activations", "fp4", 70, 2, 4096, 128, fp8_activations=True),
    tensor_case(
        moe.experts, "FP8 activations, wide", "fp8", 70, 2, 128, 2048, fp8_activations=True
    ),
    tensor_case(moe.combine, "Pro", 3, 7168),
    batch_case(attention.kv_insert, "128 heads", [(255, 1), (300, 4)], 128, past_4_gib=True),
    batch_case(indexer.index_logits, "a million tokens", [((1 << 20) - 1, 1), (70000, 1)], 64),
    tensor_case(indexer.top_k, "a million tokens", [1 << 18, 17500], 1024),
    batch_case(attention.sparse_mla, "C128, a million tokens", [((1 << 20) - 1, 1)], 16, 128),
    batch_case(
        attention.sparse_mla, "C4, 128 heads", [(9000, 1)] * 2, 128, 4, 1024, past_4_gib=True
    ),
    batch_case(attention.sparse_mla, "C4, 128 heads, split", [(900, 3)] * 11, 128, 4, 1024),
    batch_case(attention.sparse_mla, "C4, unsplit", [(400, 3)] * 52, 64, 4, 512, own_score=200),
    batch_case(
        attention.sparse_mla, "C4 prefill, 64 heads", [(3000, 64)], 64, 4, 512, past_4_gib=True
    ),
]
