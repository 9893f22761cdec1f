"""A generation whose layers borrow keys and top-k needs only to say so in its `LayerSpec`s."""

import dataclasses

import pytest
import torch

from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.registry import OPS, Ops
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import generations, tiny
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec
from vllm_dsv4_rocm.runtime.state import on_triton

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]

LAYERS = (
    LayerSpec(0, 4, True, kv_source=0, index_source=0),
    LayerSpec(1, 4, True, kv_source=0, index_source=0),
    LayerSpec(2, 4, True, kv_source=0, index_source=2),
    LayerSpec(3, 4, True, kv_source=0, index_source=2),
)
GPU = AMD_GPUS["gfx942"]


@pytest.fixture
def engine(monkeypatch):
    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine

    content, v4 = tiny.config(), generations.DEFAULT
    sharing = v4._replace(parse=lambda config: dataclasses.replace(v4.parse(config), layers=LAYERS))
    monkeypatch.setitem(generations.GENERATIONS, content["model_type"], sharing)
    return UnstartedEngine(content, {"max_model_len": 1024, "max_num_batched_tokens": 64})


def runtime():
    return on_triton(settings.load({}), torch.device("cpu"), GPU)


def test_a_layer_reads_what_its_sources_wrote(engine):
    from vllm_dsv4_rocm.compat import triton_jit, vllm_hooks
    from vllm_dsv4_rocm.models.launches.skeleton import Skeleton

    read, ops = [], Ops({name: op.on(GPU) for name, op in OPS.items()})
    ops.sparse_mla = lambda queries, keys, *_: read.append(keys.compressed)
    with vllm_hooks.as_first_rank(engine.config.parallel_config), triton_jit.dropping():
        skeleton = Skeleton(engine.config, runtime(), ops)
        skeleton.bind_caches(1 << 30)
        skeleton.target.run(2)
    owner, borrower, chooser = read[:3]
    assert owner.cache.data is borrower.cache.data is chooser.cache.data
    assert owner.topk_indices is borrower.topk_indices is not chooser.topk_indices


def test_a_step_counts_only_the_work_that_its_layers_do(engine):
    counts = dict.fromkeys(OPS, 0)
    for launch, count in engine.calls(runtime(), [8], 1024):
        counts[launch.op] += count
    # One layer writes rows and index keys, and another index keys alone.
    assert [counts[op] for op in ("sparse_mla", "top_k", "write_caches", "compress")] == [
        4,
        2,
        1,
        1,
    ]


def test_plan_counts_only_the_caches_that_layers_own(engine):
    from vllm_dsv4_rocm.models.launches.footprint import Footprint

    by_layer, _ = Footprint(engine.config, runtime()).caches(mxfp4_keys=False)
    # Each has a window. A compressor and an indexer each add rows and a state.
    assert [len(caches) for caches in by_layer] == [5, 1, 3, 1]
