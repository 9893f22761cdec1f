"""`dsv4-rocm router`, with the real router, before mock servers that ask for no key."""

import contextlib
import http.client
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from tests.harness import wait_until
from tests.toolkit.commands import refusal
from tests.toolkit.test_split_command import needs_router
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.toolkit.servers import free_port
from vllm_dsv4_rocm.toolkit.split import router

pytestmark = [needs_router, pytest.mark.xdist_group("router")]

KEY = "sk-right"
CHAT = {
    "model": "m",
    "tools": [{"function": {"strict": True, "name": "now", "parameters": {"z": 1, "a": 2}}}],
    "messages": [{"role": "assistant", "content": "A", "prefix": True, "reasoning_content": "R"}],
    "temperature": 0.1,
    "a field of a later vLLM": [1],
}
EVENT = b'data: {"choices":[]}\n\n'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self, content=b"{}"):
        if self.path == "/metrics":
            lines = (f'vllm:num_requests_running{{engine="{n}"}} 0\n' for n in self.server.ranks)
            content = "".join(lines).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.got.append((self.path, self.headers["Authorization"], body))
        rank = self.headers["X-data-parallel-rank"]
        self.server.places.append((self.server.url, rank))
        if not body.get("stream"):
            return self.do_GET(b'{"kv_transfer_params": {"remote_port": 1}}')
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        try:
            for _ in range(body["events"]):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(EVENT), EVENT))
                time.sleep(0.01)
            self.wfile.write(b"" if body.get("cut") else b"0\r\n\r\n")
        except OSError:
            self.server.got.append("hung up")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_server(ranks=1):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.got, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.ranks, server.places = range(ranks), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def ask(port, path, body=None, key=KEY, method=None, **options):
    link = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    headers = {"Content-Type": "application/json"} | options.get("headers", {})
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    text = None if body is None else json.dumps(body).encode()
    sent = iter([text]) if options.get("in_chunks") else text
    link.request(method or ("POST" if text else "GET"), path, sent, headers)
    return link.getresponse()


def answers(port):
    with contextlib.suppress(OSError):
        return ask(port, "/health").status == 200
    return False


@contextlib.contextmanager
def running(log, key, mode="split", ranks=1):
    with mock_server(ranks) as first, mock_server(ranks) as second, log.open("w") as output:
        # As replicas, both write to the same lists.
        if mode == "replicas":
            first.got, first.places = second.got, second.places
        port = free_port()
        command = [sys.executable, "-m", "vllm_dsv4_rocm", "router", "--port", str(port)]
        command += {
            "split": ["--prefill", first.url, "--decode", second.url],
            "replicas": ["--worker-urls", first.url, second.url],
        }[mode]
        command += ["--prometheus-port", str(free_port())]
        # Nothing listens there, so whatever goes through it fails.
        proxies = {"HTTP_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "", "no_proxy": ""}
        environment = os.environ | proxies | {"VLLM_API_KEY": key}
        process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        try:
            wait_until(lambda: process.poll() is not None or answers(port))
            assert process.poll() is None, log.read_text()
            yield SimpleNamespace(
                port=port, mode=mode, prefill=first, decode=second, process=process, log=log
            )
        finally:
            if process.poll() is None:
                process.kill()
            process.wait()


@pytest.fixture(scope="module", params=["split", "replicas"])
def pair(request, tmp_path_factory):
    log = tmp_path_factory.mktemp("router") / "log"
    with running(log, f"{KEY}\n", request.param, ranks=2) as made:
        yield made


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/inference/v1/generate",
    ],
)
def test_the_server_gets_what_the_client_sent(path, in_chunks, pair):
    assert ask(pair.port, path, CHAT, in_chunks=in_chunks).status == 200
    reached, key, body = pair.decode.got[-1]
    assert (reached, key) == (path, f"Bearer {KEY}")
    if pair.mode == "split":
        # That route takes the offer among its sampling parameters too.
        body.pop("sampling_params", None)
        assert body.pop("kv_transfer_params") == {"remote_port": 1}
    # The order of a tool's keys is part of the prompt.
    assert json.dumps(body) == json.dumps(CHAT)


def places_of_turns(pair, conversations, headers=lambda *_: {}):
    """For each side, the places that each conversation's three turns reached."""
    sides = [pair.decode] if pair.mode == "replicas" else [pair.prefill, pair.decode]
    reached = [[set() for _ in conversations] for _ in sides]
    for turn in range(3):
        # In a new order each time, which taking the places in turn would not follow.
        for index in random.Random(turn).sample(range(len(conversations)), len(conversations)):
            body = {"messages": conversations[index](turn)}
            reply = ask(pair.port, "/v1/chat/completions", body, headers=headers(index, turn))
            assert reply.status == 200
            for side, places in zip(sides, reached, strict=True):
                places[index].add(side.places[-1])
    return reached


