"""Cases at the released models' sizes and long contexts. They need a GPU."""

from dsv4_kernels.cases import attention, dense, plain, staged

LARGE_CASES = [
    staged(attention.index_logits, "a million tokens", [((1 << 20) - 1, 1), (70000, 1)], 64),
    plain(attention.top_k, "a million tokens", [1 << 18, 17500], 1024),
    staged(attention.sparse_mla, "C128, a million tokens", [((1 << 20) - 1, 1)], 16, 128),
    staged(attention.sparse_mla, "C4, 128 heads, 20 requests", [(9000, 1)] * 20, 128, 4, 1024),
    staged(attention.sparse_mla, "C4, 300 tokens", [(3000, 3)] * 100, 8, 4, 512),
    staged(attention.sparse_mla, "C4 prefill, 64 heads", [(30000, 200)], 64, 4, 512),
    *(plain(dense.mhc_step, f"Pro, {tokens} tokens", tokens, 7168) for tokens in (1, 100, 1500)),
    *(
        plain(
            dense.linear, f"{outputs} x {inputs}, {tokens} tokens", "fp8", tokens, outputs, inputs
        )
        for outputs, inputs in ((1536, 4096), (4096, 8192), (8192, 1024), (16384, 1536))
        for tokens in (7, 14, 30, 60, 200)
    ),
    *(
        plain(dense.experts, f"{kind}, Pro at TP8, {tokens} tokens", kind, tokens, 24, 7168, 384)
        for kind in ("fp4", "fp8")
        for tokens in (2, 50, 100, 200, 600)
    ),
]
