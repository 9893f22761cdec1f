"""MoRI's heap, and where the ranks of both libraries may be."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest

from tests.deployment.test_deepep import FLASH, PRO, deployment
from vllm_dsv4_rocm.deployment import mori, transport
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import all2all, machine
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags

GIB, HEAP = 1 << 30, "MORI_SHMEM_HEAP_SIZE"


def over_mori(**changes):
    return deployment(**{"backend": "mori", "max_num_batched_tokens": 16384} | changes)


@pytest.mark.parametrize(
    ("changes", "token_rows_gib", "heap"),
    [
        ({}, 3.72, None),
        ({"dp_size": 16, "spec": FLASH}, 5.0, "6G"),
        ({"dp_size": 16}, 8.75, "10G"),
        ({"draft": "dspark"}, 3.72, None),
        ({"draft": "dspark", "redundant_experts": 8}, 7.44, "8G"),
        (
            {"draft": "dspark", "spec": dataclasses.replace(PRO, dspark_experts=(128, 3))},
            7.44,
            "8G",
        ),
    ],
)
def test_the_heap_holds_the_buffers(changes, token_rows_gib, heap):
    """The rows of tokens alone take 4HTR + 2HT bytes, and 2HT(3N + 1) more across nodes."""
    setup = over_mori(**changes)
    assert 1 < mori.heap_request(setup) / GIB / token_rows_gib < 1.05
    variables = transport.variables(setup, {})
    assert variables == ({HEAP: heap} if heap else {})
    transport.check(setup, variables)
    assert transport.reserved_bytes(setup, variables) == int((heap or "4G")[:-1]) * GIB


@pytest.mark.parametrize("size", ["9G", "9GiB", "9gb", "9216M", "9663676416"])
def test_a_size_is_read_as_mori_reads_it(size):
    assert transport.reserved_bytes(over_mori(), {HEAP: size}) == 9 * GIB


@pytest.mark.parametrize(
    ("changes", "given", "message"),
    [
        ({"dp_size": 16}, {}, f"of a heap of 4.00. Set {HEAP}=10G"),
        ({"dp_size": 16, "architecture": "gfx950"}, {}, f"Set {HEAP}=10G"),
        ({"architecture": "gfx950", "mori_ep_v2": False}, {HEAP: "2G"}, f"Set {HEAP}=4G"),
        ({"architecture": "gfx950"}, {HEAP: "2G", "VLLM_MORI_EP_V2": "0"}, f"Set {HEAP}=4G"),
        ({}, {HEAP: "9.5G"}, "is not a size"),
        ({}, {HEAP: "200G"}, "does not fit this GPU"),
        ({"pp_size": 2}, {}, "cannot start in a pipeline"),
        ({"dp_size": 6}, {}, "2, 4 or a multiple of 8 ranks, not 6"),
        ({"redundant_experts": 12}, {}, "num_redundant_experts to 16"),
        ({"ranks_on_this_node": 4}, {}, "MoRI takes every 8 ranks for one node"),
    ],
)
def test_each_limit_is_refused(changes, given, message):
    with pytest.raises(SetupError, match=message):
        transport.check(over_mori(**changes), given)


def test_epv2_has_no_heap():
    setup, given = over_mori(architecture="gfx950"), {HEAP: "1G"}
    transport.check(setup, given)
    assert transport.reserved_bytes(setup, given) == mori.heap_request(setup)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("-dp 8", 8),
        ("-dp 8 --nnodes 2", 4),
        ("-dp 8 -dpl 4", 4),
        ("-dp 8 -tp 2 -dpl 4", 8),
        ("-dp 8 -pp 2 --nnodes 2", 4),
        ("-dp 2 -tp 8 -pp 2 --nnodes 4", 8),
        ("-dp 16 -dpl 0", None),
        ("-dp 8 --data-parallel-rank 3", None),
        ("-dp 16 --data-parallel-backend ray", None),
    ],
)
def test_the_flags_say_how_many_ranks_share_a_node(flags, ranks):
    given = Flags(["model", "-ep", "--all2all-backend", "mori", *flags.split()])
    setup = all2all.setup(PRO, given, machine.of_cards("mi300x"))
    assert (setup.ranks_on_this_node, setup.max_num_batched_tokens) == (ranks, 16384)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a" * 8 + "b" * 8, "deep_ep does not import"),
        ("aaaabbbb", "has 4 of the 8"),
        ("a" * 8 + "b" * 6 + "cc", "has 6 of the 16"),
        ("aaaabbbb" * 2, "has 4 of the 16"),
    ],
)
def test_an_engine_measures_where_its_ranks_are(nodes, message, monkeypatch):
    from vllm.distributed import parallel_state

    group = SimpleNamespace(world_size=len(nodes), cpu_group=None)
    monkeypatch.setattr(parallel_state, "get_ep_group", lambda: group)
    monkeypatch.setattr(
        parallel_state, "in_the_same_node_as", lambda _, rank: [n == nodes[rank] for n in nodes]
    )
    setup = deployment(dp_size=len(nodes))
    monkeypatch.setattr(transport, "of_engine", lambda *_: setup)
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    for name, value in transport.variables(setup, {}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=message):
        transport.check_engine(None, "gfx942", None, None)
