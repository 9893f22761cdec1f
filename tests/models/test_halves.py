"""What the second half of an overlapped step needs of single parts. `tests/amd` runs engines."""

import itertools
import pkgutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.models.test_construction import _one_rank, configure, load  # noqa: F401
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint.generations import BY_TITLE

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]


def test_the_second_half_looks_back_through_the_first_and_then_before_the_step():
    from vllm_dsv4_rocm.compat.vllm_overlap import lookback_at_cut

    earlier, step = [-1, 11, 12], list(range(20, 30))
    lookback, token_ids = torch.tensor(earlier[::-1]), torch.tensor(step)
    for start, cut in itertools.combinations_with_replacement(range(len(step)), 2):
        found = lookback_at_cut(lookback, token_ids, torch.tensor(start), cut)
        assert found.tolist() == (earlier + step[start:cut])[::-1][:3]


def with_empty_caches(config):
    from vllm.v1.kv_cache_interface import compute_layer_kv_cache_shape_bytes

    from vllm_dsv4_rocm.models.layers.caches import Paged

    layers = config.compilation_config.static_forward_context
    caches = {name: cache for name, cache in layers.items() if isinstance(cache, Paged)}
    for cache in caches.values():
        layout = cache.get_kv_cache_config(config).spec
        shape = compute_layer_kv_cache_shape_bytes(layout, num_blocks=2)
        cache.bind_kv_cache(torch.zeros(shape, dtype=torch.uint8).view(layout.dtype))
    return caches


@pytest.mark.parametrize(("title", "is_apart"), [("v4", False), ("v4", True), ("v4.1", False)])
def test_the_kernels_bear_a_half_that_is_all_padding(checkpoint, monkeypatch, title, is_apart):
    """vLLM gives it one request of no tokens. A CPU's references would bear more."""
    from vllm_dsv4_rocm.models.launches.dummy_run import DummyRun
    from vllm_dsv4_rocm.models.layers.metadata import WindowBuilder

    for family in ("kv_insert", "compressor", "indexer", "sparse_mla"):
        monkeypatch.setenv(settings.variable(family), "triton")
    monkeypatch.setenv(settings.variable("self_check"), "0")
    config = configure(folder := checkpoint(model=title))
    target = pkgutil.resolve_name(BY_TITLE[title].parts["target"].model_class)
    model = load(target, config, load_file(folder / "model.safetensors"))
    caches, zeros = with_empty_caches(config), torch.zeros(2, dtype=torch.int32)
    half = SimpleNamespace(
        num_actual_tokens=0,
        causal=True,
        query_start_loc=zeros,
        seq_lens=zeros[:1] + 300,
        seq_lens_cpu_upper_bound=zeros[:1] + 300,
        slot_mapping=torch.full((3,), -1),
        block_table_tensor=torch.ones(1, 300, dtype=torch.int32),
        max_query_len=6,
        max_seq_len=300,
    )
    window = model.model.layers[0].attn.window.prefix
    metadata = dict.fromkeys(caches, WindowBuilder(None, [window], config, "cpu").build(0, half))
    with (
        model.runtime.streams.rehearsing(is_apart),
        DummyRun(config, model).step(3, metadata, is_padding=True) as forward,
    ):
        forward()
    assert not any(cache.kv_cache.any() for cache in caches.values())
