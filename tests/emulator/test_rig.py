"""The rules of a capture, and the tool that puts a script under them."""

import subprocess
import sys

import pytest
import torch

from dsv4_kernels.device import detect
from rocm_on_cpu import hip
from tests.emulated import on
from tests.harness import ROOT
from vllm_dsv4_rocm.runtime import streams
from vllm_dsv4_rocm.toolkit.doctor import graph_check

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def emulate(*words):
    command = [sys.executable, ROOT / "tools/emulate.py", *words]
    return subprocess.run(command, text=True, capture_output=True)


@pytest.mark.cpu
def test_a_script_gets_its_arguments_and_gives_its_output_and_status(tmp_path):
    script = tmp_path / "my script.py"
    script.write_text(
        "import sys, torch\n"
        "print(torch.cuda.get_device_properties(0).gcnArchName, sys.argv[1:])\n"
        "sys.exit(7)\n"
    )
    done = emulate("gfx1100", script, "--help", "a b", "$HOME")
    assert (done.returncode, done.stdout) == (7, "gfx1100 ['--help', 'a b', '$HOME']\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("gfx9999", __file__), "invalid choice: 'gfx9999'"),
        (("gfx942", "no.py"), "no script no.py"),
    ],
)
def test_bad_arguments_are_named(words, cause):
    done = emulate(*words)
    assert done.returncode == 2 and cause in done.stderr


@on("gfx942")
def test_blas_on_side_streams_is_captured_and_replayed():
    assert graph_check.replays_equal(CPU, detect(GPU))


@on("gfx942")
def test_a_side_stream_that_meets_blas_inside_a_capture_ends_it(monkeypatch):
    def without_blas(stream, device):
        with torch.cuda.stream(stream):
            torch.zeros(1).add_(1)

    monkeypatch.setattr(streams, "_start_blas", without_blas)
    with pytest.raises(hip.CaptureError, match=r"hipBLASLt handle .* first time inside a capture"):
        graph_check.replays_equal(CPU, detect(GPU))


@on("gfx942")
def test_a_capture_refuses_what_rocm_would():
    x, side = torch.zeros(4), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x.add_(1)

    def on_stream(stream, waits=True):
        if waits:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            x.add_(1)

    faults = {
        "waited for the GPU": torch.cuda.synchronize,
        "without waiting for the capturing stream": lambda: on_stream(side, waits=False),
        "was joined": lambda: on_stream(side),
        "which is outside it": lambda: torch.cuda.current_stream().wait_stream(side),
        "the queue of stream": lambda: on_stream(torch.cuda.Stream()),
    }
    for message, fault in faults.items():
        with pytest.raises(hip.CaptureError, match=message), torch.cuda.graph(hip.Graph()):
            fault()


@on("gfx942")
def test_a_capture_refuses_a_new_binary():
    from dsv4_kernels.registry import OPS

    x, weight = torch.ones(1, 1664).bfloat16(), torch.ones(1664).bfloat16()
    with pytest.raises(hip.CaptureError, match="the binary"), torch.cuda.graph(hip.Graph()):
        OPS["rms_norm"].on(detect(GPU))(x, (weight[:1536], weight[1536:]), 1e-6)


@on("gfx942")
def test_a_replay_reads_new_values_and_keeps_old_decisions():
    x, factor, graph = torch.ones(2), [2], hip.Graph()
    with torch.cuda.graph(graph):
        y = x * factor[0]
    x.fill_(5), factor.insert(0, 100)
    graph.replay()
    assert y.tolist() == [10, 10]
