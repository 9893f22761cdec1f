"""Run a function against a real vLLM engine, in a process of its own."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).parents[1]
TIMEOUT = 900
TWO_LAYERS = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1}
"""Changes to the tiny model that halve its time, and keep every op."""
DEFAULTS = {
    "max_model_len": 2048,
    # Not a multiple of any block, so chunks end inside windows and inside compressed rows.
    "max_num_batched_tokens": 330,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 1 << 28,
    "enforce_eager": True,
    # Only the check for free memory reads it. Several tests share one GPU.
    "gpu_memory_utilization": 0.04,
}
_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
_PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.v1.worker.gpu.model_runner",
    "vllm_dsv4_rocm.cpu.worker",
    "vllm_dsv4_rocm.models.v4.target",
]
"""Importing these takes most of a CPU engine's time."""


@functools.cache
def _forking():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, _VARIABLES):
        forkserver.ensure_running()
    return context


class _Fork:
    """`_main` in a fork of a process that has imported vLLM, with the methods of a `Popen`."""

    def __init__(self, job, log, environment):
        self._process = _forking().Process(target=_forked_main, args=(job, log, environment))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()

    def wait(self, timeout=None):
        # Not `join`, which would also wait for the workers that inherit the engine's pipe.
        deadline = time.monotonic() + (timeout or TIMEOUT)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("the engine", timeout)
            time.sleep(0.05)
        return self.poll()


def _excerpt(log, size=12000):
    """Its end, and its first traceback, which later ones often only follow from."""
    first = log.find("Traceback", 0, -size)
    return (f"{log[first:-size][:size]}\n...\n" if first >= 0 else "") + log[-size:]


class EngineFailed(Exception):
    """Its text is the engine's log."""


class Engine:
    """`scenario(llm, *args)`, started at once. `result()` waits for its value.

    `before()` runs first, in the same process. `emulate` names an AMD GPU to run on.
    """

    def __init__(
        self,
        scenario,
        folder,
        *args,
        env=None,
        before=None,
        emulate=None,
        timeout=TIMEOUT,
        **options,
    ):
        self._scratch = tempfile.TemporaryDirectory()
        self._job, self._log = Path(self._scratch.name, "job"), Path(self._scratch.name, "log")
        job = (before, scenario, str(folder), args, DEFAULTS | options)
        self._job.write_bytes(pickle.dumps(job))
        # Emulated ranks take turns on the same cores.
        self._timeout = timeout * (options.get("tensor_parallel_size", 1) if emulate else 1)
        environment = os.environ | _VARIABLES | (env or {})
        # vLLM settles its platform, and which libraries it has, as it is imported.
        if not (emulate or torch.cuda.is_available() or "PYTHONPATH" in (env or {})):
            self._log.touch()
            self.process = _Fork(self._job, self._log, environment)
            return
        if emulate:
            import rocm_on_cpu  # An engine that runs this module may not find it.

            environment = rocm_on_cpu.environment(emulate, environment)
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, self._job],
                env=environment,
                cwd=ROOT,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def result(self):
        with self._scratch:
            try:
                status = self.process.wait(self._timeout)
            except subprocess.TimeoutExpired:
                status = "a time-out"
            finally:
                stop(self.process)
                self.log = self._log.read_text(errors="replace")
            if status:
                raise EngineFailed(f"{_excerpt(self.log)}\nThe engine ended with {status}.")
            return pickle.loads(self._job.read_bytes())


def stop(process):
    """End a process that was started in a new session, and its children."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()  # A fork may not have its session yet.
    process.wait()


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def results(engines, timeout=TIMEOUT):
    """Wait for engines that depend on one another. If one fails, stop them all."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        statuses = [engine.process.poll() for engine in engines]
        if any(statuses) or None not in statuses:
            break
        time.sleep(0.2)
    failed_first = sorted(engines, key=lambda engine: not engine.process.poll())
    for engine in engines:
        stop(engine.process)
    values = {engine: engine.result() for engine in failed_first}
    return [values[engine] for engine in engines]


def in_engine(scenario, folder, *args, **options):
    return Engine(scenario, folder, *args, **options).result()


def prompt(length, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(8, 380, (length,), generator=random).tolist()


def _main(job):
    from vllm import LLM, envs

    if os.environ.get("VLLM_DSV4_ROCM_CPU") == "1":
        # vLLM would spawn its workers, and each would import it again.
        envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
        for module in _PRELOADED:
            importlib.import_module(module)
    before, scenario, folder, args, options = pickle.loads(job.read_bytes())
    if before is not None:
        before()
    llm = LLM(folder, **options)
    job.write_bytes(pickle.dumps(scenario(llm, *args)))
    sys.stdout.flush()
    # The parent ends any workers. An orderly exit takes seconds.
    os._exit(0)


def _forked_main(job, log, environment):
    os.setsid()
    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    _main(job)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
