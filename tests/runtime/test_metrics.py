"""What a CPU server cannot show of /metrics. tests/models/test_server.py has the rest."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
from prometheus_client import REGISTRY
from vllm.v1.worker.worker_base import WorkerBase

from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.compat import vllm_server
from vllm_dsv4_rocm.runtime import metrics


@pytest.fixture(autouse=True)
def new_worker(monkeypatch):
    """Other tests have built models in this process."""
    monkeypatch.setattr(vllm_server, "_METHOD", "report_of_this_test")
    yield
    if hasattr(WorkerBase, "report_of_this_test"):
        del WorkerBase.report_of_this_test


def published(model_name):
    """By an API server that manages data-parallel rank 5 alone, as behind an outer balancer."""

    async def call(utility, method):
        return [[getattr(WorkerBase, method)(None)]]

    core = SimpleNamespace(engine_ranks_managed=[5], call_utility_all_async=call)
    config = SimpleNamespace(served_model_name=model_name)
    asyncio.run(metrics.publish(SimpleNamespace(engine_core=core, model_config=config)))
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    return [sample[:3] for sample in samples if sample.labels.get("model_name") == model_name]


def test_a_hand_over_gives_the_targets_reason_and_nothing_else():
    metrics.report_handover("--monokernel")
    metrics.report_handover("the draft, like its target,")
    labels = {"model_name": "a", "engine": "5", "model_class": "vllm", "reason": "--monokernel"}
    assert published("a") == [("dsv4_rocm_model_info", labels, 1)]


def test_tuned_tiles_show():
    metrics.report_choices([], {}, is_tuned=True)
    assert ("dsv4_rocm_tiles_tuned", {"model_name": "b", "engine": "5"}, 1) in published("b")


def test_a_worker_with_no_report_is_named_and_the_server_starts(monkeypatch):
    logger = mock.Mock()
    monkeypatch.setattr(compat, "logger", lambda: logger)
    assert published("c") == [] and "on every node" in logger.warning.call_args.args[0]
