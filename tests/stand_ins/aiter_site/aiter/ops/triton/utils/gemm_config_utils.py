"""Which shapes have tuned tiles. One has, so that both of vLLM's routes get run."""

TUNED = {("GEMM-A8W8_BLOCKSCALE", 1024, 4096)}


def get_gemm_config(config_name, M, N=None, K=None):
    return {}, (config_name, N, K) in TUNED
