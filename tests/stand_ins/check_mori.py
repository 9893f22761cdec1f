"""The Python layer of MoRI's real wheel, under vLLM's classes and beside our stand-ins.

`make check-mori` puts the wheel on the path. Its native libraries need ROCm, so mocks take their
place. No kernel of MoRI's runs: one rank's rows are copied back to it.
"""

import ctypes
import dataclasses
import inspect
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mori
import pytest
import torch
import torch.distributed as dist

from dsv4_kernels.cases import Rng, moe
from dsv4_kernels.registry import OPS, Ops
from tests.harness import ROOT
from tests.stand_ins.mori_loopback import Loopback
from vllm_dsv4_rocm.deployment import mori as limits

WHEEL = Path(mori.__file__).parent
INCLUDE = WHEEL / "_jit-sources/include/mori"
CPU = torch.device("cpu")
EXPERTS, WIDTH, CAPACITY, TOKENS = 8, 256, 12, 5


def native_enum(name):
    """As the bindings export it. MoRI derives a class from it, which `enum` would forbid."""
    header = (INCLUDE / "ops/dispatch_combine/dispatch_combine.hpp").read_text()
    members = re.search(rf"enum (?:class )?{name} {{(.*?)}}", header, re.DOTALL)[1]
    exported = type(name, (), {})
    for member, value in re.findall(r"(\w+) = (\d+)", members):
        instance = exported()
        instance.name, instance.value = member, int(value)
        setattr(exported, "None_" if member == "None" else member, instance)
    return exported


BUFFERS = {
    name: torch.zeros(1 << 16, dtype=torch.uint8)
    for name in ("rows", "weights", "scales", "ids", "count", "sums")
}
"""In the order in which the bindings give their addresses."""


def loop_back(_, *, inp_ptr, dtype, num_tokens, weight_ptr, scale_ptr, indices_ptr):
    """In place of both kernels. Only a dispatch has weights."""
    rows, picks = num_tokens * WIDTH * 2, num_tokens * moe.TOP_K * 4
    copies = {"sums": (inp_ptr, rows)}
    if weight_ptr:
        BUFFERS["rows"].fill_(255)
        BUFFERS["count"].view(torch.int32)[0] = num_tokens
        rows //= 2 if scale_ptr else 1
        copies = {
            "rows": (inp_ptr, rows),
            "weights": (weight_ptr, picks),
            "ids": (indices_ptr, picks),
        }
    for name, (source, size) in copies.items():
        ctypes.memmove(BUFFERS[name].data_ptr(), source, size)


def on_host(pointer, shape, dtype):
    (buffer,) = (each for each in BUFFERS.values() if each.data_ptr() == pointer)
    return buffer.view(dtype)[: math.prod(shape)].view(shape)


def native_library():
    cpp = mock.MagicMock(
        EpDispatchCombineKernelType=native_enum("KernelType"),
        EpDispatchCombineQuantType=native_enum("QuantType"),
        prepare_inference_args=loop_back,
    )
    *received, sums = (each.data_ptr() for each in BUFFERS.values())
    cpp.get_dispatch_output_ptrs.return_value = received
    cpp.get_combine_output_ptrs.return_value = (sums, 0)
    cpp.EpDispatchCombineConfig.return_value.max_num_tokens_to_recv.return_value = CAPACITY
    cpp.get_cur_rank_num_token.return_value = TOKENS
    cpp.shmem_get_unique_id.return_value = b"id"
    return cpp


@pytest.fixture(scope="module")
def stand_in():
    """Imported under MoRI's name, which the wheel then gets back."""

    def taken():
        names = [name for name in sys.modules if name.partition(".")[0] == "mori"]
        return {name: sys.modules.pop(name) for name in names}

    real = taken()
    with mock.patch.object(sys, "path", [str(ROOT / "tests/stand_ins/mori_site"), *sys.path]):
        import mori as imported
    taken()
    sys.modules.update(real)
    return imported


