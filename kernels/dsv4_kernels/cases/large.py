"""Cases at the released models' sizes and long contexts. They need a GPU."""

from dsv4_kernels.cases import batch_case, tensor_case
from dsv4_kernels.cases.attention import sparse_mla
from dsv4_kernels.cases.by_token import down_combine, route_up
from dsv4_kernels.cases.dense import linear
from dsv4_kernels.cases.indexer import index_logits, top_k
from dsv4_kernels.cases.mhc import mhc_step
from dsv4_kernels.cases.moe import experts
from dsv4_kernels.released import FLASH, PRO

_LAST_TOKEN = (PRO.max_position_embeddings - 1, 1)
_PRO_EXPERTS_AT_TP8 = (24, PRO.hidden_size, PRO.moe_intermediate_size // 8)
"""Only some of the experts, at their real widths."""
_LINEARS = ((1536, 4096), (4096, 8192), (8192, 1024), (16384, 1536))
"""One for each table of FP8 tiles."""

LARGE_CASES = [
    batch_case(index_logits, "a million tokens", [_LAST_TOKEN, (70000, 1)], PRO.index_n_heads),
    tensor_case(top_k, "a million tokens", [1 << 18, 17500], PRO.index_topk),
    batch_case(sparse_mla, "C128, a million tokens", [_LAST_TOKEN], 16, 128),
    batch_case(sparse_mla, "C4, 128 heads, 20 requests", [(9000, 1)] * 20, 128, 4, PRO.index_topk),
    batch_case(sparse_mla, "C4, 300 tokens", [(3000, 3)] * 100, 8, 4, FLASH.index_topk),
    batch_case(sparse_mla, "C4 prefill, 64 heads", [(30000, 200)], 64, 4, FLASH.index_topk),
    *(tensor_case(mhc_step, f"Pro, {m} tokens", m, PRO.hidden_size) for m in (1, 100, 1500)),
    *(
        tensor_case(linear, f"{n} x {k}, {m} tokens", "fp8", m, n, k)
        for n, k in _LINEARS
        for m in (7, 14, 30, 60, 200)
    ),
    *(
        tensor_case(experts, f"{format}, Pro at TP8, {m} tokens", format, m, *_PRO_EXPERTS_AT_TP8)
        for format in ("fp4", "fp8")
        for m in (2, 12, 50, 100, 200, 600)
    ),
    *(
        tensor_case(
            experts,
            f"{format}, FP8 activations, Pro",
            format,
            600,
            *_PRO_EXPERTS_AT_TP8,
            fp8_activations=True,
        )
        for format in ("fp4", "fp8")
    ),
    tensor_case(route_up, "Pro at TP8", "fp4", 2, *_PRO_EXPERTS_AT_TP8),
    tensor_case(down_combine, "Pro at TP8", "fp4", 2, *_PRO_EXPERTS_AT_TP8, shared_w2=("fp8", 384)),
]
