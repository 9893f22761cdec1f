"""The commands that `split` builds, and its care of the processes, over cheap servers."""

import contextlib
import importlib.util
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import requests

from tests.harness import wait_until
from tests.toolkit.splitting import free_ports, has_ended
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.toolkit.split import router

needs_router = pytest.mark.skipif(
    not importlib.util.find_spec("vllm_router"), reason="needs vllm-router"
)


class Split:
    def __init__(self, log, flags, env):
        self.port, self._log = free_ports(), log
        command = [sys.executable, "-m", "tests.toolkit.mock_split", "split", "MODEL"]
        command += ["--recipe", "cpu", "--port", str(self.port), *flags]
        with log.open("w") as output:
            self.process = psutil.Popen(
                command,
                env=os.environ | env,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self.family = []

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_health(self):
        wait_until(lambda: self.process.poll() is not None or "Next:" in self.log)
        assert self.process.poll() is None, self.log
        self.family = self.process.children(recursive=True)
        assert len(self.family) == 6

    def wait_for_end(self):
        """The exit status and the last line, once no server or worker is left."""
        status = self.process.wait(120)
        for pids in re.findall(r"pids (\d+) (\d+)", self.log):
            for pid in pids:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.family.append(psutil.Process(int(pid)))
        wait_until(lambda: all(map(has_ended, self.family)), 30)
        return status, self.log.splitlines()[-1]


@pytest.fixture
def start(tmp_path):
    started = []

    def run(*flags, **env):
        started.append(Split(tmp_path / "log", flags, env))
        return started[0]

    yield run
    if started[0].process.poll() is None:
        started[0].process.terminate()
        started[0].process.wait(120)


@needs_router
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_all_three(number, start):
    split = start()
    split.wait_for_health()
    split.process.send_signal(number)
    status, _ = split.wait_for_end()
    if number != signal.SIGKILL:
        assert status == 0 and "[prefill] drained" in split.log and "[decode] drained" in split.log


@needs_router
@pytest.mark.parametrize("name", ["prefill", "router"])
def test_one_death_stops_the_others_even_if_they_resist(name, start):
    split = start("--decode-flags=--fault stubborn")
    split.wait_for_health()
    prefill, _, front = sorted(split.process.children(), key=lambda child: child.create_time())
    {"prefill": prefill, "router": front}[name].kill()
    status, line = split.wait_for_end()
    assert status == 1 and f"The {name} server ended with SIGKILL" in line


@needs_router
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--decode-flags=--fault=crash", "decode server ended with status 1.* out of memory"),
        ("--prefill-flags=--fault=unhealthy --timeout 1", "prefill server was not healthy"),
        ("--decode-flags=--fault=locked", "decode server wants a key"),
        ("--router-flags=--bogus", "router server ended.* unrecognized arguments: --bogus"),
    ],
)
def test_a_failed_start_is_named_and_leaves_nothing(flags, cause, start):
    status, line = start(*flags.split()).wait_for_end()
    assert status == 1 and re.search(cause, line)


@needs_router
def test_the_router_wants_the_servers_key_and_passes_the_offer_on(start):
    split = start(VLLM_API_KEY="sk-right", OPENAI_API_KEY="sk-other")
    split.wait_for_health()

    def ask(**headers):
        url = f"http://127.0.0.1:{split.port}/v1/completions"
        return requests.post(url, json={"model": "m", "prompt": "x"}, headers=headers, timeout=60)

    assert ask().status_code == ask(Authorization="Bearer sk-other").status_code == 401
    assert ask(Authorization="Bearer sk-right").json()["got"] == {"remote_port": split.port + 1}
    commands = [word for process in split.family for word in process.cmdline()]
    assert "sk-right" not in split.log + " ".join(commands)


@pytest.fixture
def dry_run(capsys, monkeypatch):
    """Gives each server's variables and arguments, on a machine with four GPUs visible."""
    monkeypatch.delenv("VLLM_DSV4_ROCM_CPU", raising=False)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5,6,7")

    def run(*words):
        assert cli.main(["split", *words, "--dry-run"]) == 0
        found = []
        for words in map(shlex.split, capsys.readouterr().out.splitlines()):
            at = words.index(sys.executable)
            found.append((dict(word.split("=", 1) for word in words[:at]), words[at + 3 :]))
        return found

    return run


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ("", ["4,5", "6,7"]),
        ("--prefill-gpus 6", ["6", "4,5,7"]),
        ("--decode-gpus 4", ["5,6,7", "4"]),
        ("--prefill-gpus 0 --decode-gpus 0", ["0", "0"]),
    ],
)
def test_the_gpus_are_divided(flags, gpus, dry_run):
    servers = dry_run("MODEL", *flags.split())[:2]
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        assert [env[name] for env, _ in servers] == gpus


def test_each_side_gets_its_role_its_ports_and_its_own_flags(dry_run):
    model, own = "my $(model); 'x'", "--decode-flags=--recipe deepep-ll --served-model-name 'a b'"
    *servers, (_, front) = dry_run(model, "--port", "9000", "--max-model-len", "4k", own)
    read = []
    for env, argv in servers:
        args, rest = cli._parser().parse_known_args(argv)
        role = json.loads(rest[rest.index("--kv-transfer-config") + 1])["kv_role"]
        port = rest[rest.index("--port") + 1]
        read.append((args.recipe, role, port, env["VLLM_NIXL_SIDE_CHANNEL_PORT"], rest[-1]))
        assert rest[0] == model and "4k" in rest
    assert read == [
        ("prefill", "kv_producer", "9001", "9100", "4k"),
        ("deepep-ll", "kv_consumer", "9002", "9200", "a b"),
    ]
    assert "--prefill http://127.0.0.1:9001 --decode http://127.0.0.1:9002" in " ".join(front)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--api_key=sk-secret", "Set VLLM_API_KEY"),
        ("--docker", "in the container"),
        ("--kv-offloading-size 8", "drop the NIXL connector"),
        ("--decode-flags=--port=1", "take no --port"),
        ("--kv-transfer-config.kv_buffer_device cpu", "as a whole"),
        ("--prefill-gpus 4,5,6,7", "Each server needs a GPU"),
    ],
)
def test_what_cannot_work_is_refused(flags, cause, dry_run, capsys):
    assert cli.main(["split", "MODEL", "--dry-run", *flags.split()]) == 1
    error = capsys.readouterr().err
    assert cause in error and "sk-secret" not in error


def test_a_port_in_use_is_refused_before_anything_starts(capsys, monkeypatch):
    monkeypatch.setattr(router, "require", lambda: None)
    port = free_ports()
    with socket.create_server(("127.0.0.1", port + 200)):
        assert cli.main(["split", "MODEL", "--port", str(port)]) == 1
    assert f"port {port + 200}: Address already in use" in capsys.readouterr().err


def test_a_missing_router_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_router", None)
    assert cli.main(["split", "MODEL"]) == 1
    assert "pip install vllm-router" in capsys.readouterr().err
