"""Where each rank's memory goes, for a deployment and for changes to it."""

import bisect
import copy
import dataclasses
import functools
import math
import os
from dataclasses import dataclass

import torch
from vllm.config import CUDAGraphMode, VllmConfig

from dsv4_kernels import gpus
from dsv4_kernels.dims import next_power_of_2
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import speculation
from vllm_dsv4_rocm.deployment import deepep, host_memory, transport
from vllm_dsv4_rocm.deployment.all2all import Setup
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.models.launches.footprint import Footprint
from vllm_dsv4_rocm.runtime.state import on_triton
from vllm_dsv4_rocm.toolkit.plan import working
from vllm_dsv4_rocm.toolkit.plan.cache import Cache, Stage
from vllm_dsv4_rocm.toolkit.recipes import session
from vllm_dsv4_rocm.toolkit.recipes.deploy import Deployment
from vllm_dsv4_rocm.toolkit.recipes.machine import GIB, Machine

_PLAIN_TRANSPORT = "allgather_reducescatter"


@dataclass(frozen=True)
class Shape:
    """The settings that decide whether a deployment fits, under vLLM's names."""

    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    enable_expert_parallel: bool
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    gpu_memory_utilization: float
    cpu_offload_gb: float

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size


@dataclass(frozen=True)
class RankMemory:
    """Bytes, on a rank of one pipeline stage."""

    allowed: int
    weights: int
    draft: int
    offloaded: int
    activations: int
    block_tables: int
    graphs: int
    runtime: int
    margin: int
    """It and `runtime` count only as far as the memory outside `allowed` cannot hold them."""
    heap: int
    """DeepEP's or MoRI's."""
    overlap: int
    """DBO's second buffers."""
    balancing: int
    """EPLB's transfer buffer and counts. Its redundant experts are among the weights."""
    block_bytes: int
    request: int
    """The cache that vLLM demands: that of one request at the maximum length."""
    fixed_cache: int | None
    """The cache's size, if a flag sets it."""

    @property
    def left(self) -> int:
        """For the cache. It is negative if even the rest does not fit."""
        held = self.weights + self.draft - self.offloaded + self.runtime + self.block_tables
        working = self.activations + self.graphs + self.heap + self.overlap + self.balancing
        return self.allowed - held - working - self.margin

    @property
    def cache(self) -> int:
        return max(0, self.left) if self.fixed_cache is None else self.fixed_cache

    @property
    def shortfall(self) -> int:
        """Negative if there is room to spare. vLLM holds one block back."""
        needed = self.request + self.block_bytes
        if self.fixed_cache is None:
            return needed - self.left
        return max(needed - self.fixed_cache, self.fixed_cache - self.left)


def _has_mxfp4_keys(config: VllmConfig, machine: Machine) -> bool:
    """vLLM's choice on gfx950 with AITER, which our model follows."""
    asked, flags = config.attention_config.indexer_kv_dtype, settings.load()
    has_aiter = os.environ.get("VLLM_ROCM_USE_AITER", "").lower() in ("1", "true")
    is_allowed = flags.backends["indexer"] in ("auto", "aiter")
    return machine.architecture == "gfx950" and has_aiter and is_allowed and asked != "fp8"


