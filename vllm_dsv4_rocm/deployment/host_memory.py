"""The host memory that Engram's tables take. It is pinned, so too little ends in the OOM killer."""

from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.utils.cpu_resource_utils import get_available_memory

from dsv4_kernels.dims import FP4_BLOCK
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import SetupError

ON_THE_GPUS = """--engram-config '{"cpu_offload": false}'"""
_GIB = 1 << 30


def _stage_bytes(spec: ModelSpec, stage: int, num_stages: int) -> int:
    assert spec.engram is not None
    layers = spec.layers[slice(*get_pp_indices(spec.num_layers, stage, num_stages))]
    rows = sum(sum(spec.engram.primes[layer.index]) for layer in layers if layer.has_engram)
    return rows * (spec.engram.head_dim + spec.engram.head_dim // FP4_BLOCK)


def node_bytes(config: VllmConfig, spec: ModelSpec, node: int | None = None) -> int:
    """On one of the nodes that a replica spans, or with None on the one that holds the most."""
    options, parallel = config.engram_config, config.parallel_config
    if spec.engram is None or options is None or not options.cpu_offload:
        return 0
    tp_size, pp_size = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    nodes = max(1, parallel.nnodes // parallel.data_parallel_size)
    by_rank = [_stage_bytes(spec, rank // tp_size, pp_size) for rank in range(tp_size * pp_size)]
    share = len(by_rank) // nodes
    by_node = [sum(by_rank[i * share : (i + 1) * share]) // tp_size for i in range(nodes)]
    copies = 1 if options.dp_shared_memory else max(1, parallel.data_parallel_size_local)
    return copies * (max(by_node) if node is None else by_node[node % nodes])


def check(config: VllmConfig, spec: ModelSpec) -> None:
    """Before any rank of this node has allocated its tables."""
    needed = node_bytes(config, spec, config.parallel_config.node_rank)
    if needed > (available := get_available_memory()):
        raise SetupError(
            f"The Engram tables need {needed / _GIB:.1f} GiB of this host's memory, and "
            f"{available / _GIB:.1f} are available. Free some, or keep them on the GPUs with "
            f"{ON_THE_GPUS}."
        )