@pytest.fixture(scope="module", autouse=True)
def without_rocm(tmp_path_factory):
    dist.init_process_group(
        "gloo", f"file://{tmp_path_factory.mktemp('store')}/a", rank=0, world_size=1
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MORI_GPU_ARCHS", "gfx950")
        vars(mori)["cpp"] = sys.modules["mori.cpp"] = native_library()
        for name in (
            "mori._rocm_bootstrap",
            "mori.ops._jit_loader",
            "mori.ops.dispatch_combine_v2.ep_plans",
        ):
            patch.setitem(sys.modules, name, mock.MagicMock())
        patch.setitem(
            sys.modules, "mori.cco.cco", mock.MagicMock(DevCommRequirements=SimpleNamespace)
        )
        from mori.ops import dispatch_combine

        patch.setattr(dispatch_combine, "from_gpu_ptr", on_host)
        patch.setattr(dispatch_combine, "launch_multi", mock.Mock())
        patch.setattr(dispatch_combine, "_current_stream", lambda: 0)
        patch.setattr(mori.shmem.api, "_ensure_shmem_module", lambda: None)
        patch.setattr(torch.cuda, "synchronize", lambda: None)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        yield
    dist.destroy_process_group()


@pytest.fixture
def all2all(monkeypatch):
    """vLLM's managers, for the one rank of an MI355X."""
    from vllm.distributed.device_communicators import all2all

    def one_rank(manager, group):
        vars(manager).update(cpu_group=group, rank=0, world_size=1, internode=False)

    def host_zeros(*shape, device=None, zeros=torch.zeros, **options):
        return zeros(*shape, **options)

    platform = SimpleNamespace(on_gfx942=lambda: False, on_gfx950=lambda: True)
    monkeypatch.setitem(sys.modules, "vllm.platforms.rocm", platform)
    monkeypatch.setattr(all2all.All2AllManagerBase, "__init__", one_rank)
    monkeypatch.setattr(all2all, "get_current_vllm_config", mock.Mock())
    monkeypatch.setattr(all2all, "CudaRTLibrary", mock.Mock())
    monkeypatch.setattr(torch, "zeros", host_zeros)
    return all2all


def epv1(all2all, dtype=torch.bfloat16, backend="mori_high_throughput", internode=False):
    torch._C._distributed_c10d._unregister_process_group("mori")
    manager = all2all.MoriAll2AllManager(dist.new_group(), backend)
    manager.internode, is_mxfp8 = internode, dtype != torch.bfloat16
    return manager.get_handle({
        "rank": 0,
        "num_ep_ranks": 1,
        "input_dtype": torch.bfloat16,
        "quant_dtype": dtype,
        "token_hidden_size": WIDTH,
        "scale_dim": WIDTH // 32 * is_mxfp8,
        "scale_type_size": int(is_mxfp8),
        "max_num_tokens_per_dp_rank": CAPACITY,
        "num_local_experts": EXPERTS,
        "num_experts_per_token": moe.TOP_K,
    })  # fmt: skip


def routed(rng):
    ids = rng.floats(TOKENS, EXPERTS).topk(moe.TOP_K).indices.int()
    return rng.normal(TOKENS, WIDTH), rng.floats(TOKENS, moe.TOP_K), ids


def assert_our_experts_answer(transport, is_v1, monkeypatch):
    from vllm.model_executor.layers.fused_moe import config, modular_kernel
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.v1.worker import workspace

    from vllm_dsv4_rocm.models.layers.modular_experts import StandardExperts

    monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(CPU))
    rng = Rng(CPU)
    (x, weights, ids), held = routed(rng), moe.expert_weights(rng, "fp4", EXPERTS, WIDTH, 128)
    parallel = mock.Mock(use_mori_epv1_kernels=is_v1, use_deepep_ht_kernels=False, dp_size=1)
    experts = StandardExperts(
        SimpleNamespace(ops=Ops({}), uses_fp8=lambda _: False),
        lambda: held,
        mock.MagicMock(moe_parallel_config=parallel, in_dtype=torch.bfloat16),
        config.FusedMoEQuantConfig.make(),
    )
    got = modular_kernel.FusedMoEKernel(transport, experts).apply(
        x, held.w13.values, held.w2.values, weights, ids, MoEActivation.SILU, EXPERTS, None, False
    )
    outputs = OPS["experts"].reference(x, ids, held)
    assert got.equal(OPS["combine"].reference(outputs, weights, ids, held))


def test_the_wheel_is_the_one_that_the_stand_in_names(stand_in):
    from vllm.utils.import_utils import mori_epv2_unavailable_reason

    assert Path(stand_in.__file__).parent != WHEEL and mori.__version__ == stand_in.__version__
    assert mori_epv2_unavailable_reason() is None


@pytest.mark.parametrize(
    ("backend", "internode", "kernel"),
    [
        ("mori_high_throughput", False, "IntraNode"),
        ("mori_high_throughput", True, "InterNodeV1"),
        ("mori_low_latency", True, "InterNodeV1LL"),
    ],
)
def test_our_experts_answer_over_epv1(backend, internode, kernel, all2all, monkeypatch):
    from vllm.model_executor.layers.fused_moe.prepare_finalize.mori import MoriPrepareAndFinalize

    op = epv1(all2all, backend=backend, internode=internode)
    assert type(op) is mori.ops.EpDispatchCombineOp and op.config.kernel_type.name == kernel
    assert_our_experts_answer(MoriPrepareAndFinalize(op, CAPACITY, 1), True, monkeypatch)


