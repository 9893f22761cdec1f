"""The host memory that Engram's tables and an offloaded cache take.

It is pinned, so too little ends in the OOM killer.
"""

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
    """Engram's, on one of the nodes that a replica spans, or with None on the fullest."""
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


def cache_bytes(config: VllmConfig) -> int:
    """The offloaded cache of one data-parallel rank, as --kv-offloading-size sets it."""
    if (transfer := config.kv_transfer_config) is None:
        return 0
    own = transfer.kv_connector_extra_config
    joined = [each.get("kv_connector_extra_config") or {} for each in own.get("connectors", ())]
    return sum(int(each.get("cpu_bytes_to_use") or 0) for each in (own, *joined))


def node_cache_bytes(config: VllmConfig) -> int:
    """Those of all the data-parallel ranks that this command starts on a node."""
    parallel = config.parallel_config
    return cache_bytes(config) * parallel.data_parallel_size_local // parallel.nnodes_within_dp


def check(config: VllmConfig, spec: ModelSpec) -> None:
    """Before any rank of this node has allocated either."""
    tables = node_bytes(config, spec, config.parallel_config.node_rank)
    cache, available = node_cache_bytes(config), get_available_memory()
    if tables > available:
        raise SetupError(
            f"The Engram tables need {tables / _GIB:.1f} GiB of this host's memory, and "
            f"{available / _GIB:.1f} are available. Free some, or keep them on the GPUs with "
            f"{ON_THE_GPUS}."
        )
    if tables + cache > available:
        raise SetupError(
            f"The offloaded cache needs {cache / _GIB:.1f} GiB of this host's memory, and "
            f"{(available - tables) / _GIB:.1f} are left for it. Lower --kv-offloading-size, which "
            "each data-parallel rank takes."
        )