def test_conversations_with_one_system_prompt_spread_and_each_stays_put(pair):
    def chat(task):
        return lambda turn: [
            {"role": "system", "content": "Follow the rules. " * 5000},
            {"role": "user", "content": f"Task {task}"},
            *[{"role": "assistant", "content": "Done."}, {"role": "user", "content": "More"}]
            * turn,
        ]

    def traced(index, turn):
        return {"X-Request-Id": f"{index}-{turn}"}

    for side in places_of_turns(pair, [chat(task) for task in range(16)], traced):
        assert all(len(places) == 1 for places in side)
        counts = Counter(place for (place,) in side)
        assert len(counts) == {"split": 2, "replicas": 4}[pair.mode]
        assert max(counts.values()) - min(counts.values()) <= 1
    assert "Follow the rules" not in pair.log.read_text()


def test_a_named_session_stays_put_whatever_it_sends(pair):
    chats = [lambda turn, n=n: [{"role": "user", "content": f"{n} {turn}"}] for n in range(4)]
    for side in places_of_turns(pair, chats, lambda index, _: {"X-Session-ID": f"s{index}"}):
        assert all(len(places) == 1 for places in side)


def test_the_models_are_listed(pair):
    assert ask(pair.port, "/v1/models").status == 200


def test_a_stream_arrives_whole_or_as_an_error(pair):
    request = {"stream": True, "events": 3}
    assert ask(pair.port, "/v1/completions", request).read() == 3 * EVENT
    with pytest.raises(http.client.IncompleteRead):
        ask(pair.port, "/v1/completions", request | {"cut": True}).read()


def test_a_stream_flows_at_once_and_stops_when_its_client_leaves(pair):
    reply = ask(pair.port, "/v1/completions", {"stream": True, "events": 100_000})
    assert reply.read(len(EVENT)) == EVENT
    reply.close()
    wait_until(lambda: "hung up" in pair.decode.got)


@pytest.mark.parametrize("key", [None, "sk-other"])
def test_only_the_key_gets_in_though_the_servers_ask_for_none(key, pair):
    inner = int(re.search(r"local port (\d+)", pair.log.read_text())[1])
    assert ask(inner, "/list_workers").status == 200
    for port in (pair.port, inner):
        assert ask(port, "/v1/completions", {"model": "m", "prompt": "x"}, key).status == 401
        assert ask(port, "/list_workers", key=key).status == 401
    assert KEY not in pair.log.read_text() and "Traceback" not in pair.log.read_text()


@pytest.mark.parametrize("mode", ["split", "replicas"])
def test_clients_reach_no_admin_route_of_the_router_or_a_server(mode, tmp_path):
    with running(tmp_path / "log", "", mode) as pair:
        for method, path in [
            ("POST", f"/remove_worker?url={pair.decode.url}"),
            ("POST", "/v1/completions/../../remove_worker"),
            ("POST", "/workers"),
            ("GET", "/list_workers"),
            ("POST", "/finish_session?session_id=s"),
            ("POST", "/pause"),
        ]:
            assert ask(pair.port, path, {}, None, method).status == 404
        assert not pair.decode.got
        assert ask(pair.port, "/v1/completions", CHAT, None).status == 200
        (front,) = pair.process.children()
        front.kill()
        assert pair.process.wait(60) == 1 and "ended with SIGKILL" in pair.log.read_text()


def test_the_longest_reply_is_not_cut(monkeypatch):
    monkeypatch.setattr(router, "_behind_front", lambda *_: contextlib.nullcontext())
    with (
        mock.patch("vllm_router.launch_router.launch_router") as launch,
        mock.patch.dict(os.environ),
    ):
        router.run(["--prefill", "http://127.0.0.1:1", "--decode", "http://127.0.0.1:2"], None)
    tokens, tokens_a_second = 1 << 20, 1
    assert launch.call_args.args[0].request_timeout_secs > tokens / tokens_a_second


@pytest.mark.parametrize(
    "flags",
    [
        "--api-key sesame",
        "--mini-lb",
        "--decode grpc://127.0.0.1:3",
        "--decode http://me:sesame@127.0.0.1:3",
        "--worker-urls http://127.0.0.1:3",
    ],
)
def test_what_would_undo_that_is_refused(flags, capsys):
    servers = ["--prefill", "http://127.0.0.1:1", "--decode", "http://127.0.0.1:2"]
    assert "sesame" not in refusal(capsys, "router", *servers, *flags.split())


def test_replicas_of_unequal_sizes_are_refused(capsys):
    with mock_server(1) as small, mock_server(2) as large, mock.patch.dict(os.environ):
        assert cli.main(["router", "--worker-urls", small.url, large.url]) == 1
    assert "one data-parallel size" in capsys.readouterr().err


def test_replicas_that_never_answer_are_named(capsys):
    flags = ["--worker-urls", f"http://127.0.0.1:{free_port()}"]
    with mock.patch.dict(os.environ):
        assert cli.main(["router", *flags, "--worker-startup-timeout-secs", "0"]) == 1
    assert "Check the URLs" in capsys.readouterr().err