def test_our_experts_answer_over_calls_that_epv2_takes(all2all, monkeypatch):
    """Its config is real. Its operator and communicator are only their signatures."""
    from mori import cco
    from mori.ops import dispatch_combine_v2
    from mori.ops.dispatch_combine_v2.hip_backend import EpDispatchCombineOpHip
    from vllm.model_executor.layers.fused_moe.prepare_finalize import mori_epv2

    communicator, operator = map(mock.create_autospec, (cco.Communicator, EpDispatchCombineOpHip))
    communicator.get_unique_id.return_value = b"id"
    communicator.init.return_value = communicator()
    device_comm = mock.create_autospec(cco.DevCommHandle, instance=True, lsa_size=1)
    communicator().create_dev_comm.return_value = device_comm
    monkeypatch.setattr(cco, "Communicator", communicator)
    monkeypatch.setattr(dispatch_combine_v2, "EpDispatchCombineOp", operator)
    manager = all2all.MoriEPv2All2AllManager(dist.new_group())
    op = manager.get_handle({
        "hidden_dim": WIDTH,
        "max_num_inp_token_per_rank": CAPACITY,
        "num_experts_per_rank": EXPERTS,
        "num_experts_per_token": moe.TOP_K,
    })  # fmt: skip
    assert operator.call_args.args[0].effective_max_recv == CAPACITY
    loopback = Loopback(CAPACITY, WIDTH, moe.TOP_K)
    for name in ("dispatch", "combine", "combine_in_view"):
        getattr(op, name).side_effect = getattr(loopback, name)
    transport = mori_epv2.MoriEPv2PrepareAndFinalize(op, CAPACITY, 1, EXPERTS, 0)
    assert_our_experts_answer(transport, False, monkeypatch)
    manager.destroy()


def assert_takes_no_more(ours, real):
    """A call of `ours` binds the same names in `real`, and gets the same defaults."""
    ours, real = (inspect.signature(each).parameters for each in (ours, real))
    for place, (name, parameter) in enumerate(ours.items()):
        assert name in real
        assert parameter.kind is parameter.KEYWORD_ONLY or list(real).index(name) == place
        assert parameter.default in (parameter.empty, real[name].default)
    assert {name for name, each in real.items() if each.default is each.empty} <= set(ours)


def test_the_stand_in_has_moris_signatures_and_fields(stand_in):
    ours, real = stand_in.ops, mori.ops
    assert_takes_no_more(ours.EpDispatchCombineConfig, real.EpDispatchCombineConfig)
    for name in ("__init__", "dispatch", "combine"):
        assert_takes_no_more(*(getattr(each.EpDispatchCombineOp, name) for each in (ours, real)))
    assert_takes_no_more(*(each.shmem.shmem_torch_process_group_init for each in (stand_in, mori)))
    for kind in ours.EpDispatchCombineKernelType:
        assert kind.value == getattr(real.EpDispatchCombineKernelType, kind.name).value


def test_the_loopback_has_the_signatures_of_both_versions():
    from mori.ops.dispatch_combine_v2.hip_backend import EpDispatchCombineOpHip

    for real in (mori.ops.EpDispatchCombineOp, EpDispatchCombineOpHip):
        assert_takes_no_more(Loopback.dispatch, real.dispatch)
    assert_takes_no_more(Loopback.combine_in_view, EpDispatchCombineOpHip.combine_in_view)
    # The versions differ in which of these they require.
    names = [
        inspect.signature(each.combine).parameters for each in (Loopback, EpDispatchCombineOpHip)
    ]
    assert list(names[0]) == list(names[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_stand_in_returns_and_refuses_what_mori_does(dtype, stand_in, all2all):
    real, (x, weights, ids) = epv1(all2all, dtype), routed(Rng(CPU))
    stand_in.shmem.shmem_torch_process_group_init("mori")
    fields = dataclasses.fields(stand_in.ops.EpDispatchCombineConfig)
    given = {field.name: getattr(real.config, field.name) for field in fields}
    given["kernel_type"] = stand_in.ops.EpDispatchCombineKernelType.IntraNode
    ours = stand_in.ops.EpDispatchCombineOp(stand_in.ops.EpDispatchCombineConfig(**given))
    scales = None if dtype == x.dtype else torch.ones(TOKENS, WIDTH // 32).to(torch.float8_e8m0fnu)

    def layouts(op):
        received = op.dispatch(x.to(dtype), weights, scales, ids)
        answers = x.new_zeros(CAPACITY, WIDTH)
        with pytest.raises(ValueError, match="dispatched"):
            op.combine(answers, None, received[3])
        results = (*received, *op.combine(answers, None, ids))
        return [None if each is None else (each.shape, each.dtype) for each in results]

    assert layouts(ours) == layouts(real)


def test_the_variables_and_the_default_heap_that_we_name_are_moris():
    ours = [*(ROOT / "vllm_dsv4_rocm").rglob("*.py"), *(ROOT / "vllm_dsv4_rocm").rglob("*.toml")]
    names = {name for file in ours for name in re.findall(rb"\bMORI_[A-Z_]+", file.read_bytes())}
    libraries = b"".join(file.read_bytes() for file in WHEEL.glob("libmori_*.so"))
    assert names and [name for name in names if name + b"\0" not in libraries] == []
    header = (INCLUDE / "shmem/internal.hpp").read_text()
    factors = re.search(r"DEFAULT_STATIC_SYMMETRIC_HEAP_SIZE = (.*?);", header)[1]
    assert math.prod(map(int, re.findall(r"\d+", factors))) == limits._DEFAULT_HEAP