class Budget:
    def __init__(self, config: VllmConfig, deployment: Deployment, machine: Machine) -> None:
        self.config, self.machine = config, machine
        self._environment = os.environ | deployment.env
        self._setup = transport.of_engine(
            config, machine.architecture or "", machine.compute_units, machine.memory_bytes
        )
        self.spec = spec = speculation.engine_spec(config)
        gpu = gpus.find(machine.architecture or "")
        self._runtime = on_triton(settings.load(self._environment), torch.device("meta"), gpu)
        self._footprints = functools.cache(self._new_footprint)
        parallel, scheduler = config.parallel_config, config.scheduler_config
        if parallel.pipeline_parallel_size > spec.num_layers:
            raise SetupError(f"{spec.num_layers} layers cannot fill so many pipeline stages.")
        self.host_bytes = host_memory.node_bytes(config, spec)
        """Those of the Engram tables, on the fullest node."""
        self.host_cache_bytes = host_memory.node_cache_bytes(config)
        self.shape = Shape(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.data_parallel_size,
            parallel.enable_expert_parallel,
            config.model_config.max_model_len,
            scheduler.max_num_batched_tokens,
            scheduler.max_num_seqs,
            config.cache_config.resolved_gpu_memory_utilization,
            config.offload_config.uva.cpu_offload_gb,
        )
        with session.with_vllm(deployment.env):
            mxfp4_keys = _has_mxfp4_keys(config, machine)
            self._cache = Cache(config, self._footprint(self.shape), spec, mxfp4_keys)
        for stage in self._cache.stages(parallel.pipeline_parallel_size):
            spec.check_stage(stage.layers.start, stage.layers.stop)
        if config.model_config.original_max_model_len == -1:  # --max-model-len auto
            length = max(1, self.longest_context(self.shape))
            self.shape = dataclasses.replace(self.shape, max_model_len=length)

    def _new_footprint(self, tp_size: int, dp_size: int, expert_parallel: bool) -> Footprint:
        config = copy.copy(self.config)
        config.parallel_config = parallel = copy.copy(config.parallel_config)
        parallel.tensor_parallel_size, parallel.data_parallel_size = tp_size, dp_size
        parallel.enable_expert_parallel = expert_parallel
        if not parallel.all2all_backend.startswith("deepep"):
            # The other transports hold the same layers, and may need their library to build them.
            parallel.all2all_backend = _PLAIN_TRANSPORT
        with session.with_vllm(self._environment):
            return Footprint(config, self._runtime)

    def _footprint(self, shape: Shape) -> Footprint:
        return self._footprints(
            shape.tensor_parallel_size, shape.data_parallel_size, shape.enable_expert_parallel
        )

    def _setup_of(self, shape: Shape) -> Setup:
        return dataclasses.replace(
            self._setup,
            dp_size=shape.data_parallel_size,
            tp_size=shape.tensor_parallel_size,
            pp_size=shape.pipeline_parallel_size,
            expert_parallel=shape.enable_expert_parallel,
            max_num_batched_tokens=shape.max_num_batched_tokens,
        )

    def _environment_of(self, shape: Shape) -> dict[str, str]:
        """`serve` would size the heaps again, unless the user has."""
        sized = transport.variables(self._setup, self._environment)
        rest = {name: value for name, value in self._environment.items() if name not in sized}
        return rest | transport.variables(self._setup_of(shape), rest) | dict(os.environ)

    def is_allowed(self, shape: Shape) -> bool:
        """Whether the transports, DBO, EPLB and the layers that share keys take these sizes."""
        parallel, transfer = self.config.parallel_config, self.config.kv_transfer_config
        has_nixl = transfer is not None and transfer.has_connector("NixlConnector")
        if shape.pipeline_parallel_size > 1 and (has_nixl or parallel.use_ubatching):
            return False
        setup = self._setup_of(shape)
        try:
            transport.check(setup, self._environment_of(shape))
            for stage in self._cache.stages(shape.pipeline_parallel_size):
                self.spec.check_stage(stage.layers.start, stage.layers.stop)
        except SetupError:
            return False
        return not (parallel.enable_eplb and setup.experts % setup.ranks)

    def step_bytes(self, shape: Shape, num_tokens: int) -> int:
        """The peak of one forward pass, with what vLLM holds around it."""
        # Rounded up, since a search for the longest context would otherwise trace each length.
        length = next_power_of_2(shape.max_model_len)
        rows = working.return_buffer_rows(self._setup_of(shape))
        rows += working.draft_rows(self.spec) if speculation.method(self.config) else 0
        around = 2 * self.spec.hidden_size * rows * num_tokens
        return self._footprint(shape).step_bytes(num_tokens, length) + around

    def _graph_bytes(self, shape: Shape, num_layers: int) -> int:
        """All graphs share one pool, which the largest fills."""
        if not (sizes := self._capture_sizes(shape)):
            return 0
        launches = len(sizes) * num_layers * working.GRAPH_BYTES_A_LAYER
        return self.step_bytes(shape, max(sizes)) + launches

    @property
    def _rows_a_request(self) -> int:
        drafts = self.config.speculative_config
        return 1 + (drafts.num_speculative_tokens if drafts else 0)

    def _overlap_bytes(self, shape: Shape) -> int:
        if not self.config.parallel_config.enable_dbo:
            return 0
        rows = working.overlap_rows(self._setup_of(shape))
        return 2 * self.spec.hidden_size * rows * shape.max_num_batched_tokens

    def _balancing_bytes(self, shape: Shape, num_layers: int) -> int:
        """Experts move one layer at a time."""
        parallel = self.config.parallel_config
        if not (parallel.enable_eplb and parallel.eplb_config.rebalance):
            return 0
        window_size = parallel.eplb_config.window_size
        counts = working.load_window_bytes(self._setup_of(shape), window_size, num_layers)
        return self._footprint(shape).routed_expert_bytes + counts

    def _capture_sizes(self, shape: Shape) -> list[int]:
        graphs = self.config.compilation_config
        has_none = self._setup.backend == deepep.HIGH_THROUGHPUT
        if has_none or graphs.cudagraph_mode == CUDAGraphMode.NONE:
            return []
        sizes = graphs.cudagraph_capture_sizes or []
        return [size for size in sizes if size <= shape.max_num_batched_tokens]

    def _offloaded(self, shape: Shape, layer_bytes: int) -> int:
        """vLLM offloads only decoder layers: a number of bytes, or some layers of each group."""
        prefetch = self.config.offload_config.prefetch
        if prefetch.offload_group_size:
            return layer_bytes * prefetch.offload_num_in_group // prefetch.offload_group_size
        return min(layer_bytes, int(shape.cpu_offload_gb * GIB))

    def _runtime_and_margin(self, shape: Shape, activations: int, outside: int) -> tuple[int, int]:
        """vLLM starts counting after the driver and the collectives have taken their memory."""
        runtime, margin = working.runtime_bytes(shape.gpus), 0
        if self.config.cache_config.enable_extensible_kv_cache:
            margin = working.margin_bytes(activations, self._runtime.gpu.is_amd)
        return max(0, runtime - outside), max(0, margin - max(0, outside - runtime))

    def _rank(self, shape: Shape, stage: Stage, request_blocks: int) -> RankMemory:
        cache, footprint = self.config.cache_config, self._footprint(shape)
        fixed_cache = cache.kv_cache_memory_bytes
        if cache.num_gpu_blocks_override is not None:
            fixed_cache = cache.num_gpu_blocks_override * stage.block_bytes
        assert self.machine.memory_bytes is not None
        share = shape.gpu_memory_utilization if fixed_cache is None else 1
        allowed = math.ceil(self.machine.memory_bytes * share)
        tokens, sampled = shape.max_num_batched_tokens, shape.max_num_seqs * self._rows_a_request
        activations = working.with_sampler(
            self.step_bytes(shape, tokens), self.spec, tokens, sampled
        )
        outside = self.machine.memory_bytes - allowed
        runtime, margin = self._runtime_and_margin(shape, activations, outside)
        return RankMemory(
            allowed=allowed,
            weights=footprint.weight_bytes(stage.layers),
            draft=footprint.draft_bytes(stage.layers),
            offloaded=self._offloaded(shape, footprint.layer_bytes(stage.layers)),
            activations=activations,
            block_tables=shape.max_num_seqs * self._cache.table_bytes(shape.max_model_len),
            graphs=self._graph_bytes(shape, len(stage.layers)),
            runtime=runtime,
            margin=margin,
            heap=transport.reserved_bytes(self._setup_of(shape), self._environment_of(shape)),
            overlap=self._overlap_bytes(shape),
            balancing=self._balancing_bytes(shape, len(stage.layers)),
            block_bytes=stage.block_bytes,
            request=request_blocks * stage.block_bytes,
            fixed_cache=fixed_cache,
        )

    def ranks(self, shape: Shape) -> list[RankMemory]:
        """One for each pipeline stage."""
        pp_size = shape.pipeline_parallel_size
        blocks = self._cache.request_blocks(
            pp_size, shape.max_model_len, shape.max_num_batched_tokens
        )
        return [self._rank(shape, stage, blocks) for stage in self._cache.stages(pp_size)]

    def fullest(self, shape: Shape) -> RankMemory:
        return max(self.ranks(shape), key=lambda rank: rank.shortfall)

    def fits(self, shape: Shape) -> bool:
        return self.fullest(shape).shortfall <= 0

    @property
    def context_limit(self) -> int:
        model = self.config.model_config
        return max(model.hf_config.max_position_embeddings, model.max_model_len)

    def longest_context(self, shape: Shape) -> int:
        """The largest --max-model-len that fits, up to the model's own limit, or 0."""
        limit = self.context_limit

        def is_too_long(length: int) -> bool:
            return not self.fits(dataclasses.replace(shape, max_model_len=length))

        # Each power of two that is tried costs a trace of the model, and the ends are most usual.
        if not is_too_long(limit):
            return limit
        if is_too_long(1):
            return 0
        return bisect.bisect_left(range(1, limit + 1), True, key=is_too_long)

    def _decoding_blocks(self, shape: Shape, length: int) -> int:
        return self._cache.request_blocks(
            shape.pipeline_parallel_size, length, self._rows_a_request
        )

    def requests(self, shape: Shape, length: int) -> int:
        """How many of this length the GPUs' caches hold at once, whatever --max-num-seqs.

        vLLM's logged figure is lower, as it gives every request all the batches in flight.
        """
        if length > shape.max_model_len or not self.fits(shape):
            return 0
        pp_size, tokens = shape.pipeline_parallel_size, shape.max_num_batched_tokens
        blocks = min(rank.cache // rank.block_bytes for rank in self.ranks(shape)) - 1
        in_flight = self._cache.request_blocks(pp_size, shape.max_model_len, tokens)
        in_flight -= self._decoding_blocks(shape, shape.max_model_len)
        count = (blocks - in_flight) // self._decoding_blocks(shape, length)
        return shape.data_parallel_size * max(1, count)

    def offloaded_request_bytes(self, length: int) -> int:
        """What one request takes of the cache in host memory, in this deployment's own shape."""
        return self._decoding_blocks(self.shape, length) * self._cache.host_block_bytes()
