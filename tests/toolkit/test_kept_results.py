"""A command that is interrupted, killed or out of space keeps what was there, and runs again."""

import contextlib
import errno
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from dsv4_kernels import gpus
from tests.harness import TIMEOUT
from tests.toolkit.commands import refusal, run
from vllm_dsv4_rocm.checkpoint import tiny
from vllm_dsv4_rocm.cli import bench, recipes
from vllm_dsv4_rocm.runtime import tuning
from vllm_dsv4_rocm.toolkit.bench import ops, results, timing

BENCH = Path("dsv4-bench")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def times(folder):
    return [result.ours_us for result in results.load(folder).results]


@contextlib.contextmanager
def room_for(num_bytes):
    """In each file."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.fixture
def timed(tmp_path, monkeypatch, capsys):
    """Gives `bench` with a made-up GPU, whose rows take `us`. Ctrl-C follows `rows` of them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "use_best_device", lambda: "cuda:0")
    monkeypatch.setattr("dsv4_kernels.device.detect", lambda _: gpus.HOPPER)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "A card")
    monkeypatch.setattr(timing, "ceilings", lambda: timing.Ceilings(3e6, 8e8))

    def command(*words, us=10.0, rows=1000):
        left = [us] * rows

        def measure(work, *_):
            if not left:
                raise KeyboardInterrupt
            return results.Result(work.group, work.name, 1.0, left.pop(), 20.0, peer="vLLM")

        monkeypatch.setattr(ops, "benchmark", measure)
        return run(capsys, "bench", "mhc", *words)

    return command


def test_bench_never_replaces_the_run_that_it_compares_with(timed):
    timed()
    before = contents(BENCH)
    for _ in range(2):
        status, out, _ = timed("--compare", BENCH.resolve(), us=19.0)
        assert status == 1 and "regressed" in out and "dsv4-bench/compared/results.md" in out
    assert contents(BENCH) == before and set(times(BENCH / "compared")) == {19.0}
    assert timed(us=5.0)[0] == 0 and set(times(BENCH)) == {5.0}


def test_an_interrupted_bench_keeps_its_rows_and_every_earlier_run(timed):
    assert timed(rows=2)[0] == 130
    assert times(BENCH) == [10.0, 10.0]
    assert timed(us=11.0, rows=1)[0] == timed(rows=0)[0] == 130
    assert times(BENCH) == [10.0, 10.0] and times(BENCH / "unfinished-1") == [11.0]
    assert timed(us=12.0)[0] == 0 and set(times(BENCH)) == {12.0}


@pytest.mark.parametrize("room", [0, 700])
def test_bench_on_a_full_disk_says_so_and_runs_again(room, timed):
    for is_first in (True, False):
        before = {} if is_first else contents(BENCH)
        with room_for(room):
            status, _, err = timed(us=11.0)
        assert status == 1 and "Make room" in err.splitlines()[-1]
        assert is_first or contents(BENCH) == before
        assert timed()[0] == 0 and set(times(BENCH)) == {10.0}


def test_a_killed_bench_leaves_no_engine(tmp_path):
    engine = tmp_path / "engine"
    engine.write_text("#!/bin/sh\nexec sleep 600\n")
    engine.chmod(0o700)
    script = """
import pathlib, sys
from dsv4_kernels import gpus
from vllm_dsv4_rocm.toolkit.bench import processes
from vllm_dsv4_rocm.toolkit.bench.jobs import Job
folder = pathlib.Path(sys.argv[1])
sys.executable = str(folder / "engine")
for _ in processes.run(Job(None, True, folder, folder / "log"), gpus.HOPPER):
    print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as own:
        own.stdout.readline()
        (child,) = psutil.Process(own.pid).children()
        own.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + TIMEOUT
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, child.kill()
            time.sleep(0.05)


def test_tiny_keeps_the_earlier_checkpoint(tmp_path, capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / tiny._UNFINISHED).mkdir()  # As a killed run leaves it.
    (tmp_path / tiny._UNFINISHED / "model.safetensors").write_bytes(b"half")
    assert run(capsys, "tiny", tmp_path)[0] == 0
    before = contents(tmp_path)
    with room_for(1 << 16):
        assert "File too large" in refusal(capsys, "tiny", tmp_path, "--draft", "mtp")
    monkeypatch.setattr(tiny, "write_tokenizer", interrupt)
    assert run(capsys, "tiny", tmp_path, "--draft", "mtp")[0] == 130
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == len(before)


def test_a_tuning_file_that_does_not_fit_leaves_the_earlier_one_alone(tmp_path):
    path, gpu = tmp_path / "tuned.json", gpus.HOPPER
    tuning.save(path, gpu, tuning.Tuning(gpu.tiles, {}), {})
    before = contents(tmp_path)
    with room_for(20), pytest.raises(OSError, match="too large"):
        tuning.save(path, gpu, tuning.Tuning(gpu.tiles, {}), {"run": 2})
    assert contents(tmp_path) == before


def test_any_command_names_a_full_disk_in_one_line(capsys, monkeypatch):
    def fill(_):
        raise OSError(errno.ENOSPC, "No space left on device", "/tmp/config.json")

    monkeypatch.setattr(recipes, "run", fill)
    assert "/tmp/config.json: No space left" in refusal(capsys, "recipes")
